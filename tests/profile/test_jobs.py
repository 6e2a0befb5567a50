"""`profile` around real jobs, in each framework and under each launcher."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest

from nvmebench import InputError, check_config, load_run, write_report
from nvmebench.host.scratch import clear_leftovers
from nvmebench.host.toolchain import child_environment
from nvmebench.units import MIB
from tests.support import cli
from tests.support.jobs import free_port, needs_memlock, torchrun, write_json, zero3

pytestmark = needs_memlock
PLAIN, FRAMEWORKS = (Path(__file__).with_name("jobs") / name for name in ("plain.py", "in_frameworks.py"))
WEIGHTS = 1024 * 1024


def environment(**more):
    return child_environment({"GLOO_SOCKET_IFNAME": "lo", **more})


def profile(*command, expect=0, **variables):
    """The result, with the job's own `output` added."""
    done = cli.run(
        "profile", "--json", "--steps=3", "--out=run", "--", *command, env=environment(**variables), expect=expect
    )
    return json.loads(done.stdout) | {"output": done.stderr}


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def running_here():
    here = os.getcwd()
    found = psutil.process_iter(["cwd", "status"])
    return [one for one in found if one.info["cwd"] == here and one.pid != os.getpid() and not cli.is_gone(one)]


def last_step_by_the_kernel(output, rank):
    before, last = (
        [float(word) for word in line.split()] for line in re.findall(rf"(?m)^rank{rank}: (.*)", output)[-2:]
    )
    return last[1] - before[1], last[2] - before[2]


def test_a_plain_job_is_measured_guarded_and_serves_as_a_model(drive):
    config = zero3(drive, gradient_accumulation_steps=2, comet={"api_key": "key-in-the-config"})
    write_json("c.json", config)
    for name in ("zero_stage_3/their.swp", "../out/latest", "../out/global_step9/states.pt", "../out/model.bin"):
        (drive / name).parent.mkdir(parents=True, exist_ok=True)
        (drive / name).write_text("theirs")
    theirs = files_in(drive), files_in("out")
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("import builtins; builtins.CUSTOMIZED = True")
    Path("each_step.py").write_text("""\
import shutil, subprocess
assert CUSTOMIZED
engine.save_checkpoint("out")
torch.save({}, "out/model.bin")
torch.save({}, f"out/step{step}.pt")
Path("out/latest").write_text("ours")
shutil.rmtree("out/global_step9", ignore_errors=step > 1)
subprocess.run("setsid sleep 999 </dev/null >/dev/null 2>&1 &", shell=True)
time.sleep(0.05)
""")
    command = (sys.executable, PLAIN, "c.json", "--hub_token", "token-in-a-flag", "bare-password")
    result = profile(*command, PYTHONPATH=os.path.abspath("own"), WANDB_API_KEY="key-in-the-environment")

    assert (files_in(drive), files_in("out")) == theirs and not running_here()
    stored = b"".join(filter(None, files_in("run").values()))
    assert not [word for word in (b"key-in-the", b"token-in-a", b"bare-password") if word in stored]
    assert (result["parameters"], result["trainable_parameters"]) == (3 * WEIGHTS + 3072, 3 * WEIGHTS + 2048)
    assert result["config"] == {**zero3(drive, gradient_accumulation_steps=2), "train_batch_size": 4}
    moved = result["read_bytes_per_step"], result["written_bytes_per_step"]
    assert moved == pytest.approx(last_step_by_the_kernel(result["output"], 0), rel=0.02)
    phases = result["phases"]
    assert sum(phase["seconds"] for phase in phases.values()) == pytest.approx(result["step_seconds"])
    assert phases["other"]["seconds"] > 0.05 and phases["other"]["wait_seconds"] == 0
    assert phases["forward"]["read_bytes"] >= 3 * 2 * MIB and phases["forward"]["written_bytes"] == 0
    assert phases["optimizer"]["written_bytes"] >= 3 * 14 * MIB
    assert result["optimizer_buffers_in_use"] == 4
    assert "saves-skipped" in {finding["code"] for finding in result["findings"]}

    checked = check_config("c.json", model="run")
    assert checked.verdict == "runs" and checked.estimates.parameters == result["parameters"]
    assert checked.estimates.peak_ram_bytes == result["peak_ram_bytes"]
    assert checked.estimates.written_bytes_per_step == pytest.approx(result["written_bytes_per_step"], rel=0.02)
    with pytest.raises(InputError, match="--inference contradicts run"):
        check_config("c.json", model="run/best.json", inference=True)
    assert "parameters" in cli.run("sweep", drive, "--config", "c.json", "--model", "run", "--dry-run").stdout
    assert "holds no `aio` values" in cli.run("apply", "run", "c.json", expect=2).stderr
    assert len(load_run("run")) == 3
    report = write_report(["run"], formats=["html", "svg", "csv"])
    assert report.headline.startswith("A step takes") and Path("run/timeline.svg") in report.files
    assert "0.bias,1024,1024,False" in Path("run/tensors.csv").read_text()


@pytest.mark.any_deepspeed
def test_a_job_that_offloads_to_ram_has_phases_but_no_io(drive):
    write_json("c.json", zero3(drive, param=None, optimizer={"device": "cpu"}))
    result = profile(sys.executable, PLAIN, "c.json")
    assert result["trainable_parameters"] == 3 * WEIGHTS + 2048
    assert (result["io_share"], result["read_bytes_per_step"], result["written_bytes_per_step"]) == (0, 0, 0)
    assert all(result["phases"][name]["seconds"] > 0 for name in ("forward", "backward", "optimizer"))


def test_a_job_that_swaps_although_it_fits_in_ram_is_told_so_and_not_to_sweep(drive):
    write_json("c.json", zero3(drive))
    done = cli.run("profile", "--steps=1", "--", sys.executable, PLAIN, "c.json", env=environment())
    assert "This job needs no NVMe" in done.stdout + done.stderr
    assert "nvmebench optimize -- COMMAND" in done.stdout and "nvmebench sweep" not in done.stdout


def test_two_nodes_under_torchrun_make_one_run(drive):
    write_json("c.json", zero3(drive))
    port = free_port()
    launches = [
        cli.start(
            "profile",
            "--steps=2",
            "--out=run",
            "--json",
            "--",
            sys.executable,
            *torchrun(1, 2, node, port),
            PLAIN,
            "c.json",
            env=environment(),
        )
        for node in (0, 1)
    ]
    ends = list(map(cli.finish, launches))
    first, second = (json.loads(done.stdout) for done in ends)
    assert second == {"run": None} and first["ranks"] == 2
    assert first["written_bytes_per_step"] == pytest.approx(last_step_by_the_kernel(ends[0].stderr, 0)[1], rel=0.02)
    checked = check_config("c.json", model="run")
    assert (checked.ranks, checked.nodes) == (1, 2)
    assert not running_here() and not files_in(drive)


def test_two_ranks_under_deepspeed_in_fp16_skip_the_steps_that_overflow(drive):
    write_json("c.json", zero3(drive, bf16={}, fp16={"enabled": True, "initial_scale_power": 30, "hysteresis": 1}))
    result = profile("deepspeed", "--num_accelerators=2", f"--master_port={free_port()}", PLAIN, "c.json")
    assert result["ranks"] == 2 and "overflows-skipped" in [finding["code"] for finding in result["findings"]]
    written = sum(last_step_by_the_kernel(result["output"], rank)[1] for rank in (0, 1))
    assert result["written_bytes_per_step"] == pytest.approx(written, rel=0.02)
    assert (load_run("run").moved_bytes > 3 * 24 * MIB).all() and not running_here()


def test_trainer_with_lora_resolves_auto_and_keeps_the_old_checkpoint(drive):
    automatic = {"train_micro_batch_size_per_gpu": "auto", "optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}
    write_json("c.json", zero3(drive, {"buffer_count": 20}) | automatic)
    Path("out/checkpoint-500").mkdir(parents=True)
    Path("out/checkpoint-500/trainer_state.json").write_text("{}")
    theirs = files_in("out")
    result = profile(sys.executable, *torchrun(1), FRAMEWORKS, "trainer")
    assert result["config"]["optimizer"]["params"]["lr"] == 0.003
    assert result["config"]["steps_per_print"] is None  # Not the infinity that strict JSON parsers refuse.
    assert result["trainable_parameters"] == 2 * 2 * 2 * 512 * 8 and result["written_bytes_per_step"] == 0
    assert files_in("out") == theirs
    assert json.loads(Path("run/plan.json").read_text())["model"]["gradient_checkpointing"]
    estimates = check_config("c.json", model="run").estimates
    assert estimates.read_bytes_per_step == pytest.approx(result["read_bytes_per_step"], rel=0.1)


@pytest.mark.parametrize("framework", ["accelerate", "lightning"])
def test_other_frameworks_are_profiled_and_save_nothing(drive, framework):
    write_json("c.json", {key: value for key, value in zero3(drive, param=None).items() if key != "optimizer"})
    Path("a.yaml").write_text(
        "distributed_type: DEEPSPEED\nnum_processes: 1\ndeepspeed_config: {deepspeed_config_file: c.json}"
    )
    launch = ("accelerate", "launch", "--config_file=a.yaml", f"--main_process_port={free_port()}")
    result = profile(*(launch if framework == "accelerate" else [sys.executable]), FRAMEWORKS, framework)
    assert result["parameters"] == WEIGHTS + 1024
    assert result["written_bytes_per_step"] == pytest.approx(16 * WEIGHTS, rel=0.01)
    assert not Path("out").exists() and not running_here()


@pytest.mark.any_deepspeed
def test_without_an_optimizer_a_step_is_a_forward_pass(drive):
    write_json("c.json", {key: value for key, value in zero3(drive, optimizer=None).items() if key != "optimizer"})
    result = profile(sys.executable, *torchrun(1), FRAMEWORKS, "generate")
    assert (result["trainable_parameters"], result["written_bytes_per_step"]) == (0, 0)
    assert list(filter(lambda name: result["phases"][name]["read_bytes"], result["phases"])) == ["forward"]
    estimates = check_config("c.json", model="run").estimates
    assert estimates.read_bytes_per_step == pytest.approx(result["read_bytes_per_step"], rel=0.1)


@pytest.mark.parametrize(
    ("param", "flags", "cause"),
    [
        ({"buffer_size": 1000}, [], "buffer_size is too small"),
        ({}, ["--steps=4"], "ended after 4 steps.* give --steps 1"),
    ],
)
def test_a_job_that_crashes_or_ends_early_gets_its_cause(drive, param, flags, cause):
    write_json("c.json", zero3(drive, param))
    assert re.search(cause, profile(sys.executable, PLAIN, "c.json", *flags, expect=1)["error"])
    assert not Path("run").exists() and not files_in(drive)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_job_ends_with_nvmebench(drive, number):
    write_json("c.json", zero3(drive))
    process = cli.start(
        "profile", "--steps=99999", "--", sys.executable, *torchrun(1), PLAIN, "c.json", env=environment()
    )
    assert any(line.startswith("rank0: ") for line in process.stderr)
    process.send_signal(number)
    cli.finish(process, 130 if number == signal.SIGINT else -number, timeout=60)
    cli.wait_until(lambda: not running_here(), 30)
    cli.wait_until(lambda: not os.listdir(drive), 30)


def test_the_scratch_of_a_killed_run_goes_even_if_another_run_tidies_up_first():
    code = "import sys, time; print('started', file=sys.stderr, flush=True); time.sleep(60)"
    process = cli.start("profile", "--", sys.executable, "-c", code, env=environment())
    assert any(line.startswith("started") for line in process.stderr)
    (keeper,) = psutil.Process(process.pid).children()
    launch_folder = Path(keeper.cmdline()[keeper.cmdline().index("-c") + 2])
    keeper.suspend()
    try:
        process.kill()
        process.wait()
        clear_leftovers(launch_folder.parent)
        assert (launch_folder / "leftovers").is_dir()
    finally:
        keeper.resume()
    cli.wait_until(lambda: not launch_folder.exists() and not running_here(), 30)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("PYTHONPATH=. python -c 'import torch, time; time.sleep(60)'", "without nvmebench's entry in PYTHONPATH"),
        (
            "python -c 'import torch\no = torch.optim.SGD([torch.ones(1)])\nwhile True: o.step()'",
            "20 optimizer steps without starting DeepSpeed",
        ),
    ],
)
def test_a_job_that_cannot_be_watched_is_stopped(script, cause):
    assert cause in profile("sh", "-c", script, expect=2 if "PYTHONPATH" in cause else 1)["error"]
    assert not running_here()


@pytest.mark.parametrize("prefix", [[], [*cli.NVMEBENCH, "run", "--"]], ids=["by its config", "by its launch line"])
def test_a_job_that_needs_run_is_profiled_with_the_repairs_and_still_saves_nothing(drive, prefix):
    """DeepSpeed alone could not load this checkpoint, since the parameters are on NVMe."""
    job = (sys.executable, *torchrun(1), Path(__file__).parents[1] / "runtime/jobs/resumable.py", "deepspeed")
    write_json("c.json", zero3(drive, optimizer={"device": "cpu", "requires_nvmebench_run": None if prefix else True}))
    cli.run("run", "--", *job, "c.json", "out", env=environment(IS_KILLED="yes"), expect=1)
    before = files_in("out"), files_in(drive)
    result = profile(*prefix, *job, "c.json", "out", STEPS="99")
    assert not Path("out.rank0.step6").exists() and (files_in("out"), files_in(drive)) == before
    assert not [finding for finding in result["findings"] if finding["code"].startswith("checkpoint")]


def test_a_bf16_job_whose_gradients_are_not_finite_is_said_to_diverge(drive):
    write_json("c.json", zero3(drive, bf16={"enabled": True, "check_grad_overflow": True}))
    Path("each_step.py").write_text("inputs = inputs * torch.nan")
    error = profile(sys.executable, PLAIN, "c.json", expect=1)["error"]
    assert "diverges" in error and "step 2" in error and "overflow" not in error


def test_a_script_that_restarts_a_job_which_aborts_is_stopped(drive):
    code = "import deepspeed, os; deepspeed.DeepSpeedConfig({'train_batch_size': 1}); os.abort()"
    error = profile("sh", "-c", 'while :; do "$@"; done', "sh", sys.executable, "-c", code, expect=1)["error"]
    assert "restarted the job 3 times" in error and not running_here()


def test_a_job_that_its_script_restarts_after_a_crash_is_profiled_in_its_second_start(drive):
    write_json("c.json", zero3(drive))
    Path("each_step.py").write_text("assert os.path.exists('second')")
    result = profile("sh", "-c", '"$@" || { touch second; "$@"; }', "sh", sys.executable, PLAIN, "c.json")
    assert result["steps"] == 3 and not Path("second").exists()
