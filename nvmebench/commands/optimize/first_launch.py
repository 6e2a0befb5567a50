"""Launching the user's config as it is, repairing it if it does not start, and adding what that shows to the plan."""

import os
import platform
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nvmebench.change import Change
from nvmebench.commands.optimize.candidates import as_launched, scaled_to
from nvmebench.commands.optimize.plan import (
    OptimizePlan,
    ProfiledJob,
)
from nvmebench.commands.optimize.stand_in import as_profiled
from nvmebench.commands.options import OptimizeOptions
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.findings import Finding, errors_in
from nvmebench.host.drives import describe_drive
from nvmebench.host.limits import HUGE_PAGES_VARIABLE, cpus_beside, huge_pages_obstacle, usable_cores
from nvmebench.jobs.launcher import Launched, Launcher
from nvmebench.jobs.limits import OutOfRam
from nvmebench.runtime.repairs import MARK
from nvmebench.search.budget import NOTHING, Budget
from nvmebench.units import format_size
from nvmebench.zero.aio import target_version
from nvmebench.zero.checks import repair
from nvmebench.zero.checks.resources import buffer_findings
from nvmebench.zero.estimate import Estimate, Machine
from nvmebench.zero.fitting import buffer_changes, cautious
from nvmebench.zero.gate import Gate
from nvmebench.zero.job import Job
from nvmebench.zero.kept_keys import kept_config
from nvmebench.zero.keys import OPTIMIZER, PARAM, TUNED_BLOCKS
from nvmebench.zero.models.model import Model
from nvmebench.zero.remedies import fit

WITHOUT_ZERO = "does not use ZeRO, so it can offload nothing. Set zero_optimization.stage to 2 or 3 first."


def _repaired_without_model(job: Job, machine: Machine) -> Job:
    """The errors in the tuned blocks that `check --fix` mends without a model."""
    repaired = repair(job, machine, lambda found: found.severity == "error" and found.key.startswith(TUNED_BLOCKS))
    changes = job.changes_to(repaired.job)
    # A framework may have yet to fill these in.
    return job.changed({key: new for key, new in changes.items() if job.get(key) != "auto" or key.startswith("aio")})


def _cannot_run(job: Job, fitted: Job) -> bool:
    """A config that only may have too few buffers is given its chance."""
    return bool(errors_in(buffer_findings(job))) or fitted.config != job.changed(buffer_changes(job)).config


class FirstLaunch:
    """`share` is the part of the model that is launched."""

    def __init__(self, launcher: Launcher, budget: Budget, machine: Machine, share: float, *, stock: bool) -> None:
        self._launcher, self._budget, self._machine = launcher, budget, machine
        self._share, self._stock = share, stock
        self.launches, self.spent = 0, NOTHING
        self.loads_checkpoint = False

    def _launch(self, label: str, own: Job | None, job: Job | None) -> Launched:
        self.launches += 1
        self._launcher.observer.progress(f"Launch {self.launches}, {label}", 0, None)
        change = Change(own.changes_to(job) if own and job else {})
        scaled = as_launched(scaled_to(self._share, own, change), Gate(own, stock=self._stock)) if own else change
        launched = self._launcher.launch(scaled, self._budget - self.spent)
        self.spent += launched.spent
        self.loads_checkpoint |= launched.watched.loads_checkpoint
        return replace(launched, change=change)

    def _fitted(self, job: Job, *, ran_out_of_ram: bool) -> Job:
        """With the buffers that its model needs, and within the machine's RAM."""
        job, machine = job.changed(buffer_changes(job)), self._machine
        peak = Estimate(job, machine).least_ram_bytes
        if self._share == 1 and (ran_out_of_ram or peak > machine.ram_bytes):
            # If it ran out although its estimate fits, it has to take less than that estimate.
            job = job.changed(fit(job, replace(machine, ram_bytes=min(machine.ram_bytes, peak))).changes)
        return job

    def _repaired(self, failed: Launched, model: Model | None, ranks: int, keep_layout: bool) -> Launched:
        assert failed.watched.config
        own = Job(failed.watched.config, target_version())
        self._launcher.observer.say(f"  {failed.watched.failure}")
        job = _repaired_without_model(own, self._machine)
        if model is None:
            if own.changes_to(job) and not (mended := self._launch("your config, repaired", own, job)).watched.failure:
                return mended
            job = cautious(job, may_change_sub_groups=not (keep_layout or self.loads_checkpoint))
            watched = self._launch("with few buffers, to learn the model", own, job).watched
            if not watched.profile:
                raise NvmebenchError(
                    f"{failed.error()}\nWith few buffers and the parameters in RAM it failed too: {watched.failure} "
                    "With --model, the config can be repaired from the model's shapes."
                )
            own = Job(watched.config or own.config, own.version)
            model = watched.profile.model.as_model(watched.profile.observed)
            job, ranks = _repaired_without_model(own, self._machine), len(watched.profile.processes)
        own = replace(own, model=model, ranks=ranks)
        job = self._fitted(replace(own, config=job.config), ran_out_of_ram=isinstance(failed.watched.failure, OutOfRam))
        if own.changes_to(job) == failed.change.changes:
            raise failed.error()
        return self._launch_repaired(own, job, keep_layout)

    def _launch_repaired(self, own: Job, job: Job, keep_layout: bool) -> Launched:
        if (keep_layout or self.loads_checkpoint) and (risk := Gate.of(own, stock=self._stock).risk(job)):
            raise NvmebenchError(
                f"The config does not run here, and its repair {risk} Use a machine with more RAM, or start afresh."
            )
        return self._launch("your config, repaired", own, job)

    def run(self, known: Job | None, ranks: int, *, keep_layout: bool) -> Launched:
        """`known` is the job by CONFIG and --model. The result's change holds the repairs."""
        model = known.model if known and known.layout.model.exact else None
        fitted = self._fitted(known, ran_out_of_ram=False) if known and model else None
        if known and fitted and _cannot_run(known, fitted):
            launched = self._launch_repaired(known, fitted, keep_layout)
        else:
            launched = self._launch("your config", known, None)
        watched = launched.watched
        if watched.failure and watched.config and watched.config_may_be_the_cause:
            launched = self._repaired(launched, model, len(watched.rank_pids) or ranks, keep_layout)
        if launched.watched.failure:
            raise launched.error()
        if not launched.watched.config:
            raise InputError(f"The job {WITHOUT_ZERO}")
        return launched


def _notes(launched: Launched, plan: OptimizePlan) -> Iterator[Finding]:
    if launched.change.changes:
        seen = "Your config does not run here as it is, so the baseline is the same config with the least repairs."
        yield Finding("warning", "config", seen, code="baseline-repaired")
    if launched.watched.loads_checkpoint and not plan.keep_layout:
        seen = "The job loads a checkpoint, so only what keeps it loadable is tried."
        yield Finding("note", "layout", seen, code="layout-kept")


def _refuse_contradictions(options: OptimizeOptions, profiled: ProfiledJob) -> None:
    """What the job itself says of `nvmebench run` would hold in every candidate's launch."""
    if options.stock and profiled.is_repaired:
        raise InputError(
            "--stock tunes for DeepSpeed alone, but this job starts with `nvmebench run` or `nvmebench.enable()`, or "
            f"its config has {MARK}. Take those out, or leave out --stock."
        )
    if options.ram and profiled.ram_limit_bytes not in (None, options.ram):
        raise InputError(
            f"The job sets its own limit of {format_size(profiled.ram_limit_bytes or 0)}, with `nvmebench run` or "
            "`nvmebench.enable`, which contradicts --ram. Leave out one of the two."
        )


def with_launch(plan: OptimizePlan, launched: Launched, whole: Job | None, path: str | None) -> OptimizePlan:
    watched, profile = launched.watched, launched.watched.profile
    assert profile and watched.config
    processes = profile.processes
    profiled = ProfiledJob(
        config=kept_config(watched.config),
        repairs=launched.change,
        model=profile.model,
        observed=profile.observed,
        deepspeed=processes[0].versions["deepspeed"],
        threads=processes[0].threads,
        peak_gpu_bytes=profile.peak_gpu_bytes,
        whole=as_profiled(whole.layout.model) if whole else None,
        is_repaired=profile.is_repaired,
        ram_limit_bytes=profile.ram_limit_bytes if profile.is_repaired else None,
    )
    _refuse_contradictions(plan.options, profiled)
    unlimited_bytes = max(plan.ram_bytes, profiled.observed.whole_peak_bytes)
    own = Job(watched.config, None)
    own_paths = (own.nvme_path(block) for block in (OPTIMIZER, PARAM) if own.swaps(block))
    path = next(filter(None, own_paths), path)
    allowed = os.sched_getaffinity(0)
    machine = replace(
        plan.machine,
        nvme_path=os.path.abspath(path) if path else None,
        huge_pages=not huge_pages_obstacle(),
        malloc=platform.libc_ver()[0] == "glibc" and "malloc.mmap_" not in os.environ.get(HUGE_PAGES_VARIABLE, ""),
        cores=usable_cores(),
        near_cpus=tuple(cpus_beside(describe_drive(Path(path)), allowed)) if path else (),
    )
    return replace(
        plan,
        ranks=len(processes),
        ram_bytes=plan.options.ram or profiled.ram_limit_bytes or unlimited_bytes,
        gpu_bytes=(plan.gpu_bytes or profiled.peak_gpu_bytes) if profiled.observed.on_gpu else None,
        machine=machine,
        profiled=profiled,
        findings=(*plan.findings, *watched.notes(), *_notes(launched, plan)),
    )
