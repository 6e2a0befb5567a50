"""A job for `optimize CONFIG --model M`, which has no script: the model's architecture on random tokens."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from nvmebench.findings import Finding
from nvmebench.host.drives import describe_drive
from nvmebench.host.gpu import visible_gpus
from nvmebench.jobs.synthetic import Synthetic, SyntheticJob, for_this_device, runnable_config
from nvmebench.zero.estimate import Estimate, Machine
from nvmebench.zero.job import Job
from nvmebench.zero.models.model import Model
from nvmebench.zero.models.profiled import ProfiledModel
from nvmebench.zero.models.reading import build_request
from nvmebench.zero.remedies import fit

_LAYER = re.compile(r"(?:^|\.)(\d+)\.")
_DEPTH_KEY = re.compile(r"num_hidden_layers|n_layers?|num_(decoder_)?layers|(en|de)coder_layers")
_MIN_LAYERS = 2


def _layer_of(name: str) -> int:
    found = _LAYER.search(name)
    return int(found[1]) if found else 0


def _first_layers(model: Model, layers: int) -> Model:
    shapes = {name: shape for name, shape in model.shapes.items() if _layer_of(name) < layers}
    return replace(model, shapes=shapes, frozen=model.frozen & set(shapes), forward=None, groups=(), observed=None)


def _shallower(architecture: dict[str, Any], layers: int) -> dict[str, Any]:
    """A list with a value for each layer is cut too."""
    depths = [value for key, value in architecture.items() if _DEPTH_KEY.fullmatch(key)]

    def cut(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _shallower(value, layers)
        if isinstance(value, list) and len(value) in depths:
            return value[:layers]
        return min(value, layers) if _DEPTH_KEY.fullmatch(key) and isinstance(value, int) else value

    return {key: cut(key, value) for key, value in architecture.items()}


def _can_run(job: Job, ram_bytes: int, write_bytes: float, *, may_repair: bool) -> bool:
    machine = Machine.here(ram_bytes=ram_bytes, on_gpu=bool(visible_gpus()))
    estimate = Estimate(job, machine)
    paths = [path for block in job.swapping if (path := job.nvme_path(block))]
    room = min([write_bytes, *(describe_drive(Path(path)).free_bytes for path in paths)])
    peak = fit(job, machine).cost_bytes if may_repair else estimate.least_ram_bytes
    return peak <= machine.with_margin().ram_bytes and estimate.disk_bytes <= room


def make_stand_in(job: Job, ram_bytes: int, write_bytes: float, *, is_for_here: bool) -> tuple[SyntheticJob, float]:
    """The job, and its share of the model's parameters. It is cut down only if this machine cannot run it whole.

    `write_bytes` is the most that its swap files may hold. `is_for_here` is false if --ram is more than there is.
    """
    # The script runs in a folder of its own.
    paths = {block: job.nvme_path(block) for block in job.swapping}
    job = job.changed({f"{block}.nvme_path": os.path.abspath(path) for block, path in paths.items() if path})
    job = job.changed({key: size for key, size in job.layout.automatic_sizes.items() if job.get(key) == "auto"})
    whole, flags = job.layout.model, job.flags
    model, depth = whole, 1 + max(map(_layer_of, whole.shapes))
    layers = depth
    if not _can_run(job, ram_bytes, write_bytes, may_repair=is_for_here):
        while layers > _MIN_LAYERS and not _can_run(
            replace(job, model=model), ram_bytes, write_bytes, may_repair=False
        ):
            layers = max(_MIN_LAYERS, layers * 3 // 4)
            model = _first_layers(whole, layers)
    request = build_request(whole.name, flags) if whole.from_transformers else None
    architecture = request.config if request else None
    stand_in = SyntheticJob(
        config=for_this_device(runnable_config(job, Synthetic(1, (1,), flags=flags), {})),
        flags=flags,
        ranks=job.ranks,
        architecture=_shallower(architecture, layers) if architecture and layers < depth else architecture,
        lora=request.lora if request else None,
        shapes={} if request else model.shapes,
        frozen=() if request else tuple(sorted(model.frozen)),
        layers=(layers, depth) if layers < depth else None,
    )
    return stand_in, model.parameters / whole.parameters


def as_profiled(model: Model) -> ProfiledModel:
    return ProfiledModel(
        name=model.name,
        shapes=model.shapes,
        frozen=tuple(sorted(model.frozen)),
        groups=model.groups,
        forward=model.forward,
        inference=model.flags.inference,
        gradient_checkpointing=model.flags.gradient_checkpointing,
        dtype=model.flags.dtype,
        hidden_size=model.hidden_size if model.from_transformers else 0,
    )


def uncertainty(stand_in: SyntheticJob) -> Finding:
    what = "The model's architecture" if stand_in.architecture else "A stack of tensors with the model's shapes"
    seen = (
        f"{what} ran on {stand_in.tokens} random tokens a micro-batch. Your job computes for longer, so it gains less, "
        "and its activations and data take more memory."
    )
    if stand_in.layers:
        seen += (
            f" Only {stand_in.layers[0]} of its {stand_in.layers[1]} layers ran, since this machine or the write "
            "budget does not allow more: the times and peaks are theirs, and the embeddings weigh more in them."
        )
    return Finding("warning", "job", seen, "`nvmebench optimize -- COMMAND` measures your own.", code="stand-in")
