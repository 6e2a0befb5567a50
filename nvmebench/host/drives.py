"""The file system and the devices behind a directory, read from /proc and /sys."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from nvmebench.errors import InputError
from nvmebench.findings import Finding

ROOT = Path("/")
_MEMORY = {"tmpfs", "ramfs", "devtmpfs"}
_NETWORK = {"nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "9p", "virtiofs", "panfs"}


@dataclass(frozen=True)
class Disk:
    name: str
    model: str = ""
    serial: str = ""
    rotational: bool = False
    scheduler: str = ""
    numa_node: int | None = None
    pcie_link: str = ""
    pcie_link_max: str = ""

    def __str__(self) -> str:
        details = (
            self.model,
            self.pcie_link and f"PCIe {self.pcie_link}",
            self.numa_node is not None and f"NUMA node {self.numa_node}",
            self.scheduler and f"scheduler {self.scheduler}",
        )
        shown = ", ".join(detail for detail in details if isinstance(detail, str) and detail)
        return f"{self.name} ({shown})" if shown else self.name


@dataclass(frozen=True)
class Drive:
    mount_point: str
    source: str
    fs_type: str
    fs_id: str
    free_bytes: int
    # The block device that holds the file system, and what lies between it and the disks, from the top down.
    device: str = ""
    layers: tuple[str, ...] = ()
    disks: tuple[Disk, ...] = ()
    sector_bytes: int = 512

    @property
    def is_network(self) -> bool:
        return self.fs_type in _NETWORK or self.fs_type.startswith("fuse.")

    @property
    def is_nvme(self) -> bool:
        return bool(self.disks) and all(disk.name.startswith("nvme") for disk in self.disks)

    @property
    def hardware(self) -> tuple[str, ...]:
        """Names that two directories share if, on one host, they compete for a device."""
        return tuple(disk.name for disk in self.disks) or (f"{self.fs_type}-{self.fs_id}",)

    @property
    def counted_device(self) -> str:
        """Whose counters to hold our bytes against. Mirrors and parity multiply writes further down."""
        return self.disks[0].name if len(self.disks) == 1 else self.device

    def __str__(self) -> str:
        chain = [self.fs_type, *self.layers, ", ".join(map(str, self.disks)) or self.source]
        return " on ".join(chain)


def read_value(path: Path) -> str:
    """A /proc or /sys file, or nothing where this kernel lacks it."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def require_directory(path: Path) -> None:
    """Refuse what cannot hold a scratch folder."""
    try:
        if path.is_block_device() or path.is_char_device():
            raise InputError(
                f"{path} is a device node. nvmebench only writes files: mount the drive and give a directory on it."
            )
        if not path.exists():
            raise InputError(f"{path} does not exist. Create it, or give a directory on the drive to measure.")
    except OSError as error:
        raise InputError(f"{path} cannot be reached: {error.strerror}. Give a directory that you can use.") from error
    if not path.is_dir():
        raise InputError(f"{path} is a file. Give a directory on the drive to measure.")
    if not os.access(path, os.W_OK | os.X_OK):
        raise InputError(f"{path} is not writable. Give a directory that you own, on a drive mounted read-write.")


def _unescape(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)


def _mount_of(path: Path, root: Path) -> tuple[str, str, str, str, str]:
    """(mount point, major:minor, type, source, options) of the innermost, latest mount over `path`."""
    found = ("", "", "unknown", "", "")
    for line in read_value(root / "proc/self/mountinfo").splitlines():
        before, _, after = line.partition(" - ")
        fields, (fs_type, source, options) = before.split(" "), after.split(" ")[:3]
        point = _unescape(fields[4])
        if path.is_relative_to(point) and len(point) >= len(found[0]):
            found = (point, fields[2], fs_type, _unescape(source), _unescape(options))
    return found


def _disk(node: Path) -> Disk:
    device = node / "device"
    # With NVMe multipath the disk hangs off a subsystem, whose controllers lead to the PCI function.
    near = [device / "device", *sorted(device.glob("nvme*/device")), *node.parents]
    pci = next((path for path in near if (path / "numa_node").exists()), device)

    def link(kind: str) -> str:
        speed = read_value(pci / f"{kind}_link_speed").removesuffix(" PCIe")
        return f"{speed} ×{read_value(pci / f'{kind}_link_width')}" if speed[:1].isdigit() else ""

    scheduler = read_value(node / "queue/scheduler")
    numa_node = read_value(pci / "numa_node")
    return Disk(
        node.name,
        read_value(device / "model"),
        read_value(device / "serial") or read_value(node / "serial"),
        read_value(node / "queue/rotational") == "1",
        scheduler.partition("[")[2].partition("]")[0] or scheduler,
        int(numa_node) if numa_node.isdigit() else None,
        link("current"),
        link("max"),
    )


def _descend(node: Path, layers: list[str]) -> list[Disk]:
    node = node.resolve()
    if (node / "partition").exists():
        layers.append("partition")
        return _descend(node.parent, layers)
    members = sorted((node / "slaves").glob("*"))
    if not members:
        return [_disk(node)]
    mapper = read_value(node / "dm/uuid").partition("-")[0]
    layers.append(read_value(node / "md/level") or {"LVM": "LVM", "CRYPT": "dm-crypt"}.get(mapper, "device-mapper"))
    return [disk for member in members for disk in _descend(member, layers)]


def describe_drive(directory: Path, root: Path = ROOT) -> Drive:
    """The drive that holds `directory`, or that would hold it once it is created."""
    path = Path(os.path.realpath(directory))
    path = next(candidate for candidate in (path, *path.parents) if os.path.exists(candidate))
    point, numbers, fs_type, source, options = _mount_of(path, root)
    upper = re.search(r"upperdir=([^,]+)", options) if fs_type == "overlay" else None
    behind = source
    if upper and os.path.exists(upper[1]):  # Inside a container the upper directory is out of sight.
        _, numbers, _, behind, _ = _mount_of(Path(upper[1]), root)
    node = root / "sys/dev/block" / numbers
    if not node.exists() and behind.startswith("/dev/"):  # btrfs reports an anonymous device number.
        node = root / "sys/class/block" / Path(os.path.realpath(behind)).name
    basics = (
        point,
        source,
        fs_type,
        f"{os.statvfs(path).f_fsid or path.stat().st_dev:x}",
        shutil.disk_usage(path).free,
    )
    if not numbers or not node.exists():
        return Drive(*basics)
    node = node.resolve()
    layers: list[str] = []
    disks = tuple(dict.fromkeys(_descend(node, layers)))
    sector = read_value((node.parent if (node / "partition").exists() else node) / "queue/logical_block_size")
    return Drive(*basics, node.name, tuple(dict.fromkeys(layers)), disks, int(sector or 512))


def drive_findings(directory: Path, drive: Drive) -> list[Finding]:
    """Reasons why speeds measured here may not be those of a healthy local drive."""
    move = "Use a directory on the NVMe drive that the job will swap to."
    problems = []
    if drive.fs_type in _MEMORY or any(disk.name.startswith(("zram", "ram")) for disk in drive.disks):
        problems.append((f"{directory} is in memory ({drive.fs_type}), so no drive is being measured.", move))
    elif drive.is_network:
        problems.append((f"{directory} is on a network file system ({drive.fs_type}), not a local drive.", move))
    elif drive.fs_type == "overlay":
        problems.append((f"{directory} is on a container's overlay.", "Mount the drive as a volume and use that."))
    elif not drive.disks:
        problems.append((f"No block device was found behind {directory} ({drive.fs_type}).", move))
    for disk in drive.disks:
        if disk.name.startswith("loop"):
            problems.append((f"{directory} is on {disk.name}, a file that poses as a drive.", move))
        elif disk.rotational and disk.name.startswith("sd"):
            problems.append((f"{disk.name} is a spinning disk.", move))
        if disk.pcie_link != disk.pcie_link_max and disk.pcie_link_max:
            seen = f"{disk.name} runs at PCIe {disk.pcie_link} but can do {disk.pcie_link_max}."
            problems.append((seen, "Check its slot and the BIOS's lane settings."))
    return [Finding("warning", "drive", seen, fix) for seen, fix in problems]
