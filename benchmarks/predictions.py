"""`check` against real jobs: pass or crash, bytes in a step, and peak RAM. Takes about half an hour, and needs root.

The jobs are drawn from a seed. Their parameter buffers are DeepSpeed's default, the least count that `check` names,
one fewer, or what `--fix` writes. Each is started by torchrun in a cgroup of its own, and its true RAM is the most
anonymous and shared memory that the kernel charges to that group.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nvmebench import check_config
from nvmebench.commands.check import CheckResult
from nvmebench.units import GIB, MIB
from nvmebench.zero.models.model import flag_words, job_flags
from tests.support.gpu_like import memory_cgroup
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
# TinyLlama's sizes.
BILLION = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 5632, "vocab_size": 32000}
BILLION |= {"num_hidden_layers": 22, "num_attention_heads": 32, "num_key_value_heads": 4}
_SAVE_WEIGHTS = (
    "from transformers import AutoConfig, AutoModelForCausalLM as Model;"
    "Model.from_config(AutoConfig.from_pretrained('.'), dtype='bfloat16').save_pretrained('.')"
)
_LIMIT_BYTES, _LOOK_SECONDS = 20 * GIB, 0.002


@dataclass(frozen=True)
class Case:
    kind: str
    ranks: int
    model: dict[str, Any]
    config: dict[str, Any]
    buffers: str = "fixed"
    pretrained: bool = False
    loader_workers: int = 0
    tokens: int = 4

    @property
    def name(self) -> str:
        stage = self.config["zero_optimization"]["stage"]
        traits = [
            stage < 3 and f"stage {stage}",
            self.pretrained and "from_pretrained",
            self.loader_workers and "loaders",
            self.tokens > 4 and f"{self.tokens} tokens",
        ]
        return ", ".join(filter(None, [self.kind, *traits]))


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


def _below_stage_3(kind: str, stage: int, is_offloaded: bool, draw: random.Random) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": stage, **({"offload_optimizer": {"device": "cpu"}} if is_offloaded else {})}
    zero |= draw.choice([{}, {"reduce_bucket_size": "auto"}, {"reduce_bucket_size": 20_000_000, "overlap_comm": True}])
    return {**_config(kind, draw), "zero_optimization": zero}


def _model(kind: str, draw: random.Random) -> dict[str, Any]:
    name, sizes = draw.choice(list((MOE if kind == "MoE" else DENSE).items()))
    return {"model_type": name, **sizes, "num_hidden_layers": draw.choice([4, 6, 8])}


def cases(seed: int) -> Iterator[Case]:
    draw = random.Random(seed)

    def case(kind: str, ranks: int, config: dict[str, Any] | None = None, **more: Any) -> Case:
        return Case(kind, ranks, _model(kind, draw), config or _config(kind, draw), **more)

    for kind in KINDS:
        for ranks in (1, 2):
            for buffers in (draw.choice(["least", "fixed"]), draw.choice(["default", "one fewer"])):
                yield case(kind, ranks, buffers=buffers)
    for kind, ranks in (("full", 1), ("full", 2), ("accumulating", 2), ("LoRA", 1), ("MoE", 1)):
        yield case(kind, ranks, _below_stage_3(kind, 2, True, draw))
    for stage, ranks in ((2, 2), (1, 2), (0, 1)):
        yield case("full", ranks, _below_stage_3("full", stage, False, draw))
    for kind, ranks in (("full", 2), ("LoRA", 1), ("MoE", 1), ("inference", 1)):
        yield case(kind, ranks, pretrained=True)
    yield case("full", 1, _below_stage_3("full", 2, True, draw), pretrained=True, loader_workers=2)
    for kind, ranks in (("full", 1), ("full", 2), ("LoRA", 1)):
        yield case(kind, ranks, loader_workers=2)
    for kind in ("LoRA", "checkpointed"):
        yield case(kind, 1, pretrained=True, tokens=256)
    for kind in ("full", "LoRA"):
        config = _config(kind, draw)
        on_nvme = {"device": "nvme", "nvme_path": "swap"}
        config["zero_optimization"] |= {
            "offload_optimizer": on_nvme,
            "sub_group_size": 10**8,
            "reduce_bucket_size": "auto",
        }
        yield Case(kind, 1, BILLION, config, pretrained=True)


def predict(case: Case, folder: Path) -> CheckResult:
    """Writes the job's files."""
    write_json(folder / "config.json", case.model)
    config = write_json(folder / "ds.json", case.config)
    options = {"model": folder / "config.json", "ranks": case.ranks, "loader_workers": case.loader_workers}
    options |= {"tokens": case.tokens, **KINDS[case.kind]}
    result = check_config(config, fix=case.buffers == "fixed", **options)
    if case.buffers in ("least", "one fewer") and result.estimates:
        count = max(1, result.estimates.param_buffer_count - (case.buffers == "one fewer"))
        size = {"buffer_size": result.estimates.param_buffer_size} if count > 5 else {}
        zero = case.config["zero_optimization"]
        zero = {**zero, "offload_param": {**zero["offload_param"], "buffer_count": count, **size}}
        result = check_config(write_json(config, {**case.config, "zero_optimization": zero}), **options)
    return result


def _held_bytes(group: Path) -> int:
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return int(counts.get("anon") or counts["rss"]) + int(counts["shmem"])


def run(case: Case, folder: Path) -> Real:
    if case.pretrained:
        subprocess.run([sys.executable, "-c", _SAVE_WEIGHTS], cwd=folder, check=True, capture_output=True)
    flags = [*flag_words(job_flags(**KINDS[case.kind])), *["--pretrained"] * case.pretrained]
    flags += ["--loader-workers", str(case.loader_workers), "--tokens", str(case.tokens)]
    is_over, looks = threading.Event(), [0]

    def look(group: Path) -> None:
        while not is_over.wait(_LOOK_SECONDS):
            looks.append(_held_bytes(group))

    with memory_cgroup(_LIMIT_BYTES) as prefix:
        looking = threading.Thread(target=look, args=[Path(prefix[-1]).parent])
        looking.start()
        try:
            real = run_job(folder, "ds.json", "config.json", flags, case.ranks, prefix=prefix, with_torchrun=True)
        finally:
            is_over.set()
            looking.join()
    return replace(real, peak=max(looks))


def row(case: Case, result: CheckResult, real: Real) -> str:
    cells = [case.name, case.ranks, case.model["model_type"], case.buffers, result.verdict, real.error[:40] or "runs"]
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
    parser.add_argument("--seed", type=int, default=200)
    given = parser.parse_args()
    print("| Job | Ranks | Model | Buffers | check | Real | Read, MiB | Written | Peak RAM |\n" + "|---" * 9 + "|")
    for case in cases(given.seed):
        with tempfile.TemporaryDirectory(dir=given.directory.absolute()) as folder:
            print(row(case, predict(case, Path(folder)), run(case, Path(folder))), flush=True)


if __name__ == "__main__":
    main()
