"""Taking paired comparisons on new samples."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

from nvmebench.search.budget import NOTHING, TYPICAL, Budget, BudgetSpent
from nvmebench.search.comparison import compared_keys, read_comparison, whole_pairs
from nvmebench.search.samples import SIDES, Request, SampleSize, Side, disqualified_keys
from nvmebench.search.session import Session, TooManyFailures
from nvmebench.search.stats import EARLY_CONFIDENCE, WORTHWHILE_RATIO, is_decided_and_precise, next_look

# The budgets set aside room for the second number; what the search leaves over may raise it to the third.
MIN_PAIRS, RESERVED_PAIRS, MAX_PAIRS = 5, 16, 24
# The least that gives a verdict: the fewest pairs, one candidate to challenge with, calibration, and two set-ups.
MIN_TRIALS = 2 * MIN_PAIRS + 4
# No more than this share of a budget is set aside, unless the fewest pairs need it.
_MAX_RESERVED_SHARE = 0.35
# Room for a machine that is slower during the confirmation than it was before.
_TIME_MARGIN = 1.4
_MAX_FAILURES_IN_A_PAIR = 2
# Writes are kept for resuming this often, but within this share of the budget; and always for resuming once.
_RESUMES, _MAX_RESUME_SHARE = 5, 0.15


class CandidateFailed(TooManyFailures):
    """One side of a comparison cannot be measured."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True)
class Pairing:
    """How two candidates are compared."""

    size: SampleSize
    stage: str = "confirm"
    min_pairs: int = MIN_PAIRS
    max_pairs: int = MAX_PAIRS
    # Each trial in a process of its own.
    fresh_processes: bool = False
    # It stops before `max_pairs` once more pairs cannot change the verdict.
    sequential: bool = False
    # From this many pairs on, it only goes on for a worthwhile gain that is not yet confirmed.
    patient_pairs: int = MAX_PAIRS
    label: str = "Confirming"


def _pair_cost(session: Session, pairing: Pairing, baseline: str, challenger: str) -> Budget:
    trials = (
        session.costs.of_trial(pairing.size, key, fresh_process=pairing.fresh_processes)
        for key in (baseline, challenger)
    )
    return sum(trials, NOTHING)


def pair_allowance(session: Session, pairing: Pairing, baseline: str, challenger: str = TYPICAL) -> Budget:
    """What to plan for one pair."""
    cost = _pair_cost(session, pairing, baseline, challenger)
    return Budget(cost.seconds * _TIME_MARGIN, cost.written_bytes)


def resume_allowance(session: Session, size: SampleSize) -> Budget:
    """A resumed run sets its worker up again, and repeats the pair that the interruption split."""
    setup_bytes = session.model.setup_bytes(size.size_bytes)
    if not setup_bytes:  # Then one pair fewer makes up for it.
        return NOTHING
    each = setup_bytes + 2 * session.costs.of_trial(size).written_bytes
    return Budget(0, max(each, min(_RESUMES * each, _MAX_RESUME_SHARE * session.budget.written_bytes)))


def confirmation_reserve(session: Session, pairing: Pairing, baseline: str, spare: Budget) -> Budget:
    """What the search must leave of `spare`."""
    each = pair_allowance(session, pairing, baseline)
    affordable = each.times_in(spare.scaled(_MAX_RESERVED_SHARE))
    pairs = int(max(pairing.min_pairs, min(RESERVED_PAIRS, pairing.max_pairs, affordable)))
    return each.scaled(pairs) + resume_allowance(session, pairing.size)


def require_right_data(session: Session, key: str) -> None:
    if key in disqualified_keys(session.samples):
        raise CandidateFailed(key, f"Data came back wrong with {key}, so nothing can be compared with it.")


def _take_pair(session: Session, requests: list[Request]) -> None:
    """A pair that a crash split is taken again; one with wrong data never is."""
    failures: Counter[str] = Counter()
    while (last := session.take_all(requests)[-1]).error:
        key = last.request.key
        require_right_data(session, key)
        failures[key] += 1
        if last.ruled_out or failures[key] >= _MAX_FAILURES_IN_A_PAIR:
            raise CandidateFailed(key, f"The comparison could not be completed. {key}: {last.error}")


def take_pairs(
    session: Session,
    label: str,
    pairs: int,
    requests_for: Callable[[Side, int], list[Request]],
    affordable_pairs: Callable[[], float],
    min_pairs: int = MIN_PAIRS,
    is_over: Callable[[], bool] | None = None,
) -> None:
    """Take the pairs that the session lacks, alternating which side goes first.

    Their number falls if the budget would not last. What they show only counts at the looks of a sequential
    comparison, where `is_over` is asked.
    """

    def pair(number: int) -> list[Request]:
        order = SIDES if number % 2 == 0 else SIDES[::-1]
        return [replace(one, side=side, round=number) for side in order for one in requests_for(side, number)]

    first = pair(0)
    recorded = whole_pairs(session.taken(first[0].stage), first)
    number = next(number for number in range(len(recorded) + 1) if number not in recorded)
    last = recorded[number - 1][0].request if number else None
    if last and last.pairs:
        is_over = is_over if last.confidence else None
        pairs = max(pairs, last.pairs) if last.confidence == EARLY_CONFIDENCE else last.pairs

    def goes_on() -> bool:
        is_look = last and last.pairs == number
        return number < pairs and not (is_over and is_look and (is_over() or affordable_pairs() < 1))

    if goes_on():
        session.begin(label, (pairs - number) * len(first))
    while goes_on():
        pairs = int(min(pairs, max(min_pairs, number + 1, number + affordable_pairs())))
        look = asdict(next_look(number, pairs)) if is_over else {"pairs": pairs}
        requests = [replace(request, **look) for request in pair(number)]
        _take_pair(session, requests)
        number, last = number + 1, requests[-1]
    session.end()


def compare(session: Session, pairing: Pairing, baseline: str, challenger: str, reserve: Budget = NOTHING) -> None:
    """Over as many pairs as can be paid for without `reserve`."""
    stage, keys = pairing.stage, {"baseline": baseline, "challenger": challenger}
    for key in keys.values():
        require_right_data(session, key)
    pairing = replace(pairing, size=pairing.size.unless_recorded(session.taken(stage)))
    affordable = pair_allowance(session, pairing, baseline, challenger).times_in(session.left - reserve)
    pairs = int(max(pairing.min_pairs, min(pairing.max_pairs, affordable)))

    needed = _pair_cost(session, pairing, baseline, challenger).scaled(pairing.min_pairs)
    if compared_keys(session.taken(stage)) != keys and needed.times_in(session.left) < 1:
        raise BudgetSpent(
            f"The budget is too small for a verdict: {pairing.min_pairs} pairs take {needed}, and {session.left} "
            "are left. Raise --time-budget or --write-budget."
        )

    def requests_for(side: Side, number: int) -> list[Request]:
        process = f"{stage}-{number}-{side}" if pairing.fresh_processes else None
        return [replace(pairing.size.request(stage, keys[side], op), process=process) for op in session.weights]

    def is_over() -> bool:
        outcome = read_comparison(session.samples, stage, session.weights)
        if not outcome:
            return False
        is_promising = outcome.gain.ratio >= WORTHWHILE_RATIO and not outcome.gain.improved
        return is_decided_and_precise(outcome.gain) or (outcome.pairs >= pairing.patient_pairs and not is_promising)

    def pairs_to_spare() -> float:
        """Beyond what an interruption in the next pair would need."""
        spare = session.left - resume_allowance(session, pairing.size)
        return pair_allowance(session, pairing, baseline, challenger).times_in(spare)

    rule = is_over if pairing.sequential else None
    take_pairs(session, pairing.label, pairs, requests_for, pairs_to_spare, pairing.min_pairs, rule)


def confirm(
    session: Session,
    baseline: str,
    choose_challenger: Callable[[], str],
    pairing_for: Callable[[str], Pairing],
    reserve: Budget = NOTHING,
) -> None:
    """Compare the best challenger with the baseline. One that fails makes way for the next best.

    A resumed session goes on with the challenger that it had.
    """
    challenger = compared_keys(session.taken("confirm")).get("challenger")
    dropped: set[str] = set()
    while True:
        if challenger is None or challenger in session.failed:
            challenger = choose_challenger()
        pairing = pairing_for(challenger)
        try:
            return compare(session, pairing, baseline, challenger, reserve + resume_allowance(session, pairing.size))
        except CandidateFailed as failure:
            if failure.key == baseline or failure.key in dropped:
                raise
            dropped.add(failure.key)
