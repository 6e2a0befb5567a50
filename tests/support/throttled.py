"""A drive that is limited as cloud volumes are: ext4 on a loop device, throttled by a cgroup."""

import os
import signal
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.support.rig import SETUP_SECONDS, RigUnavailable, call, require_programs, require_root, undo_with

# Lazy initialisation would write to the drive in the background while it is being measured.
MKFS_EXT4 = ["mkfs.ext4", "-q", "-b", "4096", "-m", "0", "-E", "lazy_itable_init=0,lazy_journal_init=0"]


@dataclass(frozen=True)
class ThrottledDrive:
    path: Path
    # The loop device: its kernel name, and MAJOR:MINOR.
    device: str
    numbers: str
    cgroup: Path

    @property
    def prefix(self):
        """Command words that run a program under the limits. Other processes use the drive at full speed."""
        return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(self.cgroup / "cgroup.procs")]

    def limit(self, iops=None, bytes_per_second=None):
        """Replace both limits; None lifts one. Reads and writes each get the full amount."""
        iops, rate = int(iops or 0), int(bytes_per_second or 0)
        if (self.cgroup / "io.max").exists():
            iops, rate = iops or "max", rate or "max"
            (self.cgroup / "io.max").write_text(f"{self.numbers} riops={iops} wiops={iops} rbps={rate} wbps={rate}")
            return
        for op in ("read", "write"):
            (self.cgroup / f"blkio.throttle.{op}_iops_device").write_text(f"{self.numbers} {iops}")
            (self.cgroup / f"blkio.throttle.{op}_bps_device").write_text(f"{self.numbers} {rate}")

    def _limit_bytes(self, op, bytes_per_second):
        if (self.cgroup / "io.max").exists():
            (self.cgroup / "io.max").write_text(f"{self.numbers} {op[0]}bps={bytes_per_second}")
        else:
            (self.cgroup / f"blkio.throttle.{op}_bps_device").write_text(f"{self.numbers} {bytes_per_second}")

    @contextmanager
    def slowing_after(self, written_bytes, bytes_per_second, read_bytes_per_second=None):
        """Like a drive whose write cache fills: without a limit until so much more is written, by its own count."""

        def written():
            return 512 * int(Path("/sys/class/block", self.device, "stat").read_text().split()[6])

        def watch():
            while not is_over.wait(0.01):
                if written() >= threshold:
                    if read_bytes_per_second:
                        self._limit_bytes("read", read_bytes_per_second)
                    return self._limit_bytes("write", bytes_per_second)

        self.limit()
        is_over, threshold, watcher = threading.Event(), written() + written_bytes, threading.Thread(target=watch)
        watcher.start()
        try:
            yield
        finally:
            is_over.set()
            watcher.join()


def _parent_cgroup():
    """The cgroup nearest to this process's own whose children can be throttled."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, point, fs_type, options = line.split()[:4]
        if fs_type == "cgroup" and "blkio" in options.split(","):
            member = next(path for controllers, path in own.items() if "blkio" in controllers.split(","))
            parent = Path(point + member)
            # In a container, the mount point is already the process's own cgroup.
            return parent if parent.is_dir() else Path(point)
        if fs_type == "cgroup2":
            member = Path(point + own.get("", "/"))
            for parent in (member, *member.parents):
                control = parent / "cgroup.subtree_control"
                if control.exists() and "io" in control.read_text().split():
                    return parent
    raise RigUnavailable("throttling needs cgroup v1's blkio controller, or cgroup v2 with io in subtree_control")


def _remove_cgroup(drive):
    """End what still runs under the limits, which would keep both the cgroup and the mount busy."""
    with suppress(OSError):
        drive.limit()  # A process cannot end while its requests wait in the throttle.
    deadline = time.monotonic() + SETUP_SECONDS
    while (pids := (drive.cgroup / "cgroup.procs").read_text().split()) and time.monotonic() < deadline:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        time.sleep(0.05)
    drive.cgroup.rmdir()


@contextmanager
def throttled_drive(folder, *, size, iops=None, bytes_per_second=None):
    """Yields a ThrottledDrive with its image and mount point in `folder`. `size` is in bytes, or text such as "4G".

    Raises RigUnavailable where it cannot be made.
    """
    require_root("a throttled drive")
    require_programs({"losetup": "mount", "mkfs.ext4": "e2fsprogs"})
    parent = _parent_cgroup()
    with ExitStack() as undo:
        point = Path(tempfile.mkdtemp(prefix="throttled-", dir=folder)).resolve()
        undo.callback(point.rmdir)
        image = point.with_suffix(".img")
        undo.callback(image.unlink, missing_ok=True)
        call("truncate", "--size", size, image)
        loop = call("losetup", "--find", "--show", "--direct-io=on", image)
        undo.callback(undo_with, "losetup", "--detach", loop)
        call(*MKFS_EXT4, loop)
        call("mount", loop, point)
        undo.callback(undo_with, "umount", "--lazy", point)
        number = os.stat(loop).st_rdev
        cgroup = parent / f"nvmebench-{point.name}"
        drive = ThrottledDrive(point, Path(loop).name, f"{os.major(number)}:{os.minor(number)}", cgroup)
        try:
            cgroup.mkdir()
            undo.callback(_remove_cgroup, drive)
            drive.limit(iops, bytes_per_second)
        except OSError as error:
            raise RigUnavailable(f"cannot throttle {loop} in {cgroup}: {error.strerror}") from error
        call(*drive.prefix, "true")
        yield drive
