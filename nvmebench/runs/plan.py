"""plan.json and machine.json: what a run set out to measure, and where."""

from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Literal

from nvmebench.findings import Finding
from nvmebench.host.place import Place
from nvmebench.runs.best import Kind
from nvmebench.search.sizing import Limits
from nvmebench.settings import Setting
from nvmebench.workload import Workload


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


@dataclass(frozen=True)
class Plan:
    kind: Kind
    created: str
    # The words after `nvmebench` that repeat the run.
    command: tuple[str, ...]
    directories: tuple[str, ...]
    ranks: int
    workload: Workload
    baseline: str
    # The keys of all that can run, and of the rest by reason.
    settings: tuple[str, ...]
    limits: Limits
    left_out: dict[str, tuple[str, ...]] = field(default_factory=dict)
    strategy: Literal["race", "grid"] = "race"
    engine: Literal["aio", "gds"] = "aio"
    device: Literal["cpu", "cuda"] = "cpu"
    time_budget_seconds: float | None = None
    # What start-up and the report leave of the time budget.
    measuring_seconds: float = 0.0
    huge_pages: bool = False
    sustain: bool = False
    torchrun: bool = False
    seed: int = 0
    findings: tuple[Finding, ...] = ()
    checkpoint_bytes: int | None = None
    checkpoint_aio: Setting | None = None


@dataclass(frozen=True)
class Machine:
    """One place for each rank. Imported logs have none."""

    places: tuple[Place, ...] = ()
