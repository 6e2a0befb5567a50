"""The ranks of a run, joined by torch.distributed's gloo. Runs in children only."""

import json
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

JOIN_SECONDS = 300
# Keeps our messages apart from any that a service exchanges.
_TAG = 7431


class RankLost(Exception):
    def __init__(self, rank: int) -> None:
        super().__init__(f"rank {rank} stopped answering")
        self.rank = rank


class StepFailed(Exception):
    """Some rank failed a step; every rank raises this together, so the group stays in step."""


class Group:
    """Point-to-point through rank 0 rather than collectives, because a collective cannot say which rank failed."""

    def __init__(self, rank: int, size: int, rendezvous: str) -> None:
        self.rank, self.size = rank, size
        self.timeout_seconds: float = JOIN_SECONDS
        self._rendezvous = rendezvous
        if size > 1:
            self.initialise()

    def initialise(self) -> None:
        """A single rank only joins if its service needs torch.distributed."""
        if not dist.is_initialized():
            timeout = timedelta(seconds=JOIN_SECONDS)
            if self._rendezvous.startswith("env:"):
                dist.init_process_group("gloo", self._rendezvous, timeout, self.size, self.rank)
            else:
                store = dist.FileStore(self._rendezvous, self.size)
                dist.init_process_group("gloo", None, timeout, self.size, self.rank, store)

    def _exchange(self, start: Any, tensor: torch.Tensor, peer: int) -> None:
        try:
            start(tensor, peer, tag=_TAG).wait(timedelta(seconds=self.timeout_seconds))
        except RuntimeError as error:
            raise RankLost(peer) from error

    def _send(self, value: Any, peer: int) -> None:
        data = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        self._exchange(dist.isend, torch.tensor([len(data)]), peer)
        self._exchange(dist.isend, data, peer)

    def _receive(self, peer: int) -> Any:
        length = torch.tensor([0])
        self._exchange(dist.irecv, length, peer)
        data = torch.empty(int(length), dtype=torch.uint8)
        self._exchange(dist.irecv, data, peer)
        return json.loads(data.numpy().tobytes())

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value on rank 0, and nothing elsewhere."""
        if self.rank:
            self._send(value, 0)
            return []
        return [value, *(self._receive(peer) for peer in range(1, self.size))]

    def broadcast(self, value: Any) -> Any:
        if self.rank:
            return self._receive(0)
        for peer in range(1, self.size):
            self._send(value, peer)
        return value

    def barrier(self, error: str | None = None) -> None:
        """Wait for all ranks. If any brings an error, all raise it."""
        errors = self.gather(error and (f"Rank {self.rank}: {error}" if self.size > 1 else error))
        first = self.broadcast(next(filter(None, errors), None))
        if first:
            raise StepFailed(first)
