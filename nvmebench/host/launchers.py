"""Recognising that this process is one rank of several that a launcher started."""

import os
import re
import subprocess
import zlib
from dataclasses import dataclass, field

import psutil

from nvmebench.errors import NvmebenchError

# Below the ports that Linux hands out by itself, and those that torch and Slurm take by default.
_SLURM_PORTS = range(20000, 29000)
_SCONTROL_SECONDS = 60


@dataclass(frozen=True)
class Launch:
    name: str
    rank: int
    local_rank: int
    size: int
    # Equal on all ranks of one launch, and different for another.
    job: str
    # What torch.distributed needs to find rank 0, where the launcher has not set it.
    env: dict[str, str] = field(default_factory=dict)
    binds_gpus: bool = False


def _first_address(nodes: str) -> str:
    """A node's name in Slurm need not be one that resolves, so its address is asked for."""

    def show(*words: str) -> str:
        command = ["scontrol", "show", *words]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=_SCONTROL_SECONDS).stdout

    try:
        first = show("hostnames", nodes).split()[0]
        address = re.search(r"\bNodeAddr=(\S+)", show("node", first))
    except (OSError, subprocess.SubprocessError, IndexError) as error:
        raise NvmebenchError(
            f"scontrol could not name the first of the nodes {nodes} ({error}). Set MASTER_ADDR to task 0's host."
        ) from error
    return address[1] if address else first


def _srun_tasks() -> int:
    """A batch script also has SLURM_NTASKS and SLURM_PROCID, but only srun's tasks belong to a step."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))


def _is_typed_into_a_task() -> bool:
    """`srun --pty bash` gives one task a terminal, and the other tasks never run what is typed there.

    The variables of --pty are inherited by the tasks of an srun that is typed there too, but those have no terminal.
    An interactive shell gives each command a process group of its own, which a script does not.
    """
    try:
        task = psutil.Process(int(os.environ["SLURM_TASK_PID"]))
        return "SLURM_PTY_PORT" in os.environ and bool(task.terminal()) and os.getpgid(task.pid) != os.getpgrp()
    except (KeyError, ValueError, OSError, psutil.Error):
        return False


def is_launched(*, srun: bool) -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ or (srun and _srun_tasks() > 1 and not _is_typed_into_a_task())


def _srun() -> Launch:
    env, size = os.environ, _srun_tasks()
    job = f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}"
    meeting = {
        "MASTER_ADDR": env.get("MASTER_ADDR") or _first_address(env["SLURM_STEP_NODELIST"]),
        "MASTER_PORT": env.get("MASTER_PORT") or str(_SLURM_PORTS[zlib.crc32(job.encode()) % len(_SLURM_PORTS)]),
    }
    binds_gpus = "SLURM_GPUS_PER_TASK" in env or "SLURM_GPU_BIND" in env or "SLURM_TRES_BIND" in env
    return Launch("srun", int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"]), size, job, meeting, binds_gpus)


def current_launch(*, srun: bool = False) -> Launch | None:
    """torchrun comes first, since srun may have started it."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" not in env:
        return _srun() if is_launched(srun=srun) else None
    job = "/".join(env.get(name, "") for name in ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"))
    return Launch("torchrun", int(env["RANK"]), int(env["LOCAL_RANK"]), int(env["WORLD_SIZE"]), job)
