"""Reading the values of flags that only certain commands have. `nvmebench.arguments` has the general parsers."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from nvmebench.arguments import parse_input, parse_name, parse_words
from nvmebench.errors import InputError
from nvmebench.knobs import AXES
from nvmebench.units import MIB, format_size, parse_count, parse_size

MAX_SETTINGS = 100_000
MIN_PAIRS = 2
REPORT_FORMATS = ("html", "png", "svg", "md", "csv", "prom")
_MIN_PARAMETERS = 2**16


def parse_axis(name: str, value: object) -> tuple[Any, ...]:
    """A collection, a comma-separated string or a single value, without repeats."""
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        items = list(itertools.islice(value, MAX_SETTINGS + 1))
    else:
        items = [item for item in str(value).split(",") if item.strip()]
    if isinstance(value, str) and re.search(r"\d,0\d", value):
        raise InputError(f"{value!r} looks like one number, but commas separate values. Write it without them.")
    if not items:
        raise InputError("the list is empty. Give at least one value.")
    if any(isinstance(item, list | dict) for item in items):
        raise InputError("the list holds another list or mapping. Give plain values.")
    return tuple(dict.fromkeys(map(AXES[name].parse, items)))


def parse_pairs(value: object) -> int:
    if (pairs := parse_count(value)) < MIN_PAIRS:
        raise InputError(f"an interval needs at least {MIN_PAIRS} pairs; got {pairs}. Raise --pairs.")
    return pairs


def parse_parameters(value: object) -> int:
    """K, M and G are binary, as in sizes. B is a billion, as in a model's name."""
    billions = re.fullmatch(r"(\d{1,4}(?:\.\d+)?)\s*b", str(value).strip(), re.IGNORECASE)
    count = parse_size(f"{billions[1]}e9" if billions else value)
    if count < _MIN_PARAMETERS:
        raise InputError(f"{value!r} is too few parameters for a model. Give a number such as 32M or 7B.")
    return count


def parse_capacity(value: object) -> int:
    if (size := parse_size(value)) < MIB:
        raise InputError(f"{value!r} is taken as {format_size(size)}. Give it with its unit, such as 80G or 4T.")
    return size


def parse_speeds(value: object) -> tuple[int, int]:
    """Bytes a second, for reads and for writes. One value serves for both."""
    words = value if isinstance(value, list | tuple) else str(value).split(",")
    speeds = [parse_size(re.sub(r"/s\s*$", "", str(word))) for word in words]
    if not 1 <= len(speeds) <= 2 or min(speeds) < MIB:
        raise InputError(f"{value!r} is no drive's speed. Give READ or READ,WRITE with units, such as 6G,2500M.")
    return speeds[0], speeds[-1]


def parse_workers(value: object) -> int:
    return 0 if str(value).strip() == "0" else parse_count(value)


def parse_directory(value: object) -> str:
    return os.path.abspath(os.path.expanduser(parse_name(value)))


def parse_formats(value: object) -> tuple[str, ...]:
    formats = parse_words(value)
    if not formats or not set(formats) <= set(REPORT_FORMATS):
        raise InputError(f"give formats from {', '.join(REPORT_FORMATS)}; got {', '.join(formats) or 'none'}.")
    return formats


def or_dict(parse: Callable[[object], Path]) -> Callable[[object], object]:
    """In Python, a dict may take the place of a file."""
    return lambda value: value if isinstance(value, Mapping) else parse(value)


def parse_file_to_edit(value: object) -> Path:
    if isinstance(value, Mapping):
        raise InputError("apply_settings edits files. For a dict, call `nvmebench.tuned_config(config, best)`.")
    return parse_input(value)
