"""Signs in a confirmation that its speeds cannot be taken as they stand."""

import math
from collections.abc import Iterator, Sequence
from statistics import median

from nvmebench.findings import Finding
from nvmebench.runs.best import DriveLimit
from nvmebench.search.comparison import Comparison
from nvmebench.search.samples import SIDES, Sample, in_stages
from nvmebench.search.stats import relative_deviation
from nvmebench.units import format_speed

_HIGH_NOISE = 0.2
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
    elif noise > _HIGH_NOISE:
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
