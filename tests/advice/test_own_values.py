"""`apply` after a plain sweep, with a config whose own `aio` values were not in the grid."""

import shlex
from functools import cache

import pytest

from nvmebench import apply_settings
from nvmebench.aio_setting import DEFAULTS, Setting
from nvmebench.units import KIB, MIB
from tests.support import cli, drives
from tests.support.jobs import write_json, zero3
from tests.support.runs import store_run

GUIDE = {"block_size": 256 * KIB, "queue_depth": 32, "thread_count": 1}


class SlowSmallBlocks(drives.Drive):
    def speed(self, setting, op, size):
        return self.top * min(1, setting.block_size / MIB) ** 0.5


@cache
def swept(kind):
    return drives.search(kind(0, noise=0.02), time_may_grow=True)


def applied(tmp_path, kind, aio):
    config = write_json("c.json", zero3("/mnt/nvme", aio=aio))
    return apply_settings(store_run(tmp_path / "run", swept(kind)), config, deepspeed_version="0.20.4")


def asks_for_a_sweep(result):
    return any("nvmebench sweep" in finding.fix for finding in result.findings)


def test_values_between_slower_ones_are_replaced_and_the_gain_is_told(tmp_path):
    result = applied(tmp_path, SlowSmallBlocks, GUIDE)
    assert (result.aio, asks_for_a_sweep(result)) == (DEFAULTS, False)
    ratio = float(result.gain.removeprefix("The job swaps an estimated ")[:4])
    assert ratio == pytest.approx((MIB / (256 * KIB)) ** 0.5, rel=0.05)
    assert "aio.thread_count repaired" in result.gain and "checkpoints that resume" in result.gain


def test_values_between_equally_fast_ones_are_kept_without_another_sweep(tmp_path):
    result = applied(tmp_path, drives.Drive, GUIDE)
    assert (result.aio, asks_for_a_sweep(result)) == (Setting(256 * KIB, 32), False)
    assert "the sweep found nothing clearly faster" in result.gain


def test_noise_in_the_screening_replaces_no_values(tmp_path):
    run = store_run(tmp_path / "run", drives.search(drives.Drive(0, noise=0.2)))
    config = tmp_path / "c.json"
    for own in drives.GRID[::16]:
        write_json(config, zero3("/mnt/nvme", aio=own.as_dict()))
        assert apply_settings(run, config, deepspeed_version="0.20.4", fresh=True).aio == own


def test_values_below_all_that_were_measured_are_replaced_without_a_figure(tmp_path):
    result = applied(tmp_path, drives.Drive, {"block_size": 4 * KIB, "queue_depth": 1})
    assert (result.aio, "which the run did not measure" in result.gain) == (DEFAULTS, True)


@pytest.mark.parametrize("kind", [drives.ByteLimited, drives.SpentCredit])
def test_a_shallow_queue_with_many_threads_is_judged_where_few_depths_were_measured(tmp_path, kind):
    result = applied(tmp_path, kind, {"block_size": MIB, "queue_depth": 4, "intra_op_parallelism": 8})
    assert (result.aio, asks_for_a_sweep(result)) == (Setting(MIB, 4, 8), False)


def test_values_that_no_measured_setting_lies_above_or_below_are_kept(tmp_path):
    grid = [DEFAULTS, Setting(MIB, 32)]
    run = store_run(tmp_path / "run", drives.search(drives.Drive(0, noise=0.02), settings=grid), grid)
    config = write_json("c.json", zero3("/mnt/nvme", aio={"block_size": 256 * KIB, "queue_depth": 512}))
    result = apply_settings(run, config, deepspeed_version="0.20.4")
    assert (result.aio, asks_for_a_sweep(result)) == (Setting(256 * KIB, 512), True)


def test_a_drive_that_slowed_down_needs_no_second_sweep_either(tmp_path):
    result = applied(tmp_path, drives.SpentCredit, GUIDE)
    assert (result.aio.intra_op_parallelism, asks_for_a_sweep(result)) == (1, False)


def test_the_last_line_is_the_next_command(tmp_path):
    run, config = store_run(tmp_path / "a run", swept(drives.Drive)), write_json("c.json", zero3("/mnt/nvme"))
    last = cli.run("apply", run, config).stdout.splitlines()[-1]
    assert shlex.split(last) == ["nvmebench", "optimize", "--best", str(run), "--", "COMMAND"]
