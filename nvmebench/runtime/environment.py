"""The environment variables through which `nvmebench run` reaches every process of a job, on every node."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .patching import after_import, wrap

HOOK_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "on_path")
# The CPUs of `--best`, and the names of the variables that it has set. Colons part them: srun splits at commas.
CPUS, FROM_BEST = "NVMEBENCH_CPUS", "NVMEBENCH_FROM_BEST"
# The bytes of `--ram`.
RAM = "NVMEBENCH_RAM"
# With the first, each rank gets cores of its own. The second tells the programs that a rank starts that it has them.
BIND_RANKS, _IS_BOUND = "NVMEBENCH_BIND_RANKS", "NVMEBENCH_IS_BOUND"
# A process that has lost our PYTHONPATH entry would train without the repairs, and nothing of ours could notice.
# Importing DeepSpeed converts this variable to a number, so a sentence in it stops such a process and is shown in the
# error. Our hook takes the sentence out again. The user's own value follows it.
_ALARM_VARIABLE = "DEEPSPEED_TIMEOUT"
_ALARM = (
    "nvmebench run has not reached this process. Add to PYTHONPATH instead of replacing it; do without python -E -I "
    "and -S; install nvmebench under the same path on every node. "
)
# Popen takes `env` as the eleventh of its positional arguments.
_ARGUMENTS_BEFORE_ENV = 10


def with_first_on_path(env: Mapping[str, str], folder: str) -> dict[str, str]:
    entries = env["PYTHONPATH"].split(os.pathsep) if env.get("PYTHONPATH") else []
    return {**env, "PYTHONPATH": os.pathsep.join([folder, *(entry for entry in entries if entry != folder)])}


def _users_timeout(env: Mapping[str, str]) -> str:
    """The `deepspeed` launcher strips the value and may put it in quotes."""
    return env.get(_ALARM_VARIABLE, "").rpartition(_ALARM.strip())[2].strip('" ')


def with_repairs(env: Mapping[str, str]) -> dict[str, str]:
    """With this environment, a Python process either has the repairs or cannot import DeepSpeed."""
    return {**with_first_on_path(env, HOOK_FOLDER), _ALARM_VARIABLE: _ALARM + _users_timeout(env)}


def ram_limit_bytes() -> int | None:
    return int(os.environ.get(RAM) or 0) or None


def bind_to_cpus(env: Mapping[str, str]) -> None:
    """Within the CPUs that this process may use. If it may use none of them, its launcher has bound it elsewhere."""
    wanted = {int(cpu) for cpu in env.get(CPUS, "").split(":") if cpu} & os.sched_getaffinity(0)
    if wanted:
        os.sched_setaffinity(0, wanted)


def _core_of(cpu: int) -> tuple[int, int]:
    """Its socket, and the first CPU of its core."""
    folder = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
    try:
        siblings = (folder / "thread_siblings_list").read_text()
        return int((folder / "physical_package_id").read_text()), int(re.split("[,-]", siblings)[0])
    except (OSError, ValueError):
        return 0, cpu


def bind_rank() -> None:
    """To an equal share of the cores that the job may use. torchrun and `deepspeed` name the ranks differently."""
    env = os.environ
    rank, ranks = env.get("LOCAL_RANK", ""), env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE", "")
    if not env.get(BIND_RANKS) or env.get(_IS_BOUND) or not (rank.isdigit() and ranks.isdigit() and int(ranks)):
        return
    core_of = {cpu: _core_of(cpu) for cpu in os.sched_getaffinity(0)}
    cores = sorted(set(core_of.values()))
    count = len(cores) // int(ranks)
    if own := cores[int(rank) * count : (int(rank) + 1) * count]:
        os.sched_setaffinity(0, {cpu for cpu, core in core_of.items() if core in own})
        env[_IS_BOUND] = "1"


def keep_in_children(completed: Callable[[Mapping[str, str]], dict[str, str]]) -> None:
    """Launchers change PYTHONPATH: `deepspeed` puts the working directory first, where a `sitecustomize` may be."""

    def start_child(real: Callable[..., None], popen: Any, *args: Any, **kwargs: Any) -> None:
        if len(args) <= _ARGUMENTS_BEFORE_ENV:
            env = os.environ if kwargs.get("env") is None else kwargs["env"]
            kwargs["env"] = completed({os.fsdecode(name): os.fsdecode(value) for name, value in env.items()})
        real(popen, *args, **kwargs)

    after_import("subprocess", lambda module: wrap(module.Popen, "__init__", start_child))


def _export_to_other_nodes(real: Callable[[Any, str, str], None], runner: Any, name: str, value: str) -> None:
    """The `deepspeed` launcher hands only a few variables to other nodes, and always PYTHONPATH."""
    exports = {name: value}
    if name == "PYTHONPATH":
        names = [CPUS, RAM, FROM_BEST, _ALARM_VARIABLE, *os.environ.get(FROM_BEST, "").split(":")]
        exports = with_repairs({**{each: os.environ[each] for each in names if each in os.environ}, **exports})
    for each, text in exports.items():
        real(runner, each, text)


def take_over() -> None:
    """The hook has reached this process, so the job gets its own value back, and the hook is passed on."""
    if timeout := _users_timeout(os.environ):
        os.environ[_ALARM_VARIABLE] = timeout
    else:
        os.environ.pop(_ALARM_VARIABLE, None)
    bind_to_cpus(os.environ)
    keep_in_children(with_repairs)
    after_import(
        "deepspeed.launcher.multinode_runner",
        lambda module: wrap(module.MultiNodeRunner, "add_export", _export_to_other_nodes),
    )
