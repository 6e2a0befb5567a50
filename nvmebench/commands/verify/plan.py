"""The plans of runs that take real steps, and the result of one that compares two configs."""

from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from nvmebench.change import Change
from nvmebench.commands.verify.synthetic import Synthetic
from nvmebench.jobs.command_plan import CommandPlan
from nvmebench.runs.best import Result
from nvmebench.runs.plan import Plan, require
from nvmebench.units import counted
from nvmebench.zero.aio import target_version
from nvmebench.zero.job import Job
from nvmebench.zero.models.model import flag_words
from nvmebench.zero.traffic import launch_bytes

NEW, OLD = "config", "against"
MIN_PAIRS = 2


@dataclass(frozen=True)
class SidePlan:
    name: str
    # Scaled to the synthetic model, with absolute paths to swap under.
    config: dict[str, Any]
    # What is added to the environment's variables.
    env: dict[str, str] = field(default_factory=dict)

    @property
    def job(self) -> Job:
        return Job(self.config, target_version())


@dataclass(frozen=True, kw_only=True)
class JobPlan(Plan):
    """A synthetic job, and the configs that it runs with."""

    sides: dict[str, SidePlan]
    synthetic: Synthetic
    steps: int
    device: str

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.synthetic.rows and min(self.synthetic.width, *self.synthetic.rows) > 0, "its model is impossible")
        require(self.steps > 0, "it has no steps")
        paths = {side.job.nvme_path(block) for side in self.sides.values() for block in side.job.swapping}
        require(not paths or paths == set(self.directories), "its configs swap elsewhere than in its directories")

    def job_of(self, side: SidePlan) -> Job:
        return replace(side.job, model=self.synthetic.model, ranks=self.ranks)

    def launch_bytes(self, side: SidePlan, steps: int) -> int:
        return launch_bytes(self.job_of(side), steps)

    @property
    def job_words(self) -> str:
        size = f"{self.synthetic.model.parameters / 1e6:.0f}M parameters in {len(self.synthetic.rows)} layers"
        flags = " ".join(flag_words(self.synthetic.flags))
        ranks = f", in {counted(self.ranks, 'rank')}" if self.ranks > 1 else ""
        return f"{size} on the {self.device.upper()}{ranks}{f', with {flags}' if flags else ''}"


def _require_pairs(plan: "VerifyPlan | CommandVerifyPlan") -> None:
    require(set(plan.sides) == {NEW, OLD} and plan.baseline == OLD, "it does not have two sides")
    require(plan.pairs >= MIN_PAIRS, "it has too few pairs")


@dataclass(frozen=True, kw_only=True)
class VerifyPlan(JobPlan):
    pairs: int

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_pairs(self)


@dataclass(frozen=True, kw_only=True)
class CommandSide(Change):
    name: str
    file: str
    # The tuned blocks of its file.
    config: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class CommandVerifyPlan(CommandPlan):
    sides: dict[str, CommandSide]
    pairs: int
    # Whether the launch line names one of the sides' files.
    names_config: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_pairs(self)


Compared = TypeVar("Compared", VerifyPlan, CommandVerifyPlan)


@dataclass(frozen=True)
class SideResult:
    name: str
    # The median step of each process.
    step_seconds: tuple[float, ...]
    io_share: float
    losses: tuple[float, ...]
    # What this side alone was given.
    env: dict[str, str] = field(default_factory=dict)
    # Only with the user's own command.
    peak_ram_bytes: int | None = None
    # The geometric mean of `step_seconds` over the pairs that decide, so that the gain is the two sides' quotient.
    mean_step_seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class StepResult(Result):
    """A side is None, and so is `losses_agree`, until it has been trained."""

    config: SideResult | None
    against: SideResult | None
    losses_agree: bool | None
    parameters: int
    device: str
