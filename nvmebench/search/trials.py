"""What follows a verdict: trying huge pages, and writing until the speed is steady."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from nvmebench.search.confirm import FEWEST_PAIRS, take_pairs
from nvmebench.search.protocol import Budget, Request, Sample, Side
from nvmebench.search.session import Session, Shape
from nvmebench.workload import Op

# Processes differ far more than the samples within one, so many short ones tell most.
PAGE_PAIRS = 16
_WINDOWS = 3
_STEADY_RATIO = 1.05
# Write caches last for tens of seconds, so an earlier plateau proves nothing.
_LEAST_SUSTAINED_SECONDS = 60


def _page_requests(shape: Shape, keys: Sequence[str], side: Side, number: int) -> list[Request]:
    repeats = shape.repeats.get("read", 1)
    return [
        Request("pages", key, "read", shape.size_bytes, repeats, process=f"pages-{number}-{side}", huge_pages=huge)
        for huge in [side == "challenger"]
        for key in dict.fromkeys(keys)
    ]


def pages_cost(session: Session, shape: Shape, keys: Sequence[str], pairs: int = PAGE_PAIRS) -> Budget:
    """Each process also locks a buffer and warms up. The two that they are forked from must import torch."""
    reads = sum(session.cost(request).seconds for request in _page_requests(shape, keys, "baseline", 0))
    return Budget(3 + pairs * 2 * (2 * reads + 0.05), 0)


def try_huge_pages(session: Session, shape: Shape, keys: Sequence[str], spare: Budget) -> None:
    """Read with each setting in alternating processes, with ordinary pages as the baseline."""
    for pairs in (PAGE_PAIRS, PAGE_PAIRS // 2, FEWEST_PAIRS):
        if pages_cost(session, shape, keys, pairs).seconds <= spare.seconds:
            session.begin("Trying huge pages", pairs * 2 * len(set(keys)))
            take_pairs(session, pairs, lambda side, number: _page_requests(shape, keys, side, number))
            return


def window_speeds(samples: Sequence[Sample]) -> list[float]:
    """The median speed in each tenth of the samples."""
    width = max(1, len(samples) // 10)
    ends = range(len(samples), width - 1, -width)
    return [median(sample.bytes_per_second for sample in samples[end - width : end]) for end in ends][::-1]


def is_steady(samples: Sequence[Sample]) -> bool:
    last = window_speeds(samples)[-_WINDOWS:]
    long_enough = len(samples) >= 10 and sum(sample.seconds for sample in samples) >= _LEAST_SUSTAINED_SECONDS
    return long_enough and max(last) <= min(last) * _STEADY_RATIO


def sustain(session: Session, size_bytes: int, key: str) -> None:
    """Keep writing (or reading, if that is all the workload does) until steady, or until a budget ends."""
    op: Op = next(iter(session.weights))
    request = Request("sustain", key, op, size_bytes)
    taken: list[Sample] = []
    session.begin("Sustained run", int(min(1000, session.cost(request).times_in(session.left))))
    while not is_steady(taken):
        request = replace(request, round=len(taken))
        if not session.affords([request], Budget(3 * session.cost(request).seconds, 0)):
            return
        sample = session.take(request)
        if sample.error:
            return
        taken.append(sample)
