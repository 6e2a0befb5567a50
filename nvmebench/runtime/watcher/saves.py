"""The frameworks' ways to save and upload a model. A watched job skips them: they are slow, and uploads would stay."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

from ..patching import after_import, wrap
from . import parent

_LIGHTNING = {
    "trainer.trainer": ["Trainer.save_checkpoint"],
    "callbacks.model_checkpoint": ["ModelCheckpoint._remove_checkpoint"],
}
_ENGINE_MODULE = "deepspeed.runtime.engine"
# By module. A release that lacks one of these stops the launch, since it may save or upload under another name.
_SKIPPED = {
    _ENGINE_MODULE: ["DeepSpeedEngine.save_checkpoint", "DeepSpeedEngine.save_16bit_model"],
    "transformers.trainer": [
        f"Trainer.{name}" for name in ("_save_checkpoint", "save_model", "init_hf_repo", "push_to_hub")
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
}
_FOLDER_ARGUMENTS = ("save_dir", "output_dir", "save_directory")
_told: set[str] = set()
is_training = False


def _folder_of(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    if not any(word in name for word in ("DeepSpeedEngine", "Accelerator", "save_pretrained", "save_model")):
        return None
    values = [*map(kwargs.get, _FOLDER_ARGUMENTS), *args]
    return next((os.fspath(value) for value in values if isinstance(value, (str, os.PathLike))), None)


def _skip(name: str, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not parent.settings()["steps"]:  # A job that runs to its end is one of ours, and is there to test saving.
        return real(*args, **kwargs)
    if name not in _told:
        _told.add(name)
        parent.tell("skipped", text=name)
    if folder := _folder_of(name, args, kwargs):
        tag = kwargs.get("tag", args[2] if len(args) > 2 else None) if name.endswith("save_checkpoint") else None
        with contextlib.suppress(OSError):  # The job may go on to list the folder, or to write into it.
            os.makedirs(os.path.join(folder, "" if tag is None else str(tag)), exist_ok=True)
    return True if name.startswith("DeepSpeedEngine") else folder


def _skip_in_training(name: str, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _skip(name, real, *args, **kwargs) if is_training else real(*args, **kwargs)


def _replace(names: list[str], replacement: Callable[..., Any], module: Any) -> None:
    for name in names:
        holder, function = name.split(".")
        wrap(getattr(module, holder), function, functools.partial(replacement, name))
        # huggingface_hub's plain functions are methods of one object, bound during the import.
        if holder == "HfApi":
            setattr(module, function, getattr(module.api, function))


def start_training() -> None:
    """The engine's saves are wrapped again, since the repairs of `nvmebench run` may have wrapped them meanwhile."""
    global is_training
    is_training = True
    after_import(_ENGINE_MODULE, functools.partial(_replace, _SKIPPED[_ENGINE_MODULE], _skip))


def install() -> None:
    for table, replacement in ((_SKIPPED, _skip), (_SKIPPED_IN_TRAINING, _skip_in_training)):
        for module, names in table.items():
            after_import(module, functools.partial(_replace, names, replacement))
