"""Estimating every candidate's speed in one direction from few, noisy samples.

log(seconds per byte) = smooth effects of the factors + the candidate's own effect + the drive's level then + noise

This is a ridge regression whose penalties are estimated from the data. Similar settings lend each other evidence, a
setting that is measured often stands on its own, and the level follows drift. The number of terms is bounded, so the
cost grows with the samples and no faster.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from nvmebench.search.protocol import Candidate, Sample

Floats = NDArray[np.float64]

_MOST_STEPS = 5
_SAMPLES_PER_LEVEL = 10
_MOST_LEVELS = 36
_ITERATIONS = 6
_ROWS_AT_ONCE = 256
# Starting values and floors, as standard deviations of a log time.
_NOISE = 0.08
_PROCESS_NOISE = 0.2
_LEAST_NOISE = 0.01
_OWN_EFFECT = 0.04
_TERM_SIZES = (0.15, 0.05, 0.7)
_SURPRISE = 0.25
_DRIFT = 0.02
_OUTLIER_NOISES = 1.5


@dataclass(frozen=True)
class Terms:
    """One row for each candidate. `kinds` tells single factors (0) from pairs (1) and a hint (2)."""

    columns: Floats
    kinds: NDArray[np.int64]

    @staticmethod
    def of(candidates: Sequence[Candidate]) -> "Terms":
        factors = np.array([candidate.factors for candidate in candidates], dtype=float)
        singles = [_steps(values) for values in factors.T]
        # The last factor is a product of the others, and pairing it again adds nothing.
        pairs = [
            (a[:, :, None] * b[:, None, :]).reshape(len(candidates), -1) * 2 for a, b in combinations(singles[:-1], 2)
        ]
        columns = np.hstack([np.empty((len(candidates), 0)), *singles, *pairs])
        return Terms(columns, (np.arange(columns.shape[1]) >= sum(s.shape[1] for s in singles)).astype(np.int64))

    def with_hint(self, log_times: Floats) -> "Terms":
        """Add the other direction's estimate: what reads well often writes well."""
        return Terms(np.column_stack([self.columns, log_times - log_times.mean()]), np.append(self.kinds, 2))


def _steps(values: Floats) -> Floats:
    """Columns that switch on as a factor rises, which makes neighbouring values alike."""
    cuts = np.unique(values)[1:]
    if len(cuts) > _MOST_STEPS:
        cuts = np.unique(np.quantile(values, np.linspace(0.06, 0.88, _MOST_STEPS), method="higher"))
    steps = (values[:, None] >= cuts[None, :]).astype(float)
    return np.asarray(steps - steps.mean(axis=0))


@dataclass(frozen=True)
class Estimate:
    """Arrays over the candidates. Errors are relative to the well-measured ones."""

    log_times: Floats
    errors: Floats
    counts: Floats
    noise: float
    # The drive's log time over the run, from first to last.
    levels: Floats


def _levels(samples: Sequence[Sample]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Each sample's stretch of the run, and whether the worker changed between each two stretches."""
    width = max(_SAMPLES_PER_LEVEL, -(-len(samples) // _MOST_LEVELS))
    level_of: list[int] = []
    restarts: list[bool] = []
    filled = 0
    for position, sample in enumerate(samples):
        restarted = position > 0 and sample.worker != samples[position - 1].worker
        # Imported logs carry no order, so they cannot show drift.
        if restarted or (filled >= width and sample.request.stage != "import"):
            restarts.append(restarted)
            filled = 0
        level_of.append(len(restarts))
        filled += 1
    return np.array(level_of), np.array(restarts, dtype=bool)


def _as_logged(size: int, rows: Sequence[int], samples: Sequence[Sample]) -> Estimate:
    """Imported logs keep the figures that they state. Each came from another process, hence the wide errors."""
    counts = np.bincount(rows, minlength=size).astype(float)
    times = np.log([sample.seconds_per_byte for sample in samples])
    means = np.where(counts, np.bincount(rows, times, size) / np.maximum(counts, 1), np.median(times))
    return Estimate(means, np.full(size, _PROCESS_NOISE), counts, _PROCESS_NOISE, np.zeros(1))


def estimate(terms: Terms, rows: Sequence[int], samples: Sequence[Sample]) -> Estimate:
    """`rows` gives each sample's candidate."""
    size, width = terms.columns.shape
    if all(sample.request.stage == "import" for sample in samples):
        return _as_logged(size, rows, samples)
    row = np.array(rows)
    times = np.log([sample.seconds_per_byte for sample in samples])
    centre = float(np.median(times))
    times -= centre
    level_of, restarts = _levels(samples)
    level_count = len(restarts) + 1
    columns = terms.columns
    parts = [slice(start, start + _ROWS_AT_ONCE) for start in range(0, size, _ROWS_AT_ONCE)]
    differences = np.diff(np.eye(level_count), axis=0)

    noise, own_variance = _NOISE**2, _OWN_EFFECT**2
    surprises = np.zeros(size)
    term_variances = np.square(_TERM_SIZES)
    drift_variances = np.where(restarts, 0.25, 4 * _DRIFT**2)
    trust = np.ones(len(samples))
    for _ in range(_ITERATIONS):
        # Each candidate's own effect is eliminated exactly, which leaves a small dense system.
        weights = trust / noise
        totals = np.bincount(row, weights, size)
        precisions = totals + 1 / (own_variance + surprises)
        kept_share = 1 - totals / precisions
        by_level = np.bincount(row * level_count + level_of, weights, size * level_count).reshape(size, level_count)
        crossed = (by_level.T * kept_share) @ columns
        among_levels = np.diag(by_level.sum(axis=0)) - (by_level.T / precisions) @ by_level
        among_terms = sum((columns[part].T * (totals * kept_share)[part]) @ columns[part] for part in parts)
        system = np.block([[among_terms, crossed.T], [crossed, among_levels]])
        system[np.diag_indices(width)] += 1 / term_variances[terms.kinds]
        system[width:, width:] += (differences.T / drift_variances) @ differences + 1e-3 * np.eye(level_count)
        covariance = np.linalg.inv(system)
        weighted_times = np.bincount(row, weights * times, size)
        remainders = weights * (times - (weighted_times / precisions)[row])
        solution = covariance @ np.append((weighted_times * kept_share) @ columns, np.bincount(level_of, remainders))
        unexplained = times - (columns @ solution[:width])[row] - solution[width:][level_of]
        own = np.bincount(row, weights * unexplained, size) / precisions

        residuals = unexplained - own[row]
        # A candidate that keeps beating its neighbours is allowed to be an exception.
        excess = np.bincount(row, weights * (residuals + own[row]), size) / np.maximum(totals, 1e-9)
        surprises = _SURPRISE * np.maximum(0, np.square(np.minimum(excess, 0)) - 1 / np.maximum(totals, 1e-9))
        kept = 1 - np.diag(covariance)[:width] / term_variances[terms.kinds]
        for kind in (0, 1):
            chosen = terms.kinds == kind
            squares = np.square(solution[:width][chosen]).sum() + _TERM_SIZES[kind] ** 2
            term_variances[kind] = squares / (kept[chosen].sum() + 1)
        own_freedom = (totals / precisions).sum()
        own_variance = max(_OWN_EFFECT**2, (np.square(own).sum() + _OWN_EFFECT**2) / (own_freedom + 1))
        freedom = max(1.0, len(samples) - kept.sum() - own_freedom - level_count / 3)
        noise = max(_LEAST_NOISE**2, ((trust * np.square(residuals)).sum() + 2 * _NOISE**2) / (freedom + 2))
        # Stalls only ever slow a sample down, so fast ones keep their full weight.
        trust = np.minimum(1, _OUTLIER_NOISES * np.sqrt(noise) / np.maximum(residuals, 1e-9)) ** 2
        jumps = np.square(np.diff(solution[width:]))
        drift_variances = np.where(restarts, 0.25, _DRIFT**2 + jumps)

    levels = solution[width:]
    emphasis = np.square(totals) / np.square(totals).sum()
    middle = np.append((emphasis * kept_share) @ columns, (emphasis / -precisions) @ by_level)
    variances = 1 / precisions
    for part in parts:
        loadings = (
            np.hstack([columns[part] * kept_share[part, None], by_level[part] / -precisions[part, None]]) - middle
        )
        variances[part] += np.einsum("ij,ij->i", loadings @ covariance, loadings)
    return Estimate(
        terms.columns @ solution[:width] + own + levels[-2:].mean() + centre,
        np.sqrt(variances),
        np.bincount(row, minlength=size).astype(float),
        float(np.sqrt(noise)),
        levels,
    )
