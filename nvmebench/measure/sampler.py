"""The sampler that measures for real, by sending each request to a team of ranks."""

import shutil
import time
import uuid
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from nvmebench.errors import NvmebenchError
from nvmebench.host.place import Place
from nvmebench.measure.channel import Message
from nvmebench.measure.site import Site
from nvmebench.measure.team import WorkerFailed, hang_seconds
from nvmebench.search.protocol import RankSample, Request, Sample
from nvmebench.search.session import BudgetSpent
from nvmebench.units import MIB, format_size
from nvmebench.workload import Workload

_PATIENCE = 20
_SLOWEST_BYTES_PER_SECOND = 10 * MIB


class TeamSampler:
    """With one rank, a failure costs one sample and a new worker. With several, it ends the run."""

    def __init__(self, site: Site, service: str, options: Mapping[str, Any], workload: Workload) -> None:
        self._site = site
        self._team = site.team
        self._service = service
        self._options = options
        self._workload = workload
        self._worker = ""
        self.last_request: Request | None = None
        self._clock = time.monotonic()

    def start(self) -> list[Place]:
        """Load the service on every rank. Returns the places with their NUMA nodes."""
        replies = self._team.load(self._service, self._options)
        self._worker, self.last_request = uuid.uuid4().hex[:8], None
        self._clock = time.monotonic()
        return [replace(p, numa_node=r["numa_node"]) for p, r in zip(self._site.places, replies, strict=True)]

    def _moved_bytes(self, request: Request) -> int:
        return self._workload.pass_bytes(request.op, request.size_bytes) * request.repeats * self._team.size

    def setup_bytes(self, request: Request) -> int:
        """What must be written before this request can be measured."""
        missing = not self.last_request or self.last_request.size_bytes != request.size_bytes
        return self._workload.footprint_bytes(request.size_bytes) * self._team.size * missing

    def is_optional(self, request: Request) -> bool:
        """Whether a run of several ranks goes on if this request fails while all of them stay alive."""
        return request.process is not None

    def write_cost(self, request: Request) -> int:
        return self.setup_bytes(request) + self._moved_bytes(request) * (request.op == "write")

    def sample(self, request: Request, expected_seconds: float, left_seconds: float) -> Sample:
        began, written = self._clock, self.write_cost(request)
        if not self._team.running:
            self.start()
        left_seconds -= time.monotonic() - began
        unmeasured_bytes = self.setup_bytes(request) + self._moved_bytes(request) * (not expected_seconds)
        patience = hang_seconds() + _PATIENCE * expected_seconds + unmeasured_bytes / _SLOWEST_BYTES_PER_SECOND
        replies: list[Message] = []
        error: str | None
        try:
            replies = self._team.call(
                {"do": "sample", "request": asdict(request)}, max(0.01, min(patience, left_seconds))
            )
            error = replies[0].get("failed")
        except WorkerFailed as failure:
            if left_seconds < patience and time.monotonic() - began >= left_seconds:
                raise BudgetSpent(
                    f"The time budget ran out while measuring {request.key}. Raise --time-budget."
                ) from None
            error = str(failure)
        self._clock = time.monotonic()
        sample = Sample(request, spent_seconds=self._clock - began, written_bytes=written, worker=self._worker)
        if error:
            self._recover(request, error)
            return replace(sample, error=error)
        self.last_request = request
        ranks = tuple(RankSample(**reply["timing"]) for reply in replies)
        blocked = [reply["blocked_seconds"] for reply in replies if "blocked_seconds" in reply]
        return replace(
            sample,
            seconds=max(rank.seconds for rank in ranks),
            cpu_seconds=sum(rank.cpu_seconds for rank in ranks),
            moved_bytes=self._moved_bytes(request),
            ranks=ranks,
            blocked_seconds=max(blocked, default=None),
            notes=_least_favourable([reply.get("notes", {}) for reply in replies]),
        )

    def _recover(self, request: Request, error: str) -> None:
        needed = self._workload.footprint_bytes(request.size_bytes)
        for member in self._site.members:
            if "No space left" in error or shutil.disk_usage(member.folder).free < min(needed, MIB):
                raise NvmebenchError(
                    f"The disk behind {member.folder.parent} is full, and no speed was taken from the failed write "
                    f"({error}). Each rank needs {format_size(needed)}: free some space, or lower --io-size."
                )
        if self._team.size > 1 and not (self._team.running and self.is_optional(request)):
            raise NvmebenchError(f"{error} The run ends on all ranks.")
        if self._team.size == 1:
            # After a failure neither the handles nor the files can be trusted.
            self._team.stop()
        self.last_request = None


def _least_favourable(notes: list[dict[str, str]]) -> dict[str, str]:
    """One rank in a fallback mode makes the whole sample a fallback."""
    return min(notes, key=lambda found: (found.get("gds_mode") == "direct", int(found.get("huge_bytes", 0))))
