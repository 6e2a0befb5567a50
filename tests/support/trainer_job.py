"""One rank of a real Hugging Face job, measured by the kernel's own counters. Shares no code with nvmebench."""

import argparse
import json
import os
import statistics
import time
from itertools import pairwise
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("config")
parser.add_argument("model")
parser.add_argument("--inference", action="store_true")
parser.add_argument("--gradient-checkpointing", action="store_true")
parser.add_argument("--lora", type=int)
parser.add_argument("--plain", action="store_true", help="train under a bare deepspeed.initialize")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--save", action="store_true", help="save at the end; Trainer also before the last step")
parser.add_argument("--tokens", type=int, default=4)
parser.add_argument("--pretrained", action="store_true", help="load the weights that lie beside the model's config")
parser.add_argument("--loader-workers", type=int, default=0, help="with any, an epoch has two steps")
given = parser.parse_args()
STEPS, TOKENS = given.steps, given.tokens
config, marks, times, memory = json.loads(Path(given.config).read_text()), [], [], {}


def counter(file, name):
    return next(int(line.split()[1]) for line in Path("/proc/self", file).open() if line.startswith(f"{name}:"))


def mark(*_):
    if len(marks) == STEPS - 1:
        note_memory("at the end")
    marks.append((counter("io", "read_bytes"), counter("io", "write_bytes")))
    times.append(time.perf_counter())


def note_memory(when):
    """The high-water marks, and what is held now. Mapped files, such as CUDA's libraries, are counted apart."""
    sizes = {"peak": "VmHWM", "private": "RssAnon", "shared": "RssShmem", "mapped": "RssFile"}
    held = {name: 1024 * counter("status", field) for name, field in sizes.items()}
    if torch.cuda.is_available():
        held["pinned"] = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
        held["gpu"], held["gpu_peak"] = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
        held["gpu_reserved_peak"] = torch.cuda.max_memory_reserved()
        torch.cuda.reset_peak_memory_stats()
    memory[when] = held


class Marking(TrainerCallback):
    def on_train_begin(self, *_, **__):
        note_memory("after start-up")

    def on_step_end(self, *_, **__):
        mark()


def new_model():
    dtype = torch.bfloat16 if config["bf16"]["enabled"] else torch.float32
    if given.pretrained:
        return AutoModelForCausalLM.from_pretrained(Path(given.model).parent, dtype=dtype)
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(given.model), dtype=dtype)


def adapted(model):
    if not given.lora:
        return model
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=given.lora, task_type="CAUSAL_LM"))


def train():
    accumulation = config["gradient_accumulation_steps"]
    arguments = TrainingArguments(
        "out",
        deepspeed=config,
        use_cpu=not torch.cuda.is_available(),
        bf16=bool(config["bf16"]["enabled"]),
        max_steps=STEPS,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=1 if accumulation == "auto" else accumulation,
        gradient_checkpointing=given.gradient_checkpointing,
        save_strategy="steps" if given.save else "no",
        save_steps=STEPS - 1,
        disable_tqdm=True,
        dataloader_num_workers=given.loader_workers,
    )
    model = adapted(new_model())
    count = 2 * arguments.world_size * arguments.gradient_accumulation_steps if given.loader_workers else 64
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(500, (count, TOKENS)).tolist()]
    Trainer(model, arguments, train_dataset=rows, callbacks=[Marking()]).train()


def new_engine():
    import deepspeed
    from transformers.integrations import HfDeepSpeedConfig

    _kept_alive = HfDeepSpeedConfig(config)
    engine = deepspeed.initialize(model=adapted(new_model()).train(not given.inference), config=config)[0]
    note_memory("after start-up")
    return engine


def train_plainly():
    engine = new_engine()
    for ids in torch.randint(500, (STEPS, 1, TOKENS), device=engine.device):
        engine.backward(engine(input_ids=ids, labels=ids).loss)
        engine.step()
        mark()
    if given.save:
        engine.save_checkpoint("out")


def generate():
    engine = new_engine()
    engine.module.register_forward_hook(mark)
    prompt = torch.randint(500, (1, TOKENS), device=engine.device)
    engine.module.generate(prompt, min_new_tokens=STEPS, max_new_tokens=STEPS)


generate() if given.inference else train_plainly() if given.plain else train()
read, written = (last - before for before, last in zip(*marks[-2:], strict=True))
peak = 1024 * (counter("status", "VmHWM") - counter("status", "RssFile"))
result = {"read": read, "written": written, "peak": peak, "memory": memory}
result["seconds"] = statistics.median(end - start for start, end in pairwise(times[1:]))
Path(f"result{os.environ['RANK']}.json").write_text(json.dumps(result))
