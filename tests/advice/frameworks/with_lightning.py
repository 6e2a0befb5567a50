"""Trains with a tuned dict, and reports what Lightning makes of each set of arguments in arguments.json."""

import json
from pathlib import Path

import lightning
import torch
from lightning.pytorch import strategies
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from report import report

import nvmebench
from tests.support.cpu_lightning import DeepSpeedStrategy, Model


def fit(strategy):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(strategy=strategy, accelerator="cpu", precision="bf16-true", max_steps=2, **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(4, 1024), batch_size=2))


ds_config = json.loads(Path("c.json").read_text())

ds_config = nvmebench.tuned_config(ds_config, "best.json", fresh=True)
strategy = DeepSpeedStrategy(config=ds_config, process_group_backend="gloo")

fit(strategy)
refusal = None
try:
    fit(DeepSpeedStrategy(config={"gradient_accumulation_steps": 2}, process_group_backend="gloo"))
except MisconfigurationException as error:
    refusal = str(error)
built = [
    (strategies.StrategyRegistry.get(given) if isinstance(given, str) else DeepSpeedStrategy(**given)).config
    for given in json.loads(Path("arguments.json").read_text())
]
report(strategy.deepspeed_engine, built=built, refusal=refusal)
