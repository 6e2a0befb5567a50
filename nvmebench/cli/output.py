"""Results go to standard output, and everything else to standard error. Users' text is never read as markup."""

import dataclasses
import io
import json
import os
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

import click

from nvmebench.files import printable
from nvmebench.findings import Finding
from nvmebench.observer import Observer

_COLOURS = {"ok": "green", "note": "cyan", "warning": "yellow", "error": "red"}
_REDRAW_SECONDS = 0.2


def prepare_streams() -> None:
    """A character that the locale lacks is printed as a question mark."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")


def _write(stream: TextIO | None, text: str) -> None:
    """A reader that has gone, such as `head`, must not stop a run."""
    if stream is None:
        return
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        if stream is sys.stdout and not isinstance(error, BrokenPipeError) and not stream.isatty():
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _painted(text: str, colour: str | None, stream: TextIO | None) -> str:
    wanted = colour and stream and stream.isatty() and not os.environ.get("NO_COLOR")
    return click.style(printable(text), fg=colour) if wanted else printable(text)


def _encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return str(value)


class Output(Observer):
    def __init__(self, *, as_json: bool) -> None:
        self.as_json = as_json
        self.began = time.monotonic()
        # Whether what `say` is given is itself the result, as the plan of a dry run is.
        self.says_result = False
        self._warned: set[Finding] = set()
        self._bar: Any = None
        self._label = ""
        self._drawn = 0.0

    def result(self, text: str = "", colour: str | None = None) -> None:
        self.close()
        if not self.as_json:
            _write(sys.stdout, _painted(text, colour, sys.stdout))

    def document(self, value: Any) -> None:
        self.close()
        if self.as_json:
            _write(sys.stdout, json.dumps(value, indent=2, default=_encode))

    def table(self, rows: Sequence[Sequence[str]]) -> None:
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            self.result("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())

    def checklist(self, findings: Sequence[Finding]) -> None:
        """Findings as the result, one to a line."""
        for finding in findings:
            colour = _COLOURS[finding.severity] if finding.severity in ("warning", "error") else None
            self.result(finding.as_line(), colour)

    def diff(self, text: str) -> None:
        for line in text.splitlines():
            self.result(line, {"+": "green", "-": "red"}.get(line[:1]))

    def say(self, text: str, colour: str | None = None) -> None:
        self.close()
        if self.says_result and not self.as_json and colour is None:
            self.result(text)
        else:
            _write(sys.stderr, _painted(text, colour, sys.stderr))

    def warn(self, finding: Finding) -> None:
        if finding not in self._warned:
            self._warned.add(finding)
            key = f"{finding.key}: " if "." in finding.key else ""
            self.say(f"{finding.severity.capitalize()}: {key}{finding}", _COLOURS[finding.severity])

    def warn_all(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.warn(finding)

    def progress(self, label: str, done: int, total: int | None) -> None:
        changed, self._label = label != self._label, label
        if not (sys.stderr and sys.stderr.isatty()):
            if changed:
                _write(sys.stderr, f"{label}...")
        elif changed or time.monotonic() - self._drawn > _REDRAW_SECONDS:
            if changed or self._bar is None:
                self._start_bar(label, total)
            self._bar.update(self._bar.task_ids[0], completed=done, total=total, refresh=True)
            self._drawn = time.monotonic()

    def step(self, done: int, total: int) -> None:
        if self._bar is None:
            _write(sys.stderr, f"  nvmebench: step {done} of {total}")
        else:
            self._bar.update(self._bar.task_ids[0], description=f"{self._label}, step {done} of {total}", refresh=True)

    def _start_bar(self, label: str, total: int | None) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

        self.close()
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
        )
        # Drawn between samples only: a refresh thread would take CPU from a timed transfer.
        self._bar = Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True)
        self._bar.add_task(label, total=total)
        self._bar.start()

    def close(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.stop()
