"""Running trainer_job.py, to hold `check` against it."""

import json
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from nvmebench.host.toolchain import child_environment
from tests.support.cli import NVMEBENCH
from tests.support.jobs import free_port, torchrun

SCRIPT = Path(__file__).with_name("trainer_job.py")


@dataclass(frozen=True)
class Real:
    """Bytes are those of the last step. They and the peaks are summed over the ranks."""

    read: int = 0
    written: int = 0
    peak: int = 0
    # Of the median step after two, as a mean over the ranks.
    seconds: float = 0.0
    # What rank 0 held after start-up and at the end.
    memory: dict = field(default_factory=dict)
    # The last line of the traceback.
    error: str = ""


def launcher_variables(ranks):
    return {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}


def run_job(folder, config, model, flags=(), ranks=1, variables=None, prefix=(), *, with_torchrun=False):
    """`config` and `model` are files. A config that requires `nvmebench run` gets it, unless there is a `prefix`."""
    shared = launcher_variables(ranks) | (variables or {})
    shared |= {"OMP_NUM_THREADS": 1} if ranks > 1 else {}  # As torchrun does.
    is_marked = "requires_nvmebench_run" in Path(folder, config).read_text()
    prefix, processes = prefix or ([*NVMEBENCH, "run", "--"] if is_marked else []), []
    for rank in range(1 if with_torchrun else ranks):
        env = {name: str(value) for name, value in {**shared, "RANK": rank, "LOCAL_RANK": rank}.items()}
        with Path(folder, f"rank{rank}.log").open("w") as log:
            command = [
                *prefix,
                sys.executable,
                *(torchrun(ranks) if with_torchrun else ()),
                SCRIPT,
                config,
                model,
                *flags,
            ]
            processes.append(subprocess.Popen(command, cwd=folder, env=child_environment(env), stdout=log, stderr=log))
    try:
        codes = [process.wait(1200) for process in processes]
    finally:
        for process in processes:
            process.kill()
    results = [Path(folder, f"result{rank}.json") for rank in range(ranks)]
    if not all(result.exists() for result in results):
        lines = Path(folder, "rank0.log").read_text().splitlines()
        errors = [line for line in lines if "Error" in line and "ChildFailedError" not in line]  # That is torchrun's.
        return Real(error=errors[-1].removeprefix("[rank0]: ") if errors else f"exit codes {codes}")
    total, memories = Counter(), []
    for result in results:
        figures = json.loads(result.read_text())
        memories.append(figures.pop("memory"))
        total.update(figures)
        result.unlink()
    return Real(**{**total, "seconds": total["seconds"] / ranks, "memory": memories[0]})
