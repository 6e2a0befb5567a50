"""The changes that a result offers to a given config, in order of preference. `writing` picks one and writes it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nvmebench.aio_setting import DEFAULTS, Setting
from nvmebench.arguments import StrPath
from nvmebench.change import Change
from nvmebench.commands.apply.gain import estimated_share, is_below_the_grid, is_slower
from nvmebench.commands.best import JobBest
from nvmebench.commands.recommendation import Recommendation
from nvmebench.config.document import AT_RUN_TIME
from nvmebench.config.keys import key_path
from nvmebench.config.placeholders import Placeholder
from nvmebench.drive.best import Best
from nvmebench.errors import InputError
from nvmebench.findings import Finding
from nvmebench.host.gpu import job_gpus
from nvmebench.search.stats import WORTHWHILE_RATIO
from nvmebench.shell import command_line
from nvmebench.units import format_size
from nvmebench.zero.aio import NESTED, OLD_THREADS, THREADS, aio_changes, own_values, threads_key
from nvmebench.zero.job import NO_HUGE_PAGES_FROM_CUDA, Job, is_unresolved, number
from nvmebench.zero.keys import OPTIMIZER, PARAM, STAGE
from nvmebench.zero.paths import misread_path

_UNCONFIRMED = "This result was never confirmed, so its lead may be luck."


@dataclass(frozen=True)
class Candidate:
    change: Change
    # To report if this one is written.
    findings: tuple[Finding, ...] = ()
    # Says that it replaces the first candidate. The reason for that is put before it.
    substitution: Finding | None = None


@dataclass(frozen=True)
class Candidates:
    # The result's own choice first, and then those that may replace it.
    ranked: list[Candidate]
    # The subject of a sentence about the first one.
    name: str
    # A sentence on how to measure another candidate, for when none may be written.
    how_to_find_another: str
    # The keys of the placeholders that a candidate would overwrite, and the values to set at their source instead.
    placeholders: list[str]
    values: Mapping[str, Any]
    # To report whichever is written.
    findings: list[Finding]


def usable_env(best: Best | None, job: Job) -> tuple[dict[str, str], list[Finding]]:
    """A sweep's `env` asks for huge pages. Without a GPU here, it is not known whether the job has one."""
    if not (best and best.env) or job.mlocks:
        return best.env if best else {}, []
    lead = "Huge pages are not advised" if (on_gpu := bool(job_gpus())) else "Huge pages only help a job on the CPU"
    note = Finding("note", "env", f"{lead}: {NO_HUGE_PAGES_FROM_CUDA}.", "Upgrade DeepSpeed.", code="huge-pages-unused")
    return {} if on_gpu else best.env, [note]


def _sweep_command(job: Job, best: Best | None, config: StrPath) -> str:
    """The sweep that would measure against this config."""
    paths = (job.nvme_path(OPTIMIZER), job.nvme_path(PARAM), best and best.nvme_path)
    directory = next((path for path in paths if path and not is_unresolved(path) and not misread_path(path)), "DIR")
    return command_line("nvmebench", "sweep", Path(directory), "--config", config)


def _keep_unmeasured(
    recommended: Recommendation, own_aio: Mapping[str, Any], how_to_settle: str
) -> tuple[dict[str, Any], list[Finding]]:
    """The recommended values, except where the run gives no evidence against the config's own."""
    values, best, own = {**own_aio, **recommended.values}, recommended.best, replace(DEFAULTS, **own_aio)
    notes = []
    if "use_gds" in own_aio and own.use_gds != values["use_gds"] and not (best and best.gds):
        seen = f"use_gds stays {str(own.use_gds).lower()}, because GDS and the bounce path were not both measured."
        notes.append(Finding("note", "aio.use_gds", seen, "`sweep --engine gds` compares them.", code="gds-kept"))
        values["use_gds"] = own.use_gds
        if (wanted := replace(DEFAULTS, **values)).fault():
            seen = (
                f"The block size stays at {format_size(own.block_size)}: GPUDirect Storage cannot use the "
                f"{format_size(wanted.block_size)} in BEST."
            )
            notes.append(Finding("note", "aio.block_size", seen, code="gds-block-size-kept"))
            values["block_size"] = own.block_size
    if not best or own == replace(DEFAULTS, **values) or is_slower(best, own) or is_below_the_grid(best, own):
        return values, notes
    share = estimated_share(best, own)
    # After a drop, a run may end without a verdict and without any speeds to compare.
    is_undecided = best.verdict == "unconfirmed" and best.slowed_after_bytes is not None
    if (best.verdict == "no-gain" or is_undecided) and set(own_aio) - {"use_gds"}:
        if not share:
            seen = f"The run confirmed no gain, and did not measure this config's {own} as slower, so that is kept."
            notes.append(Finding("note", "aio", seen, how_to_settle, code="own-values-kept"))
        return {**own_aio, THREADS: own.intra_op_parallelism}, notes
    may_be_faster = not share or share >= WORTHWHILE_RATIO
    if best.verdict == "improved" and best.baseline and best.baseline.aio not in (None, own) and may_be_faster:
        seen = f"The gain was measured against {best.baseline.aio}, not against this config's {own}."
        notes.append(Finding("note", "aio", seen, how_to_settle, code="other-baseline"))
    return values, notes


def _without_defaults(values: Mapping[str, Any], own_aio: Mapping[str, Any], block: Any) -> dict[str, Any]:
    """A default need not be spelled out, unless the block has its key or it replaces another value."""
    defaults, present = DEFAULTS.as_dict(), set(block) if isinstance(block, dict) else set()
    present |= {THREADS} if OLD_THREADS in present else set()
    return {
        key: value
        for key, value in values.items()
        if key in present or not value == defaults[key] == own_aio.get(key, value)
    }


def _alternative_written(seen: str, best: Best, ratio: float | None) -> Finding:
    """`ratio` is the speed of what is written over that of the run's baseline."""
    if best.verdict == "no-gain":
        fix = ""
    elif best.gain and ratio:
        more = round(best.gain.ratio / ratio - 1, 2)
        added = f"would add an estimated {more:.0%} more speed" if more > 0 else "is estimated to add no speed"
        fix = f"If the job starts afresh, --fresh {added}."
    else:
        fix = "If the job starts afresh, --fresh writes the fastest setting."
    return Finding("warning", "aio", seen, fix, code="alternative-written")


def _alternatives(
    best: Best, current: Setting, is_safe: Callable[[Setting], bool]
) -> Iterator[tuple[Setting, Finding]]:
    """The safe ones that were confirmed. If the run measured a safe one at all, the current setting comes last."""
    safe = [(each.aio, each) for each in best.alternatives if each.aio and is_safe(each.aio)]
    for setting, each in safe:
        # Nothing in an imported or a stopped run is confirmed, and `apply` warns of that.
        if best.verdict == "unconfirmed" or (each.gain and each.gain.improved):
            ratio = each.gain.ratio if each.gain else each.estimated_ratio
            yield setting, _alternative_written(f"Wrote the best alternative instead: {setting}.", best, ratio)
    if safe:
        seen = f"No alternative that avoids this was confirmed to be faster, so the job keeps {current}."
        yield current, _alternative_written(seen, best, 1.0)


def from_sweep(
    recommended: Recommendation,
    job: Job,
    current: Setting,
    config: StrPath,
    is_safe: Callable[[Change], bool],
    *,
    force: bool,
) -> Candidates:
    """For any result that is `aio` values. `current` is what the job runs with today, and `config` names its file."""
    best, own_aio = recommended.best, own_values(job.config, job.version)
    command = _sweep_command(job, best, config)
    how_to_settle = f"To settle it, run: {command}"
    env, findings = usable_env(best, job)
    if best and best.verdict == "unconfirmed":
        findings.insert(0, Finding("warning", "aio", _UNCONFIRMED, how_to_settle, code="unconfirmed"))
    values, notes = {**own_aio, **recommended.values}, list[Finding]()
    if not force:
        values, notes = _keep_unmeasured(recommended, own_aio, how_to_settle)
    values.setdefault(THREADS, current.intra_op_parallelism)
    wanted, found_no_gain = replace(DEFAULTS, **values), bool(best and best.verdict == "no-gain" and not force)

    def change_to(values: Mapping[str, Any]) -> Change:
        values = _without_defaults(values, own_aio, job.get("aio")) if found_no_gain else values
        return Change(aio_changes(job.config, values, job.version), env)

    def with_gds(setting: Setting) -> Setting:
        return replace(setting, use_gds=wanted.use_gds)

    def is_usable(setting: Setting) -> bool:
        return not with_gds(setting).fault() and is_safe(change_to(with_gds(setting).as_dict()))

    ranked = [Candidate(change_to(values), tuple(notes))]
    for setting, substitution in _alternatives(best, current, is_usable) if best else ():
        # Without a gain, the notes say that the config's own values are kept, and an alternative replaces those.
        ranked.append(
            Candidate(change_to(with_gds(setting).as_dict()), () if found_no_gain else tuple(notes), substitution)
        )
    placeholders = [*job.placeholders("aio"), *job.placeholders(NESTED)]
    return Candidates(ranked, str(wanted), f"To find one, run: {command}", placeholders, recommended.values, findings)


def _differences_from_measured(best: JobBest, job: Job) -> Iterator[Finding]:
    kept = best.keeping_layout.changes if best.keeping_layout else {}
    for key, own in best.own_values.items():
        now, known = job.get(key), (own, best.changes.get(key, own), kept.get(key, own))
        if not is_unresolved(now) and now not in known and (number(now) is None or number(now) not in known):
            seen = (
                f"This config has {now!r} here, and the job that was measured had {own!r}, so the result may not hold."
            )
            yield Finding("warning", key, seen, "Run `nvmebench optimize` with this config.", code="other-config")


def from_optimize(best: JobBest, job: Job) -> Candidates:
    """There is one candidate, since `optimize` confirms no alternative."""
    if best.changes and not job.is_unknown(STAGE) and job.stage not in (best.stage, best.changes.get(STAGE)):
        seen = f"BEST tunes ZeRO stage {best.stage}, and this config has stage {job.stage}."
        raise InputError(f"{seen} Give the job's own config.")
    findings = list(_differences_from_measured(best, job))
    if best.verdict == "unconfirmed":
        findings.append(Finding("warning", "BEST", _UNCONFIRMED, "Finish the run with --resume.", code="unconfirmed"))
    how_to_find_another = (
        "`nvmebench optimize --keep-layout` finds and confirms the best config with which the checkpoints still load."
    )
    changes = dict(best.changes)
    if kept := best.keeping_layout:
        how_to_find_another += f" A single launch suggests {kept.estimated_ratio:.2f}× the speed for that."
        # A config that holds this unconfirmed alternative gets the measured job's values back.
        changes = {key: best.own_values.get(key) for key, new in kept.changes.items() if job.get(key) == new} | changes
    threads, old_threads = f"aio.{THREADS}", f"aio.{OLD_THREADS}"
    if threads in changes and (job.get(old_threads) is not None or threads_key(job.version) == OLD_THREADS):
        changes[old_threads] = changes[threads]
    keys = (".".join(path[:length]) for path in map(key_path, changes) for length in range(1, len(path) + 1))
    placeholders = [key for key in dict.fromkeys(keys) if isinstance(job.get(key), Placeholder)]
    if blocks := [key for key in placeholders if key not in (*changes, "aio")]:
        raise InputError(f"{blocks[0]} is filled in from elsewhere. The config is unchanged. {AT_RUN_TIME}")
    # Overwriting a placeholder for the whole block also loses the values that `optimize` left alone.
    block = aio_changes({}, best.aio.as_dict(), job.version) if "aio" in placeholders and best.aio else {}
    ranked = [Candidate(Change(block | changes, best.env, best.cpus))]
    return Candidates(ranked, "BEST", how_to_find_another, placeholders, changes, findings)
