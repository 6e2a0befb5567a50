"""plan.json and machine.json: what a run set out to measure, and where."""

import math
from dataclasses import dataclass
from itertools import takewhile
from typing import TypedDict, TypeVar

from nvmebench.findings import Finding
from nvmebench.host.ranks import RankInfo


def require(condition: object, otherwise: str) -> None:
    """For a plan's `__post_init__`. A stored plan that fails this is reported as damaged."""
    if not condition:
        raise ValueError(otherwise)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What every kind of run has. An experiment adds its own fields in a subclass."""

    kind: str
    created: str
    # The words after `nvmebench` that repeat the run.
    command: tuple[str, ...]
    directories: tuple[str, ...]
    ranks: int
    # The key of the candidate that the others have to beat.
    baseline: str
    # The user's budgets; None means the experiment's default.
    time_budget_seconds: float | None = None
    write_budget_bytes: int | None = None
    # What start-up and the report leave of the time budget; 0 until the workers have started.
    measuring_seconds: float = 0.0
    # What started its ranks, if they lie on several nodes. Release 0.1.0 only stored `torchrun`.
    launcher: str = ""
    torchrun: bool = False
    seed: int = 0
    findings: tuple[Finding, ...] = ()
    resumable: bool = True

    def __post_init__(self) -> None:
        require(self.ranks > 0, "it has no ranks")
        budgets = (self.time_budget_seconds or 0, self.write_budget_bytes or 0, self.measuring_seconds)
        require(all(0 <= budget < math.inf for budget in budgets), "it has an impossible budget")

    @property
    def launched_by(self) -> str:
        return "torchrun" if self.torchrun else self.launcher

    @property
    def resume_words(self) -> tuple[str, ...]:
        """What follows `--resume RUN`."""
        return ()

    def flag(self, name: str) -> str | None:
        """The value that this flag had in the command. The flags of a job's launch line do not count."""
        words = list(takewhile("--".__ne__, self.command))
        return words[words.index(name) + 1] if name in words[:-1] else None


P = TypeVar("P", bound=Plan)


class CommonFields(TypedDict):
    """Those of a new plan that `execute` fills in."""

    kind: str
    created: str
    directories: tuple[str, ...]
    ranks: int
    time_budget_seconds: float | None
    write_budget_bytes: int | None
    launcher: str
    torchrun: bool
    seed: int


@dataclass(frozen=True)
class Machine:
    """One place for each rank. Imported logs have none."""

    places: tuple[RankInfo, ...] = ()
