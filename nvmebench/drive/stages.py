"""The stages of a sweep in order, from the screening to the stream at the end, and how they share the budgets."""

from contextlib import suppress
from dataclasses import replace

from nvmebench.aio_setting import Setting
from nvmebench.drive import finals, gds, huge_pages, sustained
from nvmebench.drive.candidates import (
    KEEPS_LAYOUT,
    KEEPS_THRESHOLD,
    candidates_of,
    groups_of,
    one_of_each_block_size,
)
from nvmebench.drive.conclusion import ALTERNATIVE_STAGE
from nvmebench.drive.drops import CREDIT_STAGE, EARLY_STAGES, Drop, after_drops, since_last_drop
from nvmebench.drive.job_scale import JOB_TRIALS, common_written_bytes
from nvmebench.drive.plan import DEFAULT_SECONDS, MAX_WRITE_BUDGET, TransferCosts
from nvmebench.drive.preparation import DECIDING_STAGES, SUSTAINED_SHARE, SearchSpec, prepare
from nvmebench.drive.resizing import size_after
from nvmebench.drive.sizing import Sizing
from nvmebench.search.budget import NOTHING, TYPICAL, Budget, BudgetSpent
from nvmebench.search.candidates import Candidate, CandidateSet
from nvmebench.search.comparison import read_comparison
from nvmebench.search.confirm import (
    MAX_PAIRS,
    MIN_PAIRS,
    RESERVED_PAIRS,
    Pairing,
    compare,
    confirm,
    confirmation_reserve,
    pair_allowance,
    resume_allowance,
)
from nvmebench.search.grid import ROUNDS, grid
from nvmebench.search.race import Race, screening_samples, trials_for
from nvmebench.search.ranking import Ranking, rank
from nvmebench.search.samples import SEARCH_STAGES, SampleSize
from nvmebench.search.session import Session, TooManyFailures
from nvmebench.search.stats import EARLY_LOOKS
from nvmebench.units import format_size, format_speed

# The search is cut short so as to stay within this many times what was announced.
_FORECAST_MARGIN = 1.5
# On a drive with a limit, settings either reach it or fall far short, so few trials tell them apart.
_TRIALS_EACH_IF_LIMITED = 1
# A stream, or a sample after a drop, lasts long enough to vary little.
_MAX_STREAM_PAIRS = 10
# A drive that keeps slowing down is followed so far.
_MAX_DROPS = 2
_KEPT_STREAM_SHARE = 0.5
# A round of the stream reads no write back by itself, and so takes this share of a trial's time.
_STREAM_TIME_SHARE = 0.7


def search_settings(session: Session, costs: TransferCosts, spec: SearchSpec) -> None:
    """Calibrate, screen, decide at the job's size, and see whether that lasts: each as far as the session lacks it."""
    session.samples = since_last_drop(session.samples)
    _Stages(session, costs, spec, prepare(session, costs, spec)).run()


class _Stages:
    def __init__(self, session: Session, costs: TransferCosts, spec: SearchSpec, sizing: Sizing) -> None:
        self._session, self._costs, self._spec, self._sizing = session, costs, spec, sizing
        self._baseline = spec.baseline.on_libaio.key
        self._candidates = self._candidates_at(sizing.search, *SEARCH_STAGES)
        self._measured_as = CandidateSet(self._candidates).measured_as
        self._reference = self._measured_as[sizing.reference]
        self._entrants, self._trials = self._candidates, trials_for(len(self._candidates))
        if spec.strategy == "grid":
            self._trials = ROUNDS * len(self._candidates)
        elif sizing.search.stream:
            self._entrants = one_of_each_block_size(self._candidates, self._baseline)
            self._trials = _TRIALS_EACH_IF_LIMITED * len(self._entrants)
        # Of all that follows the screening.
        self._size = sizing.confirmation
        self._run_bytes = common_written_bytes(costs.workload) * spec.limits.drives
        spare = session.left_after("calibrate", *huge_pages.STAGES)
        self._for_stream = sizing.for_stream.at_least(spare.scaled(SUSTAINED_SHARE) if spec.sustain else NOTHING)
        self._forecast = self._expected_cost().at_most(spare)
        self._unannounced = (spare - self._forecast.scaled(_FORECAST_MARGIN)).at_least(NOTHING)
        self._spare = spare - self._for_stream - sizing.for_files
        self._for_comparisons = NOTHING
        self._may_be_on_credit = spec.has_long_credit

    def _candidates_at(self, size: SampleSize, *stages: str) -> list[Candidate]:
        return candidates_of(
            self._spec.settings,
            self._spec.baseline.on_libaio,
            self._costs.workload.largest_tensor_bytes(size.size_bytes),
            sampled={sample.request.key for sample in self._session.taken(*stages)},
        )

    def run(self) -> None:
        session = self._session
        self._announce()
        if not session.taken("confirm"):
            reserve = self._search_reserve()
            if not session.taken(*DECIDING_STAGES, "paths"):
                self._search(reserve)
        if any(sample.request.stage not in EARLY_STAGES for sample in session.samples):
            self._fit_resumed_run()
        while (drop := self._decide_and_sustain()) and self._size.drops < _MAX_DROPS and self._begin_again(drop):
            pass
        last = session.samples[-1].request
        if last.stage in (sustained.STAGE, CREDIT_STAGE):
            with suppress(BudgetSpent, TooManyFailures):
                session.trial(sustained.read_back_requests(session, self._costs, self._size, last.key), NOTHING)

    def _fit_resumed_run(self) -> None:
        """The files have to be written again, and fewer of them if the budget is short by now."""
        session, size = self._session, self._size
        if size.drops:
            self._for_stream = self._unannounced = NOTHING
            self._make_room(self._cost_of_deciding_again(size) + self._sizing.for_files)
        room = (session.left - session.costs.of_trial(size).scaled(2 * MIN_PAIRS)).scaled(1 / 3)
        sets = int(room.written_bytes / self._costs.setup_bytes(size.size_bytes))
        self._size = replace(size, file_sets=max(1, min(size.file_sets, sets)))

    def _decide_and_sustain(self) -> Drop | None:
        session, spec = self._session, self._spec
        if self._has_finals and not session.taken("gds", "confirm"):
            self._finals().run(self._for_stream + self._for_verdict(MIN_PAIRS))
        try:
            self._confirm()
        except BudgetSpent:  # The drive may have slowed down since the budgets were planned.
            if not (
                spec.time_may_grow and spec.limits.job and self._make_room(self._cost_of_deciding_again(self._size))
            ):
                raise
            self._confirm()
        with suppress(BudgetSpent, TooManyFailures):  # The verdict stands, and the result says what is missing.
            outcome = read_comparison(session.samples, "confirm", session.weights)
            chosen = outcome.keys["challenger"] if outcome and outcome.gain.improved else spec.baseline.key
            if not session.taken(sustained.STAGE):
                self._confirm_alternatives(Setting.from_key(chosen).on_libaio)
            if length := self._stream_length():
                return sustained.sustain(session, self._costs, chosen, self._size, length, self._make_room)
        return None

    def _confirm(self) -> None:
        """An open verdict may take from the stream: its pairs keep the drive just as busy."""
        # What is kept for a resume goes to the stream if there is none.
        kept = self._for_stream.scaled(_KEPT_STREAM_SHARE) - resume_allowance(self._session, self._size)
        reserve = kept.at_least(NOTHING) + self._unannounced + self._for_files()
        confirm(self._session, self._spec.baseline.key, self._choose_challenger, self._pairing_for, reserve)

    def _stream_length(self) -> sustained.Length | None:
        spec, job, drops = self._spec, self._spec.limits.job, self._size.drops
        if not (job or spec.sustain):
            return None
        steady_seconds = sustained.CREDIT_SECONDS if self._may_be_on_credit else sustained.CACHE_SECONDS
        return sustained.Length(
            stream_bytes=job.stream_bytes * self._costs.ranks if job and (job.is_known or not drops) else 0,
            is_promised=bool(job and job.is_known),
            run_bytes=self._run_bytes,
            steady_seconds=steady_seconds if spec.sustain else None,
        )

    def _make_room(self, needed: Budget) -> bool:
        """Raise the budgets that the user did not set, within their caps. Returns whether `needed` is left then."""
        session, limits, budget = self._session, self._spec.limits, self._session.budget
        most = Budget(
            DEFAULT_SECONDS if self._spec.time_may_grow else budget.seconds,
            budget.written_bytes if limits.write_budget_bytes else MAX_WRITE_BUDGET * limits.drives,
        )
        session.budget = budget.at_least((budget - session.left + needed.scaled(_FORECAST_MARGIN)).at_most(most))
        return needed.times_in(session.left) >= 1

    def _cost_of_deciding_again(self, size: SampleSize, trial_seconds: float = 0.0) -> Budget:
        trials = finals.WRITES + 2 * MIN_PAIRS + sustained.MIN_ROUNDS
        trial = self._session.costs.of_trial(size).at_least(Budget(trial_seconds, 0))
        return trial.scaled(trials) + self._cost_of_gds(size)

    def _begin_again(self, drop: Drop) -> bool:
        """Set aside what was decided before the drop, if the budgets pay for another verdict."""
        session = self._session
        # Both directions may be as slow as the sample that was taken last.
        seconds = len(session.weights) * max(sample.spent_seconds for sample in session.samples[-2:])
        self._make_room(self._cost_of_deciding_again(self._size))
        try:
            size = size_after(drop, session, self._costs, self._size)
        except (BudgetSpent, TooManyFailures):
            return False
        trial = session.costs.of_trial(size).at_least(Budget(seconds, 0))
        self._make_room(self._cost_of_deciding_again(size, seconds))
        if not self._make_room(trial.scaled(2 * MIN_PAIRS + sustained.MIN_ROUNDS) + self._cost_of_gds(size)):
            return False
        session.observer.say(
            f"The drive's {drop.op}s have slowed from "
            f"{format_speed(drop.bytes_per_second_before)} to {format_speed(drop.bytes_per_second_after)}. "
            f"Deciding again at that speed. Limits: {session.budget}."
        )
        session.samples = after_drops(session.samples, size.drops)
        self._may_be_on_credit &= drop.is_since_screening
        self._size, self._for_stream, self._unannounced = size, trial.scaled(sustained.MIN_ROUNDS), NOTHING
        return True

    @property
    def _has_finals(self) -> bool:
        return bool(self._spec.limits.job) and (
            self._size.drops > 0 or self._size.size_bytes > self._sizing.search.size_bytes
        )

    def _cost_of_gds(self, size: SampleSize) -> Budget:
        if not (self._spec.gds_settings or self._spec.baseline.use_gds):
            return NOTHING
        processes = len(self._spec.gds_settings) + gds.COMPARISONS * 2 * gds.PROCESS_PAIRS
        return self._session.costs.of_trial(size, fresh_process=True).scaled(processes)

    def _cost_of_finals(self) -> Budget:
        return self._session.costs.of_trial(self._size).scaled(finals.WRITES if self._has_finals else 0)

    def _cost_of_screening(self) -> Budget:
        session, size = self._session, self._sizing.search
        cost = session.costs.of_trial(size).scaled(self._trials)
        if self._spec.strategy == "race" and "read" in session.weights:
            read = session.costs.of_request(size.request("screen", TYPICAL, "read"))
            cost += read.scaled(screening_samples(len(self._entrants)))
        return cost

    def _expected_cost(self) -> Budget:
        """Of all that follows calibration."""
        session, sizing, spec = self._session, self._sizing, self._spec
        costs, size = session.costs, sizing.search
        cost = self._cost_of_screening() + self._cost_of_finals()
        pair = costs.of_trial(self._size) + costs.of_trial(self._size, self._baseline)
        cost += pair.scaled(EARLY_LOOKS[0] if size.stream else EARLY_LOOKS[1] if self._has_finals else RESERVED_PAIRS)
        cost = Budget(cost.seconds * sizing.time_correction, cost.written_bytes) + self._cost_of_gds(self._size)
        spare, trial = session.left_after("calibrate", *huge_pages.STAGES), costs.of_trial(self._size)
        cost = (
            cost.scaled(min(1, max(0, cost.times_in(spare - sizing.for_files - self._for_stream)))) + sizing.for_files
        )
        if spec.sustain or not (spec.limits.job and trial.written_bytes):
            return cost + self._for_stream
        if not self._size.stream:
            trial = replace(trial, seconds=trial.seconds * _STREAM_TIME_SHARE)
        # The stream takes what the rest leaves unwritten, as far as the time lasts.
        stream_bytes = max(self._for_stream.written_bytes, self._run_bytes - cost.written_bytes)
        return cost + trial.scaled(max(0, trial.times_in(Budget(spare.seconds - cost.seconds, stream_bytes))))

    def _announce(self) -> None:
        sizing, session, size = self._sizing, self._session, self._size
        sizes = (
            f"transfers of {format_size(sizing.search.size_bytes)}, at which {len(self._candidates)} settings differ"
        )
        if size.size_bytes != sizing.search.size_bytes:
            sizes += f", and of {format_size(size.size_bytes)} to decide"
        if size.file_sets > 1:
            sizes += f", over {format_size(size.file_sets * self._costs.setup_bytes(size.size_bytes))} of files"
        memory = " on huge pages" if sizing.search.huge_pages else ""
        so_far = session.budget - session.left_after("calibrate", *huge_pages.STAGES)
        session.observer.say(
            f"Calibrated at {format_speed(sizing.bytes_per_second)}{memory}: {sizes}.\n"
            f"Measuring will take about {so_far + self._forecast}. Limits: {session.budget}."
        )

    def _for_files(self) -> Budget:
        return NOTHING if self._session.taken(*DECIDING_STAGES) else self._sizing.for_files

    def _for_verdict(self, pairs: int) -> Budget:
        """What the comparisons need: under GDS all of it, and otherwise so many pairs."""
        session, count = self._session, len(self._spec.gds_settings)
        if not count:
            return pair_allowance(session, Pairing(self._size), self._baseline).scaled(pairs)
        spare = session.left if self._size.drops else self._spare
        self._for_comparisons, for_trials = gds.reserves(session, self._size, self._baseline, count, spare)
        return self._for_comparisons + for_trials

    def _search_reserve(self) -> Budget:
        if self._spec.gds_settings or self._has_finals:
            pairs = (JOB_TRIALS - finals.WRITES) // 2
            for_verdict = self._for_verdict(pairs) + self._cost_of_finals()
        else:
            pairing = self._pairing_for(self._baseline)
            for_verdict = confirmation_reserve(self._session, pairing, self._baseline, self._spare)
        return self._for_stream + self._sizing.for_files + for_verdict

    def _search(self, reserve: Budget) -> None:
        session, size = self._session, self._sizing.search
        if self._spec.strategy == "grid":  # Every setting was asked for, so only the budgets may cut it short.
            grid(session, size, self._candidates, reserve)
            return
        # The reserve is generous, and may exceed the forecast by itself. The screening gets its own part all the same.
        own = self._cost_of_screening().scaled(_FORECAST_MARGIN)
        cut_off = (reserve + self._unannounced).at_most(session.left_after("calibrate", *huge_pages.STAGES) - own)
        Race(
            session,
            size,
            self._entrants,
            baseline=self._baseline,
            reference=self._reference,
            reserve=reserve,
            cut_off=cut_off,
        ).run(self._trials)

    def _screening(self) -> Ranking:
        return rank(self._candidates, self._session.weights, self._session.samples)

    def _finals(self) -> finals.Finals:
        screening, after_drop = self._screening(), self._size.drops > 0
        candidates = self._candidates_at(self._size, finals.STAGE)
        chosen = finals.choose_finalists(candidates, screening, self._baseline, self._reference, after_drop=after_drop)
        return finals.Finals(self._session, self._size, chosen, screening)

    def _ranking(self) -> Ranking:
        """By all that is known so far."""
        return self._finals().ranking() if self._session.taken(finals.STAGE) else self._screening()

    def _choose_challenger(self) -> str:
        challenger = self._ranking().challenger(self._baseline, self._reference)
        if not self._spec.gds_settings:
            return challenger
        return gds.choose_path(
            self._session,
            self._size,
            {setting.key: self._measured_as[setting.on_libaio.key] for setting in self._spec.gds_settings},
            self._screening(),
            baseline=self._baseline,
            bounce=challenger,
            reserve=self._for_stream + self._for_comparisons,
        )

    def _pairing_for(self, challenger: str) -> Pairing:
        if self._spec.baseline.use_gds or Setting.from_key(challenger).use_gds:
            return gds.process_pairing(self._size)
        is_long = self._size.stream or self._size.drops
        most, patient = _MAX_STREAM_PAIRS if is_long else MAX_PAIRS, EARLY_LOOKS[1] if self._has_finals else MAX_PAIRS
        return Pairing(self._size, sequential=True, max_pairs=most, patient_pairs=patient)

    def _confirm_alternatives(self, chosen: Setting) -> None:
        """`apply` writes one of these where the chosen setting would spoil a resume, but only if it is confirmed."""
        session, baseline = self._session, self._baseline
        rankings, done = [self._ranking(), *([] if self._size.drops else [self._screening()])], {baseline, chosen.key}
        kept = groups_of(chosen, self._spec.baseline)
        for group in (group for group in (KEEPS_LAYOUT, KEEPS_THRESHOLD) if group not in kept):
            bests = (ranking.best_in(group, baseline) for ranking in rankings)
            if (key := next((key for key in bests if key != baseline), baseline)) not in done:
                done.add(key)
                stage, label = ALTERNATIVE_STAGE + group, f"Confirming the best that keeps the {group}"
                pairing = Pairing(self._size, stage, max_pairs=EARLY_LOOKS[0], label=label)
                with suppress(BudgetSpent, TooManyFailures):
                    compare(session, pairing, baseline, key, self._for_stream)
