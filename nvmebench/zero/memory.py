"""The memory of one rank at its peak, from the allocations in DeepSpeed's source.

Without a GPU, what a GPU would hold is in RAM too. Activations, the data set and mapped weight files are not counted.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from nvmebench.units import MIB
from nvmebench.zero.fetching import Fetching
from nvmebench.zero.job import Job
from nvmebench.zero.keys import OPTIMIZER, PARAM, ZERO
from nvmebench.zero.layout import FP32_BYTES, Layout

STATES = "optimizer states"
# The two parts of the peak that do not follow exactly from the source.
HEAP, COPIES = "freed memory that malloc keeps", "temporary copies"
# Python with torch, DeepSpeed and transformers, once a job has taken a step. On a GPU, CUDA and NCCL add their own.
_PROCESS_BYTES, _GPU_PROCESS_BYTES = 560 * MIB, 2200 * MIB
# glibc serves blocks below this size from its heap, and gives little of that back once they are freed.
_HEAP_BLOCK_BYTES = 32 * MIB
# What stays of such tensors' gradients and gathered copies, in their own sizes. Fitted to real jobs. Once the heap is
# large, more of its free blocks are used again. A frozen tensor has no gradient, and leaves half as much.
_HEAP_COPIES_AT_FIRST, _HEAP_COPIES_LATER, _HEAP_FIRST_BYTES = 3, 1, 400 * MIB
_HEAP_FROZEN_SHARE = 0.5
# A gradient's norm is taken in float64, in pieces of this many elements.
_NORM_BYTES, _NORM_ELEMENTS = 8, 250_000_000
_PINS_BY_DEFAULT_SINCE = (0, 19, 5)
# In earlier releases, nvmebench's swapper cannot keep DeepSpeed from making fp32 copies for its gradient files.
_WIDENS_IN_A_METHOD_SINCE = (0, 20, 4)


@dataclass(frozen=True)
class _Allocation:
    part: str
    size_bytes: int
    # By CUDA, for which torch rounds the size up to a power of two.
    pinned: bool = False
    count: int = 1
    # nvmebench's swapper pins this one itself, at its own size.
    is_exact: bool = False

    @property
    def held_bytes(self) -> int:
        is_rounded = self.pinned and not self.is_exact and self.size_bytes > 0
        return self.count * (1 << (self.size_bytes - 1).bit_length() if is_rounded else self.size_bytes)


@dataclass(frozen=True)
class Memory:
    layout: Layout
    on_gpu: bool

    def _pins(self, block: str) -> bool:
        job = self.layout.job
        default = not job.is_before(_PINS_BY_DEFAULT_SINCE)
        return self.on_gpu and job.offloads(block) and job.switch(f"{block}.pin_memory", default=default)

    def _in_ram(self, block: str) -> bool:
        return not self.on_gpu or self.layout.job.offloads(block)

    @property
    def _unswapped_groups(self) -> list[int]:
        layout = self.layout
        swapped = {group[0] for group in layout.swapped_groups}
        return [layout.elements(group) for group in layout.sub_groups if group[0] not in swapped]

    def _pools(self) -> Iterator[_Allocation]:
        layout, count = self.layout, max(1, self.layout.job.optimizer_buffers)
        pinned = self.on_gpu and not layout.job.mlocks
        yield _Allocation("parameter buffers", layout.param_pool_bytes, pinned)
        yield _Allocation("parameter buffers", layout.staging_bytes, pinned)
        yield _Allocation("optimizer buffers", layout.optimizer_pool_bytes // count, pinned, count)
        yield _Allocation("optimizer buffers", layout.pieces.buffer_bytes if layout.pieces else 0)

    def _parameters(self) -> Iterator[_Allocation]:
        layout, size, pinned = self.layout, self.layout.element_bytes, self._pins(PARAM)
        # Pages that were never touched are resident only if they are pinned.
        flat = layout.resident_elements if self.on_gpu else layout.elements(layout.resident_params)
        yield _Allocation("parameters", flat * size, self.on_gpu)
        for name, elements in layout.partitions.items():
            # Pinned memory is never given back, so a partition's first place stays beside the flat buffer.
            if name not in layout.param_files and (pinned or name not in layout.resident_params):
                yield _Allocation("parameters", elements * size, pinned)

    @property
    def _flat_gradient_bytes(self) -> int:
        """ZeRO's one buffer for all of them. Reflow has two for each sub-group instead."""
        layout = self.layout
        return 0 if layout.job.uses_reflow else layout.trainable_elements * layout.gradient_bytes

    def _optimizer(self) -> Iterator[_Allocation]:
        layout, job, pinned = self.layout, self.layout.job, self._pins(OPTIMIZER)
        yield _Allocation("gradients", self._flat_gradient_bytes, pinned, is_exact=bool(layout.pieces))
        for group in layout.sub_groups if job.uses_reflow else ():
            yield _Allocation("gradients", layout.elements(group) * layout.element_bytes, pinned, count=2)
        has_fp32_gradients = job.offloads(OPTIMIZER) and not job.uses_reflow
        for elements in self._unswapped_groups:
            yield _Allocation("gradients", elements * FP32_BYTES * has_fp32_gradients, pinned)
            yield _Allocation(STATES, elements * FP32_BYTES, pinned)
            yield _Allocation(STATES, elements * FP32_BYTES, count=job.states - 1)

    @cached_property
    def _lasting(self) -> list[_Allocation]:
        """All that the job holds from step to step."""
        return [
            _Allocation("Python and its libraries", _GPU_PROCESS_BYTES if self.on_gpu else _PROCESS_BYTES),
            *self._pools(),
            *(self._parameters() if self._in_ram(PARAM) else ()),
            *(self._optimizer() if self._in_ram(OPTIMIZER) else ()),
        ]

    @property
    def cuda_pinned_bytes(self) -> int:
        return sum(each.held_bytes for each in self._lasting if each.pinned)

    @property
    def _largest_group(self) -> int:
        return self.layout.elements(self.layout.largest_sub_group)

    @property
    def _optimizer_step(self) -> int:
        """In the first step, the moments are made outside the buffers. The pipelined swapper never frees them."""
        layout, job = self.layout, self.layout.job
        swapped = [layout.elements(group) for group in layout.swapped_groups if not layout.pieces]
        moments = (sum(swapped) if job.pipelines else max(swapped, default=0)) * FP32_BYTES * (job.states - 1)
        flattened = 0 if job.offloads(OPTIMIZER) or self.on_gpu else self._largest_group * FP32_BYTES
        return max(moments, flattened)

    @property
    def _start_up(self) -> int:
        """DeepSpeed pins the gradients by copying them. The moments in RAM come only with the first step."""
        is_copied = self._pins(OPTIMIZER) and not self.layout.pieces
        moments = sum(self._unswapped_groups) * FP32_BYTES * (self.layout.job.states - 1)
        return self._flat_gradient_bytes * is_copied - moments

    @property
    def _bucket_elements(self) -> int:
        layout = self.layout
        return min(layout.bucket_elements, sum(layout.model.elements[name] for name in layout.model.trainable))

    @property
    def _passes(self) -> int:
        """What the forward and backward passes add without a GPU."""
        layout, size = self.layout, self.layout.element_bytes
        # On one rank, a gathered parameter is its partition.
        gathered = Fetching(layout).steady_state.most_gathered_elements * size if layout.job.world_size > 1 else 0
        largest = max((layout.model.elements[name] for name in layout.model.trainable), default=0)
        reduced = max(self._bucket_elements, largest)
        partition = -(-reduced // layout.job.world_size)
        is_widened = not layout.pieces or layout.job.is_before(_WIDENS_IN_A_METHOD_SINCE)
        copies = partition * FP32_BYTES * (layout.job.swaps(OPTIMIZER) and is_widened)
        norm = min(-(-largest // layout.job.world_size), _NORM_ELEMENTS) * _NORM_BYTES
        return gathered + reduced * size + max(copies, norm)

    @property
    def _heap(self) -> int:
        """Without a GPU, in training."""
        layout, model = self.layout, self.layout.model
        sizes = {name: elements * layout.element_bytes for name, elements in model.elements.items()}
        frozen_share = _HEAP_FROZEN_SHARE * (layout.job.world_size > 1)
        shares = {name: frozen_share if name in model.frozen else 1 for name in sizes}
        small = int(sum(size * shares[name] for name, size in sizes.items() if size < _HEAP_BLOCK_BYTES))
        first = min(small, _HEAP_FIRST_BYTES)
        return layout.trains * (first * _HEAP_COPIES_AT_FIRST + (small - first) * _HEAP_COPIES_LATER)

    @cached_property
    def parts(self) -> dict[str, int]:
        """They add up to the peak."""
        layout, parts = self.layout, Counter[str]()
        for each in self._lasting:
            parts[each.part] += each.held_bytes
        passing = max(self._optimizer_step, self._start_up)
        if not self.on_gpu:
            is_contiguous = layout.job.switch(f"{ZERO}.contiguous_gradients", default=True)
            parts["gradients"] += self._bucket_elements * layout.element_bytes * is_contiguous
            if layout.gradient_bytes != FP32_BYTES:
                parts["gradients"] += layout.unswapped_gradient_bytes
            parts[HEAP] = self._heap
            passing = max(passing, self._passes)
        parts[COPIES] = passing
        return {part: size for part, size in parts.items() if size}


def least_ram_bytes(job: Job, *, on_gpu: bool) -> int:
    """A node's peak if no swapped states stay in RAM. What a profile measured beyond its own estimate is added."""
    each = sum(Memory(job.layout, on_gpu).parts.values())
    observed, seen = job.layout.model.observed, job.profiled
    if observed and seen and observed.peak_ram_bytes and observed.on_gpu == on_gpu:
        measured_bytes = observed.least_ram_bytes or observed.peak_ram_bytes
        each += measured_bytes // observed.ranks - sum(Memory(seen.layout, on_gpu).parts.values())
    return job.ranks * max(each, _PROCESS_BYTES // 2)


def gpu_bytes(layout: Layout) -> int:
    """What DeepSpeed holds on one GPU. Activations and CUDA's own memory are not counted."""
    job, size = layout.job, layout.element_bytes
    held = Fetching(layout).steady_state.most_gathered_elements * size
    held += 0 if job.offloads(PARAM) else layout.elements(layout.partitions) * size
    held += job.param_pool_bytes * job.aio.use_gds
    if layout.trains:
        largest = max(layout.model.elements[name] for name in layout.model.trainable)
        held += (layout.bucket_elements + largest) * size + layout.unswapped_gradient_bytes
    if layout.trains and not job.offloads(OPTIMIZER):
        held += layout.trainable_elements * (layout.gradient_bytes + job.states * FP32_BYTES)
        held += layout.elements(layout.largest_sub_group) * FP32_BYTES
    return held
