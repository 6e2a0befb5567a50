"""What is known of a job besides its config: from the flags first, then a profile, the launcher, and the config."""

from dataclasses import dataclass, replace

from nvmebench.config.launchers.found import Launch
from nvmebench.errors import InputError
from nvmebench.findings import Finding
from nvmebench.host.gpu import job_gpus
from nvmebench.units import counted
from nvmebench.zero.job import Job
from nvmebench.zero.models.flags import flag_words
from nvmebench.zero.models.model import JobFlags, Model
from nvmebench.zero.models.profiled import is_profile
from nvmebench.zero.models.reading import read_model

INFERENCE_ASSUMED = "inference-assumed"


@dataclass(frozen=True)
class Facts:
    flags: JobFlags
    model: Model | None
    # On each node. None if nothing shows them.
    ranks: int | None
    nodes: int
    on_gpu: bool
    # What was inferred, so that the user can object.
    findings: list[Finding]


def _inferred_flags(given: JobFlags, job: Job, launch: Launch, *, training: bool) -> tuple[JobFlags, list[Finding]]:
    trains = training or given.gradient_checkpointing or bool(given.lora_rank)
    inference = given.inference or (not trains and bool(launch.inference))
    flags = replace(
        given,
        inference=inference,
        gradient_checkpointing=not inference and (given.gradient_checkpointing or bool(launch.gradient_checkpointing)),
        lora_rank=given.lora_rank or launch.lora_rank,
    )
    if flags != given:
        shown = f"By the launcher's settings, the job is {' '.join(flag_words(replace(flags, dtype=None)))}."
        return flags, [Finding("note", "job", shown, code="job-from-launcher")]
    if inference or trains or launch.name or launch.inference is False or job.shows_training:
        return flags, []
    seen = "The config has no key that training reads, so the job is taken to be inference."
    found = Finding("note", "job", seen, "If your script brings an optimizer, give --training.", code=INFERENCE_ASSUMED)
    return replace(flags, inference=True), [found]


def _model_findings(model: Model, job: Job) -> list[Finding]:
    findings = [Finding("note", "--model", note, code="model-assumption") for note in model.notes]
    if not model.exact:
        seen = f"The shapes are a guess, since {model.guessed_because or 'the model is not known'}."
        fix = "Give the model's config.json, folder or name, or a run of `nvmebench profile`."
        findings.append(Finding("warning" if job.swapping else "note", "--model", seen, fix, code="model-guessed"))
    return findings


def gather_facts(
    job: Job, launch: Launch, name: str | None, flags: JobFlags, *, training: bool, ranks: int | None, nodes: int
) -> Facts:
    if training and flags.inference:
        raise InputError("--training and --inference contradict each other. Give the one that describes your job.")
    findings: list[Finding] = []
    if not (name and is_profile(name)):
        flags, findings = _inferred_flags(flags, job, launch, training=training)
    model = read_model(name, flags) if name else None
    observed = model.observed if model else None
    if model and observed and training and model.flags.inference:
        raise InputError(f"--training contradicts {name}, which profiled inference. Profile the training job.")
    findings = [*findings, *_model_findings(model, job)] if model else []
    shown = observed or launch
    if shown.ranks and not ranks:
        ranks, nodes = shown.ranks, nodes if nodes > 1 else shown.nodes or 1
        source = "the profile" if observed else "the launcher's settings"
        where = "1 node" if nodes == 1 else f"each of {nodes} nodes"
        seen = f"By {source}, the job has {counted(ranks, 'rank')} on {where}."
        fix = "If the command line changes that, give --ranks and --nodes."
        findings.insert(0, Finding("note", "ranks", seen, fix, code="ranks-inferred"))
    gpus = len(job_gpus())
    on_gpu = observed.on_gpu if observed else bool(gpus)
    return Facts(model.flags if model else flags, model, ranks or gpus or None, nodes, on_gpu, findings)
