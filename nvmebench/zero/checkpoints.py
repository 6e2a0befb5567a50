"""What DeepSpeed gets wrong in checkpoints when the optimizer is on NVMe."""

from collections.abc import Iterator

from packaging.version import Version

from nvmebench.findings import Finding
from nvmebench.zero.job import OPTIMIZER, ZERO, Job
from nvmebench.zero.sources.found import Launch

# Only the releases on which `verify --checkpoint` showed all these faults. Their neighbours may or may not have them.
_FAULTY = {Version("0.20.3"), Version("0.20.4")}

PROVE = "`nvmebench verify CONFIG --checkpoint` tests this with your config."
SAFE_RESUME = "Call `nvmebench.restore_nvme_optimizer(engine, load_dir)` after `load_checkpoint`"
SAFE_EXPORT = "Export with `nvmebench.nvme_fp32_state_dict(checkpoint_dir)`"
SAFE_16BIT_EXPORT = "`save_16bit_model` with stage3_gather_16bit_weights_on_model_save"
_KEY = ".".join((*OPTIMIZER, "device"))


def _is_faulty(version: Version | None) -> bool:
    """A build from source adds its commit after a `+`."""
    return version is not None and Version(version.public) in _FAULTY


def _faults(key: str, version: Version | None, *, plain: bool, pipelined: bool) -> list[Finding]:
    if not _is_faulty(version):
        return []
    faults = []

    def add(code: str, seen: str, fix: str) -> None:
        faults.append(Finding("warning", key, f"With the optimizer on NVMe, {seen}", f"{fix}. {PROVE}", code=code))

    seen = (
        f"DeepSpeed {version} silently loses Adam's state when it resumes from a checkpoint, and the trained "
        "weights of any sub-group too small to swap."
    )
    add("checkpoint-resume-loses-state", seen, f"{SAFE_RESUME}, or train with the optimizer on cpu")
    export = f"{SAFE_EXPORT}, or use {SAFE_16BIT_EXPORT}"
    if pipelined:
        seen = (
            f"and pipeline_read or pipeline_write, zero_to_fp32 of DeepSpeed {version} silently exports wrong weights."
        )
        add("checkpoint-export-wrong", seen, export)
    if plain:
        add("checkpoint-export-fails", f"zero_to_fp32 of DeepSpeed {version} cannot export a checkpoint.", export)
    return faults


def _unproven(version: Version | None) -> str:
    faulty = " and ".join(map(str, sorted(_FAULTY)))
    name = f"DeepSpeed {version}" if version else "your DeepSpeed"
    return (
        f"It is unproven that {name} resumes and exports checkpoints correctly with the optimizer on NVMe. "
        f"Resuming silently loses Adam's state on {faulty}."
    )


def checkpoint_findings(job: Job) -> Iterator[Finding]:
    """For a job that trains. Nothing unless its optimizer is on NVMe."""
    if job.swaps(OPTIMIZER):
        faults = _faults(_KEY, job.version, plain=not job.pipelines, pipelined=bool(job.pipelines))
        yield from faults or [Finding("warning", _KEY, _unproven(job.version), PROVE, code="checkpoint-unproven")]


def trainer_save_findings(job: Job, launch: Launch) -> Iterator[Finding]:
    """For a job without adapters. Unless it may gather the weights, Trainer saves each checkpoint twice."""
    is_likely = "Trainer" in launch.frameworks and (launch.uses_accelerate or "auto" in job.config.values())
    keys = (job.stage3_key("gather_16bit_weights_on_model_save"), (ZERO, "stage3_gather_fp16_weights_on_model_save"))
    may_gather = any(job.switch(False, *key) or job.is_unknown(*key) or job.get(*key) == "auto" for key in keys)
    if is_likely and _is_faulty(job.version) and job.swaps(OPTIMIZER) and not may_gather:
        seen = (
            "Without this, Hugging Face's Trainer saves each checkpoint twice. With the optimizer on NVMe, "
            f"DeepSpeed {job.version} then crashes at the first one."
        )
        yield Finding("warning", ".".join(keys[0]), seen, "Set it to true.", code="checkpoint-save-crashes")


def release_findings(version: Version) -> list[Finding]:
    """The same for any job on this release. With no config at hand, what is merely unproven is only a note."""
    faults = _faults("DeepSpeed", version, plain=True, pipelined=True)
    return faults or [Finding("note", "checkpoints", _unproven(version), PROVE, code="checkpoint-unproven")]
