"""The job on which the repairs prove themselves. It fails unless it resumes and exports with every bit right."""

from __future__ import annotations

import json
import os
import sys
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from . import repairs

# Each matrix is a sub-group of its own, and large enough to swap even in 16 bits.
_WIDTH, _LAYERS, _STEPS = 768, 4, 2


def _start(folder: str, placement: dict[str, str], seed: int, *, pipelined: bool) -> Any:
    """The first layer is frozen, and the biases are a group of their own, which is too small to swap."""
    settings = {
        "offload_optimizer": {"pipeline_read": pipelined, "pipeline_write": pipelined, "buffer_count": 12},
        "offload_param": {"max_in_cpu": 0, "buffer_size": 2 * _WIDTH**2, "buffer_count": 2 * _LAYERS},
    }
    path = os.path.join(folder, f"swap{seed}")
    zero = {name: {"device": device, "nvme_path": path, **settings[name]} for name, device in placement.items()}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": bool(get_accelerator().is_bf16_supported())},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": "offload_optimizer" not in placement}},
        "zero_optimization": {"stage": 3, "sub_group_size": _WIDTH**2, "reduce_bucket_size": 2 * _WIDTH**2, **zero},
    }
    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS)))
    model[0].requires_grad_(False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [each for each in trained if each.dim() == dimensions]} for dimensions in (2, 1)]
    return deepspeed.initialize(model=model, model_parameters=groups, config=config)[0]


def _train(engine: Any) -> dict[str, torch.Tensor]:
    """Returns the weights afterwards."""
    for _ in range(_STEPS):
        inputs = torch.randn(2, _WIDTH, generator=torch.Generator().manual_seed(engine.global_steps))
        engine.backward(engine(inputs.to(engine.device, next(engine.parameters()).dtype)).float().square().mean())
        engine.step()
    weights = {}
    for name, parameter in engine.module.named_parameters():
        with deepspeed.zero.GatheredParameters(parameter):
            weights[name] = parameter.detach().cpu().clone()
    return weights


def _require_equal(what: str, found: dict[str, torch.Tensor], true: dict[str, torch.Tensor]) -> None:
    wrong = [name for name in true if not torch.equal(found[name].to(true[name].dtype), true[name])]
    if wrong:
        sys.exit(f"{what} gave wrong weights in {len(wrong)} of {len(true)} tensors.")


def main() -> None:
    folder, placement = sys.argv[1], json.loads(sys.argv[2])
    repairs.needs_proof = False
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK=os.environ.get("LOCAL_RANK", "0"))
    os.environ.pop("LOCAL_SIZE", None)  # With this, DeepSpeed's CPU backend would look for the real job's other ranks.
    accelerator = get_accelerator()
    backend = "gloo" if accelerator.device_name() == "cpu" else accelerator.communication_backend_name()
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)

    unbroken = _start(folder, placement, 0, pipelined=True)
    saved = _train(unbroken)
    unbroken.save_checkpoint(folder)
    final = _train(unbroken)
    if any(torch.equal(saved[name], final[name]) for name in saved if name.endswith("weight") and name[0] != "0"):
        sys.exit("The tiny job does not learn, so its checkpoint would prove nothing.")
    _require_equal("Gathering the model", unbroken._zero3_consolidated_16bit_state_dict(), final)
    _require_equal("zero_to_fp32", get_fp32_state_dict_from_zero_checkpoint(folder), saved)
    resumed = _start(folder, placement, 1, pipelined=False)
    resumed.load_checkpoint(folder)
    _require_equal("Resuming", _train(resumed), final)
    torch.distributed.destroy_process_group()
