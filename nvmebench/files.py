"""Reading users' text files, and replacing files without ever leaving half of one."""

import contextlib
import hashlib
import os
import re
import shutil
import stat
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import webencodings

from nvmebench.errors import InputError
from nvmebench.units import MIB, format_size

MAX_INPUT_BYTES = 10 * MIB
# What `-` stands for. It is told from a file of that name by identity.
STDIN = Path("<stdin>")
# What an earlier release has left behind lacks the host and the process.
_TEMPORARY = re.compile(r"\.nvmebench-[0-9a-f]{12}(?:-(?P<host>[0-9a-f]{8})-(?P<pid>\d+))?\.tmp")
_ABANDONED_AFTER_SECONDS = 3600


@dataclass(frozen=True)
class TextFile:
    """A file's text, with what it takes to write it back byte for byte."""

    path: Path
    text: str
    encoding: str
    # The byte-order mark that the file starts with, if any.
    mark: bytes

    def encode(self, text: str) -> bytes:
        return self.mark + text.encode(self.encoding, "surrogateescape")


def read_text(path: Path) -> TextFile:
    """Bytes that are not valid UTF-8, such as a Latin-1 comment, pass through as lone surrogates."""
    if path.is_dir():
        raise InputError(f"{path} is a directory. Give the file itself.")
    try:
        with open(0, "rb", closefd=False) if path is STDIN else path.open("rb") as stream:
            data = stream.read(MAX_INPUT_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    if len(data) > MAX_INPUT_BYTES:
        raise InputError(f"{path} is larger than {format_size(MAX_INPUT_BYTES)}, so it is no config. Check the path.")
    try:
        text, encoding = webencodings.decode(data, "utf-8", "surrogateescape")
        unmarked = TextFile(path, text, encoding.codec_info.name, b"")
        mark = data.removesuffix(unmarked.encode(text))
    except UnicodeError as error:
        raise InputError(f"{path} starts as UTF-16, but is damaged. Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path} is binary, UTF-32, or UTF-16 without a byte-order mark. Save it as UTF-8 text.")
    return replace(unmarked, mark=mark)


def _host_id() -> str:
    """Equal for processes that see the same process ids."""
    namespace = Path(os.path.realpath("/proc/self/ns/pid")).name
    return hashlib.sha256(os.fsencode(f"{os.uname().nodename} {namespace}")).hexdigest()[:8]


def remove_abandoned_temporaries(folder: Path) -> None:
    """Those that `replace_file` was killed over. Where their writer cannot be looked up, their age tells."""
    for path in folder.glob(".nvmebench-*.tmp"):
        named = _TEMPORARY.fullmatch(path.name)
        with contextlib.suppress(OSError):
            writer_is_gone = named and named["host"] == _host_id() and not Path("/proc", named["pid"]).exists()
            if writer_is_gone or (named and time.time() - path.lstat().st_mtime > _ABANDONED_AFTER_SECONDS):
                path.unlink()


def replace_file(
    path: Path, data: bytes, *, like: Path | None = None, install: Callable[[Path, Path], object] = os.replace
) -> None:
    """Write `data` beside `path`, then `install` it in one step, with the mode and owner of `like` or the old file."""
    model = like or path
    remove_abandoned_temporaries(path.parent)
    temporary = path.with_name(f".nvmebench-{uuid.uuid4().hex[:12]}-{_host_id()}-{os.getpid()}.tmp")
    try:
        with temporary.open("xb") as stream:
            if model.exists():
                status = model.stat()
                with contextlib.suppress(PermissionError):
                    os.fchown(stream.fileno(), status.st_uid, status.st_gid)
                os.fchmod(stream.fileno(), stat.S_IMODE(status.st_mode))
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        install(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def printable(text: str) -> str:
    """Text that any UTF-8 stream or XML file can hold, whatever bytes a path or a config contained."""
    text = text.encode("utf-8", "replace").decode()
    return "".join(c if c in "\n\t" or c.isprintable() or c == "\xa0" else "\ufffd" for c in text)


def nearest_existing(path: Path) -> Path:
    """The path itself, or the parent under which it would be made."""
    return next(one for one in (path, *path.absolute().parents) if os.path.exists(one))


def remove_tree(path: Path) -> None:
    """A file or a folder of our own, as far as that works. An overlay leaves folders that their owner may not open."""
    with contextlib.suppress(OSError):
        if path.is_symlink() or not path.is_dir():
            return path.unlink()
        for folder, names, _ in os.walk(path):
            for inner in (Path(folder, name) for name in names):
                with contextlib.suppress(OSError):
                    if not inner.is_symlink():
                        inner.chmod(stat.S_IRWXU)
        shutil.rmtree(path, ignore_errors=True)
    return None
