"""Each block's keys, and each value on its own, against the installed DeepSpeed's classes."""

import difflib
import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from nvmebench.config.document import KeyPath
from nvmebench.config.editor import DictEditor
from nvmebench.config.placeholders import AssignedLater, Placeholder
from nvmebench.stored import adapter_for
from nvmebench.zero import aio
from nvmebench.zero.job import OPTIMIZER, PARAM, RUN_MARK, STAGE, ZERO, Job, is_unresolved
from nvmebench.zero.schema import MODELS, Accepted, accepted_keys, removed_keys
from nvmebench.zero.validation.problem import Problem, error, shown

_PLAIN_BLOCKS = (
    *("aio", "optimizer", "scheduler", "activation_checkpointing", "flops_profiler", "checkpoint", "data_types"),
    *("pipeline", "torch_autocast", "tensor_parallel", "autotuning", "data_efficiency"),
)
BLOCKS: tuple[KeyPath, ...] = (
    *MODELS,
    *((name,) for name in _PLAIN_BLOCKS),
    *(("optimizer", "params"), ("scheduler", "params")),
)
_MAY_BE_NULL = (
    *(("aio",), ("bf16",), ("optimizer", "params")),
    *(PARAM, OPTIMIZER, (ZERO, "leaf_module"), (ZERO, "zenflow"), (ZERO, "reflow")),
)
# By annotation: its type, its name for a user, and a value of it.
_KINDS: dict[str, tuple[type, str, Any]] = {
    "int": (int, "a whole number", 1),
    "float": (float, "a number", 1),
    "bool": (bool, "true or false", False),
    "str": (str, "text", ""),
    "Path": (Path, "a path", "/mnt/nvme"),
    "list": (list, "a list", []),
}
_BOUNDS = {
    "ge": (operator.ge, "from"),
    "gt": (operator.gt, "above"),
    "le": (operator.le, "to"),
    "lt": (operator.lt, "below"),
}
# Bounds that DeepSpeed keeps in a function, and not in the field.
_FURTHER_BOUNDS: dict[KeyPath, tuple[tuple[str, float], ...]] = {("fp16", "loss_scale"): (("ge", 0),)}
# pydantic takes true for 1, which DeepSpeed forbids for these.
_NO_SWITCHES: tuple[KeyPath, ...] = (("fp16", "loss_scale"), ("fp16", "loss_scale_window"), ("fp16", "min_loss_scale"))
# Their defaults turn the offload off, which is unlikely to be meant.
_DECISIVE: tuple[KeyPath, ...] = (STAGE, (*PARAM, "device"), (*OPTIMIZER, "device"))


def _converted(value: Any, kind: type) -> Any:
    """What DeepSpeed's own pydantic makes of it, or None."""
    try:
        return adapter_for(kind).validate_python(value)
    except ValidationError:
        return None


def _is_accepted(value: Any, accepted: Accepted) -> bool:
    if value is None:
        return accepted.takes_null
    if accepted.choices:
        return _converted(value, type(accepted.choices[0])) in accepted.choices
    if accepted.kind not in _KINDS:
        return True
    converted = _converted(value, _KINDS[accepted.kind][0])
    if converted is None or (isinstance(converted, float) and not math.isfinite(converted)):
        return False
    return all(_BOUNDS[name][0](converted, limit) for name, limit in accepted.bounds)


def _remedy(accepted: Accepted) -> str:
    if accepted.choices:
        *most, last = map(
            shown, sorted(accepted.choices, reverse=True) if accepted.name == "stage" else accepted.choices
        )
        return f"Write {', '.join(most)} or {last}."
    if accepted.kind not in _KINDS:
        return "Remove it."
    _, wanted, example = _KINDS[accepted.kind]
    wanted += "".join(f" {_BOUNDS[name][1]} {limit}" for name, limit in accepted.bounds)
    if accepted.default is not None:
        return f"Write {wanted}. DeepSpeed's default is {shown(accepted.default)}."
    return f"Write {wanted}, such as {shown(example)}."


def removal_remedy(default: Any) -> str:
    named = "" if default is None else f" of {shown(default)}"
    return f"Remove it, for DeepSpeed's default{named}."


def is_given(block: Any, key: str) -> bool:
    """Null counts, and "auto" does not."""
    value = block.get(key, "auto") if isinstance(block, dict) else "auto"
    return value != "auto" and not isinstance(value, AssignedLater)


def _value_problems(editor: DictEditor, path: KeyPath, value: Any, accepted: Accepted) -> Iterator[Problem]:
    accepted = replace(accepted, bounds=_FURTHER_BOUNDS.get(path, accepted.bounds))
    # A list of paths gets advice of its own.
    is_judged_elsewhere = path in BLOCKS or (path[-1] == "nvme_path" and isinstance(value, list | tuple))
    is_accepted = _is_accepted(value, accepted) and not (path in _NO_SWITCHES and isinstance(value, bool))
    if is_unresolved(value) or is_judged_elsewhere or is_accepted:
        return
    if value is None and path not in _DECISIVE:
        fix = removal_remedy(accepted.default)
        yield error(path, "DeepSpeed rejects null here.", fix, partial(editor.remove, path), code="null-value")
        return
    # Hjson reads Python's `True,` as text.
    meant = {"True,": True, "False,": False}.get(value, value.strip().lower()) if isinstance(value, str) else None
    is_certain = (isinstance(meant, bool) and accepted.kind == "bool") or meant in accepted.choices
    fix, repair = (
        (f"Write {shown(meant)}.", partial(editor.set, path, meant)) if is_certain else (_remedy(accepted), None)
    )
    code = "null-value" if value is None else "zero-value" if path[0] == ZERO else "rejected-value"
    yield error(path, f"DeepSpeed rejects {shown(value)}.", fix, repair, code=code)


def _unknown_key(editor: DictEditor, path: KeyPath, block: dict[str, Any]) -> Problem:
    parent, key, accepted = path[:-1], path[-1], accepted_keys(path[:-1])
    taken = {accepted[other].name for other in block if other in accepted}
    close = difflib.get_close_matches(str(key), accepted, 2, 0.85)
    guesses = [guess for guess in close if accepted[guess].name not in taken]
    fix, repair = "Remove it.", None
    if parent in (PARAM, OPTIMIZER) and key in accepted_keys(PARAM if parent == OPTIMIZER else OPTIMIZER):
        fix, repair = "Remove it: only the other offload block takes it.", partial(editor.remove, path)
    elif len({accepted[guess].name for guess in guesses}) == 1:
        fix, repair = f"Rename it to {guesses[0]}.", partial(editor.rename, path, guesses[0])
    elif guesses:
        fix = f"Rename it to {' or '.join(guesses)}."
    code = "zero-unknown-key" if parent[0] == ZERO else "rejected-key"
    return error(path, "DeepSpeed rejects this key.", fix, repair, code=code)


def _model_problems(editor: DictEditor, parent: KeyPath, block: dict[str, Any]) -> Iterator[Problem]:
    accepted = accepted_keys(parent)
    for key, value in block.items() if accepted else ():
        path = (*parent, key)
        if path in (aio.NESTED, RUN_MARK) or value == "auto":  # DeepSpeed drops "auto" before it looks.
            continue
        if isinstance(key, Placeholder) or isinstance(value, AssignedLater):
            continue
        if key not in accepted:
            yield _unknown_key(editor, path, block)
            continue
        yield from _value_problems(editor, path, value, accepted[key])
        name = accepted[key].name
        if name != key and is_given(block, name):
            other = (*parent, name)
            repair = partial(editor.remove, other) if block[name] == value else None
            seen = f"This is another name for {key}, and DeepSpeed rejects the two together."
            yield error(other, seen, "Remove it.", repair, code="key-twice")


def _is_off(value: Any) -> bool:
    return not value or (isinstance(value, dict) and value.get("enabled") is False)


def block_problems(editor: DictEditor, job: Job) -> Iterator[Problem]:
    for path in BLOCKS:
        parent, block = job.get(*path[:-1]), job.get(*path)
        is_old_switch = path == (ZERO,) and isinstance(block, bool)
        if not isinstance(parent, dict) or path[-1] not in parent or is_unresolved(block) or is_old_switch:
            continue
        if isinstance(block, dict):
            yield from _model_problems(editor, path, block) if path in MODELS else ()
        elif block is None and path not in _MAY_BE_NULL:
            yield error(
                path, "DeepSpeed fails on null here.", "Remove it.", partial(editor.remove, path), code="null-value"
            )
        elif block is not None:
            is_switch = isinstance(block, bool) and path in (("fp16",), ("bf16",))
            meant = {"enabled": block}
            fix = f"Write {shown(meant)}." if is_switch else "Remove it, or write it as {...} with its keys inside."
            repair = partial(editor.set, path, meant) if is_switch else None
            yield error(path, f"{shown(block)} is not a mapping.", fix, repair, code="not-a-mapping")
    for key in removed_keys():
        if key in job.config and not isinstance(job.get(key), AssignedLater):
            seen = f"DeepSpeed {job.version} no longer has this feature, and rejects the key even where it is off."
            repair = partial(editor.remove, (key,)) if _is_off(job.get(key)) else None
            yield error((key,), seen, "Remove it.", repair, code="removed-feature")
