"""What else is different about a machine and its drive since an earlier run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from nvmebench.host.drives import Disk
from nvmebench.host.health import Health
from nvmebench.host.limits import gives_huge_pages
from nvmebench.host.ranks import RankInfo
from nvmebench.units import format_size

# Smaller changes of free space, as a share, and of temperature, in degrees, happen all the time.
_NOTABLE_SPACE, _NOTABLE_DEGREES = 0.1, 10


@dataclass(frozen=True)
class Difference:
    what: str
    before: str
    now: str

    def __str__(self) -> str:
        return f"{self.what} was {self.before}, and is {self.now}"


def _of_disks(place: RankInfo, value: Callable[[Disk], str]) -> str:
    return ", ".join(sorted({value(disk) for disk in place.drive.disks} - {""}))


def _members(place: RankInfo) -> str:
    """By serial number where there is one, since device names change from boot to boot."""
    names = sorted(disk.serial or disk.name for disk in place.drive.disks)
    return f"{len(names)} ({', '.join(names)})" if len(names) > 1 else "".join(names)


def _aspects(place: RankInfo, *, with_serials: bool) -> dict[str, str]:
    """Empty where the run does not say."""
    drive, versions, obstacle = place.drive, place.versions, place.huge_pages_obstacle
    return {
        "the kernel": versions.get("kernel", ""),
        "DeepSpeed": versions.get("deepspeed", ""),
        "torch": versions.get("torch", ""),
        "nvmebench": versions.get("nvmebench", ""),
        "the number of CPUs": str(place.cpus),
        "the use of huge pages": "automatic" if gives_huge_pages(obstacle) else "off" if obstacle else "on request",
        "the file system": " on ".join([drive.fs_type, *drive.layers]),
        "the set of disks": _members(place) if with_serials else str(len(drive.disks)),
        "the RAID's state": drive.raid_state,
        "the model": _of_disks(place, lambda disk: disk.model),
        "the firmware": _of_disks(place, lambda disk: disk.firmware),
        "the PCIe link": _of_disks(place, lambda disk: disk.pcie_link),
        "the I/O scheduler": _of_disks(place, lambda disk: disk.scheduler),
    }


def _of_health(before: Health, now: Health) -> Iterator[Difference]:
    counts = {
        "percent_used": "wear in percent",
        "throttle_count": "count of thermal throttling",
        "hot_minutes": "count of minutes too hot",
        "media_errors": "count of media errors",
    }
    for name, words in counts.items():
        old, new = getattr(before, name), getattr(now, name)
        if None not in (old, new) and old != new:
            yield Difference(f"{now.disk}'s {words}", str(old), str(new))
    old, new = before.temperature_celsius, now.temperature_celsius
    if old is not None and new is not None and abs(new - old) >= _NOTABLE_DEGREES:
        yield Difference(f"{now.disk}'s temperature", f"{old} °C", f"{new} °C")


def differences(before: RankInfo, now: RankInfo) -> list[Difference]:
    """Against another host, what always differs between two drives is left out."""
    is_same_host = before.host == now.host
    old, new = (_aspects(place, with_serials=is_same_host) for place in (before, now))
    found = [Difference(what, old[what], new[what]) for what in new if old[what] and new[what] not in ("", old[what])]
    free = before.drive.free_bytes, now.drive.free_bytes
    if min(free) < (1 - _NOTABLE_SPACE) * max(free):
        found.append(Difference("the free space", *map(format_size, free)))
    earlier = {health.serial or health.disk: health for health in before.health} if is_same_host else {}
    for health in now.health:
        if known := earlier.get(health.serial or health.disk):
            found += _of_health(known, health)
    return found
