"""Carrying any experiment from its arguments to its published result, however it ends."""

import math
import secrets
import time
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from importlib import import_module
from pathlib import Path
from typing import Generic

from nvmebench import stored
from nvmebench.errors import InputError, Interrupted, NvmebenchError
from nvmebench.host.launchers import is_launched
from nvmebench.observer import SILENT, Observer, command_began
from nvmebench.runs.best import R
from nvmebench.runs.deadline import Deadline
from nvmebench.runs.experiment import Experiment, Planner
from nvmebench.runs.folder import (
    BEST,
    MACHINE,
    PLAN,
    SAMPLES,
    Run,
    create_run,
    discard_run,
    find_run,
    kind_of,
    refuse_used_folder,
    resume_advice,
)
from nvmebench.runs.journal import Journal
from nvmebench.runs.plan import CommonFields, Machine, P
from nvmebench.runs.publish import RunResult, publish
from nvmebench.runs.resuming import check_same_machine, check_same_options, doubled_budgets, refuse_change, with_budgets
from nvmebench.search.budget import Budget, BudgetSpent
from nvmebench.search.samples import Sample
from nvmebench.search.session import DeadEnd, Sampler, Session
from nvmebench.signals import uninterrupted
from nvmebench.units import counted, format_duration
from nvmebench.workers.context import RunContext, open_context
from nvmebench.workers.pool import OutOfTime

_MIN_MEASURING_SECONDS = 1.0


def execute(planner: Planner[P, R], observer: Observer = SILENT) -> RunResult[P, R] | None:
    """Plan a run or resume one, measure it, and publish it. Under a launcher, ranks other than 0 return None."""
    options = planner.options
    began = command_began(observer)
    # A resumed run is not charged for starting again, and gets its deadline once it has.
    with Deadline(began, None if options.resume else options.time_budget_seconds, observer) as deadline:
        return _execute(planner, observer, deadline)


def _execute(planner: Planner[P, R], observer: Observer, deadline: Deadline) -> RunResult[P, R] | None:
    options = planner.options
    run = _open_to_resume(planner, options.resume) if options.resume else None
    if run is None:
        refuse_used_folder(options.out)
    needs = planner.needs(run.plan if run else None)
    # Until all ranks have started, one on another node may be compiling.
    deadline.is_paused = lambda: is_launched(srun=needs.srun)
    with open_context(
        options.directories or [Path(path) for path in (run.plan.directories if run else ())],
        run.plan.ranks if run else options.ranks,
        needs,
        observer,
        allow_busy=options.allow_busy,
        dry_run=options.dry_run,
    ) as context:
        if context is None:
            return None
        if run:
            check_same_machine(run, context.places)
        plan = run.plan if run else planner.make_plan(context, _common_fields(planner, context), observer)
        experiment = planner.experiment(plan)
        if description := experiment.describe(context):
            observer.say(description)
        if options.dry_run:
            return RunResult(plan)
        run = run or create_run(options.out, plan, Machine(tuple(context.places)), anywhere=planner.stores_anywhere)
        measurement = _Measurement(experiment, run, context, observer, deadline)
        measurement.complete()
    try:
        return publish(
            experiment.conclude(measurement.run), observer, measurement.journal.failure, deadline.for_drawing
        )
    except KeyboardInterrupt:
        raise Interrupted(measurement.keep()) from None


def execute_alone(planner: Planner[P, R], observer: Observer = SILENT) -> RunResult[P, R]:
    """For an experiment whose `Needs` rule out a launcher."""
    result = execute(planner, observer)
    assert result is not None
    return result


def _open_to_resume(planner: Planner[P, R], path: Path) -> Run[P]:
    folder = find_run(path)
    refuse_change(folder, "command", kind_of(folder), planner.experiment_type.kind)
    run = planner.experiment_type.open(folder)
    check_same_options(run, planner.options)
    planner.check_same(run)
    return with_budgets(run, planner.options, planner.experiment_type(run.plan).default_budget())


def _common_fields(planner: Planner[P, R], context: RunContext) -> CommonFields:
    return CommonFields(
        kind=planner.experiment_type.kind,
        created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        directories=tuple(dict.fromkeys(place.path for place in context.places)),
        ranks=len({place.rank for place in context.places}) or 1,
        time_budget_seconds=planner.options.time_budget_seconds,
        write_budget_bytes=planner.options.write_budget_bytes,
        launcher=context.launcher,
        torchrun=context.launcher == "torchrun",
        seed=secrets.randbits(32),
    )


def _measuring_seconds(time_budget_seconds: float, overhead: float) -> float:
    """A user's time budget covers the whole command but for compiling."""
    if time_budget_seconds < overhead + _MIN_MEASURING_SECONDS:
        raise InputError(
            f"A time budget of {format_duration(time_budget_seconds)} leaves nothing to measure in: starting and "
            f"reporting take {format_duration(overhead)} here. "
            f"Give --time-budget at least {math.ceil(overhead + 2 * _MIN_MEASURING_SECONDS)}s."
        )
    return time_budget_seconds - overhead


class _Measurement(Generic[P, R]):
    """A run while its journal grows."""

    def __init__(
        self, experiment: Experiment[P, R], run: Run[P], context: RunContext, observer: Observer, deadline: Deadline
    ) -> None:
        self._experiment, self._run, self._context, self._observer = experiment, run, context, observer
        self._deadline = deadline
        try:
            self.journal = Journal(run.folder / SAMPLES, run.samples)
        except OSError as error:
            raise InputError(f"Cannot write to {run.folder}: {error.strerror}. Move it to a writable place.") from error

    @property
    def run(self) -> Run[P]:
        return replace(self._run, samples=self.journal.samples)

    def complete(self) -> None:
        """If it stops early, what there is gets stored, and the exception says how to go on."""
        try:
            self._measure()
            self.journal.close()
        except KeyboardInterrupt:
            with uninterrupted():
                self._context.pool.stop()
                kept = self.keep()
            raise Interrupted(kept or "Nothing had been measured yet.") from None
        except NvmebenchError as error:
            error.args = (f"{error}\n{self.keep(error)}".strip(),)
            raise

    def keep(self, error: NvmebenchError | None = None) -> str:
        run = self.run
        if not run.samples:
            discard_run(run.folder)
            return ""
        with suppress(OSError):
            stored.save(self._experiment.conclude(run).best, run.folder / BEST)
        flags = doubled_budgets(run.plan, self._experiment.default_budget()) if isinstance(error, BudgetSpent) else ()
        advice = "" if isinstance(error, DeadEnd) else resume_advice(run.folder, run.plan, flags)
        kept = f"{run.folder} keeps {counted(len(run.samples), 'sample')}."
        return f"{kept} {advice or 'Its best.json holds the leader so far.'}"

    def _measure(self) -> None:
        experiment, observer = self._experiment, self._observer
        for finding in experiment.conclude(replace(self._run, samples=[])).best.findings:
            if finding.severity == "warning":
                observer.warn(finding)
        experiment.import_samples(self._context, self.journal, observer)
        sampler = experiment.sampler(self._context, observer)
        if sampler is None:
            return
        self._start(sampler)
        plan, deadline = self._run.plan, self._deadline

        def move_deadline(spent_seconds: float = 0.0) -> None:
            if plan.time_budget_seconds:
                deadline.at = time.monotonic() + session.left.seconds - spent_seconds + deadline.ending_seconds

        def record(sample: Sample) -> None:
            self.journal.append(sample)
            if sampler.has_compiled():
                move_deadline(sample.spent_seconds)

        session = Session(
            sampler,
            experiment.cost_model(),
            Budget(plan.measuring_seconds, plan.write_budget_bytes or experiment.default_budget().written_bytes),
            plan.seed,
            observer=observer,
            recorded=self.journal.samples,
            record=record,
            unrecorded_bytes=self.journal.unrecorded_bytes,
            before_writing=self.journal.before_writing,
        )
        move_deadline()
        deadline.is_paused = sampler.has_compiled
        experiment.search(session)

    def _start(self, sampler: Sampler) -> None:
        """Start the sampler, and store what only then is known: the time left to measure in, and the NUMA nodes."""
        pool, plan, deadline = self._context.pool, self._run.plan, self._deadline
        pool.deadline = deadline.for_drawing
        deadline.is_paused = lambda: pool.in_cluster or pool.is_compiling or pool.compile_seconds > 0
        sampler.start()
        # These take a second to import, which is free while the workers import torch.
        for module in ("nvmebench.runs.report", "scipy.special"):
            if time.monotonic() + deadline.ending_seconds < pool.deadline:
                import_module(module)
        try:
            sampler.wait_until_ready()
        except OutOfTime:
            raise InputError(
                f"The time budget of {format_duration(plan.time_budget_seconds or 0)} would not even let DeepSpeed "
                "start here. Raise --time-budget."
            ) from None
        startup_seconds = time.monotonic() - deadline.began - pool.compile_seconds
        deadline.started(startup_seconds)
        if not plan.measuring_seconds:
            seconds = self._experiment.default_budget().seconds
            if plan.time_budget_seconds:
                seconds = _measuring_seconds(plan.time_budget_seconds, startup_seconds + deadline.ending_seconds)
            plan = replace(plan, measuring_seconds=seconds)
        places = (replace(place, numa_node=pool.numa_nodes.get(place.rank)) for place in self._context.places)
        self._run = replace(self._run, plan=plan, machine=Machine(tuple(places)))
        with suppress(OSError):
            stored.save(self._run.machine, self._run.folder / MACHINE)
            stored.save(plan, self._run.folder / PLAN)
