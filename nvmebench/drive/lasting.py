"""What a run says of the speed that lasts: the stream's speeds, the bytes that they held for, and any drop before."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import median
from typing import Any

from nvmebench.drive import sustained
from nvmebench.drive.best import LASTING_UNKNOWN, NOT_SUSTAINED, SLOWED_UNDECIDED, SUSTAINED_SLOWER
from nvmebench.drive.drive_limit import may_hide_a_limit
from nvmebench.drive.drops import Drop, after_drops, drops_in, find_drop
from nvmebench.drive.plan import A, AioPlan
from nvmebench.findings import Finding
from nvmebench.host.ranks import RankInfo
from nvmebench.runs.best import Interval
from nvmebench.runs.run import Run
from nvmebench.search.samples import Sample, in_stages
from nvmebench.search.stats import overall_speed
from nvmebench.units import format_duration, format_size, format_speed

# A stream that comes within this share of its length has it. It is counted in whole passes.
_NEARLY = 0.9
# At this share of its speed before a drop, the drive has recovered.
_RECOVERED_SHARE = 0.85


@dataclass(frozen=True)
class Lasting:
    # By op, with a 95% interval. Empty without a stream.
    speeds: dict[str, tuple[float, Interval | None]] = field(default_factory=dict)
    bytes_per_second: float | None = None
    over_bytes: int | None = None
    slowed_after_bytes: int | None = None
    # The drive slowed down after the verdict, and the run did not decide again.
    is_undecided: bool = False
    findings: tuple[Finding, ...] = ()

    @property
    def speed_fields(self) -> dict[str, Any]:
        """As best.json names them."""
        fields: dict[str, Any] = {}
        for op, (speed, interval) in self.speeds.items():
            fields |= {f"{op}_bytes_per_second": speed, f"{op}_interval": interval}
        return fields


def cloud_volume(places: Sequence[RankInfo]) -> str:
    """The kind of cloud volume that a rank measures, if any does. Those have long burst credit."""
    return next((disk.cloud_volume for place in places for disk in place.drive.disks if disk.cloud_volume), "")


def _drop_followed(samples: Sequence[Sample], drops: int) -> Drop | None:
    """The one after which the run decided again, when it had seen so many before."""
    before = after_drops(samples, drops)
    keys = dict.fromkeys(sample.request.key for sample in reversed(in_stages(before, "confirm", sustained.STAGE)))
    return next(filter(None, (find_drop(before, key) for key in keys)), None)


def _bytes_around(drop: Drop, samples: Sequence[Sample], op: str) -> tuple[int, int]:
    """What the run had written, or read, when the drive was last seen to be fast, and when it was first seen slow."""
    totals = [0, *accumulate(sample.written_bytes if op == "write" else sample.moved_bytes for sample in samples)]
    return totals[samples.index(drop.last_fast)], totals[samples.index(drop.first_slow) + 1]


def _has_recovered(drop: Drop, held: Sequence[Sample]) -> bool:
    """The drop's speeds are medians too, so stalls count on neither side."""
    now = [sample.bytes_per_second for sample in held if sample.request.op == drop.op]
    return bool(now) and median(now) >= _RECOVERED_SHARE * drop.bytes_per_second_before


def _drop_to_report(samples: Sequence[Sample], held: Sequence[Sample]) -> Drop | None:
    """Of those after which the run decided again: the last that still holds, or else the last."""
    followed = (_drop_followed(samples, drops) for drops in reversed(range(drops_in(samples))))
    return min(filter(None, followed), key=lambda drop: _has_recovered(drop, held), default=None)


def _about_drop(drop: Drop, after: str, held: Sequence[Sample], *, is_undecided: bool) -> Finding:
    speeds = f"from {format_speed(drop.bytes_per_second_before)} to {format_speed(drop.bytes_per_second_after)}"
    seen = f"After {after}, the drive's {drop.op}s slowed {speeds}"
    if _has_recovered(drop, held):
        fix = "The speeds are those from after that. Sweep again when nothing else uses the drive."
        return Finding("warning", "slowdown", f"{seen}, and then recovered.", fix, code="unsteady-drive")
    if drop.is_since_screening:
        seen += ": a cache answered for the screening's small files, or a write cache or burst credit had run out."
    else:
        seen += ", as when a write cache is full or burst credit is spent."
    if is_undecided:
        fix = "The settings were not compared again, and the speeds since then may be too high. Raise the budgets."
        return Finding("warning", "slowdown", seen, fix, code=SLOWED_UNDECIDED)
    fix = "The setting was chosen after that, and its speeds are the ones that a long job gets." if held else ""
    return Finding("warning", "slowdown", seen, fix, code="slowed")


def _about_length(plan: AioPlan, held: Sequence[Sample], over_bytes: int) -> Iterator[Finding]:
    job, moved = plan.limits.job, format_size(over_bytes)
    if job and not held:
        seen = "The run ended before its stream, so these are the speeds of short bursts, which may not last."
        yield Finding(
            "warning", "sustained", seen, "Resume it, with larger budgets if they ended it.", code=NOT_SUSTAINED
        )
    elif job and job.is_known and over_bytes < _NEARLY * job.stream_bytes * plan.ranks:
        seen = (
            f"The speeds are known to hold for {moved}, and the job moves "
            f"{format_size(job.stream_bytes * plan.ranks)} in two steps."
        )
        yield Finding("note", "sustained", seen, "Larger budgets allow a longer stream.", code="stream-short")
    if held and plan.sustain and not sustained.is_steady(held, sustained.CACHE_SECONDS):
        seen = f"After {moved} the stream had not settled."
        yield Finding(
            "warning", "sustained", seen, "Raise the budgets to follow it further.", code="sustained-unsettled"
        )


def _on_credit(volume: str, seconds: float) -> Finding:
    seen = (
        f"The speed that lasts is not known. A volume of this kind ({volume}) can run on burst credit for half an "
        f"hour, and its credit was not seen to end in {format_duration(seconds)}."
    )
    fix = (
        "Go by the baseline throughput of the volume and of the instance, or measure it with "
        "`sweep --preset thorough --time-budget 90m --write-budget 2T`."
    )
    return Finding("warning", "burst credit", seen, fix, code=LASTING_UNKNOWN)


_LIMIT_UNCLEAR = Finding(
    "warning",
    "burst credit",
    "The speed that lasts is not known. The drive stalled so often that burst credit could not be ruled out.",
    "Sweep again when nothing else uses the drive or the CPUs.",
    code=LASTING_UNKNOWN,
)


def read_lasting(run: Run[A], key: str) -> Lasting:
    """`key` is the chosen setting."""
    plan, drops = run.plan, drops_in(run.samples)
    volume, measured_seconds = cloud_volume(run.places), sum(sample.spent_seconds for sample in run.samples)
    if not run.samples:
        return Lasting()
    unclear = [_LIMIT_UNCLEAR] if may_hide_a_limit(run.samples) else []
    if not (plan.limits.job or plan.sustain):
        return Lasting(findings=tuple([_on_credit(volume, measured_seconds)] if volume else unclear))
    samples = after_drops(run.samples, drops)
    held, latest = sustained.lasting_samples(samples, key), find_drop(samples, key)
    drop = latest or _drop_to_report(run.samples, held)
    speeds = {
        op: overall_speed(windows, median(one.resolution for one in held if one.request.op == op))
        for op, windows in sustained.windows(held).items()
    }
    over_bytes = sustained.streamed_bytes(held)
    speed, _ = speeds.get(plan.workload.streamed_op, (None, None))
    findings, slowed_after = list(_about_length(plan, held, over_bytes)), None
    if drop and not (plan.limits.job or drops):  # Such a run's speeds and verdict are those of its confirmation.
        seen = f"Over {format_size(over_bytes)} the speed settled at {format_speed(speed)}, well below that of bursts."
        fix = "Expect the sustained speed in training."
        findings.insert(0, Finding("warning", "sustained", seen, fix, code=SUSTAINED_SLOWER))
    elif drop:
        op = plan.workload.streamed_op
        still_fast, slowed_after = _bytes_around(drop, run.samples, op)
        after = f"between {format_size(still_fast)} and {format_size(slowed_after)} of {op}s"
        findings.insert(0, _about_drop(drop, after, held, is_undecided=bool(latest)))
    has_spent_credit = drop and not drop.is_since_screening and not _has_recovered(drop, held)
    if volume and not has_spent_credit and sum(sample.spent_seconds for sample in held) < sustained.CREDIT_SECONDS:
        speed = None
        findings.insert(0, _on_credit(volume, measured_seconds))
    elif unclear and not any(sample.request.stream for sample in held):
        speed, findings = None, unclear + findings
    is_undecided = bool(latest) and slowed_after is not None
    # The samples that showed such a drop had pauses between them, in which a limit grants credit.
    speed = None if is_undecided else speed
    return Lasting(speeds, speed, over_bytes or None, slowed_after, is_undecided, tuple(findings))
