"""`optimize` around real jobs."""

import json
import os
import sys
from pathlib import Path

import pytest

from nvmebench import check_config
from nvmebench.change import Change
from nvmebench.commands.optimize.stand_in import make_stand_in
from nvmebench.host.gpu import visible_gpus
from nvmebench.host.toolchain import child_environment
from nvmebench.jobs.guard import Guard
from nvmebench.jobs.launcher import Launcher
from nvmebench.jobs.samples import losses_agree
from nvmebench.observer import SILENT
from nvmebench.search.budget import Budget, BudgetSpent
from nvmebench.search.samples import Request
from nvmebench.units import GIB, MIB
from nvmebench.zero.job import Job
from nvmebench.zero.models.reading import read_model
from tests.support import cli
from tests.support.jobs import needs_memlock, train, write_json, zero3
from tests.support.real_jobs import SCRIPT, launcher_variables

pytestmark = needs_memlock
PLAIN = Path(__file__).parents[1] / "profile/jobs/plain.py"


def one_step_of(words, env):
    return Launcher(words, 1, Guard(words, timeout_seconds=None, unguarded=False, allow_busy=True), SILENT, env)


def test_a_config_that_does_not_start_is_repaired_tuned_across_an_interruption_and_then_trains(drive):
    config = write_json("c.json", zero3(drive, {"buffer_size": 1000}, zero={"sub_group_size": 10**9}))
    text, job = config.read_text(), ("--", sys.executable, PLAIN, "c.json", "--layers", 6, "--token=not-for-the-run")
    process = cli.start("optimize", "--out", "run", "--allow-busy", *job, env=child_environment())
    cli.wait_for_samples(Path("run"), 2)
    assert "nvmebench optimize --resume run -- COMMAND" in cli.interrupt(process).stderr
    taken = cli.samples_in(Path("run"))
    assert "Give it again" in cli.run("optimize", "--resume", "run", expect=2).stderr

    config.write_text(text.replace("0.001", "0.002"))
    assert "c.json is not the one" in cli.run("optimize", "--resume", "run", *job, expect=2).stderr
    config.write_text(text)
    assert (
        "launch line is not the one" in cli.run("optimize", "--resume", "run", *job[:-1], "--token=b", expect=2).stderr
    )

    best = cli.run_json("optimize", "--resume", "run", "--allow-busy", *job, env=child_environment())
    assert cli.samples_in(Path("run"))[:2] == taken[:2] and best["launches"] <= 16
    assert best["changes"] and best["losses_agree"]  # The repairs are advised, whichever config was faster.
    assert best["gain"]["ratio"] == pytest.approx(cli.gain_of(cli.samples_in(Path("run")), "confirm"))
    assert (best["before"]["written_bytes_per_step"], best["after"]["written_bytes_per_step"]) == (
        pytest.approx(18 * 6 * MIB, rel=0.02),
        0,
    )
    assert config.read_text() == text and os.listdir(drive) == []
    assert not any("not-for-the-run" in file.read_text() for file in Path("run").iterdir())
    cli.run("apply", "run", config, "--fresh")
    losses = train(config)["losses"]
    assert losses[-1] < losses[0]


def test_without_a_script_it_tunes_the_architecture(drive):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 2, "vocab_size": 2000}
    write_json("config.json", {"model_type": "llama", "num_attention_heads": 4, **sizes})
    config = zero3(drive, zero={"stage3_prefetch_bucket_size": "auto"}, train_micro_batch_size_per_gpu="auto")
    flags = ("--model", "config.json", "--inference", "--allow-busy")
    best = cli.run_json("optimize", write_json("c.json", config), *flags)
    assert best["before"]["read_bytes_per_step"] == pytest.approx(2 * 512 * (6 * 2048 + 2 * 2000), rel=0.02)
    assert (best["after"]["read_bytes_per_step"], best["losses_agree"], best["trains"]) == (0, True, False)
    assert "stand-in" in {finding["code"] for finding in best["findings"]}


def test_a_launch_is_stopped_at_its_limits_and_says_if_it_loads_a_checkpoint(drive):
    write_json("c.json", zero3(drive))
    command, plenty = one_step_of([sys.executable, str(PLAIN), "c.json"], child_environment()), Budget(600, GIB)
    greedy = Change({"zero_optimization.offload_param.buffer_size": 5 * 10**7})
    stopped = command.sample(Request("launch", "greedy", "step"), command.launch(greedy, plenty, ram_bytes=600 * MIB))
    assert stopped.ruled_out and "more than 600 MiB" in stopped.error and not stopped.series.losses
    with pytest.raises(BudgetSpent, match="--time-budget"):
        command.launch(Change(), Budget(0.5, GIB))
    Path("each_step.py").write_text("step == 1 and engine.load_checkpoint('broken')")
    Path("broken").mkdir()
    Path("broken/latest").write_text("global_step1")
    assert command.launch(Change(), plenty).watched.loads_checkpoint
    assert os.listdir(drive) == []


def test_outputs_from_overwritten_parameters_differ_and_check_fails_that_config(drive):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 3, "vocab_size": 2000}
    model = write_json("config.json", {"model_type": "llama", "num_attention_heads": 4, **sizes})
    config = zero3(drive, {"buffer_count": 12}, train_micro_batch_size_per_gpu=1)
    del config["optimizer"], config["zero_optimization"]["offload_optimizer"]
    variables = {name: str(value) for name, value in {**launcher_variables(1), "RANK": 0, "LOCAL_RANK": 0}.items()}
    words = [sys.executable, str(SCRIPT), str(write_json("c.json", config)), str(model), "--inference", "--steps", "9"]
    command = one_step_of(words, child_environment(variables))
    persistent = {"zero_optimization.stage3_param_persistence_threshold": 10**7}
    own, in_ram, overwritten = (
        [command.sample(Request("launch", "any", "step"), command.launch(tuning, Budget(600, GIB)))]
        for tuning in (
            Change(),
            Change({"zero_optimization.offload_param.device": "cpu"}, {"OMP_NUM_THREADS": "1"}),
            Change(persistent),
        )
    )
    assert losses_agree(own, in_ram) is True
    if visible_gpus():
        return
    assert losses_agree(own, overwritten) is False
    faulty = Job(config, None).changed(persistent).config
    for given, ranks, is_wrong in ((config, 1, False), (faulty, 1, True), (faulty, 2, False)):
        checked = check_config(given, model=model, ranks=ranks, inference=True)
        assert ("persistent-overwritten" in {finding.code for finding in checked.findings}) == is_wrong
        assert checked.verdict == "fails" or not is_wrong


def test_a_model_is_cut_down_only_if_the_machine_cannot_run_it(tmp_path):
    config = zero3(tmp_path, {"buffer_size": 2 * 10**8}, zero={"sub_group_size": 10**8})
    job = Job(config, None, model=read_model("1B"))
    whole, share = make_stand_in(job, 1000 * GIB, 1000 * GIB, is_for_here=True)
    if whole.layers:
        pytest.skip("the drive has no room for 1B parameters")
    assert (share, whole.shapes) == (1, job.model.shapes)
    cut, share = make_stand_in(job, 1000 * GIB, 8 * GIB, is_for_here=True)
    assert 0.25 < share <= 8 * GIB / (18 * job.model.parameters) and cut.layers[0] < cut.layers[1]
    assert json.dumps(cut.shapes).count(f".{cut.layers[0]}.") == 0
