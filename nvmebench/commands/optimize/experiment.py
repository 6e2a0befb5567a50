"""`optimize` as an experiment: its samples are launches of the job."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from nvmebench.change import Change
from nvmebench.commands.optimize.candidates import Candidates
from nvmebench.commands.optimize.conclusion import conclude
from nvmebench.commands.optimize.plan import BASELINE, OptimizePlan, OptimizeResult
from nvmebench.commands.optimize.search import Search
from nvmebench.errors import InputError
from nvmebench.jobs.launcher import Command, CommandSampler, Launched, identity
from nvmebench.jobs.samples import is_launch, tuning_of
from nvmebench.jobs.steps import WARM_UP_STEPS
from nvmebench.observer import Observer
from nvmebench.runs.conclusion import Conclusion, Decision
from nvmebench.runs.experiment import Experiment
from nvmebench.runs.folder import SAMPLES, Run
from nvmebench.runs.journal import Journal
from nvmebench.search.budget import UNLIMITED, Budget
from nvmebench.search.candidates import Candidate
from nvmebench.search.costs import CostModel
from nvmebench.search.samples import Request, Sample
from nvmebench.search.session import Session
from nvmebench.workers.context import RunContext
from nvmebench.zero.traffic import launch_bytes

if TYPE_CHECKING:
    from nvmebench.runs.report import Report


class _LaunchCosts(CostModel):
    def __init__(self, experiment: "Optimize") -> None:
        self._experiment = experiment

    def written_bytes(self, request: Request) -> int:
        candidates, tuning = self._experiment.job_candidates, self._experiment.named.get(request.key)
        candidate = candidates.of(tuning) if tuning else candidates.baseline
        return launch_bytes(candidate.launched.job, WARM_UP_STEPS + candidates.plan.steps)


class _Sampler(CommandSampler):
    def __init__(self, experiment: "Optimize", command: Command, left_bytes: float) -> None:
        super().__init__(command, experiment.named, left_bytes)
        self._candidates = experiment.job_candidates

    def known_identity(self, key: str) -> Mapping[str, str]:
        return identity(self._candidates.seen.config, self._candidates.seen.model, self._candidates.plan.ranks)

    def launch(self, key: str, left: Budget) -> Launched:
        """The user's own config may take all that the machine has."""
        candidate = self._candidates.of(self.tunings[key])
        limit = math.inf if key == BASELINE else self._candidates.plan.ram_bytes
        return replace(self.command.launch(candidate.launch, left, limit), tuning=candidate.change)


class Optimize(Experiment[OptimizePlan, OptimizeResult]):
    kind = "optimize"
    plan_type = OptimizePlan
    copies_best = True

    def __init__(self, plan: OptimizePlan, command: Command | None = None, first: Sample | None = None) -> None:
        """`first` is the baseline's launch that the plan was made from."""
        super().__init__(plan)
        self._command, self._first = command, first
        self._left_bytes = plan.write_budget_bytes or math.inf
        self.named: dict[str, Change] = {}

    @cached_property
    def job_candidates(self) -> Candidates:
        return Candidates(self.plan)

    def candidates(self, samples: Sequence[Sample]) -> list[Candidate]:
        return [Candidate(key) for key in dict.fromkeys([BASELINE, *(sample.request.key for sample in samples)])]

    def cost_model(self) -> CostModel:
        return _LaunchCosts(self)

    def default_budget(self) -> Budget:
        """The number of launches bounds it."""
        return UNLIMITED

    def import_samples(self, context: RunContext, journal: Journal, observer: Observer) -> None:
        if self._first:
            journal.append(self._first)
        if not journal.samples:
            raise InputError(f"{journal.folder / SAMPLES} has lost its first launch. Start a new run.")
        self.named.update({sample.request.key: tuning_of(sample) for sample in journal.samples})
        self._left_bytes -= sum(sample.written_bytes for sample in journal.samples)

    def sampler(self, context: RunContext, observer: Observer) -> _Sampler:
        assert self._command
        return _Sampler(self, self._command, self._left_bytes)

    def search(self, session: Session) -> None:
        Search(self.job_candidates, session, self.named).run()

    def could_have_taken(self, sample: Sample) -> bool:
        return bool(self.plan.seen) and is_launch(sample)

    def result(self, run: Run[OptimizePlan], decision: Decision) -> OptimizeResult:
        if not any(sample.request.key == BASELINE and not sample.error for sample in run.samples):
            return OptimizeResult(**vars(decision.result), aio=None, changes={})
        return conclude(self.job_candidates, run.samples, decision)

    def report(self, conclusion: Conclusion[OptimizePlan, OptimizeResult]) -> "Report":
        from nvmebench.commands.optimize.report import report

        return report(conclusion)
