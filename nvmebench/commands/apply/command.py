"""`apply`: write a result into a config file, or into a copy of a dict."""

import json
import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nvmebench.arguments import StrPath, argument, optional, parse_flag, parse_input, parse_path
from nvmebench.change import Change
from nvmebench.commands.apply.tuning import Request, as_warnings, tune
from nvmebench.commands.recommendation import Recommendation, read_recommendation, recommendation_in
from nvmebench.config.document import AT_RUN_TIME
from nvmebench.config.editor import DictEditor, Editor, plain_copy
from nvmebench.config.keys import key_path, name_of
from nvmebench.config.launchers.found import Launch, Options
from nvmebench.config.launchers.locate import Config, config_in_dict, open_config
from nvmebench.config.placeholders import PossiblePlaceholder
from nvmebench.config.saving import Edit, save_edit, save_text, unified_diff
from nvmebench.errors import InputError
from nvmebench.files import STDIN
from nvmebench.findings import Finding
from nvmebench.in_scripts import is_enabled
from nvmebench.runs.best import JobBest
from nvmebench.settings import Setting
from nvmebench.shell import command_line, launch_lines, run_line
from nvmebench.zero.checkpoints import checkpoint_findings
from nvmebench.zero.gate import Gate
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

    def __repr__(self) -> str:
        edit = self.edit
        outcome = f"Wrote {edit.path}." if edit.written else f"{edit.path} was not written."
        findings = (f"{finding.severity}: {finding.key}: {finding}" for finding in self.findings)
        return "\n".join(filter(None, [edit.diff, *findings, f"{outcome} aio: {self.aio}", *self.steps, *self.launch]))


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
    opened: Config, options: Options, best: Path, config: Path, output: Path | None, *, may_offload: bool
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


def _with_launch(
    findings: list[Finding], job: Job, tuning: Change, gate: Gate, best: Path | None
) -> tuple[list[Finding], list[str]]:
    """The findings with what there is to say of checkpoints first, and the lines that the whole gain still needs."""
    exports = launch_lines(tuning.env, tuning.cpus)
    is_from_best = bool(exports and best)
    line = run_line(best if is_from_best else None)
    first = checkpoint_findings(job, line) if gate.trains or job.requires_run else []
    if is_from_best and not gate.stock:
        exports = [] if first else [line]
    return [*first, *as_warnings(findings)], exports


def _apply(
    opened: Config, recommended: Recommendation, request: Request, name: StrPath, output: Path | None
) -> tuple[Job, Change, Gate, str, list[Finding], bool]:
    """(the job afterwards, its tuning, its gate, the new text, findings, whether that text is the config alone)"""
    content = opened.content
    before = Job(opened.data, request.version, Launch(element_bytes=opened.launch.element_bytes))
    if isinstance(content, Options):
        editor = DictEditor(content.meant)
    elif opened.is_script and output and output.suffix == ".json":
        editor = DictEditor(content.data)
    else:
        editor = Editor(content.document, content.prefix)
    tuning, gate, findings = tune(editor, before, recommended, request, name)
    job = Job(editor.data, request.version)
    if isinstance(editor, Editor):
        return job, tuning, gate, opened.with_edit(editor), [*opened.notes(editor.data), *findings], False
    _refuse_unknown_values(job, opened.file.path)
    text = json.dumps(editor.data, indent=2) + "\n"
    return job, tuning, gate, text, [*opened.launch.rules(editor.data), *findings], True


def apply_settings(
    best: StrPath,
    config: StrPath,
    *,
    dry_run: bool = False,
    output: StrPath | None = None,
    offload: Collection[str] = (),
    nvme_path: StrPath | None = None,
    keep_layout: bool = False,
    force: bool = False,
    deepspeed_version: str | None = None,
    fresh: bool = False,
    stock: bool = False,
) -> ApplyResult:
    """Edit `config` in place, keeping a backup, or write the edited text to `output`."""
    if isinstance(config, Mapping):
        raise InputError("apply_settings edits files. For a dict, call `nvmebench.tuned_config(config, best)`.")
    best, config = argument("BEST", best, parse_input), argument("CONFIG", config, parse_input)
    output, dry_run = optional("--output", output, parse_path), argument("--dry-run", dry_run, parse_flag)
    request = Request.parse(offload, nvme_path, keep_layout, force, deepspeed_version, fresh, stock)
    if best is STDIN and config is STDIN:
        raise InputError("BEST and CONFIG cannot both be standard input. Give one of them as a file.")
    recommended, opened = read_recommendation(best), open_config(config)
    steps = []
    if isinstance(opened.content, Options):
        _refuse_in_place(
            opened, opened.content, best, config, output, may_offload=not isinstance(recommended.best, JobBest)
        )
        steps = opened.content.steps(_NEW_FILE if output == _STDOUT else str(output))
    name = "CONFIG" if config is STDIN else config
    job, tuning, gate, text, findings, is_new = _apply(opened, recommended, request, name, output)
    printed = output == _STDOUT or (opened.file.path is STDIN and output is None)
    if printed:
        edit = Edit(_STDOUT, unified_diff("" if is_new else opened.file.text, text, str(opened.file.path), "-"))
    elif is_new and output:
        edit = save_text(output, text, dry_run=dry_run)
    else:
        edit = save_edit(opened.file, text, output=output, dry_run=dry_run)
    findings, launch = _with_launch(findings, job, tuning, gate, None if best is STDIN else best)
    exports, shown = launch_lines(tuning.env, tuning.cpus), text if printed and not dry_run else None
    return ApplyResult(job.aio, edit, findings, exports, steps, shown, job.requires_run, launch)


def tuned_config(
    config: Mapping[str, Any] | StrPath,
    best: StrPath | Mapping[str, Any],
    *,
    offload: Collection[str] = (),
    nvme_path: StrPath | None = None,
    keep_layout: bool = False,
    force: bool = False,
    deepspeed_version: str | None = None,
    fresh: bool = False,
    stock: bool = False,
) -> dict[str, Any]:
    """A new dict: `config` with the result `best` in it, under the same guards as `apply`.

    Either may be a dict or a file. No file is written. What `apply` would warn of is raised as a `UserWarning`.
    """
    request = Request.parse(offload, nvme_path, keep_layout, force, deepspeed_version, fresh, stock)
    path = None if isinstance(config, Mapping) else argument("CONFIG", config, parse_path)
    opened = open_config(path) if path else None
    data = opened.data if opened else config_in_dict(config)
    best_path = None if isinstance(best, Mapping) else argument("BEST", best, parse_path)
    recommended = read_recommendation(best_path) if best_path else recommendation_in(plain_copy(best), "BEST")
    editor = DictEditor(opened.content.meant if opened and isinstance(opened.content, Options) else data)
    tuning, gate, findings = tune(editor, Job(data, request.version), recommended, request, path or "CONFIG")
    job = Job(editor.data, request.version)
    if path:
        _refuse_unknown_values(job, path)
    # A process that has the repairs has nothing to be told of checkpoints.
    gate = replace(gate, trains=gate.trains and not is_enabled())
    findings, launch = _with_launch(findings, job, tuning, gate, best_path)
    missing = [name for name, value in tuning.env.items() if value not in os.environ.get(name, "")]
    if tuning.cpus and set(map(str, os.sched_getaffinity(0))) - set(tuning.cpus.split(",")):
        missing.append("the CPUs beside the drive")
    if missing:
        seen = f"A part of the measured gain needs {' and '.join(missing)}, which a process gets as it starts."
        fix = f"To launch the job, run: {'; '.join(launch or [run_line(best_path)])}"
        findings.append(Finding("warning", "env", seen, fix, code="needs-environment"))
    for finding in findings:
        if finding.severity == "warning":
            warnings.warn(f"nvmebench: {finding.key}: {finding}", stacklevel=2)
    return editor.data
