"""The plan and the result of a checkpoint proof."""

from dataclasses import dataclass, field

from nvmebench.commands.verify.plan import NEW, JobPlan
from nvmebench.runs.best import Result
from nvmebench.runs.plan import require

# The sides beside the config under DeepSpeed alone: the same with nothing on NVMe, and under `nvmebench run`.
CONTROL, RUN = "control", "run"
# The ways to resume and to export, under the names of the functions. The first two are those that users rely on.
RESUME, EXPORT = "load_checkpoint", "zero_to_fp32"
RESTORE, SWAP_EXPORT, GATHERED_EXPORT = "restore_nvme_optimizer", "nvme_fp32_state_dict", "save_16bit_model"
WAYS = (RESUME, RESTORE, EXPORT, SWAP_EXPORT, GATHERED_EXPORT)


@dataclass(frozen=True, kw_only=True)
class ProofPlan(JobPlan):
    """`steps` are trained before the checkpoint, and as many after it. A config that is its own control has none."""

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


@dataclass(frozen=True)
class Outcome:
    """Of one way to resume or to export."""

    correct: bool
    # Those that differ from the true ones in any bit, or are missing.
    wrong_tensors: int
    # What DeepSpeed said, if it failed aloud.
    error: str | None = None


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
