"""A drive's speeds against earlier ones, with an interval that covers the spread between processes."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Literal

from nvmebench.commands.recheck.speeds import DriveSpeeds
from nvmebench.search.stats import Gain, paired_gain, typical_value, unpaired_gain

DriveVerdict = Literal["same", "slower", "faster", "inconclusive"]
WORKLOAD = "workload"
MIN_PROCESSES = 5
# A recheck is judged twice at most. At this level each time, both intervals hold together 95 times in 100.
_CONFIDENCE = 0.97


def typical_speed(speeds: Sequence[float], resolution: float = 0.0) -> tuple[float, tuple[float, float] | None]:
    """With its interval, if there were several processes."""
    return typical_value(speeds, _CONFIDENCE, resolution)


def _ratio(now: Sequence[float], before: Sequence[float], error_before: float, resolution: float) -> Gain:
    return unpaired_gain(now, before, _CONFIDENCE, resolution, min_before=MIN_PROCESSES, error_before=error_before)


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
    """Each drive's speed over the median of the other drives with as many ranks, process by process."""
    speeds = [drive.of_workload(weights) for drive in drives]
    ratios: list[Gain | None] = []
    for drive, own in zip(drives, speeds, strict=True):
        others = [of for one, of in zip(drives, speeds, strict=True) if one is not drive and one.ranks == drive.ranks]
        rest = [median(of_process) for of_process in zip(*others, strict=True)]
        ratios.append(paired_gain(list(zip(own, rest, strict=True))) if len(rest) >= MIN_PROCESSES else None)
    return ratios


def lags(ratio: Gain | None, tolerance: float) -> bool:
    return bool(ratio and ratio.ratio < 1 - tolerance and ratio.high < 1)
