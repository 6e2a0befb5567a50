"""Reading a job: its config from a file, and the rest from the flags, a profile, the launcher or the config."""

from dataclasses import replace
from pathlib import Path

from nvmebench.config.keys import name_of
from nvmebench.config.launchers.found import ASSUMED
from nvmebench.config.launchers.locate import open_config
from nvmebench.errors import InputError
from nvmebench.findings import Finding
from nvmebench.host.gpu import job_gpus
from nvmebench.units import counted
from nvmebench.zero.aio import target_version
from nvmebench.zero.job import Job
from nvmebench.zero.keys import ZERO
from nvmebench.zero.models.model import JobFlags, Model, flag_words
from nvmebench.zero.models.profiled import is_profile
from nvmebench.zero.models.reading import read_model

INFERENCE_ASSUMED = "inference-assumed"


def read_known_job(path: Path, *, uses_paths: bool = True) -> Job:
    """For measuring, which cannot do with a placeholder in the values that shape the I/O.

    A script's own assignments count. Its defaults do not, since nothing would say that they were assumed.
    """
    job = read_job(path, fills_variables=True)
    if any(finding.key == ASSUMED for finding in job.launcher.findings):
        job = read_job(path)
    unknown = [
        key for block in ("aio", ZERO) for key in job.placeholders(block) if uses_paths or name_of(key) != "nvme_path"
    ]
    if unknown:
        raise InputError(
            f"{path}: {unknown[0]} is a placeholder, so its value is unknown here. "
            "Give a copy of the config in which it is filled in."
        )
    return job


def read_job(path: Path, *, fills_variables: bool = False) -> Job:
    opened = open_config(path, fills_variables=fills_variables)
    return Job(opened.data, target_version(), opened.launch)


def _inferred_flags(given: JobFlags, job: Job, *, training: bool) -> tuple[JobFlags, list[Finding]]:
    launch = job.launcher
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


def describe_job(
    job: Job, name: str | None, flags: JobFlags, *, training: bool = False, ranks: int | None = None, nodes: int = 1
) -> tuple[Job, list[Finding]]:
    """The job with the model that `name` leads to, its flags and its ranks on each node.

    The findings say what was inferred, so that the user can object.
    """
    if training and flags.inference:
        raise InputError("--training and --inference contradict each other. Give the one that describes your job.")
    findings: list[Finding] = []
    if not (name and is_profile(name)):
        flags, findings = _inferred_flags(flags, job, training=training)
    model = read_model(name, flags) if name else None
    observed = model.observed if model else None
    if model and observed and training and model.flags.inference:
        raise InputError(f"--training contradicts {name}, which profiled inference. Profile the training job.")
    findings = [*findings, *_model_findings(model, job)] if model else []
    shown = observed or job.launcher
    if shown.ranks and not ranks:
        ranks, nodes = shown.ranks, nodes if nodes > 1 else shown.nodes or 1
        source = "the profile" if observed else "the launcher's settings"
        where = "1 node" if nodes == 1 else f"each of {nodes} nodes"
        seen = f"By {source}, the job has {counted(ranks, 'rank')} on {where}."
        fix = "If the command line changes that, give --ranks and --nodes."
        findings.insert(0, Finding("note", "ranks", seen, fix, code="ranks-inferred"))
    ranks = ranks or len(job_gpus())
    job = replace(job, model=model, flags=flags, ranks=ranks or 1, knows_ranks=bool(ranks))
    return replace(job, other_ranks=job.ranks * (nodes - 1)), findings
