"""The checks of a machine and a directory that `doctor` and every run make."""

import mmap
import os
from pathlib import Path

from nvmebench.findings import Finding
from nvmebench.host.drive_warnings import drive_findings
from nvmebench.host.drives import Drive
from nvmebench.host.gpu import gpu_findings
from nvmebench.host.limits import limit_findings
from nvmebench.host.toolchain import toolchain_findings
from nvmebench.units import format_size

_ROUND_TRIP_BYTES = 64 * 1024


def machine_findings(*, need_gpu: bool = False, need_gds: bool = False) -> list[Finding]:
    return [*toolchain_findings(), *limit_findings(), *gpu_findings(need_gpu=need_gpu, need_gds=need_gds)]


def directory_findings(directory: Path, drive: Drive) -> list[Finding]:
    room = f"{format_size(drive.free_bytes)} free, {drive.sector_bytes}-byte sectors."
    return [
        Finding("ok", "drive", f"{directory} is {drive}.", code="drive"),
        *drive_findings(directory, drive),
        Finding("ok", "space", room, code="space"),
    ]


def round_trip(scratch: Path) -> Finding:
    """Write and read back with O_DIRECT, as DeepSpeed will."""
    data = os.urandom(_ROUND_TRIP_BYTES)
    path = scratch / "round-trip"
    try:
        with (
            open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_DIRECT, 0o600), "r+b", buffering=0) as file,
            mmap.mmap(-1, len(data)) as sent,
            mmap.mmap(-1, len(data)) as received,
        ):
            sent.write(data)
            file.write(sent)
            file.seek(0)
            file.readinto(received)
            problem = "" if received[:] == data else "other bytes came back"
    except OSError as error:
        problem = str(error.strerror)
    path.unlink(missing_ok=True)
    if problem:
        seen = f"Direct I/O in {scratch.parent} failed: {problem}."
        return Finding(
            "error",
            "direct I/O",
            seen,
            "Use a file system with O_DIRECT and free space: ext4 or XFS.",
            code="direct-io",
        )
    return Finding(
        "ok", "direct I/O", f"{format_size(len(data))} were written and read back with O_DIRECT.", code="direct-io"
    )
