"""The processes of the user's job: starting the first, finding all, and ending them."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from nvmebench.experiments.profile.launch_folder import Frame, LaunchFolder
from nvmebench.shell import cannot_start
from nvmebench.signals import uninterrupted

_STANDARD_ERROR = 2
_SEGMENT = re.compile(rb"/dev/shm/deepspeed_allreduce_buffer_[\w.-]+")
_DUMP_SIGNAL = signal.SIGRTMAX - 1
_DUMP_SECONDS, _ENDING_SECONDS, _ENDING_POLL_SECONDS = 0.5, 30.0, 0.02


class JobProcesses:
    def __init__(self, command: Sequence[str], folder: LaunchFolder) -> None:
        """The job's output goes to a trial's log, or else to standard error as it comes."""
        self._folder = folder
        self._known: set[psutil.Process] = set()
        self._foreign = set(psutil.process_iter())
        self._watched: set[psutil.Process] = set()
        try:
            self.first = subprocess.Popen(
                command,
                env=folder.environment(),
                stdin=subprocess.DEVNULL,
                stdout=folder.trial.log if folder.trial else _STANDARD_ERROR,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise cannot_start(command, error, "profile") from None

    def _belongs(self, process: psutil.Process) -> bool:
        """A daemon has left the session and lost its parent, but still has the environment."""
        if os.getsid(process.pid) == self.first.pid or process.parent() in self._known:
            return True
        return os.fsencode(self._folder.path) in Path(f"/proc/{process.pid}/environ").read_bytes()

    def look(self) -> list[psutil.Process]:
        """Those that are alive now, oldest first."""
        alive = []
        for process in psutil.process_iter():
            if process in self._foreign:
                continue
            with suppress(OSError, psutil.Error):
                if process in self._known or self._belongs(process):
                    self._known.add(process)
                    alive += [process] if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1 else []
        return sorted(alive, key=lambda process: process.create_time())

    def unguarded(self, alive: Sequence[psutil.Process]) -> str | None:
        """The name of a program that has loaded torch, and not nvmebench's `sitecustomize`."""
        for process in alive:
            with suppress(OSError, psutil.Error):
                if process in self._watched and self._folder.stack_file(process.pid).exists():
                    continue
                mapped = Path(f"/proc/{process.pid}/maps").read_bytes()
                if b"/libtorch_python" not in mapped:
                    continue
                if os.fsencode(self._folder.settings) not in mapped:
                    return str(process.name())
                self._watched.add(process)
        return None

    def stacks(self, alive: Sequence[psutil.Process]) -> dict[int, list[Frame]]:
        """Where the main thread of each Python process is."""
        asked = []
        for process in alive:
            with suppress(OSError, psutil.Error):
                is_watched = os.fsencode(self._folder.settings) in Path(f"/proc/{process.pid}/maps").read_bytes()
                if is_watched and self._folder.stack_file(process.pid).exists():
                    process.send_signal(_DUMP_SIGNAL)
                    asked.append(process.pid)
        time.sleep(_DUMP_SECONDS)
        return {pid: self._folder.main_stack(pid) for pid in asked}

    def end(self) -> list[int]:
        """No handler runs, so none can save on its way out. Returns the processes that the kernel has yet to end."""
        deadline = time.monotonic() + _ENDING_SECONDS
        with uninterrupted():
            segments = _shared_segments(self.look())
            while (alive := self.look()) and time.monotonic() < deadline:
                for number in (signal.SIGSTOP, signal.SIGKILL):  # A launcher must not start a rank again.
                    for process in alive:
                        with suppress(psutil.Error):
                            process.send_signal(number)
                time.sleep(_ENDING_POLL_SECONDS)
            self.first.poll()
            for segment in segments:
                with suppress(OSError):
                    os.unlink(segment)
        return [process.pid for process in alive]


def _shared_segments(alive: Sequence[psutil.Process]) -> set[bytes]:
    """DeepSpeed's CPU backend never removes its own, and each holds 66 MiB of RAM."""
    found: set[bytes] = set()
    for process in alive:
        with suppress(OSError):
            found.update(_SEGMENT.findall(Path(f"/proc/{process.pid}/maps").read_bytes()))
    return found


def usage(alive: Sequence[psutil.Process]) -> Iterator[tuple[float, int]]:
    """Each one's CPU seconds, and bytes through files and sockets."""
    for process in alive:
        with suppress(psutil.Error):
            times, counters = process.cpu_times(), process.io_counters()
            moved = counters.read_chars + counters.write_chars + counters.read_bytes + counters.write_bytes
            yield times.user + times.system + times.children_user + times.children_system, moved


def has_ranks_elsewhere(alive: Sequence[psutil.Process]) -> bool:
    ranks, size = set(), 0
    for process in alive:
        with suppress(psutil.Error, KeyError, ValueError):
            environment = process.environ()
            size = max(size, int(environment.get("WORLD_SIZE") or environment["SLURM_NTASKS"]))
            ranks.add(environment.get("RANK"))
    return size > len(ranks)
