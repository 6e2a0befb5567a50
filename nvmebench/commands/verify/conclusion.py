"""The verdict of a run that compared the steps of two configs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from nvmebench.commands.verify.plan import NEW, OLD, CommandVerifyPlan, SideResult, StepResult, VerifyPlan
from nvmebench.findings import Finding
from nvmebench.jobs.samples import divergence, losses_agree, obstacle_to_comparing
from nvmebench.runs.run import Conclusion, Run, decide
from nvmebench.search.comparison import Comparison
from nvmebench.search.samples import Sample

_IO_BOUND_SHARE = 0.25


def _of_side(samples: Sequence[Sample], key: str) -> list[Sample]:
    return [sample for sample in samples if sample.request.key == key]


def _side(
    plan: VerifyPlan | CommandVerifyPlan, key: str, samples: Sequence[Sample], pairs: Comparison | None
) -> SideResult | None:
    if not (own := _of_side(samples, key)):
        return None
    return SideResult(
        plan.sides[key].name,
        tuple(sample.seconds for sample in own),
        median(share for sample in own for share in sample.series.io_shares),
        own[0].series.losses,
        plan.sides[key].env,
        max(sample.peak_ram_bytes for sample in own) or None,
        pairs.step_seconds()[key] if pairs else median(sample.seconds for sample in own),
    )


def _comparable(plan: VerifyPlan | CommandVerifyPlan, samples: Sequence[Sample]) -> list[Sequence[Sample]]:
    """The groups of launches whose losses should be equal.

    The synthetic job may compute other losses after an upgrade of nvmebench, so a resumed run starts a new group.
    """
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.worker].append(sample)
    whole: list[Sequence[Sample]] = [
        group for group in groups.values() if _of_side(group, OLD) and _of_side(group, NEW)
    ]
    return whole if whole and isinstance(plan, VerifyPlan) else [samples]


def _agreement(plan: VerifyPlan | CommandVerifyPlan, samples: Sequence[Sample]) -> tuple[bool | None, list[Finding]]:
    """Whether the sides' losses agree, and why that is not shown if it is not."""
    for group in _comparable(plan, samples):
        old, new = _of_side(group, OLD), _of_side(group, NEW)
        if not (agree := losses_agree(old, new)):
            seen = "The losses differ, so the two configs do not compute the same thing."
            fix = "Compare their precision, batch sizes and optimizer, and run `nvmebench check` on both."
            cause = obstacle_to_comparing(old, plan.sides[OLD].name) or divergence(new, plan.sides[NEW].name)
            return agree, [cause or Finding("error", "losses", seen, fix, code="losses-differ")]
    return True, []


def _notes(
    plan: VerifyPlan | CommandVerifyPlan, new: SideResult, old: SideResult, pairs: Comparison | None
) -> Iterator[Finding]:
    if max(new.io_share, old.io_share) < _IO_BOUND_SHARE:
        seen = f"I/O is not the bottleneck: steps wait for it {new.io_share:.0%} of the time."
        yield Finding("note", "I/O share", seen, "No aio setting can save more than that.", code="not-io-bound")
    if pairs and pairs.pairs < plan.options.pairs:
        seen = f"The budgets paid for {pairs.pairs} of the {plan.options.pairs} pairs."
        yield Finding(
            "note", "pairs", seen, "For a narrower interval, start a new run with larger ones.", code="few-pairs"
        )
    elif pairs and pairs.gain.inconclusive:
        yield Finding("note", "gain", "A gain of 10% is still possible.", "Raise --pairs.", code="gain-inconclusive")


def conclude(run: Run[Any]) -> Conclusion[Any, StepResult]:
    plan, decision = run.plan, decide(run)
    result, pairs = decision.best, decision.confirmation
    samples = [sample for sample in (pairs.samples if pairs else run.samples) if sample.series.io_shares]
    new, old = (_side(plan, key, samples, pairs) for key in (NEW, OLD))
    verdict = "slower" if result.gain and result.gain.inverse.improved else result.verdict
    key, agree, findings = result.key, None, result.findings
    if new and old:
        agree, causes = _agreement(plan, samples)
        findings = (*findings, *causes, *_notes(plan, new, old, pairs))
        if not agree:
            verdict, key = "inconclusive", OLD
    ranks, parameters, device = plan.ranks, 0, "cpu"
    if isinstance(plan, VerifyPlan):
        parameters, device = plan.synthetic.model.parameters, plan.device
    elif samples:  # Only a launch shows these of the user's own job.
        first = samples[0]
        ranks, parameters, device = len(first.rank_steps), first.parameters, "gpu" if first.peak_gpu_bytes else "cpu"
    best = StepResult(
        **{**vars(result), "kind": "verify", "verdict": verdict, "key": key, "findings": findings, "ranks": ranks},
        config=new,
        against=old,
        losses_agree=agree,
        parameters=parameters,
        device=device,
    )
    return decision.with_best(best)
