"""Writing with the chosen setting until the speed is steady."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median

from nvmebench.drive.sizing import round_transfer_size
from nvmebench.findings import Finding
from nvmebench.search.budget import Budget
from nvmebench.search.samples import Sample, SampleSize, in_stages
from nvmebench.search.session import Session
from nvmebench.units import GIB, format_size, format_speed

STAGE = "sustain"
# The samples are cut into windows. The speed is steady when the last few windows lie within a ratio.
_WINDOWS, _STEADY_WINDOWS, _STEADY_RATIO = 10, 3, 1.05
# Write caches last for tens of seconds, so an earlier plateau proves nothing.
_MIN_SECONDS = 60
# Passes are as large as can be while the write budget still pays for this many.
_MIN_SAMPLES, _MAX_PASS_BYTES = 40, GIB
# Time for this many samples is left unused, since the drive may be slowing down.
_SPARE_SAMPLES = 3
_MAX_SHOWN_TOTAL = 1000
# Below this share of the confirmed speed, the sustained one gets a warning.
_WARNING_SHARE = 0.8


def window_speeds(samples: Sequence[Sample]) -> list[float]:
    width = max(1, len(samples) // _WINDOWS)
    ends = range(len(samples), width - 1, -width)
    return [median(sample.bytes_per_second for sample in samples[end - width : end]) for end in ends][::-1]


def is_steady(samples: Sequence[Sample]) -> bool:
    last = window_speeds(samples)[-_STEADY_WINDOWS:]
    long_enough = len(samples) >= _WINDOWS and sum(sample.seconds for sample in samples) >= _MIN_SECONDS
    return long_enough and max(last) <= min(last) * _STEADY_RATIO


def sustain(session: Session, key: str, size: SampleSize, ranks: int, largest_bytes: int) -> None:
    """Keep writing (or reading, if that is all the workload does) until steady, or until a budget ends."""
    taken = [sample for sample in session.taken(STAGE) if sample.request.key == key and not sample.error]
    room = min(_MAX_PASS_BYTES, largest_bytes, session.left.written_bytes / ranks / _MIN_SAMPLES)
    if not size.stream:
        size = replace(size, size_bytes=max(size.size_bytes, round_transfer_size(room)), repeats={})
    size = size.unless_recorded(taken)
    if key in session.failed:
        return
    op = next(iter(session.weights))
    each = session.costs.of_request(size.request(STAGE, key, op))
    session.begin("Sustained run", int(min(_MAX_SHOWN_TOTAL, each.times_in(session.left))))
    while not is_steady(taken):
        request = size.request(STAGE, key, op, len(taken))
        if not session.affords([request], Budget(_SPARE_SAMPLES * session.costs.of_request(request).seconds, 0)):
            return
        taken.append(session.take(request))
        if taken[-1].error:
            return


def read_sustained(
    samples: Sequence[Sample], key: str, before: Mapping[str, float | None]
) -> tuple[float | None, list[Finding]]:
    """The speed at the end. `before` has each op's speed in short samples."""
    taken = [sample for sample in in_stages(samples, STAGE) if sample.request.key == key and not sample.error]
    if not taken:
        return None, []
    speed, moved = window_speeds(taken)[-1], format_size(sum(sample.moved_bytes for sample in taken))
    if not is_steady(taken):
        seen = f"After {moved} the sustained run had not settled; it was at {format_speed(speed)}."
        return speed, [
            Finding("warning", "sustained", seen, "Raise the budgets to follow it further.", code="sustained-unsettled")
        ]
    if speed < _WARNING_SHARE * (before.get(taken[0].request.op) or 0):
        seen = f"Over {moved} the speed settled at {format_speed(speed)}, well below that of short bursts."
        return speed, [
            Finding("warning", "sustained", seen, "Expect the sustained speed in training.", code="sustained-slower")
        ]
    return speed, []
