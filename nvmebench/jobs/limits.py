"""The conditions of a launch that is compared with others, and the limits at which it is stopped."""

import math
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from nvmebench.errors import NvmebenchError
from nvmebench.jobs.ram import JobRam
from nvmebench.runtime.node_ram import reserved_ram_bytes, spare_ram_bytes
from nvmebench.search.budget import BudgetSpent
from nvmebench.units import format_size


class OutOfRam(NvmebenchError):
    """The job was stopped at its limit, or before it could exhaust the machine."""


@dataclass(frozen=True, kw_only=True)
class TrialSetup:
    seed: int = 0
    # By dotted key. None removes the key.
    changes: Mapping[str, Any] = field(default_factory=dict)
    # The ZeRO stage of the configs that get them. With None, all do that use ZeRO.
    stage: int | None = None
    # Whether an earlier launch has shown that the job never trains, whatever its config and its script suggest.
    only_infers: bool = False
    # The whole environment.
    env: Mapping[str, str]
    # For all of the job's processes together.
    ram_bytes: float = math.inf
    written_bytes: float = math.inf
    # On time.monotonic(). Compiling moves it back.
    deadline: float = math.inf
    # A scratch folder that the job may write to for real, and that outlasts the launch.
    shared_folder: Path | None = None


class Usage:
    """What a trial has taken so far."""

    def __init__(self, trial: TrialSetup, ram: JobRam) -> None:
        self._trial, self._ram, self._reserved_bytes = trial, ram, reserved_ram_bytes()
        self._written: dict[int, int] = {}
        self.compile_seconds = 0.0

    @property
    def peak_ram_bytes(self) -> int:
        return self._ram.peak_bytes

    @property
    def written_bytes(self) -> int:
        return sum(self._written.values())

    def read(self, pids: Collection[int]) -> None:
        for pid in pids:
            with suppress(psutil.Error):
                self._written[pid] = psutil.Process(pid).io_counters().write_bytes

    def enforce(self) -> None:
        trial = self._trial
        if self.peak_ram_bytes > trial.ram_bytes:
            raise OutOfRam(f"It was stopped when it took more than {format_size(trial.ram_bytes)} of RAM.")
        if spare_ram_bytes() < self._reserved_bytes:
            raise OutOfRam(f"It was stopped when less than {format_size(self._reserved_bytes)} of RAM was left.")
        if self.written_bytes > trial.written_bytes:
            raise BudgetSpent("The write budget ran out while the job ran. Raise --write-budget.")
        if time.monotonic() > trial.deadline + self.compile_seconds:
            raise BudgetSpent("The time budget ran out while the job ran. Raise --time-budget.")
