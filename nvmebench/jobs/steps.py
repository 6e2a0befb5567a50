"""A job's steps as samples, and the split of one into phases and transfers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from statistics import fmean
from typing import get_args

from nvmebench.jobs.messages import Content, Op, Phase, Step, Transfer
from nvmebench.search.samples import RankSample, Request, Sample

# The first step traces the model and creates the optimizer's files; the second is the first to prefetch.
WARM_UP_STEPS = 2
JOB, STAGE = "job", "profile"
PHASES: tuple[Phase, ...] = get_args(Phase)
_TRANSFERS: tuple[tuple[Phase, Op, Content], ...] = tuple(product(PHASES, get_args(Op), get_args(Content)))


def as_sample(number: int, of_ranks: Sequence[Step]) -> Sample:
    """Each series has one value for each rank."""
    series = {f"{phase} seconds": tuple(step.phase_seconds.get(phase, 0.0) for step in of_ranks) for phase in PHASES}
    by_name = [{f"{one.phase} {one.op} {one.kind}": one for one in step.transfers} for step in of_ranks]
    for name in dict.fromkeys(name for transfers in by_name for name in transfers):
        series[f"{name} bytes"] = tuple(each[name].moved_bytes if name in each else 0 for each in by_name)
        series[f"{name} wait"] = tuple(each[name].wait_seconds if name in each else 0.0 for each in by_name)
    transfers = [transfer for step in of_ranks for transfer in step.transfers]
    seconds = fmean(step.seconds for step in of_ranks)
    return Sample(
        Request(STAGE, JOB, "step", round=number),
        seconds=seconds,
        spent_seconds=seconds,
        steps=1,
        moved_bytes=sum(one.moved_bytes for one in transfers),
        written_bytes=sum(one.moved_bytes for one in transfers if one.op == "write"),
        ranks=tuple(RankSample(step.seconds, 0.0) for step in of_ranks),
        series=series,
    )


def is_step(sample: Sample, ranks: int) -> bool:
    has_phases = all(f"{phase} seconds" in sample.series for phase in PHASES)
    return sample.request.stage == STAGE and has_phases and all(len(one) == ranks for one in sample.series.values())


@dataclass(frozen=True)
class PhaseShare:
    seconds: float
    # The part of `seconds` in which the job waited for reads and writes.
    wait_seconds: float
    read_bytes: int
    written_bytes: int


def transfers_of(sample: Sample, node: Sequence[int]) -> tuple[Transfer, ...]:
    """Waits are means over all ranks, and bytes are sums over those of `node`."""
    found = []
    for phase, op, kind in _TRANSFERS:
        moved, waits = (sample.series.get(f"{phase} {op} {kind} {what}") for what in ("bytes", "wait"))
        if moved and waits:
            found.append(Transfer(phase, op, kind, int(sum(moved[rank] for rank in node)), fmean(waits)))
    return tuple(found)


def phases_of(sample: Sample, transfers: Sequence[Transfer]) -> dict[Phase, PhaseShare]:
    shares = {}
    for phase in PHASES:
        own = [one for one in transfers if one.phase == phase]
        read, written = (sum(one.moved_bytes for one in own if one.op == op) for op in get_args(Op))
        seconds = fmean(sample.series[f"{phase} seconds"])
        shares[phase] = PhaseShare(seconds, sum(one.wait_seconds for one in own), read, written)
    return shares
