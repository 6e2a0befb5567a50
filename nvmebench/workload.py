"""The I/O that a job issues in one step, and the scaled-down pass over files that stands for it in a sample."""

import math
from dataclasses import dataclass

from nvmebench.units import MIB, format_size, round_up

# The directions. Writes come first: a setting's read then follows its own write.
OPS = ("write", "read")
# The name of traffic that stands for no part of a job.
PLAIN = "tensor"
WORKLOAD_NAMES = ("stream", "read", "write", "params", "optimizer")


@dataclass(frozen=True)
class Traffic:
    """One kind of tensor. Without a job to derive them from, the byte counts only give proportions."""

    name: str
    read_bytes: int
    write_bytes: int
    tensor_bytes: int | None = None
    per_wait: int = 1
    blocking: bool = False
    # As many bytes again are read on a second handle while these are written.
    overlapped: bool = False
    # The size of all its files together, where a step does not write each of them once.
    files_bytes: int | None = None

    @property
    def least_files(self) -> int:
        """A small pass has fewer tensors in flight before it has smaller ones."""
        return min(self.per_wait, 3)

    @property
    def gpu_ops(self) -> tuple[str, ...]:
        """The directions in which these bytes come from a GPU or go to it. Only those can go through cuFile.

        A job reads parameters for the GPU. It writes them back from host memory, where the optimizer's tensors stay.
        """
        return {PLAIN: OPS, "parameters": ("read",)}.get(self.name, ())

    def step_bytes(self, op: str) -> int:
        return self.read_bytes if op == "read" else self.write_bytes

    def __str__(self) -> str:
        read = format_size(self.read_bytes + self.write_bytes if self.overlapped else self.read_bytes)
        moved = f"{read} read, {format_size(self.write_bytes)} written{', overlapping' if self.overlapped else ''}"
        return f"{self.name} of {format_size(self.tensor_bytes or 0)}, {self.per_wait} in flight ({moved})"


@dataclass(frozen=True)
class Batch:
    """Equal files that one pass reads or writes, `per_wait` at a time."""

    traffic: Traffic
    tensor_bytes: int
    reads: int
    writes: int

    def count(self, op: str) -> int:
        return self.reads if op == "read" else self.writes

    @property
    def files(self) -> int:
        return max(self.reads, self.writes) + (self.writes if self.traffic.overlapped else 0)


@dataclass(frozen=True)
class Workload:
    name: str
    traffic: tuple[Traffic, ...]
    # True when the byte counts are those of one step of the user's job, on one rank.
    derived: bool = False
    # Tensors are padded to this, so that every parallelism in the grid cuts them into aligned slices.
    align_bytes: int = 4096

    @property
    def weights(self) -> dict[str, float]:
        """Each direction's share of the bytes. The score is the time to move them all."""
        totals = {op: sum(traffic.step_bytes(op) for traffic in self.traffic) for op in OPS}
        return {op: total / sum(totals.values()) for op, total in totals.items() if total}

    @property
    def _heavier_bytes(self) -> int:
        return max(sum(traffic.step_bytes(op) for traffic in self.traffic) for op in OPS)

    def size_with_real_tensors(self, most_bytes: int) -> int:
        """The smallest pass in which every tensor has the size that it has in the job, or `most_bytes`."""
        return max(
            math.ceil(
                part.least_files
                * min(most_bytes, part.tensor_bytes or most_bytes)
                * self._heavier_bytes
                / max(part.read_bytes, part.write_bytes)
            )
            for part in self.traffic
        )

    @property
    def real_size_bytes(self) -> int | None:
        return self.size_with_real_tensors(self._heavier_bytes) if self.derived else None

    @property
    def streamed_op(self) -> str:
        """The direction whose bytes say how long a stream is: writes, if there are any."""
        return next(iter(self.weights))

    def batches(self, size_bytes: int) -> list[Batch]:
        """A pass that moves about `size_bytes` in its heavier direction, in the job's proportions."""
        scale = size_bytes / self._heavier_bytes
        batches = []
        for traffic in self.traffic:
            tensor = round(max(traffic.read_bytes, traffic.write_bytes) * scale / traffic.least_files)
            tensor = round_up(max(1, min(tensor, traffic.tensor_bytes or tensor)), self.align_bytes)
            reads, writes = (
                max(1, round(share * scale / tensor)) if share else 0
                for share in (traffic.read_bytes, traffic.write_bytes)
            )
            batches.append(Batch(traffic, tensor, reads, writes))
        return batches

    def pass_bytes(self, op: str, size_bytes: int) -> int:
        return sum(batch.count(op) * batch.tensor_bytes for batch in self.batches(size_bytes))

    def footprint_bytes(self, size_bytes: int) -> int:
        """Locked memory and disk space that a pass needs on each rank."""
        return sum(batch.files * batch.tensor_bytes for batch in self.batches(size_bytes))

    def reads_cover_writes(self, size_bytes: int) -> bool:
        return all(batch.reads >= batch.writes for batch in self.batches(size_bytes))

    def largest_tensor_bytes(self, size_bytes: int) -> int:
        return max(batch.tensor_bytes for batch in self.batches(size_bytes))

    def describe(self) -> str:
        if not self.derived:
            return self.name
        return f"{self.name}; each step and rank moves " + "; ".join(map(str, self.traffic))


def generic_workload(name: str) -> Workload:
    """A workload by name, for a job that nothing else is known about."""
    traffic = {
        "stream": (Traffic(PLAIN, 1, 1, blocking=True),),
        "read": (Traffic(PLAIN, 1, 0, blocking=True),),
        "write": (Traffic(PLAIN, 0, 1, blocking=True),),
        # A 4096 × 4096 bf16 weight over four ranks, with DeepSpeed's default of five buffers.
        "params": (Traffic("parameters", 1, 0, tensor_bytes=8 * MIB, per_wait=5),),
        "optimizer": (Traffic("states", 3, 3, per_wait=3), Traffic("gradients", 1, 1)),
    }
    return Workload(name, traffic[name])
