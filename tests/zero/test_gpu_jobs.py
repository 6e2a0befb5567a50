"""The estimates against jobs that were recorded on a real GPU."""

import json
from pathlib import Path

import pytest

from nvmebench.units import GIB
from nvmebench.zero.estimate import Estimate, Machine
from nvmebench.zero.job import Job
from nvmebench.zero.models.model import job_flags
from nvmebench.zero.models.reading import read_models
from tests.support.jobs import write_json

_LINES = (Path(__file__).parents[1] / "fixtures/gpu_jobs/jobs.jsonl").read_text().splitlines()
# Only stage 3 has estimates.
RECORDS = {job["name"]: job for job in map(json.loads, _LINES) if job["config"]["zero_optimization"]["stage"] == 3}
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
    assert estimate.peak_ram_bytes == pytest.approx(real["peak"], rel=0.04)
    moved = estimate.read_bytes_per_step, estimate.written_bytes_per_step
    assert moved == pytest.approx((real["read"], real["written"]), rel=0.1)


def test_deepspeed_alone_holds_its_gradients_twice_while_it_pins_them(jobs):
    """The 1.1B model has 2 GiB of them and a little more, which torch pins as 4 GiB. Nothing else comes near that."""
    stock = jobs["no offload, 1.1B"].changed({"zero_optimization.sub_group_size": 10**7})

    def peak_bytes(pins):
        block = {"device": "nvme", "nvme_path": "swap", "pin_memory": pins}
        return Estimate(stock.changed({"zero_optimization.offload_optimizer": block}), NODE).peak_ram_bytes

    # Unpinned, the peak comes in the first step, with two fp32 moments of the embedding's 32000 × 2048 weights.
    assert peak_bytes(True) - peak_bytes(False) == pytest.approx(4 * GIB - 8 * 32000 * 2048, rel=0.05)
