"""The budgets, by a loop device's own count and on a frozen file system."""

import json
import signal
import subprocess
from pathlib import Path

from nvmebench.host.activity import read_counters
from nvmebench.host.drives import describe_drive
from nvmebench.units import MIB
from tests.support import cli
from tests.support.cli import GENTLE, samples_in, wait_for_samples

RUN = Path("run")


def test_five_kills_and_resumes_keep_the_write_budget_and_the_verdict(mount):
    point = mount("300M", 512)
    device = describe_drive(point).counted_device
    before = read_counters(device).written_bytes
    words = ["sweep", point, "--preset", "quick", "--io-size", "16M", "--write-budget", "1200M", "--out", RUN, *GENTLE]
    for stop in range(5):
        process = cli.start(*words)
        count = len(samples_in(RUN))
        if stop == 3:
            cli.wait_until(lambda: any(sample["request"]["stage"] == "confirm" for sample in samples_in(RUN)))
        else:
            wait_for_samples(RUN, count + (12 if stop < 3 else 1))
        process.send_signal(signal.SIGKILL)
        process.communicate()
        words = ["sweep", "--resume", RUN, "--allow-busy"]
    best = cli.run_json(*words)
    assert best["pairs"] >= 5
    written = read_counters(device).written_bytes - before
    assert written - 4 * MIB <= best["written_bytes"] <= 1200 * MIB  # The file system's journal is the rest.
    assert not (RUN / "pending.txt").exists()


def test_on_a_frozen_file_system_it_says_so_and_ends_once_that_thaws(mount):
    point = mount("300M", 512)
    process = cli.start("sweep", point, "--io-size", "16M", "--time-budget", "25s", "--out", RUN, *GENTLE)
    wait_for_samples(RUN, 5)
    subprocess.run(["fsfreeze", "--freeze", point], check=True)
    try:
        assert any("a file system may be frozen" in line for line in process.stderr)
        assert process.poll() is None
    finally:
        subprocess.run(["fsfreeze", "--unfreeze", point], check=True)
    assert "The time budget ran out" in process.stderr.read()
    assert process.wait() == 1
    assert json.loads((RUN / "best.json").read_text())["verdict"] == "unconfirmed"
    assert not list(point.glob(".nvmebench*"))
