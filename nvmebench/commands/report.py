"""`report`: draw runs again from their stored samples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from nvmebench.commands.kinds import exported_samples, open_stored
from nvmebench.commands.options import ReportOptions
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.files import replace_file
from nvmebench.findings import Finding
from nvmebench.flags import with_keywords
from nvmebench.observer import Observer
from nvmebench.report.content import Content
from nvmebench.report.figures import draw_sections
from nvmebench.report.formats import render_csv, render_markdown, render_page, render_prometheus
from nvmebench.runs.folder import REPORT
from nvmebench.runs.report import Report
from nvmebench.runs.side_by_side import latest_metrics, run_labels, side_by_side

COMPARISON_FOLDER = Path("nvmebench-comparison")
# Those of best.json's fields that stand for a run among others.
_SUMMARY_FIELDS = (
    *("kind", "verdict", "key", "gain", "host", "nvme_path", "ranks", "hosts", "findings"),
    *("read_bytes_per_second", "write_bytes_per_second", "read_interval", "write_interval"),
    *("step_seconds", "peak_ram_bytes", "by_host"),
)


@dataclass(frozen=True)
class ReportResult:
    headline: str
    findings: list[Finding]
    files: list[Path]
    # Each run's verdict, speeds and findings, under best.json's names.
    runs: list[dict[str, Any]] = field(default_factory=list)


def _summary(report: Report) -> dict[str, Any]:
    fields = {name: value for name, value in vars(report.best).items() if name in _SUMMARY_FIELDS}
    return {"run": report.run.folder, "created": report.run.plan.created, "headline": report.headline, **fields}


def _frames(report: Report) -> dict[str, pd.DataFrame]:
    return {"samples": exported_samples(report.run), **report.frames(report.run)}


def _files(reports: Sequence[Report], content: Content, kind: str) -> Iterator[tuple[str, bytes]]:
    if kind == "html":
        yield REPORT, render_page(content).encode()
    elif kind == "md":
        yield "report.md", render_markdown(content).encode()
    elif kind == "csv":
        frames = {label: _frames(report) for label, report in zip(run_labels(reports), reports, strict=True)}
        for name in dict.fromkeys(name for of_run in frames.values() for name in of_run):
            yield f"{name}.csv", render_csv({label: found[name] for label, found in frames.items() if name in found})
    elif kind == "prom":
        yield "nvmebench.prom", render_prometheus(latest_metrics(reports))
    else:
        further, _ = draw_sections(reports[0].further_sections if len(reports) == 1 else [])
        panels = {panel.name: panel for section in (*further, *content.sections) for panel in section.panels}
        yield from ((f"{name}.{kind}", panel.render(kind)) for name, panel in panels.items())


def report(options: ReportOptions, observer: Observer) -> ReportResult:
    """One run is drawn into its own folder, and a comparison into ./nvmebench-comparison, unless `out` is given."""
    if not options.runs:
        raise InputError("There is nothing to draw. Give at least one run.")
    reports = [open_stored(path).conclude().report() for path in options.runs]
    content = reports[0].content() if len(reports) == 1 else side_by_side(reports)
    folder = options.out or (reports[0].run.folder if len(reports) == 1 else COMPARISON_FOLDER)
    files = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for kind in dict.fromkeys(options.formats):
            for name, data in _files(reports, content, kind):
                replace_file(folder / name, data)
                files.append(folder / name)
    except OSError as error:
        raise NvmebenchError(f"Cannot write to {folder}: {error.strerror}. Give --out a writable directory.") from error
    return ReportResult(content.headline, content.findings, files, list(map(_summary, reports)))


write_report = with_keywords("write_report", report, ReportOptions, "runs")
