"""Keys and values that DeepSpeed refuses one by one, judged against the installed release's classes."""

import difflib
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.version import Version
from pydantic import ValidationError

from nvmebench.change import Changes
from nvmebench.config.editor import DictEditor
from nvmebench.config.keys import Moved, is_present, key_in, name_of, parent_of
from nvmebench.config.placeholders import AssignedLater, Placeholder
from nvmebench.findings import Finding
from nvmebench.stored import adapter_for
from nvmebench.zero import aio
from nvmebench.zero.checks.findings import YAML_SWITCHES, error, shown
from nvmebench.zero.job import Job, is_unresolved
from nvmebench.zero.keys import (
    MICRO,
    OPTIMIZER,
    PARAM,
    REFLOW,
    RUN_MARK,
    STAGE,
    STEPS,
    TOTAL,
    ZERO,
)
from nvmebench.zero.schema import (
    MODELS,
    Accepted,
    accepted_keys,
    optimizer_types,
    removed_keys,
    scheduler_parameters,
    torch_schedulers,
)

# Each block's keys, and each value on its own

_PLAIN_BLOCKS = (
    *("aio", "optimizer", "scheduler", "activation_checkpointing", "flops_profiler", "checkpoint", "data_types"),
    *("pipeline", "torch_autocast", "tensor_parallel", "autotuning", "data_efficiency"),
)
BLOCKS = (*MODELS, *_PLAIN_BLOCKS, "optimizer.params", "scheduler.params")
_MAY_BE_NULL = (
    *("aio", "bf16", "optimizer.params"),
    *(PARAM, OPTIMIZER, f"{ZERO}.leaf_module", f"{ZERO}.zenflow", REFLOW),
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
_FURTHER_BOUNDS: dict[str, tuple[tuple[str, float], ...]] = {"fp16.loss_scale": (("ge", 0),)}
# pydantic takes true for 1, which DeepSpeed forbids for these.
_NO_SWITCHES = ("fp16.loss_scale", "fp16.loss_scale_window", "fp16.min_loss_scale")
# Their defaults turn the offload off, which is unlikely to be meant.
_DECISIVE = (STAGE, f"{PARAM}.device", f"{OPTIMIZER}.device")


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


def _value_findings(key: str, value: Any, accepted: Accepted) -> Iterator[Finding]:
    accepted = replace(accepted, bounds=_FURTHER_BOUNDS.get(key, accepted.bounds))
    # A list of paths gets advice of its own.
    is_judged_elsewhere = key in BLOCKS or (name_of(key) == "nvme_path" and isinstance(value, list | tuple))
    is_accepted = _is_accepted(value, accepted) and not (key in _NO_SWITCHES and isinstance(value, bool))
    if is_unresolved(value) or is_judged_elsewhere or is_accepted:
        return
    if value is None and key not in _DECISIVE:
        fix = removal_remedy(accepted.default)
        yield error(key, "DeepSpeed rejects null here.", fix, {key: None}, code="null-value")
        return
    # Hjson reads Python's `True,` as text.
    meant = {"True,": True, "False,": False}.get(value, value.strip().lower()) if isinstance(value, str) else None
    is_certain = (isinstance(meant, bool) and accepted.kind == "bool") or meant in accepted.choices
    fix, repair = (f"Write {shown(meant)}.", {key: meant}) if is_certain else (_remedy(accepted), None)
    code = "null-value" if value is None else "zero-value" if key.startswith(ZERO) else "rejected-value"
    yield error(key, f"DeepSpeed rejects {shown(value)}.", fix, repair, code=code)


def _unknown_key(key: str, block: dict[str, Any]) -> Finding:
    parent, name, accepted = parent_of(key), name_of(key), accepted_keys(parent_of(key))
    taken = {accepted[other].name for other in block if other in accepted}
    close = difflib.get_close_matches(str(name), accepted, 2, 0.85)
    guesses = [guess for guess in close if accepted[guess].name not in taken]
    fix = "Remove it."
    repair: Changes | None = None
    if parent in (PARAM, OPTIMIZER) and name in accepted_keys(PARAM if parent == OPTIMIZER else OPTIMIZER):
        fix, repair = "Remove it: only the other offload block takes it.", {key: None}
    elif len({accepted[guess].name for guess in guesses}) == 1:
        fix, repair = f"Rename it to {guesses[0]}.", {key_in(parent, guesses[0]): Moved(key)}
    elif guesses:
        fix = f"Rename it to {' or '.join(guesses)}."
    code = "zero-unknown-key" if parent.startswith(ZERO) else "rejected-key"
    return error(key, "DeepSpeed rejects this key.", fix, repair, code=code)


def _model_findings(parent: str, block: dict[str, Any]) -> Iterator[Finding]:
    accepted = accepted_keys(parent)
    for name, value in block.items() if accepted else ():
        key = key_in(parent, name)
        if key in (aio.NESTED, RUN_MARK) or value == "auto":  # DeepSpeed drops "auto" before it looks.
            continue
        if isinstance(name, Placeholder) or isinstance(value, AssignedLater):
            continue
        if name not in accepted:
            yield _unknown_key(key, block)
            continue
        yield from _value_findings(key, value, accepted[name])
        field_name = accepted[name].name
        if field_name != name and is_given(block, field_name):
            other = f"{parent}.{field_name}"
            repair = {other: None} if block[field_name] == value else None
            seen = f"This is another name for {name}, and DeepSpeed rejects the two together."
            yield error(other, seen, "Remove it.", repair, code="key-twice")


def _is_off(value: Any) -> bool:
    return not value or (isinstance(value, dict) and value.get("enabled") is False)


def block_findings(job: Job) -> Iterator[Finding]:
    repair: Changes | None
    for key in BLOCKS:
        block = job.get(key)
        is_old_switch = key == ZERO and isinstance(block, bool)
        if not is_present(job.config, key) or is_unresolved(block) or is_old_switch:
            continue
        if isinstance(block, dict):
            yield from _model_findings(key, block) if key in MODELS else ()
        elif block is None and key not in _MAY_BE_NULL:
            yield error(key, "DeepSpeed fails on null here.", "Remove it.", {key: None}, code="null-value")
        elif block is not None:
            is_switch = isinstance(block, bool) and key in ("fp16", "bf16")
            meant = {"enabled": block}
            fix = f"Write {shown(meant)}." if is_switch else "Remove it, or write it as {...} with its keys inside."
            repair = {key: meant} if is_switch else None
            yield error(key, f"{shown(block)} is not a mapping.", fix, repair, code="not-a-mapping")
    for name in removed_keys():
        if name in job.config and not isinstance(job.get(name), AssignedLater):
            seen = f"DeepSpeed {job.version} no longer has this feature, and rejects the key even where it is off."
            repair = {name: None} if _is_off(job.get(name)) else None
            yield error(name, seen, "Remove it.", repair, code="removed-feature")


# The optimizer, the scheduler and the top-level values, which DeepSpeed uses without validating them

_OPTIMIZER_PARAMS, _SCHEDULER_PARAMS = "optimizer.params", "scheduler.params"
_WARMUP = f"{_SCHEDULER_PARAMS}.warmup_num_steps"
# Earlier releases raise a smaller number to 2.
_WARMUP_IS_CHECKED_SINCE = Version("0.19.6")


@dataclass(frozen=True)
class Requirement:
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


REQUIREMENTS: dict[str, Requirement] = {
    TOTAL: Requirement("a whole number above 0", 1, _is_count, takes_null=True),
    **{key: Requirement("a whole number above 0", 1, _is_positive, takes_null=True) for key in (MICRO, STEPS)},
    "gradient_clipping": Requirement("a number", 1.0, _is_number),
    "wall_clock_breakdown": Requirement("true or false", False, lambda value: isinstance(value, int)),
    "communication_data_type": Requirement('"fp32", "fp16" or "bf16"', "fp32", _is_dtype, takes_null=True),
    f"{_OPTIMIZER_PARAMS}.lr": Requirement("a number", 0.001, _is_number),
    f"{_OPTIMIZER_PARAMS}.eps": Requirement("a number", 1e-08, _is_number),
    f"{_OPTIMIZER_PARAMS}.weight_decay": Requirement("a number", 0.0, _is_number),
    f"{_OPTIMIZER_PARAMS}.betas": Requirement("two numbers", [0.9, 0.999], _is_pair),
    f"{_SCHEDULER_PARAMS}.warmup_min_lr": Requirement("a number", 0, _are_rates),
    f"{_SCHEDULER_PARAMS}.warmup_max_lr": Requirement("a number", 0.001, _are_rates, takes_null=True),
    f"{_SCHEDULER_PARAMS}.total_num_steps": Requirement("a number", 10000, _is_number),
    _WARMUP: Requirement("a whole number above 0", 1000, _is_number),
}


def remedy_for(key: str) -> str:
    """The total has to fit the other two batch sizes and the ranks, so no one value works."""
    if key == TOTAL:
        return f"Remove it, and DeepSpeed works it out from {MICRO}."
    return f"Write {REQUIREMENTS[key].words}, such as {shown(REQUIREMENTS[key].example)}."


def _unvalidated(job: Job, text: DictEditor) -> Iterator[Finding]:
    for key, required in REQUIREMENTS.items():
        value = job.get(key)
        if not is_present(job.config, key) or is_unresolved(value):
            continue
        if text.is_yaml and str(value).lower() in YAML_SWITCHES:
            continue
        is_accepted = required.takes_null if value is None else required.accepts(value)
        if key == _WARMUP and job.version and job.version >= _WARMUP_IS_CHECKED_SINCE:
            is_accepted = isinstance(value, int) and value > 0
        if not is_accepted:
            code = "null-value" if value is None else "rejected-value"
            yield error(key, f"DeepSpeed fails on {shown(value)}.", remedy_for(key), code=code)


def _unknown_type(block: str, given: Any, names: tuple[str, ...], example: str) -> Finding:
    by_small = {name.lower(): name for name in names}
    close = [by_small[name] for name in difflib.get_close_matches(str(given).lower(), by_small, 1, 0.75)]
    seen = f"Neither this DeepSpeed nor torch has the {block} {shown(given)}."
    fix = f"Write one that they have, such as {shown((*close, example)[0])}, or build it in the script instead."
    return error(f"{block}.type", seen, fix, code="rejected-value")


def _optimizer(job: Job) -> Iterator[Finding]:
    kind, (own, of_torch) = job.get("optimizer.type"), optimizer_types()
    if kind is None:
        return
    if own and of_torch and not is_unresolved(kind) and str(kind).lower() not in own and kind not in of_torch:
        yield _unknown_type("optimizer", kind, ("Adam", "AdamW"), "AdamW")
    norm = f"{_OPTIMIZER_PARAMS}.max_grad_norm"
    if is_present(job.config, norm):
        fix = "Remove it, and use gradient_clipping at the top level."
        yield error(norm, "DeepSpeed rejects this key.", fix, code="rejected-key")


def _scheduler(job: Job) -> Iterator[Finding]:
    kind, given, own = job.get("scheduler.type"), job.get(_SCHEDULER_PARAMS), scheduler_parameters()
    if kind is None or is_unresolved(kind) or not own:
        return
    if not isinstance(kind, str) or kind not in own:
        if torch_schedulers() and kind not in torch_schedulers():
            yield _unknown_type("scheduler", kind, tuple(own), "WarmupLR")
        return
    if not is_present(job.config, _SCHEDULER_PARAMS) and not job.is_unknown(_SCHEDULER_PARAMS):
        seen = "DeepSpeed fails on a scheduler without this block."
        yield error(_SCHEDULER_PARAMS, seen, "Set it to {}.", {_SCHEDULER_PARAMS: {}}, code="key-missing")
    if not isinstance(given, dict):
        return
    for key, value in given.items():
        if key not in own[kind] and not isinstance(key, Placeholder) and not isinstance(value, AssignedLater):
            seen = f"{kind} has no such parameter. It has {', '.join(own[kind])}."
            yield error(key_in(_SCHEDULER_PARAMS, key), seen, "Remove it.", code="rejected-key")
    for key in (key for key, is_required in own[kind].items() if is_required):
        if key not in given and not job.is_unknown(f"{_SCHEDULER_PARAMS}.{key}"):
            example = (
                REQUIREMENTS[f"{_SCHEDULER_PARAMS}.{key}"].example
                if f"{_SCHEDULER_PARAMS}.{key}" in REQUIREMENTS
                else 0.001
            )
            yield error(
                f"{_SCHEDULER_PARAMS}.{key}",
                f"{kind} needs this.",
                f"Set it to a number, such as {example}.",
                code="key-missing",
            )


def training_findings(job: Job, text: DictEditor) -> Iterator[Finding]:
    yield from _unvalidated(job, text)
    yield from _optimizer(job)
    yield from _scheduler(job)
