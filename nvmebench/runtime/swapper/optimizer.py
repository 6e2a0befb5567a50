"""ZeRO-3's optimizer, with its swapped sub-groups stepped piece by piece.

DeepSpeed's own `step` still checks for overflow, takes the norms and calls its Adam for each sub-group. For a swapped
one that call sees empty tensors, so it only counts the step. The same kernel is then run on each piece of the states.
"""

from __future__ import annotations

import os
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.runtime.swap_tensor.partitioned_param_swapper import (
    AsyncPartitionedParameterSwapper,
    PartitionedParamStatus,
)
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

from .. import Refusal
from . import ALIGNMENT_ELEMENTS, FP32_BYTES, Pieces, round_up
from .adam import Adam
from .budget import Budget, return_freed_memory
from .pinning import pin_zeros_leanly
from .states import States

WEIGHTS = "weights"
# The moments are named as `safe_get_*` and checkpoints name them.
STATE_NAMES = (WEIGHTS, "exp_avg", "exp_avg_sq")
_LEAST_SWAPPED_BYTES = 2**20


def uncovered_feature(optimizer: Any) -> str | None:
    """What a job has that keeps it on DeepSpeed's own swapper."""
    inner, float32 = optimizer.optimizer, torch.float32
    features = {
        type(optimizer).__name__: type(optimizer) is not DeepSpeedZeroOptimizer_Stage3,
        "Muon": getattr(optimizer, "use_muon", False),
        f"the optimizer {type(inner).__name__}": type(inner) is not DeepSpeedCPUAdam,
        "ZenFlow": getattr(optimizer, "zenflow", False),
        "an offload_optimizer.ratio below 1": optimizer.partial_offload != 1,
        "16-bit master weights": getattr(optimizer, "master_weights_and_grads_dtype", float32) != float32,
        "torch_autocast in fp16": _has_gradient_scaler(optimizer),
        "hooks on the optimizer's step": inner._optimizer_step_pre_hooks or inner._optimizer_step_post_hooks,
    }
    return next((name for name, is_used in features.items() if is_used), None)


def _has_gradient_scaler(optimizer: Any) -> bool:
    """Earlier releases keep the autocast settings in the process, and not in the optimizer."""
    if hasattr(optimizer, "torch_autocast_enabled"):
        return bool(optimizer.torch_autocast_enabled and optimizer.torch_autocast_dtype == torch.float16)
    try:
        from deepspeed.runtime import torch_autocast
    except ImportError:
        return False
    return bool(torch_autocast.is_autocast_initialized() and torch_autocast.get_autocast_dtype() == torch.float16)


class _NoGradientFiles:
    """What DeepSpeed still calls of its swapper. The gradients are taken from ZeRO's own buffer in RAM."""

    def __init__(self) -> None:
        # The fp32 gradients that `safe_set_*` has given, by their sub-group's id and their offset in it.
        self.given: dict[tuple[str, int], torch.Tensor] = {}

    def swap_out_gradients(self, parameter: Any, gradient_offsets: list[int], gradient_tensors: Any) -> None:
        for offset in gradient_offsets:
            self.given.pop((parameter.ds_id, offset), None)

    def _do_nothing(self, *args: Any, **kwargs: Any) -> None:
        pass

    initialize_parameters = flush_gradients = pre_backward = post_backward = log_timers = _do_nothing


class SwappingOptimizer(DeepSpeedZeroOptimizer_Stage3):  # type: ignore[misc]
    """An optimizer becomes one of these while it is being built. `index` is always that of a sub-group."""

    master_weights_and_grads_dtype: torch.dtype

    # Starting

    def _create_fp16_partitions_with_defragmentation(self, groups: list[dict[str, Any]]) -> None:
        """Parameters go back to NVMe one at a time, so their staging buffer need not hold a whole sub-group."""
        largest = max(parameter.partition_numel() for group in groups for parameter in group["params"])
        name = "reserve_partitioned_swap_space"
        reserve = getattr(AsyncPartitionedParameterSwapper, name)
        with mock.patch.object(AsyncPartitionedParameterSwapper, name, lambda swapper, _: reserve(swapper, [largest])):
            super()._create_fp16_partitions_with_defragmentation(groups)
        return_freed_memory()  # The parameters have moved into flat buffers, and left gaps as large as the model.

    def _configure_tensor_swapping(self, offload: Any, aio: Mapping[str, Any]) -> None:
        least_elements = max(_LEAST_SWAPPED_BYTES, aio["block_size"]) / FP32_BYTES
        sizes = {index: n for index, n in enumerate(self.fp16_partitioned_groups_flat_numel) if n >= least_elements}
        starts = accumulate((round_up(size, ALIGNMENT_ELEMENTS) for size in sizes.values()), initial=0)
        # Where each swapped sub-group begins within the states, and each parameter within its sub-group.
        self.state_starts = dict(zip(sizes, starts))
        self._offsets = [[0, *accumulate(each.partition_numel() for each in group)] for group in self.fp16_groups]
        self.optimizer_swapper, self.offload_optimizer_fast_init = _NoGradientFiles(), False
        self._lent_state: tuple[Any, int, torch.Tensor] | None = None
        self.swapped_states: States | None = None
        if not sizes:
            return
        parallelism = aio.get("intra_op_parallelism") or aio["thread_count"]
        pieces = Pieces.of(list(sizes.values()), offload.buffer_count, parallelism)
        handle_arguments = [aio[key] for key in ("block_size", "queue_depth", "single_submit", "overlap_events")]
        folder = os.path.join(offload.nvme_path, "zero_stage_3")
        self.swapped_states = States(folder, pieces, [*handle_arguments, parallelism])
        self.budget = Budget(self.swapped_states)
        self._close = weakref.finalize(self, self.budget.close)
        self.adam = Adam(self.optimizer, pieces.elements, sizes.get(0, 0))
        self._widened = torch.empty(pieces.elements, dtype=torch.float32, device="cpu")

    def _setup_for_real_optimizer(self) -> None:
        accelerator = get_accelerator()
        pin = accelerator.pin_memory
        lean = partial(pin_zeros_leanly, pin) if accelerator.device_name() == "cuda" else pin
        with mock.patch.object(accelerator, "pin_memory", lean):
            super()._setup_for_real_optimizer()

    def _swappable_optimizer_subgroup(self, index: int) -> bool:
        return index in self.state_starts

    def _swap_in_sub_group_to_flat_buffer(self, flat_buffer: torch.Tensor, index: int) -> None:
        """For a swapped sub-group DeepSpeed's temporary buffer stays untouched, and so takes no RAM."""
        if index not in self.state_starts:
            super()._swap_in_sub_group_to_flat_buffer(flat_buffer, index)

    def initialize_optimizer_states(self) -> None:
        for index, master in enumerate(self.fp32_partitioned_groups_flat):
            if index not in self.state_starts:
                zeros = torch.zeros_like(master)
                master.grad = get_accelerator().pin_memory(zeros) if self.offload_optimizer_pin_memory else zeros
        self._restore_from_bit16_weights()

    @torch.no_grad()
    def _restore_from_bit16_weights(self) -> None:
        for index, parameters in enumerate(self.fp16_groups):
            for parameter, offset in zip(parameters, self._offsets[index]):
                partition = parameter.ds_tensor
                is_on_nvme = partition.status == PartitionedParamStatus.NOT_AVAILABLE
                if is_on_nvme:
                    parameter.nvme_swapper.swap_in([parameter], async_op=False)
                if index in self.state_starts:
                    for done, (weights, *_) in self._spans(index, offset, partition.ds_numel, changes=True):
                        weights.copy_(partition.data[done : done + len(weights)])
                else:
                    self.fp32_partitioned_groups_flat[index][offset : offset + partition.ds_numel] = partition.data
                if is_on_nvme:
                    parameter.nvme_swapper.remove_partition_and_release_buffers([parameter])

    def destroy(self) -> None:
        super().destroy()
        if self.swapped_states:
            self._close()

    # Pieces

    def _spans(self, index: int, offset: int, count: int, *, changes: bool) -> Iterator[tuple[int, list[torch.Tensor]]]:
        assert self.swapped_states
        return self.swapped_states.spans(self.state_starts[index] + offset, count, changes=changes)

    def _whole(self, index: int) -> Iterator[tuple[int, list[torch.Tensor]]]:
        return self._spans(index, 0, self._offsets[index][-1], changes=True)

    def _parameters_in(self, index: int, start: int, count: int) -> Iterator[tuple[Any, slice, slice]]:
        """Each one that overlaps this range of a sub-group, with the overlap in its partition and in the range."""
        offsets = self._offsets[index]
        for position in range(bisect_right(offsets, start) - 1, bisect_right(offsets, start + count - 1)):
            parameter, offset = self.fp16_groups[index][position], offsets[position]
            first, end = max(start, offset), min(start + count, offsets[position + 1])
            yield parameter, slice(first - offset, end - offset), slice(first - start, end - start)

    def _gradient_key(self, parameter: Any) -> tuple[str, int]:
        index, offset, _ = self.grad_position[self.get_param_id(parameter)]
        return self.fp32_partitioned_groups_flat[index].ds_id, offset

    def _gradient_of(self, parameter: Any) -> Any:
        """On a GPU it arrives by a non-blocking copy, so the caller must have waited for the device."""
        own = self._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition[parameter.ds_id]
        return self.optimizer_swapper.given.get(self._gradient_key(parameter), own)

    def _set_weights(self, index: int, start: int, values: torch.Tensor) -> None:
        """The model's own, from the next piece of a sub-group."""
        flat = self.fp16_partitioned_groups_flat[index]
        if flat is not None:
            flat.data[start : start + len(values)].copy_(values)
            return
        for parameter, in_partition, in_values in self._parameters_in(index, start, len(values)):
            partition, swapper = parameter.ds_tensor, self.fp16_groups[0][0].nvme_swapper
            staged = swapper.partitioned_swap_buffer[: partition.ds_numel]
            if partition.status == PartitionedParamStatus.AVAILABLE:
                partition.data[in_partition].copy_(values[in_values])
                continue
            staged[in_partition].copy_(values[in_values])
            if in_partition.stop == partition.ds_numel:
                parameter.nvme_swapper.swap_out_partitioned_params([parameter], [staged])

    # The step

    def _offload_grad_partition_at_boundary(self, parameter: Any, gradient: torch.Tensor, *args: Any) -> None:
        """DeepSpeed would make an fp32 copy for its gradient file. Releases without this method still make it."""
        dtype, self.master_weights_and_grads_dtype = self.master_weights_and_grads_dtype, gradient.dtype
        try:
            super()._offload_grad_partition_at_boundary(parameter, gradient, *args)
        finally:
            self.master_weights_and_grads_dtype = dtype

    def step(self, closure: Any = None) -> None:
        if self.swapped_states:
            get_accelerator().synchronize()
            self.budget.begin_step()
        super().step(closure)
        self.optimizer_swapper.given.clear()
        if self.swapped_states:
            self.swapped_states.end_step()

    def _prepare_sub_group(self, index: int, timer_names: Any) -> None:
        if index in self.state_starts:
            master = self.fp32_partitioned_groups_flat[index]
            master.grad = torch.empty_like(master)

    def unscale_and_clip_grads(self, index: int, total_norm: Any) -> None:
        """For a swapped sub-group DeepSpeed scales the number 1, which shows the exact factor that it would apply."""
        masters, one = self.fp32_partitioned_groups_flat, torch.ones(1, dtype=torch.float32, device="cpu")
        master = masters[index]
        masters[index] = SimpleNamespace(grad=one) if index in self.state_starts else master
        try:
            super().unscale_and_clip_grads(index, total_norm)
        finally:
            masters[index] = master
        self._gradient_scale = float(one)

    @torch.no_grad()
    def _optimizer_step(self, index: int) -> None:
        super()._optimizer_step(index)
        if not self.swapped_states:
            return
        step = self.optimizer.state[self.fp32_partitioned_groups_flat[index]]["step"]
        group = self.optimizer.param_groups[self.sub_group_to_group_id[index]]
        flat = self.fp16_partitioned_groups_flat[index]
        for start, states in self._whole(index) if index in self.state_starts else ():
            gradients = self._widened[: len(states[0])]
            for parameter, in_partition, in_piece in self._parameters_in(index, start, len(gradients)):
                gradients[in_piece].copy_(self._gradient_of(parameter)[in_partition])
            weights = None if flat is None else flat.data[start : start + len(gradients)]
            updated = self.adam.update(step, group, index, start, states, gradients, self._gradient_scale, weights)
            if updated is not weights:
                self._set_weights(index, start, updated)
        if index:
            self.adam.follow(step, group)

    def _reassign_or_swap_out_partitioned_parameters(self, index: int) -> None:
        if index not in self.state_starts:
            super()._reassign_or_swap_out_partitioned_parameters(index)
        elif self.fp16_partitioned_groups_flat[index] is not None:
            self._unflatten_partitioned_parameters(index)

    def _release_sub_group(self, index: int, timer_names: Any) -> None:
        if index in self.state_starts:
            self.fp32_partitioned_groups_flat[index].grad = None

    # `safe_get_*` and `safe_set_*`. They get a copy of one parameter's part, which is written back if they change it.

    def _get_fp32_opt_state_partition(self, param: Any, *args: Any, **kwargs: Any) -> Any:
        index, offset, count = self.grad_position[self.get_param_id(param)]
        if index not in self.state_starts:
            return super()._get_fp32_opt_state_partition(param, *args, **kwargs)
        name = kwargs.get("optim_state_key", args[-1] if args else None) or WEIGHTS
        if name not in STATE_NAMES:
            raise KeyError(name)
        state, values = STATE_NAMES.index(name), torch.empty(count, dtype=torch.float32, device="cpu")
        for done, states in self._spans(index, offset, count, changes=False):
            values[done : done + len(states[state])] = states[state]
        self._lent_state = None if kwargs.get("release_swap_buffers") else (offset, state, values)
        return values, index

    def _optimizer_states_and_gradient_swap_out(self, index: int, timer_names: Any = None) -> None:
        assert self._lent_state
        (offset, state, values), self._lent_state = self._lent_state, None
        for done, states in self._spans(index, offset, len(values), changes=True):
            states[state].copy_(values[done : done + len(states[state])])

    def _get_fp32_grad_state_partition(self, param: Any, release_swap_buffers: bool) -> Any:
        index = self.grad_position[self.get_param_id(param)][0]
        if index not in self.state_starts:
            return super()._get_fp32_grad_state_partition(param, release_swap_buffers)
        get_accelerator().synchronize()
        values = self._gradient_of(param).to(torch.float32, copy=True)
        if not release_swap_buffers:
            self.optimizer_swapper.given[self._gradient_key(param)] = values
        return values, index

    def _writeback_swap_state(self, *args: Any, **kwargs: Any) -> None:
        """The gradient that was changed is already the one that the step takes."""

    def update_fp32_grad_for_param_vectorized(self, update_func: Callable[..., Any], param_list: Any) -> None:
        for parameter in (each for each in param_list if each.requires_grad):
            self.set_fp32_grad_for_param(update_func(self.get_fp32_grad_for_param(parameter), parameter), parameter)

    # Checkpoints

    @torch.no_grad()
    def load_sub_group(self, index: int, saved: Mapping[str, Any], passed: Callable[[int], None]) -> None:
        """`saved` has the states to replace, of which None becomes zeros. `passed` is told the bytes that were read."""
        for start, states in self._whole(index):
            for name, values in saved.items():
                state = states[STATE_NAMES.index(name)]
                state[:] = 0 if values is None else values[start : start + len(state)]
                passed(len(state) * FP32_BYTES)
            self._set_weights(index, start, states[0])
        self._reassign_or_swap_out_partitioned_parameters(index)

    def _rigid_load_state_dict(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Refusal("With the optimizer on NVMe, its state_dict() lacks the states. Use engine.load_checkpoint.")

    _optimizer_states_and_gradient_swap_in = _rigid_load_state_dict
