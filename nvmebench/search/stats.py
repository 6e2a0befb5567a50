"""A ratio of times with its interval, and the verdict that follows from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean, geometric_mean, variance

CONFIDENCE = 0.95
WORTHWHILE_RATIO = 1.05
NOTABLE_RATIO = 1.10
_TRIMMED_SHARE, _MIN_PAIRS_TO_TRIM = 0.2, 8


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


def _trimmed_at_each_end(count: int) -> int:
    return int(count * _TRIMMED_SHARE) if count >= _MIN_PAIRS_TO_TRIM else 0


def paired_times(pairs: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Each side's geometric mean over the pairs that `paired_gain` keeps. Their quotient is its ratio."""
    trim = _trimmed_at_each_end(len(pairs))
    baseline, challenger = zip(
        *sorted(pairs, key=lambda pair: pair[0] / pair[1])[trim : len(pairs) - trim], strict=True
    )
    return geometric_mean(baseline), geometric_mean(challenger)


def paired_gain(pairs: Sequence[tuple[float, float]], confidence: float = CONFIDENCE) -> Gain:
    """From two or more (baseline, challenger) times: the trimmed mean of the log ratios, with Yuen's interval.

    From eight pairs on, a fifth are trimmed from each end, so that stalls on a shared drive do not decide the verdict.
    """
    from scipy.special import stdtrit  # Slow to import, and `apply` only needs the class above.

    logs = sorted(math.log(baseline / challenger) for baseline, challenger in pairs)
    count = len(logs)
    trim = _trimmed_at_each_end(count)
    kept = logs[trim : count - trim]
    winsorized = [kept[0]] * trim + kept + [kept[-1]] * trim
    error = math.sqrt(variance(winsorized) * (count - 1) / (len(kept) * (len(kept) - 1)))
    margin = float(stdtrit(len(kept) - 1, (1 + confidence) / 2)) * error
    centre = fmean(kept)
    return Gain(math.exp(centre), math.exp(centre - margin), math.exp(centre + margin))


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """The two order statistics between which the true median lies with 95% confidence, whatever the distribution.

    Five values give only 94%, with their extremes.
    """
    ordered, count = sorted(values), len(values)
    tails = accumulate(math.comb(count, below) / 2**count for below in range(count))
    outside = max(0, sum(tail <= (1 - CONFIDENCE) / 2 for tail in tails) - 1)
    return ordered[outside], ordered[-1 - outside]
