"""The steps of `profile`: launch the user's job once, and store what its steps show."""

import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from packaging.version import Version

from nvmebench.commands.launching import without_secrets
from nvmebench.commands.options import ProfileOptions
from nvmebench.errors import NvmebenchError
from nvmebench.findings import Finding
from nvmebench.flags import with_keywords
from nvmebench.jobs.guard import Guard
from nvmebench.jobs.launch_line import HIDDEN, Redaction, config_file, swap_directories
from nvmebench.jobs.messages import WARM_UP_STEPS, Process, Profile, Timeline, nodes_of
from nvmebench.jobs.samples import PhaseShare, phases_of, step_seconds, transfers_of
from nvmebench.jobs.watching import Watched, watch_job
from nvmebench.measurements import Phase, RankSample, Step, Transfer
from nvmebench.observer import Observer
from nvmebench.runs.active import ActiveRun, RunResult, start_run
from nvmebench.runs.best import Result
from nvmebench.runs.folder import refuse_unwritable
from nvmebench.runs.plan import Plan, require
from nvmebench.runs.run import Conclusion, Kind, Run, decide
from nvmebench.search.samples import Request, Sample, median_sample
from nvmebench.shell import run_line
from nvmebench.units import counted, format_duration
from nvmebench.zero.checkpoints import checkpoint_findings
from nvmebench.zero.checks.memory import memory_findings
from nvmebench.zero.estimate import Machine
from nvmebench.zero.job import Job
from nvmebench.zero.models.model import Observed
from nvmebench.zero.models.profiled import KIND, ProfiledModel

# The stage and the key of a profile's samples.
_STAGE, _JOB = "profile", "job"
_MAX_STEADY_RATIO = 1.5
NVME_NEEDLESS = "nvme-needless"


@dataclass(frozen=True, kw_only=True)
class ProfilePlan(Plan):
    options: ProfileOptions
    model: ProfiledModel
    observed: Observed
    processes: tuple[Process, ...]
    timeline: Timeline
    drives: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        require([one.rank for one in self.processes] == list(range(self.ranks)), "it lacks some of its ranks")


@dataclass(frozen=True, kw_only=True)
class ProfileResult(Result):
    """Times and bytes are those of the median step. Bytes and RAM are for the node with the most ranks and RAM."""

    steps: int = 0
    step_seconds: float | None = None
    io_share: float | None = None
    read_bytes_per_step: int | None = None
    written_bytes_per_step: int | None = None
    phases: dict[Phase, PhaseShare] = field(default_factory=dict)
    transfers: tuple[Transfer, ...] = ()
    peak_ram_bytes: int
    # For the rank with the most; None without a GPU.
    peak_gpu_bytes: int | None
    param_buffers_in_use: int
    optimizer_buffers_in_use: int
    parameters: int
    trainable_parameters: int
    config: dict[str, Any]


def _unsteady(seconds: Sequence[float]) -> Iterator[Finding]:
    if seconds and max(seconds) > _MAX_STEADY_RATIO * min(seconds):
        seen = f"The steps took from {format_duration(min(seconds))} to {format_duration(max(seconds))}."
        yield Finding("warning", "steps", seen, "Give more --steps for a steadier median.", code="steps-vary")


def _step_fields(plan: ProfilePlan, samples: Sequence[Sample]) -> dict[str, Any]:
    if not samples:
        return {}
    median = median_sample(samples)
    node = [process.rank for process in nodes_of(plan.processes)[0]]
    transfers, phases = transfers_of(median, node), phases_of(median, node)
    return {
        "steps": len(samples),
        "step_seconds": median.seconds,
        "io_share": sum(phase.wait_seconds for phase in phases.values()) / median.seconds,
        "read_bytes_per_step": sum(phase.read_bytes for phase in phases.values()),
        "written_bytes_per_step": sum(phase.written_bytes for phase in phases.values()),
        "phases": phases,
        "transfers": transfers,
    }


def _conclude(run: Run[ProfilePlan]) -> Conclusion[ProfilePlan, ProfileResult]:
    plan, observed, decision = run.plan, run.plan.observed, decide(run)
    model = plan.model.as_model(observed)
    common = {
        **vars(decision.best),
        "verdict": "measured",
        "nvme_path": next(iter(plan.drives), None),
        "host": plan.processes[0].host,
        "hosts": len({process.host for process in plan.processes}),
        "findings": (*decision.best.findings, *_unsteady([sample.seconds for sample in run.samples])),
    }
    best = ProfileResult(
        **common,
        **_step_fields(plan, run.samples),
        peak_ram_bytes=observed.whole_peak_bytes,
        peak_gpu_bytes=max(process.peak_gpu_bytes or 0 for process in plan.processes) or None,
        param_buffers_in_use=observed.param_buffers_in_use,
        optimizer_buffers_in_use=observed.optimizer_buffers_in_use,
        parameters=model.parameters,
        trainable_parameters=sum(model.elements[name] for name in model.trainable),
        config=observed.config,
    )
    return decision.with_best(best)


PROFILE = Kind[ProfilePlan, ProfileResult](
    name=KIND,
    plan_type=ProfilePlan,
    could_have_taken=lambda plan, sample: sample.request.stage == _STAGE and len(sample.rank_steps) == plan.ranks,
    conclude=_conclude,
    report="nvmebench.commands.profile.report:report",
)


def _checkpoint_findings(profile: Profile, words: Sequence[str]) -> list[Finding]:
    """With the user's own launch line, unless a word of it is not stored."""
    if profile.is_repaired or not profile.model.as_model(profile.observed).trainable:
        return []
    line = run_line() if any(HIDDEN in word for word in words) else run_line(command=shlex.join(words))
    return checkpoint_findings(Job(profile.config, Version(profile.processes[0].versions["deepspeed"])), line)


def _needless_nvme(profile: Profile) -> list[Finding]:
    observed, version = profile.observed, Version(profile.processes[0].versions["deepspeed"])
    job = Job(observed.config, version, model=profile.model.as_model(observed)).profiled
    if not job or not job.swapping:
        return []
    found = memory_findings(job, Machine.here(on_gpu=observed.on_gpu))
    return [finding for finding in found if finding.code == NVME_NEEDLESS]


def _sample(number: int, of_ranks: tuple[Step, ...]) -> Sample:
    transfers = [transfer for step in of_ranks for transfer in step.transfers]
    return Sample(
        Request(_STAGE, _JOB, "step", round=number),
        seconds=step_seconds(of_ranks),
        spent_seconds=step_seconds(of_ranks),
        steps=1,
        moved_bytes=sum(transfer.moved_bytes for transfer in transfers),
        written_bytes=sum(transfer.moved_bytes for transfer in transfers if transfer.op == "write"),
        ranks=tuple(RankSample(step.seconds, 0.0) for step in of_ranks),
        rank_steps=of_ranks,
    )


def _launch(run: ActiveRun[ProfilePlan, ProfileResult], options: ProfileOptions) -> Watched:
    words, redaction = options.command, Redaction(options.command, os.environ)
    try:
        guard = Guard(words, timeout_seconds=options.timeout, unguarded=options.unguarded, allow_busy=True)
        of_drives = guard.claim(run.resources, swap_directories(config_file(words)))
        run.observer.say(
            f"Running {' '.join(redaction.command())} for {WARM_UP_STEPS} warm-up steps and "
            f"{counted(options.steps, 'timed step')}, and then stopping it.\n{guard}"
        )
        for finding in of_drives:
            run.observer.warn(finding)
        watched = watch_job(words, options.steps, guard, run.observer)
    except NvmebenchError as error:
        error.args = (redaction.text(str(error)),)
        raise
    watched.findings += of_drives
    return watched


def profile(options: ProfileOptions, observer: Observer) -> RunResult[ProfilePlan, ProfileResult] | None:
    """Run a job's own launch line for a few steps, and store what it did. Nodes without rank 0 return None."""
    with start_run(PROFILE, options, observer) as run:
        refuse_unwritable(options.out)
        watched = _launch(run, options)
        if (seen := watched.profile) is None:
            observer.say("The steps are done. The node of rank 0 stores the run.")
            return None
        stored = without_secrets(options)
        common = run.plan_fields(stored)
        common["ranks"], common["directories"] = len(seen.processes), tuple(watched.drives)
        plan = ProfilePlan(
            **common,
            baseline=_JOB,
            findings=(
                *_checkpoint_findings(seen, stored.command),
                *_needless_nvme(seen),
                *watched.findings,
                *watched.notes(),
            ),
            model=seen.model,
            observed=seen.observed,
            processes=seen.processes,
            timeline=seen.timeline,
            drives=watched.drives,
        )
        run.begin(plan, anywhere=True)
        for number, of_ranks in enumerate(zip(*seen.steps, strict=True)):
            run.journal.append(_sample(number, of_ranks))
        return run.publish()


profile_job = with_keywords("profile_job", profile, ProfileOptions, "command")
