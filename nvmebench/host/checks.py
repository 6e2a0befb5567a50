"""The checks of a machine and a directory that `doctor` and every run make."""

import mmap
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from nvmebench.errors import NvmebenchError
from nvmebench.findings import Finding, errors_in
from nvmebench.host.drives import Drive, describe_drive
from nvmebench.host.gpu import gpu_findings
from nvmebench.host.health import Health, read_health
from nvmebench.host.limits import limit_findings
from nvmebench.host.ranks import RankInfo, describe_rank
from nvmebench.host.toolchain import toolchain_findings
from nvmebench.units import format_size

_MEMORY = {"tmpfs", "ramfs", "devtmpfs"}
_MOVE = "Use a directory on the NVMe drive that the job will swap to."
_ROUND_TRIP_BYTES = 64 * 1024


def _drive_warning(seen: str, fix: str = _MOVE, *, code: str) -> Finding:
    return Finding("warning", "drive", seen, fix, code=code)


def _file_system_problems(directory: Path, drive: Drive) -> Iterator[Finding]:
    if drive.fs_type in _MEMORY or any(disk.name.startswith(("zram", "ram")) for disk in drive.disks):
        seen = f"{directory} is in memory ({drive.fs_type}), so no drive is being measured."
        yield _drive_warning(seen, code="drive-in-memory")
    elif drive.is_network:
        seen = f"{directory} is on a network file system ({drive.fs_type}), not a local drive."
        yield _drive_warning(seen, code="drive-network")
    elif drive.fs_type == "overlay":
        seen = f"{directory} is on a container's overlay."
        yield _drive_warning(seen, "Mount the drive as a volume and use that.", code="drive-overlay")
    elif not drive.disks:
        yield _drive_warning(f"No block device was found behind {directory} ({drive.fs_type}).", code="drive-not-found")


def _disk_problems(directory: Path, drive: Drive) -> Iterator[Finding]:
    volumes, remote = defaultdict(list), defaultdict(list)
    for disk in drive.disks:
        if disk.cloud_volume:  # Its rotation and its PCIe link are the hypervisor's, and say nothing of its speed.
            volumes[disk.cloud_volume].append(disk.name)
        elif disk.fabric:
            remote[disk.fabric].append(disk.name)
        elif disk.name.startswith("loop"):
            yield _drive_warning(f"{directory} is on {disk.name}, a loop device.", code="drive-loop")
        elif disk.rotational and disk.name.startswith("sd"):
            yield _drive_warning(f"{disk.name} reports that it is a spinning disk.", code="drive-spinning")
        elif disk.pcie_link != disk.pcie_link_max and disk.pcie_link_max:
            seen = f"{disk.name} runs at PCIe {disk.pcie_link} but can do {disk.pcie_link_max}."
            yield _drive_warning(seen, "Check its slot and the BIOS's lane settings.", code="drive-slow-link")
    for kind, names in volumes.items():
        seen = (
            f"{directory} is on cloud block storage ({kind}: {', '.join(names)}), not a local drive. "
            "The volume's and the instance's limits on IOPS and throughput cap its speed."
        )
        fix = "Use the instance's local SSDs if it has any, or raise those limits."
        yield _drive_warning(seen, fix, code="drive-cloud-volume")
    for fabric, names in remote.items():
        seen = f"{directory} is on NVMe over {fabric} ({', '.join(names)}), not a local drive."
        fix = "Other hosts may share the network and the target, so measure from all of the job's nodes at once."
        yield _drive_warning(seen, fix, code="drive-fabric")


def drive_findings(directory: Path, drive: Drive) -> list[Finding]:
    """Reasons why speeds here may not be those of a healthy local NVMe drive: the same for every command."""
    problems = [*_file_system_problems(directory, drive), *_disk_problems(directory, drive)]
    if not problems and not drive.is_nvme:
        seen = f"{directory} is not on an NVMe drive: it is {drive}."
        problems.append(_drive_warning(seen, "Expect slower swapping.", code="drive-not-nvme"))
    return problems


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
        fix = "Use a file system with O_DIRECT and free space: ext4 or XFS."
        return Finding("error", "direct I/O", seen, fix, code="direct-io")
    seen = f"{format_size(len(data))} were written and read back with O_DIRECT."
    return Finding("ok", "direct I/O", seen, code="direct-io")


def describe_place(
    rank: int,
    directory: Path,
    of_machine: Sequence[Finding],
    found: Sequence[Finding],
    gpu: str | None = None,
    health_of: Callable[[Drive], tuple[tuple[Health, ...], list[Finding]]] = read_health,
) -> RankInfo:
    """With the findings about the machine and the directory, what else was `found`, and the drive's health."""
    drive = describe_drive(directory)
    health, of_health = health_of(replace(drive, free_bytes=0))
    findings = [*of_machine, *directory_findings(directory, drive), *found, *of_health]
    return replace(describe_rank(rank, directory, drive, findings, gpu), health=health)


def refuse_errors(findings: Sequence[Finding]) -> None:
    problems = errors_in(findings)
    if problems:
        # Several symptoms of one missing package share a fix.
        fixes = dict.fromkeys(problem.fix for problem in problems)
        raise NvmebenchError(" ".join([*(problem.seen for problem in problems), *fixes]))
