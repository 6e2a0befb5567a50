"""The parent's side of the workers on this machine: one process for each rank."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path

import psutil

from nvmebench.drive.workers.messages import (
    Assignment,
    Busy,
    Call,
    ChannelClosed,
    Crashed,
    Finish,
    Greet,
    Greeting,
    Load,
    Loaded,
    LostRank,
    Message,
    Nothing,
    Replies,
    Start,
    expect,
)
from nvmebench.drive.workers.process import ChildProcess
from nvmebench.errors import NvmebenchError
from nvmebench.host.toolchain import COMPILING, is_compiling
from nvmebench.observer import Observer
from nvmebench.signals import uninterrupted
from nvmebench.units import parse_duration

WORKER_MODULE = "nvmebench.drive.workers.child.main"
# How long a rank waits for the others to start, and how much longer each watcher waits than the one before it.
JOIN_SECONDS, GRACE_SECONDS = 300, 10
_GREETING_SECONDS = JOIN_SECONDS + 3 * GRACE_SECONDS
# Ten times what compiling takes on a slow machine.
_LOAD_SECONDS = 3600
_PROGRESS_SECONDS = 0.5
# After a failure: how long to wait for rank 0's account of it, and for any other rank's.
_RANK_0_NEWS_SECONDS, _OTHER_NEWS_SECONDS = 1, 0.05


def hang_seconds() -> float:
    """How long, beyond what a sample should take, a silent worker is waited for."""
    return parse_duration(os.environ.get("NVMEBENCH_HANG_SECONDS", "60"))


class WorkerFailed(NvmebenchError):
    """A rank died, hung or raised. `trace` holds a Python traceback where there was one."""

    def __init__(self, message: str, trace: str = "") -> None:
        super().__init__(message)
        self.trace = trace


class OutOfTime(Exception):
    """The pool's deadline has passed, and its workers have been stopped."""


@dataclass(frozen=True)
class WorkerSpec:
    rank: int
    folder: Path
    assignment: Assignment = field(default_factory=Assignment)
    greeting: Greeting = field(default_factory=Greeting)


class WorkerPool:
    """All ranks of a local run, or under torchrun (`cluster_size`) the one that this process stands for."""

    def __init__(
        self,
        workers: Sequence[WorkerSpec],
        observer: Observer,
        cluster_size: int | None = None,
        env: Mapping[str, str | None] | None = None,
    ) -> None:
        self.workers = workers
        self.size = cluster_size or len(workers)
        self.in_cluster = cluster_size is not None
        self.names: dict[int, str] = {}
        self.compile_seconds = 0.0
        # On time.monotonic(). Compiling moves it back.
        self.deadline = math.inf
        self.is_compiling = False
        # By rank, once a service has been loaded.
        self.numa_nodes: dict[int, int | None] = {}
        self._observer = observer
        self._env = {**({} if self.in_cluster else {"GLOO_SOCKET_IFNAME": "lo"}), **(env or {})}
        self._children: dict[ChildProcess, int] = {}

    def __enter__(self) -> "WorkerPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def running(self) -> bool:
        return bool(self._children)

    def start(self) -> None:
        """Returns at once; the workers import torch meanwhile."""
        if self.running:
            return
        store = None if self.in_cluster else str(self.workers[0].folder / f"rendezvous-{time.monotonic_ns()}")
        for spec in self.workers:
            with uninterrupted():
                child = ChildProcess(WORKER_MODULE, spec.folder, self._env)
                self._children[child] = spec.rank
            child.send(
                Start(
                    rank=spec.rank,
                    size=self.size,
                    rendezvous_file=store,
                    assignment=spec.assignment,
                    greeting=spec.greeting,
                )
            )

    def stop(self) -> None:
        with uninterrupted():
            for child in self._children:
                child.send_signal(signal.SIGTERM)  # All at once, so that they end side by side.
            while self._children:
                self._children.popitem()[0].stop()

    def greet(self) -> list[Greeting]:
        self.start()
        return [expect(Greeting, reply) for reply in self.call(Greet(), _GREETING_SECONDS, "Waiting for all ranks")]

    def load(self, service: str, options: Message) -> None:
        """Start a `Service`, named as `module:Class`, on every rank."""
        self.start()
        replies = self.call(Load(service=service, options=options), _LOAD_SECONDS, "Starting the worker")
        loaded = [expect(Loaded, reply) for reply in replies]
        compiled = max(reply.compile_seconds for reply in loaded)
        self.compile_seconds, self.deadline = self.compile_seconds + compiled, self.deadline + compiled
        self.is_compiling = False
        self.numa_nodes = {rank: reply.numa_node for rank, reply in enumerate(loaded)}

    def build_operator(self) -> None:
        """Compile DeepSpeed's async_io operator, unless its cache has it."""
        self.load("nvmebench.drive.workers.child.operator:OperatorService", Nothing())

    def call(self, command: Message, timeout_seconds: float, label: str | None = None) -> Sequence[Message]:
        """Run a command on every rank, and give each rank's reply. Any failure stops them all."""
        with contextlib.suppress(ChannelClosed):
            next(iter(self._children)).send(Call(command=command, timeout_seconds=timeout_seconds))
        deadline = time.monotonic() + timeout_seconds + (GRACE_SECONDS / 2 if self.size > 1 else 0)
        while True:
            message = self._next_message(deadline, label)
            if isinstance(message, Replies):
                return message.replies
            if isinstance(message, Finish):
                return ()

    def finish(self, error: str | None = None) -> None:
        """Tell the ranks on other nodes that the run is over, and why."""
        self.deadline = math.inf
        if self.running and self.in_cluster:
            with contextlib.suppress(WorkerFailed):
                self.call(Finish(error=error), 1)
        self.stop()

    def follow(self) -> None:
        """On a rank other than 0 under torchrun: watch over the worker until rank 0 ends the run."""
        self.start()
        seconds: float = _GREETING_SECONDS
        while True:
            label = "Following rank 0" if seconds == _LOAD_SECONDS else None
            message = self._next_message(time.monotonic() + seconds + 1.5 * GRACE_SECONDS, label)
            if isinstance(message, Finish):
                if message.error:
                    raise NvmebenchError(message.error)
                return
            seconds = expect(Busy, message).timeout_seconds

    def _next_message(self, deadline: float, label: str | None) -> Message:
        children = {child.connection: child for child in self._children}
        while (left := deadline - time.monotonic()) > 0:
            # While ranks are starting, another node may be compiling unseen.
            is_exempt = label and (self.is_compiling or self.in_cluster)
            left = min(left, math.inf if is_exempt else self.deadline - time.monotonic())
            if left <= 0:
                self.stop()
                raise OutOfTime
            ready = wait(children, min(left, _PROGRESS_SECONDS) if label else left)
            for child in (child for connection, child in children.items() if connection in ready):
                message = _receive(child)
                if isinstance(message, Crashed | LostRank):
                    raise self._fail(child, message)
                return message
            if label:
                self._announce_compiling()
                self._observer.progress(label, 0, None)
        raise self._fail(next(iter(self._children)), None)

    def _announce_compiling(self) -> None:
        with contextlib.suppress(psutil.Error):
            if not self.is_compiling and is_compiling(psutil.Process().children(recursive=True)):
                self.is_compiling = True
                self._observer.say(COMPILING)

    def _name(self, rank: int) -> str:
        if self.size == 1:
            return "The worker"
        return f"Rank {rank} ({self.names[rank]})" if rank in self.names else f"Rank {rank}"

    def _first_cause(self, child: ChildProcess, news: Message | None) -> tuple[ChildProcess, Message | None]:
        """A rank's own error or death says most. Next comes rank 0's word on whom it lost; others only lose rank 0."""
        # The rank that has reported already exits next, which must not be taken for its death.
        others = {other: rank for other, rank in self._children.items() if other is not child}
        for other, rank in others.items():
            seconds = _OTHER_NEWS_SECONDS if rank else _RANK_0_NEWS_SECONDS
            while not isinstance(news, Crashed) and other.connection.poll(seconds):
                message = _receive(other)
                if isinstance(message, Crashed) or (isinstance(message, LostRank) and not rank):
                    child, news = other, message
                if not isinstance(message, Busy):
                    break
        return child, news

    def _fail(self, child: ChildProcess, news: Message | None) -> WorkerFailed:
        """`news` is None if the time ran out."""
        child, news = self._first_cause(child, news)
        rank = self._children[child]
        if isinstance(news, LostRank):
            hint = " If another rank failed first, rank 0's output names it." if rank else ""
            failure = WorkerFailed(f"{self._name(news.rank)} died or stopped answering.{hint}")
        elif not isinstance(news, Crashed):
            failure = WorkerFailed(f"{self._name(rank)} hung and was stopped.")
        elif news.error:
            failure = WorkerFailed(f"{self._name(rank)} failed: {news.error}", news.trace)
        else:
            failure = WorkerFailed(f"{self._name(rank)} {child.exit_summary()}")
        self.stop()
        return failure


def _receive(child: ChildProcess) -> Message:
    try:
        return child.receive()
    except ChannelClosed:
        return Crashed()
