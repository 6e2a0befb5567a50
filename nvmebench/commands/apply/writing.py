"""Writing a result into a config without making the job worse: the first of its candidates that passes the gate."""

import difflib
import json
import os
import socket
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nvmebench.arguments import StrPath
from nvmebench.change import Change, Changes
from nvmebench.commands.apply.candidates import Candidates, from_optimize, from_sweep
from nvmebench.commands.apply.gain import describe_gain
from nvmebench.commands.best import JobBest
from nvmebench.commands.options import WritingOptions
from nvmebench.commands.recommendation import Recommendation
from nvmebench.config.document import AT_RUN_TIME
from nvmebench.config.editor import DictEditor
from nvmebench.config.keys import key_path, make_changes
from nvmebench.config.placeholders import AssignedLater
from nvmebench.drive.best import UNLIKE_A_JOB, Best
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.findings import Finding, errors_in
from nvmebench.host.drives import describe_drive
from nvmebench.runtime.environment import RAM
from nvmebench.units import format_size
from nvmebench.zero.checks import conflict_findings, job_findings
from nvmebench.zero.gate import Gate
from nvmebench.zero.job import Job, is_unresolved
from nvmebench.zero.keys import LEGACY_KEYS, OPTIMIZER, PARAM, STAGE, ZERO
from nvmebench.zero.paths import misread_path

_PARTS = {"optimizer": OPTIMIZER, "param": PARAM}
_FRESH = "Give --fresh if the job starts afresh."
_BREAKS_KEEP_LAYOUT = "has another swap threshold or parallelism."


@dataclass(frozen=True)
class Applied:
    # With the edited config.
    job: Job
    # The candidate that was written. The job needs its environment and CPUs too.
    change: Change
    gate: Gate
    findings: list[Finding]
    # A sentence on what the edit gains, or nothing.
    gain: str


def _gate(before: Job, best: Best | None, options: WritingOptions) -> Gate:
    if isinstance(best, JobBest):
        return Gate(before, best.trains, best.has_frozen, options.fresh, options.stock or best.stock)
    trains = before.shows_training or "optimizer" in options.offload or None
    return Gate(before, trains, True, options.fresh, options.stock)


def _pass_gate(gate: Gate, after: Job, *, force: bool) -> list[Finding]:
    risk = gate.risk(after)
    if risk and not force:
        raise NvmebenchError(f"The edit {risk} The config is unchanged. {_FRESH}")
    fix = "Start afresh, or resume with the backup."
    return [Finding("warning", "layout", f"The edit {risk}", fix, code="layout-changes")] if risk else []


def _offload_changes(parts: Collection[str]) -> Changes:
    changes: Changes = {}
    for block in (_PARTS[part] for part in parts):
        changes |= {f"{block}.device": "nvme", LEGACY_KEYS[block]: None}
    return changes


def _check_offload(job: Job) -> list[Finding]:
    """Refuses --offload for a config in which it could have no effect."""
    if job.stage != 3:
        raise InputError(
            f"--offload needs ZeRO stage 3, and this config has stage {job.stage}, which never swaps to NVMe. "
            "It is unchanged. Set zero_optimization.stage to 3 first."
        )
    if not isinstance(job.get(ZERO), dict):
        raise InputError(
            f"--offload cannot edit {ZERO}, which is {job.get(ZERO)}. The config is unchanged. {AT_RUN_TIME}"
        )
    if job.is_unknown(STAGE):
        seen = f"The stage is {job.get(STAGE)}, and only stage 3 swaps to NVMe."
        return [Finding("warning", STAGE, seen, "See that it is filled in with 3.", code="stage-unknown")]
    return []


def _refuse_placeholders(job: Job, candidates: Candidates, options: WritingOptions) -> None:
    """What a placeholder stands for is unknown here, so overwriting it could make the job worse."""
    keys = list(candidates.placeholders)
    for block in (_PARTS[part] for part in options.offload):
        keys += [key for key in job.placeholders(block) if key in (block, f"{block}.device")]
    found = ", ".join(f"{key} is {job.get(key)}" for key in keys)
    if any(isinstance(job.get(key), AssignedLater) for key in keys):
        raise InputError(f"{found}, at run time, which would undo an edit. The config is unchanged. {AT_RUN_TIME}")
    if found and not options.force:
        caution = ""
        if job.may_swap(OPTIMIZER):
            caution = " Another block size or parallelism can spoil a resume from an existing checkpoint."
        raise NvmebenchError(
            f"{found}, which is filled in from elsewhere. The config is unchanged. "
            f"Set {json.dumps(candidates.values)} where that is defined, or overwrite it with --force.{caution}"
        )


def _risk(gate: Gate, after: Job, options: WritingOptions) -> str | None:
    """Why the job may not become `after`, as the rest of a sentence about the change."""
    if options.force:
        return None
    layouts = {(job.aio.swap_threshold_bytes, job.aio.intra_op_parallelism) for job in (gate.before, after)}
    return gate.risk(after) or (_BREAKS_KEEP_LAYOUT if options.keep_layout and len(layouts) > 1 else None)


def _choose(candidates: Candidates, risk_of: Callable[[Change], str | None]) -> tuple[Change, list[Finding]]:
    """The first candidate without a risk, and what there is to say about it."""
    risk = risk_of(candidates.ranked[0].change)
    chosen = next((each for each in candidates.ranked if not risk_of(each.change)), None)
    if chosen is None:
        way_out = "Without --keep-layout, it is written." if risk == _BREAKS_KEEP_LAYOUT else _FRESH
        raise NvmebenchError(
            f"{candidates.name} {risk} The config is unchanged. {way_out} BEST has no confirmed alternative that "
            f"avoids this. {candidates.how_to_find_another}"
        )
    findings = list(chosen.findings)
    if substitution := chosen.substitution:
        findings.append(replace(substitution, seen=f"{candidates.name} {risk} {substitution.seen}"))
    return chosen.change, [*findings, *candidates.findings]


def _refuse_unrunnable(after: Job, change: Change) -> None:
    """The new `aio` values may not suit those that the config keeps."""
    if any(key_path(key)[0] == "aio" for key in change.changes) and (fault := after.aio.fault()):
        raise InputError(
            f"DeepSpeed could not run {after.aio}: {fault}. The config is unchanged. Correct the `aio` values in it "
            "that BEST leaves as they are."
        )


def _refuse_new_conflicts(before: Job, after: Job) -> None:
    """What was wrong already is only reported, since the edit does not make it worse."""
    known = {finding.key for finding in errors_in(conflict_findings(before))}
    if new := [finding for finding in errors_in(conflict_findings(after)) if finding.key not in known]:
        reasons = "".join(f"\n  {finding.key}: {finding}" for finding in new)
        raise InputError(f"After the edit, the job would fail. The config is unchanged.{reasons}")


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
        seen = "Nothing is on NVMe, so no path was set."
        findings.append(Finding("warning", "--nvme-path", seen, "Add --offload.", code="path-unused"))
    for block in blocks:
        path = job.nvme_path(block)
        misspelled = set(difflib.get_close_matches("nvme_path", map(str, job.get(block)), cutoff=0.85)) - {"nvme_path"}
        absent = not path and not misspelled and not misread_path(job.get(f"{block}.nvme_path"))
        new = os.path.abspath(asked) if asked else best.nvme_path if best and absent else None
        if new:
            make_changes(editor, {f"{block}.nvme_path": (path := new)})
        if path and best and not _on_measured_drive(path, best):
            seen = f"{path} is not on the drive that was measured ({best.nvme_path}), so the result may not hold."
            fix = "Change it with --nvme-path, or sweep that drive."
            findings.append(Finding("warning", "nvme_path", seen, fix, code="other-drive"))
    return list(dict.fromkeys(findings))


def _findings_afterwards(job: Job, found: Sequence[Finding], best: Best | None) -> Iterator[Finding]:
    if job.aio.use_gds and job.swaps(PARAM):
        if best and best.gds and not best.gds.like_a_job:
            yield UNLIKE_A_JOB
        seen = f"With use_gds, the parameter buffers take {format_size(job.param_pool_bytes)} of each GPU's memory."
        fix = "Lower buffer_size or buffer_count if that is too much."
        yield Finding("note", "aio.use_gds", seen, fix, code="gds-gpu-memory")
    for finding in found:
        if isinstance(best, JobBest) and finding.code == "no-nvme-offload":
            continue  # `optimize` measured the job to be best without it.
        yield replace(finding, fix=f"{finding.fix} `nvmebench check --fix` does that.") if finding.repair else finding


def _faulty_aio_keys(found: Sequence[Finding]) -> set[str]:
    return {finding.key for finding in found if finding.key.startswith("aio.") and finding.severity != "note"}


def write_result(
    editor: DictEditor, before: Job, recommended: Recommendation, options: WritingOptions, config: StrPath
) -> Applied:
    """`before` is the job as it runs today, and `config` is how a command would be given its config."""
    job, best, objection = replace(before, config=editor.data), recommended.best, recommended.objection
    gate, offload = _gate(before, best, options), _offload_changes(options.offload)
    if objection and not options.force:
        raise NvmebenchError(f"BEST recommends nothing, so the config is unchanged. {objection}")
    offloaded, faults = job.changed(offload), _faulty_aio_keys(job_findings(job, text=editor))

    def risk_of(change: Change) -> str | None:
        return _risk(gate, offloaded.changed(change.changes), options)

    if not isinstance(best, JobBest):
        candidates = from_sweep(recommended, job, before.aio, config, lambda c: not risk_of(c), force=options.force)
    elif offload:
        raise InputError("BEST comes from `optimize`, which has chosen what to offload. Leave out --offload.")
    elif options.stock and RAM in best.env:
        raise InputError(
            "BEST was measured with nvmebench's swapper, so it holds only under `nvmebench run`. Leave out --stock, or "
            "tune for DeepSpeed alone with `nvmebench optimize --stock`."
        )
    else:
        candidates = from_optimize(best, job)
    _refuse_placeholders(job, candidates, options)
    findings = _check_offload(job) if offload else []
    _refuse_new_conflicts(before, offloaded)
    if not isinstance(best, JobBest) and not options.force:
        # No other `aio` values can make up for what --offload or --stock puts at risk.
        _pass_gate(gate, offloaded.changed({"aio": before.get("aio")}), force=False)
    change, about_choice = _choose(candidates, risk_of)
    _refuse_unrunnable(offloaded.changed(change.changes), change)
    make_changes(editor, offload | change.changes)
    findings += [*about_choice, *([objection] if objection else [])]
    findings += _set_paths(editor, replace(before, config=editor.data), options.nvme_path, best)
    after = replace(before, config=editor.data)
    findings += _pass_gate(gate, after, force=options.force)
    make_changes(editor, gate.mark_changes(after))
    _refuse_new_conflicts(before, replace(before, config=editor.data))
    left = job_findings(after, text=editor)
    gain = describe_gain(best, gate, after, list(change.env), sorted(faults - _faulty_aio_keys(left)))
    return Applied(after, change, gate, [*findings, *_findings_afterwards(after, left, best)], gain)
