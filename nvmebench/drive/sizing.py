"""Calibration: fitting transfer size, sample length and the default budgets to the drive.

On a drive with burst credit, each sample is a stream that spends the credit before it is timed.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median

from nvmebench.drive.best import DriveLimit
from nvmebench.drive.drive_limit import MAX_READ_PASSES, steady_speeds
from nvmebench.drive.drops import EARLY_STAGES, drops_in
from nvmebench.drive.job_scale import JOB_TRIALS, SCREENING_SHARE
from nvmebench.drive.plan import REDUCED_TRIALS, Limits, TransferCosts
from nvmebench.errors import NvmebenchError
from nvmebench.search.budget import NOTHING, TYPICAL, Budget
from nvmebench.search.confirm import MIN_PAIRS, RESERVED_PAIRS, Pairing, pair_allowance
from nvmebench.search.grid import measure_baseline
from nvmebench.search.race import BASE_TRIALS
from nvmebench.search.samples import SEARCH_STAGES, Sample, SampleSize, Stream
from nvmebench.search.session import Session
from nvmebench.units import GIB, MIB

MIN_PASS_BYTES = MIB
# Below this, settings are cut before transfers are shrunk.
SMALL_PASS_BYTES = 32 * MIB
_MAX_STREAM_BYTES = GIB
# Trials in a whole search (6 pay for calibration and the files), and in the narrowest that is still worth its size.
_FULL_TRIALS = BASE_TRIALS + 2 * RESERVED_PAIRS + 6
_NARROW_TRIALS = 32
# Reads cost no wear, so calibration takes their median. Writes get one sample.
_CALIBRATION_SAMPLES = {"read": 3, "write": 1}
# Fast drives take longer to fill their queues and line up their ranks. The longest samples are for this speed and up.
_MIN_SAMPLE_SECONDS, _MAX_SAMPLE_SECONDS, _FASTEST_BYTES_PER_SECOND = 0.015, 0.1, 10 * GIB
# A first transfer this much shorter than a sample understates the drive, and is repeated at the right size.
_RECALIBRATION_RATIO = 4
# Makes up for sizes being rounded down.
_SIZE_MARGIN = 1.1
# The decision gets a size of its own if the budgets pay for passes this many times as large as the screening's.
_MIN_SIZE_RATIO = 2
# The working set and the stream may take this share of a budget, and more if deciding has all that it can use.
_LASTING_SHARE, _DECIDING_SECONDS = 0.5, 300
# Checking data, and allocating new files, take up to this many times as long as the transfers alone.
_UNTIMED_RATIO = 2
# Tiny passes would otherwise make a working set of very many files.
_MAX_FILE_SETS = 1024
# With screening and checks, a trial comes with about this many reads.
_READS_PER_TRIAL = 4
# For the search, and for resuming it twice.
_FILE_WRITES = 3
# Repeats are rounded up from 0.7.
_ROUNDING = 0.3


@dataclass(frozen=True)
class Sizing:
    search: SampleSize
    confirmation: SampleSize
    bytes_per_second: float
    # The setting that calibrated.
    reference: str
    # What is kept for writing the confirmation's files, and for the stream at the end.
    for_files: Budget = NOTHING
    for_stream: Budget = NOTHING
    # What trials of this size really took, over what the first samples led to expect.
    time_correction: float = 1.0


def sample_seconds(bytes_per_second: float) -> float:
    return max(_MIN_SAMPLE_SECONDS, _MAX_SAMPLE_SECONDS * min(1, bytes_per_second / _FASTEST_BYTES_PER_SECOND) ** 2)


def round_transfer_size(size_bytes: float) -> int:
    """Down to a power of two, or from 32 MiB up to one and a half times one."""
    power = max(MIN_PASS_BYTES, 1 << int(math.log2(max(1, size_bytes))))
    return power * 3 // 2 if power >= SMALL_PASS_BYTES and size_bytes >= 1.5 * power else power


def _writable(limits: Limits, ranks: int, share: float) -> float:
    """The largest pass that leaves room for the narrowest search."""
    return limits.write_budget(ranks) * share / ranks / _NARROW_TRIALS


def first_size(limits: Limits, ranks: int, share: float) -> int:
    room = min(SMALL_PASS_BYTES, limits.largest_bytes, _writable(limits, ranks, share) / 2)
    return limits.io_bytes or round_transfer_size(room)


def as_recorded(size: SampleSize, samples: Sequence[Sample]) -> SampleSize:
    """The size at which a resumed run has begun to decide since the last drop, or else `size`."""
    drops = drops_in(samples)
    decided = [one for one in samples if one.request.stage not in EARLY_STAGES and one.request.drops == drops]
    if decided and decided[0].request.stream:
        size = replace(size, repeats={**size.repeats, "read": MAX_READ_PASSES})
    # Later stages may repeat their passes more often.
    return size.unless_recorded([one for one in decided if one.request.stage == decided[0].request.stage])


@dataclass(frozen=True)
class _Lasting:
    """What the budgets allow of a job's working set, on each rank, and of its stream."""

    working_set_bytes: float = 0
    cost: Budget = NOTHING
    seconds_per_byte: float = 0

    @staticmethod
    def within(
        spare: Budget, least: Budget, deciding_bytes: float, limits: Limits, ranks: int, speeds: Mapping[str, float]
    ) -> "_Lasting":
        """A verdict comes first, and takes `least`. The working set and the stream shrink alike."""
        if not (job := limits.job):
            return _Lasting()
        seconds_per_byte = _UNTIMED_RATIO * sum(1 / speed for speed in speeds.values())
        written = job.working_set_bytes + (job.stream_bytes if "write" in speeds else 0)
        wanted = Budget(seconds_per_byte * (job.working_set_bytes + job.stream_bytes), written).scaled(ranks)
        room = spare.scaled(_LASTING_SHARE).at_least(spare - Budget(_DECIDING_SECONDS, deciding_bytes))
        share = max(0.0, min(1.0, wanted.times_in(room.at_most(spare - least))))
        return _Lasting(share * job.working_set_bytes, wanted.scaled(share), seconds_per_byte)

    def added_to(self, sizing: Sizing, costs: TransferCosts) -> Sizing:
        size = sizing.confirmation
        set_bytes = costs.setup_bytes(size.size_bytes)
        sets = max(1, min(_MAX_FILE_SETS, round(self.working_set_bytes * costs.ranks) // set_bytes))
        is_same = sets == 1 and size.size_bytes == sizing.search.size_bytes
        for_files = NOTHING if is_same else Budget(self.seconds_per_byte, 1).scaled(sets * set_bytes)
        for_stream = (self.cost - for_files).at_least(NOTHING)
        return replace(sizing, confirmation=replace(size, file_sets=sets), for_files=for_files, for_stream=for_stream)


class Calibration:
    """Sizes the search to take `share` of what the lasting speed leaves of the budgets.

    The first of `references` that works measures the drive.
    """

    def __init__(
        self,
        session: Session,
        costs: TransferCosts,
        limits: Limits,
        *,
        baseline: str,
        references: Sequence[str],
        share: float,
    ) -> None:
        self._session, self._limits, self._share = session, limits, share
        self._costs, self._workload, self._ranks = costs, costs.workload, costs.ranks
        self._baseline, self._references = baseline, list(references)
        self._lead_op = "read" if "read" in session.weights else "write"
        # A resumed run that had got further does not calibrate again.
        self._is_over = len(session.taken("calibrate")) < len(session.samples)

    def run(self) -> Sizing:
        session, limits = self._session, self._limits
        self._measure()
        speed = self._speeds[self._lead_op]
        self._seconds = sample_seconds(speed / limits.drives)
        wanted = min(_MAX_STREAM_BYTES, max(SMALL_PASS_BYTES, _SIZE_MARGIN * speed * self._seconds / self._ranks))
        needs = (self._ranks, speed, limits.io_bytes or round_transfer_size(wanted))
        session.budget = Budget(session.budget.seconds, limits.write_budget(*needs))
        spare, least = session.left_after("calibrate"), self._cost(_NARROW_TRIALS).scaled(1 / self._share)
        lasting = _Lasting.within(spare, least, limits.deciding_budget(*needs), limits, self._ranks, self._speeds)
        self._spare = (spare - lasting.cost).scaled(self._share)
        self._trials = max(_FULL_TRIALS, limits.least_visits)
        search, confirmation = self._sample_sizes(wanted)
        search = search.unless_recorded(session.taken(*SEARCH_STAGES))
        confirmation = as_recorded(confirmation, session.samples)
        return lasting.added_to(Sizing(search, confirmation, speed, self._references[0]), self._costs)

    def _measure(self) -> None:
        session, limits, lead = self._session, self._limits, self._lead_op
        writable, self._size = _writable(limits, self._ranks, self._share), first_size(limits, self._ranks, self._share)
        speed = self._speed(lead)
        larger = round_transfer_size(
            min(speed * sample_seconds(speed / limits.drives) / self._ranks, limits.largest_bytes, writable)
        )
        if not limits.io_bytes and larger >= _RECALIBRATION_RATIO * self._size:
            self._size = larger
            speed = self._speed(lead)
        self._speeds = {op: speed if op == lead else self._speed(op) for op in session.weights}
        self._samples(self._baseline, lead, 1)

    def _samples(self, key: str, op: str, count: int) -> list[Sample]:
        """So many good ones, those of the journal included. Empty if the setting fails."""
        session = self._session
        taken = [
            sample
            for sample in session.taken("calibrate")
            if (sample.request.key, sample.request.op, sample.request.size_bytes) == (key, op, self._size)
            and not (sample.error or sample.request.stream or sample.request.round >= count)
        ]
        while len(taken) < count and not self._is_over:
            request = SampleSize(self._size).request("calibrate", key, op, len(taken))
            if key == self._baseline:
                taken.append(measure_baseline(session, request))
            elif key in session.failed or session.take(request).error:
                return []
            else:
                taken.append(session.samples[-1])
        return taken

    def _speed(self, op: str) -> float:
        while not (taken := self._samples(self._references[0], op, _CALIBRATION_SAMPLES[op])):
            if len(self._references) == 1:  # The journal is from a release that calibrated otherwise.
                taken = [sample for sample in self._session.samples if not sample.error]
                taken = [sample for sample in taken if sample.request.op == op] or taken
                break
            del self._references[0]
        if not taken:
            raise NvmebenchError("No setting could be measured. Start a new run.")
        return median(sample.bytes_per_second for sample in taken)

    def _cost(self, trials: float) -> Budget:
        """Of so many trials at calibration's size, the fewest pairs among them."""
        session, size = self._session, SampleSize(self._size)
        cost = session.costs.of_trial(size).scaled(trials - 2 * MIN_PAIRS)
        cost += pair_allowance(session, Pairing(size), self._baseline).scaled(MIN_PAIRS)
        if "write" not in session.weights:  # Then the files are all that it writes.
            cost += Budget(0, _FILE_WRITES * session.model.setup_bytes(self._size))
        if "read" in session.weights:
            cost += session.costs.of_request(size.request("screen", TYPICAL, "read")).scaled(trials)
        return cost

    def _fitting(self, trials: float, share: float = 1.0) -> float:
        """The size at which so many trials use up a share of the budgets."""
        return min(self._limits.largest_bytes, self._size * self._cost(trials).times_in(self._spare.scaled(share)))

    def _screening_bytes(self, wanted: float, share: float) -> int:
        in_full = max(SMALL_PASS_BYTES, self._fitting(self._trials, share))
        return round_transfer_size(min(wanted, in_full, self._fitting(_NARROW_TRIALS, share)))

    def _sample_sizes(self, wanted: float) -> tuple[SampleSize, SampleSize]:
        """For the search, and for all that decides. `wanted` is the pass that lasts long enough to be timed well."""
        limits, job = self._limits, self._limits.job
        size_bytes = limits.io_bytes or self._screening_bytes(wanted, 1)
        if job and not limits.io_bytes:
            fitting = self._fitting(JOB_TRIALS, 1 - SCREENING_SHARE)
            large = job.pass_bytes if wanted <= job.pass_bytes <= fitting else 0
            large = large or round_transfer_size(min(fitting, max(wanted, job.pass_bytes)))
            small = self._screening_bytes(min(wanted, large / _MIN_SIZE_RATIO), SCREENING_SHARE)
            if small >= SMALL_PASS_BYTES and large >= _MIN_SIZE_RATIO * small:
                screening = self._sample_size(small, self._trials, SCREENING_SHARE, _MIN_SAMPLE_SECONDS)
                return screening, self._sample_size(large, JOB_TRIALS, 1 - SCREENING_SHARE, self._seconds)
            fitting, real = (
                self._fitting(REDUCED_TRIALS),
                min(job.pass_bytes, self._workload.real_size_bytes or math.inf),
            )
            size_bytes = max(
                size_bytes, int(real) if real <= self._fitting(JOB_TRIALS) else round_transfer_size(fitting)
            )
        size = self._sample_size(size_bytes, self._trials, 1, self._seconds)
        return size, size

    def _sample_size(self, size_bytes: int, trials: int, share: float, seconds: float) -> SampleSize:
        """Repeat a pass that is shorter than `seconds`, as far as a share of the budgets allows so many trials."""
        read_share = share * self._spare.seconds / (_READS_PER_TRIAL * trials * seconds)
        repeats = {}
        for op, speed in self._speeds.items():
            needed = seconds * speed / (self._workload.pass_bytes(op, size_bytes) * self._ranks)
            room = self._fitting(trials, share) / size_bytes if op == "write" else read_share * needed + _ROUNDING
            # Even a very slow baseline has to fit.
            repeats[op] = max(1, int(min(needed + _ROUNDING, room, self._fitting(_NARROW_TRIALS, share) / size_bytes)))
        return SampleSize(size_bytes, repeats)


# Linux hands out credit every tenth of a second. Lengths end between two of those, and even the shortest holds four.
STREAMS = (Stream(0.95, 0.25), Stream(0.65, 0.15), Stream(0.45, 0.15), Stream(0.35, 0.15))
# The lead-in lasts at least this many times as long as the probes ran on credit.
_LEAD_IN_RATIO = 2
# The longest stream needs budgets that pay for a short race and a confirmation. Below that, true speeds come before
# the search: any other is taken as soon as the fewest pairs fit, with some to spare.
_TRIALS, _MIN_TRIALS = 32, 13
# A stream is counted in whole passes, so they are short; longer only to come nearer to a job's real sizes.
_PASS_SECONDS, _JOB_PASS_SECONDS = 0.03, 0.25
# Writes stop at this many times the bytes that the probes lead to expect, beside the credit.
_WRITE_MARGIN = 1.15


def stream_size(
    stream: Stream, size_bytes: int, costs: TransferCosts, limit: DriveLimit, speeds: Mapping[str, float]
) -> SampleSize:
    """With a lead-in that spends the credit, and enough passes to last at these speeds."""
    stream = Stream(stream.seconds, max(stream.lead_in_seconds, _LEAD_IN_RATIO * limit.burst_seconds))
    pass_bytes = max(1, costs.workload.pass_bytes("write", size_bytes)) * costs.ranks
    seconds = _WRITE_MARGIN * stream.total_seconds + limit.credit_seconds
    passes = seconds * speeds.get("write", max(speeds.values())) / pass_bytes
    return SampleSize(size_bytes, {"read": MAX_READ_PASSES, "write": math.ceil(passes) + 1}, stream)


def size_streams(
    session: Session, costs: TransferCosts, limits: Limits, limit: DriveLimit, *, reference: str, share: float
) -> Sizing:
    speeds, probe_bytes = steady_speeds(session.samples)
    fastest, workload = max(speeds.values()), costs.workload
    each = fastest / costs.ranks
    size_bytes = max(probe_bytes, round_transfer_size(each * _PASS_SECONDS))
    if workload.real_size_bytes:
        size_bytes = max(size_bytes, min(workload.real_size_bytes, round_transfer_size(each * _JOB_PASS_SECONDS)))
    size_bytes = limits.io_bytes or min(size_bytes, round_transfer_size(limits.largest_bytes))

    sizes = [stream_size(stream, size_bytes, costs, limit, speeds) for stream in STREAMS]
    needed = int(_TRIALS * session.costs.of_trial(sizes[-1]).written_bytes / share)
    session.budget = Budget(session.budget.seconds, limits.write_budget(costs.ranks, needed_bytes=needed))
    spare, least = session.left_after("calibrate"), session.costs.of_trial(sizes[-1]).scaled(_TRIALS / share)
    deciding_bytes = limits.deciding_budget(costs.ranks, needed_bytes=needed)
    of_ops = {op: speeds.get(op, fastest) for op in session.weights}
    lasting = _Lasting.within(spare, least, deciding_bytes, limits, costs.ranks, of_ops)
    spare = (spare - lasting.cost).scaled(share)
    trials = [session.costs.of_trial(size).times_in(spare) for size in sizes]
    choices = [(_TRIALS, 0), *((_MIN_TRIALS, number) for number in range(1, len(sizes)))]
    size = next((sizes[number] for needed, number in choices if trials[number] >= needed), sizes[-1])
    size = size.unless_recorded(session.taken(*SEARCH_STAGES))
    sizing = Sizing(size, as_recorded(size, session.samples), speeds.get("read", fastest), reference)
    return lasting.added_to(sizing, costs)
