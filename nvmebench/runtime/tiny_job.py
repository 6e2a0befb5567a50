"""The job on which the repairs prove themselves. It fails unless it steps, resumes and exports with every bit right."""

from __future__ import annotations

import json
import sys
import tempfile
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from . import proving, repairs, swap_files, synthetic

# Each matrix is a sub-group of its own, and large enough to swap even in 16 bits.
_WIDTH, _LAYERS, _STEPS = 768, 4, 2
_SHAPES = {
    f"{layer}.{name}": shape
    for layer in range(_LAYERS)
    for name, shape in (("weight", (_WIDTH, _WIDTH)), ("bias", (_WIDTH,)))
}


def _start(folder: str, placement: dict[str, str], seed: int, *, pipelined: bool) -> Any:
    """The first layer is frozen, and the biases are a group of their own, which is too small to swap."""
    settings = {
        "offload_optimizer": {"pipeline_read": pipelined, "pipeline_write": pipelined, "buffer_count": 12},
        "offload_param": {"max_in_cpu": 0, "buffer_size": 2 * _WIDTH**2, "buffer_count": 2 * _LAYERS},
    }
    path = tempfile.mkdtemp(dir=folder)
    zero = {name: {"device": device, "nvme_path": path, **settings[name]} for name, device in placement.items()}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": bool(get_accelerator().is_bf16_supported())},
        "gradient_clipping": 1e-3,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": "offload_optimizer" not in placement}},
        "zero_optimization": {"stage": 3, "sub_group_size": _WIDTH**2, "reduce_bucket_size": 2 * _WIDTH**2, **zero},
    }
    torch.manual_seed(seed)
    model = synthetic.Stack(_SHAPES, ("0.weight", "0.bias"), recomputes=False)
    return deepspeed.initialize(model=model, model_parameters=synthetic.groups_as_in_trainers(model), config=config)[0]


def _train(engine: Any) -> dict[str, torch.Tensor]:
    """Returns the weights afterwards."""
    for _ in range(_STEPS):
        synthetic.train_step(engine, synthetic.fixed_batch(2, _WIDTH))
    return synthetic.live_weights(engine)


def _require_equal(what: str, found: dict[str, torch.Tensor], true: dict[str, torch.Tensor]) -> None:
    wrong = [name for name in true if not torch.equal(found[name].to(true[name].dtype), true[name])]
    if wrong:
        sys.exit(f"{what} gave wrong weights in {len(wrong)} of {len(true)} tensors.")


def main() -> None:
    folder, placement = sys.argv[1], json.loads(sys.argv[2])
    repairs.needs_proof, repairs.replaces_swapper = False, placement.pop(proving.SWAPPER, None) is None
    synthetic.start_as_only_rank()

    unbroken = _start(folder, placement, 0, pipelined=True)
    saved = _train(unbroken)
    unbroken.save_checkpoint(folder)
    final = _train(unbroken)
    trained_matrices = [name for name in saved if saved[name].dim() == 2][1:]
    if any(torch.equal(saved[name], final[name]) for name in trained_matrices):
        sys.exit("The tiny job does not learn, so its checkpoint would prove nothing.")
    _require_equal("Gathering the model", unbroken._zero3_consolidated_16bit_state_dict(), final)
    _require_equal("zero_to_fp32", get_fp32_state_dict_from_zero_checkpoint(folder), saved)
    resumed = _start(folder, placement, 1, pipelined=False)
    resumed.load_checkpoint(folder)
    _require_equal("Resuming", _train(resumed), final)
    if swap_files.states_of(unbroken.optimizer):
        in_ram = _start(folder, {**placement, "offload_optimizer": "cpu"}, 0, pipelined=False)
        _require_equal("nvmebench's swapper", saved, _train(in_ram))
    torch.distributed.destroy_process_group()
