"""What the parent asks of the ranks, their replies, and what they tell each other while they time a transfer."""

from nvmebench.aio_setting import Setting
from nvmebench.drive.workers.messages import Message
from nvmebench.measurements import RankSample
from nvmebench.search.samples import Stream
from nvmebench.workload import Workload


class AioOptions(Message):
    workload: Workload
    # The aio slots that a rank's pool of handles may hold.
    pool_slots: int
    gds: bool
    # Otherwise all traffic is moved to and from the GPU, if there is one.
    job_paths: bool = True
    # Turn huge pages off, also where the machine gives them unasked.
    ordinary_pages: bool = False
    # The most memory that is held so that buffers get the pages that a job's would.
    padding_bytes: int = 0


class Measure(Message):
    setting: Setting
    op: str
    size_bytes: int
    repeats: int
    file_sets: int = 1
    # A write is checked by the timed read that comes to its files later, and not by a read of its own.
    checks_later: bool = False
    # Commands in a row with the same name share one fresh process. None means the rank's own.
    process: str | None = None
    huge_pages: bool = False
    # Take a new buffer for this sample. On ordinary pages, speed depends on where a buffer lies.
    new_buffer: bool = False
    # The new buffer gets pages that were freed just before.
    on_freed_pages: bool = False
    stream: Stream | None = None
    # No rank waits for another, which would let its drive earn credit.
    streams_alone: bool = False


class RunProgram(Message):
    arguments: tuple[str, ...]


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
    # Under GPUDirect Storage: whether it really bypassed the CPU, and the evidence for that.
    gds_mode: tuple[str, str] | None = None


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
