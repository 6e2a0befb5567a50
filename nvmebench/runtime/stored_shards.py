"""Reading one rank's part of a ZeRO-3 checkpoint as an ordinary one, whoever saved it.

A checkpoint that stock DeepSpeed saved with the optimizer on NVMe is complete, but in two parts. A swapped sub-group's
weights and moments are files under `offloaded_tensors`, and what stands for them in `*_optim_states.pt` is empty, or
with pipelining a recycled buffer. Step counts, learning rates, the loss scale and unswapped sub-groups are only there.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from . import Refusal
from .mapped_files import MappedFiles
from .swap_files import swap_file, swapped_state_names

# DeepSpeed's own names within a checkpoint. OPTIMIZER is the key of both ZeRO's shard and torch's state within it.
OPTIMIZER, MASTERS, FROZEN = "optimizer_state_dict", "fp32_flat_groups", "frozen_param_fragments"
OFFLOADED = "offloaded_tensors"
COPY_ALL = f"Copy the whole checkpoint, with the {OFFLOADED} of every node."


def is_optimizer_shard(path: str) -> bool:
    return "zero_pp_rank_" in os.path.basename(path) and path.endswith("optim_states.pt")


def is_lost(fragment: torch.Tensor) -> bool:
    """Stock DeepSpeed saves the scalar 1 in place of a frozen parameter that is on NVMe."""
    return not fragment.dim()


def offloaded_folder(folder: str, rank: int) -> str:
    """Old releases, which could save only one rank from NVMe, made no folder for it."""
    of_rank = os.path.join(folder, OFFLOADED, f"rank{rank:02d}")
    return of_rank if rank or os.path.isdir(of_rank) else os.path.dirname(of_rank)


def _mapped(folder: str, placeholder: Any, elements: int, files: MappedFiles) -> torch.Tensor:
    path = swap_file(folder, placeholder)
    if not os.path.isfile(path) or os.path.getsize(path) < elements * placeholder.element_size():
        raise Refusal(f"{path} is missing or too short. {COPY_ALL}")
    return files.tensor(path, elements, placeholder.dtype)


def as_ordinary(
    shard: dict[str, Any], offloaded: str, sizes: Sequence[int], positions: Mapping[int, int], files: MappedFiles
) -> dict[str, Any]:
    """`sizes` are the elements of each sub-group, and `positions` their keys in the optimizer's state."""
    masters, states = list(shard[MASTERS]), dict(shard[OPTIMIZER]["state"])
    for index, position in positions.items():
        master, state = masters[index], states.get(position, {})
        names = swapped_state_names(state, master)
        # A file alone does not tell: DeepSpeed also saves those that earlier jobs left in its swap folder.
        has_file = hasattr(master, "ds_id") and os.path.exists(swap_file(offloaded, master))
        if names or (sizes[index] and not master.numel()) or (has_file and not state):
            masters[index] = _mapped(offloaded, master, sizes[index], files)
        if names:
            states[position] = {
                **state,
                **{name: _mapped(offloaded, state[name], sizes[index], files) for name in names},
            }
    return {**shard, MASTERS: masters, OPTIMIZER: {**shard[OPTIMIZER], "state": states}}
