"""The real ds_nvme_tune."""

import os
import signal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvmebench.commands.sweep.spec_files import expand_grid, spanning
from nvmebench.commands.tune.command import DEFAULT_GRID, TuneOptions, run_tune
from nvmebench.commands.tune.ds_nvme_tune import whole_grids
from nvmebench.runs.journal import Journal
from tests.support import cli
from tests.support.jobs import write_json

SMALL = ["--sweep-config", "grid.json", "--io_size", "4M", "--allow-busy", "--out", "run"]


@pytest.fixture(autouse=True)
def _grid(_own_directory_and_device):
    write_json("grid.json", {"block_size": ["256K"], "io_parallel": [2]})


def ds_io_of(process):
    return cli.workers_of(process, "/ds_io")


def test_it_runs_on_an_awkward_path_confirms_the_leader_and_leaves_no_data(drive):
    directory = drive / "my drive: 1"
    directory.mkdir()
    best = cli.run_json("tune", "--nvme_dir", directory, *SMALL)
    assert best["gain"]["ratio"] == pytest.approx(cli.gain_of(cli.samples_in(Path("run")), "confirm"))
    assert best["challenger"]["key"] == "256K-d32-p2-block-overlap"
    assert os.listdir(directory) == []
    assert [sample["request"]["stage"] for sample in cli.samples_in(Path("run"))[:3]] == [
        "import",
        "import",
        "calibrate",
    ]
    assert cli.run_json("import", "run/ds_nvme_tune_logs")["key"] == best["challenger"]["key"]


def test_a_log_is_kept_before_its_sample_so_that_no_kill_can_lose_it(drive, monkeypatch):
    append, logs = Journal.append, []

    def count_logs(journal, sample):
        logs.append(len(list(Path("run").rglob("read_*.txt"))))
        append(journal, sample)

    monkeypatch.setattr(Journal, "append", count_logs)
    run_tune(TuneOptions([drive], sweep_config="grid.json", io_size=4 << 20, no_write=True, allow_busy=True, out="run"))
    assert logs[0] == 1


def test_after_kill_9_the_advised_resume_measures_only_what_is_missing(drive):
    write_json("grid.json", {"block_size": ["256K"], "io_parallel": [2, 4]})
    process = cli.start("tune", drive, "--no-write", *SMALL)
    cli.wait_for_samples(Path("run"), 1)
    process.kill()
    process.communicate()
    before = cli.samples_in(Path("run"))
    advice = cli.run("tune", drive, *SMALL, expect=2).stderr.partition("Continue with: nvmebench ")[2]
    assert "different --loops" in cli.run(*advice.split(), "--loops", 2, expect=2).stderr

    best = cli.run_json(*advice.split(), "--allow-busy")
    imported = [sample for sample in cli.samples_in(Path("run")) if sample["request"]["stage"] == "import"]
    assert imported[: len(before)] == before
    assert sorted(sample["request"]["key"] for sample in imported) == [f"256K-d32-p{n}-block-overlap" for n in (2, 4)]
    assert len(list(Path("run").rglob("read_*.txt"))) == 2
    assert (best["pairs"] >= 5, best["write_bytes_per_second"]) == (True, None)
    assert os.listdir(drive) == []


@given(st.sets(st.sampled_from(expand_grid(DEFAULT_GRID)), min_size=1))
def test_any_rest_of_a_grid_is_split_into_whole_grids_that_hold_each_setting_once(rest):
    grids = [expand_grid(spanning(part)) for part in whole_grids(sorted(rest))]
    assert sorted(setting for grid in grids for setting in grid) == sorted(rest)


def test_a_measurement_that_hangs_is_stopped_at_the_time_out(drive):
    process = cli.start("tune", drive, "--timeout", "8s", *SMALL)
    stuck = cli.wait_until(lambda: ds_io_of(process))[0]
    stuck.send_signal(signal.SIGSTOP)
    assert "no progress" in cli.finish(process, 1, timeout=60).stderr
    assert cli.wait_until(lambda: cli.is_gone(stuck), 10)
    assert os.listdir(drive) == []


def test_a_failure_that_exits_0_is_noticed(drive, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif any(a.endswith('/ds_io') for a in sys.orig_argv):\n"
        "    print('Found 1 validation errors', flush=True)\n    os._exit(0)\n"
    )
    message = cli.run("tune", drive, *SMALL, env={"PYTHONPATH": str(tmp_path)}, expect=1).stderr
    assert "0 of 2 speeds" in message
    assert "validation errors" in message
    assert "--resume" not in message
    assert os.listdir("run") == []  # So the same command can be given again.


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_lives_on_after_a_signal(drive, number):
    process = cli.start("tune", drive, *SMALL)
    running = cli.wait_until(lambda: ds_io_of(process))[0]
    running.send_signal(signal.SIGSTOP)
    process.send_signal(number)
    cli.finish(process, 130 if number == signal.SIGINT else -9, timeout=30)
    assert cli.wait_until(lambda: cli.is_gone(running), 10)


def test_gds_without_gpu_is_refused(drive):
    assert "needs --gpu" in cli.run("tune", drive, "--gds", expect=2).stderr
