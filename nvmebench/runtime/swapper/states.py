"""One rank's fp32 weights and Adam moments, in pieces that either stay in RAM or pass through a few locked buffers.

Each buffer has a DeepNVMe handle of its own, and serves every fourth piece that is on the drive. Once Adam is done with
it, the buffer's write and its next read are queued together. That is safe because each of a handle's threads works
through its own slice of the buffer in the order of the calls. After its last piece a buffer reads its first again, so
the last writes of a step and the first reads of the next run behind the forward and backward passes.
"""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import resource
import tempfile
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import cycle
from typing import Any, NoReturn

import deepspeed
import torch
from deepspeed.ops.op_builder import AsyncIOBuilder
from packaging.version import Version

from .. import patching
from . import BUFFER_COUNT, FP32_BYTES, STATE_COUNT, Pieces

# Earlier releases count a failed transfer as done, and 0.17.1 to 0.19.2 also leave a descriptor open for each.
_HANDLES_ARE_TRUSTED = Version(deepspeed.__version__).release >= (0, 20, 2)
_MOST_LEAKED_DESCRIPTORS = 200
# Python's mmap module lacks these of Linux's constants.
_MADV_WIPEONFORK, _MADV_KEEPONFORK, _MADV_COLLAPSE = 18, 19, 25
# The multiples of this number spread evenly over any range, however many of them are taken.
_GOLDEN_RATIO = 0.6180339887498949
LIBC = ctypes.CDLL(None)


def _advise(tensor: torch.Tensor, *advice: int) -> None:
    for each in advice:  # An old kernel refuses some, and all works without them.
        LIBC.madvise(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel() * FP32_BYTES), each)


def _new_pages(elements: int) -> torch.Tensor:
    """They go back to the kernel with the tensor, and a forked data loader keeps no copy of them."""
    tensor = torch.frombuffer(mmap.mmap(-1, elements * FP32_BYTES, mmap.MAP_PRIVATE), dtype=torch.float32)
    _advise(tensor, mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK)
    return tensor


def _require_lockable(size_bytes: int) -> None:
    """DeepNVMe would abort. Older releases need no locked memory on a GPU, so a job's limit may never have mattered."""
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))
    pages = _new_pages(size_bytes // FP32_BYTES)
    if LIBC.mlock(ctypes.c_void_p(pages.data_ptr()), ctypes.c_size_t(size_bytes)):
        patching.stop(
            f"Cannot lock {size_bytes / 2**20:.0f} MiB of RAM for the optimizer's buffers. Raise the limit with "
            "`ulimit -l unlimited`, a memlock line in /etc/security/limits.conf, or Docker's --ulimit memlock=-1."
        )


def _checksums(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [int(tensor.view(torch.int64).sum()) for tensor in tensors]


class _Buffer:
    def __init__(self, handle: Any, elements: int) -> None:
        self.handle, example = handle, torch.empty(0, dtype=torch.float32, device="cpu")
        self.tensors = [handle.new_cpu_locked_tensor(elements, example) for _ in range(STATE_COUNT)]
        # An I/O thread that drops a tensor's last C++ reference needs the GIL, which `wait` holds before DeepSpeed
        # 0.18.4. Each of these views is such a reference, so the two cannot deadlock.
        self._views = [tensor.view(-1) for tensor in self.tensors]
        for tensor in self.tensors:
            # Huge pages make fewer and larger requests. A fork must not share pages that the drive is writing to.
            _advise(tensor, _MADV_WIPEONFORK, mmap.MADV_HUGEPAGE, _MADV_COLLAPSE)
        # The pieces that it serves. It holds the first, or is reading it.
        self.turns: deque[int] = deque()
        self.is_busy = False

    def free(self) -> None:
        if self.is_busy:
            with suppress(RuntimeError):  # Nobody will read these states any more.
                self.handle.wait()
        for tensor in self.tensors:
            _advise(tensor, _MADV_KEEPONFORK)
            self.handle.free_cpu_locked_tensor(tensor)


class States:
    """They start as zeros. Any failure of the drive stops the job, since the states are then partly lost."""

    def __init__(self, folder: str, pieces: Pieces, handle_arguments: Sequence[Any]) -> None:
        self.pieces, self._folder = pieces, folder
        try:
            os.makedirs(folder, exist_ok=True)
            # It has no name, so no other job can write to it, and its space is free again however this one ends.
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            os.posix_fallocate(self._file.fileno(), 0, pieces.total_bytes)
        except OSError as error:
            patching.stop(
                f"Cannot take {pieces.total_bytes / 2**30:.2f} GiB for the optimizer's states in {folder}: "
                f"{error.strerror}. Make room there, or set another nvme_path. Swap files of jobs that have ended "
                "can be deleted."
            )
        self.path = f"/proc/self/fd/{self._file.fileno()}"
        _require_lockable(pieces.locked_bytes)
        new_handle = AsyncIOBuilder().load(verbose=False).aio_handle
        self._buffers = [_Buffer(new_handle(*handle_arguments), pieces.elements) for _ in range(BUFFER_COUNT)]
        self._in_ram: dict[int, Sequence[torch.Tensor]] = {}
        # The pieces in the order in which they get to stay in RAM, and those that are to stay there now.
        self._preferred = sorted(range(pieces.number), key=lambda piece: (piece + 1) * _GOLDEN_RATIO % 1)
        self._wanted: frozenset[int] = frozenset()
        # The buffer that was handed out last, until another piece is asked for.
        self._lent: _Buffer | None = None
        self._is_lent_changed = self._are_turns_uneven = self._is_file_whole = False
        self._checksums: dict[int, list[int]] = {}
        self._transfers = 0
        # A thread of the budget writes pieces back at any time.
        self._lock = threading.RLock()
        # It never counts less than is taken, also while a piece comes or goes.
        self.ram_bytes = 0

    # Transfers

    def _fail(self, cause: object) -> NoReturn:
        patching.stop(
            f"The drive of {self._folder} has failed or is full ({cause}), and the optimizer's states are no longer "
            "whole, so the job was stopped. Check the drive, and resume from your last checkpoint."
        )

    def file_offset(self, state: int, element: int) -> int:
        """In bytes. The file has all weights first, and then each of the moments."""
        return (state * self.pieces.number * self.pieces.elements + element) * FP32_BYTES

    def _queue(self, buffer: _Buffer, operation: str, piece: int) -> None:
        for state, tensor in enumerate(buffer.tensors):
            offset = self.file_offset(state, piece * self.pieces.elements)
            if getattr(buffer.handle, operation)(tensor, self.path, offset):
                self._fail("DeepNVMe could not start a transfer")
            buffer.is_busy = True
            self._transfers += 1

    def _write(self, buffer: _Buffer, piece: int) -> None:
        if not _HANDLES_ARE_TRUSTED:
            self._checksums[piece] = _checksums(buffer.tensors)
        self._queue(buffer, "async_pwrite", piece)

    def _read_next(self, buffer: _Buffer) -> None:
        if buffer.turns:
            self._queue(buffer, "async_pread", buffer.turns[0])

    def _wait(self, buffer: _Buffer) -> None:
        if not buffer.is_busy:
            return
        buffer.is_busy = False
        try:
            buffer.handle.wait()
        except RuntimeError as error:
            self._fail(str(error).rpartition(": ")[2])
        if buffer.turns and not _HANDLES_ARE_TRUSTED:
            written = self._checksums.get(buffer.turns[0], [0] * STATE_COUNT)
            if _checksums(buffer.tensors) != written:
                self._fail("what was read differs from what was written")

    def _close_leaked_descriptors(self) -> None:
        """While no transfer runs, any descriptor for direct I/O on our file is one that DeepNVMe has left open."""
        if _HANDLES_ARE_TRUSTED or self._transfers < _MOST_LEAKED_DESCRIPTORS:
            return
        self._transfers = 0
        for buffer in self._buffers:
            self._wait(buffer)
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):
                is_direct = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT
                if is_direct and os.path.sameopenfile(descriptor, self._file.fileno()):
                    os.close(descriptor)

    # The buffers' turns

    def _take_back(self) -> None:
        buffer, self._lent = self._lent, None
        if buffer:
            if self._is_lent_changed:
                self._write(buffer, buffer.turns[0])
            buffer.turns.rotate(-1)
            self._read_next(buffer)
        self._is_lent_changed = False

    def _empty_buffers(self) -> None:
        self._take_back()
        for buffer in self._buffers:
            self._wait(buffer)
            buffer.turns.clear()

    def _read_ahead_from(self, first: int) -> None:
        self._empty_buffers()
        order = [piece for piece in (*range(first, self.pieces.number), *range(first)) if piece not in self._in_ram]
        for position, buffer in enumerate(self._buffers):
            buffer.turns.extend(order[position::BUFFER_COUNT])
            self._read_next(buffer)
        self._are_turns_uneven = False

    def _buffer_with(self, piece: int) -> _Buffer | None:
        return next((buffer for buffer in self._buffers if buffer.turns and buffer.turns[0] == piece), None)

    def _tensors_of(self, piece: int) -> Sequence[torch.Tensor]:
        if self._lent and self._lent.turns[0] == piece:
            return self._lent.tensors
        self._take_back()
        if piece in self._in_ram:
            return self._in_ram[piece]
        self._close_leaked_descriptors()
        if not self._buffer_with(piece):
            self._read_ahead_from(piece)
        buffer = self._buffer_with(piece)
        assert buffer
        self._wait(buffer)
        if piece not in self._wanted:
            self._lent = buffer
            return buffer.tensors
        self.ram_bytes += self.pieces.piece_bytes
        pages = _new_pages(STATE_COUNT * self.pieces.elements).chunk(STATE_COUNT)
        self._in_ram[piece] = [kept.copy_(tensor) for kept, tensor in zip(pages, buffer.tensors)]
        buffer.turns.popleft()
        self._read_next(buffer)
        self._are_turns_uneven = True
        return self._in_ram[piece]

    def _copy_to_file(self, pieces: Sequence[int]) -> None:
        """Where a failed write would pass unnoticed, each piece is read again, also one that is not in RAM."""
        self._empty_buffers()
        for piece, buffer in zip(pieces, cycle(self._buffers)):
            self._close_leaked_descriptors()
            self._wait(buffer)
            buffer.turns.clear()
            if piece in self._in_ram and not self._is_file_whole:
                for tensor, kept in zip(buffer.tensors, self._in_ram[piece]):
                    tensor.copy_(kept)
                self._write(buffer, piece)
            if not _HANDLES_ARE_TRUSTED:
                buffer.turns.append(piece)
                self._read_next(buffer)
        self._empty_buffers()

    def _give_back_unwanted(self) -> None:
        while unwanted := sorted(self._in_ram.keys() - self._wanted)[:BUFFER_COUNT]:
            self._copy_to_file(unwanted)
            for piece in unwanted:
                del self._in_ram[piece]
                self.ram_bytes -= self.pieces.piece_bytes

    # What the optimizer and the budget call

    def spans(self, start: int, count: int, *, changes: bool) -> Iterator[tuple[int, list[torch.Tensor]]]:
        """For each piece of the range: its offset from `start`, and a view of each state, good until the next one."""
        size = self.pieces.elements
        for piece in range(start // size, -(-(start + count) // size)):
            first, end = max(start, piece * size), min(start + count, (piece + 1) * size)
            with self._lock:
                if self._file.closed:
                    raise RuntimeError("The optimizer's states are gone, because its engine was destroyed.")
                self._give_back_unwanted()
                views = [tensor[first - piece * size : end - piece * size] for tensor in self._tensors_of(piece)]
                if changes:
                    self._is_lent_changed, self._is_file_whole = self._lent is not None, False
                yield first - start, views
                views.clear()  # They would keep a piece in RAM that has been given back.

    def end_step(self) -> None:
        with self._lock:
            self._take_back()
            if self._are_turns_uneven:
                self._read_ahead_from(0)

    @property
    def wanted_bytes(self) -> int:
        return len(self._wanted) * self.pieces.piece_bytes

    def keep_in_ram(self, ram_bytes: float) -> None:
        """More pieces stay in RAM from their next use. Those beyond the amount are written back at once."""
        self._wanted = frozenset(self._preferred[: self.pieces.number_within(ram_bytes)])
        if self.ram_bytes > self.wanted_bytes:
            with self._lock:
                self._give_back_unwanted()

    def complete_file(self) -> None:
        """Afterwards the file at `path` has all states, until they are changed again."""
        with self._lock:
            self._copy_to_file(range(self.pieces.number))
            self._is_file_whole = True
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        with self._lock:
            while self._buffers:
                self._buffers.pop().free()
            self._in_ram.clear()
            self._file.close()
