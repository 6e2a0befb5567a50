"""What would stop the job that a sweep is about to tune."""

from pathlib import Path

from nvmebench.config.editor import DictEditor, Editor
from nvmebench.config.launchers.found import LauncherOptions
from nvmebench.config.launchers.locate import open_config
from nvmebench.findings import Finding, errors_in
from nvmebench.units import counted
from nvmebench.zero.checks import job_findings
from nvmebench.zero.estimate import Machine
from nvmebench.zero.job import Job


def _editor(path: Path, job: Job) -> DictEditor:
    """Some rules go by how a value is spelled. A pipe cannot be read again for that."""
    content = open_config(path).content if path.is_file() else None
    if content is None or isinstance(content, LauncherOptions):
        return DictEditor(job.config)
    return Editor(content.document, content.prefix)


def crash_warnings(path: Path, job: Job) -> list[Finding]:
    """Only warnings: the drive can be measured all the same, and the job may have other ranks than the sweep."""
    found = [*job.launcher.findings, *job_findings(job, Machine.here(), text=_editor(path, job))]
    lead = f"With {path.name} as it is, a job of {counted(job.world_size, 'rank')} is expected to fail."
    more = "`nvmebench check` shows all that it finds."
    return [
        Finding("warning", error.key, f"{lead} {error.seen}", f"{error.fix} {more}".strip(), code=error.code)
        for error in errors_in(found)
    ]
