"""The report of several runs."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import pandas as pd

from nvmebench.findings import Finding
from nvmebench.report.canvas import Section, shorten
from nvmebench.report.content import Content, Fact, Table
from nvmebench.report.figures import rows_panel
from nvmebench.runs.report import DOTS, RunReport, draw_sections
from nvmebench.runs.trend import trend_section, trends
from nvmebench.units import few_of

Reports = Sequence[RunReport[Any, Any]]
# More runs than this get only a row each, and their trend.
_MAX_IN_DETAIL = 8
_SEPARATE_PROCESSES = Finding(
    "note",
    "processes",
    "Each run had its own process and moment, which alone can move a speed by tens of percent.",
    "`nvmebench recheck` says whether a drive has really changed.",
    code="separate-processes",
)


def _folder_name(report: RunReport[Any, Any]) -> str:
    return os.path.basename(os.path.abspath(report.run.folder))


def run_labels(reports: Reports) -> list[str]:
    return [f"{number}: {_folder_name(report)}" for number, report in enumerate(reports, 1)]


def _runs(numbers: Sequence[int]) -> str:
    """Such as `run 2`, or `runs 1–5, 8`."""
    rows = ([number for _, number in row] for _, row in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    spans = ", ".join(f"{row[0]}–{row[-1]}" if row[1:] else str(row[0]) for row in rows)
    return f"runs {spans}" if numbers[1:] else f"run {spans}"


def _differences(reports: Reports) -> list[Finding]:
    """Where the runs' speeds do not mean the same thing."""
    aspects = [report.aspects() for report in reports]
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


def _warnings(reports: Reports) -> list[Finding]:
    numbers = defaultdict(list)
    for number, report in enumerate(reports, 1):
        for warning in report.warnings:
            numbers[warning].append(number)
    return [replace(warning, seen=f"In {_runs(found)}: {warning.seen}") for warning, found in numbers.items()]


def _table(reports: Reports) -> Table:
    speeds = [report.chosen_speeds() for report in reports]
    columns = list(dict.fromkeys(name for of_run in speeds for name in of_run))
    rows = [
        (
            label,
            report.date,
            report.best.verdict,
            *(of_run.get(name, "") for name in columns),
            ", ".join(dict.fromkeys(warning.key for warning in report.warnings)),
            report.name_of(report.best.key),
            str(report.best.gain or ""),
        )
        for label, report, of_run in zip(run_labels(reports), reports, speeds, strict=True)
    ]
    caption = "A run's gain is over its own baseline, and a recheck's over its reference."
    return Table(("Run", "Date", "Verdict", *columns, "Warnings", "Chosen", "Gain"), rows, caption)


def _speeds_section(reports: Reports) -> Section:
    by_quantity: dict[str, dict[str, pd.DataFrame]] = defaultdict(dict)
    for number, report in enumerate(reports, 1):
        roles = {report.plan.baseline: "baseline", report.best.key: "chosen"}
        for key, role in roles.items():
            if len(found := report.samples_of(key)):
                by_quantity[report.quantity][f"{number}: {shorten(_folder_name(report), 20)}\n{role}"] = found
    title = "Each run's baseline and chosen setting"
    panels = [
        rows_panel(f"comparison-{number}" if number > 1 else "comparison", title, groups, quantity)
        for number, (quantity, groups) in enumerate(by_quantity.items(), 1)
    ]
    return Section("Speeds", DOTS, panels)


def _subject(reports: Reports) -> list[Fact]:
    texts = defaultdict(list)
    for fact in (fact for report in reports for fact in report.subject()):
        texts[fact.name].append(fact.text)
    dates = sorted(set(texts.pop("Date")))
    span = Fact("Date", " to ".join(dict.fromkeys([dates[0], dates[-1]])))
    return [*(Fact(name, few_of(found, "; ")) for name, found in texts.items()), span]


def side_by_side(reports: Reports) -> Content:
    found, differences = trends(reports), _differences(reports)
    detailed = reports if len(reports) <= _MAX_IN_DETAIL else []
    sections, missing = draw_sections([partial(trend_section, found), partial(_speeds_section, detailed)])
    unlike = ", ".join(finding.key for finding in differences)
    outcome = f"they differ in {unlike}" if unlike else "they were measured alike"
    lead = f"{found[0]}. " if found else ""
    own = _warnings(reports)
    disturbed = [number for number, report in enumerate(reports, 1) if report.is_disturbed]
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
            for fact in (Fact("Result", report.headline()), *report.facts())
        ],
    )
