"""Comparing two configs on real steps, in alternating fresh processes."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from statistics import median
from typing import TYPE_CHECKING

from nvmebench.experiments.profile.launch_samples import PEAK_RAM, UNREPEATABLE_LOSSES
from nvmebench.experiments.profile.steps import WARM_UP_STEPS
from nvmebench.experiments.steps.plan import MIN_PAIRS, NEW, OLD, Compared, SideResult, StepResult, VerifyPlan
from nvmebench.experiments.steps.sampler import StepCosts, StepSampler
from nvmebench.findings import Finding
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
    from nvmebench.experiments.steps.report import VerifyReport

_IO_BOUND_SHARE = 0.25
_LOSS_TOLERANCE = 1e-3


class Comparing(Experiment[Compared, StepResult]):
    """What the synthetic job and the user's own have in common."""

    @property
    def _size(self) -> SampleSize:
        return SampleSize(repeats={"step": self.plan.steps})

    def candidates(self, samples: Sequence[Sample]) -> list[Candidate]:
        return [Candidate(OLD), Candidate(NEW)]

    def default_budget(self) -> Budget:
        """The numbers of pairs and steps bound it."""
        return UNLIMITED

    @abstractmethod
    def losses_agree(self, new: Sequence[Sample], old: Sequence[Sample]) -> bool | None: ...

    @abstractmethod
    def job(self, samples: Sequence[Sample]) -> tuple[int, str]:
        """Its parameters, and the device."""

    def search(self, session: Session) -> None:
        pairing = Pairing(
            self._size, min_pairs=MIN_PAIRS, max_pairs=self.plan.pairs, fresh_processes=True, label="Training"
        )
        compare(session, pairing, OLD, NEW)

    def _side(self, key: str, own: Sequence[Sample]) -> SideResult | None:
        if not own:
            return None
        side, peaks = self.plan.sides[key], [peak for sample in own for peak in sample.series.get(PEAK_RAM, ())]
        return SideResult(
            side.name,
            tuple(sample.seconds for sample in own),
            median(share for sample in own for share in sample.series["io_shares"]),
            own[0].series.get("losses", ()),
            side.env,
            int(max(peaks)) if peaks else None,
        )

    def result(self, run: Run[Compared], decision: Decision) -> StepResult:
        result, confirmation = decision.result, decision.confirmation
        samples = [
            one for one in (confirmation.samples if confirmation else run.samples) if one.series.get("io_shares")
        ]
        of_side = {key: [sample for sample in samples if sample.request.key == key] for key in (NEW, OLD)}
        new, old = (self._side(key, own) for key, own in of_side.items())
        agree, findings = None, result.findings
        if new and old:
            agree = self.losses_agree(of_side[NEW], of_side[OLD])
            findings += tuple(self._findings(new, old, agree, confirmation))
        verdict = "slower" if result.gain and result.gain.inverse.improved else result.verdict
        parameters, device = self.job(samples)
        return StepResult(
            **{**vars(result), "kind": "verify", "verdict": verdict, "findings": findings},
            config=new,
            against=old,
            losses_agree=agree,
            parameters=parameters,
            device=device,
        )

    def _findings(
        self, new: SideResult, old: SideResult, agree: bool | None, pairs: Comparison | None
    ) -> Iterator[Finding]:
        if agree is None:
            yield UNREPEATABLE_LOSSES
        elif not agree:
            seen = "The losses differ, so the two configs do not compute the same thing."
            yield Finding(
                "warning", "losses", seen, "Compare their precision and optimizer settings.", code="losses-differ"
            )
        if max(new.io_share, old.io_share) < _IO_BOUND_SHARE:
            seen = f"I/O is not the bottleneck: steps wait for it {new.io_share:.0%} of the time."
            yield Finding("note", "I/O share", seen, "No aio setting can save more than that.", code="not-io-bound")
        if pairs and pairs.pairs < self.plan.pairs:
            seen = f"The budgets paid for {pairs.pairs} of the {self.plan.pairs} pairs."
            yield Finding("note", "pairs", seen, "Raise them for a narrower interval.", code="few-pairs")
        elif pairs and pairs.gain.inconclusive:
            yield Finding(
                "note", "gain", "A gain of 10% is still possible.", "Raise --pairs.", code="gain-inconclusive"
            )

    def report(self, conclusion: Conclusion[Compared, StepResult]) -> "VerifyReport[Compared]":
        from nvmebench.experiments.steps.report import VerifyReport

        return VerifyReport(conclusion)


class Verify(Comparing[VerifyPlan]):
    kind = "verify"
    plan_type = VerifyPlan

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
        return StepSampler(self.plan, context, observer)

    def losses_agree(self, new: Sequence[Sample], old: Sequence[Sample]) -> bool:
        pairs = zip(*(side[0].series.get("losses", ()) for side in (new, old)), strict=False)
        return all(math.isclose(*pair, rel_tol=_LOSS_TOLERANCE) for pair in pairs)

    def job(self, samples: Sequence[Sample]) -> tuple[int, str]:
        return self.plan.synthetic.model.parameters, self.plan.device
