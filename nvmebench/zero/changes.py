"""Changes to a config by dotted key, as best.json holds them. None removes a key."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from nvmebench.config.document import KeyPath, dotted, lookup
from nvmebench.config.editor import DictEditor
from nvmebench.zero.job import ZERO, Job

# Nothing else bears on offloading.
TUNED_BLOCKS = (ZERO, "aio")


def key_path(key: str) -> KeyPath:
    return tuple(key.split("."))


def dotted_values(values: Mapping[KeyPath, Any]) -> dict[str, Any]:
    return {dotted(path): value for path, value in values.items()}


def make_changes(editor: DictEditor, changes: Mapping[str, Any]) -> None:
    for path, value in ((key_path(key), value) for key, value in changes.items()):
        parent = lookup(editor.data, path[:-1])
        if value is None and isinstance(parent, dict) and path[-1] in parent:
            editor.remove(path)
        elif value is not None and not _same(lookup(editor.data, path), value):
            editor.set(path, value)


def changed(job: Job, changes: Mapping[str, Any]) -> Job:
    editor = DictEditor(job.config)
    make_changes(editor, changes)
    return replace(job, config=editor.data)


def _same(a: Any, b: Any) -> bool:
    """DeepSpeed's operator refuses 1.0 for 1."""
    return bool(a == b and type(a) is type(b))


def _differences(before: Any, after: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(after, dict):
        before = before if isinstance(before, dict) else {}
        for key in {**before, **after}:
            yield from _differences(before.get(key), after.get(key), (*path, key))
    elif not _same(before, after) and (path[0] != ZERO or before != after):
        yield path, after


def difference(before: Job, after: Job) -> dict[str, Any]:
    """The changes that make the tuned blocks of `before` those of `after`."""
    found = (one for key in TUNED_BLOCKS for one in _differences(before.get(key), after.get(key), (key,)))
    return dotted_values(dict(found))
