"""The plan of a run over `aio` settings."""

from dataclasses import dataclass
from typing import Literal, TypeVar

from nvmebench.drive.transfers.plan import TransferPlan
from nvmebench.errors import InputError
from nvmebench.settings import Setting
from nvmebench.workload import PLAIN
from nvmebench.zero.models.model import JobFlags

Engine = Literal["aio", "gds"]


@dataclass(frozen=True, kw_only=True)
class AioPlan(TransferPlan):
    engine: Engine = "aio"
    huge_pages: bool = False
    sustain: bool = False
    # On a GPU, each part of the workload goes as it does in a job. Release 0.1.0 moved all of it to and from the GPU.
    job_paths: bool = False
    # As they were given. None in runs of release 0.1.0, which guessed at more shapes, and in those of `tune`.
    job_flags: JobFlags | None = None
    # Release 0.1.0 gave these to every plan, so programs may read them.
    checkpoint_bytes: None = None
    checkpoint_aio: None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            for key in (self.baseline, *self.grid_keys):
                Setting.from_key(key)
        except InputError as error:
            raise ValueError(str(error).rstrip(".")) from None

    @property
    def is_like_a_job(self) -> bool:
        """Only what a job can send through cuFile went that way."""
        parts = {traffic.name for traffic in self.workload.traffic}
        only_reads = "write" not in self.workload.weights
        return only_reads or (self.job_paths and PLAIN not in parts)

    @property
    def grid_keys(self) -> list[str]:
        """Those that cannot run included."""
        return [*self.settings, *(key for keys in self.left_out.values() for key in keys)]


A = TypeVar("A", bound=AioPlan)
