"""What a sweep is to search, and all that comes before the search: probes for a limit, calibration and pages."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from nvmebench.aio_setting import Setting
from nvmebench.drive import finals, huge_pages
from nvmebench.drive.candidates import (
    by_promise,
)
from nvmebench.drive.drive_limit import LimitProbes, describe_limit, read_limit
from nvmebench.drive.plan import AioPlan, Limits, Strategy, TransferCosts
from nvmebench.drive.sizing import Calibration, Sizing, as_recorded, first_size, size_streams
from nvmebench.search.budget import TYPICAL, spent_on
from nvmebench.search.samples import SEARCH_STAGES, SampleSize
from nvmebench.search.session import Session, TooManyFailures

# Shares of the budgets: kept for a steady stream; left to libaio when GDS is tried too; the most for choosing pages.
SUSTAINED_SHARE, _SHARE_BESIDE_GDS, _MAX_PAGES_SHARE = 0.5, 0.6, 0.25
# If so many settings fail to calibrate, the baseline does it.
_MAX_REFERENCES = 2
# A baseline that is this many times slower than the reference will not be chosen, so it does not choose the memory.
_POOR_BASELINE_RATIO = 1.5
# Their numbers tell them from calibration's other samples. A tight budget does without them.
_REHEARSAL_ROUNDS, _MIN_TRIALS_TO_REHEARSE = range(100, 103), 60
DECIDING_STAGES = (finals.STAGE, "gds", "confirm")


@dataclass(frozen=True)
class SearchSpec:
    # On libaio.
    settings: Sequence[Setting]
    baseline: Setting
    limits: Limits
    strategy: Strategy = "race"
    # Each has its twin in `settings`.
    gds_settings: Sequence[Setting] = ()
    huge_pages: bool = False
    # The stream goes on until its speed is steady.
    sustain: bool = False
    # The write budget is our own choice, and may grow to what a limited drive needs.
    budget_may_grow: bool = False
    # The user has set no time budget.
    time_may_grow: bool = False
    has_long_credit: bool = False


def prepare(session: Session, costs: TransferCosts, spec: SearchSpec) -> Sizing:
    baseline, limits = spec.baseline.on_libaio, spec.limits
    # They differ in more than the block size, which is seldom why a setting fails.
    unlike: dict[Setting, Setting] = {}
    for setting in by_promise([*spec.settings, baseline]):
        unlike.setdefault(replace(setting, block_size=baseline.block_size), setting)
    references = [*list(unlike.values())[:_MAX_REFERENCES], baseline]
    share = (1 - SUSTAINED_SHARE if spec.sustain else 1) * (_SHARE_BESIDE_GDS if spec.gds_settings else 1)
    # A resumed run keeps what it had decided.
    has_calibrated = any(not sample.request.stream or sample.request.stage != "calibrate" for sample in session.samples)
    session.begin("Calibrating", 0)
    if not has_calibrated:
        size_bytes = first_size(limits, costs.ranks, share)
        smallest_block = min(setting.block_size for setting in (*spec.settings, baseline))
        while not LimitProbes(session, costs, references[0]).run(smallest_block, size_bytes) and len(references) > 1:
            del references[0]
    keys = [setting.key for setting in references]
    limit = read_limit(session.samples, costs.workload, costs.ranks)
    if limit:
        session.observer.say(describe_limit(limit))
        limits = replace(limits, write_budget_bytes=None) if spec.budget_may_grow else limits
        sizing = size_streams(session, costs, limits, limit, reference=keys[0], share=share)
    else:
        sizing = Calibration(session, costs, limits, baseline=baseline.key, references=keys, share=share).run()
    # Huge pages make requests larger and cheaper, which is no help against a limit on bytes.
    if spec.huge_pages and not (limit and limit.read_bytes_per_second):
        sizing = _with_best_pages(session, sizing, baseline.key)
    return sizing if limit else replace(sizing, time_correction=_rehearse(session, sizing))


def _rehearse(session: Session, sizing: Sizing) -> float:
    """Time a few trials as the search will take them. The first also makes the files and the buffer."""
    size, key = sizing.search, sizing.reference
    keep = session.costs.of_trial(size).scaled(_MIN_TRIALS_TO_REHEARSE)
    if not session.taken(*SEARCH_STAGES, *DECIDING_STAGES):
        for number in _REHEARSAL_ROUNDS:
            if all(sample.request.round != number for sample in session.taken("calibrate")):
                session.trial([size.request("calibrate", key, op, number) for op in session.weights], keep)
    timed = [sample for sample in session.taken("calibrate") if sample.request.round in _REHEARSAL_ROUNDS[1:]]
    expected = sum(session.costs.of_request(replace(sample.request, key=TYPICAL)).seconds for sample in timed)
    return spent_on(timed).seconds / expected if expected and all(not sample.error for sample in timed) else 1.0


def _with_best_pages(session: Session, sizing: Sizing, baseline: str) -> Sizing:
    if not session.taken(*SEARCH_STAGES, *DECIDING_STAGES):
        begun = session.taken(huge_pages.STAGE)
        own, other = (huge_pages.pair_seconds(session, sizing.search, key) for key in (baseline, sizing.reference))
        is_poor = own > _POOR_BASELINE_RATIO * other or sizing.search.stream
        key = begun[0].request.key if begun else sizing.reference if is_poor else baseline
        seconds = _MAX_PAGES_SHARE * session.left_after("calibrate").seconds
        with suppress(TooManyFailures):
            huge_pages.try_huge_pages(session, sizing.search, key, seconds)
    trial = huge_pages.deciding_trial(session.samples)
    if not trial or not huge_pages.gains_from_pages(trial, session.samples):
        return sizing

    def on_huge_pages(size: SampleSize) -> SampleSize:
        # A faster stream takes more passes to last as long.
        repeats = {op: math.ceil(count * trial.gain.ratio) for op, count in size.repeats.items()}
        return replace(size, huge_pages=True, repeats=repeats if size.stream else size.repeats)

    return replace(
        sizing,
        search=on_huge_pages(sizing.search).unless_recorded(session.taken(*SEARCH_STAGES)),
        confirmation=as_recorded(on_huge_pages(sizing.confirmation), session.samples),
        bytes_per_second=trial.speeds("challenger")["read"],
    )


def search_spec(plan: AioPlan, settings: Sequence[Setting]) -> SearchSpec:
    on_libaio = [setting for setting in settings if not setting.use_gds]
    runnable = set(on_libaio)
    on_gds = [setting for setting in settings if setting.use_gds and setting.on_libaio in runnable]
    baseline = Setting.from_key(plan.baseline)
    # A resumed run may have been given a budget since.
    limits = replace(plan.limits, write_budget_bytes=plan.write_budget_bytes or plan.limits.write_budget_bytes)
    spec = SearchSpec(on_libaio, baseline, limits, plan.strategy, on_gds, plan.huge_pages, plan.sustain)
    return replace(spec, time_may_grow=not plan.time_budget_seconds)
