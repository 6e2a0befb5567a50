"""Several runs together: a page that compares them, their speeds over time, and their latest metrics."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from itertools import groupby
from typing import Any

import pandas as pd
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from nvmebench.findings import Finding
from nvmebench.report.content import Content, Fact, Metric, Table
from nvmebench.report.figures import (
    DOTS,
    GREY,
    Panel,
    Section,
    draw_sections,
    from_zero,
    legend,
    new_panel,
    rows_panel,
    shorten,
    style_of,
)
from nvmebench.runs.report import DriveSpeed, Report, is_disturbed, metric_labels, start_date, start_time, warnings_of
from nvmebench.units import GIB, few_of, format_speed

# More runs than this get only a row each, and their trend.
_MAX_IN_DETAIL = 8
_MAX_TRENDS = 12
# Runs that differ in these do not share a line.
_TREND_ASPECTS = ("workload", "tensor device", "kind of pages", "way of measuring")
_SEPARATE_PROCESSES = Finding(
    "note",
    "processes",
    "The runs were made in different processes at different times, which alone can move a speed by tens of percent.",
    "`nvmebench recheck` says whether a drive has really changed.",
    code="separate-processes",
)


def _folder_name(report: Report) -> str:
    return os.path.basename(os.path.abspath(report.run.folder))


def run_labels(reports: Sequence[Report]) -> list[str]:
    return [f"{number}: {_folder_name(report)}" for number, report in enumerate(reports, 1)]


def _runs(numbers: Sequence[int]) -> str:
    """Such as `run 2`, or `runs 1–5, 8`."""
    rows = ([number for _, number in row] for _, row in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    spans = ", ".join(f"{row[0]}–{row[-1]}" if row[1:] else str(row[0]) for row in rows)
    return f"runs {spans}" if numbers[1:] else f"run {spans}"


def _differences(reports: Sequence[Report]) -> list[Finding]:
    """Where the runs' speeds do not mean the same thing."""
    aspects = [report.aspects for report in reports]
    findings = []
    for name in dict.fromkeys(name for of_run in aspects for name in of_run):
        numbers = defaultdict(list)
        for number, of_run in enumerate(aspects, 1):
            if (value := of_run.get(name, "none")) is not None:
                numbers[str(value)].append(number)
        if len(numbers) > 1:
            each = "; ".join(f"{_runs(found)}: {value}" for value, found in numbers.items())
            findings.append(Finding("warning", name, f"Not comparable in {name} ({each}).", code="not-comparable"))
    return findings


def _warnings(reports: Sequence[Report]) -> list[Finding]:
    numbers = defaultdict(list)
    for number, report in enumerate(reports, 1):
        for warning in warnings_of(report.best):
            numbers[warning].append(number)
    return [replace(warning, seen=f"In {_runs(found)}: {warning.seen}") for warning, found in numbers.items()]


def _table(reports: Sequence[Report]) -> Table:
    speeds = [report.chosen_figures for report in reports]
    columns = list(dict.fromkeys(name for of_run in speeds for name in of_run))
    rows = [
        (
            label,
            start_date(report.run.plan),
            report.best.verdict,
            *(of_run.get(name, "") for name in columns),
            ", ".join(dict.fromkeys(warning.key for warning in warnings_of(report.best))),
            report.chosen_name,
            str(report.best.gain or ""),
        )
        for label, report, of_run in zip(run_labels(reports), reports, speeds, strict=True)
    ]
    caption = "A run's gain is over its own baseline, and a recheck's over its reference."
    return Table(("Run", "Date", "Verdict", *columns, "Warnings", "Chosen", "Gain"), rows, caption)


def _speeds_section(reports: Sequence[Report]) -> Section:
    by_quantity: dict[str, dict[str, pd.DataFrame]] = defaultdict(dict)
    for number, report in enumerate(reports, 1):
        for role, found in report.samples_by_role.items():
            if len(found):
                by_quantity[report.quantity][f"{number}: {shorten(_folder_name(report), 20)}\n{role}"] = found
    title = "Each run's baseline and chosen setting"
    panels = [
        rows_panel(f"comparison-{number}" if number > 1 else "comparison", title, groups, quantity)
        for number, (quantity, groups) in enumerate(by_quantity.items(), 1)
    ]
    return Section("Speeds", DOTS, panels)


def _subject(reports: Sequence[Report]) -> list[Fact]:
    texts = defaultdict(list)
    for fact in (fact for report in reports for fact in report.subject):
        texts[fact.name].append(fact.text)
    dates = sorted(set(texts.pop("Date")))
    span = Fact("Date", " to ".join(dict.fromkeys([dates[0], dates[-1]])))
    return [*(Fact(name, few_of(found, "; ")) for name, found in texts.items()), span]


@dataclass(frozen=True)
class _Point:
    time: datetime
    speed: DriveSpeed
    has_warnings: bool


@dataclass(frozen=True)
class _Trend:
    name: str
    # For each op, oldest first.
    points: dict[str, list[_Point]]

    @property
    def change(self) -> float:
        """The last speed over the first, in the direction that fared worse."""
        return min(of[-1].speed.bytes_per_second / of[0].speed.bytes_per_second for of in self.points.values())

    def __str__(self) -> str:
        ends = {op: [format_speed(of[end].speed.bytes_per_second) for end in (0, -1)] for op, of in self.points.items()}
        moves = " and ".join(f"{op}s went from {first} to {last}" for op, (first, last) in ends.items())
        return f"On {self.name}, {moves}"


def _trends(reports: Sequence[Report]) -> list[_Trend]:
    """Of each drive that several runs measured alike, the largest fall first."""
    found: dict[tuple[Any, ...], dict[str, list[_Point]]] = defaultdict(lambda: defaultdict(list))
    dated = [(time, report) for report in reports if (time := start_time(report.run.plan))]
    for time, report in sorted(dated, key=lambda pair: pair[0]):
        for speed in report.drive_speeds:
            alike = (f"{speed.host}:{speed.path}", speed.ranks, *map(report.aspects.get, _TREND_ASPECTS))
            found[alike][speed.op].append(_Point(time, speed, is_disturbed(report.best)))
    several = (_Trend(alike[0], points) for alike, points in found.items() if min(map(len, points.values())) > 1)
    return sorted(several, key=lambda trend: trend.change)


def _trend_panel(number: int, trend: _Trend) -> Panel:
    panel, axes = new_panel(f"trend-{number}", shorten(trend.name, 44), "when the run began (UTC)", "speed (GiB/s)")
    for op, points in trend.points.items():
        times: Any = [point.time for point in points]
        speeds = [point.speed.bytes_per_second / GIB for point in points]
        ends = [point.speed.interval or (point.speed.bytes_per_second,) * 2 for point in points]
        lows, highs = ([end[side] / GIB for end in ends] for side in (0, 1))
        axes.vlines(times, lows, highs, color=style_of(op)["color"], lw=1)
        axes.plot(times, speeds, markersize=4, linewidth=1, label=op, **style_of(op))
    warned = [point for points in trend.points.values() for point in points if point.has_warnings]
    if warned:
        rings: Any = [point.time for point in warned], [point.speed.bytes_per_second / GIB for point in warned]
        axes.plot(*rings, "o", color=GREY, markersize=10, markerfacecolor="none", label="run with warnings")
    locator = AutoDateLocator(minticks=2, maxticks=5)  # type: ignore[no-untyped-call]
    formatter = ConciseDateFormatter(locator, show_offset=False)  # type: ignore[no-untyped-call]
    axes.xaxis.set(major_locator=locator, major_formatter=formatter)
    from_zero(axes)
    legend(axes)
    return panel


def _trend_section(found: Sequence[_Trend]) -> Section:
    caption = "Each run's chosen setting, with its 95% interval."
    caption += f" These are the {_MAX_TRENDS} of {len(found)} drives that fell most." if found[_MAX_TRENDS:] else ""
    return Section(
        "Over time", caption, [_trend_panel(number, trend) for number, trend in enumerate(found[:_MAX_TRENDS], 1)]
    )


def side_by_side(reports: Sequence[Report]) -> Content:
    found, differences = _trends(reports), _differences(reports)
    detailed = reports if len(reports) <= _MAX_IN_DETAIL else []
    sections, missing = draw_sections([partial(_trend_section, found), partial(_speeds_section, detailed)])
    unlike = ", ".join(finding.key for finding in differences)
    outcome = f"they differ in {unlike}" if unlike else "they were measured alike"
    lead = f"{found[0]}. " if found else ""
    own = _warnings(reports)
    disturbed = [number for number, report in enumerate(reports, 1) if is_disturbed(report.best)]
    caution = [f"Take the speeds of {_runs(disturbed)} with care: see the warnings."] if disturbed else []
    return Content(
        headline=f"{lead}{len(reports)} runs side by side; {outcome}.",
        tone="comparison",
        subject=_subject(reports),
        remarks=caution,
        blocks=[],
        findings=[*differences, *own, _SEPARATE_PROCESSES, *missing],
        table=_table(reports),
        sections=sections,
        facts=[
            replace(fact, name=f"Run {number}: {fact.name}")
            for number, report in enumerate(detailed, 1)
            for fact in (Fact("Result", report.headline), *report.facts)
        ],
    )


def _metrics(report: Report) -> Iterator[Metric]:
    run, best, began = report.run, report.best, start_time(report.run.plan)
    of_run = metric_labels(run.plan, best.host or "", best.nvme_path or "")
    yield Metric("run_timestamp_seconds", of_run, began.timestamp() if began else None)
    yield Metric("warnings", of_run, len(warnings_of(best)))
    yield from report.verdict_metrics or [Metric("verdict", {**of_run, "verdict": best.verdict}, 1)]
    for name in ("step_seconds", "peak_ram_bytes"):
        yield Metric(name, of_run, getattr(best, name, None))
    for speed in report.drive_speeds:
        of_speed = metric_labels(run.plan, speed.host, speed.path, op=speed.op)
        yield Metric("speed_bytes_per_second", of_speed, speed.bytes_per_second)
    for place in run.places:
        for health in place.health:
            of_disk = metric_labels(run.plan, place.host, place.path, disk=health.disk)
            yield Metric("disk_used_ratio", of_disk, health.percent_used / 100)
            yield Metric("disk_temperature_celsius", of_disk, health.temperature_celsius)
            yield Metric("disk_throttle_events", of_disk, health.throttle_count)
            yield Metric("disk_media_errors", of_disk, health.media_errors)


def latest_metrics(reports: Sequence[Report]) -> list[Metric]:
    """For each kind of run and each directory, those of the latest run. A collector refuses a series twice."""
    latest: dict[tuple[str, ...], Report] = {}
    metrics = []
    for report in sorted(reports, key=lambda report: report.run.plan.created)[::-1]:
        for metric in _metrics(report):
            if latest.setdefault(tuple(metric.labels[name] for name in ("kind", "host", "path")), report) is report:
                metrics.append(metric)
    return metrics
