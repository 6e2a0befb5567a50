"""How much RAM this node has and how much is left, within any container's or batch job's limit."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import psutil  # DeepSpeed needs it too.

# What a job can take between two looks is less than this share of the RAM.
_RESERVED_SHARE, _LEAST_RESERVED_BYTES = 0.04, 256 * 2**20
# Above memory.high the kernel ends no process, but it holds back each allocation, so that a job all but stops.
_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="surrogateescape").strip()
    return ""


def cgroup_folders(controller: str) -> list[Path]:
    """Those of this process's cgroup and of all above it, in cgroup v2 and in that controller's hierarchy of v1."""
    folders = []
    for _, controllers, path in (line.split(":", 2) for line in _read(Path("/proc/self/cgroup")).splitlines()):
        if not controllers or controller in controllers.split(","):
            top, own = Path("/sys/fs/cgroup", controller if controllers else ""), Path(path.lstrip("/"))
            folders += [top / part for part in (own, *own.parents)]
    return folders


def _cgroup_limits() -> dict[Path, int]:
    """The memory limit of each cgroup above this process that has one, by the group's folder."""
    limits = {}
    for folder in cgroup_folders("memory"):
        if values := [int(value) for name in _LIMIT_FILES if (value := _read(folder / name)).isdigit()]:
            limits[folder] = min(values)
    return limits


def ram_bytes() -> int:
    return int(min([psutil.virtual_memory().total, *_cgroup_limits().values()]))


def spare_ram_bytes() -> int:
    """What can still be taken before the kernel has to end or stall a process. Cached files count as free."""
    spare = [psutil.virtual_memory().available]
    for folder, limit in _cgroup_limits().items():
        used = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
        names = ("total_rss", "total_shmem") if "total_rss" in used else ("anon", "shmem")
        spare.append(limit - sum(int(used.get(name, 0)) for name in names))
    return int(min(spare))


def reserved_ram_bytes() -> int:
    """What a job must leave free."""
    return max(_LEAST_RESERVED_BYTES, int(_RESERVED_SHARE * ram_bytes()))
