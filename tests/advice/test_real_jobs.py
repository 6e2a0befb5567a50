"""`check` against Hugging Face jobs that are more than plain fine-tuning. benchmarks.predictions runs many more."""

from pathlib import Path

import pytest

from nvmebench import check_config
from nvmebench.units import MIB
from nvmebench.zero.models.model import flag_words, job_flags
from tests.support.jobs import needs_memlock, write_json, zero3
from tests.support.real_jobs import run_job

SIZES = {"hidden_size": 768, "intermediate_size": 1024, "num_hidden_layers": 3, "num_attention_heads": 8}
LLAMA = {"model_type": "llama", "vocab_size": 4000, "tie_word_embeddings": True, **SIZES}
MIXTRAL = {**LLAMA, "model_type": "mixtral", "num_local_experts": 4}
# Its layers end in a dropout, which changes what a recomputation reads.
OPT = {"model_type": "opt", "vocab_size": 4000, "ffn_dim": 1024, "word_embed_proj_dim": 768, **SIZES}
# (model, job flags, ranks, accumulation)
JOBS = {
    "LoRA": (LLAMA, {"lora": 8}, 1, 2),
    "checkpointed": (LLAMA, {"gradient_checkpointing": True}, 1, 1),
    "LoRA, checkpointed": (OPT, {"lora": 8, "gradient_checkpointing": True}, 1, 1),
    "MoE": (MIXTRAL, {}, 2, 1),
    "inference": (LLAMA, {"inference": True}, 1, 1),
}


def write_job(drive, name, reuse_distance=0, **param):
    shape, flags, ranks, accumulation = JOBS[name]
    optimizer = {"type": "AdamW", "params": {"lr": "auto"}}
    config = zero3(drive, param, zero={"stage3_max_reuse_distance": reuse_distance}, train_micro_batch_size_per_gpu=1)
    config |= {"optimizer": optimizer, "gradient_accumulation_steps": accumulation}
    if flags.get("inference"):
        del config["optimizer"], config["zero_optimization"]["offload_optimizer"]
    write_json("ds.json", config)
    return {"model": write_json("config.json", shape), "ranks": ranks, **flags}


def ranks_ram_bytes(estimates):
    """These jobs are started without a launcher."""
    return estimates.peak_ram_bytes - estimates.ram_parts["the launcher"]


def really(name):
    return run_job(Path.cwd(), "ds.json", "config.json", flag_words(job_flags(**JOBS[name][1])), JOBS[name][2])


@needs_memlock
@pytest.mark.parametrize("name", JOBS)
def test_a_repaired_job_runs_with_the_predicted_bytes_and_ram(drive, name):
    result = check_config("ds.json", fix=True, **write_job(drive, name, buffer_count=1))
    assert result.verdict == "runs"
    real, predicted = really(name), result.estimates
    assert not real.error
    assert predicted.read_bytes_per_step == pytest.approx(real.read, rel=0.1)
    assert predicted.written_bytes_per_step == pytest.approx(real.written, rel=0.1, abs=100_000)
    # The smallest of these jobs are nearly all Python and its libraries, whose size differs from machine to machine.
    assert ranks_ram_bytes(predicted) == pytest.approx(real.peak, rel=0.15, abs=120 * MIB)


@needs_memlock
def test_gradient_checkpointing_crashes_with_buffers_that_a_plain_step_has_enough_of(drive):
    options = write_job(drive, "checkpointed", reuse_distance=8_000_000, buffer_count=4, buffer_size=4000 * 768)
    assert check_config("ds.json", **{**options, "gradient_checkpointing": False}).verdict == "runs"
    assert check_config("ds.json", **options).verdict == "fails"
    assert "Not enough buffers" in really("checkpointed").error


@needs_memlock
def test_buffers_that_would_do_for_the_steps_can_be_too_few_to_build_the_model(drive):
    result = check_config("ds.json", **write_job(drive, "inference", buffer_count=3, buffer_size=4000 * 768))
    assert result.verdict == "unknown" and "from_config takes 4 at start-up" in repr(result)
    assert "Not enough buffers 3 for swapping 4" in really("inference").error


@needs_memlock
@pytest.mark.parametrize(
    ("stage", "device", "ranks", "flags"),
    [(2, "cpu", 2, {}), (2, "cpu", 1, {"lora": 64}), (3, "cpu", 1, {"lora": 64}), (3, "nvme", 1, {})],
)
def test_the_ram_and_the_checkpoint_of_each_stage_are_the_predicted_size(drive, stage, device, ranks, flags):
    zero = {"stage": stage, "offload_optimizer": {"device": device, "nvme_path": str(drive)}}
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "optimizer": {"type": "AdamW"}}
    files = write_json("ds.json", {**config, "zero_optimization": zero}), write_json("config.json", LLAMA)
    predicted = check_config(files[0], model=files[1], ranks=ranks, **flags).estimates
    real = run_job(Path.cwd(), *files, ["--plain", "--save", *flag_words(job_flags(**flags))], ranks)
    assert not real.error
    saved_bytes = sum(file.stat().st_size for file in Path("out").rglob("*") if file.is_file())
    assert predicted.checkpoint_bytes == pytest.approx(saved_bytes, rel=0.03)
    assert ranks_ram_bytes(predicted) == pytest.approx(real.peak, rel=0.15, abs=120 * MIB)
