"""The parent's side of the rank processes on this machine."""

import contextlib
import os
import select
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from nvmebench.errors import NvmebenchError
from nvmebench.measure.channel import Child, Closed, Message
from nvmebench.observer import Observer
from nvmebench.signals import uninterrupted
from nvmebench.units import parse_duration

GRACE_SECONDS = 10
_JOIN_SECONDS = 330
# Ten times what compiling takes on a slow machine.
_LOAD_SECONDS = 3600
_COMPILERS = {"cc1plus", "clang++", "nvcc"}
COMPILING = "DeepSpeed is compiling its operator: a few minutes, once for each environment, outside all budgets."


def hang_seconds() -> float:
    """How long, beyond what a sample should take, a silent worker is waited for."""
    return parse_duration(os.environ.get("NVMEBENCH_HANG_SECONDS", "60"))


class WorkerFailed(NvmebenchError):
    """A rank died, hung or raised. `trace` holds a Python traceback where there was one."""

    def __init__(self, message: str, trace: str = "") -> None:
        super().__init__(message)
        self.trace = trace


@dataclass(frozen=True)
class Member:
    rank: int
    folder: Path
    options: Mapping[str, Any] = field(default_factory=dict)
    greeting: Mapping[str, Any] = field(default_factory=dict)


class Team:
    """All ranks of a local run, or under torchrun (`cluster_size`) the one that this process stands for."""

    def __init__(
        self,
        members: Sequence[Member],
        observer: Observer,
        cluster_size: int | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.size = cluster_size or len(members)
        self.names: dict[int, str] = {}
        self.compile_seconds = 0.0
        self._members = members
        self._observer = observer
        self.in_cluster = cluster_size is not None
        self._env = {**({} if self.in_cluster else {"GLOO_SOCKET_IFNAME": "lo"}), **(env or {})}
        self._children: dict[Child, int] = {}
        self._said_compiling = False

    def __enter__(self) -> "Team":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def running(self) -> bool:
        return bool(self._children)

    def start(self) -> None:
        """Returns at once; the children import torch meanwhile."""
        if self.running:
            return
        store = self._members[0].folder / f"rendezvous-{time.monotonic_ns()}"
        for member in self._members:
            with uninterrupted():
                child = Child("nvmebench.measure.rank", member.folder, self._env)
                self._children[child] = member.rank
            child.send(
                {
                    "rank": member.rank,
                    "size": self.size,
                    "rendezvous": "env://" if self.in_cluster else str(store),
                    "options": dict(member.options),
                    "greeting": dict(member.greeting),
                }
            )

    def stop(self) -> None:
        with uninterrupted():
            while self._children:
                self._children.popitem()[0].stop()

    def greet(self) -> list[Message]:
        self.start()
        return self.call({"do": "greet"}, _JOIN_SECONDS, "Waiting for all ranks")

    def load(self, service: str, options: Mapping[str, Any]) -> list[Message]:
        self.start()
        command = {"do": "load", "service": service, "options": dict(options)}
        replies = self.call(command, _LOAD_SECONDS, "Starting the worker")
        self.compile_seconds += max(reply["compile_seconds"] for reply in replies)
        return replies

    def call(self, command: Message, timeout_seconds: float, label: str | None = None) -> list[Message]:
        """Run a command on every rank. Any failure stops them all."""
        with contextlib.suppress(Closed):
            next(iter(self._children)).send({**command, "timeout": timeout_seconds})
        deadline = time.monotonic() + timeout_seconds + GRACE_SECONDS / 2 * (self.size > 1)
        while True:
            message = self._next_message(deadline, label)
            if "replies" in message or "finished" in message:
                replies: list[Message] = message.get("replies", [])
                return replies

    def finish(self, error: str | None = None) -> None:
        """Tell the ranks on other nodes that the run is over, and why."""
        if self.running and self.in_cluster:
            with contextlib.suppress(WorkerFailed):
                self.call({"do": "finish", "error": error}, 1)
        self.stop()

    def follow(self) -> None:
        """On a rank other than 0 under torchrun: watch over the child until rank 0 ends the run."""
        self.start()
        seconds: float = _JOIN_SECONDS
        while True:
            label = "Following rank 0" if seconds == _LOAD_SECONDS else None
            message = self._next_message(time.monotonic() + seconds + 1.5 * GRACE_SECONDS, label)
            if message.get("finished"):
                raise NvmebenchError(message["finished"])
            if "finished" in message:
                return
            seconds = message["busy"]

    def _next_message(self, deadline: float, label: str | None) -> Message:
        began = time.monotonic()
        while (left := deadline - time.monotonic()) > 0:
            ready = select.select(list(self._children), [], [], min(left, 0.5) if label else left)[0]
            if ready:
                message = self._read(ready[0])
                if "lost" in message or "error" in message:
                    raise self._fail(ready[0], message)
                return message
            if label:
                self._observer.progress(self._activity(label), 0, None)
        raise self._fail(next(iter(self._children)), {"hung": time.monotonic() - began})

    def _activity(self, label: str) -> str:
        with contextlib.suppress(psutil.Error):
            helpers = psutil.Process().children(recursive=True)
            if not self._said_compiling and any(helper.name() in _COMPILERS for helper in helpers):
                self._said_compiling = True
                self._observer.say(COMPILING)
        return label

    @staticmethod
    def _read(child: Child) -> Message:
        try:
            return child.receive()
        except Closed:
            return {"error": None}

    def _name(self, rank: int) -> str:
        if self.size == 1:
            return "The worker"
        return f"Rank {rank} ({self.names[rank]})" if rank in self.names else f"Rank {rank}"

    def _fail(self, child: Child, message: Message) -> WorkerFailed:
        """A rank's own error or death says most. Next comes rank 0's word on whom it lost; others only lose rank 0."""
        for other, rank in self._children.items():
            patience = 0.05 if rank else 1
            while other is not child and "error" not in message and select.select([other], [], [], patience)[0]:
                news = self._read(other)
                if "error" in news or ("lost" in news and not rank):
                    child, message = other, news
                if "busy" not in news:
                    break
        rank = self._children[child]
        if "hung" in message:
            text = f"{self._name(rank)} hung and was stopped."
        elif "lost" in message:
            text = f"{self._name(message['lost'])} died or stopped answering."
            text += " If another rank failed first, rank 0's output names it." * (rank != 0)
        elif message["error"]:
            text = f"{self._name(rank)} failed: {message['error']}"
        else:
            text = f"{self._name(rank)} {child.obituary()}"
        self.stop()
        return WorkerFailed(text, message.get("trace", ""))
