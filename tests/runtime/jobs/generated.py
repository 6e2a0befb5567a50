"""Trains each of the cases in the first argument's file, and writes digests of all that they saw into the second.

It shares no code with nvmebench. A case that has `resumes_at` is saved there, and goes on in a new engine.
"""

import copy
import hashlib
import json
import os
import sys
import traceback
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from unittest import mock

import deepspeed
import psutil
import torch
from deepspeed import utils
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

# DeepSpeed allows fp16 only on CPUs that have instructions for it, but torch computes it on any.
get_accelerator().is_fp16_supported = lambda: True
BACKEND = "nccl" if torch.cuda.is_available() else "gloo"
if "RANK" in os.environ:
    torch.distributed.init_process_group(BACKEND, timeout=timedelta(minutes=2))
else:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    torch.distributed.init_process_group(BACKEND, store=torch.distributed.HashStore(), rank=0, world_size=1)
RANK, RANKS = torch.distributed.get_rank(), torch.distributed.get_world_size()
# The first matrix divides among up to three ranks, and is large enough for NVMe on each. The others need padding.
WIDE, NARROW = 1536, 1103


class Model(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        narrow = case.get("narrow", NARROW)
        shapes = [(WIDE, narrow), (narrow, narrow), (narrow, 299), (299, narrow), (narrow, narrow)]
        self.layers = torch.nn.ModuleList(torch.nn.Linear(*shape) for shape in shapes)
        # By this name, Muon leaves it to Adam.
        self.lm_head = torch.nn.Linear(narrow, NARROW**2 // narrow) if case["unused"] else None
        self.layers[3].requires_grad_(not case["frozen"])
        if case["tied"]:
            self.layers[4].weight = self.layers[1].weight

    def forward(self, x, uses_head):
        for layer in self.layers:
            x = torch.tanh(layer(x))
        return (self.lm_head(x) if uses_head else x).float().square().mean()


def digest(tensor):
    """All NaNs count as one. Those of an fp16 step that overflows get other bits when a GPU widens them than a CPU."""
    values = tensor.detach().float().cpu().contiguous()
    return hashlib.sha256(values.masked_fill(values.isnan(), torch.nan).numpy().data).hexdigest()[:16]


def gradients_arrive_late(*, waiting_helps):
    """As on a GPU: after a copy into it, a gradient's place in RAM holds rubbish until the device is waited for.

    DeepSpeed's own waits do not count, since they depend on its timers' settings.
    """
    stack, late, real = ExitStack(), {}, DeepSpeedZeroOptimizer_Stage3.partition_grads

    def arrive():
        arrived = [place.copy_(values) for place, values in late.values()]
        late.clear()
        return arrived

    def partition_grads(optimizer, parameters, gradients):
        earlier = arrive()  # Work on the same stream sees the earlier copies.
        result = real(optimizer, parameters, gradients)
        places = optimizer._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
        own = [places[each.ds_id][: len(gradient)] for each, gradient in zip(parameters, gradients, strict=True)]
        late.update({place.data_ptr(): (place, place.clone()) for place in (*earlier, *own)})
        for place, _ in late.values():
            place.fill_(7)
        return result

    def synchronize(*_):
        if waiting_helps and "swapper" in Path(sys._getframe(1).f_code.co_filename).parts:
            arrive()

    def forward(engine, *args, real=deepspeed.DeepSpeedEngine.forward):
        arrive()
        return real(engine, *args)

    stack.enter_context(mock.patch.object(DeepSpeedZeroOptimizer_Stage3, "partition_grads", partition_grads))
    stack.enter_context(mock.patch.object(deepspeed.DeepSpeedEngine, "forward", forward))
    stack.enter_context(mock.patch.object(get_accelerator(), "synchronize", synchronize))
    return stack


def start(case, seed, ram):
    """It sets what `nvmebench run --ram` would. "tight" has room for only some states, and less as time goes on."""
    limits = {"none": 1, "tight": RANKS * (psutil.Process().memory_info().rss + 150 * 2**20), "ample": 2**40}
    os.environ["NVMEBENCH_RAM"] = str(limits.get(ram, ""))
    torch.manual_seed(seed)
    model = Model(case)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices, biases = ([each for each in trained if each.dim() == dimensions] for dimensions in (2, 1))
    groups = {
        1: [{"params": trained}],
        2: [{"params": matrices}, {"params": biases, "weight_decay": 0.0}],
        3: [{"params": biases}, {"params": matrices[:1], "lr": 3e-3}, {"params": matrices[1:], "betas": (0.8, 0.95)}],
    }
    parameters, optimizer = groups[case["groups"]], None
    if case.get("hooks"):
        optimizer = deepspeed.ops.adam.DeepSpeedCPUAdam(parameters)
        optimizer.register_step_post_hook(lambda *_: None)
    config = copy.deepcopy(case["config"])  # Old releases take keys out of it.
    engine = deepspeed.initialize(model=model, model_parameters=parameters, optimizer=optimizer, config=config)[0]
    if engine.optimizer.partial_offload < 1 and BACKEND == "gloo":
        # On a GPU, the sub-groups beyond the ratio have another device than "cpu", which gives them to torch's Adam.
        devices = engine.optimizer.subgroup_to_device
        devices.update(dict.fromkeys(range(int((1 - engine.optimizer.partial_offload) * len(devices))), "cpu:0"))
    return engine


def touch_gradients(first, other, seen):
    seen.append(digest(gradient := utils.safe_get_full_grad(first)))
    utils.safe_set_full_grad(first, gradient * 1.001)
    seen.append(digest(utils.safe_get_local_grad(first)))
    utils.safe_update_full_grad_vectorized([first], lambda values, _: values.clamp(-1e-3, 1e-3))
    seen.append(digest(utils.safe_get_full_grad(other)))


def touch_states(first, other, seen):
    utils.safe_set_full_fp32_param(first, utils.safe_get_full_fp32_param(first) * 0.999)
    utils.safe_set_full_optimizer_state(first, utils.safe_get_full_optimizer_state(first, "exp_avg") / 3, "exp_avg")
    if other.ds_tensor.final_location != "nvme":  # DeepSpeed's own assertion fails there.
        utils.safe_set_local_fp32_param(other, utils.safe_get_local_fp32_param(other) * 0.999)
    seen.append(digest(utils.safe_get_full_optimizer_state(other, "exp_avg_sq")))


def train(engine, case, until, seen):
    layers, dtype = engine.module.layers, next(engine.parameters()).dtype
    while (step := engine.global_steps) < until:
        generator = torch.Generator().manual_seed(3 * step + RANK)
        touches = step in case["touches"]
        for micro_step in range(engine.gradient_accumulation_steps()):
            inputs = torch.randn(1, WIDE, generator=generator).to(engine.device, dtype)
            engine.backward(engine(inputs, case["unused"] == "at times" and (step + micro_step) % 3 == 0))
            if touches and engine.is_gradient_accumulation_boundary():
                touch_gradients(layers[0].weight, layers[2].weight, seen)
            engine.step()
        # A new weight reaches the model with the next step, but at once with a resume.
        if touches and engine.global_steps > engine.skipped_steps:
            touch_states(layers[0].weight, layers[2].weight, seen)


def run(name, case):
    engine, seen = start(case, 0, case["ram"][0]), []
    if case.get("resumes_at") is not None:
        train(engine, case, case["resumes_at"], seen)
        engine.save_checkpoint(f"checkpoint {name}")
        engine.destroy()
        engine = start(case, 1, case["ram"][1])
        engine.load_checkpoint(f"checkpoint {name}")
    train(engine, case, case["steps"], seen)
    state = {}
    for key, parameter in engine.module.named_parameters():
        with deepspeed.zero.GatheredParameters(parameter):
            state[f"16 bits of {key}"] = digest(parameter)
        if parameter.requires_grad:
            state[key] = digest(utils.safe_get_full_fp32_param(parameter))
            for moment in case.get("moments", ("exp_avg", "exp_avg_sq")):
                state[f"{moment} of {key}"] = digest(utils.safe_get_full_optimizer_state(parameter, moment))
    overflows, swapper = engine.skipped_steps, type(engine.optimizer.optimizer_swapper).__module__
    engine.destroy()
    return {"state": state, "seen": seen, "overflows": overflows, "is_stock": "nvmebench" not in swapper}


reports = {}
for name, case in json.loads(Path(sys.argv[1]).read_text()).items():
    try:
        with gradients_arrive_late(waiting_helps=case["late"] is True) if case["late"] else ExitStack():
            reports[name] = run(name, case)
    except Exception:
        reports[name] = {"error": traceback.format_exc()}
    if RANK == 0:
        Path(sys.argv[2]).write_text(json.dumps(reports))
torch.distributed.barrier()
os._exit(0)  # Gloo's threads now and then abort a process that is shutting down.
