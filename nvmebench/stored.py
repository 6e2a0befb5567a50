"""The envelope of every stored file: JSON with a schema version, validated on the way back in."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from nvmebench.errors import InputError
from nvmebench.files import read_text, replace_file

SCHEMA = 1
T = TypeVar("T")
# Brings the document of an earlier release into today's form.
Upgrade = Callable[[dict[str, Any]], dict[str, Any]]


@cache
def adapter_for(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def to_document(value: Any) -> dict[str, Any]:
    fields = asdict(value).items()
    return {"schema": SCHEMA, **{name: one.model_dump() if isinstance(one, BaseModel) else one for name, one in fields}}


def from_document(kind: type[T], document: object, where: str, upgrade: Upgrade = dict) -> T:
    """Fields that this version does not know are ignored, so adding one needs no new schema."""
    schema = document.get("schema") if isinstance(document, Mapping) else None
    if type(schema) is not int or schema < 1:
        raise InputError(f"{where} has no valid schema version, so nvmebench did not write it. Check the path.")
    if schema > SCHEMA:
        raise InputError(f"{where} has schema {schema}, and this nvmebench reads up to {SCHEMA}. Upgrade nvmebench.")
    try:
        value: T = adapter_for(kind).validate_python(upgrade(document))  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        cause = f"{field}: {first['msg']}" if field else first.get("ctx", {}).get("error", first["msg"])
        raise InputError(f"{where} is damaged: {cause}. Restore it, or measure again.") from error
    except (InputError, LookupError, ValueError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(f"{where} is damaged: {cause}. Restore it, or measure again.") from error
    return value


def parse_json(text: str, where: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is damaged: {error}. Restore it, or measure again.") from error


def load(kind: type[T], path: Path, upgrade: Upgrade = dict) -> T:
    return from_document(kind, parse_json(read_text(path).text, str(path)), str(path), upgrade)


def save(value: Any, path: Path) -> None:
    replace_file(path, json.dumps(to_document(value), indent=2, default=os.fspath).encode() + b"\n")
