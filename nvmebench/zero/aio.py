"""The `aio` block: what its author meant, what DeepSpeed makes of it, and how to write one that works."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from packaging.version import InvalidVersion, Version

from nvmebench.config.document import lookup
from nvmebench.config.editor import DictEditor
from nvmebench.errors import InputError
from nvmebench.host.toolchain import RENAMED_THREAD_COUNT, installed_version
from nvmebench.knobs import KNOBS
from nvmebench.settings import DEFAULTS, Setting
from nvmebench.units import parse_count

THREADS, OLD_THREADS, PRINTED_THREADS = "intra_op_parallelism", "thread_count", "num_threads"
NESTED = ("zero_optimization", "aio")
_PARSERS = {
    # The later of two spellings wins.
    PRINTED_THREADS: parse_count,
    OLD_THREADS: parse_count,
    **{knob.name: knob.parse for knob in KNOBS},
}
KNOWN_KEYS = tuple(_PARSERS)


def target_version(named: str | None = None) -> Version | None:
    """The DeepSpeed that the config is for: the one named, else the one installed."""
    try:
        return Version(named) if named else installed_version("deepspeed")
    except InvalidVersion:
        raise InputError(f"{named!r} is not a DeepSpeed version. Write one such as 0.16.3.") from None


def threads_key(version: Version | None) -> str:
    """0.16.4 renamed the key, without an alias."""
    return OLD_THREADS if version and Version(version.base_version) < RENAMED_THREAD_COUNT else THREADS


def parse_value(key: str, value: Any) -> Any:
    # In Hjson, `False,` is a string that includes the comma.
    return _PARSERS[key](value.rstrip(",") if isinstance(value, str) else value)


def meant_values(block: Any, *, strict: bool = False) -> dict[str, Any]:
    """The block's values under today's names and types. Unless `strict`, those that make no sense are left out."""
    values = {}
    for key in KNOWN_KEYS if isinstance(block, Mapping) else ():
        try:
            if key in block:
                values[THREADS if key in (OLD_THREADS, PRINTED_THREADS) else key] = parse_value(key, block[key])
        except InputError as error:
            if strict:
                raise InputError(f"aio.{key}: {error}") from None
    return values


def own_values(config: Mapping[str, Any], version: Version | None) -> dict[str, Any]:
    """What the author set, wherever and however they wrote it. Of two thread keys, the one that is read counts."""
    in_force = meant_values({THREADS: lookup(config, ("aio", threads_key(version)))})
    return meant_values(lookup(config, NESTED)) | meant_values(config.get("aio")) | in_force


def effective_setting(config: Mapping[str, Any], version: Version | None) -> Setting:
    """What a job with this config runs with today: only the top-level block counts, and only one thread key."""
    block = config.get("aio")
    ignored = {THREADS, OLD_THREADS, PRINTED_THREADS} - {threads_key(version)}
    read = {key: value for key, value in block.items() if key not in ignored} if isinstance(block, Mapping) else {}
    return replace(DEFAULTS, **meant_values(read))


def write_aio(editor: DictEditor, values: Mapping[str, Any], version: Version | None) -> None:
    """Leave one top-level block that holds `values`, under the names and types that DeepSpeed reads."""
    zero = editor.data.get(NESTED[0])
    if isinstance(zero, dict) and "aio" in zero:
        if "aio" in editor.data:
            editor.remove(NESTED)
        else:
            editor.lift(NESTED)
    values = dict(values)
    present = editor.data.get("aio")
    present = set(present) if isinstance(present, dict) else set()
    if THREADS in values and (OLD_THREADS in present or threads_key(version) == OLD_THREADS):
        values[OLD_THREADS] = values[THREADS]
    if PRINTED_THREADS in present and THREADS in present:
        editor.remove(("aio", PRINTED_THREADS))
    elif PRINTED_THREADS in present:
        editor.rename(("aio", PRINTED_THREADS), THREADS)
    if values and not isinstance(editor.data.get("aio"), dict):
        editor.set(("aio",), values)
    for key, value in values.items():
        editor.set(("aio", key), value)
