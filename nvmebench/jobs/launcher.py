"""Launching one command again and again with other values, and each launch as a sample."""

import hashlib
import json
import math
import os
import time
import uuid
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from nvmebench.change import Change
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.jobs.guard import Guard
from nvmebench.jobs.limits import OutOfRam, Trial
from nvmebench.jobs.losses import with_results
from nvmebench.jobs.messages import nodes_of
from nvmebench.jobs.redaction import Redaction
from nvmebench.jobs.samples import PEAK_GPU, PEAK_RAM
from nvmebench.jobs.steps import as_sample
from nvmebench.jobs.watching import Watched, watch_job
from nvmebench.observer import Observer
from nvmebench.search.budget import Budget, BudgetSpent
from nvmebench.search.samples import Request, Sample, median_sample
from nvmebench.search.session import Sampler
from nvmebench.shell import added_to
from nvmebench.zero.job import Job
from nvmebench.zero.kept_keys import kept_config
from nvmebench.zero.keys import OPTIMIZER, PARAM
from nvmebench.zero.models.profiled import ProfiledModel

IDENTITY = "job"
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
    tuning: Change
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

    def error(self) -> NvmebenchError:
        """For a launch that the run cannot do without."""
        failure = self.watched.failure
        assert failure
        return type(failure)(f"The job's output ends with:\n{self.output}\n{failure}" if self.output else str(failure))


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    steps: int
    guard: Guard
    observer: Observer
    env: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    # Differs after resuming, so that a pair that an interruption split is taken again.
    worker: str = field(default_factory=lambda: uuid.uuid4().hex[:8])

    @property
    def redaction(self) -> Redaction:
        return Redaction(self.words, self.env)

    def launch(self, tuning: Change, left: Budget, ram_bytes: float = math.inf) -> Launched:
        """Raises BudgetSpent at the end of `left`. Any other failure is in the result."""
        began, redaction = time.monotonic(), self.redaction
        words = [*(("taskset", "--cpu-list", tuning.cpus) if tuning.cpus else ()), *self.words]
        trial = Trial(
            seed=0,
            changes=tuning.changes,
            env={**self.env, **{name: added_to(name, value, self.env) for name, value in tuning.env.items()}},
            ram_bytes=ram_bytes,
            written_bytes=left.written_bytes,
            deadline=began + left.seconds,
        )
        watched = watch_job(words, self.steps, self.guard, self.observer, trial)
        output = "\n".join(watched.output.splitlines()[-_QUOTED_LINES:])
        if isinstance(watched.failure, BudgetSpent):
            raise watched.failure
        if watched.failure:
            watched.failure.args = (redaction.text(str(watched.failure)),)
        elif not watched.profile or len(nodes_of(watched.profile.processes)) > 1:
            raise InputError(_ONE_NODE)
        assert watched.usage
        spent = Budget(time.monotonic() - began - watched.usage.compile_seconds, watched.usage.written_bytes)
        return Launched(tuning, watched, spent, redaction.text(output))

    def sample(self, request: Request, launched: Launched) -> Sample:
        """The launch's median step. One that was stopped for its RAM has the peak that it had reached."""
        watched, profile = launched.watched, launched.watched.profile
        assert watched.usage
        sample = Sample(
            request,
            spent_seconds=launched.spent.seconds,
            written_bytes=int(launched.spent.written_bytes),
            worker=self.worker,
            notes={"tuning": json.dumps(asdict(launched.tuning)), IDENTITY: json.dumps(launched.identity)},
        )
        if isinstance(watched.failure, OutOfRam):
            peak = {PEAK_RAM: (watched.usage.peak_ram_bytes,)}
            return replace(sample, error=str(watched.failure), ruled_out=True, series=dict(peak))
        if watched.failure or not profile:
            return replace(sample, error=str(watched.failure))
        steps = [as_sample(0, of_ranks) for of_ranks in zip(*profile.steps, strict=True)]
        middle = median_sample(steps)
        series = {
            **middle.series,
            "step_seconds": tuple(step.seconds for step in steps),
            PEAK_RAM: (sum(process.peak_ram_bytes for process in profile.processes),),
            PEAK_GPU: (max(process.peak_gpu_bytes or 0 for process in profile.processes),),
        }
        return with_results(
            replace(sample, seconds=middle.seconds, steps=1, series=series), profile.losses, profile.outputs
        )


class CommandSampler(Sampler):
    """`tunings` are by candidate, and may grow as the search goes on."""

    def __init__(self, command: Command, tunings: Mapping[str, Change], write_budget_bytes: float) -> None:
        self.command, self.tunings = command, tunings
        self._left_bytes, self._is_launching, self._compiled = write_budget_bytes, False, False

    def has_compiled(self) -> bool:
        """A launch keeps to its own deadline."""
        return self._is_launching or self._compiled

    @abstractmethod
    def launch(self, key: str, left: Budget) -> Launched: ...

    @abstractmethod
    def known_identity(self, key: str) -> Mapping[str, str]:
        """That of the job in earlier launches, as far as there were any."""

    def sample(self, request: Request, expected_seconds: float, left_seconds: float) -> Sample:
        self._is_launching = True
        launched = self.launch(request.key, Budget(left_seconds, self._left_bytes))
        self._is_launching, self._compiled = (
            False,
            bool(launched.watched.usage and launched.watched.usage.compile_seconds),
        )
        self._left_bytes -= launched.spent.written_bytes
        known = self.known_identity(request.key)
        if other := [name for name, digest in launched.identity.items() if known.get(name, digest) != digest]:
            raise InputError(
                f"The job now has another {' and '.join(other)} than in this run's earlier launches, so they cannot be "
                "compared. Undo that change, or start a new run."
            )
        return self.command.sample(request, launched)
