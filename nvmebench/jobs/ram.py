"""The peak RAM of a launched job on this node: the pages that the kernel cannot take back, each counted once."""

import mmap
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from nvmebench.host.toolchain import is_compiling
from nvmebench.jobs.messages import Message
from nvmebench.runtime.job_ram import memory_of, reset_high_water, share_bytes

# Finding the pages that processes share walks their page tables, which may take this share of the time.
_COUNTING_SHARE = 0.02


def _page_faults(pid: int) -> int:
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return int(fields[7]) + int(fields[9])


class _ProcessPeak:
    """The kernel's high-water mark misses no peak, however short, but includes the files that were mapped then."""

    def __init__(self, pid: int) -> None:
        self._pid, self._faults, self._memory = pid, _page_faults(pid), memory_of(pid)
        self.peak_bytes = self._memory.held_bytes

    def look(self) -> None:
        before, faults_before, self._faults = self._memory, self._faults, _page_faults(self._pid)
        now = self._memory = memory_of(self._pid)
        fewest_mapped, most_mapped = sorted((before.mapped_bytes, now.mapped_bytes))
        peaks = [self.peak_bytes, now.held_bytes]
        is_unmapped = now.mapped_bytes < before.mapped_bytes
        if now.high_water_bytes > before.high_water_bytes or is_unmapped:
            # If files came or went meanwhile, the mark does not say how many were there. Page faults narrow that down.
            faulted_bytes = before.held_bytes + (self._faults - faults_before) * mmap.PAGESIZE
            peaks.append(now.high_water_bytes - most_mapped)
            peaks.append(min(now.high_water_bytes - fewest_mapped, faulted_bytes))
        self.peak_bytes = max(peaks)
        if is_unmapped:  # The old mark would hide every peak that is smaller than those files.
            reset_high_water(self._pid)
            self._memory = memory_of(self._pid)


class JobRam:
    """The sum of the processes' own peaks, less what is in several of them. Compilers are left out: they run once."""

    def __init__(self) -> None:
        # The peak before DeepSpeed first read its config, and the one since.
        self._preparing_bytes: int | None = None
        self._recent_bytes = 0
        self._peaks: dict[int, _ProcessPeak] = {}
        # By process: the part of its pages that others account for.
        self._shared_bytes: dict[int, int] = {}
        self._seen: set[int] = set()
        self._count_at = 0.0
        # By step and process: what a rank's data loaders will add from the second epoch on.
        self._later_bytes: dict[int, dict[int, int]] = {}

    @property
    def peak_bytes(self) -> int:
        return max(self._preparing_bytes or 0, self._recent_bytes)

    def end_preparing(self) -> None:
        """Helpers that have ended by now, as those that tokenize do, take no room beside the ranks."""
        if self._preparing_bytes is None:
            self._preparing_bytes, self._recent_bytes = self._recent_bytes, 0

    def _total_bytes(self) -> int:
        for pid, peak in list(self._peaks.items()):
            try:
                peak.look()
            except OSError:
                del self._peaks[pid]
        counted = self._peaks.keys() & self._shared_bytes.keys()
        return sum(self._peaks[pid].peak_bytes - self._shared_bytes[pid] for pid in counted)

    def look(self) -> None:
        """It takes microseconds for each process."""
        self._recent_bytes = max(self._recent_bytes, self._total_bytes())

    def _count(self, processes: Sequence[psutil.Process], *more_pids: int) -> None:
        began, self._shared_bytes = time.monotonic(), {}
        pids = [process.pid for process in processes if not is_compiling([process])]
        for pid in dict.fromkeys([*pids, *more_pids]):
            with suppress(OSError):
                if pid not in self._peaks:
                    self._peaks[pid] = _ProcessPeak(pid)
                # Of two looks at a process that grows or shrinks, the smaller one errs towards more RAM.
                held_bytes, own_bytes = memory_of(pid).held_bytes, share_bytes(pid)
                self._shared_bytes[pid] = max(0, min(held_bytes, memory_of(pid).held_bytes) - own_bytes)
        self._count_at = began + (time.monotonic() - began) / _COUNTING_SHARE

    def follow(self, alive: Sequence[psutil.Process]) -> None:
        """A process counts once it has been seen twice. Until it starts its program, it shows its parent's memory."""
        known = [process for process in alive if process.pid in self._seen]
        self._seen = {process.pid for process in alive}
        if time.monotonic() >= self._count_at:
            self._count(known)

    def count_after_step(self, alive: Sequence[psutil.Process], message: Message) -> None:
        """The rank that sent the message waits meanwhile."""
        self._count(alive, message.pid)
        of_step = self._later_bytes.setdefault(message.count, {})
        of_step[message.pid] = message.later_bytes
        self._recent_bytes = max(self._recent_bytes, self._total_bytes() + sum(of_step.values()))

    def figures(self, rank: int, ranks: Collection[int]) -> dict[str, int]:
        """For the record of one of the node's ranks."""
        peaks = {pid: self._peaks[pid].peak_bytes for pid in ranks if pid in self._peaks}
        return {
            "peak_ram_bytes": peaks.get(rank, 0),
            "others_ram_bytes": self._recent_bytes - sum(peaks.values()),
            "preparing_ram_bytes": self._preparing_bytes or 0,
        }
