"""One rank of a job whose passes cost little, as on a GPU, so that its steps show the optimizer and the drive.

It has real parameters and real gradients, but no matrix product. It measures itself by its own clock and the kernel's
counters, and shares no code with nvmebench.
"""

import argparse
import hashlib
import json
import os
import statistics
import time
from pathlib import Path

import deepspeed
import torch

WIDTH = 2048
parser = argparse.ArgumentParser()
parser.add_argument("config")
parser.add_argument("layers", type=int, help=f"each has {WIDTH} x {WIDTH} weights")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--save", action="store_true", help="save a checkpoint and the 16-bit model before the last step")
parser.add_argument("--digest", action="store_true", help="report a digest of the weights at the end")
given = parser.parse_args()
config = json.loads(Path(given.config).read_text())


class Touch(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x)
        return x + weight[0].float()

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return gradient, (gradient * x).to(torch.bfloat16).expand(WIDTH, WIDTH).contiguous()


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(WIDTH).div(100).expand(WIDTH, WIDTH).to(torch.bfloat16, copy=True))

    def forward(self, x):
        return Touch.apply(x, self.weight)


def counter(file, name):
    return next(int(line.split()[1]) for line in Path("/proc/self", file).open() if line.startswith(f"{name}:"))


if "RANK" not in os.environ:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
torch.manual_seed(0)
with deepspeed.zero.Init(config_dict_or_path=config):
    model = torch.nn.Sequential(*(Layer() for _ in range(given.layers)))
engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
steps = []
for number in range(given.steps):
    if given.save and number == given.steps - 1:
        engine.save_checkpoint("checkpoints")
        engine.save_16bit_model("checkpoints")
    began, read, written = time.perf_counter(), counter("io", "read_bytes"), counter("io", "write_bytes")
    engine.backward(engine(torch.randn(WIDTH).to(engine.device)).square().mean())
    passed = time.perf_counter()
    engine.step()
    ended = time.perf_counter()
    read, written = counter("io", "read_bytes") - read, counter("io", "write_bytes") - written
    steps.append({"seconds": ended - began, "optimizer_seconds": ended - passed, "read": read, "written": written})
timed = steps[3 : -1 if given.save else None] or steps
result = {name: statistics.median(step[name] for step in timed) for name in steps[0]}
result["peak"] = 1024 * counter("status", "VmHWM")
if given.digest:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        with deepspeed.zero.GatheredParameters(parameter):
            digest.update(parameter.detach().cpu().view(torch.uint8).numpy().data)
    result["digest"] = digest.hexdigest()[:16]
Path(f"result{os.environ['RANK']}.json").write_text(json.dumps(result))
