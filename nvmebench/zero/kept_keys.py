"""The part of a user's config that a run may store: keys that DeepSpeed defines and that nvmebench needs.

Anything else may be a credential, whatever its name, so it is left out.
"""

import math
import os
import re
from collections.abc import Mapping
from typing import Any

from nvmebench.config.keys import key_in
from nvmebench.runtime.repairs import MARK
from nvmebench.zero.aio import KNOWN_KEYS
from nvmebench.zero.keys import MICRO, OPTIMIZER, PARAM, STEPS, TOTAL, ZERO
from nvmebench.zero.schema import MODELS, accepted_keys

_PRECISION = "enabled loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale auto_cast"
_OFFLOAD = "device nvme_path buffer_count pin_memory"
# For each mapping that is kept, the keys of its plain values. The installed DeepSpeed's own blocks add to these.
_KEYS: dict[str, str] = {
    "": f"{TOTAL} {MICRO} {STEPS} gradient_clipping steps_per_print communication_data_type "
    "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer",
    ZERO: "stage sub_group_size reduce_bucket_size overlap_comm contiguous_gradients",
    PARAM: f"{_OFFLOAD} buffer_size max_in_cpu",
    OPTIMIZER: f"{_OFFLOAD} pipeline_read pipeline_write fast_init ratio {MARK}",
    "aio": " ".join(KNOWN_KEYS),
    **dict.fromkeys(["fp16", "bf16", "bfloat16"], _PRECISION),
    "data_types": "grad_accum_dtype",
    "torch_autocast": "enabled dtype",
    "optimizer": "type legacy_fusion",
    "optimizer.params": "lr betas eps weight_decay momentum bias_correction amsgrad adam_w_mode adamw_mode "
    "torch_adam fp32_optimizer_states",
    "scheduler": "type",
    "scheduler.params": "warmup_min_lr warmup_max_lr warmup_num_steps warmup_type total_num_steps",
    "activation_checkpointing": "partition_activations cpu_checkpointing contiguous_memory_optimization",
    "checkpoint": "use_node_local_storage load_universal",
    "checkpoint.writer": "type io_buffer_size io_buffer_double data_parallel decoupled io_multiplier",
}
_OF_STAGE_3 = re.compile(
    r"(stage3_)?(prefetch_bucket_size|max_live_parameters|max_reuse_distance|(param|model)_persistence_threshold|"
    r"gather_16bit_weights_on_model_save)"
)


def _plain(value: Any) -> Any:
    """JSON has no infinity, which accelerate writes into steps_per_print."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value if not isinstance(item, Mapping)]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def kept_config(config: Mapping[str, Any], block: str = "") -> dict[str, Any]:
    known = {*_KEYS.get(block, "").split(), *(accepted_keys(block) if block in MODELS else ())}
    kept = {}
    for key, value in config.items():
        inner = key_in(block, key)
        if isinstance(value, Mapping):
            if inner in _KEYS or (block == ZERO and inner in MODELS):
                kept[key] = kept_config(value, inner)
        elif key in known or (block == ZERO and _OF_STAGE_3.fullmatch(str(key))):
            kept[key] = _plain(value)
    return kept
