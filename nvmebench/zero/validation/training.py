"""The optimizer, the scheduler and the top-level values, which DeepSpeed uses without validating them."""

import difflib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from packaging.version import Version

from nvmebench.config.document import KeyPath
from nvmebench.config.editor import DictEditor
from nvmebench.config.placeholders import AssignedLater, Placeholder
from nvmebench.zero.job import MICRO, STEPS, TOTAL, Job, is_unresolved
from nvmebench.zero.schema import optimizer_types, scheduler_parameters, torch_schedulers
from nvmebench.zero.validation.problem import YAML_SWITCHES, Problem, error, shown

_OPTIMIZER, _SCHEDULER = ("optimizer", "params"), ("scheduler", "params")
_WARMUP = (*_SCHEDULER, "warmup_num_steps")
# Earlier releases raise a smaller number to 2.
_WARMUP_IS_CHECKED_SINCE = Version("0.19.6")


@dataclass(frozen=True)
class Wanted:
    words: str
    example: Any
    accepts: Callable[[Any], bool]
    # Whether null is the same as no key.
    takes_null: bool = False


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or is_unresolved(value)


def _is_positive(value: Any) -> bool:
    return isinstance(value, int | float) and value > 0


def _is_count(value: Any) -> bool:
    return _is_positive(value) and value % 1 == 0


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and all(map(_is_number, value))


def _are_rates(value: Any) -> bool:
    """One for all parameter groups, or one for each."""
    return bool(value) and all(map(_is_number, value)) if isinstance(value, list | tuple) else _is_number(value)


def _is_dtype(value: Any) -> bool:
    return isinstance(value, str) and value.lower() in ("fp32", "fp16", "bf16")


WANTED: dict[KeyPath, Wanted] = {
    (TOTAL,): Wanted("a whole number above 0", 1, _is_count, takes_null=True),
    **{(key,): Wanted("a whole number above 0", 1, _is_positive, takes_null=True) for key in (MICRO, STEPS)},
    ("gradient_clipping",): Wanted("a number", 1.0, _is_number),
    ("wall_clock_breakdown",): Wanted("true or false", False, lambda value: isinstance(value, int)),
    ("communication_data_type",): Wanted('"fp32", "fp16" or "bf16"', "fp32", _is_dtype, takes_null=True),
    (*_OPTIMIZER, "lr"): Wanted("a number", 0.001, _is_number),
    (*_OPTIMIZER, "eps"): Wanted("a number", 1e-08, _is_number),
    (*_OPTIMIZER, "weight_decay"): Wanted("a number", 0.0, _is_number),
    (*_OPTIMIZER, "betas"): Wanted("two numbers", [0.9, 0.999], _is_pair),
    (*_SCHEDULER, "warmup_min_lr"): Wanted("a number", 0, _are_rates),
    (*_SCHEDULER, "warmup_max_lr"): Wanted("a number", 0.001, _are_rates, takes_null=True),
    (*_SCHEDULER, "total_num_steps"): Wanted("a number", 10000, _is_number),
    _WARMUP: Wanted("a whole number above 0", 1000, _is_number),
}


def remedy_for(path: KeyPath) -> str:
    """The total has to fit the other two batch sizes and the ranks, so no one value works."""
    if path == (TOTAL,):
        return f"Remove it, and DeepSpeed works it out from {MICRO}."
    return f"Write {WANTED[path].words}, such as {shown(WANTED[path].example)}."


def _value_problems(editor: DictEditor, job: Job) -> Iterator[Problem]:
    for path, wanted in WANTED.items():
        block, value = job.get(*path[:-1]), job.get(*path)
        if not isinstance(block, dict) or path[-1] not in block or is_unresolved(value):
            continue
        if editor.is_yaml and str(value).lower() in YAML_SWITCHES:
            continue
        is_accepted = wanted.takes_null if value is None else wanted.accepts(value)
        if path == _WARMUP and job.version and job.version >= _WARMUP_IS_CHECKED_SINCE:
            is_accepted = isinstance(value, int) and value > 0
        if not is_accepted:
            code = "null-value" if value is None else "rejected-value"
            yield error(path, f"DeepSpeed fails on {shown(value)}.", remedy_for(path), code=code)


def _unknown_type(block: str, given: Any, names: tuple[str, ...], example: str) -> Problem:
    by_small = {name.lower(): name for name in names}
    close = [by_small[name] for name in difflib.get_close_matches(str(given).lower(), by_small, 1, 0.75)]
    seen = f"Neither this DeepSpeed nor torch has the {block} {shown(given)}."
    fix = f"Write one that they have, such as {shown((*close, example)[0])}, or build it in the script instead."
    return error((block, "type"), seen, fix, code="rejected-value")


def _optimizer(job: Job) -> Iterator[Problem]:
    kind, (own, of_torch) = job.get("optimizer", "type"), optimizer_types()
    if kind is None:
        return
    if own and of_torch and not is_unresolved(kind) and str(kind).lower() not in own and kind not in of_torch:
        yield _unknown_type("optimizer", kind, ("Adam", "AdamW"), "AdamW")
    norm = (*_OPTIMIZER, "max_grad_norm")
    if isinstance(job.get(*_OPTIMIZER), dict) and norm[-1] in job.get(*_OPTIMIZER):
        fix = "Remove it, and use gradient_clipping at the top level."
        yield error(norm, "DeepSpeed rejects this key.", fix, code="rejected-key")


def _scheduler(editor: DictEditor, job: Job) -> Iterator[Problem]:
    kind, given, own = job.get("scheduler", "type"), job.get(*_SCHEDULER), scheduler_parameters()
    if kind is None or is_unresolved(kind) or not own:
        return
    if not isinstance(kind, str) or kind not in own:
        if torch_schedulers() and kind not in torch_schedulers():
            yield _unknown_type("scheduler", kind, tuple(own), "WarmupLR")
        return
    if _SCHEDULER[-1] not in job.get("scheduler") and not job.is_unknown(*_SCHEDULER):
        seen = "DeepSpeed fails on a scheduler without this block."
        yield error(_SCHEDULER, seen, "Set it to {}.", partial(editor.set, _SCHEDULER, {}), code="key-missing")
    if not isinstance(given, dict):
        return
    for key, value in given.items():
        if key not in own[kind] and not isinstance(key, Placeholder) and not isinstance(value, AssignedLater):
            seen = f"{kind} has no such parameter. It has {', '.join(own[kind])}."
            yield error((*_SCHEDULER, key), seen, "Remove it.", code="rejected-key")
    for key in (key for key, is_required in own[kind].items() if is_required):
        if key not in given and not job.is_unknown(*_SCHEDULER, key):
            example = WANTED[(*_SCHEDULER, key)].example if (*_SCHEDULER, key) in WANTED else 0.001
            yield error(
                (*_SCHEDULER, key), f"{kind} needs this.", f"Set it to a number, such as {example}.", code="key-missing"
            )


def training_problems(editor: DictEditor, job: Job) -> Iterator[Problem]:
    yield from _value_problems(editor, job)
    yield from _optimizer(job)
    yield from _scheduler(editor, job)
