"""Compiles the operators that the tests load, all at once and from kept object files where there are any."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nvmebench.host.toolchain import child_environment

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nvmebench-tests/objects")
_KEPT_SECONDS = 30 * 24 * 3600
# async_io takes longest, and has a step that uses only one core. The others give way to it, and fill that gap.
_BUILD = """
import multiprocessing, os
from deepspeed.ops import op_builder
def load(name, niceness):
    os.nice(niceness)
    getattr(op_builder, name)().load(verbose=False)
wanted = {"AsyncIOBuilder": 0, "CPUAdamBuilder": 19, "ShareMemCommBuilder": 19}
builds = [multiprocessing.get_context("fork").Process(target=load, args=one) for one in wanted.items()]
for build in builds:
    build.start()
for build in builds:
    build.join()
exit(any(build.exitcode for build in builds))
"""


def build_operators():
    env = child_environment({"DS_ACCELERATOR": "cpu", "MAX_JOBS": os.environ.get("MAX_JOBS", "2")})
    with tempfile.TemporaryDirectory() as scratch:
        # The front has the compiler's own name, so later loads find the same commands and nothing to do.
        front = [sys.executable, Path(__file__).with_name("caching_compiler.py"), CACHE, scratch, shutil.which("c++")]
        Path(scratch, "c++").write_text(f'#!/bin/sh\nexec {shlex.join(map(str, front))} "$@"\n')
        Path(scratch, "c++").chmod(0o755)
        env["PATH"] = os.pathsep.join([scratch, env["PATH"]])
        return subprocess.run([sys.executable, "-c", _BUILD], env=env).returncode


def forget_unused_objects():
    for file in CACHE.iterdir():
        if time.time() - file.stat().st_mtime > _KEPT_SECONDS:
            file.unlink()


if __name__ == "__main__":
    CACHE.mkdir(parents=True, exist_ok=True)
    forget_unused_objects()
    began = time.monotonic()
    if status := build_operators():
        sys.exit(status)
    print(f"DeepSpeed's operators were ready after {time.monotonic() - began:.0f} s.")
