"""Recognising a drive that is limited as cloud volumes are, and finding out what limits it.

Such a drive earns credit while it is idle, and spends it at full speed. A probe rests, then makes small passes without
a pause: with credit, the first ones get well ahead of the pace at which the rest follow.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from statistics import linear_regression, median

from nvmebench.aio_setting import Setting
from nvmebench.drive.best import DriveLimit
from nvmebench.drive.plan import TransferCosts
from nvmebench.findings import Finding
from nvmebench.search.samples import Request, Sample, Stream, in_stages
from nvmebench.search.session import Session
from nvmebench.units import KIB, MIB, format_size, format_speed
from nvmebench.workload import Workload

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
    # It may be too short to show credit, but it waited or slowed down.
    is_suspect: bool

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
    quarter = max(1, len(times) // 4)
    has_slowed = median(times[-quarter:]) >= _SLOWING_RATIOS[sample.request.op] * median(times[:quarter])
    return Probe(
        request=sample.request,
        seconds=sample.seconds,
        passes_per_second=1 / pace,
        bytes_per_second=sample.moved_bytes / len(ends) / pace,
        burst_seconds=at if has_credit else 0.0,
        credit_seconds=lead if has_credit else 0.0,
        is_suspect=bool(wait_ends) or has_slowed,
    )


PROBE_BYTES = 4 * MIB
# No drive splits a request of the first size. The second stands for large blocks.
_SMALL_BLOCK, _LARGE_BLOCK = 128 * KIB, MIB
# Linux and QEMU grant a tenth of a second of credit. A short probe raises a suspicion, and two long ones settle it.
_SHORT, _LONG = Stream(0.15, rest_seconds=0.1), Stream(0.75, rest_seconds=0.1)
# It takes one more if they found less credit than this.
_LONG_PROBES, _CLEAR_CREDIT_SECONDS = 2, 0.075
# A high limit lies near the drive's own speed, so its credit lasts longer.
_SHORT_FOR_HIGH_LIMITS = Stream(0.35, rest_seconds=0.1)
# Paces within the first ratio repeat each other. Speeds beyond the second have different limits.
_REPEAT_RATIO, _SAME_RATIO = 1.1, 1.2
# The most that one probe writes as a share of the budget, beside reads and without any to go by.
_MAX_WRITTEN_SHARE, _MAX_WRITTEN_SHARE_ALONE = 0.06, 0.15
# A short probe writes only enough to spend the credit of a limit that its passes can reach.
_SHORT_PASSES = {"small": 16, "large": 12}
MAX_READ_PASSES = 10_000


def _probes(samples: Sequence[Sample], stream: Stream) -> list[Probe]:
    taken = in_stages(samples, "calibrate")
    return [read_probe(s) for s in taken if s.request.stream == stream and s.series.pass_ends and not s.error]


def _last_long_probes(samples: Sequence[Sample]) -> list[Probe]:
    """Those with the size of passes that was tried last: the one that showed a limit, if any did."""
    probes = _probes(samples, _LONG)
    return [probe for probe in probes if probe.request.size_bytes == probes[-1].request.size_bytes]


def _probes_needed(probes: Sequence[Probe]) -> int:
    return _LONG_PROBES + any(probe.credit_seconds < _CLEAR_CREDIT_SECONDS for probe in probes[:_LONG_PROBES])


def _is_limited(probes: Sequence[Probe]) -> bool:
    """A stall can look like credit once. A limit looks the same every time."""
    paces = [probe.passes_per_second for probe in probes]
    is_repeated = len(probes) >= _probes_needed(probes) and max(paces) <= _REPEAT_RATIO * min(paces)
    return is_repeated and all(probe.burst_seconds for probe in probes)


def _requests_per_pass(workload: Workload, ranks: int, probe: Probe) -> int:
    threads, block = probe.setting.intra_op_parallelism, probe.setting.block_size
    batches = workload.batches(probe.request.size_bytes)
    return ranks * sum(b.count(probe.request.op) * threads * -(-b.tensor_bytes // (threads * block)) for b in batches)


def read_limit(samples: Sequence[Sample], workload: Workload, ranks: int) -> DriveLimit | None:
    groups: dict[tuple[int, str], list[Probe]] = {}
    for probe in _last_long_probes(samples):
        groups.setdefault((probe.setting.block_size, probe.request.op), []).append(probe)
    op = next((op for (_, op), probes in groups.items() if _is_limited(probes)), None)
    if op is None:
        return None
    speeds = {key: median(probe.bytes_per_second for probe in probes) for key, probes in groups.items()}
    limited = sorted(key for key, probes in groups.items() if all(probe.burst_seconds for probe in probes))
    of_large = {op: speed for (block, op), speed in speeds.items() if block == _LARGE_BLOCK}
    by_bytes = {op: of_large[op] for block, op in limited if block == _LARGE_BLOCK}
    smallest = next(key for key in limited if key[1] == op)
    requests = None
    if smallest[0] < _LARGE_BLOCK and speeds[smallest] * _SAME_RATIO < of_large.get(op, 0):
        probes = groups[smallest]
        requests = median(p.passes_per_second for p in probes) * _requests_per_pass(workload, ranks, probes[0])
        # How large blocks are split is unknown, so only a speed that even small requests exceed proves a second limit.
        by_bytes = {op: speed for op, speed in by_bytes.items() if speed * _SAME_RATIO < requests * _SMALL_BLOCK}
    elif smallest[0] < _LARGE_BLOCK:
        by_bytes.setdefault(op, speeds[smallest])
    return DriveLimit(
        requests_per_second=requests,
        read_bytes_per_second=by_bytes.get("read"),
        write_bytes_per_second=by_bytes.get("write"),
        burst_seconds=max(probe.burst_seconds for key in limited for probe in groups[key]),
        credit_seconds=max(probe.credit_seconds for key in limited for probe in groups[key]),
    )


def steady_speeds(samples: Sequence[Sample]) -> tuple[dict[str, float], int]:
    """For each op, the best that the probes showed once their credit was spent; and the size of their passes."""
    # One that the budget cut short may have run on credit alone.
    probes = [p for p in _last_long_probes(samples) if p.burst_seconds or p.seconds >= _LONG.seconds]
    speeds = {
        op: max(p.bytes_per_second for p in probes if p.request.op == op) for op in {p.request.op for p in probes}
    }
    return speeds, probes[0].request.size_bytes


def _short_passes(size_bytes: int) -> int:
    return _SHORT_PASSES["small" if size_bytes <= PROBE_BYTES else "large"]


def unprobed_findings(samples: Sequence[Sample], ops: Collection[str]) -> list[Finding]:
    """For a run that found no limit: whether it has really looked."""
    calibration = in_stages(samples, "calibrate")
    probes = [sample for sample in calibration if sample.request.stream and not sample.error]
    largest = max((sample.request.size_bytes for sample in probes), default=0)
    probed = {
        request.op
        for request in (sample.request for sample in probes)
        if request.size_bytes == largest and request.repeats >= _short_passes(largest)
    }
    if not calibration or probed >= set(ops):
        return []
    missing = " and ".join(f"{op}s" for op in sorted(set(ops) - probed))
    seen = f"Burst credit was not ruled out for {missing}. On a cloud volume they may be slower than shown."
    return [
        Finding(
            "note" if probed else "warning",
            "burst credit",
            seen,
            "Sweep again with a larger --write-budget to check.",
            code="burst-credit",
        )
    ]


def describe_limit(limit: DriveLimit) -> str:
    speeds = {"reads": limit.read_bytes_per_second, "writes": limit.write_bytes_per_second}
    by_bytes = " and ".join(f"{format_speed(speed)} for {op}" for op, speed in speeds.items() if speed)
    parts = [f"by bytes, at {by_bytes}"] if by_bytes else []
    if limit.requests_per_second:
        rounded = float(f"{limit.requests_per_second:.2g}")
        parts.append(f"by requests, at about {rounded:,.0f} a second with blocks of up to {format_size(_SMALL_BLOCK)}")
    return f"The drive is limited {', and '.join(parts)}. Its burst credit is not counted in these speeds."


class LimitProbes:
    """Takes those that the session lacks. They have the depth and the threads of `base`, and blocks of their own."""

    def __init__(self, session: Session, costs: TransferCosts, base: Setting) -> None:
        self._session, self._costs, self._base = session, costs, base
        self._has_failed = False

    def run(self, smallest_block: int, size_bytes: int) -> bool:
        """False if a probe failed. `size_bytes` is the size of calibration's passes."""
        ops, small = list(self._session.weights)[::-1], min(PROBE_BYTES, size_bytes)
        smallest_block = min(smallest_block, _SMALL_BLOCK)
        # Small passes show a low limit, and small blocks meet either kind. Only larger passes reach a high limit.
        probes = {(small, _SMALL_BLOCK, op): _SHORT for op in ops} | {(small, smallest_block, ops[0]): _SHORT}
        probes |= {
            (size_bytes, _SMALL_BLOCK, ops[0]): _SHORT_FOR_HIGH_LIMITS,
            (size_bytes, _LARGE_BLOCK, ops[-1]): _SHORT,
        }
        for (size, block, op), short in probes.items():
            if self._shows_limit(size, block, op, short):
                for other in [(smallest_block, op), *((_LARGE_BLOCK, op) for op in ops)]:
                    self._take(size, *other, _LONG)
                break
        return not self._has_failed

    def _shows_limit(self, size_bytes: int, block: int, op: str, short: Stream) -> bool:
        take = partial(self._take, size_bytes, block, op)
        is_suspect = any(probe.burst_seconds or probe.is_suspect for probe in take(short))
        probes: list[Probe] = []
        while is_suspect and len(probes) < _probes_needed(probes):
            count, probes = len(probes) + 1, take(_LONG, len(probes) + 1)
            is_suspect = len(probes) >= count and all(probe.burst_seconds for probe in probes)
        return is_suspect and _is_limited(probes)

    def _max_passes(self, request: Request) -> int:
        each_bytes = self._costs.written_bytes(request)
        if not each_bytes:
            return MAX_READ_PASSES
        share = _MAX_WRITTEN_SHARE if "read" in self._session.weights else _MAX_WRITTEN_SHARE_ALONE
        passes = int(share * self._session.budget.written_bytes / each_bytes)
        if request.stream != _LONG:
            return min(passes, _short_passes(request.size_bytes))
        return passes

    def _take(self, size_bytes: int, block: int, op: str, stream: Stream, count: int = 1) -> list[Probe]:
        session = self._session
        request = Request("calibrate", replace(self._base, block_size=block).key, op, size_bytes, stream=stream)

        def taken() -> list[Probe]:
            return [p for p in _probes(session.samples, stream) if replace(p.request, repeats=1) == request]

        passes = self._max_passes(request)
        for _ in range(count - len(taken())):
            if not self._has_failed and request.key not in session.failed and passes >= MIN_PASSES:
                session.take(replace(request, repeats=passes))
        # Blocks below the usual size may fail where all else works.
        self._has_failed |= request.key in session.failed and block >= _SMALL_BLOCK
        return taken()
