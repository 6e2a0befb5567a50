"""A stored profile: the job as it was seen, and what its steps show."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nvmebench.findings import Finding
from nvmebench.jobs.messages import Phase, Process, Timeline, Transfer, nodes_of
from nvmebench.jobs.steps import JOB, PhaseShare, is_step, phases_of, transfers_of
from nvmebench.observer import Observer
from nvmebench.runs.best import Result
from nvmebench.runs.conclusion import Conclusion, Decision
from nvmebench.runs.experiment import Experiment
from nvmebench.runs.folder import Run
from nvmebench.runs.journal import Journal
from nvmebench.runs.plan import Plan, require
from nvmebench.search.candidates import Candidate
from nvmebench.search.samples import Sample, median_sample
from nvmebench.units import format_duration
from nvmebench.workers.context import RunContext
from nvmebench.zero.models.model import Observed
from nvmebench.zero.models.profiled import KIND, ProfiledModel

if TYPE_CHECKING:
    from nvmebench.runs.report import Report

_MAX_STEADY_RATIO = 1.5


@dataclass(frozen=True, kw_only=True)
class ProfilePlan(Plan):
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


class Profiling(Experiment[ProfilePlan, ProfileResult]):
    kind = KIND
    plan_type = ProfilePlan

    def __init__(self, plan: ProfilePlan, taken: Sequence[Sample] = ()) -> None:
        super().__init__(plan)
        self._taken = taken

    def candidates(self, samples: Sequence[Sample]) -> list[Candidate]:
        return [Candidate(JOB)]

    def sampler(self, context: RunContext, observer: Observer) -> None:
        return None

    def import_samples(self, context: RunContext, journal: Journal, observer: Observer) -> None:
        for sample in self._taken:
            journal.append(sample)

    def could_have_taken(self, sample: Sample) -> bool:
        return is_step(sample, self.plan.ranks)

    def _step_fields(self, samples: Sequence[Sample]) -> dict[str, Any]:
        if not samples:
            return {}
        median = median_sample(samples)
        transfers = transfers_of(median, [process.rank for process in nodes_of(self.plan.processes)[0]])
        phases = phases_of(median, transfers)
        return {
            "steps": len(samples),
            "step_seconds": median.seconds,
            "io_share": sum(phase.wait_seconds for phase in phases.values()) / median.seconds,
            "read_bytes_per_step": sum(phase.read_bytes for phase in phases.values()),
            "written_bytes_per_step": sum(phase.written_bytes for phase in phases.values()),
            "phases": phases,
            "transfers": transfers,
        }

    def result(self, run: Run[ProfilePlan], decision: Decision) -> ProfileResult:
        plan, observed = self.plan, self.plan.observed
        model = plan.model.as_model(observed)
        common = {
            **vars(decision.result),
            "verdict": "measured",
            "nvme_path": next(iter(plan.drives), None),
            "host": plan.processes[0].host,
            "hosts": len({process.host for process in plan.processes}),
            "findings": (*decision.result.findings, *_unsteady([sample.seconds for sample in run.samples])),
        }
        return ProfileResult(
            **common,
            **self._step_fields(run.samples),
            peak_ram_bytes=observed.peak_ram_bytes,
            peak_gpu_bytes=max(process.peak_gpu_bytes or 0 for process in plan.processes) or None,
            param_buffers_in_use=observed.param_buffers_in_use,
            optimizer_buffers_in_use=observed.optimizer_buffers_in_use,
            parameters=model.parameters,
            trainable_parameters=sum(model.elements[name] for name in model.trainable),
            config=observed.config,
        )

    def report(self, conclusion: Conclusion[ProfilePlan, ProfileResult]) -> "Report":
        from nvmebench.commands.profile.report import report

        return report(conclusion)
