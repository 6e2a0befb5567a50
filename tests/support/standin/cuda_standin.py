"""A GPU made of host memory, and a gds_handle that moves real bytes and is as unforgiving as the real one.

STANDIN_MODE is `direct`, or `fallback`, which refuses to run unless compatibility mode is allowed.
Each process that opens the driver adds a line to STANDIN_RECORD.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch

_configured = None
_registered = []


def select_device(index):
    return torch.device("cpu")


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
        _registered.append(range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes))
        return True

    def _transfer(self, call, tensor, name, offset):
        if os.environ["STANDIN_MODE"] == "fallback" and os.environ.get("CUFILE_ALLOW_COMPAT_MODE") == "false":
            _exit("file register error: GPUDirect Storage not supported on current file")
        if not any(tensor.data_ptr() in memory for memory in _registered):
            _exit("Tensor does not fall within a registered buffer")
        if tensor.nbytes % self._parallelism:
            return -1
        descriptor = os.open(name, os.O_RDWR)
        call(descriptor, [tensor.numpy()], offset)
        os.close(descriptor)
        self._pending += 1
        return 0

    def async_pread(self, tensor, name, offset):
        return self._transfer(os.preadv, tensor, name, offset)

    def async_pwrite(self, tensor, name, offset):
        return self._transfer(os.pwritev, tensor, name, offset)

    def sync_pread(self, *arguments):
        return self.async_pread(*arguments) or self.wait()

    def sync_pwrite(self, *arguments):
        return self.async_pwrite(*arguments) or self.wait()

    def wait(self):
        if not self._pending:
            os.abort()
        completed, self._pending = self._pending, 0
        return completed
