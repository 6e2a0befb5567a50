"""Four steps of a small tied Llama under Trainer. With an argument, it resumes after the second, without `run`."""

import sys
from pathlib import Path

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainerCallback, TrainingArguments, set_seed

import nvmebench

checkpoint = sys.argv[1] if len(sys.argv) > 1 else None
args = TrainingArguments(
    "resumed" if checkpoint else "unbroken",
    deepspeed="c.json",
    use_cpu=True,
    bf16=True,
    max_steps=4,
    save_steps=2,
    per_device_train_batch_size=2,
    learning_rate=1e-3,
    weight_decay=0.01,
    adam_beta1=0.5,
    adam_beta2=0.5,
)
if checkpoint:  # Another model moves the ids that the swap files are named after.
    with deepspeed.zero.Init(dtype=torch.bfloat16):
        torch.nn.Linear(4, 4)
set_seed(0)
sizes = {"vocab_size": 1025, "hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 4}
model = AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, **sizes))
rows = [{"input_ids": ids, "labels": ids} for ids in (list(range(n, n + 8)) for n in range(16))]
trainer = Trainer(model, args, train_dataset=rows)
if checkpoint:

    class RestoreOptimizer(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            nvmebench.restore_nvme_optimizer(trainer.deepspeed, checkpoint)

    trainer.add_callback(RestoreOptimizer())
    trainer.train(resume_from_checkpoint=checkpoint)
else:
    trainer.train()
weights = {name: safe_get_full_fp32_param(parameter).clone() for name, parameter in model.named_parameters()}
torch.save(weights, f"{args.output_dir}.pt")

if checkpoint:
    unbroken = torch.load("unbroken.pt")
    print("DIFFERENT", [name for name in unbroken if not torch.equal(weights[name], unbroken[name])])
    exported = nvmebench.nvme_fp32_state_dict("unbroken/checkpoint-4")
    true = {**unbroken, "lm_head.weight": unbroken["model.embed_tokens.weight"]}
    print("WRONG", [name for name in true if not torch.equal(exported[name], true[name])])

    lost = max(Path(checkpoint).glob("*/offloaded_tensors/rank00/[0-9]*.swp"))
    lost.unlink()
    for call, arguments in (
        (nvmebench.nvme_fp32_state_dict, ()),
        (nvmebench.restore_nvme_optimizer, (trainer.deepspeed,)),
    ):
        trainer.deepspeed.global_steps = 2  # As just after loading that checkpoint.
        try:
            call(*arguments, checkpoint)
        except nvmebench.InputError as error:
            print("REFUSED", f"{lost} is missing" in str(error))
