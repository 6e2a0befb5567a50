"""The configs in a JSON or YAML text: the whole of it, a launcher's part, or any mapping within."""

from collections.abc import Iterator, Mapping
from typing import Any

from nvmebench.config.document import Document, KeyPath
from nvmebench.config.launchers import accelerate, lightning, trainers
from nvmebench.config.launchers.accelerate_launch import BLOCK
from nvmebench.config.launchers.found import (
    ZERO,
    FoundConfig,
    Pointer,
    Written,
    is_deepspeed_config,
    is_result,
    line_of,
)
from nvmebench.errors import InputError

_MAX_CONFIGS = 100


def _nested(data: dict[str, Any], path: KeyPath) -> Iterator[KeyPath]:
    for key, value in data.items():
        if isinstance(value, dict) and (ZERO in value or (key == BLOCK and is_deepspeed_config(value))):
            yield (*path, key)
        elif isinstance(value, dict):
            yield from _nested(value, (*path, key))


def configs_in_data(document: Document, flags: Mapping[str, str]) -> list[FoundConfig]:
    data = document.data
    if not isinstance(data, dict) or is_result(data):
        return []
    if accelerate.is_accelerate_file(data):
        return list(filter(None, [accelerate.read_file(document, flags)]))
    if data.get(ZERO) is None:
        launched = trainers.read_file(document) or lightning.read_file(document)
        if launched:
            return [launched]
        target = data.get(BLOCK)
        if isinstance(target, str) and target.lower() not in ("", "none"):
            return [FoundConfig(Pointer(target), target, line_of(document, (BLOCK,)))]
        nested = list(_nested(data, ()))
        if len(nested) > _MAX_CONFIGS:
            raise InputError(
                f"{document.origin.path} holds {len(nested)} DeepSpeed configs. Give a file with the job's."
            )
        if nested:
            return [FoundConfig(Written(document, path), ".".join(path), line_of(document, path)) for path in nested]
    return [FoundConfig(Written(document))] if is_deepspeed_config(data) else []
