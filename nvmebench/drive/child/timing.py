"""Timing a transfer on all ranks at once."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from nvmebench.drive.messages import BATCH_SECONDS, Elapsed, Failed, Span, Timed
from nvmebench.drive.workers.child.group import Group
from nvmebench.drive.workers.messages import Message, Nothing, expect
from nvmebench.host.activity import read_counters
from nvmebench.measurements import RankSample
from nvmebench.search.samples import Stream

T = TypeVar("T")
_CLOCK = Path("/proc/sys/kernel/random/boot_id").read_text()


class DataError(RuntimeError):
    """A transfer reported success, but the bytes are not there."""


class StepFailed(Exception):
    """Raised on every rank when a step has failed on any."""

    def __init__(self, failure: Failed) -> None:
        super().__init__(failure.error)
        self.failure = failure


def describe_failure(error: Exception, prefix: str = "") -> Failed:
    return Failed(error=prefix + (str(error) or type(error).__name__), wrong_data=isinstance(error, DataError))


def _longest_span(spans: Sequence[Span]) -> float:
    by_clock = ([span for span in spans if span.clock == clock] for clock in {span.clock for span in spans})
    return max((max(one.end for one in same) - min(one.start for one in same) for same in by_clock), default=0.0)


class TimedSteps:
    """Runs steps behind barriers, and adds up the timed ones with what the drive's counters saw during them.

    An action that is timed returns its own wall and CPU seconds.
    """

    def __init__(self, group: Group, device: str) -> None:
        self._group, self._device = group, device
        self.count = self._lead_in_passes = 0
        self._total = RankSample(0.0, 0.0)
        self._span_seconds = 0.0
        self._pass_ends: list[float] = []

    def reply(
        self,
        *,
        blocked_seconds: float | None = None,
        huge_bytes: int | None = None,
        gds_mode: tuple[str, str] | None = None,
    ) -> Timed:
        return Timed(
            timing=replace(self._total, huge_bytes=huge_bytes),
            span_seconds=max(self._span_seconds, self._total.seconds),
            timed_passes=self.count,
            lead_in_passes=self._lead_in_passes,
            pass_ends=tuple(self._pass_ends),
            blocked_seconds=blocked_seconds,
            gds_mode=gds_mode,
        )

    def _barrier(self, outcome: Message) -> None:
        failures = [message for message in self._group.gather(outcome) if isinstance(message, Failed)]
        worst = self._group.broadcast(max(failures, key=lambda failure: failure.wrong_data) if failures else Nothing())
        if isinstance(worst, Failed):
            raise StepFailed(worst)

    def untimed(self, action: Callable[[], T]) -> T:
        try:
            result = action()
        except StepFailed as error:  # Of steps that this rank took alone.
            self._barrier(error.failure)
            raise
        except (OSError, RuntimeError) as error:
            self._barrier(describe_failure(error, f"Rank {self._group.rank}: " if self._group.size > 1 else ""))
            raise
        self._barrier(Nothing())
        return result

    @contextmanager
    def _counting(self) -> Iterator[None]:
        """No rank does I/O while another still has to read the counters."""
        before = self.untimed(lambda: read_counters(self._device))
        yield
        after = self.untimed(lambda: read_counters(self._device))
        if before and after:
            self._total = replace(
                self._total,
                device_read_bytes=(self._total.device_read_bytes or 0) + after.read_bytes - before.read_bytes,
                device_written_bytes=(self._total.device_written_bytes or 0)
                + after.written_bytes
                - before.written_bytes,
            )

    def _pass(self, action: Callable[[], tuple[float, float]]) -> Span:
        (seconds, cpu_seconds), end = self.untimed(lambda: (action(), time.perf_counter()))
        total = self._total
        self._total = replace(total, seconds=total.seconds + seconds, cpu_seconds=total.cpu_seconds + cpu_seconds)
        self.count += 1
        return Span(clock=_CLOCK, start=end - seconds, end=end)

    def timed(self, action: Callable[[], tuple[float, float]]) -> None:
        """With more ranks than cores they do not all run at once, so the longest rank's time would be too short."""
        with self._counting():
            span = self._pass(action)
        if self._group.size > 1:
            self._span_seconds += _longest_span([expect(Span, one) for one in self._group.gather(span)])

    def _elapsed(self, start: float) -> float:
        return expect(Elapsed, self._group.broadcast(Elapsed(seconds=time.perf_counter() - start))).seconds

    def _repeat(self, one_pass: Callable[[], object], seconds: float, most: int, *, aligned: bool) -> list[float]:
        """When each pass ended. `aligned` goes on until a pass has had to wait for a limit's next batch."""
        start, ends = time.perf_counter(), [0.0]
        while len(ends) <= most:
            one_pass()
            ends.append(self._elapsed(start))
            has_waited = ends[-1] - ends[-2] >= ends[-1] / (len(ends) - 1)
            if ends[-1] >= seconds + (BATCH_SECONDS if aligned and not has_waited else 0):
                break
        return ends[1:]

    def streamed(self, action: Callable[[], tuple[float, float]], stream: Stream, max_passes: int) -> None:
        """Passes without a pause. The clock runs on between them, since a limited drive earns credit meanwhile.

        The timed part begins and ends just after a wait. Otherwise it could hold one wait more or fewer than batches.
        """
        self.untimed(lambda: time.sleep(stream.rest_seconds))
        if aligned := bool(stream.lead_in_seconds):
            most = stream.max_lead_in(max_passes)
            lead_in = self._repeat(lambda: self.untimed(action), stream.lead_in_seconds, most, aligned=True)
            self._lead_in_passes = len(lead_in)
        with self._counting():
            most = max(1, max_passes - self._lead_in_passes)
            self._pass_ends = self._repeat(lambda: self._pass(action), stream.seconds, most, aligned=aligned)
            self._span_seconds = self._pass_ends[-1]
