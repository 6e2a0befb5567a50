"""Sweeps on a drive that is limited as cloud volumes are. The limit is the truth."""

from pathlib import Path

import pytest

from nvmebench.units import KIB, MIB
from tests.support import cli
from tests.support.jobs import write_json, zero3

pytestmark = pytest.mark.slow


def is_held_to(limit, *figures):
    """Credit would put a figure far above the limit. Others' use of the disk can only lower it, so how near it comes
    is left to benchmarks.limited_drives."""
    return all(0.6 * limit < figure < 1.15 * limit for figure in figures)


def test_burst_credit_does_not_count_and_a_limit_on_bytes_is_named(throttled):
    drive = throttled(size="1G", iops=3000, bytes_per_second=125 * MIB)
    best = cli.run_json(
        "sweep", drive.path, *cli.TWO_SETTINGS, "--write-budget", "1500M", *cli.GENTLE, prefix=drive.prefix
    )
    limit = best["drive_limit"]
    for op in ("read", "write"):
        assert is_held_to(125 * MIB, best[f"{op}_bytes_per_second"], limit[f"{op}_bytes_per_second"])
    assert (best["verdict"], limit["requests_per_second"]) == ("no-gain", None)
    assert "limited by bytes" in Path(best["report"]).read_text()


def test_under_a_limit_on_requests_larger_ones_win(throttled):
    drive = throttled(size="1G", iops=500)
    config = write_json("c.json", zero3(drive.path, aio={"block_size": 128 * KIB}))
    flags = ("--config", config, "--workload", "read", *cli.TWO_SETTINGS, "--block-size", "256K", *cli.GENTLE)
    flags += ("--write-budget", "400M", "--time-budget", "45s")
    best = cli.run_json("sweep", drive.path, *flags, prefix=drive.prefix)
    assert is_held_to(500, best["drive_limit"]["requests_per_second"])
    assert is_held_to(500 * 128 * KIB, best["baseline"]["read_bytes_per_second"])
    assert is_held_to(500 * 256 * KIB, best["challenger"]["read_bytes_per_second"])
    assert best["verdict"] == "improved"


def test_a_drive_that_slows_down_gets_its_later_speed_and_a_recheck_brings_it_that_far_again(throttled):
    drive, limit = throttled(size="1G"), 40 * MIB
    flags = (*cli.TWO_SETTINGS, "--io-size", "8M", "--write-budget", "3G", "--time-budget", "65s", *cli.GENTLE)
    # Reads without a limit would follow the machine's load, and a busy neighbour would make a second drop.
    with drive.slowing_after(500 * MIB, limit, 4 * limit):
        best = cli.run_json("sweep", drive.path, *flags, "--out", "run", prefix=drive.prefix)
    assert is_held_to(limit, best["write_bytes_per_second"], best["sustained_bytes_per_second"])
    assert best["slowed_after_bytes"] > 400 * MIB and is_held_to(4 * limit, best["read_bytes_per_second"])
    assert best["verdict"] != "improved"  # The limit holds every setting to the same speed.
    with drive.slowing_after(400 * MIB, limit, 4 * limit):
        again = cli.run_json("recheck", "run", "--allow-busy", "--tolerance", 90, prefix=drive.prefix)
    assert is_held_to(limit, again["write_bytes_per_second"])
