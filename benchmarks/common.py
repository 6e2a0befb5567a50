"""Running commands side by side on one drive."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nvmebench.aio_setting import Setting
from nvmebench.host.toolchain import child_environment

NVMEBENCH = (sys.executable, "-m", "nvmebench")


@contextmanager
def work_folder(description: str | None) -> Iterator[Path]:
    """A temporary folder under the directory given on the command line."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("directory", type=Path, help="a directory on the drive to measure")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().directory.absolute()) as folder:
        yield Path(folder)


def timed(*command: object, cwd: Path | None = None, env: dict[str, str] | None = None) -> tuple[float, str]:
    """Wall seconds and standard output."""
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=child_environment(env), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - start, done.stdout


def nvmebench(
    folder: Path, command: str, *arguments: object, env: dict[str, str] | None = None, prefix: Sequence[str] = ()
) -> tuple[float, dict[str, Any]]:
    seconds, output = timed(*prefix, *NVMEBENCH, command, "--json", *arguments, cwd=folder, env=env)
    return seconds, json.loads(output)


def only(setting: Setting) -> list[str]:
    """The flags of a sweep over this one setting."""
    names = ("block-size", "queue-depth", "single-submit", "overlap-events", "parallelism")
    return [f"--{name}={value}" for name, value in zip(names, setting.handle_arguments, strict=True)]


def gpu_like_config(path: Path) -> dict[str, Any]:
    """For tests/support/gpu_like_job.py: the optimizer on the drive, in files of 400 MB, and the parameters in RAM."""
    offload = {"offload_optimizer": {"device": "nvme", "nvme_path": str(path)}, "offload_param": {"device": "cpu"}}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "optimizer": {"type": "Adam", "params": {"lr": 1e-4}},
        "zero_optimization": {"stage": 3, "sub_group_size": 100_000_000, **offload},
    }
