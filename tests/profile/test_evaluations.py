"""Evaluations before and during training are no part of a step, and a job that only evaluates is still inference."""

import json
import re
import sys
from pathlib import Path

import pytest

from nvmebench.change import Change
from nvmebench.host.toolchain import child_environment
from nvmebench.jobs.guard import Guard
from nvmebench.jobs.launcher import Launcher
from nvmebench.observer import SILENT
from nvmebench.search.budget import Budget
from nvmebench.units import GIB, MIB
from tests.support import cli
from tests.support.jobs import needs_memlock, write_json, zero3
from tests.support.pretrained import launch_line, save_llama, trainer_config

pytestmark = [needs_memlock, pytest.mark.slow, pytest.mark.usefixtures("_operator")]
PLAIN = Path(__file__).with_name("jobs") / "plain.py"
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def profile(words):
    done = cli.run("profile", "--json", "--steps=1", "--", *words, env=child_environment(ON_LOOPBACK))
    return json.loads(done.stdout), done.stderr


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"), 64, 1)


@pytest.fixture
def _config():
    """Nothing in it is for training alone."""
    write_json("c.json", trainer_config(3))


@pytest.mark.usefixtures("_config")
def test_a_trainer_that_evaluates_first_and_after_each_step_is_profiled_as_it_trains(model):
    result, output = profile(launch_line(model, "--evaluate-first", "--evaluate-each-step", ranks=2))
    assert "It has evaluated." in output and result["trainable_parameters"] == result["parameters"]
    assert all(result["phases"][name]["seconds"] > 0 for name in ("forward", "backward", "optimizer"))
    # Each of the two ranks evaluates six of the twelve rows.
    assert "6 forward calls between the timed steps" in json.dumps(result["findings"])


@pytest.mark.usefixtures("_config")
def test_a_trainer_without_data_to_train_on_is_stopped_after_its_passes(model):
    result, output = profile(launch_line(model, "--evaluate-first", "--train=without data"))
    assert result["trainable_parameters"] == 0 and "It has evaluated." not in output


@pytest.mark.usefixtures("_config")
def test_a_trainer_that_could_train_and_does_not_runs_to_its_end_only_once(model):
    words = list(map(str, launch_line(model, "--evaluate-first", "--train=no")))
    guard = Guard(words, timeout_seconds=None, unguarded=False, allow_busy=True)
    launcher = Launcher(words, 1, guard, SILENT, child_environment(ON_LOOPBACK))
    first, second = (launcher.launch(Change(), Budget(600, GIB)).watched for _ in range(2))
    assert first.profile.model.inference and first.profile.outputs == second.profile.outputs != ()
    assert "It has evaluated." in first.output and "It has evaluated." not in second.output


def test_the_reads_and_the_time_of_a_plain_jobs_evaluations_are_left_out(drive):
    write_json("c.json", zero3(drive, zero={"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}))
    Path("each_step.py").write_text("""\
engine.eval()
with torch.no_grad():
    engine(inputs)
    time.sleep(2)
    engine(inputs)
engine.train()
""")
    result, output = profile([sys.executable, PLAIN, "c.json"])
    # The forward pass reads each of the three layers of 2 MiB once, and an evaluation does so twice more.
    assert result["phases"]["forward"]["read_bytes"] == 3 * 2 * MIB
    before, last = (float(line.split()[0]) for line in re.findall(r"(?m)^rank0: (.*)", output)[-2:])
    assert last - before > 2 > result["phases"]["other"]["seconds"] + 1
