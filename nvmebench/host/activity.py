"""Who else is using a drive: other traffic, and other runs of nvmebench."""

import hashlib
import os
import re
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from nvmebench.errors import NvmebenchError
from nvmebench.findings import Finding
from nvmebench.host.drives import Drive, nvme_paths
from nvmebench.host.sysfs import ROOT, read_value
from nvmebench.units import MIB, format_size

_SECTOR_BYTES = 512  # The kernel counts in these, whatever the device's own sectors.
_WINDOW_SECONDS = 0.15
_WINDOWS = 12
_HEAVY_BYTES_PER_SECOND = 100 * MIB
# NVMe drives report being busy at the lightest steady load, so utilisation only counts with real volume.
_HEAVY_UTILISATION, _UTILISED_BYTES_PER_SECOND = 0.6, 15 * MIB


@dataclass(frozen=True)
class Counters:
    read_bytes: int
    written_bytes: int
    busy_seconds: float


def _total(parts: Sequence[Counters | None]) -> Counters | None:
    known = [part for part in parts if part]
    if len(known) < len(parts):
        return None
    return Counters(
        sum(part.read_bytes for part in known),
        sum(part.written_bytes for part in known),
        sum(part.busy_seconds for part in known),
    )


def _device_counters(node: Path) -> Counters | None:
    if read_value(node / "queue/iostats") == "0":
        # A native multipath namespace does not count on Linux 6.1, but its paths do. Where both count, as on 6.12,
        # the namespace is better: it keeps its totals when a path goes away.
        if paths := nvme_paths(node):
            return _total([_device_counters(path) for path in paths])
        # Counting is switched off. Devices without request queues, such as LVM's on 6.1, count despite this flag.
        if (node / "mq").exists():
            return None
    fields = read_value(node / "stat").split()
    if len(fields) < 10:
        return None
    return Counters(int(fields[2]) * _SECTOR_BYTES, int(fields[6]) * _SECTOR_BYTES, int(fields[9]) / 1000)


def read_counters(device: str, root: Path = ROOT) -> Counters | None:
    """For a block device's kernel name, or the sum for several names joined by "+"."""
    if not device:
        return None
    return _total([_device_counters(root / "sys/class/block" / name) for name in device.split("+")])


def _heavy_load(drive: Drive, root: Path) -> str | None:
    before = {disk.name: read_counters(disk.name, root) for disk in drive.disks}
    start = time.monotonic()
    time.sleep(_WINDOW_SECONDS)
    seconds = time.monotonic() - start
    for name, old in before.items():
        new = read_counters(name, root)
        if old and new:
            rate = (new.read_bytes + new.written_bytes - old.read_bytes - old.written_bytes) / seconds
            busy = min(1.0, (new.busy_seconds - old.busy_seconds) / seconds)
            if rate > (_UTILISED_BYTES_PER_SECOND if busy > _HEAVY_UTILISATION else _HEAVY_BYTES_PER_SECOND):
                return f"{name} is moving {format_size(rate)}/s and is busy {busy:.0%} of the time"
    return None


def sustained_load(drive: Drive, root: Path = ROOT) -> str | None:
    """What was seen, if any disk behind the drive stays under heavy load for about two seconds."""
    seen = None
    for _ in range(_WINDOWS if drive.disks else 0):
        seen = _heavy_load(drive, root)
        if not seen:
            break
    return seen


class DriveInUse(NvmebenchError):
    """Measuring now would harm other work."""


class SecondRun(DriveInUse):
    """Another run of nvmebench has the drive."""


def refuse_second_run(directory: Path, pid: int) -> SecondRun:
    try:
        # Its command line may hold a secret, and `recheck` stores this message.
        who = f"process {pid} of {psutil.Process(pid).username()}"
    except psutil.Error:
        who = f"process {pid}"
    return SecondRun(
        f"Another nvmebench run is using the drive behind {directory} ({who}). "
        "Two runs would spoil each other's speeds. Wait for it, or stop it."
    )


class _Claims(threading.local):
    devices: tuple[str, ...] = ()


_claims = _Claims()


def is_claimed(drive: Drive) -> bool:
    """By this thread, as when `optimize` sweeps the drive that it has claimed for its launches."""
    return set(drive.hardware) <= set(_claims.devices)


@contextmanager
def claim_drive(directory: Path, drive: Drive, run_id: str) -> Iterator[None]:
    """Hold the drive against other runs; processes with the same `run_id` share it.

    The claim is a name in Linux's abstract socket namespace. Nothing listens on it: it needs no file, every user
    can see it, and it ends with the process, however that ends.
    """
    with ExitStack() as stack:
        stack.callback(setattr, _claims, "devices", _claims.devices)
        for device in (device for device in drive.hardware if device not in _claims.devices):
            _claims.devices += (device,)
            prefix = f"nvmebench/{hashlib.sha256(device.encode()).hexdigest()[:16]}"
            claim = stack.enter_context(socket.socket(socket.AF_UNIX))
            claim.bind(f"\0{prefix}/{run_id}/{os.getpid()}/{claim.fileno()}")
            for other, pid in re.findall(rf"@{prefix}/(\w+)/(\d+)/", read_value(Path("/proc/net/unix"))):
                if other != run_id:
                    raise refuse_second_run(directory, int(pid))
        yield


def busy_findings(seen: str | None, *, allowed: bool) -> list[Finding]:
    if seen and not allowed:
        raise DriveInUse(
            f"{seen}. Measuring now would slow that work down and give wrong speeds. "
            "Wait for it to end, or pass --allow-busy."
        )
    return [Finding("warning", "busy", f"{seen}.", "Measure again when it is idle.", code="busy")] if seen else []


def load_findings(directory: Path, drive: Drive, *, allowed: bool) -> list[Finding]:
    """A drive that is busy is refused, unless that is allowed."""
    load = sustained_load(drive)
    return busy_findings(load and f"The drive behind {directory} is busy: {load}", allowed=allowed)
