"""The estimates against jobs that were recorded on a real GPU."""

import json
from pathlib import Path

import pytest
from packaging.version import Version

from nvmebench.units import GIB
from nvmebench.zero.estimate import Estimate, Machine
from nvmebench.zero.job import Job
from nvmebench.zero.memory import activation_bytes
from nvmebench.zero.models.model import job_flags
from nvmebench.zero.models.reading import read_models
from tests.support.jobs import write_json

_LINES = (Path(__file__).parents[1] / "fixtures/gpu_jobs/jobs.jsonl").read_text().splitlines()
RECORDS = {job["name"]: job for job in map(json.loads, _LINES)}
NODE = Machine(ram_bytes=125 * GIB, on_gpu=True)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    wanted = [
        (
            str(write_json(tmp_path_factory.mktemp("model") / "config.json", record["model"])),
            job_flags(**record["flags"]),
        )
        for record in RECORDS.values()
    ]
    models = dict(zip(RECORDS, read_models(wanted), strict=True))
    return {name: Job(record["config"], None, model=models[name]) for name, record in RECORDS.items()}


@pytest.mark.parametrize("name", RECORDS)
def test_peak_ram_and_traffic_are_those_of_the_real_job(jobs, name):
    estimate, real = Estimate(jobs[name], NODE), RECORDS[name]
    end = real["memory"]["at the end"]
    without_launcher = estimate.peak_ram_bytes - estimate.ram_parts["the launcher"]
    assert without_launcher == pytest.approx(end["peak"] - end["mapped"], rel=0.04)
    moved = estimate.read_bytes_per_step, estimate.written_bytes_per_step
    assert moved == pytest.approx((real["read"], real["written"]), rel=0.1)


@pytest.mark.parametrize("name", RECORDS)
def test_gpu_memory_is_that_of_the_real_job(jobs, name):
    job, real = jobs[name], RECORDS[name]
    start, end = real["memory"]["after start-up"], real["memory"]["at the end"]
    estimate = Estimate(job, NODE)
    assert estimate.gpu_bytes - estimate.memory.gpu_parts["temporary copies"] == pytest.approx(end["gpu"], rel=0.06)
    # At stage 3, start-up takes a second copy of the parameters only where there is room for it.
    peak_bytes = end["gpu_peak"] if job.stage == 3 else max(start["gpu_peak"], end["gpu_peak"])
    predicted_bytes = estimate.gpu_bytes + activation_bytes(job, real["tokens"])
    # A tied embedding's gradient comes last, when the other parameters are no longer gathered.
    most = 1.45 if real["model"].get("tie_word_embeddings") else 1.12
    assert 0.92 <= predicted_bytes / peak_bytes <= most


@pytest.mark.parametrize(
    ("sizes", "buffers", "ram_gib", "gpu_gib", "gpu_peak_gib"),
    [((5120, 20480, 40, 128), 64, 391, 23.4, 31.3), ((8192, 28672, 64, 80), 50, 363, 32.9, 42.8)],
)
def test_published_jobs_on_four_h100s(tmp_path, sizes, buffers, ram_gib, gpu_gib, gpu_peak_gib):
    """The figures are from the logs of Maurya et al., MLP-Offload, which are read between the phases of a step.

    Their DeepSpeed pins each swap buffer through CUDA. Its pipelined swapper keeps no moments in RAM, and so takes
    what today's takes without pipelining.
    """
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
    shape = {
        "model_type": "phi3",
        "vocab_size": 50304,
        "num_key_value_heads": 4,
        **dict(zip(names, sizes, strict=True)),
    }
    (model,) = read_models([(str(write_json(tmp_path / "config.json", shape)), job_flags(gradient_checkpointing=True))])
    optimizer = {"device": "nvme", "nvme_path": "swap", "pin_memory": True, "buffer_count": buffers}
    config = {
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3, "sub_group_size": 10**8, "offload_optimizer": optimizer},
        "aio": {"block_size": 2 << 20, "thread_count": 4},
    }
    estimate = Estimate(Job(config, Version("0.13.3"), model=model, ranks=4), NODE)
    assert estimate.peak_ram_bytes - estimate.copies_bytes == pytest.approx(ram_gib * GIB, rel=0.15)
    assert estimate.gpu_bytes - estimate.memory.gpu_parts["temporary copies"] == pytest.approx(gpu_gib * GIB, rel=0.15)
    assert estimate.gpu_bytes + estimate.activation_bytes == pytest.approx(gpu_peak_gib * GIB, rel=0.15)


def test_deepspeed_alone_holds_its_gradients_twice_while_it_pins_them(jobs):
    """The 1.1B model has 2 GiB of them and a little more, which torch pins as 4 GiB. Nothing else comes near that."""
    stock = jobs["no offload, 1.1B"].changed({"zero_optimization.sub_group_size": 10**7})

    def peak_bytes(pins):
        block = {"device": "nvme", "nvme_path": "swap", "pin_memory": pins}
        return Estimate(stock.changed({"zero_optimization.offload_optimizer": block}), NODE).peak_ram_bytes

    # Unpinned, the peak comes in the first step, with two fp32 moments of the embedding's 32000 × 2048 weights.
    assert peak_bytes(True) - peak_bytes(False) == pytest.approx(4 * GIB - 8 * 32000 * 2048, rel=0.05)
