"""The stages of a sweep in order, and how the budgets are shared between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from nvmebench.search import gds, trials
from nvmebench.search.confirm import FEWEST_PAIRS, MOST_PAIRS, PAIRS, PROCESS_PAIRS, confirm, pair_cost, read_comparison
from nvmebench.search.field import make_field, reference_setting
from nvmebench.search.grid import grid
from nvmebench.search.protocol import NOTHING, Budget
from nvmebench.search.race import Race
from nvmebench.search.session import BudgetSpent, KeptFailing, Session, Shape
from nvmebench.search.sizing import Limits, Sizing, calibrate, tidy
from nvmebench.search.standings import Judge
from nvmebench.settings import Setting
from nvmebench.units import GIB, format_duration, format_size, format_speed

Strategy = Literal["race", "grid"]
_CONFIRMATION_SHARE = 0.35
_PAGES_SHARE = 0.3


@dataclass(frozen=True)
class Course:
    settings: Sequence[Setting]
    baseline: Setting
    limits: Limits
    strategy: Strategy = "race"
    gds_settings: Sequence[Setting] = ()
    huge_pages: bool = False
    sustain: bool = False


def _resume_cost(session: Session, shape: Shape) -> Budget:
    """A resumed run creates its files again, and repeats the pair that the interruption split."""
    files = session.workload.footprint_bytes(shape.size_bytes) * session.ranks
    return Budget(0, files + 2 * session.visit_cost(shape).written_bytes)


def confirmation_share(session: Session, shape: Shape, baseline: str, spare: Budget, most: int = PAIRS) -> Budget:
    """Set aside before the search."""
    cost = pair_cost(session, shape, baseline)
    pairs = int(max(FEWEST_PAIRS, min(most, cost.times_in(spare.scaled(_CONFIRMATION_SHARE)))))
    return cost.scaled(pairs) + _resume_cost(session, shape)


def confirmation_spare(session: Session, shape: Shape, later: Budget = NOTHING) -> Budget:
    return session.left - later - _resume_cost(session, shape)


def _announce(session: Session, sizing: Sizing, distinct: int) -> None:
    size, confirmed = sizing.search.size_bytes, sizing.confirmation.size_bytes
    text = f"Calibrated at {format_speed(sizing.bytes_per_second)}: transfers of {format_size(size)}"
    text += f" ({format_size(confirmed)} to confirm)" * (confirmed != size)
    session.observer.say(
        f"{text}, at which {distinct} settings differ. Limits: {format_size(session.budget.written_bytes)} written, "
        f"{format_duration(session.budget.seconds)}."
    )


def run_course(session: Session, course: Course) -> None:
    baseline = replace(course.baseline, use_gds=False)
    reference = reference_setting([*course.settings, baseline])
    share = 0.5 if course.sustain else 1.0
    sizing = calibrate(session, course.limits, baseline.key, reference.key, share * (0.6 if course.gds_settings else 1))
    shape = sizing.search
    field = make_field(course.settings, baseline, session.workload.largest_tensor_bytes(shape.size_bytes))
    _announce(session, sizing, len(field.candidates))

    for_sustain = session.left.scaled(1 - share)
    pages = trials.pages_cost(session, shape, [baseline.key, reference.key]) if course.huge_pages else NOTHING
    later = for_sustain + (pages if pages.seconds <= session.left.seconds * _PAGES_SHARE else NOTHING)
    # The confirmation needs files of its own if it runs at another size.
    resized = sizing.confirmation.size_bytes != shape.size_bytes
    files = Budget(0, session.workload.footprint_bytes(sizing.confirmation.size_bytes) * session.ranks * resized)
    if course.gds_settings:
        duels, screen = gds.shares(session, shape, baseline.key, len(course.gds_settings), session.left - later)
        reserve = later + duels + screen + files
    else:
        reserve = later + files + confirmation_share(session, sizing.confirmation, baseline.key, session.left - later)

    if course.strategy == "grid":
        grid(session, shape, field.candidates, reserve)
    else:
        Race(session, shape, field.candidates, baseline.key, field.measured_as[reference.key]).run(reserve)
    standings = Judge(field.candidates, session.weights).standings(session.samples)
    challenger = standings.challenger(baseline.key)
    if challenger == baseline.key and reference.key not in session.failed:
        challenger = field.measured_as[reference.key]  # There was no room to search.

    if course.gds_settings:
        twins = {s.key: field.measured_as[replace(s, use_gds=False).key] for s in course.gds_settings}
        challenger = gds.choose_path(session, shape, twins, standings, baseline.key, challenger, later + duels)
    fresh = course.baseline.use_gds or Setting.from_key(challenger).use_gds
    spare = confirmation_spare(session, sizing.confirmation, later + files)
    most = PROCESS_PAIRS if fresh else MOST_PAIRS
    confirm(session, sizing.confirmation, course.baseline.key, challenger, spare, most_pairs=most, fresh=fresh)

    outcome = read_comparison(session.samples, "confirm", session.weights)
    pick = challenger if outcome and outcome.gain.improved else course.baseline.key
    pick = replace(Setting.from_key(pick), use_gds=False).key
    try:
        if course.huge_pages:
            trials.try_huge_pages(session, sizing.confirmation, [pick, baseline.key], session.left - for_sustain)
        if course.sustain:
            room = session.left.written_bytes / session.ranks / 40
            trials.sustain(session, max(shape.size_bytes, tidy(min(GIB, course.limits.largest_bytes, room))), pick)
    except (BudgetSpent, KeptFailing):
        return  # The verdict stands, and the result says which trial is missing.
