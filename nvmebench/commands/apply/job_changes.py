"""Deciding which of `optimize`'s results a given config can safely take."""

from collections.abc import Iterator
from dataclasses import replace

from nvmebench.errors import InputError, NvmebenchError
from nvmebench.findings import Finding
from nvmebench.runs.best import JobBest
from nvmebench.zero.gate import Gate
from nvmebench.zero.job import Job, is_unresolved, number


def _other_config(best: JobBest, job: Job) -> Iterator[Finding]:
    kept = best.keeping_layout.changes if best.keeping_layout else {}
    for key, own in best.own_values.items():
        now, known = job.get(key), (own, best.changes.get(key, own), kept.get(key, own))
        if not is_unresolved(now) and now not in known and (number(now) is None or number(now) not in known):
            seen = (
                f"This config has {now!r} here, and the job that was measured had {own!r}, so the result may not hold."
            )
            yield Finding("warning", key, seen, "Run `nvmebench optimize` with this config.", code="other-config")


def _whole(best: JobBest, job: Job) -> JobBest:
    """It also takes back what an earlier release's `apply` wrote of the alternative."""
    kept = best.keeping_layout.changes if best.keeping_layout else {}
    undone = {key: best.own_values.get(key) for key, value in kept.items() if job.get(key) == value}
    return replace(best, changes={**undone, **best.changes})


def choose_changes(best: JobBest, gate: Gate, *, force: bool) -> tuple[JobBest, list[Finding]]:
    """The result with the changes that are to be made."""
    job = gate.before
    if best.changes and job.stage != 3:
        raise InputError(f"BEST tunes ZeRO stage 3, and this config has stage {job.stage}. Give the job's own config.")
    findings = list(_other_config(best, job))
    if best.verdict == "unconfirmed":
        seen = "This result was never confirmed, so its lead may be luck."
        findings.append(Finding("warning", "BEST", seen, "Finish the run with --resume.", code="unconfirmed"))
    whole = _whole(best, job)
    if not force and (risk := gate.risk(job.changed(whole.changes))):
        kept = best.keeping_layout
        hope = f" A single launch suggests {kept.estimated_ratio:.2f}× the speed for that." if kept else ""
        raise NvmebenchError(
            f"BEST {risk} The config is unchanged. Give --fresh if the job starts afresh. Otherwise "
            "`nvmebench optimize --keep-layout` finds and confirms the best config with which the checkpoints still "
            f"load.{hope}"
        )
    return whole, findings
