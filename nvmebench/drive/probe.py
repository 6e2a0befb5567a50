"""What one probe shows of a drive's burst credit.

A limited drive earns credit while it is idle, and spends it at full speed. A probe rests, then makes small passes
without a pause: with credit, the first ones get well ahead of the pace at which the rest follow.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import linear_regression, median, median_low

from nvmebench.aio_setting import Setting
from nvmebench.search.samples import Request, Sample

# The fewest passes that show anything.
MIN_PASSES = 4
# The share of a probe in which credit is looked for. The rest gives the steady pace.
_START_SHARE = 0.35
# Credit shows as a lead of so many seconds, gained at so many times the steady speed. A busy machine also gives
# weak leads, so those count only if what follows is regular.
_WEAK_LEAD, _STRONG_LEAD = (0.05, 1.2), (0.06, 2.5)
# A limit keeps every later pass within a batch or so of a straight line, and a smooth one within a share of the lead.
_MAX_WOBBLE_SECONDS, _SMOOTH_SHARE = 0.075, 0.25
# A pass that is this much longer than most has waited. A limit's waits end at even intervals, give or take a pass.
_WAIT_SECONDS, _MIN_WAITS, _JITTER_SECONDS = 0.02, 3, 0.01
# A pass that takes this much longer than most, and twice as long, has lost as much time as credit would gain.
_STALL_SECONDS = _WEAK_LEAD[0]
# Slowing down by this ratio is worth a longer probe. One that writes costs wear, so it takes a stronger sign.
_SLOWING_RATIOS = {"read": 1.3, "write": 1.7}


@dataclass(frozen=True, kw_only=True)
class Probe:
    request: Request
    seconds: float
    passes_per_second: float
    bytes_per_second: float
    # How long it ran on credit, and how far ahead that put it; 0 if it had none.
    burst_seconds: float
    credit_seconds: float
    # It may be too short to show credit, but it waited or slowed down, or its first pass took all of its time.
    is_suspect: bool
    # It shows no credit, but it stalled, which may have hidden some.
    is_unclear: bool

    @property
    def setting(self) -> Setting:
        return Setting.from_key(self.request.key)


def _are_even(wait_ends: Sequence[float], pass_seconds: float) -> bool:
    intervals = [later - earlier for earlier, later in pairwise(wait_ends)]
    return len(wait_ends) >= _MIN_WAITS and max(intervals) - min(intervals) <= _JITTER_SECONDS + 2 * pass_seconds


def read_probe(sample: Sample) -> Probe:
    ends = sample.series.pass_ends
    times = [end - start for start, end in pairwise([0.0, *ends])]
    early = sum(end <= _START_SHARE * ends[-1] for end in ends)

    # Linux lets requests through in batches, so a line through all the ends is truer than the first and the last.
    steady = ends[max(0, min(early, len(ends) - MIN_PASSES)) :]
    pace, start = linear_regression(range(len(steady)), steady) if len(steady) > 1 else (0, 0)
    pace = pace if pace > 0 else sample.seconds / len(ends)
    wobble = max(abs(end - start - number * pace) for number, end in enumerate(steady))

    leads = [number * pace - end for number, end in enumerate(ends[: max(1, early)], 1)]
    lead = max(leads)
    # Every batch comes near the same lead, so the first that does marks the end of the credit.
    at, lead_there = next((end, own) for end, own in zip(ends, leads, strict=False) if own >= lead - pace)

    def leads_by(seconds: float, ratio: float) -> bool:
        return lead >= seconds and lead_there + at >= ratio * at

    typical = median(times)
    wait_ends = [end for end, time in zip(ends, times, strict=True) if time - typical >= _WAIT_SECONDS]
    is_regular = wobble <= _SMOOTH_SHARE * lead or _are_even(wait_ends, typical)
    has_credit = wobble <= _MAX_WOBBLE_SECONDS and (leads_by(*_STRONG_LEAD) or (is_regular and leads_by(*_WEAK_LEAD)))
    has_stalled = max(times) - median_low(times) >= max(_STALL_SECONDS, median_low(times))
    quarter = max(1, len(times) // 4)
    has_slowed = median(times[-quarter:]) >= _SLOWING_RATIOS[sample.request.op] * median(times[:quarter])
    return Probe(
        request=sample.request,
        seconds=sample.seconds,
        passes_per_second=1 / pace,
        bytes_per_second=sample.moved_bytes / len(ends) / pace,
        burst_seconds=at if has_credit else 0.0,
        credit_seconds=lead if has_credit else 0.0,
        is_suspect=bool(wait_ends) or has_slowed or len(ends) == 1,
        is_unclear=not has_credit and has_stalled,
    )
