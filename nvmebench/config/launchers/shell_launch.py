"""What the flags in a shell script show of the launcher and the job."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nvmebench.config.launchers import trainer_arguments, trainers
from nvmebench.config.launchers.found import Launch, count_of
from nvmebench.config.placeholders import Placeholder
from nvmebench.config.shell_script import Flag, Script

ACCELERATE_LAUNCH = "accelerate[ .](commands.)?launch"
_TORCHRUN = r"\btorchrun\b|\btorch\.distributed\.(?:run|launch)\b"
_DEEPSPEED = r"(?<![\w-])deepspeed(?=[ \t]+(?:--|\\))"
# Megatron's. It gives DeepSpeed the number of data-parallel ranks, not that of all.
_MODEL_PARALLEL = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size"),
    *("ds_sequence_parallel_size", "context_parallel_size"),
)


def _values(flags: Mapping[str, list[Flag]]) -> dict[str, Any]:
    """A flag without a value is a switch that is on. One with several values, in several commands, is unknown."""
    return {
        name: (each[0].value or True) if len({flag.value for flag in each}) == 1 else Placeholder(f"--{name}")
        for name, each in flags.items()
    }


def _tool(script: Script, flags: Mapping[str, Any]) -> str:
    """Where --deepspeed is only a switch, the program is not built on the Trainer, whatever its other flags."""
    config = flags.get(trainers.KEY)
    if config is True or (config is None and not script.flags(ACCELERATE_LAUNCH)):
        return ""
    if trainers.SWIFT_PRESET.fullmatch(str(config)) or script.flags(r"\bswift[ \t]+(?:sft|pt|rlhf)\b"):
        return trainer_arguments.SWIFT
    if "finetuning_type" in flags:
        return trainer_arguments.LLAMA_FACTORY
    is_trainer = config is not None and (trainer_arguments.MICRO_BATCH in flags or "do_train" in flags)
    return trainer_arguments.TRANSFORMERS if is_trainer else ""


def _ranks_and_nodes(script: Script, tool: str) -> tuple[Any, Any]:
    torchrun, deepspeed = _values(script.flags(f"(?:{_TORCHRUN})")), _values(script.flags(_DEEPSPEED))
    if "nproc_per_node" in torchrun:
        return torchrun["nproc_per_node"], torchrun.get("nnodes", 1)
    if "num_gpus" in deepspeed:
        return deepspeed["num_gpus"], deepspeed.get("num_nodes", None if "hostfile" in deepspeed else 1)
    if slots := re.fullmatch(r"[\w.-]+:(\d+(?:,\d+)*)", str(deepspeed.get("include"))):
        return len(slots[1].split(",")), 1
    if tool == trainer_arguments.SWIFT:
        return script.filled("$NPROC_PER_NODE"), script.filled("$NNODES") if "NNODES" in script.text else 1
    return None, None


def launch_of(script: Script) -> Launch:
    flags = _values(script.flags())
    tool = _tool(script, flags)
    launch = trainer_arguments.launch_of(flags, tool)
    ranks, nodes = map(count_of, _ranks_and_nodes(script, tool))
    if ranks and nodes:
        launch = replace(launch, ranks=ranks, nodes=nodes)
    sizes = [count_of(flags[name]) for name in _MODEL_PARALLEL if name in flags]
    if sizes and not tool:
        launch = replace(launch, model_parallel=math.prod(filter(None, sizes)) if all(sizes) else None)
    return launch
