"""The folders that a trial launch writes to for real: nvmebench's own, and the caches of models and compiled code."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import re
from collections.abc import Callable
from typing import Any

from ..patching import after_import, wrap
from . import parent

_USER_CACHE = "$XDG_CACHE_HOME ~/.cache"
_OPERATORS = "$TORCH_EXTENSIONS_DIR {cache}/torch_extensions"
# By the module that uses them. Each cache is at the first of its places whose variable is set.
_CACHES = {
    "huggingface_hub": ["$HF_HUB_CACHE $HUGGINGFACE_HUB_CACHE {hf}/hub", "$HF_XET_CACHE {hf}/xet"],
    "transformers": ["$TRANSFORMERS_CACHE", "$HF_MODULES_CACHE {hf}/modules"],
    "datasets": ["$HF_DATASETS_CACHE {hf}/datasets"],
    "modelscope": ["$MODELSCOPE_CACHE ~/.cache/modelscope"],
    "torch": [_OPERATORS, "$TORCH_HOME/hub {cache}/torch/hub"],
    "deepspeed": [_OPERATORS],
    "triton": ["$TRITON_CACHE_DIR $TRITON_HOME/.triton ~/.triton"],
}
# What those caches hold: entries with these names, and folders that are empty or have one of these files.
_ENTRY = re.compile(
    r"\w+--.*|\..*|.*\.(lock|pickle)|version.*\.txt|CACHEDIR\.TAG|tmp\w*|https?___.*|hub|downloads|autotune|"
    r"\w+_modules|__(init|pycache)__.*|py3\d+_\w+|[A-Z2-7]{52}|[0-9a-f]{32,}"
)
_MARKS = ("build.ninja", "*/*/*/dataset_info.json", "xet*.log")
_asked: dict[str, bool] = {}


def is_scratch(path: str) -> bool:
    return "/.nvmebench-scratch-" in path


def is_written_directly(path: str) -> bool:
    caches = [folder for folder, is_shared in list(_asked.items()) if is_shared]
    return is_scratch(path) or any(f"{path}/".startswith(f"{folder}/") for folder in caches)


def _first_set(places: str, **homes: str | None) -> str | None:
    for place in places.split():
        if place[0] != "$" or os.environ.get(place[1:].partition("/")[0]):
            return os.path.expanduser(os.path.expandvars(place.format(**homes)))
    return None


def _is_of_a_cache(path: str) -> bool:
    if _ENTRY.fullmatch(os.path.basename(path)) or (os.path.isdir(path) and not os.listdir(path)):
        return True
    return any(next(glob.iglob(os.path.join(glob.escape(path), mark)), None) for mark in _MARKS)


def _ask_for(folder: str) -> bool:
    """A variable may name a folder that holds the user's own files too. Then all writes to it are discarded."""
    nearest = folder
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    try:
        entries = [os.path.join(folder, name) for name in os.listdir(folder)] if nearest == folder else []
        values = (value for name, value in os.environ.items() if name.endswith(("_CACHE", "_DIR")))
        is_named = any(os.path.realpath(os.path.expanduser(value)) == folder for value in values)
        if is_named and not all(map(_is_of_a_cache, entries)):
            return False
    except OSError:
        return False
    return bool(parent.ask("cache", text=folder, given=nearest, count=len(entries)))


def _share(caches: list[str], module: object) -> None:
    """The variables are read only now, since the job's script may have set them."""
    cache = _first_set(_USER_CACHE)
    hf = _first_set("$HF_HOME {cache}/huggingface", cache=cache)
    for folder in map(os.path.realpath, filter(None, (_first_set(places, cache=cache, hf=hf) for places in caches))):
        if folder not in _asked:
            _asked[folder] = _ask_for(folder)


def _acquire(real: Callable[[Any], bool], baton: Any) -> bool:
    if is_ours := real(baton):
        os.symlink(os.path.abspath(baton.lock_file_path), _note_of(baton))
    return is_ours


def _release(real: Callable[[Any], None], baton: Any) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(_note_of(baton))
    real(baton)


def _note_of(baton: object) -> str:
    return os.path.join(parent.FOLDER, "leftovers", f"lock-{os.getpid()}-{id(baton)}")


def _note_build_locks(module: Any) -> None:
    """The user's next job would wait for ever on the lock of a build that we killed, so the keeper removes it."""
    wrap(module.FileBaton, "try_acquire", _acquire)
    wrap(module.FileBaton, "release", _release)


def install() -> None:
    for module, caches in _CACHES.items():
        after_import(module, functools.partial(_share, caches))
    after_import("torch.utils.file_baton", _note_build_locks, is_optional=True)
