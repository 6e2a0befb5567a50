"""Switching between ordinary and huge pages in a process that was started with glibc's tunable for huge ones."""

import ctypes
import mmap

from nvmebench.host.limits import status_field
from nvmebench.units import KIB, MIB

_PR_SET_THP_DISABLE = 41
_MAX_BALLAST_BYTES = 64 * MIB
_LIBC = ctypes.CDLL(None)


def allow_huge_pages(allowed: bool) -> None:
    """For memory that is touched from now on, here and in any process that is started from here."""
    _LIBC.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (not allowed, 0, 0, 0)))


def return_free_memory() -> None:
    """Otherwise the next buffer could get the very pages of the last."""
    _LIBC.malloc_trim(0)


class Padding:
    """Holds on to the pages of the first buffers that are freed.

    The kernel hands out its most scattered pages first. Without this, every buffer would get those very pages, which
    would make ordinary pages look slower than they are in a job.
    """

    def __init__(self) -> None:
        self._held: list[mmap.mmap] = []

    def take(self, size_bytes: int) -> None:
        total = size_bytes + sum(map(len, self._held))
        if size_bytes and total <= _MAX_BALLAST_BYTES:
            self._held.append(mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))

    def release(self) -> None:
        self._held.clear()


def huge_bytes(process: int | None = None) -> int:
    return int(status_field("AnonHugePages", f"/proc/{process or 'self'}/smaps_rollup")) * KIB
