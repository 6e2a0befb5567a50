"""One rank of the job that stands in for a user's script. It runs until it is stopped."""

import os
import sys
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.utils.checkpoint
from deepspeed.accelerator import get_accelerator

from nvmebench import stored
from nvmebench.commands.optimize.plan import StandIn
from nvmebench.commands.optimize.stand_in import TOKENS
from nvmebench.zero.models.building import Request

_WIDTH = 256


class _Tensors(torch.nn.Module):
    """One module's parameters. Each takes part in a product, so each is fetched and gets a gradient."""

    def __init__(self, shapes: list[tuple[tuple[int, ...], bool]]) -> None:
        super().__init__()
        for number, (shape, trains) in enumerate(shapes):
            self.register_parameter(f"tensor{number}", torch.nn.Parameter(torch.randn(shape) / _WIDTH, trains))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        pool = torch.nn.functional.adaptive_avg_pool1d
        for tensor in self.parameters():
            matrix = tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1)
            y = torch.nn.functional.linear(pool(x, matrix.shape[1]).to(matrix.dtype), matrix)
            x = x + pool(torch.tanh(y).float(), _WIDTH)
        return x


class _Stack(torch.nn.Module):
    def __init__(self, stand_in: StandIn) -> None:
        super().__init__()
        frozen, self._recomputes = set(stand_in.frozen), stand_in.flags.gradient_checkpointing
        modules = groupby(stand_in.shapes, lambda name: name.rpartition(".")[0])
        self.layers = torch.nn.ModuleList(
            _Tensors([(stand_in.shapes[name], name not in frozen) for name in names]) for _, names in modules
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.float().requires_grad_(self._recomputes)
        for layer in self.layers:
            x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=True) if self._recomputes else layer(x)
        return x


def _from_transformers(stand_in: StandIn, kept_alive: list[Any]) -> tuple[Any, Callable[[], dict[str, Any]]]:
    from transformers.integrations import HfDeepSpeedConfig

    from nvmebench.zero.models.child.describing import build
    from nvmebench.zero.models.child.weightless import example_inputs

    assert stand_in.architecture
    kept_alive.append(HfDeepSpeedConfig(stand_in.config))
    model = build(Request(stand_in.architecture, not stand_in.flags.inference, stand_in.lora))
    base = model.get_base_model() if stand_in.lora else model
    if stand_in.flags.gradient_checkpointing:
        base.gradient_checkpointing_enable()
    example, vocabulary = example_inputs(base), getattr(base.config.get_text_config(), "vocab_size", 2)

    def inputs() -> dict[str, Any]:
        tokens = torch.randint(vocabulary, (1, TOKENS))
        tokens[0, -1] = example["input_ids"][0, -1] if "input_ids" in example else 0
        return {name: tokens if name.endswith("input_ids") else value for name, value in example.items()}

    return model, inputs


def _join_ranks() -> None:
    if "RANK" in os.environ:
        deepspeed.init_distributed()
        return
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    backend = "gloo" if get_accelerator().device_name() == "cpu" else get_accelerator().communication_backend_name()
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)


def main() -> None:
    path = Path(sys.argv[1])
    stand_in, kept_alive = stored.load(StandIn, path), list[Any]()
    os.chdir(path.parent)
    _join_ranks()
    if stand_in.architecture:
        model, inputs = _from_transformers(stand_in, kept_alive)
    else:
        with deepspeed.zero.Init(config_dict_or_path=stand_in.config):
            model = _Stack(stand_in)
        inputs = lambda: {"x": torch.randn(TOKENS, _WIDTH)}  # noqa: E731
    trains = not stand_in.flags.inference
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad] if trains else None
    engine = deepspeed.initialize(model=model.train(trains), model_parameters=trained, config=stand_in.config)[0]
    dtype = next(model.parameters()).dtype

    def moved(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(engine.device, dtype if value.is_floating_point() else None)

    while True:
        with torch.set_grad_enabled(trains):
            output = engine(**{name: moved(value) for name, value in inputs().items()})
        if trains:
            engine.backward((output if isinstance(output, torch.Tensor) else output[0]).float().square().mean())
            engine.step()


if __name__ == "__main__":
    main()
