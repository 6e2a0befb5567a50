"""How much of its optimizer's states a rank keeps in RAM. All else that the job takes is measured while it runs."""

from __future__ import annotations

import ctypes
import math
import os
import socket
import threading
import time
import zlib
from typing import ClassVar

import torch
from deepspeed import comm
from deepspeed.accelerator import get_accelerator

from .. import environment, node_ram, patching
from ..job_ram import LOADERS, launchers_bytes, loaders_bytes, memory_of, reset_high_water
from . import USABLE_SHARE
from .states import LIBC, States

# Between two looks at the job's memory. Within these bounds, a rank that fills pages this fast stays within its margin.
_LEAST_LOOK_SECONDS, _MOST_LOOK_SECONDS, _FILLED_BYTES_PER_SECOND = 0.01, 0.05, 8 * 2**30
# A job's own memory still grows in its first steps, so that many times its peak is kept free in each of them.
_EARLY_PEAKS = (1.3, 1.1)
# In the node's reserves: states go back to the drive while less than the first is free, and come in above the second.
_SHORT_RESERVES, _AMPLE_RESERVES = 1.25, 1.5
# Counting the memory of data loaders walks their page tables, which may take this share of the time.
_COUNTING_SHARE = 0.01


def return_freed_memory() -> None:
    """malloc otherwise keeps the gaps in its heap."""
    LIBC.malloc_trim(ctypes.c_size_t(0))


def _of_this_node(*numbers: int) -> list[list[int]]:
    """For each of the numbers, its value on each rank of this node. All ranks have to call it."""
    host, device = zlib.crc32(socket.gethostname().encode()), get_accelerator().current_device_name()
    rows = torch.zeros(comm.get_world_size(), 1 + len(numbers), dtype=torch.int64, device=device)
    rows[comm.get_rank()] = torch.tensor([host, *numbers], device=device)
    torch.distributed.all_reduce(rows)
    return [list(column) for column in zip(*(row[1:] for row in rows.tolist() if row[0] == host))]


def _in_gib(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:.2f} GiB"


def _say(text: str) -> None:
    """Between steps, the cursor is often at the end of a progress bar."""
    patching.say(text, before="\n")


class Budget:
    """The ranks of a node share what the user's limit leaves. Without one, each has what DeepSpeed's pool takes."""

    # Those of all engines in this process.
    open: ClassVar[list[Budget]] = []

    def __init__(self, states: States) -> None:
        Budget.open.append(self)
        LOADERS.unforked_bytes = lambda: sum(budget._states.ram_bytes for budget in Budget.open)
        self._states, self._limit_bytes = states, environment.ram_limit_bytes()
        self._reserve_bytes = node_ram.reserved_ram_bytes()
        self._steps, self._pid = 0, os.getpid()
        # The most that this process has needed beside its states, and the most that both may come to.
        self._peak_bytes, self._ceiling_bytes = 0, math.inf
        # What saves have announced, by whether the ranks share it. It is free by the next step, so it is no peak.
        self._saving_bytes: dict[bool, int] = {}
        self._memory, self._states_bytes = memory_of(), 0
        self._loaders_bytes, self._count_loaders_at = 0, 0.0
        self._node_ranks, self._has_said_short, self._has_said_above = 1, False, False
        # Once a job has passed its limit with no states in RAM, slowing it down would no longer keep the limit.
        self._is_within_limit = False
        self._lock, self._is_closed = threading.RLock(), threading.Event()
        self._share_limit()  # The gaps in malloc's heap can pass the limit in the very first backward pass.
        if self._is_within_limit and self._memory.high_water_bytes - self._memory.mapped_bytes > self._ceiling_bytes:
            # The weight files of `from_pretrained` have left a mark that would hide every peak below the limit.
            reset_high_water()
            self._memory = memory_of()
        threading.Thread(target=self._watch, name="nvmebench RAM", daemon=True).start()

    def _measure(self) -> int:
        """Returns what this process needs now beside its states. A new high-water mark shows what was missed."""
        before, now = self._memory, memory_of()
        states_before, self._states_bytes, self._memory = self._states_bytes, self._states.ram_bytes, now
        states_bytes, highest = max(states_before, self._states_bytes), now.held_bytes
        if now.high_water_bytes > before.high_water_bytes:
            highest = max(highest, now.high_water_bytes - max(before.mapped_bytes, now.mapped_bytes))
        if not self._saving_bytes:
            self._peak_bytes = max(self._peak_bytes, highest - states_bytes)
        return now.held_bytes - states_bytes

    def _give_back(self) -> None:
        states, needed_bytes = self._states, self._measure()
        # What one rank holds for all, the others have made room for.
        needed_bytes -= (self._node_ranks - 1) * self._saving_bytes.get(True, 0)
        saving_bytes = sum(self._saving_bytes.values())
        room_bytes = self._ceiling_bytes - max(self._peak_bytes + saving_bytes, needed_bytes)
        missing_bytes = _SHORT_RESERVES * self._reserve_bytes - node_ram.spare_ram_bytes() if states.ram_bytes else 0
        if missing_bytes > 0:
            room_bytes = min(room_bytes, states.ram_bytes - missing_bytes / self._node_ranks)
            if not self._has_said_short:
                self._has_said_short = True
                _say("This node is short of RAM, so optimizer states go back to the drive until it has more.")
        is_near_limit = self._is_within_limit and needed_bytes + saving_bytes > self._ceiling_bytes
        if (room_bytes < states.ram_bytes and states.ram_bytes) or is_near_limit:
            # Writing takes a while. A job has often grown by freed memory that malloc keeps, which can go at once.
            return_freed_memory()
        if room_bytes < states.wanted_bytes:
            states.keep_in_ram(room_bytes)

    def _look_seconds(self) -> float:
        if not self._states.ram_bytes and not self._is_within_limit:
            return _MOST_LOOK_SECONDS
        margin_bytes = (1 - USABLE_SHARE) * (self._limit_bytes or math.inf) / self._node_ranks
        return min(_MOST_LOOK_SECONDS, max(_LEAST_LOOK_SECONDS, margin_bytes / _FILLED_BYTES_PER_SECOND))

    def _watch(self) -> None:
        while not self._is_closed.wait(self._look_seconds()):
            with self._lock:
                if not self._is_closed.is_set():
                    self._give_back()

    def _count_loaders(self) -> None:
        began = time.monotonic()
        if self._limit_bytes and began >= self._count_loaders_at:
            self._loaders_bytes = max(self._loaders_bytes, loaders_bytes() + LOADERS.later_bytes())
            self._count_loaders_at = began + (time.monotonic() - began) / _COUNTING_SHARE

    def _report_share(self) -> None:
        states, ranks = self._states, self._node_ranks
        total, kept = ranks * states.pieces.total_bytes, ranks * states.wanted_bytes
        said = f"{kept / total:.0%} of this node's {_in_gib(total)} of optimizer states stay in RAM."
        if kept < total and not self._limit_bytes:
            said += " `nvmebench run --ram SIZE` keeps as many there as fit, which makes the steps faster."
        _say(said)

    def _warn_above(self, limit_bytes: int, others_bytes: int) -> None:
        if others_bytes > limit_bytes and not self._has_said_above:
            self._has_said_above = True
            _say(
                f"Warning: even with no optimizer states in RAM, this job takes {_in_gib(others_bytes)} on this node, "
                f"which is above its limit of RAM, {_in_gib(limit_bytes)}. Raise --ram, or let "
                "`nvmebench optimize --ram SIZE` find a config that fits."
            )

    def _share_limit(self) -> tuple[int, int]:
        """All ranks call this. Returns the node's peak beside its states, and how far below that its ranks are now."""
        with self._lock:
            now_bytes, peak_bytes, self._saving_bytes = self._measure(), self._peak_bytes, {}
        launcher_bytes = launchers_bytes(environment.RAM) if self._limit_bytes else 0
        peaks, rises, launchers = _of_this_node(
            peak_bytes + self._loaders_bytes, peak_bytes - now_bytes, launcher_bytes
        )
        with self._lock:
            self._node_ranks, others_bytes = len(peaks), sum(peaks) + min(launchers)
            if self._limit_bytes:
                self._ceiling_bytes = peak_bytes + (USABLE_SHARE * self._limit_bytes - others_bytes) / len(peaks)
                self._is_within_limit = others_bytes <= self._limit_bytes
        return others_bytes, sum(rises)

    def begin_step(self) -> None:
        """All ranks call this before each optimizer step, when they have seen what the passes take."""
        self._count_loaders()
        others_bytes, rise_bytes = self._share_limit()
        with self._lock:
            states = self._states
            growth = _EARLY_PEAKS[self._steps] if self._steps < len(_EARLY_PEAKS) else 1
            within_limit_bytes = self._ceiling_bytes - growth * self._peak_bytes
            room_bytes = within_limit_bytes if self._limit_bytes else states.pieces.default_ram_bytes
            spare_bytes = node_ram.spare_ram_bytes() - _AMPLE_RESERVES * self._reserve_bytes - rise_bytes
            states.keep_in_ram(min(room_bytes, states.ram_bytes + max(0, spare_bytes) / self._node_ranks))
            self._steps += 1
        if self._steps == len(_EARLY_PEAKS) + 1 and comm.get_rank() == 0:
            self._report_share()
        if self._limit_bytes and comm.get_local_rank() == 0:
            self._warn_above(self._limit_bytes, others_bytes)

    def make_room(self, size_bytes: int, *, is_shared: bool = False) -> None:
        """For a save, which takes this much more until the next step: on each rank, or on one of the node's."""
        with self._lock:
            self._measure()
            self._saving_bytes[is_shared] = size_bytes // (self._node_ranks if is_shared else 1)
            self._give_back()

    def least_ram_bytes(self) -> int:
        """This process's peak since its optimizer was made, had it kept no states in RAM."""
        with self._lock:
            self._measure()
            return self._peak_bytes

    def close(self) -> None:
        if os.getpid() == self._pid:  # A fork has neither the threads nor the states.
            with self._lock:
                Budget.open.remove(self)
                self._is_closed.set()
                self._states.close()
