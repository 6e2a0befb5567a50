"""Starting the right kind of fresh process for a request, and saying what mode cuFile ran in. Children only."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nvmebench.host.drives import read_value
from nvmebench.host.gpu import direct_path_evidence
from nvmebench.host.limits import HUGE_PAGES_VALUE, HUGE_PAGES_VARIABLE
from nvmebench.measure.engine import Seals
from nvmebench.measure.fresh import FreshEngine, FreshFailed
from nvmebench.search.gds import gds_verdict
from nvmebench.search.protocol import Request
from nvmebench.settings import Setting
from nvmebench.shell import added_to

_LOG = Path("cufile.log")


class Launcher:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._process: str | None = None
        self._engine: FreshEngine | None = None
        self._forkers: dict[bool, FreshEngine] = {}
        # Unknown until a GDS process has run, with cuFile's fallback forbidden if it can.
        self._needs_fallback: bool | None = None
        self._kernel_path = direct_path_evidence() if options["gds"] else None

    def engine_for(self, request: Request, seals: Seals) -> FreshEngine:
        """The process that the request names, started and warmed up with one whole read if it is new."""
        if self._engine and request.process == self._process:
            return self._engine
        self.release()
        if request.stage == "pages":
            engine = self._warm(self._forker(request.huge_pages), request, seals, {**self._options, "gpu": None})
        elif Setting.from_key(request.key).use_gds and self._needs_fallback is None:
            try:
                engine, self._needs_fallback = self._spawn(request, seals, fallback=False), False
            except FreshFailed:
                engine, self._needs_fallback = self._spawn(request, seals, fallback=True), True
        else:
            engine = self._spawn(request, seals, fallback=bool(self._needs_fallback))
        self._engine, self._process = engine, request.process
        return engine

    def release(self) -> None:
        if self._engine and self._engine not in self._forkers.values():
            self._engine.stop()
        self._engine = None

    def _forker(self, huge_pages: bool) -> FreshEngine:
        if not self._forkers:
            tunables = added_to(HUGE_PAGES_VARIABLE, HUGE_PAGES_VALUE)
            self._forkers = {
                False: FreshEngine({}, forks=True),
                True: FreshEngine({HUGE_PAGES_VARIABLE: tunables}, forks=True),
            }
            for forker in self._forkers.values():  # Neither may still be importing while the other is timed.
                forker.begin({**self._options, "gpu": None}, Setting().key)
        return self._forkers[huge_pages]

    def _spawn(self, request: Request, seals: Seals, *, fallback: bool) -> FreshEngine:
        _LOG.unlink(missing_ok=True)
        env = {"CUFILE_LOGFILE_PATH": str(_LOG.absolute()), "CUFILE_ALLOW_COMPAT_MODE": str(fallback).lower()}
        # DeepSpeed points cuFile at "$PWD/local_cufile.json".
        engine = FreshEngine({**env, "PWD": os.getcwd()}, forks=False)
        try:
            return self._warm(engine, request, seals, self._options)
        except FreshFailed:
            engine.stop()
            raise

    @staticmethod
    def _warm(engine: FreshEngine, request: Request, seals: Seals, options: Mapping[str, Any]) -> FreshEngine:
        engine.begin(options, request.key)
        engine.adopt_files(request.size_bytes, seals, writes=request.stage != "pages")
        engine.arm(request.key, "read")
        engine.run()
        engine.verify()
        return engine

    def gds_notes(self) -> dict[str, str]:
        mode, evidence = gds_verdict(bool(self._needs_fallback), read_value(_LOG), self._kernel_path)
        return {"gds_mode": mode, "gds_evidence": evidence}
