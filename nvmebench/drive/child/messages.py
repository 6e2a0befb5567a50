"""Between a rank and an engine in another process: one message for each of the engine's methods."""

from nvmebench.aio_setting import Setting
from nvmebench.drive.messages import AioOptions
from nvmebench.drive.workers.messages import Message

# For each file, the first stamp and the checksum of its last write.
Seals = dict[str, tuple[int, int]]


class Begin(Message):
    options: AioOptions
    gpu: int | None
    setting: Setting


class AdoptFiles(Message):
    size_bytes: int
    file_sets: int
    seals: Seals


class Arm(Message):
    setting: Setting
    op: str


class Run(Message):
    pass


class Verify(Message):
    read_follows: bool


class GetSeals(Message):
    pass


class Ran(Message):
    seconds: float
    cpu_seconds: float


class CurrentSeals(Message):
    seals: Seals
