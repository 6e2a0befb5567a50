"""A drive's speeds against earlier ones, with an interval that covers the spread between processes."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, median, variance
from typing import Literal

from nvmebench.commands.recheck.speeds import DriveSpeeds
from nvmebench.search.stats import Gain, paired_gain

DriveVerdict = Literal["same", "slower", "faster", "inconclusive"]
WORKLOAD = "workload"
MIN_PROCESSES = 5
# A recheck is judged twice at most. At this level each time, both intervals hold together 95 times in 100.
_CONFIDENCE = 0.97
# From ten processes on, a tenth are cut from each end, so that one stall decides nothing.
_TRIMMED_SHARE = 0.1
# Cutting them leaves normal values with this share of their variance.
_VARIANCE_LEFT = 0.68


def _summary(speeds: Sequence[float]) -> tuple[float, float, int]:
    """Of the logarithms: their centre, their variance, and how many were kept."""
    logs = sorted(map(math.log, speeds))
    trim = int(len(logs) * _TRIMMED_SHARE)
    kept = logs[trim : len(logs) - trim]
    if len(kept) == 1:
        return kept[0], 0.0, 1
    winsorized = [kept[0]] * trim + kept + [kept[-1]] * trim
    return fmean(kept), variance(winsorized) / (_VARIANCE_LEFT if trim else 1), len(kept)


def _around(centre: float, error: float, degrees: float, resolution: float) -> tuple[float, float, float]:
    from scipy.special import stdtrit  # Slow to import.

    margin = float(stdtrit(degrees, (1 + _CONFIDENCE) / 2)) * error + math.log1p(resolution)
    return math.exp(centre), math.exp(centre - margin), math.exp(centre + margin)


def typical_speed(speeds: Sequence[float], resolution: float = 0.0) -> tuple[float, tuple[float, float] | None]:
    """With its interval, if there were several processes."""
    centre, spread, count = _summary(speeds)
    speed, low, high = _around(centre, math.sqrt(spread / count), max(1, count - 1), resolution)
    return speed, (low, high) if count > 1 else None


def _ratio(now: Sequence[float], before: Sequence[float], error_before: float, resolution: float) -> Gain:
    """Welch's interval. One process cannot show how processes differ, so it is taken to vary as today's do."""
    centre, spread, count = _summary(now)
    old_centre, old_spread, old_count = _summary(before)
    if old_count < MIN_PROCESSES:
        square, degrees = spread / count + max(spread, old_spread) / old_count + error_before**2, count - 1.0
    else:
        new, old = spread / count, old_spread / old_count
        square = new + old
        degrees = square**2 / (new**2 / (count - 1) + old**2 / (old_count - 1)) if square else 1.0
    return Gain(*_around(centre - old_centre, math.sqrt(square), degrees, resolution))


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
