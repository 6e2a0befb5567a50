"""Paired comparisons on fresh samples: taking them, and reading them back from a journal."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from statistics import median

from nvmebench.search.protocol import Budget, Request, Sample, Side, Stage
from nvmebench.search.session import BudgetSpent, KeptFailing, Session, Shape
from nvmebench.search.stats import Gain, paired_gain
from nvmebench.units import format_duration, format_size
from nvmebench.workload import Op

SIDES: tuple[Side, ...] = ("baseline", "challenger")
# The budgets set aside room for the first number; what the search leaves over may raise it to the second.
PAIRS, MOST_PAIRS = 16, 24
FEWEST_PAIRS = 5
PROCESS_PAIRS = 6
# Room for a drive that is slower during the confirmation than it was before.
TIME_MARGIN = 1.4
_ATTEMPTS = 3


def pair_cost(session: Session, shape: Shape, baseline: str, challenger: str = "", *, fresh: bool = False) -> Budget:
    cost = session.visit_cost(shape, baseline, fresh_process=fresh)
    cost += session.visit_cost(shape, challenger, fresh_process=fresh)
    return Budget(cost.seconds * TIME_MARGIN, cost.written_bytes)


def take_pairs(session: Session, pairs: int, requests: Callable[[Side, int], list[Request]]) -> None:
    """Alternate which side goes first. A pair that a failure or a restarted worker split is taken again."""
    for number in range(pairs):
        order = SIDES if number % 2 == 0 else SIDES[::-1]
        for _ in range(_ATTEMPTS):
            taken = [
                session.take(replace(request, side=side, pairs=pairs, round=number))
                for side in order
                for request in requests(side, number)
            ]
            if _whole(taken):
                break
        else:
            cause = next((f"{s.request.key}: {s.error}" for s in taken if s.error), "the worker kept restarting")
            raise KeptFailing(f"The comparison could not be completed. {cause}")


def confirm(
    session: Session,
    shape: Shape,
    baseline: str,
    challenger: str,
    spare: Budget,
    *,
    stage: Stage = "confirm",
    most_pairs: int = MOST_PAIRS,
    fresh: bool = False,
) -> None:
    """Compare two settings over as many pairs as `spare` pays for; with `fresh`, each sample in its own process."""
    cost = pair_cost(session, shape, baseline, challenger, fresh=fresh)
    pairs = max(FEWEST_PAIRS, int(min(most_pairs, cost.times_in(spare))))
    needed = Budget(cost.seconds / TIME_MARGIN, cost.written_bytes).scaled(pairs)
    if needed.times_in(session.left) < 1:
        raise BudgetSpent(
            f"The budget is too small for a verdict: confirming takes {format_duration(needed.seconds)} and "
            f"{format_size(needed.written_bytes)}, and {format_duration(max(0, session.left.seconds))} and "
            f"{format_size(session.left.written_bytes)} are left. Raise --time-budget or --write-budget, "
            "or lower --io-size."
        )
    keys = {"baseline": baseline, "challenger": challenger}

    def requests(side: Side, number: int) -> list[Request]:
        process = f"{stage}-{number}-{side}" if fresh else None
        return [replace(shape.request(stage, keys[side], op), process=process) for op in session.weights]

    session.begin("Confirming", pairs * 2 * len(session.weights))
    take_pairs(session, pairs, requests)


def _whole(pair: list[Sample]) -> bool:
    return not any(sample.error for sample in pair) and len({sample.worker for sample in pair}) == 1


@dataclass(frozen=True)
class Comparison:
    gain: Gain
    pairs: int
    keys: dict[Side, str]
    samples: list[Sample]

    def speeds(self, side: Side) -> dict[Op, float]:
        """Median bytes per second in each direction."""
        found: dict[Op, list[float]] = defaultdict(list)
        for sample in self.samples:
            if sample.request.side == side:
                found[sample.request.op].append(sample.bytes_per_second)
        return {op: median(speeds) for op, speeds in found.items()}


def read_comparison(samples: Iterable[Sample], stage: Stage, weights: Mapping[Op, float]) -> Comparison | None:
    """The outcome of a stage's pairs, or None unless every pair that was planned is complete."""
    rounds: dict[int, dict[tuple[Side | None, Op], Sample]] = defaultdict(dict)
    planned = 0
    for sample in samples:
        request = sample.request
        if request.stage == stage:
            rounds[request.round][request.side, request.op] = sample
            planned = request.pairs or 0
    wanted = {(side, op) for side in SIDES for op in weights}
    whole = [pair for pair in rounds.values() if set(pair) == wanted and _whole(list(pair.values()))]
    if len(whole) < max(planned, 2):
        return None

    def seconds(pair: Mapping[tuple[Side | None, Op], Sample], side: Side) -> float:
        return sum(weight * pair[side, op].seconds_per_byte for op, weight in weights.items())

    return Comparison(
        paired_gain([(seconds(pair, "baseline"), seconds(pair, "challenger")) for pair in whole]),
        len(whole),
        {side: whole[0][side, next(iter(weights))].request.key for side in SIDES},
        [sample for pair in whole for sample in pair.values()],
    )
