"""DeepSpeed's CPU Adam on one piece of a sub-group, with the same bits as one call on the whole sub-group."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator


def _arguments(step: int, group: Mapping[str, Any]) -> tuple[Any, ...]:
    return (step, group["lr"], *group["betas"], group["eps"], group["weight_decay"], group["bias_correction"])


def _new_kernel_like(adam: Any) -> int:
    """Returns its id."""
    number, values = type(adam).optimizer_id, adam.defaults
    type(adam).optimizer_id += 1
    settings = (values["lr"], *values["betas"], values["eps"], values["weight_decay"], adam.adam_w_mode)
    adam.ds_opt_adam.create_adam(number, *settings, False)
    return int(number)


class Adam:
    """`first_elements` is the size of the first sub-group, if that is swapped. Its states begin with a piece."""

    def __init__(self, adam: Any, piece_elements: int, first_elements: int) -> None:
        kernel = self._kernel = adam.ds_opt_adam
        self._id, self._piece_elements = adam.opt_id, piece_elements
        is_fused = hasattr(kernel, "adam_update_scaled_copy")
        self._scales = is_fused and kernel.adam_grad_scale_supported()
        self._casts = self._scales and kernel.adam_copy_supported()
        self._staged: torch.Tensor | None = None
        # The kernel keeps the powers of its betas. Old releases multiply them up in a step's first call, and use pow()
        # in each further one, which rounds differently. So each piece of the first sub-group has a kernel of its own.
        self.twin_ids = [] if is_fused else [_new_kernel_like(adam) for _ in range(0, first_elements, piece_elements)]

    def follow(self, step: int, group: Mapping[str, Any]) -> None:
        """The twins also count the calls for all other sub-groups."""
        nothing = [torch.empty(0, dtype=torch.float32, device="cpu")] * 4
        for twin_id in self.twin_ids:
            self._kernel.adam_update(twin_id, *_arguments(step, group), *nothing)

    def update(
        self,
        step: int,
        group: Mapping[str, Any],
        index: int,
        start: int,
        states: Sequence[torch.Tensor],
        gradients: torch.Tensor,
        scale: float,
        weights: torch.Tensor | None,
    ) -> torch.Tensor:
        """Returns the new weights. Where the kernel can cast them itself, it writes them straight into `weights`."""
        kernel_id = self.twin_ids[start // self._piece_elements] if self.twin_ids and not index else self._id
        arguments = (kernel_id, *_arguments(step, group), states[0], gradients, states[1], states[2])
        if self._casts and weights is not None and weights.dtype == torch.bfloat16:
            narrowed = weights if weights.device.type == "cpu" else self._pinned(len(weights))
            self._kernel.adam_update_scaled_copy(*arguments, scale, narrowed)
            return narrowed
        if self._scales:
            self._kernel.adam_update_scaled(*arguments, scale)
        else:
            gradients.mul_(scale)
            self._kernel.adam_update(*arguments)
        return states[0]

    def _pinned(self, elements: int) -> torch.Tensor:
        """The copy from it to the GPU blocks, so one buffer is enough."""
        if self._staged is None:
            staged = torch.empty(self._piece_elements, dtype=torch.bfloat16, device="cpu")
            self._staged = get_accelerator().pin_memory(staged)
        return self._staged[:elements]
