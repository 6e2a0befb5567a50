"""How much RAM this node has and how much is left, within any container's or batch job's limit."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import psutil  # DeepSpeed needs it too.

# What a job can take between two looks is less than this share of the RAM.
_RESERVED_SHARE, _LEAST_RESERVED_BYTES = 0.04, 256 * 2**20


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="surrogateescape").strip()
    return ""


def _cgroup_limits() -> dict[Path, int]:
    """The memory limit of each cgroup above this process that has one, by the group's folder."""
    groups = [line.split(":", 2) for line in _read(Path("/proc/self/cgroup")).splitlines()]
    files = []
    for _, controllers, path in groups:
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            folder = Path(path.lstrip("/"))
            files += [Path("/sys/fs/cgroup", controllers, part, name) for part in (folder, *folder.parents)]
    return {file.parent: int(value) for file in files if (value := _read(file)).isdigit()}


def ram_bytes() -> int:
    return int(min([psutil.virtual_memory().total, *_cgroup_limits().values()]))


def spare_ram_bytes() -> int:
    """What can still be taken before the kernel has to end a process. Cached files count as free."""
    spare = [psutil.virtual_memory().available]
    for folder, limit in _cgroup_limits().items():
        used = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
        names = ("total_rss", "total_shmem") if "total_rss" in used else ("anon", "shmem")
        spare.append(limit - sum(int(used.get(name, 0)) for name in names))
    return int(min(spare))


def reserved_ram_bytes() -> int:
    """What a job must leave free."""
    return max(_LEAST_RESERVED_BYTES, int(_RESERVED_SHARE * ram_bytes()))
