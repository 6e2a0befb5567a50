"""What is wrong with a job, and the repairs that leave no room for doubt.

A new check goes into the module for what it judges, and its code into `findings.CHECK_CODES` and docs/findings.md:

    values        keys and values that DeepSpeed refuses one by one
    combinations  values that it refuses together
    features      features that pass its validation, and fail together in the engine
    offload       the `aio` block, and the paths of the offload blocks
    launchers     what depends on the framework and the ranks: "auto", and the batch sizes
    quantization  a model whose config asks for it
    resources     swap buffers, the drive and the kernel's limits
    memory        RAM and GPU memory
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from nvmebench.config.editor import DictEditor, plain_copy
from nvmebench.config.keys import make_changes
from nvmebench.findings import Finding
from nvmebench.zero.checks.combinations import combination_findings
from nvmebench.zero.checks.features import feature_findings
from nvmebench.zero.checks.launchers import batch_findings, framework_findings
from nvmebench.zero.checks.memory import memory_findings
from nvmebench.zero.checks.offload import aio_findings, offload_findings
from nvmebench.zero.checks.quantization import quantization_findings, unless_quantized
from nvmebench.zero.checks.resources import buffer_findings
from nvmebench.zero.checks.values import block_findings, training_findings
from nvmebench.zero.estimate import Machine
from nvmebench.zero.gate import Gate
from nvmebench.zero.job import Job


def conflict_findings(job: Job) -> list[Finding]:
    """On the values that DeepSpeed takes one by one, and not together."""
    return [*combination_findings(job), *feature_findings(job)]


def config_findings(job: Job, text: DictEditor | None = None, nvme_path: str | None = None) -> list[Finding]:
    """Those that need neither the model nor the ranks. A key gets one error, which is the first.

    `text` holds the config as its file spells it, which some rules go by. `nvme_path` is offered where one is missing.
    """
    text = text or DictEditor(job.config)
    # The launcher's own finding already says why the path is missing.
    is_path_explained = any(finding.code == "accelerate-path-dropped" for finding in job.launcher.findings)
    findings, rejected = [], set()
    for finding in (
        *aio_findings(job, text),
        *block_findings(job),
        *training_findings(job, text),
        *conflict_findings(job),
        *offload_findings(job, nvme_path),
        *batch_findings(job),
        *framework_findings(job),
    ):
        if finding.key not in rejected and not (is_path_explained and finding.code == "path-missing"):
            findings.append(finding)
        if finding.severity == "error":
            rejected.add(finding.key)
    return findings


def job_findings(
    job: Job, machine: Machine | None = None, *, text: DictEditor | None = None, gate: Gate | None = None
) -> list[Finding]:
    """All that a change to the config might repair: its values, its buffers and, given a machine, its RAM."""
    of_sizes = memory_findings(job, machine, gate) if machine else buffer_findings(job)
    return [
        *config_findings(job, text, machine.nvme_path if machine else None),
        *quantization_findings(job),
        *(unless_quantized(finding, job) for finding in of_sizes),
    ]


@dataclass(frozen=True)
class Repaired:
    job: Job
    fixed: list[Finding]
    # What is still wrong.
    findings: list[Finding]


def repair(
    job: Job,
    machine: Machine,
    is_wanted: Callable[[Finding], bool],
    *,
    text: DictEditor | None = None,
    gate: Gate | None = None,
) -> Repaired:
    """Makes one repair after another, also in `text`, as far as the gate lets them through."""
    text = text or DictEditor(job.config)
    fixed, withheld = list[Finding](), dict[Finding, str]()
    while True:
        # One repair can bring up or settle other findings.
        findings = job_findings(job, machine, text=text, gate=gate)
        done = {*fixed, *withheld}
        finding = next((each for each in findings if each.repair and each not in done and is_wanted(each)), None)
        if not finding or not finding.repair:
            break
        if gate and (risk := gate.risk(job.changed(finding.repair.changes))):
            withheld[finding] = f"--fix left it, because that {risk} Give --fresh if there is none to resume."
            continue
        make_changes(text, finding.repair.changes)
        job = replace(job, config=plain_copy(text.data))
        fixed.append(finding)
    if gate:
        make_changes(text, gate.mark_changes(job))
    left = [replace(each, fix=f"{each.fix} {withheld[each]}") if each in withheld else each for each in findings]
    return Repaired(replace(job, config=text.data), fixed, left)
