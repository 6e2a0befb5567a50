"""The folders that a guarded job may really write to: scratch folders for swapping, and shared caches."""

import os
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from nvmebench.errors import InputError
from nvmebench.files import nearest_existing
from nvmebench.findings import Finding
from nvmebench.host.drives import describe_drive
from nvmebench.host.scratch import scratch_folder
from nvmebench.jobs.guard import Guard
from nvmebench.jobs.launch_folder import LaunchFolder
from nvmebench.jobs.messages import Message
from nvmebench.jobs.processes import JobProcesses


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


class RealFolders:
    """What it makes lasts until `stack` closes."""

    def __init__(self, stack: ExitStack, guard: Guard, folder: LaunchFolder, job: JobProcesses) -> None:
        self._stack, self._guard, self._folder, self._job = stack, guard, folder, job
        self._scratch: dict[str, Path] = {}
        self._caches: dict[str, bool] = {}
        # The drive behind each of the job's swap folders, and what was found when it was claimed.
        self.drives: dict[str, str] = {}
        self.findings: list[Finding] = []

    def scratch_for(self, asked: Message) -> str:
        """DeepSpeed would make a missing folder, on the file system of its nearest parent."""
        if asked.text not in self._scratch:
            directory = nearest_existing(Path(asked.text))
            if not directory.is_dir():
                raise InputError(f"The job's nvme_path is {asked.given}, and {directory} is a file. Give it a folder.")
            self.findings += self._guard.claim(self._stack, [directory])
            scratch = self._stack.enter_context(scratch_folder(directory, self._guard.run_id))
            self._folder.remove_with_job(scratch)
            self._job.share(scratch)
            self._scratch[asked.text], self.drives[asked.given] = scratch, str(describe_drive(directory))
        return str(self._scratch[asked.text])

    def is_cache_shared(self, asked: Message) -> bool:
        if asked.text not in self._caches:
            self._caches[asked.text] = self._share_cache(Path(asked.text), asked.given, asked.count)
        return self._caches[asked.text]

    def _share_cache(self, cache: Path, nearest_in_job: str, entries_in_job: int) -> bool:
        """Not one that holds the job itself, or one in which the real folder would hide what the job has put there."""
        others = (os.getcwd(), os.path.expanduser("~"), tempfile.gettempdir(), self._folder.path)
        holds_job = any(Path(other).resolve().is_relative_to(cache) for other in others)
        # A folder that we made for another cache is real, but the job's view may not show it yet.
        if holds_job or not nearest_existing(cache).is_relative_to(nearest_in_job):
            return False
        try:
            for missing in reversed([folder for folder in (cache, *cache.parents) if not folder.exists()]):
                missing.mkdir()
                self._stack.callback(_remove_if_empty, missing)
            if entries_in_job > len(os.listdir(cache)):
                return False
        except OSError:
            return False
        self._job.share(cache)
        return True
