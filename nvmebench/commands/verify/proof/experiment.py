"""Putting a config and its control through a checkpoint, and judging the outcome."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from nvmebench.commands.verify.plan import NEW
from nvmebench.commands.verify.proof.plan import (
    CONTROL,
    EXPORT,
    RESUME,
    RUN,
    SWAP_EXPORT,
    WAYS,
    CheckpointProof,
    Outcome,
    ProofPlan,
    ProofResult,
)
from nvmebench.commands.verify.proof.sampler import ProofCosts, ProofSampler
from nvmebench.errors import InputError
from nvmebench.findings import Finding
from nvmebench.observer import Observer
from nvmebench.runs.best import Verdict
from nvmebench.runs.conclusion import Conclusion, Decision
from nvmebench.runs.experiment import Experiment
from nvmebench.runs.folder import Run
from nvmebench.search.budget import UNLIMITED, Budget
from nvmebench.search.candidates import Candidate
from nvmebench.search.samples import Request, Sample
from nvmebench.search.session import Session
from nvmebench.shell import run_line
from nvmebench.units import counted, format_size
from nvmebench.workers.context import RunContext

if TYPE_CHECKING:
    from nvmebench.runs.report import Report

_STAGE = "checkpoint"
_IN_RAM = "Train with offload to cpu in place of nvme, which passed here."


def _outcomes(sample: Sample | None) -> dict[str, Outcome]:
    if sample is None:
        return {}
    wrong = {way: int(sample.series[way][0]) for way in WAYS if way in sample.series}
    return {way: Outcome(not count, count, sample.notes.get(way)) for way, count in wrong.items()}


def _passed(outcomes: dict[str, Outcome], way: str) -> bool:
    return way in outcomes and outcomes[way].correct


def _judged(way: str, config: dict[str, Outcome], control: dict[str, Outcome]) -> bool | None:
    """Equal bits are no accident. A difference counts only if the control shows none."""
    if _passed(config, way):
        return True
    return False if way in config and _passed(control, way) else None


def _fix(way: str, proof: CheckpointProof) -> str:
    if not _passed(proof.run, way):
        return _IN_RAM
    return f"Launch the job as `{run_line()}`, with which that was right here."


def _resume_finding(proof: CheckpointProof, outcome: Outcome) -> Finding:
    fix = _fix(RESUME, proof)
    if outcome.error:
        return Finding("error", "resume", f"Resuming crashes ({outcome.error}).", fix, code="checkpoint-resume-fails")
    seen = (
        f"Resuming silently changes the training: {outcome.wrong_tensors} of {proof.tensors} tensors end up different "
        "from those of the run that never stopped."
    )
    if proof.reverted_tensors:
        seen += f" Loading even set {counted(proof.reverted_tensors, 'tensor')} back to the untrained weights."
    return Finding("error", "resume", seen, fix, code="checkpoint-resume-loses-state")


def _export_finding(proof: CheckpointProof, outcome: Outcome) -> Finding:
    fix = _fix(EXPORT, proof)
    if _passed(proof.config, SWAP_EXPORT):
        fix += " For a checkpoint that you already have, call `nvmebench.nvme_fp32_state_dict(checkpoint_dir)`."
    if outcome.error:
        return Finding("error", "export", f"zero_to_fp32 fails ({outcome.error}).", fix, code="checkpoint-export-fails")
    seen = f"zero_to_fp32 silently exports wrong weights, in {outcome.wrong_tensors} of {proof.tensors} tensors."
    return Finding("error", "export", seen, fix, code="checkpoint-export-wrong")


def _findings(proof: CheckpointProof, judged: dict[str, Outcome]) -> Iterator[Finding]:
    if proof.resume_exact is False:
        yield _resume_finding(proof, judged[RESUME])
    if proof.export_correct is False:
        yield _export_finding(proof, judged[EXPORT])
    for way in (RESUME, EXPORT):
        if way in judged and way in proof.control and _judged(way, judged, proof.control) is None:
            how = proof.control[way].error or f"{proof.control[way].wrong_tensors} of {proof.tensors} tensors differ"
            seen = f"{way} is not right even with nothing on NVMe ({how}), so this test cannot tell what NVMe does."
            fix = "Look for the cause in the rest of the config, or in kernels that are not deterministic."
            yield Finding("error", "control", seen, fix, code="checkpoint-control-failed")


class Proof(Experiment[ProofPlan, ProofResult]):
    kind = "verify --checkpoint"
    plan_type = ProofPlan

    def __init__(self, plan: ProofPlan, timeout_seconds: float | None = None) -> None:
        super().__init__(plan)
        self._timeout_seconds = timeout_seconds

    def _requests(self) -> list[Request]:
        return [Request(_STAGE, key, "step") for key in self.plan.sides]

    def candidates(self, samples: Sequence[Sample]) -> list[Candidate]:
        return [Candidate(key) for key in self.plan.sides]

    def cost_model(self) -> ProofCosts:
        return ProofCosts(self.plan)

    def default_budget(self) -> Budget:
        """The number of steps bounds it."""
        return UNLIMITED

    def could_have_taken(self, sample: Sample) -> bool:
        lengths = {RESUME: 1, EXPORT: 1, "sub_groups": 2} | {way: 1 for way in WAYS if way in sample.series}
        is_whole = all(len(sample.series.get(name, ())) == length for name, length in lengths.items())
        return sample.request in self._requests() and is_whole

    def describe(self, context: RunContext) -> str:
        plan = self.plan
        written = sum(map(self.cost_model().written_bytes, self._requests()))
        if written > (plan.write_budget_bytes or written):
            raise InputError(
                f"The test may write {format_size(written)}, and cannot do with less. Raise --write-budget."
            )
        control = " The same is done under `nvmebench run`." if RUN in plan.sides else ""
        control += " A control does it with nothing on NVMe." if CONTROL in plan.sides else ""
        return (
            f"{plan.job_words}: {counted(plan.steps, 'step')}, a checkpoint, and {plan.steps} more, both without a "
            f"stop and in a new process.{control} It writes at most {format_size(written)}, in a scratch folder "
            f"under {plan.directories[0]}."
        )

    def sampler(self, context: RunContext, observer: Observer) -> ProofSampler:
        return ProofSampler(self.plan, context, observer, self._timeout_seconds)

    def search(self, session: Session) -> None:
        done = {sample.request for sample in session.taken(_STAGE)}
        for request in (request for request in self._requests() if request not in done):
            session.begin(f"Saving, exporting and resuming {self.plan.sides[request.key].name}", 0)
            session.take(request)

    def result(self, run: Run[ProofPlan], decision: Decision) -> ProofResult:
        samples, model = {sample.request.key: sample for sample in run.samples}, self.plan.synthetic.model
        judged, control = _outcomes(samples.get(self.plan.judged)), _outcomes(samples.get(self.plan.baseline))
        series = samples[self.plan.judged].series if judged else {}
        sub_groups, swapped = series.get("sub_groups", (0, 0))
        proof = CheckpointProof(
            resume_exact=_judged(RESUME, judged, control),
            export_correct=_judged(EXPORT, judged, control),
            config=_outcomes(samples.get(NEW)),
            run=_outcomes(samples.get(RUN)),
            control=control,
            deepspeed=next((place.versions.get("deepspeed", "") for place in run.machine.places), ""),
            tensors=len(model.shapes),
            sub_groups=int(sub_groups),
            swapped_sub_groups=int(swapped),
            reverted_tensors=int(sum(series.get(f"{RESUME} reverted", ()))),
            losses=series.get("losses", ()),
            resumed_losses=series.get(f"{RESUME} losses", ()),
        )
        answers = (proof.resume_exact, proof.export_correct)
        verdict: Verdict = "failed" if False in answers else "passed" if all(answers) else "unconfirmed"
        # What the machine's checks say of speeds has no bearing here.
        findings = (*self.plan.findings, *_findings(proof, judged))
        return ProofResult(
            **{**vars(decision.result), "verdict": verdict, "key": NEW, "findings": findings},
            checkpoint=proof,
            parameters=model.parameters,
            device=self.plan.device,
            requires_run=self.plan.requires_run,
        )

    def report(self, conclusion: Conclusion[ProofPlan, ProofResult]) -> "Report":
        from nvmebench.commands.verify.report import proof_report

        return proof_report(conclusion)
