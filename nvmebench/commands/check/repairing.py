"""`check --fix`: one repair after another, as far as the gate lets them through."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from nvmebench.config.editor import DictEditor
from nvmebench.findings import Finding
from nvmebench.zero.changes import make_changes
from nvmebench.zero.gate import Gate
from nvmebench.zero.validation.problem import Problem


@dataclass(frozen=True)
class Repaired:
    editor: DictEditor
    fixed: list[Finding]
    # What is still wrong.
    findings: list[Finding]


def repair(
    new_editor: Callable[[], DictEditor],
    gate: Gate,
    problems_in: Callable[[DictEditor], list[Problem]],
    ignored: Collection[str],
) -> Repaired:
    """A repair that the gate refuses cannot be undone in the text, so the editing starts again without it."""
    editor, fixed, withheld = new_editor(), list[Finding](), dict[Finding, str]()
    while True:
        problems = problems_in(editor)
        done = {*fixed, *withheld}
        problem = next(
            (p for p in problems if p.repair and p.finding not in done and p.finding.code not in ignored), None
        )
        if not problem or not problem.repair:
            break
        problem.repair()
        fixed.append(problem.finding)
        if risk := gate.risk(replace(gate.before, config=editor.data)):
            withheld[problem.finding] = f"--fix left it, because that {risk} Give --fresh if there is none to resume."
            editor, fixed = new_editor(), []
    findings = [
        replace(p.finding, fix=f"{p.finding.fix} {withheld[p.finding]}") if p.finding in withheld else p.finding
        for p in problems
    ]
    make_changes(editor, gate.mark_changes(replace(gate.before, config=editor.data)))
    return Repaired(editor, fixed, findings)
