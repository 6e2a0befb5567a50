"""The kernel guard: a copy-on-write view of all file systems, in mount and PID namespaces of the job's own."""

import ctypes
import itertools
import os
import re
import shutil
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

from nvmebench.host.limits import status_field

_NEW_MOUNTS, _NEW_USERS, _NEW_PIDS = 0x20000, 0x10000000, 0x20000000
_READ_ONLY, _REMOUNT, _BIND, _MOVE, _RECURSIVE, _PRIVATE = 1, 32, 4096, 8192, 16384, 1 << 18
# A user namespace may not drop these from a mount. `statvfs` and `mount` give them the same numbers.
_KEPT_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC
# Only root's overlays can rename a folder of the layer below. `volatile` spares a sync of the whole disk at the end.
_OPTIONS = ("redirect_dir=on,volatile", "redirect_dir=on", "userxattr,volatile")
_SHARED_MEMORY = "/dev/shm"
# A killed job leaves these behind, and the next one opens them again under the same names.
_STALE_SEGMENTS = "deepspeed_allreduce_buffer_"
_MAX_FOREIGN_FOLDERS = 200
_LIBC = ctypes.CDLL(None, use_errno=True)


def _check(result: int, what: str) -> None:
    if result:
        raise OSError(f"{what}: {os.strerror(ctypes.get_errno())}")


def _mount(source: object, target: object, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = map(os.fsencode, (str(source), str(target), kind))
    _check(_LIBC.mount(*names, ctypes.c_ulong(flags), options.encode()), f"cannot mount {kind or source}")


def _enter_namespaces(*, as_user: bool) -> None:
    """This returns in a child, which is the first process of the new PID namespace."""
    user, group = os.geteuid(), os.getegid()
    _check(_LIBC.unshare(_NEW_MOUNTS | _NEW_PIDS | (_NEW_USERS if as_user else 0)), "cannot make namespaces")
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items() if as_user else ():
        Path("/proc/self", name).write_text(text)
    if os.fork():
        os._exit(0)
    _mount("none", "/", flags=_RECURSIVE | _PRIVATE)


def _is_foreign_folder(path: Path) -> bool:
    with suppress(OSError):
        found = path.lstat()
        return stat.S_ISDIR(found.st_mode) and (found.st_uid, found.st_gid) != (os.geteuid(), os.getegid())
    return False


def _foreign_folders(working_directory: str, named: Iterable[str]) -> set[str]:
    """In a user namespace, an overlay cannot copy a folder of another user or group. So one has to begin at each.

    These are the nearest above each named path, and the first that the job may write to in a group's project folder.
    """
    above = [next(filter(_is_foreign_folder, (Path(path), *Path(path).parents)), Path("/")) for path in named]
    below = [Path(working_directory)]
    for folder in below:
        with suppress(OSError):
            entries = itertools.islice(folder.glob("[!.]*"), _MAX_FOREIGN_FOLDERS)
            below += (one for one in entries if _is_foreign_folder(one) and os.access(one, os.W_OK))
        if len(below) > _MAX_FOREIGN_FOLDERS:
            break
    return set(map(str, (*above, *below[1:_MAX_FOREIGN_FOLDERS])))


def _listening_sockets() -> set[str]:
    """Nobody answers on a socket that is seen through an overlay, and users' names or the GPU may depend on one."""
    table = os.fsdecode(Path("/proc/net/unix").read_bytes())
    return {os.path.realpath(path) for path in re.findall(r"(?m)^(?:\S+ +){7}(/(?!proc/).*)$", table)}


class View:
    """Making one moves this process into the namespaces. It keeps seeing the real files, and its children `enter`."""

    def __init__(self, folder: Path, working_directory: str, named_paths: Sequence[str]) -> None:
        self._layers, self._numbers = folder / "layers", itertools.count()
        self._working_directory = working_directory
        # Resolving them also mounts those that an automounter serves, which it could not do inside.
        self._named = {os.path.realpath(path) for path in (working_directory, *named_paths)}
        # A user namespace would take away powers that a job of root's has, such as locking any amount of memory.
        as_user = not int(status_field("CapEff"), 16)
        self._points = {part.mountpoint for part in psutil.disk_partitions(all=True)}
        self._points |= {_SHARED_MEMORY, *(_foreign_folders(working_directory, self._named) if as_user else ())}
        sockets = _listening_sockets()
        _enter_namespaces(as_user=as_user)

        self._layers.mkdir()
        if not (options := self._working_options()):  # The folder's file system cannot hold a layer, as in a container.
            _mount("tmpfs", self._layers, "tmpfs", options="size=25%")
        self._options = options or self._working_options()
        if not self._options:
            raise OSError("cannot mount an overlay")
        self._root = str(self._new_folder())
        self._cover("/")
        descriptor = os.open(self._root, os.O_PATH)
        _mount(self._root, "/", flags=_MOVE)
        self._root = f"/proc/self/fd/{descriptor}"
        if os.statvfs(self._root + working_directory).f_flag & ~os.statvfs(working_directory).f_flag & os.ST_RDONLY:
            raise OSError("the working directory's file system cannot be overlaid")
        _mount("proc", f"{self._root}/proc", "proc", _KEPT_FLAGS)
        for path in sockets:
            with suppress(OSError):
                _mount(path, self._root + path, flags=_BIND)
        self.share(str(folder))

    def _new_folder(self) -> Path:
        (folder := self._layers / str(next(self._numbers))).mkdir()
        return folder

    def _overlay(self, path: str, target: object, options: str) -> None:
        upper, work, found = self._new_folder(), self._new_folder(), os.stat(path)
        upper.chmod(stat.S_IMODE(found.st_mode) | stat.S_IRWXU)
        with suppress(OSError):
            os.chown(upper, found.st_uid, found.st_gid)
        # By descriptor, since the options cannot hold every name.
        layers: dict[str, str | Path] = {"lowerdir": path, "upperdir": upper, "workdir": work}
        descriptors = {name: os.open(layer, os.O_PATH) for name, layer in layers.items()}
        try:
            named = [f"{name}=/proc/self/fd/{descriptor}" for name, descriptor in descriptors.items()]
            _mount("overlay", target, "overlay", options=",".join([*named, options]))
        finally:
            for descriptor in descriptors.values():
                os.close(descriptor)

    def _working_options(self) -> str:
        """An overlay may mount and yet be unable to replace a folder, so that is tried."""
        for options in _OPTIONS:
            lower, target = self._new_folder(), self._new_folder()
            (lower / "old/older").mkdir(parents=True)
            with suppress(OSError):
                self._overlay(str(lower), target, options)
                shutil.rmtree(target / "old")
                (target / "old").mkdir()
                return options
        return ""

    def _bind_read_only(self, path: str) -> None:
        _mount(path, self._root + path, flags=_BIND)
        try:
            kept = os.statvfs(path).f_flag & _KEPT_FLAGS
            _mount("none", self._root + path, flags=_REMOUNT | _BIND | _READ_ONLY | kept)
        except OSError as error:  # The user's file is writable now, so nobody may catch this and go on.
            raise RuntimeError(f"{path} cannot be made read-only") from error

    def _rebuild(self, path: str) -> None:
        """Entry by entry, since a user namespace can neither overlay nor bind a folder that has mounts below it."""
        if path == _SHARED_MEMORY:
            _mount("tmpfs", self._root + path, "tmpfs")
        else:
            _mount(self._new_folder(), self._root + path, flags=_BIND)
        below = [PurePosixPath(each) for each in (*self._points, *self._named) if each != path]
        names = {each.relative_to(path).parts[0] for each in below if each.is_relative_to(path)}
        with suppress(OSError):  # Its entries may be open to us although their list is not.
            names.update(name for name in os.listdir(path) if not name.startswith(_STALE_SEGMENTS))
        for entry in (os.path.join(path, name) for name in names):
            with suppress(OSError):
                if os.path.islink(entry):
                    os.symlink(os.readlink(entry), self._root + entry)
                    continue
                (os.mkdir if stat.S_ISDIR(os.stat(entry).st_mode) else os.mknod)(self._root + entry)
                self._cover(entry)

    def _cover(self, path: str) -> None:
        """Makes the view show `path` and all below it, so that no write there reaches a real file."""
        target = self._root + path
        below = {point for point in self._points if point != path and PurePosixPath(point).is_relative_to(path)}
        if path == "/proc":
            return None
        if path in ("/sys", "/dev"):
            _mount(path, target, flags=_BIND | _RECURSIVE)
            below &= {_SHARED_MEMORY}
        elif path == _SHARED_MEMORY:  # It has to be a tmpfs, in which glibc before 2.34 looks for shared memory.
            return self._rebuild(path)
        elif not os.path.isdir(path):
            return self._bind_read_only(path)
        else:
            try:
                self._overlay(path, target, self._options)
            except OSError:
                return self._rebuild(path) if below else self._bind_read_only(path)
        for point in below:
            if below.isdisjoint(map(str, PurePosixPath(point).parents)):
                with suppress(OSError):  # It is out of our reach, and so out of the job's.
                    self._cover(point)
        return None

    def share(self, path: str) -> None:
        """From now on the job's writes to this real folder reach it."""
        os.makedirs(self._root + path, exist_ok=True)
        _mount(path, self._root + path, flags=_BIND)

    def enter(self) -> None:
        os.chroot(self._root)
        os.chdir(self._working_directory)
