"""Saving and loading a real DDP and a real FSDP2 model on one rank."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException

from nvmebench.aio_setting import Setting
from nvmebench.commands.checkpoint import methods
from nvmebench.commands.checkpoint.methods import ServiceOptions, SharedFolder, TimeMethod
from nvmebench.drive.child.timing import DataError, StepFailed, TimedSteps
from nvmebench.drive.workers.child import cuda
from nvmebench.drive.workers.child.operator import load_aio
from nvmebench.drive.workers.child.service import Service
from nvmebench.drive.workers.messages import Message, expect
from nvmebench.host.limits import usable_cpus
from nvmebench.host.toolchain import installed_version
from nvmebench.units import round_up


def _files(path: Path) -> list[Path]:
    return sorted(path.iterdir()) if path.is_dir() else [path]


def _on_descriptor(path: Path, action: Callable[[int], None]) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        action(descriptor)
    finally:
        os.close(descriptor)


def evict(path: Path) -> None:
    """Drop these files, and no others, from the page cache. That needs no root, but only works on synced pages."""
    for file in _files(path):
        _on_descriptor(file, os.fsync)
        _on_descriptor(file, lambda descriptor: os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED))


class _Trained:
    """A wrapped model after one optimizer step, and a copy of its state to compare loads with."""

    def __init__(self, model: torch.nn.Module, width: int, device: torch.device) -> None:
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters())
        model(torch.randn(2, width, device=device)).square().sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.expected = [tensor.to("cpu", copy=True) for tensor in self.tensors()]

    def tensors(self) -> Iterator[torch.Tensor]:
        for parameter in self.model.parameters():
            state = self.optimizer.state[parameter]
            for tensor in (parameter.detach(), state["exp_avg"], state["exp_avg_sq"]):
                yield tensor.to_local() if hasattr(tensor, "to_local") else tensor

    def scramble(self) -> None:
        for tensor in self.tensors():
            tensor.fill_(float("nan"))

    def check(self) -> None:
        """Leaves the state as it was saved, whatever was loaded."""
        same = [torch.equal(now.cpu(), then) for now, then in zip(self.tensors(), self.expected, strict=True)]
        if not all(same):
            for now, then in zip(self.tensors(), self.expected, strict=True):
                now.copy_(then)
            raise DataError(f"{same.count(False)} of {len(same)} tensors differ from what was saved")


class _Snippet:
    def __init__(self, source: str, trained: _Trained, path: Path, rank: int) -> None:
        self._code: dict[str, Any] = {}
        exec(source, self._code)
        self.path, self._owner = path, rank == 0
        self._arguments = (trained.model, trained.optimizer, str(path))
        self.scramble, self.check = trained.scramble, trained.check

    def remove(self) -> None:
        if self._owner:
            shutil.rmtree(self.path, ignore_errors=True)
            self.path.unlink(missing_ok=True)

    def save(self) -> Any:
        return self._code["save"](*self._arguments)

    def load(self) -> None:
        self._code["load"](*self._arguments)


class _Ceiling:
    """This rank's shards, already laid end to end in locked memory, through `aio_handle`."""

    def __init__(self, setting: Setting, trained: _Trained) -> None:
        self.path = Path("ceiling.bin")
        self._handle = load_aio().aio_handle(*setting.handle_arguments)
        self._expected = torch.cat([tensor.flatten() for tensor in trained.expected])
        elements = round_up(len(self._expected), 1024 * setting.intra_op_parallelism)
        self._buffer = self._handle.new_cpu_locked_tensor(elements, self._expected).zero_()
        self._buffer[: len(self._expected)] = self._expected

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def save(self) -> None:
        with self.path.open("wb") as file:
            # Direct writes that extend a file wait for each other.
            os.posix_fallocate(file.fileno(), 0, self._buffer.nbytes)
            if self._handle.sync_pwrite(self._buffer, str(self.path), 0) != 1:
                raise RuntimeError("DeepSpeed's write failed")
            os.fsync(file.fileno())

    def scramble(self) -> None:
        self._buffer.zero_()

    def load(self) -> None:
        if self._handle.sync_pread(self._buffer, str(self.path), 0) != 1:
            raise RuntimeError("DeepSpeed's read failed")

    def check(self) -> None:
        if not torch.equal(self._buffer[: len(self._expected)], self._expected):
            raise DataError("the tensors differ from what was saved")


class CheckpointService(Service[ServiceOptions]):
    def prepare(self) -> None:
        self._saved: str | None = None
        self._methods: dict[str, _Snippet | _Ceiling] = {}
        self._blocked_seconds = 0.0

    def load(self) -> None:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        options, group = self.options, self.group
        group.initialise()
        self._folder = Path(expect(SharedFolder, group.broadcast(SharedFolder(path=os.getcwd()))).path)
        if not self._folder.is_dir():
            raise RuntimeError(
                f"{self._folder.parent} is not shared with rank 0, and a checkpoint needs one directory."
            )
        gpu = self.assignment.gpu
        self._on_gpu = gpu is not None
        device = torch.device("cpu") if gpu is None else cuda.select_device(gpu)
        torch.set_num_threads(max(1, usable_cpus() // options.ranks_per_host))
        peers: Any = dist.new_group(backend="nccl") if self._on_gpu else dist.group.WORLD
        width = options.width

        def model() -> torch.nn.Sequential:
            torch.manual_seed(0)
            layers = (torch.nn.Linear(width, width, bias=False) for _ in range(options.layers))
            return torch.nn.Sequential(*layers).to(device)

        self._ddp = _Trained(torch.nn.parallel.DistributedDataParallel(model(), process_group=peers), width, device)
        sharded, mesh = model(), DeviceMesh.from_group(peers, device.type)
        for part in (*sharded, sharded):
            fully_shard(part, mesh=mesh)
        self._fsdp = _Trained(sharded, width, device)
        self._deepspeed = installed_version("deepspeed")
        if methods.CEILING.key in options.methods:
            load_aio()
        if methods.FAST_WRITER.key in options.methods and not methods.writer_saves(self._deepspeed):
            from deepspeed.ops.op_builder import UtilsBuilder

            UtilsBuilder().load(verbose=False)

    def _method(self, key: str) -> _Snippet | _Ceiling:
        if key not in self._methods:
            aio, method = self.options.aio, methods.METHODS[key]
            if method == methods.CEILING:
                self._methods[key] = _Ceiling(aio, self._fsdp)
            else:
                trained = self._ddp if method.job == "DDP" else self._fsdp
                self._methods[key] = _Snippet(
                    methods.snippet(method, aio, self._deepspeed), trained, self._folder / key, self.group.rank
                )
        return self._methods[key]

    def _time(self, action: Callable[[], Any], durable_in: Path | None = None) -> tuple[float, float]:
        cpu_start, start = time.process_time(), time.perf_counter()
        try:
            pending = action()
            self._blocked_seconds = time.perf_counter() - start
            if pending is not None:
                pending.result()
        except CheckpointException as error:  # Not even an Exception.
            raise RuntimeError(str(next(iter(error.failures.values()))[0])) from error
        for folder in (durable_in, durable_in.parent) if durable_in else ():
            if folder.is_dir():
                _on_descriptor(folder, os.fsync)
        if self._on_gpu:
            cuda.synchronize()
        elapsed = time.perf_counter() - start
        self._blocked_seconds = elapsed if pending is None else self._blocked_seconds
        return elapsed, time.process_time() - cpu_start

    def _save(self, key: str, steps: TimedSteps) -> None:
        steps.untimed(self._method(self._saved or key).remove)
        self._saved = key
        method = self._method(key)
        steps.timed(partial(self._time, method.save, method.path))

    def handle(self, command: Message) -> Message:
        command = expect(TimeMethod, command)
        key, steps = command.key, TimedSteps(self.group, self.assignment.counted_device)
        try:
            method = steps.untimed(partial(self._method, key))
            if command.op == "write":
                self._save(key, steps)
                return steps.reply(blocked_seconds=self._blocked_seconds)
            if self._saved != key:  # The run was resumed between a save and its load.
                self._save(key, TimedSteps(self.group, ""))
            steps.untimed(method.scramble)
            steps.untimed(partial(evict, method.path))
            steps.timed(partial(self._time, method.load))
            steps.untimed(method.check)
        except StepFailed as error:
            return error.failure
        return steps.reply()
