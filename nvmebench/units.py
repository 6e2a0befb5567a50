"""Sizes, durations and speeds as people write and read them. Sizes are binary, as in DeepSpeed."""

import re
from collections.abc import Iterable
from decimal import Decimal

from nvmebench.errors import InputError

KIB = 1024
MIB = KIB**2
GIB = KIB**3
TIB = KIB**4
SECONDS_PER_DAY = 86400

_NUMBER = r"((?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})(?:e\+?[0-9]{1,2})?)"
_SIZE = re.compile(_NUMBER + r"\s*(?:([kmgt])(?:i?b?)|b?)")
_DURATION = re.compile(_NUMBER + r"\s*(?:(s)(?:ec(?:ond)?s?)?|(m)(?:in(?:ute)?s?)?|(h)(?:rs?|ours?)?)?")
_SCALES = {"t": TIB, "g": GIB, "m": MIB, "k": KIB}
_MAX_NAMED = 4


def parse_size(value: object) -> int:
    """Bytes in `1M`, `1m`, `1MB`, `1 MiB`, `1.5G` or `1048576`."""
    match = _SIZE.fullmatch(str(value).strip().lower())
    size = int(Decimal(match[1]) * _SCALES.get(match[2], 1)) if match else 0
    if size < 1:
        raise InputError(f"{value!r} is not a size. Write a positive number of bytes, or one such as 512K, 1M or 2GiB.")
    return size


def parse_duration(value: object) -> float:
    """Seconds in `90`, `90s`, `2m`, `2 min` or `1h`."""
    match = _DURATION.fullmatch(str(value).strip().lower())
    seconds = float(match[1]) * (3600 if match[4] else 60 if match[3] else 1) if match else 0
    if seconds <= 0:
        raise InputError(f"{value!r} is not a duration. Write a positive time such as 45s, 2m or 1h.")
    return seconds


def parse_count(value: object) -> int:
    match = re.fullmatch(_NUMBER, str(value).strip().lower())
    number = Decimal(match[1]) if match else Decimal(0)
    if number < 1 or number != int(number):
        raise InputError(f"{value!r} is not a positive whole number.")
    return int(number)


def parse_percent(value: object) -> float:
    match = re.fullmatch(_NUMBER + r"\s*%?", str(value).strip())
    if not match or not 1 <= float(match[1]) < 100:
        raise InputError(f"{value!r} is not a percentage from 1 to below 100. For 15%, write 15.")
    return float(match[1])


def parse_switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word in ("true", "yes", "on", "1"):
        return True
    if word in ("false", "no", "off", "0"):
        return False
    raise InputError(f"{value!r} is neither true nor false.")


def short_size(size_bytes: int) -> str:
    """The exact size in the form that `parse_size` and DeepSpeed's tools read: `512K`, `1M`."""
    for letter, scale in _SCALES.items():
        if size_bytes and size_bytes % scale == 0:
            return f"{size_bytes // scale}{letter.upper()}"
    return str(size_bytes)


def format_size(size_bytes: float) -> str:
    for letter, scale in _SCALES.items():
        if size_bytes >= scale:
            amount = size_bytes / scale
            return f"{amount:.0f} {letter.upper()}iB" if amount >= 100 else f"{amount:.3g} {letter.upper()}iB"
    return f"{size_bytes:.0f} B"


def size_word(size_bytes: int) -> str:
    """For a command line, such as `2.5G`. It is rounded down, so that it never allows more."""
    letter, scale = next((each for each in _SCALES.items() if size_bytes >= each[1]), ("", 1))
    step = 1 if size_bytes >= 100 * scale else 10 if size_bytes >= 10 * scale else 100
    return f"{(size_bytes + 1) * step // scale / step:g}{letter.upper()}"


def format_speed(bytes_per_second: float | None, interval: tuple[float, float] | None = None) -> str:
    if bytes_per_second is None:
        return "not measured"
    scale, unit, digits = (GIB, "GiB/s", 2) if bytes_per_second >= GIB else (MIB, "MiB/s", 0)
    digits = 1 if bytes_per_second < 10 * MIB else digits
    speed, *ends = (f"{value / scale:.{digits}f}" for value in (bytes_per_second, *(interval or ())))
    return f"{speed} {unit} ({'–'.join(ends)})" if ends else f"{speed} {unit}"


def format_duration(seconds: float) -> str:
    if seconds >= 120:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def few_of(texts: Iterable[str], separator: str = ", ") -> str:
    distinct = list(dict.fromkeys(texts))
    more = f" and {len(distinct) - _MAX_NAMED} more" if distinct[_MAX_NAMED:] else ""
    return separator.join(distinct[:_MAX_NAMED]) + more
