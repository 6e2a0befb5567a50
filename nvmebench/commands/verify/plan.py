"""The plans and the results of the three kinds of `verify`."""

from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from nvmebench.change import Change
from nvmebench.commands.launching import CommandPlan
from nvmebench.commands.options import VerifyOptions
from nvmebench.jobs.synthetic import Synthetic
from nvmebench.measurements import Outcome
from nvmebench.runs.best import Result
from nvmebench.runs.plan import Plan, require
from nvmebench.units import counted
from nvmebench.zero.aio import target_version
from nvmebench.zero.job import Job
from nvmebench.zero.models.model import flag_words
from nvmebench.zero.traffic import launch_bytes

NEW, OLD = "config", "against"
# The sides beside the config under DeepSpeed alone: the same with nothing on NVMe, and under `nvmebench run`.
CONTROL, RUN = "control", "run"
# The ways to resume and to export, under the names of the functions. The first two are those that users rely on.
RESUME, EXPORT = "load_checkpoint", "zero_to_fp32"
RESTORE, SWAP_EXPORT, GATHERED_EXPORT = "restore_nvme_optimizer", "nvme_fp32_state_dict", "save_16bit_model"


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
class SyntheticPlan(Plan):
    """A synthetic job, and the configs that it runs with."""

    options: VerifyOptions
    sides: dict[str, SidePlan]
    synthetic: Synthetic
    device: str

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.synthetic.rows and min(self.synthetic.width, *self.synthetic.rows) > 0, "its model is impossible")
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


@dataclass(frozen=True, kw_only=True)
class VerifyPlan(SyntheticPlan):
    def __post_init__(self) -> None:
        super().__post_init__()
        require(set(self.sides) == {NEW, OLD} and self.baseline == OLD, "it does not have two sides")


@dataclass(frozen=True, kw_only=True)
class CommandSide(Change):
    name: str
    file: str
    # The tuned blocks of its file.
    config: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class CommandVerifyPlan(CommandPlan):
    options: VerifyOptions
    sides: dict[str, CommandSide]
    # Whether the launch line names one of the sides' files.
    names_config: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        require(set(self.sides) == {NEW, OLD} and self.baseline == OLD, "it does not have two sides")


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
    # Older runs of the synthetic job have none.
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


@dataclass(frozen=True, kw_only=True)
class ProofPlan(SyntheticPlan):
    """A config that swaps nothing is its own control."""

    # Whether the user's config starts only under `nvmebench run`, so that the verdict is about that side.
    requires_run: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            NEW in self.sides and set(self.sides) - {RUN} == {NEW, self.baseline}, "it lacks its config or its control"
        )

    @property
    def judged(self) -> str:
        return RUN if self.requires_run and RUN in self.sides else NEW


@dataclass(frozen=True, kw_only=True)
class CheckpointProof:
    # None if it has not been tried yet, or if the control failed too, so that the config cannot be blamed.
    resume_exact: bool | None = None
    export_correct: bool | None = None
    # By way, for those that were tried. `config` is under DeepSpeed alone, and `run` under `nvmebench run`.
    config: dict[str, Outcome]
    control: dict[str, Outcome]
    run: dict[str, Outcome] = field(default_factory=dict)
    deepspeed: str
    tensors: int
    sub_groups: int = 0
    swapped_sub_groups: int = 0
    # Trained tensors that had their untrained values again once the checkpoint was loaded.
    reverted_tensors: int = 0
    # Rank 0's, in the steps after the checkpoint.
    losses: tuple[float, ...] = ()
    resumed_losses: tuple[float, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ProofResult(Result):
    checkpoint: CheckpointProof
    parameters: int
    device: str
    requires_run: bool = False
