import json
import math
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from nvmebench import InputError
from nvmebench.commands.options import VerifyOptions
from nvmebench.host.activity import read_counters
from nvmebench.host.drives import describe_drive
from nvmebench.host.toolchain import child_environment
from nvmebench.jobs.samples import losses_agree, with_results
from nvmebench.jobs.synthetic import make_synthetic, runnable_config, synthetic_for
from nvmebench.search.samples import Request, Sample
from nvmebench.zero.fitting import buffer_changes
from nvmebench.zero.job import Job
from nvmebench.zero.keys import PARAM
from nvmebench.zero.models.model import JobFlags, Model
from nvmebench.zero.models.reading import read_model
from tests.support import cli
from tests.support.jobs import needs_memlock, write_json, zero3

SMALL = ["--size", "8M", "--steps", "2", "--pairs", "2", "--allow-busy"]
AUTO = {"train_batch_size": "auto", "bf16": {"enabled": "auto"}, "gradient_clipping": "auto"}


@needs_memlock
def test_it_trains_both_configs_in_a_scratch_folder_and_compares_them(drive):
    live = drive / "zero_stage_3/bfloat16params/rank0/0_param.tensor.swp"
    live.parent.mkdir(parents=True)
    live.write_text("a running job's")
    new = write_json("new.json", zero3(drive, **AUTO) | {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}})
    old = write_json(
        "old.json",
        zero3(drive, aio={"block_size": 4096, "queue_depth": 1})
        | {"optimizer": {"type": "AdamW", "params": {"lr": 1e-4}}},
    )
    shared_memory = set(os.listdir("/dev/shm"))
    result = cli.run_json("verify", new, "--against", old, *SMALL)
    # Tests beside this one start jobs under a launcher, whose segments have its address in their names.
    assert not [name for name in set(os.listdir("/dev/shm")) - shared_memory if "deepspeed" in name and "." not in name]
    assert result["gain"]["ratio"] == pytest.approx(cli.gain_of(cli.samples_in(Path(result["run"])), "confirm"))
    assert "the speed of old.json" in Path(result["report"]).read_text()
    assert "holds no `aio` values" in cli.run("apply", result["run"], new, expect=2).stderr
    assert all(0 < result[side]["io_share"] < 1 for side in ("config", "against"))
    assert result["losses_agree"]
    assert result["config"]["losses"][-1] < result["config"]["losses"][0]
    assert live.read_text() == "a running job's"
    assert os.listdir(drive) == ["zero_stage_3"]


@needs_memlock
def test_it_resumes_without_its_config_and_keeps_a_write_budget_by_the_drives_own_count(mount):
    point = mount("400M", 512)
    device = describe_drive(point).counted_device
    before = read_counters(device).written_bytes
    config = write_json("c.json", zero3(point))
    flags = ("--size", "4M", "--steps", 1, "--pairs", 9, "--write-budget", "1900M", "--allow-busy")
    process = cli.start("verify", config, "--out", "run", *flags)
    cli.wait_for_samples(Path("run"), 2)
    assert "nvmebench verify --resume run" in cli.interrupt(process).stderr
    first_pair = cli.samples_in(Path("run"))
    write_json(config, zero3(point, aio={"queue_depth": 2}))
    assert "different config in c.json" in cli.run("verify", config, "--resume", "run", *flags, expect=2).stderr
    config.unlink()

    result = cli.run_json("verify", "--resume", "run", "--allow-busy")
    assert cli.samples_in(Path("run"))[:2] == first_pair
    assert (result["pairs"], len(result["config"]["step_seconds"])) == (2, 2)
    assert any("paid for 2 of the 9 pairs" in finding["seen"] for finding in result["findings"])
    assert 0.7 * result["written_bytes"] < read_counters(device).written_bytes - before <= 1900 << 20


@needs_memlock
def test_a_crash_is_explained_in_plain_words(drive):
    config = write_json("c.json", zero3(drive, optimizer={"pipeline_read": True, "pipeline_write": True}))
    message = cli.run("verify", config, *SMALL, expect=1).stderr
    assert "offload_optimizer.buffer_count: 4 is too small" in message
    assert os.listdir(drive) == []


def test_a_config_without_nvme_offload_is_refused():
    assert "swaps nothing" in cli.run("verify", write_json("c.json", {"train_batch_size": 1}), expect=2).stderr


def test_a_scaled_down_job_swaps_the_same_share_of_its_parameters(tmp_path):
    job = Job({"bf16": {"enabled": True}, "zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, None)
    model = read_model("3B")
    synthetic = make_synthetic(model, 256 << 20)
    scaled = Job(runnable_config(job, synthetic, {PARAM: tmp_path}), None)
    real, small = replace(job, model=model).layout, replace(scaled, model=synthetic.model).layout
    assert synthetic.model.parameters == pytest.approx(256 << 20, rel=0.15)
    assert len(small.sub_groups) == pytest.approx(len(real.sub_groups), abs=1)
    assert small.resident_elements / synthetic.model.parameters == pytest.approx(1e9 / model.parameters, rel=0.01)


@needs_memlock
def test_an_inference_job_on_two_ranks_reads_its_parameters_and_never_changes_them(drive):
    flags = ("--inference", "--ranks", 2, "--dtype", "fp32")
    result = cli.run_json("verify", write_json("c.json", zero3(drive)), *flags, *SMALL)
    assert (result["ranks"], result["losses_agree"]) == (2, True)
    outputs = cli.samples_in(Path(result["run"]))[0]["series"]["outputs"]
    assert outputs == outputs[:32] * 5  # The last 32 values of each of its five passes.
    assert result["config"]["io_share"] > 0
    assert os.listdir(drive) == []


def test_inference_with_only_the_optimizer_on_nvme_is_refused(tmp_path):
    config = write_json("c.json", zero3(tmp_path, param=None))
    assert "nothing would swap" in cli.run("verify", config, "--inference", expect=2).stderr


@pytest.mark.parametrize("name", [None, "3B"])
def test_a_lora_job_trains_only_thin_matrices(name):
    flags = JobFlags(lora_rank=8)
    model = make_synthetic(name and read_model(name, flags), 32 << 20, flags).model
    assert model.parameters == pytest.approx(32 << 20, rel=0.3)
    assert 0 < sum(model.elements[name] for name in model.trainable) < 0.03 * model.parameters


def test_a_models_frozen_tensors_stay_frozen_and_something_always_trains():
    shapes = {f"{n}.weight": (256, 256) for n in range(40)}
    every_other = Model("m", shapes, frozen=frozenset(list(shapes)[::2]))
    assert make_synthetic(every_other, 40 << 16).frozen == tuple(range(0, 40, 2))
    only_the_head = Model("m", shapes, frozen=frozenset(list(shapes)[:-1]))
    assert make_synthetic(only_the_head, 10 << 16).model.trainable == ["layers.9.weight"]


@pytest.mark.parametrize(("dtype", "enabled"), [("fp32", []), ("fp16", ["fp16"]), ("bf16", ["bf16"])])
def test_dtype_decides_the_precision(tmp_path, dtype, enabled):
    synthetic = make_synthetic(None, 1 << 20, JobFlags(dtype=dtype))
    config = runnable_config(Job(zero3(tmp_path, **AUTO), None), synthetic, {PARAM: tmp_path})
    assert [name for name in ("bf16", "fp16") if config[name]["enabled"]] == enabled


@needs_memlock
def test_with_a_command_each_side_runs_the_users_own_job_with_its_own_file(drive):
    plain = Path(__file__).parents[1] / "profile/jobs/plain.py"
    write_json("old.json", zero3(drive))
    write_json("new.json", zero3(drive, {"device": "cpu"}, {"device": "cpu"}))
    best = write_json("b.json", {"schema": 1, "verdict": "improved", "aio": {"queue_depth": 8}, "env": {"SIDE": "new"}})
    Path("each_step.py").write_text("assert (os.environ.get('SIDE') == 'new') == (given.config == 'new.json')")
    followed_advice = child_environment({"SIDE": "new"})
    flags = ("--against", "old.json", "--best", best, "--pairs", 2, "--steps", 1, "--allow-busy")
    done = cli.run("verify", "new.json", *flags, "--json", "--", sys.executable, plain, "new.json", env=followed_advice)
    result = json.loads(done.stdout)
    assert (result["kind"], result["losses_agree"], result["parameters"]) == ("verify", True, 3 * 1025 * 1024)
    assert result["config"]["io_share"] == 0 < result["against"]["io_share"]
    assert (result["config"]["env"], result["against"]["env"]) == ({"SIDE": "new"}, {})
    assert "Pair 2 of 2, old.json:" in done.stderr and "at most 3 more launches" in done.stderr
    assert done.stderr.count("step 4 of 4") == 4
    new, old = (math.sqrt(math.prod(result[side]["step_seconds"])) for side in ("config", "against"))
    assert old / new == pytest.approx(result["gain"]["ratio"]) and f"{old:.3f} s" in Path(result["report"]).read_text()
    assert "Only new.json ran with SIDE=new" in Path(result["report"]).read_text()
    assert os.listdir(drive) == []


@needs_memlock
def test_a_config_that_diverges_is_not_recommended(drive):
    old = write_json("old.json", zero3(drive, aio={"block_size": 4096, "queue_depth": 1}))
    new = write_json("new.json", zero3(drive) | {"optimizer": {"type": "AdamW", "params": {"lr": 1e38}}})
    done = cli.run("verify", new, "--against", old, "--out=run", "--size=4M", *SMALL[2:], expect=1)
    assert "No recommendation" in done.stdout and "With new.json the job diverges" in done.stdout
    result = json.loads(Path("run/best.json").read_text(), parse_constant=pytest.fail)
    assert (result["verdict"], result["losses_agree"]) == ("inconclusive", False) and 0 not in result["config"][
        "losses"
    ]


@pytest.mark.parametrize(
    ("old", "new", "agree"),
    [
        ([[2, 1], [2, 1]], [[2, 1.001]], True),
        ([[2, 1], [2, 1]], [[2, 1], [2, 1.1]], False),
        ([[2, 1]], [[2, math.inf]], False),
        ([[2, math.nan]], [[2, math.nan]], None),
        ([[2, 1], [2, 3]], [[2, 1]], None),
        ([[]], [[]], None),
    ],
)
def test_losses_agree_only_if_they_are_finite_repeatable_and_equal(old, new, agree):
    sides = ([with_results(Sample(Request("", "", "step")), losses) for losses in side] for side in (old, new))
    assert losses_agree(*sides) is agree


@pytest.mark.parametrize("buffer_size", [10**8, 10**6])
def test_without_a_model_the_parameters_are_swapped_and_fit_the_buffers(tmp_path, buffer_size):
    job = Job(zero3(tmp_path, {"max_in_cpu": None, "buffer_count": None, "buffer_size": buffer_size}), None)
    synthetic = synthetic_for([job], 32 << 20, JobFlags(), 1)
    layout = Job(runnable_config(job, synthetic, {PARAM: tmp_path}), None, model=synthetic.model).layout
    assert layout.elements(layout.swapped_params) > 0.7 * synthetic.model.parameters
    assert not buffer_changes(layout.job)


def test_a_size_in_billions_is_understood(tmp_path):
    assert [VerifyOptions(config="c", parameters=size).parameters for size in ("7B", "1.5 b", "32M", "33554432B")] == [
        7 * 10**9,
        15 * 10**8,
        32 << 20,
        32 << 20,
    ]
    with pytest.raises(InputError, match="too few"):
        VerifyOptions(config="c", parameters="7")


def test_the_users_old_swap_files_are_not_room_for_a_trial(mount):
    point = mount("200M", 512)
    (old := point / "zero_stage_3/optimizer/rank0/0.tensor.swp").parent.mkdir(parents=True)
    old.write_bytes(b"x" * (150 << 20))
    assert "too little" in cli.run("verify", write_json("c.json", zero3(point)), *SMALL, expect=1).stderr


@needs_memlock
def test_a_side_at_stage_2_runs_also_in_a_shell_that_has_the_variables_of_a_rank(drive):
    old = write_json("old.json", zero3(drive, None, {"device": "cpu"}, zero={"stage": 2}))
    of_a_rank = child_environment({"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"})
    flags = ("--against", old, "--size=4M", *SMALL[2:])
    result = cli.run_json("verify", write_json("new.json", zero3(drive)), *flags, env=of_a_rank)
    assert (result["pairs"], result["ranks"], result["losses_agree"]) == (2, 1, True)
    assert result["against"]["io_share"] == 0 < result["against"]["peak_ram_bytes"]
