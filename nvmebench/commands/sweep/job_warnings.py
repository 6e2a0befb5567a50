"""What would stop the job that a sweep is about to tune."""

from pathlib import Path

from nvmebench.config.editor import DictEditor, Editor
from nvmebench.config.launchers.found import Options
from nvmebench.config.launchers.locate import open_config
from nvmebench.findings import Finding, errors_in
from nvmebench.units import counted
from nvmebench.zero.buffers import Node, job_advice
from nvmebench.zero.job import Job
from nvmebench.zero.layout import Layout
from nvmebench.zero.models.model import Model
from nvmebench.zero.rules import config_problems


def _editor(path: Path, job: Job) -> DictEditor:
    """Some rules go by how a value is spelled. A pipe cannot be read again for that."""
    content = open_config(path).content if path.is_file() else None
    if content is None or isinstance(content, Options):
        return DictEditor(job.config)
    return Editor(content.document, content.prefix)


def crash_warnings(path: Path, job: Job, model: Model | None, ranks: int, ranks_on_node: int) -> list[Finding]:
    """Only warnings: the drive can be measured all the same, and the job may have other ranks than the sweep."""
    layout = Layout(job, model, ranks) if model and job.stage == 3 else None
    advice = job_advice(job, layout, Node(ranks=ranks_on_node))
    found = [problem.finding for problem in config_problems(_editor(path, job), job, layout, None, advice)]
    lead = f"With {path.name} as it is, a job of {counted(ranks, 'rank')} is expected to fail."
    more = "`nvmebench check` shows all that it finds."
    return [
        Finding("warning", error.key, f"{lead} {error.seen}", f"{error.fix} {more}".strip(), code=error.code)
        for error in errors_in(found)
    ]
