"""What a job will cost: memory, swap space, I/O and wear."""

from dataclasses import dataclass, field

from nvmebench.runs.best import Best
from nvmebench.units import SECONDS_PER_DAY, counted, format_size
from nvmebench.zero.buffers import Node
from nvmebench.zero.fetching import Fetching
from nvmebench.zero.layout import Layout
from nvmebench.zero.memory import Memory, peak_ram_bytes
from nvmebench.zero.traffic import step_traffic


@dataclass(frozen=True)
class Estimates:
    """Derived from DeepSpeed's source, not measured. Memory, disk and wear are for one node."""

    parameters: int
    exact_shapes: bool
    param_buffer_size: int
    param_buffer_count: int
    optimizer_buffer_count: int
    locked_bytes: int
    cuda_pinned_bytes: int
    disk_bytes: int
    tensors_kept_in_ram: tuple[str, ...] = field(repr=False)
    kept_in_ram_bytes: int
    read_bytes_per_step: int
    written_bytes_per_step: int
    io_seconds_per_step: float | None = None
    # If steps took no longer than their I/O; time spent computing lowers it.
    written_bytes_per_day: float | None = None
    # The resident memory of all ranks, start-up included, for a job on GPUs or without them, as `on_gpu` says.
    peak_ram_bytes: int = 0
    on_gpu: bool = False
    peak_ram_bytes_on_gpus: int = 0
    # What the peak is made of, before any correction by a profile.
    ram_parts: dict[str, int] = field(default_factory=dict, repr=False)
    trainable_parameters: int = 0
    # The least and the most until the drive's rated writes are used up, at `written_bytes_per_day`.
    drive_life_days: tuple[float, float] | None = None

    @property
    def drive_life(self) -> str:
        ends = dict.fromkeys(f"{float(f'{days:.2g}'):,.0f}" for days in self.drive_life_days or ())
        return f"about {' to '.join(ends)} days" if ends else ""

    def rows(self) -> list[tuple[str, str]]:
        e, kept = self, self.tensors_kept_in_ram
        traffic = f"{format_size(e.read_bytes_per_step)} read, {format_size(e.written_bytes_per_step)} written"
        peak = format_size(e.peak_ram_bytes)
        if not e.on_gpu:
            peak += f" without a GPU, as here; {format_size(e.peak_ram_bytes_on_gpus)} with GPUs"
        largest = sorted(e.ram_parts.items(), key=lambda part: -part[1])[:3]
        rows = [
            ("Trainable parameters", e.trainable_parameters != e.parameters and f"{e.trainable_parameters:,}"),
            ("Least offload_param.buffer_size", e.param_buffer_size and f"{e.param_buffer_size:,} elements"),
            ("Least offload_param.buffer_count", e.param_buffer_count),
            ("Least offload_optimizer.buffer_count", e.optimizer_buffer_count),
            ("Peak RAM", peak),
            ("Most of that", ", ".join(f"{name} {format_size(size)}" for name, size in largest)),
            ("RAM locked with mlock", format_size(e.locked_bytes)),
            ("RAM pinned by CUDA, on GPUs only", format_size(e.cuda_pinned_bytes)),
            ("Swap space", format_size(e.disk_bytes)),
            (
                "Kept in RAM by the block size",
                kept and f"{len(kept)} tensors, {format_size(e.kept_in_ram_bytes)}, such as {kept[0]}",
            ),
            ("I/O in each step", traffic),
            ("I/O time in each step", e.io_seconds_per_step and f"{e.io_seconds_per_step:.1f} s"),
            ("Written in a day", e.written_bytes_per_day and f"up to {e.written_bytes_per_day / 1e12:.1f} TB"),
            ("The drive's remaining life at that rate", e.drive_life),
        ]
        return [(f"  {name}", str(value)) for name, value in rows if value]

    def table(self, ranks: int) -> str:
        rows, guessed = self.rows(), "" if self.exact_shapes else " in guessed shapes"
        width = max(len(name) for name, _ in rows)
        title = f"Estimates for {self.parameters:,} parameters{guessed}, on a node of {counted(ranks, 'rank')}:"
        return "\n".join([title, *(f"{name:<{width}}  {value}" for name, value in rows)])


def estimate(layout: Layout, node: Node, best: Best | None) -> Estimates:
    traffic, ranks, fetching = step_traffic(layout), node.ranks, Fetching(layout)
    alone = ranks * sum(part.read_bytes for part in traffic)
    overlapped = ranks * sum(part.write_bytes for part in traffic if part.overlapped)
    written = ranks * sum(part.write_bytes for part in traffic)
    seconds = None
    if best and best.read_bytes_per_second and best.write_bytes_per_second and traffic:
        # A write speed that was measured with reads beside it already pays for those reads.
        paid = any(part.get("overlapped") for part in best.workload.get("traffic", ()))
        read = alone if paid else alone + overlapped
        seconds = read / best.read_bytes_per_second + written / best.write_bytes_per_second
        seconds *= max(1, best.hosts)  # The stored speeds are totals over all hosts.
    kept = layout.kept_by_block_size()
    return Estimates(
        layout.model.parameters,
        layout.model.exact,
        layout.least_param_buffer_elements,
        fetching.least_buffers(fetching.limits),
        layout.least_optimizer_buffers,
        ranks * layout.locked_bytes,
        ranks * Memory(layout, on_gpu=True).cuda_pinned_bytes,
        ranks * layout.disk_bytes,
        tuple(kept),
        ranks * layout.elements(kept) * layout.element_bytes,
        alone + overlapped,
        written,
        seconds,
        written / seconds * SECONDS_PER_DAY if seconds else None,
        peak_ram_bytes(layout, ranks, on_gpu=node.on_gpu),
        node.on_gpu,
        peak_ram_bytes(layout, ranks, on_gpu=True),
        {name: ranks * size for name, size in Memory(layout, node.on_gpu).parts.items()},
        sum(layout.model.elements[name] for name in layout.model.trainable),
    )
