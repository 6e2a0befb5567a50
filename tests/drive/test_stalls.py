"""A stall costs time, as it does in a job, but it is no sign that the drive has slowed down or has no limit."""

from dataclasses import replace
from statistics import fmean

import pytest

from nvmebench.aio_setting import DEFAULTS
from nvmebench.units import GIB, MIB
from nvmebench.workload import Traffic, Workload
from tests.support import drives
from tests.support.released import conclude_stored
from tests.support.runs import cloud_place, store_run

LARGE_TENSORS = Workload("job", (Traffic("states", 8 * GIB, 8 * GIB, GIB),), derived=True)


def sweep(folder, drive, seed=0, places=None, **options):
    outcome = drives.search(drive, seed, settings=[DEFAULTS], time_may_grow=True, **options)
    return conclude_stored(store_run(folder, outcome, places=places)).best


def codes_of(best):
    return {finding.code for finding in best.findings}


@pytest.mark.parametrize(
    ("host", "options"),
    [
        ({}, {}),
        ({"top": 300 * MIB}, {}),
        ({"stalls_per_second": 0.2, "stall_seconds": 2}, {}),
        # Nearly every large pass meets a stall, and nearly none of the screening's small ones.
        ({"stalls_per_second": 3}, {"workload": LARGE_TENSORS, "seconds": 3600}),
    ],
    ids=["every second", "a slow drive", "long and rare", "large tensors"],
)
def test_stalls_cause_no_second_decision_and_are_not_taken_for_spent_credit(tmp_path, host, options):
    kind = type("Own", (drives.StallingHost,), host)
    for seed in range(8):
        drive = kind(seed, noise=0.03)
        best = sweep(tmp_path / str(seed), drive, seed, [cloud_place()], has_long_credit=True, **options)
        assert (best.slowed_after_bytes, best.sustained_bytes_per_second) == (None, None)
        assert options or drive.written < 27 * GIB


def test_the_speed_on_a_stalling_host_is_right_on_average_and_its_interval_holds_the_truth(tmp_path):
    truth = GIB / 1.35
    bests = [sweep(tmp_path / str(seed), drives.StallingHost(seed, noise=0.03), seed) for seed in range(20)]
    assert fmean(best.write_bytes_per_second for best in bests) == pytest.approx(truth, rel=0.04)
    assert sum(best.write_interval[0] <= truth <= best.write_interval[1] for best in bests) >= 17


def test_one_long_stall_counts_in_full(tmp_path):
    outcome = drives.search(drives.Drive(0, noise=0), settings=[DEFAULTS])
    writes = [one for one in outcome.journal if (one.request.stage, one.request.op) == ("sustain", "write")]
    stalled = outcome.journal.index(writes[len(writes) // 2])
    lost_seconds = sum(one.seconds for one in writes)
    outcome.journal[stalled] = replace(outcome.journal[stalled], seconds=writes[0].seconds + lost_seconds)
    best = conclude_stored(store_run(tmp_path / "run", outcome)).best
    assert best.write_bytes_per_second == pytest.approx(drives.Drive.top / 2, rel=0.001)


class SlowSpell(drives.Drive):
    """These writes of the stream, counted from its start, are ten times as slow."""

    slow_writes, writes = (), 0

    def pass_seconds(self, request, speed):
        is_counted = (request.stage, request.op) == ("sustain", "write")
        self.writes += is_counted
        return super().pass_seconds(request, speed) * (10 if is_counted and self.writes in self.slow_writes else 1)


@pytest.mark.parametrize("slow_writes", [(20, 21), (20, 22), (20, 21, 22)])
def test_a_few_stalls_close_together_are_no_drop(tmp_path, slow_writes):
    best = sweep(tmp_path / "run", type("Own", (SlowSpell,), {"slow_writes": slow_writes})(0, noise=0.02))
    assert (best.slowed_after_bytes, codes_of(best)) == (None, set())


def test_a_slow_spell_that_has_ended_is_not_taken_for_spent_credit_although_stalls_go_on(tmp_path):
    class Own(SlowSpell, drives.StallingHost):
        slow_writes = range(10, 16)

    best = sweep(tmp_path / "run", Own(0, noise=0.02), places=[cloud_place()], has_long_credit=True)
    assert "unsteady-drive" in codes_of(best) and best.sustained_bytes_per_second is None


@pytest.mark.parametrize("top_gib", [1, 6])
@pytest.mark.parametrize(("cache_gib", "share"), [(3, 0.2), (12, 0.5), (20, 0.5), (20, 0.2)])
def test_a_real_drop_is_still_found_among_stalls(tmp_path, top_gib, cache_gib, share):
    class Filling(drives.StallingHost):
        top = top_gib * GIB

        def condition(self, op):
            return share if self.written >= cache_gib * GIB else 1.0

    for seed in range(3):
        best = sweep(tmp_path / str(seed), Filling(seed, noise=0.03), seed)
        # A pass that stalled just before the drop cannot be told from those after it.
        assert "slowed" in codes_of(best) and best.slowed_after_bytes >= (cache_gib - 1) * GIB
        assert best.write_bytes_per_second <= 1.05 * share * Filling.top


def test_a_slow_spell_after_a_real_drop_does_not_hide_it(tmp_path):
    class Own(drives.Drive):
        def condition(self, op):
            return 1.0 if self.written < 12 * GIB else 0.4

        def pass_seconds(self, request, speed):
            is_slow = (request.stage, request.drops) == ("sustain", 1)
            return super().pass_seconds(request, speed) * (4 if is_slow else 1)

    best = sweep(tmp_path / "run", Own(0, noise=0.02))
    assert codes_of(best) == {"slowed"} and best.slowed_after_bytes == pytest.approx(12 * GIB, rel=0.05)
    assert best.write_bytes_per_second == pytest.approx(0.4 * Own.top, rel=0.03)


@pytest.mark.parametrize("kind", [drives.FastVolume, drives.ByteLimited])
@pytest.mark.parametrize(("stalls_per_second", "stall_seconds"), [(0.5, 0.15), (1, 0.35), (3, 0.35)])
def test_stalls_do_not_let_burst_credit_pass_for_a_lasting_speed(tmp_path, kind, stalls_per_second, stall_seconds):
    host = {"stalls_per_second": stalls_per_second, "stall_seconds": stall_seconds, "top": kind.top}
    own, limit = type("Own", (drives.StallingHost, kind), host), kind.bytes_per_second
    bests = [sweep(tmp_path / str(seed), own(seed, noise=0.03), seed) for seed in range(12)]
    for best in bests:
        assert best.may_be_a_burst == (best.sustained_bytes_per_second is None)
        assert best.may_be_a_burst or max(best.read_bytes_per_second, best.write_bytes_per_second) <= 1.1 * limit
    assert stalls_per_second > 1 or sum(bool(best.drive_limit) for best in bests) >= 11


@pytest.mark.parametrize("spoilt", range(1, 8))
@pytest.mark.parametrize("stalled_pass", [1, 3, 6])
def test_one_stall_in_any_probe_does_not_change_the_limit_that_is_found(tmp_path, spoilt, stalled_pass):
    class Own(drives.FastVolume):
        samples = passes = 0

        def sample(self, request, *limits):
            self.samples, self.passes = self.samples + 1, 0
            return super().sample(request, *limits)

        def pass_seconds(self, request, speed):
            self.passes += 1
            stall = 0.4 * ((self.samples, self.passes) == (spoilt, stalled_pass))
            self.idle(stall)
            return stall + super().pass_seconds(request, speed)

    limit = sweep(tmp_path / "run", Own(0, noise=0.02)).drive_limit
    assert limit.requests_per_second is None
    assert (limit.read_bytes_per_second, limit.write_bytes_per_second) == pytest.approx([1000 * MIB] * 2, rel=0.03)


def test_probes_are_not_taken_again_beyond_a_fifth_of_the_time_budget():
    drive = type("Own", (drives.StallingHost,), {"stalls_per_second": 20, "stall_seconds": 0.1})(0)
    journal = drives.search(drive, settings=[DEFAULTS], seconds=40).journal
    probes = [one for one in journal if one.request.stage == "calibrate" and one.request.stream]
    # Each of the four kinds still gets a short probe and a long one, which take about 1.5 s together.
    assert 40 / 5 < sum(one.spent_seconds for one in probes) < 40 / 5 + 4 * 1.5
