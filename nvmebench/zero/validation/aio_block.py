"""The `aio` block, which DeepSpeed hands to its C++ operator without looking at it."""

import difflib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from nvmebench.config.editor import DictEditor
from nvmebench.config.placeholders import Placeholder
from nvmebench.errors import InputError
from nvmebench.settings import DEFAULTS
from nvmebench.units import counted
from nvmebench.zero import aio
from nvmebench.zero.job import OPTIMIZER, STAGE, ZERO, Job
from nvmebench.zero.unknowns import unless_unknown
from nvmebench.zero.validation.problem import YAML_SWITCHES, Problem, error, shown, warning

_SWITCHES = ("single_submit", "overlap_events", "use_gds")


def _unknown_key(key: str, block: dict[str, Any]) -> Problem:
    guesses = [guess for guess in difflib.get_close_matches(str(key), DEFAULTS.as_dict(), 1) if guess not in block]
    fix = f"Rename it to {guesses[0]}." if guesses else "Remove it."
    return warning(("aio", key), "DeepSpeed ignores this key.", fix, code="aio-unknown-key")


def _value_problems(editor: DictEditor, key: str, value: Any) -> Iterator[Problem]:
    path = ("aio", key)
    is_word = editor.is_yaml and str(editor.literal(path)).lower() in YAML_SWITCHES
    if is_word or isinstance(value, Placeholder):
        return
    if key in _SWITCHES and (value is None or isinstance(value, int | float)):  # pybind11 takes their truth.
        if value not in (True, False):
            seen = f"DeepSpeed takes {shown(value)} for {shown(bool(value))}."
            yield warning(path, seen, f"Write {shown(bool(value))}, if that is meant.", code="aio-value")
        return
    try:
        meant = aio.parse_value(key, value)
    except InputError as refusal:
        default = getattr(DEFAULTS, key, DEFAULTS.intra_op_parallelism)
        repair = partial(editor.set, path, default) if value in ("auto", None) else None
        seen = f"Nothing fills in {shown(value)} inside aio." if repair else str(refusal)
        yield error(path, seen, f"DeepSpeed's default is {shown(default)}.", repair, code="aio-value")
        return
    fix, repair = f"Write {shown(meant)}.", partial(editor.set, path, meant)
    if isinstance(value, str) and key == "use_gds":
        yield error(path, f"DeepSpeed takes any text for true, also {shown(value)}.", fix, repair, code="aio-value")
    elif isinstance(value, str | float):
        yield error(path, f"{value!r} ends training with a TypeError at start-up.", fix, repair, code="aio-value")
    elif editor.is_spelled_as_float(path):
        seen = "Hugging Face's loader reads this as a float, which DeepSpeed refuses."
        yield warning(path, seen, fix, repair, code="aio-float")


def _cannot_run(job: Job, fault: str) -> Problem:
    """Each fault is mended by the default of one key or, where several are out of range, by all of theirs."""
    keys = ("block_size", "queue_depth", aio.THREADS)
    sufficient = [key for key in keys if not replace(job.aio, **{key: getattr(DEFAULTS, key)}).fault()]
    changed = sufficient[:1] or [key for key in keys if getattr(job.aio, key) != getattr(DEFAULTS, key)]
    names = {aio.THREADS: aio.threads_key(job.version)}
    values = " and ".join(f"aio.{names.get(key, key)} to {getattr(DEFAULTS, key)}" for key in changed)
    seen, fix = f"DeepSpeed cannot run {job.aio}: {fault}.", f"Set {values}, or apply the result of `nvmebench sweep`."
    found = error(("aio",), seen, fix, code="aio-cannot-run").finding
    return Problem(unless_unknown(found, job, [STAGE, *job.placeholders("aio")]))


def aio_problems(editor: DictEditor, job: Job) -> Iterator[Problem]:
    rewrite = None
    if not job.placeholders("aio") and not job.placeholders(*aio.NESTED):
        rewrite = partial(aio.write_aio, editor, aio.own_values(job.config, job.version), job.version)
    if isinstance(job.get(ZERO), dict) and "aio" in job.get(ZERO):
        seen = "DeepSpeed rejects aio in here."
        yield error(aio.NESTED, seen, "Move it to the top level.", rewrite, code="aio-misplaced")
    block = job.get("aio")
    if not isinstance(block, dict):
        return
    read = aio.threads_key(job.version)
    ignored = [key for key in (aio.PRINTED_THREADS, aio.OLD_THREADS, aio.THREADS) if key != read]
    for key in ignored:
        if key in block and (read not in block or key == aio.PRINTED_THREADS):
            threads = block[read] if job.is_unknown("aio", read) else job.aio.intra_op_parallelism
            seen = f"DeepSpeed {job.version} ignores this key and uses {counted(threads, 'thread')}."
            fix = "Remove it." if read in block else f"Write it as {read}."
            if job.swaps(OPTIMIZER) and read not in block:
                fix += " That can abort a resume from an existing checkpoint of NVMe optimizer states."
            yield warning(("aio", key), seen, fix, rewrite, code="aio-threads-ignored")
    for key, value in block.items():
        # use_gds is acted on as the config is read, and the rest only once something swaps.
        is_used = key not in ignored and (job.swapping or key == "use_gds")
        for problem in _value_problems(editor, key, value) if key in aio.KNOWN_KEYS else [_unknown_key(key, block)]:
            yield problem if is_used else replace(problem, finding=replace(problem.finding, severity="warning"))
    fault = job.aio.fault()
    if fault and job.swapping:
        yield _cannot_run(job, fault)
