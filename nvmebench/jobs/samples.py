"""Reading a launch back from its sample: its tuning, its phases and its peaks."""

from collections.abc import Sequence
from statistics import median

from pydantic import TypeAdapter

from nvmebench.change import Change
from nvmebench.jobs.steps import PhaseShare, phases_of, transfers_of
from nvmebench.search.samples import Sample
from nvmebench.units import format_duration, format_size

PEAK_RAM, PEAK_GPU = "peak_ram_bytes", "peak_gpu_bytes"
_TUNING = TypeAdapter(Change)


def tuning_of(sample: Sample) -> Change:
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


def outcome_of(sample: Sample) -> str:
    return (
        sample.error
        or f"{format_duration(sample.seconds)} a step, in {format_size(sample.series[PEAK_RAM][0])} of RAM."
    )
