"""The frameworks' ways to save and upload a model. None of them happens in a watched job."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from ..patching import after_import, wrap
from . import files, parent

_LIGHTNING = {
    "trainer.trainer": ["Trainer.save_checkpoint"],
    "callbacks.model_checkpoint": ["ModelCheckpoint._remove_checkpoint", "ModelCheckpoint._link_checkpoint"],
}
_ENGINE_MODULE = "deepspeed.runtime.engine"
# By module. Versions differ in which of these they have.
_SKIPPED = {
    _ENGINE_MODULE: ["DeepSpeedEngine.save_checkpoint", "DeepSpeedEngine.save_16bit_model"],
    "transformers.trainer": [
        f"Trainer.{name}" for name in ("_save_checkpoint", "save_model", "save_state", "init_hf_repo", "push_to_hub")
    ],
    "transformers.utils.hub": ["PushToHubMixin.push_to_hub"],
    "accelerate.accelerator": ["Accelerator.save_state", "Accelerator.save_model"],
    **{
        f"{package}.{module}": names
        for package in ("lightning.pytorch", "pytorch_lightning")
        for module, names in _LIGHTNING.items()
    },
    "lightning.fabric.fabric": ["Fabric.save"],
    "lightning_fabric.fabric": ["Fabric.save"],
    "huggingface_hub.hf_api": ["HfApi.create_commit", "HfApi.upload_file", "HfApi.upload_folder"],
}
# Before training these may make a converted copy of a model, which the job then loads.
_SKIPPED_IN_TRAINING = {
    "transformers.modeling_utils": ["PreTrainedModel.save_pretrained"],
    "peft.peft_model": ["PeftModel.save_pretrained"],
    "diffusers.models.modeling_utils": ["ModelMixin.save_pretrained"],
    "torch.distributed.checkpoint.state_dict_saver": ["save"],
}
# These write from C++ or Rust, past Python's `open`. The file is the second argument, under this name.
_WRITERS = {"torch.serialization": ("save", "f"), "safetensors.torch": ("save_file", "filename")}
_FOLDER_ARGUMENTS = ("save_dir", "output_dir", "save_directory", "checkpoint_id")
_told: set[str] = set()


def _folder_of(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    if not any(word in name for word in ("DeepSpeedEngine", "Accelerator", "save_pretrained", "save_model")):
        return files.path_of(kwargs.get("checkpoint_id"))
    return next(filter(None, map(files.path_of, [*map(kwargs.get, _FOLDER_ARGUMENTS), *args])), None)


def _skip(name: str, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if name not in _told:
        _told.add(name)
        parent.tell("skipped", text=name)
    folder = _folder_of(name, args, kwargs)
    if folder:
        files.note_skipped_save(folder)
    if name == "DeepSpeedEngine.save_checkpoint":
        tag = kwargs.get("tag", args[2] if len(args) > 2 else None)
        if folder and tag is not None:
            files.note_skipped_save(os.path.join(folder, str(tag)))
    return True if name.startswith("DeepSpeedEngine") else folder


def _skip_in_training(name: str, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    folder = _folder_of(name, args, kwargs)
    if files.is_training() or not folder or files.holds_their_checkpoint(folder):
        return _skip(name, real, *args, **kwargs)
    return real(*args, **kwargs)


def _write(argument: str, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A new file is written, since the job may read it back."""
    path = files.path_of(kwargs.get(argument, args[1] if len(args) > 1 else None))
    if path and files.is_their_file(path):
        return files.keep(path)
    if path:
        files.record_new(path, is_checkpoint=True)
    return real(*args, **kwargs)


def _replace(names: list[str], replacement: Callable[..., Any], module: Any) -> None:
    for name in names:
        holder, _, function = name.rpartition(".")
        owner = getattr(module, holder, None) if holder else module
        if hasattr(owner, function):
            wrap(owner, function, functools.partial(replacement, name if holder else f"{module.__name__}.{name}"))
            # huggingface_hub's plain functions are methods of one object, bound during the import.
            if holder == "HfApi" and hasattr(module, function):
                setattr(module, function, getattr(module.api, function))


def _guard_writer(function: str, argument: str, module: Any) -> None:
    wrap(module, function, functools.partial(_write, argument))


def skip_engine_saves() -> None:
    """Again, since the repairs of `nvmebench run` may have wrapped these functions meanwhile, and write `latest`."""
    after_import(_ENGINE_MODULE, functools.partial(_replace, _SKIPPED[_ENGINE_MODULE], _skip))


def install() -> None:
    for table, replacement in ((_SKIPPED, _skip), (_SKIPPED_IN_TRAINING, _skip_in_training)):
        for module, names in table.items():
            after_import(module, functools.partial(_replace, names, replacement))
    for module, (function, argument) in _WRITERS.items():
        after_import(module, functools.partial(_guard_writer, function, argument))
