"""The finals: the settings that lead with small transfers meet again with a job's, where queue depths differ too."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, zip_longest

import numpy as np

from nvmebench.aio_setting import Setting
from nvmebench.drive.candidates import KEEPS_LAYOUT, KEEPS_THRESHOLD, one_of_each_block_size
from nvmebench.search.budget import Budget
from nvmebench.search.candidates import Candidate, CandidateSet
from nvmebench.search.ranking import Ranking
from nvmebench.search.regression import Point, Regression, Term
from nvmebench.search.samples import Sample, SampleSize
from nvmebench.search.session import Session
from nvmebench.units import GIB

STAGE = "final"
_MAX_FINALISTS, _LEADERS = 16, 3
# In each round, how many of the leading finalists read, which costs no wear, and how many write.
_ROUNDS = ({"read": _MAX_FINALISTS, "write": 5}, {"read": 8, "write": 3}, {"read": 4, "write": 2})
WRITES = sum(counts["write"] for counts in _ROUNDS)
# As deviations of a log cost: how far a setting may differ from what its small transfers showed, and how far if the
# drive is now far slower than it was then; the drift over a few samples; and the noise where the screening found none.
_SIZE_EFFECT, _DROP_EFFECT, _DRIFT, _NOISE = 0.05, 0.2, 0.05, 0.08
_FAR_SLOWER_RATIO = 2
_DRIFT_SAMPLES = 3
_DRIFT_STARTS = range(0, sum(counts["read"] for counts in _ROUNDS), _DRIFT_SAMPLES)
# A sample that is slower than its estimate by more than this many noises is discounted as a stall.
_STALL_NOISES, _FITS = 1.5, 3
_UNKNOWN_LOG_COST = -math.log(GIB)
# The screening's differences are expected to carry over as they are, give or take this share.
_CARRY_OVER_DEVIATION = 0.3
_ANY_LEVEL = Term(1, 0, 30)


def _variants(key: str, screening: Ranking) -> list[str]:
    """This setting at its other depths, and all that small transfers could not tell from it. The deepest come first."""
    own, screened_as = Setting.from_key(key), CandidateSet(screening.candidates).measured_as
    depths = [one for one in map(Setting.from_key, screened_as) if replace(one, queue_depth=own.queue_depth) == own]
    alike = [Setting.from_key(other) for other, screened in screened_as.items() if screened == screened_as[key]]
    return [
        one.key
        for group in (depths, alike)
        for one in sorted(group, key=lambda one: -one.queue_depth)
        if not screening.clearly_slower(screened_as[one.key], screened_as[key])
    ]


def choose_finalists(
    candidates: Sequence[Candidate], screening: Ranking, baseline: str, first_guess: str, *, after_drop: bool
) -> list[Candidate]:
    """`candidates` are the settings that differ at the job's size. The screening's leader comes first."""
    leader = screening.challenger(baseline, first_guess)
    leaders = [leader, *(one.key for one in screening.measured()[:_LEADERS])]
    keys = [*leaders, baseline]
    if after_drop:  # What holds the drive back now may be a limit on requests, which the screening did not meet.
        keys += [one.key for one in one_of_each_block_size(candidates, baseline)]
    else:
        keeping = [screening.best_in(group, baseline) for group in (KEEPS_LAYOUT, KEEPS_THRESHOLD)]
        # Each gets its first variant before any gets its second.
        in_turn = zip_longest(*(_variants(key, screening) for key in dict.fromkeys([*leaders, keeping[0]])))
        keys += [*keeping, *filter(None, chain.from_iterable(in_turn))]
    by_key, measured_as = {one.key: one for one in candidates}, CandidateSet(candidates).measured_as
    return [by_key[key] for key in dict.fromkeys(measured_as[key] for key in keys)][:_MAX_FINALISTS]


class Finals:
    """Each finalist starts from its estimate in `screening`, and its own samples correct that."""

    def __init__(self, session: Session, size: SampleSize, finalists: Sequence[Candidate], screening: Ranking) -> None:
        self._session, self._size, self._finalists, self._screening = session, size, finalists, screening
        screened_as = CandidateSet(screening.candidates).measured_as
        self._screened_rows = {one.key: screening.rows[screened_as[one.key]] for one in finalists}
        # A stream takes long and varies little.
        self._rounds = _ROUNDS[:1] if size.stream else _ROUNDS

    def run(self, reserve: Budget) -> None:
        session = self._session
        total = sum(min(counts[op], len(self._finalists)) for counts in self._rounds for op in session.weights)
        session.begin("Racing the finalists at a job's size", max(0, total - len(session.taken(STAGE))))
        for number in range(len(self._rounds)):
            ranked = [one.key for one in self.ranking().ranked()]
            entrants = {op: self._entrants(ranked, number, op) for op in session.weights}
            # The first sample also writes the files, which the leader does soonest.
            for key in (*ranked[:1], *session.random.sample(ranked[1:], len(ranked[1:]))):
                requests = [self._size.request(STAGE, key, op, number) for op in entrants if key in entrants[op]]
                session.trial(requests, reserve)
        session.end()

    def _entrants(self, ranked: Sequence[str], number: int, op: str) -> list[str]:
        """A round that was interrupted is only filled up."""
        done = {s.request.key for s in self._session.taken(STAGE) if (s.request.round, s.request.op) == (number, op)}
        return [key for key in ranked if key not in done][: max(0, self._rounds[number][op] - len(done))]

    def _point(self, key: str, op: str, effect: float, position: int = 0) -> Point:
        """`position` counts the samples of this op before, over which the drive's level walks at random."""
        known = self._screening.estimates.get(op)
        drift = [Term(min(1, max(0, position - start) / _DRIFT_SAMPLES), 0, _DRIFT) for start in _DRIFT_STARTS]
        row, first = self._screened_rows[key], self._screened_rows[self._finalists[0].key]
        lag, error = (known.log_costs[row] - known.log_costs[first], known.errors[row]) if known else (0, _DROP_EFFECT)
        return Point(key, [_ANY_LEVEL, Term(lag, 1, _CARRY_OVER_DEVIATION), *drift], math.hypot(error, effect))

    def _estimates(self, op: str, samples: Sequence[Sample]) -> tuple[list[float], list[float]]:
        """Each finalist's log cost, and the standard error of its difference from the first."""
        known, log_costs = self._screening.estimates.get(op), [math.log(sample.cost) for sample in samples]
        screened = [float(known.log_costs[row]) if known else _UNKNOWN_LOG_COST for row in self._screened_rows.values()]
        is_far_slower = samples and min(log_costs) - min(screened) > math.log(_FAR_SLOWER_RATIO)
        effect = _DROP_EFFECT if is_far_slower else _SIZE_EFFECT
        points = [self._point(one.key, op, effect) for one in self._finalists]
        if not samples:
            return screened, [point.own_deviation for point in points]
        measured = [self._point(sample.request.key, op, effect, position) for position, sample in enumerate(samples)]
        noise = known.noise if known else _NOISE
        noises = [noise] * len(samples)
        for _ in range(_FITS):
            fitted = Regression(measured, log_costs, noises)
            lags = (log_cost - fitted.mean(point) for log_cost, point in zip(log_costs, measured, strict=True))
            noises = [noise * max(1, lag / (_STALL_NOISES * noise)) ** 2 for lag in lags]
        return list(map(fitted.mean, points)), [fitted.deviation_from(point, points[0]) for point in points]

    def ranking(self) -> Ranking:
        session, rows = self._session, {one.key: row for row, one in enumerate(self._finalists)}
        samples = [sample for sample in session.taken(STAGE) if not sample.error and sample.request.key in rows]
        total, variance = np.zeros(len(rows)), np.zeros(len(rows))
        for op, weight in session.weights.items():
            log_costs, errors = self._estimates(op, [sample for sample in samples if sample.request.op == op])
            total += weight * np.exp(log_costs)
            variance += np.square(weight * np.exp(log_costs) * errors)
        return Ranking(
            candidates=self._finalists,
            rows=rows,
            estimates={},
            scores=np.log(total),
            errors=np.sqrt(variance) / total,
            counts=np.array([sum(sample.request.key == key for sample in samples) for key in rows], dtype=float),
            cpu_costs={},
            failed=frozenset(session.failed),
        )
