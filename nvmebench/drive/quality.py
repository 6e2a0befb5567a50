"""Signs in the samples that a result should be taken with care."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

import numpy as np

from nvmebench.drive.best import DriveLimit
from nvmebench.findings import Finding
from nvmebench.host.ranks import RankInfo, ranks_on_drive
from nvmebench.search.comparison import Comparison
from nvmebench.search.ranking import Ranking
from nvmebench.search.samples import SIDES, Sample, in_stages
from nvmebench.search.stats import relative_deviation
from nvmebench.units import format_speed
from nvmebench.workload import Workload

_HIGH_NOISE = 0.15
_SLOWDOWN = 1.25
_MIN_SEEN_SHARE = 0.7
_FOREIGN_SHARE = 0.1
_LAG = 1.2
_MIN_SAMPLES = 5


def noise_and_drift(ranking: Ranking) -> list[Finding]:
    findings = []
    for op, estimate in ranking.estimates.items():
        if estimate.noise > _HIGH_NOISE:
            seen = f"Repeated {op}s of one setting vary by {estimate.noise:.0%}, which hides small differences."
            findings.append(
                Finding("warning", "noise", seen, "Stop other work on this machine, or raise --io-size.", code="noise")
            )
        quarter = max(1, len(estimate.levels) // 4)
        slowdown = math.exp(np.median(estimate.levels[-quarter:]) - np.median(estimate.levels[:quarter]))
        if slowdown > _SLOWDOWN:
            cause = "its write cache filled or it got hot" if op == "write" else "it got hot or busy"
            seen = f"The drive's {op} speed fell by {1 - 1 / slowdown:.0%} during the run; perhaps {cause}."
            fix = "Expect the lower speed in training; --preset thorough measures the steady state."
            findings.append(Finding("warning", "slowdown", seen, fix, code="slowdown"))
    return findings


def _counted_bytes(
    samples: Sequence[Sample], places: Sequence[RankInfo], place: RankInfo
) -> Iterator[tuple[str, float, dict[str, int]]]:
    """For each sample: its op, the bytes that it moved on one drive, and those that the drive's counters saw, by op."""
    share = ranks_on_drive(places, place) / len(places)
    for sample in samples:
        rank = sample.ranks[place.rank] if place.rank < len(sample.ranks) else None
        if rank and rank.device_read_bytes is not None and rank.device_written_bytes is not None:
            counted = {"read": rank.device_read_bytes, "write": rank.device_written_bytes}
            yield sample.request.op, sample.moved_bytes * share, counted


def foreign_share(samples: Sequence[Sample], places: Sequence[RankInfo], workload: Workload, place: RankInfo) -> float:
    """The bytes that others moved on one drive during the samples, over our own."""
    overlapped = any(traffic.overlapped for traffic in workload.traffic)
    found = [one for one in _counted_bytes(samples, places, place) if not (overlapped and one[0] == "write")]
    foreign = sum(max(0, sum(counted.values()) - moved) for _, moved, counted in found)
    return foreign / sum(moved for _, moved, _ in found) if found else 0.0


def drive_counter_findings(
    samples: Sequence[Sample], places: Sequence[RankInfo], workload: Workload, place: RankInfo
) -> list[Finding]:
    """Hold the bytes that were timed against what one drive's own counters saw meanwhile."""
    findings, seen_share = [], defaultdict(list)
    for op, moved, counted in _counted_bytes(samples, places, place):
        seen_share[op].append(counted[op] / moved)
    where = f"{place.drive.counted_device} on {place.host}"
    for op, shares in seen_share.items():
        if median(shares) < _MIN_SEEN_SHARE:
            seen = f"The counters of {where} saw only {median(shares):.0%} of the bytes of a {op}."
            fix = "A cache or compression is answering, so these speeds are not the drive's. Use ext4 or XFS."
            findings.append(Finding("warning", "counters", seen, fix, code="counters-disagree"))
    if (foreign := foreign_share(samples, places, workload, place)) > _FOREIGN_SHARE:
        seen = f"Other traffic on {where} added {foreign:.0%} to the bytes that were measured."
        findings.append(
            Finding("warning", "other traffic", seen, "Measure again when the drive is idle.", code="other-traffic")
        )
    return findings


def counter_findings(samples: Sequence[Sample], places: Sequence[RankInfo], workload: Workload) -> list[Finding]:
    firsts = {place.drive_id: place for place in reversed(places)}.values()
    return [finding for place in firsts for finding in drive_counter_findings(samples, places, workload, place)]


def rank_slowness(samples: Sequence[Sample], ranks: int) -> list[float]:
    """Each rank's typical time, over that of the middle rank in the same sample."""
    times = np.array([[rank.seconds for rank in sample.ranks] for sample in samples if len(sample.ranks) == ranks])
    if ranks < 2 or len(times) < _MIN_SAMPLES:
        return []
    middle = np.sort(times, axis=1)[:, (ranks - 1) // 2]
    return [float(value) for value in np.median(times / middle[:, None], axis=0)]


def lagging_ranks(samples: Sequence[Sample], places: Sequence[RankInfo]) -> list[Finding]:
    slow = defaultdict(list)
    for place, slowness in zip(places, rank_slowness(samples, len(places)), strict=False):
        if slowness > _LAG:
            slow[f"{place.host}:{place.path}"].append((place.rank, slowness))
    return [
        Finding(
            "warning",
            "lagging",
            f"{where} (rank {', '.join(str(rank) for rank, _ in found)}) takes "
            f"{max(slowness for _, slowness in found):.1f}× as long as the others, and all wait for it.",
            "Run `nvmebench doctor` on that directory.",
            code="lagging-rank",
        )
        for where, found in slow.items()
    ]


_HIGH_SPREAD = 0.2
# Two modes: each has this share of the samples, and the empty gap between them is this wide, and wider than either.
_MIN_MODE_SHARE, _MIN_MODE_SAMPLES, _MIN_GAP_RATIO = 0.25, 2, 1.4
# A speed contradicts calibration, which has few and short samples, or a limit, beyond these ratios.
_CALIBRATION_RATIO, _LIMIT_RATIO = 2.0, 1.15
_AGAIN = "Measure again when nothing else runs; if it stays so, raise --io-size."


def _two_modes(speeds: Sequence[float]) -> tuple[float, float] | None:
    ordered, fewest = sorted(speeds), max(_MIN_MODE_SAMPLES, math.ceil(_MIN_MODE_SHARE * len(speeds)))
    for cut in range(fewest, len(ordered) - fewest + 1):
        slow, fast = ordered[:cut], ordered[cut:]
        if fast[0] / slow[-1] >= max(_MIN_GAP_RATIO, slow[-1] / slow[0], fast[-1] / fast[0]):
            return median(slow), median(fast)
    return None


def _calibrated(samples: Sequence[Sample], like: Sample, op: str) -> float | None:
    """The speed of the same setting, on the same kind of memory, before the search."""
    wanted = (like.request.key, op, like.request.huge_pages, like.request.stream)
    earlier = in_stages(samples[: samples.index(like)], "calibrate", "pages")
    same = [s for s in earlier if (s.request.key, s.request.op, s.request.huge_pages, s.request.stream) == wanted]
    speeds = [sample.bytes_per_second for sample in same if not sample.error]
    return median(speeds) if speeds else None


def _of_one(name: str, speeds: Sequence[float], calibrated: float | None, limit: float | None) -> Iterator[Finding]:
    speed, noise = median(speeds), relative_deviation(speeds)
    if modes := _two_modes(speeds):
        seen = f"The {name} fall into two groups, at {' and '.join(map(format_speed, modes))}."
        yield Finding(
            "warning",
            "two modes",
            seen,
            f"A cache or burst credit may be at work; expect the lower. {_AGAIN}",
            code="two-modes",
        )
    elif noise > _HIGH_SPREAD:
        yield Finding(
            "warning", "spread", f"The {name} varied by {noise:.0%} in the confirmation.", _AGAIN, code="spread"
        )
    if limit and speed > _LIMIT_RATIO * limit:
        seen = f"The {name} ran at {format_speed(speed)}, above the drive's limit of {format_speed(limit)}."
        yield Finding(
            "warning",
            "contradiction",
            seen,
            "Expect the limit; larger budgets allow longer samples.",
            code="above-drive-limit",
        )
    elif calibrated and max(speed / calibrated, calibrated / speed) > _CALIBRATION_RATIO:
        seen = f"The {name} ran at {format_speed(speed)}, but at {format_speed(calibrated)} in calibration."
        yield Finding(
            "warning", "contradiction", seen, f"The drive's speed is not steady. {_AGAIN}", code="unsteady-drive"
        )


def confirmation_findings(
    samples: Sequence[Sample], confirmation: Comparison, limit: DriveLimit | None
) -> list[Finding]:
    """At most one of each kind."""
    limits = {"read": limit.read_bytes_per_second, "write": limit.write_bytes_per_second} if limit else {}
    found: dict[str, Finding] = {}
    for side in SIDES:
        for op, speeds in confirmation.each_speed(side).items():
            calibrated = _calibrated(samples, confirmation.of_side(side)[0], op)
            for finding in _of_one(f"{side}'s {op}s", speeds, calibrated, limits.get(op)):
                found.setdefault(finding.key, finding)
    return list(found.values())
