"""Sweep definitions: the presets, users' --spec files, and ds_nvme_tune's --sweep_config JSON."""

import difflib
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nvmebench.arguments import argument, one_of, optional, parse_flag, parse_name, parse_path
from nvmebench.config.document import parse_text
from nvmebench.drive.options import Definition, SweepOptions
from nvmebench.errors import InputError
from nvmebench.files import read_text
from nvmebench.knobs import AXES, flag_of
from nvmebench.settings import DEFAULTS, Setting
from nvmebench.units import parse_duration, parse_size, parse_switch
from nvmebench.workload import WORKLOAD_NAMES

MAX_SETTINGS = 100_000
_ALIASES = dict.fromkeys(("intra_op_parallelism", "io_parallel", "thread_count", "num_threads"), "parallelism")
# What ds_io uses for a key that a --sweep_config file leaves out.
UPSTREAM_DEFAULTS = Definition.spanning([replace(DEFAULTS, queue_depth=32)])
_VALUES: dict[str, Callable[[object], Any]] = {
    "io_size": parse_size,
    "strategy": one_of("race", "grid"),
    "workload": one_of(*WORKLOAD_NAMES),
    "time_budget": parse_duration,
    "write_budget": parse_size,
    "sustain": parse_switch,
}
# Options that no definition file has. `run_options` takes care of the rest.
_FLAGS: dict[str, Callable[[object], Any]] = {
    "preset": parse_name,
    "spec": parse_path,
    "config": parse_path,
    "model": parse_name,
    "engine": one_of("aio", "gds"),
    "device": one_of("cpu", "cuda"),
}


def parse_axis(name: str, value: object) -> tuple[Any, ...]:
    """A collection, a comma-separated string or a single value, without repeats."""
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        items = list(itertools.islice(value, MAX_SETTINGS + 1))
    else:
        items = [item for item in str(value).split(",") if item.strip()]
    if isinstance(value, str) and re.search(r"\d,0\d", value):
        raise InputError(f"{value!r} looks like one number, but commas separate values. Write it without them.")
    if not items:
        raise InputError("the list is empty. Give at least one value.")
    if any(isinstance(item, list | dict) for item in items):
        raise InputError("the list holds another list or mapping. Give plain values.")
    return tuple(dict.fromkeys(map(AXES[name].parse, items)))


def parse_definition(document: object, where: str) -> Definition:
    if not isinstance(document, Mapping) or not document:
        raise InputError(f"{where} is no sweep definition. It should map keys such as block_size to lists of values.")
    values: dict[str, Any] = {}
    names = {key: str(key).strip().lower().replace("-", "_") for key in document}
    for key, value in document.items():
        name = _ALIASES.get(names[key], names[key])
        try:
            if name == "schema":
                if value != 1:
                    raise InputError(f"this nvmebench reads schema 1, not {value!r}. Upgrade nvmebench.")
                continue
            if name == "sequential_requests":
                name, value = "overlap_events", [not item for item in parse_axis("overlap_events", value)]
            if name in values:
                raise InputError(f"another key already sets {name}. Keep one of them.")
            if name not in AXES and name not in _VALUES:
                known = [*AXES, *_VALUES]
                guesses = difflib.get_close_matches(name, known, 1) or known
                raise InputError(f"unknown key. Use {' or '.join(guesses)}.")
            if name in _VALUES and isinstance(value, list | dict):
                raise InputError("give a single value.")
            values[name] = parse_axis(name, value) if name in AXES else _VALUES[name](value)
        except InputError as error:
            raise InputError(f"{where}: {key}: {error}") from None
    definition = Definition(**values)
    upstream = {"io_parallel", "sequential_requests"} & set(names.values())
    return definition.over(UPSTREAM_DEFAULTS) if upstream else definition


def read_definition(path: Path) -> Definition:
    return parse_definition(parse_text(read_text(path).text, path).data, str(path))


def read_preset(name: str) -> Definition:
    package = Path(__file__).parents[1]
    # Installing copies sweeps/ into the package; a checkout has it beside the package.
    folder = package / "presets" if (package / "presets").is_dir() else package.parent / "sweeps"
    presets = sorted(file.stem for file in folder.glob("*.yaml"))
    if name not in presets:
        raise InputError(f"There is no preset {name!r}. Choose from {', '.join(presets)}, or give a file with --spec.")
    return read_definition(folder / f"{name}.yaml")


def validated(options: SweepOptions) -> SweepOptions:
    """With every value parsed, whether it came as a flag's text or from Python."""
    parsers: dict[str, Callable[[object], Any]] = {axis: partial(parse_axis, axis) for axis in AXES}
    parsers |= _VALUES | _FLAGS
    values: dict[str, Any] = {
        name: optional(flag_of(name), getattr(options, name), parse) for name, parse in parsers.items()
    }
    return replace(options, **values, huge_pages=argument("huge_pages", options.huge_pages, parse_flag))


def layered_definition(options: SweepOptions, preset: str | None) -> Definition:
    """Flags over the --spec file over the preset."""
    definition = read_preset(preset) if preset else Definition()
    if options.spec:
        definition = read_definition(Path(options.spec)).over(definition)
    return options.over(definition)


def resolve_definition(options: SweepOptions) -> Definition:
    return layered_definition(options, options.preset or ("gds" if options.engine == "gds" else "default"))


def expand_grid(definition: Definition) -> list[Setting]:
    """A knob that the definition does not mention stays at DeepSpeed's default."""
    axes = {knob.name: getattr(definition, axis) or (getattr(DEFAULTS, knob.name),) for axis, knob in AXES.items()}
    count = math.prod(map(len, axes.values()))
    if count > MAX_SETTINGS:
        sizes = " × ".join(str(len(values)) for values in axes.values())
        raise InputError(f"The grid has {count:,} settings ({sizes}). Use at most {MAX_SETTINGS:,}.")
    return [Setting(**dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values())]
