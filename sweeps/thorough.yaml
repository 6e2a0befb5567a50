# 1,260 settings, then the winner reads and writes until its speed is steady, which shows a write cache that fills.
block_size: [64K, 128K, 256K, 512K, 1M, 2M, 4M, 8M, 16M]
queue_depth: [2, 4, 8, 16, 32, 64, 128]
parallelism: [1, 2, 4, 8, 16]
single_submit: [false, true]
overlap_events: [true, false]
# Half of each budget is kept for that stream.
sustain: true
time_budget: 20m
write_budget: 256G
