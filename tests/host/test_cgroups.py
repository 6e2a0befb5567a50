"""The limits of a container or a batch job, as a process within it sees them."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from nvmebench.units import MIB

ASK = """
import json
from nvmebench.host.limits import usable_cores, usable_cpus
from nvmebench.runtime.node_ram import ram_bytes, spare_ram_bytes
print(json.dumps({"ram": ram_bytes(), "spare": spare_ram_bytes(), "cpus": usable_cpus(), "cores": usable_cores()}))
"""
CPUS = len(os.sched_getaffinity(0))


def seen_after(*prefix):
    return json.loads(subprocess.run([*prefix, sys.executable, "-c", ASK], capture_output=True, check=True).stdout)


def seen_with(own_groups, files):
    """A machine has each controller in only one version, so these files stand in for the kernel's."""
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    for name, text in files.items():
        Path("groups", name).parent.mkdir(parents=True, exist_ok=True)
        Path("groups", name).write_text(f"{text}\n")
    Path("own").write_text(own_groups)
    mounts = 'mount --bind groups /sys/fs/cgroup && mount --bind own /proc/$$/cgroup && exec "$@"'
    return seen_after("unshare", "--mount", "sh", "-c", mounts, "sh")


@pytest.mark.parametrize(
    "limits",
    [
        {"job/step/memory.max": "max", "job/step/memory.high": 300 * MIB},
        {"job/step/memory.max": 400 * MIB, "job/step/memory.high": 300 * MIB},
        {"job/step/memory.max": 300 * MIB, "job/step/memory.high": 400 * MIB},
        {"job/step/memory.max": 400 * MIB, "job/step/memory.high": "max", "job/memory.high": 300 * MIB},
    ],
)
def test_the_ram_is_the_lowest_of_memory_high_and_memory_max(limits):
    used = dict.fromkeys(("job/memory.stat", "job/step/memory.stat"), f"anon {100 * MIB}\nfile {50 * MIB}\nshmem 0")
    seen = seen_with("0::/job/step\n", limits | used)
    assert (seen["ram"], seen["spare"]) == (300 * MIB, 200 * MIB)


@pytest.mark.parametrize(
    ("own_groups", "files", "cpus"),
    [
        ("0::/job/step\n", {"job/step/cpu.max": "max 100000"}, CPUS),
        ("0::/job/step\n", {"job/step/cpu.max": "max 100000", "job/cpu.max": "150000 100000"}, 1),
        ("0::/\n", {"cpu.max": "20000 100000"}, 1),
        ("0::/\n", {"cpu.max": "100000 50000"}, min(2, CPUS)),
        ("3:cpu,cpuacct:/docker/a\n", {"cpu/cpu.cfs_quota_us": 100000, "cpu/cpu.cfs_period_us": 100000}, 1),
        ("3:cpu,cpuacct:/\n", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, CPUS),
    ],
)
def test_a_cpu_quota_limits_the_cpus_and_the_cores(own_groups, files, cpus):
    seen = seen_with(own_groups, files)
    assert seen["cpus"] == cpus and 1 <= seen["cores"] <= cpus


def test_the_kernels_own_cpu_quota_is_read():
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    of_v1 = [f"/sys/fs/cgroup/cpu{path}" for controllers, path in own.items() if "cpu" in controllers.split(",")]
    try:
        group = Path(tempfile.mkdtemp(prefix="nvmebench-", dir=of_v1[0] if of_v1 else "/sys/fs/cgroup"))
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error.strerror}")
    try:
        quota = group / ("cpu.cfs_quota_us" if of_v1 else "cpu.max")
        if not quota.exists() or CPUS < 2:
            pytest.skip("needs the cpu controller and two CPUs")
        quota.write_text("100000")  # That is the default period.
        seen = seen_after("sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs")
    finally:
        group.rmdir()
    assert (seen["cpus"], seen["cores"]) == (1, 1)
