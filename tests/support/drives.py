"""Seeded synthetic drives with a known truth, for testing and judging the search."""

import itertools
import math
import random
from dataclasses import dataclass

from nvmebench.aio_setting import DEFAULTS, Setting
from nvmebench.drive.job_scale import job_scale
from nvmebench.drive.plan import Limits, TransferCosts
from nvmebench.drive.preparation import SearchSpec
from nvmebench.drive.stages import search_settings
from nvmebench.measurements import Series
from nvmebench.observer import SILENT
from nvmebench.search.budget import Budget
from nvmebench.search.comparison import read_comparison
from nvmebench.search.samples import Sample
from nvmebench.search.session import Sampler, Session
from nvmebench.units import GIB, KIB, MIB
from nvmebench.workload import generic_workload

BLOCKS, DEPTHS, THREADS = (128 * KIB, 512 * KIB, MIB, 4 * MIB, 8 * MIB), (4, 8, 32, 128), (1, 2, 4, 8)
GRID = [Setting(*values) for values in itertools.product(BLOCKS, DEPTHS, THREADS, (False, True), (True, False))]


def in_flight(setting, size):
    return min(size, setting.block_size * setting.usable_depth(size) * setting.intra_op_parallelism)


def saturation(setting, size, knee):
    """Rises with the bytes in flight and levels off, as real drives do."""
    return in_flight(setting, size) / (in_flight(setting, size) + knee)


def bump(setting, centre, width):
    """1 at `centre`, falling with the distance in octaves of block size and parallelism."""
    octaves = math.hypot(
        math.log2(setting.block_size / centre.block_size) / 2,
        math.log2(setting.intra_op_parallelism / centre.intra_op_parallelism),
    )
    return math.exp(-((octaves / width) ** 2))


class Drive(Sampler):
    """Every setting is equally fast. Subclasses shape `speed`, and `condition` for changes over time."""

    ranks = 1
    top = 2 * GIB
    huge_pages_gain = 1

    def __init__(self, seed, noise=0.10):
        self.random = random.Random(f"{type(self).__name__}-{seed}")
        self.noise = noise
        self.seconds = 0.0
        self.written = 0
        self.files = set()
        self.centre = self.random.choice([s for s in GRID if s.behaviour(64 * MIB) != DEFAULTS.behaviour(64 * MIB)])

    def speed(self, setting, op, size):
        return self.top

    def condition(self, op):
        return 1.0

    def true_speed(self, setting, op, size):
        """In an unbroken stream."""
        return self.speed(setting, op, size)

    def true_seconds(self, setting, size, ops=("read", "write")):
        return sum(1 / self.true_speed(setting, op, size) for op in ops)

    def setup_bytes(self, request):
        files = request.size_bytes, request.file_sets
        return 0 if files in self.files else math.prod(files) * self.ranks

    def pass_seconds(self, request, speed):
        """The time for one pass of all ranks, at a speed that holds for the whole sample."""
        return request.size_bytes * self.ranks / speed

    def idle(self, seconds, op=None):
        """Time passes in which only `op` does any I/O."""

    def _passes(self, request, speed, seconds, most):
        """When each ended. There is at least one."""
        ends = [self.pass_seconds(request, speed)]
        while ends[-1] < seconds and len(ends) < most:
            ends.append(ends[-1] + self.pass_seconds(request, speed))
        return ends

    def sample(self, request, expected_seconds, left):
        setting, stream, each = Setting.from_key(request.key), request.stream, request.size_bytes * self.ranks
        setup_bytes = self.setup_bytes(request)
        self.written += setup_bytes  # The files are written before anything is timed.
        speed = self.speed(setting, request.op, request.size_bytes) * self.condition(request.op)
        speed *= (self.huge_pages_gain if request.huge_pages else 1) / self.random.lognormvariate(0, self.noise)
        lead_in = []
        if stream:
            self.idle(stream.rest_seconds)
            if stream.lead_in_seconds:
                lead_in = self._passes(request, speed, stream.lead_in_seconds, stream.max_lead_in(request.repeats))
        ends = self._passes(request, speed, stream.seconds if stream else math.inf, request.repeats - len(lead_in))
        seconds, moved = ends[-1], each * len(ends)
        reading_back = each / self.true_speed(setting, "read", request.size_bytes) if request.op == "write" else 0
        if stream:
            spent = stream.rest_seconds + sum(lead_in[-1:]) + seconds + reading_back
        else:  # In a sweep's stream, later reads check the writes.
            spent = 1.05 * (seconds + reading_back * len(ends) * (request.stage != "sustain")) + 0.001
        self.idle(spent - seconds - sum(lead_in[-1:]))
        written = moved + each * len(lead_in) if request.op == "write" else 0
        self.files = {(request.size_bytes, request.file_sets)}
        self.seconds += spent
        self.written += written
        series = Series(pass_ends=tuple(ends) if stream and not lead_in else ())
        cpu_seconds = moved * 1e-10 * setting.intra_op_parallelism
        return Sample(request, seconds, cpu_seconds, moved, spent, setup_bytes + written, series=series)


class Plateau(Drive):
    """Only settings with little in flight are slow."""

    def speed(self, setting, op, size):
        return self.top * saturation(setting, size, 256 * KIB)


class SharpPeak(Plateau):
    """One setting is 30% faster than it would be, and its neighbours give no hint."""

    def speed(self, setting, op, size):
        peak = setting.behaviour(size) == self.centre.behaviour(size)
        return super().speed(setting, op, size) * (1.3 if peak else 1)


class Hill(Drive):
    """A smooth optimum somewhere in the grid."""

    def speed(self, setting, op, size):
        return self.top * saturation(setting, size, MIB) * (0.7 + 0.3 * bump(setting, self.centre, 1.2))


class SplitOptima(Drive):
    """Reads and writes peak in different places, and writes are slower."""

    def __init__(self, seed, noise=0.10):
        super().__init__(seed, noise)
        self.centres = {"read": self.centre, "write": self.random.choice(GRID)}

    def speed(self, setting, op, size):
        top = self.top * (1 if op == "read" else 0.6)
        return top * saturation(setting, size, 512 * KIB) * (0.65 + 0.35 * bump(setting, self.centres[op], 1.2))


class WinsOnWrites(Plateau):
    """Reads say nothing about the region in which writes are 60% faster."""

    def speed(self, setting, op, size):
        return super().speed(setting, op, size) * (1 if op == "read" else 0.6 + 0.36 * bump(setting, self.centre, 1))


class Drifting(Hill):
    """Wanders by a quarter either way, and loses 1% a second to heat down to 60%."""

    def condition(self, op):
        return (1 + 0.25 * math.sin(self.seconds / 3 + self.centre.queue_depth)) * max(0.6, 1 - self.seconds / 100)


class Stalling(Hill):
    """One sample in twenty takes two to five times as long."""

    def condition(self, op):
        return 1 / self.random.uniform(2, 5) if self.random.random() < 0.05 else 1.0


class StallingHost(Drive):
    """All I/O stops for about a third of a second, at random moments. Long passes meet many stalls, short ones few."""

    top, stalls_per_second, stall_seconds = GIB, 1.0, 0.35

    def true_speed(self, setting, op, size):
        return self.speed(setting, op, size) / (1 + self.stalls_per_second * self.stall_seconds)

    def pass_seconds(self, request, speed):
        seconds = left = super().pass_seconds(request, speed)
        while (left := left - self.random.expovariate(self.stalls_per_second)) > 0:
            stall = self.stall_seconds * self.random.uniform(0.85, 1.15)
            self.idle(stall)
            seconds += stall
        return seconds


class FillingCache(Hill):
    """Writes are three times as fast until 3 GiB have been written."""

    def condition(self, op):
        return 3.0 if op == "write" and self.written < 3 * GIB else 1.0


class Array(Drive):
    """25 GiB/s for eight ranks: needs much in flight, and too many threads get in each other's way."""

    ranks = 8
    top = 25 * GIB

    def speed(self, setting, op, size):
        threads = setting.intra_op_parallelism
        software = min(1, 0.55 * threads) * (1 - 0.012 * threads) * (1 if setting.overlap_events else 0.88)
        requests = setting.block_size / (setting.block_size + 48 * KIB)
        return self.top * (1 if op == "read" else 0.6) * saturation(setting, size, 2 * MIB) * software * requests


class CloudDisk(Plateau):
    top = 200e6


class TwentyPercent(Drive):
    """All settings with four threads are 20% faster than all others."""

    def speed(self, setting, op, size):
        return self.top * (1.2 if setting.intra_op_parallelism == 4 else 1)


class TokenBucket(Plateau):
    """Reads and writes each earn credit for bytes and for requests, up to `credit_seconds` of their limits."""

    bytes_per_second = requests_per_second = math.inf
    credit_seconds = 0.1
    largest_request = 512 * KIB

    def __init__(self, seed, noise=0.10):
        super().__init__(seed, noise)
        self.credit = dict.fromkeys(("read", "write"), self.credit_seconds)

    def limit(self, setting, size):
        request = min(setting.block_size, size // setting.intra_op_parallelism, self.largest_request)
        return min(self.bytes_per_second, self.requests_per_second * request)

    def true_speed(self, setting, op, size):
        return min(self.speed(setting, op, size), self.limit(setting, size))

    def idle(self, seconds, op=None):
        for other in self.credit.keys() - {op}:
            self.credit[other] = min(self.credit_seconds, self.credit[other] + seconds)

    def pass_seconds(self, request, speed):
        needed = request.size_bytes / self.limit(Setting.from_key(request.key), request.size_bytes)
        seconds = max(super().pass_seconds(request, speed), needed - self.credit[request.op])
        self.credit[request.op] = min(self.credit_seconds, self.credit[request.op] + seconds - needed)
        self.idle(seconds, request.op)
        return seconds


class ByteLimited(TokenBucket):
    bytes_per_second, requests_per_second = 125 * MIB, 3000


class RequestLimited(TokenBucket):
    requests_per_second = 500


class LongCredit(TokenBucket):
    bytes_per_second, credit_seconds = 250 * MIB, 0.5


class FastVolume(TokenBucket):
    """A pass has a fixed cost, so that small ones never reach the limit."""

    top, bytes_per_second = 3 * GIB, 1000 * MIB

    def speed(self, setting, op, size):
        return super().speed(setting, op, size) * size / (size + 8 * MIB)


class WriteCache(Hill):
    """Writes slow to 200 MiB/s while 16 GiB wait in the cache, which drains at that speed whatever the drive does."""

    cache_bytes, drained = 16 * GIB, 200 * MIB

    def __init__(self, seed, noise=0.10):
        super().__init__(seed, noise)
        self.waiting = 0.0

    def true_speed(self, setting, op, size):
        return self.speed(setting, op, size) if op == "read" else self.drained

    def idle(self, seconds, op=None):
        self.waiting = max(0.0, self.waiting - self.drained * seconds)

    def pass_seconds(self, request, speed):
        written = request.size_bytes * (request.op == "write")
        seconds = max(request.size_bytes / speed, (self.waiting + written - self.cache_bytes) / self.drained)
        self.waiting = max(0.0, self.waiting + written - self.drained * seconds)
        return seconds

    def sample(self, request, *limits):
        self.waiting = min(self.cache_bytes, self.waiting + self.setup_bytes(request))
        return super().sample(request, *limits)


class SpentCredit(ByteLimited):
    """Has no limit until it has written `credit_bytes`. Until then, four threads and huge pages are faster."""

    credit_bytes, huge_pages_gain = 16 * GIB, 1.5

    def speed(self, setting, op, size):
        return self.top * (1.3 if setting.intra_op_parallelism == 4 else 1)

    def pass_seconds(self, request, speed):
        on_credit = self.written < self.credit_bytes
        return (Drive if on_credit else ByteLimited).pass_seconds(self, request, speed)


class NeedsDepth(Drive):
    """Gains until 128 MiB are in flight, which no small transfer can have. Threads and large blocks only cost."""

    def speed(self, setting, op, size):
        cost = setting.intra_op_parallelism**-0.5 * min(1, MIB / setting.block_size) ** 0.5
        return self.top * cost * saturation(setting, size, 24 * MIB)


LIMITED = (ByteLimited, RequestLimited, LongCredit, FastVolume)
SHAPED = (Plateau, SharpPeak, Hill, SplitOptima, WinsOnWrites, Drifting, Stalling, FillingCache, Array)


@dataclass
class Outcome:
    session: Session
    limits: Limits
    # All samples. The session sets aside those from before a drop.
    journal: list
    comparison: object
    pick: Setting
    shortfall: float
    true_gain: float


def search(drive, seed=0, settings=GRID, seconds=180, write_bytes=None, workload="stream", recorded=(), **spec):
    """Run a whole sweep's logic against a drive, by default under the default budgets."""
    workload = generic_workload(workload) if isinstance(workload, str) else workload
    job = job_scale(workload, drive.ranks, spec.pop("disk_bytes", 900 * GIB), is_known=True)
    io_bytes = spec.pop("io_bytes", None)
    limits = Limits(
        8 * GIB, write_budget_bytes=write_bytes, io_bytes=io_bytes, padding_bytes=GIB, job=spec.pop("job", job)
    )
    observer = spec.pop("observer", SILENT)
    costs = TransferCosts(workload, drive.ranks)
    budget, journal = Budget(seconds, limits.write_budget(drive.ranks)), list(recorded)
    session = Session(drive, costs, budget, seed, recorded=recorded, observer=observer, record=journal.append)
    baseline = spec.pop("baseline", DEFAULTS)
    search_settings(session, costs, SearchSpec(settings, baseline, limits, **spec))
    comparison = read_comparison(session.samples, "confirm", session.weights)
    if comparison is None:  # Wrong data came back after the confirmation.
        return Outcome(session, limits, journal, None, baseline, math.nan, math.nan)
    size = comparison.samples[0].request.size_bytes
    challenger = Setting.from_key(comparison.keys["challenger"])
    pick = challenger if comparison.gain.improved else baseline

    def truth(setting):
        return drive.true_seconds(setting, size, session.weights)

    shortfall = truth(pick) / min(map(truth, settings)) - 1
    return Outcome(session, limits, journal, comparison, pick, shortfall, truth(baseline) / truth(challenger))
