"""The health log as its two programs print it. tests/rigs runs the real ones."""

import json
import os
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from nvmebench import check_config
from nvmebench.host.drives import Disk
from nvmebench.host.health import read_health
from tests.support.jobs import write_json, zero3
from tests.support.runs import HEALTH, place

COUNTS = {"data_units_written": 200_000_000, "media_errors": 0, "warning_temp_time": 3, "critical_comp_time": 1}
NVME = {**COUNTS, "critical_warning": 0, "temperature": 314, "percent_used": 10}
NVME |= {"thm_temp1_trans_count": 5, "thm_temp2_trans_count": 1}
SMARTCTL = {**COUNTS, "critical_warning": 0, "temperature": 41, "percentage_used": 10}
DRIVE = replace(place().drive, disks=(Disk("nvme0n1", serial="S0"),))


@pytest.fixture
def programs(monkeypatch, tmp_path):
    def install(nvme="", smartctl="", status=0):
        for name, printed in (("nvme", nvme), ("smartctl", smartctl)):
            Path(name).write_text(f"#!/bin/sh\necho '{json.dumps(printed) if printed else ''}'; exit {status}\n")
            Path(name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    return install


@pytest.mark.parametrize(
    "printed",
    [
        NVME,
        {**NVME, "data_units_written": "200000000"},
        {**NVME, "data_units_written": "200000000.000000", "media_errors": "0.000000"},
        {**NVME, "critical_warning": {"value": 0}},
    ],
)
def test_each_form_of_nvme_clis_json_is_read(programs, printed):
    programs(printed)
    assert read_health(DRIVE)[0] == (HEALTH,)


@pytest.mark.parametrize("program", ["nvme", "smartctl"])
def test_a_drive_that_reports_0_kelvin_has_no_temperature(programs, program):
    without = {name: value for name, value in SMARTCTL.items() if name != "temperature"}
    printed = {"nvme": {**NVME, "temperature": 0}, "smartctl": {"nvme_smart_health_information_log": without}}
    programs(**{program: printed[program]})
    (health,), (finding,) = read_health(DRIVE)
    assert (health.temperature_celsius, health.percent_used) == (None, 10)
    assert "°C" not in finding.seen


def test_smartctl_is_read_although_a_failing_drive_sets_its_exit_status(programs):
    programs(smartctl={"nvme_smart_health_information_log": {**SMARTCTL, "critical_warning": 5}}, status=8)
    (health,), (finding,) = read_health(DRIVE)
    assert health == replace(HEALTH, throttle_count=None, critical_warning=5)
    assert finding.severity == "warning"
    assert "spare blocks are running out, and its reliability is degraded" in finding.seen


@pytest.mark.parametrize("printed", ["", {"error": "Permission denied"}, [1], {**NVME, "temperature": "41 C"}])
def test_what_cannot_be_read_gets_one_line(programs, printed):
    programs(printed, printed)
    healths, (finding,) = read_health(replace(DRIVE, disks=(*DRIVE.disks, Disk("nvme1n1"))))
    assert (healths, finding.severity, finding.code) == ((), "note", "health-unread")


@pytest.mark.parametrize(
    ("changes", "terabytes", "codes"),
    [
        # 102.4 TB have used 10% to 11%.
        ({}, (828.5, 921.6), ["drive-life"]),
        ({"write_share": 0.5}, (1657, 1843.2), ["drive-life"]),
        ({"percent_used": 0}, None, ["drive-life"]),
        ({"percent_used": 120}, (0, 0), ["health-warning", "drive-life"]),
        ({"written_bytes": 10**17}, (809_091, 900_000), []),
        (None, None, ["health-unread"]),
    ],
)
def test_check_turns_bytes_a_day_into_the_drives_life(programs, changes, terabytes, codes):
    programs()
    health = [] if changes is None else [asdict(replace(HEALTH, **changes))]
    speeds = {"read_bytes_per_second": 2e9, "write_bytes_per_second": 1e9}
    best = write_json(
        "best.json", {"schema": 1, "aio": {"queue_depth": 8}, "verdict": "no-gain", "health": health, **speeds}
    )
    result = check_config(zero3(Path.cwd()), model="1B", best=best)
    days, per_day = result.estimates.drive_life_days, result.estimates.written_bytes_per_day
    assert (days and [one * per_day / 1e12 for one in days]) == (terabytes and pytest.approx(terabytes, rel=0.001))
    assert [finding.code for finding in result.findings if finding.key in ("health", "drive life")] == codes
