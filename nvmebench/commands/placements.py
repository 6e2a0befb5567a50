"""A job's placements side by side on a machine that flags describe, and what more RAM or another node would change."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

from nvmebench.commands.estimate_summary import LaunchEstimate, Speeds, aligned, launch_estimate, written_bytes_per_day
from nvmebench.commands.reasons import place_of
from nvmebench.units import GIB, counted, format_size, round_up
from nvmebench.zero.estimate import RAM_TOLERANCE, Estimate, Machine
from nvmebench.zero.fitting import as_new, at_stage_2, best_form, place, placements, with_room_for_a_batch
from nvmebench.zero.job import Job
from nvmebench.zero.keys import OPTIMIZER, PARAM, RUN_MARK

_TITLE = "Placements side by side, for one node, one GPU without its activations, and one step:"
_HEADINGS = (
    *("Stage", "Optimizer", "Parameters", "Launch", "RAM", "GPU", "Swap", "Checkpoint"),
    *("Written", "I/O time", "Wear a day", "Fits"),
)


@dataclass(frozen=True, kw_only=True)
class PlacementEstimate(LaunchEstimate):
    """One placement in its fastest form that fits, or else its leanest."""

    stage: int
    # Such as "on NVMe". Inference has no optimizer.
    optimizer: str | None
    parameters: str
    peak_gpu_bytes: int
    # Of all nodes together.
    checkpoint_bytes: int
    written_bytes_per_day: float | None
    # What there is too little of: "GPU", "room for activations" on it, "RAM" or "drive".
    lacks: tuple[str, ...]
    # Whether the RAM is enough only without the margin for the estimate's error.
    is_tight: bool

    def cells(self) -> list[str]:
        sizes: tuple[int, ...] = (self.peak_ram_bytes, self.peak_gpu_bytes, self.disk_bytes, self.checkpoint_bytes)
        sizes += (self.written_bytes_per_step,)
        seconds, per_day = self.io_seconds_per_step, self.written_bytes_per_day
        return [
            str(self.stage),
            *((place or "").rpartition(" ")[2] for place in (self.optimizer, self.parameters)),
            "run" if self.under_run else "stock",
            *(format_size(size) if size else "" for size in sizes),
            "" if seconds is None else f"{seconds:.1f} s",
            f"{per_day / 1e12:.1f} TB" if per_day else "",
            f"no: {', '.join(self.lacks)}" if self.lacks else "barely" if self.is_tight else "yes",
        ]


@dataclass(frozen=True)
class Comparison:
    on_this_hardware: tuple[PlacementEstimate, ...]
    # What `init` would choose, if anything fits, by a phrase for the larger hardware.
    with_more: dict[str, PlacementEstimate | None]
    # In whole GiB: the least RAM of a node with which the job needs no NVMe, if the GPUs allow that and it has less.
    ram_bytes_without_nvme: int | None

    def table(self) -> str:
        rows = [_HEADINGS, *(each.cells() for each in (*self.on_this_hardware, *self.with_more.values()) if each)]
        columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
        body, count = aligned(list(zip(*columns, strict=True))), 1 + len(self.on_this_hardware)
        lines, others = [_TITLE, *body[:count]], iter(body[count:])
        for phrase, chosen in self.with_more.items():
            lines += [f"{phrase}:", next(others)] if chosen else [f"{phrase}, nothing fits."]
        if size := self.ram_bytes_without_nvme:
            lines.append(f"With {size // GIB} GiB of RAM on a node, the job needs no NVMe.")
        lines.append("A row has the values that `init` would write for it, or its leanest ones if it does not fit.")
        if any(each.written_bytes_per_day for each in self.on_this_hardware):
            lines.append("The wear is that of steps that do nothing but I/O.")
        if any(each.under_run for each in self.on_this_hardware):
            lines.append(
                "`run` is `nvmebench run --ram`. `stock` is DeepSpeed alone, which spoils checkpoints on NVMe."
            )
        return "\n".join(lines)


def _summary(job: Job, machine: Machine, speeds: Speeds | None) -> PlacementEstimate:
    estimate = Estimate(job, machine)
    fits = {
        "room for activations" if estimate.gpu_left_bytes else "GPU": estimate.fits_gpu,
        "RAM": estimate.least_ram_bytes <= machine.ram_bytes,
        "drive": estimate.fits_drive,
    }
    return PlacementEstimate(
        **vars(launch_estimate(estimate, speeds)),
        stage=job.stage,
        optimizer=place_of(OPTIMIZER, estimate) if job.trains else None,
        parameters=place_of(PARAM, estimate),
        peak_gpu_bytes=estimate.gpu_bytes,
        checkpoint_bytes=estimate.checkpoint_bytes,
        written_bytes_per_day=written_bytes_per_day(estimate, speeds),
        lacks=tuple(name for name, is_enough in fits.items() if not is_enough),
        is_tight=estimate.least_ram_bytes > machine.with_margin().ram_bytes,
    )


def _forms(job: Job, machine: Machine) -> Iterator[Estimate]:
    """`job` is at stage 3, and under `run`."""
    for each in (at_stage_2(job), job) if job.trains else (job,):
        for placement in placements(each, machine):
            if placement.optimizer == "nvme" and each.suits_our_swapper:
                yield best_form(replace(each, under_run=False), placement, machine)
            yield best_form(each, placement, machine)


def compare_placements(job: Job, machine: Machine, speeds: Speeds | None) -> Comparison:
    machine = replace(machine, nvme_path=machine.nvme_path or os.sep)
    limit_bytes = job.ram_limit_bytes or machine.offered_ram_bytes
    job = replace(as_new(job).changed({RUN_MARK: None}), under_run=True, ram_limit_bytes=limit_bytes)
    forms = list(_forms(job, with_room_for_a_batch(job, machine)))
    least_bytes = min((form.least_ram_bytes for form in forms if form.fits_gpu and not form.job.swapping), default=0)
    needs_nvme = least_bytes > machine.with_margin().ram_bytes

    def chosen(job: Job, machine: Machine) -> PlacementEstimate | None:
        form = place(job, with_room_for_a_batch(job, machine)).estimate
        return _summary(form.job, machine, speeds) if form else None

    larger = {
        f"With twice the RAM, {format_size(2 * machine.ram_bytes)}": chosen(
            replace(job, ram_limit_bytes=2 * limit_bytes), replace(machine, ram_bytes=2 * machine.ram_bytes)
        ),
        f"On {counted(2 * job.nodes, 'node')}": chosen(
            replace(job, other_ranks=2 * job.world_size - job.ranks), machine
        ),
    }
    return Comparison(
        tuple(_summary(form.job, machine, speeds) for form in forms),
        larger,
        round_up(math.ceil(least_bytes * RAM_TOLERANCE), GIB) if needs_nvme else None,
    )
