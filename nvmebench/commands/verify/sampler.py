"""Timing one side's steps in fresh processes."""

import time
import uuid
from statistics import median

from nvmebench.commands.verify.launching import Launcher
from nvmebench.commands.verify.messages import Step, Stepped
from nvmebench.commands.verify.plan import VerifyPlan
from nvmebench.jobs.losses import with_results
from nvmebench.jobs.steps import WARM_UP_STEPS
from nvmebench.observer import Observer
from nvmebench.search.costs import CostModel
from nvmebench.search.samples import Request, Sample
from nvmebench.search.session import Sampler
from nvmebench.units import format_duration
from nvmebench.workers.context import RunContext


class StepCosts(CostModel):
    def __init__(self, plan: VerifyPlan) -> None:
        self._plan = plan

    def written_bytes(self, request: Request) -> int:
        sides = [self._plan.sides[request.key]] if request.key in self._plan.sides else self._plan.sides.values()
        return max(self._plan.launch_bytes(side, WARM_UP_STEPS + request.repeats) for side in sides)


class StepSampler(Sampler):
    """A crash ends the run: with one side missing, there is nothing to compare."""

    def __init__(
        self, plan: VerifyPlan, context: RunContext, observer: Observer, timeout_seconds: float | None
    ) -> None:
        self._costs, self._launcher = StepCosts(plan), Launcher(plan, context, observer, timeout_seconds)
        self._plan, self._observer = plan, observer
        # So that a pair that an interruption split is taken again.
        self._worker = uuid.uuid4().hex[:8]

    def has_compiled(self) -> bool:
        return self._launcher.has_compiled

    def sample(self, request: Request, expected_seconds: float, left_seconds: float) -> Sample:
        began = time.monotonic()
        self._launcher.begin_sample(began + left_seconds)
        with self._launcher.launch(request.key, "training:TrainingService") as pool:
            steps = [self._launcher.ask(pool, Step(), Stepped) for _ in range(WARM_UP_STEPS + request.repeats)]
        # A step takes as long as its slowest rank.
        timed = [max(ranks, key=lambda rank: rank.seconds) for ranks in steps[WARM_UP_STEPS:]]
        sample = Sample(
            request,
            seconds=median(step.seconds for step in timed),
            steps=1,
            spent_seconds=time.monotonic() - began - self._launcher.compile_seconds,
            written_bytes=self._costs.written_bytes(request),
            worker=self._worker,
            series={
                "step_seconds": tuple(step.seconds for step in timed),
                "io_shares": tuple(step.io_seconds / step.seconds for step in timed),
            },
        )
        self._observer.say(pair_progress(sample, self._plan.sides[request.key].name))
        return with_results(sample, [ranks[0].loss for ranks in steps])


def pair_progress(sample: Sample, name: str) -> str:
    request = sample.request
    return f"Pair {request.round + 1} of {request.pairs}, {name}: {format_duration(sample.seconds)} a step."
