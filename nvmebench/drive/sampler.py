"""Taking a sample for real, by sending a command to every rank."""

import errno
import os
import shutil
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from nvmebench.aio_setting import Setting
from nvmebench.drive import huge_pages, sustained
from nvmebench.drive.gds_mode import DIRECT
from nvmebench.drive.messages import BATCH_SECONDS, AioOptions, Failed, Measure, Timed
from nvmebench.drive.plan import AioPlan, TransferCosts
from nvmebench.drive.planning import slots_per_rank
from nvmebench.drive.workers.context import Needs, RunContext, open_context
from nvmebench.drive.workers.messages import Message, expect
from nvmebench.drive.workers.pool import OutOfTime, WorkerFailed, hang_seconds
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.host.launchers import is_launched
from nvmebench.measurements import Notes, Series
from nvmebench.runs.active import ActiveRun
from nvmebench.search.budget import Budget, BudgetSpent
from nvmebench.search.samples import Request, Sample
from nvmebench.search.session import Sampler, Session
from nvmebench.units import MIB, format_duration, format_size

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
    timing = replace(
        own,
        seconds=own.seconds * share,
        cpu_seconds=own.cpu_seconds * share,
        device_read_bytes=own.device_read_bytes and int(own.device_read_bytes * share),
        device_written_bytes=own.device_written_bytes and int(own.device_written_bytes * share),
    )
    return reply.model_copy(update={"timing": timing, "span_seconds": reply.span_seconds * share})


def _notes(replies: Sequence[Timed]) -> Notes:
    """One rank in a fallback mode makes the whole sample a fallback, and the same holds for huge pages."""
    modes = [reply.gds_mode for reply in replies if reply.gds_mode]
    mode, evidence = min(modes, key=lambda found: found[0] == DIRECT) if modes else (None, None)
    huge_bytes = [reply.timing.huge_bytes for reply in replies if reply.timing.huge_bytes is not None]
    return Notes(gds_mode=mode, gds_evidence=evidence, huge_bytes=min(huge_bytes, default=None))


def claim_drives(
    run: ActiveRun[Any, Any],
    directories: Sequence[Path],
    ranks: int | None,
    needs: Needs,
    *,
    allow_busy: bool,
    dry_run: bool = False,
) -> RunContext | None:
    """Check and hold the drives until the run is published. Under a launcher, ranks other than 0 get None."""
    if run.resumed:
        directories, ranks = (
            directories or [Path(path) for path in run.resumed.plan.directories],
            run.resumed.plan.ranks,
        )
    # Until all ranks have started, one on another node may be compiling.
    run.deadline.is_paused = lambda: is_launched(srun=needs.srun)
    opening = open_context(directories, ranks, needs, run.observer, allow_busy=allow_busy, dry_run=dry_run)
    if context := run.resources.enter_context(opening):
        run.locate(context.places, context.launcher)
    return context


class TransferSampler(Sampler):
    """A failure costs one sample. Only a rank that dies or hangs among several ends the run."""

    def __init__(
        self,
        context: RunContext,
        costs: TransferCosts,
        service: str,
        options: Message,
        command_for: Callable[[Request], Message],
    ) -> None:
        """Every rank loads `service`, given as `module:Class`, with `options`."""
        self._context, self._pool, self._costs = context, context.pool, costs
        self._service, self._options, self._command_for = service, options, command_for
        self._worker = ""
        # The last request, if it succeeded: its files are in place.
        self._last_request: Request | None = None
        self._clock = time.monotonic()

    def session_in(self, run: ActiveRun[Any, Any]) -> Session:
        """Start the workers, which counts as the run's start-up and is charged to no sample."""
        pool, deadline = self._pool, run.deadline
        pool.deadline = deadline.for_drawing
        deadline.is_paused = lambda: pool.in_cluster or pool.is_compiling or pool.compile_seconds > 0
        pool.start()
        # These take a second to import, which is free while the workers import torch.
        for module in ("nvmebench.runs.report", "scipy.special"):
            if time.monotonic() + deadline.ending_seconds < pool.deadline:
                import_module(module)
        try:
            self.wait_until_ready()
        except OutOfTime:
            budget = format_duration(run.so_far.plan.time_budget_seconds or 0)
            raise InputError(
                f"The time budget of {budget} would not even let DeepSpeed start here. Raise --time-budget."
            ) from None
        session = run.session(self, self._costs, pool.compile_seconds)
        run.store_places([replace(place, numa_node=pool.numa_nodes.get(place.rank)) for place in self._context.places])
        return session

    def wait_until_ready(self) -> None:
        self._pool.load(self._service, self._options)
        self._worker, self._last_request = uuid.uuid4().hex[:8], None
        self._clock = time.monotonic()

    def setup_bytes(self, request: Request) -> int:
        return self._costs.setup_bytes_after(self._last_request, request)

    def sample(self, request: Request, expected_seconds: float, left: Budget) -> Sample:
        began, setup_bytes = self._clock, self.setup_bytes(request)
        written = setup_bytes + self._costs.written_bytes(request)
        self._pool.deadline = began + left.seconds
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
        self._last_request = request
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
            series=Series(pass_ends=tuple(round(end, _DIGITS) for end in first.pass_ends if is_probe)),
            resolution=stream_resolution(first.timed_passes, first.span_seconds) if request.stream else 0.0,
            seconds=seconds,
            cpu_seconds=sum(reply.timing.cpu_seconds for reply in timed),
            moved_bytes=self._costs.work(replace(request, repeats=first.timed_passes)),
            ranks=tuple(reply.timing for reply in timed),
            blocked_seconds=blocked,
            notes=_notes(timed),
        )

    def _call(self, request: Request, expected_seconds: float) -> Sequence[Message]:
        unmeasured_bytes = self.setup_bytes(request) + (0 if expected_seconds else self._costs.work(request))
        hang = hang_seconds() + _HANG_RATIO * expected_seconds + unmeasured_bytes / _SLOWEST_BYTES_PER_SECOND
        try:
            return self._pool.call(self._command_for(request), hang)
        except WorkerFailed as failure:
            return [Failed(error=str(failure))]

    def _recover(self, request: Request, error: str) -> None:
        needed = self._costs.workload.footprint_bytes(request.size_bytes) * request.file_sets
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
        self._last_request = None


def aio_sampler(
    context: RunContext,
    plan: AioPlan,
    service: str = "nvmebench.drive.child.service:AioService",
    *,
    ordinary_pages: bool = False,
    unbroken_stage: str = sustained.STAGE,
    streams_alone: Callable[[Request], bool] = lambda request: False,
) -> TransferSampler:
    """Times the plan's workload, with the setting that a request's key spells."""
    options = AioOptions(
        workload=plan.workload,
        # Half of the free slots: a training job on this machine draws on the same ones.
        pool_slots=slots_per_rank(context.places) // 2,
        gds=plan.engine == "gds",
        job_paths=plan.job_paths,
        ordinary_pages=ordinary_pages,
        padding_bytes=plan.limits.padding_bytes,
    )

    def command_for(request: Request) -> Measure:
        return Measure(
            setting=Setting.from_key(request.key),
            op=request.op,
            size_bytes=request.size_bytes,
            repeats=request.repeats,
            file_sets=request.file_sets,
            checks_later=request.stage == unbroken_stage,
            process=request.process,
            huge_pages=request.huge_pages,
            new_buffer=request.stage in huge_pages.STAGES,
            on_freed_pages=request.stage == huge_pages.JUST_FREED_STAGE and not request.huge_pages,
            stream=request.stream,
            streams_alone=streams_alone(request),
        )

    return TransferSampler(context, TransferCosts(plan.workload, plan.ranks), service, options, command_for)
