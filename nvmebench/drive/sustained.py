"""The stream that ends a sweep: the chosen setting reads and writes the working set in turn, with no rest."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from nvmebench.aio_setting import Setting
from nvmebench.drive.drops import READ_BACK_STAGE, Drop, at_job_size, find_drop, may_be_dropping, since_last_fall
from nvmebench.drive.plan import TransferCosts
from nvmebench.search.budget import NOTHING, Budget
from nvmebench.search.samples import Request, Sample, SampleSize, in_stages
from nvmebench.search.session import Session

STAGE = "sustain"
# A round is one sample of each direction. The fewest give a speed; a stream tries for the second number, and its
# samples grow so that it needs no more than the third.
_FEWEST_ROUNDS, MIN_ROUNDS, _MAX_ROUNDS = 3, 6, 200
# The samples are cut into windows. The speed is steady when the last few windows lie within a ratio.
_WINDOWS, _STEADY_WINDOWS, _STEADY_RATIO = 8, 3, 1.05
# Write caches last for up to a minute of writes, which is two of a stream, so an earlier plateau proves nothing.
# The clouds grant half an hour of credit.
CACHE_SECONDS, CREDIT_SECONDS = 120, 40 * 60
# Time for this many rounds is left unused, since the drive may be slowing down.
_SPARE_ROUNDS = 3


def streamed_bytes(samples: Sequence[Sample]) -> int:
    """What was written, lead-ins included; or what was read, if nothing was."""
    writes = [sample for sample in samples if sample.request.op == "write"]
    if not writes:
        return sum(sample.moved_bytes for sample in samples)
    # The first sample of a worker is also charged for the files.
    own = writes[1:] if writes[0].request.stream and writes[1:] else []
    return sum(sample.written_bytes for sample in own) + sum(s.moved_bytes for s in writes[: len(writes) - len(own)])


def windows(samples: Sequence[Sample]) -> dict[str, list[tuple[int, float]]]:
    """For each op, the bytes and the seconds of a few stretches of about equal length."""
    by_op, found = defaultdict(list), {}
    for sample in samples:
        by_op[sample.request.op].append(sample)
    for op, own in by_op.items():
        count = min(_WINDOWS, len(own))
        parts = (own[len(own) * number // count : len(own) * (number + 1) // count] for number in range(count))
        found[op] = [(sum(s.moved_bytes for s in part), sum(s.seconds for s in part)) for part in parts]
    return found


def is_steady(samples: Sequence[Sample], seconds: float) -> bool:
    last = [[moved / took for moved, took in own[-_STEADY_WINDOWS:]] for own in windows(samples).values()]
    is_long = len(samples) >= _WINDOWS and sum(sample.spent_seconds for sample in samples) >= seconds
    return is_long and all(max(speeds) <= min(speeds) * _STEADY_RATIO for speeds in last)


def _unbroken_parts(samples: Sequence[Sample], key: str) -> list[list[Sample]]:
    """A new worker means that the drive has had a rest."""
    own = (sample for sample in in_stages(samples, STAGE) if sample.request.key == key and not sample.error)
    return [list(part) for _, part in groupby(own, lambda sample: sample.worker)]


def _rounds(samples: Sequence[Sample]) -> int:
    ops = [sample.request.op for sample in samples]
    return min(map(ops.count, set(ops)), default=0)


def lasting_samples(samples: Sequence[Sample], key: str) -> list[Sample]:
    """Those that the lasting speeds come from: the longest part of the stream since the speed last fell.

    If the run ended too soon after a fall for that, they are all of this setting's samples since.
    """
    recent = since_last_fall(samples, key)
    longest = max(_unbroken_parts(recent, key), key=len, default=[])
    if _rounds(longest) >= _FEWEST_ROUNDS:
        return longest
    has_fallen = find_drop(samples, key) or (longest and len(recent) < len(samples))
    return at_job_size(recent, key) if has_fallen else []


def round_requests(session: Session, size: SampleSize, key: str, stage: str, number: int) -> list[Request]:
    """cuFile is set up once in a process, so all rounds of a setting with GDS share one of their own."""
    process = "stream" if Setting.from_key(key).use_gds else None
    return [replace(size.request(stage, key, op, number), process=process) for op in session.weights]


def read_back_requests(session: Session, costs: TransferCosts, size: SampleSize, key: str) -> list[Request]:
    """Later rounds check a round's writes, so the last ones need a read of their own."""
    is_checked = size.stream or size.file_sets == 1 or not costs.workload.reads_cover_writes(size.size_bytes)
    if is_checked or "write" not in session.weights:
        return []
    return round_requests(session, replace(size, repeats={"read": size.file_sets}), key, READ_BACK_STAGE, 0)[-1:]


@dataclass(frozen=True)
class Length:
    """How long a stream is to be, over all ranks."""

    stream_bytes: int
    # Whether a default budget grows to pay for those.
    is_promised: bool
    # It also goes on until the whole run has written this much.
    run_bytes: int
    # If given, it goes on for this long at least, and until the speed is steady.
    steady_seconds: float | None


def _with_few_rounds(session: Session, costs: TransferCosts, size: SampleSize, wanted_bytes: float) -> SampleSize:
    """Both directions get the same number of passes, and so the job's proportions."""
    if size.stream:
        return size
    op = costs.workload.streamed_op
    one_pass = replace(size, repeats={})
    affordable = session.costs.of_trial(one_pass).times_in(session.left)
    passes = min(affordable, wanted_bytes / costs.work(one_pass.request(STAGE, "", op))) / _MAX_ROUNDS
    passes = max(size.repeats.get(op, 1), passes)
    # A round must leave the files of the round before for its reads to check.
    passes = min(passes, size.file_sets // 2) if size.file_sets > 1 else passes
    return replace(size, repeats=dict.fromkeys(session.weights, int(passes)))


def sustain(
    session: Session,
    costs: TransferCosts,
    key: str,
    size: SampleSize,
    length: Length,
    make_room: Callable[[Budget], object],
) -> Drop | None:
    """Until the stream has its length, a budget ends, or the speed drops. `make_room` raises a default budget."""
    more_bytes = length.run_bytes - session.spent.written_bytes if "write" in session.weights else 0
    wanted = max(length.stream_bytes, more_bytes)
    size = _with_few_rounds(session, costs, size, math.inf if length.steady_seconds else wanted)
    size = size.unless_recorded(session.taken(STAGE))
    read_back = read_back_requests(session, costs, size, key)
    number = first = max((sample.request.round + 1 for sample in session.taken(STAGE)), default=0)
    while key not in session.failed and not ((drop := find_drop(session.samples, key)) and drop.is_sure):
        taken = next(reversed(_unbroken_parts(session.samples, key)), [])
        requests, each = round_requests(session, size, key, STAGE, number), session.costs.of_trial(size, key)
        is_short = streamed_bytes(taken) < length.stream_bytes
        recent = _unbroken_parts(since_last_fall(session.samples, key), key)
        is_owed = drop or _rounds(recent[-1] if recent else []) < MIN_ROUNDS or may_be_dropping(session.samples, key)
        is_unsettled = length.steady_seconds and not is_steady(taken, length.steady_seconds)
        has_room = each.written_bytes and session.spent.written_bytes + each.written_bytes <= length.run_bytes
        keep = sum(map(session.costs.of_request, read_back), NOTHING) + Budget(_SPARE_ROUNDS * each.seconds, 0)
        if is_owed or (is_short and length.is_promised):
            make_room(each + keep)
        if not (is_owed or is_short or is_unsettled or has_room) or not session.affords(requests, keep):
            break
        if number == first:
            rounds = min(wanted / costs.work(requests[0]), each.times_in(session.left))
            is_open = size.stream or length.steady_seconds
            session.begin("Measuring the speed that lasts", 0 if is_open else math.ceil(rounds) * len(requests))
        session.take_all(requests)
        number += 1
    session.end()
    return find_drop(session.samples, key)
