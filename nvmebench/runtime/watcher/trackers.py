"""Keeping a trial launch out of experiment trackers. What they write to local files is discarded like all else."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from ..patching import after_import, wrap
from . import parent

_MLFLOW_STORE = f"file://{parent.FOLDER}/mlruns"
_SET = {
    "WANDB_MODE": "disabled",
    "MLFLOW_TRACKING_URI": _MLFLOW_STORE,
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "OFFLINE",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
}
# These name things on a tracker's server.
_UNSET = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "TRACKIO_SPACE_ID")


def turn_off(*_: object) -> None:
    os.environ.update(_SET)
    for name in _UNSET:
        os.environ.pop(name, None)


def _start_disabled(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return real(*args, **{**kwargs, "mode": "disabled"})


def _keep_local_store(real: Callable[[str], None], uri: object) -> None:
    real(_MLFLOW_STORE)


def install() -> None:
    """A script may set the variables itself, or pass arguments that override them."""
    turn_off()
    for name in ("wandb", "mlflow", "comet_ml", "neptune", "clearml", "swanlab", "trackio"):
        after_import(name, turn_off)
    for name in ("wandb", "swanlab"):
        after_import(name, lambda module: wrap(module, "init", _start_disabled))
    after_import("mlflow", lambda module: wrap(module, "set_tracking_uri", _keep_local_store))
