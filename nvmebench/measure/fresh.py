"""An engine in a process of its own, for what can only be chosen when a process starts: cuFile's setup, page size.

This module is both the proxy that a rank holds and the main program at its other end.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from nvmebench.host.limits import status_field
from nvmebench.measure.channel import Channel, Child, Closed, Message, connect_to_parent, die_with_parent
from nvmebench.measure.engine import Engine, Seals
from nvmebench.measure.operator import adopt_libraries, loaded_libraries
from nvmebench.measure.paths import BouncePath, GdsPath, HostPath
from nvmebench.settings import Setting
from nvmebench.units import KIB
from nvmebench.workload import Op, Workload


class FreshFailed(Exception):
    """The fresh process raised or ended."""


def make_engine(options: Mapping[str, Any], key: str | None = None) -> Engine:
    setting = Setting.from_key(key) if key else None
    if setting and setting.use_gds:
        path: HostPath = GdsPath(setting, options["gpu"])
    elif options["gpu"] is not None:
        path = BouncePath(options["pool_slots"], options["gpu"])
    else:
        path = HostPath(options["pool_slots"])
    return Engine(path, TypeAdapter(Workload).validate_python(options["workload"]))


class FreshEngine:
    """Importing torch is slow, so where CUDA is not involved one process forks a new one for each use."""

    def __init__(self, env: Mapping[str, str], *, forks: bool) -> None:
        self._child = Child(__name__, Path.cwd(), env)
        self._forks = forks
        self._forked = False
        if forks:
            self._child.send({"do": "preload", "libraries": loaded_libraries()})

    def _call(self, method: str, **arguments: Any) -> Any:
        try:
            self._child.send({"do": method, **arguments})
            reply = self._child.receive()
        except Closed:
            raise FreshFailed(f"its process {self._child.obituary()}") from None
        if "error" in reply:
            self._forked = self._forked and not reply.get("ended")
            raise FreshFailed(reply["error"])
        return reply["result"]

    def begin(self, options: Mapping[str, Any], key: str) -> None:
        if self._forked:
            self._call("exit")
        if self._forks:
            self._call("fork")
            self._forked = True
        self._call("begin", options=dict(options), key=key)

    def adopt_files(self, size_bytes: int, seals: Seals, *, writes: bool) -> None:
        self._call("adopt_files", size_bytes=size_bytes, seals=seals, writes=writes)

    def arm(self, key: str, op: Op) -> None:
        self._call("arm", key=key, op=op)

    def run(self) -> tuple[float, float]:
        seconds, cpu_seconds = self._call("run")
        return seconds, cpu_seconds

    def verify(self, *, read_follows: bool = False) -> None:
        self._call("verify", read_follows=read_follows)

    def state(self) -> Message:
        """Its seals, and how much of its memory is on huge pages."""
        state: Message = self._call("state")
        return state

    def stop(self) -> None:
        self._child.stop()


def _fork(parent: Channel) -> bool:
    """True in the new process. The old one waits for it, and answers its last command."""
    pid = os.fork()
    if not pid:
        die_with_parent()
        return True
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    parent.send({"error": f"its process ended with status {status}", "ended": True} if status else {"result": None})
    return False


def main() -> None:
    parent = connect_to_parent()
    while True:
        arguments = parent.receive()
        method, result = arguments.pop("do"), None
        if method == "preload":
            adopt_libraries(**arguments)
            continue
        if method == "exit":
            os._exit(0)
        if method == "fork" and not _fork(parent):
            continue
        try:
            if method == "begin":
                engine = make_engine(**arguments)
            elif method == "state":
                huge_bytes = int(status_field("AnonHugePages", "/proc/self/smaps_rollup")) * KIB
                result = {"seals": engine.seals, "huge_bytes": huge_bytes}
            elif method != "fork":
                result = getattr(engine, method)(**arguments)
            parent.send({"result": result})
        except Exception as error:
            parent.send({"error": str(error)})


if __name__ == "__main__":
    main()
