"""Saving and loading under `run`. The truth is that of stock DeepSpeed, with its optimizer in RAM and no stop."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from nvmebench.host.toolchain import child_environment
from nvmebench.units import MIB
from tests.support import cli
from tests.support.jobs import needs_memlock, torchrun, write_json, zero3

pytestmark = [needs_memlock, pytest.mark.slow]
SCRIPT = Path(__file__).with_name("jobs") / "scenarios.py"
PIPELINED = {"pipeline_read": True, "pipeline_write": True, "buffer_count": 12}
IN_RAM = {"device": "cpu"}
SCHEDULE = {"type": "WarmupLR", "params": {"warmup_min_lr": 5e-4, "warmup_max_lr": 1e-3, "warmup_num_steps": 20}}
# At step 6, the first after the resume, CPU Adam's running product of its betas differs from what pow() gives.
SAVED, LAST = 5, 7
PLACES = {
    "both on NVMe": {},
    "pipelined": {"optimizer": PIPELINED, "param": None},
    "parameters on NVMe": {"optimizer": IN_RAM},
    "in RAM": {"optimizer": IN_RAM, "param": IN_RAM},
}
OTHER_AIO = {
    "other parallelism": {"aio": {"intra_op_parallelism": 3}},
    "large blocks": {"aio": {"block_size": 16 * MIB}},
}

# At this loss scale the first steps overflow, and it goes on changing after the checkpoint.
OTHER_TRAINING = {
    "fp16": {
        "bf16": {"enabled": False},
        "fp16": {"enabled": True, "initial_scale_power": 22, "loss_scale_window": 2, "hysteresis": 1},
    },
    "fp32 with accumulation": {"bf16": {"enabled": False}, "gradient_accumulation_steps": 2},
}


def config(zero=(), **changes):
    zero = {"sub_group_size": 500_000, **dict(zero)}
    return zero3("swap", zero=zero, **{"scheduler": SCHEDULE, "gradient_clipping": 1.0, **changes})


def job(changes, *actions, **more):
    return {"config": config(**changes), "do": actions, **more}


def saving(name, changes):
    return job(changes, ["train", SAVED], ["save", name], ["train", LAST], ["gather"], ["state", "end"])


def resuming(name, changes, *more, seed=1):
    """From other initial weights, so that nothing is right by not being loaded."""
    return job(changes, ["load", name, {}], *more, ["train", LAST], ["state", "end"], seed=seed)


def launch(folder, jobs, ranks, *, repaired, dies=False, on_gpu=False):
    words = [sys.executable, *(torchrun(ranks) if ranks > 1 else ()), SCRIPT, write_json(folder / "jobs.json", jobs)]
    env = child_environment({"GLOO_SOCKET_IFNAME": "lo", **({} if on_gpu else cli.ON_CPU)})
    command = [*([*cli.NVMEBENCH, "run", "--"] if repaired else ()), *words, "report.json"]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=1200)
    assert bool(done.returncode) == dies, done.stderr[-4000:]
    return json.loads((folder / "report.json").read_text()) | {"output": done.stderr}


def by_stock_deepspeed():
    saves = {name: saving(f"stock {name}", changes) for name, changes in PLACES.items()}
    saves["in RAM"]["do"] = (["train", SAVED], ["weights", "saved"], *saves["in RAM"]["do"][1:])
    older = job(PLACES["pipelined"], ["train", 1], ["save", "two", "a"], ["train", 2], ["save", "two", "b"])
    torch_adam = {"optimizer": None, "param": None}
    of_torch = job(torch_adam, ["train", 2], ["save", "of torch"], ["state", "end"])
    of_torch["config"]["optimizer"]["params"]["torch_adam"] = True
    # A CPU's fp32 kernels round by the alignment of the weights, so these keep them where the resumed jobs do.
    for name, changes in OTHER_TRAINING.items():
        saves[name] = job({**PLACES["parameters on NVMe"], **changes}, ["train", LAST], ["state", "end"])
    return saves | {
        "two tags": older,
        "torch's Adam": of_torch,
        "restored on cpu": resuming("stock pipelined", PLACES["in RAM"], ["restore", "stock pipelined"]),
        "restored on NVMe": resuming("stock pipelined", PLACES["pipelined"], ["restore", "stock pipelined"]),
        "restored without its tag": job(PLACES["pipelined"], ["load", "two", {"tag": "a"}], ["restore", "two"]),
    }


def under_run(ranks):
    jobs = {name: saving(f"run {name}", changes) for name, changes in PLACES.items()}
    for name, changes in (PLACES | OTHER_AIO).items():
        jobs[f"resumed {name}"] = resuming("run both on NVMe", changes)
    for name in PLACES:
        # Frozen tensors on NVMe are in no stock checkpoint, so those jobs must start with the same ones.
        seed = int(name in ("pipelined", "in RAM"))
        jobs[f"from stock {name}"] = resuming(f"stock {name}", OTHER_AIO["other parallelism"], seed=seed)
        jobs[f"from stock {name} into RAM"] = resuming(f"stock {name}", PLACES["in RAM"], seed=seed)
    for name, changes in OTHER_TRAINING.items():
        jobs[f"saves {name}"] = job(changes, ["train", SAVED], ["save", name])
        jobs[name] = resuming(name, changes)
    jobs["from pipelined"] = resuming("run pipelined", PLACES["pipelined"])
    for name in ("both on NVMe", "pipelined"):
        jobs[f"saves {name} on DeepSpeed's swapper"] = saving(f"hooks {name}", PLACES[name]) | {"hooks": True}
        jobs[f"resumed {name} on DeepSpeed's swapper"] = resuming(f"hooks {name}", PLACES[name]) | {"hooks": True}
    jobs["back in time"] = job({}, ["train", 1], ["load", "run pipelined", {}], ["train", LAST], ["state", "end"])
    for name in ("load_module_only", "load_optimizer_states"):
        flags = {name: name == "load_module_only"}
        jobs[name] = job({}, ["load", "run pipelined", flags], ["weights", "end"], ["train", LAST], seed=1)
    jobs["from torch's Adam"] = job({}, ["load", "of torch", {}], ["state", "end"], ["train", 3], seed=1)
    jobs["set"] = job(
        PLACES["pipelined"], ["train", 1], ["set"], ["save", "set"], ["weights", "end"], ["export", "set"]
    )
    jobs["other sub-groups"] = resuming("run pipelined", {"zero": {"sub_group_size": 2_000_000}})
    jobs["another order"] = resuming("run pipelined", {}) | {"reversed": True}
    # What a kill between the two renames of a replacement leaves.
    hide = ["rename", "set/global_step1", "set/.global_step1.nvmebench-saving/old"]
    jobs["hidden"] = job({}, hide, ["load", "set", {}], ["weights", "end"], seed=1)
    jobs["nothing to load"] = job({}, ["load", "absent", {}], ["train", 1])
    if ranks == 1:
        large = {"param": None}
        jobs["large"] = job(large, ["train", 1], ["save", "large"], ["load", "large", {}], layers=32)
    again = ["save", "again", "tag"]
    jobs["saved again"] = job({}, ["train", 1], again, ["train", SAVED], again)
    jobs["killed"] = job({}, ["train", 1], ["killed_save", "again", "tag"])
    return jobs


@pytest.fixture(scope="module", params=["one rank", "two ranks", pytest.param("one GPU", marks=pytest.mark.gpu)])
def launched(request, tmp_path_factory, _operator):
    """Three launches: stock DeepSpeed saves, `run` saves and resumes, and stock DeepSpeed resumes from that."""
    folder, ranks = tmp_path_factory.mktemp("checkpoints"), 2 if request.param == "two ranks" else 1
    on_gpu = request.param == "one GPU" and not request.config.getoption("--without-gpu")
    stock = launch(folder, by_stock_deepspeed(), ranks, repaired=False, on_gpu=on_gpu)
    (folder / "again/tag").mkdir(parents=True)
    (folder / "again/tag/notes.txt").write_text("the script's own")
    run = launch(folder, under_run(ranks), ranks, repaired=True, dies=True, on_gpu=on_gpu)
    afterwards = {name: job(PLACES["in RAM"], ["export", f"run {name}"]) for name in PLACES}
    afterwards["on cpu"] = job(PLACES["in RAM"], ["load", "run both on NVMe", {}], ["state", "end"], seed=1)
    afterwards["its own on cpu"] = job(PLACES["in RAM"], ["load", "stock in RAM", {}], ["state", "end"], seed=1)
    afterwards["on NVMe"] = resuming("run pipelined", PLACES["pipelined"])
    afterwards["after the kill"] = job(PLACES["in RAM"], ["export", "again"])
    yield {
        "folder": folder,
        "ranks": ranks,
        "stock": stock,
        "run": run,
        "later": launch(folder, afterwards, ranks, repaired=False, on_gpu=on_gpu),
    }
    subprocess.run(["rm", "-r", folder], check=True)


def truth(launched, when="end"):
    return launched["stock"]["in RAM"][when]


def without_16_bits(state):
    return {name: digest for name, digest in state.items() if not name.startswith("16 bits")}


def test_it_resumes_bit_for_bit_wherever_the_states_were_and_are_now(launched):
    names = [name for name in launched["run"] if name.startswith(("resumed", "from stock", "from pipelined", "back"))]
    assert len(names) == 18
    wrong = {name: launched["run"][name] for name in names if launched["run"][name].get("end") != truth(launched)}
    assert wrong == {}
    assert "left 1 of the frozen tensors out of this checkpoint, such as layers.0.weight" in launched["run"]["output"]


@pytest.mark.parametrize("name", OTHER_TRAINING)
def test_it_resumes_bit_for_bit_in_other_precisions(launched, name):
    assert launched["run"][name].get("end") == launched["stock"][name]["end"], launched["run"][name]
    assert (0 < launched["run"][name]["overflows"] < SAVED) == (name == "fp16")


@pytest.mark.parametrize("name", PLACES)
def test_saving_changes_nothing_and_deepspeeds_own_exports_are_right(launched, name):
    report = launched["run"][name]
    assert report.get("end") == truth(launched), report
    assert report["gathered"] == {key: value for key, value in truth(launched).items() if key.startswith("16 bits")}
    assert launched["later"][name]["exported"] == without_16_bits(truth(launched, "saved"))
    assert not list(launched["folder"].glob(f"run {name}/*/offloaded_tensors"))


def test_stock_deepspeed_resumes_it_on_cpu_as_it_does_its_own_and_refuses_it_on_nvme(launched):
    later = launched["later"]
    assert later["on cpu"]["end"] == later["its own on cpu"]["end"]
    assert truth(launched, "saved").items() < later["on cpu"]["end"].items()
    assert "FileNotFoundError" in later["on NVMe"]["error"] and "offloaded_tensors" in later["on NVMe"]["error"]


@pytest.mark.parametrize("name", ["load_module_only", "load_optimizer_states"])
def test_loading_only_the_weights_gives_the_weights(launched, name):
    report = launched["run"][name]
    assert (report.get("error"), report["steps"], report["end"]) == (None, LAST, truth(launched, "saved"))


def test_a_checkpoint_of_torchs_adam_without_offload_resumes_on_nvme(launched):
    report = launched["run"]["from torch's Adam"]
    assert (report.get("error"), report["steps"]) == (None, 3)
    assert report["end"] == launched["stock"]["torch's Adam"]["end"]


def test_a_write_that_is_still_in_flight_reaches_the_checkpoint(launched):
    report = launched["run"]["set"]
    assert report["exported"] == without_16_bits(report["end"])


def test_other_sub_groups_are_refused_and_a_missing_checkpoint_starts_afresh(launched):
    assert "the sub_group_size that it was saved with" in launched["run"]["other sub-groups"]["error"]
    assert "in the same order in every launch" in launched["run"]["another order"]["error"]
    assert launched["run"]["nothing to load"]["steps"] == 1


def test_a_killed_save_of_the_same_tag_leaves_the_earlier_one_and_the_scripts_own_files(launched):
    assert "error" not in launched["run"]["saved again"] and "killed" not in launched["run"]
    assert launched["later"]["after the kill"]["exported"] == without_16_bits(truth(launched, "saved"))
    assert (launched["folder"] / "again/tag/notes.txt").read_text() == "the script's own"
    # `safe_set_*` reaches the 16 bits only at the next step or load.
    assert without_16_bits(launched["run"]["hidden"]["end"]) == without_16_bits(launched["run"]["set"]["end"])


def test_the_states_pass_through_ram_without_staying_in_it(launched):
    if launched["ranks"] == 1:
        states_bytes = 31 * 1101**2 * 12
        assert sum(path.stat().st_size for path in launched["folder"].glob("large/*/*.pt")) > states_bytes
        assert max(launched["run"]["large"][name] for name in ("ram_of_save", "ram_of_load")) < states_bytes / 3


def test_restore_nvme_optimizer_mends_a_stock_resume_also_on_cpu_and_refuses_another_tag(launched):
    stock = launched["stock"]
    assert stock["restored on cpu"].get("end") == stock["restored on NVMe"].get("end") == truth(launched)
    assert "was saved at step 2, and the engine is at step 1" in stock["restored without its tag"]["error"]


def test_a_killed_save_of_a_new_tag_does_not_become_latest(tmp_path, _operator):
    jobs = {
        "first": job({}, ["train", 1], ["save", "saved"]),
        "killed": job({}, ["train", 2], ["killed_save", "saved"]),
    }
    launch(tmp_path, jobs, 1, repaired=True, dies=True)
    assert Path("saved/latest").read_text() == "global_step1"
    assert os.listdir("saved/global_step2") != []


def test_a_checkpoint_that_is_larger_than_ram_can_be_mapped():
    code = """
import psutil, torch
from torch._subclasses.fake_tensor import FakeTensorMode
from nvmebench.runtime.mapped_files import MappedFiles
elements = (psutil.virtual_memory().total + psutil.swap_memory().total) // 2
with FakeTensorMode():
    large = torch.empty(elements)
with torch.serialization.skip_data(materialize_fake_tensors=True):
    torch.save(large, "sparse.pt")
loaded = MappedFiles().load("sparse.pt")
print(loaded.numel() == elements, loaded[-1].item())"""
    done = cli.python("-c", code)
    assert done.stdout == "True 0.0\n", done.stderr
