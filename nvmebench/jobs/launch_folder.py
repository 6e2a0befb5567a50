"""The folder through which a job is watched: it goes first on the job's PYTHONPATH."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from nvmebench.errors import NvmebenchError
from nvmebench.host.scratch import clear_leftovers, scratch_folder
from nvmebench.runtime.environment import HOOK_FOLDER, with_first_on_path
from nvmebench.runtime.startup import WATCHER_SETTINGS

# What these start runs outside the command's own processes, where it can be neither guarded nor stopped.
REMOTE_PROGRAMS = ("srun", "sbatch", "qsub", "bsub", "ssh", "pdsh", "docker", "podman", "kubectl")
_STOP_SCRIPT = '#!/bin/sh\necho "${0##*/}" >"${0%/*}/../remote"\nexit 1\n'
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')

Frame = tuple[str, int | None, str]


def _usable_temporary_directory() -> Path:
    """PYTHONPATH and PATH cannot name a folder with a colon, and the scripts in it have to run."""
    for directory in map(os.path.realpath, (tempfile.gettempdir(), "/tmp", "/var/tmp")):
        if (
            os.pathsep not in directory
            and os.access(directory, os.W_OK)
            and not os.statvfs(directory).f_flag & os.ST_NOEXEC
        ):
            return Path(directory)
    raise NvmebenchError(
        "The job cannot be guarded from any temporary directory, so it was not launched. Set TMPDIR to a writable one "
        "that has no colon in its path and is not mounted with noexec."
    )


class LaunchFolder:
    def __init__(self, path: Path, settings: Mapping[str, object]) -> None:
        self.path, self.settings = path, path / WATCHER_SETTINGS
        for name in ("stacks", "leftovers", "bin"):
            (path / name).mkdir()
        (path / "sitecustomize.py").symlink_to(Path(HOOK_FOLDER, "sitecustomize.py"))
        self.settings.write_text(json.dumps(settings))
        for name in filter(shutil.which, REMOTE_PROGRAMS):
            (path / "bin" / name).write_text(_STOP_SCRIPT)
            (path / "bin" / name).chmod(0o700)

    def environment(self, env: Mapping[str, str]) -> dict[str, str]:
        return {
            **with_first_on_path(env, str(self.path)),
            "PATH": os.pathsep.join([str(self.path / "bin"), env.get("PATH", os.defpath)]),
        }

    def remove_with_job(self, scratch: Path) -> None:
        """The keeper does that, and so also if nvmebench is killed."""
        (self.path / "leftovers" / scratch.name).symlink_to(scratch)

    def remote_program(self) -> str | None:
        """One of REMOTE_PROGRAMS, if the job has tried to run it."""
        with suppress(OSError):
            return (self.path / "remote").read_text().strip() or None
        return None

    def stack_file(self, pid: int) -> Path:
        """It exists if that process writes its stacks on request. Its name is the id that the process itself sees."""
        own = re.search(r"(?m)^NSpid:.*\b(\d+)$", Path(f"/proc/{pid}/status").read_text(errors="replace"))
        return self.path / "stacks" / (own[1] if own else str(pid))


def main_stack(stack_file: Path) -> list[Frame]:
    """Innermost first. faulthandler writes the main thread last."""
    last = stack_file.read_text(errors="replace").rpartition("(most recent call first):")[2]
    return [(file, int(line), function) for file, line, function in _FRAME.findall(last)]


@contextmanager
def launch_folder(settings: Mapping[str, object]) -> Iterator[LaunchFolder]:
    """`settings` are for the watcher in the job."""
    clear_leftovers(directory := _usable_temporary_directory())
    with scratch_folder(directory) as path:
        yield LaunchFolder(path, settings)
