"""What makes one launch of a job comparable with another: the same random numbers, and a record of its results."""

from __future__ import annotations

import contextlib
import os
import random
from typing import Any

from ..patching import after_import
from . import parent

_OUTPUT_ELEMENTS = 32
_results: dict[str, list[Any]] = {"losses": [], "outputs": []}
_is_recording = False


def record(kind: str, tensor: Any) -> None:
    """A loss, or the end of a forward pass's output. It stays a tensor, since reading it would wait for the GPU."""
    if _is_recording and tensor is not None:
        _results[kind].append(tensor.detach().reshape(-1)[-_OUTPUT_ELEMENTS:].clone())


def forget_losses(count: int) -> None:
    """Those of a step in which fp16 overflowed. A script that scales its own loss may have passed infinity."""
    del _results["losses"][-count:]


def forget_outputs() -> None:
    """Those of an evaluation that came before the training."""
    _results["outputs"].clear()


def results() -> dict[str, list[float]]:
    return {kind: [value for each in tensors for value in each.tolist()] for kind, tensors in _results.items()}


def install() -> None:
    """A script that sets its own seeds does so later, and so keeps them."""
    global _is_recording
    trial = parent.settings()["trial"]
    if not trial:
        return
    _is_recording = True
    seed = (trial["seed"] + int(os.environ.get("RANK") or 0)) % 2**32
    random.seed(seed)
    after_import("numpy.random", lambda module: module.seed(seed))
    after_import("torch", lambda module: module.manual_seed(seed))
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "r+") as score:
        score.write("1000")  # If RAM runs out after all, the kernel ends this process before any other.
