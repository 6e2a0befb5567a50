"""`apply`: write a result into a config file, or into a copy of a dict."""

import json
import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nvmebench.advice.tuning import Request, as_warnings, tune
from nvmebench.arguments import StrPath, argument, optional, parse_flag, parse_input, parse_path
from nvmebench.config.diff import unified_diff
from nvmebench.config.document import AT_RUN_TIME
from nvmebench.config.editor import Editor
from nvmebench.config.placeholders import PossiblePlaceholder
from nvmebench.config.saving import Edit, save_edit, save_text
from nvmebench.config.values import DictEditor, plain_copy
from nvmebench.errors import InputError
from nvmebench.files import STDIN
from nvmebench.findings import Finding
from nvmebench.runs.best import JobBest, Tuning
from nvmebench.runs.recommendation import Recommendation, read_recommendation, recommendation_in
from nvmebench.settings import Setting
from nvmebench.shell import command_line, export_line, launch_lines
from nvmebench.zero.job import Job
from nvmebench.zero.sources.found import Options
from nvmebench.zero.sources.locate import Config, config_in_dict, open_config
from nvmebench.zero.unknowns import READ_KEYS

_STDOUT = Path("-")
_NEW_FILE = "ds_config.json"


@dataclass(frozen=True, repr=False)
class ApplyResult:
    aio: Setting
    edit: Edit
    findings: list[Finding]
    # Shell lines that the job's environment needs for the gain in best.json's `env`.
    exports: list[str]
    # What to change in a launcher's settings, so that it reads the JSON file that was written.
    steps: list[str] = field(default_factory=list)
    # The edited text, where it goes to no file: the config came from standard input, or the output is `-`.
    text: str | None = None

    def __repr__(self) -> str:
        edit = self.edit
        outcome = f"Wrote {edit.path}." if edit.written else f"{edit.path} was not written."
        findings = (f"{finding.severity}: {finding.key}: {finding}" for finding in self.findings)
        return "\n".join(filter(None, [edit.diff, *findings, f"{outcome} aio: {self.aio}", *self.steps, *self.exports]))


def _refuse_unknown_values(job: Job, path: Path) -> None:
    """Beyond the keys that are read here, a string that only looks like a placeholder is likely to be text."""
    unknown = [
        keys
        for keys in job.placeholders()
        if keys[0] in READ_KEYS or not isinstance(job.get(*keys), PossiblePlaceholder)
    ]
    if unknown:
        found = ", ".join(f"{'.'.join(keys)} is {job.get(*keys)}" for keys in unknown)
        remedy = "Give --nvme-path. " if all(keys[-1] == "nvme_path" for keys in unknown) else ""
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


def _apply(
    opened: Config, recommended: Recommendation, request: Request, name: StrPath, output: Path | None
) -> tuple[Job, Tuning, str, list[Finding], bool]:
    """(the job afterwards, its tuning, the new text, findings, whether that text is the config alone as JSON)"""
    content = opened.content
    before = Job(opened.data, request.version, opened.launch.element_bytes)
    if isinstance(content, Options):
        editor = DictEditor(content.meant)
    elif opened.is_script and output and output.suffix == ".json":
        editor = DictEditor(content.data)
    else:
        editor = Editor(content.document, content.prefix)
    tuning, findings = tune(editor, before, recommended, request, name)
    job = Job(editor.data, request.version)
    if isinstance(editor, Editor):
        return job, tuning, opened.with_edit(editor), [*opened.notes(editor.data), *findings], False
    _refuse_unknown_values(job, opened.file.path)
    return job, tuning, json.dumps(editor.data, indent=2) + "\n", [*opened.launch.rules(editor.data), *findings], True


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
) -> ApplyResult:
    """Edit `config` in place, keeping a backup, or write the edited text to `output`."""
    if isinstance(config, Mapping):
        raise InputError("apply_settings edits files. For a dict, call `nvmebench.tuned_config(config, best)`.")
    best, config = argument("BEST", best, parse_input), argument("CONFIG", config, parse_input)
    output, dry_run = optional("--output", output, parse_path), argument("--dry-run", dry_run, parse_flag)
    request = Request.parse(offload, nvme_path, keep_layout, force, deepspeed_version, fresh)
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
    job, tuning, text, findings, is_new = _apply(opened, recommended, request, name, output)
    printed = output == _STDOUT or (opened.file.path is STDIN and output is None)
    if printed:
        edit = Edit(_STDOUT, unified_diff("" if is_new else opened.file.text, text, str(opened.file.path), "-"))
    elif is_new and output:
        edit = save_text(output, text, dry_run=dry_run)
    else:
        edit = save_edit(opened.file, text, output=output, dry_run=dry_run)
    exports = launch_lines(tuning.env, tuning.cpus)
    return ApplyResult(job.aio, edit, as_warnings(findings), exports, steps, text if printed and not dry_run else None)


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
) -> dict[str, Any]:
    """A new dict: `config` with the result `best` in it, under the same guards as `apply`.

    Either may be a dict or a file. No file is written. What `apply` would warn of is raised as a `UserWarning`.
    """
    request = Request.parse(offload, nvme_path, keep_layout, force, deepspeed_version, fresh)
    path = None if isinstance(config, Mapping) else argument("CONFIG", config, parse_path)
    opened = open_config(path) if path else None
    data = opened.data if opened else config_in_dict(config)
    if isinstance(best, Mapping):
        recommended = recommendation_in(plain_copy(best), "BEST")
    else:
        recommended = read_recommendation(argument("BEST", best, parse_path))
    editor = DictEditor(opened.content.meant if opened and isinstance(opened.content, Options) else data)
    tuning, findings = tune(editor, Job(data, request.version), recommended, request, path or "CONFIG")
    if path:
        _refuse_unknown_values(Job(editor.data, request.version), path)
    for name, value in tuning.env.items():
        if value not in os.environ.get(name, ""):
            seen = f"A part of the measured gain needs {name}, which is read as a process starts."
            findings.append(
                Finding(
                    "warning",
                    "env",
                    seen,
                    f"Before you launch the job, run: {export_line(name, value)}",
                    code="needs-environment",
                )
            )
    if tuning.cpus and set(map(str, os.sched_getaffinity(0))) - set(tuning.cpus.split(",")):
        seen, fix = "A part of the measured gain needs the CPUs beside the drive.", launch_lines({}, tuning.cpus)[0]
        findings.append(
            Finding("warning", "cpus", seen, f"Before you launch the job, run: {fix}", code="needs-environment")
        )
    for finding in as_warnings(findings):
        if finding.severity == "warning":
            warnings.warn(f"nvmebench: {finding.key}: {finding}", stacklevel=2)
    return editor.data
