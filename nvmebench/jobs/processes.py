"""The processes of the user's job, as nvmebench sees them: starting them through the keeper, and ending them."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import psutil

from nvmebench.errors import NvmebenchError
from nvmebench.jobs.keeper.starter import GuardKind, Start
from nvmebench.jobs.launch_folder import Frame, LaunchFolder, main_stack
from nvmebench.runtime.node_ram import spare_ram_bytes
from nvmebench.signals import uninterrupted
from nvmebench.units import MIB

_STANDARD_ERROR = 2
_DUMP_SIGNAL = signal.SIGRTMAX - 1
_DUMP_SECONDS, _POLL_SECONDS = 0.5, 0.05
# A killed job counts as stuck once it has given no RAM back for this long.
_STUCK_SECONDS, _RETURNED_BYTES = 30.0, 16 * MIB
_KEPT_OUTPUT_BYTES = 4000
_KEEPER = f"import sys; sys.path[:] = sys.argv[3:]; from {__package__}.keeper.main import main; main()"


def _named_paths(command: Sequence[str], env: Mapping[str, str]) -> list[str]:
    words = [word.rpartition("=")[2] for word in command]
    values = [value for value in env.values() if value.startswith("/") and os.pathsep not in value]
    return [os.path.abspath(path) for path in (*words, *values, tempfile.gettempdir(), "/var/tmp", sys.executable)]


class JobProcesses:
    """With `keeps_output`, only the end of the job's output is kept. Otherwise it all goes to standard error."""

    def __init__(self, folder: LaunchFolder, *, keeps_output: bool) -> None:
        self._folder, self.output = folder, b""
        self._watched: set[psutil.Process] = set()
        self._starter, theirs = Pipe()
        with theirs:
            self._keeper = subprocess.Popen(
                [
                    sys.executable,
                    "-I",
                    "-c",
                    _KEEPER,
                    folder.path,
                    str(theirs.fileno()),
                    *map(os.path.abspath, sys.path),
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if keeps_output else _STANDARD_ERROR,
                stderr=subprocess.STDOUT,
                cwd="/",
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._reader.start()

    def _read_output(self) -> None:
        while (stream := self._keeper.stdout) and (more := os.read(stream.fileno(), MIB)):
            self.output = (self.output + more)[-_KEPT_OUTPUT_BYTES:]

    def _ask(self, request: object) -> Any:
        try:
            self._starter.send(request)
            return self._starter.recv()
        except (EOFError, OSError):
            raise NvmebenchError(
                "The process that guards the job has ended, so the job was stopped. If nothing killed it, the output "
                "above says why."
            ) from None

    def start(self, guard: GuardKind, command: Sequence[str], env: Mapping[str, str]) -> None:
        """Raises the OSError that kept the guard or the command from starting."""
        named = _named_paths(command, env)
        if error := self._ask(Start(guard, list(command), self._folder.environment(env), os.getcwd(), named)):
            raise error

    def share(self, folder: Path) -> None:
        """Lets the job write to this folder for real."""
        self._ask(str(folder))

    def status(self) -> tuple[int | None, str | None]:
        """The command's exit code if it has ended, and the last file that the kernel has kept it from changing."""
        return tuple(self._ask(None))

    def look(self) -> list[psutil.Process]:
        """Those that are alive now, oldest first."""
        alive, keeper = [], psutil.Process(self._keeper.pid)
        for process in set(keeper.children(recursive=True)) - set(keeper.children()):
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    alive.append((process.create_time(), process.pid, process))
        return [process for *_, process in sorted(alive)]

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
        asked = {}
        for process in alive:
            with suppress(OSError, psutil.Error):
                is_watched = os.fsencode(self._folder.settings) in Path(f"/proc/{process.pid}/maps").read_bytes()
                if is_watched and (file := self._folder.stack_file(process.pid)).exists():
                    process.send_signal(_DUMP_SIGNAL)
                    asked[process.pid] = file
        time.sleep(_DUMP_SECONDS)
        return {pid: main_stack(file) for pid, file in asked.items()}

    def end(self) -> list[int]:
        """Waits until the job has let go of its RAM. Returns the processes that the kernel seems unable to end."""
        with uninterrupted():
            assert self._keeper.stdin
            self._keeper.stdin.close()
            spare, returned_at = spare_ram_bytes(), time.monotonic()
            while time.monotonic() < returned_at + _STUCK_SECONDS:
                has_ended = self._keeper.poll() is not None
                time.sleep(_POLL_SECONDS)
                if (now := spare_ram_bytes()) > spare + _RETURNED_BYTES:
                    spare, returned_at = now, time.monotonic()
                elif has_ended:
                    break
            self._starter.close()
            if self._keeper.poll() is None:
                return [process.pid for process in psutil.Process(self._keeper.pid).children(recursive=True)]
            self._reader.join(_DUMP_SECONDS)
            if self._keeper.stdout and not self._reader.is_alive():
                self._keeper.stdout.close()
            return []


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
