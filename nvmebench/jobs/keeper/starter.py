"""Starting the job under its guard, and answering nvmebench for as long as that is there."""

import os
import subprocess
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal, NoReturn

from nvmebench.jobs.keeper.view import View
from nvmebench.jobs.keeper.write_filter import WriteFilter
from nvmebench.signals import adopt_orphans

# `unguarded` is the Python guard, with other programs allowed to write.
GuardKind = Literal["kernel", "python", "unguarded"]


@dataclass(frozen=True)
class Start:
    """The first request. Without a command, it only tries the guard. The reply is an `OSError` or None."""

    guard: GuardKind
    command: Sequence[str]
    env: Mapping[str, str]
    working_directory: str
    # Paths that the job is likely to use.
    named_paths: Sequence[str]


class GuardUnavailable(OSError):
    """The kernel or a file system does not allow this guard."""


def _guard_for(start: Start, folder: Path) -> View | WriteFilter | None:
    try:
        if start.guard == "kernel":
            return View(folder, start.working_directory, start.named_paths)
        adopt_orphans()
        return WriteFilter(folder) if start.guard == "python" else None
    except OSError as error:
        if start.guard == "kernel" or not start.command:
            raise GuardUnavailable(str(error)) from None
        return None


def _serve(parent: Connection, guard: View | WriteFilter | None, first: int) -> None:
    """A request is a folder that the job may write to for real, or None. Each reply has the job's exit code."""
    status = None
    while True:
        if (shared := parent.recv()) and guard:
            guard.share(shared)
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                status = os.waitstatus_to_exitcode(ended[1]) if ended[0] == first else status
        parent.send((status, guard.refused_path if isinstance(guard, WriteFilter) else None))


def main(folder: Path, parent: Connection) -> NoReturn:
    """Under the kernel guard this becomes process 1 of the job's namespace, so the kernel ends the job with it."""
    try:
        start: Start = parent.recv()
        try:
            guard = _guard_for(start, folder)
            first = start.command and subprocess.Popen(
                start.command,
                env=start.env,
                stdin=subprocess.DEVNULL,
                cwd=None if isinstance(guard, View) else start.working_directory,
                preexec_fn=guard.enter if isinstance(guard, View) else None,
                start_new_session=True,
            )
        except OSError as error:
            parent.send(error)
        else:
            parent.send(None)
            _serve(parent, guard, first.pid if isinstance(first, subprocess.Popen) else 0)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(0)
