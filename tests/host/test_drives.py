"""The parsers, on sysfs trees laid out as the kernel lays them out."""

import os
import threading

import pytest

from nvmebench.host.activity import Counters, read_counters, sustained_load
from nvmebench.host.checks import drive_findings
from nvmebench.host.drives import describe_drive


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

    def nvme(self, number, width=4, sector=512, model="Fast 3000", paths=0):
        """With `paths`, a native multipath namespace as Linux 6.1 has it, reached through that many controllers."""
        speeds = {f"{kind}_link_speed": "16.0 GT/s PCIe" for kind in ("current", "max")}
        slot = {"numa_node": number, "current_link_width": width, "max_link_width": 4, **speeds}
        identity = {"model": model.ljust(40), "serial": f"S{number}"}
        queue = {"queue/logical_block_size": sector, "queue/rotational": 0}
        requests = {**queue, "queue/scheduler": "[none] mq-deadline", "queue/iostats": 1, "mq/0/nr_tags": 1023}
        subsystem = f"virtual/nvme-subsystem/nvme-subsys{number}"
        for index in range(number, number + max(1, paths)):
            pci = self.node(f"pci0/0000:0{index}", slot)
            controller = self.node(f"{pci}/nvme/nvme{index}", {**identity, "transport": "pcie"})
            self.link(controller / "device", pci)
            disk = self.block(f"{controller}/nvme{number}{f'c{index}' if paths else ''}n1", requests)
            self.link(disk / "device", controller)
            if paths:
                self.link(self.node(subsystem, identity) / controller.name, controller)
        if paths:
            disk = self.block(f"{subsystem}/nvme{number}n1", {**queue, "queue/iostats": 0})
            self.link(disk / "device", disk.parent)
        return disk

    def btrfs(self, profile, *members):
        folder = self.root / "sys/fs/btrfs/some-uuid"
        (folder / "allocation/data" / profile).mkdir(parents=True)
        for member in members:
            self.link(folder / "devices" / member.name, member)
        return self.mount(None, "btrfs", f"/dev/{members[0].name}")

    def count(self, name, read_sectors, written_sectors=0):
        node = self.root / "sys/class/block" / name
        (node / "next").write_text(f"0 0 {read_sectors} 0 0 0 {written_sectors} 0 0 0 0")
        (node / "next").replace(node / "stat")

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


@pytest.mark.parametrize(("paths", "through"), [(0, ""), (1, "multipath through nvme1c1n1, ")])
def test_a_partition_of_an_nvme_drive(tree, paths, through):
    drive = tree.mount(tree.block(f"{tree.nvme(1, sector=4096, paths=paths)}/nvme1n1p2", {"partition": 2}))
    details = f"Fast 3000, {through}PCIe 16.0 GT/s ×4, NUMA node 1, scheduler none"
    assert str(drive) == f"ext4 on partition on nvme1n1 ({details})"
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


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        ("Amazon Elastic Block Store", "Amazon EBS"),
        ("nvme_card-pd", "Google Persistent Disk or Hyperdisk"),
        ("MSFT NVMe Accelerator v1.0", "Azure managed disk"),
    ],
)
def test_cloud_volumes_draw_one_warning_that_names_them_and_not_their_link(tree, model, kind):
    members = [tree.nvme(number, width=1, model=model) for number in (0, 1)]
    drive = tree.mount(tree.block("virtual/block/md0", {"md/level": "raid0"}, members))
    (finding,) = drive_findings(tree.directory, drive)
    assert f"is on cloud block storage ({kind}: nvme0n1, nvme1n1), not a local drive" in finding.seen


@pytest.mark.parametrize(
    "model", ["Amazon EC2 NVMe Instance Storage", "nvme_card", "nvme_card0", "Microsoft NVMe Direct Disk v2"]
)
def test_the_clouds_local_ssds_draw_no_warning(tree, model):
    assert drive_findings(tree.directory, tree.mount(tree.nvme(0, model=model))) == []


def test_a_disk_that_is_not_nvme_is_warned_of(tree):
    (finding,) = drive_findings(tree.directory, tree.mount(tree.block("pci0/virtio0/block/vda", {})))
    assert finding.seen == f"{tree.directory} is not on an NVMe drive: it is ext4 on vda."


def test_a_striped_btrfs_has_every_member_the_largest_sector_and_the_sum_of_the_counters(tree):
    drive = tree.btrfs("raid0", tree.nvme(0), tree.block(f"{tree.nvme(1, sector=4096)}/nvme1n1p1", {"partition": 1}))
    assert (drive.hardware, drive.sector_bytes) == (("nvme0n1", "nvme1n1"), 4096)
    tree.count("nvme0n1", 1, 10)
    tree.count("nvme1n1", 2, 20)
    assert read_counters(drive.counted_device, tree.root) == Counters(3 * 512, 30 * 512, 0)


def test_a_mirrored_btrfs_has_no_counters_rather_than_doubled_ones(tree):
    drive = tree.btrfs("raid1", tree.nvme(0), tree.nvme(1))
    assert (drive.layers, drive.hardware) == (("raid1",), ("nvme0n1", "nvme1n1"))
    assert read_counters(drive.counted_device, tree.root) is None


@pytest.mark.parametrize(("namespace_counts", "sectors"), [(0, 3), (1, 7)])
def test_native_multipath_is_counted_on_its_paths_unless_the_namespace_counts(tree, namespace_counts, sectors):
    namespace = tree.nvme(0, paths=2)
    (namespace / "queue/iostats").write_text(f"{namespace_counts}\n")
    for name, count in (("nvme0c0n1", 1), ("nvme0c1n1", 2), ("nvme0n1", 7 * namespace_counts)):
        tree.count(name, count)
    assert read_counters(tree.mount(namespace).counted_device, tree.root).read_bytes == sectors * 512


def test_counters_that_are_switched_off_are_not_taken_for_no_traffic(tree):
    disk = tree.nvme(0)
    (disk / "queue/iostats").write_text("0\n")
    assert read_counters(tree.mount(disk).counted_device, tree.root) is None


@pytest.mark.parametrize(("paths", "busy"), [(0, "nvme1n1"), (2, "nvme1c2n1")])
def test_load_on_one_raid_member_counts(tree, paths, busy):
    members = [tree.nvme(0), tree.nvme(1, paths=paths)]
    drive = tree.mount(tree.block("virtual/block/md0", {"md/level": "raid0"}, members))
    assert sustained_load(drive, tree.root) is None
    stop = threading.Event()

    def count():
        for step in range(5000):
            tree.count(busy, step * 100_000)
            if stop.wait(0.005):
                break

    counter = threading.Thread(target=count)
    counter.start()
    seen = sustained_load(drive, tree.root)
    stop.set()
    counter.join()
    assert seen.startswith("nvme1n1 is moving")
