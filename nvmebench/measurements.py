"""What a sample can hold beside its time and its bytes. These types are stored in a run's journal as they are."""

from dataclasses import dataclass, field
from typing import Literal

Phase = Literal["forward", "backward", "optimizer", "other"]
Op = Literal["read", "write"]
Content = Literal["parameters", "gradients", "optimizer state"]


@dataclass(frozen=True)
class RankSample:
    seconds: float
    cpu_seconds: float
    # What the drive's own counters saw during the timed part, for all ranks on that drive.
    device_read_bytes: int | None = None
    device_written_bytes: int | None = None
    # How much of the rank's buffer was on huge pages, where that was looked at.
    huge_bytes: int | None = None
    # The share of the rank's CPUs that other work took just before the sample.
    busy_cpu_share: float | None = None


@dataclass(frozen=True, kw_only=True)
class Series:
    """Values in the order in which they were measured."""

    # When each pass of a probe for burst credit ended.
    pass_ends: tuple[float, ...] = ()
    # Each timed step of a launch, and the share of the time in which it waited for I/O.
    step_seconds: tuple[float, ...] = ()
    io_shares: tuple[float, ...] = ()
    # The loss of each backward pass. If nothing trains, the last values that each forward pass returned.
    losses: tuple[float, ...] = ()
    outputs: tuple[float, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Notes:
    """The conditions under which a sample was taken."""

    # Whether GPUDirect Storage really bypassed the CPU, and how that is known.
    gds_mode: str | None = None
    gds_evidence: str | None = None
    # The fewest bytes that any rank had on huge pages.
    huge_bytes: int | None = None
    # Hashes of a launched job's config, model and number of ranks.
    job: dict[str, str] = field(default_factory=dict)
    # JSON has no NaN, so a series ends before its first value that is not finite, and this says which that was.
    diverged: str | None = None


@dataclass(frozen=True)
class Transfer:
    phase: Phase
    op: Op
    kind: Content
    moved_bytes: int
    wait_seconds: float


@dataclass(frozen=True)
class Step:
    """One step of a job, on one rank."""

    seconds: float
    phase_seconds: dict[Phase, float]
    transfers: tuple[Transfer, ...]


@dataclass(frozen=True)
class Outcome:
    """The outcome of one way to resume from a checkpoint, or to export it."""

    correct: bool
    # The tensors that differ from the true ones in any bit, or are missing.
    wrong_tensors: int
    # What DeepSpeed said, if it failed aloud.
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class CheckpointTest:
    """What happened when a job was saved, exported and resumed."""

    # By the name of the function that was tried.
    outcomes: dict[str, Outcome]
    sub_groups: int
    swapped_sub_groups: int
    # The trained tensors that had their untrained values again once the checkpoint was loaded.
    reverted_tensors: int = 0
    # Rank 0's losses in the steps after resuming.
    resumed_losses: tuple[float, ...] = ()
