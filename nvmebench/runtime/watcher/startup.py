"""Installing the watcher and its guards in one Python process of the job."""

from __future__ import annotations

import faulthandler
import itertools
import mmap
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any

from .. import patching, repairs
from ..patching import after_import, wrap
from . import caches, configs, parent, programs, saves, trackers, trials

_MAX_STEPS_WITHOUT_DEEPSPEED = 20
_kept_open: list[object] = []


def _mark_as_watched() -> None:
    """The parent looks for this in the process's memory map, which a fork keeps and a new program does not."""
    with open(parent.SETTINGS, "rb") as stream:
        _kept_open.append(mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ))


def _dump_stacks_on_request() -> None:
    descriptor = os.open(os.path.join(parent.FOLDER, "stacks", str(os.getpid())), os.O_WRONLY | os.O_CREAT, 0o600)
    faulthandler.register(signal.SIGRTMAX - 1, descriptor, all_threads=True)


def _report_exception(real: Callable[..., None], kind: type, error: BaseException, trace: Any) -> None:
    stack = traceback.extract_tb(trace)[::-1]
    frames = [(frame.filename, frame.lineno, frame.name) for frame in stack]
    parent.ask("raised", text=f"{kind.__name__}: {error}", frames=frames, source=stack[0].line or "" if stack else "")
    real(kind, error, trace)


def _refuse_other_nodes(*args: Any, **kwargs: Any) -> None:
    parent.refuse(
        "The `deepspeed` launcher would start ranks on other nodes, where nvmebench can neither guard nor stop them. "
        "Run `nvmebench profile` on each node, around torchrun or `deepspeed --no_ssh --node_rank N`."
    )


def _watch_optimizers(module: Any) -> None:
    """A job without DeepSpeed would train on for days, with its saves skipped."""
    steps = itertools.count(1)

    def count(*args: Any) -> None:
        if not saves.is_training and next(steps) == _MAX_STEPS_WITHOUT_DEEPSPEED:
            parent.refuse(
                f"The job took {_MAX_STEPS_WITHOUT_DEEPSPEED} optimizer steps without starting DeepSpeed, and was "
                "stopped. Give the launch line that turns DeepSpeed on, with its flag or config."
            )

    module.register_optimizer_step_post_hook(count)


def _refuse_other_programs(event: str, args: tuple[Any, ...]) -> None:
    if event == "os.system":
        words = ["sh", "-c", args[0]]
    elif event in ("subprocess.Popen", "os.exec", "os.posix_spawn") and not isinstance(args[0], int):
        words = [args[0], *list(args[1])[1:]]
    else:
        return
    if program := programs.unguarded_program(list(map(os.fsdecode, words))):
        parent.tell("program", text=program)
        parent.wait_to_be_stopped()


def _install_python_guard() -> None:
    from . import files

    parent.end_with_parent()  # The keeper ends the job, unless it was killed too.
    files.install()
    if parent.settings()["guard"] == "python":
        sys.addaudithook(_refuse_other_programs)


def _watch_deepspeed(deepspeed: Any) -> None:
    from ..job_ram import LOADERS
    from . import engines

    parent.tell("imported")
    LOADERS.watch()
    configs.install()
    engines.install(deepspeed)


def start() -> None:
    patching.stop, repairs.needs_proof = parent.refuse, False
    _mark_as_watched()
    _dump_stacks_on_request()
    wrap(sys, "excepthook", _report_exception)
    trials.install()
    configs.install_in_accelerate()
    caches.install()
    trackers.install()
    saves.install()
    if parent.settings()["guard"] != "kernel":
        _install_python_guard()
    after_import("torch.optim.optimizer", _watch_optimizers)
    patching.expect_actions("transformers.trainer")  # Some releases of it import DeepSpeed.
    after_import("deepspeed", _watch_deepspeed)
    after_import(
        "deepspeed.launcher.multinode_runner",
        lambda module: wrap(module.MultiNodeRunner, "__init__", _refuse_other_nodes),
    )
