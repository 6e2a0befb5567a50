"""What `verify` shows: the steps of two configs, or the proof of a checkpoint."""

from functools import partial

from nvmebench.commands.verify.plan import (
    CONTROL,
    EXPORT,
    GATHERED_EXPORT,
    NEW,
    OLD,
    RESTORE,
    RESUME,
    RUN,
    SWAP_EXPORT,
    CommandVerifyPlan,
    Compared,
    ProofPlan,
    ProofResult,
    SideResult,
    StepResult,
    SyntheticPlan,
    VerifyPlan,
)
from nvmebench.measurements import Outcome
from nvmebench.report.content import Fact, Table
from nvmebench.runs.report import (
    STEP_TIME,
    Report,
    chosen_key,
    confirmation_section,
    median_step,
    run_aspects,
    run_facts,
    samples_by_role,
    step_samples,
    subject,
)
from nvmebench.runs.run import Conclusion
from nvmebench.units import counted, format_size

_SENTENCES = {
    "improved": "Use {new}",
    "slower": "Keep {old}",
    "no-gain": "No difference shown",
    "inconclusive": "No recommendation, because the losses are not shown to agree",
}
_LABELS = {
    RESUME: "Resume: load_checkpoint",
    RESTORE: "Resume: then restore_nvme_optimizer",
    EXPORT: "Export: zero_to_fp32",
    SWAP_EXPORT: "Export: nvme_fp32_state_dict",
    GATHERED_EXPORT: "Export: save_16bit_model",
}
_COLUMNS = {NEW: "DeepSpeed alone", RUN: "Under nvmebench run", CONTROL: "The control, in RAM"}
_VERDICTS = {"passed": "Passed", "failed": "Failed", "unconfirmed": "Unconfirmed"}
_RESUMES = {True: "resumes exactly", False: "does not resume exactly", None: "may or may not resume exactly"}
_EXPORTS = {True: "exports its true weights", False: "does not export its true weights", None: "is unproven"}


def _name_of(plan: SyntheticPlan | CommandVerifyPlan, key: str) -> str:
    return plan.sides[key].name if key in plan.sides else key


def _peak(side: SideResult) -> list[str]:
    return [format_size(side.peak_ram_bytes)] if side.peak_ram_bytes else []


def _steps_table(best: StepResult, steps: int) -> Table:
    sides = [side for side in (best.config, best.against) if side]
    rows = [(side.name, f"{side.mean_step_seconds:.3f} s", f"{side.io_share:.0%}", *_peak(side)) for side in sides]
    header = ("Config", "Step", "Waiting for I/O", *(["Peak RAM"] if any(map(_peak, sides)) else []))
    return Table(header, rows, f"Geometric means over launches of {counted(steps, 'timed step')} each.")


def _steps_headline(best: StepResult, old: str, new: str) -> str:
    if best.gain is None:
        return "Unconfirmed: not all pairs have been trained."
    lead = _SENTENCES[best.verdict].format(new=new, old=old)
    return f"{lead}: {new} steps at {best.gain} the speed of {old}."


def _steps_remarks(conclusion: Conclusion[Compared, StepResult]) -> list[str]:
    agree = conclusion.best.losses_agree
    remarks: list[str] = []
    for side in conclusion.run.plan.sides.values():
        if side.env:
            remarks.append(f"Only {side.name} ran with {' '.join(map('='.join, side.env.items()))}, from --best.")
    return remarks if agree is None else [*remarks, f"The losses {'agree' if agree else 'differ'}."]


def _job_fact(conclusion: Conclusion[Compared, StepResult]) -> Fact:
    plan, best = conclusion.run.plan, conclusion.best
    size, device = f"{best.parameters:,} parameters", f"on the {best.device.upper()}"
    if isinstance(plan, VerifyPlan):
        return Fact("Synthetic model", f"{size} in {len(plan.synthetic.model.shapes)} layers, {device}")
    return Fact("Your job", f"{size}, {device}")


def report(conclusion: Conclusion[Compared, StepResult]) -> Report:
    run, plan, best = conclusion.run, conclusion.run.plan, conclusion.best
    name_of, chosen = partial(_name_of, plan), chosen_key(conclusion)
    samples, job, names = step_samples(run), _job_fact(conclusion), (name_of(OLD), name_of(NEW))
    return Report(
        run=run,
        best=best,
        headline=_steps_headline(best, *names),
        tone=best.verdict,
        remarks=_steps_remarks(conclusion),
        table=_steps_table(best, plan.options.steps),
        subject=subject(run, f"{job.name.lower()}: {job.text}"),
        sections=[partial(confirmation_section, best, samples, STEP_TIME, names)],
        facts=run_facts(run, job),
        aspects={"workload": job.text, **run_aspects(conclusion, name_of)},
        chosen_name=name_of(chosen),
        chosen_figures={"Step": median_step(conclusion, samples, chosen)},
        samples_by_role=samples_by_role(conclusion, samples),
    )


def _proof_headline(plan: ProofPlan, best: ProofResult) -> str:
    proof = best.checkpoint
    return (
        f"{_VERDICTS[best.verdict]}: on DeepSpeed {proof.deepspeed}, a job with "
        f"{_name_of(plan, plan.judged)} {_RESUMES[proof.resume_exact]}, "
        f"and zero_to_fp32 {_EXPORTS[proof.export_correct]}."
    )


def _proof_remarks(best: ProofResult) -> list[str]:
    proof = best.checkpoint
    if not proof.resumed_losses or proof.resumed_losses == proof.losses:
        return []
    unbroken, resumed = (", ".join(f"{loss:.6g}" for loss in one) for one in (proof.losses, proof.resumed_losses))
    return [f"The losses after the checkpoint were {unbroken} without a stop, and {resumed} after resuming."]


def _proof_cell(best: ProofResult, outcome: Outcome | None) -> str:
    if outcome is None:
        return ""
    if outcome.correct:
        return "right"
    return "fails" if outcome.error else f"{outcome.wrong_tensors} of {best.checkpoint.tensors} tensors wrong"


def _proof_table(plan: ProofPlan, best: ProofResult) -> Table:
    proof = best.checkpoint
    sides = {NEW: proof.config, RUN: proof.run, CONTROL: proof.control}
    columns = {key: side for key, side in sides.items() if key in plan.sides}
    rows = [(_LABELS[way], *(_proof_cell(best, side.get(way)) for side in columns.values())) for way in proof.config]
    caption = "Right means equal in every bit to the weights of the run that never stopped, in its precision."
    return Table(("", *map(_COLUMNS.__getitem__, columns)), rows, caption)


def proof_report(conclusion: Conclusion[ProofPlan, ProofResult]) -> Report:
    """No sample of a proof times a step, so it has no figures."""
    run, plan, best = conclusion.run, conclusion.run.plan, conclusion.best
    name_of = partial(_name_of, plan)
    swapped = f"{best.checkpoint.swapped_sub_groups} of {best.checkpoint.sub_groups} on NVMe"
    return Report(
        run=run,
        best=best,
        headline=_proof_headline(plan, best),
        tone=best.verdict,
        remarks=_proof_remarks(best),
        table=_proof_table(plan, best),
        subject=subject(run, f"synthetic: {plan.job_words}"),
        facts=run_facts(run, Fact("Synthetic job", plan.job_words), Fact("The optimizer's sub-groups", swapped)),
        aspects={
            **run_aspects(conclusion, name_of),
            "workload": plan.job_words,
            "way of measuring": "a test of checkpoints",
        },
        chosen_name=name_of(chosen_key(conclusion)),
        chosen_figures={},
    )
