"""Printing the result of any command that makes a run."""

from typing import Any

from nvmebench.cli.output import Output
from nvmebench.findings import errors_in
from nvmebench.runs.publish import RunResult
from nvmebench.stored import to_document

_COLOURS = {"improved": "green", "leaner": "green", "passed": "green", "slower": "red", "failed": "red"}


def show_run(output: Output, result: RunResult[Any, Any] | None) -> int:
    if result is None or result.conclusion is None:
        return 0
    best, report = result.conclusion.best, result.conclusion.experiment.report(result.conclusion)
    output.warn_all(best.findings)
    output.result()
    output.result(report.headline, _COLOURS.get(report.tone))
    for line in report.remarks:
        output.result(line)
    if (table := report.table).rows:
        output.result()
        output.table([table.header, *table.rows])
        output.result(table.caption)
    output.result()
    for finding in errors_in(best.findings):  # Whoever keeps only standard output must see these too.
        output.result(str(finding), "red")
    if result.report_path:
        output.result(f"Report: {result.report_path}")
    if next_step := report.next_step(result.best_path):
        output.result(f"\n{next_step}")
    places = {"run": result.folder, "best_path": result.best_path, "report": result.report_path}
    output.document({**to_document(best), **places, **report.json_fields})
    if result.problem:
        output.say(f"Error: {result.problem}", "red")
    return 1 if result.problem or errors_in(best.findings) else 0
