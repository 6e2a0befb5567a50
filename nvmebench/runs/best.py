"""best.json: a run's result, and all that `apply` needs to know about the run."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from nvmebench.change import Change
from nvmebench.findings import Finding
from nvmebench.host.health import Health
from nvmebench.runs.migrations import upgrade_best
from nvmebench.search.stats import Gain
from nvmebench.settings import Setting
from nvmebench.stored import from_document

Interval = tuple[float, float]
Verdict = Literal[
    "improved",
    "leaner",
    "no-gain",
    "slower",
    "unconfirmed",
    "passed",
    "failed",
    "measured",
    "same",
    "faster",
    "inconclusive",
]


@dataclass(frozen=True, kw_only=True)
class Result:
    """What every kind of run has. An experiment may add its own fields in a subclass."""

    kind: str = "sweep"
    verdict: Verdict
    # The chosen candidate.
    key: str | None = None
    gain: Gain | None = None
    pairs: int = 0
    # Candidates with which data came back wrong.
    disqualified: tuple[str, ...] = ()
    # Where rank 0 measured.
    nvme_path: str | None = None
    host: str | None = None
    fs_id: str | None = None
    health: tuple[Health, ...] = ()
    ranks: int = 1
    hosts: int = 1
    written_bytes: int = 0
    measuring_seconds: float = 0.0
    findings: tuple[Finding, ...] = ()


R = TypeVar("R", bound=Result)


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
    env: dict[str, str] = field(default_factory=dict)
    # Read time on ordinary pages over that on huge pages, with the chosen setting and with the baseline.
    env_gain: Gain | None = None
    env_gain_baseline: Gain | None = None
    gds: GdsOutcome | None = None
    sustained_bytes_per_second: float | None = None

    @property
    def chosen(self) -> Measured:
        speeds = self.read_bytes_per_second, self.write_bytes_per_second
        return Measured(self.key or "", self.aio, *speeds, self.read_interval, self.write_interval)


@dataclass(frozen=True, kw_only=True)
class KeptLayout(Change):
    """The best with which an existing checkpoint still loads. It was launched, but not confirmed."""

    estimated_ratio: float
    step_seconds: float
    peak_ram_bytes: int


@dataclass(frozen=True, kw_only=True)
class JobBest(Best):
    """The result of a run that tuned a whole job. `aio` is what the job has once `changes` are made."""

    changes: dict[str, Any]
    cpus: str | None = None
    step_seconds: float | None = None
    peak_ram_bytes: int | None = None
    # A job that does not train has no checkpoint to resume.
    trains: bool = True
    # Whether some of its parameters do not train. Where that was not stored, some may be frozen.
    has_frozen: bool = True
    # Whether it was tuned for DeepSpeed alone, and whether the config with `changes` needs `nvmebench run`.
    stock: bool = False
    requires_run: bool = False
    # The measured job's own values for the keys that are tuned, by dotted key. None where it had none.
    own_values: dict[str, Any] = field(default_factory=dict)
    # Only where `changes` alter the layout of checkpoints.
    keeping_layout: KeptLayout | None = None

    @property
    def tuning(self) -> Change:
        return Change(self.changes, self.env, self.cpus)


def read_best(document: dict[str, Any], where: str) -> Best:
    return from_document(JobBest if "changes" in document else Best, upgrade_best(document), where)
