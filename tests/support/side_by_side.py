"""A pytest plugin that lets the whole suite run on several workers at once.

nvmebench refuses a second run on a drive, so each worker gets a drive of its own. Where that is impossible, the slow
tests take turns on the drive that they share.
"""

import ctypes
import fcntl
import os
import shutil
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.rig import RigUnavailable, call, require_programs, require_root
from tests.support.throttled import MKFS_EXT4

_CLONE_NEWNS = 0x20000
_HAS_OWN_DRIVE = pytest.StashKey[bool]()


def _is_worker(config):
    return hasattr(config, "workerinput")


def _mount_own_drive(folder):
    """Covers `folder` with ext4 on a loop device, which has as much room as the disk below it.

    The mounts are in a namespace of this process's own, and the image has no name. So the kernel undoes everything
    when the worker and its children have ended, even if they are killed.
    """
    require_root("a loop device")
    require_programs({"mount": "mount", "mkfs.ext4": "e2fsprogs"})
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS):
        raise RigUnavailable(f"cannot make a mount namespace: {os.strerror(ctypes.get_errno())}")
    call("mount", "--make-rprivate", "/")
    # DeepSpeed leaves its segments there when a job is killed.
    call("mount", "-t", "tmpfs", "tmpfs", "/dev/shm")
    image = folder.with_suffix(".img")
    try:
        call("truncate", "--size", min(shutil.disk_usage(folder).free, 64 << 30), image)
        call(*MKFS_EXT4, "-N", 200_000, "-J", "size=32", image)
        # Without barriers, a test's fsync does not wait for the real disk, which all workers share.
        call("mount", "-o", "loop,nobarrier", image, folder)
    finally:
        image.unlink(missing_ok=True)


def pytest_sessionstart(session):
    config = session.config
    if _is_worker(config):
        # Threads that spin while they wait would take the cores of the other workers.
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        try:
            _mount_own_drive(config._tmp_path_factory.getbasetemp())
            config.stash[_HAS_OWN_DRIVE] = True
        except RigUnavailable as reason:
            config.issue_config_time_warning(pytest.PytestWarning(f"The slow tests take turns: {reason}."), 2)


def _shares_a_fixture(item):
    """Whether the test uses something that is made once for its file."""
    definitions = item._fixtureinfo.name2fixturedefs.values()
    return any(found[-1].scope in ("module", "class") for found in definitions)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Slow tests are dealt out singly and first, so that the quick ones fill the gaps at the end."""
    if not _is_worker(config):
        return
    for item in items:
        if item.get_closest_marker("alone"):
            item.add_marker(pytest.mark.xdist_group("alone"))
        elif _shares_a_fixture(item) or not item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{item.path.stem}"))
    items.sort(key=lambda item: (not item.get_closest_marker("alone"), not item.get_closest_marker("slow")))


@contextmanager
def _lock(path, mode):
    with path.open("a") as file:
        fcntl.flock(file, mode)
        yield


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Waits for the test's turn. That time counts towards no test's duration."""
    with ExitStack() as held:
        if _is_worker(item.config):
            shared = item.config._tmp_path_factory.getbasetemp().parent
            if item.get_closest_marker("slow") and not item.config.stash.get(_HAS_OWN_DRIVE, False):
                held.enter_context(_lock(shared / "drive.lock", fcntl.LOCK_EX))
            # While one test waits for the whole machine, no other gets past the queue.
            with _lock(shared / "queue.lock", fcntl.LOCK_EX):
                mode = fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH
                held.enter_context(_lock(shared / "machine.lock", mode))
        return (yield)
