"""`verify`: does one config really step faster than another?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nvmebench.arguments import StrPath, optional, parse_path
from nvmebench.commands.verify.experiment import Verify
from nvmebench.commands.verify.plan import NEW, OLD, SidePlan, SideResult, StepResult, VerifyPlan
from nvmebench.commands.verify.planning import (
    DEFAULT_PAIRS,
    DEFAULT_STEPS,
    JobPlanner,
    parse_pairs,
    swap_directories,
    two_jobs,
)
from nvmebench.commands.verify.synthetic import make_synthetic, runnable_config, synthetic_for
from nvmebench.commands.verify.with_command import CommandPlanner, VerifyCommand
from nvmebench.errors import InputError
from nvmebench.findings import Finding
from nvmebench.observer import SILENT, Observer
from nvmebench.runs.execute import execute_alone
from nvmebench.runs.experiment import Planner
from nvmebench.runs.folder import Run, find_run, kind_of
from nvmebench.runs.plan import CommonFields
from nvmebench.runs.resuming import refuse_change, unless_default
from nvmebench.search.stats import Gain
from nvmebench.workers.context import RunContext
from nvmebench.zero.keys import OPTIMIZER

_PARAMETERS_A_RANK = {"cpu": 32 * 2**20, "gpu": 256 * 2**20}


@dataclass(frozen=True)
class VerifyResult:
    verdict: str
    # The old config's step time over the new one's.
    gain: Gain
    config: SideResult
    against: SideResult
    losses_agree: bool
    parameters: int
    device: str
    findings: list[Finding]
    folder: Path | None = None
    report_path: Path | None = None


class VerifyPlanner(JobPlanner[VerifyPlan, StepResult]):
    """The arguments are those of `verify_config`, as values or as the text of flags."""

    experiment_type = Verify

    def __init__(self, config: object, *, against: object, pairs: object, **of_job: object) -> None:
        self._against, self._pairs = optional("--against", against, parse_path), parse_pairs(pairs)
        super().__init__(config, **of_job)
        if self._against and not config:
            raise InputError("No CONFIG was given. Give the config to verify against it, or only --resume RUN.")

    def read_sides(self, config: Path) -> None:
        jobs = two_jobs(config, self._against)
        size = self.parameters or self.ranks * _PARAMETERS_A_RANK[self.device]
        if self.model:
            self.synthetic = make_synthetic(self.model, size, self.flags)
        else:
            self.synthetic = synthetic_for([job for _, job in jobs.values()], size, self.flags, self.ranks)
        paths: list[Path] = []
        for key, (name, side_job) in jobs.items():
            if self.flags.inference and side_job.swapping == [OPTIMIZER]:
                raise InputError(
                    f"{name} has only its optimizer on NVMe, and inference has none, so nothing would swap. "
                    "Leave out --inference, or offload the parameters with `apply --offload param`."
                )
            # One side may have left NVMe altogether, as after `optimize`.
            is_left = not side_job.swapping and any(other.swapping for _, other in jobs.values())
            directories = {} if is_left else swap_directories(name, side_job, inference=self.flags.inference)
            self.sides[key] = SidePlan(
                name, runnable_config(side_job, self.synthetic, directories), self.env if key == NEW else {}
            )
            paths += directories.values()
        self.options = replace(self.options, directories=tuple(dict.fromkeys(paths)))

    def make_plan(self, context: RunContext, common: CommonFields, observer: Observer) -> VerifyPlan:
        against = ("--against", str(self._against)) if self._against else ()
        return VerifyPlan(
            **self.with_ranks(common),
            command=self.command(*against, "--pairs", str(self._pairs)),
            baseline=OLD,
            sides=self.sides,
            synthetic=self.synthetic,
            steps=self.steps,
            pairs=self._pairs,
            device=self.device,
            findings=self.precision_findings(),
        )

    def check_same(self, run: Run[VerifyPlan]) -> None:
        refuse_change(run.folder, "number of pairs", run.plan.pairs, unless_default(self._pairs, DEFAULT_PAIRS))
        super().check_same(run)

    def experiment(self, plan: VerifyPlan) -> Verify:
        return Verify(plan, self.timeout_seconds)


def comparing_planner(config: object, command: object, **arguments: Any) -> Planner[Any, StepResult]:
    resume = optional("--resume", arguments["resume"], parse_path)
    if command is None and not (resume and kind_of(find_run(resume)) == VerifyCommand.kind):
        return VerifyPlanner(config, **arguments)
    return CommandPlanner(config, command, **arguments)


def verify_config(
    config: StrPath | None = None,
    *,
    command: Sequence[StrPath] | str | None = None,
    against: StrPath | None = None,
    best: StrPath | None = None,
    model: StrPath | None = None,
    ranks: int | None = None,
    inference: bool = False,
    gradient_checkpointing: bool = False,
    lora: int | None = None,
    dtype: str | None = None,
    steps: int = DEFAULT_STEPS,
    pairs: int = DEFAULT_PAIRS,
    parameters: int | None = None,
    timeout: float | None = None,
    unguarded: bool = False,
    allow_busy: bool = False,
    out: StrPath | None = None,
    resume: StrPath | None = None,
    time_budget: float | None = None,
    write_budget: int | None = None,
    observer: Observer = SILENT,
) -> VerifyResult:
    """Alternate the two configs in fresh processes. Without `against`, the other side has DeepSpeed's aio defaults.

    The job is the one that `command` launches, or else a synthetic one.
    """
    planner = comparing_planner(
        config,
        command,
        against=against,
        best=best,
        model=model,
        ranks=ranks,
        inference=inference,
        gradient_checkpointing=gradient_checkpointing,
        lora=lora,
        dtype=dtype,
        steps=steps,
        pairs=pairs,
        parameters=parameters,
        timeout=timeout,
        unguarded=unguarded,
        allow_busy=allow_busy,
        out=out,
        resume=resume,
        time_budget=time_budget,
        write_budget=write_budget,
    )
    run = execute_alone(planner, observer)
    result = run.best
    assert result and result.gain and result.config and result.against  # A run that ends early raises.
    return VerifyResult(
        verdict=result.verdict,
        gain=result.gain,
        config=result.config,
        against=result.against,
        losses_agree=bool(result.losses_agree),
        parameters=result.parameters,
        device=result.device,
        findings=list(result.findings),
        folder=run.folder,
        report_path=run.report_path,
    )
