"""From the arguments of `verify --checkpoint` to its plan."""

from dataclasses import dataclass, replace
from pathlib import Path

from nvmebench.arguments import StrPath, argument, parse_path
from nvmebench.commands.verify.plan import NEW, SidePlan
from nvmebench.commands.verify.planning import DEFAULT_STEPS, JobPlanner, swap_directories
from nvmebench.commands.verify.proof.experiment import Proof
from nvmebench.commands.verify.proof.job import control_config, proof_config, proof_model
from nvmebench.commands.verify.proof.plan import CONTROL, RUN, CheckpointProof, ProofPlan, ProofResult
from nvmebench.errors import InputError
from nvmebench.findings import Finding
from nvmebench.observer import SILENT, Observer
from nvmebench.runs.execute import execute_alone
from nvmebench.runs.folder import find_run, kind_of
from nvmebench.runs.plan import CommonFields
from nvmebench.runtime.repairs import without_mark
from nvmebench.workers.context import RunContext
from nvmebench.zero.job import Job
from nvmebench.zero.keys import RUN_MARK
from nvmebench.zero.reading import read_known_job


@dataclass(frozen=True)
class CheckpointResult:
    # "passed", "failed", or "unconfirmed" if the control failed too.
    verdict: str
    checkpoint: CheckpointProof
    findings: list[Finding]
    folder: Path | None = None
    report_path: Path | None = None


class ProofPlanner(JobPlanner[ProofPlan, ProofResult]):
    """The arguments are those of `verify_checkpoint`, as values or as the text of flags."""

    experiment_type = Proof

    def read_sides(self, config: Path) -> None:
        if self.flags.inference:
            raise InputError("An inference job has no optimizer and saves no checkpoint. Leave out --checkpoint.")
        job = read_known_job(config)
        if job.stage != 3:
            raise InputError(
                f"{config} is for ZeRO stage {job.stage}, which never swaps to NVMe. --checkpoint tests stage 3 only."
            )
        directories = swap_directories(str(config), job) if job.swapping else {}
        has_frozen = bool(self.flags.lora_rank or (self.model and self.model.frozen))
        self.synthetic = proof_model(job, self.flags, self.ranks, self.parameters or 0, has_frozen=has_frozen)
        scaled, self._findings = proof_config(job, self.synthetic, directories, self.ranks, self.steps)
        self._requires_run, scaled = job.requires_run, without_mark(scaled)
        self.sides[NEW] = SidePlan(str(config), scaled, self.env)
        if directories:
            self.sides[CONTROL] = SidePlan("the control, in RAM", control_config(scaled), self.env)
        if directories or job.requires_run:
            marked = Job(scaled, None).changed({RUN_MARK: True}).config
            self.sides[RUN] = SidePlan(f"{config} under nvmebench run", dict(marked), self.env)
        self.options = replace(self.options, directories=tuple(dict.fromkeys(directories.values())) or (Path.cwd(),))

    def make_plan(self, context: RunContext, common: CommonFields, observer: Observer) -> ProofPlan:
        return ProofPlan(
            **self.with_ranks(common),
            command=self.command("--checkpoint"),
            baseline=CONTROL if CONTROL in self.sides else NEW,
            sides=self.sides,
            synthetic=self.synthetic,
            steps=self.steps,
            device=self.device,
            requires_run=self._requires_run,
            findings=(*self._findings, *self.precision_findings()),
        )

    def experiment(self, plan: ProofPlan) -> Proof:
        return Proof(plan, self.timeout_seconds)


def is_proof(resume: StrPath | None) -> bool:
    return resume is not None and kind_of(find_run(argument("--resume", resume, parse_path))) == Proof.kind


def verify_checkpoint(
    config: StrPath | None = None,
    *,
    model: StrPath | None = None,
    ranks: int | None = None,
    gradient_checkpointing: bool = False,
    lora: int | None = None,
    dtype: str | None = None,
    best: StrPath | None = None,
    steps: int = DEFAULT_STEPS,
    parameters: int | None = None,
    timeout: float | None = None,
    allow_busy: bool = False,
    out: StrPath | None = None,
    resume: StrPath | None = None,
    time_budget: float | None = None,
    write_budget: int | None = None,
    observer: Observer = SILENT,
) -> CheckpointResult:
    """Test on the installed DeepSpeed whether a small job with this config resumes exactly and exports correctly."""
    planner = ProofPlanner(
        config,
        model=model,
        ranks=ranks,
        inference=False,
        gradient_checkpointing=gradient_checkpointing,
        lora=lora,
        dtype=dtype,
        best=best,
        steps=steps,
        parameters=parameters,
        timeout=timeout,
        allow_busy=allow_busy,
        out=out,
        resume=resume,
        time_budget=time_budget,
        write_budget=write_budget,
    )
    run = execute_alone(planner, observer)
    assert run.best  # A run that ends early raises.
    return CheckpointResult(run.best.verdict, run.best.checkpoint, list(run.best.findings), run.folder, run.report_path)
