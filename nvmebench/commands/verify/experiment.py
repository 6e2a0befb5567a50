"""Comparing two configs on real steps, in alternating fresh processes."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from statistics import median
from typing import TYPE_CHECKING

from nvmebench.commands.verify.plan import MIN_PAIRS, NEW, OLD, Compared, SideResult, StepResult, VerifyPlan
from nvmebench.commands.verify.sampler import StepCosts, StepSampler
from nvmebench.findings import Finding
from nvmebench.jobs.losses import LOSS_TOLERANCE, LOSSES, divergence, losses_agree, obstacle_to_comparing
from nvmebench.jobs.samples import PEAK_RAM
from nvmebench.jobs.steps import WARM_UP_STEPS
from nvmebench.observer import Observer
from nvmebench.runs.conclusion import Conclusion, Decision
from nvmebench.runs.experiment import Experiment
from nvmebench.runs.folder import Run
from nvmebench.search.budget import UNLIMITED, Budget
from nvmebench.search.candidates import Candidate
from nvmebench.search.comparison import Comparison
from nvmebench.search.confirm import Pairing, compare
from nvmebench.search.samples import Sample, SampleSize
from nvmebench.search.session import Session
from nvmebench.units import counted, format_size
from nvmebench.workers.context import RunContext

if TYPE_CHECKING:
    from nvmebench.runs.report import Report

_IO_BOUND_SHARE = 0.25


class Comparing(Experiment[Compared, StepResult]):
    """What the synthetic job and the user's own have in common."""

    loss_tolerance = LOSS_TOLERANCE

    @property
    def _size(self) -> SampleSize:
        return SampleSize(repeats={"step": self.plan.steps})

    def candidates(self, samples: Sequence[Sample]) -> list[Candidate]:
        return [Candidate(OLD), Candidate(NEW)]

    def default_budget(self) -> Budget:
        """The numbers of pairs and steps bound it."""
        return UNLIMITED

    @abstractmethod
    def job(self, samples: Sequence[Sample]) -> tuple[int, str]:
        """Its parameters, and the device."""

    def search(self, session: Session) -> None:
        pairing = Pairing(
            self._size, min_pairs=MIN_PAIRS, max_pairs=self.plan.pairs, fresh_processes=True, label="Training"
        )
        compare(session, pairing, OLD, NEW)

    def _side(self, key: str, own: Sequence[Sample], pairs: Comparison | None) -> SideResult | None:
        if not own:
            return None
        side, peaks = self.plan.sides[key], [peak for sample in own for peak in sample.series.get(PEAK_RAM, ())]
        return SideResult(
            side.name,
            tuple(sample.seconds for sample in own),
            median(share for sample in own for share in sample.series["io_shares"]),
            own[0].series.get(LOSSES, ()),
            side.env,
            int(max(peaks)) if peaks else None,
            pairs.step_seconds()[key] if pairs else median(sample.seconds for sample in own),
        )

    def result(self, run: Run[Compared], decision: Decision) -> StepResult:
        result, confirmation = decision.result, decision.confirmation
        samples = [
            one for one in (confirmation.samples if confirmation else run.samples) if one.series.get("io_shares")
        ]
        of_side = {key: [sample for sample in samples if sample.request.key == key] for key in (NEW, OLD)}
        new, old = (self._side(key, own, confirmation) for key, own in of_side.items())
        agree, findings = None, result.findings
        if new and old:
            agree = losses_agree(of_side[OLD], of_side[NEW], self.loss_tolerance)
            findings += () if agree else (self._why_no_agreement(of_side[NEW], of_side[OLD]),)
            findings += tuple(self._findings(new, old, confirmation))
        verdict, key = "slower" if result.gain and result.gain.inverse.improved else result.verdict, result.key
        if new and old and not agree:
            verdict, key = "inconclusive", OLD
        parameters, device = self.job(samples)
        return StepResult(
            **{**vars(result), "kind": "verify", "verdict": verdict, "key": key, "findings": findings},
            config=new,
            against=old,
            losses_agree=agree,
            parameters=parameters,
            device=device,
        )

    def _why_no_agreement(self, new: Sequence[Sample], old: Sequence[Sample]) -> Finding:
        sides = self.plan.sides
        seen = "The losses differ, so the two configs do not compute the same thing."
        fix = "Compare their precision, batch sizes and optimizer, and run `nvmebench check` on both."
        return (
            obstacle_to_comparing(old, sides[OLD].name, self.loss_tolerance)
            or divergence(new, sides[NEW].name)
            or Finding("error", "losses", seen, fix, code="losses-differ")
        )

    def _findings(self, new: SideResult, old: SideResult, pairs: Comparison | None) -> Iterator[Finding]:
        if max(new.io_share, old.io_share) < _IO_BOUND_SHARE:
            seen = f"I/O is not the bottleneck: steps wait for it {new.io_share:.0%} of the time."
            yield Finding("note", "I/O share", seen, "No aio setting can save more than that.", code="not-io-bound")
        if pairs and pairs.pairs < self.plan.pairs:
            seen = f"The budgets paid for {pairs.pairs} of the {self.plan.pairs} pairs."
            yield Finding(
                "note", "pairs", seen, "For a narrower interval, start a new run with larger ones.", code="few-pairs"
            )
        elif pairs and pairs.gain.inconclusive:
            yield Finding(
                "note", "gain", "A gain of 10% is still possible.", "Raise --pairs.", code="gain-inconclusive"
            )

    def report(self, conclusion: Conclusion[Compared, StepResult]) -> "Report":
        from nvmebench.commands.verify.report import report

        return report(conclusion)


class Verify(Comparing[VerifyPlan]):
    kind = "verify"
    plan_type = VerifyPlan
    # Its inputs and weights are fixed.
    loss_tolerance = 1e-3

    def __init__(self, plan: VerifyPlan, timeout_seconds: float | None = None) -> None:
        super().__init__(plan)
        self._timeout_seconds = timeout_seconds

    def cost_model(self) -> StepCosts:
        return StepCosts(self.plan)

    def describe(self, context: RunContext) -> str:
        plan, model = self.plan, self.plan.synthetic.model
        each_pair = sum(self.cost_model().written_bytes(self._size.request("", key, "step")) for key in plan.sides)
        written = min(each_pair * plan.pairs, plan.write_budget_bytes or math.inf)
        return (
            f"Training {model.parameters / 1e6:.0f}M parameters in {len(model.shapes)} layers on the "
            f"{plan.device.upper()}: {plan.pairs} pairs of processes, {WARM_UP_STEPS} warm-up and "
            f"{counted(plan.steps, 'timed step')} each, writing at most {format_size(written)}."
        )

    def sampler(self, context: RunContext, observer: Observer) -> StepSampler:
        return StepSampler(self.plan, context, observer, self._timeout_seconds)

    def job(self, samples: Sequence[Sample]) -> tuple[int, str]:
        return self.plan.synthetic.model.parameters, self.plan.device
