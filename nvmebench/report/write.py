"""`report`: draw runs again from their stored samples."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from nvmebench.errors import InputError, NvmebenchError
from nvmebench.files import printable, replace_file
from nvmebench.findings import Finding
from nvmebench.report.content import Content, content_of, run_labels
from nvmebench.report.frames import ranks_frame, samples_frame, settings_frame
from nvmebench.report.markdown import render_markdown
from nvmebench.report.page import render_page
from nvmebench.runs.conclusion import Conclusion, conclude
from nvmebench.runs.folder import REPORT, open_run

FORMATS = ("html", "png", "svg", "md", "csv")
COMPARISON_FOLDER = Path("nvmebench-comparison")


@dataclass(frozen=True)
class ReportResult:
    headline: str
    findings: list[Finding]
    files: list[Path]


def _as_text(value: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)


def _tables(conclusions: Sequence[Conclusion]) -> Iterator[tuple[str, bytes]]:
    samples = [samples_frame(conclusion.run) for conclusion in conclusions]
    tables = {
        "samples": samples,
        "settings": [settings_frame(*pair).reset_index() for pair in zip(conclusions, samples, strict=True)],
        "ranks": [ranks_frame(conclusion.run) for conclusion in conclusions],
    }
    for name, frames in tables.items():
        cleaned = [frame.astype(object).apply(lambda column: column.map(_as_text)) for frame in frames]
        joined = pd.concat(cleaned, keys=map(printable, run_labels(conclusions)), names=["run"]).reset_index("run")
        yield f"{name}.csv", joined.to_csv(index=False).encode()


def _files(conclusions: Sequence[Conclusion], content: Content, kind: str) -> Iterator[tuple[str, bytes]]:
    if kind == "html":
        yield REPORT, render_page(content).encode()
    elif kind == "md":
        yield "report.md", render_markdown(content).encode()
    elif kind == "csv":
        yield from _tables(conclusions)
    else:
        for section in content.sections:
            yield from ((f"{panel.name}.{kind}", panel.render(kind)) for panel in section.panels)


def write_report(
    runs: Sequence[Path], *, out: Path | None = None, formats: Collection[str] = ("html",)
) -> ReportResult:
    """One run is drawn into its own folder, and a comparison into ./nvmebench-comparison, unless `out` is given."""
    if not runs or not formats or not set(formats) <= set(FORMATS):
        raise InputError(f"Give at least one run, and formats from {', '.join(FORMATS)}; got {', '.join(formats)}.")
    conclusions = [conclude(open_run(path)) for path in runs]
    content = content_of(conclusions)
    folder = out or (conclusions[0].run.folder if len(runs) == 1 else COMPARISON_FOLDER)
    files = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for kind in dict.fromkeys(formats):
            for name, data in _files(conclusions, content, kind):
                replace_file(folder / name, data)
                files.append(folder / name)
    except OSError as error:
        raise NvmebenchError(f"Cannot write to {folder}: {error.strerror}. Give --out a writable directory.") from error
    return ReportResult(content.headline, content.findings, files)
