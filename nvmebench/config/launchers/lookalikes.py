"""Other programs' settings that share keys with a DeepSpeed config. DeepSpeed never gets them as they are written."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

from nvmebench.config.launchers.found import ZERO, Unreadable, is_unknown

# The top-level keys that DeepSpeed reads, or has read in a release that is supported. It ignores any other.
_DEEPSPEED_KEYS = frozenset((
    ZERO, "activation_checkpointing", "aio", "amp", "autotuning", "bf16", "bfloat16", "checkpoint", "comet",
    "comms_logger", "communication_data_type", "compile", "compression_training", "csv_monitor", "curriculum_learning",
    "data_efficiency", "data_parallel_size", "data_types", "dataloader_drop_last", "datastates", "disable_allgather",
    "disable_python_gc", "dump_state", "eigenvalue", "elasticity", "expert_parallel", "flops_profiler", "fp16",
    "gradient_accumulation_steps", "gradient_allreduce_op", "gradient_clipping", "gradient_predivide_factor",
    "graph_harvesting", "hybrid_engine", "log_level", "managed_gradient_accumulation", "memory_breakdown", "nebula",
    "optimizer", "pipeline", "prescale_gradients", "progressive_layer_drop", "scheduler",
    "seq_parallel_communication_data_type", "sequence_parallel_size", "sparse_attention", "sparse_gradients",
    "steps_per_print", "tensor_parallel", "tensorboard", "timers", "torch_autocast", "train_batch_size",
    "train_micro_batch_size_per_gpu", "use_data_before_expert_parallelism", "wall_clock_breakdown", "wandb",
    "weight_quantization", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer",
))  # fmt: skip
# With these, a framework builds an object from the mapping, as mmengine, Ludwig and Hydra do.
_CLASS_KEYS = ("type", "_target_", "class_path")
_OTHER_WORD_FOR_ZERO = re.compile("zero|stage|offload|deepspeed", re.IGNORECASE)
_COMMENT = re.compile(r"[^a-z]|(notes?|comments?|description)$", re.IGNORECASE)
OUMI_SWITCH, OUMI_PATH = "enable_deepspeed", "deepspeed_config_path"
_GIVE_THE_RESULT = (
    "Give the DeepSpeed config that the program is given or makes; `nvmebench profile -- COMMAND` shows that."
)


def other_class(where: str, name: str) -> Unreadable:
    """mmengine, Ludwig and many projects have classes that are named like Lightning's and accelerate's."""
    return Unreadable(
        f"{where}: {name} is not the class that nvmebench knows by such a name, so the DeepSpeed config that it makes "
        f"of its arguments is not known. Nothing is changed. {_GIVE_THE_RESULT}"
    )


def _other_keys(data: Mapping[str, Any]) -> list[str]:
    """Without those that stand for comments, such as `note`, `_why` and `//`."""
    return [key for key in map(str, data) if key not in _DEEPSPEED_KEYS and not _COMMENT.match(key)]


def lookalike(data: Mapping[str, Any], *, is_named: bool) -> tuple[str, str] | None:
    """What the mapping is if it is no DeepSpeed config, completing "FILE holds ...", and what to do.

    `is_named` says that a script or a caller hands it over as the config, which outweighs keys that are merely unknown.
    """
    others = _other_keys(data)
    if OUMI_SWITCH in data and ZERO not in data:
        fix = f"Write one with `nvmebench init`, name it there as {OUMI_PATH}, and set {OUMI_SWITCH} to true."
        return "Oumi's own DeepSpeed options", fix
    if name := next((data[key] for key in _CLASS_KEYS if isinstance(data.get(key), str)), None):
        return f"the arguments of {name}", _GIVE_THE_RESULT
    if {"num_layers", "pipe_parallel_size"} <= {key.replace("-", "_") for key in others}:
        return "the arguments of GPT-NeoX, which has no `aio` among them", _GIVE_THE_RESULT
    if isinstance(data.get(ZERO), bool) and "stage" in data:
        return "a stage beside a switch for ZeRO, as Lightning's strategy takes them", _GIVE_THE_RESULT
    if is_named or any(map(is_unknown, data)) or difflib.get_close_matches(ZERO, list(map(str, data)), 1, 0.85):
        return None
    if "aio" in data or "train_micro_batch_size_per_gpu" in data:
        others = list(filter(_OTHER_WORD_FOR_ZERO.search, others))
    if not others:
        return None
    fix = f"{_GIVE_THE_RESULT} If this is that config, give it a {ZERO} block."
    return f"settings with {', '.join(others[:3])}, which DeepSpeed does not read, and without {ZERO}", fix
