"""Changing keys in a config that is a dict."""

import re
from collections.abc import Mapping, MutableSequence
from typing import Any

from nvmebench.config.document import KeyPath, lookup


def plain_copy(value: Any) -> Any:
    """New dicts and lists, also for OmegaConf's. Other objects may not allow copies, and are shared."""
    if isinstance(value, Mapping):
        return {key: plain_copy(item) for key, item in value.items()}
    if isinstance(value, MutableSequence):
        return [plain_copy(item) for item in value]
    return value


class DictEditor:
    """Works on a copy."""

    is_yaml = False

    def __init__(self, data: Mapping[str, Any]) -> None:
        self.data: dict[str, Any] = plain_copy(data)

    def literal(self, path: KeyPath) -> str | None:
        """A value as it is spelled in a file."""
        return None

    def is_spelled_as_float(self, path: KeyPath) -> bool:
        """Such as 1e8, which is an integer to Hjson and a float to other loaders."""
        return bool(re.match(r"\d+[.eE]", self.literal(path) or ""))

    def set(self, path: KeyPath, value: Any) -> None:
        """Creates missing parents."""
        parent = self.data
        for key in path[:-1]:
            if not isinstance(parent.get(key), dict):
                parent[key] = {}
            parent = parent[key]
        parent[path[-1]] = plain_copy(value)

    def set_all(self, values: Mapping[KeyPath, Any]) -> None:
        for path, value in values.items():
            self.set(path, value)

    def rename(self, path: KeyPath, name: str) -> None:
        parent = lookup(self.data, path[:-1])
        parent[name] = parent.pop(path[-1])

    def remove(self, path: KeyPath) -> None:
        del lookup(self.data, path[:-1])[path[-1]]

    def lift(self, path: KeyPath) -> None:
        """Move a mapping to the top level."""
        self.data[path[-1]] = lookup(self.data, path[:-1]).pop(path[-1])
