"""Loading any ZeRO-3 checkpoint into a job, wherever that job keeps its optimizer and its parameters now."""

from __future__ import annotations

import copy
import functools
import inspect
import os
from collections.abc import Callable
from contextlib import ExitStack
from itertools import groupby, product
from typing import Any
from unittest import mock

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine

from . import Refusal, patching, saving, stored_shards, swap_files
from .mapped_files import MappedFiles
from .stored_shards import FROZEN, MASTERS, OPTIMIZER
from .swapper.optimizer import STATE_NAMES, WEIGHTS

# Any other checkpoint engine, such as DataStates, has a format of its own.
_WRITE_TORCH_FILES = ("TorchCheckpointEngine", "FastCheckpointEngine", "DecoupledCheckpointEngine")
_MOMENTUM = "momentum_buffer"
_SAME_SUB_GROUPS = "Resume with the model, the ranks and the sub_group_size that it was saved with."


class _Reader(TorchCheckpointEngine):  # type: ignore[misc]
    """Maps the tensors that can be larger than RAM, and copies all else, which the job keeps."""

    def __init__(self, files: MappedFiles) -> None:
        super().__init__()
        self._files = files

    def load(self, path: str, map_location: Any = None) -> dict[str, Any]:
        saved = self._files.load(path)
        large = OPTIMIZER if stored_shards.is_optimizer_shard(path) else FROZEN
        copied = copy.deepcopy({key: value for key, value in saved.items() if key != large})
        return {**saved, **copied}


def _load_module(engine: Any, files: MappedFiles, real: Callable[..., Any], checkpoint: Any, **kwargs: Any) -> Any:
    """DeepSpeed copies each frozen fragment into its partition. Where that is wrong, it gets the partition itself."""
    fragments, swapped, lost = dict(checkpoint.get(FROZEN) or {}), swap_files.swapped_parameters(engine), []
    for parameter, name in engine.param_names.items():
        if name not in fragments or not hasattr(parameter, "ds_id"):
            continue
        saved, partition = fragments[name], parameter.ds_tensor
        if stored_shards.is_lost(saved):
            lost.append(name)
        elif name not in swapped:
            continue
        elif not parameter.requires_grad:
            if saved.numel() != partition.ds_numel:
                raise Refusal(f"The checkpoint's {name} has another size than this job's. {_SAME_SUB_GROUPS}")
            swapper = parameter.nvme_swapper
            swap_files.write_swap_file(swapper.get_path(parameter), saved, swapper.dtype, swapper, files)
        fragments[name] = partition
    if lost and engine.global_rank == 0:
        patching.say(
            f"Stock DeepSpeed left {len(lost)} of the frozen tensors out of this checkpoint, such as {lost[0]}, "
            "because they were on NVMe. They keep the values that the script gave them."
        )
    return real(checkpoint={**checkpoint, FROZEN: fragments} if fragments else checkpoint, **kwargs)


def _require_same_job(engine: Any, saved: dict[str, Any], folder: str) -> None:
    def shapes(sub_groups: Any) -> list[list[tuple[int, ...]]]:
        return [[tuple(shape) for shape in sub_group.values()] for sub_group in sub_groups or ()]

    if saved["dp_world_size"] != engine.seq_dp_world_size:
        ranks = (
            f"The number of ranks is {saved['dp_world_size']} in {folder} and {engine.seq_dp_world_size} in this job"
        )
        raise Refusal(f"{ranks}. {_SAME_SUB_GROUPS}")
    if shapes(saved["param_shapes"]) != shapes(engine._get_zero_param_shapes()):
        raise Refusal(f"The sub-groups of {folder} hold other tensors than those of this job. {_SAME_SUB_GROUPS}")
    # Weights are loaded by their position. A script may have renamed its modules, but must not reorder them.
    now = [name for sub_group in engine._get_zero_param_shapes() for name in sub_group]
    then = [name for sub_group in saved["param_shapes"] for name in sub_group]
    moved = sorted(set(then) & {name for position, name in enumerate(now) if name != then[position]})
    if moved:
        raise Refusal(
            f"The optimizer has {moved[0]} at another position than in {folder}, so it would get another tensor's "
            "weights. Give the optimizer its parameters in the same order in every launch."
        )
    steps = saved["global_steps"]
    if swap_files.highest_of_ranks(engine, steps) != -swap_files.highest_of_ranks(engine, -steps):
        raise Refusal(f"The ranks' files in {folder} are of different steps. Resume from an earlier checkpoint.")


def _states_for_torch(optimizer: Any, saved: dict[str, Any], files: MappedFiles) -> dict[str, Any]:
    """A copy in which each state that belongs on NVMe is empty."""
    inner = optimizer.optimizer
    states: dict[int, dict[str, Any]] = {}
    for index, position in swap_files.state_positions(optimizer).items():
        swapped_elements = optimizer.fp16_partitioned_groups_flat_numel[index]
        is_swapped = swap_files.swaps_moments(optimizer, index)
        for name, value in saved["state"].get(position, {}).items():
            if name == "step" and isinstance(inner, DeepSpeedCPUAdam):
                value = int(value)  # A job without offload may have used torch's Adam, which counts in a tensor.
            elif not torch.is_tensor(value):
                value = copy.deepcopy(value)
            elif is_swapped and value.numel() == swapped_elements:
                value = torch.empty(0, dtype=value.dtype)
            else:
                value = files.copy(value)
            states.setdefault(position, {})[name] = value
    groups = [{**inner.defaults, **group} for group in copy.deepcopy(saved["param_groups"])]
    return {**saved, "state": states, "param_groups": groups}


def _swap_out_states(optimizer: Any, index: int, saved: dict[str, Any], files: MappedFiles) -> None:
    """The swapper forgets the old states, and takes over the empty tensors that stand for the saved ones."""
    swapper, master = optimizer.optimizer_swapper, optimizer.fp32_partitioned_groups_flat[index]
    del swapper.swap_params_info[master.ds_id]
    info = swapper._create_param_swap_info(master, optimizer.fp16_partitioned_groups_flat_numel[index])
    state = optimizer.optimizer.state.get(master, {})
    names = [name for name, value in state.items() if torch.is_tensor(value) and not value.numel()]
    for name in names:
        state[name].ds_id = swap_files.state_id(name, master)
        path = swap_files.swap_file(swapper.swap_folder, state[name])
        swap_files.write_swap_file(path, saved[name], swapper.dtype, swapper, files)
    if names:
        info.add_state_tensors([state[name] for name in names])


def _load_weights(optimizer: Any, index: int, saved: torch.Tensor, files: MappedFiles) -> None:
    """Set a sub-group's fp32 weights, and derive the model's own from them."""
    master = optimizer.fp32_partitioned_groups_flat[index]
    if optimizer._swappable_optimizer_subgroup(index):
        swapper = optimizer.optimizer_swapper
        swap_files.write_swap_file(
            swap_files.swap_file(swapper.swap_folder, master), saved, swapper.dtype, swapper, files
        )
        master.data = saved.detach().to(master.dtype)
        optimizer._reassign_or_swap_out_partitioned_parameters(index)
        master.data = torch.empty(0, dtype=master.dtype)
    else:
        master.data.copy_(saved)
        optimizer._reassign_or_swap_out_partitioned_parameters(index)
    files.release_after(saved.numel() * saved.element_size())


def _load_shard(
    engine: Any,
    folder: str,
    files: MappedFiles,
    real: Callable[..., None],
    shard: dict[str, Any],
    load_optimizer_states: bool = True,
    **kwargs: Any,
) -> None:
    """In place of DeepSpeed's `_rigid_load_state_dict`, which is right only if nothing is on NVMe."""
    optimizer, positions = engine.optimizer, swap_files.state_positions(engine.optimizer)
    rank = swap_files.rank_on_storage(engine)
    offloaded, sizes = stored_shards.offloaded_folder(folder, rank), optimizer.fp16_partitioned_groups_flat_numel
    shard = stored_shards.as_ordinary(shard, offloaded, sizes, positions, files)
    loaded = {**shard, "loss_scaler": copy.deepcopy(shard["loss_scaler"])}
    if load_optimizer_states:
        loaded[OPTIMIZER] = _states_for_torch(optimizer, shard[OPTIMIZER], files)
    if swap_files.swaps_anything(engine):
        _load_and_swap_out(optimizer, shard, loaded, files, load_optimizer_states=load_optimizer_states)
    else:
        real(loaded, load_optimizer_states=load_optimizer_states, **kwargs)
    if load_optimizer_states and getattr(optimizer, "use_muon", False):
        _restore_muon_momenta(optimizer)


def _restore_muon_momenta(optimizer: Any) -> None:
    """torch has loaded each as a new fp32 tensor. Off the drive, Muon keeps it in the type of its collectives."""
    in_ram = swap_files.muon_momenta_in_ram(optimizer)
    for index, master in enumerate(optimizer.fp32_partitioned_groups_flat):
        state = optimizer.optimizer.state.get(master, {})
        if _MOMENTUM in state and not swap_files.swaps_moments(optimizer, index):
            loaded = state[_MOMENTUM].to(optimizer.communication_data_type)
            state[_MOMENTUM] = in_ram[index].copy_(loaded) if index in in_ram else loaded


def _load_and_swap_out(
    optimizer: Any, shard: dict[str, Any], loaded: dict[str, Any], files: MappedFiles, *, load_optimizer_states: bool
) -> None:
    """`shard` is mapped from the checkpoint, and `loaded` has copies of the parts that stay in RAM."""
    if load_optimizer_states:
        for name in ("loss_scaler", "dynamic_loss_scale", "overflow"):
            setattr(optimizer, name, loaded[name])
        optimizer._set_fp32_optimizer_param_groups()
        optimizer.optimizer.load_state_dict(loaded[OPTIMIZER])
        optimizer._clear_fp32_optimizer_param_groups()
        if hasattr(optimizer, "_move_state_to_backup_optimizer"):  # It holds the moments beyond `ratio`.
            optimizer._move_state_to_backup_optimizer()
    for index, position in swap_files.state_positions(optimizer).items():
        saved, is_swapped = shard[OPTIMIZER]["state"].get(position, {}), optimizer._swappable_optimizer_subgroup(index)
        if is_swapped and swap_files.states_of(optimizer):
            moments = {name: saved.get(name) for name in STATE_NAMES[1:] if load_optimizer_states}
            optimizer.load_sub_group(index, {WEIGHTS: shard[MASTERS][index], **moments}, files.release_after)
            continue
        if load_optimizer_states and swap_files.swaps_moments(optimizer, index):
            _swap_out_states(optimizer, index, saved, files)
        _load_weights(optimizer, index, shard[MASTERS][index], files)


def _replay_bias_correction(optimizer: Any) -> None:
    """CPU Adam multiplies up the powers of its betas step by step, but calls pow() after a resume.

    The two round differently, so the earlier steps are taken again, on no numbers. It also calls pow() for a group
    with other betas, and in old releases for a group's second sub-group.
    """
    inner, masters = optimizer.optimizer, optimizer.fp32_partitioned_groups_flat
    adam = getattr(inner, "aux_optimizer", inner)  # Muon has an Adam for all that is no matrix.
    if not isinstance(adam, DeepSpeedCPUAdam) or not hasattr(adam.ds_opt_adam, "adam_update"):
        return
    steps = max((state.get("step", 0) for state in adam.state.values()), default=0)
    tensors = [torch.zeros(0, dtype=torch.float32, device="cpu")] * 4
    kernel_ids = [adam.opt_id, *(optimizer.adam.twin_ids if swap_files.states_of(optimizer) else ())]
    numbered = optimizer.sub_group_to_group_id.items()
    stepped = [number for index, number in numbered if "step" in adam.state.get(masters[index], {})]
    groups = [number for _, numbers in groupby(stepped) for number in [*numbers][:2]]
    for step, kernel_id, group in product(range(1, steps + 1), kernel_ids, groups):
        betas = inner.param_groups[group]["betas"]
        adam.ds_opt_adam.adam_update(kernel_id, step, 0.0, *betas, 1.0, 0.0, True, *tensors)


def read_model_states(engine: Any, folder: str) -> dict[str, Any]:
    return _Reader(MappedFiles()).load(engine._get_ckpt_name(folder, ""))


def restore_optimizer(engine: Any, folder: str, *, with_states: bool = True) -> None:
    """Load the fp32 weights and the optimizer's state from a tag's folder, and derive the model's weights."""
    optimizer, files = engine.optimizer, MappedFiles()
    _require_same_job(engine, read_model_states(engine, folder), folder)
    swap_files.finish_transfers(engine)
    load_shard = functools.partial(_load_shard, engine, folder, files, optimizer._rigid_load_state_dict)
    with ExitStack() as stack:
        stack.enter_context(swap_files.ordinary_checkpoints(engine, _Reader(files)))
        stack.enter_context(mock.patch.object(optimizer, "_rigid_load_state_dict", load_shard))
        # Older releases return False, where newer ones raise.
        if not engine._load_zero_checkpoint(*os.path.split(folder), load_optimizer_states=with_states):
            raise Refusal(f"{folder} lacks the *_optim_states.pt of some ranks. Resume from an earlier checkpoint.")
    if with_states:
        _replay_bias_correction(optimizer)
    optimizer.checkpoint_event_epilogue()


def load_checkpoint(real: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    """DeepSpeed loads the module, the scheduler and the counters. The optimizer is then restored in one way for all."""
    if engine.load_universal_checkpoint():
        if swap_files.swaps_anything(engine):
            raise Refusal(
                "DeepSpeed cannot load a universal checkpoint into a job with anything on NVMe. Load it once with "
                "offload to cpu, save an ordinary checkpoint, and resume from that."
            )
        return real(engine, *args, **kwargs)
    if type(engine.checkpoint_engine).__name__ not in _WRITE_TORCH_FILES and not swap_files.swaps_anything(engine):
        return real(engine, *args, **kwargs)
    call = inspect.signature(real).bind(engine, *args, **kwargs)
    call.apply_defaults()
    saving.put_back_replaced(os.path.realpath(call.arguments["load_dir"]))
    files = MappedFiles()
    load_module = functools.partial(_load_module, engine, files, engine.load_module_state_dict)
    swap_files.finish_transfers(engine)
    with ExitStack() as stack:
        stack.enter_context(swap_files.ordinary_checkpoints(engine, _Reader(files)))
        stack.enter_context(mock.patch.object(engine, "load_module_state_dict", load_module))
        stack.enter_context(mock.patch.object(engine, "_load_zero_checkpoint", lambda *args, **kwargs: True))
        # When only the weights are loaded, this would first overwrite the fp32 ones with those from before the load.
        stack.enter_context(mock.patch.object(engine.optimizer, "_restore_from_bit16_weights", lambda: None))
        path, client_state = real(engine, *args, **kwargs)
    if path is None:
        engine.optimizer.checkpoint_event_epilogue()
    else:
        client_state.pop(FROZEN, None)  # DeepSpeed hands these back too, and they would keep the file mapped.
        with_states = call.arguments["load_optimizer_states"] and not call.arguments["load_module_only"]
        restore_optimizer(engine, os.path.dirname(path), with_states=with_states)
    return path, client_state
