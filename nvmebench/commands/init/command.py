"""`init`: a complete config for someone who has none."""

import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nvmebench.arguments import StrPath, argument, optional, parse_flag, parse_input, parse_name, parse_path
from nvmebench.commands.apply.choice import usable_env
from nvmebench.commands.apply.tuning import Request, tune
from nvmebench.commands.check.estimates import Estimates, estimate
from nvmebench.commands.init.reasons import Reason, reasons_for, shortfall
from nvmebench.commands.recommendation import Recommendation, read_drive_result
from nvmebench.config.editor import DictEditor
from nvmebench.config.launchers.found import Launch
from nvmebench.config.saving import Edit, save_text
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.files import STDIN
from nvmebench.findings import Finding, errors_in
from nvmebench.host.gpu import least_gpu_memory_bytes
from nvmebench.host.limits import spare_ram_bytes
from nvmebench.shell import launch_lines, run_line
from nvmebench.units import format_size, parse_count, parse_size
from nvmebench.zero.aio import target_version
from nvmebench.zero.buffers import RAM_TOLERANCE, Node
from nvmebench.zero.capacity import capacity_findings
from nvmebench.zero.changes import changed
from nvmebench.zero.checkpoints import checkpoint_findings
from nvmebench.zero.facts import gather_facts
from nvmebench.zero.gate import Gate
from nvmebench.zero.job import OPTIMIZER, ZERO, Job
from nvmebench.zero.layout import Layout
from nvmebench.zero.models.flags import job_flags
from nvmebench.zero.models.model import Model
from nvmebench.zero.paths import parse_nvme_path
from nvmebench.zero.placement import Placement, Room, leanest, placements, variants
from nvmebench.zero.reading import read_job

# Saving less RAM than this is not worth more offload.
_SAME_RAM_RATIO = 1.02


@dataclass(frozen=True, repr=False)
class InitResult:
    config: dict[str, Any]
    reasons: list[Reason]
    estimates: Estimates
    # An error here is about the machine, such as its memlock limit. The config itself is sound.
    findings: list[Finding]
    # On each node.
    ranks: int
    nodes: int
    # Shell lines that give a job the `env` of `best` without `nvmebench run --best`.
    exports: list[str]
    # None without `output`.
    edit: Edit | None = None
    # Whether the config starts only under `nvmebench run`.
    requires_run: bool = False
    # The lines that launch the job, where its own launch line is not enough.
    launch: list[str] = field(default_factory=list)

    @property
    def will_run(self) -> bool:
        return not errors_in(self.findings)

    @property
    def text(self) -> str:
        return json.dumps(self.config, indent=2) + "\n"

    def explanation(self) -> str:
        reasons = (f"{reason.key}\n  {reason.text}" for reason in self.reasons)
        return "\n".join([*reasons, "", self.estimates.table(self.ranks)])

    def __repr__(self) -> str:
        return "\n".join([self.text, self.explanation(), *(finding.as_line() for finding in self.findings)])


def _without_offload(model: Model, *, plain: bool) -> dict[str, Any]:
    """Only Trainer and accelerate fill in "auto", and they do so only for training."""
    flags, hidden = model.flags, model.hidden_size
    automatic = not plain and not flags.inference
    dtype = flags.dtype or (None if automatic else "bf16")
    zero: dict[str, Any] = {
        "stage": 3,
        "stage3_prefetch_bucket_size": 9 * hidden**2 // 10,
        "stage3_param_persistence_threshold": 10 * hidden,
    }
    config: dict[str, Any] = {name: {"enabled": dtype == name if dtype else "auto"} for name in ("bf16", "fp16")}
    if flags.inference:
        return {"train_micro_batch_size_per_gpu": 1, **config, ZERO: zero}
    zero |= {"reduce_bucket_size": hidden**2, "stage3_gather_16bit_weights_on_model_save": True}
    batch: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 1.0,
    }
    adam: dict[str, Any] = {"lr": 5e-5, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0}
    # DeepSpeed derives train_batch_size. As "auto", it stops a Trainer with use_cpu=True on several ranks.
    if automatic:
        batch, adam = dict.fromkeys(batch, "auto"), dict.fromkeys(adam, "auto")
    return {**batch, **config, "optimizer": {"type": "AdamW", "params": adam}, ZERO: zero}


def _aio_of(recommended: Recommendation, job: Job, nvme_path: str, *, on_gpu: bool) -> tuple[Any, list[Finding]]:
    """The block that `apply` would write, and its warnings."""
    job = job.with_values({(*OPTIMIZER, "device"): "nvme", (*OPTIMIZER, "nvme_path"): nvme_path})
    editor = DictEditor(job.config)
    if not on_gpu and recommended.values.get("use_gds"):
        recommended = replace(recommended, values={**recommended.values, "use_gds": False})
    *_, findings = tune(editor, job, recommended, Request((), None, False, False, job.version, True), "CONFIG")
    return editor.data.get("aio"), findings


def _place(layout: Layout, room: Room, nvme_path: str) -> tuple[Layout, list[tuple[Placement, Layout]]]:
    """The job as it fits, and the leanest form of each placement up to the one chosen."""
    safe = replace(room, ram_bytes=int(room.ram_bytes / RAM_TOLERANCE))
    tried = []
    for placement in placements(layout, on_gpu=room.on_gpu):
        tried.append((placement, leanest(layout, placement, room, nvme_path)))
        if safe.fits(tried[-1][1]):
            return next(filter(safe.fits, variants(layout, placement, room, nvme_path))), tried
    nearest = min(
        tried, key=lambda each: (max(room.gpu_needed(each[1]), room.gpu_bytes or 0), room.ram_needed(each[1]))
    )
    tight = replace(room, ram_bytes=min(room.ram_bytes, int(room.ram_needed(nearest[1]) * _SAME_RAM_RATIO)))
    for count, (_, lean) in enumerate(tried, 1):
        if tight.fits(lean):
            return lean, tried[:count]
    more = " or train fewer parameters (--lora)" if layout.trains and not layout.model.flags.lora_rank else ""
    raise NvmebenchError(
        f"Nothing fits, so no config was written. {shortfall(*nearest, room)} "
        f"Use a larger machine, more nodes (--nodes){',' if more else ' or'} a smaller model{more}."
    )


def _findings(layout: Layout, room: Room, nvme_path: str | None) -> list[Finding]:
    findings = capacity_findings(layout.job, layout, room.ranks)
    full = next((finding for finding in findings if finding.code == "swap-space"), None)
    # A directory that is not here may be on a larger drive where the job runs, as seen from a login node.
    if full and nvme_path and os.path.isdir(nvme_path):
        raise NvmebenchError(f"Nothing fits, so no config was written. {full}")
    if (peak := room.ram_needed(layout)) * RAM_TOLERANCE > room.ram_bytes:
        seen = (
            f"It peaks at an estimated {format_size(peak)} of {format_size(room.ram_bytes)}, which is within the "
            "estimate's error, and no config takes much less."
        )
        findings.append(Finding("warning", "RAM", seen, "`nvmebench profile` measures the peak.", code="ram-unsure"))
    is_exposed = layout.trains and not layout.job.requires_run
    return [*(checkpoint_findings(layout.job) if is_exposed else ()), *findings]


def _in_place_of(output: Path | None, layout: Layout, *, fresh: bool, stock: bool) -> Layout:
    """The config that is about to be replaced may have checkpoints, as one that `apply` edits may."""
    if not output or not output.is_file():
        return layout
    try:
        gate = replace(Gate.of(layout, fresh=fresh, stock=stock), before=read_job(output))
    except InputError:  # It is no config, so no job has run with it.
        return layout
    if risk := gate.risk(layout.job):
        raise NvmebenchError(
            f"{output} holds a config already, and the new one {risk} Nothing was written. Give --fresh if the job "
            "starts afresh, or another --output."
        )
    return replace(layout, job=changed(layout.job, gate.mark_changes(layout.job)))


def init_config(
    model: StrPath,
    nvme_path: StrPath | None = None,
    *,
    ranks: int | None = None,
    nodes: int = 1,
    ram: int | str | None = None,
    gpu_memory: int | str | None = None,
    best: StrPath | None = None,
    plain: bool = False,
    output: StrPath | None = None,
    inference: bool = False,
    gradient_checkpointing: bool = False,
    lora: int | None = None,
    dtype: str | None = None,
    stock: bool = False,
    fresh: bool = False,
) -> InitResult:
    """A ZeRO-3 config that offloads no further than it must. `ranks` and `ram` are those of each node."""
    name, path = argument("--model", model, parse_name), optional("--nvme-path", nvme_path, parse_nvme_path)
    ranks, nodes = optional("--ranks", ranks, parse_count), argument("--nodes", nodes, parse_count)
    node_ram, gpu_ram = optional("--ram", ram, parse_size), optional("--gpu-memory", gpu_memory, parse_size)
    best, output = optional("--best", best, parse_input), optional("--output", output, parse_path)
    plain, stock = argument("--plain", plain, parse_flag), argument("--stock", stock, parse_flag)
    flags = job_flags(inference=inference, gradient_checkpointing=gradient_checkpointing, lora=lora, dtype=dtype)
    recommended = read_drive_result(best) if best else None
    measured = recommended.best if recommended else None
    path = path or (measured.nvme_path if measured else None)
    job = Job({}, target_version())
    facts = gather_facts(job, Launch(), name, flags, training=False, ranks=ranks, nodes=nodes)
    assert facts.model
    room = Room(facts.ranks or 1, node_ram or spare_ram_bytes(), gpu_ram or least_gpu_memory_bytes())
    job = replace(job, config=_without_offload(facts.model, plain=plain))
    aio, on_aio = _aio_of(recommended, job, path or os.sep, on_gpu=room.on_gpu) if recommended else (None, [])
    job = job.with_values({("aio",): aio} if aio else {})
    layout, tried = _place(Layout(job, facts.model, room.ranks * facts.nodes), room, path or os.sep)
    gate = Gate(job, layout.trains, fresh=True, stock=stock)
    layout = replace(layout, job=changed(layout.job, gate.mark_changes(layout.job)))
    layout = _in_place_of(output, layout, fresh=argument("--fresh", fresh, parse_flag), stock=stock)
    config = dict(layout.job.config)
    if not layout.job.swapping:
        config.pop("aio", None)
        on_aio = []
    elif not path:
        raise InputError(
            f"This job needs NVMe. {shortfall(*tried[0], room)} Give --nvme-path a directory on the drive."
        )
    env, of_env = usable_env(measured, job)
    exports, requires_run = launch_lines(env, None), layout.job.requires_run
    if stock or best is STDIN:
        launch = [*exports, *([run_line()] if requires_run else [])]
    else:
        launch = [run_line(best if env else None)] if env or requires_run else []
    result = InitResult(
        config,
        reasons_for(layout, room, tried, has_best=bool(recommended)),
        estimate(layout, Node(ranks=room.ranks, ram_bytes=room.ram_bytes, on_gpu=room.on_gpu), measured),
        [*facts.findings, *on_aio, *of_env, *_findings(layout, room, path)],
        room.ranks,
        facts.nodes,
        exports,
        requires_run=requires_run,
        launch=launch,
    )
    return replace(result, edit=save_text(output, result.text)) if output and output != Path("-") else result
