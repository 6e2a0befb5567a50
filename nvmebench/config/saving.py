"""Showing an edit as a diff, and putting it on disk: in one step, with a backup, and without losing another's edit."""

import difflib
import fcntl
import itertools
import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from nvmebench.errors import NvmebenchError
from nvmebench.files import TextFile, read_text, remove_abandoned_temporaries, replace_file
from nvmebench.signals import uninterrupted


def unified_diff(before: str, after: str, before_name: str, after_name: str) -> str:
    return "\n".join(
        difflib.unified_diff(before.splitlines(), after.splitlines(), before_name, after_name, lineterm="")
    )


@dataclass(frozen=True)
class Edit:
    path: Path
    diff: str
    written: bool = False
    backup: Path | None = None


def _install_if_unchanged(new: Path, target: Path, expected: bytes) -> None:
    """Other editors take no lock, so the file is compared at the last moment."""
    if target.read_bytes() != expected:
        raise NvmebenchError(
            f"{target} was changed by something else meanwhile, and that change is kept. Run this again."
        )
    os.replace(new, target)


def _back_up(target: Path, data: bytes) -> Path:
    names = (target.with_name(f"{target.name}.bak{f'.{number}' if number else ''}") for number in itertools.count())
    backup = next(name for name in names if not os.path.lexists(name))
    replace_file(backup, data, like=target)
    return backup


def _store(target: Path, data: bytes, expected: bytes) -> Path:
    if not os.access(target, os.W_OK):
        raise NvmebenchError(f"{target} is read-only, so it is unchanged. Make it writable, or use --output.")
    with uninterrupted(), ExitStack() as stack:
        folder = os.open(target.parent, os.O_RDONLY)
        stack.callback(os.close, folder)
        with suppress(OSError):  # Keeps two of us from choosing the same backup name.
            fcntl.flock(folder, fcntl.LOCK_EX)
        backup = _back_up(target, expected)
        try:
            replace_file(target, data, install=lambda new, _: _install_if_unchanged(new, target, expected))
        except (OSError, NvmebenchError):
            backup.unlink()
            raise
    return backup


def save_edit(file: TextFile, text: str, *, output: Path | None = None, dry_run: bool = False) -> Edit:
    path = output or file.path
    diff = unified_diff(file.text, text, str(file.path), str(path))
    target, data = Path(os.path.realpath(path)), file.encode(text)
    if not dry_run:
        remove_abandoned_temporaries(target.parent)
    if dry_run or (not output and text == file.text):
        return Edit(path, diff)
    try:
        if output and not target.exists():
            replace_file(target, data, like=file.path)
            return Edit(path, diff, True)
        if not target.is_file():
            raise NvmebenchError(f"{path} is not a regular file. Give --output the name of a file.")
        expected = file.encode(file.text) if file.path.exists() and target.samefile(file.path) else target.read_bytes()
        return Edit(path, diff) if data == expected else Edit(path, diff, True, _store(target, data, expected))
    except OSError as error:
        raise NvmebenchError(
            f"Cannot write {path}: {error.strerror}. It is unchanged. Make room or gain access there, or use --output."
        ) from error


def save_text(path: Path, text: str, *, dry_run: bool = False) -> Edit:
    """A text that is no edit of another file. One that is already at `path` gets a backup."""
    old = read_text(path) if path.is_file() else None
    before = old.encode(old.text).decode("utf-8", "surrogateescape") if old else ""
    return save_edit(TextFile(path, before, "utf-8", b""), text, output=path, dry_run=dry_run)
