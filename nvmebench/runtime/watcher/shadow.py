"""A copy-on-write tree in the launch's folder, for machines on which the kernel cannot give the job one.

The tree mirrors `/`, and all of the job's processes share it. A folder in it that holds the link `_BELOW` also shows
the entries of the real folder that the link names. A link that starts with `_UNCHANGED` stands for a real file. So
removing or renaming something of the user's only moves links, and a file is copied only when it is written to.

This module calls `posix` directly, since the functions of `os` are wrapped and lead back here.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import posix
import stat
from collections.abc import Iterator

from . import parent

ROOT = os.path.join(parent.FOLDER, "files")
_BELOW, _UNCHANGED = ".nvmebench-below", "/./."
_MAX_LINKS = 40
_COPIED_BYTES = 1 << 30


def _link(path: str) -> str | None:
    try:
        return posix.readlink(path)
    except OSError:
        return None


def mode_of(path: str) -> int:
    """It is 0 if nothing is there."""
    try:
        return posix.lstat(path).st_mode
    except OSError:
        return 0


def holds(place: str | bytes) -> bool:
    return os.fsdecode(place).startswith(f"{ROOT}/")


def is_kernels(path: str) -> bool:
    return path.startswith(("/proc/", "/sys/", "/dev/")) and not f"{path}/".startswith("/dev/shm/")


def _unchanged_file(node: str) -> str | None:
    link = _link(node)
    return link[len(_UNCHANGED) :] if link and link.startswith(_UNCHANGED) else None


def find(path: str) -> str:
    """Where the content of a resolved path is now: in the tree, or among the user's files."""
    node, names = ROOT, path.split("/")[1:]
    for index, name in enumerate(names):
        if not mode_of(f"{node}/{name}"):
            return os.path.join(_link(f"{node}/{_BELOW}") or node, *names[index:])
        node = f"{node}/{name}"
    return _unchanged_file(node) or node


def resolve(path: str, *, follow: bool) -> str:
    """The absolute path without the links that the job sees. `follow` is about a link at its end."""
    done, waiting, links = "", path.split("/")[::-1], 0
    while waiting:
        name = waiting.pop()
        if name == "..":
            done = done.rpartition("/")[0]
        elif name not in ("", "."):
            here = f"{done}/{name}"
            if is_kernels(here):
                return os.path.join(here, *waiting[::-1])
            link = _link(find(here)) if waiting or follow else None
            if link is None:
                done = "" if here == ROOT else here
            elif (links := links + 1) > _MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            else:
                done = "" if link.startswith("/") else done
                waiting += link.split("/")[::-1]
    return done or "/"


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    descriptor = posix.open(ROOT, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Another thread may have forked meanwhile.
        posix.close(descriptor)


def _add(real: str, node: str) -> None:
    """Other processes read without the lock, so a folder appears whole or not at all."""
    mode = 0 if mode_of(node) else mode_of(real)
    if stat.S_ISDIR(mode):
        posix.mkdir(unfinished := f"{ROOT}-folder-{os.getpid()}")
        posix.symlink(real, f"{unfinished}/{_BELOW}")
        posix.rename(unfinished, node)
    elif mode:
        posix.symlink(_link(real) or _UNCHANGED + real, node)


def _reach(path: str) -> str:
    node = ROOT
    for name in filter(None, path.split("/")):
        if below := _link(f"{node}/{_BELOW}"):
            _add(os.path.join(below, name), f"{node}/{name}")
        node = f"{node}/{name}"
    return node


def entry(path: str) -> str:
    """The path's place in the tree, at which something new can be made."""
    with _alone():
        return _reach(path)


def whole_folder(path: str) -> str:
    """The same, with all of a folder's entries in the tree, so that they can be listed and removed there."""
    with _alone():
        node = _reach(path)
        if stat.S_ISDIR(mode_of(node)) and (below := _link(f"{node}/{_BELOW}")):
            for name in posix.listdir(below):
                _add(os.path.join(below, name), f"{node}/{name}")
            posix.unlink(f"{node}/{_BELOW}")
        return node


def own_file(path: str, *, keep_content: bool) -> str:
    """The same, with a copy in the place of a real file."""
    with _alone():
        node = _reach(path)
        if real := _unchanged_file(node):
            with contextlib.ExitStack() as stack:
                unfinished = f"{ROOT}-file-{os.getpid()}"
                copy = posix.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, stat.S_IMODE(mode_of(real)))
                stack.callback(posix.close, copy)
                if keep_content:
                    stack.callback(posix.close, original := posix.open(real, os.O_RDONLY))
                    while posix.sendfile(copy, original, None, _COPIED_BYTES):
                        pass
            posix.rename(unfinished, node)
        return node


def start() -> None:
    """The first process makes the tree. A later one must not bring back what the job has removed."""
    with contextlib.suppress(FileExistsError):
        posix.mkdir(ROOT)
    with _alone(), contextlib.suppress(FileExistsError):
        posix.mkdir(f"{ROOT}-started")
        posix.symlink("/", f"{ROOT}/{_BELOW}")
