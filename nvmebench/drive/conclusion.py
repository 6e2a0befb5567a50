"""Reading a run that timed reads and writes: its speeds, its runners-up, and the doubts about them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from math import exp
from statistics import median
from typing import Any

from nvmebench.aio_setting import DEFAULTS, Setting
from nvmebench.drive import finals, huge_pages, sustained
from nvmebench.drive.best import UNLIKE_A_JOB, Alternative, Best, GdsOutcome, Measured
from nvmebench.drive.candidates import candidates_of, groups_of, indistinct_depths
from nvmebench.drive.drive_limit import read_limit, unprobed_findings
from nvmebench.drive.drops import CREDIT_STAGE, READ_BACK_STAGE, drops_in, since_last_drop
from nvmebench.drive.gds_mode import mode_of_run
from nvmebench.drive.lasting import Lasting, read_lasting
from nvmebench.drive.plan import A, AioPlan, T, TransferPlan
from nvmebench.drive.quality import confirmation_findings, counter_findings, lagging_ranks, noise_and_drift
from nvmebench.findings import Finding
from nvmebench.host.limits import HUGE_PAGES_VALUE, HUGE_PAGES_VARIABLE
from nvmebench.runs.best import Result
from nvmebench.runs.run import Conclusion, Run, decide
from nvmebench.search.candidates import Candidate, CandidateSet
from nvmebench.search.comparison import Comparison, read_comparison
from nvmebench.search.ranking import Ranking
from nvmebench.search.samples import SEARCH_STAGES, SIDES, Sample, Side, in_stages
from nvmebench.search.stats import WORTHWHILE_RATIO
from nvmebench.units import format_size

# The name of the group whose best is confirmed follows this.
ALTERNATIVE_STAGE = "keeping-"
_RUNNERS_UP = 5
_RATIO_DIGITS = 4
# After a drop a setting may have one sample in each direction, so only a loss beyond their noise counts.
_CLEARLY_SLOWER_SHARE = 0.75
_GDS_NOT_COMPARED = Finding(
    "warning",
    "GDS",
    "GDS was not compared with the bounce path: its settings failed, or were too slow through libaio.",
    "Run `nvmebench doctor`, or try other settings.",
    code="gds-not-compared",
)


def _aio_of(plan: TransferPlan, key: str) -> Setting | None:
    """The key of a way to save checkpoints stands for no `aio` values."""
    return Setting.from_key(key) if isinstance(plan, AioPlan) else None


def _ranked_as(plan: TransferPlan, key: str) -> str:
    """The key under which the search's estimates for this one are found."""
    setting = _aio_of(plan, key)
    return setting.on_libaio.key if setting else key


def _measured(plan: TransferPlan, key: str, speeds: Mapping[str, float]) -> Measured:
    return Measured(key, _aio_of(plan, key), speeds.get("read"), speeds.get("write"))


def _confirmed(plan: TransferPlan, confirmation: Comparison, side: Side) -> Measured:
    intervals = confirmation.intervals(side)
    measured = _measured(plan, confirmation.keys[side], confirmation.speeds(side))
    return replace(measured, read_interval=intervals.get("read"), write_interval=intervals.get("write"))


def _contestants(plan: TransferPlan, decision: Conclusion[Any, Result]) -> tuple[Measured, Measured | None, Measured]:
    """The baseline, the challenger if there was a confirmation, and the one that is chosen."""
    ranking, confirmation, key = decision.ranking, decision.confirmation, plan.baseline
    if confirmation:
        baseline, challenger = (_confirmed(plan, confirmation, side) for side in SIDES)
        return baseline, challenger, challenger if decision.best.verdict == "improved" else baseline
    baseline = _measured(plan, key, ranking.speeds(_ranked_as(plan, key)))
    leader = ranking.leader(ranking.measured())
    # `ranked_as` also keeps an unconfirmed leader from turning GDS on.
    chosen = _measured(plan, _ranked_as(plan, leader.key), ranking.speeds(leader.key)) if leader else baseline
    return baseline, None, chosen


def _alternatives(
    plan: TransferPlan, ranking: Ranking, chosen: str, samples: Sequence[Sample]
) -> tuple[Alternative, ...]:
    baseline, ranked = _ranked_as(plan, plan.baseline), _ranked_as(plan, chosen)
    screened_as = CandidateSet(ranking.candidates).measured_as

    def kept_by(key: str) -> tuple[str, ...]:
        setting, own = _aio_of(plan, key), _aio_of(plan, baseline)
        return groups_of(setting, own) if setting and own else ()

    stages = dict.fromkeys(one.request.stage for one in samples if one.request.stage.startswith(ALTERNATIVE_STAGE))
    compared = {stage: read_comparison(samples, stage, plan.workload.weights) for stage in stages}
    confirmed = {stage.removeprefix(ALTERNATIVE_STAGE): one for stage, one in compared.items() if one}
    gains = {comparison.keys["challenger"]: comparison.gain for comparison in confirmed.values()}

    def choice_of(group: str) -> str:
        # Nothing may have been measured with the values of a choice for GDS on libaio.
        if group in kept_by(ranked) and ranked in (screened_as if ranked == chosen else ranking.rows):
            return ranked
        return confirmed[group].keys["challenger"] if group in confirmed else ranking.best_in(group, baseline)

    # `apply` takes the first that fits, so each group's choice precedes the runners-up.
    keys = list(map(choice_of, kept_by(baseline)))
    keys += [candidate.key for candidate in ranking.measured() if candidate.key != chosen][:_RUNNERS_UP]
    has_baseline = bool(ranking.speeds(baseline))
    return tuple(
        Alternative(
            **vars(_measured(plan, key, ranking.speeds(screened_as[key]))),
            estimated_ratio=exp(ranking.score(baseline) - ranking.score(screened_as[key])) if has_baseline else None,
            keeps=kept_by(key),
            gain=gains.get(key),
        )
        for key in dict.fromkeys(keys)
    )


def _speed_ratios(plan: TransferPlan, ranking: Ranking, chosen: str) -> dict[str, float]:
    reference = CandidateSet(ranking.candidates).measured_as.get(_ranked_as(plan, chosen))
    return {
        key: round(exp(ranking.score(reference) - ranking.score(one.key)), _RATIO_DIGITS)
        for one in ranking.ranked()
        if reference and ranking.speeds(one.key)
        for key in (one.key, *one.equivalents)
    }


def _speed_ratios_after_drop(plan: TransferPlan, samples: Sequence[Sample], chosen: str) -> dict[str, float]:
    """The screening is from before the drop, so only the settings that were measured again have one."""
    weights, costs = plan.workload.weights, defaultdict(list)
    for sample in in_stages(samples, finals.STAGE, "confirm"):
        if not sample.error:
            costs[sample.request.key, sample.request.op].append(sample.cost)
    keys = [key for key in dict.fromkeys(key for key, _ in costs) if all((key, op) in costs for op in weights)]
    totals = {key: sum(weight * median(costs[key, op]) for op, weight in weights.items()) for key in keys}
    return {key: round(totals[chosen] / total, _RATIO_DIGITS) for key, total in totals.items() if chosen in totals}


def _slower(plan: TransferPlan, ranking: Ranking, chosen: str) -> tuple[str, ...]:
    reference = CandidateSet(ranking.candidates).measured_as.get(_ranked_as(plan, chosen))
    return tuple(
        key
        for one in ranking.candidates
        if reference and ranking.speeds(one.key) and ranking.clearly_slower(one.key, reference, WORTHWHILE_RATIO)
        for key in sorted((one.key, *one.equivalents), key=lambda key: _aio_of(plan, key) or DEFAULTS)
    )


def conclude_transfers(run: Run[T], candidates: Sequence[Candidate], samples: Sequence[Sample]) -> Conclusion[T, Best]:
    """`samples` are those of the run that bear on the verdict."""
    plan, decision = run.plan, decide(run, candidates, run.plan.workload.weights, samples)
    baseline, challenger, chosen = _contestants(plan, decision)
    confirmed = in_stages(run.samples, "confirm")
    if drops_in(run.samples) and not decision.confirmation:  # The screening's speeds are from before the drop.
        baseline, chosen = (_measured(plan, one.key, {}) for one in (baseline, chosen))
    size_bytes = confirmed[0].request.size_bytes if confirmed else plan.pass_bytes(run.samples)
    findings = (*decision.best.findings, *lagging_ranks([s for s in run.samples if not s.error], run.places))
    best = Best(
        **{**vars(decision.best), **vars(chosen), "findings": findings},
        workload={**asdict(plan.workload), "size_bytes": size_bytes, "device": plan.device},
        baseline=baseline,
        challenger=challenger,
        alternatives=_alternatives(plan, decision.ranking, chosen.key, since_last_drop(run.samples)),
        slower=_slower(plan, decision.ranking, chosen.key),
    )
    return decision.with_best(best)


def aio_candidates(plan: AioPlan, samples: Sequence[Sample]) -> list[Candidate]:
    return candidates_of(
        (setting for setting in map(Setting.from_key, plan.settings) if plan.ranks_logs or not setting.use_gds),
        Setting.from_key(plan.baseline).on_libaio,
        plan.workload.largest_tensor_bytes(plan.pass_bytes(samples)),
        sampled={sample.request.key for sample in in_stages(samples, *SEARCH_STAGES)},
        merge=not plan.ranks_logs,
    )


def _deciding_samples(plan: AioPlan, samples: Sequence[Sample]) -> list[Sample]:
    """A crash after the verdict leaves it standing. Wrong data also counts against the same values under GDS."""
    after_verdict = (*huge_pages.STAGES, sustained.STAGE, READ_BACK_STAGE, CREDIT_STAGE, ALTERNATIVE_STAGE)
    kept = [one for one in samples if one.wrong_data or not one.request.stage.startswith(after_verdict)]
    if plan.engine != "gds":
        return kept
    wrong = [sample for sample in samples if sample.wrong_data]
    keys = (replace(Setting.from_key(sample.request.key), use_gds=True).key for sample in wrong)
    return kept + [replace(s, request=replace(s.request, key=k, stage="")) for s, k in zip(wrong, keys, strict=True)]


def _size_notes(
    plan: AioPlan, samples: Sequence[Sample], candidates: Sequence[Candidate], chosen: str
) -> Iterator[Finding]:
    workload, job = plan.workload, plan.limits.job
    confirmed = next((sample.request.size_bytes for sample in in_stages(samples, "confirm")), None)
    if (depths := indistinct_depths(candidates)) and not in_stages(samples, finals.STAGE):
        key = chosen if chosen in depths else max(depths, key=lambda key: len(depths[key]))
        example, tensor_bytes = Setting.from_key(key), workload.largest_tensor_bytes(plan.pass_bytes(samples))
        seen = (
            f"With tensors of {format_size(tensor_bytes)}, depths above tensor / (block size × threads) could not "
            f"be told apart: {', '.join(map(str, depths[key]))} at {format_size(example.block_size)} × "
            f"{example.intra_op_parallelism}, {'the chosen setting' if key == chosen else 'for example'}."
        )
        yield Finding("note", "queue depth", seen, "A larger --io-size separates them.", code="queue-depths-alike")
    real = workload.real_size_bytes
    if job:
        real = None if plan.limits.io_bytes and not workload.derived else min(real or job.pass_bytes, job.pass_bytes)
    if real and confirmed and confirmed < real and not samples[-1].request.stream:
        seen = f"The job's real sizes need passes of {format_size(real)}; {format_size(confirmed)} fitted."
        yield Finding(
            "note",
            "transfer size",
            seen,
            "Raise the budgets to confirm at the real sizes.",
            code="real-sizes-unconfirmed",
        )


def _with_huge_pages(best: Best, plan: AioPlan, samples: Sequence[Sample]) -> Best:
    """Add what the trial of pages showed."""
    pages, baseline_pages = (huge_pages.read_pages(samples, key) for key in (best.chosen.key, plan.baseline))
    # The oldest stored runs searched on ordinary pages, and tried huge ones afterwards.
    deciding = huge_pages.deciding_trial(samples) or pages
    return replace(
        best,
        env={HUGE_PAGES_VARIABLE: HUGE_PAGES_VALUE} if huge_pages.gains_from_pages(deciding, samples) else {},
        env_gain=trial.gain if (trial := pages or deciding) else None,
        env_gain_baseline=baseline_pages.gain if baseline_pages else None,
        env_gain_just_freed=huge_pages.gain_over_freed_pages(samples),
    )


def _with_early_stages(run: Run[A], decision: Conclusion[A, Best], lasting: Lasting) -> Best:
    """Add what the probes for a limit, the trial of pages and the screening showed."""
    plan, samples, confirmation = run.plan, run.samples, decision.confirmation
    best, limit = _with_huge_pages(decision.best, plan, samples), read_limit(samples, plan.workload, plan.ranks)
    of_screening = [] if plan.ranks_logs else noise_and_drift(decision.ranking)
    findings = [finding for finding in of_screening if finding.code == "noise" or not lasting.speeds]
    findings += lasting.findings
    if confirmation:
        if plan.huge_pages and not (best.env_gain or (limit and limit.read_bytes_per_second)):
            seen = "Huge pages were not tried to the end: time ran out, or the trial failed."
            findings.append(Finding("note", "huge pages", seen, code="huge-pages-untried"))
        findings += confirmation_findings(samples, confirmation, limit)
        findings += [] if limit else unprobed_findings(samples, plan.workload.weights)
    return replace(
        best,
        speed_ratios=_speed_ratios(plan, decision.ranking, best.chosen.key),
        drive_limit=limit,
        findings=(*best.findings, *findings),
    )


def _after_drop(run: Run[A], decision: Conclusion[A, Best], lasting: Lasting) -> Best:
    """Neither the screening counts, nor a verdict that was not reached again. Huge pages do, if the run kept them."""
    best, confirmation = decision.best, decision.confirmation
    best = replace(best, slower=(), findings=(*best.findings, *lasting.findings))
    if lasting.is_undecided or not confirmation:
        return replace(best, verdict="unconfirmed", gain=None)
    if any(sample.request.huge_pages for sample in confirmation.samples):
        best = _with_huge_pages(best, run.plan, run.samples)
    ratios = _speed_ratios_after_drop(run.plan, since_last_drop(run.samples), best.chosen.key)
    return replace(
        best,
        slower=tuple(key for key, ratio in ratios.items() if ratio <= _CLEARLY_SLOWER_SHARE),
        speed_ratios=ratios,
        findings=(*best.findings, *confirmation_findings(confirmation.samples, confirmation, None)),
    )


def conclude_aio(run: Run[A]) -> Conclusion[A, Best]:
    """For `sweep`, `tune` and `import`, whose candidates are `aio` settings."""
    plan, samples = run.plan, since_last_drop(run.samples)
    decision = conclude_transfers(run, aio_candidates(plan, samples), _deciding_samples(plan, samples))
    lasting = read_lasting(run, decision.best.chosen.key)
    best = (_with_early_stages if lasting.slowed_after_bytes is None else _after_drop)(run, decision, lasting)
    if lasting.is_undecided:
        decision = replace(decision, confirmation=None)
    paths, mode = read_comparison(samples, "paths", plan.workload.weights), mode_of_run(samples)
    findings = (
        *best.findings,
        *counter_findings([s for s in samples if not s.error], run.places, plan.workload),
        *([_GDS_NOT_COMPARED] if plan.engine == "gds" and decision.confirmation and not paths else []),
        *_size_notes(plan, samples, decision.ranking.candidates, best.chosen.key),
        *([UNLIKE_A_JOB] if mode and not plan.is_like_a_job else []),
    )
    deciding_samples = in_stages(samples, "confirm") or in_stages(samples, *SEARCH_STAGES)
    best = replace(
        best,
        **(lasting.speed_fields if plan.limits.job else {}),
        on_huge_pages=any(sample.request.huge_pages for sample in deciding_samples),
        gds=GdsOutcome(*mode, paths.gain if paths else None, plan.is_like_a_job) if mode else None,
        sustained_bytes_per_second=lasting.bytes_per_second,
        sustained_over_bytes=lasting.over_bytes,
        slowed_after_bytes=lasting.slowed_after_bytes,
        findings=findings,
    )
    return decision.with_best(best)
