"""An estimate as `check` and `init` show it, with the I/O time and wear that follow from a drive's speeds."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nvmebench.drive.best import Best, has_reads_beside_writes
from nvmebench.findings import Finding
from nvmebench.host.drives import describe_drive
from nvmebench.host.health import Health, health_findings, read_health
from nvmebench.units import SECONDS_PER_DAY, counted, format_size, size_word
from nvmebench.zero.allocations import STATES
from nvmebench.zero.checks.memory import activations_in_words
from nvmebench.zero.estimate import Estimate, Machine
from nvmebench.zero.job import Job

_DRIVE_LIFE = "drive life"
_SHORT_LIFE_DAYS = 365


def _seconds(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds:.1f} s"


def _largest(parts: dict[str, int]) -> str:
    return ", ".join(f"{name} {format_size(size)}" for name, size in Counter(parts).most_common(3))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


@dataclass(frozen=True)
class LaunchEstimate:
    """One way to launch a job. Sizes are a node's."""

    # Whether it trains on NVMe under `nvmebench run`.
    under_run: bool
    ram_limit_bytes: int | None
    peak_ram_bytes: int
    # Of the swapped states of the optimizer.
    share_in_ram: float
    disk_bytes: int
    read_bytes_per_step: int
    written_bytes_per_step: int
    io_seconds_per_step: float | None

    def column(self, stock: "LaunchEstimate") -> dict[str, str | None]:
        limit = f" --ram {size_word(self.ram_limit_bytes)}" if self.ram_limit_bytes else ""
        return {
            "Launched with": f"run{limit}" if self.under_run else "DeepSpeed alone",
            "Peak RAM": format_size(self.peak_ram_bytes),
            "Swapped states in RAM": f"{self.share_in_ram:.0%}",
            "Swap space": format_size(self.disk_bytes),
            "Read in each step": format_size(self.read_bytes_per_step),
            "Written in each step": format_size(self.written_bytes_per_step),
            "Wear for each step": f"{self.written_bytes_per_step / stock.written_bytes_per_step:.0%}",
            "I/O time in each step": _seconds(self.io_seconds_per_step),
        }


def _side_by_side(launches: Sequence[LaunchEstimate]) -> list[str]:
    columns = [launch.column(launches[0]) for launch in launches]
    return aligned([(name, *(each[name] or "" for each in columns)) for name, value in columns[0].items() if value])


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
    # The same without the optimizer's states that `nvmebench run` keeps in spare RAM.
    least_ram_bytes: int = field(default=0, repr=False)
    # What the peak is made of. They add up to more if a profile measured less than was estimated.
    ram_parts: dict[str, int] = field(default_factory=dict, repr=False)
    trainable_parameters: int = 0
    # The least and the most until the drive's rated writes are used up, at `written_bytes_per_day`.
    drive_life_days: tuple[float, float] | None = None
    # If nvmebench's swapper suits the job: under DeepSpeed alone, under `run`, and under `run --ram`.
    launches: tuple[LaunchEstimate, ...] = field(default=(), repr=False)
    # The most that DeepSpeed holds on one GPU, without activations, and what that is made of.
    peak_gpu_bytes: int = 0
    gpu_parts: dict[str, int] = field(default_factory=dict, repr=False)
    # For activations, where the GPU's size is known, and a clause on what they take.
    gpu_left_bytes: int | None = None
    activations: str = field(default="", repr=False)
    # Of all nodes together.
    checkpoint_bytes: int = 0
    # What forked data loaders would add to the peak, if the job is not known to have any.
    loader_copies_bytes: int = field(default=0, repr=False)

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
        spare_bytes = e.peak_ram_bytes - e.least_ram_bytes
        left = format_size(e.gpu_left_bytes or 0)
        rows = [
            ("Trainable parameters", e.trainable_parameters != e.parameters and f"{e.trainable_parameters:,}"),
            ("Least offload_param.buffer_size", e.param_buffer_size and f"{e.param_buffer_size:,} elements"),
            ("Least offload_param.buffer_count", e.param_buffer_count),
            ("Least offload_optimizer.buffer_count", e.optimizer_buffer_count),
            ("Peak RAM", peak),
            ("Needed of that", spare_bytes and f"{format_size(e.least_ram_bytes)}; `run` fills spare RAM with states"),
            ("Most of the peak", _largest(e.ram_parts)),
            ("More with --loader-workers", e.loader_copies_bytes and f"about {format_size(e.loader_copies_bytes)}"),
            ("RAM locked with mlock", e.locked_bytes and format_size(e.locked_bytes)),
            ("RAM pinned by CUDA, on GPUs only", e.cuda_pinned_bytes and format_size(e.cuda_pinned_bytes)),
            ("Peak on a GPU, without activations", f"{format_size(e.peak_gpu_bytes)}: {_largest(e.gpu_parts)}"),
            ("Left for activations", e.gpu_left_bytes is not None and f"{left}; {e.activations}"),
            ("A checkpoint", e.checkpoint_bytes and format_size(e.checkpoint_bytes)),
            ("Swap space", not e.launches and e.disk_bytes and format_size(e.disk_bytes)),
            (
                "Kept in RAM by the block size",
                kept and f"{len(kept)} tensors, {format_size(e.kept_in_ram_bytes)}, such as {kept[0]}",
            ),
            ("I/O in each step", not e.launches and e.disk_bytes and traffic),
            ("I/O time in each step", not e.launches and e.io_seconds_per_step and _seconds(e.io_seconds_per_step)),
            ("Written in a day", e.written_bytes_per_day and f"up to {e.written_bytes_per_day / 1e12:.1f} TB"),
            ("The drive's remaining life at that rate", e.drive_life),
        ]
        return [(f"  {name}", str(value)) for name, value in rows if value]

    def table(self, ranks: int) -> str:
        rows, guessed = self.rows(), "" if self.exact_shapes else " in guessed shapes"
        width = max(len(name) for name, _ in rows)
        title = f"Estimates for {self.parameters:,} parameters{guessed}, on a node of {counted(ranks, 'rank')}:"
        launches = ["", *_side_by_side(self.launches)] if self.launches else []
        return "\n".join([title, *(f"{name:<{width}}  {value}" for name, value in rows), *launches])


@dataclass(frozen=True)
class Speeds:
    """Of one node's drive, in bytes a second."""

    read: float
    write: float
    # Whether the write speed was measured beside as many reads, and so pays for those of a pipeline.
    includes_overlapped_reads: bool = False

    @staticmethod
    def of(given: tuple[int, int] | None, best: Best | None) -> "Speeds | None":
        """Those of --drive-speed, or else those of --best if a job can count on them."""
        if given:
            return Speeds(*given)
        if not (best and best.read_bytes_per_second and best.write_bytes_per_second) or best.may_be_a_burst:
            return None
        hosts = max(1, best.hosts)  # The stored speeds are totals over all of them.
        read, write = best.read_bytes_per_second / hosts, best.write_bytes_per_second / hosts
        return Speeds(read, write, has_reads_beside_writes(best.workload))


def io_seconds(estimate: Estimate, speeds: Speeds | None) -> float | None:
    """In a step."""
    if not speeds:
        return None
    if not estimate.traffic:
        return 0.0 if estimate.states_in_ram_bytes else None
    read = estimate.read_bytes_per_step - estimate.overlapped_read_bytes * speeds.includes_overlapped_reads
    return read / speeds.read + estimate.written_bytes_per_step / speeds.write


def written_bytes_per_day(estimate: Estimate, speeds: Speeds | None) -> float | None:
    """If steps took no longer than their I/O; time spent computing lowers it."""
    seconds = io_seconds(estimate, speeds)
    return estimate.written_bytes_per_step / seconds * SECONDS_PER_DAY if seconds else None


def launch_estimate(estimate: Estimate, speeds: Speeds | None) -> LaunchEstimate:
    job = estimate.job
    under_run = job.is_repaired and job.trains and bool(job.swapping)
    return LaunchEstimate(
        under_run=under_run,
        ram_limit_bytes=job.ram_limit_bytes if under_run else None,
        peak_ram_bytes=estimate.peak_ram_bytes,
        share_in_ram=estimate.states_in_ram_bytes / max(1, estimate.swapped_states_bytes),
        disk_bytes=estimate.disk_bytes,
        read_bytes_per_step=estimate.read_bytes_per_step,
        written_bytes_per_step=estimate.written_bytes_per_step,
        io_seconds_per_step=io_seconds(estimate, speeds),
    )


def _launches(estimate: Estimate, speeds: Speeds | None) -> tuple[LaunchEstimate, ...]:
    job, machine = estimate.job, estimate.machine
    if not (job.layout.swapped_group_elements and job.suits_our_swapper):
        return ()
    limit_bytes = job.ram_limit_bytes or machine.offered_ram_bytes
    ways = ((False, None), (True, None), (True, limit_bytes))
    jobs = (replace(job, under_run=under_run, ram_limit_bytes=limit) for under_run, limit in ways)
    return tuple(launch_estimate(Estimate(each, machine), speeds) for each in jobs)


def summarize(estimate: Estimate, speeds: Speeds | None) -> EstimateSummary:
    job, layout, seconds = estimate.job, estimate.job.layout, io_seconds(estimate, speeds)
    model, kept, on_gpus = layout.model, layout.kept_by_block_size(), estimate.on_gpus()
    more_parts = {
        STATES: estimate.states_in_ram_bytes,
        "what else the profile measured": estimate.least_ram_bytes - sum(estimate.ram_parts.values()),
    }
    return EstimateSummary(
        parameters=model.parameters,
        exact_shapes=model.exact,
        param_buffer_size=layout.least_param_buffer_elements,
        param_buffer_count=estimate.least_param_buffers,
        optimizer_buffer_count=layout.least_optimizer_buffers,
        locked_bytes=estimate.locked_bytes,
        cuda_pinned_bytes=on_gpus.memory.cuda_pinned_bytes,
        disk_bytes=estimate.disk_bytes,
        tensors_kept_in_ram=tuple(kept),
        kept_in_ram_bytes=estimate.job.ranks * layout.elements(kept) * layout.element_bytes,
        read_bytes_per_step=estimate.read_bytes_per_step,
        written_bytes_per_step=estimate.written_bytes_per_step,
        io_seconds_per_step=seconds,
        written_bytes_per_day=written_bytes_per_day(estimate, speeds),
        peak_ram_bytes=estimate.peak_ram_bytes,
        on_gpu=estimate.machine.on_gpu,
        peak_ram_bytes_on_gpus=on_gpus.peak_ram_bytes,
        least_ram_bytes=estimate.least_ram_bytes,
        ram_parts=dict(Counter(estimate.ram_parts) + Counter(more_parts)),
        launches=_launches(estimate, speeds),
        peak_gpu_bytes=on_gpus.gpu_bytes,
        gpu_parts=on_gpus.memory.gpu_parts,
        gpu_left_bytes=on_gpus.gpu_left_bytes,
        activations=activations_in_words(on_gpus),
        checkpoint_bytes=estimate.checkpoint_bytes,
        loader_copies_bytes=estimate.memory.rewritten_bytes
        * (job.trains and not job.loader_workers and not model.observed),
        trainable_parameters=layout.trained_parameters,
    )


def _healths(job: Job, machine: Machine, best: Best) -> tuple[list[Health], list[Finding]]:
    """Of the job's drives as they are now. The run's will do where those cannot be read, as without root."""
    named = {job.nvme_path(block) for block in job.swapping if not machine.is_elsewhere}
    # A directory that is absent may be on another node, and the drive above it here another one.
    read = [read_health(describe_drive(Path(path))) for path in named if path and os.path.isdir(path)]
    if any(healths for healths, _ in read) or not best.health:
        return [one for healths, _ in read for one in healths], [one for _, findings in read for one in findings]
    return list(best.health), health_findings(best.health)


def with_drive_life(
    estimates: EstimateSummary, job: Job, machine: Machine, best: Best | None
) -> tuple[EstimateSummary, list[Finding]]:
    """That of the disk that wears out first."""
    if not (best and estimates.written_bytes_per_day):
        return estimates, []
    (healths, found), per_day = _healths(job, machine, best), estimates.written_bytes_per_day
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
