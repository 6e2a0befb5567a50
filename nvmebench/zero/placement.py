"""The least offload with which a model fits a node."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

from nvmebench.zero.fetching import Fetching
from nvmebench.zero.job import DEFAULT_PARAM_BUFFERS, OPTIMIZER, PARAM, ZERO
from nvmebench.zero.layout import FP32_BYTES, Layout
from nvmebench.zero.memory import gpu_bytes, peak_ram_bytes
from nvmebench.zero.remedies import MAX_IN_CPU, OPTIMIZER_COUNT, PARAM_COUNT, PARAM_SIZE, SUB_GROUP, Changes

Device = Literal["none", "cpu", "nvme"]
# The rest of a GPU is left for activations, which depend on the batch.
GPU_SHARE = 0.6
# Even the smallest makes transfers of 40 MB, which are long enough to keep a drive busy.
SUB_GROUP_SIZES = (10**8, 3 * 10**7, 10**7)
REUSE_DISTANCE, PREFETCH = (ZERO, "stage3_max_reuse_distance"), (ZERO, "stage3_prefetch_bucket_size")
_RESIDENT_SHARES = (1.0, 0.75, 0.5, 0.25, 0.0)


@dataclass(frozen=True)
class Placement:
    optimizer: Device
    parameters: Device

    def described(self, *, trains: bool) -> str:
        places = {"none": "on the GPU", "cpu": "in RAM", "nvme": "on NVMe"}
        optimizer = f"the optimizer {places[self.optimizer]} and " if trains else ""
        return f"{optimizer}the parameters {places[self.parameters]}"


@dataclass(frozen=True)
class Room:
    """What one node has."""

    ranks: int
    ram_bytes: int
    # Of one GPU; None without any.
    gpu_bytes: int | None

    @property
    def on_gpu(self) -> bool:
        return self.gpu_bytes is not None

    def ram_needed(self, layout: Layout) -> int:
        return peak_ram_bytes(layout, self.ranks, on_gpu=self.on_gpu)

    def gpu_needed(self, layout: Layout) -> int:
        """The size of a GPU that holds it and has room for activations."""
        return int(gpu_bytes(layout) / GPU_SHARE) if self.on_gpu else 0

    def fits_gpu(self, layout: Layout) -> bool:
        return self.gpu_needed(layout) <= (self.gpu_bytes or 0)

    def fits(self, layout: Layout) -> bool:
        return self.fits_gpu(layout) and self.ram_needed(layout) <= self.ram_bytes


def placements(layout: Layout, *, on_gpu: bool) -> list[Placement]:
    """By the bytes on NVMe, and then by those in RAM. Without a GPU, `cpu` is as near as anything can stay."""
    devices: tuple[Device, ...] = ("none", "cpu", "nvme") if on_gpu else ("cpu", "nvme")
    if not layout.trains:
        return [Placement("none", device) for device in devices]
    states = layout.trainable_elements * FP32_BYTES * (layout.job.states + 1)
    parameters = layout.elements(layout.partitions) * layout.element_bytes

    def offloaded_bytes(each: Placement) -> list[int]:
        return [states * (each.optimizer == to) + parameters * (each.parameters == to) for to in ("nvme", "cpu")]

    found = [Placement(*pair) for pair in product(devices, devices) if pair[0] != "none" or pair[1] == "none"]
    return sorted(found, key=offloaded_bytes)


def param_buffer_changes(layout: Layout, least_count: int) -> Changes:
    """Where the launcher picks the precision, fp32 swaps more tensors, so the buffers must do for that too."""
    is_open = layout.job.get("bf16", "enabled") == "auto"
    precisions = [layout, layout.with_values({("bf16", "enabled"): False, ("fp16", "enabled"): False})][: 1 + is_open]
    changes: Changes = {PREFETCH: 0} if any(Fetching(each).prefetch_is_erratic for each in precisions) else {}
    fetchings = [Fetching(each.with_values(changes)) for each in precisions]
    count = max(least_count, *(each.least_buffers(each.limits) for each in fetchings))
    while any(each.outcome(replace(each.limits, buffers=count)) != "runs" for each in fetchings):
        count += 1
    size = max(1, *(each.least_param_buffer_elements for each in precisions))
    return {**changes, PARAM_COUNT: count, PARAM_SIZE: size}


@dataclass(frozen=True)
class _Choice:
    pinned: bool
    # Of the trainable parameters, while `offload_param` is on NVMe.
    resident_share: float
    sub_group_size: int
    # Whether it keeps DeepSpeed's default for parameters that stay gathered, or for swap buffers.
    ample: bool


def _choices(layout: Layout, placement: Placement, *, on_gpu: bool) -> list[_Choice]:
    """From the fastest to the leanest."""
    shares = _RESIDENT_SHARES if placement.parameters == "nvme" and layout.trains else (0.0,)
    sizes = SUB_GROUP_SIZES if layout.trains else SUB_GROUP_SIZES[:1]
    return [_Choice(*each) for each in product((True, False) if on_gpu else (False,), shares, sizes, (True, False))]


def _placed(layout: Layout, placement: Placement, choice: _Choice, nvme_path: str) -> Layout:
    changes: Changes = {SUB_GROUP: choice.sub_group_size} if layout.trains else {}
    for block, device in ((OPTIMIZER, placement.optimizer), (PARAM, placement.parameters)):
        if device != "none":
            changes |= {(*block, "device"): device, (*block, "pin_memory"): choice.pinned}
        if device == "nvme":
            changes[(*block, "nvme_path")] = nvme_path
    if placement.optimizer == "nvme":
        changes[OPTIMIZER_COUNT] = layout.job.states + 1
    # A parameter from NVMe that stays gathered holds a whole buffer.
    if placement.parameters == "nvme" or not choice.ample:
        changes[REUSE_DISTANCE] = 0
    if placement.parameters != "nvme":
        return layout.with_values(changes)
    layout = layout.with_values({**changes, MAX_IN_CPU: int(choice.resident_share * layout.trainable_elements)})
    return layout.with_values(param_buffer_changes(layout, DEFAULT_PARAM_BUFFERS if choice.ample else 1))


def leanest(layout: Layout, placement: Placement, room: Room, nvme_path: str) -> Layout:
    """`layout` is the job without any offload, here and below."""
    return _placed(layout, placement, _choices(layout, placement, on_gpu=room.on_gpu)[-1], nvme_path)


def variants(layout: Layout, placement: Placement, room: Room, nvme_path: str) -> Iterator[Layout]:
    """From the fastest to the leanest."""
    return (_placed(layout, placement, each, nvme_path) for each in _choices(layout, placement, on_gpu=room.on_gpu))
