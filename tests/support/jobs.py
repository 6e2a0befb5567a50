"""Small ZeRO-Infinity jobs: their configs, their models' files, and training them for real."""

import json
import socket
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from nvmebench.host.limits import memlock_bytes
from nvmebench.units import GIB
from tests.support.cli import python

TRAIN = Path(__file__).with_name("train.py")
WIDTHS = (1024,) * 7
needs_memlock = pytest.mark.skipif((memlock_bytes() or GIB) < GIB, reason="training locks more than ulimit -l allows")


def zero3(nvme_path, param=(), optimizer=(), zero=(), **top):
    """None for a block or a key leaves it out."""

    def block(defaults, changes):
        merged = {"device": "nvme", "nvme_path": str(nvme_path), **defaults, **dict(changes or ())}
        return None if changes is None else {key: value for key, value in merged.items() if value is not None}

    blocks = {
        "offload_param": block({"max_in_cpu": 0, "buffer_size": 2_000_000, "buffer_count": 8}, param),
        "offload_optimizer": block({}, optimizer),
    }
    section = {"stage": 3, "sub_group_size": 2_000_000, "reduce_bucket_size": 2_000_000, **blocks, **dict(zero)}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.001}},
        "zero_optimization": {key: value for key, value in section.items() if value is not None},
        **top,
    }


def write_json(path, data):
    Path(path).write_text(json.dumps(data, indent=2) + "\n")
    return Path(path)


def write_model(path, widths=WIDTHS):
    tensors = {}
    for index, (inputs, outputs) in enumerate(pairwise(widths)):
        tensors[f"layers.{index}.weight"] = np.zeros((outputs, inputs), np.uint8)
        tensors[f"layers.{index}.bias"] = np.zeros(outputs, np.uint8)
    save_file(tensors, str(path))
    return str(path)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(processes, nodes=1, node=0, port=None):
    """The arguments that make Python a torchrun agent on loopback."""
    place = f"--nnodes {nodes} --node-rank {node} --master-addr 127.0.0.1 --master-port {port or free_port()}"
    return ["-m", "torch.distributed.run", "--nproc-per-node", str(processes), *place.split()]


def try_training(config, widths=WIDTHS, *flags, ranks=1):
    """(what the job reported or None if it failed, its output)"""
    done = python(*(torchrun(ranks) if ranks > 1 else ()), TRAIN, config, *widths, *flags)
    found = [line.partition("RESULT ")[2] for line in done.stdout.splitlines() if "RESULT " in line]
    return json.loads(found[0]) if found else None, done.stdout[-1500:] + done.stderr[-3000:]


def train(*arguments, **options):
    result, output = try_training(*arguments, **options)
    assert result, output
    return result


def wrong_tensors(true_checkpoint, checkpoint):
    """Those in which DeepSpeed's own exports of the two differ."""
    code = """
import json, sys
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as export
true, found = map(export, sys.argv[1:])
assert len(true) >= 4 and true.keys() == found.keys()
print("WRONG", json.dumps([name for name in true if not true[name].equal(found[name])]))"""
    done = python("-c", code, true_checkpoint, checkpoint)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.rpartition("WRONG")[2])
