"""From a definition and the places at hand to a plan that can run, and that plan in words."""

import math
import secrets
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nvmebench.errors import InputError, NvmebenchError
from nvmebench.findings import Finding
from nvmebench.host.limits import HANDLES_PER_RANK, aio_slots_fix, memlock_fix
from nvmebench.host.place import Place, ranks_on_drive, ranks_on_host
from nvmebench.runs.plan import Plan, now
from nvmebench.search import sizing
from nvmebench.search.confirm import PAIRS, PROCESS_PAIRS
from nvmebench.search.field import make_field
from nvmebench.search.grid import ROUNDS
from nvmebench.search.race import visits_for
from nvmebench.search.sizing import Limits
from nvmebench.settings import Setting
from nvmebench.sweep.options import Definition
from nvmebench.units import GIB, MIB, format_duration, format_size
from nvmebench.workload import Workload

_PAGE_BYTES = 4096
_TYPICAL_BYTES = 64 * MIB
_TYPICAL_SPEED = 2 * GIB


@dataclass(frozen=True)
class Room:
    """The most that each rank can lock and write, and the limit that says so."""

    size_bytes: int
    limit: str
    fix: str


def room_for(places: Sequence[Place], *, locked: bool = True) -> Room:
    rooms = []
    for place in places:
        ram = f"{place.host} has {format_size(place.available_ram_bytes)} of RAM available"
        disk = f"{place.path} has {format_size(place.drive.free_bytes)} free"
        # A fresh process may hold a second buffer, and the drive's owner needs some space too.
        rooms.append(Room(int(place.available_ram_bytes * 0.4) // ranks_on_host(places, place), ram, "Free some RAM."))
        rooms.append(Room(int(place.drive.free_bytes * 0.9) // ranks_on_drive(places, place), disk, "Free some space."))
        if locked and place.memlock_bytes is not None:
            limit = f"the memlock limit on {place.host} is {format_size(place.memlock_bytes)}"
            rooms.append(Room(place.memlock_bytes * 15 // 16, limit, memlock_fix(2 * GIB)))
    return min(rooms, key=lambda room: room.size_bytes)


def _largest_size(workload: Workload, room: Room, io_bytes: int | None) -> int:
    needed = workload.footprint_bytes(io_bytes or sizing.SMALLEST_BYTES)
    if needed > room.size_bytes:
        fix = memlock_fix(needed + MIB) if "memlock" in room.limit else room.fix
        raise InputError(
            f"Each rank needs {format_size(needed)} of RAM and of disk, with some to spare, but {room.limit}. {fix}"
            + " Or lower --io-size." * bool(io_bytes)
        )
    size = room.size_bytes
    while size > sizing.SMALLEST_BYTES and workload.footprint_bytes(size) > room.size_bytes:
        size = int(size * 0.9)
    return size


def slots_per_rank(places: Sequence[Place]) -> int:
    return min(place.free_aio_slots // ranks_on_host(places, place) for place in places)


def _fault(setting: Setting, slots: int, sector: int, io_bytes: int | None) -> str | None:
    if setting.aio_slots * HANDLES_PER_RANK > slots:
        return "a job's handles would need more aio slots than fs.aio-max-nr leaves free"
    if io_bytes and io_bytes % (_PAGE_BYTES * setting.intra_op_parallelism):
        return "--io-size is not a multiple of 4096 bytes × the parallelism"
    return setting.fault(sector)


def _runnable(
    grid: Sequence[Setting], baseline: Setting, places: Sequence[Place], io_bytes: int | None
) -> tuple[list[Setting], dict[str, tuple[str, ...]], int]:
    """The settings that can run, the rest by reason, and the multiple of which all of them can split a tensor."""
    slots, sector = slots_per_rank(places), max(place.drive.sector_bytes for place in places)
    fault = _fault(baseline, slots, sector, io_bytes)
    if fault and "aio slots" in fault:
        more = baseline.aio_slots * HANDLES_PER_RANK * len(places)
        raise NvmebenchError(f"The baseline ({baseline}) cannot run: {fault}. {aio_slots_fix(max(more, 65536))}")
    if fault:
        raise InputError(f"The baseline ({baseline}) cannot run: {fault}. Correct that and run again.")
    settings, left_out = [], defaultdict(list)
    threads = baseline.intra_op_parallelism
    for setting in sorted(grid, key=lambda s: (s.intra_op_parallelism.bit_count(), s.intra_op_parallelism)):
        fault = _fault(setting, slots, sector, io_bytes)
        together = math.lcm(threads, setting.intra_op_parallelism)
        if not fault and not io_bytes and together * _PAGE_BYTES > 4 * MIB:
            fault = "no modest transfer size divides by this parallelism and all the others; give --io-size"
        if fault:
            left_out[fault].append(setting.key)
        else:
            settings.append(setting)
            threads = together
    if not settings:
        raise InputError(f"None of the grid's settings can run: {'; '.join(left_out)}. Change the grid.")
    return sorted(settings), {reason: tuple(keys) for reason, keys in left_out.items()}, threads * _PAGE_BYTES


def make_plan(
    definition: Definition, grid: Sequence[Setting], baseline: Setting, workload: Workload, places: Sequence[Place]
) -> Plan:
    settings, left_out, align_bytes = _runnable(grid, baseline, places, definition.io_size)
    workload = replace(workload, align_bytes=align_bytes)
    room = room_for(places)
    largest = _largest_size(workload, room, definition.io_size)
    findings = []
    if largest < sizing.SMALL_BYTES and not definition.io_size:
        seen = f"Transfers are at most {format_size(largest)}, too small to show much, because {room.limit}."
        findings.append(Finding("warning", "transfer size", seen, room.fix))
    strategy = definition.strategy or "race"
    limits = Limits(
        largest,
        len({place.drive_id for place in places}),
        definition.io_size,
        definition.write_budget,
        ROUNDS * len(settings) + 3 * PAIRS if strategy == "grid" else 0,
    )
    smallest = workload.footprint_bytes(definition.io_size or sizing.SMALLEST_BYTES) * len(places)
    least = smallest * (sizing.FEWEST_VISITS if "write" in workload.weights else 2)
    budget = sizing.write_budget(limits, len(places))
    if budget < least:
        raise InputError(
            f"A write budget of {format_size(budget)} is too small for a verdict. "
            f"Give --write-budget at least {format_size(least)}"
            + ", or lower --io-size" * bool(definition.io_size)
            + "."
        )
    return Plan(
        "sweep",
        now(),
        (),
        tuple(dict.fromkeys(place.path for place in places)),
        len(places),
        workload,
        baseline.key,
        tuple(setting.key for setting in settings),
        limits,
        left_out,
        strategy,
        time_budget_seconds=definition.time_budget,
        sustain=bool(definition.sustain),
        seed=secrets.randbits(32),
        findings=tuple(findings),
    )


@dataclass(frozen=True)
class Forecast:
    """For a drive of 2 GiB/s, since nothing has been measured yet."""

    distinct_settings: int
    seconds: float
    written_bytes: int
    write_budget_bytes: int


def forecast(plan: Plan) -> Forecast:
    workload, size = plan.workload, plan.limits.io_bytes or min(_TYPICAL_BYTES, sizing.tidy(plan.limits.largest_bytes))
    budget = sizing.write_budget(plan.limits, plan.ranks, size_bytes=size)
    settings = [Setting.from_key(key) for key in plan.settings]
    on_gds = sum(setting.use_gds for setting in settings)
    baseline = replace(Setting.from_key(plan.baseline), use_gds=False)
    field = make_field((s for s in settings if not s.use_gds), baseline, workload.largest_tensor_bytes(size))
    distinct = len(field.candidates)
    racing = plan.strategy == "race"
    visits = (visits_for(distinct) if racing else ROUNDS * distinct) + 2 * PAIRS + 2
    written = (visits * workload.pass_bytes("write", size) + 2 * workload.footprint_bytes(size)) * plan.ranks
    written = budget if plan.sustain and "write" in workload.weights else min(budget, written)
    read = (visits + 1.2 * distinct * racing) * workload.pass_bytes("read", size) * plan.ranks
    seconds = 6 + (read + 2 * written) / (_TYPICAL_SPEED * plan.limits.drives)
    seconds += 8 * plan.huge_pages + 8 * (on_gds + 4 * PROCESS_PAIRS) * bool(on_gds)
    return Forecast(distinct + on_gds, min(seconds, plan.time_budget_seconds or seconds), written, budget)


def describe_plan(plan: Plan, places: Sequence[Place], ranks_note: str) -> str:
    expected = forecast(plan)
    distinct = expected.distinct_settings
    drives = dict.fromkeys(f"{place.path}: {place.drive}" for place in places)
    grows = "" if plan.limits.write_budget_bytes else ", more if the drive passes 4 GiB/s (256 GiB a drive at most)"
    lines = [
        *(("Drive", drive) for drive in drives),
        ("Ranks", f"{plan.ranks} ({ranks_note})"),
        ("Workload", f"{plan.workload.describe()}, through {plan.engine} on {plan.device} tensors"),
        ("Baseline", str(Setting.from_key(plan.baseline))),
        ("Settings", f"{len({plan.baseline, *plan.settings})} with the baseline, about {distinct} of them distinct"),
        ("Strategy", plan.strategy),
        *(("Left out", f"{len(keys)}, such as {keys[0]}: {reason}") for reason, keys in plan.left_out.items()),
        ("Time", f"about {format_duration(expected.seconds)} on a 2 GiB/s drive"),
        (
            "Writes",
            f"about {format_size(expected.written_bytes)}; limit {format_size(expected.write_budget_bytes)}{grows}",
        ),
    ]
    return "\n".join(f"{name:<9} {text}" for name, text in lines)
