"""The steps of `verify --checkpoint`: put a config and its control through a checkpoint, and judge the outcome."""

import json
import math
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from nvmebench.commands.options import VerifyOptions
from nvmebench.commands.verify import synthetic_sides
from nvmebench.commands.verify.plan import (
    CONTROL,
    EXPORT,
    GATHERED_EXPORT,
    NEW,
    RESTORE,
    RESUME,
    RUN,
    SWAP_EXPORT,
    CheckpointProof,
    ProofPlan,
    ProofResult,
    SidePlan,
)
from nvmebench.commands.verify.proof_job import control_config, proof_config, proof_model
from nvmebench.commands.verify.synthetic_sides import Sides
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.findings import Finding
from nvmebench.host.drives import describe_drive
from nvmebench.host.scratch import scratch_folder
from nvmebench.jobs.launcher import LaunchCosts, Launcher, LaunchSampler
from nvmebench.jobs.synthetic import CheckpointTask
from nvmebench.measurements import CheckpointTest, Outcome, Series
from nvmebench.observer import Observer
from nvmebench.runs.active import RunResult, start_run
from nvmebench.runs.best import Verdict
from nvmebench.runs.run import Conclusion, Kind, Run, decide
from nvmebench.runtime.repairs import without_mark
from nvmebench.search.budget import NOTHING, Budget
from nvmebench.search.samples import Request, Sample
from nvmebench.shell import run_line
from nvmebench.units import counted, format_size
from nvmebench.zero.job import Job
from nvmebench.zero.keys import OPTIMIZER, PARAM, RUN_MARK

_STAGE = "checkpoint"
_IN_RAM = "Train with offload to cpu in place of nvme, which passed here."
# fp32 weights and two moments, twice with pipelining, which also saves its buffers; and the gathered export.
_CHECKPOINT_BYTES_A_PARAMETER = 32
# Loading copies the swap files and writes them through once more, and so does restoring: as much as four steps.
_LOADING_STEPS = 4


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


def _conclude(run: Run[ProofPlan]) -> Conclusion[ProofPlan, ProofResult]:
    plan, decision, model = run.plan, decide(run), run.plan.synthetic.model
    tests = {sample.request.key: sample.checkpoint for sample in run.samples if sample.checkpoint}
    outcomes = {key: tests[key].outcomes if key in tests else {} for key in (NEW, RUN, plan.baseline)}
    test = tests.get(plan.judged, CheckpointTest(outcomes={}, sub_groups=0, swapped_sub_groups=0))
    proof = CheckpointProof(
        resume_exact=_judged(RESUME, test.outcomes, outcomes[plan.baseline]),
        export_correct=_judged(EXPORT, test.outcomes, outcomes[plan.baseline]),
        config=outcomes[NEW],
        run=outcomes[RUN],
        control=outcomes[plan.baseline],
        deepspeed=next((place.versions.get("deepspeed", "") for place in run.places), ""),
        tensors=len(model.shapes),
        sub_groups=test.sub_groups,
        swapped_sub_groups=test.swapped_sub_groups,
        reverted_tensors=test.reverted_tensors,
        losses=next((sample.series.losses for sample in run.samples if sample.request.key == plan.judged), ()),
        resumed_losses=test.resumed_losses,
    )
    answers = (proof.resume_exact, proof.export_correct)
    verdict: Verdict = "failed" if False in answers else "passed" if all(answers) else "unconfirmed"
    # What the machine's checks say of speeds has no bearing here.
    findings = (*plan.findings, *_findings(proof, test.outcomes))
    best = ProofResult(
        **{**vars(decision.best), "verdict": verdict, "key": NEW, "findings": findings},
        checkpoint=proof,
        parameters=model.parameters,
        device=plan.device,
        requires_run=plan.requires_run,
    )
    return decision.with_best(best)


def _is_test(plan: ProofPlan, sample: Sample) -> bool:
    request, test = sample.request, sample.checkpoint
    return (
        request.stage == _STAGE and request.key in plan.sides and bool(test and {RESUME, EXPORT} <= set(test.outcomes))
    )


PROOF = Kind[ProofPlan, ProofResult](
    name="verify --checkpoint",
    plan_type=ProofPlan,
    could_have_taken=_is_test,
    conclude=_conclude,
    report="nvmebench.commands.verify.report:proof_report",
)


def _checkpoint_bytes(plan: ProofPlan) -> int:
    return _CHECKPOINT_BYTES_A_PARAMETER * plan.synthetic.model.parameters


def _bytes_written_by(plan: ProofPlan, key: str) -> int:
    side, steps = plan.sides.get(key, plan.sides[NEW]), plan.options.steps
    resumes = 2 * plan.launch_bytes(side, _LOADING_STEPS + steps)
    return plan.launch_bytes(side, 2 * steps) + _checkpoint_bytes(plan) + resumes


def _outcome(found: Sequence[str] | str, true: Sequence[str]) -> Outcome:
    """`found` is the hash of each tensor, or an error. A tensor whose true hash is empty does not count."""
    if isinstance(found, str):
        return Outcome(False, sum(map(bool, true)), found)
    wrong = sum(bool(expected) and digest != expected for digest, expected in zip(found, true, strict=True))
    return Outcome(not wrong, wrong)


@dataclass
class _SideTest:
    """Trains one side through a checkpoint, and resumes from that in new launches. All of it is one sample."""

    launcher: Launcher
    plan: ProofPlan
    key: str
    budget: Budget
    spent: Budget = NOTHING

    def _launch(self, **task: Any) -> tuple[dict[str, Any], str]:
        """What the script recorded, and its crash. That is a result, unless the machine caused it or nothing tells."""
        folder = self.launcher.shared_folder
        assert folder
        results = folder / "results.json"
        results.write_text("{}")
        whole = CheckpointTask(
            checkpoint=str(folder / "checkpoint"), results=str(results), steps=self.plan.options.steps, **task
        )
        launched = synthetic_sides.launch_side(self.launcher, self.plan, self.key, self.budget - self.spent, whole)
        self.spent += launched.spent
        found = json.loads(results.read_text())
        has_reached_the_test = ("untrained" if whole.resumes else "final") in found
        if launched.watched.failure and not (launched.watched.crash and has_reached_the_test):
            raise synthetic_sides.crash_of(self.plan, self.key, launched)
        return found, launched.watched.crash or ""

    def _require_meaning(self, found: dict[str, Any]) -> None:
        """A job that does not learn, or does not swap, would pass whatever DeepSpeed does."""
        side, model = self.plan.sides[self.key], self.plan.synthetic.model
        matrices = [n for n, (name, shape) in enumerate(model.shapes.items()) if shape[1:] and name not in model.frozen]
        is_still = any(found["at_checkpoint"][n] in (found["untrained"][n], found["final"][n]) for n in matrices)
        if is_still or not all(map(math.isfinite, found["losses"])):
            raise NvmebenchError(
                f"The small job does not learn with {side.name}, so a checkpoint of it would prove nothing. "
                "Check the optimizer, the gradient clipping and the loss scale."
            )
        if side.job.swaps(OPTIMIZER) and found["swapped_sub_groups"] < len(matrices):
            raise NvmebenchError(
                f"DeepSpeed swapped only {found['swapped_sub_groups']} of the small job's {len(matrices)} large "
                "sub-groups, so it would not stand for a real job. Raise --size."
            )

    def _train_without_a_stop(self) -> tuple[dict[str, Any], dict[str, Outcome]]:
        """What the script recorded, and the outcome of each export."""
        job, model = self.plan.sides[self.key].job, self.plan.synthetic.model
        exports = {EXPORT: False}
        if self.key == NEW and job.swaps(OPTIMIZER):
            exports[SWAP_EXPORT] = job.swaps(PARAM) and bool(model.frozen)  # Those on NVMe are in no checkpoint.
        if self.key != CONTROL:
            exports[GATHERED_EXPORT] = False
        found, crash = self._launch(exports=exports)
        self._require_meaning(found)
        outcomes = {}
        for function, skips_frozen in exports.items():
            true = zip(model.shapes, found["final" if function == GATHERED_EXPORT else "at_checkpoint"], strict=True)
            wanted = ["" if skips_frozen and name in model.frozen else digest for name, digest in true]
            outcomes[function] = _outcome(found.get(function, crash), wanted)
            if function not in found:
                break
        return found, outcomes

    def sample(self, request: Request) -> Sample:
        unbroken, exports = self._train_without_a_stop()
        resumed, crash = self._launch(resumes=True)
        outcomes = {RESUME: _outcome(resumed.get("final", crash), unbroken["final"])}
        if self.key == NEW and not outcomes[RESUME].correct and self.plan.sides[NEW].job.swaps(OPTIMIZER):
            restored, crash = self._launch(resumes=True, restores=True)
            outcomes[RESTORE] = _outcome(restored.get("final", crash), unbroken["final"])
        assert self.launcher.shared_folder
        shutil.rmtree(self.launcher.shared_folder / "checkpoint", ignore_errors=True)
        tensors = zip(resumed.get("at_checkpoint", ()), unbroken["untrained"], unbroken["at_checkpoint"], strict=False)
        test = CheckpointTest(
            outcomes=outcomes | exports,
            sub_groups=unbroken["sub_groups"],
            swapped_sub_groups=unbroken["swapped_sub_groups"],
            reverted_tensors=sum(loaded == untrained != saved for loaded, untrained, saved in tensors),
            resumed_losses=tuple(takewhile(math.isfinite, resumed.get("losses", ()))),
        )
        return Sample(
            request,
            seconds=self.spent.seconds,
            steps=1,
            spent_seconds=self.spent.seconds,
            written_bytes=int(self.spent.written_bytes),
            series=Series(losses=tuple(unbroken["losses"])),
            checkpoint=test,
        )


def _sides(options: VerifyOptions, config: Path) -> tuple[Sides, bool]:
    """With whether the config starts only under `nvmebench run`."""
    job, env = synthetic_sides.read_users_job(options, config), synthetic_sides.advised_variables(options)
    if job.flags.inference:
        raise InputError("An inference job has no optimizer and saves no checkpoint. Leave out --checkpoint.")
    if job.stage != 3:
        raise InputError(
            f"{config} is for ZeRO stage {job.stage}, which never swaps to NVMe. --checkpoint tests stage 3 only."
        )
    directories = synthetic_sides.swap_directories(str(config), job) if job.swapping else {}
    has_frozen = bool(job.flags.lora_rank or (job.model and job.model.frozen))
    synthetic = proof_model(job, job.flags, job.ranks, options.parameters or 0, has_frozen=has_frozen)
    scaled, findings = proof_config(job, synthetic, directories, job.ranks, options.steps)
    scaled = without_mark(scaled)
    configs = {NEW: SidePlan(str(config), scaled, env)}
    if directories:
        configs[CONTROL] = SidePlan("the control, in RAM", control_config(scaled), env)
    if directories or job.requires_run:
        marked = Job(scaled, None).changed({RUN_MARK: True}).config
        configs[RUN] = SidePlan(f"{config} under nvmebench run", dict(marked), env)
    paths = tuple(dict.fromkeys(directories.values())) or (Path.cwd(),)
    return Sides(synthetic, configs, job.ranks, paths, tuple(findings)), job.requires_run


def _describe(plan: ProofPlan) -> str:
    written, steps = sum(_bytes_written_by(plan, key) for key in plan.sides), plan.options.steps
    if written > (plan.write_budget_bytes or written):
        raise InputError(f"The test may write {format_size(written)}, and cannot do with less. Raise --write-budget.")
    control = " The same is done under `nvmebench run`." if RUN in plan.sides else ""
    control += " A control does it with nothing on NVMe." if CONTROL in plan.sides else ""
    return (
        f"{plan.job_words}: {counted(steps, 'step')}, a checkpoint, and {steps} more, both without a stop and in a new "
        f"process.{control} It writes at most {format_size(written)}, in a scratch folder under {plan.directories[0]}."
    )


def _require_disk(plan: ProofPlan) -> None:
    needed, path = _checkpoint_bytes(plan) + plan.launch_bytes(plan.sides[NEW], 0), plan.directories[0]
    if needed > (free := describe_drive(Path(path)).free_bytes):
        raise NvmebenchError(
            f"The small job and its checkpoint take up to {format_size(needed)}, and {path} has {format_size(free)} "
            "free. Free some space."
        )


def prove(options: VerifyOptions, observer: Observer) -> RunResult[ProofPlan, ProofResult]:
    """Test on the installed DeepSpeed whether a small job with this config resumes exactly and exports correctly."""
    options = VerifyOptions(**{**options.model_dump(exclude_unset=True), "checkpoint": True})
    sides, requires_run = _sides(options, options.config) if options.config else (None, False)
    with start_run(PROOF, options, observer) as run:
        launcher = synthetic_sides.get_ready(run, options, sides)
        if run.resumed:
            plan = run.resumed.plan
        else:
            assert sides
            baseline = CONTROL if CONTROL in sides.configs else NEW
            plan = ProofPlan(**sides.plan_fields(run, options), baseline=baseline, requires_run=requires_run)
        observer.say(_describe(plan))
        synthetic_sides.require_room(plan)
        _require_disk(plan)
        folder = run.resources.enter_context(scratch_folder(Path(plan.directories[0]), launcher.guard.run_id))
        launcher = replace(launcher, shared_folder=folder)
        run.begin(plan, anywhere=True)
        session = run.session(
            LaunchSampler(lambda request, left: _SideTest(launcher, plan, request.key, left).sample(request)),
            LaunchCosts(lambda key: _bytes_written_by(plan, key)),
        )
        done = {sample.request.key for sample in session.taken(_STAGE)}
        for key in (key for key in plan.sides if key not in done):
            session.begin(f"Saving, exporting and resuming {plan.sides[key].name}", 0)
            session.take(Request(_STAGE, key, "step"))
        return run.publish()
