"""`check` against real jobs: pass or crash, bytes in a step, and peak RAM. Takes about ten minutes.

The jobs are drawn from a seed. Their parameter buffers are DeepSpeed's default, the least count that `check` names,
one fewer, or what `--fix` writes.
"""

import argparse
import random
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nvmebench import check_config
from nvmebench.commands.check import CheckResult
from nvmebench.units import MIB
from nvmebench.zero.models.model import flag_words, job_flags
from tests.support.jobs import write_json
from tests.support.real_jobs import Real, run_job

_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4}
DENSE = {
    "llama": {"hidden_size": 768, "intermediate_size": 2048, "vocab_size": 16000, **_HEADS},
    "qwen2": {
        "hidden_size": 1024,
        "intermediate_size": 1536,
        "vocab_size": 24000,
        "tie_word_embeddings": True,
        **_HEADS,
    },
    "gpt2": {"n_embd": 768, "n_head": 8, "vocab_size": 20000},
    "opt": {"hidden_size": 1024, "ffn_dim": 2048, "word_embed_proj_dim": 1024, "vocab_size": 8000, **_HEADS},
    "gpt_neox": {"hidden_size": 768, "intermediate_size": 3072, "vocab_size": 12000, **_HEADS},
}
MOE = {
    "mixtral": {"hidden_size": 768, "intermediate_size": 1024, "num_local_experts": 4, "vocab_size": 8000, **_HEADS},
    "qwen3_moe": {"hidden_size": 768, "moe_intermediate_size": 512, "num_experts": 8, "vocab_size": 8000, **_HEADS},
}
KINDS: dict[str, dict[str, Any]] = {
    "full": {},
    "LoRA": {"lora": 8},
    "checkpointed": {"gradient_checkpointing": True},
    "accumulating": {},
    "MoE": {},
    "inference": {"inference": True},
    "LoRA, checkpointed": {"lora": 16, "gradient_checkpointing": True},
}


@dataclass(frozen=True)
class Case:
    kind: str
    ranks: int
    model: dict[str, Any]
    config: dict[str, Any]
    buffers: str


def _config(kind: str, draw: random.Random) -> dict[str, Any]:
    on_nvme = {"device": "nvme", "nvme_path": "swap"}
    param = {**on_nvme, **draw.choice([{}, {"max_in_cpu": 0}, {"max_in_cpu": 0}, {"max_in_cpu": 30_000_000}])}
    param |= draw.choice([{}, {"buffer_size": 25_000_000}, {"buffer_size": 25_000_000}])
    pipelined = {**on_nvme, "pipeline_read": True, "pipeline_write": True, "buffer_count": 12}
    zero = {"stage": 3, "offload_param": param, **draw.choice([{}, {"stage3_max_reuse_distance": 20_000_000}])}
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": zero}
    if kind == "inference":
        return config
    zero["offload_optimizer"] = draw.choice([on_nvme, on_nvme, pipelined, {"device": "cpu"}])
    zero |= draw.choice([{}, {"sub_group_size": 10_000_000}, {"sub_group_size": 20_000_000}])
    automatic = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
    zero |= draw.choice([{}, dict.fromkeys(automatic, "auto")])
    optimizer = {"type": "AdamW", "params": {"lr": "auto"}}
    return {**config, "optimizer": optimizer, "gradient_accumulation_steps": 3 if kind == "accumulating" else 1}


def cases(seed: int) -> Iterator[Case]:
    draw = random.Random(seed)
    for kind in KINDS:
        for ranks in (1, 2):
            for buffers in (draw.choice(["least", "fixed"]), draw.choice(["default", "one fewer"])):
                name, sizes = draw.choice(list((MOE if kind == "MoE" else DENSE).items()))
                model = {"model_type": name, **sizes, "num_hidden_layers": draw.choice([4, 6, 8])}
                yield Case(kind, ranks, model, _config(kind, draw), buffers)


def predict(case: Case, folder: Path) -> CheckResult:
    """Writes the job's files."""
    write_json(folder / "config.json", case.model)
    config = write_json(folder / "ds.json", case.config)
    options = {"model": folder / "config.json", "ranks": case.ranks, **KINDS[case.kind]}
    result = check_config(config, fix=case.buffers == "fixed", **options)
    if case.buffers in ("least", "one fewer") and result.estimates:
        count = max(1, result.estimates.param_buffer_count - (case.buffers == "one fewer"))
        size = {"buffer_size": result.estimates.param_buffer_size} if count > 5 else {}
        zero = case.config["zero_optimization"]
        zero = {**zero, "offload_param": {**zero["offload_param"], "buffer_count": count, **size}}
        result = check_config(write_json(config, {**case.config, "zero_optimization": zero}), **options)
    return result


def run(case: Case, folder: Path) -> Real:
    return run_job(folder, "ds.json", "config.json", flag_words(job_flags(**KINDS[case.kind])), case.ranks)


def row(case: Case, result: CheckResult, real: Real) -> str:
    cells = [case.kind, case.ranks, case.model["model_type"], case.buffers, result.verdict, real.error[:40] or "runs"]
    if result.estimates and not real.error:
        e = result.estimates
        pairs = (
            (e.read_bytes_per_step, real.read),
            (e.written_bytes_per_step, real.written),
            (e.peak_ram_bytes, real.peak),
        )
        cells += [
            f"{ours / MIB:.0f} / {true / MIB:.0f} = {ours / true:.2f}" if true else f"{ours} / 0"
            for ours, true in pairs
        ]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a directory on a drive, to swap to")
    parser.add_argument("--seed", type=int, default=100)
    given = parser.parse_args()
    print("| Job | Ranks | Model | Buffers | check | Real | Read, MiB | Written | Peak RAM |\n" + "|---" * 9 + "|")
    for case in cases(given.seed):
        with tempfile.TemporaryDirectory(dir=given.directory.absolute()) as folder:
            print(row(case, predict(case, Path(folder)), run(case, Path(folder))), flush=True)


if __name__ == "__main__":
    main()
