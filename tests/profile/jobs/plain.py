"""A plain DeepSpeed job that would train for ever. A file named each_step.py is run after each step."""

import argparse
import json
import os
import time
from pathlib import Path

import deepspeed
import torch

parser = argparse.ArgumentParser()
parser.add_argument("config")
parser.add_argument("--steps", type=int, default=10**6)
parser.add_argument("--layers", type=int, default=3)
parser.add_argument("--rows", type=int, default=2)
given = parser.parse_known_args()[0]
backend = "nccl" if torch.cuda.is_available() else "gloo"
if "RANK" in os.environ:
    torch.distributed.init_process_group(backend)
else:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)

deepspeed.get_accelerator().is_fp16_supported = lambda: True  # Slow on most CPUs, but right.
config = json.loads(Path(given.config).read_text())
with deepspeed.zero.Init(config_dict_or_path=config):
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(given.layers)))
model[0].bias.requires_grad_(False)
engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
inputs = torch.randn(given.rows, 1024).to(engine.device, model[0].weight.dtype)
for step in range(1, given.steps + 1):  # noqa: B007  each_step.py reads it.
    for _ in range(engine.gradient_accumulation_steps()):
        engine.backward(engine(inputs).float().square().mean())
        engine.step()
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    figures = f"{time.perf_counter()} {counters['read_bytes']} {counters['write_bytes']}"
    os.write(2, f"\nrank{os.environ['RANK']}: {figures}\n".encode())
    if Path("each_step.py").exists():
        exec(Path("each_step.py").read_text())
