"""Writing a concluded run's best.json and report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Generic

from nvmebench import stored
from nvmebench.files import replace_file
from nvmebench.observer import Observer
from nvmebench.runs.best import R
from nvmebench.runs.conclusion import Conclusion
from nvmebench.runs.folder import BEST, REPORT, copy_best, is_default_folder
from nvmebench.runs.plan import P
from nvmebench.shell import command_line


@dataclass(frozen=True, repr=False)
class RunResult(Generic[P, R]):
    """A dry run has only the plan. `problem` says why the folder is incomplete, if it is."""

    plan: P
    conclusion: Conclusion[P, R] | None = None
    best_path: Path | None = None
    problem: str | None = None

    @property
    def best(self) -> R | None:
        return self.conclusion.best if self.conclusion else None

    @property
    def folder(self) -> Path | None:
        return self.conclusion.run.folder if self.conclusion else None

    @property
    def report_path(self) -> Path | None:
        return self.folder / REPORT if self.folder and not self.problem else None

    def __repr__(self) -> str:
        """Short, since a notebook shows this."""
        if self.conclusion is None:
            return f"The plan for: {command_line('nvmebench', *self.plan.command)}"
        from nvmebench.runs.report import warnings_of  # Slow to import, and a dry run needs no report.

        report = self.conclusion.experiment.report(self.conclusion)
        warnings = map(str, warnings_of(report.best))
        return "\n".join([report.headline, *report.remarks, *warnings, self.problem or f"Report: {self.report_path}"])


def _draw_report(conclusion: Conclusion[P, R], observer: Observer, deadline: float) -> None:
    from nvmebench.report.formats import render_page  # Slow to import, and a dry run draws nothing.

    observer.progress("Drawing the report", 0, None)
    content = conclusion.experiment.report(conclusion).content(deadline)
    for finding in content.findings:
        if finding not in conclusion.best.findings:
            observer.warn(finding)
    replace_file(conclusion.run.folder / REPORT, render_page(content).encode())


def publish(
    conclusion: Conclusion[P, R], observer: Observer, failure: OSError | None, deadline: float
) -> RunResult[P, R]:
    """The result is returned whatever goes wrong here. `failure` is an earlier one to write the journal.

    No figure is begun after `deadline`, a time on time.monotonic().
    """
    folder, best_path, problem = conclusion.run.folder, None, None
    try:
        stored.save(conclusion.best, folder / BEST)
        best_path = folder / BEST
        if is_default_folder(folder) and conclusion.experiment.copies_best:
            refusal = copy_best(conclusion.best)
            if refusal:
                observer.warn(refusal)
            else:
                best_path = Path(BEST)
        _draw_report(conclusion, observer, deadline)
    except OSError as error:
        failure = failure or error
    except Exception as error:
        problem = f"The report could not be drawn ({type(error).__name__}: {error}). The result above stands."
    if failure:
        problem = f"{folder} could not be written to the end ({failure.strerror}). Keep the result above."
    return RunResult(conclusion.run.plan, conclusion, best_path, problem)
