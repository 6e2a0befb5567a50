"""Telling a job's owner what stock DeepSpeed does to its checkpoints, and the line that mends it."""

from collections.abc import Iterator
from dataclasses import replace

from packaging.version import Version

from nvmebench.findings import Finding
from nvmebench.shell import run_line
from nvmebench.zero.job import Job
from nvmebench.zero.keys import OPTIMIZER, PARAM, RUN_MARK

# From the first of these, load_checkpoint skips the optimizer's shard. The second is the newest that was examined.
_FIRST_FAULTY, _LAST_EXAMINED = (0, 18, 0), (0, 20, 4)
_KNOWN_RELEASES = f"DeepSpeed {'.'.join(map(str, _FIRST_FAULTY))} to {'.'.join(map(str, _LAST_EXAMINED))}"


def _is_known_faulty(version: Version | None) -> bool:
    return version is not None and _FIRST_FAULTY <= version.release[:3] <= _LAST_EXAMINED


def _mend(line: str) -> str:
    return f"Launch the job as `{line}`, which repairs that and also loads the checkpoints that you have."


def _optimizer_finding(key: str, version: Version | None, line: str, *, pipelined: bool | None) -> Finding:
    """`pipelined` is None where there is no config."""
    export = {True: "silently exports wrong weights", False: "fails", None: "fails or exports wrong weights"}
    fault = f"a resume silently loses Adam's state and some trained weights, and zero_to_fp32 {export[pipelined]}"
    if _is_known_faulty(version):
        seen = f"With the optimizer on NVMe and DeepSpeed {version} alone, {fault}."
        return Finding("warning", key, seen, _mend(line), code="checkpoint-resume-loses-state")
    name = f"DeepSpeed {version}" if version else "your DeepSpeed"
    seen = f"With the optimizer on NVMe, the checkpoints of {name} are unproven. On {_KNOWN_RELEASES}, {fault}."
    return Finding("warning", key, seen, _mend(line), code="checkpoint-unproven")


def checkpoint_findings(job: Job, line: str = run_line()) -> list[Finding]:
    """At most one, for a job that trains. `line` launches it under `nvmebench run`."""
    if job.requires_run:
        seen = "This config starts only with nvmebench's repairs, since DeepSpeed alone would spoil its checkpoints."
        return [Finding("note", RUN_MARK, seen, f"Launch the job as `{line}`.", code="requires-run")]
    if job.swaps(OPTIMIZER):
        return [_optimizer_finding(f"{OPTIMIZER}.device", job.version, line, pipelined=bool(job.pipelines))]
    if job.swaps(PARAM):
        seen = (
            "With parameters on NVMe, DeepSpeed alone crashes on a resume if any that train are beyond max_in_cpu. It "
            "also leaves frozen ones out of its checkpoints, and a resume with those in RAM silently sets them to 1."
        )
        return [Finding("warning", f"{PARAM}.device", seen, _mend(line), code="checkpoint-parameters-on-nvme")]
    return []


def trainer_save_findings(job: Job) -> Iterator[Finding]:
    """For a job without adapters. Unless it may gather the weights, Trainer saves each checkpoint twice."""
    launch = job.launcher
    is_likely = "Trainer" in launch.frameworks and (launch.uses_accelerate or "auto" in job.config.values())
    keys = job.gathering_keys
    may_gather = any(job.switch(key) or job.is_unknown(key) or job.get(key) == "auto" for key in keys)
    if is_likely and _is_known_faulty(job.version) and job.swaps(OPTIMIZER) and not may_gather and not job.requires_run:
        seen = (
            "Without this, Hugging Face's Trainer saves each checkpoint twice. With the optimizer on NVMe, "
            f"DeepSpeed {job.version} alone then crashes at the first one."
        )
        yield Finding("warning", keys[0], seen, "Set it to true.", code="checkpoint-save-crashes")


def release_finding(version: Version) -> Finding:
    """The same for any job on this release. With no config at hand, a release from before the fault gets a note."""
    finding = _optimizer_finding("checkpoints", version, run_line(), pipelined=None)
    return replace(finding, severity="note") if version.release < _FIRST_FAULTY else finding
