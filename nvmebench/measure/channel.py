"""A child process and the JSON lines that pass between it and its parent.

Everything that imports torch runs in such a child, so an abort in C++ cannot take the command down.
"""

import contextlib
import ctypes
import json
import os
import resource
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nvmebench.host.toolchain import child_environment
from nvmebench.signals import uninterrupted

Message = dict[str, Any]
_PR_SET_PDEATHSIG = 1
_TAIL_BYTES, _TAIL_LINES = 20_000, 12
_CHATTER = ("Offloading to NVMe can generate", "Setting accelerator to", "Setting ds_accelerator")


class Closed(Exception):
    """The other end has gone."""


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: Message) -> None:
        try:
            self._connection.sendall(json.dumps(message).encode() + b"\n")
        except OSError as error:
            raise Closed from error

    def receive(self, timeout_seconds: float | None = None) -> Message:
        """Takes exactly one line, so that `select` stays truthful and a forked child can take over."""
        line = b""
        while not line.endswith(b"\n"):
            if not select.select([self], [], [], timeout_seconds)[0]:
                raise TimeoutError
            try:
                waiting = self._connection.recv(1 << 16, socket.MSG_PEEK)
            except OSError as error:
                raise Closed from error
            if not waiting:
                raise Closed
            line += self._connection.recv(waiting.find(b"\n") + 1 or len(waiting))
        message: Message = json.loads(line)
        return message


class Child(Channel):
    """`python -m module` in a session of its own, out of the terminal's reach, with its output kept in memory."""

    def __init__(self, module: str, cwd: Path, env: Mapping[str, str] | None = None) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        self._output = os.memfd_create("output")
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
        return "\n".join([line for line in lines if not any(text in line for text in _CHATTER)][-_TAIL_LINES:])

    def obituary(self) -> str:
        """How it ended, with its last words."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(2)
        code = self.process.returncode
        how = f"was ended by {signal.Signals(-code).name}" if code and code < 0 else f"exited with status {code}"
        output = self.last_output()
        return f"{how}. Its last output:\n{output}" if output else f"{how}."

    def stop(self) -> None:
        with uninterrupted():
            for number, patience in ((signal.SIGTERM, 2), (signal.SIGKILL, 10)):
                if self.process.returncode is None:
                    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                        os.killpg(self.process.pid, number)
                        self.process.wait(patience)
            self._connection.close()
            os.close(self._output)


def die_with_parent(number: int = signal.SIGKILL) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)


def connect_to_parent() -> Channel:
    """The first call in a child."""
    descriptor, parent = map(int, sys.argv[1:3])
    die_with_parent()
    if os.getppid() != parent:
        sys.exit(1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Descriptors too: DeepSpeed 0.17.1 to 0.19.2 leak one with every transfer.
    for limit in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_NOFILE):
        with contextlib.suppress(ValueError):
            resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)
    os.set_inheritable(descriptor, False)
    return Channel(socket.socket(fileno=descriptor))


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """While an operator may be compiling, end by unwinding: a killed build leaves a lock that blocks all later ones."""

    def unwind(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(0, signal.SIGTERM)
        with contextlib.suppress(ChildProcessError):
            os.wait()  # ninja stops its compilers before it exits.
        sys.exit(1)

    signal.signal(signal.SIGTERM, unwind)
    die_with_parent(signal.SIGTERM)
    yield
    die_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
