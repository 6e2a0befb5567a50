"""Deciding which of the recommended values a given config can safely take."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from nvmebench.commands.recommendation import Recommendation
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.findings import Finding
from nvmebench.host.gpu import job_gpus
from nvmebench.runs.best import Best
from nvmebench.settings import DEFAULTS, Setting
from nvmebench.zero.job import NO_HUGE_PAGES_FROM_CUDA, Job


@dataclass(frozen=True)
class Situation:
    """The config as it stands."""

    own: Mapping[str, Any]
    effective: Setting
    # What the gate has against the config with these `aio` values.
    risk: Callable[[Setting], str | None]
    # The sweep that would measure against this config.
    settling_command: str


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
    if not best or own == wanted or own_key in best.slower:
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


def _keep_resumable(
    values: dict[str, Any],
    recommended: Recommendation,
    situation: Situation,
    findings: list[Finding],
    *,
    keep_layout: bool,
) -> dict[str, Any]:
    now, wanted = situation.effective, replace(DEFAULTS, **values)

    def risk_of(setting: Setting) -> str | None:
        layouts = {(each.swap_threshold_bytes, each.intra_op_parallelism) for each in (now, setting)}
        is_refused = keep_layout and len(layouts) > 1
        return situation.risk(setting) or ("has another swap threshold or parallelism." if is_refused else None)

    if not (risk := risk_of(wanted)):
        return values
    risk = f"{wanted} {risk}"
    best = recommended.best
    safe = [one for one in (best.alternatives if best else ()) if one.aio and not risk_of(one.aio)]
    if best is None or not safe:
        raise NvmebenchError(
            f"{risk} BEST has no alternative that avoids this, so the config is unchanged. Use --fresh if the job "
            f"starts afresh, or find one with: {situation.settling_command}"
        )
    # Nothing in an imported or a stopped run is confirmed, and `apply` warns of that.
    choice = next((one for one in safe if best.verdict == "unconfirmed" or (one.gain and one.gain.improved)), None)
    written, fix = choice.aio if choice and choice.aio else now, ""
    seen = f"{risk} Wrote the best alternative instead: {written}."
    if not choice:
        seen = f"{risk} No alternative that avoids this was confirmed to be faster, so the job keeps {written}."
    ratio = 1.0 if not choice else choice.gain.ratio if choice.gain else choice.estimated_ratio
    if best.verdict == "no-gain":  # These were the config's own values, which a repair would have put in force.
        findings.clear()
    elif best.gain and ratio:
        more = round(best.gain.ratio / ratio - 1, 2)
        added = f"would add an estimated {more:.0%} more speed" if more > 0 else "is estimated to add no speed"
        fix = f"If the job starts afresh, --fresh {added}."
    else:
        fix = "If the job starts afresh, --fresh writes the leader."
    findings.append(Finding("warning", "aio", seen, fix, code="alternative-written"))
    return {**written.as_dict(), "use_gds": wanted.use_gds}


def choose_values(
    recommended: Recommendation, situation: Situation, *, force: bool, keep_layout: bool
) -> tuple[dict[str, Any], list[Finding]]:
    findings: list[Finding] = []
    values = {**situation.own, **recommended.values}
    if not force:
        values = _keep_own(recommended, situation, findings)
        values = _keep_resumable(values, recommended, situation, findings, keep_layout=keep_layout)
    values.setdefault("intra_op_parallelism", situation.effective.intra_op_parallelism)
    chosen = replace(DEFAULTS, **values)
    fault = chosen.fault()
    if fault:
        raise InputError(
            f"DeepSpeed could not run {chosen}: {fault}. The config is unchanged; give all values in BEST."
        )
    if recommended.best and recommended.best.verdict == "unconfirmed":
        seen = "This result was never confirmed, so its lead may be luck."
        findings.append(
            Finding("warning", "aio", seen, f"To settle it, run: {situation.settling_command}", code="unconfirmed")
        )
    return values, findings
