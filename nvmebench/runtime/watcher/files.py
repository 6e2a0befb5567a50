"""The Python guard: Python's file functions work on a copy-on-write tree, and a write that gets past them fails."""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import os
import posix
import stat
import sys
import typing
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any

from ..patching import after_import, wrap
from . import caches, parent, shadow

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# It gets the resolved path, and returns the place that the real function is to work on.
Placer = typing.Callable[..., str]


def _to_list(path: str) -> str:
    found = shadow.find(path)
    return shadow.whole_folder(path) if found != path and stat.S_ISDIR(shadow.mode_of(found)) else found


def _to_enter(path: str) -> str:
    """Libraries that read files without Python need the real working directory, if there is one."""
    found = shadow.find(path)
    return path if stat.S_ISDIR(shadow.mode_of(found)) and stat.S_ISDIR(shadow.mode_of(path)) else _to_list(path)


def _to_write(path: str, *, keep_content: bool = True) -> str:
    found = shadow.find(path)
    mode = shadow.mode_of(found)
    is_stream = mode and not stat.S_ISREG(mode) and not stat.S_ISDIR(mode)
    return found if is_stream else shadow.own_file(path, keep_content=keep_content)


def _to_remove(path: str) -> str:
    shadow.whole_folder(os.path.dirname(path))
    return shadow.entry(path)


def _to_remove_if_empty(path: str) -> str:
    shadow.whole_folder(os.path.dirname(path))
    return shadow.whole_folder(path)


_to_overwrite = functools.partial(_to_write, keep_content=False)
# For each function of `os`: whether it follows a link, and the name and the placer of each argument that is a path.
_FUNCTIONS: dict[str, tuple[bool, dict[str, Placer | None]]] = {
    **dict.fromkeys(("stat", "access", "getxattr", "listxattr", "statvfs"), (True, {"path": shadow.find})),
    **dict.fromkeys(("lstat", "readlink"), (False, {"path": shadow.find})),
    "listdir": (True, {"path": _to_list}),
    **dict.fromkeys(("truncate", "chmod", "chown", "utime", "setxattr", "removexattr"), (True, {"path": _to_write})),
    **dict.fromkeys(("mkdir", "mkfifo"), (False, {"path": shadow.entry})),
    **dict.fromkeys(("remove", "unlink"), (False, {"path": _to_remove})),
    "rmdir": (False, {"path": _to_remove_if_empty}),
    "chdir": (True, {"path": _to_enter}),
    "symlink": (False, {"src": None, "dst": shadow.entry}),
    "link": (False, {"src": _to_write, "dst": shadow.entry}),
}
# These open their files in C, C++ or Rust.
_OF_LIBRARIES: dict[tuple[str, str], dict[str, Placer | None]] = {
    ("torch.serialization", "save"): {"obj": None, "f": _to_overwrite},
    ("torch.serialization", "load"): {"f": shadow.find},
    ("safetensors.torch", "save_file"): {"tensors": None, "filename": _to_overwrite},
    ("tokenizers", "Tokenizer.save"): {"self": None, "path": _to_overwrite},
    ("safetensors", "safe_open"): {"filename": shadow.find},
    ("tokenizers", "Tokenizer.from_file"): {"path": shadow.find},
    ("sqlite3.dbapi2", "connect"): {"database": _to_write},
    ("subprocess", "Popen.__init__"): {**dict.fromkeys(map(str, range(10))), "cwd": _to_enter},
}
# For each audit event that changes a file: the positions of each such path and of its `dir_fd`.
_EVENTS: dict[str, tuple[tuple[int, int | None], ...]] = {
    **dict.fromkeys(("open", "os.truncate", "os.setxattr", "os.removexattr"), ((0, None),)),
    **dict.fromkeys(("os.remove", "os.rmdir"), ((0, 1),)),
    **dict.fromkeys(("os.mkdir", "os.chmod"), ((0, 2),)),
    **dict.fromkeys(("os.chown", "os.utime"), ((0, 3),)),
    **dict.fromkeys(("os.rename", "os.link"), ((0, 2), (1, 3))),
    "os.symlink": ((1, 2),),
}
_EVENTS_ON_NAMES = ("os.remove", "os.rmdir", "os.mkdir", "os.rename", "os.symlink")


def _is_free(path: str) -> bool:
    return shadow.is_kernels(path) or caches.is_written_directly(path)


def _absolute(path: str, dir_fd: int | None) -> str:
    if path.startswith("/"):
        return path
    return f"{posix.getcwd() if dir_fd is None or dir_fd < 0 else posix.readlink(f'/proc/self/fd/{dir_fd}')}/{path}"


def _placed(value: Any, placer: Placer, *, follow: bool, dir_fd: int | None = None) -> Any:
    """A descriptor, a stream, and a path that stays where it is, are returned as they came."""
    if not isinstance(value, (str, bytes, os.PathLike)) or value in ("", b"", ":memory:"):
        return value
    if isinstance(value, str) and value.startswith("file:"):  # sqlite takes such an address.
        return value
    given = _absolute(os.fsdecode(value), dir_fd)
    path = shadow.resolve(given, follow=follow)
    place = path if _is_free(path) else placer(path)
    if place == os.path.normpath(given):
        return value
    return os.fsencode(place) if isinstance(value, bytes) else place


def _divert(follow: bool, placers: dict[str, Any], real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    words, follow = list(args), kwargs.get("follow_symlinks", follow)
    if not args and not kwargs and placers.get("path") is _to_list:
        words = ["."]
    for index, (name, placer) in enumerate(placers.items()):
        dir_fd = kwargs.get(f"{name}_dir_fd", kwargs.get("dir_fd"))
        if placer and index < len(words):
            words[index] = _placed(words[index], placer, follow=follow, dir_fd=dir_fd)
        elif placer and name in kwargs:
            kwargs[name] = _placed(kwargs[name], placer, follow=follow, dir_fd=dir_fd)
    return real(*words, **kwargs)


def _open(real: Callable[..., Any], /, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
    placer = shadow.find if set(mode).isdisjoint("wax+") else _to_overwrite if "w" in mode else _to_write
    place = _placed(file, placer, follow=True)
    stream = real(place, mode, *args, **kwargs)
    if place is not file:
        buffer = getattr(stream, "buffer", stream)
        getattr(buffer, "raw", buffer).name = os.fspath(file)
    return stream


def _open_descriptor(real: Callable[..., Any], /, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
    placer = _to_overwrite if flags & os.O_TRUNC else _to_write if flags & _WRITING else _to_list
    path = _placed(path, placer, follow=not flags & os.O_NOFOLLOW, dir_fd=kwargs.get("dir_fd"))
    return real(path, flags, *args, **kwargs)


def _rename(real: Callable[..., Any], /, src: Any, dst: Any, **kwargs: Any) -> Any:
    """What leaves the tree has to be a copy, and for a folder `shutil.move` makes that."""
    source = _placed(src, _to_remove, follow=False, dir_fd=kwargs.get("src_dir_fd"))
    target = _placed(dst, shadow.whole_folder, follow=False, dir_fd=kwargs.get("dst_dir_fd"))
    if shadow.holds(source) and not shadow.holds(target):
        if stat.S_ISDIR(shadow.mode_of(source)):
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV), src)
        source = _placed(src, _to_write, follow=False, dir_fd=kwargs.get("src_dir_fd"))
    return real(source, target, **kwargs)


class _Entry:
    """An `os.DirEntry` for the job's view of a file, where the real one would show the link that stands for it."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self.path).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())


class _Entries(contextlib.ExitStack):
    def __init__(self, folder: Any) -> None:
        super().__init__()
        self._entries = iter([_Entry(folder, name) for name in os.listdir(folder)])

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)


def _scan(real: Callable[..., Any], /, path: Any = None) -> Any:
    path = "." if path is None else path
    return real(path) if _placed(path, _to_list, follow=True) is path else _Entries(os.fspath(path))


class _WrittenModules:
    """The last of the finders. Python's own look for modules past the functions that are wrapped here."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        places = [_placed(folder or ".", _to_list, follow=True) for folder in path or sys.path]
        for place in filter(shadow.holds, places):
            sys.path_importer_cache.pop(place, None)
        return PathFinder.find_spec(name, list(filter(shadow.holds, places)))


def _remove_folder(real: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
    """`rmtree` would notice that each real folder becomes another while it is emptied."""
    place = _placed(path, _to_remove, follow=False, dir_fd=kwargs.get("dir_fd"))
    if shadow.holds(place) and stat.S_ISDIR(shadow.mode_of(place)):
        return posix.rename(place, f"{shadow.ROOT}-removed-{os.urandom(8).hex()}")
    return real(path, *args, **kwargs)


def _real_path(path: str) -> str | None:
    """By the kernel, and so without the tree. None if nothing is there."""
    try:
        descriptor = posix.open(path, os.O_PATH)
    except OSError:
        return None
    try:
        return posix.readlink(f"/proc/self/fd/{descriptor}")
    finally:
        posix.close(descriptor)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    """The backstop, for code that has its own reference to one of Python's functions."""
    if event not in _EVENTS or (event == "open" and not args[2] & _WRITING):
        return
    for index, of_dir_fd in _EVENTS[event]:
        if not isinstance(args[index], (str, bytes, os.PathLike)):
            continue
        given = _absolute(os.fsdecode(args[index]), None if of_dir_fd is None else args[of_dir_fd])
        folder, name = os.path.split(given.rstrip("/"))
        path = (event not in _EVENTS_ON_NAMES and _real_path(given)) or f"{_real_path(folder) or folder}/{name}"
        mode = shadow.mode_of(path)
        is_stream = event == "open" and mode and not stat.S_ISREG(mode)
        if not (is_stream or _is_free(path) or shadow.is_kernels(os.path.normpath(given))):
            parent.tell("kept", text=path)
            raise PermissionError(errno.EACCES, "nvmebench lets a trial launch change no file", args[index])


class _Guarded:
    """Like a built-in function, and unlike a Python one, this does not become a method when a class holds it."""

    def __init__(self, module: Any, name: str, guard: Callable[..., Any]) -> None:
        self._real, self._guard, self._name = getattr(module, name), guard, name
        functools.update_wrapper(self, self._real)
        self.__module__ = module.__name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._guard(self._real, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


def _guard_functions() -> None:
    guards: dict[tuple[Any, str], Callable[..., Any]] = {(builtins, "open"): _open, (os, "open"): _open_descriptor}
    guards.update({(os, "scandir"): _scan, (os, "rename"): _rename, (os, "replace"): _rename})
    guards.update({(os, name): functools.partial(_divert, *how) for name, how in _FUNCTIONS.items()})
    guarded = {id(getattr(*key)): _Guarded(*key, guard) for key, guard in guards.items()}
    abilities: Any = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)
    for supporting in abilities:
        supporting.update([guarded[id(function)] for function in supporting if id(function) in guarded])
    # Modules that are imported already may have their own references, and so do these classes in some releases.
    modules = [module for name, module in sys.modules.items() if module and name not in ("posix", "_io")]
    early = (("pathlib", "_NormalAccessor"), ("glob", "_Globber"), ("glob", "_StringGlobber"))
    for holder in (*modules, *(getattr(sys.modules.get(module), name, os) for module, name in early)):
        for name, value in list(vars(holder).items()):
            if (real := id(value.__func__ if isinstance(value, staticmethod) else value)) in guarded:
                setattr(holder, name, guarded[real])


def _guard_library(name: str, placers: dict[str, Any], module: Any) -> None:
    holder, _, function = name.rpartition(".")
    wrap(getattr(module, holder) if holder else module, function, functools.partial(_divert, True, placers))


def install() -> None:
    shadow.start()
    sys.dont_write_bytecode = True
    _guard_functions()
    sys.addaudithook(_audit)
    sys.meta_path.append(_WrittenModules)
    after_import("shutil", lambda module: wrap(module, "rmtree", _remove_folder))
    for (module, name), placers in _OF_LIBRARIES.items():
        after_import(module, functools.partial(_guard_library, name, placers))
    # Compilers must find the temporary files that Python makes for them.
    with contextlib.suppress(FileExistsError):
        posix.mkdir(temporary := os.path.join(parent.FOLDER, "tmp"))
    after_import("tempfile", lambda module: setattr(module, "tempdir", temporary))
