"""`profile`: from the user's launch line to a stored run."""

import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack

from packaging.version import Version

from nvmebench.arguments import StrPath, argument
from nvmebench.commands.profile.experiment import ProfilePlan, ProfileResult, Profiling
from nvmebench.errors import InputError, Interrupted, NvmebenchError
from nvmebench.findings import Finding
from nvmebench.jobs.guard import Guard, guard_options
from nvmebench.jobs.messages import Profile, nodes_of
from nvmebench.jobs.named_files import config_file, swap_directories
from nvmebench.jobs.redaction import HIDDEN, Redaction
from nvmebench.jobs.steps import JOB, WARM_UP_STEPS, as_sample
from nvmebench.jobs.watching import Watched, watch_job
from nvmebench.observer import SILENT, Observer
from nvmebench.runs.execute import execute_alone
from nvmebench.runs.experiment import Planner
from nvmebench.runs.folder import refuse_unwritable
from nvmebench.runs.options import RunOptions, run_options
from nvmebench.runs.plan import CommonFields
from nvmebench.runs.publish import RunResult
from nvmebench.shell import run_line
from nvmebench.units import counted, few_of, parse_count
from nvmebench.workers.context import Needs, RunContext
from nvmebench.zero.checkpoints import checkpoint_findings
from nvmebench.zero.job import Job
from nvmebench.zero.kept_keys import kept_config
from nvmebench.zero.models.model import Observed

DEFAULT_STEPS = 5


def parse_command(value: object) -> list[str]:
    """Words, or one line as a shell would split it."""
    try:
        words = shlex.split(value) if isinstance(value, str) else value
    except ValueError as error:
        raise InputError(f"it cannot be split into words ({error}). Give a list of words.") from None
    if not isinstance(words, Iterable) or not (command := [str(word) for word in words]) or not command[0]:
        raise InputError("it is empty. Give your launch line, as in `nvmebench profile -- deepspeed train.py`.")
    return command


def _describe(command: Sequence[str], steps: int, guard: Guard) -> str:
    return (
        f"Running {' '.join(command)} for {WARM_UP_STEPS} warm-up steps and {counted(steps, 'timed step')}, and then "
        f"stopping it.\n{guard}"
    )


def _notes(watched: Watched, profile: Profile) -> Iterator[tuple[str, str]]:
    """By code."""
    if watched.skipped_saves:
        yield "saves-skipped", f"Saving was skipped, and is not in the times: {few_of(watched.skipped_saves)}."
    if profile.overflow_steps:
        yield "overflows-skipped", f"{counted(profile.overflow_steps, 'step')} in which fp16 overflowed did not count."
    if profile.evaluation_passes:
        passes = counted(profile.evaluation_passes, "forward call")
        yield "evaluation-timed", f"The timed steps include {passes} without gradients, as in an evaluation."
    if profile.engines > 1:
        seen = f"The job has {profile.engines} engines. Times, bytes and RAM cover all; the model and config are one's."
        yield "several-engines", seen


def job_notes(watched: Watched, profile: Profile) -> list[Finding]:
    return [Finding("note", "job", seen, code=code) for code, seen in _notes(watched, profile)]


def _checkpoint_findings(profile: Profile, redaction: Redaction) -> list[Finding]:
    """With the user's own launch line, unless a word of it is not stored."""
    model, words = profile.model.as_model(observed_in(profile)), redaction.command()
    if profile.is_repaired or not model.trainable:
        return []
    line = run_line() if any(HIDDEN in word for word in words) else run_line(command=shlex.join(words))
    return checkpoint_findings(Job(profile.config, Version(profile.processes[0].versions["deepspeed"])), line)


def observed_in(profile: Profile) -> Observed:
    processes, nodes = profile.processes, nodes_of(profile.processes)
    return Observed(
        config=kept_config(profile.config),
        ranks=len(nodes[0]),
        nodes=len(nodes),
        on_gpu=processes[0].gpu is not None,
        peak_ram_bytes=sum(process.peak_ram_bytes for process in nodes[0]),
        param_buffers_in_use=max(process.param_buffers_in_use for process in processes),
        optimizer_buffers_in_use=max(process.optimizer_buffers_in_use for process in processes),
    )


class _ProfilePlanner(Planner[ProfilePlan, ProfileResult]):
    experiment_type = Profiling
    stores_anywhere = True

    def __init__(self, options: RunOptions, watched: Watched, profile: Profile, redaction: Redaction) -> None:
        super().__init__(options)
        self._watched, self._profile, self._redaction = watched, profile, redaction

    def needs(self, resumed: ProfilePlan | None) -> Needs:
        return Needs(directories=False)

    def make_plan(self, context: RunContext, common: CommonFields, observer: Observer) -> ProfilePlan:
        watched, profile, redaction = self._watched, self._profile, self._redaction
        processes = profile.processes
        common = {**common, "ranks": len(processes), "directories": tuple(watched.drives)}
        return ProfilePlan(
            **common,
            command=("profile", "--steps", str(len(profile.steps[0])), "--", *redaction.command()),
            baseline=JOB,
            findings=(
                *_checkpoint_findings(profile, redaction),
                *watched.findings,
                *job_notes(watched, profile),
            ),
            resumable=False,
            model=profile.model,
            observed=observed_in(profile),
            processes=processes,
            timeline=profile.timeline,
            drives=watched.drives,
        )

    def experiment(self, plan: ProfilePlan) -> Profiling:
        steps = zip(*self._profile.steps, strict=True)
        return Profiling(plan, [as_sample(number, of_ranks) for number, of_ranks in enumerate(steps)])


def profile_job(
    command: Sequence[StrPath] | str,
    *,
    steps: int = DEFAULT_STEPS,
    out: StrPath | None = None,
    timeout: float | None = None,
    unguarded: bool = False,
    observer: Observer = SILENT,
) -> RunResult[ProfilePlan, ProfileResult] | None:
    """Run a job's own launch line for a few steps, and store what it did. Nodes without rank 0 return None."""
    words, steps = argument("COMMAND", command, parse_command), argument("--steps", steps, parse_count)
    options, of_guard = run_options(out=out), guard_options(timeout, unguarded)
    refuse_unwritable(options.out)
    redaction = Redaction(words, os.environ)
    try:
        guard = Guard(words, of_guard, allow_busy=True)
        with ExitStack() as stack:
            of_drives = guard.claim(stack, swap_directories(config_file(words)))
            observer.say(_describe(redaction.command(), steps, guard))
            for finding in of_drives:
                observer.warn(finding)
            watched = watch_job(words, steps, guard, observer)
            watched.findings += of_drives
    except KeyboardInterrupt:
        raise Interrupted("The job was stopped, and nothing was stored.") from None
    except NvmebenchError as error:
        error.args = (redaction.text(str(error)),)
        raise
    if watched.profile is None:
        observer.say("The steps are done. The node of rank 0 stores the run.")
        return None
    return execute_alone(_ProfilePlanner(options, watched, watched.profile, redaction), observer)
