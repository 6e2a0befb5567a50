"""Starting a fresh process for a command, and saying what mode cuFile ran in."""

import os
from functools import cache
from pathlib import Path

from nvmebench.drive.child.messages import Seals
from nvmebench.drive.child.subprocess_engine import SubprocessEngine, SubprocessFailed
from nvmebench.drive.gds_mode import logged_cause, mode_of_process
from nvmebench.drive.messages import AioOptions, Measure
from nvmebench.host.gpu import kernel_path
from nvmebench.host.sysfs import read_value

_LOG = Path("cufile.log")


class Launcher:
    def __init__(self, options: AioOptions, gpu: int | None) -> None:
        self._options, self._gpu = options, gpu
        self._process: str | None = None
        self._engine: SubprocessEngine | None = None
        # Unknown until a GDS process has run, with cuFile's fallback forbidden if it can.
        self._needs_fallback: bool | None = None
        self._kernel_path = cache(kernel_path)

    def engine_for(self, command: Measure, seals: Seals) -> SubprocessEngine:
        """The process that the command names, started and warmed up with one whole read if it is new."""
        if self._engine and command.process == self._process:
            return self._engine
        self.release()
        if command.setting.use_gds and self._needs_fallback is None:
            try:
                engine, self._needs_fallback = self._spawn(command, seals, fallback=False), False
            except SubprocessFailed:
                engine, self._needs_fallback = self._spawn(command, seals, fallback=True), True
        else:
            engine = self._spawn(command, seals, fallback=bool(self._needs_fallback))
        self._engine, self._process = engine, command.process
        return engine

    def release(self) -> None:
        if self._engine:
            self._engine.stop()
        self._engine = None

    def _spawn(self, command: Measure, seals: Seals, *, fallback: bool) -> SubprocessEngine:
        _LOG.unlink(missing_ok=True)
        env = {"CUFILE_LOGFILE_PATH": str(_LOG.absolute()), "CUFILE_ALLOW_COMPAT_MODE": str(fallback).lower()}
        # DeepSpeed points cuFile at "$PWD/local_cufile.json".
        env["PWD"] = os.getcwd()
        engine = SubprocessEngine(env)
        try:
            engine.begin(self._options, self._gpu, command.setting)
            engine.adopt_files(command.size_bytes, command.file_sets, seals)
            engine.arm(command.setting, "read")
            engine.run()
            engine.verify()
        except SubprocessFailed as error:
            engine.stop()
            raise SubprocessFailed(f"{error}{logged_cause(read_value(_LOG))}") from None
        except RuntimeError:
            engine.stop()
            raise
        return engine

    def gds_mode(self) -> tuple[str, str]:
        return mode_of_process(bool(self._needs_fallback), read_value(_LOG), self._kernel_path())
