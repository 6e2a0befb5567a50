"""What the search asks for and what it gets back. These are also the lines of a run's journal."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from nvmebench.change import Change
from nvmebench.measurements import CheckpointTest, Notes, RankSample, Series, Step

Side = Literal["baseline", "challenger"]
SIDES: tuple[Side, ...] = ("baseline", "challenger")
# Samples that another program took, each in a process of its own and in no known order.
IMPORT_STAGE = "import"
# The stages whose samples choose the challenger. No reported gain comes from them.
SEARCH_STAGES = ("screen", "race", "grid", IMPORT_STAGE)


@dataclass(frozen=True)
class Stream:
    """Work without a pause, for a length of time: after a rest, an untimed lead-in and then the timed part."""

    seconds: float
    lead_in_seconds: float = 0.0
    rest_seconds: float = 0.0

    @property
    def total_seconds(self) -> float:
        return self.rest_seconds + self.lead_in_seconds + self.seconds

    @staticmethod
    def max_lead_in(repeats: int) -> int:
        """A quarter is always left to be timed."""
        return repeats * 3 // 4


@dataclass(frozen=True)
class Request:
    stage: str
    # The candidate. Only its command knows what the key stands for.
    key: str
    # The part of the work that is timed, such as `read`, `write` or `step`.
    op: str
    size_bytes: int = 0
    repeats: int = 1
    round: int = 0
    # In a paired comparison: which side this is, and after how many pairs it is next judged.
    side: Side | None = None
    pairs: int | None = None
    # Requests in a row with the same name share one fresh process. None means the long-lived worker.
    process: str | None = None
    huge_pages: bool = False
    # In a comparison that may stop early: the level of the interval when it is next judged.
    confidence: float | None = None
    # With a stream, `repeats` is only the most that it may take, lead-in included.
    stream: Stream | None = None
    # Passes take turns on so many copies of a pass's files, so that no cache holds the ones that come next.
    file_sets: int = 1
    # How often the drive had been seen to slow down before. Samples from either side of a drop do not compare.
    drops: int = 0


@dataclass(frozen=True)
class Sample:
    """One trial of one candidate: a timed transfer, or a launch of a job."""

    request: Request
    # The timed part: its wall time, and CPU time and bytes summed over the ranks.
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
    notes: Notes = field(default_factory=Notes)
    # The error is that data came back wrong, which disqualifies the candidate for good.
    wrong_data: bool = False
    # The steps that `seconds` covers, where work is counted in steps instead of bytes.
    steps: int = 0
    # The share by which the way of timing alone may be off, also if every sample gives the same figure.
    resolution: float = 0.0
    series: Series = field(default_factory=Series)
    # The error is that the candidate broke a limit, so that trying it again would be of no use.
    ruled_out: bool = False
    # The rest is for launches of a job. A setting of a drive needs no `change`, since its key spells it out.
    change: Change | None = None
    # For all ranks together, for the GPU with the most, and the number in the model.
    peak_ram_bytes: int = 0
    peak_gpu_bytes: int = 0
    parameters: int = 0
    # With nvmebench's swapper: the peak without the optimizer's states that it kept in RAM.
    least_ram_bytes: int | None = None
    # The step that `seconds` is for, on each rank.
    rank_steps: tuple[Step, ...] = ()
    checkpoint: CheckpointTest | None = None

    @property
    def work(self) -> int:
        return self.steps or self.moved_bytes

    @property
    def cost(self) -> float:
        """Seconds a step, or seconds a byte. The search minimises this."""
        return self.seconds / self.work

    @property
    def bytes_per_second(self) -> float:
        return self.moved_bytes / self.seconds


@dataclass(frozen=True)
class SampleSize:
    """The bytes of one rank's pass, if there are passes, and how often each op is repeated in a sample."""

    size_bytes: int = 0
    repeats: Mapping[str, int] = field(default_factory=dict)
    stream: Stream | None = None
    huge_pages: bool = False
    file_sets: int = 1
    drops: int = 0

    def request(self, stage: str, key: str, op: str, number: int = 0) -> Request:
        shared = {name: value for name, value in vars(self).items() if name != "repeats"}
        return Request(stage, key, op, repeats=self.repeats.get(op, 1), round=number, **shared)

    def unless_recorded(self, samples: Sequence[Sample]) -> "SampleSize":
        """A stage that has begun keeps its size, because samples of different sizes do not compare."""
        if not samples:
            return self
        first = samples[0].request
        recorded = {sample.request.op: sample.request.repeats for sample in samples}
        repeats = {**self.repeats, **recorded} if first.size_bytes == self.size_bytes else recorded
        file_sets = self.file_sets if first.size_bytes == self.size_bytes else first.file_sets
        return SampleSize(first.size_bytes, repeats, first.stream, first.huge_pages, file_sets, first.drops)


def in_stages(samples: Iterable[Sample], *stages: str) -> list[Sample]:
    return [sample for sample in samples if sample.request.stage in stages]


def disqualified_keys(samples: Iterable[Sample]) -> set[str]:
    return {sample.request.key for sample in samples if sample.wrong_data}


def failed_keys(samples: Sequence[Sample]) -> set[str]:
    """The candidates that cannot be chosen. Only a crash is forgiven, once the same op has worked."""
    latest = {(sample.request.key, sample.request.op): sample for sample in samples}
    ruled_out = {sample.request.key for sample in samples if sample.ruled_out}
    return {key for (key, _), sample in latest.items() if sample.error} | ruled_out | disqualified_keys(samples)


def median_sample(samples: Sequence[Sample]) -> Sample:
    """By time. Of two in the middle, the faster."""
    return sorted(samples, key=lambda sample: sample.seconds)[(len(samples) - 1) // 2]
