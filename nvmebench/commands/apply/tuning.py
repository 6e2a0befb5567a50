"""Putting a result into a config without making the job worse: the part that `apply` and `tuned_config` share."""

import difflib
import json
import os
import socket
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.version import Version

from nvmebench.arguments import StrPath, argument, optional, parse_flag, parse_name, parse_path, parse_words
from nvmebench.change import Change
from nvmebench.commands.apply.choice import Situation, choose_values, usable_env
from nvmebench.commands.apply.job_changes import choose_changes
from nvmebench.commands.recommendation import Recommendation
from nvmebench.config.document import AT_RUN_TIME
from nvmebench.config.editor import DictEditor
from nvmebench.config.keys import key_path, make_changes
from nvmebench.config.placeholders import AssignedLater, Placeholder
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.findings import Finding
from nvmebench.host.drives import describe_drive
from nvmebench.runs.best import UNLIKE_A_JOB, Best, JobBest
from nvmebench.settings import DEFAULTS, Setting
from nvmebench.shell import command_line
from nvmebench.units import format_size
from nvmebench.zero.aio import NESTED, OLD_THREADS, THREADS, aio_changes, own_values, target_version, threads_key
from nvmebench.zero.checks import job_findings
from nvmebench.zero.gate import Gate
from nvmebench.zero.job import Job, is_unresolved
from nvmebench.zero.keys import LEGACY_KEYS, OPTIMIZER, PARAM, STAGE, ZERO
from nvmebench.zero.paths import misread_path

_PARTS = {"optimizer": OPTIMIZER, "param": PARAM}


@dataclass(frozen=True)
class Request:
    offload: tuple[str, ...]
    nvme_path: Path | None
    keep_layout: bool
    force: bool
    version: Version | None
    fresh: bool
    stock: bool = False

    @staticmethod
    def parse(
        offload: Collection[str],
        nvme_path: StrPath | None,
        keep_layout: bool,
        force: bool,
        version: str | None,
        fresh: bool,
        stock: bool,
    ) -> "Request":
        request = Request(
            argument("--offload", offload, parse_words),
            optional("--nvme-path", nvme_path, parse_path),
            argument("--keep-layout", keep_layout, parse_flag),
            argument("--force", force, parse_flag),
            target_version(optional("--deepspeed-version", version, parse_name)),
            argument("--fresh", fresh, parse_flag),
            argument("--stock", stock, parse_flag),
        )
        if request.fresh and request.keep_layout:
            raise InputError("--keep-layout is for resuming a checkpoint, and --fresh says there is none. Give one.")
        if request.force and request.keep_layout:
            raise InputError("--force writes BEST's values and --keep-layout may write others. Give one of them.")
        if unknown := set(request.offload) - set(_PARTS):
            raise InputError(f"--offload does not know {min(unknown)!r}. Give optimizer, param or optimizer,param.")
        return request


def _turn_on(editor: DictEditor, job: Job, parts: Collection[str]) -> list[Finding]:
    if parts and job.stage != 3:
        raise InputError(
            f"--offload needs ZeRO stage 3, and this config has stage {job.stage}, which never swaps to NVMe. "
            "It is unchanged. Set zero_optimization.stage to 3 first."
        )
    if parts and not isinstance(job.get(ZERO), dict):
        raise InputError(
            f"--offload cannot edit {ZERO}, which is {job.get(ZERO)}. The config is unchanged. {AT_RUN_TIME}"
        )
    for part in parts:
        make_changes(editor, {f"{_PARTS[part]}.device": "nvme", LEGACY_KEYS[_PARTS[part]]: None})
    if parts and job.is_unknown(STAGE):
        seen = f"The stage is {job.get(STAGE)}, and only stage 3 swaps to NVMe."
        return [Finding("warning", STAGE, seen, "See that it is filled in with 3.", code="stage-unknown")]
    return []


def _refuse_placeholders(job: Job, paths: list[str], values: Mapping[str, object], request: Request) -> None:
    """What a placeholder stands for is unknown here, so overwriting it could make the job worse."""
    for block in (_PARTS[part] for part in request.offload):
        paths += [path for path in job.placeholders(block) if path in (block, f"{block}.device")]
    found = ", ".join(f"{path} is {job.get(path)}" for path in paths)
    if any(isinstance(job.get(path), AssignedLater) for path in paths):
        raise InputError(f"{found}, at run time, which would undo an edit. The config is unchanged. {AT_RUN_TIME}")
    if found and not request.force:
        caution = ""
        if job.may_swap(OPTIMIZER):
            caution = " Another block size or parallelism can spoil a resume from an existing checkpoint."
        raise NvmebenchError(
            f"{found}, which is filled in from elsewhere. The config is unchanged. "
            f"Set {json.dumps(values)} where that is defined, or overwrite it with --force.{caution}"
        )


def _on_measured_drive(path: str, best: Best) -> bool:
    if not best.nvme_path or is_unresolved(path) or "\0" in path or misread_path(path):
        return True
    if best.host == socket.gethostname() or (best.host is None and os.path.exists(best.nvme_path)):
        return describe_drive(Path(path)).fs_id == (best.fs_id or describe_drive(Path(best.nvme_path)).fs_id)
    return Path(path).is_relative_to(best.nvme_path)  # Measured on another machine: only the names can be compared.


def _set_paths(editor: DictEditor, job: Job, asked: Path | None, best: Best | None) -> list[Finding]:
    findings = []
    blocks = [block for block in (PARAM, OPTIMIZER) if job.asks_for_nvme(block)]
    if asked:
        hidden = [block for block in (PARAM, OPTIMIZER) if job.is_unknown(f"{block}.device")]
        if not all(isinstance(job.get(block), dict) for block in hidden):
            raise InputError(
                f"--nvme-path cannot edit an offload block that is filled in from elsewhere. The config is "
                f"unchanged. {AT_RUN_TIME}"
            )
        blocks += hidden
    if asked and not blocks:
        findings.append(
            Finding(
                "warning",
                "--nvme-path",
                "Nothing is on NVMe, so no path was set.",
                "Add --offload.",
                code="path-unused",
            )
        )
    for block in blocks:
        path = job.nvme_path(block)
        misspelled = set(difflib.get_close_matches("nvme_path", map(str, job.get(block)), cutoff=0.85)) - {"nvme_path"}
        absent = not path and not misspelled and not misread_path(job.get(f"{block}.nvme_path"))
        new = os.path.abspath(asked) if asked else best.nvme_path if best and absent else None
        if new:
            make_changes(editor, {f"{block}.nvme_path": (path := new)})
        if path and best and not _on_measured_drive(path, best):
            seen = f"{path} is not on the drive that was measured ({best.nvme_path}), so the result may not hold."
            findings.append(
                Finding(
                    "warning", "nvme_path", seen, "Change it with --nvme-path, or sweep that drive.", code="other-drive"
                )
            )
    return list(dict.fromkeys(findings))


def _without_defaults(values: Mapping[str, Any], own: Mapping[str, Any], written: Any) -> dict[str, Any]:
    """Those that say something: a default need not be spelled out, unless it replaces another value."""
    defaults, present = DEFAULTS.as_dict(), written if isinstance(written, dict) else {}
    return {
        key: value
        for key, value in values.items()
        if key in present or not value == defaults[key] == own.get(key, value)
    }


def _settling_command(job: Job, best: Best | None, config: StrPath) -> str:
    paths = (job.nvme_path(OPTIMIZER), job.nvme_path(PARAM), best and best.nvme_path)
    directory = next((path for path in paths if path and not is_unresolved(path) and not misread_path(path)), "DIR")
    return command_line("nvmebench", "sweep", Path(directory), "--config", config)


def _pass_gate(gate: Gate, after: Job, *, force: bool) -> list[Finding]:
    risk = gate.risk(after)
    if risk and not force:
        raise NvmebenchError(f"The edit {risk} The config is unchanged. Give --fresh if the job starts afresh.")
    fix = "Start afresh, or resume with the backup."
    return [Finding("warning", "layout", f"The edit {risk}", fix, code="layout-changes")] if risk else []


def _write_setting(
    editor: DictEditor, gate: Gate, recommended: Recommendation, request: Request, name: StrPath
) -> list[Finding]:
    job, best = replace(gate.before, config=editor.data), recommended.best
    own, settling_command = own_values(editor.data, request.version), _settling_command(job, best, name)
    _refuse_placeholders(job, [*job.placeholders("aio"), *job.placeholders(NESTED)], recommended.values, request)
    findings = _turn_on(editor, job, request.offload)

    def risk(setting: Setting) -> str | None:
        now = replace(job, config=editor.data)
        return gate.risk(now.changed(aio_changes(now.config, setting.as_dict(), request.version)))

    if not request.force:  # No other `aio` values can make up for what --offload or --stock puts at risk.
        _pass_gate(gate, replace(job, config=editor.data).changed({"aio": gate.before.get("aio")}), force=False)
    situation = Situation(own, gate.before.aio, risk, settling_command)
    values, said = choose_values(recommended, situation, force=request.force, keep_layout=request.keep_layout)
    if best and best.verdict == "no-gain" and not request.force:
        values = _without_defaults(values, own, job.get("aio"))
    make_changes(editor, aio_changes(editor.data, values, request.version))
    return findings + said


def _write_changes(editor: DictEditor, job: Job, changes: Mapping[str, Any], request: Request) -> list[Finding]:
    if request.offload:
        raise InputError("BEST comes from `optimize`, which has chosen what to offload. Leave out --offload.")
    if threads_key(request.version) == OLD_THREADS and f"aio.{THREADS}" in changes:
        changes = {**changes, f"aio.{OLD_THREADS}": changes[f"aio.{THREADS}"]}
    paths = [".".join(path[:length]) for path in map(key_path, changes) for length in range(1, len(path) + 1)]
    hidden: list[str] = [path for path in dict.fromkeys(paths) if isinstance(job.get(path), Placeholder)]
    if blocks := [path for path in hidden if path not in changes]:
        raise InputError(f"{blocks[0]} is filled in from elsewhere. The config is unchanged. {AT_RUN_TIME}")
    _refuse_placeholders(job, hidden, changes, request)
    make_changes(editor, changes)
    return []


def _gate(before: Job, best: Best | None, request: Request) -> Gate:
    if isinstance(best, JobBest):
        return Gate(before, best.trains, best.has_frozen, request.fresh, request.stock or best.stock)
    trains = before.shows_training or "optimizer" in request.offload or None
    return Gate(before, trains, True, request.fresh, request.stock)


def tune(
    editor: DictEditor, before: Job, recommended: Recommendation, request: Request, name: StrPath
) -> tuple[Change, Gate, list[Finding]]:
    """`before` is the job as it runs today, and `name` how a command would be given its config.

    The tuning says what the job needs beyond the config.
    """
    job, best = replace(before, config=editor.data), recommended.best
    gate, objection = _gate(before, best, request), recommended.objection
    if objection and not request.force:
        raise NvmebenchError(f"BEST recommends nothing, so the config is unchanged. {objection}")
    if isinstance(best, JobBest):
        best, findings = choose_changes(best, gate, force=request.force)
        tuning, findings = best.tuning, findings + _write_changes(editor, job, best.changes, request)
    else:
        env, of_env = usable_env(best, before)
        tuning, findings = Change(env=env), _write_setting(editor, gate, recommended, request, name) + of_env
    findings += [objection] if objection else []
    findings += _set_paths(editor, job, request.nvme_path, best)
    job = replace(before, config=editor.data)
    findings += _pass_gate(gate, job, force=request.force)
    make_changes(editor, gate.mark_changes(job))
    if job.aio.use_gds and job.swaps(PARAM):
        findings += [UNLIKE_A_JOB] if best and best.gds and not best.gds.like_a_job else []
        seen = f"With use_gds, the parameter buffers take {format_size(job.param_pool_bytes)} of each GPU's memory."
        findings.append(
            Finding(
                "note",
                "aio.use_gds",
                seen,
                "Lower buffer_size or buffer_count if that is too much.",
                code="gds-gpu-memory",
            )
        )
    for finding in job_findings(job, text=editor):
        if isinstance(best, JobBest) and finding.code == "no-nvme-offload":
            continue  # `optimize` measured the job to be best without it.
        fix = f"{finding.fix} `nvmebench check --fix` does that." if finding.repair else finding.fix
        findings.append(replace(finding, fix=fix))
    return tuning, gate, findings


def as_warnings(findings: Collection[Finding]) -> list[Finding]:
    """What is still wrong with the config does not make the edit a failure."""
    return [replace(finding, severity="warning") if finding.severity == "error" else finding for finding in findings]
