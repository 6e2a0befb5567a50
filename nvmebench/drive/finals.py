"""The finals: the settings that lead with small transfers meet again with a job's, where queue depths differ too."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nvmebench.aio_setting import Setting
from nvmebench.drive.candidates import KEEPS_LAYOUT, KEEPS_THRESHOLD, one_of_each_block_size
from nvmebench.search.budget import Budget
from nvmebench.search.candidates import Candidate, CandidateSet
from nvmebench.search.ranking import Ranking
from nvmebench.search.regression import Point, Regression, Term
from nvmebench.search.samples import Sample, SampleSize
from nvmebench.search.session import Session

STAGE = "final"
_MAX_FINALISTS, _LEADERS = 10, 3
# How many of the leaders write in each round. Reads cost no wear, so all finalists read.
WRITERS = (5, 3, 2)
# As deviations of a log cost: how far a setting may differ from what its small transfers showed, how far settings may
# differ if those say nothing, the drift from round to round, and the noise where the screening found none.
_SIZE_EFFECT, _UNKNOWN_EFFECT, _DRIFT, _NOISE = 0.05, 0.3, 0.05, 0.08
# The screening's differences are expected to carry over as they are, give or take this share.
_CARRY_OVER_DEVIATION = 0.3
_ANY_LEVEL = Term(1, 0, 30)


def _depth_variants(candidates: Sequence[Candidate], key: str, screening: Ranking) -> list[str]:
    """The same setting with other depths, deepest first, except those that small transfers have ruled out."""
    own, screened_as = Setting.from_key(key), CandidateSet(screening.candidates).measured_as
    variants = (
        (setting.queue_depth, candidate.key)
        for candidate in candidates
        for setting in map(Setting.from_key, (candidate.key, *candidate.equivalents))
        if replace(setting, queue_depth=own.queue_depth) == own
        and not screening.clearly_slower(screened_as[setting.key], screened_as[key])
    )
    return [variant for _, variant in sorted(variants, reverse=True)]


def choose_finalists(
    candidates: Sequence[Candidate], screening: Ranking, baseline: str, first_guess: str, *, after_drop: bool
) -> list[Candidate]:
    """`candidates` are the settings that differ at the job's size. The screening's leader comes first."""
    leader = screening.challenger(baseline, first_guess)
    keys = [leader, baseline]
    if after_drop:  # What holds the drive back now may be a limit on requests, which the screening did not meet.
        keys += [one.key for one in one_of_each_block_size(candidates, baseline)]
    else:
        keeping = [screening.best_in(group, baseline) for group in (KEEPS_LAYOUT, KEEPS_THRESHOLD)]
        keys += [*keeping, *(one.key for one in screening.measured()[:_LEADERS])]
        keys += [variant for key in (leader, keeping[0]) for variant in _depth_variants(candidates, key, screening)[:2]]
    by_key, measured_as = {one.key: one for one in candidates}, CandidateSet(candidates).measured_as
    return [by_key[key] for key in dict.fromkeys(measured_as[key] for key in keys)][:_MAX_FINALISTS]


class Finals:
    """Each finalist starts from its estimate in `screening`, if that still holds, and its own samples correct it."""

    def __init__(self, session: Session, finalists: Sequence[Candidate], screening: Ranking | None) -> None:
        self._session, self._finalists, self._screening = session, finalists, screening
        self._screened_as = CandidateSet(screening.candidates).measured_as if screening else {}

    def run(self, size: SampleSize, reserve: Budget) -> None:
        session = self._session
        done = {(sample.request.round, sample.request.key, sample.request.op) for sample in session.taken(STAGE)}
        counts = (
            min(count, len(self._finalists)) if op == "write" else len(self._finalists)
            for count in WRITERS
            for op in session.weights
        )
        session.begin("Racing the finalists at a job's size", max(0, sum(counts) - len(done)))
        for number, count in enumerate(WRITERS):
            ranked = self.ranking().ranked()
            written = {key for at, key, op in done if (at, op) == (number, "write")}
            writers = [one.key for one in ranked if one.key not in written][: max(0, count - len(written))]
            # The first sample also writes the files, which the leader does soonest.
            for key in (one.key for one in (*ranked[:1], *session.random.sample(ranked[1:], len(ranked[1:])))):
                ops = [
                    op for op in session.weights if (key in writers if op == "write" else (number, key, op) not in done)
                ]
                session.trial([size.request(STAGE, key, op, number) for op in ops], reserve)
        session.end()

    def _point(self, key: str, op: str, number: int | None = None) -> Point:
        known = self._screening.estimates.get(op) if self._screening else None
        rounds = [Term(number == each, 0, _DRIFT) for each in range(len(WRITERS))]
        if not (known and self._screening):
            return Point(key, [_ANY_LEVEL, *rounds], _UNKNOWN_EFFECT)
        row, first = (self._screening.rows[self._screened_as[one]] for one in (key, self._finalists[0].key))
        screened = Term(known.log_costs[row] - known.log_costs[first], 1, _CARRY_OVER_DEVIATION)
        return Point(key, [_ANY_LEVEL, screened, *rounds], math.hypot(known.errors[row], _SIZE_EFFECT))

    def _estimates(self, op: str, samples: Sequence[Sample]) -> tuple[list[float], list[float]]:
        """Each finalist's log cost, and the standard error of its difference from the first."""
        points = [self._point(one.key, op) for one in self._finalists]
        known = self._screening.estimates.get(op) if self._screening else None
        if not samples:
            rows = (self._screening.rows[self._screened_as[one.key]] for one in self._finalists if self._screening)
            costs = [float(known.log_costs[row]) for row in rows] if known else [0.0] * len(points)
            return costs, [point.own_deviation for point in points]
        fitted = Regression(
            [self._point(sample.request.key, op, sample.request.round) for sample in samples],
            [math.log(sample.cost) for sample in samples],
            [known.noise if known else _NOISE] * len(samples),
        )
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
