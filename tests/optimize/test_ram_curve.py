"""The step that is predicted for another share of the states in RAM."""

import pytest

from nvmebench.commands.optimize.ram_curve import step_seconds_with
from nvmebench.measurements import Step, Transfer
from nvmebench.search.samples import Request, Sample

GB = 10**9


def launch(*, optimizer_seconds, drive_bytes, waited):
    """Its passes take 3 s, and its optimizer also waits 0.25 s to write parameters."""
    states = [Transfer("optimizer", op, "optimizer state", drive_bytes, waited / 2) for op in ("read", "write")]
    transfers = (*states, Transfer("optimizer", "write", "parameters", GB, 0.25))
    step = Step(3 + optimizer_seconds, {"backward": 3, "optimizer": optimizer_seconds}, transfers)
    return Sample(Request("search", "job", "step"), seconds=step.seconds, steps=1, rank_steps=(step,))


@pytest.mark.parametrize(("gigabytes", "seconds"), [(0, 4), (1, 4), (5, 5.5), (10, 8), (20, 13)])
def test_a_launch_that_waits_for_the_drive_shows_its_speed_and_can_lose_no_more_than_that_wait(gigabytes, seconds):
    waiting = launch(optimizer_seconds=5, drive_bytes=10 * GB, waited=4)
    assert step_seconds_with(waiting, gigabytes * GB, 0.1 / GB) == pytest.approx(seconds)


@pytest.mark.parametrize(("own_gigabytes", "gigabytes", "seconds"), [(0, 0, 4), (0, 20, 5), (2, 5, 4), (2, 20, 5)])
def test_a_launch_that_does_not_wait_slows_down_only_once_the_drive_takes_longer_than_adam(
    own_gigabytes, gigabytes, seconds
):
    computing = launch(optimizer_seconds=1, drive_bytes=own_gigabytes * GB, waited=0)
    assert step_seconds_with(computing, gigabytes * GB, 0.1 / GB) == pytest.approx(seconds)


def test_a_drive_that_has_kept_up_is_not_taken_for_slower_than_that():
    computing = launch(optimizer_seconds=1, drive_bytes=4 * GB, waited=0)
    assert step_seconds_with(computing, 8 * GB, 1 / GB) == pytest.approx(5)
