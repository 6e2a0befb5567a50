"""What the parent asks of the ranks and of the process that runs ds_nvme_tune."""

from nvmebench.search.samples import Stream
from nvmebench.settings import Setting
from nvmebench.workers.messages import Message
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


class Measure(Message):
    setting: Setting
    op: str
    size_bytes: int
    repeats: int
    # Commands in a row with the same name share one fresh process. None means the rank's own.
    process: str | None = None
    huge_pages: bool = False
    # Take a new buffer for each pass, or for the stream. On ordinary pages, speed depends on where a buffer lies.
    new_buffer: bool = False
    stream: Stream | None = None
    # No rank waits for another, which would let its drive earn credit.
    streams_alone: bool = False


class RunProgram(Message):
    arguments: tuple[str, ...]
