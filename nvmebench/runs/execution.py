"""Carrying a run from its folder to its result, the same way for every kind, however it ends."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

from nvmebench.errors import InputError, Interrupted, NvmebenchError
from nvmebench.files import replace_file
from nvmebench.measure.sampler import TeamSampler
from nvmebench.measure.site import Site
from nvmebench.observer import Observer
from nvmebench.runs import stored
from nvmebench.runs.best import Best
from nvmebench.runs.conclusion import Conclusion, conclude
from nvmebench.runs.folder import BEST, MACHINE, PLAN, REPORT, SAMPLES, Run, copy_best, discard_run, is_default_folder
from nvmebench.runs.journal import Journal, RecordingSampler
from nvmebench.runs.plan import Machine, Plan
from nvmebench.search.protocol import Budget
from nvmebench.search.session import BudgetSpent, Session
from nvmebench.search.sizing import write_budget
from nvmebench.shell import command_line
from nvmebench.signals import uninterrupted
from nvmebench.units import format_duration

_DEFAULT_SECONDS = 180.0
_LONG_DEFAULT_SECONDS = 3600.0
# Starting Python before `began`, and stopping the ranks and drawing the report afterwards.
_ENDING_SECONDS = 3.0


@dataclass(frozen=True)
class RunResult:
    """A dry run has only the plan. `problem` says why the folder is incomplete, if it is."""

    plan: Plan
    conclusion: Conclusion | None = None
    best_path: Path | None = None
    problem: str | None = None

    @property
    def best(self) -> Best | None:
        return self.conclusion.best if self.conclusion else None

    @property
    def folder(self) -> Path | None:
        return self.conclusion.run.folder if self.conclusion else None


def publish(run: Run, observer: Observer, failure: OSError | None = None) -> RunResult:
    """Write best.json and the report. The result is returned even if neither can be written."""
    from nvmebench.report.content import content_of  # Slow to import, and a dry run draws nothing.
    from nvmebench.report.page import render_page

    conclusion = conclude(run)
    best_path: Path | None = None
    try:
        stored.save(conclusion.best, run.folder / BEST)
        best_path = run.folder / BEST
        if is_default_folder(run.folder) and run.plan.kind != "checkpoint":
            refusal = copy_best(conclusion.best)
            if refusal:
                observer.warn(refusal)
            else:
                best_path = Path(BEST)
        observer.progress("Drawing the report", 0, None)
        replace_file(run.folder / REPORT, render_page(content_of([conclusion])).encode())
    except OSError as error:
        failure = failure or error
    except KeyboardInterrupt:
        raise Interrupted(_keep(run)) from None
    if failure is None:
        return RunResult(run.plan, conclusion, best_path)
    problem = f"{run.folder} could not be written to the end ({failure.strerror}). Keep the result above."
    return RunResult(run.plan, conclusion, best_path, problem)


def _keep(run: Run, *, resumable: bool = True) -> str:
    """Store what there is of a run that stopped early, and say how to go on."""
    if not run.samples:
        discard_run(run)
        return ""
    with suppress(OSError):
        stored.save(conclude(run).best, run.folder / BEST)
    kept = f"{len(run.samples)} samples are kept in {run.folder}."
    if run.plan.kind in ("tune", "import") or not resumable:
        return f"{kept} Its best.json holds the leader so far."
    launcher = " under the same torchrun command" * run.plan.torchrun
    return f"{kept} Continue{launcher} with: {command_line('nvmebench', run.plan.kind, '--resume', run.folder)}"


def _with_time(plan: Plan, startup_seconds: float) -> Plan:
    """A user's time budget covers the whole command but for compiling. The default ones only bound the measuring."""
    if plan.time_budget_seconds is None:
        exhaustive = plan.strategy == "grid" or plan.engine == "gds" or plan.limits.io_bytes or plan.kind != "sweep"
        return replace(plan, measuring_seconds=_LONG_DEFAULT_SECONDS if exhaustive else _DEFAULT_SECONDS)
    overhead = startup_seconds + _ENDING_SECONDS
    if plan.time_budget_seconds < overhead + 1:
        raise InputError(
            f"A time budget of {format_duration(plan.time_budget_seconds)} leaves nothing to measure in: starting and "
            f"reporting take {format_duration(overhead)} here. Give --time-budget at least {math.ceil(overhead + 2)}s."
        )
    return replace(plan, measuring_seconds=plan.time_budget_seconds - overhead)


def measure(
    run: Run,
    site: Site,
    sampler: TeamSampler,
    search: Callable[[Session], None],
    observer: Observer,
    began: float,
) -> tuple[Run, OSError | None]:
    """Start the ranks and search, replaying whatever the run already holds. Also returns any failure to record."""
    try:
        journal = Journal(run.folder / SAMPLES, run.samples)
    except OSError as error:
        raise InputError(f"Cannot write to {run.folder}: {error.strerror}. Move it to a writable place.") from error
    for finding in conclude(replace(run, samples=[])).best.findings:
        if finding.severity == "warning":
            observer.warn(finding)
    try:
        site.team.start()
        # The report's libraries take a second to import, which is free while the ranks import torch.
        for module in ("nvmebench.report.page", "scipy.special"):
            import_module(module)
        machine = Machine(tuple(sampler.start()))
        if not run.plan.measuring_seconds:
            run = replace(run, plan=_with_time(run.plan, time.monotonic() - began - site.team.compile_seconds))
        run = replace(run, machine=machine)
        with suppress(OSError):
            stored.save(run.machine, run.folder / MACHINE)
            stored.save(run.plan, run.folder / PLAN)
        plan = run.plan
        budget = Budget(plan.measuring_seconds, write_budget(plan.limits, plan.ranks))
        search(Session(RecordingSampler(sampler, journal), plan.workload, plan.ranks, budget, plan.seed, observer))
    except KeyboardInterrupt:
        with uninterrupted():
            site.team.stop()
            kept = _keep(replace(run, samples=journal.samples))
        raise Interrupted(kept or "Nothing had been measured yet.") from None
    except NvmebenchError as error:
        kept = _keep(replace(run, samples=journal.samples), resumable=not isinstance(error, BudgetSpent))
        error.args = (f"{error}\n{kept}".strip(),)
        raise
    return replace(run, samples=journal.samples), journal.failure
