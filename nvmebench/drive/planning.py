"""From a grid and the places at hand to a plan that can run."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from nvmebench.aio_setting import Setting
from nvmebench.drive.job_scale import job_scale
from nvmebench.drive.plan import A, Limits, Strategy
from nvmebench.drive.sizing import MIN_PASS_BYTES, SMALL_PASS_BYTES
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.findings import Finding
from nvmebench.host.limits import DEFAULT_AIO_SLOTS, HANDLES_PER_RANK, aio_slots_fix, memlock_fix
from nvmebench.host.ranks import RankInfo, ranks_on_drive, ranks_on_host
from nvmebench.runs.plan import CommonFields
from nvmebench.search.confirm import MIN_TRIALS, RESERVED_PAIRS
from nvmebench.search.grid import ROUNDS
from nvmebench.units import GIB, MIB, format_size
from nvmebench.workload import Workload

_PAGE_BYTES = 4096
# Tensors are padded to a multiple that every parallelism can split. Beyond this, the padding would distort them.
_MAX_ALIGN_BYTES = 4 * MIB
# What a pass may take. A fresh process may hold a second buffer, and the drive's owner and libaio need some too.
_RAM_SHARE, _DISK_SHARE, _MEMLOCK_SHARE = 0.4, 0.9, 15 / 16
# Enough locked memory for the largest pass that calibration chooses.
_AMPLE_MEMLOCK_BYTES = 2 * GIB
_SHRINK_RATIO = 0.9
# A worker's padding is at most so much, so many passes, and this share of the RAM.
_MAX_PADDING_BYTES, _PADDING_PASSES, _PADDING_RAM_SHARE = 2 * GIB, 32, 0.15
# Beside a grid's own trials: the confirmation's, and half as many again for calibration and files.
_TRIALS_BESIDE_GRID = 3 * RESERVED_PAIRS
# A workload that only reads still writes its files, and does so again if the run is resumed.
_MIN_FILE_WRITES = 2


@dataclass(frozen=True)
class _SizeLimit:
    """The most that each rank can lock and write, and the limit that says so."""

    size_bytes: int
    limit: str
    # None for the memlock limit, whose fix depends on the size.
    remedy: str | None = None

    def fix(self, needed_bytes: int) -> str:
        return self.remedy or memlock_fix(needed_bytes)


def _disk_limit(places: Sequence[RankInfo]) -> _SizeLimit:
    def size_at(place: RankInfo) -> int:
        return int(place.drive.free_bytes * _DISK_SHARE) // ranks_on_drive(places, place)

    place = min(places, key=size_at)
    return _SizeLimit(
        size_at(place), f"{place.path} has {format_size(place.drive.free_bytes)} free", "Free some space."
    )


def _tightest_limit(places: Sequence[RankInfo]) -> _SizeLimit:
    bounds = [_disk_limit(places)]
    for place in places:
        ram = place.available_ram_bytes
        limit = f"{place.host} has {format_size(ram)} of RAM available"
        bounds.append(_SizeLimit(int(ram * _RAM_SHARE) // ranks_on_host(places, place), limit, "Free some RAM."))
        if place.memlock_bytes is not None:
            limit = f"the memlock limit on {place.host} is {format_size(place.memlock_bytes)}"
            bounds.append(_SizeLimit(int(place.memlock_bytes * _MEMLOCK_SHARE), limit))
    return min(bounds, key=lambda bound: bound.size_bytes)


def require_room(workload: Workload, places: Sequence[RankInfo], size_bytes: int, other_fix: str = "") -> None:
    needed, bound = workload.footprint_bytes(size_bytes), _tightest_limit(places)
    if needed > bound.size_bytes:
        fix = bound.fix(math.ceil(needed / _MEMLOCK_SHARE)) + other_fix
        raise InputError(
            f"Each rank needs {format_size(needed)} of RAM and of disk, with some to spare, but {bound.limit}. {fix}"
        )


def free_disk_bytes(places: Sequence[RankInfo]) -> int:
    """What each rank may fill with files."""
    return _disk_limit(places).size_bytes


def padding_bytes(places: Sequence[RankInfo], pass_bytes: int | None) -> int:
    ram = min(place.available_ram_bytes // ranks_on_host(places, place) for place in places)
    return int(min(_MAX_PADDING_BYTES, _PADDING_PASSES * (pass_bytes or math.inf), _PADDING_RAM_SHARE * ram))


def _largest_size(workload: Workload, bound: _SizeLimit) -> int:
    size = bound.size_bytes
    while size > MIN_PASS_BYTES and workload.footprint_bytes(size) > bound.size_bytes:
        size = int(size * _SHRINK_RATIO)
    return size


def slots_per_rank(places: Sequence[RankInfo]) -> int:
    return min(place.free_aio_slots // ranks_on_host(places, place) for place in places)


def _runnable(
    grid: Sequence[Setting], baseline: Setting, places: Sequence[RankInfo], io_bytes: int | None
) -> tuple[list[Setting], dict[str, tuple[str, ...]], int]:
    """The settings that can run, the rest by reason, and the multiple of which all of them can split a tensor."""
    slots, sector_bytes = slots_per_rank(places), max(place.drive.sector_bytes for place in places)

    def lacks_slots(setting: Setting) -> bool:
        return setting.aio_slots * HANDLES_PER_RANK > slots

    def fault_of(setting: Setting) -> str | None:
        if lacks_slots(setting):
            return "a job's handles would need more aio slots than fs.aio-max-nr leaves free"
        if io_bytes and io_bytes % (_PAGE_BYTES * setting.intra_op_parallelism):
            return "--io-size is not a multiple of 4096 bytes × the parallelism"
        return setting.fault(sector_bytes)

    if fault := fault_of(baseline):
        seen = f"The baseline ({baseline}) cannot run: {fault}."
        if lacks_slots(baseline):
            more = max(DEFAULT_AIO_SLOTS, baseline.aio_slots * HANDLES_PER_RANK * len(places))
            raise NvmebenchError(f"{seen} {aio_slots_fix(more)}")
        raise InputError(f"{seen} Correct that and run again.")
    settings, left_out = [], defaultdict(list)
    threads = baseline.intra_op_parallelism
    for setting in sorted(grid, key=lambda s: (s.intra_op_parallelism.bit_count(), s.intra_op_parallelism)):
        fault, together = fault_of(setting), math.lcm(threads, setting.intra_op_parallelism)
        if not fault and not io_bytes and together * _PAGE_BYTES > _MAX_ALIGN_BYTES:
            fault = "no modest transfer size divides by this parallelism and all the others; give --io-size"
        if fault:
            left_out[fault].append(setting.key)
        else:
            settings.append(setting)
            threads = together
    if not settings:
        raise InputError(f"None of the grid's settings can run: {'; '.join(left_out)}. Change the grid.")
    return sorted(settings), {reason: tuple(keys) for reason, keys in left_out.items()}, threads * _PAGE_BYTES


def _require_write_budget(limits: Limits, workload: Workload, ranks: int) -> None:
    passes = MIN_TRIALS if "write" in workload.weights else _MIN_FILE_WRITES
    least = workload.footprint_bytes(limits.io_bytes or MIN_PASS_BYTES) * ranks * passes
    if limits.write_budget(ranks) < least:
        otherwise = ", or lower --io-size" if limits.io_bytes else ""
        raise InputError(
            f"A write budget of {format_size(limits.write_budget(ranks))} is too small for a verdict. "
            f"Give --write-budget at least {format_size(least)}{otherwise}."
        )


def make_plan(
    plan_type: type[A],
    common: CommonFields,
    grid: Sequence[Setting],
    baseline: Setting,
    workload: Workload,
    places: Sequence[RankInfo],
    /,
    *,
    io_bytes: int | None,
    write_budget_bytes: int | None,
    strategy: Strategy = "race",
    job: Literal["known", "assumed"] | None = None,
    **own_fields: Any,
) -> A:
    """The part of the grid that can run in these places, and the limits that they set.

    With `job`, the run decides at that job's size, and ends with a stream.
    """
    settings, left_out, align_bytes = _runnable(grid, baseline, places, io_bytes)
    workload, bound = replace(workload, align_bytes=align_bytes), _tightest_limit(places)
    require_room(workload, places, io_bytes or MIN_PASS_BYTES, " Or lower --io-size." if io_bytes else "")
    largest = _largest_size(workload, bound)
    findings = []
    if largest < SMALL_PASS_BYTES and not io_bytes:
        seen = f"Transfers are at most {format_size(largest)}, too small to show much, because {bound.limit}."
        findings.append(
            Finding("warning", "transfer size", seen, bound.fix(_AMPLE_MEMLOCK_BYTES), code="transfer-size-capped")
        )
    drives = len({place.drive_id for place in places})
    scale = job_scale(workload, len(places) / drives, free_disk_bytes(places), is_known=job == "known")
    limits = Limits(
        largest_bytes=largest,
        drives=drives,
        io_bytes=io_bytes,
        write_budget_bytes=write_budget_bytes,
        least_visits=ROUNDS * len(settings) + _TRIALS_BESIDE_GRID if strategy == "grid" else 0,
        padding_bytes=padding_bytes(places, io_bytes),
        job=scale if job else None,
    )
    _require_write_budget(limits, workload, len(places))
    return plan_type(
        **common,
        **own_fields,
        workload=workload,
        baseline=baseline.key,
        settings=tuple(setting.key for setting in settings),
        left_out=left_out,
        limits=limits,
        strategy=strategy,
        job_paths=True,
        findings=tuple(findings),
    )
