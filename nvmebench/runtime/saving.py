"""Saving an ordinary ZeRO-3 checkpoint from a job that swaps, in such a way that a kill spoils no earlier one."""

from __future__ import annotations

import glob
import inspect
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from deepspeed import comm
from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine

from . import swap_files
from .mapped_files import MappedFiles, write_through
from .stored_shards import FROZEN, MASTERS, OFFLOADED, OPTIMIZER, is_optimizer_shard
from .swapper.budget import Budget
from .swapper.optimizer import STATE_NAMES, WEIGHTS

# How the name ends of the hidden folder in which a tag's replacement is put together, and the folders within that.
_STAGING, _NEW, _OLD = ".nvmebench-saving", "new", "old"

# What the pages on their way into a checkpoint may take of a rank's RAM.
_PASSING_BYTES = 192 * 2**20


def _map_our_file(optimizer: Any, files: MappedFiles) -> dict[int, dict[str, Any]]:
    """The states of each swapped sub-group, by their names."""
    states, sizes = optimizer.swapped_states, optimizer.fp16_partitioned_groups_flat_numel
    states.complete_file()
    optimizer.budget.make_room(_PASSING_BYTES)
    part = files.fp32_parts(states.path)
    return {
        index: {name: part(states.file_offset(state, start), sizes[index]) for state, name in enumerate(STATE_NAMES)}
        for index, start in optimizer.state_starts.items()
    }


def _map_deepspeeds_files(optimizer: Any, files: MappedFiles) -> dict[int, dict[str, Any]]:
    mapped, swapper, sizes = {}, optimizer.optimizer_swapper, optimizer.fp16_partitioned_groups_flat_numel
    for index, master in enumerate(optimizer.fp32_partitioned_groups_flat):
        if optimizer._swappable_optimizer_subgroup(index):
            state = optimizer.optimizer.state.get(master, {})
            tensors = {WEIGHTS: master, **{name: state[name] for name in swap_files.swapped_state_names(state, master)}}
            paths = {name: swap_files.swap_file(swapper.swap_folder, each) for name, each in tensors.items()}
            mapped[index] = {name: files.tensor(path, sizes[index], swapper.dtype) for name, path in paths.items()}
    return mapped


class _Writer(TorchCheckpointEngine):  # type: ignore[misc]
    """Writes the contents of the swap files where DeepSpeed has only a placeholder or a recycled buffer."""

    def __init__(self, engine: Any) -> None:
        super().__init__()
        self._engine = engine

    def _with_frozen(self, fragments: dict[str, Any], files: MappedFiles) -> dict[str, Any]:
        filled = type(fragments)(fragments)
        for name, parameter in swap_files.swapped_parameters(self._engine).items():
            if name in filled:
                swapper = parameter.nvme_swapper
                filled[name] = files.tensor(swapper.get_path(parameter), parameter.ds_tensor.ds_numel, swapper.dtype)
        return filled

    def _with_sub_groups(self, shard: dict[str, Any], files: MappedFiles) -> dict[str, Any]:
        optimizer = self._engine.optimizer
        masters, states = list(shard[MASTERS]), dict(shard[OPTIMIZER]["state"])
        mapped = (_map_our_file if swap_files.states_of(optimizer) else _map_deepspeeds_files)(optimizer, files)
        for index, position in swap_files.state_positions(optimizer).items():
            if index in mapped:
                masters[index] = mapped[index].pop(WEIGHTS)
                if position in states:
                    states[position] = {**states[position], **mapped[index]}
        return {**shard, MASTERS: masters, OPTIMIZER: {**shard[OPTIMIZER], "state": states}}

    def save(self, state_dict: dict[str, Any], path: str) -> None:
        files = MappedFiles()
        if state_dict.get(FROZEN):
            state_dict = {**state_dict, FROZEN: self._with_frozen(state_dict[FROZEN], files)}
        if is_optimizer_shard(path):
            state_dict = {**state_dict, OPTIMIZER: self._with_sub_groups(state_dict[OPTIMIZER], files)}
        files.save(state_dict, path)
        _sync_folder(os.path.dirname(path))


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    with suppress(OSError):  # Some network file systems cannot sync a folder, and need not.
        os.fsync(descriptor)
    os.close(descriptor)


def put_back_replaced(save_dir: str) -> None:
    """A kill between the two renames of a replacement leaves the old tag hidden, and none in its place."""
    for old in glob.glob(os.path.join(glob.escape(save_dir), f".*{_STAGING}", _OLD)):
        folder = os.path.join(save_dir, os.path.basename(os.path.dirname(old))[1 : -len(_STAGING)])
        if not os.path.exists(folder):
            with suppress(FileNotFoundError):  # Another rank was quicker.
                os.rename(old, folder)


def _clear_staging(staging: str, folder: str) -> None:
    """Also after a replacement that was killed. Files that the user's script put into the old folder are kept."""
    old = os.path.join(staging, _OLD)
    put_back_replaced(os.path.dirname(folder))
    for name in os.listdir(old) if os.path.exists(old) else ():
        is_of_checkpoint = name == OFFLOADED or name.endswith(("_model_states.pt", "_optim_states.pt"))
        if not is_of_checkpoint and not os.path.lexists(os.path.join(folder, name)):
            os.rename(os.path.join(old, name), os.path.join(folder, name))
    shutil.rmtree(staging, ignore_errors=True)


def _replace(staging: str, folder: str) -> None:
    """Every rank tries, and on each file system exactly one wins the first rename, whether nodes share it or not."""
    claimed = os.path.join(staging, f"rank{comm.get_rank()}")
    try:
        os.rename(os.path.join(staging, _NEW), claimed)
    except FileNotFoundError:
        return
    with suppress(FileNotFoundError):
        os.rename(folder, os.path.join(staging, _OLD))
    os.rename(claimed, folder)
    _sync_folder(os.path.dirname(folder))
    _clear_staging(staging, folder)


def _write_latest(save_dir: str, tag: str) -> None:
    partial = os.path.join(save_dir, f".latest-of-rank{comm.get_rank()}")
    with open(partial, "wb") as stream:
        stream.write(os.fsencode(tag))
        write_through(stream)
    os.replace(partial, os.path.join(save_dir, "latest"))
    _sync_folder(save_dir)


def gather_16bit_weights(real: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    """Rank 0 is about to hold the whole model, so the ranks make room for that in equal parts."""
    parameters = [each for each in engine.module.parameters() if hasattr(each, "ds_id")]
    model_bytes = sum(each.ds_numel * each.element_size() for each in parameters)
    for budget in list(Budget.open):
        budget.make_room(model_bytes, is_shared=True)
    if swap_files.states_of(engine.optimizer):
        comm.barrier()
    return real(engine, *args, **kwargs)


def save_checkpoint(real: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    """Trainer, accelerate and Lightning save a tag again. The old one is replaced only once the new one is whole."""
    call = inspect.signature(real).bind(engine, *args, **kwargs)
    call.apply_defaults()
    save_dir, tag, is_latest = (call.arguments[name] for name in ("save_dir", "tag", "save_latest"))
    has_own_writer = type(engine.checkpoint_engine) is not TorchCheckpointEngine
    if not save_dir or (has_own_writer and not swap_files.swaps_anything(engine)):
        return real(engine, *args, **kwargs)
    tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
    folder = os.path.realpath(os.path.join(save_dir, tag))
    staging = os.path.join(os.path.dirname(folder), f".{os.path.basename(folder)}{_STAGING}")

    swap_files.finish_transfers(engine)
    # Rank 0 goes first. The other nodes then find something left only if they do not share its file system.
    for has_turn in (engine.global_rank == 0, engine.local_rank == 0):
        if has_turn:
            _clear_staging(staging, folder)
        comm.barrier()
    replaces = swap_files.highest_of_ranks(engine, len(glob.glob(os.path.join(glob.escape(folder), "*_states.pt"))))
    call.arguments.update({"save_dir": staging, "tag": _NEW} if replaces else {}, save_latest=False)
    with swap_files.ordinary_checkpoints(engine, _Writer(engine)):
        result = real(*call.args, **call.kwargs)
    comm.barrier()
    if replaces:
        _replace(staging, folder)
        comm.barrier()
        if engine.global_rank == 0:
            engine._copy_recovery_script(save_dir)
    if is_latest and swap_files.rank_on_storage(engine) == 0:
        _write_latest(os.fspath(save_dir), tag)
    comm.barrier()
    return result
