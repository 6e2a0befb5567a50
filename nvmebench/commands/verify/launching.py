"""Starting the synthetic job in fresh processes, and saying in plain words why it crashed if it does."""

import copy
import json
import os
import shutil
import signal
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from nvmebench.commands.verify.messages import TrainingOptions
from nvmebench.commands.verify.plan import JobPlan, SidePlan
from nvmebench.config.document import parse_text
from nvmebench.config.editor import Editor
from nvmebench.config.keys import key_path
from nvmebench.errors import NvmebenchError
from nvmebench.findings import errors_in
from nvmebench.host.limits import ram_bytes
from nvmebench.observer import Observer
from nvmebench.search.budget import BudgetSpent
from nvmebench.shell import added_to, with_variables, without_advised
from nvmebench.units import format_size
from nvmebench.workers.context import RunContext
from nvmebench.workers.messages import M, Message, expect
from nvmebench.workers.pool import OutOfTime, WorkerFailed, WorkerPool, WorkerSpec, hang_seconds
from nvmebench.zero.checks import job_findings
from nvmebench.zero.checks.resources import capacity_findings
from nvmebench.zero.estimate import Estimate, Machine
from nvmebench.zero.layout import FP32_BYTES

# A step may take this many times as long as a transfer before it counts as hung.
_HANG_RATIO = 10
_MAX_QUOTED_CHARACTERS = 600
# What DeepSpeed and torch say, and what it means.
_CAUSES = {
    "Not enough buffers": "It ran out of parameter buffers. Raise offload_param.buffer_count.",
    "than buffer size": "A partition is larger than a buffer. Raise offload_param.buffer_size.",
    "No space left": "The disk is full. Free some space, or lower --size.",
    "mlock": "It could not lock its buffers. Raise the memlock limit with `ulimit -l`.",
    "is_pinned(buf)": "This DeepSpeed cannot pin its swap buffers without a GPU. Use a GPU, or upgrade DeepSpeed.",
    "out of memory": "It ran out of memory. Lower --size.",
}
_KILLED = "It was killed, most likely for lack of RAM. Lower --size, or the buffer counts."


class _WithoutProgress(Observer):
    """Passes on word of compiling, but leaves the progress bar to the search."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def say(self, text: str) -> None:
        self._observer.say(text)


def known_causes(failure: WorkerFailed) -> list[str]:
    """Something that the job ran out of."""
    causes = [cause for words, cause in _CAUSES.items() if words in f"{failure} {failure.trace}"]
    return [*causes, _KILLED] if failure.ended_by == signal.SIGKILL else causes


def quoted(failure: WorkerFailed) -> str:
    last_frame = [line.strip() for line in failure.trace.splitlines() if line.startswith("  File")][-1:]
    return " ".join([str(failure)[:_MAX_QUOTED_CHARACTERS], *last_frame])


class Launcher:
    """Runs a plan's sides, with their swap folders moved into the run's scratch folders."""

    def __init__(self, plan: JobPlan, context: RunContext, observer: Observer, timeout_seconds: float | None) -> None:
        self._plan, self._observer = plan, _WithoutProgress(observer)
        self._timeout_seconds = timeout_seconds or _HANG_RATIO * hang_seconds()
        self._pool: WorkerPool | None = None
        self.home = context.folders[0]
        # On time.monotonic(). Compiling moves it back.
        self._deadline = 0.0
        self.compile_seconds = 0.0
        self._swap_folders = {
            path: folder / "swap" for path, folder in zip(plan.directories, context.folders, strict=True)
        }
        self._sides = {key: self._in_scratch(side) for key, side in plan.sides.items()}
        for side in self._sides.values():
            job, machine = plan.job_of(side), Machine.here(on_gpu=plan.device == "gpu")
            if problems := errors_in(capacity_findings(job, machine, in_scratch=True)):
                raise NvmebenchError(f"{side.name} cannot run here. {' '.join(map(str, problems))}")
            # Each rank builds the whole model in fp32 first.
            built = plan.ranks * FP32_BYTES * job.layout.model.parameters
            needed = max(built, Estimate(job, machine).ram_bytes)
            if needed > ram_bytes():
                raise NvmebenchError(
                    f"With {side.name}, the synthetic job would take about {format_size(needed)} of RAM, and there are "
                    f"{format_size(ram_bytes())}. Lower --size. With --model, a small job stands in for a large one."
                )

    def _in_scratch(self, side: SidePlan) -> SidePlan:
        config = copy.deepcopy(side.config)
        for section, block in map(key_path, side.job.swapping):
            config[section][block]["nvme_path"] = str(self._swap_folders[config[section][block]["nvme_path"]])
        return replace(side, config=config)

    @property
    def has_compiled(self) -> bool:
        return bool(self.compile_seconds or (self._pool and (self._pool.is_compiling or self._pool.compile_seconds)))

    def begin_sample(self, deadline: float) -> None:
        self._deadline, self.compile_seconds, self._pool = deadline, 0.0, None

    def ask(self, pool: WorkerPool, command: Message, kind: type[M]) -> list[M]:
        """Each rank's reply."""
        return [expect(kind, reply) for reply in pool.call(command, self._timeout_seconds)]

    def _environment(self, side: SidePlan) -> dict[str, str | None]:
        """What one side is advised to set must not reach the other from the user's shell."""
        env = without_advised({name: value for each in self._sides.values() for name, value in each.env.items()})
        env |= {name: added_to(name, value, with_variables(os.environ, env)) for name, value in side.env.items()}
        if self._plan.ranks > 1 and "OMP_NUM_THREADS" not in with_variables(
            os.environ, env
        ):  # Each rank would take every core.
            env["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // self._plan.ranks))
        return env

    @contextmanager
    def launch(self, key: str, service: str) -> Iterator[WorkerPool]:
        """`service` is `module:Class` within the child package. No swap file outlives the processes."""
        side, workers = self._sides[key], [WorkerSpec(rank, self.home) for rank in range(self._plan.ranks)]
        meeting = str(self.home / f"rendezvous-{uuid.uuid4().hex}")
        options = TrainingOptions(config=side.config, synthetic=self._plan.synthetic, rendezvous_file=meeting)
        pool = self._pool = WorkerPool(workers, self._observer, env=self._environment(side))
        pool.deadline = self._deadline + self.compile_seconds
        try:
            with pool:
                pool.load(f"nvmebench.commands.verify.child.{service}", options)
                yield pool
        except OutOfTime:
            raise BudgetSpent(f"The time budget ran out while training {side.name}. Raise --time-budget.") from None
        except WorkerFailed as failure:
            raise self._explain(side, failure) from None
        self.compile_seconds += pool.compile_seconds
        for folder in self._swap_folders.values():
            shutil.rmtree(folder, ignore_errors=True)

    def _explain(self, side: SidePlan, failure: WorkerFailed) -> NvmebenchError:
        document = parse_text(json.dumps(side.config), Path(side.name), "hjson")
        findings = job_findings(self._plan.job_of(side), text=Editor(document))
        mistakes = [f"{found.key}: {found}" for found in errors_in(findings)]
        causes = known_causes(failure)
        if mistakes:
            causes = [*mistakes, *(cause for cause in causes if cause == _KILLED)]
        lines = [f"{side.name} crashed with the synthetic model.", *causes, f"({quoted(failure)})"]
        return NvmebenchError("\n".join(lines))
