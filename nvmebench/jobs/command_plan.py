"""What every run that launches a user's command stores and needs."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from nvmebench.errors import InputError
from nvmebench.jobs.named_files import LAUNCH_LINE, fingerprint
from nvmebench.jobs.redaction import HIDDEN, Redaction
from nvmebench.runs.folder import Run
from nvmebench.runs.plan import Plan, require
from nvmebench.runs.resuming import refuse_change
from nvmebench.workers.context import Needs


@dataclass(frozen=True, kw_only=True)
class CommandPlan(Plan):
    # The launch line without its secrets. Empty if nvmebench brings the job.
    job: tuple[str, ...]
    working_directory: str
    steps: int
    # Hashes of the launch line, and of the scripts and configs that it names. Older runs have none.
    fingerprint: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.steps > 0, "it has no steps")

    @property
    def resume_words(self) -> tuple[str, ...]:
        """A stored launch line is never run: it may lack words, and a run folder may come from anyone."""
        return ("--", "COMMAND") if self.job else ()


def check_same_command(run: Run[Any], words: Sequence[str] | None, *files: object) -> None:
    """`files` are the configs that nvmebench itself was given."""
    plan: CommandPlan = run.plan
    if plan.job and not words:
        raise InputError(
            f"{run.folder} does not store all of the launch line. Give it again after `--`: {' '.join(plan.job)}"
        )
    if words:
        # Whether a word is hidden depends on which files exist, and the job may have made some since.
        now = Redaction(words, os.environ).command()
        is_same = len(now) == len(plan.job) and all(
            a == b or HIDDEN in a + b for a, b in zip(now, plan.job, strict=True)
        )
        refuse_change(run.folder, "launch line", plan.job, None if is_same else now, " ".join)
        refuse_change(run.folder, "working directory", plan.working_directory, os.getcwd())
    for name, digest in fingerprint(words or (), files, plan.seed).items():
        if plan.fingerprint and plan.fingerprint.get(name) != digest:
            what = "The launch line" if name == LAUNCH_LINE else name
            raise InputError(
                f"{what} is not the one that {run.folder} was measured with, so the run cannot be resumed. Undo that "
                "change, or start a new run."
            )


def command_needs(directories: Collection[object]) -> Needs:
    """The job brings its own DeepSpeed."""
    return Needs(directories=bool(directories), deepspeed=False, cluster=False, one_rank=True)
