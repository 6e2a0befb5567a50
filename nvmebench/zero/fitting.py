"""Making a job fit a machine: where its parameters and optimizer states go, and how large its buffers are.

`place` starts from a job that offloads nothing, and `remedies.fit` changes as little of a user's config as it can. Both
end at the same leanest configs, so neither gives up where the other finds one. `optimize` builds its candidates from
the same `placing_changes` and `sized_buffers`.
"""

from dataclasses import dataclass, replace
from itertools import groupby, product
from typing import Literal

from nvmebench.change import Changes
from nvmebench.units import MIB
from nvmebench.zero.estimate import Estimate, Machine
from nvmebench.zero.fetching import Fetching
from nvmebench.zero.job import DEFAULT_PARAM_BUFFERS, Job
from nvmebench.zero.keys import (
    BLOCK_SIZE,
    BUCKET,
    FAST_INIT,
    LEGACY_KEYS,
    MAX_IN_CPU,
    OPTIMIZER,
    OPTIMIZER_COUNT,
    PARAM,
    PARAM_COUNT,
    PARAM_SIZE,
    PIPELINES,
    RATIO,
    REFLOW,
    STAGE,
    SUB_GROUP,
)
from nvmebench.zero.layout import FP32_BYTES

Device = Literal["none", "cpu", "nvme"]
# Of the trainable parameters that stay in RAM while `offload_param` is on NVMe.
RESIDENT_SHARES = (1.0, 0.75, 0.5, 0.25, 0.0)
# Even the smallest makes transfers of 40 MB, which are long enough to keep a drive busy.
SUB_GROUP_SIZES = (10**9, 3 * 10**8, 10**8, 3 * 10**7, 10**7)
# A new config starts from this one, since larger sub-groups only take more RAM.
NEW_SUB_GROUP_SIZE = 10**8
_REUSE_DISTANCES = (10**9, 10**8, 10**7, 10**6, 0)
SMALL_BUCKET = 10**7
# Saving less RAM than this is not worth more offload.
_SAME_RAM_RATIO = 1.02
# Nor is gaining this share of the room for activations.
_NEGLIGIBLE_GPU_SHARE = 0.05


# Buffers


def _param_count_changes(job: Job, pool_elements: int) -> Changes:
    """Enough parameter buffers. More reads are cheaper than a larger pool, so that grows only if nothing else helps."""
    fetching = Fetching(job.layout)
    now = limits = fetching.limits
    if fetching.outcome(now) == "runs":
        return {}
    size = max(1, job.layout.least_param_buffer_elements)
    most = max(now.buffers, pool_elements // size)
    if fetching.least_buffers(limits) > most:
        options = [
            replace(now, reuse_distance=distance, prefetch=0 if fetching.prefetch_is_erratic else now.prefetch)
            for distance in (now.reuse_distance, *(d for d in _REUSE_DISTANCES if d < now.reuse_distance))
        ]
        enough = (option for option in options if fetching.least_buffers(option) <= most)
        limits = next(enough, None) or min(options, key=fetching.least_buffers)
    changes: Changes = {}
    if fetching.outcome(limits) != "runs":
        changes[PARAM_COUNT] = count = fetching.least_buffers(limits)
        if size < job.param_buffer_elements and count * job.param_buffer_elements > pool_elements:
            changes[PARAM_SIZE] = size
    if limits.reuse_distance != now.reuse_distance:
        changes[job.stage3_key("max_reuse_distance")] = limits.reuse_distance
    if limits.prefetch != now.prefetch:
        changes[job.stage3_key("prefetch_bucket_size")] = limits.prefetch
    return changes


def buffer_changes(job: Job) -> Changes:
    """The least that the job needs in order to run at all. Buffers that suffice stay as they are."""
    layout, changes = job.layout, Changes()
    if job.swaps(OPTIMIZER) and job.optimizer_buffers < layout.least_optimizer_buffers:
        changes[OPTIMIZER_COUNT] = layout.least_optimizer_buffers
    if job.swaps(PARAM):
        if job.param_buffer_elements < layout.least_param_buffer_elements:
            changes[PARAM_SIZE] = layout.least_param_buffer_elements
        changes |= _param_count_changes(job.changed(changes), job.param_buffers * job.param_buffer_elements)
    return changes


def needed_optimizer_buffers(job: Job) -> int:
    return max(job.states + 1, job.layout.least_optimizer_buffers)


def sized_buffers(job: Job, least_param_buffers: int, *, spare_optimizer_buffers: bool = False) -> Changes:
    """The buffers of a job whose own do not matter: no larger than they must be, and enough of them."""
    changes: Changes = {}
    if job.swaps(OPTIMIZER) and job.trains and not job.uses_our_swapper:
        changes[OPTIMIZER_COUNT] = needed_optimizer_buffers(job) * (1 + spare_optimizer_buffers)
    if not job.swaps(PARAM):
        return changes
    # Where the launcher picks the precision, fp32 swaps more tensors, so the buffers must do for that too.
    jobs = [job]
    if job.get("bf16.enabled") == "auto":
        jobs.append(job.changed({"bf16.enabled": False, "fp16.enabled": False}))
    if any(Fetching(each.layout).prefetch_is_erratic for each in jobs):
        changes[job.stage3_key("prefetch_bucket_size")] = 0
        jobs = [each.changed(changes) for each in jobs]
    fetchings = [Fetching(each.layout) for each in jobs]
    count = max(least_param_buffers, *(each.least_buffers(each.limits) for each in fetchings))
    while any(each.outcome(replace(each.limits, buffers=count)) != "runs" for each in fetchings):
        count += 1
    size = max(1, *(each.layout.least_param_buffer_elements for each in jobs))
    return {**changes, PARAM_COUNT: count, PARAM_SIZE: size}


def with_sized_buffers(job: Job, least_param_buffers: int, *, spare_optimizer_buffers: bool) -> Job:
    """The same for a user's config, into which no value is written that is in force already as a default."""
    present = {
        OPTIMIZER_COUNT: job.optimizer_buffers,
        PARAM_COUNT: job.param_buffers,
        PARAM_SIZE: job.param_buffer_elements,
    }
    changes = sized_buffers(job, least_param_buffers, spare_optimizer_buffers=spare_optimizer_buffers)
    return job.changed({key: value for key, value in changes.items() if value != present.get(key)})


def without_pipelining(job: Job) -> Changes:
    return {key: False for key in PIPELINES if job.switch(key)}


def cautious(job: Job, *, may_change_sub_groups: bool) -> Job:
    """A form of the job that needs no parameter buffers, and so can start although its model is not known."""
    changes: Changes = {BUCKET: SMALL_BUCKET}
    if job.swaps(PARAM):
        changes[f"{PARAM}.device"] = "cpu"
    if job.swaps(OPTIMIZER):
        changes |= {**dict.fromkeys((*PIPELINES, FAST_INIT), False), OPTIMIZER_COUNT: job.states + 1}
    if may_change_sub_groups:
        changes[SUB_GROUP] = SUB_GROUP_SIZES[-1]
    return job.changed(changes)


# Placements


@dataclass(frozen=True)
class Placement:
    optimizer: Device
    parameters: Device

    @property
    def uses_nvme(self) -> bool:
        return "nvme" in (self.optimizer, self.parameters)

    def described(self, *, trains: bool) -> str:
        places = {"none": "on the GPU", "cpu": "in RAM", "nvme": "on NVMe"}
        optimizer = f"the optimizer {places[self.optimizer]} and " if trains else ""
        return f"{optimizer}the parameters {places[self.parameters]}"


def placements(job: Job, machine: Machine) -> list[Placement]:
    """By the bytes on NVMe, and then by those in RAM. Without a GPU, `cpu` is as near as anything can stay."""
    layout = job.layout
    devices: list[Device] = ["none", "cpu"] if machine.on_gpu else ["cpu"]
    if job.stage < 3:
        return [Placement(device, "none") for device in (devices if job.stage and job.trains else devices[:1])]
    if machine.nvme_path:
        devices.append("nvme")
    if not job.trains:
        return [Placement("none", device) for device in devices]
    states = layout.trainable_elements * FP32_BYTES * (job.states + 1)
    parameters = layout.elements(layout.partitions) * layout.element_bytes

    # Our swapper keeps as many states in RAM as fit, so they go to NVMe before the parameters do.
    on_nvme = min(states, parameters - 1) if job.under_run and job.suits_our_swapper else states

    def offloaded_bytes(each: Placement) -> list[int]:
        sizes = {"nvme": on_nvme, "cpu": states}
        return [size * (each.optimizer == to) + parameters * (each.parameters == to) for to, size in sizes.items()]

    found = [Placement(*pair) for pair in product(devices, devices) if pair[0] != "none" or pair[1] == "none"]
    return sorted(found, key=offloaded_bytes)


def placing_changes(job: Job, placement: Placement, machine: Machine, *, pinned: bool | None) -> Changes:
    """A block that swaps already keeps its directory, and one with `pinned` None its pin_memory."""
    devices = {OPTIMIZER: placement.optimizer} if job.trains else {}
    changes: Changes = {}
    for block, device in (devices | ({PARAM: placement.parameters} if job.stage == 3 else {})).items():
        if job.get(LEGACY_KEYS[block]) is not None:  # DeepSpeed refuses it beside the block.
            changes[LEGACY_KEYS[block]] = None
        if device != job.device(block):
            changes[f"{block}.device"] = device
        if device != "none" and pinned is not None:
            changes[f"{block}.pin_memory"] = pinned
        if device == "nvme" and not (job.swaps(block) and job.nvme_path(block)):
            changes[f"{block}.nvme_path"] = machine.nvme_path
    return changes


@dataclass(frozen=True)
class _Variant:
    pinned: bool
    resident_share: float
    sub_group_size: int
    # Whether it keeps DeepSpeed's default for parameters that stay gathered, or for swap buffers.
    ample: bool


def _variants(job: Job, placement: Placement, machine: Machine) -> list[_Variant]:
    """From the fastest to the leanest."""
    pinning = (True, False) if machine.on_gpu else (False,)
    shares = RESIDENT_SHARES if placement.parameters == "nvme" and job.trains else (0.0,)
    sizes = [size for size in SUB_GROUP_SIZES if size <= NEW_SUB_GROUP_SIZE] if job.trains else [NEW_SUB_GROUP_SIZE]
    return [_Variant(*each) for each in product(pinning, shares, sizes, (True, False))]


def _placed(job: Job, placement: Placement, variant: _Variant, machine: Machine) -> Estimate:
    changes: Changes = {SUB_GROUP: variant.sub_group_size} if job.trains else {}
    changes |= placing_changes(job, placement, machine, pinned=variant.pinned)
    # A parameter from NVMe that stays gathered holds a whole buffer.
    if placement.parameters == "nvme" or not variant.ample:
        changes[job.stage3_key("max_reuse_distance")] = 0
    if placement.parameters == "nvme":
        changes[MAX_IN_CPU] = int(variant.resident_share * job.layout.trainable_elements)
    job = job.changed(changes)
    return Estimate(job.changed(sized_buffers(job, DEFAULT_PARAM_BUFFERS if variant.ample else 1)), machine)


def leanest_form(job: Job, placement: Placement, machine: Machine) -> Estimate:
    return _placed(job, placement, _variants(job, placement, machine)[-1], machine)


@dataclass(frozen=True)
class Placed:
    # None if nothing fits.
    estimate: Estimate | None
    # The best form of each placement that was tried. The last is that of the one chosen or, failing that, nearest.
    tried: list[tuple[Placement, Estimate]]


def best_form(job: Job, placement: Placement, machine: Machine) -> Estimate:
    """The fastest that fits with a margin, or else the leanest."""
    safe_bytes, leanest = machine.with_margin().ram_bytes, leanest_form(job, placement, machine)

    def fits(form: Estimate) -> bool:
        """Also if it is launched without `run --ram`."""
        return form.fits(safe_bytes - form.default_states_bytes)

    variants = _variants(job, placement, machine) if leanest.fits(safe_bytes) else []
    # Working out a form takes long for a large model, so the last and leanest of each kind is tried first.
    for _, kind in groupby(variants, key=lambda each: (each.pinned, each.resident_share)):
        *faster, last = kind
        if fits(lean := _placed(job, placement, last, machine)):
            return next(filter(fits, (_placed(job, placement, each, machine) for each in faster)), lean)
    return leanest


def with_room_for_a_batch(job: Job, machine: Machine) -> Machine:
    """If the assumed batch is too large even with everything offloaded: a machine whose GPUs have just room for it.

    A job that fits that one leaves nearly the most room that it can for a smaller batch.
    """
    if not machine.gpu_bytes or Estimate(job, machine).fits_gpu:
        return machine
    new = as_new(job)
    least = leanest_form(new, Placement("cpu", "cpu"), machine)
    if least.fits_gpu or not least.gpu_left_bytes:
        return machine
    # Fewer parameters are gathered ahead if they come from NVMe.
    if machine.nvme_path and leanest_form(new, Placement("cpu", "nvme"), machine).fits_gpu:
        return machine
    return replace(machine, gpu_bytes=least.gpu_needed_bytes + int(_NEGLIGIBLE_GPU_SHARE * least.gpu_left_bytes))


def distance_from_fitting(form: Estimate) -> tuple[int, bool, int, int]:
    """To lack GPU memory is furthest, then to lack RAM, and then to lack room on the drive."""
    lacks_ram = form.least_ram_bytes > form.machine.ram_bytes
    unfit_disk_bytes = 0 if lacks_ram or form.fits_drive else form.disk_bytes
    return max(form.gpu_needed_bytes, form.machine.gpu_bytes or 0), lacks_ram, unfit_disk_bytes, form.least_ram_bytes


def place(job: Job, machine: Machine) -> Placed:
    """The least offload with which a job that has none fits, in its fastest form."""
    safe_bytes, tried = machine.with_margin().ram_bytes, list[tuple[Placement, Estimate]]()
    for placement in placements(job, machine):
        tried.append((placement, form := best_form(job, placement, machine)))
        if form.fits(safe_bytes):
            return Placed(form, tried)

    nearest = min(tried, key=lambda each: distance_from_fitting(each[1]))
    tight_bytes = min(machine.ram_bytes, int(nearest[1].least_ram_bytes * _SAME_RAM_RATIO))
    for count, (_, lean) in enumerate(tried, 1):
        if lean.fits(tight_bytes):
            return Placed(lean, tried[:count])
    return Placed(None, tried[: tried.index(nearest) + 1])


def at_stage_2(job: Job) -> Job:
    """Without the keys that only stage 3 takes."""
    return job.changed({STAGE: 2, **dict.fromkeys((PARAM, LEGACY_KEYS[PARAM], REFLOW, RATIO))})


def as_new(job: Job) -> Job:
    """A user's job at stage 3, without the values that would keep `place` from its leanest configs."""
    changes = {STAGE: 3, **job.layout.automatic_sizes, **without_pipelining(job)}
    if job.switch(FAST_INIT):
        changes[FAST_INIT] = False
    if job.aio.block_size > MIB:  # Tensors that are smaller than a block stay in RAM.
        changes[BLOCK_SIZE] = MIB
    return job.changed(changes)
