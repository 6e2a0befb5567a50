"""The RAM of a node and the memory of a GPU at their peaks: DeepSpeed's allocations, and what comes with them.

RAM is what the kernel cannot take back, so mapped files, such as weights and libraries, do not count. Nor does the data
set. Without a GPU, what a GPU would hold is in RAM too.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from nvmebench.units import MIB
from nvmebench.zero.allocations import Allocation, Allocations, Passing
from nvmebench.zero.job import Job
from nvmebench.zero.keys import OPTIMIZER
from nvmebench.zero.layout import FP32_BYTES

# The two parts of the peak that do not follow exactly from the source.
HEAP, COPIES = "freed memory that malloc keeps", "temporary copies"
LOADERS = "old copies in data loaders"
# Python with torch, DeepSpeed and transformers, once a job has taken a step. On a GPU, CUDA and NCCL add their own.
PROCESS_BYTES, _GPU_PROCESS_BYTES = 400 * MIB, 1630 * MIB
# The launcher imports torch too.
_LAUNCHER_BYTES = 160 * MIB
# The pages that a forked data loader, or its rank, writes to in Python's own memory.
_LOADER_BYTES = 50 * MIB
# glibc serves blocks below this size from its heap, and gives little of that back once they are freed.
_HEAP_BLOCK_BYTES = 32 * MIB
# What stays of such tensors' gradients and gathered copies, in their own sizes. Fitted to real jobs. Once the heap is
# large, more of its free blocks are used again. A frozen tensor has no gradient, and leaves half as much,
# unless it is gathered once more to be recomputed.
_HEAP_COPIES_AT_FIRST, _HEAP_COPIES_LATER, _HEAP_FIRST_BYTES = 3, 1, 400 * MIB
_HEAP_FROZEN_SHARE = 0.5
# Below stage 3 nothing is gathered, but each gradient is widened to be offloaded.
_HEAP_COPIES_OFFLOADED = 2
# On one rank nothing is gathered, but building frozen tensors under `zero.Init` leaves gaps.
_HEAP_BUILDING_SHARE = 1 / 6
# torch gives cuBLAS this much on recent GPUs, for the forward pass's thread and again for the backward pass's.
_WORKSPACE_BYTES = 32 * MIB
# What a Llama layer saves for each token, in multiples of its width, with an attention kernel that saves no matrix.
_SAVED_WIDTHS = 27
# The logits in fp32, their log-softmax, and the gradient of that.
_LOGIT_COPIES = 3


@dataclass(frozen=True)
class Memory:
    """Without any correction by a profile."""

    job: Job
    on_gpu: bool

    @cached_property
    def _allocations(self) -> Allocations:
        return Allocations.of(self.job.layout, on_gpu=self.on_gpu)

    @cached_property
    def _lasting(self) -> list[Allocation]:
        return list(self._allocations.lasting())

    @cached_property
    def _steps(self) -> list[Passing]:
        return list(self._allocations.steps())

    @property
    def _in_ram(self) -> list[Allocation]:
        return [each for each in self._lasting if not (each.on_device and self.on_gpu)]

    def _ram_of(self, passing: Passing) -> int:
        return passing.ram_bytes + passing.device_bytes * (not self.on_gpu)

    @property
    def cuda_pinned_bytes(self) -> int:
        return self.job.ranks * sum(each.held_bytes for each in self._lasting if each.pinned)

    @cached_property
    def _small_bytes(self) -> list[int]:
        """Of the tensors that come from the heap: those that train, and the others. None do on a GPU."""
        layout = self.job.layout
        limit = _HEAP_BLOCK_BYTES / layout.element_bytes * (not self.on_gpu)
        return [
            layout.element_bytes * sum(elements * count for elements, count in sizes.items() if elements < limit)
            for sizes in layout.tensor_sizes
        ]

    @cached_property
    def _heap_bytes(self) -> int:
        """What the steps leave there on one rank."""
        (trained, frozen), is_gathered = self._small_bytes, self.job.world_size > 1 and self.job.stage == 3
        small = trained + int(frozen * _HEAP_FROZEN_SHARE * is_gathered * (1 + self.job.flags.gradient_checkpointing))
        first = min(small, _HEAP_FIRST_BYTES) * (self.job.stage == 3 or self.job.offloads(OPTIMIZER))
        copies = _HEAP_COPIES_AT_FIRST if self.job.stage == 3 else _HEAP_COPIES_OFFLOADED
        return first * copies + (small - first) * _HEAP_COPIES_LATER

    @property
    def rewritten_bytes(self) -> int:
        """What a node's data loaders keep an old copy of, once they are forked from ranks that have taken a step."""
        rewritten = sum(int(each.held_bytes * each.rewritten_share) for each in self._in_ram if not each.pinned)
        return self.job.ranks * rewritten

    @cached_property
    def ram_parts(self) -> dict[str, int]:
        """They add up to the node's peak."""
        job, parts = self.job, Counter[str]()
        parts["Python and its libraries"] = job.ranks * (_GPU_PROCESS_BYTES if self.on_gpu else PROCESS_BYTES)
        parts["the launcher"] = _LAUNCHER_BYTES
        for each in self._in_ram:
            parts[each.part] += job.ranks * each.held_bytes
        parts["activations"] = 0 if self.on_gpu else job.ranks * activation_bytes(job, job.known_tokens)
        parts[HEAP] = job.ranks * self._heap_bytes
        observed = job.layout.model.observed
        if job.loader_workers or (observed and observed.forks_loaders):
            parts[LOADERS] = self.rewritten_bytes + job.ranks * job.loader_workers * _LOADER_BYTES
        at_start_up = job.ranks * max(map(self._ram_of, self._allocations.start_up())) - parts[HEAP] - parts[LOADERS]
        parts[COPIES] = max(0, at_start_up, job.ranks * max(map(self._ram_of, self._steps)))
        if job.stage == 3 and job.world_size == 1:
            parts[HEAP] += int(self._small_bytes[1] * _HEAP_BUILDING_SHARE)
        return {part: size for part, size in parts.items() if size}

    @cached_property
    def gpu_parts(self) -> dict[str, int]:
        """They add up to the most that torch allocates on one GPU, without activations."""
        parts = Counter({"cuBLAS": _WORKSPACE_BYTES * (1 + self.job.trains)})
        for each in self._lasting:
            parts[each.part] += each.held_bytes * each.on_device
        parts[COPIES] = max(0, *(each.device_bytes for each in (*self._allocations.start_up(), *self._steps)))
        return {part: size for part, size in parts.items() if size}


def activation_bytes(job: Job, tokens: int) -> int:
    """Roughly what a decoder of the job's sizes keeps on the device for one micro-batch of so many tokens."""
    model, size = job.layout.model, job.layout.element_bytes
    if not tokens:
        return 0
    width, vocabulary, layers = model.hidden_size, model.vocabulary_size, model.layers
    if not job.trains:  # Each layer's keys and values stay.
        return tokens * size * (width * (_SAVED_WIDTHS + 2 * layers) + vocabulary)
    widths = _SAVED_WIDTHS + layers if job.flags.gradient_checkpointing else _SAVED_WIDTHS * layers
    return tokens * (widths * width * size + _LOGIT_COPIES * vocabulary * FP32_BYTES)
