"""`check`: will this config run here, and what will it cost?"""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from nvmebench.arguments import argument, parse_words
from nvmebench.commands.options import CheckOptions
from nvmebench.commands.recommendation import read_recommendation
from nvmebench.config.editor import DictEditor, Editor, plain_copy
from nvmebench.config.launchers.found import ANY_LAUNCH, LAUNCHER, LauncherOptions
from nvmebench.config.launchers.locate import Config, config_in_dict, open_config
from nvmebench.config.saving import Edit, save_edit
from nvmebench.drive.best import Best
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.files import STDIN
from nvmebench.findings import Finding, errors_in
from nvmebench.flags import with_keywords
from nvmebench.host.drives import describe_drive
from nvmebench.host.health import Health, health_findings, read_health
from nvmebench.observer import Observer
from nvmebench.units import SECONDS_PER_DAY, counted, format_size
from nvmebench.zero.aio import target_version
from nvmebench.zero.checkpoints import checkpoint_findings, trainer_save_findings
from nvmebench.zero.checks import Repaired, job_findings, repair
from nvmebench.zero.checks.findings import CHECK_CODES
from nvmebench.zero.checks.launchers import rank_findings
from nvmebench.zero.checks.resources import capacity_findings
from nvmebench.zero.estimate import Estimate, Machine
from nvmebench.zero.gate import Gate, may_have_frozen
from nvmebench.zero.job import Job
from nvmebench.zero.keys import OPTIMIZER, PARAM, READ_KEYS, ZERO
from nvmebench.zero.reading import INFERENCE_ASSUMED, describe_job
from nvmebench.zero.schema import accepted_keys

# The findings that leave open whether the job runs.
_DOUBTS = {
    "model-guessed": "the model's shapes are a guess",
    "param-buffer-count-unsure": "the parameter buffers may run out",
    "ram-unsure": "it may not fit into RAM",
    "sector-size-unsure": "some sizes fail on the drive's sectors",
    INFERENCE_ASSUMED: "it was only checked as inference",
}
_DRIVE_LIFE = "drive life"
_SHORT_LIFE_DAYS = 365


@dataclass(frozen=True)
class EstimateSummary:
    """An estimate as `check` and `init` show it. Memory, disk and wear are for one node."""

    parameters: int
    exact_shapes: bool
    param_buffer_size: int
    param_buffer_count: int
    optimizer_buffer_count: int
    locked_bytes: int
    cuda_pinned_bytes: int
    disk_bytes: int
    tensors_kept_in_ram: tuple[str, ...] = field(repr=False)
    kept_in_ram_bytes: int
    read_bytes_per_step: int
    written_bytes_per_step: int
    io_seconds_per_step: float | None = None
    # If steps took no longer than their I/O; time spent computing lowers it.
    written_bytes_per_day: float | None = None
    # The resident memory of all ranks, start-up included, for a job on GPUs or without them, as `on_gpu` says.
    peak_ram_bytes: int = 0
    on_gpu: bool = False
    peak_ram_bytes_on_gpus: int = 0
    # What the peak is made of, before any correction by a profile.
    ram_parts: dict[str, int] = field(default_factory=dict, repr=False)
    trainable_parameters: int = 0
    # The least and the most until the drive's rated writes are used up, at `written_bytes_per_day`.
    drive_life_days: tuple[float, float] | None = None

    @property
    def drive_life(self) -> str:
        ends = dict.fromkeys(f"{float(f'{days:.2g}'):,.0f}" for days in self.drive_life_days or ())
        return f"about {' to '.join(ends)} days" if ends else ""

    def rows(self) -> list[tuple[str, str]]:
        e, kept = self, self.tensors_kept_in_ram
        traffic = f"{format_size(e.read_bytes_per_step)} read, {format_size(e.written_bytes_per_step)} written"
        peak = format_size(e.peak_ram_bytes)
        if not e.on_gpu:
            peak += f" without a GPU, as here; {format_size(e.peak_ram_bytes_on_gpus)} with GPUs"
        largest = sorted(e.ram_parts.items(), key=lambda part: -part[1])[:3]
        rows = [
            ("Trainable parameters", e.trainable_parameters != e.parameters and f"{e.trainable_parameters:,}"),
            ("Least offload_param.buffer_size", e.param_buffer_size and f"{e.param_buffer_size:,} elements"),
            ("Least offload_param.buffer_count", e.param_buffer_count),
            ("Least offload_optimizer.buffer_count", e.optimizer_buffer_count),
            ("Peak RAM", peak),
            ("Most of that", ", ".join(f"{name} {format_size(size)}" for name, size in largest)),
            ("RAM locked with mlock", format_size(e.locked_bytes)),
            ("RAM pinned by CUDA, on GPUs only", format_size(e.cuda_pinned_bytes)),
            ("Swap space", format_size(e.disk_bytes)),
            (
                "Kept in RAM by the block size",
                kept and f"{len(kept)} tensors, {format_size(e.kept_in_ram_bytes)}, such as {kept[0]}",
            ),
            ("I/O in each step", traffic),
            ("I/O time in each step", e.io_seconds_per_step and f"{e.io_seconds_per_step:.1f} s"),
            ("Written in a day", e.written_bytes_per_day and f"up to {e.written_bytes_per_day / 1e12:.1f} TB"),
            ("The drive's remaining life at that rate", e.drive_life),
        ]
        return [(f"  {name}", str(value)) for name, value in rows if value]

    def table(self, ranks: int) -> str:
        rows, guessed = self.rows(), "" if self.exact_shapes else " in guessed shapes"
        width = max(len(name) for name, _ in rows)
        title = f"Estimates for {self.parameters:,} parameters{guessed}, on a node of {counted(ranks, 'rank')}:"
        return "\n".join([title, *(f"{name:<{width}}  {value}" for name, value in rows)])


def _io_seconds(estimate: Estimate, best: Best | None) -> float | None:
    if not (best and best.read_bytes_per_second and best.write_bytes_per_second and estimate.traffic):
        return None
    read = estimate.read_bytes_per_step
    # A write speed that was measured with reads beside it already pays for those reads.
    if any(part.get("overlapped") for part in best.workload.get("traffic", ())):
        read -= estimate.overlapped_read_bytes
    seconds = read / best.read_bytes_per_second + estimate.written_bytes_per_step / best.write_bytes_per_second
    return seconds * max(1, best.hosts)  # The stored speeds are totals over all hosts.


def summarize(estimate: Estimate, best: Best | None) -> EstimateSummary:
    """`best` gives the drive's speeds."""
    layout, seconds = estimate.job.layout, _io_seconds(estimate, best)
    model, kept, on_gpus = layout.model, layout.kept_by_block_size(), estimate.on_gpus()
    return EstimateSummary(
        parameters=model.parameters,
        exact_shapes=model.exact,
        param_buffer_size=layout.least_param_buffer_elements,
        param_buffer_count=estimate.least_param_buffers,
        optimizer_buffer_count=layout.least_optimizer_buffers,
        locked_bytes=estimate.locked_bytes,
        cuda_pinned_bytes=on_gpus.cuda_pinned_bytes,
        disk_bytes=estimate.disk_bytes,
        tensors_kept_in_ram=tuple(kept),
        kept_in_ram_bytes=estimate.job.ranks * layout.elements(kept) * layout.element_bytes,
        read_bytes_per_step=estimate.read_bytes_per_step,
        written_bytes_per_step=estimate.written_bytes_per_step,
        io_seconds_per_step=seconds,
        written_bytes_per_day=estimate.written_bytes_per_step / seconds * SECONDS_PER_DAY if seconds else None,
        peak_ram_bytes=estimate.ram_bytes,
        on_gpu=estimate.machine.on_gpu,
        peak_ram_bytes_on_gpus=on_gpus.ram_bytes,
        ram_parts=estimate.ram_parts,
        trainable_parameters=sum(model.elements[name] for name in model.trainable),
    )


@dataclass(frozen=True, repr=False)
class CheckResult:
    # None for a dict.
    path: Path | None
    ranks: int
    findings: list[Finding]
    not_checked: list[str]
    estimates: EstimateSummary | None = None
    fixed: list[Finding] = field(default_factory=list)
    edit: Edit | None = None
    nodes: int = 1
    # With `fix`, the repaired copy of a dict.
    fixed_config: dict[str, Any] | None = None
    # Why a job without errors may still fail, as clauses.
    doubts: list[str] = field(default_factory=list)
    ignored: list[Finding] = field(default_factory=list)
    strict: bool = False
    # Whether the config, after any repairs, starts only under `nvmebench run`.
    requires_run: bool = False

    @property
    def will_run(self) -> bool:
        """Whether no error was found. `verdict` says whether that is enough to know."""
        return not errors_in(self.findings)

    @property
    def verdict(self) -> Literal["runs", "fails", "unknown"]:
        return "fails" if not self.will_run else "unknown" if self.doubts else "runs"

    @property
    def _warnings(self) -> int:
        return sum(finding.severity == "warning" for finding in self.findings)

    @property
    def passed(self) -> bool:
        """Whether the command exits with 0."""
        return self.will_run and not (self.strict and self._warnings)

    def conclusion(self) -> str:
        name = self.path or "this config"
        if any(finding.key == LAUNCHER for finding in errors_in(self.findings)):
            said = f"A job with {name} would not run as it is written."
        elif not self.will_run:
            is_guess = self.estimates and not self.estimates.exact_shapes
            said = f"A job with {name} would fail{', as far as guessed shapes can tell' if is_guess else ''}."
        elif self.doubts:
            said = f"No error was found, but whether a job with {name} runs is not known: {'; '.join(self.doubts)}."
        else:
            said = f"Nothing was found that would stop {name}."
        if self.ignored:
            said += f" Ignored: {', '.join(dict.fromkeys(finding.code for finding in self.ignored))}."
        if self.will_run and not self.passed:
            said += f" --strict fails it for {counted(self._warnings, 'warning')}."
        return said

    def details(self) -> str:
        """The estimates, and what was not checked."""
        lines = [self.estimates.table(self.ranks), ""] if self.estimates else []
        return "\n".join([*lines, "Not checked:", *(f"  {item}" for item in self.not_checked)])

    def __repr__(self) -> str:
        """What the command prints, since a notebook shows this."""
        lines = [f"{'fixed':<8}{finding.key}: {finding}" for finding in self.fixed]
        lines += [finding.as_line() for finding in self.findings]
        return "\n\n".join(filter(None, ["\n".join(lines), self.details(), self.conclusion()]))


def _healths(job: Job, best: Best) -> tuple[list[Health], list[Finding]]:
    """Of the job's drives as they are now. The run's will do where those cannot be read, as without root."""
    named = {job.nvme_path(block) for block in job.swapping}
    # A directory that is absent may be on another node, and the drive above it here another one.
    read = [read_health(describe_drive(Path(path))) for path in named if path and os.path.isdir(path)]
    if any(healths for healths, _ in read) or not best.health:
        return [one for healths, _ in read for one in healths], [one for _, findings in read for one in findings]
    return list(best.health), health_findings(best.health)


def _with_drive_life(estimates: EstimateSummary, job: Job, best: Best | None) -> tuple[EstimateSummary, list[Finding]]:
    """That of the disk that wears out first."""
    if not (best and estimates.written_bytes_per_day):
        return estimates, []
    (healths, found), per_day = _healths(job, best), estimates.written_bytes_per_day
    findings = [finding for finding in dict.fromkeys(found) if finding.severity != "ok"]
    lives = [
        (left[0] / (per_day * health.write_share), left[1] / (per_day * health.write_share))
        for health in healths
        if (left := health.remaining_bytes())
    ]
    if healths and not lives:
        seen = "The drive is less than 1% worn, which is too little to tell how long it lasts."
        findings.append(Finding("note", _DRIVE_LIFE, seen, code="drive-life"))
    estimates = replace(estimates, drive_life_days=min(lives, default=None))
    if lives and min(lives)[1] < _SHORT_LIFE_DAYS:
        seen = f"If this job did nothing but I/O, it would use up the drive's rated writes in {estimates.drive_life}."
        fix = "More gradient accumulation, more drives, or the optimizer in RAM would make it last."
        findings.append(Finding("warning", _DRIVE_LIFE, seen, fix, code="drive-life"))
    return estimates, findings


def _mismatches(job: Job, best: Best) -> list[Finding]:
    fix = "Measure this job with `nvmebench sweep DIR --config CONFIG --model MODEL --ranks N`."
    differences = []
    if best.ranks != job.world_size:
        differences.append(f"The run measured {counted(best.ranks, 'rank')}, and this job has {job.world_size}.")
    measured = {part.get("name") for part in best.workload.get("traffic", ())}
    needed = {"parameters"} if job.swaps(PARAM) else set()
    needed |= {"states"} if job.swaps(OPTIMIZER) else set()
    if needed and needed != measured - {"gradients"}:
        name = best.workload.get("name", "unknown")
        differences.append(
            f"The run measured the `{name}` workload, and this job swaps {' and '.join(sorted(needed))}."
        )
    if best.aio != job.aio and not job.placeholders("aio"):
        differences.append(f"The run's speeds are those of {best.aio}, and this config has {job.aio}.")
    return [Finding("warning", "--best", seen, fix, code="best-mismatch") for seen in differences]


def _offload_is_known(job: Job) -> bool:
    return not any(job.is_unknown(f"{block}.device") for block in (PARAM, OPTIMIZER))


def _not_checked(job: Job, best: Best | None, *, on_gpu: bool) -> list[str]:
    model = job.model if job.has_layout else None
    blocks = [job.config, *map(job.get, (ZERO, PARAM, OPTIMIZER, "aio"))]
    automatic = [str(key) for block in blocks if isinstance(block, dict) for key in block if block[key] == "auto"]
    unknown = [f"{key} ({job.get(key)})" for block in READ_KEYS for key in job.placeholders(block)]
    assumed = "; the estimates assume stage 3 and DeepSpeed's defaults for them"
    if not model or not _offload_is_known(job):
        assumed = ""
    script = "RAM that the script takes for data" + ("" if on_gpu else " and activations") + ", or without zero.Init"
    missing = [flag for flag, given in (("--model", model), ("--best with both speeds", best)) if not given]
    items = [
        ("memory, swap space and I/O: what is offloaded is not known until run time", not _offload_is_known(job)),
        ("buffer sizes, swap space and most of the RAM: give --model", job.swapping and not model),
        ("the model's real shapes: a typical decoder's were assumed", model and not model.exact),
        (f"{script}: `nvmebench profile` measures the real job", model and not model.observed),
        (f"I/O time and wear: give {', and '.join(missing)}", job.swapping and missing),
        (f"values that the launcher fills in: {', '.join(automatic)}", automatic),
        (f"values that are filled in later: {', '.join(unknown)}{assumed}", unknown),
        ("the keys under zero_optimization: DeepSpeed is not installed here", not accepted_keys(ZERO)),
        ("GPU memory, other nodes, and the arguments of the optimizer and the scheduler", True),
        ("the compiler and libaio: run `nvmebench doctor`", True),
    ]
    return [text for text, applies in items if applies]


def _editor(opened: Config, *, fix: bool) -> DictEditor:
    content, path = opened.content, opened.file.path
    if fix and path is STDIN:
        raise InputError("--fix needs a file to write to, and the config came from standard input. Give the file.")
    if not isinstance(content, LauncherOptions):
        return Editor(content.document, content.prefix)
    if fix:
        raise InputError(
            f"--fix cannot edit {path}, which {content.why}. It is unchanged. Write a complete DeepSpeed config with "
            "`nvmebench apply BEST CONFIG --output ds_config.json`, and fix that."
        )
    return DictEditor(content.data)


def _as_advised(finding: Finding, opened: Config | None) -> Finding:
    """A launcher's own options have no intra_op_parallelism."""
    if opened and isinstance(opened.content, LauncherOptions) and finding.key == "aio.thread_count":
        remedy = "`nvmebench apply BEST CONFIG --output ds_config.json` writes one."
        return replace(finding, fix=f"{finding.fix} That needs a config file: {remedy}")
    return finding


def _parse_codes(value: object) -> tuple[str, ...]:
    codes = tuple(code for word in parse_words(value) for code in parse_words(word))
    for code in codes:
        if code not in CHECK_CODES:
            close = "".join(f" Did you mean {guess}?" for guess in difflib.get_close_matches(code, CHECK_CODES, 1))
            raise InputError(f"{code!r} is not a finding's code.{close} `check --json` shows each finding's.")
    return codes


def _doubts(job: Job, findings: list[Finding], ignored: list[Finding]) -> list[str]:
    codes = {finding.code for finding in (*findings, *ignored)}
    may_swap = any(map(job.may_swap, (PARAM, OPTIMIZER)))
    doubts = [
        *((doubt, code in codes) for code, doubt in _DOUBTS.items()),
        ("buffers and RAM need --model", may_swap and not job.model),
        ("RAM is estimated only for stage 3", job.model and job.stage != 3),
        ("some values are filled in later", any(map(job.placeholders, READ_KEYS))),
        ("errors were ignored", errors_in(ignored)),
    ]
    return [doubt for doubt, applies in doubts if applies]


def check(options: CheckOptions, observer: Observer) -> CheckResult:
    """`config` is a file or a dict. A dict is never changed: `fix` repairs a copy.

    `ranks` and `ram` are those of each node. Without `ranks`, ranks and nodes are those of a profile or a launcher's
    file, and otherwise the ranks are the visible GPUs.
    """
    config, best, fix = options.config, options.best, options.fix
    ignore = argument("--ignore", options.ignore, _parse_codes)
    opened = None if isinstance(config, Mapping) else open_config(config)
    text = _editor(opened, fix=fix) if opened else DictEditor(config_in_dict(config))
    measured = read_recommendation(best, for_speeds=True).best if best else None
    before = Job(plain_copy(text.data), target_version(), opened.launch if opened else ANY_LAUNCH)
    before, inferred = describe_job(
        before, options.model, options.job_flags, training=options.training, ranks=options.ranks, nodes=options.nodes
    )
    observed = before.model.observed if before.model else None
    machine = Machine.here(
        ram_bytes=options.ram,
        on_gpu=observed.on_gpu if observed else None,
        nvme_path=measured.nvme_path if measured else None,
    )
    is_assumed = any(finding.code == INFERENCE_ASSUMED for finding in inferred)
    gate = Gate(
        before,
        None if is_assumed else not before.flags.inference,
        may_have_frozen(before.model),
        options.fresh,
        options.stock,
    )
    if fix and (risk := gate.risk(before)):
        raise NvmebenchError(f"--stock {risk} The config is unchanged. Give --fresh if there is none to resume.")
    if fix:
        repaired = repair(before, machine, lambda finding: finding.code not in ignore, text=text, gate=gate)
    else:
        repaired = Repaired(before, [], job_findings(before, machine, text=text, gate=gate))
    job = repaired.job
    estimates = summarize(Estimate(job, machine), measured) if job.has_layout and _offload_is_known(job) else None
    estimates, of_wear = _with_drive_life(estimates, job, measured) if estimates else (None, [])
    found = [
        *(checkpoint_findings(job) if gate.trains or job.requires_run else ()),
        *(opened.notes(text.data) if opened else ()),
        *inferred,
        *(_as_advised(finding, opened) for finding in repaired.findings),
        *(rank_findings(job) if job.knows_ranks else ()),
        *capacity_findings(job, machine),
        *(() if job.flags.inference or job.flags.lora_rank else trainer_save_findings(job)),
        *(_mismatches(job, measured) if measured else ()),
        *of_wear,
    ]
    findings, ignored = ([f for f in found if (f.code in ignore) == wanted] for wanted in (False, True))
    edit = None
    if opened and (repaired.fixed or job.requires_run != before.requires_run) and isinstance(text, Editor):
        edit = save_edit(opened.file, opened.with_edit(text))
    return CheckResult(
        opened.file.path if opened else None,
        job.ranks,
        findings,
        _not_checked(job, measured, on_gpu=machine.on_gpu),
        estimates,
        repaired.fixed,
        edit,
        job.nodes,
        text.data if fix and not opened else None,
        _doubts(job, findings, ignored),
        ignored,
        options.strict,
        job.requires_run,
    )


check_config = with_keywords("check_config", check, CheckOptions, "config")
