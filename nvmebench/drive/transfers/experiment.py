"""Reading a run that timed reads and writes: its speeds, its runners-up, and what was clearly slower."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from math import exp

from nvmebench.drive.transfers.plan import T, TransferCosts
from nvmebench.drive.transfers.quality_checks import lagging_ranks
from nvmebench.runs.best import Alternative, Best, Measured
from nvmebench.runs.conclusion import Conclusion, Decision
from nvmebench.runs.experiment import DEFAULT_SECONDS, Experiment
from nvmebench.runs.folder import Run
from nvmebench.search.budget import Budget
from nvmebench.search.candidates import CandidateSet
from nvmebench.search.comparison import Comparison, read_comparison
from nvmebench.search.ranking import Ranking
from nvmebench.search.samples import SEARCH_STAGES, SIDES, Sample, Side, in_stages
from nvmebench.search.stats import WORTHWHILE_RATIO
from nvmebench.settings import DEFAULTS, Setting
from nvmebench.workload import OPS

# The name of the group whose best is confirmed follows this.
ALTERNATIVE_STAGE = "keeping-"
_RUNNERS_UP = 5


class TransferConclusion(Conclusion[T, Best]):
    """With the attributes that release 0.1.0 gave every conclusion."""

    @property
    def field(self) -> CandidateSet:
        return CandidateSet(self.ranking.candidates)

    @property
    def standings(self) -> Ranking:
        return self.ranking

    @property
    def paths(self) -> Comparison | None:
        return None

    @property
    def pages(self) -> Comparison | None:
        return None


class TransferExperiment(Experiment[T, Best]):
    conclusion_type = TransferConclusion

    def aio_of(self, key: str) -> Setting | None:
        """The `aio` values that a key stands for, if it does."""
        return None

    def ranked_as(self, key: str) -> str:
        """The key under which the search's estimates for this one are found."""
        return key

    def cost_model(self) -> TransferCosts:
        return TransferCosts(self.plan.workload, self.plan.ranks)

    def default_budget(self) -> Budget:
        return Budget(DEFAULT_SECONDS, self.plan.limits.write_budget(self.plan.ranks))

    def could_have_taken(self, sample: Sample) -> bool:
        request = sample.request
        return request.op in OPS and request.size_bytes > 0 and not sample.steps

    def pass_bytes(self, samples: Sequence[Sample]) -> int:
        """The size at which the search ran, or will run as far as is known."""
        telling = in_stages(samples, *SEARCH_STAGES) or in_stages(samples, "confirm") or samples[-1:]
        limits = self.plan.limits
        return telling[0].request.size_bytes if telling else limits.io_bytes or limits.largest_bytes

    def result(self, run: Run[T], decision: Decision) -> Best:
        plan, result = self.plan, decision.result
        baseline, challenger, chosen = self._contestants(decision)
        confirmed = in_stages(run.samples, "confirm")
        size_bytes = confirmed[0].request.size_bytes if confirmed else self.pass_bytes(run.samples)
        findings = (*result.findings, *lagging_ranks([s for s in run.samples if not s.error], run.machine.places))
        return Best(
            **{**vars(result), "key": chosen.key, "findings": findings},
            aio=chosen.aio,
            read_bytes_per_second=chosen.read_bytes_per_second,
            write_bytes_per_second=chosen.write_bytes_per_second,
            read_interval=chosen.read_interval,
            write_interval=chosen.write_interval,
            workload={**asdict(plan.workload), "size_bytes": size_bytes, "device": plan.device},
            baseline=baseline,
            challenger=challenger,
            alternatives=self._alternatives(decision.ranking, chosen.key, run.samples),
            slower=self._slower(decision.ranking, chosen.key),
        )

    def _measured(self, key: str, speeds: Mapping[str, float]) -> Measured:
        return Measured(key, self.aio_of(key), speeds.get("read"), speeds.get("write"))

    def _confirmed(self, confirmation: Comparison, side: Side) -> Measured:
        intervals = confirmation.intervals(side)
        measured = self._measured(confirmation.keys[side], confirmation.speeds(side))
        return replace(measured, read_interval=intervals.get("read"), write_interval=intervals.get("write"))

    def _contestants(self, decision: Decision) -> tuple[Measured, Measured | None, Measured]:
        """The baseline, the challenger if there was a confirmation, and the one that is chosen."""
        ranking, confirmation, key = decision.ranking, decision.confirmation, self.plan.baseline
        if confirmation:
            baseline, challenger = (self._confirmed(confirmation, side) for side in SIDES)
            return baseline, challenger, challenger if decision.result.verdict == "improved" else baseline
        baseline = self._measured(key, ranking.speeds(self.ranked_as(key)))
        leader = ranking.leader(ranking.measured())
        # `ranked_as` also keeps an unconfirmed leader from turning GDS on.
        chosen = self._measured(self.ranked_as(leader.key), ranking.speeds(leader.key)) if leader else baseline
        return baseline, None, chosen

    def _alternatives(self, ranking: Ranking, chosen: str, samples: Sequence[Sample]) -> tuple[Alternative, ...]:
        baseline, ranked = self.ranked_as(self.plan.baseline), self.ranked_as(chosen)

        def groups_of(key: str) -> tuple[str, ...]:
            groups = ranking.candidates[ranking.rows[key]].groups if key in ranking.rows else ()
            return tuple(sorted(groups, reverse=True))

        # `apply` takes the first that fits, so each group's choice precedes the runners-up.
        keys = [ranked if g in groups_of(ranked) else ranking.best_in(g, baseline) for g in groups_of(baseline)]
        keys += [candidate.key for candidate in ranking.measured() if candidate.key != chosen][:_RUNNERS_UP]
        stages = dict.fromkeys(one.request.stage for one in samples if one.request.stage.startswith(ALTERNATIVE_STAGE))
        confirmed = filter(None, (read_comparison(samples, stage, self.plan.workload.weights) for stage in stages))
        gains = {comparison.keys["challenger"]: comparison.gain for comparison in confirmed}
        has_baseline = bool(ranking.speeds(baseline))
        return tuple(
            Alternative(
                **vars(self._measured(key, ranking.speeds(key))),
                estimated_ratio=exp(ranking.score(baseline) - ranking.score(key)) if has_baseline else None,
                keeps=groups_of(key),
                gain=gains.get(key),
            )
            for key in dict.fromkeys(keys)
        )

    def _slower(self, ranking: Ranking, chosen: str) -> tuple[str, ...]:
        reference = CandidateSet(ranking.candidates).measured_as.get(self.ranked_as(chosen))
        return tuple(
            key
            for one in ranking.candidates
            if reference and ranking.speeds(one.key) and ranking.clearly_slower(one.key, reference, WORTHWHILE_RATIO)
            for key in sorted((one.key, *one.equivalents), key=lambda key: self.aio_of(key) or DEFAULTS)
        )
