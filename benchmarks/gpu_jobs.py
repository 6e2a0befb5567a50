"""Records the RAM, GPU memory and traffic of real `Trainer` jobs on one GPU. Takes about five minutes.

The tests hold `check` against the record, which is tests/fixtures/gpu_jobs/jobs.jsonl. Nothing is timed, so the jobs
run side by side. Together they need up to 60 GiB of RAM and 30 GiB of the drive.
"""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.optimizing import guide_config
from benchmarks.swapper import LARGE_BLOCKS, PIPELINED
from nvmebench.zero.job import Job
from nvmebench.zero.keys import (
    BUCKET,
    MAX_IN_CPU,
    OPTIMIZER,
    PARAM,
    PARAM_COUNT,
    PARAM_SIZE,
    REFLOW,
    RUN_MARK,
    STAGE,
    SUB_GROUP,
    ZERO,
)
from nvmebench.zero.models.model import flag_words, job_flags
from tests.support.jobs import write_json
from tests.support.real_jobs import run_job


def _model(kind: str, hidden: int, inner: int, layers: int, words: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": words}
    return {"model_type": kind, **sizes, "num_attention_heads": 16, "num_key_value_heads": 4, **more}


MODELS = {
    "110M": _model("qwen2", 768, 3072, 10, 32000, tie_word_embeddings=True),
    "340M": _model("llama", 1024, 4096, 18, 32000),
    "330M MoE": _model("mixtral", 1024, 2048, 6, 16000, num_local_experts=8),
    "1.1B": _model("llama", 2048, 5632, 21, 32000),
}
_SMALL_GROUPS = {SUB_GROUP: 5 * 10**7}
_BUFFERS = {MAX_IN_CPU: 0, PARAM_SIZE: 4 * 10**7, PARAM_COUNT: 24, f"{ZERO}.stage3_max_reuse_distance": 10**7}
_UNPINNED = {f"{OPTIMIZER}.pin_memory": False}
_STAGE_2 = {STAGE: 2}
_RUN = {RUN_MARK: True}


@dataclass(frozen=True)
class Case:
    model: str
    # The devices of the optimizer and of the parameters, and all else that differs from Hugging Face's guide.
    optimizer: str | None
    param: str | None
    changes: dict[str, Any] = field(default_factory=dict)
    flags: dict[str, Any] = field(default_factory=dict)
    tokens: int = 4

    @property
    def config(self) -> dict[str, Any]:
        config = guide_config(Path("swap"))
        zero = config["zero_optimization"]
        for key, device in (("offload_optimizer", self.optimizer), ("offload_param", self.param)):
            block = zero.pop(key)
            zero |= {key: {**block, "device": device}} if device else {}
        if self.flags.get("inference"):  # Without Trainer, nothing fills in "auto".
            zero = {key: value for key, value in zero.items() if value != "auto"}
            config = {"train_batch_size": 1, "bf16": {"enabled": True}, "zero_optimization": zero}
        return dict(Job(config, None).changed(self.changes).config)


CASES = {
    "optimizer on NVMe under run, 1.1B": Case("1.1B", "nvme", None, {SUB_GROUP: 10**8, **_RUN}),
    "no offload, 1.1B": Case("1.1B", None, None),
    "the guide's config": Case("340M", "nvme", "nvme"),
    "no offload": Case("340M", None, None, _SMALL_GROUPS),
    "optimizer on cpu": Case("340M", "cpu", None),
    "optimizer on cpu, unpinned": Case("340M", "cpu", None, _UNPINNED | _SMALL_GROUPS),
    "both on cpu": Case("340M", "cpu", "cpu", _SMALL_GROUPS),
    "both on cpu, unpinned": Case("340M", "cpu", "cpu", {**_UNPINNED, f"{PARAM}.pin_memory": False}),
    "both on cpu, 2048 tokens": Case("110M", "cpu", "cpu", tokens=2048),
    "both on cpu, checkpointed": Case("110M", "cpu", "cpu", flags={"gradient_checkpointing": True}, tokens=2048),
    "both on cpu, accumulating": Case("110M", "cpu", "cpu", {"gradient_accumulation_steps": 3}),
    "both on cpu, MoE": Case("330M MoE", "cpu", "cpu", _SMALL_GROUPS),
    "optimizer on cpu, Reflow": Case("340M", "cpu", None, {REFLOW: {}, **_SMALL_GROUPS}),
    "optimizer on NVMe": Case("340M", "nvme", None, _SMALL_GROUPS),
    "optimizer on NVMe, default bucket": Case("110M", "nvme", None, {BUCKET: 5 * 10**8}),
    "optimizer on NVMe, large blocks": Case("340M", "nvme", "cpu", LARGE_BLOCKS | _SMALL_GROUPS),
    "optimizer on NVMe, pipelined": Case("110M", "nvme", "cpu", PIPELINED | {SUB_GROUP: 10**7}),
    "both on NVMe": Case("340M", "nvme", "nvme", _SMALL_GROUPS | _BUFFERS),
    "both on NVMe under run": Case("340M", "nvme", "nvme", _SMALL_GROUPS | _BUFFERS | _RUN),
    "optimizer on NVMe under run": Case("110M", "nvme", "cpu", {SUB_GROUP: 10**7, **_RUN}),
    "LoRA, parameters on NVMe": Case("340M", "cpu", "nvme", _BUFFERS, {"lora": 8}),
    "LoRA, parameters on cpu": Case("1.1B", "cpu", "cpu", flags={"lora": 8}),
    "inference from NVMe": Case("340M", None, "nvme", {**_BUFFERS, f"{PARAM}.buffer_count": 40}, {"inference": True}),
    "inference from cpu": Case("1.1B", None, "cpu", flags={"inference": True}),
    "stage 2": Case("340M", None, None, _STAGE_2),
    "stage 2, optimizer on cpu": Case("340M", "cpu", None, _STAGE_2),
    "stage 2, optimizer on cpu, unpinned": Case("340M", "cpu", None, _STAGE_2 | _UNPINNED),
    "stage 2, optimizer on cpu, large overlapped bucket": Case(
        "110M", "cpu", None, {**_STAGE_2, BUCKET: 2 * 10**8, f"{ZERO}.overlap_comm": True}
    ),
    "stage 2, optimizer on cpu, accumulating": Case(
        "110M", "cpu", None, {**_STAGE_2, "gradient_accumulation_steps": 3}
    ),
}


def record(name: str, directory: Path) -> dict[str, Any]:
    case = CASES[name]
    given = {"model": MODELS[case.model], "config": case.config, "flags": case.flags, "tokens": case.tokens}
    with tempfile.TemporaryDirectory(dir=directory) as folder:
        files = (
            write_json(Path(folder, "ds.json"), case.config),
            write_json(Path(folder, "config.json"), given["model"]),
        )
        flags = [*flag_words(job_flags(**case.flags)), "--tokens", str(case.tokens)]
        real = run_job(folder, *files, flags, variables={"OMP_NUM_THREADS": 2})
    return {
        "name": name,
        **given,
        **{key: value for key, value in vars(real).items() if key not in ("seconds", "peak")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a directory on a drive, to swap to")
    parser.add_argument("names", nargs="*", default=CASES, help="the jobs to run, if not all")
    parser.add_argument("--at-once", type=int, default=5, help="how many jobs run side by side")
    given = parser.parse_args()
    with ThreadPoolExecutor(given.at_once) as pool:
        for found in pool.map(lambda name: record(name, given.directory.absolute()), given.names):
            print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
