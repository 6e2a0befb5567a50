"""A run while a command takes its samples. However the command ends, what was measured is stored."""

import math
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Generic

from nvmebench import stored
from nvmebench.errors import InputError, Interrupted, NvmebenchError
from nvmebench.files import replace_file
from nvmebench.flags import BudgetedOptions, ResumableOptions, RunOptions
from nvmebench.host.ranks import RankInfo
from nvmebench.observer import Observer
from nvmebench.runs import folder as folders
from nvmebench.runs.best import R
from nvmebench.runs.deadline import Deadline
from nvmebench.runs.folder import BEST, PLAN, REPORT, SAMPLES
from nvmebench.runs.journal import Journal
from nvmebench.runs.plan import CommonFields, P
from nvmebench.runs.resuming import check_same_machine, doubled_budgets, open_to_resume
from nvmebench.runs.run import Conclusion, Kind, Run
from nvmebench.search.budget import Budget, BudgetSpent, CostModel
from nvmebench.search.samples import Sample
from nvmebench.search.session import DeadEnd, Sampler, Session
from nvmebench.shell import command_line
from nvmebench.signals import uninterrupted
from nvmebench.units import counted, format_duration

_MIN_MEASURING_SECONDS = 1.0


@dataclass(frozen=True, repr=False)
class RunResult(Generic[P, R]):
    """A dry run has only the plan. `problem` says why the folder is incomplete, if it is."""

    plan: P
    conclusion: Conclusion[P, R] | None = None
    best_path: Path | None = None
    problem: str | None = None

    @property
    def best(self) -> R | None:
        return self.conclusion.best if self.conclusion else None

    @property
    def folder(self) -> Path | None:
        return self.conclusion.run.folder if self.conclusion else None

    @property
    def report_path(self) -> Path | None:
        return self.folder / REPORT if self.folder and not self.problem else None

    def __repr__(self) -> str:
        """Short, since a notebook shows this."""
        if self.conclusion is None:
            return f"The plan for: {command_line('nvmebench', *self.plan.command)}"
        from nvmebench.runs.report import warnings_of  # Slow to import, and a dry run needs no report.

        report = self.conclusion.report()
        lines = [report.headline, *report.remarks, *map(str, warnings_of(report.best))]
        return "\n".join([*lines, self.problem or f"Report: {self.report_path}"])


def _measuring_seconds(time_budget_seconds: float, overhead: float) -> float:
    """A user's time budget covers the whole command but for compiling."""
    if time_budget_seconds < overhead + _MIN_MEASURING_SECONDS:
        raise InputError(
            f"A time budget of {format_duration(time_budget_seconds)} leaves nothing to measure in: starting and "
            f"reporting take {format_duration(overhead)} here. "
            f"Give --time-budget at least {math.ceil(overhead + 2 * _MIN_MEASURING_SECONDS)}s."
        )
    return time_budget_seconds - overhead


class ActiveRun(Generic[P, R]):
    """A command calls `locate`, `begin`, `session` or `journal.append`, and `publish`, in that order."""

    def __init__(self, kind: Kind[P, R], options: RunOptions, observer: Observer, deadline: Deadline) -> None:
        self.kind, self.options, self.observer, self.deadline = kind, options, observer, deadline
        # What the command holds while it measures, such as drives, scratch folders and processes.
        self.resources = ExitStack()
        self.resumed: Run[P] | None = None
        if isinstance(options, ResumableOptions) and options.resume:
            self.resumed = open_to_resume(kind, options.resume, options)
        else:
            folders.refuse_used_folder(options.out)
        self._places: Sequence[RankInfo] = ()
        self._launcher = ""
        self._run: Run[P] | None = None
        self.journal: Journal

    @property
    def so_far(self) -> Run[P]:
        assert self._run
        return replace(self._run, samples=self.journal.samples)

    def locate(self, places: Sequence[RankInfo], launcher: str = "") -> None:
        """Say where the ranks measure. A resumed run must be where it was."""
        if self.resumed:
            check_same_machine(self.resumed, places)
        self._places, self._launcher = places, launcher

    def plan_fields(self, options: RunOptions) -> CommonFields:
        """`options` are the command's own, in the form in which they may be stored."""
        options, budgeted = options.as_stored(), options if isinstance(options, BudgetedOptions) else None
        return CommonFields(
            kind=self.kind.name,
            created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            options=options,
            command=(self.kind.name.split()[0], *options.words()),
            directories=tuple(dict.fromkeys(place.path for place in self._places)),
            ranks=len({place.rank for place in self._places}) or 1,
            time_budget_seconds=budgeted.time_budget if budgeted else None,
            write_budget_bytes=budgeted.write_budget if budgeted else None,
            launcher=self._launcher,
            seed=secrets.randbits(32),
            resumable=isinstance(options, ResumableOptions),
        )

    def begin(self, plan: P, *, anywhere: bool = False) -> None:
        """Make the run's folder, or go on in a resumed one. With `anywhere`, a temporary folder will do."""
        run = self.resumed or folders.create_run(self.kind, self.options.out, plan, self._places, anywhere=anywhere)
        try:
            self.journal = Journal(run.folder / SAMPLES, run.samples)
        except OSError as error:
            raise InputError(f"Cannot write to {run.folder}: {error.strerror}. Move it to a writable place.") from error
        self._run = run
        for finding in replace(run, samples=[]).conclude().best.findings:
            if finding.severity == "warning":
                self.observer.warn(finding)

    def store_places(self, places: Sequence[RankInfo]) -> None:
        """For what is only known of the ranks once they have started."""
        self._run = replace(self.so_far, places=places)
        with suppress(OSError):
            folders.save_places(self._run.folder, places)

    def _settle_time(self, compile_seconds: float) -> P:
        """Store how much of the time budget is left to measure in, now that start-up is over."""
        run, deadline = self.so_far, self.deadline
        plan, startup_seconds = run.plan, time.monotonic() - deadline.began - compile_seconds
        deadline.started(startup_seconds)
        if not plan.measuring_seconds:
            seconds = self.kind.default_budget(plan).seconds
            if plan.time_budget_seconds:
                seconds = _measuring_seconds(plan.time_budget_seconds, startup_seconds + deadline.ending_seconds)
            plan = replace(plan, measuring_seconds=seconds)
        self._run = replace(run, plan=plan)
        if plan != folders.read_plan(run.folder, self.kind.plan_type):
            with suppress(OSError):
                stored.save(plan, run.folder / PLAN)
        return plan

    def session(self, sampler: Sampler, costs: CostModel, compile_seconds: float = 0.0) -> Session:
        """The session that a search takes its samples from. It journals each, and keeps to the budgets."""
        plan, deadline, journal = self._settle_time(compile_seconds), self.deadline, self.journal

        def move_deadline(spent_seconds: float = 0.0) -> None:
            if plan.time_budget_seconds:
                deadline.at = time.monotonic() + session.left.seconds - spent_seconds + deadline.ending_seconds

        def record(sample: Sample) -> None:
            journal.append(sample)
            if sampler.has_compiled():
                move_deadline(sample.spent_seconds)

        session = Session(
            sampler,
            costs,
            Budget(plan.measuring_seconds, plan.write_budget_bytes or self.kind.default_budget(plan).written_bytes),
            plan.seed,
            observer=self.observer,
            recorded=journal.samples,
            record=record,
            unrecorded_bytes=journal.unrecorded_bytes,
            before_writing=journal.before_writing,
        )
        move_deadline()
        deadline.is_paused = sampler.has_compiled
        return session

    def _copy_best(self, conclusion: Conclusion[P, R]) -> Path:
        """The path under which the user is shown best.json."""
        folder = conclusion.run.folder
        if not (self.kind.copies_best and folders.is_default_folder(folder)):
            return folder / BEST
        if refusal := folders.copy_best(conclusion.best):
            self.observer.warn(refusal)
            return folder / BEST
        return Path(BEST)

    def _draw_report(self, conclusion: Conclusion[P, R]) -> None:
        from nvmebench.report.formats import render_page  # Slow to import, and a dry run draws nothing.

        self.observer.progress("Drawing the report", 0, None)
        content = conclusion.report().content(self.deadline.for_drawing)
        for finding in content.findings:
            if finding not in conclusion.best.findings:
                self.observer.warn(finding)
        replace_file(conclusion.run.folder / REPORT, render_page(content).encode())

    def publish(self) -> RunResult[P, R]:
        """Let go of the resources, and write best.json and the report. The result is returned even if that fails."""
        self.journal.close()
        self.resources.close()
        conclusion, failure = self.so_far.conclude(), self.journal.failure
        folder, best_path, problem = conclusion.run.folder, None, None
        try:
            stored.save(conclusion.best, folder / BEST)
            best_path = folder / BEST
            best_path = self._copy_best(conclusion)
            self._draw_report(conclusion)
        except OSError as error:
            failure = failure or error
        except Exception as error:
            problem = f"The report could not be drawn ({type(error).__name__}: {error}). The result above stands."
        if failure:
            problem = f"{folder} could not be written to the end ({failure.strerror}). Keep the result above."
        return RunResult(conclusion.run.plan, conclusion, best_path, problem)

    def keep(self, error: BaseException) -> str:
        """Store the conclusion of a run that ends early, and say how to go on. One without samples is removed."""
        if self._run is None:
            return ""
        run = self.so_far
        if not run.samples:
            folders.discard_run(run.folder)
            return ""
        with suppress(OSError):
            stored.save(run.conclude().best, run.folder / BEST)
        flags = doubled_budgets(run) if isinstance(error, BudgetSpent) else ()
        advice = "" if isinstance(error, DeadEnd) else run.plan.resume_advice(run.folder, *flags)
        kept = f"{run.folder} keeps {counted(len(run.samples), 'sample')}."
        return f"{kept} {advice or 'Its best.json holds the leader so far.'}"


@contextmanager
def start_run(kind: Kind[P, R], options: RunOptions, observer: Observer) -> Iterator[ActiveRun[P, R]]:
    """A new run, or the one that the options resume. If the block ends early, its exception says how to go on."""
    # A resumed run is not charged for starting again, and gets its deadline once it has.
    seconds = options.time_budget if isinstance(options, BudgetedOptions) and not options.resume else None
    with Deadline(observer.began or time.monotonic(), seconds, observer) as deadline:
        run = ActiveRun(kind, options, observer, deadline)
        try:
            with run.resources:
                yield run
        except KeyboardInterrupt as error:
            with uninterrupted():
                kept = run.keep(error)
            raise Interrupted(kept or "Nothing had been measured yet, so nothing was stored.") from None
        except NvmebenchError as error:
            error.args = (f"{error}\n{run.keep(error)}".strip(),)
            raise
