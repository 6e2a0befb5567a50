"""The command, on a real directory, through DeepSpeed's real aio_handle."""

import html
import json
import os
import re
import shlex
import shutil
import subprocess
from itertools import takewhile
from pathlib import Path

import pytest

from nvmebench.host.limits import huge_pages_obstacle
from tests.support import cli
from tests.support.cli import GENTLE, TINY, TWO_SETTINGS, gain_of, samples_in
from tests.support.jobs import needs_memlock, train, write_json, write_model, zero3


@needs_memlock
def test_sweep_then_apply_gives_an_engine_whose_handles_have_the_chosen_values(drive):
    config = write_json("ds_config.json", zero3(drive, aio={"block_size": 4096, "queue_depth": 1}))
    swept = cli.run("sweep", drive, "--config", config, "--workload", "stream", *TINY)
    best = json.loads(Path("best.json").read_text())
    challenger = best["challenger"]
    assert best["verdict"] != "unconfirmed"
    assert (challenger["aio"]["queue_depth"], challenger["aio"]["intra_op_parallelism"]) == (4, 2)
    # Which side wins depends on the disk, so the challenger is declared the winner. tests/rigs has a real win.
    best |= {**challenger, "verdict": "improved", "gain": {"ratio": 3, "low": 2, "high": 4}}
    write_json("best.json", best)
    assert list(drive.iterdir()) == []

    printed = shlex.split(swept.stdout.splitlines()[-1])
    assert printed == ["nvmebench", "apply", "best.json", "ds_config.json"]
    assert "changes the parallelism from 1 to 2" in cli.run(*printed[1:], "--dry-run").stderr
    assert '+    "intra_op_parallelism": 2' in cli.run(*printed[1:], "--fresh").stdout
    result = train(config)
    assert result["losses"][-1] < result["losses"][0]
    assert result["handles"] == [{key: value for key, value in best["aio"].items() if key != "use_gds"}] * 3


@pytest.mark.any_deepspeed
def test_a_run_folder_holds_every_sample_and_nothing_is_written_elsewhere(drive, tmp_path):
    best = cli.run_json("sweep", drive, "--strategy", "grid", "--out", "run", *TINY)
    assert sorted(os.listdir()) == ["drive", "run"]
    assert sorted(os.listdir("run")) == ["best.json", "machine.json", "plan.json", "report.html", "samples.jsonl"]
    assert json.loads(Path("run/best.json").read_text()).items() <= best.items()
    assert (best["schema"], best["ranks"], best["nvme_path"]) == (1, 1, str(drive))
    samples = samples_in(tmp_path / "run")
    assert best["gain"]["ratio"] == pytest.approx(gain_of(samples, "confirm"))
    assert sum(sample["request"]["stage"] == "grid" for sample in samples) == 3 * 3 * 2
    assert sum(sample["seconds"] for sample in samples) < best["measuring_seconds"]
    assert len({sample["worker"] for sample in samples}) == 1
    checks = json.loads(Path("run/machine.json").read_text())["places"][0]["findings"]
    assert {"libaio header", "memlock", "direct I/O"} <= {finding["key"] for finding in checks}


def test_the_parent_never_imports_torch(drive):
    code = f"""
import sys, nvmebench, pathlib
options = nvmebench.SweepOptions(directories=[pathlib.Path("drive")], preset="quick", write_budget={40 << 20},
                                 huge_pages=False, allow_busy=True)
result = nvmebench.run_sweep(options)
nvmebench.write_report([result.folder])
print(result.best.pairs >= 5, "torch" in sys.modules or "deepspeed" in sys.modules)"""
    done = cli.python("-c", code)
    assert done.stdout == "True False\n", done.stderr


def test_the_write_budget_holds_by_the_drives_own_count(mount):
    point = mount("300M", 512)
    stat = Path(f"/sys/dev/block/{os.major(point.stat().st_dev)}:{os.minor(point.stat().st_dev)}/stat")
    before = int(stat.read_text().split()[6])
    best = cli.run_json("sweep", point, "--write-budget", "150M", *GENTLE)
    written = (int(stat.read_text().split()[6]) - before) * 512
    assert best["verdict"] != "unconfirmed"
    assert best["written_bytes"] <= 150 << 20
    assert written == pytest.approx(best["written_bytes"], rel=0.02)  # The file system's journal is the rest.


def test_a_time_budget_that_start_up_alone_would_spend_is_refused_and_leaves_no_run(drive):
    assert "--time-budget" in cli.run("sweep", drive, "--time-budget", "2s", "--out", "run", *TINY, expect=2).stderr
    assert os.listdir("run") == os.listdir(drive) == []


def test_a_dry_run_prints_the_plan_with_what_is_left_out_and_writes_nothing(drive):
    plan = cli.run("sweep", drive, "--dry-run", "--block-size", "1000,1M,16M", "--queue-depth", "128").stdout
    assert re.search(r"Left out +16, .*512-byte sectors", plan)
    assert re.search(r"Left out +8, .*overflows", plan)
    assert re.search(r"Ranks +1 \(no GPU is visible\)", plan)
    assert re.search(r"Time +about .*\nWrites +about ", plan)
    assert list(Path().rglob("*")) == [Path("drive")]


def test_a_best_json_that_is_not_ours_is_left_alone(drive):
    Path("best.json").write_text('{"accuracy": 0.9}')
    done = cli.run("sweep", drive, *TINY)
    assert Path("best.json").read_text() == '{"accuracy": 0.9}'
    assert re.search(r"nvmebench apply nvmebench-runs/\S+/best.json", done.stdout)


@pytest.mark.slow  # Some claim the drive.
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing"], "does not exist"),
        (["file"], "is a file"),
        (["/dev/null"], "device node"),
        ([], "No directory"),
        ([".", "--io-size", "100T"], "RAM"),
        ([".", "--write-budget", "1M"], "too small for a verdict"),
        ([".", "--block-size", "huge"], "not a size"),
        ([".", "--preset", "fast"], "quick, thorough"),
        ([".", "--out", "file"], "not an empty folder"),
        ([".", "--out", "file/run"], "Cannot write the run folder"),
        ([".", "--model", "7B"], "needs --config"),
    ],
)
def test_bad_arguments_exit_2_with_the_cause_before_any_io(arguments, cause):
    Path("file").touch()
    assert cause in cli.run_json("sweep", *arguments, "--allow-busy", expect=2)["error"]
    assert os.listdir() == ["file"]


def test_an_unwritable_or_tiny_directory_is_refused(drive, mount):
    drive.chmod(0o555)
    assert "not writable" in cli.run("sweep", drive, prefix=cli.UNPRIVILEGED, expect=2).stderr
    assert "Free some space" in cli.run("sweep", mount("512K"), expect=2).stderr


def test_tmpfs_gets_a_warning_that_is_stored(mount):
    done = cli.run("sweep", mount("64M"), "--out", "run", *TINY)
    assert "no drive is being measured" in done.stderr
    assert "no drive is being measured" in Path("run/best.json").read_text()


@pytest.mark.any_deepspeed
@pytest.mark.parametrize("workload", ["read", "write", "params", "optimizer"])
def test_each_workload_measures_its_own_directions(drive, workload):
    best = cli.run_json("sweep", drive, "--workload", workload, *TINY)
    assert best["workload"]["name"] == workload
    assert (best["read_bytes_per_second"] is None) == (workload == "write")
    assert (best["write_bytes_per_second"] is None) == (workload in ("read", "params"))


@needs_memlock
@pytest.mark.any_deepspeed
def test_a_pipelined_job_is_confirmed_at_its_real_sizes(drive):
    config = write_json("c.json", zero3(drive, optimizer={"pipeline_read": True, "buffer_count": 8}))
    model = write_model("model.safetensors")
    flags = (*TWO_SETTINGS, *GENTLE, "--write-budget", "3G")
    done = cli.run("sweep", drive, "--config", config, "--model", model, "--out", "run", *flags)
    assert re.search(
        r"parameters of 2 MiB.*states of 8\.01 MiB, 3 in flight .*overlapping.*gradients of 4 MiB", done.stderr
    )
    assert "real sizes" not in done.stderr
    assert json.loads(Path("run/best.json").read_text())["verdict"] != "unconfirmed"


@pytest.mark.any_deepspeed
@pytest.mark.skipif(bool(huge_pages_obstacle()), reason="huge pages cannot be requested here")
def test_huge_pages_are_tried_first_on_alternating_buffers_and_the_search_runs_on_the_winner(drive, tmp_path):
    best = cli.run_json("sweep", drive, "--out", "run", *(flag for flag in TINY if flag != "--no-huge-pages"))
    samples = [sample for sample in samples_in(tmp_path / "run") if sample["request"]["stage"] != "calibrate"]
    trial = list(takewhile(lambda sample: sample["request"]["stage"] == "pages", samples))
    assert [int(sample["notes"]["huge_bytes"]) > 0 for sample in trial[:12]] == [False, True, True, False] * 3
    assert not any(sample["written_bytes"] for sample in trial)
    if best["env_gain_just_freed"]:
        freed = [sample for sample in samples if sample["request"]["stage"] == "pages-just-freed"]
        assert best["env"] and gain_of(freed, "pages-just-freed") >= 1.25
    else:
        assert gain_of(trial, "pages") > 1.05 or not best["env"]
    confirmed = {sample["request"]["huge_pages"] for sample in samples if sample["request"]["stage"] == "confirm"}
    assert confirmed == {bool(best["env"])}
    assert best["env_gain"]["ratio"] == pytest.approx(gain_of(trial, "pages"))


@pytest.mark.skipif(not shutil.which("fio"), reason="fio is not installed")
def test_fio_runs_the_reports_job_with_the_chosen_setting(drive):
    config = write_json(
        "c.json", zero3(drive, aio={"block_size": 256 << 10, "queue_depth": 4, "intra_op_parallelism": 2})
    )
    flags = ("--config", config, "--workload", "stream", *TINY, "--block-size", "256K")
    best = cli.run_json("sweep", drive, *flags, "--out", "run")
    block = re.search(r"job for fio</summary>(.*?)</details>", Path("run/report.html").read_text(), re.DOTALL)[1]
    Path("job.fio").write_text(html.unescape(re.sub(r"<[^>]*>", "", block)))
    printed = subprocess.run(["fio", "--output-format=json", "../job.fio"], cwd=drive, capture_output=True, check=True)
    writing, reading = json.loads(printed.stdout)["jobs"]
    for done in (writing["write"], reading["read"]):
        assert done["io_bytes"] / done["total_ios"] == 256 << 10
        assert done["io_bytes"] >= best["sustained_over_bytes"]
    assert writing["iodepth_level"]["4"] > 50 and len(list(drive.iterdir())) == 2
