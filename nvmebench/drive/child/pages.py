"""Switching between ordinary and huge pages in a process that was started with glibc's tunable for huge ones."""

import ctypes
import mmap

from nvmebench.host.limits import status_field
from nvmebench.units import KIB

_PR_SET_THP_DISABLE = 41
# The padding takes this share at once, and the rest as buffers are freed.
_FIRST_SHARE = 0.25
_LIBC = ctypes.CDLL(None)


def allow_huge_pages(allowed: bool) -> None:
    """For memory that is touched from now on, here and in any process that is started from here."""
    _LIBC.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (not allowed, 0, 0, 0)))


def return_free_memory() -> None:
    """Otherwise the next buffer could get the very pages of the last."""
    _LIBC.malloc_trim(0)


def _touched(size_bytes: int) -> mmap.mmap:
    return mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)


def take_and_free(size_bytes: int) -> None:
    """The next buffer gets these pages in reverse order, so that the kernel cannot join any two in a request."""
    _touched(size_bytes).close()


class Padding:
    """Holds the pages on which transfers are slow, up to `most_bytes`, so that buffers get the ones that a job's get.

    The kernel first hands out its most scattered pages, and those that were just freed, in reverse order. In a job
    those mostly go to the model, and its large swap buffers lie on pages that follow each other.
    """

    def __init__(self, most_bytes: int) -> None:
        self._held: list[mmap.mmap] = []
        self._left_bytes = most_bytes
        self.take(int(_FIRST_SHARE * most_bytes))

    def take(self, size_bytes: int) -> None:
        if size_bytes := min(size_bytes, self._left_bytes):
            self._held.append(_touched(size_bytes))
            self._left_bytes -= size_bytes


def huge_bytes() -> int:
    return int(status_field("AnonHugePages", "/proc/self/smaps_rollup")) * KIB
