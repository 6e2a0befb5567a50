"""Who leads, given the search's samples: scores, ties and runners-up."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
from threadpoolctl import ThreadpoolController

from nvmebench.search.model import Estimate, Floats, Terms, estimate
from nvmebench.search.protocol import SEARCH_STAGES, Candidate, Sample
from nvmebench.search.stats import WORTHWHILE_RATIO
from nvmebench.workload import Op

TIE = 0.015
# CPU times that are closer than this ratio count as equal.
_CPU_TIE = 1.15
# The error of a direction that has no sample yet.
_UNKNOWN_ERROR = 0.3
_CLEAR_ERRORS = 2.5
_THREADS = ThreadpoolController()


@dataclass(frozen=True)
class Standings:
    candidates: Sequence[Candidate]
    rows: Mapping[str, int]
    estimates: Mapping[Op, Estimate]
    # The log of the time to move one byte of the workload; lower is better.
    scores: Floats
    errors: Floats
    # The fewest samples that a candidate has in any direction measured so far.
    counts: Floats
    cpu_seconds_per_byte: Mapping[str, float]
    failed: frozenset[str]

    def score(self, key: str) -> float:
        return float(self.scores[self.rows[key]])

    def speeds(self, key: str) -> dict[Op, float]:
        """Estimated bytes per second, in the directions in which this candidate was measured."""
        row = self.rows[key]
        return {op: float(np.exp(-e.log_times[row])) for op, e in self.estimates.items() if e.counts[row]}

    def ranked(self, optimism: float = 0.0) -> list[Candidate]:
        """Those that can win, best first. With `optimism`, uncertain ones get that many errors of credit."""
        order = np.argsort(self.scores - optimism * self.errors, kind="stable")
        return [c for row in order if (c := self.candidates[row]).eligible and c.key not in self.failed]

    def clearly_slower(self, key: str, than: str, ratio: float = 1.0) -> bool:
        a, b = self.rows[key], self.rows[than]
        gap = self.scores[a] - self.scores[b]
        return bool(gap > math.log(ratio) and gap > _CLEAR_ERRORS * math.hypot(self.errors[a], self.errors[b]))

    def measured(self) -> list[Candidate]:
        """Those that were measured in every direction, best first."""
        return [candidate for candidate in self.ranked() if self.counts[self.rows[candidate.key]]]

    def leader(self, among: Iterable[Candidate]) -> Candidate | None:
        """The fastest; among ties the one with fewer threads, then less CPU, then blocks of at most 1 MiB."""
        ranked = sorted(among, key=lambda candidate: self.score(candidate.key))
        if not ranked:
            return None
        tied = [c for c in ranked if self.score(c.key) <= self.score(ranked[0].key) + TIE]
        fewest = min(candidate.threads for candidate in tied)
        tied = [candidate for candidate in tied if candidate.threads == fewest]
        cpu = [self.cpu_seconds_per_byte.get(candidate.key, 0.0) for candidate in tied]
        tied = [candidate for candidate, cost in zip(tied, cpu, strict=True) if cost <= min(cpu) * _CPU_TIE]
        return min(tied, key=lambda candidate: candidate.large_blocks)

    def challenger(self, baseline: str) -> str:
        """The setting to confirm. The baseline faces itself only when nothing else was measured."""
        leader = self.leader(candidate for candidate in self.measured() if candidate.key != baseline)
        return leader.key if leader else baseline

    def best_in(self, group: str, baseline: str) -> str:
        """The group's leader if it is clearly worth a change, else the baseline, which is in every group."""
        leader = self.leader(candidate for candidate in self.measured() if group in candidate.groups)
        return leader.key if leader and self.clearly_slower(baseline, leader.key, WORTHWHILE_RATIO) else baseline


class Judge:
    """Turns samples into standings for one list of candidates."""

    def __init__(self, candidates: Sequence[Candidate], weights: Mapping[Op, float]) -> None:
        self._candidates = candidates
        self._weights = weights
        self._rows = {candidate.key: row for row, candidate in enumerate(candidates)}
        self._terms = Terms.of(candidates)

    def standings(self, samples: Iterable[Sample]) -> Standings:
        by_op: dict[Op, list[Sample]] = defaultdict(list)
        failed: set[str] = set()
        for sample in samples:
            request = sample.request
            if sample.error:
                failed |= {request.key} if request.stage not in ("pages", "sustain") else set()
            elif request.stage in SEARCH_STAGES and request.key in self._rows and request.op in self._weights:
                by_op[request.op].append(sample)

        estimates: dict[Op, Estimate] = {}
        terms = self._terms
        # BLAS threads spin after a call, and would take a core from the next sample.
        with _THREADS.limit(limits=1, user_api="blas"):
            for op, found in sorted(by_op.items()):
                estimates[op] = estimate(terms, [self._rows[s.request.key] for s in found], found)
                terms = self._terms.with_hint(estimates[op].log_times)

        size = len(self._candidates)
        total, variance = np.zeros(size), np.zeros(size)
        for op, weight in self._weights.items():
            known = estimates.get(op)
            stand_in = np.median(next(iter(estimates.values())).log_times) if estimates else 0.0
            seconds = weight * np.exp(known.log_times if known else np.full(size, stand_in))
            total += seconds
            variance += np.square(seconds * (known.errors if known else _UNKNOWN_ERROR))
        counts = np.min([e.counts for e in estimates.values()] or [np.zeros(size)], axis=0)
        scores, errors = np.log(total), np.sqrt(variance) / total
        cpu = self._cpu(by_op)
        return Standings(self._candidates, self._rows, estimates, scores, errors, counts, cpu, frozenset(failed))

    def _cpu(self, by_op: Mapping[Op, list[Sample]]) -> dict[str, float]:
        cpu: dict[str, float] = defaultdict(float)
        for op, samples in by_op.items():
            costs = defaultdict(list)
            for sample in samples:
                costs[sample.request.key].append(sample.cpu_seconds / sample.moved_bytes)
            for key, values in costs.items():
                cpu[key] += self._weights[op] * median(values)
        return cpu
