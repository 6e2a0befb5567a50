"""Between the parent and a process that trains."""

from typing import Any

from nvmebench.commands.verify.synthetic import Synthetic
from nvmebench.workers.messages import Message


class TrainingOptions(Message):
    config: dict[str, Any]
    synthetic: Synthetic
    # Where several ranks on GPUs meet.
    rendezvous_file: str


class Step(Message):
    # Equal numbers give equal inputs, in any process.
    batch: int = 0


class Stepped(Message):
    seconds: float
    io_seconds: float
    loss: float


class ReadWeights(Message):
    pass


class Weights(Message):
    """A hash of each tensor, in the precision that the model computes in. Only rank 0's reply counts."""

    digests: dict[str, str]
    error: str | None = None


class Save(Message):
    folder: str


class Saved(Message):
    sub_groups: int
    swapped_sub_groups: int


class Resume(Message):
    folder: str
    # Whether `restore_nvme_optimizer` follows DeepSpeed's own loading.
    restores: bool


class Export(Message):
    folder: str
    way: str
    trained_only: bool = False
