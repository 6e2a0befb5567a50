"""Racing: screen broadly with the ops that write nothing, probe those that write, then race the survivors."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations

from nvmebench.search.budget import NOTHING, TYPICAL, Budget, spent_on
from nvmebench.search.candidates import Candidate
from nvmebench.search.ranking import Ranker, Ranking
from nvmebench.search.samples import SampleSize
from nvmebench.search.session import Session

# Trials after the screening. The number suits about 200 candidates, and grows in proportion beyond that.
BASE_TRIALS = 120
_TRIALS_PER_CANDIDATE, _MAX_TRIALS_EACH = 0.6, 8
# The share of the time that screening may take, and of the candidates that it measures a second time.
_SCREEN_TIME_SHARE, _SECOND_LOOK_SHARE = 0.45, 0.3
# While screening, one candidate is repeated this often, so that drift can be told from differences.
_REFERENCE_EVERY = 20
# The share of the trials that probe, after a screening and without one.
_PROBE_SHARE, _UNSCREENED_PROBE_SHARE = 0.3, 0.45
# Each round of the race takes this share of the trials that are left.
_ROUND_SHARE = 0.2
# A round has at least 4 trials for every 80 of the race, so that large grids get larger rounds, not more of them.
_MIN_ROUND_TRIALS, _TRIALS_PER_MIN_ROUND = 4, 80
# Even a lone survivor is measured for this many rounds.
_MIN_ROUNDS = 3
# Standard errors of credit for a candidate of which little is known.
_OPTIMISM = 2.0
# What the best of each group gets, so that alternatives have evidence too.
_ALTERNATIVE_TRIALS = 2
# `spread` chooses from this many, and compares a few at a time: nearly as even as comparing all, and linear.
_MAX_SPREAD_POOL, _SPREAD_WINDOW = 400, 24
_FIRST_LOOK, _SECOND_LOOK, _PROBE, _FIRST_RACE_ROUND = range(4)


def trials_for(candidates: int) -> int:
    return min(max(BASE_TRIALS, int(candidates * _TRIALS_PER_CANDIDATE)), candidates * _MAX_TRIALS_EACH)


def screening_samples(candidates: int) -> int:
    return candidates + int(candidates * _SECOND_LOOK_SHARE) + candidates // _REFERENCE_EVERY


def spread(session: Session, candidates: Sequence[Candidate], count: int) -> list[Candidate]:
    """`count` candidates that between them cover each pair of factor values as evenly as possible."""
    pool = session.random.sample(candidates, min(len(candidates), max(count, _MAX_SPREAD_POOL)))
    if count >= len(pool):
        return pool
    traits = [list(combinations(enumerate((*one.factors, *one.derived_factors)), 2)) for one in pool]
    covered: Counter[object] = Counter()
    waiting = list(range(len(pool)))
    chosen = []
    for _ in range(count):
        best = min(waiting[:_SPREAD_WINDOW], key=lambda index: sum(covered[trait] for trait in traits[index]))
        waiting.remove(best)
        waiting = waiting[_SPREAD_WINDOW - 1 :] + waiting[: _SPREAD_WINDOW - 1]
        covered.update(traits[best])
        chosen.append(pool[best])
    return chosen


class Race:
    """`reference` is the candidate that is repeated while screening. Nothing is taken from `reserve`.

    Nor is anything taken from `cut_off`, but the rounds are planned as if it could be. After a failure, whose cost
    no forecast holds, it can.
    """

    def __init__(
        self,
        session: Session,
        size: SampleSize,
        candidates: Sequence[Candidate],
        *,
        baseline: str,
        reference: str,
        reserve: Budget,
        cut_off: Budget = NOTHING,
    ) -> None:
        self._session = session
        self._size = size
        self._candidates = candidates
        self._baseline = next(candidate for candidate in candidates if candidate.key == baseline)
        self._reference = reference
        self._reserve, self._cut_off = reserve, cut_off
        self._ranker = Ranker(candidates, session.weights)
        self._ops = list(session.weights)
        self._writing_ops = [op for op in self._ops if session.model.written_bytes(size.request("", TYPICAL, op))]
        self._screening_ops = [op for op in self._ops if op not in self._writing_ops]

    def run(self, most_trials: int | None = None) -> None:
        session = self._session
        if self._screening_ops and not self._trials_made():
            self._screen()
        affordable = session.costs.of_trial(self._size).times_in(session.left - self._reserve)
        trials = int(min(max(0, affordable) + self._trials_made(), most_trials or trials_for(len(self._candidates))))
        session.begin("Racing", max(0, trials - self._trials_made()) * len(self._ops))
        if self._writing_ops and not session.taken("race"):
            self._probe(int(trials * (_PROBE_SHARE if self._screening_ops else _UNSCREENED_PROBE_SHARE)))
        self._race(trials - self._trials_made())
        session.end()

    def _trials_made(self) -> int:
        """In probing and racing."""
        probes = {s.request.key for s in self._session.taken("screen") if s.request.op in self._writing_ops}
        return len(probes) + len({(s.request.round, s.request.key) for s in self._session.taken("race")})

    def _rank(self) -> Ranking:
        return self._ranker.rank(self._session.samples)

    def _round(self, stage: str, number: int, entrants: Sequence[Candidate], ops: Sequence[str], keep: Budget) -> None:
        """In shuffled order. A round that was interrupted is only filled up."""
        session = self._session
        keep = keep if session.failed else keep.at_least(self._cut_off)
        done = {s.request.key for s in session.taken(stage) if s.request.round == number}
        shuffled = [one for one in session.random.sample(entrants, len(entrants)) if one.key not in done]
        for position, candidate in enumerate(shuffled[: max(0, len(entrants) - len(done))]):
            if stage == "screen" and position % _REFERENCE_EVERY == 0 and len(entrants) > _REFERENCE_EVERY:
                session.trial([self._size.request(stage, self._reference, ops[0], number)], keep)
            session.trial([self._size.request(stage, candidate.key, op, number) for op in ops], keep)

    def _screen(self) -> None:
        """These ops cost no wear: try everything that time allows, and the promising part twice."""
        session, ops = self._session, self._screening_ops
        seconds = max(0.0, (session.left - self._reserve + spent_on(session.taken("screen"))).seconds)
        keep = self._reserve + Budget(seconds * (1 - _SCREEN_TIME_SHARE), 0)
        each = sum(session.costs.of_request(self._size.request("screen", TYPICAL, op)).seconds for op in ops)
        affordable = Budget(each * (1 + _SECOND_LOOK_SHARE), 0).times_in(Budget(seconds * _SCREEN_TIME_SHARE, 0))
        count = int(min(len(self._candidates), affordable))
        session.begin("Screening", screening_samples(count) * len(ops))
        self._round("screen", _FIRST_LOOK, spread(session, self._candidates, count), ops, keep)
        promising = self._rank().ranked(_OPTIMISM)[: int(count * _SECOND_LOOK_SHARE)]
        self._round("screen", _SECOND_LOOK, promising, ops, keep)

    def _probe(self, count: int) -> None:
        """Write with candidates from all over, except where screening has ruled them out: some only win on writes."""
        ranking = self._rank()
        ranked = ranking.ranked()
        hopeful = [c for c in ranked if c != self._baseline and not ranking.clearly_slower(c.key, ranked[0].key)]
        chosen = [self._baseline, *spread(self._session, hopeful, count - 1)] if count > 1 else []
        self._round("screen", _PROBE, chosen, self._writing_ops, self._reserve)

    def _race(self, trials: int) -> None:
        number = max((s.request.round + 1 for s in self._session.taken("race")), default=_FIRST_RACE_ROUND)
        smallest = _MIN_ROUND_TRIALS * max(1, trials // _TRIALS_PER_MIN_ROUND)
        while trials > 0:
            entrants = self._survivors(min(trials, max(smallest, round(trials * _ROUND_SHARE))))
            if not entrants or (len(entrants) == 1 and number - _FIRST_RACE_ROUND >= _MIN_ROUNDS):
                return
            self._round("race", number, entrants, self._ops, self._reserve)
            trials, number = trials - len(entrants), number + 1

    def _survivors(self, count: int) -> list[Candidate]:
        """The most promising, without clear losers. Anyone may come back when new samples change the estimates.

        None once more samples cannot change the answer.
        """
        ranking = self._rank()
        hopeful = ranking.ranked(_OPTIMISM)
        if not hopeful:
            return []
        leader = ranking.ranked()[0]
        if ranking.counts[ranking.rows[leader.key]] >= _MIN_ROUNDS and ranking.is_settled(leader.key, _OPTIMISM):
            return []
        survivors = [leader] + [c for c in hopeful if c != leader and not ranking.clearly_slower(c.key, leader.key)]
        if survivors == [self._baseline]:
            survivors += [c for c in hopeful if c != leader][:1]
        if count > _MIN_ROUND_TRIALS:
            groups = sorted(self._baseline.groups)
            favourites = [next((c for c in hopeful if group in c.groups), leader) for group in groups]
            survivors = [c for c in favourites if ranking.counts[ranking.rows[c.key]] < _ALTERNATIVE_TRIALS] + survivors
        return list(dict.fromkeys(survivors))[:count]
