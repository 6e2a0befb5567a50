"""The state of one search: its samples so far, the candidates that failed, and what is left of the budgets."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from nvmebench.errors import NvmebenchError
from nvmebench.findings import Finding
from nvmebench.observer import SILENT, Observer
from nvmebench.search.budget import NOTHING, Budget, BudgetSpent, CostEstimator, CostModel, spent_on
from nvmebench.search.samples import IMPORT_STAGE, Request, Sample, failed_keys, in_stages

MAX_FAILURES_IN_A_ROW = 3
MAX_FAILURES = 8


class TooManyFailures(NvmebenchError):
    """There is no point in going on with this stage."""


class DeadEnd(NvmebenchError):
    """The search has nothing left to try, so resuming it would not help."""


class Sampler(Protocol):
    """`drive` has the one that times transfers, and `jobs` the one that launches a job."""

    def has_compiled(self) -> bool:
        """In the sample that is being taken. No budget is charged for that time."""
        return False

    def setup_bytes(self, request: Request) -> int:
        """What must be written, as things stand, before this request can be measured."""
        return 0

    def sample(self, request: Request, expected_seconds: float, left: Budget) -> Sample:
        """Measure, or raise BudgetSpent at the end of `left`. A candidate that fails gives a sample with an error."""


def failure_finding(sample: Sample) -> Finding:
    key = sample.request.key
    if not sample.wrong_data:
        return Finding("warning", "failed", f"{key} failed: {sample.error}", code="setting-failed")
    seen = f"{key} is disqualified, because data came back wrong with it: {sample.error}."
    return Finding(
        "error",
        "wrong data",
        seen,
        "Check the drive and the kernel log before you train on this machine.",
        code="wrong-data",
    )


class Session:
    """Decisions depend only on the seed and the samples.

    A resumed run starts with its `recorded` samples, and each stage takes only what is still missing. So it does not
    matter which release's search asked for them.

    `before_writing` is told how much may be written before the next sample is recorded. If the run is stopped first,
    that comes back as `unrecorded_bytes`, and the next sample is charged for it.
    """

    def __init__(
        self,
        sampler: Sampler,
        model: CostModel,
        budget: Budget,
        seed: int,
        *,
        observer: Observer = SILENT,
        recorded: Sequence[Sample] = (),
        record: Callable[[Sample], None] = lambda sample: None,
        unrecorded_bytes: int = 0,
        before_writing: Callable[[int], None] = lambda written_bytes: None,
    ) -> None:
        self.model = model
        self.weights = model.weights
        self.costs = CostEstimator(model)
        self.budget = budget
        self.spent = spent_on(recorded)
        self.random = random.Random(seed)
        self.observer = observer
        self.imported = in_stages(recorded, IMPORT_STAGE)
        self.samples = [sample for sample in recorded if sample.request.stage != IMPORT_STAGE]
        # Crashes at the very end are what stopped the run, and say little about their candidates.
        while (
            self.samples and self.samples[-1].error and not (self.samples[-1].wrong_data or self.samples[-1].ruled_out)
        ):
            self.samples.pop()
        self.failed = failed_keys(self.samples)
        for sample in self.samples:
            if not sample.error:
                self.costs.learn(sample)
        self._sampler, self._record, self._before_writing = sampler, record, before_writing
        self._unrecorded_bytes = unrecorded_bytes
        self._failures = self._failures_in_a_row = 0
        self._label, self._done, self._total = "", 0, 0

    @property
    def left(self) -> Budget:
        return self.budget - self.spent - Budget(0, self._unrecorded_bytes)

    def left_after(self, *stages: str) -> Budget:
        """What was left when only these stages had run. Shares taken from this stay the same on resuming."""
        return self.budget - spent_on(self.taken(*stages))

    def taken(self, *stages: str) -> list[Sample]:
        return in_stages(self.samples, *stages)

    def begin(self, label: str, samples: int) -> None:
        """With 0, the number of samples is unknown."""
        self._label, self._done, self._total = label, 0, samples
        self.observer.progress(label, 0, samples or None)

    def end(self) -> None:
        """The stage needed no more samples than it has taken."""
        if self._done < self._total:
            self.observer.progress(self._label, self._done, self._done)

    def affords(self, requests: Sequence[Request], reserve: Budget = NOTHING) -> bool:
        spare = self.left - reserve
        cost = sum(map(self.costs.of_request, requests), NOTHING)
        setups = {(request.size_bytes, self._sampler.setup_bytes(request)) for request in requests}
        written = cost.written_bytes + sum(setup_bytes for _, setup_bytes in setups)
        return cost.seconds <= spare.seconds and (not written or written <= spare.written_bytes)

    def take(self, request: Request) -> Sample:
        if not self.affords([request]):
            raise BudgetSpent(
                f"The budget ran out in the {request.stage} stage, after {self.spent}. "
                "Raise --time-budget or --write-budget."
            )
        cost = self.costs.of_request(request)
        if written := int(cost.written_bytes) + self._sampler.setup_bytes(request):
            self._before_writing(self._unrecorded_bytes + written)
        sample = self._sampler.sample(request, cost.seconds, self.left)
        sample, self._unrecorded_bytes = replace(sample, written_bytes=sample.written_bytes + self._unrecorded_bytes), 0
        self._record(sample)
        self.samples.append(sample)
        self.spent += spent_on([sample])
        self._done += 1
        self.observer.progress(self._label, self._done, max(self._total, self._done) if self._total else None)
        if sample.error or request.key in self.failed:
            self.failed = failed_keys(self.samples)
        if sample.error:
            self._count_failure(sample)
        else:
            self._failures_in_a_row = 0
            self.costs.learn(sample)
        return sample

    def _count_failure(self, sample: Sample) -> None:
        if sample.wrong_data:
            self.observer.warn(failure_finding(sample))
        if sample.request.process:  # A fresh process's failure says nothing about the worker or the drive.
            return
        self._failures += 1
        self._failures_in_a_row += 1
        if self._failures >= MAX_FAILURES or self._failures_in_a_row >= MAX_FAILURES_IN_A_ROW:
            raise TooManyFailures(
                f"Stopped after {self._failures} failed samples. The last, {sample.request.key}: {sample.error}"
            )

    def take_all(self, requests: Sequence[Request]) -> list[Sample]:
        """Stops at the first failure."""
        taken = []
        for request in requests:
            taken.append(self.take(request))
            if taken[-1].error:
                break
        return taken

    def trial(self, requests: Sequence[Request], reserve: Budget) -> None:
        """Take one candidate's samples, unless it has failed before or they would eat into `reserve`."""
        if requests and requests[0].key not in self.failed and self.affords(requests, reserve):
            self.take_all(requests)
