"""What comes before a search: looking for a limit on the drive, sizing the samples, and choosing the memory."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from nvmebench.drive import huge_pages
from nvmebench.drive.candidates import by_promise
from nvmebench.drive.drive_limit import LimitProbes, describe_limit, read_limit
from nvmebench.drive.sizing import Calibration, Sizing, first_size
from nvmebench.drive.stream_sizing import size_streams
from nvmebench.drive.transfers.plan import Limits, Strategy, TransferCosts
from nvmebench.search.budget import spent_on
from nvmebench.search.costs import TYPICAL
from nvmebench.search.samples import SEARCH_STAGES, SampleSize
from nvmebench.search.session import Session, TooManyFailures
from nvmebench.settings import Setting

# Shares of the budgets: kept for a sustained run; left to libaio when GDS is tried too; the most for choosing pages.
SUSTAINED_SHARE, _SHARE_BESIDE_GDS, _MAX_PAGES_SHARE = 0.5, 0.6, 0.25
# If so many settings fail to calibrate, the baseline does it.
_MAX_REFERENCES = 2
# A baseline that is this many times slower than the reference will not be chosen, so it does not choose the memory.
_POOR_BASELINE_RATIO = 1.5
# Their numbers tell them from calibration's other samples. A tight budget does without them.
_REHEARSAL_ROUNDS, _MIN_TRIALS_TO_REHEARSE = range(100, 103), 60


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
    sustain: bool = False
    # The write budget is our own choice, and may grow to what a limited drive needs.
    budget_may_grow: bool = False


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
        sizing = _with_best_pages(session, replace(sizing, tries_pages=True), baseline.key)
    return sizing if limit else replace(sizing, time_correction=_rehearse(session, sizing))


def _rehearse(session: Session, sizing: Sizing) -> float:
    """Time a few trials as the search will take them. The first also makes the files and the buffer."""
    size, key = sizing.search, sizing.reference
    keep = session.costs.of_trial(size).scaled(_MIN_TRIALS_TO_REHEARSE)
    if not session.taken(*SEARCH_STAGES, "gds", "confirm"):
        for number in _REHEARSAL_ROUNDS:
            if all(sample.request.round != number for sample in session.taken("calibrate")):
                session.trial([size.request("calibrate", key, op, number) for op in session.weights], keep)
    timed = [sample for sample in session.taken("calibrate") if sample.request.round in _REHEARSAL_ROUNDS[1:]]
    expected = sum(session.costs.of_request(replace(sample.request, key=TYPICAL)).seconds for sample in timed)
    return spent_on(timed).seconds / expected if expected and all(not sample.error for sample in timed) else 1.0


def _with_best_pages(session: Session, sizing: Sizing, baseline: str) -> Sizing:
    if not session.taken(*SEARCH_STAGES, "gds", "confirm"):
        begun = session.taken(huge_pages.STAGE)
        own, other = (huge_pages.pair_seconds(session, sizing.search, key) for key in (baseline, sizing.reference))
        is_poor = own > _POOR_BASELINE_RATIO * other or sizing.search.stream
        key = begun[0].request.key if begun else sizing.reference if is_poor else baseline
        seconds = _MAX_PAGES_SHARE * session.left_after("calibrate").seconds - sum(one.spent_seconds for one in begun)
        with suppress(TooManyFailures):
            huge_pages.try_huge_pages(session, sizing.search, key, seconds)
    trial = huge_pages.deciding_trial(session.samples)
    if not trial or not huge_pages.gains_from_pages(trial):
        return sizing

    def on_huge_pages(size: SampleSize, *stages: str) -> SampleSize:
        # A faster stream takes more passes to last as long.
        repeats = {op: math.ceil(count * trial.gain.ratio) for op, count in size.repeats.items()}
        size = replace(size, huge_pages=True, repeats=repeats if size.stream else size.repeats)
        return size.unless_recorded(session.taken(*stages))

    return replace(
        sizing,
        search=on_huge_pages(sizing.search, *SEARCH_STAGES),
        confirmation=on_huge_pages(sizing.confirmation, "confirm"),
        bytes_per_second=trial.speeds("challenger")["read"],
    )
