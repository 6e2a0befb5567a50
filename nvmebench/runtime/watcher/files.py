"""Keeping the user's checkpoints from being overwritten, renamed or removed through Python's file functions.

A file is the user's unless this launch made it. What the launch makes is recorded in its folder, where all its
processes see it, and the parent removes the checkpoints among that afterwards.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import hashlib
import io
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

from . import parent

_WEIGHTS = re.compile(
    r"\.(pt|pth|bin|ckpt|safetensors|distcp|pkl|pickle|npz|gguf|h5|msgpack|onnx|nemo|pth\.tar|tensor\.swp)$"
)
_STATE = re.compile(r"latest(_universal)?|latest_checkpointed_iteration\.txt|trainer_state\.json|.*\.index\.json")
# What `save_pretrained` puts beside the weights.
_BESIDE_WEIGHTS = re.compile(r"(\w+_)?config\.json|tokenizer\.\w+|vocab\.\w+|merges\.txt|\w+_tokens(_map)?\.json")
_CHECKPOINT_FOLDER = re.compile(r"checkpoint[-_]\d+|global_step\d+|iter_\d+|.*\.ckpt")
_UNFINISHED = (".incomplete", ".lock", ".pyc")
# A zip file, or a pickle: the two formats of torch.save.
_SAVED_BY_TORCH = re.compile(rb"PK\x03\x04|\x80[\x02-\x05]")

_open = builtins.open
_is_training = False
_skipped_saves: set[str] = set()
_kept: set[str] = set()


def start_training() -> None:
    """What a job saves before this is taken for a cache, and stays."""
    global _is_training
    _is_training = True


def is_training() -> bool:
    return _is_training


def path_of(value: Any) -> str | None:
    """None for a descriptor or a stream."""
    if not isinstance(value, (str, bytes, os.PathLike)):
        return None
    folder, name = os.path.split(os.path.abspath(os.fsdecode(value)))
    return os.path.join(os.path.realpath(folder), name)


def is_scratch(path: str) -> bool:
    return "/.nvmebench-scratch-" in path


def _record_of(path: str) -> str:
    return os.path.join(parent.FOLDER, "made", hashlib.sha256(os.fsencode(path)).hexdigest())


def _is_ours(path: str) -> bool:
    return is_scratch(path) or os.path.exists(_record_of(path))


def _is_named_as_checkpoint(path: str) -> bool:
    folder, name = os.path.split(path)
    if _WEIGHTS.search(name) or _STATE.fullmatch(name) or _CHECKPOINT_FOLDER.fullmatch(os.path.basename(folder)):
        return True
    with contextlib.suppress(OSError):
        if _BESIDE_WEIGHTS.fullmatch(name):
            return any(re.match(r"(adapter_|pytorch_)?model.*\.(safetensors|bin)$", one) for one in os.listdir(folder))
    return False


def _is_in_skipped_save(path: str) -> bool:
    return any(path == target or path.startswith(target + os.sep) for target in _skipped_saves)


def is_their_file(path: str) -> bool:
    return os.path.isfile(path) and not _is_ours(path)


def _is_their_checkpoint(path: str) -> bool:
    if path.endswith(_UNFINISHED) or not is_their_file(path):
        return False
    with contextlib.suppress(OSError), _open(path, "rb") as stream:
        if _SAVED_BY_TORCH.match(stream.read(4)):
            return True
    return _is_named_as_checkpoint(path)


def holds_their_checkpoint(path: str) -> bool:
    if not os.path.isdir(path) or (_is_ours(path) and os.path.islink(path)):
        return _is_their_checkpoint(path)
    inside = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    return any(map(_is_their_checkpoint, inside))


def _is_written_over(path: str) -> bool:
    """Beside a save that was skipped, a job may note its step or its best score, which would then be wrong."""
    return holds_their_checkpoint(path) or (_is_in_skipped_save(path) and is_their_file(path))


def keep(path: str) -> None:
    if path not in _kept:
        _kept.add(path)
        parent.tell("kept", text=path)


def record_new(path: str, *, is_checkpoint: bool = False) -> None:
    """Call this before the file or folder is made."""
    if is_scratch(path) or os.path.lexists(path):
        return
    is_unwanted = _is_training and (is_checkpoint or _is_named_as_checkpoint(path) or _is_in_skipped_save(path))
    with contextlib.suppress(OSError), _open(_record_of(path), "w") as stream:
        json.dump({"path": path, "remove": is_unwanted}, stream)


def note_skipped_save(folder: str) -> None:
    """The job may go on to list the folder, or to write into it."""
    with contextlib.suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    _skipped_saves.add(folder)


def _guard_open(real: Callable[..., Any], /, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
    path = path_of(file) if isinstance(mode, str) and not set(mode).isdisjoint("wax") else None
    if path and "x" not in mode and os.path.isfile(path):
        # A log that is only added to may stand beside checkpoints.
        if _is_written_over(path) if "w" in mode else "b" in mode and _is_their_checkpoint(path):
            keep(path)
            folder = os.path.dirname(path)
            with tempfile.TemporaryFile(dir=folder if os.access(folder, os.W_OK) else None) as unnamed:
                return real(os.dup(unnamed.fileno()), mode, *args, **{**kwargs, "opener": None})
    elif path:
        record_new(path)
    return real(file, mode, *args, **kwargs)


def _guard_removal(real: Callable[..., Any], /, path: Any, *args: Any, **kwargs: Any) -> Any:
    """With `dir_fd` the caller is `rmtree`, whose whole folder has been judged."""
    found = path_of(path) if kwargs.get("dir_fd") is None else None
    if found and holds_their_checkpoint(found):
        return keep(found)
    return real(path, *args, **kwargs)


def _guard_copy(real: Callable[..., Any], /, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
    """`shutil.copy` and `copytree` end up here."""
    target = path_of(dst)
    if target and not os.path.isdir(target) and _is_written_over(target):
        keep(target)
        return dst
    return real(src, dst, *args, **kwargs)


def _guard_rename(real: Callable[..., Any], /, src: Any, dst: Any, **kwargs: Any) -> Any:
    source, target = path_of(src), path_of(dst)
    if not source or not target or any(value is not None for value in kwargs.values()):
        return real(src, dst, **kwargs)
    for path, is_at_risk in ((source, holds_their_checkpoint), (target, _is_written_over)):
        if is_at_risk(path):
            return keep(path)
    if _is_ours(source) and _is_training and os.path.isdir(source):
        return None  # A checkpoint that was put together under another name. It is removed where it is.
    if _is_ours(source):
        record_new(target, is_checkpoint=_is_named_as_checkpoint(source))
    return real(src, dst)


def _guard_symlink(real: Callable[..., Any], /, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
    target = path_of(dst) if kwargs.get("dir_fd") is None else None
    if target in _kept:  # The job thinks that it has removed the old link.
        return None
    if target:
        record_new(target)
    return real(src, dst, *args, **kwargs)


def _guard_mkdir(real: Callable[..., Any], /, path: Any, *args: Any, **kwargs: Any) -> Any:
    """An empty `checkpoint-3` would break the next resume, so the parent removes new folders that are left empty."""
    found = path_of(path) if kwargs.get("dir_fd") is None else None
    if found in _kept and os.path.isdir(path):
        return None
    if found:
        record_new(found, is_checkpoint=True)
    return real(path, *args, **kwargs)


class _Guarded:
    """Like a built-in function, and unlike a Python one, this does not become a method when a class holds it."""

    def __init__(self, module: Any, name: str, guard: Callable[..., Any]) -> None:
        self._real, self._guard, self._name = getattr(module, name), guard, name
        functools.update_wrapper(self, self._real)
        self.__module__ = module.__name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._guard(self._real, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


def install() -> None:
    for module, names, guard in (
        (builtins, ["open"], _guard_open),
        (os, ["remove", "unlink"], _guard_removal),
        (os, ["rename", "replace"], _guard_rename),
        (os, ["symlink"], _guard_symlink),
        (os, ["mkdir"], _guard_mkdir),
        (shutil, ["rmtree"], _guard_removal),
        (shutil, ["copyfile", "copymode", "copystat"], _guard_copy),
    ):
        for name in names:
            guarded = _Guarded(module, name, guard)
            if getattr(module, name) in os.supports_dir_fd:
                os.supports_dir_fd.add(guarded)
            setattr(module, name, guarded)
    io.open = builtins.open
