"""Runs one small DeepSpeed job after another in one process, and reports what each ended with.

The first argument is a JSON file that maps each job's name to its description, and the second is the report's file.
It shares no code with nvmebench, and imports it only for a job that asks for `restore`.
"""

import hashlib
import json
import os
import signal
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state, safe_set_local_fp32_param
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

# DeepSpeed allows fp16 only on CPUs that have instructions for it, but torch computes it on any.
get_accelerator().is_fp16_supported = lambda: True
BACKEND = "nccl" if torch.cuda.is_available() else "gloo"
if "RANK" in os.environ:
    # An error on one rank leaves the other waiting.
    torch.distributed.init_process_group(BACKEND, timeout=timedelta(minutes=2))
else:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    torch.distributed.init_process_group(BACKEND, store=torch.distributed.HashStore(), rank=0, world_size=1)
RANK = torch.distributed.get_rank()


class Stack(torch.nn.Module):
    """The width is odd, so that partitions and swap files are padded. The first layer is frozen."""

    def __init__(self, layers, width=1101):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(layers))
        self.layers[0].requires_grad_(False)

    def forward(self, x):
        for layer in self.layers:
            x = x + torch.tanh(layer(x))
        return x.float().square().mean()


class KillsWhenSaved:
    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)


def digest(tensor):
    return hashlib.sha256(tensor.detach().float().cpu().contiguous().numpy().data).hexdigest()[:16]


def status_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def rise_of_ram(action):
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS")
    action()
    return status_bytes("VmHWM") - before


def state_of(engine, with_moments):
    """Frozen tensors have only their 16 bits."""
    state = {}
    for name, parameter in engine.module.named_parameters():
        with deepspeed.zero.GatheredParameters(parameter):
            state[f"16 bits of {name}"] = state[name] = digest(parameter)
        if parameter.requires_grad:
            state[name] = digest(safe_get_full_fp32_param(parameter))
        for moment in ("exp_avg", "exp_avg_sq") if parameter.requires_grad and with_moments else ():
            state[f"{moment} of {name}"] = digest(safe_get_full_optimizer_state(parameter, moment))
    return state


def train(engine, until):
    while engine.global_steps < until:
        generator = torch.Generator().manual_seed(2 * engine.global_steps + RANK)
        for _ in range(engine.gradient_accumulation_steps()):
            inputs = torch.randn(1, 1101, generator=generator)
            engine.backward(engine(inputs.to(engine.device, next(engine.parameters()).dtype)))
            engine.step()


def run(job, report):
    torch.manual_seed(job.get("seed", 0))
    model = Stack(job.get("layers", 4))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    trained = trained[::-1] if job.get("reversed") else trained
    groups = [{"params": [each for each in trained if each.dim() == dimensions]} for dimensions in (2, 1)]
    optimizer = None
    if job.get("hooks"):  # With these, a job keeps DeepSpeed's own swapper under `run`.
        optimizer = deepspeed.ops.adam.DeepSpeedCPUAdam(groups, lr=job["config"]["optimizer"]["params"]["lr"])
        optimizer.register_step_post_hook(lambda *_: None)
    engine = deepspeed.initialize(model=model, model_parameters=groups, optimizer=optimizer, config=job["config"])[0]
    for action, *values in job["do"]:
        if action == "train":
            train(engine, *values)
        elif action == "save":
            report["ram_of_save"] = rise_of_ram(lambda values=values: engine.save_checkpoint(*values))
        elif action == "killed_save":
            engine.save_checkpoint(*values, client_state={"last": KillsWhenSaved()})
        elif action == "load":
            report["ram_of_load"] = rise_of_ram(lambda values=values: engine.load_checkpoint(values[0], **values[1]))
        elif action == "restore":
            import nvmebench

            nvmebench.restore_nvme_optimizer(engine, *values)
        elif action == "rename":
            if RANK == 0:
                os.renames(*values)
            torch.distributed.barrier()
        elif action == "set":
            safe_set_local_fp32_param(trained[0], torch.full(trained[0].ds_tensor.shape, 0.25))
        elif action == "export":
            exported = get_fp32_state_dict_from_zero_checkpoint(*values)
            report["exported"] = {name: digest(tensor) for name, tensor in exported.items()}
        elif action == "gather":
            gathered = engine._zero3_consolidated_16bit_state_dict() or {}
            report["gathered"] = {f"16 bits of {name}": digest(tensor) for name, tensor in gathered.items()}
        else:
            report[values[0]] = state_of(engine, with_moments=action == "state")
    report["steps"], report["overflows"] = engine.global_steps, engine.skipped_steps
    engine.destroy()


reports = {}
for name, job in json.loads(Path(sys.argv[1]).read_text()).items():
    try:
        run(job, reports.setdefault(name, {}))
    except Exception as error:
        traceback.print_exc()
        reports[name]["error"] = f"{type(error).__name__}: {error}"
    if RANK == 0:
        Path(sys.argv[2]).write_text(json.dumps(reports))
torch.distributed.destroy_process_group()
