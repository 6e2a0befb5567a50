# The default sweep: 320 settings, among them DeepSpeed's defaults and all 64 of ds_nvme_tune's.
# Copy this file and pass it with --spec to make your own. Flags win over files.

# Bytes in one request. Above 1M, DeepSpeed keeps more tensors in RAM instead of swapping them.
block_size: [128K, 512K, 1M, 4M, 8M]
# Requests that each thread keeps in flight.
queue_depth: [4, 8, 32, 128]
# Threads that share one transfer (intra_op_parallelism).
parallelism: [1, 2, 4, 8]
# One system call for each request (true), or one for all that are ready (false).
single_submit: [false, true]
# Refill the queue as requests finish (true), or wait until it is empty (false).
overlap_events: [true, false]

# Optional, with the same meaning as the flags of the same name:
# io_size: 256M
# strategy: race
# time_budget: 2m
# write_budget: 20G
