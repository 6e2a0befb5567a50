"""What --model names: a size, files, a folder or a repository on the Hub. No weights are loaded or downloaded."""

import glob
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from nvmebench.errors import InputError
from nvmebench.files import read_text
from nvmebench.zero.models.model import Shapes
from nvmebench.zero.models.weights import files_in, shapes_in

_SIZE = re.compile(r"(\d{1,6}(?:\.\d+)?)\s*([MBT])", re.IGNORECASE)
_CONFIG, _ADAPTER = "config.json", "adapter_config.json"


@dataclass(frozen=True, kw_only=True)
class Source:
    parameters: float | None = None
    config: dict[str, Any] | None = None
    adapter: dict[str, Any] | None = None
    # Reads the shapes in its safetensors files, if it has any. Only needed if transformers cannot build it.
    stored_shapes: Callable[[], Shapes | None] = lambda: None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(read_text(path).text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid JSON ({error}), so transformers would refuse it too. "
            "Correct it, or give a size such as 7B."
        ) from error
    if not isinstance(data, dict):
        raise InputError(f"{path} holds no JSON object. Give the model's config.json, or a size such as 7B.")
    return data


def _with_base(name: str, adapter: dict[str, Any], folder: Path | None) -> Source:
    base = adapter.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise InputError(f"--model {name} is an adapter that names no base model. Set its base_model_name_or_path.")
    # peft looks in the working directory of the job, which is often the one that holds the adapter's folder.
    nearby = [Path(base), folder.parent / base] if folder else []
    base = next((str(path) for path in nearby if path.exists()), base)
    try:
        return replace(locate(base, follows_adapter=False), adapter=adapter)
    except InputError as error:
        raise InputError(
            f"--model {name} is an adapter, and its base_model_name_or_path leads to no model: {error}"
        ) from error


def _hub_shapes(name: str) -> Shapes | None:
    import huggingface_hub

    with suppress(Exception):  # No safetensors, or no network.
        files = huggingface_hub.get_safetensors_metadata(name).files_metadata.values()
        return {key: tuple(tensor.shape) for file in files for key, tensor in file.tensors.items()}
    return None


def _on_hub(name: str, *, follows_adapter: bool) -> Source:
    import huggingface_hub

    failures = []
    for file in (_CONFIG, _ADAPTER) if follows_adapter else (_CONFIG,):
        try:
            path = Path(huggingface_hub.hf_hub_download(name, file))
        except Exception as error:  # Its errors for a name, a login and a network have no common base.
            failures.append(type(error).__name__)
            continue
        if file == _ADAPTER:
            return _with_base(name, _read_json(path), None)
        return Source(config=_read_json(path), stored_shapes=partial(_hub_shapes, name))
    shapes = _hub_shapes(name)
    if shapes is None:
        raise InputError(
            f"--model {name} is no file or folder, and the Hugging Face Hub did not give it "
            f"({failures[0]}). Check the name, your login and the network, or give a size such as 7B."
        )
    return Source(stored_shapes=lambda: shapes)


def _in_folder(name: str, folder: Path, *, follows_adapter: bool) -> Source:
    config, files = folder / _CONFIG, files_in(folder)
    if follows_adapter and (folder / _ADAPTER).exists():
        adapter = _read_json(folder / _ADAPTER)
        if config.exists():
            return Source(config=_read_json(config), adapter=adapter)
        return _with_base(name, adapter, folder.absolute())
    if not files and not config.exists():
        raise InputError(
            f"--model {name} has neither a {_CONFIG} nor a complete set of safetensors files. "
            "Give the folder that has them, or a size such as 7B."
        )
    return Source(
        config=_read_json(config) if config.exists() else None,
        stored_shapes=lambda: shapes_in(files) if files else None,
    )


def locate(name: str, *, follows_adapter: bool = True) -> Source:
    path = Path(os.path.expanduser(name))
    path = path.parent if name.endswith(".index.json") else path
    size = _SIZE.fullmatch(name.strip())
    if size and not path.exists():
        return Source(parameters=float(size[1]) * {"M": 1e6, "B": 1e9, "T": 1e12}[size[2].upper()])
    if path.is_dir():
        return _in_folder(name, path, follows_adapter=follows_adapter)
    if path.suffix.lower() == ".json":
        data = _read_json(path)
        is_adapter = follows_adapter and "peft_type" in data
        return _with_base(name, data, path.absolute().parent) if is_adapter else Source(config=data)
    files = [path] if path.exists() else [Path(file) for part in name.split(",") for file in sorted(glob.glob(part))]
    if files:
        return Source(stored_shapes=partial(shapes_in, files))
    if name.startswith(("/", ".", "~")) or name.endswith(".safetensors"):
        raise InputError(f"--model {name} does not exist. Give a folder, safetensors files, a Hub name or a size.")
    return _on_hub(name, follows_adapter=follows_adapter)
