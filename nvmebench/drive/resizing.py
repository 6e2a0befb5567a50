"""How to take samples after a drop, when the drive may be under a limit that grants credit in every pause."""

from dataclasses import replace

from nvmebench.drive.best import DriveLimit
from nvmebench.drive.drops import CREDIT_STAGE, Drop, at_job_size, spares_reads
from nvmebench.drive.messages import BATCH_SECONDS
from nvmebench.drive.plan import TransferCosts
from nvmebench.drive.sizing import STREAMS, stream_size
from nvmebench.drive.sustained import round_requests
from nvmebench.search.samples import SampleSize, Stream
from nvmebench.search.session import Session

# In a pass that lasts this long, the credit that a limit grants between two samples hardly counts.
_CREDIT_PROOF_SECONDS = 18 * BATCH_SECONDS
# From this length on, credit cannot be told from noise, and a stream takes only one pass more than a plain sample.
_UNPROBED_SECONDS = 5 * BATCH_SECONDS
# So many passes without a pause even out a limit's batches. Samples with pauses may be faster by this ratio.
_UNPAUSED_PASSES, _PAUSED_RATIO = 8, 1.05


def _may_earn_credit(drop: Drop, session: Session, costs: TransferCosts, size: SampleSize, pass_seconds: float) -> bool:
    """Whether passes without a pause are slower than those of the drop, or than one after a rest, or a probe failed."""
    stream = replace(STREAMS[-1], seconds=max(STREAMS[-1].seconds, _UNPAUSED_PASSES * pass_seconds))
    streams = stream_size(stream, size.size_bytes, costs, DriveLimit(), {drop.op: drop.bytes_per_second_after})
    probes = round_requests(session, replace(size, repeats=streams.repeats, stream=stream), drop.key, CREDIT_STAGE, 0)
    probe = next(request for request in probes if request.op == drop.op)
    unpaused = session.take(probe)
    rested = session.take(replace(probe, repeats=1, stream=Stream(0.0, rest_seconds=BATCH_SECONDS)))
    if unpaused.error or rested.error:
        return True
    seconds = rested.moved_bytes / unpaused.bytes_per_second
    # A rest's credit saves up to a batch's time, or nearly all of a shorter pass. Half of that is taken as proof.
    return seconds > min(_PAUSED_RATIO * pass_seconds, rested.seconds + min(BATCH_SECONDS, seconds) / 2)


def size_after(drop: Drop, session: Session, costs: TransferCosts, size: SampleSize) -> SampleSize:
    """The drive may now be under a limit. Samples become streams, unless it is known that credit does not count.

    Huge pages were chosen for their gain in reads, so that choice stands only if reads have not slowed.
    """
    keeps_huge_pages = size.huge_pages and spares_reads(drop, session.samples)
    after, speed = replace(size, drops=size.drops + 1, huge_pages=keeps_huge_pages), drop.bytes_per_second_after
    if size.stream:
        return after
    pass_seconds = costs.workload.pass_bytes(drop.op, size.size_bytes) * costs.ranks / speed
    if pass_seconds >= _CREDIT_PROOF_SECONDS or (
        pass_seconds < _UNPROBED_SECONDS and not _may_earn_credit(drop, session, costs, size, pass_seconds)
    ):
        return replace(after, repeats={})
    # Reads may show a drop first, although writes have fallen further.
    latest = {one.request.op: one.bytes_per_second for one in at_job_size(session.samples, drop.key)}
    write_speed = min(speed, latest.get("write", speed)) if drop.op == "read" else speed
    streams = stream_size(STREAMS[-1], size.size_bytes, costs, DriveLimit(), {"write": write_speed})
    return replace(after, repeats=streams.repeats, stream=streams.stream)
