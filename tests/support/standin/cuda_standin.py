"""A GPU made of host memory, and a gds_handle that moves real bytes and is as unforgiving as the real one.

STANDIN_MODE is `direct`, `fallback`, which refuses to run unless compatibility mode is allowed, or `container`, which
fails as cuFile does without udev.
Each process that opens the driver adds a line to STANDIN_RECORD. `moved` has what each gds_handle was given.
"""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import torch

from nvmebench.drive.workers.child.operator import load_aio

_configured = None
_registered, _on_device, pinned, moved = [], [], [], []


def select_device(index):
    return torch.device("cpu")


# DeepSpeed up to 0.19.9 starts CUDA wherever it sees a GPU, and a fork of the process then cannot transfer anything.
os.register_at_fork(after_in_child=lambda: _exit("CUDA error: initialization error"))


def _addresses(tensor):
    return range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)


def device_bytes(size_bytes, device):
    _on_device.append(torch.empty(size_bytes, dtype=torch.uint8))
    return _on_device[-1]


def pinned_bytes(size_bytes):
    """A real handle would take it without a copy. Here it makes one."""
    pinned.append(size_bytes)
    return torch.empty(size_bytes, dtype=torch.uint8)


def synchronize():
    time.sleep(0.02)  # What makes the bounce path the slower one here.


def load_gds():
    return sys.modules[__name__]


def _exit(message):
    print(message, file=sys.stderr, flush=True)
    os._exit(1)


class gds_handle:
    def __init__(self, block_size, queue_depth, single_submit, overlap_events, parallelism):
        global _configured
        self._parallelism, self._pending = parallelism, 0
        self._libaio = load_aio().aio_handle(block_size, queue_depth, single_submit, overlap_events, 1)
        if _configured not in (None, (block_size, queue_depth, parallelism)):
            _exit("a second setting in one process would be ignored")
        if _configured:
            return
        _configured = (block_size, queue_depth, parallelism)
        Path("local_cufile.json").write_text("{}")
        if block_size % 65536 or not 1 << 20 <= block_size <= 16 << 20:
            _exit("file register error: invalid value")
        with open(os.environ["STANDIN_RECORD"], "a") as record:
            switches = [single_submit, overlap_events]
            print(json.dumps({"pid": os.getpid(), "cwd": os.getcwd(), "switches": switches}), file=record)

    def pin_device_tensor(self, tensor):
        _registered.append(_addresses(tensor))
        return True

    def _transfer(self, op, tensor, name, offset):
        is_on_device = any(tensor.data_ptr() in _addresses(memory) for memory in _on_device)
        moved.append((name.partition("-")[0], op, "cuFile" if is_on_device else "libaio, one thread"))
        if not is_on_device:
            self._pending += 1
            return getattr(self._libaio, f"sync_p{op}")(tensor, name, offset) - 1
        if os.environ["STANDIN_MODE"] == "fallback" and os.environ.get("CUFILE_ALLOW_COMPAT_MODE") == "false":
            _exit("file register error: GPUDirect Storage not supported on current file")
        if os.environ["STANDIN_MODE"] == "container":
            shutil.copy(Path(__file__).with_name("cufile_without_udev.txt"), os.environ["CUFILE_LOGFILE_PATH"])
            _exit("file register error:file descriptor is not registered")
        if not any(tensor.data_ptr() in memory for memory in _registered):
            _exit("Tensor does not fall within a registered buffer")
        if tensor.nbytes % self._parallelism:
            return -1
        descriptor = os.open(name, os.O_RDWR)
        getattr(os, f"p{op}v")(descriptor, [tensor.numpy()], offset)
        os.close(descriptor)
        self._pending += 1
        return 0

    def async_pread(self, tensor, name, offset):
        return self._transfer("read", tensor, name, offset)

    def async_pwrite(self, tensor, name, offset):
        return self._transfer("write", tensor, name, offset)

    def sync_pread(self, *arguments):
        return self.async_pread(*arguments) or self.wait()

    def sync_pwrite(self, *arguments):
        return self.async_pwrite(*arguments) or self.wait()

    def wait(self):
        if not self._pending:
            os.abort()
        completed, self._pending = self._pending, 0
        return completed
