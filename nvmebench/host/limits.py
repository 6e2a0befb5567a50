"""What a job may use here: RAM, locked memory, aio slots, huge pages and CPUs."""

import os
import platform
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

from nvmebench.findings import Finding
from nvmebench.host.drives import Drive
from nvmebench.host.sysfs import ROOT, read_value
from nvmebench.runtime.node_ram import cgroup_folders
from nvmebench.units import GIB, KIB, format_size, round_up

HUGE_PAGES_VARIABLE, HUGE_PAGES_VALUE = "GLIBC_TUNABLES", "glibc.malloc.hugetlb=1"
# Other values of that variable. glibc returns freed tensors to the kernel always, only from 32 MiB on, or never.
MALLOC_RETURNS_ALL = "glibc.malloc.mmap_threshold=1048576"
MALLOC_KEEPS_SMALL = "glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=17179869184"
MALLOC_KEEPS_ALL = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184"
# Aligning a tensor leaves a sliver beside it. While glibc caches that, the next such tensor does not fit the gap.
MALLOC_MERGES_GAPS = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
THREADS_VARIABLE = "OMP_NUM_THREADS"
# Runs store these words, so they never change.
_SET_BY_USER = f"{HUGE_PAGES_VARIABLE} already sets glibc.malloc.hugetlb"
_SET_BY_KERNEL = "the kernel already gives every process transparent huge pages"
# Parameters and optimizer each hold a handle for reading and one for writing.
HANDLES_PER_RANK = 4
# The kernel's default for fs.aio-max-nr.
DEFAULT_AIO_SLOTS = 65536
# Enough for one rank's handles with the deepest setting of the default grid, and nearly twice over.
_AMPLE_AIO_SLOTS = 8192
_CAP_IPC_LOCK = 14


def status_field(name: str, file: str = "/proc/self/status") -> str:
    lines = read_value(Path(file)).splitlines()
    return next((line.split()[1] for line in lines if line.startswith(f"{name}:")), "0")


def memlock_bytes(*, hard: bool = False) -> int | None:
    """What one process may lock, or None without a limit. Any user can raise the soft limit to the hard one."""
    in_first_namespace = read_value(Path("/proc/self/uid_map")).split() in ([], ["0", "0", "4294967295"])
    if int(status_field("CapEff"), 16) >> _CAP_IPC_LOCK & 1 and in_first_namespace:
        return None
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[hard]
    return None if limit == resource.RLIM_INFINITY else limit


def memlock_fix(needed_bytes: int) -> str:
    return (
        f"Raise it with `ulimit -l {round_up(needed_bytes, KIB) // KIB}` or `ulimit -l unlimited`. Above the hard "
        "limit that takes a memlock line in /etc/security/limits.conf, or Docker's --ulimit memlock=-1."
    )


def _max_aio_slots() -> int:
    return int(read_value(Path("/proc/sys/fs/aio-max-nr")) or DEFAULT_AIO_SLOTS)


def free_aio_slots() -> int:
    return _max_aio_slots() - int(read_value(Path("/proc/sys/fs/aio-nr")) or 0)


def aio_slots_fix(more_slots: int) -> str:
    wanted = _max_aio_slots() + more_slots
    return f"Run `sudo sysctl fs.aio-max-nr={wanted}`; without root, lower queue_depth or the parallelism."


def huge_pages_obstacle() -> str | None:
    """Why asking glibc for transparent huge pages would change nothing here."""
    mode = read_value(Path("/sys/kernel/mm/transparent_hugepage/enabled"))
    library, version = platform.libc_ver()
    if "glibc.malloc.hugetlb" in os.environ.get(HUGE_PAGES_VARIABLE, ""):
        return _SET_BY_USER
    if "[always]" in mode:
        return _SET_BY_KERNEL
    if "[madvise]" not in mode:
        return "transparent huge pages are off in this kernel"
    if library != "glibc" or tuple(map(int, version.split(".")[:2])) < (2, 35):
        return "the C library is not glibc 2.35 or newer"
    return None


def gives_huge_pages(obstacle: str | None) -> bool:
    """Whether the obstacle is only that buffers get them without our asking."""
    return obstacle in (_SET_BY_USER, _SET_BY_KERNEL)


def limit_findings() -> list[Finding]:
    locked, slots, obstacle = memlock_bytes(), free_aio_slots(), huge_pages_obstacle()
    if locked is not None and locked < 32 * GIB:
        seen = f"A process may lock {format_size(locked)}; DeepSpeed's default swap buffers lock about 20 GB a rank."
        memlock = Finding("warning", "memlock", seen, memlock_fix(32 * GIB), code="memlock")
    else:
        memlock = Finding(
            "ok", "memlock", f"A process may lock {format_size(locked) if locked else 'any amount'}.", code="memlock"
        )
    few = slots < _AMPLE_AIO_SLOTS
    slots_fix = aio_slots_fix(DEFAULT_AIO_SLOTS) if few else ""
    return [
        memlock,
        Finding("warning" if few else "ok", "aio slots", f"{slots} aio slots are free.", slots_fix, code="aio-slots"),
        Finding("note", "huge pages", f"There is nothing to try: {obstacle}.", code="huge-pages")
        if obstacle
        else Finding(
            "ok", "huge pages", "Transparent huge pages are given on request; `sweep` tries them.", code="huge-pages"
        ),
    ]


def _cpu_quotas() -> Iterator[int]:
    """The whole CPUs that each cgroup above this process has time for, as `docker run --cpus` sets it."""
    for folder in cgroup_folders("cpu"):
        of_v1 = [read_value(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = read_value(folder / "cpu.max").split() or of_v1
        if quota.isdigit():
            yield int(quota) // int(period)


def usable_cpus() -> int:
    """How many threads can run all the time. A quota does not show in the CPUs that a process may run on."""
    return max(1, min([len(os.sched_getaffinity(0)), *_cpu_quotas()]))


def usable_cores() -> int:
    """Counts physical cores, since Adam gains nothing from a core's second thread."""
    threads_a_core = (psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or psutil.cpu_count() or 1)
    return max(1, min(usable_cpus(), len(os.sched_getaffinity(0)) // max(1, threads_a_core)))


def cpus_beside(drive: Drive, allowed: set[int], root: Path = ROOT) -> list[int]:
    """The CPUs of `allowed` that are on the drive's NUMA node. Empty unless binding to them would change something."""
    nodes = {disk.numa_node for disk in drive.disks}
    if len(nodes) != 1 or None in nodes:
        return []
    links = (root / f"sys/devices/system/node/node{nodes.pop()}").glob("cpu[0-9]*")
    near = {int(link.name.removeprefix("cpu")) for link in links} & allowed
    return sorted(near) if near != allowed else []
