"""The default strategy: screen broadly with reads, probe writes, and race the survivors in shuffled rounds."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations

from nvmebench.search.protocol import Budget, Candidate, Stage
from nvmebench.search.session import Session, Shape
from nvmebench.search.standings import Judge, Standings
from nvmebench.workload import Op

# Visits after the read screen, for the default grid and in proportion for larger ones.
VISITS = 120
_VISITS_PER_CANDIDATE = 0.6
_MOST_VISITS_EACH = 8
_PROBE_SHARE = 0.3
_SCREEN_TIME_SHARE = 0.45
_SECOND_LOOK_SHARE = 0.3
# Each round takes this share of the visits that are left.
_ROUND_SHARE = 0.2
# For the default grid. Larger ones get larger rounds, not more of them.
_SMALLEST_ROUND = 4
_FEWEST_ROUNDS = 3
_REFERENCE_EVERY = 20
_OPTIMISM = 2.0
_LARGEST_SPREAD = 400


def visits_for(candidates: int) -> int:
    return min(max(VISITS, int(candidates * _VISITS_PER_CANDIDATE)), candidates * _MOST_VISITS_EACH)


def spread(session: Session, candidates: Sequence[Candidate], count: int) -> list[Candidate]:
    """`count` candidates that between them cover each pair of factor values as evenly as possible."""
    pool = session.random.sample(candidates, min(len(candidates), max(count, _LARGEST_SPREAD)))
    if count >= len(pool):
        return pool
    traits = [list(combinations(enumerate(candidate.factors), 2)) for candidate in pool]
    covered: Counter[object] = Counter()
    waiting = list(range(len(pool)))
    chosen = []
    for _ in range(count):
        # Comparing a few at a time is nearly as even as comparing all, and stays linear.
        best = min(waiting[:24], key=lambda index: sum(covered[trait] for trait in traits[index]))
        waiting.remove(best)
        waiting = waiting[23:] + waiting[:23]
        covered.update(traits[best])
        chosen.append(pool[best])
    return chosen


class Race:
    def __init__(
        self, session: Session, shape: Shape, candidates: Sequence[Candidate], baseline: str, reference: str
    ) -> None:
        self._session = session
        self._shape = shape
        self._candidates = candidates
        self._baseline = next(candidate for candidate in candidates if candidate.key == baseline)
        self._reference = reference
        self._judge = Judge(candidates, session.weights)
        self._number = 0

    def run(self, reserve: Budget) -> None:
        session = self._session
        if "read" in session.weights:
            self._screen(reserve)
        affordable = session.visit_cost(self._shape).times_in(session.left - reserve)
        visits = int(max(0, min(affordable, visits_for(len(self._candidates)))))
        session.begin("Racing", visits * len(session.weights))
        if "write" in session.weights:
            share = _PROBE_SHARE if "read" in session.weights else 1.5 * _PROBE_SHARE
            visits -= self._probe(int(visits * share), reserve)
        first, smallest = self._number, _SMALLEST_ROUND * max(1, visits // 80)
        while visits > 0:
            count = min(visits, max(smallest, round(visits * _ROUND_SHARE)))
            field = self._survivors(self._standings(), count)
            if not field or (len(field) == 1 and self._number - first >= _FEWEST_ROUNDS):
                return
            self._round("race", field, list(session.weights), reserve)
            visits -= len(field)

    def _standings(self) -> Standings:
        return self._judge.standings(self._session.samples)

    def _round(self, stage: Stage, field: Sequence[Candidate], ops: Sequence[Op], reserve: Budget) -> None:
        session = self._session
        for position, candidate in enumerate(session.random.sample(field, len(field))):
            if stage == "screen" and position % _REFERENCE_EVERY == 0 and len(field) > _REFERENCE_EVERY:
                session.visit([self._shape.request(stage, self._reference, ops[0], self._number)], reserve)
            if candidate.key not in session.failed:
                session.visit([self._shape.request(stage, candidate.key, op, self._number) for op in ops], reserve)
        self._number += 1

    def _screen(self, reserve: Budget) -> None:
        """Reads cost no wear: try everything that time allows, and the promising part twice."""
        session = self._session
        seconds = max(0.0, (session.left - reserve).seconds)
        keep = reserve + Budget(seconds * (1 - _SCREEN_TIME_SHARE), 0)
        each = session.cost(self._shape.request("screen", "", "read")).seconds * (1 + _SECOND_LOOK_SHARE)
        count = int(min(len(self._candidates), seconds * _SCREEN_TIME_SHARE / each))
        again = int(count * _SECOND_LOOK_SHARE)
        session.begin("Screening", count + again + count // _REFERENCE_EVERY)
        self._round("screen", spread(session, self._candidates, count), ["read"], keep)
        self._round("screen", self._standings().ranked(_OPTIMISM)[:again], ["read"], keep)

    def _probe(self, count: int, reserve: Budget) -> int:
        """Write across the whole field, except where reads alone already lose, to find what only wins on writes."""
        standings = self._standings()
        field = standings.ranked()
        field = [c for c in field if c != self._baseline and not standings.clearly_slower(c.key, field[0].key)]
        chosen = [self._baseline, *spread(self._session, field, count - 1)] if count > 1 else []
        self._round("screen", chosen, ["write"], reserve)
        return len(chosen)

    def _survivors(self, standings: Standings, count: int) -> list[Candidate]:
        """The most promising, without clear losers. Anyone may come back when new samples change the estimates."""
        hopeful = standings.ranked(_OPTIMISM)
        if not hopeful:
            return []
        leader = standings.ranked()[0]
        field = [leader] + [c for c in hopeful if c != leader and not standings.clearly_slower(c.key, leader.key)]
        if field == [self._baseline]:
            field += [c for c in hopeful if c != leader][:1]
        # Alternatives need evidence too: each group's favourite gets two visits.
        favourites = [
            next((c for c in hopeful if group in c.groups), leader) for group in sorted(self._baseline.groups)
        ]
        wanted = [c for c in favourites if standings.counts[standings.rows[c.key]] < 2 and count > 4]
        return list(dict.fromkeys(wanted + field))[:count]
