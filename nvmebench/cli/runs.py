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
    for line in summary.side_results(conclusion):
        output.result(line)
    report = None if result.problem else folder / REPORT
    if report:
        output.result(f"Report: {report}")
    document = {**to_document(best), "run": folder, "best_path": result.best_path, "report": report}
    if best.aio is None:
        snippets = summary.snippets(conclusion)
        document["snippets"] = [text for _, text in snippets]
        for title, text in snippets:
            output.result(f"\n{title}:\n\n{text}")
    elif result.best_path:
        output.result(f"\n{summary.apply_lines(conclusion, result.best_path)}")
    else:
        output.result(f"\n{summary.aio_block(best.aio)}")
    output.document(document)
    if result.problem:
        output.say(f"Error: {result.problem}", "red")
    return 1 if result.problem else 0
