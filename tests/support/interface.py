"""The interface that the release's docs show, and ways to compare today's with it.

A shape describes the documented part of a JSON document. It is a mapping from field names to shapes, where `*` stands
for any name; or a list with the shape of its items; or the name of a type. The type `prose` is text that may be
reworded, and `any` is a value whose form the docs leave open. Null is allowed everywhere.
"""

import json
from pathlib import Path

import pytest

from nvmebench.cli.commands import cli

RELEASED = Path(__file__).parents[1] / "fixtures/released"
_TYPES = {
    "number": (int, float),
    "bool": (bool,),
    "text": (str,),
    "prose": (str,),
    "mapping": (dict,),
    "any": (int, float, bool, str, dict, list),
}


def released(part):
    return json.loads((RELEASED / "interface.json").read_text())[part]


def best_shape(kind):
    """The documented fields of best.json for a kind of run, as plan.json names it."""
    fields = released("best.json")
    return {name: shape for group in released("kinds")[kind] for name, shape in fields[group].items()}


def command_interface():
    """For each command, what each flag takes, and its positional arguments in order."""
    found = {}
    for name, command in cli.commands.items():
        options = [param for param in command.params if param.param_type_name == "option"]
        takes = {
            flag: "nothing" if option.is_flag else "values" if option.multiple else "a value"
            for option in options
            for flag in option.opts
        }
        arguments = [[param.nargs, param.required] for param in command.params if param not in options]
        found[name] = {"flags": takes, "arguments": arguments}
    return found


def _named_shapes(document, shape):
    return dict.fromkeys(document, shape["*"]) if "*" in shape else shape


def missing_fields(document, shape, path=""):
    """The paths of the shape's fields that the document lacks, or holds with another type."""
    if document is None:
        return []
    if isinstance(shape, str):
        return [] if type(document) in _TYPES[shape] else [path]
    if type(document) is not type(shape):
        return [path]
    if isinstance(shape, list):
        return [found for item in document for found in missing_fields(item, shape[0], f"{path}[]")]
    missing = []
    for name, inner in _named_shapes(document, shape).items():
        missing += missing_fields(document[name], inner, f"{path}.{name}") if name in document else [f"{path}.{name}"]
    return missing


def documented_part(document, shape):
    """The document without its prose, and without the fields that the shape does not name."""
    if isinstance(document, dict) and isinstance(shape, dict):
        shapes = _named_shapes(document, shape)
        names = [name for name in document if shapes.get(name, "prose") != "prose"]
        return {name: documented_part(document[name], shapes[name]) for name in names}
    if isinstance(document, list) and isinstance(shape, list):
        return [documented_part(item, shape[0]) for item in document]
    return document


def differences(before, now, path=""):
    """Where `now` lacks or changes a value of `before`. It may have further fields."""
    if isinstance(before, dict) and isinstance(now, dict):
        return [found for key in before for found in differences(before[key], now.get(key, ...), f"{path}.{key}")]
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        return [found for pair in zip(before, now, strict=True) for found in differences(*pair, f"{path}[]")]
    return [] if now == (pytest.approx(before) if isinstance(before, float) else before) else [(path, before, now)]
