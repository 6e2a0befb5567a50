"""The file system behind a directory, its disks and the layers in between, read from /proc and /sys."""

import os
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from nvmebench.errors import InputError
from nvmebench.files import nearest_existing
from nvmebench.host.sysfs import ROOT, read_value

# By the start of the model name. The clouds' local SSDs have other models: "Amazon EC2 NVMe Instance Storage",
# "nvme_card" or "nvme_card0" at Google, and "Microsoft NVMe Direct Disk". Azure's SCSI "Virtual Disk" may be either.
_CLOUD_VOLUMES = {
    "Amazon Elastic Block Store": "Amazon EBS",
    "nvme_card-pd": "Google Persistent Disk or Hyperdisk",
    "PersistentDisk": "Google Persistent Disk or Hyperdisk",
    "MSFT NVMe Accelerator": "Azure managed disk",
}
_FABRICS = {"tcp": "TCP", "rdma": "RDMA", "fc": "Fibre Channel"}
# By the start of a device-mapper UUID, which the program that made the device chooses.
_MAPPER_LAYERS = {"LVM-": "LVM", "CRYPT-": "dm-crypt", "part": "partition"}
_NETWORK = {"nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "9p", "virtiofs", "panfs"}
# The ways in which btrfs stores data so that it writes more bytes than it is given.
_REDUNDANT_PROFILES = ("dup", "raid1", "raid1c3", "raid1c4", "raid10", "raid5", "raid6")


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
    # The NVMe driver's word for how the controller is attached: pcie, tcp, rdma, fc or loop.
    transport: str = ""
    # With native NVMe multipath or dm-multipath, the block devices through which this one disk is reached.
    paths: tuple[str, ...] = ()
    firmware: str = ""

    @property
    def is_nvme(self) -> bool:
        return all(name.startswith("nvme") for name in self.paths or (self.name,))

    @property
    def cloud_volume(self) -> str:
        """The cloud's name for this kind of network volume; nothing for other disks, local instance SSDs included."""
        return next((kind for model, kind in _CLOUD_VOLUMES.items() if self.model.startswith(model)), "")

    @property
    def fabric(self) -> str:
        """The network that carries NVMe over fabrics; nothing for other disks."""
        return _FABRICS.get(self.transport, "")

    def __str__(self) -> str:
        details = (
            self.model,
            self.fabric and f"NVMe over {self.fabric}",
            self.paths and f"multipath through {' and '.join(self.paths)}",
            self.pcie_link and f"PCIe {self.pcie_link}",
            self.numa_node is not None and f"NUMA node {self.numa_node}",
            self.scheduler and f"scheduler {self.scheduler}",
        )
        shown = ", ".join(detail for detail in details if isinstance(detail, str) and detail)
        return f"{self.name} ({shown})" if shown else self.name


def nvme_paths(node: Path) -> list[Path]:
    """The hidden devices, such as nvme0c1n1, that carry the I/O of a native multipath namespace, such as nvme0n1."""
    name = re.fullmatch(r"(nvme\d+)(n\d+)", node.name)
    # The namespace's `device` is its subsystem, which links to each controller.
    return sorted(node.glob(f"device/nvme*/{name[1]}c*{name[2]}")) if name else []


def _disk(node: Path) -> Disk:
    paths = nvme_paths(node)
    # A multipath namespace has no controller or request queue of its own.
    queued = paths[0].resolve() if paths else node
    device = node / "device"
    near = [queued / "device/device", *sorted(device.glob("nvme*/device")), *queued.parents]
    pci = next((path for path in near if (path / "numa_node").exists()), device)

    def link(kind: str) -> str:
        speed = read_value(pci / f"{kind}_link_speed").removesuffix(" PCIe")
        return f"{speed} ×{read_value(pci / f'{kind}_link_width')}" if speed[:1].isdigit() else ""

    scheduler = read_value(queued / "queue/scheduler")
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
        read_value(queued / "device/transport"),
        tuple(path.name for path in paths),
        read_value(device / "firmware_rev") or read_value(device / "rev"),
    )


def _descend(node: Path, layers: list[str]) -> list[Disk]:
    node = node.resolve()
    if (node / "partition").exists():
        layers.append("partition")
        return _descend(node.parent, layers)
    members = sorted((node / "slaves").glob("*"))
    if not members:
        return [_disk(node)]
    uuid = read_value(node / "dm/uuid")
    if uuid.startswith("mpath-"):  # Every member is the same disk.
        return [replace(_disk(members[0].resolve()), name=node.name, paths=tuple(path.name for path in members))]
    mapper = next((layer for start, layer in _MAPPER_LAYERS.items() if uuid.startswith(start)), "device-mapper")
    layers.append(read_value(node / "md/level") or mapper)
    return [disk for member in members for disk in _descend(member, layers)]


def _disks_under(node: Path) -> tuple[tuple[str, ...], tuple[Disk, ...]]:
    """(layers from the top down, disks) of the block device with this sysfs directory."""
    layers: list[str] = []
    disks = _descend(node, layers)
    return tuple(dict.fromkeys(layers)), tuple(dict.fromkeys(disks))


def _whole_device(node: Path) -> Path:
    """The device that holds a partition, or any other device itself."""
    node = node.resolve()
    return node.parent if (node / "partition").exists() else node


def raid_state(node: Path) -> str:
    """Of the md arrays at or under a block device; nothing if there are none."""
    node = _whole_device(node)
    states = [raid_state(member) for member in sorted((node / "slaves").glob("*"))]
    if (node / "md").exists():
        missing, action = int(read_value(node / "md/degraded") or 0), read_value(node / "md/sync_action")
        states.append(f"degraded by {missing}" if missing else "whole")
        states.append("" if action in ("", "idle") else f"in a {action}")
    return ", ".join(dict.fromkeys(filter(None, states)))


def sector_bytes(node: Path) -> int:
    return int(read_value(_whole_device(node) / "queue/logical_block_size") or 512)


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
    # Only for btrfs, which has no one block device at the top: the devices whose counters add up to its traffic.
    # Empty if it mirrors data or adds parity, because then none do.
    counted_members: tuple[str, ...] | None = None
    raid_state: str = ""

    @property
    def is_network(self) -> bool:
        return self.fs_type in _NETWORK or self.fs_type.startswith("fuse.")

    @property
    def is_nvme(self) -> bool:
        return bool(self.disks) and all(disk.is_nvme for disk in self.disks)

    @property
    def hardware(self) -> tuple[str, ...]:
        """Names that two directories share if, on one host, they compete for a device."""
        return tuple(disk.name for disk in self.disks) or (f"{self.fs_type}-{self.fs_id}",)

    @property
    def counted_device(self) -> str:
        """Whose counters to hold our bytes against, as `read_counters` takes it; nothing if no counters will do."""
        if self.counted_members is not None:
            return "+".join(self.counted_members)
        return _counted(self.device, self.disks)

    @property
    def brief(self) -> str:
        models = ", ".join(dict.fromkeys(disk.model or disk.name for disk in self.disks))
        count = f"{len(self.disks)} disks: " if self.disks[1:] else ""
        return f"{self.fs_type} on {count}{models or self.source}"

    def __str__(self) -> str:
        chain = [self.fs_type, *self.layers, ", ".join(map(str, self.disks)) or self.source]
        return " on ".join(chain)


def _counted(device: str, disks: tuple[Disk, ...]) -> str:
    """Above several disks only the top device will do, because mirrors and parity multiply writes further down."""
    return disks[0].name if len(disks) == 1 else device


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


def _node_of(source: str, root: Path) -> Path:
    """The sysfs directory of a device in /dev. In a container, the links in /dev/mapper are out of sight."""
    name = Path(os.path.realpath(source)).name
    blocks = root / "sys/class/block"
    mapped = (file.parents[1] for file in blocks.glob("dm-*/dm/name") if source == f"/dev/mapper/{read_value(file)}")
    return next(mapped, blocks / name)


def _with_btrfs_members(drive: Drive, root: Path) -> Drive:
    """A mount names only one of a btrfs's devices."""
    entry = next((root / "sys/fs/btrfs").glob(f"*/devices/{drive.device}"), None)
    if entry is None:
        return drive
    members = {node: _disks_under(node) for node in sorted(entry.parent.iterdir())}
    redundant = [name for name in _REDUNDANT_PROFILES if (entry.parents[1] / "allocation/data" / name).exists()]
    counted = (_counted(node.name, disks) for node, (_, disks) in members.items())
    return replace(
        drive,
        layers=tuple(dict.fromkeys([*redundant, *(layer for layers, _ in members.values() for layer in layers)])),
        disks=tuple(dict.fromkeys(disk for _, disks in members.values() for disk in disks)),
        sector_bytes=max(map(sector_bytes, members)),
        counted_members=() if redundant else tuple(dict.fromkeys(counted)),
    )


def describe_drive(directory: Path, root: Path = ROOT) -> Drive:
    """The drive that holds `directory`, or that would hold it once it is created."""
    path = nearest_existing(Path(os.path.realpath(directory)))
    point, numbers, fs_type, source, options = _mount_of(path, root)
    upper = re.search(r"upperdir=([^,]+)", options) if fs_type == "overlay" else None
    behind = source
    if upper and os.path.exists(upper[1]):  # Inside a container the upper directory is out of sight.
        _, numbers, _, behind, _ = _mount_of(Path(upper[1]), root)
    node = root / "sys/dev/block" / numbers
    if not node.exists() and behind.startswith("/dev/"):  # btrfs reports an anonymous device number.
        node = _node_of(behind, root)
    basics = (
        point,
        source,
        fs_type,
        f"{os.statvfs(path).f_fsid or path.stat().st_dev:x}",
        shutil.disk_usage(path).free,
    )
    if not numbers or not node.exists():
        return Drive(*basics)
    drive = Drive(*basics, node.resolve().name, *_disks_under(node), sector_bytes(node), raid_state=raid_state(node))
    return _with_btrfs_members(drive, root)
