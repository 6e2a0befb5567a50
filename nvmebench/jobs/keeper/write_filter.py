"""The Python guard's backstop for C, C++ and Rust: the kernel asks us before a system call changes a file.

This needs Linux 5.7 and libseccomp 2.5, but no privilege, so it also works in an ordinary container.
"""

import ctypes
import errno
import os
import stat
import tempfile
import threading
from concurrent.futures import Future
from contextlib import suppress
from ctypes import c_int, c_int32, c_int64, c_uint, c_uint32, c_uint64, c_void_p
from pathlib import Path

_ALLOW, _NOTIFY, _FAIL_WITH = 0x7FFF0000, 0x7FC00000, 0x50000
_MASKED_EQUAL, _CONTINUE, _AT_CWD, _MAX_PATH_BYTES = 7, 1, -100, 4096
# The position of the flags. DeepSpeed's swap files are opened with O_DIRECT, and are spared the delay of asking.
_OPENING = {"open": 1, "openat": 2}
# For each call, the positions of each path that it changes and of that path's directory descriptor.
_PATHS: dict[str, tuple[tuple[int, int | None], ...]] = {
    **dict.fromkeys(("open", "creat", "truncate", "chmod", "mkdir", "rmdir", "unlink"), ((0, None),)),
    **dict.fromkeys(("openat", "fchmodat", "mkdirat", "unlinkat"), ((1, 0),)),
    **dict.fromkeys(("rename", "link"), ((0, None), (1, None))),
    **dict.fromkeys(("renameat", "renameat2", "linkat"), ((1, 0), (3, 2))),
    "symlink": ((1, None),),
    "symlinkat": ((2, 1),),
}
_FOLLOWING_LINKS = ("open", "openat", "creat", "truncate", "chmod", "fchmodat")


class _Comparison(ctypes.Structure):
    _fields_ = (("argument", c_uint), ("operator", c_int), ("mask", c_uint64), ("value", c_uint64))


class _Call(ctypes.Structure):
    _fields_ = (
        *(("id", c_uint64), ("pid", c_uint32), ("flags", c_uint32), ("number", c_int)),
        *(("architecture", c_uint32), ("address", c_uint64), ("arguments", c_uint64 * 6)),
    )


class _Answer(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_int64), ("error", c_int32), ("flags", c_uint32))


class WriteFilter:
    """Making one filters the calling thread, and all processes that it starts. If we die, their writes fail."""

    def __init__(self, folder: Path) -> None:
        self._library = library = ctypes.CDLL("libseccomp.so.2")
        if not hasattr(library, "seccomp_notify_fd") or library.seccomp_api_get() < 6:
            raise OSError("the kernel or libseccomp is too old")
        self._folder, self._shared = folder, [str(folder)]
        self._temporary = {os.path.realpath(path) for path in (tempfile.gettempdir(), "/tmp", "/dev/shm")}
        self._made: set[str] = set()
        self.refused_path: str | None = None
        self._names = {library.seccomp_syscall_resolve_name(name.encode()): name for name in _PATHS}
        library.seccomp_init.restype = c_void_p
        rules = c_void_p(library.seccomp_init(_ALLOW))
        failures = [
            library.seccomp_rule_add_array(rules, _NOTIFY, number, bool(condition), condition)
            for number, name in self._names.items()
            for condition in self._conditions(name)
        ]
        # Its flags are out of the filter's sight, and callers fall back to `openat`.
        library.seccomp_rule_add(rules, _FAIL_WITH | errno.ENOSYS, library.seccomp_syscall_resolve_name(b"openat2"), 0)
        descriptor: Future[int] = Future()
        threading.Thread(target=self._serve, args=(descriptor,), daemon=True).start()
        if any(failures) or library.seccomp_load(rules):
            raise OSError("the kernel refuses a seccomp filter")
        descriptor.set_result(library.seccomp_notify_fd(rules))

    @staticmethod
    def _conditions(name: str) -> list[object]:
        if name not in _OPENING:
            return [None]
        flags = (os.O_WRONLY, os.O_RDWR, os.O_CREAT, os.O_TRUNC)
        return [ctypes.pointer(_Comparison(_OPENING[name], _MASKED_EQUAL, flag | os.O_DIRECT, flag)) for flag in flags]

    def share(self, path: str) -> None:
        self._shared.append(path)

    def _serve(self, descriptor: "Future[int]") -> None:
        while True:
            call = _Call()
            if self._library.seccomp_notify_receive(descriptor.result(), ctypes.byref(call)):
                continue  # Its caller was killed.
            answer, name = _Answer(call.id, 0, -errno.EACCES, 0), self._names[call.number]
            with suppress(OSError):
                paths = [self._path(call, *positions, follow=name in _FOLLOWING_LINKS) for positions in _PATHS[name]]
                if (name.startswith("mkdir") and os.path.lexists(paths[0])) or all(map(self._allows, paths)):
                    answer = _Answer(call.id, 0, 0, _CONTINUE)
            self._library.seccomp_notify_respond(descriptor.result(), ctypes.byref(answer))

    @staticmethod
    def _path(call: _Call, position: int, of_directory: int | None, *, follow: bool) -> str:
        with open(f"/proc/{call.pid}/mem", "rb", buffering=0) as memory:
            given = os.fsdecode(
                os.pread(memory.fileno(), _MAX_PATH_BYTES, call.arguments[position]).partition(b"\0")[0]
            )
        if given.startswith(("/proc/", "/dev/fd/", "/dev/std")):  # Ours are not the caller's.
            return given
        directory = _AT_CWD if of_directory is None else c_int(call.arguments[of_directory]).value
        path = os.path.join(f"/proc/{call.pid}/{'cwd' if directory == _AT_CWD else f'fd/{directory}'}", given)
        folder, name = os.path.split(path.rstrip("/"))
        return os.path.realpath(path) if follow else os.path.join(os.path.realpath(folder), name)

    def _allows(self, path: str) -> bool:
        """Compilers and communication libraries may also make new temporary files, which the keeper then removes."""
        folder = os.path.dirname(path)
        is_kernels = path.startswith(("/proc/", "/sys/", "/dev/")) and not folder.startswith("/dev/shm/")
        if folder in self._temporary and not os.path.lexists(path) and path not in self._made:
            self._made.add(path)
            (self._folder / "leftovers" / f"temporary-{len(self._made)}").symlink_to(path)
        if is_kernels or not {path, *map(str, Path(path).parents)}.isdisjoint((*self._shared, *self._made)):
            return True
        with suppress(OSError):
            if stat.S_ISFIFO(os.lstat(path).st_mode):
                return True
        self.refused_path = path if "__pycache__" not in path else self.refused_path
        return False
