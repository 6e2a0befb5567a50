"""A child process, as its parent sees it.

Everything that imports torch runs in such a child, so an abort in C++ cannot take the command down.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from multiprocessing import Pipe
from pathlib import Path

from nvmebench.drive.workers.messages import Channel
from nvmebench.host.toolchain import child_environment
from nvmebench.signals import uninterrupted

_TAIL_BYTES, _TAIL_LINES = 20_000, 12
# What DeepSpeed logs at every start.
_ROUTINE_LINES = ("Offloading to NVMe can generate", "Setting accelerator to", "Setting ds_accelerator")
_EXIT_SECONDS, _KILL_SECONDS = 2, 10
_MFD_CLOEXEC = 1


def _file_in_memory() -> int:
    """Returns its descriptor. The Python of conda has no `os.memfd_create`, so the C library is called."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"output", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class ChildProcess(Channel):
    """`python -m module` in a session of its own, out of the terminal's reach, with its output kept in memory."""

    def __init__(self, module: str, cwd: Path, env: Mapping[str, str | None] | None = None) -> None:
        ours, theirs = Pipe()
        super().__init__(ours)
        self._output = _file_in_memory()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", module, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                cwd=cwd,
                env=child_environment(env),
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def last_output(self) -> str:
        start = max(0, os.fstat(self._output).st_size - _TAIL_BYTES)
        lines = os.pread(self._output, _TAIL_BYTES, start).decode(errors="replace").splitlines()
        return "\n".join([line for line in lines if not any(text in line for text in _ROUTINE_LINES)][-_TAIL_LINES:])

    def exit_summary(self) -> str:
        """How it ended, and what it printed last."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_SECONDS)
        code = self.process.returncode
        how = f"was ended by {signal.Signals(-code).name}" if code and code < 0 else f"exited with status {code}"
        output = self.last_output()
        return f"{how}. Its last output:\n{output}" if output else f"{how}."

    def send_signal(self, number: int) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)

    def stop(self) -> None:
        with uninterrupted():
            for number, seconds in ((signal.SIGTERM, _EXIT_SECONDS), (signal.SIGKILL, _KILL_SECONDS)):
                self.send_signal(number)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.process.wait(seconds)
            self.connection.close()
            os.close(self._output)
