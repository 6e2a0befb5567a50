"""Switching between ordinary and huge pages in a process that was started with glibc's tunable for huge ones."""

import ctypes
import mmap

from nvmebench.host.limits import status_field
from nvmebench.units import KIB

_PR_SET_THP_DISABLE = 41
_LIBC = ctypes.CDLL(None)


def allow_huge_pages(allowed: bool) -> None:
    """For memory that is touched from now on, here and in any process that is started from here."""
    _LIBC.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (not allowed, 0, 0, 0)))


def return_free_memory() -> None:
    """Otherwise the next buffer could get the very pages of the last."""
    _LIBC.malloc_trim(0)


def hold_scattered_pages(size_bytes: int) -> mmap.mmap | None:
    """The kernel hands out its most scattered pages first, and transfers from those are slow.

    In a job they go to the model, long before a swap buffer is made. Here they go to this memory.
    """
    return mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE) if size_bytes else None


def huge_bytes() -> int:
    return int(status_field("AnonHugePages", "/proc/self/smaps_rollup")) * KIB
