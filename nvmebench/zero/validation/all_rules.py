"""Every rule that needs neither the model nor the ranks."""

from nvmebench.config.editor import DictEditor
from nvmebench.config.launchers.found import Launch
from nvmebench.zero.job import Job
from nvmebench.zero.validation.aio_block import aio_problems
from nvmebench.zero.validation.batch import size_problems
from nvmebench.zero.validation.blocks import block_problems
from nvmebench.zero.validation.combinations import combination_problems
from nvmebench.zero.validation.frameworks import framework_problems
from nvmebench.zero.validation.offload import offload_problems
from nvmebench.zero.validation.problem import Problem
from nvmebench.zero.validation.training import training_problems


def validate(editor: DictEditor, job: Job, launch: Launch, known_path: str | None) -> list[Problem]:
    """A key gets one error, which is the first. Where the launcher's own findings tell why a path is missing, none."""
    explained = (
        {"path-missing"} if any(finding.code == "accelerate-path-dropped" for finding in launch.findings) else set()
    )
    problems, rejected = [], set()
    for problem in (
        *aio_problems(editor, job),
        *block_problems(editor, job),
        *training_problems(editor, job),
        *combination_problems(editor, job),
        *offload_problems(editor, job, known_path),
        *size_problems(job, launch),
        *framework_problems(editor, job, launch),
    ):
        finding = problem.finding
        if finding.code not in explained and finding.key not in rejected:
            problems.append(problem)
        if finding.severity == "error":
            rejected.add(finding.key)
    return problems
