"""Taking a sample for real, by sending a command to every rank."""

import errno
import os
import shutil
import time
import uuid
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from nvmebench.drive.transfers.messages import BATCH_SECONDS, Failed, Timed
from nvmebench.drive.transfers.plan import TransferCosts
from nvmebench.errors import NvmebenchError
from nvmebench.search.budget import BudgetSpent
from nvmebench.search.samples import RankSample, Request, Sample
from nvmebench.search.session import Sampler
from nvmebench.units import MIB, format_size
from nvmebench.workers.context import RunContext
from nvmebench.workers.messages import Message, expect
from nvmebench.workers.pool import OutOfTime, WorkerFailed, hang_seconds

# A sample counts as hung after this many times its expected time, or below this speed if nothing is known yet.
_HANG_RATIO = 20
_SLOWEST_BYTES_PER_SECOND = 10 * MIB
_DIGITS = 5


def stream_resolution(passes: int, seconds: float) -> float:
    """A limit lets bytes through in batches, so either end of a stream is off by up to half a pass or a batch."""
    return min(1 / passes, BATCH_SECONDS / seconds) / 2


def _scaled(reply: Timed, passes: int) -> Timed:
    """A rank that streamed alone made its own number of passes. This is what `passes` of them took."""
    if reply.timed_passes == passes:
        return reply
    share, own = passes / reply.timed_passes, reply.timing
    counters = (
        None if count is None else int(count * share) for count in (own.device_read_bytes, own.device_written_bytes)
    )
    timing = RankSample(own.seconds * share, own.cpu_seconds * share, *counters)
    return reply.model_copy(update={"timing": timing, "span_seconds": reply.span_seconds * share})


class TransferSampler(Sampler):
    """A failure costs one sample. Only a rank that dies or hangs among several ends the run."""

    def __init__(self, context: RunContext, costs: TransferCosts, service: str, options: Message) -> None:
        self._context, self._pool, self._costs = context, context.pool, costs
        self._service, self._options = service, options
        self._worker = ""
        # The last request, if it succeeded: its files are in place.
        self.last_request: Request | None = None
        self._clock = time.monotonic()

    @abstractmethod
    def command(self, request: Request) -> Message: ...

    def notes(self, of_ranks: Sequence[dict[str, str]]) -> dict[str, str]:
        """The sample's notes, from those of its ranks."""
        return of_ranks[0]

    def start(self) -> None:
        self._pool.start()

    def wait_until_ready(self) -> None:
        self._pool.load(self._service, self._options)
        self._worker, self.last_request = uuid.uuid4().hex[:8], None
        self._clock = time.monotonic()

    def setup_bytes(self, request: Request) -> int:
        has_files = self.last_request and self.last_request.size_bytes == request.size_bytes
        return 0 if has_files else self._costs.setup_bytes(request.size_bytes)

    def sample(self, request: Request, expected_seconds: float, left_seconds: float) -> Sample:
        began, setup_bytes = self._clock, self.setup_bytes(request)
        written = setup_bytes + self._costs.written_bytes(request)
        self._pool.deadline = began + left_seconds
        try:
            if not self._pool.running:
                self.wait_until_ready()
            replies = self._call(request, expected_seconds)
        except OutOfTime:
            raise BudgetSpent(f"The time budget ran out while measuring {request.key}. Raise --time-budget.") from None
        self._clock = time.monotonic()
        sample = Sample(request, spent_seconds=self._clock - began, written_bytes=written, worker=self._worker)
        if isinstance(replies[0], Failed):
            self._recover(request, replies[0].error)
            return replace(sample, error=replies[0].error, wrong_data=replies[0].wrong_data)
        self.last_request = request
        timed = [expect(Timed, reply) for reply in replies]
        done = [replace(request, repeats=reply.timed_passes + reply.lead_in_passes) for reply in timed]
        timed = [_scaled(reply, timed[0].timed_passes) for reply in timed]
        first = timed[0]
        # A probe has no lead-in, and is read by when its passes ended.
        is_probe = request.stream and not request.stream.lead_in_seconds
        seconds = max(reply.span_seconds for reply in timed)
        blocked = max((r.blocked_seconds for r in timed if r.blocked_seconds is not None), default=None)
        if all(reply.blocked_seconds == reply.timing.seconds for reply in timed):
            blocked = seconds  # Nothing ran in the background, so training waits until the last rank has ended.
        return replace(
            sample,
            written_bytes=setup_bytes + sum(map(self._costs.written_bytes, done)) // len(done),
            series={"pass_ends": tuple(round(end, _DIGITS) for end in first.pass_ends)} if is_probe else {},
            resolution=stream_resolution(first.timed_passes, first.span_seconds) if request.stream else 0.0,
            seconds=seconds,
            cpu_seconds=sum(reply.timing.cpu_seconds for reply in timed),
            moved_bytes=self._costs.work(replace(request, repeats=first.timed_passes)),
            ranks=tuple(reply.timing for reply in timed),
            blocked_seconds=blocked,
            notes=self.notes([dict(reply.notes) for reply in timed]),
        )

    def _call(self, request: Request, expected_seconds: float) -> Sequence[Message]:
        unmeasured_bytes = self.setup_bytes(request) + (0 if expected_seconds else self._costs.work(request))
        hang = hang_seconds() + _HANG_RATIO * expected_seconds + unmeasured_bytes / _SLOWEST_BYTES_PER_SECOND
        try:
            return self._pool.call(self.command(request), hang)
        except WorkerFailed as failure:
            return [Failed(error=str(failure))]

    def _recover(self, request: Request, error: str) -> None:
        needed = self._costs.workload.footprint_bytes(request.size_bytes)
        for folder in self._context.folders:
            if os.strerror(errno.ENOSPC) in error or shutil.disk_usage(folder).free < min(needed, MIB):
                raise NvmebenchError(
                    f"The disk behind {folder.parent} is full, and no speed was taken from the failed write "
                    f"({error}). Each rank needs {format_size(needed)}: free some space, or lower --io-size."
                )
        if self._pool.size == 1:
            self._pool.stop()  # After a failure, a new process is the surest start.
        elif not self._pool.running:
            raise NvmebenchError(f"{error} The run ends on all ranks.")
        self.last_request = None
