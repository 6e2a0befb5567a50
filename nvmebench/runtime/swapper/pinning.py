"""Pinning ZeRO-3's buffer of gradients for a GPU, in no more RAM than its own size.

DeepSpeed fills that buffer with zeros and then has torch copy it to pinned memory, whose size torch rounds up to a
power of two. So a job holds up to three times the buffer as it starts, and up to twice afterwards.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable
from typing import Any

import torch

_LEAST_BYTES = 2**20


class _Pages(mmap.mmap):
    """They are shared with a forked data loader, as CUDA's own are, so that it keeps no copy of them."""

    _owner_pid = 0

    def pin(self, address: int) -> None:
        cuda: Any = torch.cuda
        cuda.check_error(int(cuda.cudart().cudaHostRegister(address, len(self), 0)))
        # This keeps what `__del__` needs, which may run while Python shuts down and its modules are gone.
        self._cuda, self._getpid, self._address, self._owner_pid = cuda, os.getpid, address, os.getpid()

    def __del__(self) -> None:
        """CUDA must be done with the pages before they go back to the kernel."""
        if self._owner_pid and self._owner_pid == self._getpid():
            self._cuda.synchronize()
            self._cuda.cudart().cudaHostUnregister(self._address)


def pin_zeros_leanly(pin_memory: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the accelerator's `pin_memory`. It empties a large tensor of zeros, and passes on all others."""
    size_bytes = tensor.numel() * tensor.element_size()
    if args or kwargs or size_bytes < _LEAST_BYTES or torch.count_nonzero(tensor):
        return pin_memory(tensor, *args, **kwargs)
    pages = _Pages(-1, size_bytes)
    pinned = torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape)
    tensor.data = tensor.new_empty(0)
    pages.pin(pinned.data_ptr())
    return pinned
