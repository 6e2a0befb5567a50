"""The `aio` block: what its author meant, what DeepSpeed makes of it, and how to write one that works."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from packaging.version import InvalidVersion, Version

from nvmebench.aio_setting import DEFAULTS, Setting
from nvmebench.change import Changes
from nvmebench.config.keys import Moved, is_present, value_at
from nvmebench.errors import InputError
from nvmebench.host.toolchain import RENAMED_THREAD_COUNT, installed_version
from nvmebench.knobs import KNOBS
from nvmebench.units import parse_count
from nvmebench.zero.keys import ZERO

THREADS, OLD_THREADS, PRINTED_THREADS = "intra_op_parallelism", "thread_count", "num_threads"
# Where some guides put the block. DeepSpeed rejects it there.
NESTED = f"{ZERO}.aio"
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
    in_force = meant_values({THREADS: value_at(config, f"aio.{threads_key(version)}")})
    return meant_values(value_at(config, NESTED)) | meant_values(config.get("aio")) | in_force


def effective_setting(config: Mapping[str, Any], version: Version | None) -> Setting:
    """What a job with this config runs with today: only the top-level block counts, and only one thread key."""
    block = config.get("aio")
    ignored = {THREADS, OLD_THREADS, PRINTED_THREADS} - {threads_key(version)}
    read = {key: value for key, value in block.items() if key not in ignored} if isinstance(block, Mapping) else {}
    return replace(DEFAULTS, **meant_values(read))


def aio_changes(config: Mapping[str, Any], values: Mapping[str, Any], version: Version | None) -> Changes:
    """They leave one top-level block that holds `values`, under the names and types that DeepSpeed reads."""
    changes: Changes = {}
    block, nested = config.get("aio"), value_at(config, NESTED)
    if is_present(config, NESTED):
        if "aio" in config or (values and not isinstance(nested, dict)):
            changes[NESTED] = None
        else:
            changes["aio"], block = Moved(NESTED), nested
    present, values = block if isinstance(block, dict) else {}, dict(values)
    if THREADS in values and (OLD_THREADS in present or threads_key(version) == OLD_THREADS):
        values[OLD_THREADS] = values[THREADS]
    if values and not isinstance(block, dict):
        return {**changes, "aio": values}
    if PRINTED_THREADS in present and THREADS in present:
        changes[f"aio.{PRINTED_THREADS}"] = None
    elif PRINTED_THREADS in present:
        changes[f"aio.{THREADS}"] = Moved(f"aio.{PRINTED_THREADS}", values.pop(THREADS, None))
    return changes | {f"aio.{name}": value for name, value in values.items()}
