"""Where ZeRO puts each part of a model on one rank, worked out the way that its source does.

Below stage 3, only the optimizer's part of a tensor is partitioned, and nothing is swapped.
"""

import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from nvmebench.change import Changes
from nvmebench.runtime.swapper import Pieces
from nvmebench.units import round_up
from nvmebench.zero.keys import (
    BUCKET,
    FAST_INIT,
    HALVED_MASTERS,
    HALVED_MOMENTS,
    MAX_IN_CPU,
    MICRO,
    OPTIMIZER,
    PARAM,
    STEPS,
    TOTAL,
)
from nvmebench.zero.models.model import Model

if TYPE_CHECKING:
    from nvmebench.zero.job import Job

FP32_BYTES = 4
DTYPE_BYTES = {"bf16": 2, "fp16": 2, "fp32": FP32_BYTES}


@dataclass(frozen=True, eq=False)
class Layout:
    """Reached as `job.layout`. Sizes are for one rank."""

    job: "Job"
    model: Model

    def padded(self, size_bytes: int) -> int:
        return round_up(size_bytes, self._alignment)

    @cached_property
    def _alignment(self) -> int:
        return self.job.alignment_bytes

    @cached_property
    def _threshold(self) -> int:
        return self.job.aio.swap_threshold_bytes

    @property
    def trains(self) -> bool:
        return bool(self.sub_groups)

    @cached_property
    def element_bytes(self) -> int:
        return self.job.element_bytes

    @property
    def gradient_bytes(self) -> int:
        named = self.job.get("data_types.grad_accum_dtype")
        return DTYPE_BYTES.get(str(named), self.element_bytes)

    @cached_property
    def master_bytes(self) -> int:
        """Of each element of the optimizer's own copy of the parameters, and of the gradients that it steps with."""
        return self.element_bytes if any(map(self.job.switch, HALVED_MASTERS)) else FP32_BYTES

    @cached_property
    def moment_bytes(self) -> int:
        return self.element_bytes if self.job.switch(HALVED_MOMENTS) else FP32_BYTES

    @cached_property
    def accumulation(self) -> int:
        job = self.job
        seen = job.profiled.count(STEPS, 0) if job.profiled else 0
        steps = job.count(STEPS, job.launcher.accumulation or seen)
        total, micro = job.count(TOTAL, 0), job.count(MICRO, 0)
        return max(1, steps or (total // (micro * job.world_size) if micro else 1))

    @cached_property
    def automatic_sizes(self) -> Changes:
        """What Trainer and accelerate make of "auto". They go by the model's width."""
        job, width = self.job, self.model.hidden_size
        return {
            job.stage3_key("prefetch_bucket_size"): 9 * width**2 // 10,
            job.stage3_key("param_persistence_threshold"): 10 * width,
            BUCKET: width**2,
        }

    def _count(self, key: str, default: int) -> int:
        return int(self.automatic_sizes[key]) if self.job.get(key) == "auto" else self.job.count(key, default)

    @property
    def prefetch_elements(self) -> int:
        return self._count(self.job.stage3_key("prefetch_bucket_size"), 5 * 10**7)

    @property
    def bucket_elements(self) -> int:
        return self._count(BUCKET, 5 * 10**8)

    @cached_property
    def partitions(self) -> dict[str, int]:
        """Elements of each parameter on this rank."""
        parts = self.job.world_size if self.job.stage else 1
        return {name: -(-elements // parts) for name, elements in self.model.elements.items()}

    def elements(self, names: Iterable[str]) -> int:
        return sum(self.partitions[name] for name in names)

    @cached_property
    def sub_groups(self) -> list[list[str]]:
        """Of the trainable parameters. One closes once it has reached sub_group_size, so it can exceed that.

        Below stage 3, they are the optimizer's parameter groups.
        """
        groups: list[list[str]] = []
        limit, trainable = self.job.sub_group_elements if self.job.stage == 3 else sys.maxsize, self.model.trainable
        for names in (self.model.groups if trainable else ()) or [trainable]:
            filled = limit
            for name in names:
                if filled >= limit:
                    groups.append([])
                    filled = 0
                groups[-1].append(name)
                filled += self.partitions[name]
        return groups

    @cached_property
    def trainable_elements(self) -> int:
        return sum(map(self.elements, self.sub_groups))

    @cached_property
    def largest_sub_group(self) -> list[str]:
        return max(self.sub_groups, key=self.elements, default=[])

    @cached_property
    def param_files(self) -> dict[str, int]:
        """Bytes of each parameter that is written to NVMe at start-up, even if max_in_cpu then takes it back."""
        size = self.element_bytes
        large = {name: n * size for name, n in self.partitions.items() if n * size >= self._threshold}
        return {name: self.padded(size_bytes) for name, size_bytes in large.items()} if self.job.swaps(PARAM) else {}

    @cached_property
    def resident_elements(self) -> int:
        """The size of the flat buffer in RAM. Only trainable parameters go there, whatever max_in_cpu allows."""
        everything = self.trainable_elements
        return min(everything, self.job.count(MAX_IN_CPU, 10**9)) if self.job.swaps(PARAM) else everything

    @cached_property
    def beyond_ram(self) -> list[list[str]]:
        """The sub-groups whose parameters do not fit into max_in_cpu."""
        filled = 0
        for position, group in enumerate(self.sub_groups):
            filled += self.elements(group)
            if filled > self.resident_elements:
                return self.sub_groups[position:]
        return []

    @cached_property
    def resident_params(self) -> set[str]:
        """Those in the flat buffer."""
        return {name for group in self.sub_groups[: len(self.sub_groups) - len(self.beyond_ram)] for name in group}

    def unswapped_partitions(self, *, also_resident: bool) -> Counter[int]:
        """How many partitions of each size are never written to NVMe, with or without those in the flat buffer."""
        others = self.param_files.keys() | (() if also_resident else self.resident_params)
        return Counter(elements for name, elements in self.partitions.items() if name not in others)

    @cached_property
    def swapped_params(self) -> dict[str, int]:
        """Bytes of each parameter that is read from NVMe in every step."""
        return {name: size for name, size in self.param_files.items() if name not in self.resident_params}

    @cached_property
    def written_params(self) -> dict[str, int]:
        """Those of them that train, and so are written back."""
        return {name: self.param_files[name] for group in self.beyond_ram for name in group if name in self.param_files}

    @cached_property
    def swapped_groups(self) -> list[list[str]]:
        """The sub-groups whose optimizer states are on NVMe."""
        groups = self.sub_groups if self.job.swaps(OPTIMIZER) else []
        return [group for group in groups if self.elements(group) * FP32_BYTES >= self._threshold]

    @cached_property
    def pieces(self) -> Pieces | None:
        """How nvmebench's swapper cuts up their states, if the job uses it."""
        job, sizes = self.job, list(map(self.elements, self.swapped_groups))
        if not (sizes and job.uses_our_swapper):
            return None
        return Pieces.of(sizes, job.optimizer_buffers, max(1, job.aio.intra_op_parallelism))

    @cached_property
    def state_files(self) -> list[int]:
        """Bytes of one state of each of those sub-groups, with DeepSpeed's own swapper."""
        return [self.padded(self.elements(group) * FP32_BYTES) for group in self.swapped_groups if not self.pieces]

    @property
    def _groups_with_gradient_files(self) -> list[list[str]]:
        return [] if self.pieces or self.job.uses_reflow else self.swapped_groups

    @cached_property
    def gradient_files(self) -> list[int]:
        """A gradient's unaligned tail stays in RAM."""
        sizes = (self.partitions[name] * FP32_BYTES for group in self._groups_with_gradient_files for name in group)
        return [aligned for size in sizes if (aligned := size - size % self._alignment) >= self._threshold]

    @cached_property
    def unswapped_gradient_bytes(self) -> int:
        """fp32 copies of those that are too small to swap. They wait on the accelerator for the optimizer's step."""
        in_swapped_groups = sum(map(self.elements, self._groups_with_gradient_files)) * FP32_BYTES
        return in_swapped_groups - sum(self.gradient_files)

    @cached_property
    def persistent(self) -> set[str]:
        """The parameters that stay gathered."""
        job, found = self.job, set()
        limit = self._count(job.stage3_key("param_persistence_threshold"), 10**5)
        room = job.stage3("model_persistence_threshold", sys.maxsize)
        for name, elements in self.model.elements.items():
            if elements <= min(limit, room):
                found.add(name)
                room -= elements
        return found

    @property
    def unswapped_trainable_elements(self) -> int:
        """Those whose optimizer states stay in RAM."""
        return self.trainable_elements - sum(map(self.elements, self.swapped_groups))

    @property
    def least_param_buffer_elements(self) -> int:
        least = max((self.partitions[name] for name in self.param_files), default=0)
        if self.job.switch(FAST_INIT) and self.beyond_ram and self.state_files:
            least = max(least, max(self.state_files) // FP32_BYTES)
        # Before 0.17.1 the buffer had to be strictly larger.
        return least + bool(least and self.job.is_before((0, 17, 1)))

    @property
    def least_optimizer_buffers(self) -> int:
        """States and gradient for the current sub-group, and again for each one that a pipeline holds."""
        return (self.job.states + 1) * min(len(self.state_files), 1 + self.job.pipelines)

    @property
    def param_pool_bytes(self) -> int:
        """In RAM: with GDS, the pool is on the GPU."""
        return 0 if self.job.aio.use_gds else self.job.param_pool_bytes

    @property
    def staging_bytes(self) -> int:
        """For writing parameters back. DeepSpeed sizes this by whole parameters, not by partitions."""
        if self.job.uses_our_swapper and self.beyond_ram:
            return self.padded(max(self.partitions[name] for name in self.model.trainable) * self.element_bytes)
        sizes = (self.padded(self.model.elements[name] * self.element_bytes) for name in self.largest_sub_group)
        return sum(sizes) if self.beyond_ram else 0

    @property
    def optimizer_pool_bytes(self) -> int:
        """That of DeepSpeed's own swapper."""
        each = self.padded(self.elements(self.largest_sub_group) * FP32_BYTES)
        return self.job.optimizer_buffers * each * (self.job.swaps(OPTIMIZER) and not self.job.uses_our_swapper)

    @property
    def locked_bytes(self) -> int:
        pools = self.param_pool_bytes + self.staging_bytes + self.optimizer_pool_bytes
        return pools * self.job.mlocks + (self.pieces.locked_bytes if self.pieces else 0)

    @property
    def optimizer_disk_bytes(self) -> int:
        if self.pieces:
            return self.pieces.total_bytes
        return self.job.states * sum(self.state_files) + sum(self.gradient_files)

    @property
    def param_disk_bytes(self) -> int:
        return sum(self.param_files.values())

    @property
    def disk_bytes(self) -> int:
        return self.param_disk_bytes + self.optimizer_disk_bytes

    def kept_by_block_size(self) -> list[str]:
        """Parameters that stay in RAM only because they are smaller than the swap threshold."""
        return [name for name in self.partitions if name not in self.param_files] if self.job.swaps(PARAM) else []

    def misaligned(self, sector_bytes: int) -> list[int]:
        """Sizes of the transfers whose slices, one for each thread, are not whole sectors."""
        whole = sector_bytes * self.job.aio.intra_op_parallelism
        return [size for size in (*self.param_files.values(), *self.state_files, *self.gradient_files) if size % whole]
