"""`optimize`: from the user's arguments, through the first launch, to a stored run."""

import os
import secrets
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from nvmebench.arguments import StrPath
from nvmebench.commands.optimize.arguments import DEFAULT_STEPS, Asked, parse_asked
from nvmebench.commands.optimize.candidates import Candidates
from nvmebench.commands.optimize.drive import short_sweep, speeds_in
from nvmebench.commands.optimize.experiment import Optimize
from nvmebench.commands.optimize.first_launch import FirstLaunch
from nvmebench.commands.optimize.observing import with_launch
from nvmebench.commands.optimize.plan import (
    BASELINE,
    MAX_LAUNCHES,
    STAGE,
    Offers,
    OptimizePlan,
    OptimizeResult,
)
from nvmebench.commands.optimize.proposal import Proposal
from nvmebench.commands.optimize.space import Space
from nvmebench.commands.optimize.stand_in import make_stand_in, stand_in_command, uncertainty
from nvmebench.commands.optimize.standings import Standings
from nvmebench.commands.recommendation import read_drive_result
from nvmebench.config.launchers.locate import open_config
from nvmebench.errors import InputError, Interrupted
from nvmebench.findings import Finding
from nvmebench.host.launchers import current_launch
from nvmebench.host.limits import spare_ram_bytes
from nvmebench.host.scratch import clear_leftovers, scratch_folder
from nvmebench.jobs.command_plan import check_same_command, command_needs
from nvmebench.jobs.guard import Guard
from nvmebench.jobs.launcher import Command, forecast
from nvmebench.jobs.limits import reserved_ram_bytes
from nvmebench.jobs.losses import obstacle_to_comparing
from nvmebench.jobs.named_files import fingerprint, swap_directories
from nvmebench.jobs.redaction import Redaction
from nvmebench.jobs.samples import outcome_of
from nvmebench.jobs.steps import WARM_UP_STEPS
from nvmebench.observer import SILENT, Observer, command_began
from nvmebench.runs.execute import execute_alone
from nvmebench.runs.experiment import Planner
from nvmebench.runs.folder import Run, refuse_unwritable
from nvmebench.runs.plan import CommonFields
from nvmebench.runs.publish import RunResult
from nvmebench.runs.resuming import exact_size, refuse_change, unless_default
from nvmebench.search.budget import UNLIMITED_BYTES, UNLIMITED_SECONDS, Budget
from nvmebench.search.samples import Request, Sample
from nvmebench.units import counted, format_size
from nvmebench.workers.context import Needs, RunContext
from nvmebench.zero.estimate import Machine
from nvmebench.zero.job import Job
from nvmebench.zero.paths import nearest_folder
from nvmebench.zero.reading import describe_job, read_known_job

# Of what the machine has free, unless --ram is given.
_DEFAULT_RAM_SHARE = 0.9
# Of a time budget, for ending the last launch and drawing the report.
_ENDING_SECONDS = 8.0
# A launch writes its swap files once, and again in each step. The fewest launches for a verdict are six.
_MIN_LAUNCHES = 6


class _OptimizePlanner(Planner[OptimizePlan, OptimizeResult]):
    experiment_type = Optimize
    stores_anywhere = True

    def __init__(self, asked: Asked, stack: ExitStack, observer: Observer) -> None:
        super().__init__(asked.run)
        self._asked, self._stack, self._observer = asked, stack, observer
        self._began = command_began(observer)
        self._first: Sample | None = None
        # Until `execute` adds the fields that all plans have.
        self._draft: OptimizePlan | None = None

    @cached_property
    def _guard(self) -> Guard:
        return Guard(self._asked.command or [sys.executable], self._asked.guard, allow_busy=self.options.allow_busy)

    def _claim(self, directories: Iterable[Path]) -> None:
        for finding in self._guard.claim(self._stack, directories):
            self._observer.warn(finding)

    def _command(self, plan: OptimizePlan) -> Command:
        if self._asked.command or not plan.stand_in:
            return Command(self._asked.command or (), plan.steps, self._guard, self._observer)
        clear_leftovers(Path(tempfile.gettempdir()))
        folder = self._stack.enter_context(scratch_folder(Path(tempfile.gettempdir())))
        return stand_in_command(plan.stand_in, folder, plan.steps, self._guard, self._observer)

    def _left(self, written_bytes: float = 0) -> Budget:
        options = self.options
        seconds = (options.time_budget_seconds or UNLIMITED_SECONDS) - (time.monotonic() - self._began)
        return Budget(seconds - _ENDING_SECONDS, (options.write_budget_bytes or UNLIMITED_BYTES) - written_bytes)

    def _known(self) -> tuple[Job | None, list[Finding]]:
        """The job as CONFIG and --model show it."""
        asked = self._asked
        if not asked.config:
            return None, []
        open_config(asked.config)  # Also without --model, a CONFIG that is none is refused.
        if not asked.model:
            return None, []
        job = read_known_job(asked.config)
        if job.stage != 3:
            raise InputError(f"{asked.config} has ZeRO stage {job.stage}, and only stage 3 is tuned. Set that first.")
        job, inferred = describe_job(job, asked.model, asked.flags, ranks=asked.run.ranks)
        return replace(job, other_ranks=0), inferred

    def _describe(self, plan: OptimizePlan, known: Job | None) -> str:
        job = " ".join(plan.job) or f"{known.layout.model.name if known else ''} in {counted(plan.ranks, 'rank')}"
        lines = [
            f"Tuning {job} within {format_size(plan.ram_bytes)} of RAM: at most {MAX_LAUNCHES} launches, each stopped "
            f"after {WARM_UP_STEPS} warm-up steps and {counted(plan.steps, 'timed step')}.",
            "Batch sizes, precision and the optimizer stay as they are, and so does your config's file.",
        ]
        return "\n".join([*lines, str(self._guard)] if plan.job else lines)

    def prepare(self) -> None:
        """All that comes before the run folder: only a launch shows the job's model, ranks and drive."""
        asked, observer = self._asked, self._observer
        refuse_unwritable(asked.run.out)
        recommended = read_drive_result(asked.best) if asked.best else None
        known, findings = self._known()
        path = asked.nvme_path or (recommended.best.nvme_path if recommended and recommended.best else None)
        free = spare_ram_bytes() - reserved_ram_bytes()
        ram, stand_in, share = asked.ram_bytes or int(_DEFAULT_RAM_SHARE * free), None, 1.0
        if known and not asked.command:
            swap_bytes = self._left().written_bytes / _MIN_LAUNCHES / (1 + WARM_UP_STEPS + asked.steps)
            stand_in, share = make_stand_in(_absolute(known), free, swap_bytes, is_for_here=ram <= free)
            known = replace(known, config=stand_in.config)
            findings.append(uncertainty(stand_in))
        job = Redaction(asked.command, os.environ).command() if asked.command else ()
        seed = secrets.randbits(32)
        plan = self._draft = OptimizePlan(
            kind=Optimize.kind,
            created="",
            command=("optimize", *asked.words, *(("--", *job) if job else ())),
            directories=(),
            ranks=known.ranks if known else asked.run.ranks or 1,
            baseline=BASELINE,
            findings=tuple(findings),
            seed=seed,
            job=job,
            fingerprint=fingerprint(asked.command or (), [asked.config], seed),
            working_directory=os.getcwd(),
            steps=asked.steps,
            ram_bytes=ram,
            gpu_bytes=asked.gpu_bytes,
            keep_layout=asked.keep_layout,
            allow_pipelining=asked.allow_pipelining,
            stock=asked.stock,
            config_file=asked.config_file(),
            offers=Offers(ram_bytes=free),
            stand_in=stand_in,
        )
        observer.say(self._describe(plan, known))
        if asked.run.dry_run:
            return
        self._claim([*swap_directories(plan.config_file), *([nearest_folder(path)] if path else [])])
        command = self._command(plan)
        first = FirstLaunch(
            command, self._left(), Machine.here(ram_bytes=free, nvme_path=path), share, stock=asked.stock
        )
        launched = first.run(known, plan.ranks, keep_layout=asked.keep_layout)
        self._claim(map(nearest_folder, launched.watched.drives))
        plan = with_launch(plan, launched, known if share < 1 else None, path)
        if asked.run.ranks not in (None, plan.ranks):
            raise InputError(f"The job has {counted(plan.ranks, 'rank')}, not {asked.run.ranks}. Leave out --ranks.")
        plan = replace(
            plan, earlier_launches=first.launches - 1, keep_layout=plan.keep_layout or first.loads_checkpoint
        )
        sample = command.sample(Request(STAGE, BASELINE, "step", process=f"{STAGE}-0"), launched)
        observer.say(f"  {outcome_of(sample)}")
        written = int(first.spent.written_bytes)
        candidates, can_compare = Candidates(plan), not obstacle_to_comparing([sample], BASELINE)
        if can_compare:
            observer.say(forecast(launched.spent, MAX_LAUNCHES - first.launches, self._left(written)))
        if recommended:
            plan = replace(plan, drive=speeds_in(recommended, candidates.baseline.job.aio))
        elif can_compare and plan.offers.nvme_path and _needs_nvme(candidates, sample):
            folder, own = nearest_folder(plan.offers.nvme_path), candidates.baseline.job.aio
            drive, by_sweep, notes = short_sweep(
                folder, own, plan.ranks, self._left(written), observer, allow_busy=asked.run.allow_busy
            )
            plan, written = replace(plan, drive=drive, findings=(*plan.findings, *notes)), written + by_sweep
        self._first = replace(sample, written_bytes=written)
        self._draft = plan
        paths = [*launched.watched.drives, *filter(None, [plan.offers.nvme_path])]
        self.options = replace(self.options, directories=tuple(dict.fromkeys(map(nearest_folder, paths))))

    def needs(self, resumed: OptimizePlan | None) -> Needs:
        return command_needs(resumed.directories if resumed else self.options.directories)

    def make_plan(self, context: RunContext, common: CommonFields, observer: Observer) -> OptimizePlan:
        assert self._draft
        fields: dict[str, Any] = {**common, "ranks": self._draft.ranks, "seed": self._draft.seed}
        if self._first and self.options.time_budget_seconds:
            fields["measuring_seconds"] = max(0.0, self._left().seconds) + self._first.spent_seconds
        return replace(self._draft, **fields)

    def check_same(self, run: Run[OptimizePlan]) -> None:
        asked, folder, plan = self._asked, run.folder, run.plan
        check_same_command(run, asked.command, asked.config)
        refuse_change(folder, "--ram", plan.ram_bytes, asked.ram_bytes, exact_size)
        refuse_change(folder, "--gpu-memory", plan.gpu_bytes, asked.gpu_bytes, exact_size)
        refuse_change(folder, "number of steps", plan.steps, unless_default(asked.steps, DEFAULT_STEPS))
        refuse_change(folder, "--keep-layout", plan.keep_layout, asked.keep_layout or None)
        refuse_change(folder, "--allow-pipelining", plan.allow_pipelining, asked.allow_pipelining or None)
        refuse_change(folder, "--stock", plan.stock, asked.stock or None)
        for flag, value in (("--model", asked.model), ("--best", asked.best), ("--nvme-path", asked.nvme_path)):
            refuse_change(folder, flag, plan.flag(flag), value and str(value))

    def experiment(self, plan: OptimizePlan) -> Optimize:
        return Optimize(plan, None if self.options.dry_run else self._command(plan), self._first)


def _absolute(job: Job) -> Job:
    """The stand-in runs in a folder of its own."""
    paths = {block: job.nvme_path(block) for block in job.swapping}
    return job.changed({f"{block}.nvme_path": os.path.abspath(path) for block, path in paths.items() if path})


def _needs_nvme(candidates: Candidates, first: Sample) -> bool:
    proposal = Proposal(Space(candidates), Standings(candidates, [first]), 0)
    return all(candidate.uses_nvme for candidate in proposal.scores if proposal.excess(candidate) <= 1)


def optimize_job(
    config: StrPath | None = None,
    command: Sequence[StrPath] | str | None = None,
    *,
    model: StrPath | None = None,
    ranks: int | None = None,
    inference: bool = False,
    gradient_checkpointing: bool = False,
    lora: int | None = None,
    dtype: str | None = None,
    ram: int | str | None = None,
    gpu_memory: int | str | None = None,
    best: StrPath | None = None,
    nvme_path: StrPath | None = None,
    keep_layout: bool = False,
    allow_pipelining: bool = False,
    stock: bool = False,
    steps: int = DEFAULT_STEPS,
    timeout: float | None = None,
    unguarded: bool = False,
    time_budget: float | None = None,
    write_budget: int | None = None,
    allow_busy: bool = False,
    out: StrPath | None = None,
    resume: StrPath | None = None,
    dry_run: bool = False,
    observer: Observer = SILENT,
) -> RunResult[OptimizePlan, OptimizeResult]:
    """Tune the offload config of the job that `command` launches, or of `config` with `model`. No file is edited."""
    arguments = {name: value for name, value in locals().items() if name != "observer"}
    asked = parse_asked(**arguments)
    if launch := current_launch(srun=False):
        raise InputError(f"`optimize` starts the job's ranks itself. Put `nvmebench optimize --` before {launch.name}.")
    with ExitStack() as stack:
        planner = _OptimizePlanner(asked, stack, observer)
        try:
            if not asked.run.resume:
                planner.prepare()
        except KeyboardInterrupt:
            raise Interrupted("The job was stopped, and nothing was stored.") from None
        return execute_alone(planner, observer)
