"""Whole commands on Linux 6.1's own drivers. Each takes minutes on the emulated CPU."""

import json
import shlex

import pytest

from tests.support import cli
from tests.support.guest_drives import LIMITED_BYTES_PER_SECOND

pytestmark = [pytest.mark.qemu, pytest.mark.slow_rig]


def sweep(guest, name, *flags):
    """(best.json, samples)"""
    flags = shlex.join([*cli.TWO_SETTINGS, "--no-huge-pages", *flags])
    done = guest.run(f"nvmebench sweep {guest.mount(name)} --out share/{name} --json {flags}")
    return json.loads(done.stdout), cli.samples_in(guest.share / name)


def test_a_sweep_on_native_multipath_finds_its_bytes_on_the_counters(guest):
    best, samples = sweep(guest, "multipath", "--io-size", "4M", "--write-budget", "200M")
    assert not [finding for finding in best["findings"] if finding["key"] in ("counters", "other traffic", "drive")]
    for op, field in (("read", "device_read_bytes"), ("write", "device_written_bytes")):
        timed = [sample for sample in samples if sample["request"]["op"] == op]
        assert timed
        counted = sum(sample["ranks"][0][field] for sample in timed)
        assert counted == pytest.approx(sum(sample["moved_bytes"] for sample in timed), rel=0.1)


def test_doctor_and_check_agree_about_a_drive(guest):
    point = guest.mount("dm-multipath")
    offload = {"stage": 3, "offload_optimizer": {"device": "nvme", "nvme_path": point}}
    (guest.share / "ds.json").write_text(json.dumps({"zero_optimization": offload}))

    def warnings(command, key):
        findings = json.loads(guest.run(f"nvmebench {command} --json").stdout)["findings"]
        return [(f["seen"], f["fix"]) for f in findings if f["severity"] == "warning" and f["key"].endswith(key)]

    (warning,) = warnings(f"doctor {point}", "drive")
    assert "multipath through sda and sdb" in warning[0]
    assert warnings("check share/ds.json", "nvme_path") == [warning]


def test_burst_credit_does_not_count_towards_a_limited_drives_speed(guest):
    """QEMU lets a tenth of a second's bytes through at once, which is more than one transfer."""
    best, _ = sweep(guest, "limited", "--io-size", "8M", "--write-budget", "2G")
    speeds = [best["read_bytes_per_second"], best["write_bytes_per_second"]]
    assert speeds == pytest.approx([LIMITED_BYTES_PER_SECOND] * 2, rel=0.1)
