"""Sweep definitions: the presets, users' --spec files, and ds_nvme_tune's --sweep_config JSON."""

import difflib
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from nvmebench.aio_setting import DEFAULTS, Setting
from nvmebench.commands.options import Definition, SweepOptions
from nvmebench.commands.parsers import MAX_SETTINGS, parse_axis
from nvmebench.config.document import parse_text
from nvmebench.errors import InputError
from nvmebench.files import read_text
from nvmebench.knobs import AXES

_ALIASES = dict.fromkeys(("intra_op_parallelism", "io_parallel", "thread_count", "num_threads"), "parallelism")


D = TypeVar("D", bound=Definition)


def spanning(settings: Iterable[Setting]) -> Definition:
    """The smallest grid that holds these settings."""
    settings = list(settings)
    return Definition.model_validate(
        {axis: sorted({getattr(setting, knob.name) for setting in settings}) for axis, knob in AXES.items()}
    )


def over(upper: D, lower: Definition) -> D:
    """The values of `upper`, and those of `lower` where it has none."""
    return upper.with_values(**{**lower.given(), **upper.given()})


# What ds_io uses for a key that a --sweep_config file leaves out.
UPSTREAM_DEFAULTS = spanning([replace(DEFAULTS, queue_depth=32)])


def parse_definition(document: object, where: str) -> Definition:
    if not isinstance(document, Mapping) or not document:
        raise InputError(f"{where} is no sweep definition. It should map keys such as block_size to lists of values.")
    values: dict[str, Any] = {}
    flags = Definition.flags()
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
            if name not in flags:
                guesses = difflib.get_close_matches(name, flags, 1) or list(flags)
                raise InputError(f"unknown key. Use {' or '.join(guesses)}.")
            if name not in AXES and isinstance(value, list | dict):
                raise InputError("give a single value.")
            values[name] = flags[name].parse(value)
        except InputError as error:
            raise InputError(f"{where}: {key}: {error}") from None
    definition = Definition(**values)
    upstream = {"io_parallel", "sequential_requests"} & set(names.values())
    return over(definition, UPSTREAM_DEFAULTS) if upstream else definition


def read_definition(path: Path) -> Definition:
    return parse_definition(parse_text(read_text(path).text, path).data, str(path))


def read_preset(name: str) -> Definition:
    package = Path(__file__).parents[2]
    # Installing copies sweeps/ into the package; a checkout has it beside the package.
    folder = package / "presets" if (package / "presets").is_dir() else package.parent / "sweeps"
    presets = sorted(file.stem for file in folder.glob("*.yaml"))
    if name not in presets:
        raise InputError(f"There is no preset {name!r}. Choose from {', '.join(presets)}, or give a file with --spec.")
    return read_definition(folder / f"{name}.yaml")


def with_definition(options: SweepOptions) -> SweepOptions:
    """Flags over the --spec file over the preset. A resumed run has its own definition, so it needs no default one."""
    default = None if options.resume else "gds" if options.engine == "gds" else "default"
    if options.spec:
        options = over(options, read_definition(options.spec))
    preset = options.preset or default
    return over(options, read_preset(preset)) if preset else options


def expand_grid(definition: Definition) -> list[Setting]:
    """A knob that the definition does not mention stays at DeepSpeed's default."""
    axes = {knob.name: getattr(definition, axis) or (getattr(DEFAULTS, knob.name),) for axis, knob in AXES.items()}
    count = math.prod(map(len, axes.values()))
    if count > MAX_SETTINGS:
        sizes = " × ".join(str(len(values)) for values in axes.values())
        raise InputError(f"The grid has {count:,} settings ({sizes}). Use at most {MAX_SETTINGS:,}.")
    return [Setting(**dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values())]
