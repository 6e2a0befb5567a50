"""What every Python process of a job does first, launchers included."""

from __future__ import annotations

import importlib
import os

from . import environment, repairs

WATCHER_SETTINGS = "settings.json"
# The folder of the trial launch that this process belongs to, if any.
launch_folder = ""


def start(folder: str) -> None:
    """`folder` is the entry of PYTHONPATH that led here. A trial launch of `nvmebench run` has one of each kind."""
    global launch_folder
    if os.path.exists(os.path.join(folder, WATCHER_SETTINGS)):
        launch_folder = folder
        environment.keep_in_children(lambda env: environment.with_first_on_path(env, folder))
        importlib.import_module(".watcher.startup", __package__).start()
    else:
        environment.take_over()
        repairs.enable()
    environment.bind_rank()
