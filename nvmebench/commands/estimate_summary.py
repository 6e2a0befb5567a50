"""An estimate as `check` and `init` show it, with the I/O time and wear that follow from a drive's speeds."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from nvmebench.drive.best import Best
from nvmebench.findings import Finding
from nvmebench.host.drives import describe_drive
from nvmebench.host.health import Health, health_findings, read_health
from nvmebench.units import SECONDS_PER_DAY, counted, format_size
from nvmebench.zero.estimate import Estimate
from nvmebench.zero.job import Job

_DRIVE_LIFE = "drive life"
_SHORT_LIFE_DAYS = 365


@dataclass(frozen=True)
class EstimateSummary:
    """Memory, disk and wear are for one node."""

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


def _io_seconds(estimate: Estimate, best: Best | None) -> float | None:
    if not (best and best.read_bytes_per_second and best.write_bytes_per_second and estimate.traffic):
        return None
    read = estimate.read_bytes_per_step
    # A write speed that was measured with reads beside it already pays for those reads.
    if any(part.get("overlapped") for part in best.workload.get("traffic", ())):
        read -= estimate.overlapped_read_bytes
    seconds = read / best.read_bytes_per_second + estimate.written_bytes_per_step / best.write_bytes_per_second
    return seconds * max(1, best.hosts)  # The stored speeds are totals over all hosts.


def summarize(estimate: Estimate, best: Best | None) -> EstimateSummary:
    """`best` gives the drive's speeds."""
    layout, seconds = estimate.job.layout, _io_seconds(estimate, best)
    model, kept, on_gpus = layout.model, layout.kept_by_block_size(), estimate.on_gpus()
    return EstimateSummary(
        parameters=model.parameters,
        exact_shapes=model.exact,
        param_buffer_size=layout.least_param_buffer_elements,
        param_buffer_count=estimate.least_param_buffers,
        optimizer_buffer_count=layout.least_optimizer_buffers,
        locked_bytes=estimate.locked_bytes,
        cuda_pinned_bytes=on_gpus.cuda_pinned_bytes,
        disk_bytes=estimate.disk_bytes,
        tensors_kept_in_ram=tuple(kept),
        kept_in_ram_bytes=estimate.job.ranks * layout.elements(kept) * layout.element_bytes,
        read_bytes_per_step=estimate.read_bytes_per_step,
        written_bytes_per_step=estimate.written_bytes_per_step,
        io_seconds_per_step=seconds,
        written_bytes_per_day=estimate.written_bytes_per_step / seconds * SECONDS_PER_DAY if seconds else None,
        peak_ram_bytes=estimate.ram_bytes,
        on_gpu=estimate.machine.on_gpu,
        peak_ram_bytes_on_gpus=on_gpus.ram_bytes,
        ram_parts=estimate.ram_parts,
        trainable_parameters=sum(model.elements[name] for name in model.trainable),
    )


def _healths(job: Job, best: Best) -> tuple[list[Health], list[Finding]]:
    """Of the job's drives as they are now. The run's will do where those cannot be read, as without root."""
    named = {job.nvme_path(block) for block in job.swapping}
    # A directory that is absent may be on another node, and the drive above it here another one.
    read = [read_health(describe_drive(Path(path))) for path in named if path and os.path.isdir(path)]
    if any(healths for healths, _ in read) or not best.health:
        return [one for healths, _ in read for one in healths], [one for _, findings in read for one in findings]
    return list(best.health), health_findings(best.health)


def with_drive_life(estimates: EstimateSummary, job: Job, best: Best | None) -> tuple[EstimateSummary, list[Finding]]:
    """That of the disk that wears out first."""
    if not (best and estimates.written_bytes_per_day):
        return estimates, []
    (healths, found), per_day = _healths(job, best), estimates.written_bytes_per_day
    findings = [finding for finding in dict.fromkeys(found) if finding.severity != "ok"]
    lives = [
        (left[0] / (per_day * health.write_share), left[1] / (per_day * health.write_share))
        for health in healths
        if (left := health.remaining_bytes())
    ]
    if healths and not lives:
        seen = "The drive is less than 1% worn, which is too little to tell how long it lasts."
        findings.append(Finding("note", _DRIVE_LIFE, seen, code="drive-life"))
    estimates = replace(estimates, drive_life_days=min(lives, default=None))
    if lives and min(lives)[1] < _SHORT_LIFE_DAYS:
        seen = f"If this job did nothing but I/O, it would use up the drive's rated writes in {estimates.drive_life}."
        fix = "More gradient accumulation, more drives, or the optimizer in RAM would make it last."
        findings.append(Finding("warning", _DRIVE_LIFE, seen, fix, code="drive-life"))
    return estimates, findings
