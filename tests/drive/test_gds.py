"""GDS against a strict stand-in."""

import json
from functools import partial
from pathlib import Path

import pytest
from packaging.version import Version

from nvmebench.drive.gds_mode import mode_of_process
from nvmebench.host.gpu import KernelPath
from nvmebench.zero.aio import target_version
from tests.support import cli
from tests.support.cli import GENTLE, TINY, samples_in
from tests.support.gpus import standin_environment
from tests.support.jobs import write_json, zero3

RUN = Path("run")
SMALL = ["--block-size", "96K,1M,2M", "--queue-depth", "8", "--parallelism", "1", "--io-size", "4M", *GENTLE]
SMALL += ["--write-budget", "500M"]


@pytest.fixture
def gpu(tmp_path):
    return partial(standin_environment, tmp_path)


@pytest.fixture
def in_memory(mount):
    """With no disk involved, the stand-in's delay on the bounce path decides which path is faster."""
    return mount("256M")


def test_without_a_gpu_or_cufile_it_exits_1_before_any_io(drive, tmp_path):
    message = cli.run("sweep", drive, "--engine", "gds", expect=1, env={"CUDA_HOME": str(tmp_path)}).stderr
    assert "No NVIDIA GPU" in message
    assert "libcufile.so" in message
    assert list(Path().rglob("*")) == [Path("drive")]


def test_direct_gds_that_wins_over_pairs_of_processes_is_chosen(in_memory, gpu):
    best = cli.run_json(
        "sweep", in_memory, "--engine", "gds", "--single-submit", "true,false", "--out", RUN, *SMALL, env=gpu()
    )
    assert (best["verdict"], best["aio"]["use_gds"], best["gds"]["mode"]) == ("improved", True, "direct")
    assert best["pairs"] >= 5
    requests = [sample["request"] for sample in samples_in(RUN)]
    assert any(r["stage"] == "race" and not r["key"].endswith("-gds") for r in requests)
    assert all(r["process"] for r in requests if r["stage"] in ("paths", "confirm"))
    opened = [json.loads(line) for line in Path("record").read_text().splitlines()]
    assert len({entry["pid"] for entry in opened}) == len({r["process"] for r in requests if r["key"].endswith("-gds")})
    assert all(Path(entry["cwd"]).parent == in_memory and entry["switches"] == [False, True] for entry in opened)
    assert "cuFile takes block sizes" in (RUN / "plan.json").read_text()
    assert list(in_memory.iterdir()) == []

    config = write_json("c.json", zero3(in_memory, optimizer=None, aio={"use_gds": False}))
    said = cli.run("apply", RUN, config).stderr
    assert "30.5 MiB of each GPU's memory" in said and "is for plain reads and writes" in said
    assert json.loads(config.read_text())["aio"]["use_gds"] is True


def test_a_fallback_is_never_called_gds_however_fast(in_memory, gpu):
    env = gpu("fallback") | {"LEAKED_DESCRIPTORS": "1100"}  # A worker's own children then get high numbers.
    best = cli.run_json("sweep", in_memory, "--engine", "gds", *SMALL, env=env)
    assert best["gds"]["gain"]["low"] > 1
    assert (best["aio"]["use_gds"], best["gds"]["mode"]) == (False, "compatibility mode")


def test_a_failure_of_cufile_is_told_by_the_first_error_in_its_log(in_memory, gpu):
    best = cli.run_json("sweep", in_memory, "--engine", "gds", *SMALL, "--block-size", "1M", env=gpu("container"))
    (said,) = [finding["seen"] for finding in best["findings"] if finding["code"] == "setting-failed"]
    assert "udev property not found: ID_FS_USAGE vda" in said and "mount /run/udev" in said
    assert best["aio"]["use_gds"] is False


def test_a_recheck_does_not_fork_a_worker_in_which_deepspeed_has_started_cuda(in_memory, gpu):
    env = gpu()
    cli.run("sweep", in_memory, "--out", "swept", *TINY, env=env)
    cli.run("recheck", "swept", "--out", RUN, "--tolerance", 99, env=env)
    samples = [sample for sample in samples_in(RUN) if sample["request"]["stage"] == "recheck"]
    assert len(samples) >= 12 and not any(sample["error"] for sample in samples)


@pytest.mark.parametrize(
    ("log", "is_direct", "mode"),
    [
        ("NOTICE  cufio-drv:693 running in compatible mode", None, "compatibility mode"),
        ("NOTICE  cufio:293 cuFileHandleRegister GDS not supported or disabled by config, using cuFile posix "
         "read/write with compat mode enabled", True, "compatibility mode"),
        ("DEBUG  cufio_core:1 cuFile IO mode: POSIX", True, "compatibility mode"),
        ("INFO  cufio_core:1 cuFile using posix I/O due to no bar1 memory.", True, "compatibility mode"),
        ("INFO  cufio-drv:1 nvidia_fs not loaded, operating on compatible mode.", False, "compatibility mode"),
        ("INFO  cufio-drv:1 cuFile using (NVME P2PDMA) and compatible mode", True, "direct"),
        ("", None, "direct"),
        ("", False, "unknown"),
    ],
)  # fmt: skip
def test_the_mode_follows_the_evidence(log, is_direct, mode):
    assert mode_of_process(False, log, KernelPath(is_direct, "evidence"))[0] == mode


PASSES = """
import json
from dataclasses import replace
from nvmebench.drive.child.engine import make_engine
from nvmebench.drive.messages import AioOptions
from nvmebench.aio_setting import DEFAULTS
from nvmebench.drive.workers.child import cuda
from nvmebench.workload import Traffic, Workload, generic_workload

parts = Traffic("parameters", 2, 1), Traffic("states", 0, 3, per_wait=3, overlapped=True), Traffic("gradients", 1, 1)
job, gds, found, waits = Workload("job", parts), replace(DEFAULTS, use_gds=True), {}, []
cuda.synchronize = lambda: waits.append(1)
cases = {"job": (job, True), "released": (job, False), "write": (generic_workload("write"), True)}
for name, (workload, job_paths) in cases.items():
    options = AioOptions(workload=workload, pool_slots=1000, gds=True, job_paths=job_paths)
    bounce, direct = make_engine(options, 0, DEFAULTS), make_engine(options, 0, gds)
    bounce.create_files(1 << 20, 1, DEFAULTS)
    direct.adopt_files(1 << 20, 1, bounce.seals)
    cuda.moved.clear()
    found[name] = {}
    for engine, setting in ((direct, gds), (bounce, DEFAULTS)):
        for op in ("read", "write", "read"):
            engine.arm(setting, op)
            waits.clear()
            engine.run()
            found[name][f"{op} copies"] = len(waits)
            engine.verify(read_follows=op == "write" and name == "job")
    found[name]["gds_handle"] = sorted(set(cuda.moved))
print(json.dumps({**found, "pinned by CUDA": bool(cuda.pinned)}))
"""


@pytest.mark.any_deepspeed
def test_each_part_of_a_job_takes_the_path_that_it_takes_in_the_job(drive, gpu, monkeypatch):
    for name, value in gpu().items():
        monkeypatch.setenv(name, value)
    done = cli.python("-c", PASSES, cwd=drive)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["job"] == {
        "gds_handle": [["parameters", "read", "cuFile"], ["parameters", "write", "libaio, one thread"]],
        "read copies": 1,
        "write copies": 0,
    }
    assert {(part, way) for part, _, way in found["released"]["gds_handle"]} == {
        (part, "cuFile") for part in ("parameters", "states", "gradients")
    }
    assert found["write"]["gds_handle"] == [["tensor", "read", "cuFile"], ["tensor", "write", "cuFile"]]
    assert found["pinned by CUDA"] == (target_version() < Version("0.19.4"))


@pytest.mark.any_deepspeed
def test_what_cannot_help_a_gpu_job_is_not_tried(drive, gpu):
    env, is_old = gpu(), target_version() < Version("0.19.4")
    refusal = cli.run("sweep", drive, "--engine", "gds", "--workload", "optimizer", "--dry-run", env=env, expect=2)
    assert "Only parameters swap through GDS" in refusal.stderr
    assert ("swap buffers come from CUDA" in cli.run("sweep", drive, "--dry-run", env=env).stdout) == is_old
    best = {"schema": 1, "verdict": "no-gain", "aio": {"queue_depth": 8}, "env": {"GLIBC_TUNABLES": "x"}}
    applied = cli.run("apply", write_json("best.json", best), write_json("c.json", zero3(drive)), env=env)
    assert ("run --best best.json" in applied.stderr, "not advised" in applied.stderr) == (not is_old, is_old)


def test_the_bounce_path_times_the_copy_and_the_synchronisation(drive, gpu):
    cli.run("sweep", drive, "--device", "cuda", "--out", RUN, *TINY, env=gpu())
    confirmed = [sample for sample in samples_in(RUN) if sample["request"]["stage"] == "confirm"]
    assert min(sample["seconds"] / sample["request"]["repeats"] for sample in confirmed) >= 0.02


def test_an_occupied_gpu_is_refused_and_each_rank_needs_its_own(mount, gpu):
    point, env = mount("64M"), gpu(used_mib=30720)
    assert "GPU 0 has 30 GiB in use" in cli.run("sweep", point, "--device", "cuda", env=env, expect=1).stderr
    assert "only 1 are visible" in cli.run("sweep", point, "--device", "cuda", "--ranks", 2, env=env, expect=2).stderr
