"""Deciding which of `optimize`'s results a given config can safely take."""

from collections.abc import Iterator
from dataclasses import replace

from nvmebench.errors import InputError, NvmebenchError
from nvmebench.findings import Finding
from nvmebench.runs.best import JobBest
from nvmebench.units import format_size
from nvmebench.zero.changes import changed, key_path
from nvmebench.zero.gate import Gate
from nvmebench.zero.job import Job, is_unresolved, number


def _other_config(best: JobBest, job: Job) -> Iterator[Finding]:
    kept = best.keeping_layout.changes if best.keeping_layout else {}
    for key, own in best.own_values.items():
        now, known = job.get(*key_path(key)), (own, best.changes.get(key, own), kept.get(key, own))
        if not is_unresolved(now) and now not in known and (number(now) is None or number(now) not in known):
            seen = (
                f"This config has {now!r} here, and the job that was measured had {own!r}, so the result may not hold."
            )
            yield Finding("warning", key, seen, "Run `nvmebench optimize` with this config.", code="other-config")


def _whole(best: JobBest, job: Job) -> JobBest:
    """It also takes back what an earlier `apply` wrote of the alternative."""
    kept = best.keeping_layout.changes if best.keeping_layout else {}
    undone = {key: best.own_values.get(key) for key, value in kept.items() if job.get(*key_path(key)) == value}
    return replace(best, changes={**undone, **best.changes})


def _alternative(best: JobBest, gate: Gate, risk: str) -> tuple[JobBest, Finding]:
    kept = best.keeping_layout
    if kept is None or gate.obstacles(changed(gate.before, kept.changes)):
        raise NvmebenchError(
            f"{risk} The run found nothing worthwhile that avoids this, so the config is unchanged. Give --fresh if "
            "the job starts afresh, or search further with `nvmebench optimize --keep-layout`."
        )
    adds = []
    if best.gain and (more := round(best.gain.ratio / kept.estimated_ratio - 1, 2)) > 0:
        adds.append(f"add an estimated {more:.0%} more speed")
    if best.peak_ram_bytes and best.peak_ram_bytes < kept.peak_ram_bytes:
        adds.append(f"save {format_size(kept.peak_ram_bytes - best.peak_ram_bytes)} of RAM")
    seen = (
        f"{risk} Wrote the best result that avoids this instead: an estimated {kept.estimated_ratio:.2f}× the speed in "
        f"{format_size(kept.peak_ram_bytes)} of RAM, which was launched but not confirmed."
    )
    fix = f"If the job starts afresh, --fresh would {' and '.join(adds) or 'write the confirmed result'}."
    alternative = replace(best, changes=kept.changes, env=kept.env, cpus=kept.cpus)
    return alternative, Finding("warning", "layout", seen, fix, code="alternative-written")


def choose_changes(best: JobBest, gate: Gate, *, force: bool) -> tuple[JobBest, list[Finding]]:
    """The result with the changes and the environment that are to be used."""
    job = gate.before
    if best.changes and job.stage != 3:
        raise InputError(f"BEST tunes ZeRO stage 3, and this config has stage {job.stage}. Give the job's own config.")
    findings = list(_other_config(best, job))
    if best.verdict == "unconfirmed":
        seen = "This result was never confirmed, so its lead may be luck."
        findings.append(Finding("warning", "BEST", seen, "Finish the run with --resume.", code="unconfirmed"))
    whole = _whole(best, job)
    if not force and (risk := gate.risk(changed(job, whole.changes))):
        best, finding = _alternative(best, gate, f"BEST {risk}")
        return best, [*findings, finding]
    return whole, findings
