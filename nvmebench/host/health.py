"""An NVMe drive's health log, through nvme-cli or smartctl."""

import json
import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nvmebench.findings import Finding
from nvmebench.host.drives import Drive
from nvmebench.units import counted

_BYTES_PER_UNIT = 512_000
_ZERO_CELSIUS = 273
_TIMEOUT_SECONDS = 10
_WORN_PERCENT = 90
# The bits of the log's critical warning, from the lowest.
_WARNINGS = (
    "its spare blocks are running out",
    "its temperature is out of range",
    "its reliability is degraded",
    "it has become read-only",
    "the backup of its volatile memory has failed",
)


@dataclass(frozen=True, kw_only=True)
class Health:
    """The counts are over the disk's whole life."""

    disk: str
    serial: str
    # Of the writes that the maker rates it for.
    percent_used: int
    written_bytes: int
    # None for a drive without a sensor, which reports 0 K.
    temperature_celsius: int | None
    # How often it has slowed down to cool. smartctl's JSON does not have that.
    throttle_count: int | None
    hot_minutes: int
    media_errors: int
    critical_warning: int
    # The most that this disk takes of the bytes written to the file system.
    write_share: float = 1.0

    def __str__(self) -> str:
        throttled = "" if self.throttle_count is None else f", throttled {counted(self.throttle_count, 'time')}"
        temperature = "" if self.temperature_celsius is None else f", at {self.temperature_celsius} °C"
        return (
            f"{self.disk} is {self.percent_used}% worn{temperature}{throttled}, "
            f"with {self.hot_minutes} min too hot and {counted(self.media_errors, 'media error')}"
        )

    def remaining_bytes(self) -> tuple[float, float] | None:
        """The least and the most, if it wears as it has so far. The log counts in whole percent, rounded down."""
        if not self.percent_used:
            return None
        least, most = (self.written_bytes * max(0, 100 / (self.percent_used + up) - 1) for up in (1, 0))
        return least, most


def _document(program: str, *arguments: str) -> Any:
    """smartctl's exit status also reports a failing drive, so only the output counts."""
    env = {**os.environ, "LC_ALL": "C"}  # nvme-cli 2.2 and 2.3 group digits as the locale does.
    done = subprocess.run([program, *arguments], capture_output=True, env=env, timeout=_TIMEOUT_SECONDS)
    return json.loads(done.stdout)


def _count(value: Any) -> int:
    """nvme-cli prints its large counts as numbers or as text, and release 2.1 as in "123.000000"."""
    return int(float(value))


def _through_nvme(program: str, device: str) -> dict[str, Any]:
    log = _document(program, "smart-log", device, "--output-format=json")
    warning = log["critical_warning"]
    return {
        **log,
        "critical_warning": warning["value"] if isinstance(warning, dict) else warning,
        "temperature": _count(log["temperature"]) - _ZERO_CELSIUS,
        "percentage_used": log["percent_used"],
        "throttle_count": _count(log["thm_temp1_trans_count"]) + _count(log["thm_temp2_trans_count"]),
    }


def _through_smartctl(program: str, device: str) -> dict[str, Any]:
    return dict(_document(program, "--json", "--attributes", device)["nvme_smart_health_information_log"])


def _health(log: dict[str, Any], disk: str, serial: str, write_share: float) -> Health:
    celsius = _count(log.get("temperature", -_ZERO_CELSIUS))  # smartctl leaves out a temperature of 0 K.
    return Health(
        disk=disk,
        serial=serial,
        percent_used=_count(log["percentage_used"]),
        written_bytes=_count(log["data_units_written"]) * _BYTES_PER_UNIT,
        temperature_celsius=None if celsius == -_ZERO_CELSIUS else celsius,
        throttle_count=log.get("throttle_count"),
        hot_minutes=sum(_count(log.get(name, 0)) for name in ("warning_temp_time", "critical_comp_time")),
        media_errors=_count(log["media_errors"]),
        critical_warning=_count(log["critical_warning"]),
        write_share=write_share,
    )


def _unread(why: str, fix: str = "") -> Finding:
    return Finding("note", "health", f"The drive's wear and temperature are unknown: {why}.", fix, code="health-unread")


def health_findings(healths: Sequence[Health]) -> list[Finding]:
    findings = []
    for health in healths:
        faults = [text for bit, text in enumerate(_WARNINGS) if health.critical_warning >> bit & 1]
        faults += ["its rated writes are nearly or wholly used up"] if health.percent_used >= _WORN_PERCENT else []
        if faults:
            seen, fix = f"{health}: {', and '.join(faults)}.", "Have it looked at before a long job."
            findings.append(Finding("warning", "health", seen, fix, code="health-warning"))
        else:
            findings.append(Finding("ok", "health", f"{health}.", code="health"))
    return findings


def read_health(drive: Drive) -> tuple[tuple[Health, ...], list[Finding]]:
    """That of each NVMe disk behind the drive, and what it says or why it cannot be read."""
    disks = [disk for disk in drive.disks if disk.is_nvme and not disk.cloud_volume]
    if not disks:
        return (), [_unread("only NVMe drives have the log")]
    # These programs are in sbin, which cron and srun often leave out of PATH.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
    ways = {"nvme": _through_nvme, "smartctl": _through_smartctl}
    readers = [(read, program) for name, read in ways.items() if (program := shutil.which(name, path=path))]
    if not readers:
        return (), [_unread("neither nvme nor smartctl is installed", "Install nvme-cli, and run as root.")]
    share = 1 / len(drive.disks) if {name for name in drive.layers if name.startswith("raid")} == {"raid0"} else 1.0
    for read, program in readers:
        try:
            found = tuple(_health(read(program, f"/dev/{one.name}"), one.name, one.serial, share) for one in disks)
        except (OSError, subprocess.SubprocessError, ValueError, OverflowError, KeyError, TypeError):
            continue
        return found, health_findings(found)
    if os.geteuid():
        return (), [_unread("reading its log needs root")]
    return (), [_unread(f"{readers[0][1]} could not read the log of /dev/{disks[0].name}")]
