"""What a run of `optimize` stores before its search, and what it gives."""

from dataclasses import dataclass, field
from typing import Any

from nvmebench.aio_setting import Setting
from nvmebench.change import Change
from nvmebench.commands.best import JobBest
from nvmebench.commands.launching import CommandPlan
from nvmebench.commands.options import OptimizeOptions
from nvmebench.jobs.samples import PhaseShare
from nvmebench.jobs.synthetic import SyntheticJob
from nvmebench.measurements import Phase
from nvmebench.runs.plan import require
from nvmebench.zero.estimate import Machine
from nvmebench.zero.models.model import Observed
from nvmebench.zero.models.profiled import ProfiledModel

BASELINE = "your config"
STAGE = "launch"
MAX_LAUNCHES = 16


@dataclass(frozen=True, kw_only=True)
class DriveSpeeds:
    """From --best or a short sweep, for all ranks."""

    # None unless it beats the job's own values, as far as is known.
    aio: Setting | None = None
    gain: float = 1.0
    read_bytes_per_second: float | None = None
    write_bytes_per_second: float | None = None
    # What those were measured with, as best.json has it.
    workload: dict[str, Any] = field(default_factory=dict)
    # Such speeds still guide the search, but the result does not pass them on.
    may_be_a_burst: bool = False


@dataclass(frozen=True, kw_only=True)
class ProfiledJob:
    """The job, as its first launch that worked showed it."""

    # The user's own, with "auto" resolved.
    config: dict[str, Any]
    # What that needs in order to run here. The baseline has these changes.
    repairs: Change
    model: ProfiledModel
    observed: Observed
    deepspeed: str
    threads: int
    peak_gpu_bytes: int
    # The model that the config is for, where the one that is launched is cut down.
    whole: ProfiledModel | None = None
    # Whether its launch line or its config brings the repairs of `nvmebench run`.
    is_repaired: bool = False
    # The limit that its launch line or its script gives that command.
    ram_limit_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class OptimizePlan(CommandPlan):
    options: OptimizeOptions
    ram_bytes: int
    # For one GPU. None without any.
    gpu_bytes: int | None
    # Whether the user asked for that, or the job loads a checkpoint.
    keep_layout: bool
    # The file that `apply` is to be given, if it is known.
    config_file: str | None
    # Its RAM is what was free, which may be more or less than the limit.
    machine: Machine
    drive: DriveSpeeds = field(default_factory=DriveSpeeds)
    stand_in: SyntheticJob | None = None
    # Those that it took to repair the config, before the baseline's first.
    earlier_launches: int = 0
    # None in a dry run, which launches nothing.
    profiled: ProfiledJob | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.ram_bytes > 0 and self.baseline == BASELINE, "it has no RAM limit or no baseline")

    @property
    def settled(self) -> dict[str, Any]:
        limits = {"ram": self.options.ram or self.ram_bytes, "gpu_memory": self.options.gpu_memory or self.gpu_bytes}
        return {**super().settled, **limits, "keep_layout": self.keep_layout}


@dataclass(frozen=True, kw_only=True)
class JobFigures:
    """Times and bytes are those of the median launch, and the peaks are the highest of any. All are for the node."""

    key: str
    launches: int
    step_seconds: float
    # The geometric mean over the confirming pairs, so that the gain is the two sides' quotient.
    mean_step_seconds: float
    peak_ram_bytes: int
    peak_gpu_bytes: int | None
    read_bytes_per_step: int
    written_bytes_per_step: int
    written_bytes_per_day: float
    phases: dict[Phase, PhaseShare]


@dataclass(frozen=True, kw_only=True)
class OptimizeResult(JobBest):
    before: JobFigures | None = None
    # The challenger, also if it was not chosen.
    after: JobFigures | None = None
    # For each key of `changes` and `env`, and for `cpus`.
    reasons: dict[str, str] = field(default_factory=dict)
    # None if they could not be compared.
    losses_agree: bool | None = None
    launches: int = 0
    ram_limit_bytes: int = 0
