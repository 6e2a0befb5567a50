"""What best.json holds for a run that timed reads and writes."""

from dataclasses import dataclass, field
from typing import Any

from nvmebench.aio_setting import Setting
from nvmebench.findings import Finding
from nvmebench.runs.best import Interval, Result
from nvmebench.search.stats import Gain


@dataclass(frozen=True)
class Measured:
    """A candidate and its speeds. `aio` is None for a way of saving checkpoints."""

    key: str = ""
    aio: Setting | None = None
    read_bytes_per_second: float | None = None
    write_bytes_per_second: float | None = None
    # 95% intervals of those two, where they were confirmed.
    read_interval: Interval | None = None
    write_interval: Interval | None = None


@dataclass(frozen=True)
class Alternative(Measured):
    """Its speeds are the search's estimates. Only one with a `gain` has faced the baseline in pairs of its own."""

    estimated_ratio: float | None = None
    # What it shares with the baseline: "threshold", and "layout" if it also has the same parallelism.
    keeps: tuple[str, ...] = ()
    gain: Gain | None = None


@dataclass(frozen=True)
class GdsOutcome:
    mode: str
    evidence: str
    # The bounce path's time over GDS's, for the best setting of each.
    gain: Gain | None = None
    # Whether only what a job can send through cuFile went that way.
    like_a_job: bool = False


# The codes of the findings that put a run's speeds in doubt.
LASTING_UNKNOWN = "lasting-speed-unknown"  # The drive may have run on burst credit throughout.
NOT_SUSTAINED = "not-sustained"  # The run has no stream.
SUSTAINED_SLOWER = "sustained-slower"  # Its stream was slower than the speeds that it reports.
SLOWED_UNDECIDED = "slowed-undecided"  # The drive slowed down, and the run did not decide again.
UNLIKE_A_JOB = Finding(
    "warning",
    "GDS",
    "The GDS result is for plain reads and writes. A training job only reads its parameters through cuFile, and "
    "use_gds leaves one thread to write them back, so it may be slower with it.",
    "`sweep --engine gds --config CONFIG --model MODEL` decides for the job.",
    code="gds-unlike-a-job",
)


@dataclass(frozen=True, kw_only=True)
class DriveLimit:
    """What holds a drive back once its burst credit is spent. None is a limit that was not met."""

    requests_per_second: float | None = None
    read_bytes_per_second: float | None = None
    write_bytes_per_second: float | None = None
    # The longest that a probe ran on credit, and the most credit that one found, in seconds of the limit.
    burst_seconds: float = 0.0
    credit_seconds: float = 0.0


def has_reads_beside_writes(workload: dict[str, Any]) -> bool:
    """For best.json's `workload`. A write speed that was measured so already pays for those reads."""
    return any(part.get("overlapped") for part in workload.get("traffic", ()))


@dataclass(frozen=True, kw_only=True)
class Best(Result):
    """The result of a run that timed reads and writes."""

    aio: Setting | None
    read_bytes_per_second: float | None = None
    write_bytes_per_second: float | None = None
    read_interval: Interval | None = None
    write_interval: Interval | None = None
    drive_limit: DriveLimit | None = None
    # The memory that the speeds and the gain were measured on.
    on_huge_pages: bool = False
    workload: dict[str, Any] = field(default_factory=dict)
    baseline: Measured | None = None
    challenger: Measured | None = None
    alternatives: tuple[Alternative, ...] = ()
    # Settings that the search measured as clearly slower than the chosen one.
    slower: tuple[str, ...] = ()
    # By key, for the settings that were measured: the estimated speed over the chosen one's.
    speed_ratios: dict[str, float] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    # Read time on ordinary pages over that on huge pages. The second is known only if the baseline was tried on both.
    env_gain: Gain | None = None
    env_gain_baseline: Gain | None = None
    # The same for ordinary pages that were just freed, if huge pages are advised only because of those.
    env_gain_just_freed: Gain | None = None
    gds: GdsOutcome | None = None
    # The stream's write speed, or its read speed if it wrote nothing, and the bytes over which its speeds held.
    sustained_bytes_per_second: float | None = None
    sustained_over_bytes: int | None = None
    # What the run had written, or read if its workload writes nothing, when the drive last slowed down for good.
    slowed_after_bytes: int | None = None

    @property
    def may_be_a_burst(self) -> bool:
        """A job cannot count on these speeds."""
        codes = (LASTING_UNKNOWN, NOT_SUSTAINED, SUSTAINED_SLOWER, SLOWED_UNDECIDED)
        return any(finding.code in codes for finding in self.findings)

    @property
    def chosen(self) -> Measured:
        speeds = self.read_bytes_per_second, self.write_bytes_per_second
        return Measured(self.key or "", self.aio, *speeds, self.read_interval, self.write_interval)
