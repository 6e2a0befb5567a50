"""Reading a launch back from its sample: its tuning, its phases, and whether it computed what another did."""

import math
from collections.abc import Sequence
from statistics import median

from pydantic import TypeAdapter

from nvmebench.experiments.profile.steps import PhaseShare, phases_of, transfers_of
from nvmebench.findings import Finding
from nvmebench.runs.best import Tuning
from nvmebench.search.samples import Sample
from nvmebench.units import format_duration, format_size

PEAK_RAM, PEAK_GPU, LOSSES, OUTPUTS = "peak_ram_bytes", "peak_gpu_bytes", "losses", "outputs"
UNREPEATABLE_LOSSES = Finding(
    "warning",
    "losses",
    "The losses could not be compared: the job showed none, or other ones in each launch of one config.",
    "Seed its data order and its model, and run this again.",
    code="losses-unrepeatable",
)
_TUNING = TypeAdapter(Tuning)
# bf16 has eight bits, and another order of additions can change the last.
_LOSS_TOLERANCE = 0.01
# Of their norm. No mean evens out their rounding, which adds up over the layers.
_OUTPUT_TOLERANCE = 0.03


def tuning_of(sample: Sample) -> Tuning:
    return _TUNING.validate_json(sample.notes["tuning"])


def is_launch(sample: Sample) -> bool:
    """Whether a stored sample has all that `Command.sample` gives it."""
    try:
        tuning_of(sample)
        return bool(
            sample.error or (phases_in(sample) and sample.series[PEAK_RAM][0] > 0 <= sample.series[PEAK_GPU][0])
        )
    except (LookupError, ValueError):
        return False


def phases_in(sample: Sample) -> dict[str, PhaseShare]:
    ranks = range(len(sample.series["forward seconds"]))
    return dict(phases_of(sample, transfers_of(sample, ranks)).items())


def io_share(samples: Sequence[Sample]) -> float:
    return median(sum(phase.wait_seconds for phase in phases_in(one).values()) / one.seconds for one in samples)


def _same_losses(first: Sample, second: Sample) -> bool:
    """Of a job that does not train, the outputs."""
    kind = LOSSES if first.series.get(LOSSES) else OUTPUTS
    a, b = first.series.get(kind, ()), second.series.get(kind, ())
    if len(a) != len(b):
        return False
    if kind == OUTPUTS:
        return math.dist(a, b) <= _OUTPUT_TOLERANCE * math.hypot(*a)
    return all(math.isclose(*pair, rel_tol=_LOSS_TOLERANCE) for pair in zip(a, b, strict=True))


def losses_agree(baseline: Sequence[Sample], other: Sequence[Sample]) -> bool | None:
    """Of launches that worked. None if there is nothing to go by, or if the baseline does not repeat its own."""
    if not baseline or not other or not any(baseline[0].series.get(LOSSES) or baseline[0].series.get(OUTPUTS, ())):
        return None
    if not all(_same_losses(baseline[0], one) for one in baseline):
        return None
    return all(_same_losses(baseline[0], one) for one in other)


def outcome_of(sample: Sample) -> str:
    return (
        sample.error
        or f"{format_duration(sample.seconds)} a step, in {format_size(sample.series[PEAK_RAM][0])} of RAM."
    )
