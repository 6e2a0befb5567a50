"""Launching the few candidates that could win, and confirming the best against the user's config."""

import math
from dataclasses import replace

from nvmebench.change import Change
from nvmebench.commands.optimize.candidates import Candidate, Candidates, summary
from nvmebench.commands.optimize.plan import BASELINE, MAX_LAUNCHES, STAGE
from nvmebench.commands.optimize.proposal import Proposal, is_unbeatable
from nvmebench.commands.optimize.ranking import LaunchRanking
from nvmebench.commands.optimize.space import spaces
from nvmebench.findings import errors_in
from nvmebench.jobs.samples import outcome_of
from nvmebench.search.confirm import Pairing, confirm, pair_allowance
from nvmebench.search.samples import Request, SampleSize
from nvmebench.search.session import DeadEnd, Session
from nvmebench.units import format_size
from nvmebench.zero.checks.resources import capacity_findings
from nvmebench.zero.estimate import Machine
from nvmebench.zero.remedies import SAVING_AT_STAGE_3

_MIN_PAIRS, _USUAL_PAIRS, _MAX_PAIRS = 2, 4, 5
SEARCH_LAUNCHES = MAX_LAUNCHES - 2 * _USUAL_PAIRS
# Its share in RAM is predicted, and the sizes of DeepSpeed's sub-groups and buffers no longer matter.
_LAUNCHES_WITH_OUR_SWAPPER = 4
# Beyond this ratio, either way, three pairs tell the sides apart. Within the second, all that are left may be needed.
_OBVIOUS_RATIO, _CLOSE_RATIO = 2.0, 1.3
# A challenger that is applied for its RAM alone only has to be no slower. Beyond this ratio, three pairs show that.
_NOT_SLOWER_RATIO = 1.15
# The first and the last launches go to the likeliest winner. Those between may also be chosen for what they teach.
_OPTIMISM, _LAST_LAUNCHES = 0.7, 2
_PAIRING = Pairing(SampleSize(), min_pairs=_MIN_PAIRS, fresh_processes=True)


class Search:
    """Adds each candidate to `named` before it is launched."""

    def __init__(self, candidates: Candidates, session: Session, named: dict[str, Change]) -> None:
        self._candidates, self._session, self._named = candidates, session, named
        self._spaces = spaces(candidates)

    @property
    def _ranking(self) -> LaunchRanking:
        return LaunchRanking(self._candidates, self._session.samples)

    @property
    def _launches_left(self) -> int:
        return SEARCH_LAUNCHES - self._candidates.plan.earlier_launches - len(self._session.taken(STAGE))

    def _affords(self, key: str) -> bool:
        session = self._session
        pairs = _USUAL_PAIRS if self._ranking.usable else _MIN_PAIRS
        spare = session.left - pair_allowance(session, _PAIRING, BASELINE).scaled(pairs)
        return session.costs.of_trial(SampleSize(), key, fresh_process=True).times_in(spare) >= 1

    def _launch(self, key: str) -> None:
        session, number = self._session, len(self._session.taken(STAGE))
        session.begin(f"Launch {number + 1}, {key}: {summary(self._candidates.of(self._named[key]))}", 0)
        sample = session.take(Request(STAGE, key, "step", round=number, process=f"{STAGE}-{number}"))
        session.observer.say(f"  {outcome_of(sample)}")

    def _can_run_here(self, candidate: Candidate) -> bool:
        """By the locked memory, the aio slots and the drive's room and sectors."""
        return not errors_in(capacity_findings(candidate.launched.job, Machine.here(), in_scratch=True))

    def _try_next(self, optimism: float) -> bool:
        proposal = Proposal(self._ranking, optimism, self._spaces)
        candidate = next(filter(self._can_run_here, proposal.promising()), None)
        if candidate is None:
            return False
        key = f"candidate {len(self._named)}"
        self._named[key] = candidate.change
        if self._ranking.usable and not self._affords(key):
            return False
        self._launch(key)
        ranking = self._ranking
        if ranking.losses_agree(key) is False and len(ranking.launches[BASELINE]) == 1:
            self._launch(BASELINE)  # Perhaps the job does not repeat its own losses either.
        return True

    def _explore(self) -> None:
        while ((left := self._launches_left) > 0 or not self._ranking.usable) and not self._ranking.obstacle:
            ranking = self._ranking
            is_ours = any(ranking.by_key[key].job.uses_our_swapper for key in ranking.usable)
            is_greedy = left <= _LAST_LAUNCHES or is_ours or not ranking.usable
            is_enough = is_ours and SEARCH_LAUNCHES - left >= _LAUNCHES_WITH_OUR_SWAPPER
            if is_enough or left <= -_USUAL_PAIRS or not self._try_next(0 if is_greedy else _OPTIMISM):
                break

    def _challenger(self) -> str:
        """If the only one has failed in its pairs, the search goes on until there is another."""
        while self._session.taken("confirm") and not self._ranking.usable and self._launches_left > 0:
            if not self._try_next(0):
                break
        ranking, plan = self._ranking, self._candidates.plan
        leader = ranking.leader(ranking.usable)
        if leader or ranking.fits(BASELINE):
            return leader or BASELINE
        proposal = Proposal(ranking, 0, self._spaces)
        least = min(map(ranking.prediction.needed_bytes, proposal.scores), default=math.inf)
        limit = f"{format_size(plan.ram_bytes)} of RAM"
        limit += f" and {format_size(plan.gpu_bytes)} on a GPU" if plan.gpu_bytes else ""
        fixes = ["raise --ram", *(["start afresh, without --keep-layout or a checkpoint"] if plan.keep_layout else [])]
        caution = ""
        if self._candidates.own.stage < 3:
            fixes.append("set zero_optimization.stage to 3, which can offload more")
            caution = f" {SAVING_AT_STAGE_3}"
        elif not plan.machine.nvme_path:
            fixes.append("give --nvme-path")
        seen = f" The leanest is predicted to need {format_size(least)}." if least < math.inf else ""
        advice = f"To go on, {', or '.join(fixes)}.{caution}"
        raise DeadEnd(f"No config was found that runs within {limit}.{seen} {advice}")

    def _pairing(self, challenger: str) -> Pairing:
        """The number of pairs is fixed before the first, so that the interval is a true 95% one."""
        ranking = LaunchRanking(self._candidates, self._session.taken(STAGE))
        ratio = ranking.estimated_ratio(challenger)
        apart = max(ratio, 1 / ratio)
        lost = max((n for n, sample in enumerate(self._session.taken("confirm"), 1) if sample.error), default=0)
        room = max(_MIN_PAIRS, _USUAL_PAIRS + (self._launches_left - lost) // 2)
        is_obvious = apart > _OBVIOUS_RATIO or (ratio > _NOT_SLOWER_RATIO and ranking.is_leaner(challenger, ratio))
        wanted = _USUAL_PAIRS - 1 if is_obvious else _USUAL_PAIRS if apart > _CLOSE_RATIO else _MAX_PAIRS
        pairs = _MIN_PAIRS if challenger == BASELINE else min(room, wanted)
        return replace(_PAIRING, max_pairs=pairs, label=f"Confirming {challenger} in {pairs} pairs of launches")

    def run(self) -> None:
        if not self._session.taken("confirm"):
            self._explore()
        if not self._ranking.obstacle and not is_unbeatable(self._ranking):
            confirm(self._session, BASELINE, self._challenger, self._pairing)
