"""On a DeepSpeed or a device that the tests have not covered, the repairs first prove themselves on a tiny job."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator

from . import NAME_IN_JOBS, Refusal, environment, patching

TESTED_RELEASE, TESTED_DEVICE = "0.20.4", "cpu"
# Beside the offload devices of a tiny job that is to use DeepSpeed's own swapper.
SWAPPER = "swapper"
_QUOTED_LINES = 15
_proven: set[str] = set()


def _placement(zero: Any) -> dict[str, str]:
    """The tiny job offloads as the real one does, and so needs no operator that the real one lacks."""
    blocks = {name: getattr(zero, name) for name in ("offload_optimizer", "offload_param")}
    devices = {name: getattr(block.device, "value", block.device) for name, block in blocks.items() if block}
    return {name: device for name, device in devices.items() if device != "none"}


def _record(placement: str) -> Path:
    """Named after all that the proof depends on, so that a patched DeepSpeed is proven again under the same number."""
    digest = hashlib.sha256(f"{placement} {torch.__version__} {get_accelerator().device_name()}".encode())
    ours, runtime = Path(__file__).parent, Path(deepspeed.__file__).parent / "runtime"
    for folder in (ours, ours / "swapper", runtime, runtime / "zero", runtime / "swap_tensor"):
        for source in sorted(folder.glob("*.py")):
            digest.update(source.read_bytes())
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "nvmebench", "proofs", f"deepspeed-{deepspeed.__version__}-{digest.hexdigest()[:16]}")


def _prove(zero: Any, placement: str) -> None:
    blocks = (zero.offload_optimizer, zero.offload_param)
    drive = next((block.nvme_path for block in blocks if block and block.device == "nvme"), None)
    patching.say(
        f"The repairs have not been tested with DeepSpeed {deepspeed.__version__} on "
        f"{get_accelerator().device_name()}, so a tiny job first trains, saves, resumes and exports a checkpoint, once."
    )
    if drive:
        os.makedirs(drive, exist_ok=True)
    env = environment.with_repairs({**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))})
    with tempfile.TemporaryDirectory(prefix=".nvmebench-proof-", dir=drive) as folder:
        command = [sys.executable, "-c", f"from {NAME_IN_JOBS}.tiny_job import main; main()", folder, placement]
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
        )
    if done.returncode:
        output = "\n".join(done.stdout.decode(errors="replace").splitlines()[-_QUOTED_LINES:])
        raise Refusal(
            f"The tiny job failed, so checkpoints cannot be trusted with DeepSpeed {deepspeed.__version__} here, and "
            f"the job was stopped. Unless its output shows another cause, use deepspeed=={TESTED_RELEASE} or "
            "upgrade nvmebench. "
            f"The tiny job's output ends with:\n{output}"
        )


def require_proof(zero: Any, *, on_stock_swapper: bool = False) -> None:
    """One rank proves it while the others that share its cache wait."""
    placement = json.dumps({**_placement(zero), **({SWAPPER: "stock"} if on_stock_swapper else {})}, sort_keys=True)
    is_tested = deepspeed.__version__ == TESTED_RELEASE and get_accelerator().device_name() == TESTED_DEVICE
    if is_tested or placement in _proven:
        return
    record = _record(placement)
    with ExitStack() as stack:
        with suppress(OSError):  # Without a cache that can be written and locked, each rank proves it for itself.
            record.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(open(f"{record}.lock", "w")), fcntl.LOCK_EX)
        if not os.path.exists(record):
            _prove(zero, placement)
            with suppress(OSError):
                record.write_text(placement + "\n")
    _proven.add(placement)
