"""Sizing samples for a drive with burst credit: each is a stream that spends the credit before it is timed."""

import math
from collections.abc import Mapping

from nvmebench.drive.drive_limit import MAX_READ_PASSES, steady_speeds
from nvmebench.drive.sizing import Sizing, round_transfer_size
from nvmebench.drive.transfers.plan import Limits, TransferCosts
from nvmebench.runs.best import DriveLimit
from nvmebench.search.budget import Budget
from nvmebench.search.samples import SEARCH_STAGES, SampleSize, Stream
from nvmebench.search.session import Session

# Linux hands out credit every tenth of a second. Lengths end between two of those, and even the shortest holds four.
_STREAMS = (Stream(0.95, 0.25), Stream(0.65, 0.15), Stream(0.45, 0.15), Stream(0.35, 0.15))
# The lead-in lasts at least this many times as long as the probes ran on credit.
_LEAD_IN_RATIO = 2
# The longest stream needs budgets that pay for a short race and a confirmation. Below that, true speeds come before
# the search: any other is taken as soon as the fewest pairs fit, with some to spare.
_TRIALS, _MIN_TRIALS = 32, 13
# A stream is counted in whole passes, so they are short; longer only to come nearer to a job's real sizes.
_PASS_SECONDS, _JOB_PASS_SECONDS = 0.03, 0.25
# Writes stop at this many times the bytes that the probes lead to expect, beside the credit.
_WRITE_MARGIN = 1.15


def stream_size(
    stream: Stream, size_bytes: int, costs: TransferCosts, limit: DriveLimit, speeds: Mapping[str, float]
) -> SampleSize:
    """With a lead-in that spends the credit, and enough passes to last at these speeds."""
    stream = Stream(stream.seconds, max(stream.lead_in_seconds, _LEAD_IN_RATIO * limit.burst_seconds))
    pass_bytes = max(1, costs.workload.pass_bytes("write", size_bytes)) * costs.ranks
    seconds = _WRITE_MARGIN * stream.total_seconds + limit.credit_seconds
    passes = seconds * speeds.get("write", max(speeds.values())) / pass_bytes
    return SampleSize(size_bytes, {"read": MAX_READ_PASSES, "write": math.ceil(passes) + 1}, stream)


def size_streams(
    session: Session, costs: TransferCosts, limits: Limits, limit: DriveLimit, *, reference: str, share: float
) -> Sizing:
    speeds, probe_bytes = steady_speeds(session.samples)
    fastest, workload = max(speeds.values()), costs.workload
    each = fastest / costs.ranks
    size_bytes = max(probe_bytes, round_transfer_size(each * _PASS_SECONDS))
    if workload.real_size_bytes:
        size_bytes = max(size_bytes, min(workload.real_size_bytes, round_transfer_size(each * _JOB_PASS_SECONDS)))
    size_bytes = limits.io_bytes or min(size_bytes, round_transfer_size(limits.largest_bytes))

    sizes = [stream_size(stream, size_bytes, costs, limit, speeds) for stream in _STREAMS]
    needed = int(_TRIALS * session.costs.of_trial(sizes[-1]).written_bytes / share)
    session.budget = Budget(session.budget.seconds, limits.write_budget(costs.ranks, needed_bytes=needed))
    spare = session.left_after("calibrate").scaled(share)
    trials = [session.costs.of_trial(size).times_in(spare) for size in sizes]
    choices = [(_TRIALS, 0), *((_MIN_TRIALS, number) for number in range(1, len(sizes)))]
    size = next((sizes[number] for needed, number in choices if trials[number] >= needed), sizes[-1])
    size = size.unless_recorded(session.taken(*SEARCH_STAGES))
    return Sizing(size, size.unless_recorded(session.taken("confirm")), speeds.get("read", fastest), reference)
