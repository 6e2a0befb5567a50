"""Validating what callers give to the public functions.

Commands pass on the text that the user typed, so a flag and a Python argument go through the same parser.
"""

import os
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from nvmebench.errors import InputError
from nvmebench.files import STDIN
from nvmebench.units import parse_switch

# Linux allows 4096 for a path. The rest is room for the files within a folder that is given.
_MAX_PATH_BYTES, _MAX_NAME_BYTES = 3800, 255
T = TypeVar("T")
StrPath = str | os.PathLike[str]


def argument(flag: str, value: object, parse: Callable[[object], T]) -> T:
    try:
        return parse(value)
    except InputError as error:
        raise InputError(f"Invalid value for '{flag}': {error}") from None


def optional(flag: str, value: object, parse: Callable[[object], T]) -> T | None:
    return None if value is None else argument(flag, value, parse)


def parse_name(value: object) -> str:
    """A name that may also be a path, such as a model's."""
    if not isinstance(value, str | bytes | os.PathLike):
        raise InputError(f"{value!r} is neither text nor a path.")
    text = os.fsdecode(value)
    if not text:
        raise InputError("it is empty. If it comes from a variable, check that the variable is set.")
    if "\0" in text:
        raise InputError(f"{text!r} holds a null character. Remove it.")
    return text


def parse_path(value: object) -> Path:
    path = Path(parse_name(value))
    if len(bytes(path)) >= _MAX_PATH_BYTES or any(len(part) > _MAX_NAME_BYTES for part in bytes(path).split(b"/")):
        raise InputError(
            f"{str(path)[:40]}... is too long for a path, or has too long a name in it. Give a shorter one."
        )
    return path


def parse_input(value: object) -> Path:
    """A file to read, or `-` for standard input."""
    return STDIN if value == "-" else parse_path(value)


def parse_paths(value: object) -> tuple[Path, ...]:
    """Any number of paths, or one alone."""
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return tuple(map(parse_path, value))
    return (parse_path(value),)


def parse_words(value: object) -> tuple[str, ...]:
    """A collection of words, or a comma-separated list of them."""
    words = value if isinstance(value, Iterable) and not isinstance(value, str) else str(value).split(",")
    return tuple(word for item in words if (word := str(item).strip().lower()))


def parse_flag(value: object) -> bool:
    """Python would take the text "false" for true."""
    return parse_switch(value) if isinstance(value, str) else bool(value)


def one_of(*names: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        name = str(value).strip().lower()
        if name not in names:
            raise InputError(f"{value!r} is not one of {', '.join(names)}.")
        return name

    return parse


def parse_command(value: object) -> tuple[str, ...]:
    """A launch line: its words, or one line that is split as a shell would split it."""
    try:
        words = shlex.split(value) if isinstance(value, str) else value
    except ValueError as error:
        raise InputError(f"it cannot be split into words ({error}). Give a list of words.") from None
    if not isinstance(words, Iterable) or not (command := tuple(map(str, words))) or not command[0]:
        raise InputError("it is empty. Give your launch line after `--`, as in `-- deepspeed train.py`.")
    return command
