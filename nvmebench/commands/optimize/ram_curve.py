"""How the step of a job with nvmebench's swapper would change with another `run --ram`."""

from nvmebench.commands.optimize.ranking import LaunchRanking
from nvmebench.jobs.samples import phases_of, transfers_of
from nvmebench.search.samples import Sample, median_sample

_INTERVALS = 16
# If the optimizer waits for its states for more than this share of its time, the drive sets its pace.
_DRIVE_BOUND_SHARE = 0.1


def step_seconds_with(launch: Sample, drive_bytes: float, seconds_per_byte: float) -> float:
    """The launch's step, had it kept `drive_bytes` of its states on the drive.

    Adam and the drive work side by side, so the optimizer takes as long as the slower of them. `seconds_per_byte` is
    what reading and writing a byte is expected to take, unless the launch itself shows that.
    """
    states = [each for each in transfers_of(launch) if each.kind == "optimizer state"]
    own_bytes = sum(each.moved_bytes for each in states if each.op == "write")
    optimizer_seconds, waited = phases_of(launch)["optimizer"].seconds, sum(each.wait_seconds for each in states)
    is_drive_bound = waited > _DRIVE_BOUND_SHARE * optimizer_seconds
    if own_bytes and (is_drive_bound or own_bytes * seconds_per_byte > optimizer_seconds):
        seconds_per_byte = optimizer_seconds / own_bytes
    return launch.seconds - optimizer_seconds + max(optimizer_seconds - waited, drive_bytes * seconds_per_byte)


def ram_curve(ranking: LaunchRanking, key: str, measured_seconds: float) -> list[tuple[float, float]]:
    """Peak RAM and step time, from no states in RAM to all of them. Empty for a job without the swapper."""
    chosen = ranking.by_key[key]
    states_bytes = chosen.launched.swapped_states_bytes
    if not states_bytes or ranking.candidates.profiled.whole:
        return []
    middle = median_sample(ranking.launches[key])
    least_bytes, scale = ranking.least_ram_bytes(key), measured_seconds / middle.seconds
    seconds_per_byte = ranking.prediction.seconds_per_swapped_byte(chosen)
    kept = [states_bytes * number / _INTERVALS for number in range(_INTERVALS + 1)]
    return [
        (least_bytes + each, scale * step_seconds_with(middle, states_bytes - each, seconds_per_byte)) for each in kept
    ]
