"""The steps of `optimize`: launch the user's job, learn the drive's speeds, search, confirm, and publish."""

import math
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

from nvmebench.arguments import optional
from nvmebench.change import Change
from nvmebench.commands.launching import check_same_command, claim_drives, guard_for, without_secrets
from nvmebench.commands.optimize.candidates import Candidates
from nvmebench.commands.optimize.conclusion import conclude
from nvmebench.commands.optimize.drive import short_sweep, speeds_in
from nvmebench.commands.optimize.first_launch import WITHOUT_ZERO, FirstLaunch, with_launch
from nvmebench.commands.optimize.plan import BASELINE, MAX_LAUNCHES, STAGE, OptimizePlan, OptimizeResult
from nvmebench.commands.optimize.proposal import Proposal
from nvmebench.commands.optimize.ranking import LaunchRanking
from nvmebench.commands.optimize.search import Search
from nvmebench.commands.optimize.stand_in import make_stand_in, uncertainty
from nvmebench.commands.options import OptimizeOptions
from nvmebench.commands.recommendation import Recommendation, read_drive_result
from nvmebench.config.launchers.locate import open_config
from nvmebench.errors import InputError
from nvmebench.findings import Finding
from nvmebench.flags import with_keywords
from nvmebench.jobs import synthetic
from nvmebench.jobs.launch_line import config_file, fingerprint, swap_directories
from nvmebench.jobs.launcher import LaunchCosts, Launcher, LaunchSampler, forecast, identity
from nvmebench.jobs.messages import WARM_UP_STEPS
from nvmebench.jobs.samples import change_of, obstacle_to_comparing, outcome_of
from nvmebench.observer import Observer
from nvmebench.runs.active import ActiveRun, RunResult, start_run
from nvmebench.runs.folder import SAMPLES, refuse_unwritable
from nvmebench.runs.resuming import refuse_change
from nvmebench.runs.run import Kind
from nvmebench.runtime.node_ram import reserved_ram_bytes, spare_ram_bytes
from nvmebench.search.budget import UNLIMITED_BYTES, UNLIMITED_SECONDS, Budget
from nvmebench.search.samples import Request, Sample
from nvmebench.units import counted, format_size
from nvmebench.zero.estimate import OFFERED_RAM_SHARE, Machine
from nvmebench.zero.job import Job
from nvmebench.zero.paths import nearest_folder, parse_nvme_path
from nvmebench.zero.reading import describe_job, read_known_job
from nvmebench.zero.traffic import launch_bytes

# Of a time budget, for ending the last launch and drawing the report.
_ENDING_SECONDS = 8.0
# A launch writes its swap files once, and again in each step. The fewest launches for a verdict are six.
_MIN_LAUNCHES = 6

_Run = ActiveRun[OptimizePlan, OptimizeResult]


def _is_launch(plan: OptimizePlan, sample: Sample) -> bool:
    has_figures = sample.rank_steps and sample.peak_ram_bytes > 0 <= sample.peak_gpu_bytes
    return bool(plan.profiled and sample.change and (sample.error or has_figures))


OPTIMIZE = Kind[OptimizePlan, OptimizeResult](
    name="optimize",
    plan_type=OptimizePlan,
    could_have_taken=_is_launch,
    conclude=conclude,
    report="nvmebench.commands.optimize.report:report",
    copies_best=True,
)


def _left(run: _Run, options: OptimizeOptions, written_bytes: float = 0) -> Budget:
    seconds = (options.time_budget or UNLIMITED_SECONDS) - (time.monotonic() - run.deadline.began)
    return Budget(seconds - _ENDING_SECONDS, (options.write_budget or UNLIMITED_BYTES) - written_bytes)


def _known_job(options: OptimizeOptions) -> tuple[Job | None, list[Finding]]:
    """The job as CONFIG and --model show it."""
    if not options.config:
        return None, []
    open_config(options.config)  # Also without --model, a CONFIG that is none is refused.
    if not options.model:
        return None, []
    job = read_known_job(options.config)
    if not job.stage:
        raise InputError(f"{options.config} {WITHOUT_ZERO}")
    job, inferred = describe_job(job, options.model, options.job_flags, ranks=options.ranks)
    return replace(job, other_ranks=0), inferred


def _first_plan(run: _Run, options: OptimizeOptions) -> tuple[OptimizePlan, Job | None, float]:
    """What is known before any launch: the plan, the job, and the share of its model that will be launched."""
    known, findings = _known_job(options)
    free = spare_ram_bytes() - reserved_ram_bytes()
    ram, stand_in, share = options.ram or int(OFFERED_RAM_SHARE * free), None, 1.0
    if known and not options.command:
        swap_bytes = _left(run, options).written_bytes / _MIN_LAUNCHES / (1 + WARM_UP_STEPS + options.steps)
        stand_in, share = make_stand_in(known, free, swap_bytes, is_for_here=ram <= free)
        known = replace(known, config=stand_in.config)
        findings.append(uncertainty(stand_in))
    common = run.plan_fields(without_secrets(options))
    common["ranks"] = known.ranks if known else options.ranks or 1
    plan = OptimizePlan(
        **common,
        baseline=BASELINE,
        findings=tuple(findings),
        fingerprint=fingerprint(options.command or (), [options.config], common["seed"]),
        working_directory=os.getcwd(),
        ram_bytes=ram,
        gpu_bytes=options.gpu_memory,
        keep_layout=options.keep_layout,
        config_file=str(options.config) if options.config else config_file(options.command or ()),
        machine=Machine(ram_bytes=free),
        stand_in=stand_in,
    )
    return plan, known, share


def _describe(plan: OptimizePlan, known: Job | None, launcher: Launcher) -> str:
    job = plan.launch_line or f"{known.layout.model.name if known else ''} in {counted(plan.ranks, 'rank')}"
    lines = [
        f"Tuning {job} within {format_size(plan.ram_bytes)} of RAM: at most {MAX_LAUNCHES} launches, each stopped "
        f"after {WARM_UP_STEPS} warm-up steps and {counted(plan.options.steps, 'timed step')}.",
        "Batch sizes, precision and the optimizer stay as they are, and so does your config's file.",
    ]
    return "\n".join([*lines, str(launcher.guard)] if plan.launch_line else lines)


def _launcher(run: _Run, options: OptimizeOptions, plan: OptimizePlan) -> Launcher:
    guard = guard_for("optimize", options, options.command or [sys.executable])
    if options.command or not plan.stand_in:
        return Launcher(options.command or (), plan.options.steps, guard, run.observer)
    words = synthetic.launch_line(plan.stand_in, run.resources)
    return Launcher(words, plan.options.steps, guard, run.observer, synthetic.script_environment())


def _needs_nvme(candidates: Candidates, first: Sample) -> bool:
    proposal = Proposal(LaunchRanking(candidates, [first]), 0)
    return all(candidate.uses_nvme for candidate in proposal.scores if proposal.excess(candidate) <= 1)


def _with_drive_speeds(
    run: _Run, options: OptimizeOptions, plan: OptimizePlan, first: Sample, recommended: Recommendation | None
) -> tuple[OptimizePlan, Sample]:
    """From --best, or from a short sweep if the job needs NVMe. The first sample is charged for what that writes."""
    candidates, path = Candidates(plan), plan.machine.nvme_path
    baseline = candidates.baseline
    if recommended:
        return replace(plan, drive=speeds_in(recommended, baseline.job.aio)), first
    if not path or obstacle_to_comparing([first], BASELINE) or not _needs_nvme(candidates, first):
        return plan, first
    left = _left(run, options, first.written_bytes)
    drive, written, notes = short_sweep(
        nearest_folder(path), baseline.job, baseline.whole.traffic, left, run.observer, allow_busy=options.allow_busy
    )
    plan = replace(plan, drive=drive, findings=(*plan.findings, *notes))
    return plan, replace(first, written_bytes=first.written_bytes + written)


def _search(run: _Run, launcher: Launcher) -> None:
    plan = run.so_far.plan
    if not run.journal.samples:
        raise InputError(f"{run.journal.folder / SAMPLES} has lost its first launch. Start a new run.")
    candidates = Candidates(plan)
    launcher = replace(launcher, stage=candidates.own.stage)
    # By the candidate's key. The search adds each candidate before it asks for a launch of it.
    changes: dict[str, Change] = {sample.request.key: change_of(sample) for sample in run.journal.samples}

    def take(request: Request, left: Budget) -> Sample:
        """The user's own config may take all the RAM that the machine has."""
        candidate = candidates.of(changes[request.key])
        launched = launcher.launch(candidate.launch, left, math.inf if request.key == BASELINE else plan.ram_bytes)
        launched.require_same_job(identity(candidates.profiled.config, candidates.profiled.model, plan.ranks))
        return launcher.sample(request, replace(launched, change=candidate.change))

    def bytes_written_by(key: str) -> int:
        job = candidates.of(changes.get(key, changes[BASELINE])).launched.job
        return launch_bytes(job, WARM_UP_STEPS + plan.options.steps)

    Search(candidates, run.session(LaunchSampler(take), LaunchCosts(bytes_written_by)), changes).run()


def _optimize_anew(run: _Run, options: OptimizeOptions) -> RunResult[OptimizePlan, OptimizeResult]:
    """The run's folder is made after the first launch that works, since only that shows the job and its drive."""
    refuse_unwritable(options.out)
    recommended = read_drive_result(options.best) if options.best else None
    path = optional("--nvme-path", options.nvme_path, parse_nvme_path) or (
        recommended.best.nvme_path if recommended and recommended.best else None
    )
    plan, known, share = _first_plan(run, options)
    launcher, observer = _launcher(run, options, plan), run.observer
    observer.say(_describe(plan, known, launcher))
    if options.dry_run:
        return RunResult(plan)

    claim_drives(run, launcher.guard, [*swap_directories(plan.config_file), *([nearest_folder(path)] if path else [])])
    run.deadline.is_paused = lambda: True  # A launch keeps to the time budget by itself.
    machine = Machine.here(ram_bytes=plan.machine.ram_bytes, nvme_path=path)
    attempts = FirstLaunch(launcher, _left(run, options), machine, share, stock=options.stock)
    launched = attempts.run(known, plan.ranks, keep_layout=options.keep_layout)
    plan = with_launch(plan, launched, known if share < 1 else None, path)
    if options.ranks not in (None, plan.ranks):
        raise InputError(f"The job has {counted(plan.ranks, 'rank')}, not {options.ranks}. Leave out --ranks.")
    paths = [*launched.watched.drives, *filter(None, [plan.machine.nvme_path])]
    directories = list(dict.fromkeys(map(nearest_folder, paths)))
    claim_drives(run, launcher.guard, directories)

    first = launcher.sample(Request(STAGE, BASELINE, "step", process=f"{STAGE}-0"), launched)
    first = replace(first, written_bytes=int(attempts.spent.written_bytes))
    observer.say(f"  {outcome_of(first)}")
    if not obstacle_to_comparing([first], BASELINE):
        left = _left(run, options, first.written_bytes)
        observer.say(forecast(launched.spent, MAX_LAUNCHES - attempts.launches, left))
    plan = replace(
        plan,
        directories=tuple(map(str, directories)),
        earlier_launches=attempts.launches - 1,
        keep_layout=plan.keep_layout or attempts.loads_checkpoint,
    )
    plan, first = _with_drive_speeds(run, options, plan, first, recommended)
    if options.time_budget:
        plan = replace(plan, measuring_seconds=max(0.0, _left(run, options).seconds) + first.spent_seconds)
    run.begin(plan, anywhere=True)
    run.journal.append(first)
    _search(run, launcher)
    return run.publish()


def optimize(options: OptimizeOptions, observer: Observer) -> RunResult[OptimizePlan, OptimizeResult]:
    """Tune the offload config of the job that `command` launches, or of `config` with `model`. No file is edited."""
    with start_run(OPTIMIZE, options, observer) as run:
        if not run.resumed:
            return _optimize_anew(run, options)
        plan = run.resumed.plan
        check_same_command(run.resumed, options.command, options.config)
        refuse_change(run.resumed.folder, "--model", plan.options.model, options.model)
        if options.dry_run:
            return RunResult(plan)
        launcher = _launcher(run, options, plan)
        claim_drives(run, launcher.guard, map(Path, plan.directories))
        run.begin(plan)
        _search(run, launcher)
        return run.publish()


optimize_job = with_keywords("optimize_job", optimize, OptimizeOptions, "config", "command")
