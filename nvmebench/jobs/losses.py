"""Whether two configs compute the same thing, by their launches' losses. Nothing is recommended without that."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from nvmebench.findings import Finding
from nvmebench.search.samples import Sample

LOSSES, OUTPUTS = "losses", "outputs"
_DIVERGED = "diverged"
# bf16 has eight bits, and another order of additions can change the last.
LOSS_TOLERANCE = 0.01
# Relative to the outputs' norm. No mean evens out their rounding, which adds up over the layers.
_OUTPUT_TOLERANCE = 0.03


def with_results(sample: Sample, losses: Sequence[float], outputs: Sequence[float] = ()) -> Sample:
    """JSON has no NaN, so a series ends before the first value that is not finite, and a note names that value."""
    series, notes = dict(sample.series), dict(sample.notes)
    for kind, values in ((OUTPUTS, outputs), (LOSSES, losses)):
        finite = series[kind] = tuple(takewhile(math.isfinite, values))
        if len(finite) < len(values):
            what = f"the loss of micro-batch {len(finite) + 1}" if kind == LOSSES else "an output"
            notes[_DIVERGED] = f"{what} is {values[len(finite)]}"
    return replace(sample, series=series, notes=notes)


def _results(sample: Sample) -> tuple[float, ...]:
    """Of a job that does not train, the outputs."""
    return sample.series.get(LOSSES) or sample.series.get(OUTPUTS, ())


def _are_same(first: Sample, second: Sample, tolerance: float) -> bool:
    a, b = _results(first), _results(second)
    if len(a) != len(b) or _DIVERGED in second.notes:
        return False
    if not first.series.get(LOSSES):
        return math.dist(a, b) <= _OUTPUT_TOLERANCE * math.hypot(*a)
    return all(math.isclose(*pair, rel_tol=tolerance) for pair in zip(a, b, strict=True))


def divergence(launches: Sequence[Sample], name: str) -> Finding | None:
    for sample in (sample for sample in launches if _DIVERGED in sample.notes):
        seen = f"With {name} the job diverges: {sample.notes[_DIVERGED]}."
        return Finding("error", "losses", seen, "Check its data, weights and precision.", code="losses-not-finite")
    return None


def obstacle_to_comparing(baseline: Sequence[Sample], name: str, tolerance: float = LOSS_TOLERANCE) -> Finding | None:
    """Why nothing can be compared with these launches of one config, which all worked."""
    if diverged := divergence(baseline, name):
        return diverged
    if not all(any(_results(sample)) for sample in baseline):
        seen = f"With {name} the job showed no loss or output other than 0, so no other config can be checked."
        fix = "Let it pass its loss to `backward` or return a tensor, with labels that are not all masked."
    elif not all(_are_same(baseline[0], sample, tolerance) for sample in baseline):
        seen = f"With {name} the job has other losses in each launch, so no other config can be checked."
        fix = "Seed its data order and its model, and run this again."
    else:
        return None
    return Finding("error", "losses", seen, fix, code="losses-unrepeatable")


def losses_agree(baseline: Sequence[Sample], other: Sequence[Sample], tolerance: float = LOSS_TOLERANCE) -> bool | None:
    """Of launches that worked. None if there is nothing to go by."""
    if not baseline or not other or obstacle_to_comparing(baseline, "", tolerance):
        return None
    return all(_are_same(baseline[0], sample, tolerance) for sample in other)
