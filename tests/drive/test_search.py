"""Whole searches on synthetic drives. benchmarks/search_quality.py judges them on many more seeds."""

from collections import defaultdict
from pathlib import Path
from statistics import median

import pytest

from nvmebench.aio_setting import DEFAULTS, Setting
from nvmebench.search.budget import BudgetSpent
from nvmebench.units import GIB, KIB, MIB
from tests.support import drives
from tests.support.drives import search
from tests.support.released import conclude_stored


def stage(outcome, name):
    return [sample for sample in outcome.session.samples if sample.request.stage == name]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*drives.SHAPED, drives.NeedsDepth])
def test_the_pick_is_usually_within_five_percent_of_the_true_best(kind):
    assert sum(search(kind(seed), seed, time_may_grow=True).shortfall <= 0.05 for seed in range(16)) >= 12


def test_a_true_gain_is_confirmed_and_luck_is_not():
    assert all(search(drives.TwentyPercent(seed), seed).pick.intra_op_parallelism == 4 for seed in range(6))
    assert sum(search(drives.Drive(seed), seed).pick != DEFAULTS for seed in range(12)) <= 1


def test_among_ties_the_challenger_has_one_thread_and_small_blocks():
    challenger = Setting.from_key(search(drives.Drive(0, noise=0.002)).comparison.keys["challenger"])
    assert challenger.intra_op_parallelism == 1
    assert challenger.block_size <= MIB


def test_the_confirmation_alternates_and_is_judged_only_at_its_looks():
    requests = [sample.request for sample in stage(search(drives.Hill(0)), "confirm") if sample.request.op == "read"]
    assert [request.side for request in requests[:4]] == ["baseline", "challenger", "challenger", "baseline"]
    assert len(requests) // 2 == requests[-1].pairs
    assert {request.pairs for request in requests} <= {6, 10, 16, 24}


@pytest.mark.parametrize("strategy", ["race", "grid"])
@pytest.mark.parametrize("kind", [drives.Hill, drives.CloudDisk, drives.Array])
@pytest.mark.parametrize(("seconds", "write_bytes"), [(4, None), (180, 200 * MIB), (8, GIB)])
def test_small_budgets_are_kept_and_still_end_in_a_verdict(strategy, kind, seconds, write_bytes):
    drive = kind(1)
    outcome = search(drive, seconds=seconds, write_bytes=write_bytes, strategy=strategy)
    assert outcome.comparison.pairs >= 5
    assert drive.seconds <= seconds
    assert drive.written <= (write_bytes or 256 * GIB)


def test_a_budget_that_cannot_pay_for_a_verdict_says_so():
    with pytest.raises(BudgetSpent, match="--time-budget"):
        search(drives.CloudDisk(0), seconds=1.3)


def test_the_default_write_budget_grows_with_the_drive_up_to_its_cap():
    class Huge(drives.Array):
        top = 200 * GIB

    budgets = [search(kind(0)).session.budget.written_bytes for kind in (drives.Plateau, drives.Array, Huge)]
    assert budgets[0] == 24 * GIB < budgets[1] < budgets[2] == 256 * GIB


def test_a_fast_array_gets_samples_of_about_100_ms_and_a_slow_disk_finishes_in_minutes():
    class Fast(drives.Plateau):
        top = 50e9

    reads = [sample.seconds for sample in stage(search(Fast(0)), "confirm") if sample.request.op == "read"]
    assert 0.07 < median(reads) < 0.15
    assert search(drives.CloudDisk(0)).session.spent.seconds < 180


def test_a_slow_baseline_is_paid_for_in_advance():
    outcome = search(drives.Hill(0), seconds=20, baseline=Setting(32 * KIB, 1))
    assert outcome.comparison.gain.improved
    assert outcome.session.spent.seconds <= 20


def test_a_read_only_workload_writes_nothing_but_its_files():
    drive = drives.Hill(0)
    outcome = search(drive, workload="read")
    assert outcome.shortfall < 0.05
    assert drive.written == sum({sample.request.size_bytes * sample.request.file_sets for sample in outcome.journal})


def test_the_grid_strategy_measures_every_setting_in_shuffled_rounds():
    grid = [Setting(block * KIB, depth) for block in (64, 128, 256) for depth in (2, 4, 8)]
    samples = stage(search(drives.Plateau(0), settings=grid, strategy="grid"), "grid")
    rounds = [[s.request.key for s in samples if s.request.round == n and s.request.op == "read"] for n in range(3)]
    assert all(sorted(keys) == sorted(setting.key for setting in [*grid, DEFAULTS]) for keys in rounds)
    assert rounds[0] != rounds[1]


def test_on_the_speeds_of_a_real_run_it_reaches_that_runs_conclusion():
    conclusion = conclude_stored(Path(__file__).parents[1] / "fixtures/schema1")
    run = conclusion.run
    speeds = defaultdict(list)
    for sample in run.samples:
        speeds[Setting.from_key(sample.request.key), sample.request.op].append(sample.bytes_per_second)

    class Recorded(drives.Drive):
        def speed(self, setting, op, size):
            return self.random.choice(speeds.get((setting, op), [self.top]))  # The probes are not in the grid.

    settings = [setting for setting, op in list(speeds) if op == "write"]
    stored = conclusion.best.gain.ratio
    for seed in range(5):
        outcome = search(Recorded(seed, noise=0), seed, settings, baseline=Setting.from_key(run.plan.baseline))
        assert outcome.comparison.gain.improved
        assert outcome.comparison.gain.ratio == pytest.approx(stored, rel=0.25)


def test_a_budget_without_room_for_gds_is_refused_instead_of_skipping_it():
    with pytest.raises(BudgetSpent, match="Comparing GDS"):
        search(drives.Plateau(0), seconds=60, gds_settings=[Setting(use_gds=True)])


@pytest.mark.parametrize(("kind", "write_bytes"), [(drives.Array, 256 * MIB), (drives.Hill, 30 * MIB)])
def test_files_for_reading_are_sized_to_the_write_budget(kind, write_bytes):
    drive = kind(0)
    assert search(drive, workload="read", write_bytes=write_bytes).comparison.pairs >= 5
    assert drive.written <= write_bytes
