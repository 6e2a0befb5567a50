"""plan.json: what a run set out to measure."""

import math
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar

from nvmebench.findings import Finding
from nvmebench.flags import Options
from nvmebench.shell import command_line


def require(condition: object, otherwise: str) -> None:
    """For a plan's `__post_init__`. A stored plan that fails this is reported as damaged."""
    if not condition:
        raise ValueError(otherwise)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A command adds its own fields in a subclass, and names the model of its `options` there."""

    kind: str
    created: str
    # What the user gave, and the same as the words after `nvmebench` that repeat the run.
    options: Options
    command: tuple[str, ...]
    directories: tuple[str, ...]
    ranks: int
    # The key of the candidate that the others have to beat.
    baseline: str
    # The user's budgets, which a resumed run may have raised. None means the command's default.
    time_budget_seconds: float | None = None
    write_budget_bytes: int | None = None
    # What start-up and the report leave of the time budget; 0 until measuring has begun.
    measuring_seconds: float = 0.0
    # What started its ranks, if they lie on several nodes.
    launcher: str = ""
    seed: int = 0
    findings: tuple[Finding, ...] = ()
    resumable: bool = True

    def __post_init__(self) -> None:
        require(self.command, "it has no command")
        require(self.ranks > 0, "it has no ranks")
        budgets = (self.time_budget_seconds or 0, self.write_budget_bytes or 0, self.measuring_seconds)
        require(all(0 <= budget < math.inf for budget in budgets), "it has an impossible budget")

    @property
    def settled(self) -> dict[str, Any]:
        """The values that the plan has worked out for options that were left out. A resumed run may spell them out."""
        return {"ranks": self.ranks}

    def resume_advice(self, folder: object, *flags: str) -> str:
        if not self.resumable:
            return ""
        name = self.kind.partition(" -- ")[0]
        launcher = f" under the same {self.launcher} command" if self.launcher else ""
        # A stored launch line is never run: it may lack words, and a run folder may come from anyone.
        launch_line = ("--", "COMMAND") if getattr(self.options, "command", None) else ()
        line = command_line("nvmebench", *name.split(), "--resume", folder, *flags, *launch_line)
        return f"Continue{launcher} with: {line}"


P = TypeVar("P", bound=Plan)


class CommonFields(TypedDict):
    """The fields of a new plan that do not depend on its command."""

    kind: str
    created: str
    options: Any
    command: tuple[str, ...]
    directories: tuple[str, ...]
    ranks: int
    time_budget_seconds: float | None
    write_budget_bytes: int | None
    launcher: str
    seed: int
    resumable: bool
