"""Where a running ZeRO-3 job keeps its swapped tensors, and how to reach them between two steps."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import deepspeed
import torch
from deepspeed import comm
from packaging.version import Version

from . import Refusal
from .mapped_files import MappedFiles, write_through
from .swapper.states import States


def swapped_parameters(engine: Any) -> dict[str, Any]:
    """Those whose partition is on NVMe, under the names that checkpoints give them."""
    named = engine.param_names.items()
    return {name: each for each, name in named if hasattr(each, "ds_id") and each.ds_tensor.final_location == "nvme"}


def states_of(optimizer: Any) -> States | None:
    """None unless nvmebench's swapper holds them. The swap files of the optimizer are otherwise DeepSpeed's."""
    return getattr(optimizer, "swapped_states", None)


def swaps_anything(engine: Any) -> bool:
    return bool(engine.optimizer.swap_optimizer or swapped_parameters(engine))


def rank_on_storage(engine: Any) -> int:
    """Among the ranks that save into one folder."""
    return int(engine.local_rank if engine.use_node_local_storage() else engine.global_rank)


def highest_of_ranks(engine: Any, number: int) -> int:
    found = torch.tensor([number], device=engine.device)
    comm.all_reduce(found, op=comm.ReduceOp.MAX)
    return int(found.item())


def require_supported(engine: Any) -> None:
    """These features keep optimizer state in further places, which the repairs do not cover."""
    optimizer, is_old = engine.optimizer, Version(deepspeed.__version__).release < (0, 20, 4)
    features = {
        "Muon before DeepSpeed 0.20.4": is_old and getattr(optimizer, "use_muon", False),
        "an offload_optimizer.ratio below 1 before DeepSpeed 0.20.4": is_old and optimizer.partial_offload != 1,
        "ZenFlow": getattr(optimizer, "zenflow", False),
        "SuperOffload": hasattr(optimizer, "superoffload_cpu_optimizer"),
    }
    for feature in (feature for feature, is_used in features.items() if is_used and optimizer.swap_optimizer):
        raise Refusal(
            f"With {feature} and the optimizer on NVMe, nvmebench cannot save or restore all of the optimizer's state. "
            "Set offload_optimizer.device to cpu, or do without that feature."
        )


def muon_momenta_in_ram(optimizer: Any) -> dict[int, torch.Tensor]:
    """By sub-group. With `save_muon_momentum_buffer_in_memory`, Muon steps these and not what its state holds."""
    return getattr(optimizer, "muon_momentum_buffer_partitioned_groups_flat", {})


def swaps_moments(optimizer: Any, index: int) -> bool:
    """A swapped sub-group's moments stay in RAM if Muon holds them there, or the second Adam of a `ratio` does."""
    if not optimizer._swappable_optimizer_subgroup(index) or index in muon_momenta_in_ram(optimizer):
        return False
    return optimizer.partial_offload == 1 or optimizer._sub_group_optimizer(index) is optimizer.optimizer


def state_id(name: str, master: Any) -> str:
    return f"{name}-{master.ds_id}"


def swapped_state_names(state: dict[str, Any], master: Any) -> list[str]:
    """The swapper gives this id to each state that it takes over, and names the state's file after it."""
    return [
        name
        for name, value in state.items()
        if hasattr(value, "ds_id") and hasattr(master, "ds_id") and value.ds_id == state_id(name, master)
    ]


def swap_file(folder: str, tensor: Any) -> str:
    return os.path.join(folder, f"{tensor.ds_id}.tensor.swp")


def state_positions(optimizer: Any) -> dict[int, int]:
    """For each sub-group, its key in a saved optimizer's `state`. torch counts through one group after another."""
    ordered = sorted(range(len(optimizer.fp16_groups)), key=optimizer.sub_group_to_group_id.__getitem__)
    return {sub_group: position for position, sub_group in enumerate(ordered)}


def finish_transfers(engine: Any) -> None:
    """Afterwards the swap files are up to date, and no swapped partition is in a buffer."""
    optimizer = engine.optimizer
    optimizer.checkpoint_event_prologue()
    if optimizer.swap_optimizer:
        swapper = optimizer.optimizer_swapper
        # With pipeline_write, the functions `safe_set_*` leave their write in flight.
        if getattr(swapper, "swap_ops", {}).get("async_swap_out"):
            swapper._complete_swap_out("async_swap_out")
        swapper.flush_gradients()
    for parameter in swapped_parameters(engine).values():
        parameter.nvme_swapper.synchronize_reads()
        parameter.nvme_swapper.synchronize_writes()
        parameter.nvme_swapper.remove_partition_and_release_buffers([parameter])


def write_swap_file(path: str, values: torch.Tensor, dtype: torch.dtype, swapper: Any, files: MappedFiles) -> None:
    """In place, as DeepSpeed writes it, and padded for this job's parallelism."""
    padding = torch.zeros(swapper._io_aligned_numel(values.numel()) - values.numel(), dtype=dtype)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as stream:
        for chunk in files.chunks(values):
            stream.write(chunk.to(dtype).view(torch.uint8).numpy().data)
        stream.write(padding.view(torch.uint8).numpy().data)
        write_through(stream)


@contextmanager
def ordinary_checkpoints(engine: Any, checkpoint_engine: Any) -> Iterator[None]:
    """Meanwhile the engine saves and loads through `checkpoint_engine`, and leaves `offloaded_tensors` alone."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(engine, "checkpoint_engine", checkpoint_engine))
        for name in ("zero_nvme_offload_optimizer", "zero_has_nvme_offload"):
            if hasattr(type(engine), name):
                stack.enter_context(mock.patch.object(engine, name, lambda: False))
        yield
