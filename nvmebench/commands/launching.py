"""What the commands that launch a job have in common: getting ready, and keeping track of the user's launch line."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from nvmebench.commands.options import OptimizeOptions, ProfileOptions, VerifyOptions
from nvmebench.errors import InputError
from nvmebench.findings import Finding
from nvmebench.host.launchers import current_launch
from nvmebench.host.ranks import RankInfo
from nvmebench.jobs.guard import Guard
from nvmebench.jobs.launch_line import HIDDEN, LAUNCH_LINE, Redaction, fingerprint
from nvmebench.runs.active import ActiveRun
from nvmebench.runs.plan import Plan
from nvmebench.runs.resuming import refuse_change
from nvmebench.runs.run import Run

Launching = TypeVar("Launching", OptimizeOptions, ProfileOptions, VerifyOptions)


@dataclass(frozen=True, kw_only=True)
class CommandPlan(Plan):
    """The plan of a run that can be resumed with the user's launch line."""

    options: OptimizeOptions | VerifyOptions
    working_directory: str
    # Hashes of the launch line, and of the scripts and configs that it names. Older runs have none.
    fingerprint: dict[str, str] = field(default_factory=dict)

    @property
    def launch_line(self) -> str:
        """Without its secrets. It is empty if nvmebench brings the job."""
        return " ".join(self.options.command or ())


def without_secrets(options: Launching) -> Launching:
    return options.with_values(command=options.command and Redaction(options.command, os.environ).command())


def guard_for(name: str, options: OptimizeOptions | VerifyOptions, words: Sequence[str]) -> Guard:
    """For a command that compares launches, all of which it starts itself."""
    if launch := current_launch(srun=False):
        raise InputError(f"`{name}` starts the job's ranks itself. Put `nvmebench {name} --` before {launch.name}.")
    # The only other program that the synthetic script runs is the compiler, whichever that is.
    unguarded = options.unguarded or not options.command
    return Guard(words, timeout_seconds=options.timeout, unguarded=unguarded, allow_busy=options.allow_busy)


def claim_drives(
    run: ActiveRun[Any, Any], guard: Guard, directories: Iterable[Path], found: Sequence[Finding] = ()
) -> list[RankInfo]:
    """Hold their drives until the run is published, and make them the places of the run, with what else was `found`."""
    directories = list(directories)
    for finding in guard.claim(run.resources, directories):
        run.observer.warn(finding)
    run.locate(places := guard.places(directories, found))
    return places


def check_same_command(run: Run[Any], words: Sequence[str] | None, *files: object) -> None:
    """`files` are the configs that nvmebench itself was given."""
    plan: CommandPlan = run.plan
    before = plan.options.command or ()
    if before and not words:
        raise InputError(
            f"{run.folder} does not store all of the launch line. Give it again after `--`: {plan.launch_line}"
        )
    if words:
        # Whether a word is hidden depends on which files exist, and the job may have made some since.
        now = Redaction(words, os.environ).command()
        is_same = len(now) == len(before) and all(a == b or HIDDEN in a + b for a, b in zip(now, before, strict=True))
        refuse_change(run.folder, "launch line", before, None if is_same else now, " ".join)
        refuse_change(run.folder, "working directory", plan.working_directory, os.getcwd())
    for name, digest in fingerprint(words or (), files, plan.seed).items():
        if plan.fingerprint and plan.fingerprint.get(name) != digest:
            what = "The launch line" if name == LAUNCH_LINE else name
            raise InputError(
                f"{what} is not the one that {run.folder} was measured with, so the run cannot be resumed. Undo that "
                "change, or start a new run."
            )
