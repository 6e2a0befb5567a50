"""Handing DeepSpeed a trial's values, and moving its swap folders into nvmebench's scratch."""

from __future__ import annotations

import base64
import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import repairs
from ..patching import after_import, wrap
from . import caches, parent


def _redirect(block: Any) -> None:
    """Only DeepSpeed's parsed copy changes, so a job that prints or stores its config sees its own path."""
    if block is not None and block.nvme_path is not None and not caches.is_scratch(str(block.nvme_path)):
        block.nvme_path = Path(
            parent.ask("scratch", text=os.path.realpath(block.nvme_path), given=os.path.abspath(block.nvme_path))
        )


def _as_dict(config: Any) -> Any:
    """The other forms that DeepSpeed takes are a file's name and base64."""
    import hjson
    from deepspeed.runtime.config_utils import dict_raise_error_on_duplicate_keys

    if isinstance(config, dict):
        return config
    if os.path.exists(config):
        return hjson.loads(Path(config).read_text(), object_pairs_hook=dict_raise_error_on_duplicate_keys)
    return hjson.loads(base64.urlsafe_b64decode(config).decode())


def _with_value(mapping: Any, path: list[str], value: Any) -> dict[str, Any]:
    """A copy, so that the job's own dict stays as it is. None removes the key."""
    copy = dict(mapping) if isinstance(mapping, dict) else {}
    if len(path) > 1:
        copy[path[0]] = _with_value(copy.get(path[0]), path[1:], value)
    elif value is None:
        copy.pop(path[0], None)
    else:
        copy[path[0]] = value
    return copy


def _for_trial(config: Any, changes: dict[str, Any]) -> Any:
    try:
        given = _as_dict(config)
        if str(given["zero_optimization"]["stage"]) != "3":
            return config
    except (OSError, ValueError, TypeError, KeyError):  # DeepSpeed says what is wrong with it.
        return config
    parent.tell("given", config=given)
    for key, value in changes.items():
        given = _with_value(given, key.split("."), value)
    return given if changes else config


def _read_config(real: Callable[..., None], self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    """Both `zero.Init` and `initialize` come here, before anything is swapped."""
    parent.end_with_parent()
    parent.tell("configured")
    trial = parent.settings()["trial"]
    config = _for_trial(config, trial["changes"]) if trial else config
    with contextlib.suppress(OSError, ValueError, TypeError):  # DeepSpeed says what is wrong with it.
        if repairs.is_marked(_as_dict(config)):
            repairs.enable()
    real(self, config, *args, **kwargs)
    zero = self.zero_config
    for block in (zero.offload_param, zero.offload_optimizer):
        if block is not None and block.device == "nvme" and zero.stage == 3:
            _redirect(block)


def _start_param_swapper(real: Callable[..., None], self: Any, ds_config: Any, *args: Any, **kwargs: Any) -> None:
    """`zero.Init(remote_device="nvme")` swaps whatever the config's device is."""
    _redirect(ds_config.zero_config.offload_param)
    real(self, ds_config, *args, **kwargs)


def install() -> None:
    after_import("deepspeed.runtime.config", lambda module: wrap(module.DeepSpeedConfig, "__init__", _read_config))
    after_import(
        "deepspeed.runtime.swap_tensor.partitioned_param_swapper",
        lambda module: wrap(module.AsyncPartitionedParameterSwapper, "__init__", _start_param_swapper),
    )


def resolved(engine: Any) -> dict[str, Any]:
    """What DeepSpeed was given in the end, with the batch sizes that it worked out."""
    return {
        **engine._config._param_dict,
        "train_batch_size": int(engine.train_batch_size()),
        "train_micro_batch_size_per_gpu": int(engine.train_micro_batch_size_per_gpu()),
        "gradient_accumulation_steps": int(engine.gradient_accumulation_steps()),
    }
