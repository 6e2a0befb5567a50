"""A rank's two possible replies when it is asked to time a transfer, and what the ranks tell each other meanwhile."""

from nvmebench.search.samples import RankSample
from nvmebench.workers.messages import Message

# How often Linux lets throttled requests through.
BATCH_SECONDS = 0.1


class Timed(Message):
    timing: RankSample
    # From rank 0: the time from the first start to the last end.
    span_seconds: float
    timed_passes: int
    lead_in_passes: int = 0
    # In a stream, when each timed pass ended.
    pass_ends: tuple[float, ...] = ()
    blocked_seconds: float | None = None
    notes: tuple[tuple[str, str], ...] = ()


class Failed(Message):
    error: str
    wrong_data: bool = False


class Span(Message):
    """When one rank's part of a pass ran. Ranks under one kernel share a clock, named by its boot id."""

    clock: str
    start: float
    end: float


class Elapsed(Message):
    """By rank 0's clock, so that all ranks end a stream after the same pass."""

    seconds: float
