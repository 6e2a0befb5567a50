"""Going on from any point of a journal, on synthetic drives."""

from dataclasses import replace
from functools import cache

import pytest

from nvmebench.aio_setting import Setting
from nvmebench.drive import sizing
from nvmebench.measurements import Notes
from nvmebench.search import race
from nvmebench.search.samples import in_stages
from nvmebench.units import GIB, MIB
from tests.support import drives
from tests.support.drives import search

BUDGETS = {"seconds": 60, "write_bytes": 2 * GIB}
ON_GDS = [Setting(MIB, 32, threads, use_gds=True) for threads in (1, 4)]


class Restarted(drives.TwentyPercent):
    def sample(self, *arguments):
        return replace(super().sample(*arguments), worker="second")


@cache
def journal():
    return search(drives.TwentyPercent(0, noise=0.03), huge_pages=True, **BUDGETS).session.samples


def cut(samples, stage, share):
    """The journal up to this share of a stage."""
    own = [number for number, sample in enumerate(samples) if sample.request.stage == stage]
    return samples[: own[int(share * (len(own) - 1))] + 1]


def check_resumed(outcome, recorded):
    samples = outcome.session.samples
    assert samples[: len(recorded)] == recorded
    assert outcome.pick.intra_op_parallelism == 4
    assert sum(sample.written_bytes for sample in samples) <= BUDGETS["write_bytes"]
    assert sum(sample.spent_seconds for sample in samples) <= BUDGETS["seconds"]
    assert len({sample.request.size_bytes for sample in in_stages(samples, "screen", "race")}) == 1


@pytest.mark.parametrize("share", [0, 0.5, 0.99])
@pytest.mark.parametrize("stage", ["calibrate", "screen", "race", "confirm", "pages"])
def test_it_ends_in_a_verdict_within_the_budgets_and_repeats_little(stage, share):
    recorded = cut(journal(), stage, share)
    outcome = search(Restarted(0, noise=0.03), recorded=recorded, huge_pages=True, **BUDGETS)
    check_resumed(outcome, recorded)
    assert len(outcome.session.samples) < 1.15 * len(journal())


@pytest.mark.parametrize("stage", ["screen", "race", "confirm"])
def test_it_also_does_after_the_search_has_changed(monkeypatch, stage):
    recorded = cut(journal(), stage, 0.5)
    monkeypatch.setattr(race, "BASE_TRIALS", 70)
    monkeypatch.setattr(race, "_SECOND_LOOK_SHARE", 0.6)
    monkeypatch.setattr(sizing, "_NARROW_TRIALS", 150)
    monkeypatch.setattr(sizing, "_CALIBRATION_SAMPLES", {"read": 5, "write": 2})
    outcome = search(Restarted(0, noise=0.03), seed=99, recorded=recorded, **BUDGETS)
    check_resumed(outcome, recorded)
    assert in_stages(outcome.session.samples, "calibrate") == in_stages(recorded, "calibrate")


def test_a_confirmation_goes_on_with_its_challenger_and_its_number_of_pairs():
    recorded = cut(journal(), "confirm", 0.5)
    begun = next(
        sample.request
        for sample in recorded
        if (sample.request.stage, sample.request.side) == ("confirm", "challenger")
    )
    comparison = search(Restarted(0, noise=0.01), seed=7, recorded=recorded, **BUDGETS).comparison
    assert (comparison.keys["challenger"], comparison.pairs) == (begun.key, begun.pairs)


def test_a_finished_run_measures_nothing_more():
    assert search(Restarted(0), recorded=journal(), huge_pages=True, **BUDGETS).session.samples == journal()


@pytest.mark.parametrize("stage", ["gds", "paths", "confirm"])
def test_a_gds_sweep_goes_on_in_any_of_its_own_stages(stage):
    class FastGds(Restarted):
        def speed(self, setting, op, size):
            return super().speed(setting, op, size) * (2 if setting.use_gds else 1)

        def sample(self, request, *limits):
            return replace(super().sample(request, *limits), notes=Notes(gds_mode="direct"))

    def run(recorded=()):
        return search(FastGds(0, noise=0.03), settings=drives.GRID[:64:4] + [one.on_libaio for one in ON_GDS],
                      seconds=3600, gds_settings=ON_GDS, recorded=recorded)  # fmt: skip

    whole = run().session.samples
    outcome = run(cut(whole, stage, 0.5))
    assert outcome.pick == ON_GDS[1]
    assert len(outcome.session.samples) <= len(whole) + 3  # At most the pair that was split.
