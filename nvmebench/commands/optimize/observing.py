"""What the first launch that worked adds to the plan: the job as it was seen, and what this machine offers it."""

import os
import platform
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nvmebench.commands.optimize.plan import (
    OptimizePlan,
    Seen,
)
from nvmebench.commands.optimize.stand_in import as_profiled
from nvmebench.commands.profile.planning import job_notes, observed_in
from nvmebench.findings import Finding
from nvmebench.host.drives import describe_drive
from nvmebench.host.limits import HUGE_PAGES_VARIABLE, cpus_beside, huge_pages_obstacle, usable_cores
from nvmebench.jobs.launcher import Launched
from nvmebench.zero.job import Job
from nvmebench.zero.kept_keys import kept_config
from nvmebench.zero.keys import OPTIMIZER, PARAM


def _notes(launched: Launched, plan: OptimizePlan) -> Iterator[Finding]:
    if launched.tuning.changes:
        seen = "Your config does not run here as it is, so the baseline is the same config with the least repairs."
        yield Finding("warning", "config", seen, code="baseline-repaired")
    if launched.watched.loads_checkpoint and not plan.keep_layout:
        seen = "The job loads a checkpoint, so only what keeps it loadable is tried."
        yield Finding("note", "layout", seen, code="layout-kept")


def with_launch(plan: OptimizePlan, launched: Launched, whole: Job | None, path: str | None) -> OptimizePlan:
    watched, profile = launched.watched, launched.watched.profile
    assert profile and watched.config
    processes = profile.processes
    seen = Seen(
        config=kept_config(watched.config),
        repairs=launched.tuning,
        model=profile.model,
        observed=observed_in(profile),
        deepspeed=processes[0].versions["deepspeed"],
        threads=processes[0].threads,
        peak_gpu_bytes=max(process.peak_gpu_bytes or 0 for process in processes),
        whole=as_profiled(whole.layout.model) if whole else None,
        is_repaired=profile.is_repaired,
    )
    own = Job(watched.config, None)
    own_paths = (own.nvme_path(block) for block in (OPTIMIZER, PARAM) if own.swaps(block))
    path = next(filter(None, own_paths), path)
    allowed = os.sched_getaffinity(0)
    offers = replace(
        plan.offers,
        nvme_path=os.path.abspath(path) if path else None,
        huge_pages=not huge_pages_obstacle(),
        malloc=platform.libc_ver()[0] == "glibc" and "malloc.mmap_" not in os.environ.get(HUGE_PAGES_VARIABLE, ""),
        cores=usable_cores(),
        near_cpus=tuple(cpus_beside(describe_drive(Path(path)), allowed)) if path else (),
    )
    return replace(
        plan,
        ranks=len(processes),
        ram_bytes=plan.ram_bytes if plan.flag("--ram") else max(plan.ram_bytes, seen.observed.peak_ram_bytes),
        gpu_bytes=(plan.gpu_bytes or seen.peak_gpu_bytes) if seen.observed.on_gpu else None,
        offers=offers,
        seen=seen,
        findings=(*plan.findings, *job_notes(watched, profile), *_notes(launched, plan)),
    )
