"""Handing DeepSpeed and accelerate a trial's values, and moving the job's swap folders into nvmebench's scratch."""

from __future__ import annotations

import base64
import contextlib
import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import repairs
from ..patching import after_import, wrap
from . import caches, parent

_STAGE = ["zero_optimization", "stage"]
_ABSENT = object()
# For each value that accelerate's copy of the config was given: its key, and the config as it was before.
_handed_over: dict[str, dict[str, Any]] = {}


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


def _value_at(mapping: Any, path: list[str]) -> Any:
    for name in path:
        mapping = mapping.get(name, _ABSENT) if isinstance(mapping, dict) else _ABSENT
    return mapping


def _with_value(mapping: Any, path: list[str], value: Any) -> dict[str, Any]:
    """A copy, so that the job's own dict stays as it is."""
    changed = dict(mapping) if isinstance(mapping, dict) else {}
    if len(path) > 1:
        changed[path[0]] = _with_value(changed.get(path[0]), path[1:], value)
    elif value is _ABSENT:
        changed.pop(path[0], None)
    else:
        changed[path[0]] = value
    return changed


def _with_changes(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """None removes a key."""
    for key, value in changes.items():
        config = _with_value(config, key.split("."), _ABSENT if value is None else value)
    return config


def _as_the_job_wrote_it(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Without the values that accelerate's copy was given, and without the blocks that were added for them."""
    for key, before in _handed_over.items():
        path = key.split(".")
        if _value_at(config, path) == (_ABSENT if changes[key] is None else changes[key]):
            while len(path) > 1 and not isinstance(_value_at(before, path[:-1]), dict):
                path.pop()
            config = _with_value(config, path, _value_at(before, path))
    return config


def _is_tuned(config: dict[str, Any], trial: dict[str, Any]) -> bool:
    """A reference model may have a config of another stage."""
    return str(_value_at(config, _STAGE)) in ([str(trial["stage"])] if trial["stage"] else ["1", "2", "3"])


def _change_accelerates_copy(real: Callable[[Any], None], holder: Any) -> None:
    """accelerate picks the optimizer's class by this copy, and transformers decides on `zero.Init` by it.

    This runs once the copy is read, and again once some of its "auto" values are filled in. The others are left to be
    filled in, so that every launch shows the same config of the job's own.
    """
    trial = parent.settings()["trial"]
    own = _as_the_job_wrote_it(holder.config, trial["changes"])
    if _is_tuned(own, trial):
        changes = {key: new for key, new in trial["changes"].items() if _value_at(own, key.split(".")) != "auto"}
        _handed_over.update(dict.fromkeys(changes, copy.deepcopy(own)))
        changed = dict(_with_changes(own, changes))
        holder.config.clear()  # accelerate's plugin holds this same dict.
        holder.config.update(changed)
    real(holder)


def _for_trial(config: Any, trial: dict[str, Any]) -> Any:
    try:
        own = _as_the_job_wrote_it(dict(_as_dict(config)), trial["changes"])
    except (OSError, ValueError, TypeError):  # DeepSpeed says what is wrong with it.
        return config
    if not _is_tuned(own, trial):
        return config
    parent.tell("given", config=own)
    return _with_changes(own, trial["changes"]) if trial["changes"] else config


def _read_config(real: Callable[..., None], self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    """Both `zero.Init` and `initialize` come here, before anything is swapped."""
    parent.end_with_parent()
    parent.tell("configured")
    trial = parent.settings()["trial"]
    config = _for_trial(config, trial) if trial else config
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


def install_in_accelerate() -> None:
    """A script may read its config with accelerate before it imports DeepSpeed."""
    if parent.settings()["trial"]:
        after_import(
            "accelerate.utils.deepspeed",
            lambda module: wrap(module.HfDeepSpeedConfig, "set_stage_and_offload", _change_accelerates_copy),
            is_optional=True,
        )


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
