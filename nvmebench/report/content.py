"""What a report says, whatever its format: about one run, or about several side by side."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import pandas as pd

from nvmebench.checkpoint import methods
from nvmebench.findings import Finding
from nvmebench.report import summary
from nvmebench.report.canvas import Section, shorten, styled
from nvmebench.report.figures import rows_panel, run_sections
from nvmebench.report.frames import samples_frame, settings_frame
from nvmebench.report.summary import Table
from nvmebench.runs.conclusion import Conclusion
from nvmebench.runs.folder import BEST
from nvmebench.units import GIB, format_size, format_speed

# What is shown, and what it is sorted by.
Cell = tuple[str, float | str]


@dataclass(frozen=True)
class Content:
    headline: str
    tone: str
    remarks: list[str]
    # Titled blocks of text to copy.
    blocks: list[tuple[str, str]]
    findings: list[Finding]
    table: Table
    sections: list[Section]
    facts: list[tuple[str, str]]
    settings_header: tuple[str, ...] = ()
    settings: list[list[Cell]] = field(default_factory=list)


def _number(value: float, show: Callable[[float], str] = "{:.2f}".format) -> Cell:
    return ("", "") if pd.isna(value) else (show(value), float(value))


def _settings(conclusion: Conclusion, table: pd.DataFrame) -> tuple[tuple[str, ...], list[list[Cell]]]:
    checkpoint = conclusion.best.kind == "checkpoint"
    names = ("Method",) if checkpoint else ("Block", "Depth", "Threads", "Single submit", "Overlap")
    header = ("Place", *names, "Read GiB/s", "Write GiB/s", "Reads", "Writes", "CPU s/GiB", "Status")
    rows = []
    for row in table.itertuples():
        if checkpoint:
            what: list[Cell] = [(methods.describe(row.Index),) * 2]
        else:
            what = [
                _number(row.block_size, format_size),
                *((str(n), n) for n in (row.queue_depth, row.intra_op_parallelism)),
            ]
            what += [(str(switch).lower(),) * 2 for switch in (row.single_submit, row.overlap_events)]
        roles = {"chosen": conclusion.best.key, "baseline": conclusion.run.plan.baseline}
        status = f"same as {row.detail}" if row.status == "same" else ": ".join(filter(None, [row.status, row.detail]))
        status = ", ".join(
            [
                *(role for role, key in roles.items() if key == row.Index),
                *["gds_handle"] * (row.use_gds is True),
                status,
            ]
        )
        speeds = [_number(speed / GIB) for speed in (row.read_bytes_per_second, row.write_bytes_per_second)]
        counts = [_number(count, str) for count in (row.read_samples, row.write_samples)]
        rows.append(
            [
                _number(row.place, str),
                *what,
                *speeds,
                *counts,
                _number(row.cpu_seconds_per_byte * GIB),
                (status, status),
            ]
        )
    return header, rows


def _one_run(conclusion: Conclusion) -> Content:
    best, samples = conclusion.best, samples_frame(conclusion.run)
    table = settings_frame(conclusion, samples)
    if best.aio:
        step = summary.apply_lines(conclusion, conclusion.run.folder / BEST)
        blocks = [("The aio block", summary.aio_block(best.aio)), ("To apply it", step)]
    else:
        blocks = summary.snippets(conclusion)
    return Content(
        summary.verdict_sentence(best),
        best.verdict,
        summary.side_results(conclusion),
        blocks,
        list(best.findings),
        summary.result_table(conclusion),
        run_sections(conclusion, samples, table),
        summary.circumstances(conclusion),
        *_settings(conclusion, table),
    )


def run_labels(conclusions: Sequence[Conclusion]) -> list[str]:
    return [f"{number}: {os.path.basename(os.path.abspath(c.run.folder))}" for number, c in enumerate(conclusions, 1)]


def differences(conclusions: Sequence[Conclusion]) -> list[Finding]:
    """Where the runs' speeds do not mean the same thing."""
    aspects: dict[str, Callable[[Conclusion], object]] = {
        "workload": lambda c: c.run.plan.workload.describe(),
        "transfer size": lambda c: format_size(c.best.workload["size_bytes"]),
        "number of ranks": lambda c: c.best.ranks,
        "tensor device": lambda c: c.run.plan.device,
        "baseline": lambda c: summary.name_of(c.best.baseline),
        "way of measuring": lambda c: "confirmed on fresh samples" if c.confirmation else "unconfirmed, so flattered",
        "host": lambda c: c.best.host or "unknown",
        "DeepSpeed version": lambda c: next((p.versions.get("deepspeed") for p in c.run.machine.places), "unknown"),
    }
    findings = []
    for aspect, value_of in aspects.items():
        values = [str(value_of(conclusion)) for conclusion in conclusions]
        if len(set(values)) > 1:
            each = "; ".join(f"run {number}: {value}" for number, value in enumerate(values, 1))
            findings.append(Finding("warning", aspect, f"Not comparable in {aspect} ({each})."))
    seen = "Each run had its own process and moment, which alone can move a speed by tens of percent."
    return [*findings, Finding("note", "processes", seen, "Trust a run's own gain over a small gap between runs.")]


def _comparison(conclusions: Sequence[Conclusion]) -> Content:
    labels, groups = run_labels(conclusions), {}
    rows: list[tuple[str, ...]] = []
    for number, (label, conclusion) in enumerate(zip(labels, conclusions, strict=True), 1):
        best, samples = conclusion.best, samples_frame(conclusion.run)
        speeds = (format_speed(best.read_bytes_per_second), format_speed(best.write_bytes_per_second))
        rows.append((label, best.verdict, summary.name_of(summary.pick_of(best)), *speeds, str(best.gain or "")))
        samples = samples[samples.stage == "confirm"] if conclusion.confirmation else samples
        for role, key in (("baseline", conclusion.run.plan.baseline), ("chosen", best.key)):
            found = samples[(samples.setting == key) & samples.error.isna()]
            if len(found):
                groups[f"{number}: {shorten(label.partition(': ')[2], 20)}\n{role}"] = found.assign(
                    value=found.bytes_per_second / GIB
                )
    with styled():
        panels = [rows_panel("comparison", "Each run's baseline and chosen setting", groups)] if groups else []
    findings = differences(conclusions)
    unlike = [finding.key for finding in findings if finding.severity == "warning"]
    outcome = f"they differ in {', '.join(unlike)}" if unlike else "they were measured alike"
    return Content(
        f"{len(conclusions)} runs side by side; {outcome}.",
        "comparison",
        [f"{label}. {summary.verdict_sentence(c.best)}" for label, c in zip(labels, conclusions, strict=True)],
        [],
        findings,
        Table(("Run", "Verdict", "Chosen", "Read", "Write", "Gain over its baseline"), rows),
        [Section("Speeds", "Each dot is one sample, and each bar a median.", panels)] if panels else [],
        [(f"Run {n}: {name}", text) for n, c in enumerate(conclusions, 1) for name, text in summary.circumstances(c)],
    )


def content_of(conclusions: Sequence[Conclusion]) -> Content:
    return _one_run(conclusions[0]) if len(conclusions) == 1 else _comparison(conclusions)
