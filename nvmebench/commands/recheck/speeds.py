"""Each drive's speed in each round, and how that compares with an earlier run and with the other drives."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Literal

from nvmebench.drive import sustained
from nvmebench.host.ranks import RankInfo
from nvmebench.search.samples import Sample
from nvmebench.search.stats import Gain, median_error, paired_gain, typical_value, unpaired_gain

STAGE = "recheck"


@dataclass(frozen=True)
class DriveSpeeds:
    """Of all the ranks that share one drive. `place` is that of the first."""

    place: RankInfo
    ranks: int
    # For each op, the median speed in each round. A confirmation counts as one round.
    speeds: dict[str, tuple[float, ...]]
    # Where there was only one round: the standard error of that median's logarithm.
    errors: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not all(0 < speed < math.inf for speeds in self.speeds.values() for speed in speeds):
            raise ValueError("it has an impossible speed")

    def of_workload(self, weights: Mapping[str, float]) -> tuple[float, ...]:
        rounds = zip(*(self.speeds[op] for op in weights), strict=True)
        return tuple(1 / sum(w / speed for w, speed in zip(weights.values(), one, strict=True)) for one in rounds)


def by_drive(places: Sequence[RankInfo]) -> list[list[RankInfo]]:
    """Directories in memory or on a network share no device, so their file system stands for one."""
    found = defaultdict(list)
    for place in places:
        found[place.drive_id].append(place)
    return list(found.values())


def whole_rounds(samples: Sequence[Sample], ops: Sequence[str]) -> list[list[Sample]]:
    """The good samples of each round that measured every op."""
    found = defaultdict(list)
    for sample in samples:
        request = sample.request
        if not sample.error:
            is_stream = request.stage in (STAGE, sustained.STAGE)
            found[sample.worker, request.round if is_stream else request.process].append(sample)
    return [own for own in found.values() if {sample.request.op for sample in own} >= set(ops)]


def _speed(sample: Sample, sharing: Sequence[RankInfo], ranks: int) -> float:
    request, rank_bytes = sample.request, sample.moved_bytes / ranks
    # A sweep's streams keep all ranks in step, so the faster drives run on credit and only the slowest's speed is true.
    if len(sharing) == ranks or len(sample.ranks) != ranks or (request.stream and request.stage != STAGE):
        return rank_bytes * len(sharing) / sample.seconds
    seconds = [sample.ranks[place.rank].seconds for place in sharing]
    return sum(rank_bytes / own for own in seconds) if request.stream else rank_bytes * len(sharing) / max(seconds)


def drive_speeds(samples: Sequence[Sample], places: Sequence[RankInfo], ops: Sequence[str]) -> list[DriveSpeeds]:
    rounds, drives = whole_rounds(samples, ops), []
    for sharing in by_drive(places):
        each = {
            op: [[_speed(s, sharing, len(places)) for s in own if s.request.op == op] for own in rounds] for op in ops
        }
        errors = {op: median_error(found[0]) for op, found in each.items() if len(found) == 1 and len(found[0]) > 1}
        speeds = {op: tuple(map(median, found)) for op, found in each.items()}
        drives.append(DriveSpeeds(sharing[0], len(sharing), speeds, errors))
    return drives


DriveVerdict = Literal["same", "slower", "faster", "inconclusive"]
WORKLOAD = "workload"
MIN_ROUNDS = 5
# A recheck is judged twice at most. At this level each time, both intervals hold together 95 times in 100.
_CONFIDENCE = 0.97


def typical_speed(speeds: Sequence[float], resolution: float = 0.0) -> tuple[float, tuple[float, float] | None]:
    """With its interval, if there were several rounds."""
    return typical_value(speeds, _CONFIDENCE, resolution)


def _ratio(now: Sequence[float], before: Sequence[float], error_before: float, resolution: float) -> Gain:
    return unpaired_gain(now, before, _CONFIDENCE, resolution, min_before=MIN_ROUNDS, error_before=error_before)


def speed_ratios(
    now: DriveSpeeds, before: DriveSpeeds, weights: Mapping[str, float], resolution: float
) -> dict[str, Gain]:
    """Today's speed over the earlier one, for each op and for the whole workload."""
    ratios = {op: _ratio(now.speeds[op], before.speeds[op], before.errors.get(op, 0), resolution) for op in weights}
    error = max(before.errors.values(), default=0)
    return {**ratios, WORKLOAD: _ratio(now.of_workload(weights), before.of_workload(weights), error, resolution)}


def judge(ratios: Mapping[str, Gain], tolerance: float) -> DriveVerdict:
    """One direction that has become slower is enough. Any other verdict has to rule that out for the workload."""
    whole, floor = ratios[WORKLOAD], 1 - tolerance
    if any(ratio.high < floor for ratio in ratios.values()):
        return "slower"
    if whole.low < floor or any(ratio.ratio < floor for ratio in ratios.values()):
        return "inconclusive"
    if whole.ratio <= 1 + tolerance:
        return "same"
    return "faster" if whole.low > 1 else "inconclusive"


def against_the_rest(drives: Sequence[DriveSpeeds], weights: Mapping[str, float]) -> list[Gain | None]:
    """Each drive's speed over the median of the other drives with as many ranks, round by round."""
    speeds = [drive.of_workload(weights) for drive in drives]
    ratios: list[Gain | None] = []
    for drive, own in zip(drives, speeds, strict=True):
        others = [of for one, of in zip(drives, speeds, strict=True) if one is not drive and one.ranks == drive.ranks]
        rest = [median(of_round) for of_round in zip(*others, strict=True)]
        ratios.append(paired_gain(list(zip(own, rest, strict=True))) if len(rest) >= MIN_ROUNDS else None)
    return ratios


def lags(ratio: Gain | None, tolerance: float) -> bool:
    return bool(ratio and ratio.ratio < 1 - tolerance and ratio.high < 1)
