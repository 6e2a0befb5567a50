"""The stages of a sweep in order, from calibration to the sustained run, and how they share the budgets."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from nvmebench.aio_setting import Setting
from nvmebench.drive import gds, huge_pages
from nvmebench.drive.candidates import KEEPS_LAYOUT, KEEPS_THRESHOLD, by_promise, candidates_of, one_of_each_block_size
from nvmebench.drive.conclusion import ALTERNATIVE_STAGE
from nvmebench.drive.drive_limit import LimitProbes, describe_limit, read_limit
from nvmebench.drive.plan import AioPlan, Limits, Strategy, TransferCosts
from nvmebench.drive.sizing import Calibration, Sizing, first_size, size_streams
from nvmebench.drive.sustained import sustain
from nvmebench.search.budget import NOTHING, TYPICAL, Budget, BudgetSpent, spent_on
from nvmebench.search.candidates import CandidateSet
from nvmebench.search.comparison import read_comparison
from nvmebench.search.confirm import MAX_PAIRS, RESERVED_PAIRS, Pairing, compare, confirm, confirmation_reserve
from nvmebench.search.grid import ROUNDS, grid
from nvmebench.search.race import Race, screening_samples, trials_for
from nvmebench.search.ranking import rank
from nvmebench.search.samples import SEARCH_STAGES, SampleSize
from nvmebench.search.session import Session, TooManyFailures
from nvmebench.search.stats import EARLY_LOOKS
from nvmebench.units import format_size, format_speed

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


def search_spec(plan: AioPlan, settings: Sequence[Setting]) -> SearchSpec:
    on_libaio = [setting for setting in settings if not setting.use_gds]
    runnable = set(on_libaio)
    on_gds = [setting for setting in settings if setting.use_gds and setting.on_libaio in runnable]
    baseline = Setting.from_key(plan.baseline)
    return SearchSpec(on_libaio, baseline, plan.limits, plan.strategy, on_gds, plan.huge_pages, plan.sustain)


# The search is cut short so as to stay within this many times what was announced.
_FORECAST_MARGIN = 1.5
# On a drive with a limit, settings either reach it or fall far short, so few trials tell them apart.
_TRIALS_EACH_IF_LIMITED = 1
# A stream lasts long enough to vary little.
_MAX_STREAM_PAIRS = 10


def search_settings(session: Session, costs: TransferCosts, spec: SearchSpec) -> None:
    """Calibrate, search, confirm, and try what may add to the verdict: each as far as the session lacks it."""
    _Stages(session, costs, spec, prepare(session, costs, spec)).run()


class _Stages:
    def __init__(self, session: Session, costs: TransferCosts, spec: SearchSpec, sizing: Sizing) -> None:
        self._session, self._costs, self._spec, self._sizing = session, costs, spec, sizing
        self._baseline = spec.baseline.on_libaio.key
        self._candidates = candidates_of(
            spec.settings,
            spec.baseline.on_libaio,
            costs.workload.largest_tensor_bytes(sizing.search.size_bytes),
            sampled={sample.request.key for sample in session.taken(*SEARCH_STAGES)},
        )
        self._measured_as = CandidateSet(self._candidates).measured_as
        self._reference = self._measured_as[sizing.reference]
        self._entrants, self._trials = self._candidates, trials_for(len(self._candidates))
        if spec.strategy == "grid":
            self._trials = ROUNDS * len(self._candidates)
        elif sizing.search.stream:
            self._entrants = one_of_each_block_size(self._candidates, self._baseline)
            self._trials = _TRIALS_EACH_IF_LIMITED * len(self._entrants)
        spare = session.left_after("calibrate", huge_pages.STAGE)
        self._for_sustained = spare.scaled(SUSTAINED_SHARE) if spec.sustain else NOTHING
        self._forecast = self._expected_cost().at_most(spare)
        self._unannounced = (spare - self._forecast.scaled(_FORECAST_MARGIN)).at_least(NOTHING)
        self._after_confirmation = self._for_sustained + self._unannounced
        self._spare = spare - self._for_sustained
        self._for_comparisons = NOTHING

    def run(self) -> None:
        session = self._session
        self._announce()
        if not session.taken("confirm"):
            reserve = self._search_reserve()
            if not session.taken("gds", "paths"):
                self._search(reserve)
        reserve = self._after_confirmation + self._for_new_files()
        confirm(session, self._spec.baseline.key, self._choose_challenger, self._pairing_for, reserve)
        with suppress(BudgetSpent, TooManyFailures):  # The verdict stands, and the result says what is missing.
            self._follow_up()

    def _expected_cost(self) -> Budget:
        """Of all that follows calibration."""
        session, sizing, spec = self._session, self._sizing, self._spec
        costs, size = session.costs, sizing.search
        cost = costs.of_trial(size).scaled(self._trials)
        if spec.strategy == "race" and "read" in session.weights:
            screening = costs.of_request(size.request("screen", TYPICAL, "read"))
            cost += screening.scaled(screening_samples(len(self._entrants)))
        pair = costs.of_trial(sizing.confirmation) + costs.of_trial(sizing.confirmation, self._baseline)
        cost += pair.scaled(EARLY_LOOKS[0] if size.stream else RESERVED_PAIRS)
        cost = Budget(cost.seconds * sizing.time_correction, cost.written_bytes)
        if spec.gds_settings or spec.baseline.use_gds:
            processes = len(spec.gds_settings) + gds.COMPARISONS * 2 * gds.PROCESS_PAIRS
            cost += costs.of_trial(size, fresh_process=True).scaled(processes)
        return cost + self._for_new_files() + self._for_sustained

    def _announce(self) -> None:
        sizing, session = self._sizing, self._session
        sizes = format_size(sizing.search.size_bytes)
        if sizing.confirmation.size_bytes != sizing.search.size_bytes:
            sizes += f" ({format_size(sizing.confirmation.size_bytes)} to confirm)"
        memory = " on huge pages" if sizing.search.huge_pages else ""
        so_far = session.budget - session.left_after("calibrate", huge_pages.STAGE)
        session.observer.say(
            f"Calibrated at {format_speed(sizing.bytes_per_second)}{memory}: transfers of {sizes}, at which "
            f"{len(self._candidates)} settings differ.\n"
            f"Measuring will take about {so_far + self._forecast}, or less if the answer is plain early. "
            f"Limits: {session.budget}."
        )

    def _for_new_files(self) -> Budget:
        """The confirmation needs files of its own if it runs at another size."""
        size_bytes = self._sizing.confirmation.size_bytes
        is_same = size_bytes == self._sizing.search.size_bytes
        return NOTHING if is_same else Budget(0, self._costs.setup_bytes(size_bytes))

    def _search_reserve(self) -> Budget:
        session, sizing, baseline = self._session, self._sizing, self._baseline
        if self._spec.gds_settings:
            count = len(self._spec.gds_settings)
            self._for_comparisons, for_trials = gds.reserves(session, sizing.search, baseline, count, self._spare)
            for_verdict = self._for_comparisons + for_trials
        else:
            for_verdict = confirmation_reserve(session, self._pairing_for(baseline), baseline, self._spare)
        return self._for_sustained + self._for_new_files() + for_verdict

    def _search(self, reserve: Budget) -> None:
        session, size = self._session, self._sizing.search
        if self._spec.strategy == "grid":  # Every setting was asked for, so only the budgets may cut it short.
            grid(session, size, self._candidates, reserve)
            return
        cut_off = reserve + self._unannounced
        Race(
            session,
            size,
            self._entrants,
            baseline=self._baseline,
            reference=self._reference,
            reserve=reserve,
            cut_off=cut_off,
        ).run(self._trials)

    def _choose_challenger(self) -> str:
        ranking = rank(self._candidates, self._session.weights, self._session.samples)
        challenger = ranking.challenger(self._baseline, self._reference)
        if not self._spec.gds_settings:
            return challenger
        return gds.choose_path(
            self._session,
            self._sizing.search,
            {setting.key: self._measured_as[setting.on_libaio.key] for setting in self._spec.gds_settings},
            ranking,
            baseline=self._baseline,
            bounce=challenger,
            reserve=self._for_sustained + self._for_comparisons,
        )

    def _pairing_for(self, challenger: str) -> Pairing:
        size = self._sizing.confirmation
        if self._spec.baseline.use_gds or Setting.from_key(challenger).use_gds:
            return gds.process_pairing(size)
        return Pairing(size, sequential=True, max_pairs=_MAX_STREAM_PAIRS if size.stream else MAX_PAIRS)

    def _confirm_alternatives(self, chosen: str) -> None:
        """`apply` writes one of these where the chosen setting would spoil a resume, but only if it is confirmed."""
        session, done = self._session, {self._baseline, self._measured_as.get(chosen)}
        ranking = rank(self._candidates, session.weights, session.samples)
        of_chosen = next((one.groups for one in self._candidates if one.key == self._measured_as.get(chosen)), ())
        for group in (group for group in (KEEPS_LAYOUT, KEEPS_THRESHOLD) if group not in of_chosen):
            if (key := ranking.best_in(group, self._baseline)) not in done:
                done.add(key)
                stage, label = ALTERNATIVE_STAGE + group, f"Confirming the best that keeps the {group}"
                pairing = Pairing(self._sizing.confirmation, stage, max_pairs=EARLY_LOOKS[0], label=label)
                with suppress(BudgetSpent, TooManyFailures):
                    compare(session, pairing, self._baseline, key, self._for_sustained)

    def _follow_up(self) -> None:
        session, spec, sizing = self._session, self._spec, self._sizing
        outcome = read_comparison(session.samples, "confirm", session.weights)
        improved = outcome and outcome.gain.improved
        chosen = Setting.from_key(outcome.keys["challenger"]).on_libaio.key if outcome and improved else self._baseline
        self._confirm_alternatives(chosen)
        if sizing.tries_pages:
            for key in dict.fromkeys([chosen, self._baseline]):
                seconds = (session.left - self._after_confirmation).seconds
                huge_pages.try_huge_pages(session, sizing.confirmation, key, seconds)
        if spec.sustain:
            sustain(session, chosen, sizing.search, self._costs.ranks, spec.limits.largest_bytes)
