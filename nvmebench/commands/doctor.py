"""`doctor`: can this machine, and this drive, do DeepNVMe?"""

from pathlib import Path

from nvmebench.commands.options import DoctorOptions
from nvmebench.drive.workers.pool import WorkerPool, WorkerSpec
from nvmebench.errors import NvmebenchError
from nvmebench.findings import Finding, errors_in
from nvmebench.flags import with_keywords
from nvmebench.host.checks import directory_findings, round_trip
from nvmebench.host.drives import describe_drive, require_directory
from nvmebench.host.gpu import gpu_findings
from nvmebench.host.health import read_health
from nvmebench.host.limits import limit_findings
from nvmebench.host.scratch import scratch_folder
from nvmebench.host.toolchain import installed_version, toolchain_findings
from nvmebench.observer import Observer
from nvmebench.zero.checkpoints import release_finding


def _build_finding(observer: Observer) -> Finding:
    try:
        with WorkerPool([WorkerSpec(0, Path.cwd())], observer) as pool:
            pool.build_operator()
    except NvmebenchError as error:
        return Finding(
            "error",
            "operator",
            str(error),
            "Mend the first error in that output, and run doctor again.",
            code="operator",
        )
    return Finding("ok", "operator", "DeepSpeed's async_io operator builds and loads.", code="operator")


def _with_checkpoint_faults(toolchain: list[Finding]) -> list[Finding]:
    """Runs check the toolchain too, but these faults say nothing about a run's speeds."""
    version = installed_version("deepspeed")
    if version is None:
        return toolchain
    of_release, *rest = toolchain
    found = release_finding(version)
    is_contradicted = of_release.severity == "ok" and found.severity == "warning"
    return [found, *rest] if is_contradicted else [found, of_release, *rest]


def doctor(options: DoctorOptions, observer: Observer) -> list[Finding]:
    """One finding for each check. Compiles DeepSpeed's operator if it is not cached; changes no system setting."""
    directory = options.directory
    if directory is not None:
        require_directory(directory)
    findings = _with_checkpoint_faults(toolchain_findings())
    if not errors_in(findings):
        findings.append(_build_finding(observer))
    findings += [*limit_findings(), *gpu_findings()]
    if directory is not None:
        drive = describe_drive(directory)
        findings += [*directory_findings(directory, drive), *read_health(drive)[1]]
        try:
            with scratch_folder(directory) as scratch:
                findings.append(round_trip(scratch))
        except NvmebenchError as error:
            findings.append(Finding("error", "direct I/O", str(error), code="direct-io"))
    return findings


diagnose = with_keywords("diagnose", doctor, DoctorOptions, "directory")
