"""Choosing the next candidate to launch, by its predictions alone."""

import json
import math
from collections.abc import Iterable, Sequence
from functools import partial

from nvmebench.change import Change
from nvmebench.commands.optimize.candidates import Candidate
from nvmebench.commands.optimize.plan import BASELINE
from nvmebench.commands.optimize.prediction import headroom
from nvmebench.commands.optimize.ranking import GPU_TOLERANCE, TIE, LaunchRanking
from nvmebench.commands.optimize.space import Choice, Space, spaces
from nvmebench.search.stats import WORTHWHILE_RATIO

# Scores are in the log of the time. This is added to that of a candidate that is not predicted to fit.
_UNFIT = 10.0
# A change must be worth something, and so must RAM and wear.
_COST_OF_A_CHANGE, _COST_OF_THE_FOOTPRINT = 0.002, 0.03
# For having all that set a failed candidate apart from those that worked.
_COST_OF_SUSPICION = 0.5
# A candidate could win if it would gain 5% with so many standard deviations of credit.
_OPTIMISM_TO_WIN = 0.7
# If nothing is predicted to fit, the leanest candidate is launched if it would with so many.
_OPTIMISM_TO_FIT = 2
_LEANER_FOOTPRINT = 0.15
_MAX_ROUNDS = 4


def _items(change: Change) -> set[str]:
    values = {**change.changes, "cpus": change.cpus}
    words = {f"{name}={part}" for name, value in change.env.items() for part in value.split(":")}
    return words | {f"{key}={json.dumps(value)}" for key, value in values.items() if value is not None}


class Proposal:
    """`optimism` is the credit, in standard deviations, that an uncertain candidate gets.

    Spaces remember their candidates, so a search that makes many proposals passes the same ones as `among`.
    """

    def __init__(self, ranking: LaunchRanking, optimism: float, among: Sequence[Space] = ()) -> None:
        self._ranking, self._prediction = ranking, ranking.prediction
        self._optimism, self._plan = optimism, ranking.candidates.plan
        leader = ranking.leader([*ranking.usable, *([BASELINE] if ranking.fits(BASELINE) else [])])
        self._leader = ranking.by_key[leader] if leader else None
        bad = {key for key in ranking.by_key if key in ranking.failed or ranking.losses_agree(key) is False}
        proven = {
            item for key, candidate in ranking.by_key.items() if key not in bad for item in _items(candidate.change)
        }
        crashed = (key for key in bad if key not in ranking.out_of_ram)
        self._suspects = [found for key in crashed if (found := _items(ranking.by_key[key].change) - proven)]
        if len(stopped := ranking.out_of_ram) > 1:
            common = set.intersection(*(_items(ranking.by_key[key].change) for key in stopped)) - proven
            self._suspects += [common] if common else []
        # All that were looked at.
        self.scores: dict[Candidate, float] = {}
        self._search(among or spaces(ranking.candidates))

    def excess(self, candidate: Candidate, optimism: float = 0) -> float:
        """Its predicted memory over the limit that it comes nearest to. It may be launched up to 1."""
        plan, prediction = self._plan, self._prediction
        credit_bytes = optimism * prediction.ram_deviation(candidate) if optimism else 0
        return max(
            (prediction.needed_bytes(candidate) - credit_bytes) / plan.ram_bytes,
            headroom(candidate) * prediction.least_ram_bytes(candidate) / plan.machine.ram_bytes,
            prediction.gpu_bytes(candidate) / (GPU_TOLERANCE * plan.gpu_bytes) if plan.gpu_bytes else 0,
        )

    def _optimistic_log_seconds(self, candidate: Candidate, optimism: float) -> float:
        """The log of its predicted step time, less so many standard deviations."""
        deviation = self._prediction.deviation(candidate, self._leader or self._ranking.candidates.baseline)
        return self._prediction.log_seconds(candidate) - optimism * deviation

    def _score_of(self, candidate: Candidate) -> float:
        if (excess := self.excess(candidate)) > 1:
            return _UNFIT * excess
        items = _items(candidate.change)
        suspicion = sum(len(items & suspects) / len(suspects) for suspects in self._suspects)
        relative = self._optimistic_log_seconds(candidate, self._optimism) - self._prediction.log_seconds(
            self._ranking.candidates.baseline
        )
        costs = _COST_OF_A_CHANGE * len(items) + _COST_OF_THE_FOOTPRINT * self._ranking.footprint(candidate)
        return relative + costs + _COST_OF_SUSPICION * suspicion

    def _score(self, space: Space, choice: Choice) -> float:
        candidate = space.candidate_for(choice)
        if candidate is None:
            return math.inf
        if candidate not in self.scores:
            self.scores[candidate] = self._score_of(candidate)
        return self.scores[candidate]

    def _descend(self, space: Space, choice: Choice) -> float:
        score_of = partial(self._score, space)
        for _ in range(_MAX_ROUNDS):
            before, choice = choice, min([choice, *space.sizes(choice)], key=score_of)
            while (better := min([choice, *space.neighbours(choice)], key=score_of)) != choice:
                choice = better
            if choice == before:
                break
        return score_of(choice)

    def _search(self, among: Sequence[Space]) -> None:
        """Every placement without NVMe. If none fits, the one that fits with the fewest bytes on NVMe."""
        best, placements = math.inf, [(space, placement) for space in among for placement in space.placements]
        for space, placement in sorted(placements, key=lambda each: each[1].uses_nvme):
            if best < _UNFIT and placement.uses_nvme:
                return
            usual, lean = space.starting_points(placement)
            score = min(self._score(space, choice) for choice in space.leanest(lean))
            if score < _UNFIT or score == math.inf:
                best = min(best, self._descend(space, usual), self._descend(space, lean))

    def _could_win(self, candidate: Candidate) -> bool:
        leader, ranking = self._leader, self._ranking
        if leader is None or leader.uses_nvme != candidate.uses_nvme:
            return leader is None or leader.uses_nvme
        bar = self._prediction.log_seconds(leader)
        is_leaner = ranking.footprint(candidate) < ranking.footprint(leader) - _LEANER_FOOTPRINT
        could_gain = self._optimistic_log_seconds(candidate, _OPTIMISM_TO_WIN) < bar - math.log(WORTHWHILE_RATIO)
        return could_gain or (is_leaner and self._optimistic_log_seconds(candidate, 0) < bar + TIE)

    def promising(self) -> Iterable[Candidate]:
        """Those that have not been launched, fit and could win, best first."""
        tried = set(self._ranking.by_key.values())
        ranked = sorted(self.scores, key=self.scores.__getitem__)
        fitting = [candidate for candidate in ranked if self.scores[candidate] < _UNFIT]
        if not (fitting or self._leader or self._ranking.out_of_ram):
            fitting = [candidate for candidate in ranked[:1] if self.excess(candidate, _OPTIMISM_TO_FIT) <= 1]
        return (candidate for candidate in fitting if candidate not in tried and self._could_win(candidate))


def is_unbeatable(ranking: LaunchRanking) -> bool:
    """The baseline fits, no other candidate that has run is usable, and none that is left could win."""
    if ranking.usable or not ranking.fits(BASELINE):
        return False
    return not any(Proposal(ranking, 0).promising())
