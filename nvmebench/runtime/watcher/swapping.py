"""Counting what DeepSpeed's swappers move, how long they wait, and how many buffers they hold."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..patching import after_import, wrap
from .clock import CLOCK

# The most that were held at once.
BUFFERS_IN_USE = {"param": 0, "optimizer": 0}
_watched_handles: set[type] = set()
_is_taking_all = False


def _submit(op: str, real: Callable[..., int], handle: Any, *args: Any, **kwargs: Any) -> int:
    start = CLOCK.now()
    result = real(handle, *args, **kwargs)
    buffer = args[0] if args else kwargs["buffer"]
    path = args[1] if len(args) > 1 else kwargs.get("filename", "")
    CLOCK.submitted(id(handle), op, str(path), buffer.numel() * buffer.element_size(), start)
    return result


def _wait(real: Callable[[Any], int], handle: Any) -> int:
    start = CLOCK.now()
    completed = real(handle)
    CLOCK.waited(id(handle), start)
    return completed


def _load_operator(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    operator = real(*args, **kwargs)
    for name in ("aio_handle", "gds_handle"):
        handle = getattr(operator, name, None)
        if handle is not None and handle not in _watched_handles:
            _watched_handles.add(handle)
            wrap(handle, "async_pread", functools.partial(_submit, "read"))
            wrap(handle, "async_pwrite", functools.partial(_submit, "write"))
            wrap(handle, "wait", _wait)
    return operator


def _watch_builders(module: Any) -> None:
    for name in ("AsyncIOBuilder", "GDSBuilder"):
        if isinstance(getattr(module, name, None), type):
            wrap(getattr(module, name), "load", _load_operator)


def _take_param_buffers(real: Callable[..., Any], swapper: Any, *args: Any, **kwargs: Any) -> Any:
    buffers = real(swapper, *args, **kwargs)
    BUFFERS_IN_USE["param"] = max(BUFFERS_IN_USE["param"], len(swapper.param_id_to_buffer_id))
    return buffers


def _watch_param_swapper(module: Any) -> None:
    for name in ("_allocate_and_return_buffers_for_swap_in", "get_buffer"):
        wrap(module.AsyncPartitionedParameterSwapper, name, _take_param_buffers)


def _take_optimizer_buffers(real: Callable[..., Any], pool: Any, *args: Any, **kwargs: Any) -> Any:
    buffers = real(pool, *args, **kwargs)
    if not _is_taking_all:
        BUFFERS_IN_USE["optimizer"] = max(BUFFERS_IN_USE["optimizer"], len(pool.used_buffer_index))
    return buffers


def _take_all(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Gradient writes take whichever buffers are free, which says nothing of how many are needed."""
    global _is_taking_all
    _is_taking_all = True
    try:
        return real(*args, **kwargs)
    finally:
        _is_taking_all = False


def _watch_optimizer_pool(module: Any) -> None:
    wrap(module.SwapBufferManager, "allocate", _take_optimizer_buffers)
    wrap(module.SwapBufferManager, "allocate_all", _take_all)


def install() -> None:
    after_import("deepspeed.ops.op_builder", _watch_builders)
    after_import("deepspeed.runtime.swap_tensor.partitioned_param_swapper", _watch_param_swapper)
    after_import("deepspeed.runtime.swap_tensor.utils", _watch_optimizer_pool)
