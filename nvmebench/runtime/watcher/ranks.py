"""Bringing every rank's record to rank 0, through torch's store, which leaves the job's collectives alone."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import socket
import sys
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..job_ram import LOADERS
from . import parent

_GATHER_TIMEOUT = timedelta(minutes=10)
_PARTING_SECONDS = 10


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def _store() -> Any:
    return dist.PrefixStore("nvmebench", dist.distributed_c10d._get_default_store())


def announce() -> None:
    if _size() > 1:
        _store().set(f"watched/{rank()}", str(parent.settings()["steps"]))


def require_all_watched() -> None:
    """Call this after a step, by when every rank has announced itself."""
    if _size() == 1 or rank():
        return
    for other in range(_size()):
        try:
            _store().wait([f"watched/{other}"], timedelta(seconds=_PARTING_SECONDS))
        except RuntimeError:
            parent.refuse(
                f"Rank {other} was not started under `nvmebench profile`, so it is unguarded and its figures cannot be "
                "gathered. Put `nvmebench profile --` before the launcher on every node."
            )
        if _store().get(f"watched/{other}").decode() != str(parent.settings()["steps"]):
            parent.refuse(f"Rank {other} was given another --steps than rank 0. Give every node the same.")


def count_ram(step: int) -> dict[str, int]:
    """nvmebench counts the node's RAM now. Returns this rank's peak, and what the node's is beyond its ranks'."""
    figures: dict[str, int] = parent.ask("ram", count=step, later_bytes=LOADERS.later_bytes())
    return figures


def describe_process(device: Any) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    versions = {name: str(sys.modules[name].__version__) for name in ("deepspeed", "torch")}
    return {
        "rank": rank(),
        "host": socket.gethostname(),
        # Two launchers on one host are two nodes.
        "node": os.environ.get("GROUP_RANK") or os.environ.get("CROSS_RANK") or "",
        "second_epoch_ram_bytes": LOADERS.later_bytes(),
        "gpu": torch.cuda.get_device_name(device) if on_gpu else None,
        "peak_gpu_bytes": torch.cuda.max_memory_reserved(device) if on_gpu else None,
        "threads": torch.get_num_threads(),
        "versions": {"python": platform.python_version(), **versions},
    }


def gather(record: dict[str, Any], name: str) -> list[dict[str, Any]]:
    """All records on rank 0, and none elsewhere. No rank returns while another still needs the store."""
    if _size() == 1:
        return [record]
    store = dist.PrefixStore(name, _store())
    if rank():
        store.set(f"record/{rank()}", json.dumps(record))
        with contextlib.suppress(RuntimeError):  # The store ends with the first node that is stopped.
            store.wait(["gathered"], _GATHER_TIMEOUT)
            store.add("left", 1)
        return []
    keys = [f"record/{other}" for other in range(1, _size())]
    store.wait(keys, _GATHER_TIMEOUT)
    records = [record, *(json.loads(store.get(key)) for key in keys)]
    deadline = time.monotonic() + _PARTING_SECONDS
    with contextlib.suppress(RuntimeError):
        store.set("gathered", "")
        while store.add("left", 0) < len(keys) and time.monotonic() < deadline:
            time.sleep(0.02)
    return records
