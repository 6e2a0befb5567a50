"""The ways from a tensor to a file: DeepSpeed's handles, and the memory that each kind works on."""

from collections import deque
from collections.abc import Sequence
from itertools import chain, count, takewhile
from typing import Any

import torch

from nvmebench.aio_setting import Setting
from nvmebench.drive.workers.child import cuda
from nvmebench.drive.workers.child.operator import load_aio
from nvmebench.workload import Traffic

_BYTE = torch.empty(0, dtype=torch.uint8)
_MAX_THREADS = 1024
# An I/O thread that drops the last C++ reference to a tensor needs the GIL, and DeepSpeed before 0.18.4
# waits for that thread while holding the GIL: a deadlock. A view is a C++ reference that outlasts the thread's.
# Each is kept beside its tensor.
_KEPT_VIEWS: deque[tuple[torch.Tensor, torch.Tensor]] = deque(maxlen=4096)


class AioBackend:
    """`aio_handle` on locked host memory, with a pool of handles: destroying one takes longer than a sample."""

    def __init__(self, pool_slots: int) -> None:
        self._operator = load_aio()
        self._pool_slots = pool_slots
        self._handles: dict[tuple[Setting, bool], Any] = {}
        self._last_used: dict[tuple[Setting, bool], int] = {}
        self._clock = count()
        self._allocator = self._operator.aio_handle(4096, 1, False, True, 1)
        # Before 0.19.4, memory counts as locked only for the handle that locked it, and only from its first byte.
        # Anything else is silently copied through a bounce buffer.
        self._shares_locks = hasattr(self._allocator, "is_pinned")
        self._locked: torch.Tensor | None = None
        self._pinned: list[tuple[Any, torch.Tensor]] = []

    def handle(self, setting: Setting, second: bool = False) -> Any:
        key, now = (setting, second), next(self._clock)
        self._last_used[key] = now
        while key not in self._handles and self._handles and not self._has_room(setting):
            # Deep and long unused goes first; the latest is kept, since its twin may be the one being made.
            del self._handles[max(self._handles, key=lambda k: k[0].aio_slots * (now - 1 - self._last_used[k]))]
        if key not in self._handles:
            self._handles[key] = self._operator.aio_handle(*setting.handle_arguments)
        return self._handles[key]

    def handle_for(self, traffic: Traffic, setting: Setting, second: bool = False) -> Any:
        return self.handle(setting, second)

    def discard_handles(self, setting: Setting) -> None:
        for second in (False, True):
            self._handles.pop((setting, second), None)

    def _has_room(self, setting: Setting) -> bool:
        pooled = [setting, *(key[0] for key in self._handles)]
        threads = sum(member.intra_op_parallelism for member in pooled)
        return sum(member.aio_slots for member in pooled) <= self._pool_slots and threads <= _MAX_THREADS

    def free(self) -> None:
        # The views stay, since a thread may not have dropped its reference yet. They only let go of the memory.
        for tensor in takewhile(len, chain.from_iterable(reversed(_KEPT_VIEWS))):
            tensor.data = tensor.new_empty(0)
        if self._locked is not None:
            self._allocator.free_cpu_locked_tensor(self._locked)
        self._locked = None

    def allocate(self, size_bytes: int) -> torch.Tensor:
        """The memory that the data starts from and ends in."""
        if not self._shares_locks:
            return torch.empty(size_bytes, dtype=torch.uint8)
        locked: torch.Tensor = self._allocator.new_cpu_locked_tensor(size_bytes, _BYTE)
        self._locked = locked
        return locked

    def for_gpu(self, tensor: torch.Tensor) -> torch.Tensor:
        """What the handle works on in place of this part of the host memory, for bytes that the GPU has or needs."""
        return tensor

    def pin(self, handle: Any, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor with these contents that `handle` transfers without a copy."""
        own = tensor.detach()
        if not self._shares_locks:
            own = handle.new_cpu_locked_tensor(len(tensor), _BYTE).copy_(tensor)
            self._pinned.append((handle, own))
        _KEPT_VIEWS.append((own, own.view(-1)))
        return own

    def unpin(self) -> None:
        while self._pinned:
            handle, tensor = self._pinned.pop()
            handle.free_cpu_locked_tensor(tensor)

    def before_write(self, tensors: Sequence[torch.Tensor]) -> None:
        """Timed work that brings the data to where the handle takes it from."""

    def after_read(self, tensors: Sequence[torch.Tensor]) -> None:
        """Timed work that brings the data to where the job needs it."""

    def after_stamping(self, tensors: Sequence[torch.Tensor]) -> None:
        """Untimed: stamping is over, and a transfer follows. The GPU has or needs the bytes of these tensors."""


class _GpuBackend(AioBackend):
    def __init__(self, pool_slots: int, gpu: int) -> None:
        self._device = cuda.select_device(gpu)
        super().__init__(pool_slots)
        # Before 0.19.4, a GPU job's swap buffers are pinned by CUDA, which every handle takes without a copy.
        self._is_pinned_by_cuda, self._shares_locks = not self._shares_locks, True

    def allocate(self, size_bytes: int) -> torch.Tensor:
        return cuda.pinned_bytes(size_bytes) if self._is_pinned_by_cuda else super().allocate(size_bytes)


class BounceBackend(_GpuBackend):
    """`aio_handle` for bytes that the GPU has or needs: the copy and the synchronisation are part of the time."""

    def after_stamping(self, tensors: Sequence[torch.Tensor]) -> None:
        self._mirrors = {id(tensor): tensor.to(self._device, copy=True) for tensor in tensors}
        cuda.synchronize()

    def before_write(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            tensor.copy_(self._mirrors[id(tensor)], non_blocking=True)
        cuda.synchronize()

    def after_read(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            self._mirrors[id(tensor)].copy_(tensor, non_blocking=True)
        cuda.synchronize()


class GdsBackend(_GpuBackend):
    """As in a job with use_gds. The first gds_handle configures cuFile for good: one setting a process.

    The parameters have a gds_handle, which gives host memory to libaio with one thread. All else has an aio_handle.
    """

    def __init__(self, pool_slots: int, gpu: int, setting: Setting) -> None:
        super().__init__(pool_slots, gpu)
        self._setting = setting
        self._pair = [cuda.load_gds().gds_handle(*setting.handle_arguments) for _ in range(2)]

    def handle_for(self, traffic: Traffic, setting: Setting, second: bool = False) -> Any:
        assert setting == self._setting
        return self._pair[second] if traffic.gpu_ops else self.handle(setting.on_libaio, second)

    def allocate(self, size_bytes: int) -> torch.Tensor:
        self._host, self._registered = super().allocate(size_bytes), cuda.device_bytes(size_bytes, self._device)
        self._pair[0].pin_device_tensor(self._registered)
        return self._host

    def for_gpu(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._registered.narrow(0, tensor.data_ptr() - self._host.data_ptr(), len(tensor))

    def after_stamping(self, tensors: Sequence[torch.Tensor]) -> None:
        cuda.synchronize()  # cuFile does not wait for CUDA's streams.
