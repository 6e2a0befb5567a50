"""What is behind a path, on Linux's own drivers. Nothing here imports torch in the guest."""

import json
import re
import shutil
import time

import pytest

from tests.support.guest_drives import DRIVES, LIMITED_BYTES_PER_SECOND
from tests.support.guest_probe import READ_BYTES, WRITTEN_BYTES

pytestmark = pytest.mark.qemu
PROBE = "python -m tests.support.guest_probe"
WITHOUT_COUNTERS = ("btrfs-raid1", "uncounted")


@pytest.fixture(scope="module", params=["6.1", pytest.param("6.12", marks=pytest.mark.slow_rig)], ids="linux-{}".format)
def booted(request, guest_with):
    return guest_with(request.param)


@pytest.fixture(scope="module")
def drives(booted):
    return json.loads(booted.run(f"{PROBE} describe {' '.join(map(booted.mount, DRIVES))}").stdout)


@pytest.mark.parametrize(
    ("name", "layers", "serials", "sector_bytes"),
    [
        ("plain", [], {"plain"}, 512),
        ("4kn", [], {"native4k"}, 4096),
        ("raid0", ["raid0"], {"raid0-a", "raid0-b"}, 512),
        ("multipath", [], {"multipath"}, 512),
        ("btrfs", [], {"btrfs-a", "btrfs-b"}, 512),
        ("btrfs-raid1", ["raid1"], {"mirror-a", "mirror-b"}, 512),
    ],
)
def test_every_local_nvme_disk_is_named_and_draws_no_warning(drives, name, layers, serials, sector_bytes):
    drive = drives[name]
    assert sorted(disk["serial"] for disk in drive["disks"]) == sorted(serials)
    assert (drive["layers"], drive["sector_bytes"], drive["findings"]) == (layers, sector_bytes, [])
    for disk in drive["disks"]:
        # With one CPU a disk has one queue, and Linux gives such disks a scheduler.
        assert (disk["model"], disk["transport"], disk["scheduler"]) == ("QEMU NVMe Ctrl", "pcie", "mq-deadline")
        assert disk["pcie_link"] == "2.5 GT/s ×1"
        assert re.match(r"\d+\.\d", disk["firmware"])  # QEMU's version.
    assert drive["raid_state"] == ("whole" if name == "raid0" else "")


@pytest.mark.skipif(not all(map(shutil.which, ("nvme", "smartctl"))), reason="needs nvme-cli and smartmontools")
def test_both_programs_read_the_same_health_log_and_without_root_one_line_says_so(booted):
    probe, nvme = f"{PROBE} health {booted.mount('raid0')}", shutil.which("nvme")
    first = json.loads(booted.run(probe).stdout)["disks"]
    second = json.loads(booted.run(f"unshare --mount sh -c 'mount --bind /bin/false {nvme}; {probe}'").stdout)["disks"]
    assert [(d["serial"], d["temperature_celsius"], d["throttle_count"], d["write_share"]) for d in first] in (
        [(f"raid0-{name}", 50, 0, 0.5) for name in order] for order in ("ab", "ba")
    )
    assert all(disk["written_bytes"] > 0 for disk in first)
    unknown = {"throttle_count": None, "written_bytes": None}
    assert [disk | unknown for disk in first] == [disk | {"written_bytes": None} for disk in second]
    as_user = "setpriv --reuid=1000 --inh-caps=+dac_read_search --ambient-caps=+dac_read_search"
    assert json.loads(booted.run(f"{as_user} {probe}").stdout) == {
        "disks": [],
        "said": ["The drive's wear and temperature are unknown: reading its log needs root."],
    }


def test_native_multipath_is_one_disk_with_both_paths(drives):
    assert re.search(r"multipath through nvme\d+c\d+n1 and nvme\d+c\d+n1,", drives["multipath"]["text"])
    assert "multipath" not in drives["plain"]["text"]


def test_dm_multipath_is_one_disk_and_not_two_spinning_ones(drives):
    drive = drives["dm-multipath"]
    assert [(disk["name"], disk["paths"]) for disk in drive["disks"]] == [("dm-0", ["sda", "sdb"])]
    (finding,) = drive["findings"]
    assert "is not on an NVMe drive: it is ext4 on dm-0 (QEMU HARDDISK, multipath through sda and sdb" in finding


def test_nvme_over_fabrics_is_not_taken_for_a_local_drive(drives):
    (finding,) = drives["fabrics"]["findings"]
    assert re.search(r"is on NVMe over TCP \(nvme\d+n1\), not a local drive", finding)


@pytest.mark.parametrize("name", [name for name in DRIVES if name not in WITHOUT_COUNTERS])
def test_the_counters_see_each_byte_once(drives, name):
    """The margin is for the file system's own blocks."""
    assert drives[name]["counted"] == pytest.approx({"read": READ_BYTES, "written": WRITTEN_BYTES}, rel=0.05)


@pytest.mark.parametrize("name", WITHOUT_COUNTERS)
def test_counters_that_would_double_or_miss_the_bytes_are_not_used(drives, name):
    assert drives[name]["counted"] is None


@pytest.mark.parametrize(
    ("name", "serial"), [("multipath", "multipath"), ("btrfs", "btrfs-b")], ids=["multipath", "second btrfs member"]
)
def test_a_busy_disk_is_seen(booted, drives, name, serial):
    seen = json.loads(booted.run(f"{PROBE} load {booted.mount(name)} $(disk {serial})").stdout)
    (disk,) = (disk["name"] for disk in drives[name]["disks"] if disk["serial"] == serial)
    assert seen["idle"] is None
    assert str(seen["busy"]).startswith(f"{disk} is moving")


@pytest.mark.slow_rig
def test_the_limited_drive_holds_its_limit(booted):
    """Two seconds' worth, less what QEMU grants at once."""
    booted.mount("limited")
    start = time.monotonic()
    booted.run(f"dd if=$(disk limited) of=/dev/null bs=256K count={2 * LIMITED_BYTES_PER_SECOND >> 18} iflag=direct")
    assert time.monotonic() - start > 1.8
