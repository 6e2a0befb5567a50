"""`init`: a complete config for someone who has none."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nvmebench.commands.apply.candidates import usable_env
from nvmebench.commands.apply.writing import write_result
from nvmebench.commands.estimate_summary import EstimateSummary, Speeds, summarize
from nvmebench.commands.options import InitOptions, WritingOptions
from nvmebench.commands.placements import Comparison, compare_placements
from nvmebench.commands.reasons import reason_for
from nvmebench.commands.recommendation import Recommendation, read_drive_result
from nvmebench.config.editor import DictEditor
from nvmebench.config.saving import Edit, save_text
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.files import STDIN
from nvmebench.findings import Finding, errors_in
from nvmebench.flags import with_keywords
from nvmebench.host.gpu import least_gpu_memory_bytes
from nvmebench.observer import Observer
from nvmebench.runtime.node_ram import spare_ram_bytes
from nvmebench.shell import launch_lines, run_line
from nvmebench.units import format_size
from nvmebench.zero.aio import target_version
from nvmebench.zero.checks.memory import activations_in_words, gathering_findings, gpu_memory_findings
from nvmebench.zero.checks.quantization import quantization_findings
from nvmebench.zero.checks.resources import capacity_findings
from nvmebench.zero.estimate import RAM_TOLERANCE, Estimate, Machine
from nvmebench.zero.fitting import NEW_SUB_GROUP_SIZE, Placement, distance_from_fitting, place, with_room_for_a_batch
from nvmebench.zero.gate import Gate
from nvmebench.zero.job import Job
from nvmebench.zero.keys import (
    BUCKET,
    MAX_IN_CPU,
    MICRO,
    OPTIMIZER,
    OPTIMIZER_COUNT,
    PARAM,
    PARAM_COUNT,
    PARAM_SIZE,
    RUN_MARK,
    STAGE,
    STEPS,
    SUB_GROUP,
    ZERO,
)
from nvmebench.zero.reading import describe_job, read_job

_GATHER_ON_SAVE = f"{ZERO}.stage3_gather_16bit_weights_on_model_save"


@dataclass(frozen=True)
class Reason:
    key: str
    text: str


@dataclass(frozen=True, repr=False)
class InitResult:
    config: dict[str, Any]
    reasons: list[Reason]
    estimates: EstimateSummary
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
    # Where flags describe the hardware.
    placements: Comparison | None = None

    @property
    def will_run(self) -> bool:
        return not errors_in(self.findings)

    @property
    def text(self) -> str:
        return json.dumps(self.config, indent=2) + "\n"

    def explanation(self) -> str:
        reasons = (f"{reason.key}\n  {reason.text}" for reason in self.reasons)
        compared = ["", self.placements.table()] if self.placements else []
        return "\n".join([*reasons, "", self.estimates.table(self.ranks), *compared])

    def __repr__(self) -> str:
        return "\n".join([self.text, self.explanation(), *(finding.as_line() for finding in self.findings)])


def _without_offload(job: Job, *, plain: bool) -> Job:
    """Only Trainer and accelerate fill in "auto", and they do so only for training."""
    flags, sizes = job.flags, job.layout.automatic_sizes
    automatic = not plain and not flags.inference
    dtype = flags.dtype or (None if automatic else "bf16")
    config: dict[str, Any] = {name: {"enabled": dtype == name if dtype else "auto"} for name in ("bf16", "fp16")}
    if flags.inference:
        return job.changed({MICRO: 1, **config, STAGE: 3, **sizes, BUCKET: None})
    zero = {STAGE: 3, **sizes, _GATHER_ON_SAVE: True}
    batch: dict[str, Any] = {MICRO: 1, STEPS: 1, "gradient_clipping": 1.0}
    adam: dict[str, Any] = {"lr": 5e-5, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0}
    # DeepSpeed derives train_batch_size. As "auto", it stops a Trainer with use_cpu=True on several ranks.
    if automatic:
        batch, adam = dict.fromkeys(batch, "auto"), dict.fromkeys(adam, "auto")
    return job.changed({**batch, **config, "optimizer": {"type": "AdamW", "params": adam}, **zero})


def _aio_of(recommended: Recommendation, job: Job, machine: Machine) -> tuple[Any, list[Finding]]:
    """The block that `apply` would write, and its warnings."""
    job = Job(job.config, job.version).changed(
        {f"{OPTIMIZER}.device": "nvme", f"{OPTIMIZER}.nvme_path": machine.nvme_path}
    )
    if not machine.on_gpu and recommended.values.get("use_gds"):
        recommended = replace(recommended, values={**recommended.values, "use_gds": False})
    applied = write_result(DictEditor(job.config), job, recommended, WritingOptions(fresh=True), "CONFIG")
    return applied.job.get("aio"), applied.findings


def _shortfall(placement: Placement, estimate: Estimate) -> str:
    """What is short with a placement that does not fit, or not with a margin."""
    machine, ram = estimate.machine, estimate.least_ram_bytes
    where = f"With {placement.described(trains=estimate.job.trains)}"
    if not estimate.fits_drive and ram <= machine.ram_bytes and estimate.gpu_left_bytes != 0:
        swapped, room = format_size(estimate.disk_bytes), format_size(machine.drive_bytes or 0)
        return f"{where}, a node would swap about {swapped}, and its drive has {room}."
    if not estimate.fits_gpu and (ram * RAM_TOLERANCE <= machine.ram_bytes or not estimate.gpu_left_bytes):
        needed = estimate.gpu_needed_bytes
        short = format_size(needed - (machine.gpu_bytes or 0))
        return f"{where}, each GPU would need about {format_size(needed)} with activations, {short} more than it has."
    needs = f"{where}, a node would need about {format_size(ram)} of RAM"
    if ram > machine.ram_bytes:
        return (
            f"{needs}, which is {format_size(ram - machine.ram_bytes)} more than its {format_size(machine.ram_bytes)}."
        )
    return f"{needs}, which leaves less than {RAM_TOLERANCE - 1:.0%} to spare."


def _placement_reason(estimate: Estimate, tried: Sequence[tuple[Placement, Estimate]]) -> Reason:
    """`tried` ends with the placement that was chosen."""
    layout, machine = estimate.job.layout, estimate.machine
    peak = f"about {format_size(estimate.least_ram_bytes)} of a node's {format_size(machine.ram_bytes)} of RAM"
    sentences = [f"With {tried[-1][0].described(trains=layout.trains)}, the job takes {peak}."]
    if states_bytes := estimate.states_in_ram_bytes:
        share = states_bytes / estimate.swapped_states_bytes
        sentences.append(f"Under `nvmebench run --ram`, the rest holds {share:.0%} of the optimizer's states.")
    if machine.gpu_bytes:
        sentences.append(
            f"It takes about {format_size(estimate.gpu_bytes)} of each GPU's {format_size(machine.gpu_bytes)}; "
            f"{format_size(estimate.gpu_left_bytes or 0)} are left for activations, "
            f"and {activations_in_words(estimate)}."
        )
    else:
        without = "" if estimate.job.known_tokens else ", and without activations, which --tokens adds"
        sentences.append(f"That is without a GPU, as none is visible{without}.")
        sentences.append("For a job on GPUs, give --gpu-memory.")
    sentences += [_shortfall(*each) for each in tried[:-1]]
    return Reason("offload_optimizer, offload_param" if layout.trains else "offload_param", "\n  ".join(sentences))


def _key_reasons(estimate: Estimate, *, has_best: bool) -> Iterator[Reason]:
    job = estimate.job

    def reason(key: str, more: str = "") -> Reason:
        return Reason(key.removeprefix(f"{ZERO}."), f"{reason_for(key, estimate)} {more}".strip())

    if job.trains:
        is_reduced = job.sub_group_elements < NEW_SUB_GROUP_SIZE
        yield reason(SUB_GROUP, "More would not fit." if is_reduced else "DeepSpeed's default is 1e9.")
        if job.swaps(OPTIMIZER) and not job.uses_our_swapper:
            yield reason(OPTIMIZER_COUNT, "Pipelining is off, since it takes more RAM.")
        if job.requires_run:
            yield reason(RUN_MARK)
        yield reason(_GATHER_ON_SAVE)
    if job.swaps(PARAM):
        yield replace(
            reason(PARAM_SIZE, reason_for(PARAM_COUNT, estimate)), key="offload_param.buffer_size, buffer_count"
        )
        yield reason(MAX_IN_CPU)
    for key in map(job.stage3_key, ("max_reuse_distance", "prefetch_bucket_size")):
        if job.get(key) == 0:
            yield reason(key)
    if offloaded := next(filter(job.offloads, (OPTIMIZER, PARAM)), None):
        yield replace(reason(f"{offloaded}.pin_memory"), key="pin_memory")
    text = f"They are sized by the model's width of {job.layout.model.hidden_size:,}, as Trainer does."
    yield Reason("bucket sizes, stage3_param_persistence_threshold", text)
    if job.swapping:
        defaults = "These are DeepSpeed's defaults. `nvmebench sweep` measures whether others are faster."
        yield Reason("aio", "These values come from --best." if has_best else defaults)


def _left_to_the_user(job: Job) -> Reason:
    if job.get("bf16.enabled") == "auto":
        text = "Trainer fills these in. The estimates assume bf16=True or fp16=True; for fp32, give --dtype fp32."
        return Reason('"auto"', text)
    if job.get(MICRO) == "auto":
        return Reason('"auto"', "Trainer fills these in. Give it the same precision as this config has.")
    first = "The batch size and the optimizer's values are a start" if job.trains else "The batch size is a start"
    build = "Build the model under `deepspeed.zero.Init` or `HfDeepSpeedConfig`, or all of it is in RAM first."
    return Reason("your script", f"{first}: set your own. {build}")


def _nothing_fits(placement: Placement, nearest: Estimate, compared: Comparison | None) -> NvmebenchError:
    job = nearest.job
    more = " or train fewer parameters (--lora)" if job.trains and not job.flags.lora_rank else ""
    return NvmebenchError(
        f"Nothing fits, so no config was written. {_shortfall(placement, nearest)} "
        f"Use a larger machine, more nodes (--nodes){',' if more else ' or'} a smaller model{more}."
        + (f"\n\n{compared.table()}" if compared else "")
    )


def _elsewhere(estimate: Estimate) -> Iterator[Reason]:
    if estimate.machine.is_elsewhere and estimate.job.swapping:
        text = "The flags describe another machine, so this one's drives and limits were not judged. There, "
        text += f"`ulimit -l` must allow {format_size(estimate.job.layout.locked_bytes)}. "
        yield Reason("the machine", f"{text}Run `nvmebench check` on it before you train.")


def _findings(estimate: Estimate, nvme_path: str | None) -> list[Finding]:
    machine = estimate.machine
    findings = capacity_findings(estimate.job, machine)
    full = next((finding for finding in findings if finding.code == "swap-space"), None)
    # A directory that is not here may be on a larger drive where the job runs.
    if full and nvme_path and os.path.isdir(nvme_path):
        raise NvmebenchError(f"Nothing fits, so no config was written. {full}")
    if (peak := estimate.least_ram_bytes) * RAM_TOLERANCE > machine.ram_bytes:
        seen = (
            f"It peaks at an estimated {format_size(peak)} of {format_size(machine.ram_bytes)}, which is within the "
            "estimate's error, and no config takes much less."
        )
        findings.append(Finding("warning", "RAM", seen, "`nvmebench profile` measures the peak.", code="ram-unsure"))
    return [
        *estimate.checkpoint_risks,
        *findings,
        *gpu_memory_findings(estimate),
        *gathering_findings(estimate.job, machine),
    ]


def _in_place_of(output: Path | None, job: Job, *, fresh: bool, stock: bool) -> Job:
    """The config that is about to be replaced may have checkpoints, as one that `apply` edits may."""
    if not output or not output.is_file():
        return job
    try:
        gate = replace(Gate.of(job, fresh=fresh, stock=stock), before=read_job(output))
    except InputError:  # It is no config, so no job has run with it.
        return job
    if risk := gate.risk(job):
        raise NvmebenchError(
            f"{output} holds a config already, and the new one {risk} Nothing was written. Give --fresh if the job "
            "starts afresh, or another --output."
        )
    return job.changed(gate.mark_changes(job))


def init(options: InitOptions, observer: Observer) -> InitResult:
    """A ZeRO-3 config that offloads no further than it must. `ranks` and `ram` are those of each node."""
    if options.model is None:
        raise InputError("init needs to know the model. Give --model its folder, config.json or Hugging Face name.")
    best, output, stock = options.best, options.output, options.stock
    recommended = read_drive_result(best) if best else None
    measured = recommended.best if recommended else None
    path = options.nvme_path or (measured.nvme_path if measured else None)
    job, inferred = describe_job(
        Job({}, target_version()), options.model, options.job_flags, ranks=options.ranks, nodes=options.nodes
    )
    # Without a path it is placed all the same, so as to say why it needs one.
    machine = Machine.here(
        ram_bytes=options.ram or spare_ram_bytes(),
        gpu_bytes=options.gpu_memory or least_gpu_memory_bytes(),
        nvme_path=path or os.sep,
        drive_bytes=options.drive_size,
    )
    job = _without_offload(job, plain=options.plain).with_data(
        tokens=options.tokens, loader_workers=options.loader_workers
    )
    aio, on_aio = _aio_of(recommended, job, machine) if recommended else (None, [])
    limit_bytes = options.ram or machine.offered_ram_bytes
    gate = Gate.of(job, fresh=True, stock=stock)
    job = replace(gate.planned(job).changed({"aio": aio or None}), ram_limit_bytes=limit_bytes)
    placed, speeds = place(job, with_room_for_a_batch(job, machine)), Speeds.of(options.drive_speed, measured)
    compared = compare_placements(job, machine, speeds) if options.describes_hardware else None
    tried = [(placement, Estimate(form.job, machine)) for placement, form in placed.tried]
    if not placed.estimate:
        raise _nothing_fits(*tried[-1], compared)
    job = placed.estimate.job.changed(gate.mark_changes(placed.estimate.job))
    # On NVMe, Trainer crashes without that key under DeepSpeed alone.
    if (job.requires_run or not job.swapping) and gathering_findings(job, machine.with_margin()):
        job = job.changed({_GATHER_ON_SAVE: False})
    job = _in_place_of(output, job, fresh=options.fresh, stock=stock)
    config, estimate = dict(job.config), Estimate(job, machine)
    if not job.swapping:
        config.pop("aio", None)
        on_aio = []
    elif not path:
        without_nvme = (each for each in tried if not each[0].uses_nvme)
        nearest = min(without_nvme, key=lambda each: distance_from_fitting(each[1]))
        raise InputError(f"This job needs NVMe. {_shortfall(*nearest)} Give --nvme-path a directory on the drive.")
    env, of_env = usable_env(measured, job)
    exports, requires_run = launch_lines(env, None), job.requires_run
    ram_bytes = limit_bytes if job.uses_our_swapper else None
    if stock or best is STDIN:
        launch = [*exports, *([run_line(ram_bytes=ram_bytes)] if requires_run else [])]
    else:
        launch = [run_line(best if env else None, ram_bytes=ram_bytes)] if env or requires_run else []
    result = InitResult(
        config,
        [
            _placement_reason(estimate, tried),
            *_key_reasons(estimate, has_best=bool(recommended)),
            _left_to_the_user(job),
            *_elsewhere(estimate),
        ],
        summarize(estimate, speeds),
        [*inferred, *quantization_findings(job), *on_aio, *of_env, *_findings(estimate, path)],
        job.ranks,
        job.nodes,
        exports,
        requires_run=requires_run,
        launch=launch,
        placements=compared,
    )
    return replace(result, edit=save_text(output, result.text)) if output and output != Path("-") else result


init_config = with_keywords("init_config", init, InitOptions, "model", "nvme_path")
