"""What is wrong with a config in itself or for its model, and the repairs that leave no room for doubt."""

from functools import partial

from nvmebench.config.editor import DictEditor
from nvmebench.config.launchers.found import ANY_LAUNCH, Launch
from nvmebench.zero.buffers import Advice, buffer_advice
from nvmebench.zero.job import Job
from nvmebench.zero.layout import Layout
from nvmebench.zero.validation.all_rules import validate
from nvmebench.zero.validation.problem import Problem


def config_problems(
    editor: DictEditor,
    job: Job,
    layout: Layout | None,
    known_path: str | None,
    advice: list[Advice] | None = None,
    *,
    launch: Launch = ANY_LAUNCH,
) -> list[Problem]:
    """Repairs go through `editor`. After one, the list is stale. `advice` defaults to `buffer_advice`."""
    advice = buffer_advice(job, layout) if advice is None else advice
    return [
        *validate(editor, job, launch, known_path),
        *(Problem(each.finding, partial(editor.set_all, each.changes) if each.changes else None) for each in advice),
    ]
