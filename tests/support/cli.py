"""Driving the real command."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress

import psutil

from nvmebench.host.toolchain import child_environment

NVMEBENCH = [sys.executable, "-m", "nvmebench"]
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
# Other programs may be using the disk that the tests run on.
GENTLE = ["--no-huge-pages", "--allow-busy"]
TWO_SETTINGS = ["--block-size", "256K,1M", "--queue-depth", "4", "--parallelism", "2", "--single-submit", "false"]
TWO_SETTINGS += ["--overlap-events", "true"]
TINY = [*TWO_SETTINGS, "--io-size", "4M", "--write-budget", "200M", *GENTLE]
# Some seconds of measuring, to have time to interfere.
LONGER = ["--io-size", "8M", "--write-budget", "1G", *GENTLE]
# Root without the powers that tell it from an ordinary user.
_POWERS = "-ipc_lock,-dac_override,-dac_read_search,-sys_resource"
UNPRIVILEGED = [] if os.geteuid() else ["setpriv", f"--bounding-set={_POWERS}", f"--inh-caps={_POWERS}"]
# So that a test that fails leaves no process behind.
STARTED = []


def start(*arguments, prefix=(), env=None, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL, **options}
    command = [*prefix, *NVMEBENCH, *map(str, arguments)]
    STARTED.append(subprocess.Popen(command, env={**os.environ, **(env or {})}, text=True, errors="replace", **pipes))
    return STARTED[-1]


def finish(process, expect=0, timeout=1200):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == expect, f"{stdout}\n{stderr}"
    assert "Run again with --debug" not in (stderr or ""), stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run(*arguments, expect=0, **options):
    return finish(start(*arguments, **options), expect)


def run_json(command, *arguments, **options):
    return json.loads(run(command, "--json", *arguments, **options).stdout)


def python(*arguments, **options):
    """Python in an environment where DeepSpeed finds its tools."""
    command = [sys.executable, *map(str, arguments)]
    env = child_environment({"GLOO_SOCKET_IFNAME": "lo"})
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=1200, **options)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return found


def samples_in(folder):
    path = folder / "samples.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def gain_of(samples, stage):
    """The ratio that a stage's pairs should give, worked out apart from the code under test."""
    from scipy.stats import trim_mean

    times = defaultdict(float)
    for sample in (sample for sample in samples if sample["request"]["stage"] == stage):
        request = sample["request"]
        times[request["round"], request["side"]] += sample["seconds"] / (sample["steps"] or sample["moved_bytes"])
    logs = [math.log(times[number, "baseline"] / times[number, "challenger"]) for number in range(len(times) // 2)]
    return math.exp(trim_mean(logs, 0.2 if len(logs) >= 8 else 0))


def wait_for_samples(folder, count):
    wait_until(lambda: len(samples_in(folder)) >= count)


def workers_of(process, name="nvmebench.drive.workers.child.main"):
    """In the order in which they were started."""
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if any(word.endswith(name) for word in child.cmdline()):
                found.append(child)
    return sorted(found, key=lambda child: (child.create_time(), child.pid))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def interrupt(process, number=signal.SIGINT):
    process.send_signal(number)
    return finish(process, 130, timeout=30)
