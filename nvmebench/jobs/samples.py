"""A launch as a sample, and what is read back from one: where its step went, and whether its losses can be trusted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product, takewhile
from statistics import fmean
from typing import get_args

from nvmebench.change import Change
from nvmebench.findings import Finding
from nvmebench.measurements import Content, Op, Phase, Step, Transfer
from nvmebench.search.samples import Sample
from nvmebench.units import format_duration, format_size

PHASES: tuple[Phase, ...] = get_args(Phase)
# bf16 has eight bits, and another order of additions can change the last.
_LOSS_TOLERANCE = 0.01
# Tolerance, relative to the outputs' norm. Rounding adds up over the layers, and no mean evens it out.
_OUTPUT_TOLERANCE = 0.03


def step_seconds(of_ranks: Sequence[Step]) -> float:
    return fmean(step.seconds for step in of_ranks)


@dataclass(frozen=True)
class PhaseShare:
    seconds: float
    # The part of `seconds` in which the job waited for reads and writes.
    wait_seconds: float
    read_bytes: int
    written_bytes: int


def transfers_of(sample: Sample, node: Sequence[int] | None = None) -> tuple[Transfer, ...]:
    """Waits are means over all ranks. Bytes are sums over the ranks of `node`, which are all by default."""
    found, steps = [], sample.rank_steps
    for phase, op, kind in product(PHASES, get_args(Op), get_args(Content)):
        own = {
            rank: transfer
            for rank, step in enumerate(steps)
            for transfer in step.transfers
            if (transfer.phase, transfer.op, transfer.kind) == (phase, op, kind)
        }
        if own:
            moved = sum(transfer.moved_bytes for rank, transfer in own.items() if node is None or rank in node)
            found.append(
                Transfer(phase, op, kind, moved, math.fsum(each.wait_seconds for each in own.values()) / len(steps))
            )
    return tuple(found)


def phases_of(sample: Sample, node: Sequence[int] | None = None) -> dict[Phase, PhaseShare]:
    shares, transfers = {}, transfers_of(sample, node)
    for phase in PHASES:
        own = [transfer for transfer in transfers if transfer.phase == phase]
        read, written = (sum(each.moved_bytes for each in own if each.op == op) for op in get_args(Op))
        seconds = fmean(step.phase_seconds.get(phase, 0.0) for step in sample.rank_steps)
        shares[phase] = PhaseShare(seconds, sum(each.wait_seconds for each in own), read, written)
    return shares


def outcome_of(sample: Sample) -> str:
    return sample.error or f"{format_duration(sample.seconds)} a step, in {format_size(sample.peak_ram_bytes)} of RAM."


def with_results(sample: Sample, losses: Sequence[float], outputs: Sequence[float] = ()) -> Sample:
    finite_losses, finite_outputs = (tuple(takewhile(math.isfinite, values)) for values in (losses, outputs))
    diverged = None
    if len(finite_losses) < len(losses):
        diverged = f"the loss of micro-batch {len(finite_losses) + 1} is {losses[len(finite_losses)]}"
    elif len(finite_outputs) < len(outputs):
        diverged = f"an output is {outputs[len(finite_outputs)]}"
    series = replace(sample.series, losses=finite_losses, outputs=finite_outputs)
    return replace(sample, series=series, notes=replace(sample.notes, diverged=diverged))


def _results(sample: Sample) -> tuple[float, ...]:
    """A job that does not train has outputs in place of losses."""
    return sample.series.losses or sample.series.outputs


def _are_same(first: Sample, second: Sample) -> bool:
    """Over the steps that both have taken, since the launches of a resumed run may differ in their number."""
    count = min(len(_results(first)), len(_results(second)))
    a, b = _results(first)[:count], _results(second)[:count]
    if not count or second.notes.diverged:
        return False
    if not first.series.losses:
        return math.dist(a, b) <= _OUTPUT_TOLERANCE * math.hypot(*a)
    return all(math.isclose(*pair, rel_tol=_LOSS_TOLERANCE) for pair in zip(a, b, strict=True))


def divergence(launches: Sequence[Sample], name: str) -> Finding | None:
    for sample in (sample for sample in launches if sample.notes.diverged):
        seen = f"With {name} the job diverges: {sample.notes.diverged}."
        return Finding("error", "losses", seen, "Check its data, weights and precision.", code="losses-not-finite")
    return None


def obstacle_to_comparing(baseline: Sequence[Sample], name: str) -> Finding | None:
    """Why nothing can be compared with these launches of one config, which all worked."""
    if diverged := divergence(baseline, name):
        return diverged
    if not all(any(_results(sample)) for sample in baseline):
        seen = f"With {name} the job showed no loss or output other than 0, so no other config can be checked."
        fix = "Let it pass its loss to `backward` or return a tensor, with labels that are not all masked."
    elif not all(_are_same(baseline[0], sample) for sample in baseline):
        seen = f"With {name} the job has other losses in each launch, so no other config can be checked."
        fix = "Seed its data order and its model, and run this again."
    else:
        return None
    return Finding("error", "losses", seen, fix, code="losses-unrepeatable")


def losses_agree(baseline: Sequence[Sample], other: Sequence[Sample]) -> bool | None:
    """Whether two configs compute the same thing, by launches that worked. None if there is nothing to go by."""
    if not baseline or not other or obstacle_to_comparing(baseline, ""):
        return None
    return all(_are_same(baseline[0], sample) for sample in other)


def change_of(sample: Sample) -> Change:
    assert sample.change, "Every launch has one."
    return sample.change
