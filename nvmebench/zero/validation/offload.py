"""Whether the offload blocks put anything on NVMe, and where."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from nvmebench.config.document import KeyPath, dotted
from nvmebench.config.editor import DictEditor
from nvmebench.config.placeholders import Placeholder
from nvmebench.findings import Finding
from nvmebench.zero.job import OPTIMIZER, PARAM, STAGE, ZERO, Job
from nvmebench.zero.paths import misread_path
from nvmebench.zero.unknowns import unless_unknown
from nvmebench.zero.validation.problem import Problem, error, shown, warning


def _path_problems(editor: DictEditor, job: Job, block: KeyPath, known_path: str | None) -> Iterator[Problem]:
    key = (*block, "nvme_path")
    misread = misread_path(job.get(*key))
    if misread and (job.swaps(block) or misread.code == "path-list"):
        yield Problem(replace(misread, key=dotted(key)))
    elif job.swaps(block) and not job.nvme_path(block) and not job.is_unknown(*key):
        path = job.nvme_path(PARAM) or job.nvme_path(OPTIMIZER) or known_path
        is_usable = path and not isinstance(path, Placeholder) and not misread_path(path)
        fix = f"Set it to {shown(path)}." if is_usable else "Set it to a directory on the NVMe drive."
        finding = error(key, "NVMe offload needs a path.", fix, code="path-missing").finding
        yield Problem(unless_unknown(finding, job, [STAGE]), partial(editor.set, key, path) if is_usable else None)


def offload_problems(editor: DictEditor, job: Job, known_path: str | None) -> Iterator[Problem]:
    for block in (PARAM, OPTIMIZER):
        yield from _path_problems(editor, job, block, known_path)
    if job.stage != 3 and any(map(job.asks_for_nvme, (PARAM, OPTIMIZER))):
        seen = f"Only stage 3 swaps to NVMe. At stage {job.stage} nothing does, and aio has no effect yet."
        yield warning(STAGE, seen, "Set the stage to 3.", code="stage-not-3")
    elif not any(map(job.may_swap, (PARAM, OPTIMIZER))):
        fix = "If the job does not fit in RAM, turn it on with `apply --offload optimizer,param`"
        if job.stage != 3:
            fix += " after setting the stage to 3"
        if job.get("aio"):
            seen = "Nothing is offloaded to NVMe, so aio has no effect yet."
            yield warning((ZERO,), seen, f"{fix}.", code="no-nvme-offload")
        else:
            yield Problem(Finding("note", ZERO, "Nothing is offloaded to NVMe.", f"{fix}.", code="no-nvme-offload"))
