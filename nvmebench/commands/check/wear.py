"""How long a drive lasts under a job's writes."""

import os
from dataclasses import replace
from pathlib import Path

from nvmebench.commands.check.estimates import Estimates
from nvmebench.findings import Finding
from nvmebench.host.drives import describe_drive
from nvmebench.host.health import Health, health_findings, read_health
from nvmebench.runs.best import Best
from nvmebench.zero.job import Job

_KEY = "drive life"
_SHORT_LIFE_DAYS = 365


def _healths(job: Job, best: Best) -> tuple[list[Health], list[Finding]]:
    """Of the job's drives as they are now. The run's will do where those cannot be read, as without root."""
    named = {job.nvme_path(block) for block in job.swapping}
    # A directory that is absent may be on another node, and the drive above it here another one.
    read = [read_health(describe_drive(Path(path))) for path in named if path and os.path.isdir(path)]
    if any(healths for healths, _ in read) or not best.health:
        return [one for healths, _ in read for one in healths], [one for _, findings in read for one in findings]
    return list(best.health), health_findings(best.health)


def with_drive_life(estimates: Estimates, job: Job, best: Best | None) -> tuple[Estimates, list[Finding]]:
    """That of the disk that wears out first."""
    if not (best and estimates.written_bytes_per_day):
        return estimates, []
    (healths, found), per_day = _healths(job, best), estimates.written_bytes_per_day
    findings = [finding for finding in dict.fromkeys(found) if finding.severity != "ok"]
    lives = [
        (left[0] / (per_day * health.write_share), left[1] / (per_day * health.write_share))
        for health in healths
        if (left := health.remaining_bytes())
    ]
    if healths and not lives:
        seen = "The drive is less than 1% worn, which is too little to tell how long it lasts."
        findings.append(Finding("note", _KEY, seen, code="drive-life"))
    estimates = replace(estimates, drive_life_days=min(lives, default=None))
    if lives and min(lives)[1] < _SHORT_LIFE_DAYS:
        seen = f"If this job did nothing but I/O, it would use up the drive's rated writes in {estimates.drive_life}."
        fix = "More gradient accumulation, more drives, or the optimizer in RAM would make it last."
        findings.append(Finding("warning", _KEY, seen, fix, code="drive-life"))
    return estimates, findings
