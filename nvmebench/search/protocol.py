"""What the search asks for, what it gets back, and what it chooses between."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from nvmebench.workload import Op

Stage = Literal["calibrate", "screen", "race", "grid", "import", "gds", "paths", "confirm", "pages", "sustain"]
Side = Literal["baseline", "challenger"]
# The stages whose samples choose the challenger. No reported gain comes from them.
SEARCH_STAGES = ("screen", "race", "grid", "import")


@dataclass(frozen=True)
class Request:
    stage: Stage
    key: str
    op: Op
    size_bytes: int
    repeats: int = 1
    round: int = 0
    # In a paired comparison: which side this is, and how many pairs were fixed before it began.
    side: Side | None = None
    pairs: int | None = None
    # Requests in a row with the same name share one fresh process. None means the long-lived worker.
    process: str | None = None
    huge_pages: bool = False


@dataclass(frozen=True)
class RankSample:
    seconds: float
    cpu_seconds: float
    # What the drive's own counters saw during the timed part, for all ranks on that drive.
    device_read_bytes: int | None = None
    device_written_bytes: int | None = None


@dataclass(frozen=True)
class Sample:
    request: Request
    # The timed part: the slowest rank's wall time, and CPU time and bytes summed over the ranks.
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    moved_bytes: int = 0
    # What the budgets are charged: set-up, warm-up and checks included.
    spent_seconds: float = 0.0
    written_bytes: int = 0
    # Changes whenever the worker is started again, since speeds from different processes do not compare.
    worker: str = ""
    error: str | None = None
    ranks: tuple[RankSample, ...] = ()
    # For saves that continue in the background: how long the caller had to wait.
    blocked_seconds: float | None = None
    notes: dict[str, str] = field(default_factory=dict)

    @property
    def seconds_per_byte(self) -> float:
        return self.seconds / self.moved_bytes

    @property
    def bytes_per_second(self) -> float:
        return self.moved_bytes / self.seconds


class Sampler(Protocol):
    def write_cost(self, request: Request) -> int:
        """Bytes that this request would write now, on all ranks, creating its files included."""

    def sample(self, request: Request, expected_seconds: float, left_seconds: float) -> Sample:
        """Measure, or give up after `left_seconds`. A setting that fails gives a sample with `error` set."""


@dataclass(frozen=True)
class Candidate:
    key: str
    # Ordered quantities that speed may depend on. Similar candidates lend each other evidence.
    factors: tuple[float, ...] = ()
    threads: int = 1
    large_blocks: bool = False
    # The best member of each group is kept as an alternative.
    groups: frozenset[str] = frozenset()
    # False for something measured only for comparison.
    eligible: bool = True


@dataclass(frozen=True)
class Budget:
    seconds: float
    written_bytes: float

    def scaled(self, share: float) -> "Budget":
        return Budget(self.seconds * share, self.written_bytes * share)

    def __add__(self, other: "Budget") -> "Budget":
        return Budget(self.seconds + other.seconds, self.written_bytes + other.written_bytes)

    def __sub__(self, other: "Budget") -> "Budget":
        return Budget(self.seconds - other.seconds, self.written_bytes - other.written_bytes)

    def times_in(self, other: "Budget") -> float:
        """How many times this cost fits into `other`."""
        by_time = other.seconds / self.seconds if self.seconds else float("inf")
        return min(by_time, other.written_bytes / self.written_bytes) if self.written_bytes else by_time


NOTHING = Budget(0, 0)
