"""Choosing between GPUDirect Storage and the bounce path, with one fresh process for each trial."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from nvmebench.aio_setting import Setting
from nvmebench.drive.gds_mode import DIRECT, mode_of_run
from nvmebench.search.budget import Budget, BudgetSpent
from nvmebench.search.comparison import compared_keys, read_comparison
from nvmebench.search.confirm import MIN_PAIRS, Pairing, compare, pair_allowance
from nvmebench.search.ranking import Ranking
from nvmebench.search.samples import SampleSize
from nvmebench.search.session import Session, TooManyFailures
from nvmebench.search.stats import WORTHWHILE_RATIO
from nvmebench.units import format_duration, format_size

# Each sample of a pair costs the start of a process, so there are few.
PROCESS_PAIRS = 6
# GDS against the bounce path, and then the winner against the baseline.
COMPARISONS = 2
_MIN_BOUNCE_TRIALS = 4


def gds_grid(grid: Sequence[Setting]) -> list[Setting]:
    """Without the two switches, which do nothing under GDS, and with each setting's twin on the bounce path."""
    bounce = sorted({replace(setting, single_submit=False, overlap_events=True, use_gds=False) for setting in grid})
    return bounce + [replace(setting, use_gds=True) for setting in bounce]


def process_pairing(size: SampleSize, stage: str = "confirm") -> Pairing:
    return Pairing(size, stage, max_pairs=PROCESS_PAIRS, fresh_processes=True)


def reserves(session: Session, size: SampleSize, baseline: str, settings: int, spare: Budget) -> tuple[Budget, Budget]:
    """What to keep for the comparisons, and for one trial of each GDS setting before them."""
    pair = pair_allowance(session, process_pairing(size), baseline)
    trial = session.costs.of_trial(size, fresh_process=True)
    bounce = session.costs.of_trial(size).scaled(_MIN_BOUNCE_TRIALS)
    in_full = pair.scaled(COMPARISONS * PROCESS_PAIRS) + trial.scaled(settings)
    comparisons = pair.scaled(COMPARISONS * (PROCESS_PAIRS if in_full.times_in(spare - bounce) >= 1 else MIN_PAIRS))
    trials = min(settings, int(trial.times_in(spare - bounce - comparisons)))
    if trials < 1 and not session.taken("gds"):
        least = session.budget - spare + bounce + comparisons + trial
        raise BudgetSpent(
            f"Comparing GDS in pairs of processes needs {format_duration(least.seconds)} of measuring and "
            f"{format_size(least.written_bytes)} of writes. Raise --time-budget and --write-budget above that."
        )
    return comparisons, trial.scaled(max(0, trials))


def _costs(session: Session) -> dict[str, float]:
    """Of the GDS settings that have had their trial."""
    found: dict[str, dict[str, float]] = {}
    for sample in session.taken("gds"):
        if not sample.error and sample.request.key not in session.failed:
            found.setdefault(sample.request.key, {})[sample.request.op] = sample.cost
    weights = session.weights
    return {key: sum(weights[op] * ops[op] for op in weights) for key, ops in found.items() if len(ops) == len(weights)}


def _try_each(session: Session, size: SampleSize, keys: Sequence[str], reserve: Budget) -> None:
    waiting = [key for key in session.random.sample(keys, len(keys)) if key not in _costs(session)]
    session.begin("Measuring GDS", len(waiting) * len(session.weights))
    keep = reserve + Budget(session.costs.of_trial(size, fresh_process=True).seconds, 0)
    for key in waiting:
        session.trial([replace(size.request("gds", key, op), process=f"gds-{key}") for op in session.weights], keep)


def choose_path(
    session: Session,
    size: SampleSize,
    twins: Mapping[str, str],
    ranking: Ranking,
    *,
    baseline: str,
    bounce: str,
    reserve: Budget,
) -> str:
    """The GDS setting to confirm if it beats `bounce` in direct mode, else `bounce`.

    `twins` maps each GDS setting to the candidate that stands for the same values on libaio.
    """
    begun = compared_keys(session.taken("paths"))
    if not begun:
        _try_each(session, size, sorted(twins), reserve)
    costs = _costs(session)
    # The optimizer swaps through libaio with the same values, so they must work there, and not be a loss.
    safe = [
        key
        for key in costs
        if twins[key] not in session.failed and not ranking.clearly_slower(twins[key], baseline, WORTHWHILE_RATIO)
    ]
    if not safe:
        return bounce
    leader = min(safe, key=costs.__getitem__)
    if begun.get("baseline", bounce) not in session.failed:
        bounce = begun.get("baseline", bounce)
    with suppress(TooManyFailures):  # Then there is no comparison, and the bounce path stands.
        compare(session, process_pairing(size, "paths"), bounce, leader, reserve.scaled(1 / COMPARISONS))
    paths, mode = read_comparison(session.samples, "paths", session.weights), mode_of_run(session.samples)
    is_better = paths and paths.keys["challenger"] == leader and paths.gain.improved
    return leader if is_better and mode and mode[0] == DIRECT else bounce
