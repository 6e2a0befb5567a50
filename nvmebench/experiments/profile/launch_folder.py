"""The folder through which a job is watched: it goes first on the job's PYTHONPATH."""

import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from nvmebench.experiments.profile.trial import Trial
from nvmebench.runtime.environment import HOOK_FOLDER, with_first_on_path
from nvmebench.runtime.startup import WATCHER_SETTINGS

# What these start runs outside the command's own processes, where it can be neither guarded nor stopped.
REMOTE_PROGRAMS = ("srun", "sbatch", "qsub", "bsub", "ssh", "pdsh", "docker", "podman", "kubectl")
_STOP_SCRIPT = '#!/bin/sh\necho "${0##*/}" >"${0%/*}/../remote"\nexit 1\n'
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')

Frame = tuple[str, int | None, str]


class LaunchFolder:
    def __init__(self, path: Path, *, warm_up_steps: int, steps: int, trial: Trial | None) -> None:
        self.trial = trial
        self.path, self.settings = path, path.resolve() / WATCHER_SETTINGS
        for name in ("stacks", "made", "bin"):
            (path / name).mkdir()
        (path / "sitecustomize.py").symlink_to(Path(HOOK_FOLDER, "sitecustomize.py"))
        of_trial = trial and {"seed": trial.seed, "changes": trial.changes}
        self.settings.write_text(json.dumps({"warm_up_steps": warm_up_steps, "steps": steps, "trial": of_trial}))
        for name in filter(shutil.which, REMOTE_PROGRAMS):
            (path / "bin" / name).write_text(_STOP_SCRIPT)
            (path / "bin" / name).chmod(0o700)

    def environment(self) -> dict[str, str]:
        env = self.trial.env if self.trial else os.environ
        return {
            **with_first_on_path(env, str(self.path)),
            "PATH": os.pathsep.join([str(self.path / "bin"), env.get("PATH", os.defpath)]),
        }

    def remote_program(self) -> str | None:
        """One of REMOTE_PROGRAMS, if the job has tried to run it."""
        with suppress(OSError):
            return (self.path / "remote").read_text().strip() or None
        return None

    def stack_file(self, pid: int) -> Path:
        """It exists if that process writes its stacks on request."""
        return self.path / "stacks" / str(pid)

    def main_stack(self, pid: int) -> list[Frame]:
        """Innermost first. faulthandler writes the main thread last."""
        last = self.stack_file(pid).read_text(errors="replace").rpartition("(most recent call first):")[2]
        return [(file, int(line), function) for file, line, function in _FRAME.findall(last)]

    def remove_new_checkpoints(self) -> list[str]:
        """A few steps' checkpoint would be taken for the latest one. Returns the files that were removed."""
        paths, removed = [], []
        for record in (self.path / "made").iterdir():
            with suppress(OSError, ValueError):
                made = json.loads(record.read_text())
                paths += [made["path"]] if made["remove"] else []
        for path in sorted(paths, key=len, reverse=True):
            with suppress(OSError):
                if os.path.isdir(path) and not os.path.islink(path):
                    os.rmdir(path)
                else:
                    os.unlink(path)
                    removed.append(path)
        return removed
