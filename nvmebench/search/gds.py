"""Choosing between GPUDirect Storage and the bounce-buffer path, one fresh process for each sample."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from nvmebench.search.confirm import FEWEST_PAIRS, PROCESS_PAIRS, confirm, pair_cost, read_comparison
from nvmebench.search.protocol import Budget, Sample
from nvmebench.search.session import BudgetSpent, KeptFailing, Session, Shape
from nvmebench.search.standings import Standings
from nvmebench.search.stats import WORTHWHILE_RATIO
from nvmebench.units import format_duration, format_size

_LEAST_BOUNCE_VISITS = 4
DIRECT, COMPATIBILITY, UNKNOWN = "direct", "compatibility mode", "unknown"


def gds_verdict(needs_fallback: bool, log: str, kernel_path: str | None) -> tuple[str, str]:
    """The mode that one process ran in, and the evidence. DeepSpeed itself never notices cuFile falling back."""
    if needs_fallback:
        return COMPATIBILITY, "it failed with CUFILE_ALLOW_COMPAT_MODE=false and worked with true"
    # cuFile's messages about P2PDMA can contain the same phrase without meaning a fallback.
    if any("compatible mode" in line and "p2p" not in line for line in log.lower().splitlines()):
        return COMPATIBILITY, "cufile.log reports compatible mode"
    if kernel_path:
        return DIRECT, f"it worked with CUFILE_ALLOW_COMPAT_MODE=false, and {kernel_path}"
    return UNKNOWN, "no fallback was reported, but neither nvidia-fs nor P2PDMA support was found"


def gds_mode(samples: Iterable[Sample]) -> tuple[str, str] | None:
    """The mode and its evidence. It is direct only if it was so in every sample."""
    seen = {s.notes["gds_mode"]: s.notes.get("gds_evidence", "") for s in samples if "gds_mode" in s.notes}
    return next(((mode, seen[mode]) for mode in (COMPATIBILITY, UNKNOWN, DIRECT) if mode in seen), None)


def shares(session: Session, shape: Shape, baseline: str, settings: int, spare: Budget) -> tuple[Budget, Budget]:
    """What to keep for the two comparisons in pairs of processes, and for a look at each GDS setting before them."""
    pair, look = pair_cost(session, shape, baseline, fresh=True), session.visit_cost(shape, fresh_process=True)
    bounce = session.visit_cost(shape).scaled(_LEAST_BOUNCE_VISITS)
    pairs = (
        PROCESS_PAIRS
        if (pair.scaled(2 * PROCESS_PAIRS) + look.scaled(settings)).times_in(spare - bounce) >= 1
        else FEWEST_PAIRS
    )
    duels = pair.scaled(2 * pairs)
    looks = min(settings, int(look.times_in(spare - bounce - duels)))
    if looks < 1:
        least = session.budget - spare + bounce + duels + look
        raise BudgetSpent(
            f"Comparing GDS in pairs of processes needs {format_duration(least.seconds)} of measuring and "
            f"{format_size(least.written_bytes)} of writes. Raise --time-budget and --write-budget above that."
        )
    return duels, look.scaled(looks)


def choose_path(
    session: Session,
    shape: Shape,
    twins: Mapping[str, str],
    standings: Standings,
    baseline: str,
    bounce: str,
    reserve: Budget,
) -> str:
    """The GDS setting to confirm if it beats `bounce` in direct mode, else `bounce`.

    `twins` maps each GDS setting to the candidate that stands for the same values on libaio.
    """
    scores = {}
    session.begin("Measuring GDS", len(twins) * len(session.weights))
    each = session.visit_cost(shape, fresh_process=True)
    for key in session.random.sample(sorted(twins), len(twins)):
        requests = [replace(shape.request("gds", key, op), process=f"gds-{key}") for op in session.weights]
        keep = reserve + Budget(each.seconds, 0)
        if session.visit(requests, keep) and key not in session.failed:
            taken = session.samples[-len(requests) :]
            scores[key] = sum(session.weights[s.request.op] * s.seconds_per_byte for s in taken)
    # The optimizer swaps through libaio with the same values, so they must not be a loss there.
    safe = [key for key in scores if not standings.clearly_slower(twins[key], baseline, WORTHWHILE_RATIO)]
    if not safe:
        return bounce
    leader = min(safe, key=scores.__getitem__)
    spare = session.left - reserve.scaled(0.5)
    with suppress(KeptFailing):  # Then there is no comparison, and the bounce path stands.
        confirm(session, shape, bounce, leader, spare, stage="paths", most_pairs=PROCESS_PAIRS, fresh=True)
    duel = read_comparison(session.samples, "paths", session.weights)
    mode = gds_mode(session.samples)
    return leader if duel and duel.gain.improved and mode and mode[0] == DIRECT else bounce
