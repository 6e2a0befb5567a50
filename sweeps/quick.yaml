# A first look: 18 settings around DeepSpeed's defaults, none of which changes the swap threshold.
block_size: [256K, 1M]
queue_depth: [8, 32, 128]
parallelism: [1, 4, 8]
# These two rarely matter, so they stay at DeepSpeed's defaults.
single_submit: [false]
overlap_events: [true]
write_budget: 4G
