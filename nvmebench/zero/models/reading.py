"""The model that --model names: a size, files, a folder or a repository on the Hub. No weights are loaded.

transformers builds it where that is possible. Otherwise it is labelled as a guess.
"""

import glob
import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from nvmebench.errors import InputError
from nvmebench.files import read_text
from nvmebench.zero.models.building import Answer, Request, build_models
from nvmebench.zero.models.guessing import adapter_settings, from_numbers, from_size, with_adapters
from nvmebench.zero.models.model import JobFlags, Model, Shapes
from nvmebench.zero.models.profiled import is_profile, read_profiled
from nvmebench.zero.models.weights import files_in, from_weights, shapes_in

_SIZE = re.compile(r"(\d{1,6}(?:\.\d+)?)\s*([MBT])", re.IGNORECASE)
_CONFIG, _ADAPTER = "config.json", "adapter_config.json"


@dataclass(frozen=True, kw_only=True)
class _Source:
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


def _with_base(name: str, adapter: dict[str, Any], folder: Path | None) -> _Source:
    base = adapter.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise InputError(f"--model {name} is an adapter that names no base model. Set its base_model_name_or_path.")
    # peft looks in the working directory of the job, which is often the one that holds the adapter's folder.
    nearby = [Path(base), folder.parent / base] if folder else []
    base = next((str(path) for path in nearby if path.exists()), base)
    try:
        return replace(_locate(base, follows_adapter=False), adapter=adapter)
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


def _on_hub(name: str, *, follows_adapter: bool) -> _Source:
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
        return _Source(config=_read_json(path), stored_shapes=partial(_hub_shapes, name))
    shapes = _hub_shapes(name)
    if shapes is None:
        raise InputError(
            f"--model {name} is no file or folder, and the Hugging Face Hub did not give it "
            f"({failures[0]}). Check the name, your login and the network, or give a size such as 7B."
        )
    return _Source(stored_shapes=lambda: shapes)


def _in_folder(name: str, folder: Path, *, follows_adapter: bool) -> _Source:
    config, files = folder / _CONFIG, files_in(folder)
    if follows_adapter and (folder / _ADAPTER).exists():
        adapter = _read_json(folder / _ADAPTER)
        if config.exists():
            return _Source(config=_read_json(config), adapter=adapter)
        return _with_base(name, adapter, folder.absolute())
    if not files and not config.exists():
        raise InputError(
            f"--model {name} has neither a {_CONFIG} nor a complete set of safetensors files. "
            "Give the folder that has them, or a size such as 7B."
        )
    return _Source(
        config=_read_json(config) if config.exists() else None,
        stored_shapes=lambda: shapes_in(files) if files else None,
    )


def _locate(name: str, *, follows_adapter: bool = True) -> _Source:
    path = Path(os.path.expanduser(name))
    path = path.parent if name.endswith(".index.json") else path
    size = _SIZE.fullmatch(name.strip())
    if size and not path.exists():
        return _Source(parameters=float(size[1]) * {"M": 1e6, "B": 1e9, "T": 1e12}[size[2].upper()])
    if path.is_dir():
        return _in_folder(name, path, follows_adapter=follows_adapter)
    if path.suffix.lower() == ".json":
        data = _read_json(path)
        is_adapter = follows_adapter and "peft_type" in data
        return _with_base(name, data, path.absolute().parent) if is_adapter else _Source(config=data)
    files = [path] if path.exists() else [Path(file) for part in name.split(",") for file in sorted(glob.glob(part))]
    if files:
        return _Source(stored_shapes=partial(shapes_in, files))
    if name.startswith(("/", ".", "~")) or name.endswith(".safetensors"):
        raise InputError(f"--model {name} does not exist. Give a folder, safetensors files, a Hub name or a size.")
    return _on_hub(name, follows_adapter=follows_adapter)


@dataclass(frozen=True)
class _ModelToRead:
    name: str
    flags: JobFlags
    source: _Source
    lora: dict[str, Any] | None

    @property
    def request(self) -> Request | None:
        config = self.source.config
        if not config or not isinstance(config.get("model_type"), str):
            return None
        return Request(config, not self.flags.inference, self.lora)


def _model_to_read(name: str, flags: JobFlags) -> _ModelToRead:
    source = _locate(name)
    if source.adapter is None:
        return _ModelToRead(name, flags, source, {"r": flags.lora_rank} if flags.lora_rank else None)
    lora = adapter_settings(name, source.adapter, flags.lora_rank)
    return _ModelToRead(name, replace(flags, lora_rank=lora["r"]), source, lora)


def _without_transformers(name: str, source: _Source, failure: str) -> Model:
    if source.parameters is not None:
        return from_size(name, source.parameters)
    shapes = source.stored_shapes()
    if shapes is None:
        return from_numbers(name, source.config or {}, failure or "its config has no model_type")
    model = from_weights(name, shapes)
    # What a model holds when it runs can differ from what it saves.
    return replace(model, exact=False, guessed_because=failure) if failure else model


def _quantization(config: dict[str, Any]) -> dict[str, Any] | None:
    """transformers also looks into the text part of a multimodal model's config."""
    given = (part.get("quantization_config") for part in (config, config.get("text_config")) if isinstance(part, dict))
    return next((settings for settings in given if settings and isinstance(settings, dict)), None)


def _finish(wanted: _ModelToRead, answer: Answer) -> Model:
    model = answer.model or _without_transformers(wanted.name, wanted.source, answer.failure)
    model = replace(model, name=wanted.name, flags=wanted.flags)
    if wanted.lora and not answer.has_adapters:
        model = with_adapters(model, wanted.lora)
    notes = list(model.notes)
    if wanted.flags.gradient_checkpointing and model.forward and not any(c.checkpointed for c in model.forward.walk()):
        notes.append("It has no layer that gradient checkpointing would repeat, so that flag changes nothing here.")
    return replace(model, notes=tuple(notes), quantization=_quantization(wanted.source.config or {}))


def build_request(name: str, flags: JobFlags) -> Request | None:
    """What transformers would build the model from, if the name leads to that."""
    return None if is_profile(name) else _model_to_read(name, flags).request


def read_models(jobs: Sequence[tuple[str, JobFlags]]) -> list[Model]:
    """Several for the price of one import of transformers."""
    wanted = [_model_to_read(name, flags) for name, flags in jobs]
    answers = iter(build_models([request for each in wanted if (request := each.request)]))
    return [_finish(each, next(answers) if each.request else Answer()) for each in wanted]


def read_model(name: str, flags: JobFlags | None = None) -> Model:
    """From a profile, a folder, a config.json, a Hub name, a LoRA adapter, safetensors files, or a size."""
    flags = flags or JobFlags()
    return read_profiled(name, flags) if is_profile(name) else read_models([(name, flags)])[0]
