# The default for --engine gds: 12 settings, because each one needs a process of its own.
# cuFile takes multiples of 64K, from its per-buffer cache size (1M unless configured) to 16M.
block_size: [1M, 4M, 16M]
queue_depth: [8, 128]
parallelism: [1, 8]
# These do nothing under GDS. The optimizer still uses them, through libaio.
single_submit: [false]
overlap_events: [true]
