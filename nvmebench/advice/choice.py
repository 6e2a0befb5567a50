"""Deciding which of the recommended values a given config can safely take."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from nvmebench.errors import InputError, NvmebenchError
from nvmebench.findings import Finding
from nvmebench.host.gpu import job_gpus
from nvmebench.runs.best import Best
from nvmebench.runs.recommendation import Recommendation
from nvmebench.settings import DEFAULTS, Setting
from nvmebench.units import format_size
from nvmebench.zero.job import NO_HUGE_PAGES_FROM_CUDA, Job


@dataclass(frozen=True)
class Situation:
    """The config as it stands."""

    own: Mapping[str, Any]
    effective: Setting
    # Whether a checkpoint with optimizer states from NVMe may have to be resumed.
    may_resume: bool
    # The sweep that would measure against this config.
    settling_command: str
    # A placeholder stands for the block size, so `effective` may be wrong.
    unknown_threshold: bool = False


def _keep_own(recommended: Recommendation, situation: Situation, findings: list[Finding]) -> dict[str, Any]:
    values, best = {**situation.own, **recommended.values}, recommended.best
    own = replace(DEFAULTS, **situation.own)
    if "use_gds" in situation.own and own.use_gds != values["use_gds"] and not (best and best.gds):
        seen = f"use_gds stays {str(own.use_gds).lower()}, because GDS and the bounce path were not both measured."
        findings.append(Finding("note", "aio.use_gds", seen, "`sweep --engine gds` compares them.", code="gds-kept"))
        values["use_gds"] = own.use_gds
        if replace(DEFAULTS, **values).fault():
            findings.append(
                Finding(
                    "note",
                    "aio.block_size",
                    "So does the block size: GDS cannot run BEST's.",
                    code="gds-block-size-kept",
                )
            )
            values["block_size"] = own.block_size
    own_key, wanted = replace(own, use_gds=False).key, replace(DEFAULTS, **values)
    if not best or own == wanted or own_key in (*best.slower, *best.disqualified):
        return values
    settle = f"To settle it, run: {situation.settling_command}"
    if best.verdict == "no-gain" and set(situation.own) - {"use_gds"}:
        seen = f"The run found no gain, and did not measure this config's {own} as slower, so that is kept."
        findings.append(Finding("note", "aio", seen, settle, code="own-values-kept"))
        return {**situation.own, "intra_op_parallelism": own.intra_op_parallelism}
    if best.verdict == "improved" and best.baseline and best.baseline.aio not in (None, own):
        seen = f"The gain was measured against {best.baseline.aio}, not against this config's {own}."
        findings.append(Finding("note", "aio", seen, settle, code="other-baseline"))
    return values


def usable_env(best: Best | None, job: Job) -> tuple[dict[str, str], list[Finding]]:
    """A sweep's `env` asks for huge pages. Without a GPU here, it is not known whether the job has one."""
    if not (best and best.env) or job.mlocks:
        return best.env if best else {}, []
    lead = "Huge pages are not advised" if (on_gpu := bool(job_gpus())) else "Huge pages only help a job on the CPU"
    note = Finding("note", "env", f"{lead}: {NO_HUGE_PAGES_FROM_CUDA}.", "Upgrade DeepSpeed.", code="huge-pages-unused")
    return {} if on_gpu else best.env, [note]


def threshold_risk(now: Setting, wanted: Setting) -> str | None:
    if wanted.swap_threshold_bytes == now.swap_threshold_bytes:
        return None
    return (
        f"{wanted} would move the swap threshold from {format_size(now.swap_threshold_bytes)} to "
        f"{format_size(wanted.swap_threshold_bytes)}, which can silently spoil a resume from a checkpoint."
    )


def resume_warnings(now: Setting, chosen: Setting, *, unknown_threshold: bool = False) -> list[Finding]:
    """For a job with its optimizer on NVMe."""
    findings = []
    if unknown_threshold or threshold_risk(now, chosen):
        changes = "may change" if unknown_threshold else "changes"
        seen = f"The swap threshold {changes}, which can silently spoil a resume from an existing checkpoint."
        fix = "Start afresh, or resume with the backup."
        findings.append(Finding("warning", "aio.block_size", seen, fix, code="swap-threshold-changes"))
    if chosen.intra_op_parallelism != now.intra_op_parallelism:
        seen = (
            f"The parallelism changes from {now.intra_op_parallelism} to {chosen.intra_op_parallelism}, "
            "which can abort a resume from an existing checkpoint."
        )
        fix = "To resume one, use the backup; `apply --keep-layout` keeps the parallelism."
        findings.append(Finding("warning", "aio.intra_op_parallelism", seen, fix, code="parallelism-changes"))
    return findings


def _keep_layout(
    values: dict[str, Any],
    recommended: Recommendation,
    situation: Situation,
    findings: list[Finding],
    *,
    parallelism: bool,
) -> dict[str, Any]:
    now, wanted = situation.effective, replace(DEFAULTS, **values)

    def fits(setting: Setting) -> bool:
        same_threads = setting.intra_op_parallelism == now.intra_op_parallelism
        return setting.swap_threshold_bytes == now.swap_threshold_bytes and (same_threads or not parallelism)

    if fits(wanted):
        return values
    risk = threshold_risk(now, wanted)
    risk = risk or f"{wanted} would change the parallelism, which can abort a resume from a checkpoint."
    best = recommended.best
    choice = next((a for a in (best.alternatives if best else ()) if a.aio and fits(a.aio)), None)
    if best is None or choice is None or choice.aio is None:
        raise NvmebenchError(
            f"{risk} BEST has no alternative that avoids this, so the config is unchanged. Use --fresh if the job "
            f"starts afresh, or find one with: {situation.settling_command}"
        )
    seen, fix = f"{risk} Wrote the best alternative instead: {choice.aio}.", ""
    if best.verdict == "no-gain":  # These were the config's own values, which a repair would have put in force.
        findings.clear()
    elif best.gain and choice.estimated_ratio:
        more = round(best.gain.ratio / choice.estimated_ratio - 1, 2)
        added = f"would add an estimated {more:.0%} more speed" if more > 0 else "is estimated to add no speed"
        fix = f"If the job starts afresh, --fresh {added}."
    else:
        fix = "If the job starts afresh, --fresh writes the leader."
    findings.append(Finding("warning", "aio", seen, fix, code="alternative-written"))
    return {**choice.aio.as_dict(), "use_gds": wanted.use_gds}


def _refuse_wrong_data(setting: Setting, findings: list[Finding], *, force: bool) -> None:
    seen = f"With {setting}, data came back wrong in that run."
    if not force:
        raise NvmebenchError(f"{seen} The config is unchanged. Check the drive, and measure again.")
    findings.append(Finding("warning", "aio", seen, "Check the drive before you train on it.", code="wrong-data"))


def choose_values(
    recommended: Recommendation, situation: Situation, *, force: bool, keep_layout: bool
) -> tuple[dict[str, Any], list[Finding]]:
    findings: list[Finding] = []
    values = {**situation.own, **recommended.values}
    if not force:
        values = _keep_own(recommended, situation, findings)
        if situation.may_resume or keep_layout:
            values = _keep_layout(values, recommended, situation, findings, parallelism=keep_layout)
    values.setdefault("intra_op_parallelism", situation.effective.intra_op_parallelism)
    now, chosen = situation.effective, replace(DEFAULTS, **values)
    if recommended.best and chosen.key in recommended.best.disqualified:
        _refuse_wrong_data(chosen, findings, force=force)
    fault = chosen.fault()
    if fault:
        raise InputError(
            f"DeepSpeed could not run {chosen}: {fault}. The config is unchanged; give all values in BEST."
        )
    if situation.may_resume:
        findings += resume_warnings(now, chosen, unknown_threshold=situation.unknown_threshold)
    if recommended.best and recommended.best.verdict == "unconfirmed":
        seen = "This result was never confirmed, so its lead may be luck."
        findings.append(
            Finding("warning", "aio", seen, f"To settle it, run: {situation.settling_command}", code="unconfirmed")
        )
    return values, findings
