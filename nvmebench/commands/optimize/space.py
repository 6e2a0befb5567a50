"""The configs that `optimize` may try. None of them changes what the job computes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, Literal

from nvmebench.aio_setting import Setting
from nvmebench.change import Change, Changes
from nvmebench.commands.optimize.candidates import Candidate, Candidates
from nvmebench.host.limits import (
    HUGE_PAGES_VALUE,
    HUGE_PAGES_VARIABLE,
    MALLOC_KEEPS_ALL,
    MALLOC_KEEPS_SMALL,
    MALLOC_MERGES_GAPS,
    MALLOC_RETURNS_ALL,
    THREADS_VARIABLE,
)
from nvmebench.runtime.environment import BIND_RANKS, RAM
from nvmebench.units import MIB, round_up
from nvmebench.zero.checks.resources import persistence_findings
from nvmebench.zero.fitting import (
    RESIDENT_SHARES,
    Placement,
    at_stage_2,
    placements,
    placing_changes,
    with_sized_buffers,
)
from nvmebench.zero.job import Job
from nvmebench.zero.keys import (
    BLOCK_SIZE,
    BUCKET,
    MAX_IN_CPU,
    OPTIMIZER,
    OVERLAP,
    PARAM,
    PIPELINES,
    REFLOW,
    RUN_MARK,
    SUB_GROUP,
    WITHOUT_TIMER,
)
from nvmebench.zero.layout import FP32_BYTES

_SUB_GROUP_SIZES = (3 * 10**8, 10**8, 3 * 10**7, 2 * 10**7, 10**7, 5 * 10**6)
_MALLOC_SETTINGS = (
    MALLOC_RETURNS_ALL,
    *(f"{kept}:{MALLOC_MERGES_GAPS}" for kept in (MALLOC_KEEPS_SMALL, MALLOC_KEEPS_ALL)),
)
_BUCKET_SIZES = (10**6, 10**7, 5 * 10**7)
_REFLOW_SINCE = (0, 20, 4)
_MAX_BLOCK_BYTES, _MAX_BLOCK_SIZES = 256 * MIB, 5
_AMPLE_PREFETCH, _AMPLE_PARAM_BUFFERS, _FEW_PARAM_BUFFERS = 5 * 10**7, 12, 3


@dataclass(frozen=True, kw_only=True)
class Choice:
    """None leaves the baseline's value."""

    placement: Placement
    sub_group_size: int | None = None
    # Of the parameters, while `offload_param` is on NVMe: within max_in_cpu, or kept gathered if none train.
    resident_share: float = 0.0
    block_size: int | None = None
    fetching: Literal["none", "ahead"] | None = None
    keeps_for_reuse: bool = False
    swept_aio: bool = False
    spare_optimizer_buffers: bool = False
    pipelined: bool = False
    reflow: bool = False
    bucket: int | None = None
    overlaps_communication: bool | None = None
    pinned: bool | None = None
    huge_pages: bool = False
    malloc: str | None = None
    # Whether each rank computes with its equal share of the cores, and whether it is also bound to them.
    shares_cores: bool = False
    binds_ranks: bool = False
    near_drive: bool = False


def spaces(candidates: Candidates) -> list["Space"]:
    """That of the job's own stage and, for one that trains at stage 3 without NVMe, that of stage 2.

    No job is moved up to stage 3, since no launch shows whether its script would still save the model's weights there.
    """
    own = candidates.baseline
    may_move_down = own.job.stage == 3 and own.job.trains and not own.uses_nvme and not own.job.requires_run
    return [Space(candidates, job) for job in (own.job, *([at_stage_2(own.job)] if may_move_down else []))]


class Space:
    """All that can be made of `job` at its stage."""

    def __init__(self, candidates: Candidates, job: Job) -> None:
        self._candidates, self._plan, self._profiled = candidates, candidates.plan, candidates.profiled
        self._job, self._machine = job, candidates.machine
        self._block_sizes = cache(self._worthwhile_block_sizes)
        self.candidate_for = cache(self._candidate_for)
        self._cached_job_with = cache(self._job_with)

    def _uses_our_swapper(self, placement: Placement) -> bool:
        """It then replaces DeepSpeed's in every candidate, since it moves fewer bytes in any RAM."""
        return placement.optimizer == "nvme" and self._candidates.may_use_our_swapper

    @property
    def _may_use_reflow(self) -> bool:
        """It needs stage 3, 16-bit parameters, and otherwise what our swapper needs. On NVMe, that takes its place."""
        job = self._job
        suits = job.trains and job.suits_our_swapper and job.element_bytes == 2 and not job.is_before(_REFLOW_SINCE)
        return suits and job.stage == 3 and (self._plan.options.stock or not self._candidates.baseline.uses_nvme)

    def _worthwhile_block_sizes(self, placement: Placement) -> list[int]:
        """Each is just above the size of some tensors, which then stay in RAM. The heaviest sizes count."""
        layout, weights = self._job.layout, dict[int, int]()
        sizes = [n * layout.element_bytes for n in layout.partitions.values() if placement.parameters == "nvme"]
        if placement.optimizer == "nvme" and not self._uses_our_swapper(placement):
            sizes += [layout.partitions[name] * FP32_BYTES for name in layout.model.trainable]
        for size in sizes:
            if MIB <= size < _MAX_BLOCK_BYTES:
                weights[round_up(size + 1, MIB)] = weights.get(round_up(size + 1, MIB), 0) + size
        return [MIB, *sorted(weights, key=weights.__getitem__)[-_MAX_BLOCK_SIZES:]] if sizes else []

    @property
    def placements(self) -> list[Placement]:
        """From the fewest bytes on NVMe to the most."""
        return placements(replace(self._job, under_run=self._candidates.may_use_our_swapper), self._machine)

    def sizes(self, choice: Choice) -> Iterator[Choice]:
        """The sub-group size limits both the block size and what fits into max_in_cpu, so it varies with them."""
        matters = choice.placement.parameters == "nvme" or not self._uses_our_swapper(choice.placement)
        matters &= self._job.stage == 3
        smaller = [size for size in _SUB_GROUP_SIZES if matters and size < self._job.layout.trainable_elements]
        for size in [None, *smaller]:
            if choice.placement.parameters == "nvme":
                yield from (replace(choice, sub_group_size=size, resident_share=each) for each in RESIDENT_SHARES)
            else:
                blocks = [None, *self._block_sizes(choice.placement)]
                yield from (replace(choice, sub_group_size=size, block_size=block) for block in blocks)

    def _values(self, choice: Choice) -> dict[str, Sequence[Any]]:
        plan, profiled, machine, both = self._plan, self._profiled, self._plan.machine, (False, True)
        trains, on_gpu = self._job.trains, self._machine.on_gpu
        optimizer, parameters = (each == "nvme" for each in (choice.placement.optimizer, choice.placement.parameters))
        on_stock_swapper = optimizer and not self._uses_our_swapper(choice.placement)
        in_ram = choice.placement.optimizer == "cpu"
        applies = {
            "block_size": (optimizer or parameters, (None, *self._block_sizes(choice.placement))),
            "fetching": (self._job.stage == 3 and (parameters or on_gpu or plan.ranks > 1), (None, "none", "ahead")),
            "keeps_for_reuse": (parameters, both),
            "swept_aio": ((optimizer or parameters) and plan.drive.aio, both),
            "spare_optimizer_buffers": (on_stock_swapper, both),
            "pipelined": (on_stock_swapper and plan.options.allow_pipelining, both),
            # With the optimizer in RAM, Reflow records CUDA's events, and crashes without them.
            "reflow": (self._may_use_reflow and (on_stock_swapper or (on_gpu and in_ram)), both),
            "bucket": (trains, (None, *_BUCKET_SIZES)),
            "overlaps_communication": (trains and on_gpu, (None, *both)),
            "pinned": (on_gpu, (None, *both)),
            "huge_pages": (machine.huge_pages, both),
            "malloc": (machine.malloc and not on_gpu, (None, *_MALLOC_SETTINGS)),
            "shares_cores": (self._candidates.cores_a_rank != profiled.threads, both),
            # Only `nvmebench run` can bind them, whatever the launcher.
            "binds_ranks": (1 < plan.ranks <= machine.cores and not plan.options.stock, both),
            "near_drive": ((optimizer or parameters) and machine.near_cpus, both),
        }
        return {name: values for name, (is_open, values) in applies.items() if is_open}

    def neighbours(self, choice: Choice) -> Iterator[Choice]:
        for name, values in self._values(choice).items():
            yield from (replace(choice, **{name: value}) for value in values if value != getattr(choice, name))

    def leanest(self, choice: Choice) -> list[Choice]:
        return [each for each in self.sizes(choice) if not each.resident_share and not each.block_size]

    @staticmethod
    def starting_points(placement: Placement) -> tuple[Choice, Choice]:
        """What usually helps, and the same with the least RAM."""
        usual = Choice(placement=placement, swept_aio=True, huge_pages=True, shares_cores=True)
        return usual, replace(usual, malloc=MALLOC_RETURNS_ALL, pinned=False, bucket=_BUCKET_SIZES[0])

    def _aio(self, choice: Choice) -> Setting:
        job, swept = self._job, self._plan.drive.aio
        setting = job.aio
        if choice.swept_aio and swept:
            setting = replace(swept, use_gds=setting.use_gds)
            is_stock = not self._uses_our_swapper(choice.placement)  # Under `run`, checkpoints load with any values.
            if is_stock and (self._plan.keep_layout or choice.sub_group_size is None):
                setting = replace(setting, intra_op_parallelism=job.aio.intra_op_parallelism)
            moves_threshold = setting.swap_threshold_bytes != job.aio.swap_threshold_bytes
            if is_stock and moves_threshold and choice.sub_group_size is None:
                setting = replace(setting, block_size=job.aio.block_size)
        if choice.block_size and choice.block_size != setting.swap_threshold_bytes:
            setting = replace(setting, block_size=choice.block_size)
        return setting

    def _placed(self, choice: Choice) -> Changes:
        job, placement = self._job, choice.placement
        if not self._machine.on_gpu:  # What is not offloaded is in RAM already.
            if placement.optimizer == "cpu" and not job.offloads(OPTIMIZER):
                placement = replace(placement, optimizer="none")
            if placement.parameters == "cpu" and not job.offloads(PARAM):
                placement = replace(placement, parameters="none")
        changes = placing_changes(job, placement, self._machine, pinned=choice.pinned)
        optional = {SUB_GROUP: choice.sub_group_size, BUCKET: choice.bucket, OVERLAP: choice.overlaps_communication}
        changes |= {key: value for key, value in optional.items() if value is not None}
        if self._uses_our_swapper(choice.placement):
            changes[RUN_MARK] = True
        elif choice.placement.optimizer == "nvme":
            changes |= {key: choice.pipelined for key in PIPELINES if job.switch(key) != choice.pipelined}
        if choice.reflow:
            changes[f"{REFLOW}.pin_main_thread"] = False
        return changes | self._fetching(choice)

    def _fetching(self, choice: Choice) -> Changes:
        layout, job, changes = self._job.layout, self._job, Changes()
        if choice.fetching:
            prefetch = max(_AMPLE_PREFETCH, layout.prefetch_elements) if choice.fetching == "ahead" else 0
            changes[job.stage3_key("prefetch_bucket_size")] = prefetch
            if job.stage3("max_live_parameters", 10**9) < prefetch:
                changes[job.stage3_key("max_live_parameters")] = 2 * prefetch
        if choice.placement.parameters != "nvme":
            return changes
        if not choice.keeps_for_reuse:
            changes[job.stage3_key("max_reuse_distance")] = 0
        if layout.trains:
            changes[MAX_IN_CPU] = int(choice.resident_share * layout.trainable_elements)
        elif choice.resident_share:
            changes[job.stage3_key("param_persistence_threshold")] = max(layout.model.elements.values())
            changes[job.stage3_key("model_persistence_threshold")] = int(
                choice.resident_share * layout.model.parameters
            )
        return changes

    def _loses_weights(self, job: Job) -> bool:
        """On resuming, DeepSpeed loses the trained weights of a sub-group that is too small to swap."""
        plainest = job.changed({SUB_GROUP: 10**18, BLOCK_SIZE: MIB}).layout.unswapped_trainable_elements
        own = self._job.layout.unswapped_trainable_elements if self._job.swaps(OPTIMIZER) else 0
        return job.layout.unswapped_trainable_elements > max(own, plainest)

    def _job_with(self, choice: Choice) -> Job | None:
        job = self._job.changed(self._placed(choice))
        if choice.placement.uses_nvme:
            job = job.with_aio(self._aio(choice))
        if job.aio.fault() or (self._plan.keep_layout and not self._candidates.keeps_layout(job)):
            return None
        if job.swaps(OPTIMIZER) and job.trains and self._loses_weights(job):
            return None
        if job.swaps(PARAM):
            if not job.layout.swapped_params and (job.trains or choice.resident_share):
                return None  # That is `cpu`, with buffers to no purpose.
            if persistence_findings(job, self._machine):
                return None
        least = _AMPLE_PARAM_BUFFERS if choice.fetching == "ahead" else _FEW_PARAM_BUFFERS
        return with_sized_buffers(job, least, spare_optimizer_buffers=choice.spare_optimizer_buffers)

    def _environment(self, choice: Choice) -> tuple[dict[str, str], str | None]:
        machine, env = self._plan.machine, {}
        tunables = [HUGE_PAGES_VALUE] * choice.huge_pages + ([choice.malloc] if choice.malloc else [])
        if tunables:
            env[HUGE_PAGES_VARIABLE] = ":".join(tunables)
        cores = min(machine.cores, len(machine.near_cpus)) if choice.near_drive else machine.cores
        if self._uses_our_swapper(choice.placement):
            env[RAM] = str(self._plan.ram_bytes)
        if choice.binds_ranks:
            env[BIND_RANKS] = "1"
        if choice.shares_cores or (choice.binds_ranks and self._profiled.threads > self._candidates.cores_a_rank):
            env[THREADS_VARIABLE] = str(max(1, cores // self._plan.ranks))
        return env, ",".join(map(str, machine.near_cpus)) if choice.near_drive else None

    def _candidate_for(self, choice: Choice) -> Candidate | None:
        """None if the choice is not allowed. What does not apply to its placement or this machine is left out."""
        values = self._values(choice)
        unused = {each.name: each.default for each in fields(Choice)[3:] if each.name not in values}
        choice = replace(choice, **unused)  # type: ignore[arg-type]
        job = self._cached_job_with(
            replace(choice, huge_pages=False, malloc=None, shares_cores=False, binds_ranks=False, near_drive=False)
        )
        if job is None:
            return None
        changes = self._candidates.own.changes_to(job)
        if choice.reflow and not self._machine.on_gpu:
            changes |= WITHOUT_TIMER
        return self._candidates.of(Change(changes, *self._environment(choice)))
