"""A recheck as an experiment, and its verdict for each drive."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from statistics import median
from typing import TYPE_CHECKING, Any

from nvmebench.commands.recheck import judging, measuring
from nvmebench.commands.recheck.changes import differences
from nvmebench.commands.recheck.doubts import ON_CREDIT, doubts_of_loss, reference_findings
from nvmebench.commands.recheck.judging import MIN_PROCESSES, WORKLOAD, DriveVerdict
from nvmebench.commands.recheck.plan import HostResult, RecheckPlan, RecheckResult
from nvmebench.commands.recheck.speeds import STAGE, DriveSpeeds, drive_speeds, whole_processes
from nvmebench.drive.drive_limit import read_limit
from nvmebench.drive.gds_mode import mode_of_run
from nvmebench.drive.transfers.plan import TransferCosts
from nvmebench.drive.transfers.quality_checks import counter_findings
from nvmebench.findings import Finding
from nvmebench.host.ranks import RankInfo
from nvmebench.observer import Observer
from nvmebench.runs.best import GdsOutcome
from nvmebench.runs.conclusion import Conclusion, Decision
from nvmebench.runs.experiment import DEFAULT_SECONDS, Experiment
from nvmebench.runs.folder import Run
from nvmebench.search.budget import Budget
from nvmebench.search.candidates import Candidate
from nvmebench.search.samples import Sample, in_stages
from nvmebench.search.session import Sampler, Session
from nvmebench.search.stats import Gain
from nvmebench.settings import Setting
from nvmebench.units import format_size
from nvmebench.workers.context import RunContext

if TYPE_CHECKING:
    from nvmebench.runs.report import Report

_OF_SLOWEST = (
    "The reference ran its limited drives in step, so it has only the slowest one's speed. "
    "Check against this run next time."
)
_WORST_FIRST: tuple[DriveVerdict, ...] = ("slower", "inconclusive", "same", "faster")


class _Judgement:
    def __init__(self, plan: RecheckPlan, places: Sequence[RankInfo], samples: Sequence[Sample]) -> None:
        self._plan, self._weights, self._tolerance = plan, plan.workload.weights, plan.tolerance_percent / 100
        processes = whole_processes(in_stages(samples, STAGE), list(self._weights))
        self.samples, self.processes = [sample for own in processes for sample in own], len(processes)
        self.resolution = median([sample.resolution for sample in self.samples] or [0.0])
        self.drives = drive_speeds(self.samples, places, list(self._weights))
        self.doubts = [list(doubts_of_loss(plan, self.samples, places, drive.place)) for drive in self.drives]
        rests = judging.against_the_rest(self.drives, self._weights)
        self.hosts = sorted(
            map(self._host, self.drives, self.doubts, rests),
            key=lambda host: (_WORST_FIRST.index(host.verdict), host.gain.ratio if host.gain else 1),
        )

    def _verdict(self, ratios: dict[str, Gain], doubts: Sequence[Finding]) -> tuple[DriveVerdict, str | None]:
        if not ratios:
            too_few = f"Only {self.processes} of the {MIN_PROCESSES} processes that it takes were measured."
            return "inconclusive", self._plan.skipped_because or too_few
        verdict = judging.judge(ratios, self._tolerance)
        if verdict in ("slower", "inconclusive") and doubts:
            return "inconclusive", str(doubts[0])
        if verdict != "slower" and self._plan.reference.is_of_slowest:
            return "inconclusive", _OF_SLOWEST
        if verdict != "inconclusive":
            return verdict, None
        op = min(self._weights, key=lambda op: ratios[op].ratio)
        is_one_op = ratios[op].ratio < 1 - self._tolerance
        what, unsure = (f"{op}s", ratios[op]) if is_one_op else ("the workload", ratios[WORKLOAD])
        fix = "Check again, or raise --tolerance."
        if self._plan.reference.processes < MIN_PROCESSES:
            fix = "Processes differ, and the reference was only one: check against this run next time."
        return verdict, (
            f"The speed of {what} is {unsure} the reference's, an interval too wide for a tolerance of "
            f"{self._plan.tolerance_percent:g}%. {fix}"
        )

    def _speed_fields(self, op: str, speeds: Sequence[float]) -> dict[str, Any]:
        speed, interval = judging.typical_speed(speeds, self.resolution)
        return {f"{op}_bytes_per_second": speed, f"{op}_interval": interval}

    def _host(self, drive: DriveSpeeds, doubts: Sequence[Finding], rest: Gain | None) -> HostResult:
        place, reference = drive.place, self._plan.reference
        before, ratios = reference.counterpart(place, drive.ranks), {}
        if before and self.processes >= MIN_PROCESSES:
            resolution = math.hypot(self.resolution, reference.resolution)
            ratios = judging.speed_ratios(drive, before, self._weights, resolution)
        figures: dict[str, Any] = {}
        for op in self._weights:
            figures[f"{op}_gain"] = ratios.get(op)
            if self.processes:
                figures |= self._speed_fields(op, drive.speeds[op])
            if before:
                figures[f"reference_{op}_bytes_per_second"] = judging.typical_speed(before.speeds[op])[0]
        verdict, reason = self._verdict(ratios, doubts)
        return HostResult(
            **figures,
            host=place.host,
            path=place.path,
            ranks=drive.ranks,
            verdict=verdict,
            reason=reason,
            gain=ratios.get(WORKLOAD),
            against_the_rest=rest,
            lags=judging.lags(rest, self._tolerance) and all(doubt.code == ON_CREDIT for doubt in doubts),
            changes=tuple(differences(before.place, place)) if before else (),
            health=place.health,
        )

    def totals(self) -> dict[str, Any]:
        """The speeds of all drives together, as best.json names them."""
        figures: dict[str, Any] = {}
        for op in self._weights if self.processes else ():
            each = [sum(speeds) for speeds in zip(*(drive.speeds[op] for drive in self.drives), strict=True)]
            figures |= self._speed_fields(op, each)
        return figures


class Recheck(Experiment[RecheckPlan, RecheckResult]):
    kind = "recheck"
    plan_type = RecheckPlan
    _places: Sequence[RankInfo] = ()

    def candidates(self, samples: Sequence[Sample]) -> list[Candidate]:
        return [Candidate(self.plan.baseline)]

    def values_of(self, key: str) -> dict[str, Any]:
        return vars(Setting.from_key(key))

    def cost_model(self) -> TransferCosts:
        return TransferCosts(self.plan.workload, self.plan.ranks)

    def default_budget(self) -> Budget:
        return Budget(DEFAULT_SECONDS, measuring.WRITTEN_BYTES * self.plan.limits.drives)

    def could_have_taken(self, sample: Sample) -> bool:
        notes = (sample.notes[name].split() for name in measuring.RANK_NOTES if name in sample.notes)
        are_whole = all(len(of) == self.plan.ranks and "".join(of).replace(".", "").isdecimal() for of in notes)
        return are_whole and super().could_have_taken(sample)

    def describe(self, context: RunContext) -> str:
        plan, reference = self.plan, self.plan.reference
        if plan.skipped_because:
            return ""
        processes = measuring.first_processes(plan, streams=bool(reference.stream))
        pages = "huge" if reference.on_huge_pages else "ordinary"
        return (
            f"Against   {reference.run}, of {reference.created[:10]}\n"
            f"Setting   {Setting.from_key(plan.baseline)}, on {pages} pages\n"
            f"Workload  {plan.workload.describe()}, in passes of {format_size(reference.size_bytes)}\n"
            f"Measures  {processes} processes on each rank, and more if those leave it open and writes are left"
        )

    def sampler(self, context: RunContext, observer: Observer) -> Sampler | None:
        self._places = context.places
        return None if self.plan.skipped_because else measuring.RecheckSampler(context, self.cost_model(), self.plan)

    def search(self, session: Session) -> None:
        def is_open() -> bool:
            hosts = _Judgement(self.plan, self._places, session.samples).hosts
            return any(host.verdict == "inconclusive" for host in hosts)

        measuring.take_processes(session, self.cost_model(), self.plan, is_open)

    def result(self, run: Run[RecheckPlan], decision: Decision) -> RecheckResult:
        plan, reference, places = self.plan, self.plan.reference, run.machine.places
        judged = _Judgement(plan, places, run.samples)
        worst, mode = judged.hosts[0], mode_of_run(judged.samples)
        limit = read_limit(run.samples, plan.workload, plan.ranks)
        findings = (
            *decision.result.findings,
            *(doubt for doubts in judged.doubts for doubt in doubts),
            *counter_findings(judged.samples, places, plan.workload),
            *reference_findings(plan, places, has_limit=bool(limit)),
        )
        common = replace(
            decision.result, verdict=worst.verdict, gain=worst.gain, findings=tuple(dict.fromkeys(findings))
        )
        return RecheckResult(
            **vars(common),
            **judged.totals(),
            aio=Setting.from_key(plan.baseline),
            drive_limit=limit,
            on_huge_pages=reference.on_huge_pages,
            workload={**asdict(plan.workload), "size_bytes": reference.size_bytes, "device": plan.device},
            gds=GdsOutcome(*mode) if mode else None,
            reason=worst.reason,
            tolerance_percent=plan.tolerance_percent,
            reference_run=reference.run,
            processes=judged.processes,
            by_host=tuple(judged.hosts),
            lagging_hosts=tuple(dict.fromkeys(host.host for host in judged.hosts if host.lags)),
        )

    def report(self, conclusion: Conclusion[RecheckPlan, RecheckResult]) -> "Report":
        from nvmebench.commands.recheck.report import report

        return report(conclusion)
