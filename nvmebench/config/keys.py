"""Dotted keys, such as `aio.block_size`: the one way in which code outside this package names a value in a config.

The editors take a key as the path of its names. `key_path` and `make_changes` convert.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nvmebench.config.document import KeyPath, dotted, lookup
from nvmebench.config.editor import DictEditor


class _AmbiguousKey(str):
    """A key with a name that holds a dot or is no text, as a user's may. Splitting it would not give its path back."""

    path: KeyPath

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and self.path == key_path(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def key_path(key: str) -> KeyPath:
    """The empty key stands for the whole config."""
    if isinstance(key, _AmbiguousKey):
        return key.path
    return tuple(key.split(".")) if key else ()


def _key_of(path: KeyPath) -> str:
    if key_path(dotted(path)) == path:
        return dotted(path)
    key = _AmbiguousKey(dotted(path))
    key.path = path
    return key


def key_in(parent: str, name: Any) -> str:
    """The key of a member of `parent`. Use it for every name that was read from a user's config."""
    return _key_of((*key_path(parent), name))


def parent_of(key: str) -> str:
    return _key_of(key_path(key)[:-1])


def name_of(key: str) -> str:
    return key_path(key)[-1]


def value_at(config: Mapping[str, Any], key: str) -> Any:
    return lookup(config, key_path(key))


def is_present(config: Mapping[str, Any], key: str) -> bool:
    """Also if its value is null."""
    parent = value_at(config, parent_of(key))
    return isinstance(parent, dict) and name_of(key) in parent


@dataclass(frozen=True)
class Moved:
    """A key's new value that comes from `source`, with its comments: from the same block, or up to the top level."""

    source: str
    # Replaces the value once it is moved.
    value: Any = None


def make_changes(editor: DictEditor, changes: Mapping[str, Any]) -> None:
    """Sets each key to its value, in order. None removes the key."""
    for key, value in changes.items():
        if isinstance(value, Moved):
            if parent_of(value.source) == parent_of(key):
                editor.rename(key_path(value.source), name_of(key))
            else:
                editor.lift(key_path(value.source))
            if value.value is not None:
                editor.set(key_path(key), value.value)
        elif value is not None:
            editor.set(key_path(key), value)
        elif is_present(editor.data, key):
            editor.remove(key_path(key))
