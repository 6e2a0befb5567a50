"""Launching one command again and again with other values, and each launch as a sample."""

import json
import math
import os
import tempfile
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace

from nvmebench.errors import InputError, NvmebenchError
from nvmebench.experiments.profile.experiment import nodes_of
from nvmebench.experiments.profile.launch_samples import (
    LOSSES,
    OUTPUTS,
    PEAK_GPU,
    PEAK_RAM,
)
from nvmebench.experiments.profile.redaction import Redaction
from nvmebench.experiments.profile.steps import as_sample
from nvmebench.experiments.profile.trial import OutOfRam, Trial
from nvmebench.experiments.profile.watching import Watched, watch_job
from nvmebench.observer import Observer
from nvmebench.runs.best import Tuning
from nvmebench.search.budget import Budget, BudgetSpent
from nvmebench.search.samples import Request, Sample, median_sample
from nvmebench.search.session import Sampler
from nvmebench.shell import added_to

_QUOTED_LINES, _QUOTED_BYTES = 12, 4000
_ONE_NODE = (
    "The job has ranks on other nodes, and only launches on one node can be compared. Give a launch line for one."
)


def _storable(values: Sequence[float]) -> tuple[float, ...]:
    """JSON has no NaN."""
    return tuple(value if math.isfinite(value) else 0.0 for value in values)


@dataclass(frozen=True)
class Launched:
    tuning: Tuning
    watched: Watched
    # Without compiling.
    spent: Budget
    # The end of the job's own output.
    output: str

    def error(self) -> NvmebenchError:
        """For a launch that the run cannot do without."""
        failure = self.watched.failure
        assert failure
        return type(failure)(f"The job's output ends with:\n{self.output}\n{failure}" if self.output else str(failure))


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    steps: int
    observer: Observer
    env: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    # Differs after resuming, so that a pair that an interruption split is taken again.
    worker: str = field(default_factory=lambda: uuid.uuid4().hex[:8])

    @property
    def redaction(self) -> Redaction:
        return Redaction(self.words, self.env)

    def launch(self, tuning: Tuning, left: Budget, ram_bytes: float = math.inf) -> Launched:
        """Raises BudgetSpent at the end of `left`. Any other failure is in the result."""
        began, redaction = time.monotonic(), self.redaction
        words = [*(("taskset", "--cpu-list", tuning.cpus) if tuning.cpus else ()), *self.words]
        with tempfile.TemporaryFile() as log:
            trial = Trial(
                seed=0,
                log=log,
                changes=tuning.changes,
                env={**self.env, **{name: added_to(name, value) for name, value in tuning.env.items()}},
                ram_bytes=ram_bytes,
                written_bytes=left.written_bytes,
                deadline=began + left.seconds,
            )
            watched = watch_job(words, self.steps, None, self.observer, trial)
            log.seek(max(0, log.seek(0, os.SEEK_END) - _QUOTED_BYTES))
            output = "\n".join(log.read().decode(errors="replace").splitlines()[-_QUOTED_LINES:])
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
            notes={"tuning": json.dumps(asdict(launched.tuning))},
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
            LOSSES: _storable(profile.losses),
            OUTPUTS: _storable(profile.outputs),
        }
        return replace(sample, seconds=middle.seconds, steps=1, series=series)


class CommandSampler(Sampler):
    """`tunings` are by candidate, and may grow as the search goes on."""

    def __init__(self, command: Command, tunings: Mapping[str, Tuning], write_budget_bytes: float) -> None:
        self.command, self.tunings = command, tunings
        self._left_bytes, self._is_launching, self._compiled = write_budget_bytes, False, False

    def has_compiled(self) -> bool:
        """A launch keeps to its own deadline."""
        return self._is_launching or self._compiled

    def launch(self, key: str, left: Budget) -> Launched:
        return self.command.launch(self.tunings[key], left)

    def sample(self, request: Request, expected_seconds: float, left_seconds: float) -> Sample:
        self._is_launching = True
        launched = self.launch(request.key, Budget(left_seconds, self._left_bytes))
        self._is_launching, self._compiled = (
            False,
            bool(launched.watched.usage and launched.watched.usage.compile_seconds),
        )
        self._left_bytes -= launched.spent.written_bytes
        return self.command.sample(request, launched)
