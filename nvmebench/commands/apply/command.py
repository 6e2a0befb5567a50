"""`apply`: write a result into a config file, or into a copy of a dict."""

import json
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nvmebench.aio_setting import Setting
from nvmebench.commands.apply.writing import Applied, write_result
from nvmebench.commands.best import JobBest
from nvmebench.commands.options import ApplyOptions, TunedConfigOptions, WritingOptions
from nvmebench.commands.recommendation import Recommendation, read_recommendation, recommendation_in
from nvmebench.config.document import AT_RUN_TIME
from nvmebench.config.editor import DictEditor, Editor, plain_copy
from nvmebench.config.keys import key_path, name_of
from nvmebench.config.launchers.found import Launch, LauncherOptions
from nvmebench.config.launchers.locate import Config, config_in_dict, open_config
from nvmebench.config.placeholders import PossiblePlaceholder
from nvmebench.config.saving import Edit, save_edit, save_text, unified_diff
from nvmebench.errors import InputError
from nvmebench.files import STDIN
from nvmebench.findings import Finding
from nvmebench.flags import with_keywords
from nvmebench.in_scripts import is_enabled
from nvmebench.observer import Observer
from nvmebench.shell import command_line, launch_lines, run_line
from nvmebench.zero.aio import target_version
from nvmebench.zero.checkpoints import checkpoint_findings
from nvmebench.zero.job import Job
from nvmebench.zero.keys import READ_KEYS

_STDOUT = Path("-")
_NEW_FILE = "ds_config.json"


@dataclass(frozen=True, repr=False)
class ApplyResult:
    aio: Setting
    edit: Edit
    findings: list[Finding]
    # Shell lines that give a job the `env` and `cpus` of BEST without `nvmebench run --best`.
    exports: list[str]
    # What to change in a launcher's settings, so that it reads the JSON file that was written.
    steps: list[str] = field(default_factory=list)
    # The edited text, where it goes to no file: the config came from standard input, or the output is `-`.
    text: str | None = None
    # Whether the edited config starts only under `nvmebench run`.
    requires_run: bool = False
    # How to launch the job for the whole gain, unless a finding has said so.
    launch: list[str] = field(default_factory=list)
    # A sentence on what the edit gains, and the command to run next.
    gain: str = ""
    next_command: str = ""

    def __repr__(self) -> str:
        edit = self.edit
        outcome = f"Wrote {edit.path}." if edit.written else f"{edit.path} was not written."
        findings = (f"{finding.severity}: {finding.key}: {finding}" for finding in self.findings)
        return "\n".join(
            filter(None, [edit.diff, *findings, f"{outcome} aio: {self.aio}", self.gain, *self.steps, *self.launch])
        )


def _refuse_unknown_values(job: Job, path: Path) -> None:
    """Beyond the keys that are read here, a string that only looks like a placeholder is likely to be text."""
    unknown = [
        key
        for key in job.placeholders()
        if key_path(key)[0] in READ_KEYS or not isinstance(job.get(key), PossiblePlaceholder)
    ]
    if unknown:
        found = ", ".join(f"{key} is {job.get(key)}" for key in unknown)
        remedy = "Give --nvme-path. " if all(name_of(key) == "nvme_path" for key in unknown) else ""
        raise InputError(
            f"In {path}, {found}, which is known only at run time, so the config cannot be written out. {remedy}"
            f"{'Or build' if remedy else 'Build'} it as a dict in your code. {AT_RUN_TIME}"
        )


def _refuse_in_place(
    opened: Config, options: LauncherOptions, best: Path, config: Path, output: Path | None, *, may_offload: bool
) -> None:
    path = opened.file.path
    if output is None or any(os.path.realpath(output) == os.path.realpath(each) for each in (path, *opened.named_by)):
        inputs = ("-" if each is STDIN else each for each in (best, config))
        job = Job(options.meant, None)
        offload = ("--offload", "optimizer,param") if may_offload and job.stage == 3 and not job.swapping else ()
        command = command_line("nvmebench", "apply", *inputs, *offload, "--output", _NEW_FILE)
        steps = "".join(f"\n  {step}" for step in options.steps(_NEW_FILE))
        raise InputError(
            f"{path} {options.why}. It is unchanged. Write a complete DeepSpeed config with:\n  {command}\n"
            f"Then change these lines:{steps}"
        )


def _findings_and_launch(applied: Applied, best: Path | None) -> tuple[list[Finding], list[str]]:
    """The findings, those about checkpoints first, and the launch lines that the whole gain still needs."""
    job, gate = applied.job, applied.gate
    exports = launch_lines(applied.change.env, applied.change.cpus)
    is_from_best = bool(exports and best)
    line = run_line(best if is_from_best else None)
    first = checkpoint_findings(job, line) if gate.trains or job.requires_run else []
    if is_from_best and not gate.stock:
        exports = [] if first else [line]
    # What is still wrong with the config does not make the edit a failure.
    others = (replace(each, severity="warning") if each.severity == "error" else each for each in applied.findings)
    return [*first, *others], exports


def _next_command(applied: Applied, recommended: Recommendation, best: Path | None) -> str:
    """After the drive comes the whole job, and after that, training."""
    if not isinstance(recommended.best, JobBest):
        stock = ("--stock",) if applied.gate.stock else ()
        return command_line("nvmebench", "optimize", *(("--best", best) if best else ()), *stock, "--", "COMMAND")
    has_environment = bool(applied.change.env or applied.change.cpus)
    return "" if applied.gate.stock else run_line(best if has_environment else None)


def _job_of(opened: Config, options: WritingOptions) -> Job:
    return Job(
        opened.data, target_version(options.deepspeed_version), Launch(element_bytes=opened.launch.element_bytes)
    )


def _editor_for(opened: Config, *, config_alone: bool) -> DictEditor:
    """A launcher's own options cannot be edited, so they always become a config of its own."""
    content = opened.content
    if isinstance(content, LauncherOptions):
        return DictEditor(content.meant)
    return DictEditor(content.data) if config_alone else Editor(content.document, content.prefix)


def apply(options: ApplyOptions, observer: Observer) -> ApplyResult:
    """Edit `config` in place, keeping a backup, or write the edited text to `output`."""
    best, config, output, dry_run = options.best, options.config, options.output, options.dry_run
    if best is STDIN and config is STDIN:
        raise InputError("BEST and CONFIG cannot both be standard input. Give one of them as a file.")
    recommended, opened = read_recommendation(best), open_config(config)
    steps = []
    if isinstance(opened.content, LauncherOptions):
        _refuse_in_place(
            opened, opened.content, best, config, output, may_offload=not isinstance(recommended.best, JobBest)
        )
        steps = opened.content.steps(_NEW_FILE if output == _STDOUT else str(output))
    editor = _editor_for(opened, config_alone=bool(opened.is_script and output and output.suffix == ".json"))
    name = "CONFIG" if config is STDIN else config
    applied = write_result(editor, _job_of(opened, options), recommended, options, name)
    job, is_new = applied.job, not isinstance(editor, Editor)
    if isinstance(editor, Editor):
        text, notes = opened.with_edit(editor), opened.notes(editor.data)
    else:
        _refuse_unknown_values(job, opened.file.path)
        text, notes = json.dumps(editor.data, indent=2) + "\n", list(opened.launch.rules(editor.data))
    printed = output == _STDOUT or (opened.file.path is STDIN and output is None)
    if printed:
        edit = Edit(_STDOUT, unified_diff("" if is_new else opened.file.text, text, str(opened.file.path), "-"))
    elif is_new and output:
        edit = save_text(output, text, dry_run=dry_run)
    else:
        edit = save_edit(opened.file, text, output=output, dry_run=dry_run)
    applied = replace(applied, findings=[*notes, *applied.findings])
    findings, launch = _findings_and_launch(applied, None if best is STDIN else best)
    exports, shown = launch_lines(applied.change.env, applied.change.cpus), text if printed and not dry_run else None
    following = _next_command(applied, recommended, None if best is STDIN else best)
    return ApplyResult(
        job.aio, edit, findings, exports, steps, shown, job.requires_run, launch, applied.gain, following
    )


def _tuned_config(options: TunedConfigOptions, observer: Observer) -> dict[str, Any]:
    """A new dict: `config` with the result `best` in it, under the same guards as `apply`.

    Either may be a dict or a file. No file is written. What `apply` would warn of is raised as a `UserWarning`.
    """
    config, best = options.config, options.best
    path = None if isinstance(config, Mapping) else config
    opened = open_config(path) if path else None
    before = (
        _job_of(opened, options) if opened else Job(config_in_dict(config), target_version(options.deepspeed_version))
    )
    best_path = None if isinstance(best, Mapping) else best
    recommended = read_recommendation(best_path) if best_path else recommendation_in(plain_copy(best), "BEST")
    editor = _editor_for(opened, config_alone=True) if opened else DictEditor(before.config)
    applied = write_result(editor, before, recommended, options, path or "CONFIG")
    if path:
        _refuse_unknown_values(applied.job, path)
    # A process that has the repairs has nothing to be told of checkpoints.
    gate, change = replace(applied.gate, trains=applied.gate.trains and not is_enabled()), applied.change
    findings, launch = _findings_and_launch(replace(applied, gate=gate), best_path)
    missing = [name for name, value in change.env.items() if value not in os.environ.get(name, "")]
    if change.cpus and set(map(str, os.sched_getaffinity(0))) - set(change.cpus.split(",")):
        missing.append("the CPUs on the drive's NUMA node")
    if missing:
        seen = f"A part of the measured gain needs {' and '.join(missing)}, which a process gets as it starts."
        fix = f"To launch the job, run: {'; '.join(launch or [run_line(best_path)])}"
        findings.append(Finding("warning", "env", seen, fix, code="needs-environment"))
    for finding in findings:
        if finding.severity == "warning":
            warnings.warn(f"nvmebench: {finding.key}: {finding}", stacklevel=3)
    return editor.data


apply_settings = with_keywords("apply_settings", apply, ApplyOptions, "best", "config")
tuned_config = with_keywords("tuned_config", _tuned_config, TunedConfigOptions, "config", "best")
