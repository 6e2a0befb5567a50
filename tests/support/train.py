"""Train a stack of linear layers under real DeepSpeed, and report what it did. Shares no code with nvmebench."""

import argparse
import json
import os
from collections import Counter
from itertools import pairwise
from pathlib import Path

import deepspeed
import torch
from deepspeed.ops.op_builder import AsyncIOBuilder

parser = argparse.ArgumentParser()
parser.add_argument("config")
parser.add_argument("widths", nargs="+", type=int)
parser.add_argument("--save")
parser.add_argument("--load")
arguments = parser.parse_args()

if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
else:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)

operator = AsyncIOBuilder().load(verbose=False)
transfers = Counter()


class Recording(operator.aio_handle):
    def note(self, op, tensor, path):
        kind = "gradients" if "gradient" in path else "parameters" if "_param." in path else "states"
        transfers[f"{kind} {op} {tensor.nbytes}"] += 1

    def async_pread(self, tensor, path, offset):
        self.note("read", tensor, path)
        return super().async_pread(tensor, path, offset)

    def async_pwrite(self, tensor, path, offset):
        self.note("write", tensor, path)
        return super().async_pwrite(tensor, path, offset)


class Stack(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(a, b) for a, b in pairwise(arguments.widths))

    def forward(self, x):
        for layer in self.layers:
            x = torch.tanh(layer(x))
        return (x.float() - 0.5).square().mean()


operator.aio_handle = Recording
torch.manual_seed(0)
model, x = Stack(), torch.randn(2, arguments.widths[0])
engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=arguments.config)[0]
x = x.to(engine.device, next(model.parameters()).dtype)


def train(steps):
    losses = []
    for _ in range(steps):
        transfers.clear()
        for _ in range(engine.gradient_accumulation_steps()):
            loss = engine(x)
            engine.backward(loss)
            engine.step()
        losses.append(loss.item())
    return losses


if arguments.load:
    engine.load_checkpoint(arguments.load)
if arguments.save:
    train(2)
    engine.save_checkpoint(arguments.save)
losses = train(3)

swappers = (getattr(engine.optimizer, "optimizer_swapper", None), next(model.parameters()).nvme_swapper)
handles = [value for swapper in filter(None, swappers) for value in vars(swapper).values() if type(value) is Recording]
keys = ("block_size", "queue_depth", "intra_op_parallelism", "single_submit", "overlap_events")
locked = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmLck"))
result = {
    "handles": [{key: getattr(handle, f"get_{key}")() for key in keys} for handle in handles],
    "losses": losses,
    "locked_bytes": int(locked.split()[1]) * 1024,
    "transfers": transfers,
}
torch.distributed.barrier()
if torch.distributed.get_rank() == 0:
    print("RESULT", json.dumps(result), flush=True)
