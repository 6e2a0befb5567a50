import json
from pathlib import Path

from report import report
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

import nvmebench

ds_config = json.loads(Path("c.json").read_text())

ds_config = nvmebench.tuned_config(ds_config, "best.json", fresh=True)
args = TrainingArguments("out", deepspeed=ds_config, use_cpu=True, bf16=True, max_steps=2, save_strategy="no")

shape = LlamaConfig(vocab_size=512, hidden_size=256, intermediate_size=512, num_hidden_layers=1, num_attention_heads=4)
rows = [{"input_ids": [1, 2, 3, 4], "labels": [1, 2, 3, 4]}] * 16
trainer = Trainer(AutoModelForCausalLM.from_config(shape), args, train_dataset=rows)
trainer.train()
report(trainer.deepspeed)
