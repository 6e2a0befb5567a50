"""A recheck's verdict for each drive, with the reasons why a drive may seem to have changed when it has not."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from statistics import fmean, median
from typing import Any

from nvmebench.aio_setting import Setting
from nvmebench.commands.recheck.changes import differences
from nvmebench.commands.recheck.plan import HostResult, RecheckPlan, RecheckResult
from nvmebench.commands.recheck.speeds import (
    MIN_ROUNDS,
    STAGE,
    WORKLOAD,
    DriveSpeeds,
    DriveVerdict,
    against_the_rest,
    drive_speeds,
    judge,
    lags,
    speed_ratios,
    typical_speed,
    whole_rounds,
)
from nvmebench.drive.best import LASTING_UNKNOWN, GdsOutcome
from nvmebench.drive.drive_limit import read_limit
from nvmebench.drive.gds_mode import mode_of_run
from nvmebench.drive.quality import counter_findings, drive_counter_findings, foreign_share
from nvmebench.findings import Finding
from nvmebench.host.limits import gives_huge_pages
from nvmebench.host.ranks import RankInfo
from nvmebench.measurements import RankSample
from nvmebench.runs.run import Conclusion, Run, decide
from nvmebench.search.candidates import Candidate
from nvmebench.search.samples import Sample, in_stages
from nvmebench.search.stats import Gain
from nvmebench.units import MIB

# The one doubt that is about the reference, and not about today.
ON_CREDIT = "reference-on-credit"
BUSY_CODES = ("busy", "other-traffic")
_BUSY_CPU_SHARE = 0.4
# A smaller buffer has too few huge pages to tell by.
_MIN_HUGE_BYTES = 8 * MIB
# How many times as long transfers can take beside busy CPUs, beside other traffic of few bytes, and without huge pages.
_BUSY_SLOWDOWN, _PAGES_SLOWDOWN = 4.0, 2.5
_AGAIN = "Check again when it is idle."
_NEXT = "This run can be the next reference."


def _of_rank(samples: Sequence[Sample], place: RankInfo) -> list[RankSample]:
    return [sample.ranks[place.rank] for sample in samples if place.rank < len(sample.ranks)]


def missing_huge_pages(plan: RecheckPlan, samples: Sequence[Sample], place: RankInfo) -> str | None:
    """Why this rank's buffers got none, though they were wanted."""
    if place.huge_pages_obstacle and not gives_huge_pages(place.huge_pages_obstacle):
        return place.huge_pages_obstacle
    found = [rank.huge_bytes for rank in _of_rank(samples, place) if rank.huge_bytes is not None]
    wanted = plan.workload.footprint_bytes(plan.reference.size_bytes)
    is_short = plan.device == "cpu" and found and wanted >= _MIN_HUGE_BYTES and median(found) < wanted / 2
    return "the kernel had too few of them free" if is_short else None


def doubts_of_loss(
    plan: RecheckPlan, samples: Sequence[Sample], places: Sequence[RankInfo], place: RankInfo
) -> Iterator[Finding]:
    """What slows the samples of one drive, though the drive is as good as ever."""
    yield from (finding for finding in place.findings if finding.code in BUSY_CODES)
    counted = drive_counter_findings(samples, places, plan.workload, place)
    yield from (finding for finding in counted if finding.code in BUSY_CODES)
    shares = [rank.busy_cpu_share for rank in _of_rank(samples, place) if rank.busy_cpu_share is not None]
    if (busy := fmean(shares or [0])) >= _BUSY_CPU_SHARE:
        seen = f"Other work kept the CPUs of {place.host} {busy:.0%} busy."
        yield Finding("warning", "busy", seen, _AGAIN, code="busy-cpus")
    if plan.reference.got_huge_pages and (why := missing_huge_pages(plan, samples, place)):
        seen = f"The reference was measured on huge pages, and {place.host} gave none: {why}."
        yield Finding("warning", "huge pages", seen, "Turn them on again, or sweep anew.", code="other-pages")
    if any(sample.request.stream for sample in samples) and not plan.reference.looked_for_limit:
        seen = "The drive has a limit, and the reference did not look for one, so its speeds may be burst credit."
        yield Finding("warning", "burst credit", seen, _NEXT, code=ON_CREDIT)


def _excuses_from_reference(plan: RecheckPlan) -> list[Finding]:
    """A cloud volume that has spent its credit is far slower than it was on it, and yet healthy."""
    seen = "The reference may have run on burst credit, which can be spent by now."
    on_credit = (warning for warning in plan.reference.warnings if warning.code == LASTING_UNKNOWN)
    return [Finding("warning", "burst credit", seen, warning.fix, code=ON_CREDIT) for warning in on_credit]


def _excused_slowdown(doubt: Finding, foreign_share: float) -> float:
    """How many times as slow this can make a good drive seem. Other traffic also takes its own bytes' time."""
    if doubt.code in BUSY_CODES:
        return _BUSY_SLOWDOWN * (1 + foreign_share)
    return {"busy-cpus": _BUSY_SLOWDOWN, "other-pages": _PAGES_SLOWDOWN}.get(doubt.code, math.inf)


def reference_findings(plan: RecheckPlan, places: Sequence[RankInfo], *, has_limit: bool) -> Iterator[Finding]:
    reference = plan.reference
    for warning in reference.warnings:
        if warning.code == LASTING_UNKNOWN:  # That is as true of today's speeds.
            yield warning
        else:
            seen = f"The reference had a warning: {warning.seen}"
            yield Finding("warning", "reference", seen, code="reference-warned")
    if reference.rounds < MIN_ROUNDS:
        seen = "The reference has no stream, so the interval also allows for the luck of its one measurement."
        yield Finding("note", "reference", seen, _NEXT, code="reference-one-process")
    if reference.on_huge_pages and not reference.got_huge_pages:
        seen = "The reference may or may not have got huge pages, and they can change a speed."
        yield Finding("note", "reference", seen, code="reference-pages-unknown")
    if has_limit and reference.looked_for_limit and not reference.stream:
        seen = "The drive has a limit now, and the reference found none."
        yield Finding("warning", "limit", seen, "Check the volume's and the cgroup's limits.", code="new-limit")
    old = [drive.place for drive in reference.drives]
    stored = {
        "the firmware": lambda place: any(disk.firmware for disk in place.drive.disks),
        "the RAID's state": lambda place: bool(place.drive.raid_state),
        "the health log": lambda place: bool(place.health),
    }
    if lacking := [what for what, has in stored.items() if any(map(has, places)) and not any(map(has, old))]:
        seen = f"The reference did not store {' or '.join(lacking)}, so a change there cannot be seen."
        yield Finding("note", "reference", seen, code="reference-incomplete")
    known = {(place.host, place.drive.fs_id) for place in old}
    if others := sorted({f"{p.host}:{p.path}" for p in places if (p.host, p.drive.fs_id) not in known}):
        names = others[0] + (f" and {len(others) - 1} more" if others[1:] else "")
        seen = f"The reference did not measure the file system of {names}, so another stands in for it."
        yield Finding("note", "reference", seen, code="reference-elsewhere")


_OF_SLOWEST = (
    "The reference ran its limited drives in step, so it has only the slowest one's speed. "
    "Check against this run next time."
)
_ON_SCATTERED_PAGES = (
    "It is faster than the reference, but that was measured on memory that may have held it back. "
    "Check against this run next time."
)
_WORST_FIRST: tuple[DriveVerdict, ...] = ("slower", "inconclusive", "same", "faster")


class Judgement:
    def __init__(self, plan: RecheckPlan, places: Sequence[RankInfo], samples: Sequence[Sample]) -> None:
        self._plan, self._weights, self._tolerance = plan, plan.workload.weights, plan.tolerance_percent / 100
        rounds = whole_rounds(in_stages(samples, STAGE), list(self._weights))
        self.samples, self.rounds = [sample for own in rounds for sample in own], len(rounds)
        self.resolution = median([sample.resolution for sample in self.samples] or [0.0])
        self.drives = drive_speeds(self.samples, places, list(self._weights))
        self.doubts = [list(doubts_of_loss(plan, self.samples, places, drive.place)) for drive in self.drives]
        self._foreign = {d.place.rank: foreign_share(self.samples, places, plan.workload, d.place) for d in self.drives}
        rests = against_the_rest(self.drives, self._weights)
        self.hosts = sorted(
            map(self._host, self.drives, self.doubts, rests),
            key=lambda host: (_WORST_FIRST.index(host.verdict), host.gain.ratio if host.gain else 1),
        )

    def _verdict(
        self, ratios: dict[str, Gain], doubts: Sequence[Finding], foreign: float
    ) -> tuple[DriveVerdict, str | None]:
        if not ratios:
            too_few = f"Only {self.rounds} of the {MIN_ROUNDS} rounds that it takes were measured."
            return "inconclusive", self._plan.skipped_because or too_few
        verdict = judge(ratios, self._tolerance)
        doubts = [*doubts, *(_excuses_from_reference(self._plan) if verdict == "slower" else ())]
        reference, excused = self._plan.reference, max((_excused_slowdown(one, foreign) for one in doubts), default=1)
        if any(ratio.high * excused < 1 - self._tolerance for ratio in ratios.values()):
            return "slower", None
        if verdict in ("slower", "inconclusive") and doubts:
            return "inconclusive", str(doubts[0])
        has_better_pages = self._plan.limits.padding_bytes and not (reference.is_padded or reference.got_huge_pages)
        if verdict == "faster" and has_better_pages and not reference.stream:
            return "inconclusive", _ON_SCATTERED_PAGES
        if reference.is_of_slowest:
            return "inconclusive", _OF_SLOWEST
        if verdict != "inconclusive":
            return verdict, None
        op = min(self._weights, key=lambda op: ratios[op].ratio)
        is_one_op = ratios[op].ratio < 1 - self._tolerance
        what, unsure = (f"{op}s", ratios[op]) if is_one_op else ("the workload", ratios[WORKLOAD])
        fix = "Check again, or raise --tolerance."
        if self._plan.reference.rounds < MIN_ROUNDS:
            fix = "The reference had no stream to show how its speed varies: check against this run next time."
        return verdict, (
            f"The speed of {what} is {unsure} the reference's, an interval too wide for a tolerance of "
            f"{self._plan.tolerance_percent:g}%. {fix}"
        )

    def _speed_fields(self, op: str, speeds: Sequence[float]) -> dict[str, Any]:
        speed, interval = typical_speed(speeds, self.resolution)
        return {f"{op}_bytes_per_second": speed, f"{op}_interval": interval}

    def _host(self, drive: DriveSpeeds, doubts: Sequence[Finding], rest: Gain | None) -> HostResult:
        place, reference = drive.place, self._plan.reference
        before, ratios = reference.counterpart(place, drive.ranks), {}
        if before and self.rounds >= MIN_ROUNDS:
            resolution = math.hypot(self.resolution, reference.resolution)
            ratios = speed_ratios(drive, before, self._weights, resolution)
        figures: dict[str, Any] = {}
        for op in self._weights:
            figures[f"{op}_gain"] = ratios.get(op)
            if self.rounds:
                figures |= self._speed_fields(op, drive.speeds[op])
            if before:
                figures[f"reference_{op}_bytes_per_second"] = typical_speed(before.speeds[op])[0]
        verdict, reason = self._verdict(ratios, doubts, self._foreign[place.rank])
        return HostResult(
            **figures,
            host=place.host,
            path=place.path,
            ranks=drive.ranks,
            verdict=verdict,
            reason=reason,
            gain=ratios.get(WORKLOAD),
            against_the_rest=rest,
            lags=lags(rest, self._tolerance) and all(doubt.code == ON_CREDIT for doubt in doubts),
            changes=tuple(differences(before.place, place)) if before else (),
            health=place.health,
        )

    def totals(self) -> dict[str, Any]:
        """The speeds of all drives together, as best.json names them."""
        figures: dict[str, Any] = {}
        for op in self._weights if self.rounds else ():
            each = [sum(speeds) for speeds in zip(*(drive.speeds[op] for drive in self.drives), strict=True)]
            figures |= self._speed_fields(op, each)
        return figures


def conclude(run: Run[RecheckPlan]) -> Conclusion[RecheckPlan, RecheckResult]:
    plan, reference, places = run.plan, run.plan.reference, run.places
    decision = decide(run, [Candidate(plan.baseline)], plan.workload.weights)
    judged = Judgement(plan, places, run.samples)
    worst, mode = judged.hosts[0], mode_of_run(judged.samples)
    limit = read_limit(run.samples, plan.workload, plan.ranks)
    findings = (
        *decision.best.findings,
        *(doubt for doubts in judged.doubts for doubt in doubts),
        *counter_findings(judged.samples, places, plan.workload),
        *reference_findings(plan, places, has_limit=bool(limit)),
    )
    common = replace(decision.best, verdict=worst.verdict, gain=worst.gain, findings=tuple(dict.fromkeys(findings)))
    best = RecheckResult(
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
        processes=judged.rounds,
        by_host=tuple(judged.hosts),
        lagging_hosts=tuple(dict.fromkeys(host.host for host in judged.hosts if host.lags)),
    )
    return decision.with_best(best)
