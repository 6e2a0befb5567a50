"""For each case in a JSON file: whether its losses with the parameters on NVMe are those with them in RAM."""

import copy
import json
import os
import sys
from itertools import pairwise
from pathlib import Path

import deepspeed
import torch

os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
engines = []  # DeepSpeed aborts if it frees a swap buffer that a parameter still points into.


def losses(config, widths, device):
    config, trains = copy.deepcopy(config), "optimizer" in config
    config["zero_optimization"]["offload_param"]["device"] = device
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(*pair) for pair in pairwise(widths))).train(trains)
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters() if trains else None, config=config)[
        0
    ]
    engines.append(engine)
    for _ in range(3 * engine.gradient_accumulation_steps()):
        with torch.set_grad_enabled(trains):
            loss = engine(torch.randn(2, widths[0]).bfloat16()).float().square().mean()
        if trains:
            engine.backward(loss)
            engine.step()
        yield loss.item()


cases = json.loads(Path(sys.argv[1]).read_text())
print("RIGHT", json.dumps([list(losses(*case, "cpu")) == list(losses(*case, "nvme")) for case in cases]))
