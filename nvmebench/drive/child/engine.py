"""One pass of a workload over real files, in three steps of which only `run` is timed."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from nvmebench.aio_setting import Setting
from nvmebench.drive.child import stamps
from nvmebench.drive.child.backends import AioBackend, BounceBackend, GdsBackend
from nvmebench.drive.child.messages import Seals
from nvmebench.drive.child.stamps import Seal
from nvmebench.drive.child.timing import DataError
from nvmebench.drive.messages import AioOptions
from nvmebench.workload import PLAIN, Batch, Workload


@dataclass(frozen=True)
class _Transfer:
    # Of its file in every set.
    name: str
    tensor: torch.Tensor


@dataclass(frozen=True)
class _Wait:
    """What is submitted before one `wait()`, and the reads that run beside it on a second handle."""

    transfers: list[_Transfer]
    handle: Any
    blocking: bool
    # The bytes of `transfers` come from the GPU, or go to it; and so for `beside`.
    on_gpu: bool = False
    beside: Sequence[_Transfer] = ()
    second_handle: Any = None


def _expect(result: int, wanted: int, what: str) -> None:
    if result != wanted:
        raise RuntimeError(f"DeepSpeed's {what} returned {result} instead of {wanted}")


def _check_size(path: str, tensor: torch.Tensor) -> None:
    size = os.stat(path).st_size
    if size != len(tensor):  # DeepSpeed aborts on a read past the end.
        raise DataError(f"a write of {len(tensor)} bytes left a file of {size}")


class Engine:
    """Files are named relative to the working directory: the scratch folder, whose path may be anything.

    There may be several sets of files for the one buffer. Each pass then takes the set that has rested longest.
    """

    def __init__(self, backend: AioBackend, workload: Workload, *, job_paths: bool = True) -> None:
        torch.set_num_threads(1)  # Idle OpenMP threads spin, and would take cores from the I/O threads.
        self.seals: Seals = {}
        self._backend = backend
        self._workload, self._job_paths = workload, job_paths
        self._size_bytes = 0
        # The set of the latest pass comes last. Those whose last write has not been read back yet are unchecked.
        self._sets, self._unchecked = [0], set[int]()
        self._armed_seals: dict[str, Seal] = {}
        self._files: list[tuple[Batch, list[_Transfer]]] = []
        self._waits: list[_Wait] = []
        self._op = "read"
        self._warm: set[Setting] = set()
        self._is_random = False

    def free_buffer(self) -> int:
        """The files stay, and the next pass takes a new buffer. Returns the size of the old one."""
        size_bytes = sum(batch.files * batch.tensor_bytes for batch, _ in self._files)
        self._backend.unpin()
        self._files, self._waits, self._is_random = [], [], False
        self._backend.free()
        return size_bytes

    def _path(self, transfer: _Transfer) -> str:
        return f"{transfer.name}-{self._sets[-1]}.swp"

    def _take_next_set(self) -> None:
        """A write passes over the sets that are still to be checked, if it can."""
        checked = (number for number in self._sets if self._op == "read" or number not in self._unchecked)
        chosen = next(checked, self._sets[0])
        self._sets.remove(chosen)
        self._sets.append(chosen)

    def _lay_out(self, size_bytes: int) -> None:
        self.free_buffer()
        memory, offset = self._backend.allocate(self._workload.footprint_bytes(size_bytes)), 0
        for batch in self._workload.batches(size_bytes):
            tensors = memory[offset : offset + batch.files * batch.tensor_bytes].view(batch.files, -1)
            names = (f"{batch.traffic.name}-{index}" for index in range(batch.files))
            self._files.append((batch, [_Transfer(*pair) for pair in zip(names, tensors, strict=True)]))
            offset += batch.files * batch.tensor_bytes

    def create_files(self, size_bytes: int, file_sets: int, setting: Setting) -> None:
        """Write every file in full, so that no sample pays for allocation or reads a hole."""
        if (size_bytes, file_sets) == (self._size_bytes, len(self._sets)):
            return
        self.adopt_files(0, file_sets, {})
        for old in Path().glob("*.swp"):
            old.unlink()
        self._lay_out(size_bytes)
        self._op, handle = "write", self._backend.handle(setting)
        for _ in range(file_sets):
            self._waits = [_Wait([file], handle, True) for _, files in self._files for file in files]
            self._prepare()
            self.run()
            self.verify()
        self._size_bytes = size_bytes

    def start_over(self, failed: Setting) -> None:
        """After a failure neither the files' contents nor that setting's handles can be trusted."""
        self._backend.unpin()
        self._size_bytes, self._waits = 0, []
        self._warm.discard(failed)
        self._backend.discard_handles(failed)

    def adopt_files(self, size_bytes: int, file_sets: int, seals: Seals) -> None:
        """Go on with files that exist, as a fresh process does with those of the rank's own engine."""
        self.seals, self._size_bytes = seals, size_bytes
        self._sets, self._unchecked = list(range(file_sets)), set()

    def _waits_of(self, batch: Batch, files: list[_Transfer], setting: Setting, op: str) -> list[_Wait]:
        backend, traffic = self._backend, batch.traffic if self._job_paths else replace(batch.traffic, name=PLAIN)
        if on_gpu := op in traffic.gpu_ops:
            files = [_Transfer(file.name, backend.for_gpu(file.tensor)) for file in files]
        # A workload that only writes is read to warm up.
        ours, step = files[: batch.count(op) if op in self._workload.weights else batch.writes], traffic.per_wait
        others = files[-batch.writes :] if op == "write" and traffic.overlapped else []
        handle, second = backend.handle_for(traffic, setting), others and backend.handle_for(traffic, setting, True)
        return [
            _Wait(ours[i : i + step], handle, traffic.blocking, on_gpu, others[i : i + step], second)
            for i in range(0, len(ours), step)
        ]

    def arm(self, setting: Setting, op: str) -> None:
        if not self._files:
            self._lay_out(self._size_bytes)
        self._op, self._waits = op, []  # The old waits hold handles that the pool may have to drop.
        self._waits = [wait for batch, files in self._files for wait in self._waits_of(batch, files, setting, op)]
        self._prepare(warm_up=setting not in self._warm)
        self._warm.add(setting)

    def _prepare(self, *, warm_up: bool = False) -> None:
        self._backend.unpin()
        if self._op == "write" and not self._is_random:
            for wait in self._waits:
                for transfer in wait.transfers:
                    stamps.randomise(transfer.tensor)
            self._is_random = True

        def pin(handle: Any, transfers: Sequence[_Transfer]) -> list[_Transfer]:
            return [_Transfer(transfer.name, self._backend.pin(handle, transfer.tensor)) for transfer in transfers]

        self._waits = [
            replace(wait, transfers=pin(wait.handle, wait.transfers), beside=pin(wait.second_handle, wait.beside))
            for wait in self._waits
        ]
        # Start each handle's threads with one page each.
        for wait in {id(wait.handle): wait for wait in self._waits}.values() if warm_up else ():
            pages = self._backend.pin(wait.handle, wait.transfers[0].tensor[: self._workload.align_bytes])
            _expect(wait.handle.sync_pread(pages, self._path(wait.transfers[0]), 0), 1, "read")
        for wait in self._waits:
            for transfer in wait.transfers:
                if self._op == "write":
                    self._armed_seals[transfer.name] = stamps.seal(transfer.tensor)
                else:
                    stamps.wipe(transfer.tensor)
            for transfer in wait.beside:
                stamps.wipe(transfer.tensor)
        on_gpu = (one for wait in self._waits if wait.on_gpu for one in (*wait.transfers, *wait.beside))
        self._backend.after_stamping([transfer.tensor for transfer in on_gpu])

    def run(self) -> tuple[float, float]:
        """Wall and CPU seconds."""
        writing = self._op == "write"
        self._take_next_set()
        if writing:
            self.seals |= {self._path(one): self._armed_seals[one.name] for w in self._waits for one in w.transfers}
        cpu_start, start = time.process_time(), time.perf_counter()
        for wait in self._waits:
            tensors = [transfer.tensor for transfer in wait.transfers]
            call = getattr(wait.handle, f"{'sync' if wait.blocking else 'async'}_p{self._op}")
            for transfer in wait.beside:
                _expect(wait.second_handle.async_pread(transfer.tensor, self._path(transfer), 0), 0, "read")
            if writing and wait.on_gpu:
                self._backend.before_write(tensors)
            for transfer in wait.transfers:
                _expect(call(transfer.tensor, self._path(transfer), 0), int(wait.blocking), self._op)
            if not wait.blocking:
                _expect(wait.handle.wait(), len(tensors), "wait")
            if wait.beside:
                _expect(wait.second_handle.wait(), len(wait.beside), "wait")
            if wait.on_gpu and (read := [transfer.tensor for transfer in wait.beside] if writing else tensors):
                self._backend.after_read(read)
        return time.perf_counter() - start, time.process_time() - cpu_start

    def verify(self, *, read_follows: bool = False) -> None:
        """Before 0.20, DeepSpeed reports a failed write as success, so every write is read back.

        With `read_follows`, a later pass reads these files, and that does the reading back.
        """
        writing, current = self._op == "write", self._sets[-1]
        whole = writing or current in self._unchecked
        for wait in self._waits:
            for transfer in wait.transfers:
                if writing:
                    _check_size(self._path(transfer), transfer.tensor)
                if writing and not read_follows:
                    self._read_back(wait.handle, transfer)
                if not read_follows:
                    stamps.check(transfer.tensor, Seal(*self.seals[self._path(transfer)]), whole=whole)
            for transfer in wait.beside:
                stamps.check(transfer.tensor, Seal(*self.seals[self._path(transfer)]), whole=False)
        self._unchecked = self._unchecked | {current} if read_follows else self._unchecked - {current}
        self._backend.unpin()

    def _read_back(self, handle: Any, transfer: _Transfer) -> None:
        stamps.wipe(transfer.tensor)
        self._backend.after_stamping([])
        _expect(handle.sync_pread(transfer.tensor, self._path(transfer), 0), 1, "read")


def make_engine(options: AioOptions, gpu: int | None, setting: Setting) -> Engine:
    """One for GDS can only run `setting`. The others run any setting without GDS."""
    if gpu is None:
        return Engine(AioBackend(options.pool_slots), options.workload)
    slots = options.pool_slots
    backend = GdsBackend(slots, gpu, setting) if setting.use_gds else BounceBackend(slots, gpu)
    return Engine(backend, options.workload, job_paths=options.job_paths)
