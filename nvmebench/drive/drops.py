"""Finding where a drive slowed down for good, as it does when its write cache is full or its burst credit is spent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import fmean, median

from nvmebench.drive import huge_pages
from nvmebench.search.samples import SEARCH_STAGES, Sample, in_stages
from nvmebench.workload import OPS

# These come before the job's size, and a drop does not repeat them.
EARLY_STAGES = ("calibrate", *huge_pages.STAGES, *SEARCH_STAGES)
# It checks the stream's last writes, and has no writes between its reads.
READ_BACK_STAGE = "read-back"
# After a drop, it shows whether the drive now has a limit.
CREDIT_STAGE = "credit"
_UNLIKE_A_JOB = (*EARLY_STAGES, READ_BACK_STAGE, CREDIT_STAGE)
# A drop leaves this share of the speed at most, for so many seconds of samples at least.
_DROP_RATIO, _DROP_SECONDS = 0.7, 2.0
# A lesser fall changes no decision, but the speed has not held across it.
_FALL_RATIO, _FALL_SECONDS = 0.85, 0.5
# The first number of slow samples shows a fall. They may all have met a stall, so a drop is followed for the second.
_MIN_SAMPLES, _SURE_SAMPLES = 3, 6
# A fall counts from so many standard errors on. That is many, since every cut is tried after every round.
_STANDARD_ERRORS = 6
# So many of the run's first samples show how fast the drive began.
_OPENING_SAMPLES = 5


@dataclass(frozen=True)
class Drop:
    # The setting whose samples showed it. Other settings' samples, and writing the files, may lie between the two.
    key: str
    last_fast: Sample
    first_slow: Sample
    bytes_per_second_before: float
    bytes_per_second_after: float
    # Enough samples have followed to decide again. A run whose budget ends before that still reports the drop.
    is_sure: bool

    @property
    def is_since_screening(self) -> bool:
        """Only the screening's small transfers were faster, and a cache may have answered those."""
        return self.last_fast.request.stage in EARLY_STAGES

    @property
    def op(self) -> str:
        return self.first_slow.request.op


def drops_in(samples: Sequence[Sample]) -> int:
    """Those after which the run has begun to decide again."""
    return max((sample.request.drops for sample in samples), default=0)


def after_drops(samples: Sequence[Sample], drops: int) -> list[Sample]:
    """Without what was measured at the job's size on the other side of a drop. Wrong data counts wherever it was."""
    return [s for s in samples if s.request.drops == drops or s.request.stage in EARLY_STAGES or s.wrong_data]


def since_last_drop(samples: Sequence[Sample]) -> list[Sample]:
    """The samples that still count."""
    return after_drops(samples, drops_in(samples))


def _stands_out(series: Sequence[Sample], cut: int, before: float, after: float) -> bool:
    """Whether the fall between these two speeds is too clear to be a few stalls that came close together.

    No sample counts as faster or slower than those two, so that one long stall cannot hide a fall. The scatter is that
    between neighbours, which other falls hardly add to. A sample weighs as much as its bytes: small ones seldom meet a
    stall, so their speed says little about that of large ones.
    """
    logs = [math.log(min(before, max(after, sample.bytes_per_second))) for sample in series]
    weights = [sample.moved_bytes for sample in series]
    neighbours = (pair for pair in pairwise(range(len(series))) if pair != (cut - 1, cut))
    variance = fmean((logs[a] - logs[b]) ** 2 / (1 / weights[a] + 1 / weights[b]) for a, b in neighbours)
    bytes_before, bytes_after = sum(weights[:cut]), sum(weights[cut:])
    weighted = [log * weight for log, weight in zip(logs, weights, strict=True)]
    fall = sum(weighted[:cut]) / bytes_before - sum(weighted[cut:]) / bytes_after
    return fall >= _STANDARD_ERRORS * math.sqrt(variance * (1 / bytes_before + 1 / bytes_after))


def _fall_in(series: Sequence[Sample], ratio: float, seconds: float) -> Drop | None:
    """At the cut that explains the most of how the speeds vary, if they have not recovered since."""
    speeds, count = [sample.bytes_per_second for sample in series], len(series)
    sums = [0.0, *accumulate(map(math.log, speeds))]

    def contrast(cut: int) -> float:
        return (sums[cut] / cut - (sums[-1] - sums[cut]) / (count - cut)) * math.sqrt(cut * (count - cut))

    cut = max(range(_MIN_SAMPLES, count), key=contrast, default=count)
    if count - cut < _MIN_SAMPLES or sum(sample.seconds for sample in series[cut:]) < seconds:
        return None
    before, after = median(speeds[:cut]), median(speeds[cut:])
    has_fallen = after <= ratio * before and median(speeds[-_MIN_SAMPLES:]) <= math.sqrt(ratio) * before
    if not (has_fallen and _stands_out(series, cut, before, after)):
        return None
    return Drop(series[-1].request.key, series[cut - 1], series[cut], before, after, count - cut >= _SURE_SAMPLES)


def at_job_size(samples: Sequence[Sample], key: str) -> list[Sample]:
    """One setting's good samples that show what a job would get."""
    return [s for s in samples if s.request.key == key and s.request.stage not in _UNLIKE_A_JOB and not s.error]


def _series(samples: Sequence[Sample], key: str, op: str) -> list[Sample]:
    """One setting's samples at the job's size. The run's first come before them, since a drop may be older still."""
    good = [sample for sample in samples if sample.request.op == op and not sample.error]
    opening = [] if drops_in(samples) else in_stages(good, *SEARCH_STAGES)[:_OPENING_SAMPLES]
    return opening + at_job_size(good, key)


def find_drop(samples: Sequence[Sample], key: str) -> Drop | None:
    """Among samples from one side of the known drops: the deeper of the two directions' drops."""
    found = filter(None, (_fall_in(_series(samples, key, op), _DROP_RATIO, _DROP_SECONDS) for op in OPS))
    return min(found, key=lambda drop: drop.bytes_per_second_after / drop.bytes_per_second_before, default=None)


def spares_reads(drop: Drop, samples: Sequence[Sample]) -> bool:
    """Whether reads are known to be as fast as before the drop, as when only a write cache has filled."""
    reads = _series(samples, drop.key, "read")
    last_fast, first_slow = samples.index(drop.last_fast), samples.index(drop.first_slow)
    before = [read.bytes_per_second for read in reads if samples.index(read) < last_fast]
    after = [read.bytes_per_second for read in reads if samples.index(read) > first_slow]
    return drop.op == "write" and bool(before and after) and median(after) > _FALL_RATIO * median(before)


def may_be_dropping(samples: Sequence[Sample], key: str) -> bool:
    """The latest sample of a direction is as slow as after a drop, and only more can tell."""
    speeds = ([sample.bytes_per_second for sample in _series(samples, key, op)] for op in OPS)
    return any(own[-1] <= _DROP_RATIO * median(own) for own in speeds if own)


def since_last_fall(samples: Sequence[Sample], key: str) -> list[Sample]:
    """The samples from the round in which this setting's speed last fell, or all of them."""
    starts = [0]
    for op in OPS:
        series = _series(samples, key, op)
        while fall := _fall_in(series, _FALL_RATIO, _FALL_SECONDS):
            series = series[series.index(fall.first_slow) :]
            # A round ends with its read, so the next round is the first whole one.
            starts.append(samples.index(fall.first_slow) + (op == "read"))
    return list(samples[max(starts) :])
