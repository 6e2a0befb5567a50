"""Where ZeRO puts each part of a model on one rank, worked out the way that its source does.

Below stage 3, only the optimizer's part of a tensor is partitioned, and nothing is swapped.
"""

import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, wraps
from itertools import accumulate
from typing import TYPE_CHECKING, Any, TypeVar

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


T = TypeVar("T")


@dataclass(frozen=True)
class ModelKey:
    """For caches. A model has no hash, and comparing two would be slow."""

    model: Model = field(compare=False)
    identity: int

    @staticmethod
    def of(model: Model) -> "ModelKey":
        return ModelKey(model, id(model))


@lru_cache(maxsize=4)
def _worked_out(_: ModelKey) -> dict[object, Any]:
    return {}


def _shared(*inputs: str) -> Callable[[Callable[["Layout"], T]], "cached_property[T]"]:
    """For what takes a pass over all tensors: the layouts of one model share it where they agree in these attributes.

    A search tries hundreds of configs, and a model may have a hundred thousand tensors.
    """

    def decorate(work_out: Callable[["Layout"], T]) -> "cached_property[T]":
        @wraps(work_out)
        def look_up(layout: "Layout") -> Any:
            known, key = _worked_out(ModelKey.of(layout.model)), (work_out, *(getattr(layout, each) for each in inputs))
            if key not in known:
                known[key] = work_out(layout)
            return known[key]

        return cached_property(look_up)

    return decorate


_GROUPING = ("_parts", "_group_limit")
_PARAM_FILES = ("_parts", "element_bytes", "_threshold", "_alignment", "_swaps_parameters")
_RESIDENCE = (*_GROUPING, "resident_elements")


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

    @cached_property
    def _parts(self) -> int:
        return self.job.world_size if self.job.stage else 1

    @cached_property
    def _group_limit(self) -> int:
        return self.job.sub_group_elements if self.job.stage == 3 else sys.maxsize

    @cached_property
    def _swaps_parameters(self) -> bool:
        return self.job.swaps(PARAM)

    @cached_property
    def _swaps_optimizer(self) -> bool:
        return self.job.swaps(OPTIMIZER)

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

    @_shared()
    def tensor_sizes(self) -> tuple[Counter[int], Counter[int]]:
        """How many whole tensors have each number of elements: of those that train, and of the others."""
        trained = Counter(self.model.elements[name] for name in self.model.trainable)
        return trained, Counter(self.model.elements.values()) - trained

    @cached_property
    def trained_parameters(self) -> int:
        """Of the whole model, where `trainable_elements` are this rank's."""
        return sum(elements * count for elements, count in self.tensor_sizes[0].items())

    @_shared("_parts")
    def partitions(self) -> dict[str, int]:
        """Elements of each parameter on this rank."""
        return {name: -(-elements // self._parts) for name, elements in self.model.elements.items()}

    def elements(self, names: Iterable[str]) -> int:
        return sum(map(self.partitions.__getitem__, names))

    @_shared(*_GROUPING)
    def sub_groups(self) -> list[list[str]]:
        """Of the trainable parameters. One closes once it has reached sub_group_size, so it can exceed that.

        Below stage 3, they are the optimizer's parameter groups.
        """
        groups: list[list[str]] = []
        limit, trainable = self._group_limit, self.model.trainable
        for names in (self.model.groups if trainable else ()) or [trainable]:
            filled = limit
            for name in names:
                if filled >= limit:
                    groups.append([])
                    filled = 0
                groups[-1].append(name)
                filled += self.partitions[name]
        return groups

    @_shared(*_GROUPING)
    def group_elements(self) -> list[int]:
        """Those of each sub-group."""
        return list(map(self.elements, self.sub_groups))

    @cached_property
    def trainable_elements(self) -> int:
        return sum(self.group_elements)

    @cached_property
    def largest_sub_group(self) -> list[str]:
        return self.sub_groups[self.group_elements.index(max(self.group_elements))] if self.trains else []

    @_shared(*_PARAM_FILES)
    def param_files(self) -> dict[str, int]:
        """Bytes of each parameter that is written to NVMe at start-up, even if max_in_cpu then takes it back."""
        sizes = {name: n * self.element_bytes for name, n in self.partitions.items()} if self._swaps_parameters else {}
        return {name: self.padded(size) for name, size in sizes.items() if size >= self._threshold}

    @cached_property
    def resident_elements(self) -> int:
        """The size of the flat buffer in RAM. Only trainable parameters go there, whatever max_in_cpu allows."""
        everything = self.trainable_elements
        return min(everything, self.job.count(MAX_IN_CPU, 10**9)) if self._swaps_parameters else everything

    @_shared(*_RESIDENCE)
    def beyond_ram(self) -> list[list[str]]:
        """The sub-groups whose parameters do not fit into max_in_cpu."""
        return self.sub_groups[bisect_right(list(accumulate(self.group_elements)), self.resident_elements) :]

    @property
    def touched_resident_elements(self) -> int:
        """Those of the flat buffer that hold a parameter."""
        return sum(self.group_elements[: len(self.sub_groups) - len(self.beyond_ram)])

    @_shared(*_RESIDENCE)
    def resident_params(self) -> set[str]:
        """Those in the flat buffer."""
        return {name for group in self.sub_groups[: len(self.sub_groups) - len(self.beyond_ram)] for name in group}

    @_shared(*_PARAM_FILES, *_RESIDENCE)
    def unswapped_partitions(self) -> tuple[Counter[int], Counter[int]]:
        """How many of each size are never written to NVMe: of those in the flat buffer, and of the others."""
        unswapped = self.partitions.keys() - self.param_files.keys()
        resident, others = unswapped & self.resident_params, unswapped - self.resident_params
        return Counter(map(self.partitions.__getitem__, resident)), Counter(map(self.partitions.__getitem__, others))

    @_shared(*_PARAM_FILES, *_RESIDENCE)
    def swapped_params(self) -> dict[str, int]:
        """Bytes of each parameter that is read from NVMe in every step."""
        return {name: size for name, size in self.param_files.items() if name not in self.resident_params}

    @_shared(*_PARAM_FILES, *_RESIDENCE)
    def written_params(self) -> dict[str, int]:
        """Those of them that train, and so are written back."""
        return {name: self.param_files[name] for group in self.beyond_ram for name in group if name in self.param_files}

    def is_swapped(self, group_elements: int) -> bool:
        """Whether the optimizer states of a sub-group of this size are on NVMe."""
        return self._swaps_optimizer and group_elements * FP32_BYTES >= self._threshold

    @_shared(*_GROUPING, "_swaps_optimizer", "_threshold")
    def swapped_group_elements(self) -> list[int]:
        return list(filter(self.is_swapped, self.group_elements))

    @cached_property
    def pieces(self) -> Pieces | None:
        """How nvmebench's swapper cuts up their states, if the job uses it."""
        job, sizes = self.job, self.swapped_group_elements
        if not (sizes and job.uses_our_swapper):
            return None
        return Pieces.of(sizes, job.optimizer_buffers, max(1, job.aio.intra_op_parallelism))

    @cached_property
    def state_files(self) -> list[int]:
        """Bytes of one state of each of those sub-groups, with DeepSpeed's own swapper."""
        return [] if self.pieces else [self.padded(elements * FP32_BYTES) for elements in self.swapped_group_elements]

    @cached_property
    def _swaps_gradients(self) -> bool:
        return self._swaps_optimizer and not self.pieces and not self.job.uses_reflow

    @_shared(*_GROUPING, "_swaps_gradients", "_threshold", "_alignment")
    def gradient_files(self) -> list[int]:
        """A gradient's unaligned tail stays in RAM."""
        groups = zip(self.sub_groups, self.group_elements, strict=True) if self._swaps_gradients else ()
        sizes = (
            self.partitions[name] * FP32_BYTES for group, size in groups if self.is_swapped(size) for name in group
        )
        return [aligned for size in sizes if (aligned := size - size % self._alignment) >= self._threshold]

    @cached_property
    def unswapped_gradient_bytes(self) -> int:
        """fp32 copies of those that are too small to swap. They wait on the accelerator for the optimizer's step."""
        return sum(self.swapped_group_elements) * FP32_BYTES * self._swaps_gradients - sum(self.gradient_files)

    @cached_property
    def _persistence_limits(self) -> tuple[int, int]:
        """For one parameter, and for all."""
        each = self._count(self.job.stage3_key("param_persistence_threshold"), 10**5)
        return each, self.job.stage3("model_persistence_threshold", sys.maxsize)

    @_shared("_persistence_limits")
    def persistent(self) -> set[str]:
        """The parameters that stay gathered."""
        (limit, room), found = self._persistence_limits, set()
        for name, elements in self.model.elements.items():
            if elements <= min(limit, room):
                found.add(name)
                room -= elements
        return found

    @property
    def unswapped_trainable_elements(self) -> int:
        """Those whose optimizer states stay in RAM."""
        return self.trainable_elements - sum(self.swapped_group_elements)

    @_shared(*_PARAM_FILES)
    def _largest_swapped_partition(self) -> int:
        return max(map(self.partitions.__getitem__, self.param_files), default=0)

    @_shared(*_PARAM_FILES)
    def initialized_together(self) -> int:
        """transformers' `from_config` gathers a module's parameters with its children's. `from_pretrained` does not."""
        together = Counter[str]()
        for name in self.param_files if self.model.from_transformers else ():
            module = name.replace(".base_layer.", ".").rpartition(".")[0]
            together.update({module, module.rpartition(".")[0]})
        return max(together.values(), default=0)

    @property
    def least_param_buffer_elements(self) -> int:
        least = self._largest_swapped_partition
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
            return self.padded(-(-max(self.tensor_sizes[0]) // self._parts) * self.element_bytes)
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
