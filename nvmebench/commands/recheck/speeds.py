"""Each drive's speed in each process, read from a run's samples."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from nvmebench.host.ranks import RankInfo
from nvmebench.search.samples import Sample
from nvmebench.search.stats import median_error

STAGE = "recheck"


@dataclass(frozen=True)
class DriveSpeeds:
    """Of all the ranks that share one drive. `place` is that of the first."""

    place: RankInfo
    ranks: int
    # For each op, the median speed in each process.
    speeds: dict[str, tuple[float, ...]]
    # Where there was only one process: the standard error of that median's logarithm.
    errors: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not all(0 < speed < math.inf for speeds in self.speeds.values() for speed in speeds):
            raise ValueError("it has an impossible speed")

    def of_workload(self, weights: Mapping[str, float]) -> tuple[float, ...]:
        processes = zip(*(self.speeds[op] for op in weights), strict=True)
        return tuple(1 / sum(w / speed for w, speed in zip(weights.values(), one, strict=True)) for one in processes)


def by_drive(places: Sequence[RankInfo]) -> list[list[RankInfo]]:
    """Directories in memory or on a network share no device, so their file system stands for one."""
    found = defaultdict(list)
    for place in places:
        found[place.drive_id].append(place)
    return list(found.values())


def whole_processes(samples: Sequence[Sample], ops: Sequence[str]) -> list[list[Sample]]:
    """The good samples of each process that measured every op."""
    found = defaultdict(list)
    for sample in samples:
        if not sample.error:
            found[sample.worker, sample.request.process].append(sample)
    return [own for own in found.values() if {sample.request.op for sample in own} >= set(ops)]


def _speed(sample: Sample, sharing: Sequence[RankInfo], ranks: int) -> float:
    request, rank_bytes = sample.request, sample.moved_bytes / ranks
    # A sweep's streams keep all ranks in step, so the faster drives run on credit and only the slowest's speed is true.
    if len(sharing) == ranks or len(sample.ranks) != ranks or (request.stream and request.stage != STAGE):
        return rank_bytes * len(sharing) / sample.seconds
    seconds = [sample.ranks[place.rank].seconds for place in sharing]
    return sum(rank_bytes / own for own in seconds) if request.stream else rank_bytes * len(sharing) / max(seconds)


def drive_speeds(samples: Sequence[Sample], places: Sequence[RankInfo], ops: Sequence[str]) -> list[DriveSpeeds]:
    processes, drives = whole_processes(samples, ops), []
    for sharing in by_drive(places):
        each = {
            op: [[_speed(s, sharing, len(places)) for s in own if s.request.op == op] for own in processes]
            for op in ops
        }
        errors = {op: median_error(found[0]) for op, found in each.items() if len(found) == 1 and len(found[0]) > 1}
        speeds = {op: tuple(map(median, found)) for op, found in each.items()}
        drives.append(DriveSpeeds(sharing[0], len(sharing), speeds, errors))
    return drives
