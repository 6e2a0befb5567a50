"""Tensors that are views of files, so that a checkpoint larger than RAM passes through without staying in it."""

from __future__ import annotations

import ctypes
import mmap
import os
import threading
import warnings
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any
from unittest import mock

import torch

# Pages that have been read are given back each time that this much has passed through.
_CHUNK_BYTES = 64 * 2**20
_RELEASE_SECONDS = 0.005
_LIBC = ctypes.CDLL(None)


class MappedFiles:
    """Nothing may write to its tensors. Whatever outlives the save or the load must be a copy."""

    def __init__(self) -> None:
        self._mappings: list[torch.Tensor] = []
        self._passed_bytes = 0

    def tensor(self, path: str, elements: int, dtype: torch.dtype) -> torch.Tensor:
        self._mappings.append(torch.from_file(path, shared=False, size=elements, dtype=dtype))
        return self._mappings[-1]

    def _read_only(self, path: str) -> torch.Tensor:
        with open(path, "rb") as stream, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that the buffer is not writable.
            mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
            self._mappings.append(torch.frombuffer(mapping, dtype=torch.uint8))
        return self._mappings[-1]

    def fp32_parts(self, path: str) -> Callable[[int, int], torch.Tensor]:
        """A function of an offset in bytes and a number of elements. torch.save writes no more than such a part."""
        whole = self._read_only(path).numpy()
        return lambda offset, elements: torch.frombuffer(whole, dtype=torch.float32, count=elements, offset=offset)

    def load(self, path: str) -> Any:
        """torch's own mapping is writable, and Linux refuses such a one if the file is larger than RAM."""

        def storage_of(path: str, *args: Any, **kwargs: Any) -> torch.UntypedStorage:
            return self._read_only(path).untyped_storage()

        with mock.patch.object(torch.UntypedStorage, "from_file", storage_of):
            # The writers of `checkpoint.writer` may use torch's older format, which cannot be mapped.
            return torch.load(path, map_location="cpu", mmap=zipfile.is_zipfile(path), weights_only=False)

    def release_after(self, passed_bytes: int) -> None:
        """Pages that have been read count as the job's RAM until they are given back."""
        self._passed_bytes += passed_bytes
        if self._passed_bytes >= _CHUNK_BYTES:
            self._passed_bytes = 0
            for each in self._mappings:
                size = ctypes.c_size_t(each.numel() * each.element_size())
                _LIBC.madvise(ctypes.c_void_p(each.data_ptr()), size, mmap.MADV_DONTNEED)

    def chunks(self, tensor: torch.Tensor) -> Iterator[torch.Tensor]:
        for chunk in torch.split(tensor.detach(), _CHUNK_BYTES // tensor.element_size()):
            yield chunk
            self.release_after(chunk.numel() * chunk.element_size())

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        copied = tensor.detach().clone()
        self.release_after(tensor.numel() * tensor.element_size())
        return copied

    def save(self, value: Any, path: str) -> None:
        """torch reads each tensor whole in one call, so a thread gives its pages back meanwhile."""
        is_saved = threading.Event()

        def release() -> None:
            while not is_saved.wait(_RELEASE_SECONDS):
                self.release_after(_CHUNK_BYTES)

        threading.Thread(target=release, name="nvmebench save", daemon=True).start()
        try:
            with open(path, "wb") as stream:
                torch.save(value, _ReleasingStream(stream, self))  # type: ignore[arg-type]
                write_through(stream)
        finally:
            is_saved.set()


class _ReleasingStream:
    def __init__(self, stream: IO[bytes], files: MappedFiles) -> None:
        self._stream, self._files, self.flush = stream, files, stream.flush

    def write(self, data: Any) -> int:
        written = self._stream.write(data)
        self._files.release_after(written)
        return written


def write_through(stream: IO[bytes]) -> None:
    """Put the file on its drive, where it survives a power cut, and out of the page cache."""
    stream.flush()
    os.fsync(stream.fileno())
    os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
