"""A folder of our own under the user's directory: the only place there that is ever written or removed."""

import contextlib
import fcntl
import json
import os
import socket
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nvmebench.errors import InputError
from nvmebench.files import remove_tree
from nvmebench.host.activity import refuse_second_run
from nvmebench.host.drives import describe_drive
from nvmebench.signals import uninterrupted

PREFIX = ".nvmebench-scratch-"
_MARKER = "owner.json"


def _identity(folder: Path) -> dict[str, object]:
    """A copy, a renamed folder or a link of the user's does not match this."""
    identity: dict[str, object] = {"nvmebench_scratch": folder.name, "inode": folder.lstat().st_ino}
    # On a local file system the lock tells the truth, also across containers with their own host names.
    return {**identity, "host": socket.gethostname()} if describe_drive(folder).is_network else identity


def _clear_if_abandoned(folder: Path, run_id: str | None) -> None:
    if not stat.S_ISDIR(folder.lstat().st_mode) or not stat.S_ISREG((folder / _MARKER).lstat().st_mode):
        return
    with (folder / _MARKER).open("r+") as marker:
        owner = json.loads(marker.read(4096))
        if not isinstance(owner, dict) or not _identity(folder).items() <= owner.items():
            return
        try:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            # A run in another container shares this directory but not our view of the drive's claims.
            if run_id and owner.get("run") not in (run_id, None):
                raise refuse_second_run(folder.parent, owner["pid"]) from None
            return
    remove_tree(folder)


def clear_leftovers(directory: Path, run_id: str | None = None) -> None:
    """Remove the scratch folders of runs that were killed."""
    for folder in directory.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError, ValueError):
            _clear_if_abandoned(folder, run_id)


def keep_while_alive(folder: Path) -> None:
    """Other runs leave the folder alone until this process has ended too, even if its owner is killed."""
    with contextlib.suppress(OSError):
        fcntl.flock(os.open(folder / _MARKER, os.O_RDONLY), fcntl.LOCK_SH)


@contextlib.contextmanager
def scratch_folder(directory: Path, run_id: str | None = None) -> Iterator[Path]:
    """Its marker stays locked while this process lives, which tells a live folder from an abandoned one."""
    stack = contextlib.ExitStack()
    try:
        try:
            with uninterrupted():
                folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=directory.absolute()))
                stack.callback(remove_tree, folder)
            marker = stack.enter_context((folder / _MARKER).open("xb+", buffering=0))
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(marker, fcntl.LOCK_SH)
            marker.write(json.dumps({**_identity(folder), "pid": os.getpid(), "run": run_id}).encode())
        except OSError as error:
            raise InputError(
                f"Cannot create a scratch folder in {directory}: {error.strerror}. "
                "Give a writable directory with free space."
            ) from error
        yield folder
    finally:
        with uninterrupted():
            stack.close()
