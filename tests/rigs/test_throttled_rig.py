"""The throttled drive itself, checked with dd: tests of speeds take its limits as the truth."""

import shlex
import subprocess
import time
from pathlib import Path

import pytest

from nvmebench.host.sysfs import read_value
from nvmebench.units import MIB
from tests.support import cli
from tests.support.rig import RigUnavailable
from tests.support.throttled import throttled_drive

pytestmark = pytest.mark.slow


def seconds_to(drive, op, block, count):
    file = drive.path / "file"
    ends = [f"if={file}", "of=/dev/null", "iflag=direct"]
    if op == "write":
        ends = ["if=/dev/zero", f"of={file}", "oflag=direct"]
    start = time.monotonic()
    subprocess.run([*drive.prefix, "dd", *ends, f"bs={block}", f"count={count}", "status=none"], check=True, timeout=60)
    return time.monotonic() - start


def test_each_limit_holds_for_reads_and_writes_until_it_is_replaced(throttled):
    """Each transfer is one second's worth, less the tenth that the kernel grants at once."""
    drive = throttled(size="64M", bytes_per_second=4 * MIB)
    assert seconds_to(drive, "write", "256K", 16) > 0.8
    assert seconds_to(drive, "read", "256K", 16) > 0.8
    drive.limit(iops=50)
    assert seconds_to(drive, "read", "4K", 50) > 0.8
    assert seconds_to(drive, "write", "4K", 50) > 0.8
    drive.limit()
    assert seconds_to(drive, "write", "4K", 1000) < 10  # 20 s at 50 IOPS.


def test_a_failure_leaves_no_process_cgroup_mount_or_loop_device(tmp_path):
    try:
        with pytest.raises(ZeroDivisionError), throttled_drive(tmp_path, size="64M", iops=2) as drive:
            writer = subprocess.Popen([*drive.prefix, "dd", "if=/dev/zero", "of=file", "oflag=direct"], cwd=drive.path)
            cli.wait_until((drive.path / "file").exists)
            raise ZeroDivisionError
    except RigUnavailable as reason:
        pytest.skip(str(reason))
    assert writer.wait(timeout=10) < 0
    assert not drive.cgroup.exists()
    assert list(tmp_path.iterdir()) == []
    # Other tests' loop devices come and go meanwhile, and `read_value` takes a file that is gone for an empty one.
    cli.wait_until(
        lambda: not any(str(tmp_path) in read_value(file) for file in Path("/sys/block").glob("*/loop/back*"))
    )


@pytest.mark.qemu
@pytest.mark.slow_rig
def test_the_same_holds_under_cgroup_v2(guest_with):
    """The guest has v2, whichever version this machine has."""
    guest = guest_with("6.1")
    guest.run("modprobe loop; echo +io > /sys/fs/cgroup/cgroup.subtree_control")
    tests = shlex.join([__file__, "-m", "not slow_rig", "--basetemp", f"{guest.mount('plain')}/tests"])
    assert "2 passed" in guest.run(f"python -m pytest {tests}").stdout
