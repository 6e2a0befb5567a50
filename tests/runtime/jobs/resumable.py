"""A job in each framework that saves every second step and resumes by itself. It knows nothing of nvmebench.

Its arguments are the framework, the config and the folder for checkpoints. With IS_KILLED set, it kills itself after
the first checkpoint: under Trainer in the middle of the second save, and otherwise after the third step.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch

framework, config, out = [word for word in sys.argv[1:] if not word.startswith("--")]
STEPS, WIDTH, RANK = int(os.environ.get("STEPS", "6")), 1024, int(os.environ.get("RANK", "0"))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def die_if(condition):
    if condition and os.environ.get("IS_KILLED"):
        torch.distributed.barrier()
        os.kill(os.getpid(), signal.SIGKILL)


def new_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(3)))


def loss_of(model, step):
    Path(f"{out}.rank{RANK}.step{step}").touch()
    inputs = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(2 * step + RANK))
    return model(inputs.to(DEVICE, torch.bfloat16)).float().square().mean()


def with_deepspeed():
    import deepspeed

    model = new_model()
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    engine.load_checkpoint(out)
    while engine.global_steps < STEPS:
        engine.backward(loss_of(engine, engine.global_steps))
        engine.step()
        die_if(engine.global_steps == 3)
        if engine.global_steps % 2 == 0:
            engine.save_checkpoint(out)


def with_accelerate():
    from accelerate import Accelerator, PartialState
    from accelerate.utils import DummyOptim

    if DEVICE == "cpu":
        PartialState(cpu=True, backend="gloo")
    accelerator, model = Accelerator(), new_model()
    model, optimizer = accelerator.prepare(model, DummyOptim(model.parameters()))
    if os.path.exists(out):
        accelerator.load_state(out)
    while model.global_steps < STEPS:
        accelerator.backward(loss_of(model, model.global_steps))
        optimizer.step()
        die_if(model.global_steps == 3)
        if model.global_steps % 2 == 0:
            accelerator.save_state(out)


def with_lightning():
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.support.cpu_lightning import DeepSpeedStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = new_model()

        def training_step(self, batch):
            die_if(self.global_step == 3)
            return loss_of(self.model, self.global_step)

        def configure_optimizers(self):
            return None

    if DEVICE == "cpu":
        strategy = DeepSpeedStrategy(config=json.loads(Path(config).read_text()), process_group_backend="gloo")
    else:
        strategy = lightning.pytorch.strategies.DeepSpeedStrategy(config=config)
    saving = ModelCheckpoint(out, every_n_train_steps=2, save_last=True, save_top_k=0, enable_version_counter=False)
    trainer = lightning.Trainer(
        strategy=strategy,
        accelerator=DEVICE,
        devices=int(os.environ.get("WORLD_SIZE", "1")),
        precision="bf16-true",
        logger=False,
        callbacks=[saving],
        max_steps=STEPS,
    )
    last = Path(out, "last.ckpt")
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.zeros(99)), ckpt_path=last if last.exists() else None)


def with_trainer(variant="full"):
    import transformers
    from transformers.trainer_utils import get_last_checkpoint

    class Trainer(transformers.Trainer):
        def training_step(self, *args, **kwargs):
            Path(f"{out}.rank{RANK}.step{self.state.global_step}").touch()
            return super().training_step(*args, **kwargs)

        def _save_rng_state(self, folder):
            die_if(self.state.global_step == 4)
            super()._save_rng_state(folder)

    arguments = transformers.TrainingArguments(
        out,
        deepspeed=config,
        use_cpu=DEVICE == "cpu",
        bf16=True,
        max_steps=STEPS,
        save_steps=2,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        weight_decay=0.01,
    )
    transformers.set_seed(0)
    sizes = {"vocab_size": 2051, "hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 4}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    )
    if variant == "frozen":
        model.model.layers[0].mlp.requires_grad_(False)
    elif variant == "lora":
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=256))
    rows = [{"input_ids": ids, "labels": ids} for ids in (list(range(n, n + 4)) for n in range(64))]
    last = get_last_checkpoint(out) if os.path.isdir(out) else None
    Trainer(model, arguments, train_dataset=rows).train(resume_from_checkpoint=last)


name, *variant = framework.split("-")
globals()[f"with_{name}"](*variant)
