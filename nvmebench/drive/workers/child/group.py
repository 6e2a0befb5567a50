"""The ranks of a run, joined by torch.distributed's gloo."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from nvmebench.drive.workers.messages import Message, decode, encode
from nvmebench.drive.workers.pool import JOIN_SECONDS

# Keeps our messages apart from any that a service exchanges.
_TAG = 7431


class RankLost(Exception):
    def __init__(self, rank: int) -> None:
        super().__init__(f"rank {rank} stopped answering")
        self.rank = rank


class Group:
    """Point-to-point through rank 0 rather than collectives, because a collective cannot say which rank failed."""

    def __init__(self, rank: int, size: int, rendezvous_file: str | None) -> None:
        self.rank, self.size = rank, size
        self.timeout_seconds: float = JOIN_SECONDS
        self._rendezvous_file = rendezvous_file
        if size > 1:
            self.initialise()

    def initialise(self) -> None:
        """A single rank only joins if its service needs torch.distributed."""
        if not dist.is_initialized():
            timeout = timedelta(seconds=JOIN_SECONDS)
            if self._rendezvous_file is None:
                dist.init_process_group("gloo", "env://", timeout, self.size, self.rank)
            else:
                store = dist.FileStore(self._rendezvous_file, self.size)
                dist.init_process_group("gloo", None, timeout, self.size, self.rank, store)

    def _exchange(self, start: Any, tensor: torch.Tensor, peer: int) -> None:
        try:
            start(tensor, peer, tag=_TAG).wait(timedelta(seconds=self.timeout_seconds))
        except RuntimeError as error:
            raise RankLost(peer) from error

    def _send(self, message: Message, peer: int) -> None:
        data = torch.frombuffer(bytearray(encode(message)), dtype=torch.uint8)
        self._exchange(dist.isend, torch.tensor([len(data)]), peer)
        self._exchange(dist.isend, data, peer)

    def _receive(self, peer: int) -> Message:
        length = torch.tensor([0])
        self._exchange(dist.irecv, length, peer)
        data = torch.empty(int(length), dtype=torch.uint8)
        self._exchange(dist.irecv, data, peer)
        return decode(data.numpy().tobytes())

    def gather(self, message: Message) -> list[Message]:
        """Every rank's message on rank 0, and none elsewhere."""
        if self.rank:
            self._send(message, 0)
            return []
        return [message, *(self._receive(peer) for peer in range(1, self.size))]

    def broadcast(self, message: Message) -> Message:
        """Rank 0's message, on every rank."""
        if self.rank:
            return self._receive(0)
        for peer in range(1, self.size):
            self._send(message, peer)
        return message
