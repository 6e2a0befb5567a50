"""The keys of DeepSpeed's config that several modules name, in dotted form."""

from nvmebench.config.launchers.found import ZERO as ZERO
from nvmebench.runtime.repairs import MARK

TOTAL, MICRO, STEPS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
BLOCK_SIZE = "aio.block_size"

STAGE = f"{ZERO}.stage"
SUB_GROUP = f"{ZERO}.sub_group_size"
BUCKET = f"{ZERO}.reduce_bucket_size"
OVERLAP = f"{ZERO}.overlap_comm"
REFLOW = f"{ZERO}.reflow"
ZENFLOW = f"{ZERO}.zenflow"
HPZ = f"{ZERO}.zero_hpz_partition_size"
HALVED_MASTERS = ("fp16.fp16_master_weights_and_grads", "bf16.bf16_master_weights_and_grads")
HALVED_MOMENTS = "bf16.bf16_optimizer_states"

PARAM = f"{ZERO}.offload_param"
PARAM_COUNT = f"{PARAM}.buffer_count"
PARAM_SIZE = f"{PARAM}.buffer_size"
MAX_IN_CPU = f"{PARAM}.max_in_cpu"

OPTIMIZER = f"{ZERO}.offload_optimizer"
OPTIMIZER_COUNT = f"{OPTIMIZER}.buffer_count"
RATIO = f"{OPTIMIZER}.ratio"
FAST_INIT = f"{OPTIMIZER}.fast_init"
PIPELINES = (f"{OPTIMIZER}.pipeline_read", f"{OPTIMIZER}.pipeline_write")
RUN_MARK = f"{OPTIMIZER}.{MARK}"

# The deprecated switch that each offload block replaced. DeepSpeed refuses the two together.
LEGACY_KEYS = {OPTIMIZER: f"{ZERO}.cpu_offload", PARAM: f"{ZERO}.cpu_offload_param"}
# Nothing else bears on offloading.
TUNED_BLOCKS = (ZERO, "aio")
# Without a GPU, Reflow crashes in DeepSpeed's throughput timer.
WITHOUT_TIMER = {"timers.throughput.enabled": False, "timers.throughput.synchronized": False}
# The top-level keys whose values are judged, or enter an estimate.
READ_KEYS = (*TUNED_BLOCKS, "fp16", "bf16", TOTAL, MICRO, STEPS)
