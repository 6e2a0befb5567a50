"""The parsers, on sysfs trees laid out as the kernel lays them out."""

import os
import threading

import pytest

from nvmebench.host.activity import sustained_load
from nvmebench.host.drives import describe_drive, drive_findings


class Tree:
    def __init__(self, root):
        self.root, self.directory = root / "root", root / "my data"
        self.directory.mkdir()

    def node(self, path, files):
        node = self.root / "sys/devices" / path
        for name, value in files.items():
            (node / name).parent.mkdir(parents=True, exist_ok=True)
            (node / name).write_text(f"{value}\n")
        return node

    def link(self, path, target):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.path.relpath(target, path.parent))

    def block(self, path, files, members=()):
        node = self.node(path, {"stat": "0 " * 11, **files})
        self.link(self.root / "sys/class/block" / node.name, node)
        for member in members:
            self.link(node / "slaves" / member.name, member)
        return node

    def nvme(self, number, width=4, sector=512, multipath=False):
        speeds = {f"{kind}_link_speed": "16.0 GT/s PCIe" for kind in ("current", "max")}
        pci = self.node(
            f"pci0/0000:0{number}", {"numa_node": number, "current_link_width": width, "max_link_width": 4, **speeds}
        )
        holder = controller = self.node(f"{pci}/nvme/nvme{number}", {"model": "Fast 3000   ", "serial": f"S{number}"})
        self.link(controller / "device", pci)
        if multipath:
            holder = self.node(f"virtual/nvme-subsystem/nvme-subsys{number}", {"model": "Fast 3000"})
            self.link(holder / controller.name, controller)
        queue = {"queue/logical_block_size": sector, "queue/scheduler": "[none] mq-deadline", "queue/rotational": 0}
        disk = self.block(f"{holder}/nvme{number}n1", queue)
        self.link(disk / "device", holder)
        return disk

    def mount(self, node, fs_type="ext4", source="/dev/x"):
        if node:
            self.link(self.root / "sys/dev/block/259:7", node)
        point = str(self.directory).replace(" ", r"\040")
        lines = f"1 0 8:1 / / rw - xfs /dev/sda1 rw\n2 1 259:7 / {point} rw shared:1 - {fs_type} {source} rw\n"
        (self.root / "proc/self").mkdir(parents=True)
        (self.root / "proc/self/mountinfo").write_text(lines)
        return describe_drive(self.directory, self.root)


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path)


@pytest.mark.parametrize("multipath", [False, True])
def test_a_partition_of_an_nvme_drive(tree, multipath):
    drive = tree.mount(tree.block(f"{tree.nvme(1, sector=4096, multipath=multipath)}/nvme1n1p2", {"partition": 2}))
    assert str(drive) == "ext4 on partition on nvme1n1 (Fast 3000, PCIe 16.0 GT/s ×4, NUMA node 1, scheduler none)"
    assert (drive.is_nvme, drive.sector_bytes, drive.counted_device) == (True, 4096, "nvme1n1")
    assert drive_findings(tree.directory, drive) == []


def test_lvm_on_md_raid_with_a_member_on_a_narrow_link(tree):
    raid = tree.block("virtual/block/md0", {"md/level": "raid0"}, [tree.nvme(0), tree.nvme(1, width=2)])
    drive = tree.mount(
        tree.block("virtual/block/dm-0", {"dm/uuid": "LVM-abc", "queue/logical_block_size": 512}, [raid])
    )
    assert (drive.layers, drive.hardware, drive.counted_device) == (("LVM", "raid0"), ("nvme0n1", "nvme1n1"), "dm-0")
    (finding,) = drive_findings(tree.directory, drive)
    assert finding.seen == "nvme1n1 runs at PCIe 16.0 GT/s ×2 but can do 16.0 GT/s ×4."


def test_btrfs_is_found_through_its_source(tree):
    tree.nvme(0)
    assert tree.mount(None, "btrfs", "/dev/nvme0n1").hardware == ("nvme0n1",)


@pytest.mark.parametrize(("fs_type", "seen"), [("nfs4", "network"), ("overlay", "overlay"), ("tmpfs", "in memory")])
def test_what_is_not_a_local_drive_is_warned_of(tree, fs_type, seen):
    assert seen in drive_findings(tree.directory, tree.mount(None, fs_type, "somewhere"))[0].seen


def test_load_on_one_raid_member_counts(tree):
    members = [tree.nvme(0), tree.nvme(1)]
    drive = tree.mount(tree.block("virtual/block/md0", {"md/level": "raid0"}, members))
    assert sustained_load(drive, tree.root) is None
    stop = threading.Event()

    def count():
        for step in range(5000):
            (members[1] / "next").write_text(f"0 0 {step * 100_000} 0 0 0 0 0 0 0 0")
            (members[1] / "next").replace(members[1] / "stat")
            if stop.wait(0.005):
                break

    counter = threading.Thread(target=count)
    counter.start()
    seen = sustained_load(drive, tree.root)
    stop.set()
    counter.join()
    assert seen.startswith("nvme1n1 is moving")
