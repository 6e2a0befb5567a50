"""What a job takes of a machine: RAM, GPU memory, swap space and traffic. Nothing here is measured."""

from dataclasses import dataclass, replace
from functools import cached_property

from nvmebench.findings import Finding
from nvmebench.host import limits
from nvmebench.host.gpu import job_gpus
from nvmebench.runtime import node_ram
from nvmebench.runtime.swapper import USABLE_SHARE
from nvmebench.units import MIB, parse_size, size_word
from nvmebench.workload import Traffic
from nvmebench.zero.checkpoints import checkpoint_findings
from nvmebench.zero.fetching import Fetching
from nvmebench.zero.job import Job
from nvmebench.zero.keys import MICRO
from nvmebench.zero.memory import COPIES, HEAP, PROCESS_BYTES, Memory, activation_bytes
from nvmebench.zero.traffic import step_traffic

# How far the real peak may be above the estimate.
RAM_TOLERANCE = 1.15
# What CUDA's context and NCCL take of a GPU, which torch does not count. It differs with the GPU and the driver.
_CUDA_BYTES = 512 * MIB
# Of a GPU: what is taken to be lost in the gaps between torch's blocks.
_GAPS_SHARE = 0.05
# Unless the user or a profile tells, a GPU is to have room for sequences of this length.
_ASSUMED_TOKENS = 2048
# RAM and GPUs are sold as up to this much larger than the system finds them.
_NOMINAL_RATIO = 1.1
# Of a node's RAM: what a job is offered where the user sets no limit.
OFFERED_RAM_SHARE = 0.9


@dataclass(frozen=True, kw_only=True)
class Machine:
    """One node."""

    ram_bytes: int
    on_gpu: bool = False
    # Of each GPU. None if there is none, or its size is not known.
    gpu_bytes: int | None = None
    # A directory for a job that names none to swap to.
    nvme_path: str | None = None
    # The free space on its drive, where the user has given that.
    drive_bytes: int | None = None
    # Whether it is another than the one that nvmebench runs on, whose drives and limits then say nothing about it.
    is_elsewhere: bool = False
    # What one rank may lock, and the kernel's aio slots for all of them. None is no limit.
    memlock_bytes: int | None = None
    free_aio_slots: int | None = None
    # What `optimize` may give a job: huge pages, glibc's settings for malloc, more threads, and the CPUs on the NUMA
    # node of the drive at `nvme_path`.
    huge_pages: bool = False
    malloc: bool = False
    cores: int = 1
    near_cpus: tuple[int, ...] = ()

    @staticmethod
    def here(
        *,
        ram_bytes: int | None = None,
        gpu_bytes: int | None = None,
        on_gpu: bool | None = None,
        nvme_path: str | None = None,
        drive_bytes: int | None = None,
    ) -> "Machine":
        """This machine as it is now, apart from what is given. With a drive, or more than it has, it is another."""
        gpus, own_ram_bytes = job_gpus(), node_ram.ram_bytes()
        own_gpu_bytes = min((gpu.total_bytes for gpu in gpus), default=0)
        has_more_ram = (ram_bytes or 0) > _NOMINAL_RATIO * own_ram_bytes
        has_larger_gpus = (gpu_bytes or 0) > _NOMINAL_RATIO * own_gpu_bytes
        is_elsewhere = has_more_ram or has_larger_gpus or drive_bytes is not None
        return Machine(
            ram_bytes=ram_bytes or own_ram_bytes,
            on_gpu=bool(gpus or gpu_bytes) if on_gpu is None else on_gpu,
            gpu_bytes=gpu_bytes or own_gpu_bytes or None,
            nvme_path=nvme_path,
            drive_bytes=drive_bytes,
            is_elsewhere=is_elsewhere,
            memlock_bytes=None if is_elsewhere else limits.memlock_bytes(),
            free_aio_slots=None if is_elsewhere else limits.free_aio_slots(),
        )

    @property
    def offered_ram_bytes(self) -> int:
        """A round figure for `nvmebench run --ram`, where the user has set no limit."""
        return parse_size(size_word(int(OFFERED_RAM_SHARE * self.ram_bytes)))

    def with_margin(self) -> "Machine":
        """A job whose estimate fits this one fits the real one, even with the estimate's error."""
        return replace(self, ram_bytes=int(self.ram_bytes / RAM_TOLERANCE))


@dataclass(frozen=True, eq=False)
class Estimate:
    """For a job whose model is known. Sizes are those of all the ranks on a node, unless they say otherwise."""

    job: Job
    machine: Machine

    @cached_property
    def memory(self) -> Memory:
        return Memory(self.job, self.machine.on_gpu)

    @cached_property
    def least_ram_bytes(self) -> int:
        """What it needs: the peak, start-up included, with no swapped states in RAM. A profile corrects it."""
        job, on_gpu, total = self.job, self.machine.on_gpu, sum(self.ram_parts.values())
        observed, seen = job.layout.model.observed, job.profiled
        if observed and seen and observed.peak_ram_bytes:
            measured_bytes = observed.least_ram_bytes or observed.peak_ram_bytes
            more_bytes = measured_bytes - sum(Memory(seen, observed.on_gpu).ram_parts.values())
            # The script's data and its loaders are there with or without GPUs, but a saving may not be.
            total += job.ranks * (more_bytes if observed.on_gpu == on_gpu else max(0, more_bytes)) // observed.ranks
        return max(total, job.ranks * PROCESS_BYTES // 2, observed.preparing_ram_bytes if observed else 0)

    @property
    def gathering_bytes(self) -> int:
        """What saving the model adds to that on rank 0's node. A step's temporary copies are free by then."""
        job, layout = self.job, self.job.layout
        gathers = job.trains and job.stage == 3 and any(map(job.switch, job.gathering_keys))
        return gathers * max(0, layout.model.parameters * layout.element_bytes - self.copies_bytes)

    @property
    def swapped_states_bytes(self) -> int:
        """Those that nvmebench's swapper may keep in RAM."""
        pieces = self.job.layout.pieces
        return self.job.ranks * pieces.total_bytes if pieces else 0

    @property
    def default_states_bytes(self) -> int:
        """The most of them that it keeps there if it is given no limit."""
        pieces = self.job.layout.pieces
        return self.job.ranks * min(pieces.default_ram_bytes, pieces.total_bytes) if pieces else 0

    def states_in_ram_beside(self, least_bytes: float) -> int:
        """The bytes of them that it keeps there, if the rest of the job takes this much."""
        job, pieces = self.job, self.job.layout.pieces
        if not pieces:
            return 0
        ceiling_bytes = USABLE_SHARE * min(job.ram_limit_bytes or self.machine.ram_bytes, self.machine.ram_bytes)
        wanted_bytes = self.swapped_states_bytes if job.ram_limit_bytes else self.default_states_bytes
        room_bytes = min(wanted_bytes, ceiling_bytes - least_bytes) / job.ranks
        return job.ranks * pieces.number_within(room_bytes) * pieces.piece_bytes

    @property
    def states_in_ram_bytes(self) -> int:
        return self.states_in_ram_beside(self.least_ram_bytes)

    @property
    def peak_ram_bytes(self) -> int:
        return self.least_ram_bytes + self.states_in_ram_bytes

    @property
    def ram_parts(self) -> dict[str, int]:
        """What `least_ram_bytes` is made of, before any correction by a profile."""
        return self.memory.ram_parts

    @property
    def heap_bytes(self) -> int:
        """Freed memory that glibc does not return. This and `copies_bytes` are the inexact parts of the peak."""
        return self.ram_parts.get(HEAP, 0)

    @property
    def copies_bytes(self) -> int:
        """Temporary copies within a step, or at start-up."""
        return self.ram_parts.get(COPIES, 0)

    @property
    def locked_bytes(self) -> int:
        return self.job.ranks * self.job.layout.locked_bytes

    def on_gpus(self) -> "Estimate":
        return Estimate(self.job, replace(self.machine, on_gpu=True))

    @property
    def gpu_bytes(self) -> int:
        """The most that DeepSpeed holds on one GPU, without activations."""
        return sum(self.memory.gpu_parts.values()) if self.machine.on_gpu else 0

    @property
    def tokens(self) -> int:
        """In one rank's micro-batch on a GPU."""
        return self.job.known_tokens or max(1, self.job.count(MICRO, 1)) * _ASSUMED_TOKENS

    @property
    def has_measured_activations(self) -> bool:
        observed = self.job.layout.model.observed
        return bool(observed and observed.peak_gpu_bytes)

    @cached_property
    def activation_bytes(self) -> int:
        """After a profile on a GPU, they are all that torch reserved beyond `gpu_bytes`."""
        observed, seen = self.job.layout.model.observed, self.job.profiled
        if not (observed and seen and self.has_measured_activations):
            return activation_bytes(self.job, self.tokens)
        more_bytes = activation_bytes(self.job, self.job.known_tokens - seen.known_tokens) if seen.known_tokens else 0
        return max(0, observed.peak_gpu_bytes - sum(Memory(seen, on_gpu=True).gpu_parts.values()) + more_bytes)

    @property
    def _usable_gpu_share(self) -> float:
        """What a profile measured includes the gaps."""
        return 1 - _GAPS_SHARE * (not self.has_measured_activations)

    @property
    def gpu_needed_bytes(self) -> int:
        """The size of a GPU that also has room for CUDA and the activations."""
        if not self.machine.on_gpu:
            return 0
        return int((self.gpu_bytes + _CUDA_BYTES + self.activation_bytes) / self._usable_gpu_share)

    @property
    def gpu_left_bytes(self) -> int | None:
        """For activations, if the GPU's size is known."""
        total = self.machine.gpu_bytes
        return max(0, int(total * self._usable_gpu_share) - self.gpu_bytes - _CUDA_BYTES) if total else None

    @property
    def fits_gpu(self) -> bool:
        return self.gpu_needed_bytes <= (self.machine.gpu_bytes or 0)

    @property
    def fits_drive(self) -> bool:
        return self.machine.drive_bytes is None or self.disk_bytes <= self.machine.drive_bytes

    def fits(self, ram_bytes: float) -> bool:
        """Whether it fits the machine's GPUs and drive, and this much RAM."""
        return self.fits_gpu and self.fits_drive and self.least_ram_bytes <= ram_bytes

    @property
    def disk_bytes(self) -> int:
        return self.job.ranks * self.job.layout.disk_bytes

    @property
    def checkpoint_bytes(self) -> int:
        """What DeepSpeed's `save_checkpoint` writes on all nodes together."""
        job, layout, model = self.job, self.job.layout, self.job.layout.model
        if not job.trains:
            return 0
        trained = layout.trained_parameters
        states = trained * (layout.master_bytes + (job.states - 1) * layout.moment_bytes)
        # Stage 3 saves the 16-bit values of frozen parameters only.
        return states + (model.parameters - trained * (job.stage == 3)) * layout.element_bytes

    @cached_property
    def traffic(self) -> tuple[Traffic, ...]:
        """One rank's transfers in a step."""
        return step_traffic(self.job.layout, self.states_in_ram_bytes // self.job.ranks)

    @property
    def overlapped_read_bytes(self) -> int:
        """Those of a step's reads that a pipeline makes while it writes as much."""
        return self.job.ranks * sum(part.write_bytes for part in self.traffic if part.overlapped)

    @property
    def read_bytes_per_step(self) -> int:
        return self.job.ranks * sum(part.read_bytes for part in self.traffic) + self.overlapped_read_bytes

    @property
    def written_bytes_per_step(self) -> int:
        return self.job.ranks * sum(part.write_bytes for part in self.traffic)

    @property
    def least_param_buffers(self) -> int:
        """For one rank. The layout has their least size, and the least count of the optimizer's."""
        fetching = Fetching(self.job.layout)
        return fetching.least_buffers(fetching.limits)

    @property
    def checkpoint_risks(self) -> list[Finding]:
        """What DeepSpeed would do to the job's checkpoints without `nvmebench run`."""
        return checkpoint_findings(self.job) if self.job.trains and not self.job.requires_run else []
