"""`init`'s configs in real jobs: do they run, and within `--ram`? Takes about eight minutes.

Where there is a GPU, it takes other jobs, and tells `init` that the GPU is a small one.
"""

from pathlib import Path
from typing import Any

from benchmarks.common import work_folder
from benchmarks.predictions import DENSE, MOE
from nvmebench import init_config
from nvmebench.host.gpu import job_gpus
from nvmebench.units import MIB
from nvmebench.zero.models.model import flag_words, job_flags
from tests.support.gpu_like import under_run
from tests.support.jobs import write_json
from tests.support.real_jobs import run_job

# (architecture, layers, MiB of RAM, ranks, job flags, whether under a bare deepspeed.initialize)
PAIRS: list[tuple[str, int, int, int, dict[str, Any], bool]] = [
    ("llama", 16, 6000, 1, {}, False),
    ("llama", 16, 3000, 1, {}, False),
    ("llama", 16, 2150, 1, {}, True),
    ("qwen2", 14, 4000, 1, {}, True),
    ("qwen2", 14, 2400, 1, {"gradient_checkpointing": True}, False),
    ("gpt2", 12, 3600, 2, {}, False),
    ("gpt2", 12, 1900, 1, {}, False),
    ("opt", 24, 1300, 1, {"lora": 8}, False),
    ("gpt_neox", 12, 5000, 2, {}, True),
    ("gpt_neox", 40, 1200, 1, {"inference": True}, False),
    ("mixtral", 10, 2200, 1, {}, False),
    ("qwen3_moe", 10, 4000, 2, {}, False),
]
# The same, and then MiB of the GPU.
ON_A_GPU: list[tuple[str, int, int, int, dict[str, Any], bool, int]] = [
    ("llama", 48, 14000, 1, {}, False, 3000),
    ("llama", 48, 6000, 1, {}, False, 3000),
    ("qwen2", 32, 6000, 1, {"gradient_checkpointing": True}, False, 1000),
    ("gpt_neox", 40, 4000, 1, {}, True, 1000),
    ("mixtral", 24, 5000, 1, {}, False, 1000),
    ("opt", 60, 3500, 1, {"lora": 8}, False, 1000),
]


def row(
    folder: Path, name: str, layers: int, limit: int, ranks: int, flags: dict[str, Any], plain: bool, gpu: int = 0
) -> str:
    model = write_json(folder / "config.json", {"model_type": name, **(DENSE | MOE)[name], "num_hidden_layers": layers})
    result = init_config(
        model, folder, ranks=ranks, ram=limit * MIB, gpu_memory=gpu * MIB or None, plain=plain, **flags
    )
    words = [*flag_words(job_flags(**flags)), *(["--plain"] if plain else [])]
    prefix = under_run(limit * MIB) if result.requires_run else ()
    real = run_job(folder, write_json(folder / "ds.json", result.config), model, words, ranks, prefix=prefix)
    zero = result.config["zero_optimization"]
    places = [zero.get(block, {}).get("device", "") for block in ("offload_optimizer", "offload_param")]
    size = f"{name}, {result.estimates.parameters / 1e6:.0f}M"
    peaks = [limit, round(result.estimates.peak_ram_bytes / MIB), real.error or round(real.peak / MIB)]
    if gpu and not real.error:
        peaks.append(f"{max(held['gpu_reserved_peak'] for held in real.memory.values()) / MIB:.0f} of {gpu}")
    return f"| {' | '.join(map(str, [size, ' '.join(words), ranks, *places, *peaks]))} |"


def main() -> None:
    on_gpu = bool(job_gpus())
    names = ["Model", "Flags", "Ranks", "Optimizer", "Parameters", "`--ram`, MiB", "Predicted", "Real"]
    names += ["GPU memory"] * on_gpu
    print(f"| {' | '.join(names)} |\n{'|---' * len(names)}|")
    for pair in ON_A_GPU if on_gpu else PAIRS:
        with work_folder(__doc__) as folder:
            print(row(folder, *pair), flush=True)


if __name__ == "__main__":
    main()
