"""The RAM that a job's processes hold: anonymous and shared memory. The kernel can take mapped files back."""

from __future__ import annotations

import multiprocessing
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from .patching import after_import, wrap


class Memory(NamedTuple):
    held_bytes: int
    # The part of that which is shared memory. A fork makes no copy of it.
    shared_bytes: int
    mapped_bytes: int
    # The kernel's peak of the held and the mapped bytes together.
    high_water_bytes: int


def _sizes_in(file: str, *names: bytes) -> dict[str, int]:
    with open(file, "rb") as lines:
        fields = [line.split() for line in lines if line.startswith(names)]
    return {name.decode().rstrip(":"): int(kibibytes) * 1024 for name, kibibytes, _ in fields}


def memory_of(pid: int | str = "self") -> Memory:
    """gVisor shows only VmRSS, and a process that has ended shows nothing."""
    found = _sizes_in(f"/proc/{pid}/status", b"VmHWM", b"VmRSS", b"RssFile", b"RssShmem")
    if "VmRSS" not in found:
        raise ProcessLookupError(pid)
    resident, mapped = found["VmRSS"], found.get("RssFile", 0)
    return Memory(resident - mapped, found.get("RssShmem", 0), mapped, found.get("VmHWM", resident))


def reset_high_water(pid: int | str = "self") -> None:
    with suppress(OSError), open(f"/proc/{pid}/clear_refs", "w") as stream:
        stream.write("5")


def share_bytes(pid: int | str) -> int:
    """What it holds, with each page divided among the processes that share it. All of it, if the kernel cannot say."""
    with suppress(FileNotFoundError, PermissionError, KeyError):
        shares = _sizes_in(f"/proc/{pid}/smaps_rollup", b"Pss")
        return shares["Pss"] - shares.get("Pss_File", 0)
    return memory_of(pid).held_bytes


def loaders_bytes() -> int:
    """What this rank's child processes add. The pages that they still share with it are counted once."""
    own, total, rank = psutil.Process(), 0, os.environ.get("LOCAL_RANK")
    children = own.children(recursive=True)
    for process in (own, *children) if children else ():
        with suppress(psutil.Error, OSError):
            # Under Lightning, the other ranks are children of the first.
            if process is own or process.environ().get("LOCAL_RANK", rank) == rank:
                total += share_bytes(process.pid)
    return max(0, total - memory_of().held_bytes)


class _Loaders:
    """A forked data loader keeps the old copy of each page that the rank rewrites.

    The first epoch's workers are forked before Adam's moments exist. Unless they are persistent, each later epoch forks
    new ones, which also keep a copy of all that the rank has gained since.
    """

    def __init__(self) -> None:
        # What this process holds in pages that a fork does not get.
        self.unforked_bytes: Callable[[], int] = lambda: 0
        # By a loader's iterator: what its workers got.
        self._forked_bytes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._trainer: Callable[[], Any] = lambda: None
        self._is_watching = False

    def _forkable_bytes(self) -> int:
        memory = memory_of()
        return memory.held_bytes - memory.shared_bytes - self.unforked_bytes()

    def _start_epoch(self, real: Callable[..., None], iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        real(iterator, loader, *args, **kwargs)
        context = loader.multiprocessing_context or multiprocessing
        if loader.num_workers and not loader.persistent_workers and context.get_start_method() == "fork":
            self._forked_bytes[iterator] = self._forkable_bytes()

    def _train(self, real: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        self._trainer = weakref.ref(trainer)
        return real(trainer, *args, **kwargs)

    def watch(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            after_import(
                "torch.utils.data.dataloader",
                lambda module: wrap(module._BaseDataLoaderIter, "__init__", self._start_epoch),
            )
            after_import(
                "transformers.trainer", lambda module: wrap(module.Trainer, "train", self._train), is_optional=True
            )

    def later_bytes(self) -> int:
        """What the next epoch's workers will keep beyond those that run now. Only Trainer tells that there is none."""
        trainer = self._trainer()
        running = [size for each, size in self._forked_bytes.items() if not getattr(each, "_shutdown", False)]
        if not running or (trainer and trainer.state.num_train_epochs == 1):
            return 0
        return max(0, self._forkable_bytes() - min(running))


LOADERS = _Loaders()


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
