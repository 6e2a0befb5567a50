"""Calibration: fitting transfer size, sample length and the default budgets to the drive."""

import math
from dataclasses import dataclass
from statistics import median

from nvmebench.errors import NvmebenchError
from nvmebench.search.confirm import FEWEST_PAIRS, PAIRS, pair_cost
from nvmebench.search.protocol import Budget
from nvmebench.search.race import VISITS
from nvmebench.search.session import Session, Shape
from nvmebench.units import GIB, MIB
from nvmebench.workload import Op

BASE_WRITE_BUDGET = 10 * GIB
WRITE_BUDGET_CAP = 256 * GIB
SMALLEST_BYTES = MIB
# Below this, settings are cut before transfers are shrunk.
SMALL_BYTES = 32 * MIB
_LARGEST_STREAM_BYTES = GIB
# Visits in a whole search, in one cut down to make room for a job's real sizes, and in the narrowest.
FULL_VISITS = VISITS + 2 * PAIRS + 6
_JOB_VISITS = 64
NARROW_VISITS = 32
# The narrowest confirmation, one setting to challenge with, calibration, and creating the files twice.
FEWEST_VISITS = 2 * FEWEST_PAIRS + 4


@dataclass(frozen=True)
class Limits:
    """What is known before calibration. A budget of None is the default, which depends on the drive."""

    largest_bytes: int
    drives: int = 1
    io_bytes: int | None = None
    write_budget_bytes: int | None = None
    # Writes that the default budget must have room for, at the size that is chosen.
    least_visits: int = 0


@dataclass(frozen=True)
class Sizing:
    search: Shape
    confirmation: Shape
    bytes_per_second: float


def write_budget(limits: Limits, ranks: int, bytes_per_second: float = 0.0, size_bytes: int = 0) -> int:
    """The user's, else for each drive: 10 GiB, 5 GiB for each GiB/s above 4, and 2 GiB for each further rank."""
    if limits.write_budget_bytes:
        return limits.write_budget_bytes
    ranks_each = ranks / limits.drives
    grown = BASE_WRITE_BUDGET + 5 * max(0.0, bytes_per_second / limits.drives - 4 * GIB) + 2 * GIB * (ranks_each - 1)
    needed = ranks_each * max(limits.least_visits * size_bytes, _JOB_VISITS * (limits.io_bytes or 0))
    return int(min(WRITE_BUDGET_CAP, max(grown, needed)) * limits.drives)


def sample_seconds(bytes_per_second: float) -> float:
    """Fast drives take longer to fill their queues and line up their ranks: 30 ms to 3 GiB/s, 100 ms from 10."""
    return min(0.1, max(0.03, bytes_per_second / (100 * GIB)))


def tidy(size_bytes: float) -> int:
    """Round down to a power of two, or from 32 MiB up to one and a half times one."""
    power = max(SMALLEST_BYTES, 1 << int(math.log2(max(1, size_bytes))))
    return power * 3 // 2 if power >= SMALL_BYTES and size_bytes >= 1.5 * power else power


def _speed(session: Session, key: str, op: Op, size_bytes: int, count: int) -> float:
    taken = [session.take(Shape(size_bytes).request("calibrate", key, op, number)) for number in range(count)]
    while all(sample.error for sample in taken):  # The session ends this after three failures in a row.
        taken = [session.take(Shape(size_bytes).request("calibrate", key, op, count))]
    return median(sample.bytes_per_second for sample in taken if not sample.error)


def _fitting(session: Session, size_bytes: int, visits: float, spare: Budget, baseline: str) -> float:
    """The size at which so many visits use up `spare`, a confirmation against a slow baseline among them."""
    shape = Shape(size_bytes)
    cost = session.visit_cost(shape).scaled(visits - 2 * FEWEST_PAIRS)
    cost += pair_cost(session, shape, baseline).scaled(FEWEST_PAIRS)
    if "read" in session.weights:
        cost += session.cost(shape.request("screen", "", "read")).scaled(visits)
    return size_bytes * cost.times_in(spare)


def calibrate(session: Session, limits: Limits, baseline: str, reference: str, share: float = 1.0) -> Sizing:
    """Measure a setting that is fast on most drives, and size the search to take `share` of the budgets."""
    ranks, workload = session.ranks, session.workload
    lead: Op = "read" if "read" in session.weights else "write"
    writable = write_budget(limits, ranks) * share / ranks
    size = limits.io_bytes or tidy(min(SMALL_BYTES, limits.largest_bytes, writable / (2 * NARROW_VISITS)))
    session.begin("Calibrating", 5)
    speed = _speed(session, reference, lead, size, 3 if lead == "read" else 1)
    larger = tidy(min(speed * 0.03 / ranks, limits.largest_bytes, writable / NARROW_VISITS))
    if not limits.io_bytes and larger >= 4 * size:  # So short a transfer understates a fast drive.
        size = larger
        speed = _speed(session, reference, lead, size, 3 if lead == "read" else 1)
    speeds = {op: speed if op == lead else _speed(session, reference, op, size, 1) for op in session.weights}
    if baseline != reference:
        try:
            _speed(session, baseline, lead, size, 1)
        except NvmebenchError as error:
            raise NvmebenchError(f"The baseline cannot be measured. {error}") from error

    seconds = sample_seconds(speed / limits.drives)
    wanted = min(_LARGEST_STREAM_BYTES, max(SMALL_BYTES, 1.1 * speed * seconds / ranks))
    budget = write_budget(limits, ranks, speed, limits.io_bytes or tidy(wanted))
    session.budget = Budget(session.budget.seconds, budget)
    spare = session.left.scaled(share)
    full_visits = max(FULL_VISITS, limits.least_visits)

    def fitting(visits: float, within: Budget = spare) -> float:
        return min(limits.largest_bytes, _fitting(session, size, visits, within, baseline))

    chosen = tidy(min(wanted, max(SMALL_BYTES, fitting(full_visits)), fitting(NARROW_VISITS)))
    real = workload.real_size_bytes
    confirmed = chosen
    if limits.io_bytes:
        chosen = confirmed = limits.io_bytes
    elif real and real > chosen:
        if real <= fitting(_JOB_VISITS):
            chosen = confirmed = real
        elif real <= fitting(FEWEST_VISITS, spare.scaled(0.55)):
            chosen, confirmed = max(chosen // 2, tidy(fitting(_JOB_VISITS, spare.scaled(0.45)))), real
        else:
            chosen = confirmed = max(chosen, tidy(fitting(_JOB_VISITS)))

    def shape(size_bytes: int) -> Shape:
        """Repeat a pass that is too short to time, as far as the budgets allow."""
        room = {"write": fitting(full_visits) / size_bytes, "read": spare.seconds / (4 * full_visits * seconds)}
        repeats = {}
        for op in session.weights:
            needed = seconds * speeds[op] / (workload.pass_bytes(op, size_bytes) * ranks)
            repeats[op] = max(1, int(min(needed + 0.3, room[op] if op == "write" else room[op] * needed + 0.3)))
        return Shape(size_bytes, repeats)

    return Sizing(shape(chosen), shape(confirmed), speed)
