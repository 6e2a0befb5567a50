"""Talking to the nvmebench that launched the job: one connection and one line of JSON for each message."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
from typing import Any, NoReturn

from .. import startup

FOLDER = startup.launch_folder
SETTINGS = os.path.join(FOLDER, startup.WATCHER_SETTINGS)


def settings() -> dict[str, Any]:
    with open(SETTINGS, encoding="utf-8") as stream:
        found: dict[str, Any] = json.load(stream)
    return found


def _end(reason: str) -> NoReturn:
    with contextlib.suppress(OSError, ValueError):
        print(reason, file=sys.stderr, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
    raise SystemExit(1)


def _connect(kind: str, fields: dict[str, Any]) -> socket.socket:
    """A job that nobody would stop must not go on."""
    try:
        folder = os.open(FOLDER, os.O_PATH)  # A socket's own path is limited to 107 bytes.
        try:
            connection = socket.socket(socket.AF_UNIX)
            connection.settimeout(None)
            connection.connect(f"/proc/self/fd/{folder}/parent.sock")
        finally:
            os.close(folder)
        connection.sendall(json.dumps({"kind": kind, **fields}, default=str).encode() + b"\n")
    except OSError as error:
        _end(f"This process cannot reach the nvmebench that launched it ({error}), so it ends.")
    return connection


def tell(kind: str, **fields: Any) -> None:
    _connect(kind, fields).close()


def ask(kind: str, **fields: Any) -> Any:
    with _connect(kind, fields) as connection, connection.makefile("rb") as stream:
        line = stream.readline()
    return json.loads(line) if line else _end("nvmebench has stopped the job.")


def wait_to_be_stopped() -> NoReturn:
    """Nothing more of the job runs: no `finally`, no `atexit`, and so no last save."""
    end_with_parent()
    while True:
        with contextlib.suppress(BaseException):
            time.sleep(60)


def refuse(reason: str) -> NoReturn:
    tell("refused", text=reason)
    wait_to_be_stopped()


_connected_pid = 0


def end_with_parent() -> None:
    """Also if that is killed, which closes the connection."""
    global _connected_pid
    if _connected_pid == os.getpid():
        return
    _connected_pid = os.getpid()
    connection = _connect("alive", {})

    def wait() -> None:
        with contextlib.suppress(OSError):
            connection.recv(1)
        _end("nvmebench has ended, and its job ends with it.")

    threading.Thread(target=wait, name="nvmebench", daemon=True).start()
