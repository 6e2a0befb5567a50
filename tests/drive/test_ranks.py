"""Several ranks on one machine, and two real torchrun agents on loopback."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import nvmebench
from nvmebench.drive.workers import pool
from nvmebench.observer import SILENT
from tests.support import cli
from tests.support.cli import LONGER, TINY, samples_in, wait_for_samples, workers_of
from tests.support.jobs import free_port, torchrun

RUN = Path("run")
IMPATIENT = {"NVMEBENCH_HANG_SECONDS": "3"}


def test_ranks_are_spread_over_the_directories_and_the_slowest_sets_the_score(drive, tmp_path):
    (tmp_path / "other").mkdir()
    best = cli.run_json("sweep", drive, "other", "--ranks", 3, "--out", RUN, *TINY)
    places = json.loads((RUN / "machine.json").read_text())["places"]
    assert [Path(place["path"]).name for place in places] == ["drive", "other", "drive"]
    nodes = {int(node.name[4:]) for node in Path("/sys/devices/system/node").glob("node[0-9]*")}
    assert {place["numa_node"] for place in places} <= (nodes or {None})
    assert best["ranks"] == 3
    assert best["written_bytes"] <= 200 << 20
    for sample in samples_in(RUN):
        assert sample["seconds"] >= max(rank["seconds"] for rank in sample["ranks"])
        passes = len(sample["series"].get("pass_ends", [])) or sample["request"]["repeats"]
        assert sample["moved_bytes"] == 3 * passes * (4 << 20)
    assert set(nvmebench.load_run(RUN, per_rank=True)["rank"]) == {0, 1, 2}


@pytest.mark.alone  # With fewer free cores, the same rank can be the first and the last in every sample.
def test_more_ranks_than_cores_are_timed_from_the_first_start_to_the_last_end(mount):
    best = cli.run_json("sweep", mount("300M", 512), "--ranks", 6, "--out", RUN, *TINY, "--write-budget", "600M")
    assert {"counters", "other traffic"}.isdisjoint(finding["key"] for finding in best["findings"])
    samples = [sample for sample in samples_in(RUN) if sample["request"]["stage"] == "confirm"]
    for sample in samples:  # Every rank's reading of the counters covers all ranks' I/O.
        counted = "device_read_bytes" if sample["request"]["op"] == "read" else "device_written_bytes"
        assert min(rank[counted] for rank in sample["ranks"]) >= sample["moved_bytes"]
    # The two are equal whenever one rank is both the first to start and the last to end.
    beyond = [one["seconds"] - max(rank["seconds"] for rank in one["ranks"]) for one in samples_in(RUN)]
    assert min(beyond) > -1e-6 and max(beyond) > 1e-4


@pytest.mark.parametrize(("rank", "number"), [(1, signal.SIGKILL), (1, signal.SIGSTOP), (0, signal.SIGSTOP)])
def test_a_local_rank_that_dies_or_hangs_ends_the_run_and_is_named(drive, rank, number):
    process = cli.start("sweep", drive, "--ranks", 3, "--out", RUN, *LONGER, env=IMPATIENT)
    wait_for_samples(RUN, 8)
    workers = workers_of(process)
    workers[rank].send_signal(number)
    assert f"Error: Rank {rank} (" in cli.finish(process, 1, timeout=60).stderr
    assert all(map(cli.is_gone, workers))
    assert len(samples_in(RUN)) >= 8
    assert list(drive.iterdir()) == []


def test_a_rank_that_reports_first_and_then_exits_is_not_blamed(monkeypatch, tmp_path):
    monkeypatch.setattr(pool, "WORKER_MODULE", "tests.support.late_rank_0")
    workers = pool.WorkerPool([pool.WorkerSpec(rank, tmp_path) for rank in range(3)], SILENT)
    with workers, pytest.raises(pool.WorkerFailed, match=r"^Rank 1 died or stopped answering"):
        workers.greet()


@pytest.fixture
def agents():
    started = []

    def start(directories, *flags):
        port = free_port()
        for node, directory in enumerate(directories):
            command = [sys.executable, *torchrun(1, 2, node, port), "-m", "nvmebench", "sweep", directory]
            env = {**os.environ, **IMPATIENT, "GLOO_SOCKET_IFNAME": "lo"}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            started.append(subprocess.Popen([*command, "--out", RUN, *flags], env=env, text=True, **pipes))
        return started

    yield start
    for agent in started:
        agent.terminate()
        agent.wait()


def test_two_agents_run_one_search_and_only_rank_0_reports(drive, agents):
    first, second = (cli.finish(agent, timeout=180) for agent in agents([drive, drive], *TINY, "--json"))
    assert json.loads(first.stdout)["ranks"] == 2
    assert second.stdout == ""
    assert {len(sample["ranks"]) for sample in samples_in(RUN)} == {2}
    assert list(drive.iterdir()) == []


def test_a_rank_that_fails_its_checks_is_named_on_every_node(drive, agents):
    for agent in agents([drive, "missing"], *TINY):
        assert "Rank 1 failed its checks: missing does not exist" in cli.finish(agent, 1, timeout=90).stderr
    assert list(drive.iterdir()) == []


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_rank_on_another_node_that_dies_or_hangs_ends_the_run_everywhere(drive, agents, number):
    both = agents([drive, drive], *LONGER)
    wait_for_samples(RUN, 8)
    workers_of(both[1])[0].send_signal(number)
    for agent in both:
        assert "Error: Rank 1" in cli.finish(agent, 1, timeout=90).stderr
    assert len(samples_in(RUN)) >= 8
    assert list(drive.iterdir()) == []
