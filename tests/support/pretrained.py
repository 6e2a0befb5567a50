"""A saved Llama with random weights, and the Trainer job that loads it."""

import sys
from pathlib import Path

from tests.support.cli import python
from tests.support.jobs import torchrun

SCRIPT = Path(__file__).parents[1] / "profile/jobs/pretrained.py"
_SAVE = """
import sys, torch, transformers
width, layers = map(int, sys.argv[2:4])
sizes = dict(hidden_size=width, intermediate_size=2 * width, num_hidden_layers=layers, num_attention_heads=4)
config = transformers.LlamaConfig(vocab_size=1024, **sizes)
transformers.LlamaForCausalLM(config).to(getattr(torch, sys.argv[4])).save_pretrained(sys.argv[1])
"""


def save_llama(folder, width, layers, dtype="bfloat16"):
    """It has 10 × width² parameters in each layer's matrices."""
    done = python("-c", _SAVE, folder, width, layers, dtype)
    assert done.returncode == 0, done.stderr[-3000:]
    return folder


def trainer_config(stage, **zero):
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    return {
        **dict.fromkeys(automatic, "auto"),
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": "auto", **zero},
    }


def launch_line(model, *flags, ranks=1):
    return [sys.executable, *torchrun(ranks), SCRIPT, model, *flags]
