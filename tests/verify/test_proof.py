import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import nvmebench
from nvmebench.commands.verify.proof_job import control_config, proof_config, proof_model
from nvmebench.host.gpu import visible_gpus
from nvmebench.host.toolchain import OLDEST_DEEPSPEED
from nvmebench.zero.aio import target_version
from nvmebench.zero.checkpoints import checkpoint_findings
from nvmebench.zero.job import Job
from nvmebench.zero.keys import OPTIMIZER, PARAM
from nvmebench.zero.models.model import JobFlags
from tests.support import cli
from tests.support.jobs import free_port, needs_memlock, write_json, zero3
from tests.support.released import conclude_stored

PIPELINED = {"pipeline_read": True, "pipeline_write": True}
SCHEDULE = {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto", "warmup_max_lr": "auto"}}
RIGHT = {"correct": True, "wrong_tensors": 0, "error": None}


def assert_check_warns_of_what_was_found(config, result, export_code, export_words):
    (warning,) = checkpoint_findings(Job(config, target_version()))
    errors = [finding for finding in result["findings"] if finding["severity"] == "error"]
    assert [finding["code"] for finding in errors] == [warning.code, export_code] and export_words in warning.seen
    assert all("`nvmebench run -- COMMAND`" in finding["fix"] for finding in errors)
    assert result["checkpoint"]["run"] == dict.fromkeys(("load_checkpoint", "zero_to_fp32", "save_16bit_model"), RIGHT)


@needs_memlock
def test_it_shows_the_lost_state_against_a_control_and_goes_on_after_an_interruption(drive):
    live = drive / "zero_stage_3/optimizer/rank0/0_0.tensor.swp"
    live.parent.mkdir(parents=True)
    live.write_text("a running job's")
    config = zero3(drive, param={"max_in_cpu": None}, scheduler=SCHEDULE)
    process = cli.start("verify", write_json("c.json", config), "--checkpoint", "--lora=8", "--out=run", "--allow-busy")
    cli.wait_until(lambda: cli.samples_in(Path("run")) or process.poll() is not None, 1200)
    assert "nvmebench verify --checkpoint --resume run" in cli.interrupt(process).stderr
    assert conclude_stored("run").best.checkpoint.resume_exact is None  # Nothing is blamed before the control has run.

    result = cli.run_json("verify", "--checkpoint", "--resume", "run", "--allow-busy", expect=1)
    proof = result["checkpoint"]
    assert (result["verdict"], proof["resume_exact"], proof["export_correct"]) == ("failed", False, False)
    assert proof["control"] == {"load_checkpoint": RIGHT, "zero_to_fp32": RIGHT}
    assert all(proof["config"][way] == RIGHT for way in ("restore_nvme_optimizer", "nvme_fp32_state_dict"))
    assert (proof["sub_groups"], proof["swapped_sub_groups"]) == (7, 6)
    assert proof["losses"] == cli.samples_in(Path("run"))[1]["series"]["losses"] != proof["resumed_losses"]
    assert "does not resume exactly" in Path(result["report"]).read_text()
    assert live.read_text() == "a running job's"
    assert os.listdir(drive) == ["zero_stage_3"]
    assert_check_warns_of_what_was_found(config, result, "checkpoint-export-fails", "zero_to_fp32 fails")

    # The same samples, had the config required `run`, and had the control failed too.
    conclusion = conclude_stored("run")
    marked = replace(conclusion.run.plan, requires_run=True)
    best = replace(conclusion.run, plan=marked).conclude().best
    assert (best.verdict, best.requires_run, best.checkpoint.config["load_checkpoint"].correct) == (
        "passed",
        True,
        False,
    )
    of_config, of_control, _ = conclusion.run.samples
    both_fail = replace(conclusion.run, samples=[of_config, replace(of_control, checkpoint=of_config.checkpoint)])
    best = both_fail.conclude().best
    assert (best.verdict, best.checkpoint.resume_exact, best.checkpoint.export_correct) == ("unconfirmed", None, None)
    assert {finding.code for finding in best.findings} == {"checkpoint-control-failed"}


@needs_memlock
def test_it_shows_a_pipelined_jobs_wrong_export_on_two_ranks_with_recomputed_layers(drive):
    config = zero3(drive, optimizer=PIPELINED, gradient_accumulation_steps=2)
    flags = ("--ranks", 2, "--gradient-checkpointing", "--steps", 2, "--allow-busy")
    result = cli.run_json("verify", write_json("c.json", config), "--checkpoint", *flags, expect=1)
    proof = result["checkpoint"]
    assert (result["ranks"], proof["resume_exact"], proof["export_correct"]) == (2, False, False)
    assert proof["config"]["zero_to_fp32"]["error"] is None
    assert 0 < proof["config"]["zero_to_fp32"]["wrong_tensors"] <= proof["swapped_sub_groups"]
    assert all(proof["config"][way] == RIGHT for way in ("restore_nvme_optimizer", "nvme_fp32_state_dict"))
    assert proof["config"]["save_16bit_model"] == RIGHT
    assert "proof-buffers-raised" in {finding["code"] for finding in result["findings"]}
    assert os.listdir(drive) == []
    assert_check_warns_of_what_was_found(config, result, "checkpoint-export-wrong", "exports wrong weights")


@needs_memlock
@pytest.mark.any_deepspeed
@pytest.mark.skipif(target_version() != OLDEST_DEEPSPEED or visible_gpus(), reason="a fault of old releases on a CPU")
def test_a_deepspeed_that_cannot_pin_memory_without_a_gpu_is_named_as_the_cause(drive):
    stderr = cli.run("verify", write_json("c.json", zero3(drive)), "--checkpoint", "--allow-busy", expect=1).stderr
    assert "cannot pin its swap buffers without a GPU" in stderr
    assert os.listdir(drive) == []


@needs_memlock
def test_a_job_with_its_optimizer_in_ram_passes(drive):
    config = write_json("c.json", zero3(drive, param=None, optimizer={"device": "cpu"}))
    result = nvmebench.verify_checkpoint(config, dtype="fp32", allow_busy=True)
    assert (result.best.verdict, result.best.findings) == ("passed", ())
    assert result.best.checkpoint.resume_exact and result.best.checkpoint.export_correct
    assert result.best.checkpoint.losses == result.best.checkpoint.resumed_losses
    assert sorted(os.listdir()) == ["c.json", "drive", "nvmebench-runs"]
    assert "Passed: " in cli.run("verify", "--checkpoint", "--resume", result.folder, "--allow-busy").stdout


@needs_memlock
def test_the_documented_ways_give_trainers_own_fp32_weights_bit_for_bit(drive, monkeypatch):
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 1, "RANK": 0, "LOCAL_RANK": 0}
    for name, value in place.items():
        monkeypatch.setenv(name, str(value))
    config = zero3(drive, param=None, optimizer={**PIPELINED, "buffer_count": 12}, zero={"sub_group_size": 500_000})
    del config["optimizer"]
    write_json("c.json", {**config, "gradient_clipping": "auto"})
    assert "checkpoint-save-crashes" in [finding.code for finding in nvmebench.check_config("c.json").findings]
    assert "FileExistsError" in cli.python(Path(__file__).with_name("with_trainer.py")).stderr
    shutil.rmtree("unbroken")

    config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    write_json("c.json", {**config, "gradient_clipping": "auto"})
    assert "checkpoint-save-crashes" not in [finding.code for finding in nvmebench.check_config("c.json").findings]
    for arguments in ((), ("unbroken/checkpoint-2",)):
        done = cli.python(Path(__file__).with_name("with_trainer.py"), *arguments)
        assert done.returncode == 0, done.stderr[-4000:]
    assert "DIFFERENT []\n" in done.stdout and "WRONG []\n" in done.stdout, done.stdout[-2000:]
    assert done.stdout.count("REFUSED True") == 2


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
@pytest.mark.parametrize("block_size", [4096, 16 << 20])
@pytest.mark.parametrize("optimizer", [{}, {**PIPELINED, "buffer_count": 30}])
def test_the_small_job_swaps_more_sub_groups_than_its_buffers_hold(tmp_path, ranks, block_size, optimizer):
    job = Job(zero3(tmp_path, optimizer=optimizer, zero={"sub_group_size": 1e9}, aio={"block_size": block_size}), None)
    synthetic = proof_model(job, JobFlags(), ranks, 0, has_frozen=False)
    config, _ = proof_config(job, synthetic, {PARAM: tmp_path, OPTIMIZER: tmp_path}, ranks, 3)
    layout = Job(config, None, model=replace(synthetic, biases=False).model, ranks=ranks).layout
    assert len(layout.swapped_group_elements) == len(layout.swapped_params) == len(synthetic.rows) >= 6
    assert 3 * len(layout.swapped_group_elements) > job.optimizer_buffers
    assert Job(control_config(config), None).swapping == []


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, ["--inference"], "saves no checkpoint"),
        ({}, ["--against", "c.json"], "Leave out --against"),
        ({}, ["--ranks", 257], "--ranks must be from 1 to 256"),
        ({}, ["--write-budget", "1M", "--allow-busy"], "Raise --write-budget"),
        ({"zero": {"stage": 2}}, [], "stage 3 only"),
    ],
)
def test_what_cannot_be_tested_is_refused_and_leaves_nothing(tmp_path, changes, flags, message):
    config = write_json("c.json", zero3(tmp_path, **changes))
    assert message in cli.run("verify", config, "--checkpoint", *flags, expect=2).stderr
    assert os.listdir() == ["c.json"]


def test_the_export_names_a_folder_that_is_no_checkpoint():
    with pytest.raises(nvmebench.InputError, match="has no file `latest`"):
        nvmebench.nvme_fp32_state_dict(".")
    with pytest.raises(nvmebench.InputError, match="holds no ZeRO checkpoint"):
        nvmebench.nvme_fp32_state_dict(".", "global_step1")
