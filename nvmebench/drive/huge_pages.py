"""Comparing ordinary and transparent huge pages, by reading into a new buffer for every sample."""

import math
from collections.abc import Sequence
from dataclasses import replace

from nvmebench.aio_setting import Setting
from nvmebench.search.budget import spent_on
from nvmebench.search.comparison import Comparison, read_comparison
from nvmebench.search.confirm import MIN_PAIRS, take_pairs
from nvmebench.search.samples import Request, Sample, SampleSize, Side, in_stages
from nvmebench.search.session import Session
from nvmebench.search.stats import WORTHWHILE_RATIO, Gain, is_decided

# The ordinary side of the first trial has memory like most launches of a job. That of the second has pages that were
# just freed, which a job's buffers get in some launches.
STAGE, JUST_FREED_STAGE = STAGES = "pages", "pages-just-freed"
# Such pages make up only a part of a job's buffers, so a smaller gain over them is of no use.
_JUST_FREED_RATIO = 1.25
_MAX_PAIRS = 10
_PASSES = 2
# Each buffer is also locked, and read into once to warm up.
_LOCK_SECONDS_PER_BYTE = 0.5e-9


def _request(size: SampleSize, key: str, side: Side, stage: str = STAGE) -> Request:
    repeats = size.repeats if size.stream else {"read": _PASSES}
    return replace(size, repeats=repeats, huge_pages=side == "challenger").request(stage, key, "read")


def pair_seconds(session: Session, size: SampleSize, key: str) -> float:
    request = _request(size, key, "baseline")
    warm_up = session.costs.of_request(replace(request, repeats=1, stream=None)).seconds
    setup = warm_up + _LOCK_SECONDS_PER_BYTE * size.size_bytes
    return 2 * (session.costs.of_request(request).seconds + setup)


def _try(session: Session, size: SampleSize, key: str, stage: str, seconds: float) -> None:
    """With ordinary pages as the baseline, if `seconds` pays for enough pairs."""
    own = [sample for sample in session.taken(stage) if sample.request.key == key]
    size = size.unless_recorded(own)
    pairs = int(min(_MAX_PAIRS, (seconds + spent_on(own).seconds) / pair_seconds(session, size, key)))

    def is_over() -> bool:
        outcome = read_pages(session.samples, key, stage)
        return bool(outcome and is_decided(outcome.gain))

    def requests_for(side: Side, number: int) -> list[Request]:
        return [_request(size, key, side, stage)]

    if pairs >= MIN_PAIRS and key not in session.failed:
        take_pairs(session, "Trying huge pages", pairs, requests_for, lambda: math.inf, is_over=is_over)


def try_huge_pages(session: Session, size: SampleSize, key: str, seconds: float) -> None:
    """Until a trial shows a gain or a loss. `seconds` is for all trials, with what a resumed run has spent on them."""
    for stage in STAGES:
        _try(session, size, key, stage, seconds - spent_on(session.taken(*STAGES)).seconds)
        trial = read_pages(session.samples, key, stage)
        if not trial or _shows_gain(trial) or trial.gain.high * WORTHWHILE_RATIO < 1:
            return


def read_pages(samples: Sequence[Sample], key: str, stage: str = STAGE) -> Comparison | None:
    """Ordinary pages against huge ones, with one setting."""
    key = Setting.from_key(key).on_libaio.key
    return read_comparison([sample for sample in samples if sample.request.key == key], stage, {"read": 1.0})


def _shows_gain(trial: Comparison, least_ratio: float = 1.0) -> bool:
    """And the buffers really got huge pages."""
    huge = (sample for sample in trial.samples if sample.request.huge_pages)
    return trial.gain.improved and trial.gain.ratio >= least_ratio and all(one.notes.huge_bytes != 0 for one in huge)


def gain_over_freed_pages(samples: Sequence[Sample]) -> Gain | None:
    """Only if it is large enough to advise huge pages for."""
    trial = read_comparison(samples, JUST_FREED_STAGE, {"read": 1.0})
    return trial.gain if trial and _shows_gain(trial, _JUST_FREED_RATIO) else None


def gains_from_pages(trial: Comparison | None, samples: Sequence[Sample]) -> bool:
    """Whether a job does in every launch, by `trial`, or at least in those in which it gets freed pages."""
    return bool((trial and _shows_gain(trial)) or gain_over_freed_pages(samples))


def deciding_trial(samples: Sequence[Sample]) -> Comparison | None:
    """The one that came before the search, and chose its memory. The oldest stored runs have none."""
    later = (number for number, sample in enumerate(samples) if sample.request.stage not in ("calibrate", *STAGES))
    before = in_stages(samples[: next(later, len(samples))], STAGE)
    return read_pages(before, before[0].request.key) if before else None
