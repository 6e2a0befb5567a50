"""With the argument `plugin` it passes a tuned dict; without, all comes from `accelerate launch`."""

import json
import sys
from pathlib import Path

import torch
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from report import report

import nvmebench

PartialState(cpu=True, backend="gloo")
if sys.argv[1:] == ["plugin"]:
    ds_config = json.loads(Path("c.json").read_text())

    ds_config = nvmebench.tuned_config(ds_config, "best.json", fresh=True)
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=ds_config))
else:
    accelerator = Accelerator()

model = torch.nn.Linear(1024, 1024)
loader = torch.utils.data.DataLoader(torch.randn(4, 1024), batch_size=2)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
for batch in loader:
    accelerator.backward(model(batch.to(next(model.parameters()).dtype)).float().square().mean())
report(model)
