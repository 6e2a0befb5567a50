"""The training script of a synthetic job. It is launched, guarded and timed like a user's own script."""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from nvmebench import stored
from nvmebench.in_scripts import nvme_fp32_state_dict, restore_nvme_optimizer
from nvmebench.jobs.synthetic import CheckpointTask, SyntheticJob
from nvmebench.runtime import synthetic
from nvmebench.zero.job import Job
from nvmebench.zero.models.building import Request

Batch = Callable[[], dict[str, Any]]
_kept_alive: list[object] = []


def _from_transformers(job: SyntheticJob) -> tuple[torch.nn.Module, Batch]:
    from transformers.integrations import HfDeepSpeedConfig

    from nvmebench.zero.models.child.describing import build
    from nvmebench.zero.models.child.weightless import example_inputs

    assert job.architecture
    _kept_alive.append(HfDeepSpeedConfig(job.config))  # transformers holds it only weakly.
    model = build(Request(job.architecture, not job.flags.inference, job.lora))
    base = model.get_base_model() if job.lora else model
    if job.flags.gradient_checkpointing:
        base.gradient_checkpointing_enable()
    example, vocabulary = example_inputs(base), getattr(base.config.get_text_config(), "vocab_size", 2)

    def batch() -> dict[str, Any]:
        tokens = torch.randint(vocabulary, (1, job.tokens))
        tokens[0, -1] = example["input_ids"][0, -1] if "input_ids" in example else 0
        return {name: tokens if name.endswith("input_ids") else value for name, value in example.items()}

    return model, batch


def _start(job: SyntheticJob) -> tuple[Any, Batch]:
    if job.ranks > 1:
        deepspeed.init_distributed()
    else:
        synthetic.start_as_only_rank()
    if job.architecture:
        model, batch = _from_transformers(job)
    else:
        with deepspeed.zero.Init(config_dict_or_path=job.config, enabled=Job(job.config, None).stage == 3):
            model = synthetic.Stack(job.shapes, set(job.frozen), recomputes=job.flags.gradient_checkpointing)
        batch = synthetic.fixed_batch(job.tokens, job.width)
    trained: list[Any] = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if job.task:
        trained = synthetic.groups_as_in_trainers(model)
    model.train(not job.flags.inference)
    parameters = None if job.flags.inference else trained
    return deepspeed.initialize(model=model, model_parameters=parameters, config=job.config)[0], batch


def _digests(engine: Any, weights: Mapping[str, torch.Tensor]) -> list[str]:
    """A hash of each of the model's tensors in turn, in the precision that it computes in. A missing one is empty."""

    def digest(tensor: torch.Tensor) -> str:
        data = tensor.detach().to("cpu", next(engine.parameters()).dtype).contiguous().view(torch.uint8).numpy()
        return f"{tuple(tensor.shape)} {hashlib.sha256(data.data).hexdigest()}"

    return [digest(weights[name]) if name in weights else "" for name, _ in engine.module.named_parameters()]


def _exported(engine: Any, task: CheckpointTask, function: str) -> Mapping[str, torch.Tensor]:
    is_first = torch.distributed.get_rank() == 0
    if function == "save_16bit_model":
        engine.save_16bit_model(task.checkpoint, "16bit.pt")
        return torch.load(Path(task.checkpoint, "16bit.pt"), weights_only=True) if is_first else {}
    read = get_fp32_state_dict_from_zero_checkpoint if function == "zero_to_fp32" else nvme_fp32_state_dict
    return read(task.checkpoint, exclude_frozen_parameters=task.exports[function]) if is_first else {}


def _carry_out(task: CheckpointTask, engine: Any, batch: Batch) -> None:
    """Save or resume as a user's script would. Each result is written at once, since the next action may crash."""
    results: dict[str, Any] = {}

    def record(**found: object) -> None:
        results.update(found)
        if torch.distributed.get_rank() == 0:
            Path(task.results).write_text(json.dumps(results))

    def train() -> list[float]:
        return [synthetic.train_step(engine, batch).item() for _ in range(task.steps)]

    def weights() -> list[str]:
        return _digests(engine, synthetic.live_weights(engine))

    record(untrained=weights())
    if task.resumes:
        engine.load_checkpoint(task.checkpoint)
        if task.restores:
            restore_nvme_optimizer(engine, task.checkpoint)
    else:
        train()
        engine.save_checkpoint(task.checkpoint)
        optimizer = engine.optimizer
        swapped = sum(map(optimizer._swappable_optimizer_subgroup, range(len(optimizer.fp16_groups))))
        record(sub_groups=len(optimizer.fp16_groups), swapped_sub_groups=swapped)
    record(at_checkpoint=weights())
    record(losses=train(), final=weights())
    for function in task.exports:
        try:
            record(**{function: _digests(engine, _exported(engine, task, function))})
        except Exception as error:
            record(**{function: f"{type(error).__name__}: {error}"})
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def main() -> None:
    path = Path(sys.argv[1])
    job = stored.load(SyntheticJob, path)
    os.chdir(path.parent)
    engine, batch = _start(job)
    if job.task:
        return _carry_out(job.task, engine, batch)
    while True:  # The launcher stops it.
        if job.flags.inference:
            with torch.no_grad():
                synthetic.forward(engine, batch())
        else:
            synthetic.train_step(engine, batch)


if __name__ == "__main__":
    main()
