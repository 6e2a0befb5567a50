"""`optimize` for jobs that offload to RAM: stages, threads, cores, and the frameworks' copies of a config."""

import json
import os
import sys
from pathlib import Path

import pytest

from nvmebench.change import Change
from nvmebench.host.limits import usable_cores
from nvmebench.host.toolchain import child_environment
from nvmebench.jobs.guard import Guard
from nvmebench.jobs.launcher import Launcher
from nvmebench.jobs.samples import losses_agree
from nvmebench.observer import SILENT
from nvmebench.search.budget import Budget
from nvmebench.search.samples import Request
from nvmebench.units import GIB
from tests.support import cli
from tests.support.jobs import free_port, torchrun, write_json
from tests.support.pretrained import SCRIPT, launch_line, save_llama, trainer_config

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("_operator")]
ZERO, IN_RAM = "zero_optimization", {"device": "cpu"}
# A launch keeps only the end of the job's output.
QUIET = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONWARNINGS": "ignore"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"), 64, 1)


def test_trainer_and_accelerate_act_on_a_trials_values_and_it_is_still_the_same_job(model):
    write_json("c.json", trainer_config(2))
    words = list(map(str, launch_line(model)))
    guard = Guard(words, timeout_seconds=None, unguarded=False, allow_busy=True)
    launcher = Launcher(words, 1, guard, SILENT, child_environment(QUIET), stage=2)
    changes = {f"{ZERO}.stage": 3, f"{ZERO}.offload_optimizer.device": "cpu", f"{ZERO}.reduce_bucket_size": 1000}
    own, changed = (launcher.launch(Change(each), Budget(600, GIB)) for each in ({}, changes))
    assert "as it was loaded: False" in own.watched.output and "Optimizer: AdamW" in own.watched.output
    assert "as it was loaded: True" in changed.watched.output
    assert "Optimizer: DeepSpeedCPUAdam" in changed.watched.output
    assert changed.watched.profile.config[ZERO] == {"stage": 3, "offload_optimizer": IN_RAM, "reduce_bucket_size": 1000}
    assert changed.watched.config == own.watched.config and own.watched.config[ZERO]["reduce_bucket_size"] == 64**2
    assert losses_agree(*([launcher.sample(Request("launch", "any", "step"), each)] for each in (own, changed)))


def test_at_stage_2_it_lowers_the_threads_that_the_deepspeed_launcher_leaves_to_each_rank(model):
    if usable_cores() < 2:
        pytest.skip("needs two cores")
    write_json("c.json", trainer_config(2, offload_optimizer=IN_RAM))
    job = ("deepspeed", "--num_accelerators=2", f"--master_port={free_port()}", SCRIPT, model)
    env = child_environment({**QUIET, "OMP_NUM_THREADS": str(usable_cores())})
    process = cli.start("optimize", "--out=run", "--steps=1", "--keep-layout", "--", *job, env=env)
    cli.wait_for_samples(Path("run"), 2)
    cli.interrupt(process)
    own, tried = cli.samples_in(Path("run"))[:2]
    change = json.loads(tried["notes"]["tuning"])
    assert not tried["error"] and change["env"]["OMP_NUM_THREADS"] == str(usable_cores() // 2)
    assert set(change["changes"]) <= {f"{ZERO}.reduce_bucket_size"}
    assert tried["series"]["losses"] == pytest.approx(own["series"]["losses"], rel=0.01)
    best = json.loads(Path("run/best.json").read_text())
    assert best["stage"] == 2 and all(best["reasons"].values())


@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed"])
def test_run_gives_each_rank_cores_of_its_own_and_its_children_keep_them(tmp_path, launcher):
    if usable_cores() < 2:
        pytest.skip("needs two cores")
    script = tmp_path / "cpus.py"
    child = "import os; open('rank' + os.environ['RANK'], 'w').write(str(sorted(os.sched_getaffinity(0))))"
    script.write_text(f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}], check=True)")
    best = {
        "schema": 1,
        "verdict": "improved",
        "aio": {"queue_depth": 8},
        "changes": {},
        "env": {"NVMEBENCH_BIND_RANKS": "1"},
    }
    words = {
        "torchrun": [sys.executable, *torchrun(2)],
        "deepspeed": ["deepspeed", "--num_accelerators=2", f"--master_port={free_port()}"],
    }
    cli.run("run", "--best", write_json("best.json", best), "--", *words[launcher], script, env=child_environment())
    first, second = (set(json.loads((tmp_path / f"rank{rank}").read_text())) for rank in (0, 1))
    assert not first & second and len(first) == len(second) >= len(os.sched_getaffinity(0)) // 3


def test_a_job_is_not_moved_to_stage_3_where_its_script_might_save_empty_tensors(model, drive):
    write_json("c.json", trainer_config(2, offload_optimizer=IN_RAM))
    words = ("optimize", "--out=run", "--steps=1", "--ram=300M", "--nvme-path", drive, "--", *launch_line(model))
    done = cli.run(*words, env=child_environment(QUIET), expect=1)
    assert "set zero_optimization.stage to 3" in done.stderr and "empty tensors" in " ".join(done.stderr.split())
    assert len(cli.samples_in(Path("run"))) == 1
