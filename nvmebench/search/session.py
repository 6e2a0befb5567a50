"""One search's account: the samples so far, what they cost, and what is left of the budgets."""

import random
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from nvmebench.errors import NvmebenchError
from nvmebench.observer import SILENT, Observer
from nvmebench.search.protocol import NOTHING, Budget, Request, Sample, Sampler, Stage
from nvmebench.units import format_duration, format_size
from nvmebench.workload import Op, Workload

FAILURES_IN_A_ROW = 3
MOST_FAILURES = 8
# What starting Python and importing DeepSpeed is taken to cost until a fresh process has been timed.
_FRESH_PROCESS_SECONDS = 8.0


class BudgetSpent(NvmebenchError):
    """The next sample would break a hard limit."""


class KeptFailing(NvmebenchError):
    """So many samples failed that there is no point in going on with this stage."""


@dataclass(frozen=True)
class Shape:
    """How large a sample is: one rank's pass, and how often each direction repeats it."""

    size_bytes: int
    repeats: dict[Op, int] = field(default_factory=dict)

    def request(self, stage: Stage, key: str, op: Op, number: int = 0) -> Request:
        return Request(stage, key, op, self.size_bytes, self.repeats.get(op, 1), number)


class Session:
    """Decisions depend only on the seed and the samples, so feeding a journal back in repeats them."""

    def __init__(
        self, sampler: Sampler, workload: Workload, ranks: int, budget: Budget, seed: int, observer: Observer = SILENT
    ) -> None:
        self.workload = workload
        self.weights = workload.weights
        self.ranks = ranks
        self.budget = budget
        self.random = random.Random(seed)
        self.observer = observer
        self.samples: list[Sample] = []
        self.failed: set[str] = set()
        self.spent = NOTHING
        self._sampler = sampler
        self._failures = 0
        self._rates: dict[tuple[str | None, Op], deque[float]] = defaultdict(lambda: deque(maxlen=15))
        self._start_seconds: deque[float] = deque(maxlen=5)
        self._label, self._done, self._total = "", 0, 0

    @property
    def left(self) -> Budget:
        return self.budget - self.spent

    def begin(self, label: str, samples: int) -> None:
        self._label, self._done, self._total = label, 0, samples
        self.observer.progress(label, 0, samples)

    def _moved_bytes(self, request: Request) -> int:
        return self.workload.pass_bytes(request.op, request.size_bytes) * request.repeats * self.ranks

    def _rate(self, key: str, op: Op) -> float:
        """Seconds charged for each byte: this setting's own, else its other direction's ratio, else the typical."""
        if self._rates[key, op]:
            return median(self._rates[key, op])
        typical = median(self._rates[None, op] or [0.0])
        other: Op = "read" if op == "write" else "write"
        if self._rates[key, other]:
            return typical * median(self._rates[key, other]) / median(self._rates[None, other])
        return typical

    def cost(self, request: Request) -> Budget:
        """The expected cost of a request whose files exist."""
        moved = self._moved_bytes(request)
        return Budget(moved * self._rate(request.key, request.op), moved if request.op == "write" else 0)

    def visit_cost(self, shape: Shape, key: str = "", *, fresh_process: bool = False) -> Budget:
        """The cost of one sample in each direction; without a key, for a typical setting."""
        start = median(self._start_seconds or [_FRESH_PROCESS_SECONDS]) if fresh_process else 0
        return sum((self.cost(shape.request("race", key, op)) for op in self.weights), Budget(start, 0))

    def affords(self, requests: Sequence[Request], reserve: Budget = NOTHING) -> bool:
        spare = self.left - reserve
        written = sum(self._sampler.write_cost(request) for request in requests)
        seconds = sum(self.cost(request).seconds for request in requests)
        return seconds <= spare.seconds and (not written or written <= spare.written_bytes)

    def take(self, request: Request) -> Sample:
        if not self.affords([request]):
            raise BudgetSpent(
                f"The budget of {format_duration(self.budget.seconds)} and {format_size(self.budget.written_bytes)} "
                f"ran out in the {request.stage} stage. Raise --time-budget or --write-budget, or lower --io-size."
            )
        sample = self._sampler.sample(request, self.cost(request).seconds, self.left.seconds)
        self.samples.append(sample)
        self.spent += Budget(sample.spent_seconds, sample.written_bytes)
        self._done += 1
        self.observer.progress(self._label, self._done, max(self._total, self._done))
        if sample.error:
            self._note_failure(sample)
        else:
            self._learn_cost(sample)
        return sample

    def _learn_cost(self, sample: Sample) -> None:
        request = sample.request
        # Checks cost up to one and a half times the timed part. Anything beyond that was set-up, paid once.
        # A read that came with a write costs nothing then, but the next one may stand alone.
        seconds = max(sample.seconds, min(sample.spent_seconds, sample.seconds * 2.5 + 0.005))
        if request.process:
            if len(self.samples) < 2 or self.samples[-2].request.process != request.process:
                self._start_seconds.append(sample.spent_seconds - seconds)
            return
        rate = seconds / self._moved_bytes(request)
        self._rates[request.key, request.op].append(rate)
        self._rates[None, request.op].append(rate)

    def _note_failure(self, sample: Sample) -> None:
        self.failed.add(sample.request.key)
        if sample.request.process:  # A fresh process's failure says nothing about the worker or the drive.
            return
        self._failures += 1
        recent = self.samples[-FAILURES_IN_A_ROW:]
        if (
            self._failures >= MOST_FAILURES
            or sum(bool(s.error and not s.request.process) for s in recent) == FAILURES_IN_A_ROW
        ):
            raise KeptFailing(
                f"Stopped after {self._failures} failed samples. The last, {sample.request.key}: {sample.error}"
            )

    def visit(self, requests: Sequence[Request], reserve: Budget) -> bool:
        """Take one setting's samples, stopping at a failure. False if they would eat into `reserve`."""
        if not self.affords(requests, reserve):
            return False
        for request in requests:
            if self.take(request).error:
                break
        return True
