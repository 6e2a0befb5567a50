"""`check`: will this config run here, and what will it cost?"""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from nvmebench.arguments import argument, parse_words
from nvmebench.commands.best import JobBest
from nvmebench.commands.estimate_summary import EstimateSummary, Speeds, summarize, with_drive_life
from nvmebench.commands.options import CheckOptions
from nvmebench.commands.placements import Comparison, compare_placements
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
from nvmebench.observer import Observer
from nvmebench.runtime.environment import RAM
from nvmebench.shell import run_line
from nvmebench.units import counted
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
    "gpu-memory-unsure": "it may not fit the GPUs",
    "conflicting-features": "some features may fail together",
    "quantized-model-unsure": "the model is quantized",
    "sector-size-unsure": "some sizes fail on the drive's sectors",
    INFERENCE_ASSUMED: "it was only checked as inference",
}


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
    # Where flags describe the hardware.
    placements: Comparison | None = None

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
        lines += [self.placements.table(), ""] if self.placements else []
        return "\n".join([*lines, "Not checked:", *(f"  {item}" for item in self.not_checked)])

    def __repr__(self) -> str:
        """What the command prints, since a notebook shows this."""
        lines = [f"{'fixed':<8}{finding.key}: {finding}" for finding in self.fixed]
        lines += [finding.as_line() for finding in self.findings]
        return "\n\n".join(filter(None, ["\n".join(lines), self.details(), self.conclusion()]))


def _mismatches(job: Job, best: Best) -> list[Finding]:
    fix = "Measure this job with `nvmebench sweep DIR --config CONFIG --model MODEL --ranks N`."
    differences = []
    if best.ranks != job.world_size:
        differences.append(f"The run measured {counted(best.ranks, 'rank')}, and this job has {job.world_size}.")
    measured = {part.get("name") for part in best.workload.get("traffic", ())}
    needed = {"parameters"} if job.swaps(PARAM) else set()
    needed |= {"states"} if job.swaps(OPTIMIZER) else set()
    if needed and needed != measured - {"gradients"} and not isinstance(best, JobBest):
        name = best.workload.get("name", "unknown")
        differences.append(
            f"The run measured the `{name}` workload, and this job swaps {' and '.join(sorted(needed))}."
        )
    if best.aio != job.aio and not job.placeholders("aio"):
        differences.append(f"The run's speeds are those of {best.aio}, and this config has {job.aio}.")
    return [Finding("warning", "--best", seen, fix, code="best-mismatch") for seen in differences]


def _offload_is_known(job: Job) -> bool:
    return not any(job.is_unknown(f"{block}.device") for block in (PARAM, OPTIMIZER))


def _not_checked(job: Job, machine: Machine, best: Best | None, *, has_speeds: bool) -> list[str]:
    model = job.model
    blocks = [job.config, *map(job.get, (ZERO, PARAM, OPTIMIZER, "aio"))]
    automatic = [str(key) for block in blocks if isinstance(block, dict) for key in block if block[key] == "auto"]
    unknown = [f"{key} ({job.get(key)})" for block in READ_KEYS for key in job.placeholders(block)]
    assumed = "; the estimates assume stage 3 and DeepSpeed's defaults for them"
    if not model or not _offload_is_known(job):
        assumed = ""
    script = "RAM for data" + ", or without zero.Init" * (job.stage == 3)
    speeds = "--best with both speeds, or --drive-speed"
    missing = [flag for flag, given in (("--model", model), (speeds, best or has_speeds)) if not given]
    may_not_last = best and best.may_be_a_burst and not has_speeds
    is_without_activations = not (machine.on_gpu or job.known_tokens or job.profiled)
    unestimated = " and ".join(job.unestimated_keys)
    items = [
        ("memory, swap space and I/O: what is offloaded is not known until run time", not _offload_is_known(job)),
        ("buffer sizes, swap space, GPU memory and most of the RAM: give --model", job.swapping and not model),
        ("RAM and GPU memory: give --model", not job.swapping and not model),
        ("whether it fits a GPU: give --gpu-memory", model and not machine.gpu_bytes),
        (f"the memory that {unestimated} takes or saves", model and unestimated),
        ("the model's real shapes: a typical decoder's were assumed", model and not model.exact),
        ("RAM for activations, which are there without a GPU: give --tokens", model and is_without_activations),
        (f"{script}: `nvmebench profile` measures the real job", model and not model.observed),
        (f"I/O time and wear: give {', and '.join(missing)}", job.swapping and missing),
        ("I/O time and wear: the speeds of --best may not last", job.swapping and may_not_last),
        (f"values that the launcher fills in: {', '.join(automatic)}", automatic),
        (f"values that are filled in later: {', '.join(unknown)}{assumed}", unknown),
        ("the keys under zero_optimization: DeepSpeed is not installed here", not accepted_keys(ZERO)),
        ("the drives and limits of the machine that the flags describe: check again there", machine.is_elsewhere),
        ("other nodes, and the arguments of the optimizer and the scheduler", True),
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
        ("the memory of some features is not estimated", job.model and job.unestimated_keys),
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
    opened = None if isinstance(config, Mapping) else open_config(config, fills_variables=True)
    text = _editor(opened, fix=fix) if opened else DictEditor(config_in_dict(config))
    measured = read_recommendation(best, for_speeds=True).best if best else None
    before = Job(plain_copy(text.data), target_version(), opened.launch if opened else ANY_LAUNCH)
    before, inferred = describe_job(
        before, options.model, options.job_flags, training=options.training, ranks=options.ranks, nodes=options.nodes
    )
    observed = before.model.observed if before.model else None
    machine = Machine.here(
        ram_bytes=options.ram,
        gpu_bytes=options.gpu_memory,
        on_gpu=observed.on_gpu if observed and not options.gpu_memory else None,
        drive_bytes=options.drive_size,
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
    tuned_env = measured.env if isinstance(measured, JobBest) else {}
    limit_bytes = options.ram or int(tuned_env.get(RAM, 0)) or None
    before = replace(gate.planned(before), ram_limit_bytes=limit_bytes)
    before = before.with_data(tokens=options.tokens, loader_workers=options.loader_workers)
    if fix and (risk := gate.risk(before)):
        raise NvmebenchError(f"--stock {risk} The config is unchanged. Give --fresh if there is none to resume.")

    def is_wanted(finding: Finding) -> bool:
        return finding.code not in ignore and not (opened and opened.overwrites_variable(finding.repair))

    if fix:
        repaired = repair(before, machine, is_wanted, text=text, gate=gate)
    else:
        repaired = Repaired(before, [], job_findings(before, machine, text=text, gate=gate))
    job, speeds = repaired.job, Speeds.of(options.drive_speed, measured)
    estimates = summarize(Estimate(job, machine), speeds) if job.model and _offload_is_known(job) else None
    estimates, of_wear = with_drive_life(estimates, job, machine, measured) if estimates else (None, [])
    line = run_line(best if tuned_env else None, ram_bytes=options.ram if estimates and estimates.launches else None)
    found = [
        *(checkpoint_findings(job, line) if gate.trains or job.requires_run else ()),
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
        _not_checked(job, machine, measured, has_speeds=bool(options.drive_speed)),
        estimates,
        repaired.fixed,
        edit,
        job.nodes,
        text.data if fix and not opened else None,
        _doubts(job, findings, ignored),
        ignored,
        options.strict,
        job.requires_run,
        compare_placements(job, machine, speeds) if estimates and options.describes_hardware else None,
    )


check_config = with_keywords("check_config", check, CheckOptions, "config")
