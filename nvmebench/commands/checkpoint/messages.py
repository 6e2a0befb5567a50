"""What the ranks are told when checkpoints are timed."""

from nvmebench.settings import Setting
from nvmebench.workers.messages import Message


class CheckpointOptions(Message):
    layers: int
    width: int
    methods: tuple[str, ...]
    aio: Setting
    ranks_per_host: int


class SharedFolder(Message):
    """From rank 0 to the others."""

    path: str


class TimeMethod(Message):
    key: str
    op: str
