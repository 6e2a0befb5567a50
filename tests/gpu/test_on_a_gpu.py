"""One small run of each command on a real GPU. With --without-gpu, as much as the CPU and the stand-in allow."""

import os
import sys
from pathlib import Path

import pytest

from nvmebench.host.gpu import cufile_library
from nvmebench.host.toolchain import child_environment, installed_version
from tests.support import cli
from tests.support.gpus import standin_environment
from tests.support.jobs import needs_memlock, write_json, write_model, zero3

pytestmark = pytest.mark.gpu
JOB = (sys.executable, Path(__file__).parents[1] / "profile/jobs/plain.py")


@pytest.fixture
def on_gpu(request):
    return not request.config.getoption("--without-gpu")


@pytest.fixture
def run(request, tmp_path):
    """Runs a command, and keeps its run in GPU_RUNS if that is set."""
    folder = Path(os.environ.get("GPU_RUNS", tmp_path), request.node.name.removeprefix("test_"))

    def start(command, *arguments, **options):
        best = cli.run_json(command, "--out", folder, *arguments, **options)
        samples = cli.samples_in(folder)
        assert [sample["error"] for sample in samples if sample["error"] and not sample["ruled_out"]] == []
        return best, samples

    return start


@pytest.fixture
def env(on_gpu, tmp_path):
    return {} if on_gpu else standin_environment(tmp_path)


def test_sweep(run, drive, env):
    best, _ = run("sweep", drive, "--device", "cuda", "--ranks", 1, "--preset", "quick", "--allow-busy", env=env)
    assert (best["workload"]["device"], best["pairs"] >= 5) == ("cuda", True)


def test_recheck(run, drive):
    """Neither needs the GPU, but some releases of DeepSpeed start CUDA wherever they see one."""
    cli.run("sweep", drive, "--out", "swept", *cli.TINY)
    _, samples = run("recheck", "swept", "--tolerance", 90)
    assert len({sample["request"]["process"] for sample in samples}) >= 6


def test_checkpoint(run, drive, on_gpu):
    _, samples = run("checkpoint", drive, "--ranks", 1, "--size", "24M", "--allow-busy")
    keys = {sample["request"]["key"] for sample in samples}
    has_fast_writer = on_gpu or installed_version("deepspeed").release >= (0, 20, 4)
    assert ("fsdp2-async-t1-rank" in keys, "ddp-fast-writer" in keys) == (True, has_fast_writer)


@needs_memlock
def test_profile(run, drive, on_gpu):
    result, _ = run("profile", "--", *JOB, write_json("c.json", zero3(drive)), env=child_environment())
    assert (result["written_bytes_per_step"] > 0, bool(result["peak_gpu_bytes"])) == (True, on_gpu)


@needs_memlock
def test_verify(run, drive, on_gpu):
    result, _ = run(
        "verify", write_json("c.json", zero3(drive)), "--size", "4M", "--steps", 1, "--pairs", 2, "--allow-busy"
    )
    assert (result["device"], result["losses_agree"]) == ("gpu" if on_gpu else "cpu", True)


@needs_memlock
def test_optimize(run, drive):
    words = (*JOB, write_json("c.json", zero3(drive)))
    best, _ = run("optimize", "--time-budget", "150s", "--allow-busy", "--", *words, env=child_environment())
    assert best["losses_agree"] is not False and best["before"]["step_seconds"] > 0


@needs_memlock
def test_run(drive):
    """The job exits with 1 unless it resumes and exports with every bit right."""
    devices = '{"offload_optimizer": "nvme", "offload_param": "nvme"}'
    job = (sys.executable, "-c", "from _nvmebench_runtime.tiny_job import main; main()", drive, devices)
    assert "with nvmebench's repairs" in cli.run("run", "--", *job, env=child_environment()).stderr


def test_gds_sweep(run, drive, env, on_gpu):
    if on_gpu and not cufile_library():
        pytest.skip("no cuFile")
    if on_gpu and not Path("/run/udev/data").is_dir():
        pytest.skip("cuFile needs /run/udev, which a container has only if it is mounted there")
    job = ("--config", write_json("c.json", zero3(drive)), "--model", write_model("model.safetensors"))
    grid = ("--block-size", "1M", "--queue-depth", 8, "--parallelism", 2, "--io-size", "32M", "--ranks", 1)
    grid += ("--write-budget", "4G")
    best, samples = run("sweep", drive, "--engine", "gds", *job, *grid, *cli.GENTLE, env=env)
    assert best["gds"]["like_a_job"] and "paths" in {sample["request"]["stage"] for sample in samples}
    assert best["gds"]["mode"] == "direct" or not best["aio"]["use_gds"]
