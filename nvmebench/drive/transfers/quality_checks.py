"""Signs in the samples that a result should be taken with care."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import median

import numpy as np

from nvmebench.findings import Finding
from nvmebench.host.ranks import RankInfo, ranks_on_drive
from nvmebench.search.ranking import Ranking
from nvmebench.search.samples import Sample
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


def drive_counter_findings(
    samples: Sequence[Sample], places: Sequence[RankInfo], workload: Workload, place: RankInfo
) -> list[Finding]:
    """Hold the bytes that were timed against what one drive's own counters saw meanwhile."""
    findings = []
    overlapped = any(traffic.overlapped for traffic in workload.traffic)
    share = ranks_on_drive(places, place) / len(places)
    seen_share, foreign, ours = defaultdict(list), 0.0, 0.0
    for sample in samples:
        rank = sample.ranks[place.rank] if place.rank < len(sample.ranks) else None
        if rank and rank.device_read_bytes is not None and rank.device_written_bytes is not None:
            counted = {"read": rank.device_read_bytes, "write": rank.device_written_bytes}
            moved = sample.moved_bytes * share
            seen_share[sample.request.op].append(counted[sample.request.op] / moved)
            if not (overlapped and sample.request.op == "write"):
                foreign += max(0, sum(counted.values()) - moved)
                ours += moved
    where = f"{place.drive.counted_device} on {place.host}"
    for op, shares in seen_share.items():
        if median(shares) < _MIN_SEEN_SHARE:
            seen = f"The counters of {where} saw only {median(shares):.0%} of the bytes of a {op}."
            fix = "A cache or compression is answering, so these speeds are not the drive's. Use ext4 or XFS."
            findings.append(Finding("warning", "counters", seen, fix, code="counters-disagree"))
    if foreign > _FOREIGN_SHARE * ours:
        seen = f"Other traffic on {where} added {foreign / ours:.0%} to the bytes that were measured."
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
