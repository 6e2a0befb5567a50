"""Time and bytes written: the two things that a run spends."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from nvmebench.errors import NvmebenchError
from nvmebench.search.samples import Sample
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
