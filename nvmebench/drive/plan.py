"""The plan of a run that times reads and writes, and what its samples cost."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from typing import Literal, TypeVar

from nvmebench.aio_setting import Setting
from nvmebench.errors import InputError
from nvmebench.runs.plan import Plan, require
from nvmebench.search.budget import Budget, CostModel
from nvmebench.search.samples import SEARCH_STAGES, Request, Sample, in_stages
from nvmebench.units import GIB
from nvmebench.workload import OPS, PLAIN, Workload

Strategy = Literal["race", "grid"]
Device = Literal["cpu", "cuda"]

# What one drive's default write budget allows for deciding: a base, and more for a fast drive and for each further
# rank. The cap is on the whole budget.
BASE_WRITE_BUDGET = 10 * GIB
FAST_BYTES_PER_SECOND = 8 * GIB
_SECONDS_OF_EXTRA_SPEED = 5
_BYTES_PER_FURTHER_RANK = 2 * GIB
MAX_WRITE_BUDGET = 256 * GIB
# Trials in a search that was cut down to make room for a size that the user or the job asks for.
REDUCED_TRIALS = 64
DEFAULT_SECONDS = 3600.0
_MAX_BYTES = 2**62


@dataclass(frozen=True)
class JobScale:
    """How large the job is for which a sweep decides. Sizes are for one rank."""

    # A pass with tensors like the job's, and the files that the job swaps to.
    pass_bytes: int
    working_set_bytes: int
    # What the job writes in two steps, or reads if it writes nothing.
    stream_bytes: int
    # What the default write budget allows: for deciding, and for the working set and the stream.
    deciding_bytes: int
    lasting_bytes: int
    # Whether the working set and the stream are those of the user's model.
    is_known: bool = False


@dataclass(frozen=True)
class Limits:
    """What is known before calibration. A budget of None is the default, which depends on the drive."""

    # The largest pass that RAM and disk have room for.
    largest_bytes: int
    drives: int = 1
    io_bytes: int | None = None
    write_budget_bytes: int | None = None
    # Trials that the default budget must have room for, at the size that is chosen.
    least_visits: int = 0
    # The most memory that a worker holds so that its buffers get the pages that a job's would.
    padding_bytes: int = 0
    # Without this, a run is confirmed at the size of its search, and ends there.
    job: JobScale | None = None

    def deciding_budget(
        self, ranks: int, bytes_per_second: float = 0.0, size_bytes: int = 0, needed_bytes: int = 0
    ) -> float:
        """The part of the default write budget that is for all but the working set and the stream."""
        ranks_each = ranks / self.drives
        extra_speed = max(0.0, bytes_per_second / self.drives - FAST_BYTES_PER_SECOND)
        grown = BASE_WRITE_BUDGET + _SECONDS_OF_EXTRA_SPEED * extra_speed + _BYTES_PER_FURTHER_RANK * (ranks_each - 1)
        for_job = self.job.deciding_bytes if self.job else 0
        needed = ranks * max(self.least_visits * size_bytes, REDUCED_TRIALS * (self.io_bytes or 0), for_job)
        return max(grown * self.drives, needed, needed_bytes)

    def write_budget(
        self, ranks: int, bytes_per_second: float = 0.0, size_bytes: int = 0, needed_bytes: int = 0
    ) -> int:
        wanted = self.deciding_budget(ranks, bytes_per_second, size_bytes, needed_bytes)
        wanted += ranks * self.job.lasting_bytes if self.job else 0
        return self.write_budget_bytes or int(min(MAX_WRITE_BUDGET * self.drives, wanted))


def _is_possible(workload: Workload) -> bool:
    return 0 < workload.align_bytes < _MAX_BYTES and all(
        min(traffic.read_bytes, traffic.write_bytes, traffic.per_wait - 1, traffic.tensor_bytes or 0) >= 0
        and 0 < traffic.read_bytes + traffic.write_bytes < _MAX_BYTES
        for traffic in workload.traffic
    )


@dataclass(frozen=True, kw_only=True)
class TransferPlan(Plan):
    workload: Workload
    # The keys of all that can run, and of the rest by reason.
    settings: tuple[str, ...]
    left_out: dict[str, tuple[str, ...]] = field(default_factory=dict)
    limits: Limits
    strategy: Strategy = "race"
    device: Device = "cpu"

    def __post_init__(self) -> None:
        limits = self.limits
        super().__post_init__()
        require(self.settings, "it has no settings")
        require(self.workload.traffic and _is_possible(self.workload), "its workload is impossible")
        sizes: tuple[int, ...] = (limits.largest_bytes, limits.drives, limits.io_bytes or 1, limits.least_visits + 1)
        sizes += (limits.padding_bytes + 1, *(astuple(limits.job)[:-1] if limits.job else ()))
        require(all(0 < size < _MAX_BYTES for size in sizes), "it has an impossible size")

    def could_have_taken(self, sample: Sample) -> bool:
        request = sample.request
        return request.op in OPS and min(request.size_bytes, request.file_sets) > 0 and not sample.steps

    def default_budget(self) -> Budget:
        return Budget(DEFAULT_SECONDS, self.limits.write_budget(self.ranks))

    def pass_bytes(self, samples: Sequence[Sample]) -> int:
        """The size at which the search ran, or will run as far as is known."""
        first = in_stages(samples, *SEARCH_STAGES) or in_stages(samples, "confirm") or samples[-1:]
        return first[0].request.size_bytes if first else self.limits.io_bytes or self.limits.largest_bytes


T = TypeVar("T", bound=TransferPlan)


class TransferCosts(CostModel):
    """Every rank makes the same passes over files of its own."""

    def __init__(self, workload: Workload, ranks: int) -> None:
        self.workload, self.ranks, self.weights = workload, ranks, workload.weights

    def work(self, request: Request) -> int:
        return self.workload.pass_bytes(request.op, request.size_bytes) * request.repeats * self.ranks

    def written_bytes(self, request: Request) -> int:
        return self.work(request) if request.op == "write" else 0

    def setup_bytes(self, size_bytes: int) -> int:
        return self.workload.footprint_bytes(size_bytes) * self.ranks

    def setup_bytes_after(self, last: Request | None, request: Request) -> int:
        """What must be written before `request`, if the files of `last` are still in place."""
        is_same = last and (last.size_bytes, last.file_sets) == (request.size_bytes, request.file_sets)
        return 0 if is_same else self.setup_bytes(request.size_bytes) * request.file_sets


Engine = Literal["aio", "gds"]


@dataclass(frozen=True, kw_only=True)
class AioPlan(TransferPlan):
    engine: Engine = "aio"
    huge_pages: bool = False
    sustain: bool = False
    # On a GPU, each part of the workload goes as it does in a job. The oldest runs moved all of it to the GPU.
    job_paths: bool = False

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
    def ranks_logs(self) -> bool:
        """Whether ds_nvme_tune measured the settings: each as it is, those on GDS too, and in a process of its own."""
        return self.kind in ("tune", "import")

    @property
    def grid_keys(self) -> list[str]:
        """Those that cannot run included."""
        return [*self.settings, *(key for keys in self.left_out.values() for key in keys)]


A = TypeVar("A", bound=AioPlan)
