"""Trainer on a model from `from_pretrained`, with the config in c.json. It shares no code with nvmebench."""

import argparse
import gc

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments


class Callback(TrainerCallback):
    def on_train_begin(self, *_, **__):
        print("Optimizer:", type(trainer.deepspeed.optimizer.optimizer).__name__, flush=True)

    def on_step_end(self, arguments, state, *_, **__):
        """A long job collects all its garbage now and then. This does so in each epoch's fifth step."""
        if state.global_step % given.rows == 5:
            gc.collect()


parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--rows", type=int, default=12, help="in an epoch, and so its steps on one rank")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--persistent", action="store_true")
parser.add_argument("--only-norms", action="store_true", help="freeze all matrices")
parser.add_argument("--evaluate-first", action="store_true")
parser.add_argument("--evaluate-each-step", action="store_true")
parser.add_argument("--train", choices=["yes", "no", "without data"], default="yes")
given = parser.parse_known_args()[0]
arguments = TrainingArguments(
    "out",
    deepspeed="c.json",
    use_cpu=not torch.cuda.is_available(),
    bf16=True,
    per_device_train_batch_size=1,
    per_device_eval_batch_size=1,
    num_train_epochs=given.epochs,
    dataloader_num_workers=given.workers,
    dataloader_persistent_workers=given.persistent,
    eval_strategy="steps" if given.evaluate_each_step else "no",
    eval_steps=1,
    save_strategy="no",
    disable_tqdm=True,
)
model = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.bfloat16)
print("Partitioned as it was loaded:", hasattr(model.lm_head.weight, "ds_id"), flush=True)
for parameter in model.parameters() if given.only_norms else ():
    parameter.requires_grad_(len(getattr(parameter, "ds_shape", parameter.shape)) == 1)
torch.manual_seed(0)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(500, (given.rows, 2)).tolist()]
trainer = Trainer(model, arguments, train_dataset=None if given.train == "without data" else rows, eval_dataset=rows)
trainer.add_callback(Callback)
if given.evaluate_first:
    trainer.evaluate()
    print("It has evaluated.", flush=True)
    trainer.model_wrapped = trainer.model  # Otherwise Trainer keeps its engine without an optimizer, and crashes.
if given.train == "yes":
    trainer.train()
