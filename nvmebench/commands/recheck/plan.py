"""What a recheck stores: all that it needs of the run that it is held against, and its result."""

import math
from dataclasses import dataclass

from nvmebench.commands.options import RecheckOptions
from nvmebench.commands.recheck.changes import Difference
from nvmebench.commands.recheck.speeds import DriveSpeeds, DriveVerdict
from nvmebench.drive.best import Best
from nvmebench.drive.plan import AioPlan
from nvmebench.findings import Finding
from nvmebench.host.health import Health
from nvmebench.host.ranks import RankInfo
from nvmebench.runs.best import Interval
from nvmebench.runs.plan import require
from nvmebench.search.samples import Stream
from nvmebench.search.stats import Gain


@dataclass(frozen=True, kw_only=True)
class Reference:
    run: str
    created: str
    drives: tuple[DriveSpeeds, ...]
    # How it took a sample.
    size_bytes: int
    repeats: dict[str, int]
    stream: Stream | None
    on_huge_pages: bool
    file_sets: int = 1
    # Its buffers lay beyond the kernel's scattered pages, as a job's do.
    is_padded: bool = False
    # Its speeds are from after the drive had slowed down, which took so many bytes.
    slowed_after_bytes: int | None = None
    # Its buffers were seen to get them. A machine that gives them unasked may have had none free.
    got_huge_pages: bool = False
    # Its streams kept several drives in step, so each is known only to have been as fast as the slowest.
    is_of_slowest: bool = False
    # The share by which its way of timing may be off.
    resolution: float
    # Otherwise its speeds may have been on burst credit.
    looked_for_limit: bool
    # Its own warnings, as far as they bear on its speeds.
    warnings: tuple[Finding, ...] = ()

    @property
    def rounds(self) -> int:
        return min(len(speeds) for drive in self.drives for speeds in drive.speeds.values())

    def counterpart(self, place: RankInfo, ranks: int) -> DriveSpeeds | None:
        """The same directory on the same host, else the middle one among its drives with as many ranks."""
        alike = sorted(
            (drive for drive in self.drives if drive.ranks == ranks),
            key=lambda drive: math.prod(sum(speeds) for speeds in drive.speeds.values()),
        )
        on_host = [drive for drive in alike if drive.place.host == place.host]
        found = [drive for drive in on_host if drive.place.path == place.path] or on_host or alike
        return found[(len(found) - 1) // 2] if found else None


@dataclass(frozen=True, kw_only=True)
class RecheckPlan(AioPlan):
    options: RecheckOptions
    reference: Reference
    tolerance_percent: float
    # Why it measures nothing.
    skipped_because: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.tolerance_percent < 100, "it has an impossible tolerance")
        drives, ops = self.reference.drives, set(self.workload.weights)
        lengths = [{len(speeds) for speeds in drive.speeds.values()} for drive in drives]
        is_whole = all(set(drive.speeds) == ops for drive in drives) and all(len(n) == 1 and min(n) for n in lengths)
        require(self.reference.file_sets > 0, "its reference has no files")
        require(drives and is_whole, "its reference has no speeds")


@dataclass(frozen=True, kw_only=True)
class HostResult:
    """One drive of one host. Speeds are totals over its ranks."""

    host: str
    path: str
    ranks: int
    verdict: DriveVerdict
    # Why it is inconclusive.
    reason: str | None = None
    # Today's speed over the reference's: for the workload, and for each direction.
    gain: Gain | None = None
    read_gain: Gain | None = None
    write_gain: Gain | None = None
    read_bytes_per_second: float | None = None
    write_bytes_per_second: float | None = None
    read_interval: Interval | None = None
    write_interval: Interval | None = None
    reference_read_bytes_per_second: float | None = None
    reference_write_bytes_per_second: float | None = None
    # Its speed over the median of the other drives in this run.
    against_the_rest: Gain | None = None
    lags: bool = False
    changes: tuple[Difference, ...] = ()
    health: tuple[Health, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.host}:{self.path}"


@dataclass(frozen=True, kw_only=True)
class RecheckResult(Best):
    """`verdict`, `reason` and `gain` are those of the drive that fared worst, which comes first in `by_host`."""

    reason: str | None
    tolerance_percent: float
    reference_run: str
    # The rounds that were measured.
    processes: int
    by_host: tuple[HostResult, ...] = ()
    lagging_hosts: tuple[str, ...] = ()
