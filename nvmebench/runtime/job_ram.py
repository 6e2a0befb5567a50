"""The RAM that a rank takes, and that of the job's other processes around it: data loaders and launchers."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil


def _sizes_in(file: str, *names: bytes) -> dict[str, int]:
    with open(file, "rb") as lines:
        fields = [line.split() for line in lines if line.startswith(names)]
    return {name.decode().rstrip(":"): int(kibibytes) * 1024 for name, kibibytes, _ in fields}


def own_memory() -> dict[str, int]:
    """`getrusage` would include the peak of the launcher that this process was forked from."""
    found = _sizes_in("/proc/self/status", b"VmHWM", b"VmRSS", b"RssFile")
    return {"RssFile": 0, "VmHWM": found["VmRSS"], **found}  # gVisor shows only VmRSS.


def loaders_bytes() -> int:
    """What this rank's child processes add. The pages that they still share with it are counted once."""
    own, total, rank = psutil.Process(), 0, os.environ.get("LOCAL_RANK")
    children = own.children(recursive=True)
    for process in (own, *children) if children else ():
        with suppress(psutil.Error, OSError):
            # Under Lightning, the other ranks are children of the first.
            if process is own or process.environ().get("LOCAL_RANK", rank) == rank:
                shares = _sizes_in(f"/proc/{process.pid}/smaps_rollup", b"Pss")
                total += shares.get("Pss", 0) - shares.get("Pss_File", 0)
    memory = own_memory()
    return max(0, total - (memory["VmRSS"] - memory["RssFile"]))


def _is_launcher(process: psutil.Process, mark: str) -> bool:
    folder = Path(f"/proc/{process.pid}")
    if os.fsencode(mark) in (folder / "environ").read_bytes():
        return True
    # A script that calls `enable` was launched without nvmebench.
    names_script = any(Path(word).name == Path(sys.argv[0]).name for word in process.cmdline())
    return names_script and b"/libtorch" in (folder / "maps").read_bytes()


@cache
def launchers_bytes(mark: str) -> int:
    """The private memory of this rank's launchers. nvmebench has put `mark` into the environment of what it started.

    The least figure among a node's ranks is the right one, since a rank that starts the others is no launcher.
    """
    total = 0
    for process in psutil.Process().parents():
        with suppress(psutil.Error, OSError):
            if _is_launcher(process, mark):
                memory = process.memory_info()
                total += memory.rss - memory.shared
    return total
