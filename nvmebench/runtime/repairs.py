"""Installing the swapper and the repairs of checkpoints, or stopping a job that they cannot be trusted with.

docs/deepspeed-faults.md describes each fault. DeepSpeed has no extension point for them, so its functions are wrapped.
"""

from __future__ import annotations

import functools
import importlib
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from . import Refusal, environment, patching
from .patching import after_import, wrap

# Stock DeepSpeed rejects unknown keys in an offload block, so a config with this key starts only with the repairs.
MARK = "requires_nvmebench_run"
_ZERO, _OPTIMIZER = "zero_optimization", "offload_optimizer"
_ENGINE_MODULE = "deepspeed.runtime.engine"
_STAGE_3 = "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3"
# All that the repairs replace or call, by its holder. Releases differ in which of two names with a `|` they have.
_NEEDED_NAMES = {
    "deepspeed.runtime.config": "get_zero_config",
    f"{_ENGINE_MODULE}:DeepSpeedEngine": (
        "save_checkpoint load_checkpoint load_module_state_dict load_universal_checkpoint use_node_local_storage "
        "_load_zero_checkpoint _get_ckpt_name _get_zero_param_shapes _copy_recovery_script "
        "_zero3_consolidated_16bit_state_dict "
        "zero_nvme_offload_optimizer|zero_has_nvme_offload"
    ),
    _STAGE_3: (
        "checkpoint_event_prologue checkpoint_event_epilogue _rigid_load_state_dict _restore_from_bit16_weights "
        "_swappable_optimizer_subgroup _set_fp32_optimizer_param_groups _clear_fp32_optimizer_param_groups "
        "_reassign_or_swap_out_partitioned_parameters _create_fp16_partitions_with_defragmentation "
        "_configure_tensor_swapping _swap_in_sub_group_to_flat_buffer initialize_optimizer_states _prepare_sub_group "
        "unscale_and_clip_grads _optimizer_step _release_sub_group _unflatten_partitioned_parameters "
        "_get_fp32_opt_state_partition _optimizer_states_and_gradient_swap_in _optimizer_states_and_gradient_swap_out"
    ),
    "deepspeed.runtime.zero.partition_parameters:Init": "_all_gather",
    "deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine:TorchCheckpointEngine": "save load",
    "deepspeed.runtime.swap_tensor.optimizer_utils:OptimizerSwapper": "_create_param_swap_info _io_aligned_numel",
    "deepspeed.runtime.swap_tensor.optimizer_utils:OptimizerStateSwapInfo": "add_state_tensors",
    "deepspeed.runtime.swap_tensor.partitioned_optimizer_swapper:PartitionedOptimizerSwapper": "flush_gradients",
    "deepspeed.runtime.swap_tensor.pipelined_optimizer_swapper:PipelinedOptimizerSwapper": (
        "flush_gradients _complete_swap_out"
    ),
    "deepspeed.runtime.swap_tensor.partitioned_param_swapper:AsyncPartitionedParameterSwapper": (
        "get_path synchronize_reads synchronize_writes remove_partition_and_release_buffers _io_aligned_numel "
        "reserve_partitioned_swap_space swap_out_partitioned_params"
    ),
}

is_enabled = False
# False in a process whose checkpoints nobody keeps: a trial launch, or the job that is itself the proof.
needs_proof = True
# False in the proof for a job that keeps DeepSpeed's own swapper.
replaces_swapper = True


def is_marked(config: Any) -> bool:
    zero = config.get(_ZERO) if isinstance(config, dict) else None
    block = zero.get(_OPTIMIZER) if isinstance(zero, dict) else None
    return isinstance(block, dict) and MARK in block


def without_mark(config: dict[str, Any]) -> dict[str, Any]:
    """A copy, so that the job's own dict stays as it is. A block that held only the mark goes with it."""
    if not is_marked(config):
        return config
    zero = dict(config[_ZERO])
    block = {key: value for key, value in zero.pop(_OPTIMIZER).items() if key != MARK}
    return {**config, _ZERO: {**zero, _OPTIMIZER: block} if block else zero}


def _holder(place: str) -> Any:
    module, _, name = place.partition(":")
    return getattr(importlib.import_module(module), name) if name else importlib.import_module(module)


def _require_known_names() -> None:
    for place, names in _NEEDED_NAMES.items():
        holder = _holder(place)
        for name in names.split():
            if not any(hasattr(holder, each) for each in name.split("|")):
                raise AttributeError(f"{place} has no {name}")


def _require_proof(zero: Any, *, on_stock_swapper: bool = False) -> None:
    from . import proving

    if zero.stage == 3 and needs_proof:
        try:
            proving.require_proof(zero, on_stock_swapper=on_stock_swapper)
        except Refusal as refusal:
            patching.stop(str(refusal))


def _read_zero_config(real: Callable[[Any], Any], config: dict[str, Any]) -> Any:
    """Both `zero.Init` and `initialize` come here, before the job has taken its memory."""
    zero = real(without_mark(config))
    _require_proof(zero)
    return zero


def is_repairable(engine: Any) -> bool:
    """Only ZeRO stage 3 swaps, and an engine without an optimizer saves no ZeRO checkpoint."""
    return isinstance(engine.optimizer, _holder(_STAGE_3))


def _choose_swapper(real: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
    """ZeRO-3 comes here once it knows its settings, and before it takes any memory for the optimizer."""
    from .swapper.optimizer import SwappingOptimizer, uncovered_feature

    is_open = optimizer.swap_optimizer and replaces_swapper and not isinstance(optimizer, SwappingOptimizer)
    if is_open and not uncovered_feature(optimizer):
        optimizer.__class__ = SwappingOptimizer
        optimizer._create_fp16_partitions_with_defragmentation(*args, **kwargs)
    else:
        real(optimizer, *args, **kwargs)


def _announcement(engine: Any) -> str:
    """The one line that a job prints as it starts. It is empty if nothing differs from DeepSpeed alone."""
    from . import swap_files
    from .swapper.optimizer import SwappingOptimizer, uncovered_feature

    optimizer, repairs = engine.optimizer, "saves and loads its checkpoints with nvmebench's repairs."
    if isinstance(optimizer, SwappingOptimizer):
        return f"This job steps with nvmebench's swapper, and {repairs}"
    said = [f"This job {repairs}"] if is_repairable(engine) and swap_files.swaps_anything(engine) else []
    if said and optimizer.swap_optimizer and replaces_swapper:
        said.append(f"With {uncovered_feature(optimizer)}, it keeps DeepSpeed's own optimizer swapper.")
    if environment.ram_limit_bytes() and getattr(optimizer, "param_groups", None):
        said.append("Its RAM is not limited: --ram needs nvmebench's swapper, with the optimizer on NVMe.")
    return " ".join(said)


def _start_engine(real: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
    from . import swap_files
    from .swapper.optimizer import SwappingOptimizer

    real(engine, *args, **kwargs)
    if is_repairable(engine):
        try:
            swap_files.require_supported(engine)
        except Refusal as refusal:
            patching.stop(str(refusal))
        if engine.optimizer.swap_optimizer and not isinstance(engine.optimizer, SwappingOptimizer):
            _require_proof(engine._config.zero_config, on_stock_swapper=True)
    if engine.global_rank == 0 and (said := _announcement(engine)):
        patching.say(said)


def _if_repairable(repair: Callable[..., Any], real: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    return repair(real, engine, *args, **kwargs) if is_repairable(engine) else real(engine, *args, **kwargs)


def _gather(real: Callable[..., Any], init: Any, param_list: Any, *args: Any, **kwargs: Any) -> Any:
    """On one rank without a GPU, a gathered parameter is its swap buffer, which the next one is then read into."""
    handles = real(init, param_list, *args, **kwargs)
    for parameter in param_list:
        partition = parameter.ds_tensor
        if partition.final_location == "nvme" and parameter.data_ptr() == partition.data_ptr():
            parameter.data = parameter.data.clone()
    return handles


def _repair_deepspeed(deepspeed: Any) -> None:
    _require_known_names()
    # All are imported now, so that an upgrade of nvmebench during a long job cannot mix two releases in it.
    from . import job_ram, loading, proving, saving  # noqa: F401

    job_ram.LOADERS.watch()
    engine = _holder(f"{_ENGINE_MODULE}:DeepSpeedEngine")
    wrap(_holder("deepspeed.runtime.config"), "get_zero_config", _read_zero_config)
    wrap(_holder(_STAGE_3), "_create_fp16_partitions_with_defragmentation", _choose_swapper)
    wrap(engine, "__init__", _start_engine)
    wrap(engine, "_zero3_consolidated_16bit_state_dict", saving.gather_16bit_weights)
    wrap(engine, "save_checkpoint", functools.partial(_if_repairable, saving.save_checkpoint))
    wrap(engine, "load_checkpoint", functools.partial(_if_repairable, loading.load_checkpoint))
    wrap(_holder("deepspeed.runtime.zero.partition_parameters:Init"), "_all_gather", _gather)


def _is_whole_json(path: str) -> bool:
    try:
        with open(path, "rb") as stream:
            json.load(stream)
    except (FileNotFoundError, ValueError):
        return False
    return True


def _last_whole_checkpoint(real: Callable[[Any], Any], folder: Any) -> Any:
    """Trainer resumes from the highest number, even if that save was killed before its last file, trainer_state.json.

    Scripts without Trainer call this function too. Their folders hold none of Trainer's files, and all count.
    """
    last = real(folder)
    if last is None:
        return None
    numbers = {name: name.partition("checkpoint-")[2] for name in os.listdir(folder) if name.startswith("checkpoint-")}
    names = sorted((name for name in numbers if numbers[name].isdigit()), key=lambda name: int(numbers[name]))
    paths = [os.path.join(folder, name) for name in names]
    whole = [path for path in paths if _is_whole_json(os.path.join(path, "trainer_state.json"))]
    if last in whole or not (whole or os.path.isfile(os.path.join(last, "training_args.bin"))):
        return last
    patching.say(f"{last} is not resumed, because its save did not finish.")
    return whole[-1] if whole else None


def _repair_trainer(module: Any) -> None:
    """Without this repair a resume fails aloud, so a release that lacks the name need not stop the job."""
    if hasattr(module, "get_last_checkpoint"):
        wrap(module, "get_last_checkpoint", _last_whole_checkpoint)


def enable() -> None:
    global is_enabled
    if not is_enabled:
        is_enabled = True
        patching.expect_actions("transformers.trainer")  # Some releases of it import DeepSpeed.
        after_import("deepspeed", _repair_deepspeed)
        after_import("transformers.trainer_utils", _repair_trainer, is_optional=True)
        if "transformers.trainer" in sys.modules:  # It has already taken its own copy of the name.
            after_import("transformers.trainer", _repair_trainer)
