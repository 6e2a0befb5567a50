"""Launching one command again and again with other values, and each launch as a sample."""

import hashlib
import json
import math
import os
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nvmebench.change import Change
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.jobs.guard import Guard
from nvmebench.jobs.launch_line import Redaction
from nvmebench.jobs.limits import OutOfRam, TrialSetup
from nvmebench.jobs.messages import nodes_of
from nvmebench.jobs.samples import phases_of, step_seconds, with_results
from nvmebench.jobs.watching import Watched, watch_job
from nvmebench.measurements import Notes, Series
from nvmebench.observer import Observer
from nvmebench.search.budget import Budget, BudgetSpent, CostModel
from nvmebench.search.samples import Request, Sample
from nvmebench.search.session import Sampler
from nvmebench.shell import added_to
from nvmebench.zero.job import Job
from nvmebench.zero.kept_keys import kept_config
from nvmebench.zero.keys import OPTIMIZER, PARAM
from nvmebench.zero.models.profiled import ProfiledModel

_QUOTED_LINES = 12
_ONE_NODE = (
    "The job has ranks on other nodes, and only launches on one node can be compared. Give a launch line for one."
)


def identity(config: Mapping[str, Any], model: ProfiledModel, ranks: int) -> dict[str, str]:
    """A hash of each thing that makes it the same job. Scripts often put the time or their id into nvme_path."""
    job = Job(kept_config(config), None)
    job = job.changed({f"{block}.nvme_path": "" for block in (PARAM, OPTIMIZER) if job.nvme_path(block)})
    of_model = (model.shapes, sorted(model.frozen), model.inference, model.gradient_checkpointing)
    parts = {"config": job.config, "model": of_model, "number of ranks": ranks}
    texts = {name: json.dumps(part, sort_keys=True, default=str) for name, part in parts.items()}
    return {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in texts.items()}


def forecast(first: Budget, launches: int, left: Budget) -> str:
    """`first` is what the first launch took."""
    rest = first.scaled(launches)
    said = f"The rest is at most {launches} more launches: about {rest}, if they are like this one."
    return said if rest.times_in(left) >= 1 else f"{said} Your budgets allow {int(first.times_in(left))} of them."


@dataclass(frozen=True)
class Launched:
    change: Change
    watched: Watched
    # Without compiling.
    spent: Budget
    # The end of the job's own output.
    output: str

    @property
    def identity(self) -> dict[str, str]:
        """Empty unless the launch worked."""
        profile, config = self.watched.profile, self.watched.config
        return identity(config or profile.config, profile.model, len(profile.processes)) if profile else {}

    def require_same_job(self, known: Mapping[str, str]) -> None:
        """`known` is the job's identity in earlier launches, as far as there were any."""
        if other := [name for name, digest in self.identity.items() if known.get(name, digest) != digest]:
            raise InputError(
                f"The job now has another {' and '.join(other)} than in this run's earlier launches, so they cannot be "
                "compared. Undo that change, or start a new run."
            )

    def error(self, lead: str = "") -> NvmebenchError:
        """For a failed launch that the run cannot do without."""
        failure = self.watched.failure
        assert failure
        output = f"The job's output ends with:\n{self.output}\n" if self.output else ""
        return type(failure)(f"{lead}{output}{failure}")


@dataclass(frozen=True)
class Launcher:
    words: Sequence[str]
    # The steps to time. Without any, the job runs to its end.
    steps: int | None
    guard: Guard
    observer: Observer
    env: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    # A scratch folder that the job may write to for real.
    shared_folder: Path | None = None
    # The ZeRO stage of the job's own config, once that is known. Configs of another stage get no changes.
    stage: int | None = None
    # What the launches that worked have shown: whether the job trains.
    trains: set[bool] = field(default_factory=set)
    # Differs after resuming, so that a pair that an interruption split is taken again.
    worker: str = field(default_factory=lambda: uuid.uuid4().hex[:8])

    def launch(self, change: Change, left: Budget, ram_bytes: float = math.inf) -> Launched:
        """Raises BudgetSpent at the end of `left`. Any other failure is in the result."""
        began, redaction = time.monotonic(), Redaction(self.words, self.env)
        words = [*(("taskset", "--cpu-list", change.cpus) if change.cpus else ()), *self.words]
        trial = TrialSetup(
            changes=change.changes,
            env={**self.env, **{name: added_to(name, value, self.env) for name, value in change.env.items()}},
            stage=self.stage,
            only_infers=self.trains == {False},
            ram_bytes=ram_bytes,
            written_bytes=left.written_bytes,
            deadline=began + left.seconds,
            shared_folder=self.shared_folder,
        )
        watched = watch_job(words, self.steps, self.guard, self.observer, trial)
        output = "\n".join(watched.output.splitlines()[-_QUOTED_LINES:])
        if isinstance(watched.failure, BudgetSpent):
            raise watched.failure
        if watched.failure:
            watched.failure.args = (redaction.text(str(watched.failure)),)
        elif self.steps and (not watched.profile or len(nodes_of(watched.profile.processes)) > 1):
            raise InputError(_ONE_NODE)
        if watched.profile:
            self.trains.add(not watched.profile.model.inference)
        assert watched.usage
        spent = Budget(time.monotonic() - began - watched.usage.compile_seconds, watched.usage.written_bytes)
        return Launched(change, watched, spent, redaction.text(output))

    def sample(self, request: Request, launched: Launched) -> Sample:
        """The launch's median step. One that was stopped for its RAM has the peak that it had reached."""
        watched, profile = launched.watched, launched.watched.profile
        assert watched.usage
        sample = Sample(
            request,
            spent_seconds=launched.spent.seconds,
            written_bytes=int(launched.spent.written_bytes),
            worker=self.worker,
            notes=Notes(job=launched.identity),
            change=Change(launched.change.changes, launched.change.env, launched.change.cpus),
        )
        if isinstance(watched.failure, OutOfRam):
            peak = watched.usage.peak_ram_bytes
            return replace(sample, error=str(watched.failure), ruled_out=True, peak_ram_bytes=peak)
        if watched.failure or not profile:
            return replace(sample, error=str(watched.failure))
        steps = list(zip(*profile.steps, strict=True))
        middle = sorted(steps, key=step_seconds)[(len(steps) - 1) // 2]
        observed = profile.observed
        sample = replace(
            sample,
            seconds=step_seconds(middle),
            steps=1,
            rank_steps=middle,
            peak_ram_bytes=observed.whole_peak_bytes,
            least_ram_bytes=observed.least_ram_bytes,
            peak_gpu_bytes=profile.peak_gpu_bytes,
            parameters=sum(map(math.prod, profile.model.shapes.values())),
        )
        io_share = sum(phase.wait_seconds for phase in phases_of(sample).values()) / sample.seconds
        series = Series(step_seconds=tuple(map(step_seconds, steps)), io_shares=(io_share,))
        return with_results(replace(sample, series=series), profile.losses, profile.outputs)


@dataclass(frozen=True)
class LaunchSampler(Sampler):
    """Takes a run's samples by launching a job. `take` gets a request, and what is left of the budgets."""

    take: Callable[[Request, Budget], Sample]

    def has_compiled(self) -> bool:
        """Any launch may compile, so each keeps to a deadline of its own."""
        return True

    def sample(self, request: Request, expected_seconds: float, left: Budget) -> Sample:
        return self.take(request, left)


@dataclass(frozen=True)
class LaunchCosts(CostModel):
    # What a launch writes, by the candidate's key. That may be the key of no candidate in particular.
    bytes_written_by: Callable[[str], int]

    def written_bytes(self, request: Request) -> int:
        return self.bytes_written_by(request.key)
