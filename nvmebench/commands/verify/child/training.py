"""Running the synthetic job under real DeepSpeed, and timing its steps and its I/O."""

import os
import time
from collections.abc import Callable
from typing import Any

import deepspeed
import torch
import torch.utils.checkpoint
from deepspeed.accelerator import get_accelerator

from nvmebench.commands.verify.messages import Step, Stepped, TrainingOptions
from nvmebench.commands.verify.synthetic import Synthetic
from nvmebench.runtime import repairs
from nvmebench.workers.child import cuda
from nvmebench.workers.child.operator import load_aio
from nvmebench.workers.child.service import Service
from nvmebench.workers.messages import Message, expect

_TOKENS = 4


class _Stack(torch.nn.Module):
    def __init__(self, synthetic: Synthetic) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(
            torch.nn.Linear(synthetic.width, rows, bias=synthetic.biases).requires_grad_(index not in synthetic.frozen)
            for index, rows in enumerate(synthetic.rows)
        )
        self._recomputes = synthetic.flags.gradient_checkpointing

    @staticmethod
    def _block(layer: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
        return x + torch.nn.functional.adaptive_avg_pool1d(torch.tanh(layer(x)).float(), x.shape[-1]).to(x.dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self._recomputes:  # Otherwise no gradient would reach the parameters of a checkpointed block.
            x = x.detach().requires_grad_()
        for layer in self.layers:
            if self._recomputes:
                x = torch.utils.checkpoint.checkpoint(self._block, layer, x, use_reentrant=True)
            else:
                x = self._block(layer, x)
        return x.float().square().mean()


class TrainingService(Service[TrainingOptions]):
    """A `Step` is one optimizer step, or one forward pass of an inference job."""

    _waited_seconds = 0.0

    def _time_waits(self, operator: Any, name: str) -> None:
        """Swappers submit without blocking, so the time in `wait` is the time that a step loses to I/O."""
        real: Callable[[Any], int] = getattr(operator, name).wait

        def wait(handle: Any) -> int:
            start = time.perf_counter()
            completed = real(handle)
            self._waited_seconds += time.perf_counter() - start
            return completed

        setattr(operator, name, type(name, (getattr(operator, name),), {"wait": wait}))

    def _join_ranks(self, *, on_cpu: bool) -> None:
        rank, size, dist = self.group.rank, self.group.size, torch.distributed
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        # With this, DeepSpeed's CPU backend makes a segment in /dev/shm and never removes it.
        os.environ.pop("LOCAL_SIZE", None)
        backend = "gloo" if on_cpu else get_accelerator().communication_backend_name()
        if size == 1:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        elif not on_cpu:
            # The workers met over gloo alone, and DeepSpeed takes the default group. Their messages stay on gloo.
            dist.barrier()
            dist.destroy_process_group()
            cuda.select_device(rank)
            store = dist.FileStore(self.options.rendezvous_file, size)
            dist.init_process_group(f"cpu:gloo,cuda:{backend}", store=store, rank=rank, world_size=size)

    def parameter_groups(self, model: torch.nn.Module) -> list[Any]:
        return [parameter for parameter in model.parameters() if parameter.requires_grad]

    def load(self) -> None:
        config, synthetic = dict(self.options.config), self.options.synthetic
        if repairs.is_marked(config):
            repairs.enable()
        on_cpu = get_accelerator().device_name() == "cpu"
        self._join_ranks(on_cpu=on_cpu)
        if on_cpu and config.get("fp16", {}).get("enabled"):  # Few CPUs have fp16; bf16 moves the same bytes.
            config |= {"fp16": {"enabled": False}, "bf16": {"enabled": True}}
        self._time_waits(load_aio(), "aio_handle")
        if not on_cpu and config.get("aio", {}).get("use_gds"):
            self._time_waits(cuda.load_gds(), "gds_handle")
        torch.manual_seed(0)
        model = _Stack(synthetic)
        parameters = None if synthetic.flags.inference else self.parameter_groups(model)
        self.engine = deepspeed.initialize(model=model, model_parameters=parameters, config=config)[0]
        self.engine.train(not synthetic.flags.inference)

    def _run(self, x: torch.Tensor) -> Any:
        engine = self.engine
        if self.options.synthetic.flags.inference:
            with torch.no_grad():
                return engine(x)
        for _ in range(engine.gradient_accumulation_steps()):
            loss = engine(x)
            engine.backward(loss)
            engine.step()
        return loss

    def handle(self, command: Message) -> Message:
        generator = torch.Generator().manual_seed(expect(Step, command).batch * self.group.size + self.group.rank)
        x = torch.randn(_TOKENS, self.options.synthetic.width, generator=generator)
        x = x.to(self.engine.device, next(self.engine.module.parameters()).dtype)
        self._waited_seconds, start = 0.0, time.perf_counter()
        loss = self._run(x)
        get_accelerator().synchronize()
        return Stepped(seconds=time.perf_counter() - start, io_seconds=self._waited_seconds, loss=loss.item())
