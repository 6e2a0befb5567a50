"""Running the real ds_nvme_tune, and journalling each of its logs as it is finished."""

import json
import shutil
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nvmebench.aio_setting import Setting
from nvmebench.commands.sweep.spec_files import expand_grid, spanning
from nvmebench.commands.tune.logs import log_files, parse_log
from nvmebench.drive.messages import RunProgram
from nvmebench.drive.workers.process import ChildProcess
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.host.toolchain import child_environment
from nvmebench.knobs import AXES
from nvmebench.observer import Observer
from nvmebench.runs.journal import Journal
from nvmebench.search.samples import IMPORT_STAGE, Request, Sample
from nvmebench.units import format_duration, short_size
from nvmebench.workload import OPS

LOGS = "ds_nvme_tune_logs"
_POLL_SECONDS = 0.5
_SHOWN_LINES = 10


def _sweep_config(settings: Sequence[Setting]) -> dict[str, object]:
    """Always complete: a key that is left out gets the wrong label in the log's name."""
    grid = spanning(settings)
    return {
        "block_size": [short_size(size) for size in grid.block_size or ()],
        "queue_depth": grid.queue_depth,
        "sequential_requests": [not overlap for overlap in grid.overlap_events or ()],
        "single_submit": grid.single_submit,
        "io_parallel": grid.parallelism,
    }


def whole_grids(settings: Sequence[Setting]) -> Iterator[Sequence[Setting]]:
    """ds_nvme_tune only takes a whole grid, so any other set of settings is split into several."""
    span = spanning(settings)
    if len(expand_grid(span)) == len(settings):
        yield settings
        return
    axis = next(axis for axis in AXES if len(getattr(span, axis)) > 1)
    for value in getattr(span, axis):
        yield from whole_grids([setting for setting in settings if getattr(setting, AXES[axis].name) == value])


class DsNvmeTune:
    """`folders` are our scratch folders. `flags` are its own, apart from the grid and the directions."""

    def __init__(
        self,
        folders: Sequence[Path],
        flags: Sequence[str],
        timeout_seconds: float,
        journal: Journal,
        observer: Observer,
    ) -> None:
        self._folders, self._home, self._flags = folders, folders[0], flags
        self._timeout_seconds, self._journal, self._observer = timeout_seconds, journal, observer
        self._read: set[Path] = set()
        self._total = 0

    def measure(self, grid: Sequence[Setting], ops: Collection[str], size_bytes: int) -> None:
        """What the journal lacks of this grid."""
        program = shutil.which("ds_nvme_tune", path=child_environment()["PATH"])
        if not program:
            raise NvmebenchError("ds_nvme_tune was not found. It comes with DeepSpeed: reinstall that here.")
        self._total = len(grid) * len(ops)
        by_ops: dict[tuple[str, ...], list[Setting]] = {}
        for setting in grid:
            by_ops.setdefault(tuple(self._missing_ops(setting, ops)), []).append(setting)
        for missing, settings in by_ops.items():
            for part in whole_grids(settings) if missing else ():
                self._run(program, part, missing)
                self._record_failures(part, missing, size_bytes)

    def _record_failures(self, settings: Sequence[Setting], ops: Collection[str], size_bytes: int) -> None:
        for setting in settings:
            for op in self._missing_ops(setting, ops):
                request = Request(IMPORT_STAGE, setting.key, op, size_bytes)
                self._journal.append(Sample(request, error=f"its {op} log in {LOGS} ends without a speed"))

    def _missing_ops(self, setting: Setting, ops: Collection[str]) -> list[str]:
        done = {sample.request.op for sample in self._journal.samples if sample.request.key == setting.key}
        return [op for op in ops if op not in done]

    def _run(self, program: str, settings: Sequence[Setting], ops: Collection[str]) -> None:
        # It splits paths at spaces and colons, so it only gets to see short links to our scratch folders.
        links = {self._home / f"drive{number}": folder / "data" for number, folder in enumerate(self._folders)}
        for link, data in links.items():
            data.mkdir()
            link.symlink_to(data)
        (self._home / "grid.json").write_text(json.dumps(_sweep_config(settings)))
        arguments = [sys.executable, program, "--nvme_dir", *(link.name for link in links), *self._flags]
        arguments += ["--sweep_config", "grid.json", "--log_dir", LOGS, *(f"--no_{op}" for op in OPS if op not in ops)]
        self._read = set()
        child = ChildProcess("nvmebench.commands.tune.child", self._home)
        try:
            child.send(RunProgram(arguments=tuple(arguments)))
            self._watch(child, settings[0].use_gds)
            self._require_speeds(child, len(settings) * len(ops))
        finally:
            child.stop()
            self._collect(settings[0].use_gds)
            if self._journal.samples:
                self._keep(log_files(self._home / LOGS))
            shutil.rmtree(self._home / LOGS, ignore_errors=True)
            for link, data in links.items():
                link.unlink()
                shutil.rmtree(data)

    def _watch(self, child: ChildProcess, use_gds: bool) -> None:
        started, deadline, has_ended = -1, 0.0, False
        while not has_ended:
            has_ended = child.connection.poll(_POLL_SECONDS)
            count = self._collect(use_gds)
            if count > started:
                started, deadline = count, time.monotonic() + self._timeout_seconds
            self._observer.progress("Running ds_nvme_tune", len(self._journal.samples), self._total)
            if time.monotonic() > deadline and not has_ended:
                raise NvmebenchError(
                    f"ds_nvme_tune made no progress for {format_duration(self._timeout_seconds)} and was stopped. "
                    "If the drive is that slow, raise --timeout or lower --io_size."
                )

    def _collect(self, use_gds: bool) -> int:
        """Journal the logs that now have a speed. Returns how many logs have been begun."""
        files = log_files(self._home / LOGS)
        for file in (file for file in files if file not in self._read):
            with suppress(InputError):
                log = parse_log(file.name, file.read_text(errors="replace"))
                self._read.add(file)
                self._keep([file])  # First, because a resume does not measure a stored sample again.
                self._journal.append(replace(log, setting=replace(log.setting, use_gds=use_gds)).sample())
        return len(files)

    def _keep(self, files: Sequence[Path]) -> None:
        for file in files:
            copy = self._journal.folder / file.relative_to(self._home)
            with suppress(OSError):
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, copy)

    def _require_speeds(self, child: ChildProcess, expected: int) -> None:
        """Its exit status says little: 0 after many failures, and 1 after a good run with --no_read or --no_write."""
        files = log_files(self._home / LOGS)
        if len(files) < expected or not self._journal.samples:
            silent = [file.read_text(errors="replace") for file in files if file not in self._read]
            output = "\n".join(silent[-1].splitlines()[-_SHOWN_LINES:]) if silent else child.last_output()
            raise NvmebenchError(f"ds_nvme_tune gave {len(self._read)} of {expected} speeds. It said:\n{output}")
