"""Showing an edit as a diff, and putting it on disk: in one step, with a backup, and without losing another's edit."""

import ctypes
import fcntl
import itertools
import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from nvmebench.errors import NvmebenchError
from nvmebench.files import TextFile, read_text, remove_abandoned_temporaries, replace_file
from nvmebench.signals import uninterrupted

# difflib's time grows with the square of what it compares, so it gets only this many lines after each difference.
_WINDOW_LINES = 200
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class _LocalMatcher(SequenceMatcher):  # type: ignore[type-arg]
    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__()
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[Any]:
        old, new, blocks = self._old, self._new, []
        i = j = 0
        while i < len(old) and j < len(new):
            size = 0
            while i + size < len(old) and j + size < len(new) and old[i + size] == new[j + size]:
                size += 1
            if size:
                blocks.append((i, j, size))
                i, j = i + size, j + size
                continue
            window = SequenceMatcher(None, old[i : i + _WINDOW_LINES], new[j : j + _WINDOW_LINES], autojunk=False)
            match = window.get_matching_blocks()[0]
            i, j = i + match.a, j + match.b
        return [*blocks, (len(old), len(new), 0)]


def _range(start: int, end: int) -> str:
    return str(start + 1) if end - start == 1 else f"{start + (end > start)},{end - start}"


def unified_diff(before: str, after: str, before_name: str, after_name: str) -> str:
    old, new, lines = before.splitlines(), after.splitlines(), []
    for hunk in _LocalMatcher(old, new).get_grouped_opcodes():
        lines.append(f"@@ -{_range(hunk[0][1], hunk[-1][2])} +{_range(hunk[0][3], hunk[-1][4])} @@")
        for tag, old_start, old_end, new_start, new_end in hunk:
            lines += [(" " if tag == "equal" else "-") + line for line in old[old_start:old_end]]
            if tag != "equal":
                lines += [f"+{line}" for line in new[new_start:new_end]]
    return "\n".join([f"--- {before_name}", f"+++ {after_name}", *lines]) if lines else ""


@dataclass(frozen=True)
class Edit:
    path: Path
    diff: str
    written: bool = False
    backup: Path | None = None


def _exchange(a: Path, b: Path) -> bool:
    """Swap two files in one step, which Python has no call for. False where that is not supported, as on NFS."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    return swap is not None and swap(_AT_FDCWD, os.fsencode(a), _AT_FDCWD, os.fsencode(b), _RENAME_EXCHANGE) == 0


def _install_if_unchanged(new: Path, target: Path, expected: bytes) -> None:
    """Other editors take no lock, so look at the very file that was displaced, and put it back if it is theirs."""
    if target.read_bytes() == expected:
        if not _exchange(new, target):
            os.replace(new, target)
            return
        if new.read_bytes() == expected:
            return
        _exchange(new, target)
    raise NvmebenchError(f"{target} was changed by something else meanwhile, and that change is kept. Run this again.")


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
