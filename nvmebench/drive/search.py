"""The stages of a sweep in order, and how the budgets are shared between them."""

from contextlib import suppress

from nvmebench.drive import gds, huge_pages
from nvmebench.drive.candidates import KEEPS_LAYOUT, KEEPS_THRESHOLD, candidates_of, one_of_each_block_size
from nvmebench.drive.preparation import SUSTAINED_SHARE, SearchSpec, prepare
from nvmebench.drive.sizing import Sizing
from nvmebench.drive.sustained import sustain
from nvmebench.drive.transfers.experiment import ALTERNATIVE_STAGE
from nvmebench.drive.transfers.plan import TransferCosts
from nvmebench.search.budget import NOTHING, Budget, BudgetSpent
from nvmebench.search.candidates import CandidateSet
from nvmebench.search.comparison import read_comparison
from nvmebench.search.confirm import MAX_PAIRS, RESERVED_PAIRS, Pairing, compare, confirm, confirmation_reserve
from nvmebench.search.costs import TYPICAL
from nvmebench.search.grid import ROUNDS, grid
from nvmebench.search.race import Race, screening_samples, trials_for
from nvmebench.search.ranking import rank
from nvmebench.search.samples import SEARCH_STAGES
from nvmebench.search.session import Session, TooManyFailures
from nvmebench.search.stats import EARLY_LOOKS
from nvmebench.settings import Setting
from nvmebench.units import format_size, format_speed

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
