"""A finding about a config, with its repair where that leaves no room for doubt."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nvmebench.config.document import KeyPath, dotted
from nvmebench.findings import Finding

Repair = Callable[[], None]
# YAML 1.1, which Hydra reads, takes these words for booleans.
YAML_SWITCHES = ("yes", "no", "on", "off")
_MAX_SHOWN_CHARACTERS = 60


@dataclass(frozen=True)
class Problem:
    finding: Finding
    repair: Repair | None = None


def error(path: KeyPath, seen: str, fix: str, repair: Repair | None = None, *, code: str) -> Problem:
    return Problem(Finding("error", dotted(path), seen, fix, code=code), repair)


def warning(path: KeyPath, seen: str, fix: str, repair: Repair | None = None, *, code: str) -> Problem:
    return Problem(Finding("warning", dotted(path), seen, fix, code=code), repair)


def shown(value: Any) -> str:
    """As JSON spells it. A caller's dict may hold any object."""
    text = json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return text if len(text) <= _MAX_SHOWN_CHARACTERS else f"{text[:_MAX_SHOWN_CHARACTERS]}..."
