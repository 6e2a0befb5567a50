"""The verdict of a run of `optimize`, from its plan and its launches."""

from collections.abc import Iterator
from dataclasses import asdict, replace

from nvmebench.change import Change
from nvmebench.commands.best import KeptLayout
from nvmebench.commands.optimize.candidates import Candidates
from nvmebench.commands.optimize.plan import BASELINE, JobFigures, OptimizePlan, OptimizeResult
from nvmebench.commands.optimize.prediction import least_bytes_of
from nvmebench.commands.optimize.proposal import is_unbeatable
from nvmebench.commands.optimize.ranking import LaunchRanking
from nvmebench.findings import Finding
from nvmebench.jobs.samples import phases_of
from nvmebench.runs.best import Verdict
from nvmebench.runs.run import Conclusion, Run, decide
from nvmebench.runtime.repairs import without_mark
from nvmebench.search.comparison import Comparison
from nvmebench.search.samples import median_sample
from nvmebench.search.stats import WORTHWHILE_RATIO, Gain
from nvmebench.units import SECONDS_PER_DAY, format_size
from nvmebench.zero.checkpoints import checkpoint_findings
from nvmebench.zero.checks.resources import persistence_findings


def _figures(ranking: LaunchRanking, key: str, confirmation: Comparison | None) -> JobFigures:
    launches = [one for one in (confirmation.samples if confirmation else ()) if one.request.key == key]
    middle = median_sample(launches or ranking.launches[key])
    phases = phases_of(middle)
    written = sum(phase.written_bytes for phase in phases.values())
    return JobFigures(
        key=key,
        launches=len(launches or ranking.launches[key]),
        step_seconds=middle.seconds,
        mean_step_seconds=confirmation.step_seconds()[key] if confirmation and launches else middle.seconds,
        peak_ram_bytes=ranking.peak(key),
        peak_gpu_bytes=ranking.gpu_peak(key) or None,
        read_bytes_per_step=sum(phase.read_bytes for phase in phases.values()),
        written_bytes_per_step=written,
        written_bytes_per_day=written / middle.seconds * SECONDS_PER_DAY,
        phases=phases,
    )


def _choose(ranking: LaunchRanking, challenger: str | None, gain: Gain | None) -> tuple[Verdict, str]:
    if ranking.obstacle:
        return "inconclusive", BASELINE
    is_usable = challenger is not None and challenger in ranking.usable
    if challenger and is_usable:
        ratio = gain.ratio if gain else ranking.estimated_ratio(challenger)
        if gain and gain.improved:
            return "improved", challenger
        if ranking.is_leaner(challenger, ratio) or (not gain and ratio >= WORTHWHILE_RATIO):
            return "leaner" if gain else "unconfirmed", challenger
    if not gain and not is_unbeatable(ranking):
        return "unconfirmed", BASELINE
    return "leaner" if ranking.candidates.profiled.repairs.changes and ranking.fits(BASELINE) else "no-gain", BASELINE


def _alternative(ranking: LaunchRanking, chosen: str) -> KeptLayout | None:
    candidates = ranking.candidates
    if candidates.keeps_layout(ranking.by_key[chosen].job):
        return None
    keeping = (key for key in ranking.usable if candidates.keeps_layout(ranking.by_key[key].job))
    ratios = {key: ranking.estimated_ratio(key) for key in keeping}
    worthwhile = [key for key, ratio in ratios.items() if ratio >= WORTHWHILE_RATIO or ranking.is_leaner(key, ratio)]
    if (
        candidates.profiled.repairs.changes
        and candidates.keeps_layout(candidates.baseline.job)
        and ranking.fits(BASELINE)
    ):
        worthwhile = worthwhile or [BASELINE]
    key = ranking.leader(worthwhile)
    if key is None:
        return None
    figures = _figures(ranking, key, None)
    return KeptLayout(
        **asdict(ranking.by_key[key].change),
        estimated_ratio=ratios.get(key, 1.0),
        step_seconds=figures.step_seconds,
        peak_ram_bytes=figures.peak_ram_bytes,
    )


def _advice(ranking: LaunchRanking, chosen: str, after: JobFigures) -> Iterator[Finding]:
    """What would help, but changes what the job computes."""
    layout = ranking.by_key[chosen].job.layout
    if layout.element_bytes == 4:
        seen = "The job runs in fp32. bf16 would halve its parameters' and gradients' bytes, but changes the numerics."
        yield Finding("note", "precision", seen, code="precision-would-help")
    optimizer = after.phases["optimizer"].seconds / after.step_seconds
    if optimizer > 1 / 3:
        seen = (
            f"The optimizer still takes {optimizer:.0%} of a step. More gradient_accumulation_steps or a larger "
            "micro-batch would spread that over more samples, but change the training, so they were left alone."
        )
        yield Finding("note", "batch", seen, code="batch-would-help")


def _varying_peak(ranking: LaunchRanking, key: str) -> Iterator[Finding]:
    peaks, limit = (
        list(map(least_bytes_of, ranking.launches[key])),
        ranking.candidates.plan.ram_bytes,
    )
    if max(peaks) <= limit < 2 * max(peaks) - min(peaks):
        seen = (
            f"The peak was from {format_size(min(peaks))} to {format_size(max(peaks))} in {len(peaks)} launches, so "
            f"another may pass the limit of {format_size(limit)}."
        )
        yield Finding(
            "warning", "RAM", seen, "If that is a hard limit, optimize with a lower --ram.", code="ram-varies"
        )


def _findings(ranking: LaunchRanking, chosen: str, challenger: str | None, gain: Gain | None) -> Iterator[Finding]:
    candidates, candidate = ranking.candidates, ranking.by_key[chosen]
    for key in ranking.by_key:
        if ranking.losses_agree(key) is False:
            seen = f"The losses of {key} differ from your config's by more than rounding, so it was left out."
            yield Finding("warning", "losses", seen, code="losses-differ")
    if ranking.obstacle:
        yield ranking.obstacle
    if gain and gain.inconclusive and challenger != BASELINE:
        yield Finding("note", "gain", "A gain of 10% is still possible.", "Raise --steps.", code="gain-inconclusive")
    if candidates.profiled.whole:
        seen = f"The whole model is predicted to peak at {format_size(ranking.ram_bytes(chosen))} of RAM."
        yield Finding("note", "RAM", seen, "That was not measured.", code="ram-predicted")
    else:
        yield from _varying_peak(ranking, chosen)
    yield from persistence_findings(candidate.job, candidates.machine)
    if candidates.spoils_checkpoints(candidate):
        yield from checkpoint_findings(replace(candidate.job, config=without_mark(dict(candidate.job.config))))


def conclude(run: Run[OptimizePlan]) -> Conclusion[OptimizePlan, OptimizeResult]:
    decision, samples = decide(run), run.samples
    if not any(sample.request.key == BASELINE and not sample.error for sample in samples):
        return decision.with_best(OptimizeResult(**vars(decision.best), aio=None, changes={}))
    candidates = Candidates(run.plan)
    plan, ranking, confirmation = candidates.plan, LaunchRanking(candidates, samples), decision.confirmation
    gain = confirmation.gain if confirmation else None
    challenger = confirmation.keys["challenger"] if confirmation else ranking.leader(ranking.usable)
    verdict, key = _choose(ranking, challenger, gain)
    candidate, figures, alternative = (
        ranking.by_key[key],
        _figures(ranking, key, confirmation),
        None if ranking.obstacle else _alternative(ranking, key),
    )
    tuning = Change() if ranking.obstacle else candidate.change
    # A candidate that fails is part of the search, and no cause for alarm.
    common = [replace(one, severity="note") if one.code == "setting-failed" else one for one in decision.best.findings]
    findings = (*common, *_findings(ranking, key, challenger, gain), *_advice(ranking, key, figures))
    keys = {**tuning.changes, **(alternative.changes if alternative else {})}
    best = OptimizeResult(
        **{**vars(decision.best), "verdict": verdict, "key": key, "findings": findings},
        aio=candidate.job.aio,
        read_bytes_per_second=None if plan.drive.may_be_a_burst else plan.drive.read_bytes_per_second,
        write_bytes_per_second=None if plan.drive.may_be_a_burst else plan.drive.write_bytes_per_second,
        workload=plan.drive.workload,
        changes=tuning.changes,
        env=tuning.env,
        cpus=tuning.cpus,
        step_seconds=figures.step_seconds,
        peak_ram_bytes=figures.peak_ram_bytes,
        stage=candidates.own.stage,
        trains=candidate.job.trains,
        has_frozen=candidates.gate.has_frozen,
        stock=plan.options.stock,
        requires_run=candidates.gate.requires_run(candidate.job),
        own_values={name: candidates.own.get(name) for name in keys},
        keeping_layout=alternative,
        before=_figures(ranking, BASELINE, confirmation),
        after=_figures(ranking, challenger, confirmation) if challenger and challenger != BASELINE else None,
        reasons=candidates.reasons_for(candidate),
        losses_agree=ranking.losses_agree(challenger) if challenger else None,
        launches=plan.earlier_launches + len(samples),
        ram_limit_bytes=plan.ram_bytes,
    )
    return decision.with_best(best)
