"""The steps of `verify` for two configs: launch the job with each in turn, in pairs."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from nvmebench.commands.best import JobBest
from nvmebench.commands.launching import check_same_command, claim_drives, guard_for, without_secrets
from nvmebench.commands.options import VerifyOptions
from nvmebench.commands.parsers import MIN_PAIRS
from nvmebench.commands.recommendation import read_recommendation
from nvmebench.commands.verify import synthetic_sides
from nvmebench.commands.verify.conclusion import conclude
from nvmebench.commands.verify.plan import NEW, OLD, CommandSide, CommandVerifyPlan, SidePlan, StepResult, VerifyPlan
from nvmebench.commands.verify.synthetic_sides import Sides
from nvmebench.errors import InputError
from nvmebench.jobs.launch_line import fingerprint
from nvmebench.jobs.launcher import LaunchCosts, Launched, Launcher, LaunchSampler, forecast
from nvmebench.jobs.messages import WARM_UP_STEPS
from nvmebench.jobs.synthetic import make_synthetic, runnable_config, synthetic_for
from nvmebench.observer import Observer
from nvmebench.runs.active import ActiveRun, RunResult, start_run
from nvmebench.runs.resuming import refuse_change
from nvmebench.runs.run import Kind
from nvmebench.search.budget import Budget
from nvmebench.search.confirm import Pairing, compare
from nvmebench.search.samples import Request, Sample, SampleSize
from nvmebench.shell import with_variables, without_advised
from nvmebench.units import counted, format_duration, format_size
from nvmebench.zero.job import Job, number
from nvmebench.zero.kept_keys import kept_config
from nvmebench.zero.keys import OPTIMIZER, TUNED_BLOCKS
from nvmebench.zero.paths import nearest_folder
from nvmebench.zero.reading import read_known_job

_PARAMETERS_A_RANK = {"cpu": 32 * 2**20, "gpu": 256 * 2**20}

VERIFY = Kind[VerifyPlan, StepResult](
    name="verify",
    plan_type=VerifyPlan,
    could_have_taken=lambda plan, sample: sample.request.key in plan.sides and sample.request.op == "step",
    conclude=conclude,
    report="nvmebench.commands.verify.report:report",
)
VERIFY_COMMAND = Kind[CommandVerifyPlan, StepResult](
    name="verify -- COMMAND",
    plan_type=CommandVerifyPlan,
    could_have_taken=lambda plan, sample: sample.request.key in plan.sides and bool(sample.rank_steps),
    conclude=conclude,
    report="nvmebench.commands.verify.report:report",
)


def _two_jobs(options: VerifyOptions, config: Path, job: Job) -> dict[str, tuple[str, Job]]:
    """Each side's name and job. `job` is that of `config`."""
    if against := options.against:
        return {NEW: (str(config), job), OLD: (str(against), read_known_job(against))}
    without_aio = {key: value for key, value in job.config.items() if key != "aio"}
    return {NEW: (str(config), job), OLD: ("DeepSpeed's aio defaults", replace(job, config=without_aio))}


def _take_pairs(
    run: ActiveRun[Any, StepResult],
    launcher: Launcher,
    launch: Callable[[str, Budget], Launched],
    bytes_written_by: Callable[[str], int] = lambda key: 0,
) -> None:
    """`launch` runs one side, and raises if that fails: with one side missing, there is nothing to compare."""
    plan, earlier = run.so_far.plan, run.journal.samples

    def take(request: Request, left: Budget) -> Sample:
        launched = launch(request.key, left)
        launched.require_same_job(next((s.notes.job for s in earlier if s.request.key == request.key), {}))
        sample, name = launcher.sample(request, launched), plan.sides[request.key].name
        run.observer.say(
            f"Pair {request.round + 1} of {request.pairs}, {name}: {format_duration(sample.seconds)} a step."
        )
        if not earlier:
            run.observer.say(forecast(launched.spent, 2 * plan.options.pairs - 1, left - launched.spent))
        return sample

    size = SampleSize(repeats={"step": plan.options.steps})
    pairing = Pairing(size, min_pairs=MIN_PAIRS, max_pairs=plan.options.pairs, fresh_processes=True, label="Training")
    compare(run.session(LaunchSampler(take), LaunchCosts(bytes_written_by)), pairing, OLD, NEW)


def _synthetic_sides(options: VerifyOptions, config: Path) -> Sides:
    users = synthetic_sides.read_users_job(options, config)
    jobs = _two_jobs(options, config, users)
    flags, ranks, env = users.flags, users.ranks, synthetic_sides.advised_variables(options)
    size = options.parameters or ranks * _PARAMETERS_A_RANK[synthetic_sides.current_device()]
    if users.model:
        synthetic = make_synthetic(users.model, size, flags)
    else:
        synthetic = synthetic_for([job for _, job in jobs.values()], size, flags, ranks)
    configs, paths = {}, list[Path]()
    for key, (name, job) in jobs.items():
        if flags.inference and job.swapping == [OPTIMIZER]:
            raise InputError(
                f"{name} has only its optimizer on NVMe, and inference has none, so nothing would swap. "
                "Leave out --inference, or offload the parameters with `nvmebench apply BEST CONFIG --offload param`."
            )
        # One side may have left NVMe altogether, as after `optimize`.
        has_left = not job.swapping and any(other.swapping for _, other in jobs.values())
        directories = {} if has_left else synthetic_sides.swap_directories(name, job, inference=flags.inference)
        configs[key] = SidePlan(name, runnable_config(job, synthetic, directories), env if key == NEW else {})
        paths += directories.values()
    return Sides(synthetic, configs, ranks, tuple(dict.fromkeys(paths)))


def compare_on_synthetic_job(options: VerifyOptions, observer: Observer) -> RunResult[VerifyPlan, StepResult]:
    sides = _synthetic_sides(options, options.config) if options.config else None
    with start_run(VERIFY, options, observer) as run:
        launcher = synthetic_sides.get_ready(run, options, sides)
        if run.resumed:
            plan = run.resumed.plan
        else:
            assert sides
            plan = VerifyPlan(**sides.plan_fields(run, options), baseline=OLD)
        steps, pairs, model = plan.options.steps, plan.options.pairs, plan.synthetic.model
        written = {key: plan.launch_bytes(side, WARM_UP_STEPS + steps) for key, side in plan.sides.items()}
        observer.say(
            f"Training {model.parameters / 1e6:.0f}M parameters in {len(model.shapes)} layers on the "
            f"{plan.device.upper()}: {pairs} pairs of processes, {WARM_UP_STEPS} warm-up and "
            f"{counted(steps, 'timed step')} each, writing at most "
            f"{format_size(min(pairs * sum(written.values()), plan.write_budget_bytes or math.inf))}."
        )
        synthetic_sides.require_room(plan)
        run.begin(plan, anywhere=True)

        def launch(key: str, left: Budget) -> Launched:
            launched = synthetic_sides.launch_side(launcher, plan, key, left)
            if launched.watched.failure:
                raise synthetic_sides.crash_of(plan, key, launched)
            return launched

        _take_pairs(run, launcher, launch, lambda key: written.get(key, max(written.values())))
        return run.publish()


def _with_file(words: Sequence[str], files: Sequence[str], wanted: str) -> list[str]:
    """Where the launch line names either config, each side gets its own, and a framework fills in its "auto"."""

    def replaced(word: str) -> str:
        flag, equals, value = word.rpartition("=")
        is_config = os.path.isfile(value) and any(os.path.samefile(value, file) for file in files)
        return f"{flag}{equals}{wanted}" if is_config else word

    return [replaced(word) for word in words]


def _own_job_sides(
    options: VerifyOptions, config: Path, command: Sequence[str]
) -> tuple[dict[str, CommandSide], bool, list[Path]]:
    """The sides, whether the launch line names the file of one, and the directories that they swap under."""
    jobs, files = (
        _two_jobs(options, config, read_known_job(config)),
        {NEW: str(config), OLD: str(options.against or config)},
    )
    is_plain = all(Path(file).suffix == ".json" and os.path.isfile(file) for file in files.values())
    names_config = is_plain and _with_file(command, list(files.values()), "") != list(command)
    best = read_recommendation(options.best).best if options.best else None
    if best and any(word == "run" and flag.startswith("--best") for word, flag in pairwise(command)):
        raise InputError(
            "`run --best` in the launch line would give both sides its environment. Leave that --best out."
        )
    cpus = best.cpus if isinstance(best, JobBest) else None
    # The user may have bound this shell as advised. The kernel keeps the old side within any limit of the job's.
    is_bound = cpus and set(cpus.split(",")) == set(map(str, os.sched_getaffinity(0)))
    all_cpus = ",".join(map(str, range(os.cpu_count() or 1))) if is_bound else None
    jobs = {
        key: (name, replace(job, config={**job.config, **kept_config({"aio": job.get("aio")})}))
        for key, (name, job) in jobs.items()
    }
    sides = {}
    (_, new), (_, old) = jobs.values()
    keys = {**new.changes_to(old), **old.changes_to(new)}
    for key, (name, job) in jobs.items():
        changes = {each: job.get(each) for each in keys}
        if names_config and options.against:
            changes = {}
        if unfilled := [each for each, value in changes.items() if value == "auto"]:
            raise InputError(
                f'{unfilled[0]} is "auto" only in {name}, and just the job\'s framework can fill that in. Name one '
                "of the two JSON files in the launch line, or write the value out."
            )
        sides[key] = CommandSide(
            name=name,
            file=files[key],
            config={block: job.get(block) for block in TUNED_BLOCKS if job.get(block) is not None},
            changes=changes,
            env=best.env if best and key == NEW else {},
            cpus=cpus if key == NEW else all_cpus,
        )
    paths = (job.nvme_path(block) for _, job in jobs.values() for block in job.swapping)
    return sides, names_config, list(dict.fromkeys(map(nearest_folder, filter(None, paths))))


def _launch_own_job(launcher: Launcher, plan: CommandVerifyPlan, key: str, left: Budget) -> Launched:
    side, files = plan.sides[key], [each.file for each in plan.sides.values()]
    words = _with_file(launcher.words, files, side.file) if plan.names_config else launcher.words
    stages = {Job(each.config, None).stage for each in plan.sides.values()}
    launched = replace(launcher, words=words, stage=stages.pop() if len(stages) == 1 else None).launch(side, left)
    profile = launched.watched.profile
    if launched.watched.failure or not profile:
        raise launched.error(f"With {side.name}: ")
    ran, meant = Job(profile.config, None), Job(side.config, None).changed(side.changes)
    for name, value in ran.changes_to(meant).items():
        # Frameworks fill in "auto", and add keys of their own.
        if value not in (None, "auto") and (number(value) is None or number(value) != number(ran.get(name))):
            raise InputError(
                f"The job ran with {name} {ran.get(name)!r}, and {side.name} has {value!r}. Give the "
                "launch line that uses one of the two configs."
            )
    if plan.options.ranks not in (None, len(profile.processes)):
        raise InputError(f"The job has {counted(len(profile.processes), 'rank')}. Leave out --ranks.")
    return launched


def compare_on_own_job(options: VerifyOptions, observer: Observer) -> RunResult[CommandVerifyPlan, StepResult]:
    command, config = options.command or (), options.config
    sides, names_config, directories = (
        _own_job_sides(options, config, command) if config and command else ({}, False, [])
    )
    with start_run(VERIFY_COMMAND, options, observer) as run:
        if run.resumed:
            plan = run.resumed.plan
            check_same_command(run.resumed, command, *(side.file for side in plan.sides.values()))
            for key, side in sides.items():
                refuse_change(run.resumed.folder, f"config in {side.name}", plan.sides[key], side)
            directories = [Path(path) for path in plan.directories]
        guard = guard_for("verify", options, command)
        claim_drives(run, guard, directories)
        if not run.resumed:
            common = run.plan_fields(without_secrets(options))
            common["ranks"] = options.ranks or 1
            plan = CommandVerifyPlan(
                **common,
                baseline=OLD,
                fingerprint=fingerprint(command, [config, options.against], common["seed"]),
                working_directory=os.getcwd(),
                sides=sides,
                names_config=names_config,
            )
        observer.say(
            f"Running {plan.launch_line} in {plan.options.pairs} pairs of launches, for {WARM_UP_STEPS} warm-up and "
            f"{counted(plan.options.steps, 'timed step')} each.\n{guard}"
        )
        run.begin(plan, anywhere=True)
        # What the new side is advised to set must not reach the old one from the user's shell.
        env = with_variables(os.environ, without_advised(plan.sides[NEW].env))
        launcher = Launcher(command, plan.options.steps, guard, observer, env)
        _take_pairs(run, launcher, lambda key, left: _launch_own_job(launcher, plan, key, left))
        return run.publish()
