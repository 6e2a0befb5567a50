"""Launching gpu_like_job.py, and a cgroup that gives it a node of a chosen size."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from nvmebench.host.toolchain import child_environment
from tests.support.cli import NVMEBENCH
from tests.support.jobs import torchrun, write_json
from tests.support.rig import RigUnavailable, require_root

SCRIPT = Path(__file__).with_name("gpu_like_job.py")
LAYER_PARAMETERS = 2048**2


def under_run(ram=None):
    return [*NVMEBENCH, "run", *(("--ram", str(ram)) if ram else ()), "--"]


def start(folder, config, layers, *flags, prefix=(), ranks=1, env=None):
    words = [*prefix, sys.executable, *(torchrun(ranks) if ranks > 1 else ()), SCRIPT]
    words += [write_json(Path(folder, "launched.json"), config), layers, *flags]
    env = child_environment({"GLOO_SOCKET_IFNAME": "lo", **(env or {})})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(list(map(str, words)), cwd=folder, env=env, text=True, **pipes)


def finish(folder, process):
    """Rank 0's figures, with the peak of all ranks and the job's output."""
    try:
        output, _ = process.communicate(timeout=3000)
    finally:
        process.kill()
    assert process.returncode == 0, output[-4000:]
    results = []
    for file in sorted(Path(folder).glob("result*.json")):
        results.append(json.loads(file.read_text()))
        file.unlink()
    return {**results[0], "peak": sum(result["peak"] for result in results), "output": output}


def launch(folder, *arguments, **options):
    return finish(folder, start(folder, *arguments, **options))


@contextmanager
def memory_cgroup(limit_bytes):
    """Yields the command words that run a program in it. The kernel kills a process that goes beyond the limit."""
    require_root("a cgroup")
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    is_v1 = "memory" in own
    parent = Path("/sys/fs/cgroup/memory" + own["memory"]) if is_v1 else Path("/sys/fs/cgroup")
    try:
        group = Path(tempfile.mkdtemp(prefix="nvmebench-", dir=parent))
    except OSError as error:
        raise RigUnavailable(f"cannot make a cgroup in {parent}: {error.strerror}") from error
    try:
        limit = group / ("memory.limit_in_bytes" if is_v1 else "memory.max")
        if not os.path.exists(limit):
            raise RigUnavailable(f"{parent} has no memory controller")
        limit.write_text(str(limit_bytes))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        group.rmdir()


def true_peak_bytes(words, limit_bytes=4 * 2**30, **options):
    """Runs the words in a cgroup of their own. Returns the most anonymous and shared memory that it was charged."""
    with memory_cgroup(limit_bytes) as prefix, tempfile.TemporaryFile("w+") as output:
        counters, peak_bytes = Path(prefix[-1]).with_name("memory.stat"), 0
        process = subprocess.Popen([*prefix, *map(str, words)], stdout=output, stderr=output, **options)
        try:
            while process.poll() is None:
                used = dict(line.split() for line in counters.read_text().splitlines())
                peak_bytes = max(peak_bytes, int(used.get("rss") or used["anon"]) + int(used["shmem"]))
                time.sleep(0.003)
        finally:
            process.kill()
        while Path(prefix[-1]).read_text():  # Its data loaders and torch's helpers end a moment later.
            time.sleep(0.05)
        output.seek(0)
        assert process.returncode == 0, output.read()[-4000:]
    return peak_bytes
