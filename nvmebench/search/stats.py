"""The statistics of all comparisons: typical values and ratios with their intervals, and when to stop measuring.

Times and speeds are averaged as logarithms. `apply` imports this module, so it must not load numpy or scipy.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean, geometric_mean, stdev, variance

CONFIDENCE = 0.95
WORTHWHILE_RATIO = 1.05
NOTABLE_RATIO = 1.10

# From eight pairs on, a fifth are trimmed from each end, so that stalls on a shared drive do not decide the verdict.
_PAIRED_TRIMMED_SHARE, _MIN_PAIRS_TO_TRIM = 0.2, 8
# From ten independent values on, a tenth are trimmed from each end, so that one stall decides nothing.
_UNPAIRED_TRIMMED_SHARE = 0.1
# Winsorizing that tenth leaves normal values with this share of their variance.
_WINSORIZED_VARIANCE_SHARE = 0.68
# The standard error of a median, over that of a mean.
_MEDIAN_ERROR = math.sqrt(math.pi / 2)

# A paired comparison may stop after these numbers of pairs.
EARLY_LOOKS = (6, 10, 16)
EARLY_CONFIDENCE = 0.99
# What each early look takes from the last one's 5%. That is less than its own 1%, since the looks share samples.
_COST_OF_A_LOOK = 0.006
# Below this, further pairs would hardly lift a ratio to WORTHWHILE_RATIO, given that 10% is already ruled out.
_HOPELESS_RATIO = (1 + WORTHWHILE_RATIO) / 2


@dataclass(frozen=True)
class Gain:
    """The baseline's time over the challenger's, with a 95% interval."""

    ratio: float
    low: float
    high: float

    @property
    def improved(self) -> bool:
        return self.ratio >= WORTHWHILE_RATIO and self.low > 1

    @property
    def inconclusive(self) -> bool:
        """No gain was shown, but one of 10% is still possible."""
        return not self.improved and self.high >= NOTABLE_RATIO

    @property
    def inverse(self) -> "Gain":
        return Gain(1 / self.ratio, 1 / self.high, 1 / self.low)

    def __str__(self) -> str:
        return f"{self.ratio:.2f}× (95% interval {self.low:.2f}–{self.high:.2f})"


def _trimmed_summary(values: Sequence[float], trim: int) -> tuple[float, float, int]:
    """Of the logarithms, less `trim` at each end: their mean, their winsorized variance, and how many were kept."""
    logs = sorted(map(math.log, values))
    kept = logs[trim : len(logs) - trim]
    winsorized = [kept[0]] * trim + kept + [kept[-1]] * trim
    return fmean(kept), variance(winsorized) if len(kept) > 1 else 0.0, len(kept)


def _t_interval(
    log_centre: float, error: float, degrees: float, confidence: float, resolution: float = 0.0
) -> tuple[float, float, float]:
    """A value and the two ends of Student's interval, widened by the share by which the timing alone may be off."""
    from scipy.special import stdtrit  # Slow to import.

    margin = float(stdtrit(degrees, (1 + confidence) / 2)) * error + math.log1p(resolution)
    return math.exp(log_centre), math.exp(log_centre - margin), math.exp(log_centre + margin)


def _pairs_to_trim(count: int) -> int:
    return int(count * _PAIRED_TRIMMED_SHARE) if count >= _MIN_PAIRS_TO_TRIM else 0


def paired_times(pairs: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Each side's geometric mean over the pairs that `paired_gain` keeps. Their quotient is its ratio."""
    trim = _pairs_to_trim(len(pairs))
    kept = sorted(pairs, key=lambda pair: pair[0] / pair[1])[trim : len(pairs) - trim]
    baseline, challenger = zip(*kept, strict=True)
    return geometric_mean(baseline), geometric_mean(challenger)


def paired_gain(pairs: Sequence[tuple[float, float]], confidence: float = CONFIDENCE) -> Gain:
    """From two or more (baseline, challenger) times: the trimmed mean of the log ratios, with Yuen's interval."""
    ratios = [baseline / challenger for baseline, challenger in pairs]
    centre, spread, kept = _trimmed_summary(ratios, _pairs_to_trim(len(pairs)))
    error = math.sqrt(spread * (len(pairs) - 1) / (kept * (kept - 1)))
    return Gain(*_t_interval(centre, error, kept - 1, confidence))


def _unpaired_summary(values: Sequence[float]) -> tuple[float, float, int]:
    """As `_trimmed_summary`, with the variance scaled back to that of untrimmed values."""
    trim = int(len(values) * _UNPAIRED_TRIMMED_SHARE)
    centre, spread, kept = _trimmed_summary(values, trim)
    return centre, spread / (_WINSORIZED_VARIANCE_SHARE if trim else 1), kept


def typical_value(
    values: Sequence[float], confidence: float, resolution: float
) -> tuple[float, tuple[float, float] | None]:
    """The trimmed geometric mean of independent values, with its interval if there are several."""
    centre, spread, count = _unpaired_summary(values)
    value, low, high = _t_interval(centre, math.sqrt(spread / count), max(1, count - 1), confidence, resolution)
    return value, (low, high) if count > 1 else None


def overall_speed(
    stretches: Sequence[tuple[int, float]], resolution: float
) -> tuple[float, tuple[float, float] | None]:
    """All bytes over all seconds of (bytes, seconds) stretches, with its interval if there are several."""
    moved, seconds = (fmean(column) for column in zip(*stretches, strict=True))
    speed, count = moved / seconds, len(stretches)
    if count == 1:
        return speed, None
    error = stdev(own_seconds - own_bytes / speed for own_bytes, own_seconds in stretches) / seconds / math.sqrt(count)
    _, low, high = _t_interval(math.log(speed), error, count - 1, CONFIDENCE, resolution)
    return speed, (low, high)


def unpaired_gain(
    now: Sequence[float],
    before: Sequence[float],
    confidence: float,
    resolution: float,
    *,
    min_before: int,
    error_before: float,
) -> Gain:
    """The typical speed now over that before, with Welch's interval.

    Fewer than `min_before` earlier speeds cannot show how much they vary. They are then taken to vary at least as much
    as today's do, and to have a standard error of `error_before` on top of that.
    """
    centre, spread, count = _unpaired_summary(now)
    old_centre, old_spread, old_count = _unpaired_summary(before)
    if old_count < min_before:
        square, degrees = spread / count + max(spread, old_spread) / old_count + error_before**2, count - 1.0
    else:
        new, old = spread / count, old_spread / old_count
        square = new + old
        degrees = square**2 / (new**2 / (count - 1) + old**2 / (old_count - 1)) if square else 1.0
    return Gain(*_t_interval(centre - old_centre, math.sqrt(square), degrees, confidence, resolution))


def relative_deviation(values: Sequence[float]) -> float:
    """The standard deviation of the logarithms, which is about the share by which the values vary."""
    return stdev(map(math.log, values))


def median_error(values: Sequence[float]) -> float:
    """The standard error of the median's logarithm."""
    return _MEDIAN_ERROR * relative_deviation(values) / math.sqrt(len(values))


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """The two order statistics between which the true median lies with 95% confidence, whatever the distribution.

    Five values give only 94%, with their extremes.
    """
    ordered, count = sorted(values), len(values)
    tails = accumulate(math.comb(count, below) / 2**count for below in range(count))
    outside = max(0, sum(tail <= (1 - CONFIDENCE) / 2 for tail in tails) - 1)
    return ordered[outside], ordered[-1 - outside]


@dataclass(frozen=True)
class Look:
    """A point at which a paired comparison is judged, and may stop.

    Each look uses a wider interval than usual, so that all of a comparison's intervals hold the truth together 95
    times in 100. Whichever is reported, and for whatever reason, is then a 95% interval.
    """

    pairs: int
    confidence: float


def next_look(taken: int, most: int) -> Look:
    early = [pairs for pairs in EARLY_LOOKS if pairs < most]
    if ahead := [pairs for pairs in early if pairs > taken]:
        return Look(ahead[0], EARLY_CONFIDENCE)
    return Look(most, round(CONFIDENCE + _COST_OF_A_LOOK * len(early), 3))


def is_decided(gain: Gain) -> bool:
    """More pairs would not change the verdict."""
    is_clear = not gain.low < WORTHWHILE_RATIO <= gain.high
    return is_clear or (gain.high < NOTABLE_RATIO and gain.ratio < _HOPELESS_RATIO)


def is_decided_and_precise(gain: Gain) -> bool:
    """For a gain that is itself the result: it is also known to within 10%."""
    return is_decided(gain) and (not gain.improved or gain.high <= NOTABLE_RATIO * gain.ratio)
