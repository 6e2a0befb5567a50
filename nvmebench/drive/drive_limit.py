"""Recognising by probes that a drive is limited as cloud volumes are, and finding out what limits it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from statistics import median

from nvmebench.aio_setting import Setting
from nvmebench.drive.best import DriveLimit
from nvmebench.drive.plan import TransferCosts
from nvmebench.drive.probe import MIN_PASSES, Probe, read_probe
from nvmebench.findings import Finding
from nvmebench.search.samples import Request, Sample, Stream, in_stages
from nvmebench.search.session import Session
from nvmebench.units import KIB, MIB, format_size, format_speed
from nvmebench.workload import Workload

PROBE_BYTES = 4 * MIB
# No drive splits a request of the first size. The second stands for large blocks.
_SMALL_BLOCK, _LARGE_BLOCK = 128 * KIB, MIB
# Linux and QEMU grant a tenth of a second of credit. A short probe raises a suspicion, and two long ones settle it.
_SHORT, _LONG = Stream(0.15, rest_seconds=0.1), Stream(0.75, rest_seconds=0.1)
# It takes one more if they found less credit than this.
_LONG_PROBES, _CLEAR_CREDIT_SECONDS = 2, 0.075
# Stalls spoil probes, so there may be this many of a kind, as long as probing has used only a share of the budgets.
_MAX_LONG_PROBES, _RETAKING_SHARE = 8, 0.2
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


def _by_kind(probes: Sequence[Probe]) -> dict[Request, list[Probe]]:
    kinds: dict[Request, list[Probe]] = {}
    for probe in probes:
        kinds.setdefault(replace(probe.request, repeats=1), []).append(probe)
    return kinds


def _repeating(probes: Sequence[Probe]) -> list[Probe]:
    """The most probes with credit that have one pace. A stall can look like credit once, but seldom twice alike."""
    with_credit = [probe for probe in probes if probe.burst_seconds]
    alike = (
        [probe for probe in with_credit if 1 <= probe.passes_per_second / slowest.passes_per_second <= _REPEAT_RATIO]
        for slowest in with_credit
    )
    return max(alike, key=len, default=[])


def _is_limited(probes: Sequence[Probe]) -> bool:
    repeating = _repeating(probes)
    is_faint = any(probe.credit_seconds < _CLEAR_CREDIT_SECONDS for probe in repeating[:_LONG_PROBES])
    return len(repeating) >= _LONG_PROBES + is_faint


def _is_undecided(probes: Sequence[Probe]) -> bool:
    """They show no limit, but none has ruled it out by an even pace either."""
    return not _is_limited(probes) and all(probe.burst_seconds or probe.is_unclear for probe in probes)


def _unspoilt(probes: Sequence[Probe]) -> list[Probe]:
    """Of one kind: those that give its pace best."""
    return _repeating(probes) or [probe for probe in probes if not probe.is_unclear] or list(probes)


def may_hide_a_limit(samples: Sequence[Sample]) -> bool:
    """No limit was found, but the drive ran so unevenly that the probes could not rule one out."""
    kinds = _by_kind(_probes(samples, _LONG)).values()
    # A stall or two mean little by themselves, where the budgets paid for no more probes.
    telling = (own for own in kinds if len(own) > _LONG_PROBES or _repeating(own))
    return not any(map(_is_limited, kinds)) and any(map(_is_undecided, telling))


def _requests_per_pass(workload: Workload, ranks: int, probe: Probe) -> int:
    threads, block = probe.setting.intra_op_parallelism, probe.setting.block_size
    batches = workload.batches(probe.request.size_bytes)
    return ranks * sum(b.count(probe.request.op) * threads * -(-b.tensor_bytes // (threads * block)) for b in batches)


def read_limit(samples: Sequence[Sample], workload: Workload, ranks: int) -> DriveLimit | None:
    kinds = _by_kind(_last_long_probes(samples))
    groups = {(probes[0].setting.block_size, kind.op): _unspoilt(probes) for kind, probes in kinds.items()}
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
    probes = [probe for own in _by_kind(_last_long_probes(samples)).values() for probe in _unspoilt(own)]
    probes = [probe for probe in probes if probe.burst_seconds or probe.seconds >= _LONG.seconds]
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
                    self._take_long(size, *other, lambda taken: all(probe.is_unclear for probe in taken))
                break
        return not self._has_failed

    def _shows_limit(self, size_bytes: int, block: int, op: str, short: Stream) -> bool:
        first = self._take(size_bytes, block, op, short)
        is_suspect = any(probe.burst_seconds or probe.is_suspect for probe in first)
        return is_suspect and _is_limited(self._take_long(size_bytes, block, op, _is_undecided))

    def _take_long(
        self, size_bytes: int, block: int, op: str, needs_more: Callable[[list[Probe]], bool]
    ) -> list[Probe]:
        take = partial(self._take, size_bytes, block, op, _LONG)
        probes = take()
        for count in range(len(probes) + 1, _MAX_LONG_PROBES + 1):
            is_retake = count > _LONG_PROBES + 1 or any(probe.is_unclear for probe in probes)
            has_room = self._session.spent.times_in(self._session.budget.scaled(_RETAKING_SHARE)) > 1
            if not needs_more(probes) or (is_retake and not has_room):
                break
            probes = take(count)
        return probes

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
            return _by_kind(_probes(session.samples, stream)).get(request, [])

        passes = self._max_passes(request)
        for _ in range(count - len(taken())):
            if not self._has_failed and request.key not in session.failed and passes >= MIN_PASSES:
                session.take(replace(request, repeats=passes))
        # Blocks below the usual size may fail where all else works.
        self._has_failed |= request.key in session.failed and block >= _SMALL_BLOCK
        return taken()
