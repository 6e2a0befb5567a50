"""Printing the result of any command that makes a run."""

from nvmebench.cli.output import Output
from nvmebench.report import summary
from nvmebench.runs.execution import RunResult
from nvmebench.runs.folder import REPORT
from nvmebench.runs.stored import to_document


def show_run(output: Output, result: RunResult | None) -> int:
    if result is None or result.conclusion is None:
        return 0
    conclusion, best, folder = result.conclusion, result.conclusion.best, result.conclusion.run.folder
    output.warn_all(best.findings)
    table = summary.result_table(conclusion)
    output.result()
    output.table([table.header, *table.rows])
    output.result(f"{table.caption}\n")
    output.result(summary.verdict_sentence(best), "green" if best.verdict == "improved" else None)
    for line in summary.side_results(best):
        output.result(line)
    step = summary.next_step(conclusion, result.best_path or folder / "best.json")
    if result.problem and best.aio:
        step = summary.aio_block(best.aio)
    output.result(f"\n{step}" if result.problem else f"Report: {folder / REPORT}\n\n{step}")
    places = {"run": folder, "best_path": result.best_path, "report": None if result.problem else folder / REPORT}
    snippet = {"snippet": step} if best.kind == "checkpoint" else {}
    output.document({**to_document(best), **places, **snippet})
    if result.problem:
        output.say(f"Error: {result.problem}", "red")
    return 1 if result.problem else 0
