"""The small job of a checkpoint proof. Its sizes are chosen so that it swaps as a large one does."""

import copy
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nvmebench.config.keys import key_path, name_of
from nvmebench.findings import Finding
from nvmebench.jobs.synthetic import Synthetic, runnable_config
from nvmebench.units import round_up
from nvmebench.zero.job import Job
from nvmebench.zero.kept_keys import kept_config
from nvmebench.zero.keys import OPTIMIZER, PARAM, ZERO
from nvmebench.zero.models.model import JobFlags

_MIN_SUB_GROUPS, _MAX_SUB_GROUPS = 6, 32
# So that every partition is whole 4096-byte sectors for each of a few threads.
_WIDTH_STEP = 256
_LEARNING_RATE = 1e-3
# CPU Adam multiplies up the powers of its betas, but calls pow() after a resume. Only for these do both round alike.
_EXACT_BETAS = [0.5, 0.5]
# Low enough for no step to overflow, and rising so fast that a resume which forgets the scale has another.
_LOSS_SCALING = {"initial_scale_power": 8, "loss_scale_window": 2}


def proof_model(job: Job, flags: JobFlags, ranks: int, parameters: int, *, has_frozen: bool) -> Synthetic:
    """One sub-group a trained matrix, and more of them than the optimizer's buffers hold, so that those are reused."""
    held = job.optimizer_buffers // job.states if job.swaps(OPTIMIZER) else 0
    groups = min(_MAX_SUB_GROUPS, max(_MIN_SUB_GROUPS, held + 2))
    layers = 2 * groups if has_frozen else groups
    # In 16 bits too, each rank's part of a matrix reaches the size from which DeepSpeed swaps.
    elements = max(ranks * job.aio.swap_threshold_bytes / 2, parameters / layers)
    width = round_up(math.ceil(math.sqrt(elements)), _WIDTH_STEP)
    frozen = tuple(range(0, layers, 2)) if has_frozen else ()
    return Synthetic(width, (round_up(width, ranks),) * layers, frozen=frozen, biases=True, flags=flags)


def _fit_training(config: dict[str, Any], job: Job, steps: int) -> None:
    """A real job's first steps would hardly move the weights."""
    optimizer = config["optimizer"]
    optimizer["params"]["lr"] = _LEARNING_RATE
    if str(optimizer.get("type")).lower() in ("adam", "adamw"):
        optimizer["params"]["betas"] = _EXACT_BETAS
    if "scheduler" in job.config:
        rates = {"warmup_min_lr": _LEARNING_RATE / 2, "warmup_max_lr": _LEARNING_RATE, "warmup_num_steps": 4 * steps}
        config["scheduler"] = {"type": "WarmupLR", "params": {**rates, "warmup_type": "linear"}}
    if job.switch("fp16.enabled") or config.get("fp16", {}).get("enabled"):
        config["fp16"] = {**config.get("fp16", {}), **_LOSS_SCALING}


def proof_config(
    job: Job, synthetic: Synthetic, directories: Mapping[str, Path], ranks: int, steps: int
) -> tuple[dict[str, Any], list[Finding]]:
    """The config, and what the user should know about how it differs from theirs."""
    config, findings = runnable_config(job, synthetic, directories), []
    _fit_training(config, job, steps)
    if writing := kept_config(job.config).get("checkpoint"):
        config["checkpoint"] = {key: value for key, value in writing.items() if key != "load_universal"}
    zero, matrix = config[ZERO], synthetic.width * synthetic.rows[0]
    for spelling in ("gather_16bit_weights_on_model_save", "stage3_gather_fp16_weights_on_model_save"):
        zero.pop(spelling, None)
    zero |= {"sub_group_size": matrix // ranks, "reduce_bucket_size": 2 * matrix}
    zero["stage3_gather_16bit_weights_on_model_save"] = True
    if job.swaps(PARAM):
        # A large job has sub-groups on both sides of max_in_cpu.
        in_ram = 2 * matrix // ranks if job.count(f"{PARAM}.max_in_cpu", 1) else 0
        zero[name_of(PARAM)] |= {"max_in_cpu": in_ram, "buffer_size": 2 * matrix // ranks}
        zero[name_of(PARAM)]["buffer_count"] = 2 * len(synthetic.rows)
    least = (job.states + 1) * (1 + job.pipelines)
    if job.swaps(OPTIMIZER) and job.optimizer_buffers < least:
        zero[name_of(OPTIMIZER)]["buffer_count"] = least
        seen = f"The small job has {least} buffers, since with several sub-groups it would crash with your "
        key, fix = f"{OPTIMIZER}.buffer_count", "`nvmebench check` tells whether your job would."
        findings.append(Finding("warning", key, f"{seen}{job.optimizer_buffers}.", fix, code="proof-buffers-raised"))
    return config, findings


def control_config(config: dict[str, Any]) -> dict[str, Any]:
    """The same job, with whatever was on NVMe in RAM."""
    control = copy.deepcopy(config)
    for section, block in map(key_path, Job(config, None).swapping):
        control[section][block] = {"device": "cpu"}
    return control
