"""The parts of every job that nvmebench brings itself: a stack of layers with given shapes, and its training steps."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import groupby
from typing import Any

import deepspeed
import torch
import torch.utils.checkpoint
from deepspeed.accelerator import get_accelerator
from torch.nn.functional import adaptive_avg_pool1d


class _Layer(torch.nn.Module):
    """Each tensor takes part in the result, so each is fetched and gets a gradient.

    Autograd must never save a view of a parameter. A view keeps the gathered memory after ZeRO has released it, and on
    one rank without a GPU it points into a swap buffer that another parameter is then read into.
    """

    def __init__(self, tensors: Sequence[tuple[Sequence[int], bool]]) -> None:
        super().__init__()
        for number, (shape, trains) in enumerate(tensors):
            values = torch.randn(tuple(shape)) / (2 * math.sqrt(max([1, *shape[-1:]])))
            self.register_parameter(f"weight{number}", torch.nn.Parameter(values, trains))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        for tensor in self.parameters():
            if tensor.dim() == 2:
                inputs = adaptive_avg_pool1d(y.float(), tensor.shape[1]).to(tensor.dtype)
                # DeepSpeed replaces this function with one that saves the parameter itself, so it is looked up here.
                y = torch.nn.functional.linear(inputs, tensor)
            else:
                bias = tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1).mean(0, keepdim=True)
                y = y + adaptive_avg_pool1d(bias.float(), y.shape[-1])
        return x + adaptive_avg_pool1d(torch.tanh(y).float(), x.shape[-1])


class Stack(torch.nn.Module):
    """Tensors whose names differ only after the last dot make one layer. Its parameters keep the order of `shapes`."""

    def __init__(self, shapes: Mapping[str, Sequence[int]], frozen: Collection[str], *, recomputes: bool) -> None:
        super().__init__()
        self._recomputes = recomputes
        layers = groupby(shapes, lambda name: name.rpartition(".")[0])
        self.layers = torch.nn.ModuleList(
            _Layer([(shapes[name], name not in frozen) for name in names]) for _, names in layers
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Otherwise no gradient would reach the parameters of a layer that is computed again.
        x = x.detach().float().requires_grad_(self._recomputes)
        for layer in self.layers:
            x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=True) if self._recomputes else layer(x)
        return x


def fixed_batch(tokens: int, width: int) -> Callable[[], dict[str, Any]]:
    """A stack sees one batch again and again, so its loss falls fast, and shows it if a config trains differently."""
    x = torch.randn(tokens, width, generator=torch.Generator().manual_seed(torch.distributed.get_rank()))
    return lambda: {"x": x}


def start_as_only_rank() -> None:
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK=os.environ.get("LOCAL_RANK", "0"))
    os.environ.pop("LOCAL_SIZE", None)  # With this, DeepSpeed's CPU backend would look for other ranks.
    accelerator = get_accelerator()
    backend = "gloo" if accelerator.device_name() == "cpu" else accelerator.communication_backend_name()
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)


def groups_as_in_trainers(model: torch.nn.Module) -> list[dict[str, Any]]:
    """Trainers keep biases apart, to spare them weight decay. Their sub-group is too small to swap."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [{"params": [each for each in trained if each.dim() == dimensions]} for dimensions in (2, 1)]


def forward(engine: Any, inputs: Mapping[str, Any]) -> torch.Tensor:
    """Returns the loss."""
    dtype = next(engine.parameters()).dtype

    def moved(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(engine.device, dtype if value.is_floating_point() else None)

    output = engine(**{name: moved(value) for name, value in inputs.items()})
    return (output if isinstance(output, torch.Tensor) else output[0]).float().square().mean()


def train_step(engine: Any, batch: Callable[[], Mapping[str, Any]]) -> torch.Tensor:
    """One optimizer step. Returns the loss of its last micro-batch."""
    for _ in range(engine.gradient_accumulation_steps()):
        loss = forward(engine, batch())
        engine.backward(loss)
        engine.step()
    return loss


def live_weights(engine: Any) -> dict[str, torch.Tensor]:
    """Those that the model computes with. Reading the optimizer's fp32 copies would alter what is then saved."""
    weights = {}
    for name, parameter in engine.module.named_parameters():
        with deepspeed.zero.GatheredParameters(parameter):
            weights[name] = parameter.detach().cpu().clone()
    return weights
