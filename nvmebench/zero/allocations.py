"""What DeepSpeed allocates on one rank, from its source: in RAM, and on the device, which is a GPU or else RAM too."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from nvmebench.zero.fetching import Fetching
from nvmebench.zero.keys import HPZ, OPTIMIZER, OVERLAP, PARAM, ZERO
from nvmebench.zero.layout import FP32_BYTES, Layout

PARAMETERS, GRADIENTS, STATES, BUCKETS = "parameters", "gradients", "optimizer states", "buckets"
# A gradient's norm is taken in float64. Stage 3 does that in pieces of this many elements.
_NORM_BYTES, _NORM_ELEMENTS = 8, 250_000_000
_PINS_BY_DEFAULT_SINCE = (0, 19, 5)
# In earlier releases, nvmebench's swapper cannot keep DeepSpeed from making fp32 copies for its gradient files.
_WIDENS_IN_A_METHOD_SINCE = (0, 20, 4)


@dataclass(frozen=True)
class Allocation:
    """One that lasts from step to step."""

    part: str
    size_bytes: int
    on_device: bool = False
    # By CUDA, for which torch rounds the size up to a power of two.
    pinned: bool = False
    count: int = 1
    # nvmebench's swapper pins this one itself, at its own size.
    is_exact: bool = False
    # Of its pages: those that the steps write to. A forked process keeps their old copy, unless they are pinned.
    rewritten_share: float = 1.0

    @property
    def held_bytes(self) -> int:
        is_rounded = self.pinned and not self.is_exact and self.size_bytes > 0
        return self.count * (1 << (self.size_bytes - 1).bit_length() if is_rounded else self.size_bytes)


@dataclass(frozen=True)
class Passing:
    """What one moment adds to the lasting allocations. That is below zero while some of them have yet to be made."""

    ram_bytes: int = 0
    device_bytes: int = 0


@dataclass(frozen=True)
class Allocations(ABC):
    layout: Layout
    on_gpu: bool

    @staticmethod
    def of(layout: Layout, *, on_gpu: bool) -> "Allocations":
        return (_PartitionedModel if layout.job.stage == 3 else _WholeModel)(layout, on_gpu)

    @abstractmethod
    def lasting(self) -> Iterator[Allocation]: ...

    @abstractmethod
    def start_up(self) -> Iterator[Passing]: ...

    @abstractmethod
    def steps(self) -> Iterator[Passing]: ...

    def _pins(self, block: str) -> bool:
        job = self.layout.job
        default = not job.is_before(_PINS_BY_DEFAULT_SINCE)
        return self.on_gpu and job.offloads(block) and job.switch(f"{block}.pin_memory", default=default)

    @property
    def _largest_gradient(self) -> int:
        return max(self.layout.tensor_sizes[0], default=0)

    @property
    def _filled_bucket(self) -> int:
        """The most elements that a bucket gets."""
        return min(self.layout.bucket_elements, self.layout.trained_parameters)

    @property
    def _largest_group(self) -> int:
        return max(self.layout.group_elements, default=0)

    def _bucket_bytes(self) -> int:
        """In RAM, pages that are never touched take no room."""
        layout = self.layout
        return (layout.bucket_elements if self.on_gpu else self._filled_bucket) * layout.element_bytes * layout.trains

    def _states(self, elements: int, count: int = 1, *, on_device: bool) -> Iterator[Allocation]:
        """On the device, fp32 parameters are their own master copy."""
        layout, job = self.layout, self.layout.job
        if not (on_device and layout.element_bytes == layout.master_bytes):
            pinned = self._pins(OPTIMIZER) and not on_device
            yield Allocation(STATES, elements * layout.master_bytes, on_device, pinned, count)
        yield Allocation(STATES, elements * layout.moment_bytes, on_device, count=count * (job.states - 1))

    def _moments_bytes(self, elements: int) -> int:
        """They are made in the first step."""
        return elements * self.layout.moment_bytes * (self.layout.job.states - 1)

    @property
    def _widened_group_bytes(self) -> int:
        """An optimizer on the device gets one group's gradients at a time: flattened, and then widened."""
        layout = self.layout
        widened = layout.master_bytes * (layout.master_bytes != layout.gradient_bytes)
        return self._largest_group * (layout.gradient_bytes + widened)


class _PartitionedModel(Allocations):
    """Stage 3, with a model that is built under `zero.Init`."""

    @cached_property
    def _unswapped_groups(self) -> tuple[list[int], list[int]]:
        """The elements of each sub-group whose states are on the device, and of each whose states are in RAM."""
        layout, job = self.layout, self.layout.job
        sizes = [elements for elements in layout.group_elements if not layout.is_swapped(elements)]
        on_device = int((1 - job.offloaded_share) * len(sizes))
        return sizes[:on_device], sizes[on_device:]

    def _pools(self) -> Iterator[Allocation]:
        layout, job = self.layout, self.layout.job
        pinned, count = self.on_gpu and not job.mlocks, max(1, job.optimizer_buffers)
        pool_bytes, on_device = job.param_pool_bytes, job.aio.use_gds
        # A buffer is written only as far as its partitions reach.
        filled = min(1.0, layout.least_param_buffer_elements / max(1, job.param_buffer_elements))
        yield Allocation("parameter buffers", pool_bytes, on_device, pinned and not on_device, rewritten_share=filled)
        yield Allocation("parameter buffers", layout.staging_bytes, pinned=pinned)
        used = min(1.0, (job.states + 1) * len(layout.state_files) / count)
        yield Allocation(
            "optimizer buffers", layout.optimizer_pool_bytes // count, False, pinned, count, rewritten_share=used
        )
        yield Allocation("optimizer buffers", layout.pieces.buffer_bytes if layout.pieces else 0)

    def _parameters(self) -> Iterator[Allocation]:
        layout, job, size, pinned = self.layout, self.layout.job, self.layout.element_bytes, self._pins(PARAM)
        on_device = not job.offloads(PARAM)
        # Pages that were never touched are resident only if they are pinned.
        flat = layout.resident_elements if self.on_gpu else layout.touched_resident_elements
        yield Allocation(PARAMETERS, flat * size, on_device, self.on_gpu and not on_device)
        resident, others = layout.unswapped_partitions
        # Pinned memory is never given back, so a partition's first place stays beside the flat buffer.
        for elements, count in (resident + others if pinned else others).items():
            yield Allocation(PARAMETERS, elements * size, on_device, pinned, count, rewritten_share=0)
        if (sharing := job.count(HPZ, 1)) > 1:
            yield Allocation(PARAMETERS, layout.model.parameters * size // sharing, on_device=True)

    @property
    def _flat_gradient_bytes(self) -> int:
        """ZeRO's one buffer for all of them. Reflow has two for each sub-group instead."""
        layout = self.layout
        return 0 if layout.job.uses_reflow else layout.trainable_elements * layout.gradient_bytes

    def _optimizer(self) -> Iterator[Allocation]:
        layout, job, pinned = self.layout, self.layout.job, self._pins(OPTIMIZER)
        is_offloaded = job.offloads(OPTIMIZER)
        yield Allocation(GRADIENTS, self._flat_gradient_bytes, not is_offloaded, pinned, is_exact=bool(layout.pieces))
        for elements in layout.group_elements if job.uses_reflow else ():
            yield Allocation(GRADIENTS, elements * layout.element_bytes, pinned=pinned, count=2)
        for on_device, groups in zip((True, False), self._unswapped_groups, strict=True):
            for elements, count in Counter(groups).items():
                size = elements * layout.master_bytes * (is_offloaded and not job.uses_reflow)
                yield Allocation(GRADIENTS, size, on_device, pinned and not on_device, count)
                yield from self._states(elements, count, on_device=on_device)
        is_contiguous = job.switch(f"{ZERO}.contiguous_gradients", default=True)
        yield Allocation(BUCKETS, self._bucket_bytes() * is_contiguous, on_device=True)

    def lasting(self) -> Iterator[Allocation]:
        yield from (*self._pools(), *self._parameters(), *self._optimizer())

    def start_up(self) -> Iterator[Passing]:
        layout = self.layout
        on_device, in_ram = (-self._moments_bytes(sum(groups)) for groups in self._unswapped_groups)
        # `zero.Init` makes each tensor whole before it is partitioned, and gathers it again to fill it.
        yield Passing(in_ram, on_device + 2 * max(layout.model.elements.values()) * layout.element_bytes)
        # DeepSpeed pins the gradients by copying them, on all ranks at once.
        yield Passing(in_ram + self._flat_gradient_bytes * (self._pins(OPTIMIZER) and not layout.pieces), on_device)

    @property
    def _gathered_bytes(self) -> int:
        """On one rank, a partition that is on the device already serves as the gathered parameter."""
        layout, job = self.layout, self.layout.job
        is_copied = job.world_size > 1 or (self.on_gpu and job.offloads(PARAM))
        return Fetching(layout).steady_state.most_gathered_elements * layout.element_bytes if is_copied else 0

    @property
    def _reducing_bytes(self) -> int:
        """A bucket is copied to be reduced. This rank's part of that is then widened for its norm, or to be swapped."""
        layout, job = self.layout, self.layout.job
        reduced = max(self._filled_bucket, self._largest_gradient)
        is_widened = job.swaps(OPTIMIZER) and (not layout.pieces or job.is_before(_WIDENS_IN_A_METHOD_SINCE))
        widened = -(-reduced // job.world_size) * FP32_BYTES * is_widened
        largest = -(-self._largest_gradient // job.world_size)
        fetched = largest * layout.gradient_bytes * (self.on_gpu and job.offloads(OPTIMIZER) and not job.uses_reflow)
        return reduced * layout.element_bytes + max(widened, fetched + min(largest, _NORM_ELEMENTS) * _NORM_BYTES)

    def steps(self) -> Iterator[Passing]:
        layout, job = self.layout, self.layout.job
        # The gradients that are too small to swap pile up in the backward pass, as gathered parameters are released.
        waiting = layout.unswapped_gradient_bytes * (self.on_gpu or layout.gradient_bytes != FP32_BYTES)
        backward = max(self._gathered_bytes, waiting) + self._reducing_bytes
        # In the first step, the moments are made outside the buffers. The pipelined swapper keeps them all through
        # the second backward pass.
        swapped = [] if layout.pieces else layout.swapped_group_elements
        moments = self._moments_bytes(sum(swapped) if job.pipelines else max(swapped, default=0))
        yield Passing(moments * bool(job.pipelines), backward)
        yield Passing(moments, waiting if job.offloads(OPTIMIZER) else self._widened_group_bytes)


class _WholeModel(Allocations):
    """Stages 0 to 2, in which every rank has all parameters on its device."""

    def _offloaded(self) -> Iterator[Allocation]:
        layout, pinned, size = self.layout, self._pins(OPTIMIZER), self.layout.element_bytes
        for elements in layout.group_elements:
            yield Allocation(GRADIENTS, elements * layout.master_bytes, pinned=pinned)
            yield Allocation(GRADIENTS, elements * size * (layout.accumulation > 1), pinned=pinned)
            yield Allocation(PARAMETERS, elements * size, pinned=pinned)
        yield Allocation(GRADIENTS, self._largest_gradient * size, pinned=pinned)
        yield Allocation(GRADIENTS, self._largest_gradient * size, on_device=True)

    def lasting(self) -> Iterator[Allocation]:
        layout, model, size = self.layout, self.layout.model, self.layout.element_bytes
        trained = layout.trained_parameters
        yield Allocation(PARAMETERS, trained * size, on_device=True)
        yield Allocation(PARAMETERS, (model.parameters - trained) * size, on_device=True, rewritten_share=0)
        is_offloaded = layout.job.offloads(OPTIMIZER)
        yield from self._offloaded() if is_offloaded else ()
        for elements in layout.group_elements:
            yield from self._states(elements, on_device=not is_offloaded)

    def start_up(self) -> Iterator[Passing]:
        """Each group's partition is cloned on the device to make its master copy, which is pinned by copying too."""
        layout, largest = self.layout, self._largest_group
        moments, clone = self._moments_bytes(layout.trainable_elements), largest * layout.element_bytes
        if layout.job.offloads(OPTIMIZER):
            copies = largest * (layout.master_bytes + layout.element_bytes) * self._pins(OPTIMIZER)
            yield Passing(copies - moments, clone - self._largest_gradient * layout.element_bytes)
        else:
            yield Passing(device_bytes=clone - moments)

    def steps(self) -> Iterator[Passing]:
        layout, job, size = self.layout, self.layout.job, self.layout.element_bytes
        is_offloaded, largest = job.offloads(OPTIMIZER), self._largest_gradient
        # Below stage 2, a rank has all gradients until the step.
        elements = layout.trained_parameters
        kept = layout.gradient_bytes * (elements if job.stage < 2 else layout.trainable_elements * (not is_offloaded))
        is_contiguous = job.stage > 0 and (is_offloaded or job.switch(f"{ZERO}.contiguous_gradients", default=True))
        has_second = job.switch(OVERLAP) and (self.on_gpu or elements > layout.bucket_elements)
        buckets = self._bucket_bytes() * is_contiguous * (1 + has_second)
        # A gradient that is larger than a bucket is reduced by itself. Either is flattened into a copy for that.
        flattened = max(self._filled_bucket, largest) * size
        norm = min(largest, layout.trainable_elements) * _NORM_BYTES * is_offloaded
        yield Passing(
            device_bytes=kept + buckets + largest * size * (largest > self._filled_bucket) + max(flattened, norm)
        )
        if not is_offloaded:
            norm = min(largest, layout.trainable_elements) * _NORM_BYTES
            yield Passing(device_bytes=kept + max(norm, self._widened_group_bytes))
