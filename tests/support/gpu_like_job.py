"""One rank of a job whose passes cost little, as on a GPU, so that its steps show the optimizer and the drive.

It has real parameters and real gradients, but no matrix product. It measures itself by its own clock and the kernel's
counters. It shares no code with nvmebench, and asks its swapper only how many states are in RAM.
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
# How the names of the figures begin: for a whole step, and for the optimizer's part of it.
PARTS = ("", "optimizer_")
parser = argparse.ArgumentParser()
parser.add_argument("config")
parser.add_argument("layers", type=int, help=f"each has {WIDTH} x {WIDTH} weights")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--save", action="store_true", help="save a checkpoint and the 16-bit model before the last step")
parser.add_argument("--digest", action="store_true", help="report a digest of the weights at the end")
parser.add_argument("--after", nargs=2, action="append", default=[], metavar=("STEP", "PYTHON"), help="run this then")
parser.add_argument("--before", default="", metavar="PYTHON", help="run this before the first step")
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


def mark():
    return {
        "seconds": time.perf_counter(),
        "read": counter("io", "read_bytes"),
        "written": counter("io", "write_bytes"),
    }


if "RANK" not in os.environ:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
torch.manual_seed(0)
with deepspeed.zero.Init(config_dict_or_path=config):
    model = torch.nn.Sequential(*(Layer() for _ in range(given.layers)))
engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
steps = []
exec(given.before)
for number in range(given.steps):
    if given.save and number == given.steps - 1:
        engine.save_checkpoint("checkpoints")
        engine.save_16bit_model("checkpoints")
    marks = [mark()]
    engine.backward(engine(torch.randn(WIDTH).to(engine.device)).square().mean())
    marks.append(mark())
    engine.step()
    last = mark()
    steps.append({pre + name: last[name] - at[name] for pre, at in zip(PARTS, marks, strict=True) for name in last})
    steps[-1]["states_in_ram"] = getattr(getattr(engine.optimizer, "swapped_states", None), "ram_bytes", 0)
    for step, code in given.after:
        if int(step) == number:
            exec(code)
timed = steps[3 : -1 if given.save else None] or steps
result = {name: statistics.median(step[name] for step in timed) for name in steps[0]}
result["steps"], result["descriptors"] = steps, len(os.listdir("/proc/self/fd"))
# Its only mapped files are its libraries, which stay mapped.
result["peak"] = 1024 * (counter("status", "VmHWM") - counter("status", "RssFile"))
if given.digest:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        with deepspeed.zero.GatheredParameters(parameter):
            digest.update(parameter.detach().cpu().view(torch.uint8).numpy().data)
    result["digest"] = digest.hexdigest()[:16]
Path(f"result{os.environ['RANK']}.json").write_text(json.dumps(result))
torch.distributed.destroy_process_group()
