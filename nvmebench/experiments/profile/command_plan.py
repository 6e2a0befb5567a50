"""What every run that launches a user's command stores and needs."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from nvmebench.errors import InputError
from nvmebench.experiments.profile.redaction import HIDDEN, Redaction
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

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.steps > 0, "it has no steps")

    @property
    def resume_words(self) -> tuple[str, ...]:
        """A stored launch line is never run: it may lack words, and a run folder may come from anyone."""
        return ("--", "COMMAND") if self.job else ()


def check_same_command(run: Run[Any], words: Sequence[str] | None) -> None:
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


def command_needs(directories: Collection[object]) -> Needs:
    """The job brings its own DeepSpeed."""
    return Needs(directories=bool(directories), deepspeed=False, cluster=False, one_rank=True)
