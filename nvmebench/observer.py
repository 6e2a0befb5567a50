"""How long jobs tell their caller what is going on."""

from nvmebench.findings import Finding


class Observer:
    """Ignores everything. The command line overrides these to draw on standard error."""

    # When the caller's own command began, on time.monotonic(), if a time budget is to cover that too.
    began: float | None = None

    def say(self, text: str) -> None:
        """A line worth keeping on the screen, such as the plan."""

    def warn(self, finding: Finding) -> None:
        """Something that the user may want to stop for."""

    def progress(self, label: str, done: int, total: int | None) -> None:
        """Progress within a stage; `total` is None where it is unknown."""

    def step(self, done: int, total: int) -> None:
        """The user's job, which was launched for `total` steps, has taken another."""


SILENT = Observer()
