"""Time and bytes written: the two things that a run spends, and what the next sample will cost of each."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import median

from nvmebench.errors import NvmebenchError
from nvmebench.search.samples import Request, Sample, SampleSize
from nvmebench.units import format_duration, format_size


class BudgetSpent(NvmebenchError):
    """The next sample would break a hard limit."""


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

    def at_most(self, other: "Budget") -> "Budget":
        return Budget(min(self.seconds, other.seconds), min(self.written_bytes, other.written_bytes))

    def at_least(self, other: "Budget") -> "Budget":
        return Budget(max(self.seconds, other.seconds), max(self.written_bytes, other.written_bytes))

    def times_in(self, other: "Budget") -> float:
        """How many times this cost fits into `other`."""
        by_time = other.seconds / self.seconds if self.seconds else math.inf
        return min(by_time, other.written_bytes / self.written_bytes) if self.written_bytes else by_time

    def __str__(self) -> str:
        time = format_duration(max(0, self.seconds)) if self.seconds < UNLIMITED_SECONDS / 2 else "any time"
        size = format_size(max(0, self.written_bytes)) if self.written_bytes < UNLIMITED_BYTES / 2 else "any amount"
        return f"{time} and {size} of writes"


NOTHING = Budget(0, 0)
# These stand for "no limit". Unlike infinity, they can be stored, scaled and subtracted from themselves.
UNLIMITED_SECONDS, UNLIMITED_BYTES = 1e9, 2**62
UNLIMITED = Budget(UNLIMITED_SECONDS, UNLIMITED_BYTES)


def spent_on(samples: Iterable[Sample]) -> Budget:
    return sum((Budget(sample.spent_seconds, sample.written_bytes) for sample in samples), NOTHING)


# What starting Python and importing DeepSpeed is taken to cost until a fresh process has been timed.
FRESH_PROCESS_SECONDS = 8.0
# Checks cost up to one and a half times the timed part, and messages a few milliseconds. The rest was set-up.
_MAX_SPENT_RATIO, _MESSAGE_SECONDS = 2.5, 0.005
_RECENT_RATES, _RECENT_STARTS = 15, 5
# The key under which the costs of all candidates are pooled.
TYPICAL = ""


class CostModel:
    """What a command knows of a sample before it is taken. As it stands: steps that write nothing."""

    # Each op's share of the work, in the order in which a trial takes them.
    weights: Mapping[str, float] = {"step": 1.0}

    def work(self, request: Request) -> int:
        """The steps or bytes that will be timed."""
        return request.repeats

    def written_bytes(self, request: Request) -> int:
        return 0

    def setup_bytes(self, size_bytes: int) -> int:
        """What a new worker writes once, before its first sample of this size."""
        return 0


class CostEstimator:
    def __init__(self, model: CostModel) -> None:
        self._model = model
        self._rates: dict[tuple[str, str], deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT_RATES))
        self._start_seconds: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT_STARTS))
        # What a stream took beyond its length: its last pass, and the checks.
        self._overruns: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT_RATES))
        self._last_process: str | None = None

    def learn(self, sample: Sample) -> None:
        request = sample.request
        if request.stream and request.process is None:
            if request.file_sets > 1 and sample.written_bytes > self._model.written_bytes(request):
                return  # Its time went into writing the files.
            for key in (request.key, TYPICAL):
                self._overruns[key].append(max(0.0, sample.spent_seconds - request.stream.total_seconds))
        elif request.process is None:
            # A read that came with a write was charged nothing, but the next one may stand alone.
            charged = min(sample.spent_seconds, sample.seconds * _MAX_SPENT_RATIO + _MESSAGE_SECONDS)
            for key in (request.key, TYPICAL):
                self._rates[key, request.op].append(max(sample.seconds, charged) / self._model.work(request))
        elif request.process != self._last_process:
            for key in (request.key, TYPICAL):
                self._start_seconds[key].append(max(0.0, sample.spent_seconds - self.of_request(request).seconds))
        self._last_process = request.process

    def _rate(self, key: str, op: str) -> float:
        """Seconds charged for a unit of work: the candidate's own, else the typical scaled by its other op."""
        if self._rates[key, op]:
            return median(self._rates[key, op])
        typical = median(self._rates[TYPICAL, op] or [0.0])
        for other in self._model.weights:
            if self._rates[key, other]:
                return typical * median(self._rates[key, other]) / median(self._rates[TYPICAL, other])
        return typical

    def of_request(self, request: Request) -> Budget:
        """In a worker that is running and set up."""
        if request.stream:
            overruns = self._overruns[request.key] or self._overruns[TYPICAL] or [0.0]
            seconds = request.stream.total_seconds + median(overruns)
        else:
            seconds = self._model.work(request) * self._rate(request.key, request.op)
        return Budget(seconds, self._model.written_bytes(request))

    def of_trial(self, size: SampleSize, key: str = TYPICAL, *, fresh_process: bool = False) -> Budget:
        """A trial is one sample of each op."""
        cost = sum((self.of_request(size.request("", key, op)) for op in self._model.weights), NOTHING)
        if not fresh_process:
            return cost
        starts = self._start_seconds[key] or self._start_seconds[TYPICAL] or [FRESH_PROCESS_SECONDS]
        return cost + Budget(median(starts), 0)
