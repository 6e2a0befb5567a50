"""Faults, caused for real on processes, mounts and loop devices that the tests make."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from nvmebench.host.limits import free_aio_slots
from nvmebench.shell import added_to
from tests.support import cli
from tests.support.cli import GENTLE, LONGER, TINY, samples_in, wait_for_samples, wait_until, workers_of
from tests.support.jobs import write_json, zero3

RUN = Path("run")
FAULTY = str(Path(__file__).parents[1] / "support/faulty")


def sweep_under_way(directory, samples=20, **options):
    process = cli.start("sweep", directory, "--out", RUN, *LONGER, **options)
    wait_for_samples(RUN, samples)
    return process


def fill(directory):
    with suppress(OSError), (directory / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 16))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_the_samples_removes_scratch_and_the_printed_command_resumes(drive, number):
    process = sweep_under_way(drive)
    workers = workers_of(process)
    stopped = cli.interrupt(process, number)
    before = samples_in(RUN)
    assert all(map(cli.is_gone, workers))
    assert list(drive.iterdir()) == []
    assert json.loads((RUN / "best.json").read_text())["verdict"] == "unconfirmed"

    best = cli.run_json(*re.search(r"Continue with: nvmebench (.*)", stopped.stderr)[1].split(), "--allow-busy")
    after = samples_in(RUN)
    assert best["verdict"] != "unconfirmed"
    assert best["written_bytes"] <= 1 << 30
    assert after[: len(before)] == before
    requests = [sample["request"] for sample in after]
    repeated = [request for request in requests if request["stage"] == "screen" and requests.count(request) > 1]
    assert len({request["key"] for request in repeated}) == 1  # Only the reference.


def test_a_signal_while_the_worker_starts_leaves_nothing_behind(drive):
    process = cli.start("sweep", drive, *LONGER)
    workers = wait_until(lambda: workers_of(process))
    assert "Nothing had been measured" in cli.interrupt(process).stderr
    assert cli.is_gone(workers[0])
    assert list(drive.iterdir()) == []


def test_a_signal_stops_the_command_although_a_library_that_is_being_imported_drops_exceptions(drive):
    program = """
import signal, sys
from nvmebench.cli.main import main

class DropsExceptions:
    def find_spec(name, *_):
        if name == "pandas._libs.interval":
            try:
                signal.raise_signal(signal.SIGINT)
            except BaseException:
                pass

sys.meta_path.insert(0, DropsExceptions)
main()
"""
    ended = cli.python("-c", program, "sweep", drive, *TINY)
    assert ended.returncode == 130 and "Nothing had been measured" in ended.stderr
    assert list(drive.iterdir()) == []


def test_compiling_is_announced_and_interrupting_it_leaves_no_build_lock(drive, tmp_path):
    process = cli.start("sweep", drive, *TINY, env={"TORCH_EXTENSIONS_DIR": str(tmp_path / "cache")})
    assert any("is compiling" in line for line in process.stderr)
    assert list(tmp_path.glob("cache/*/lock"))
    cli.interrupt(process)
    assert not list(tmp_path.glob("cache/*/lock"))


def test_after_kill_9_the_next_run_clears_our_scratch_and_nothing_of_the_users(drive, tmp_path):
    (tmp_path / "precious").mkdir()
    (tmp_path / "precious/data").write_text("keep")
    process = sweep_under_way(drive)
    (worker,) = workers_of(process)
    process.kill()
    process.communicate()
    wait_until(lambda: cli.is_gone(worker), 10)
    (leftover,) = drive.iterdir()
    shutil.copytree(leftover, drive / ".nvmebench-scratch-copy")
    (drive / ".nvmebench-scratch-link").symlink_to(tmp_path / "precious")
    (drive / ".nvmebench-scratch-file").write_text("keep")
    (drive / ".nvmebench-scratch-empty").mkdir()
    (drive / "tensor-0.swp").write_text("keep")
    (leftover / "link").symlink_to(tmp_path / "precious")

    def theirs():
        paths = (path for path in drive.rglob("*") if not path.is_relative_to(leftover))
        return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in paths}

    before = theirs()
    with (RUN / "samples.jsonl").open("a") as journal:
        journal.write('{"schema":1,"requ')
    assert cli.run_json("sweep", "--resume", RUN, "--allow-busy")["verdict"] != "unconfirmed"
    assert not leftover.exists()
    assert theirs() == before
    assert (tmp_path / "precious/data").read_text() == "keep"


def test_resuming_refuses_another_plan_or_drive_and_shows_both(drive, mount):
    cli.interrupt(sweep_under_way(drive, 3))
    message = cli.run("sweep", "--resume", RUN, "--queue-depth", "2", expect=2).stderr
    assert "It had: 4,8,32,128. Now: 2." in message
    message = cli.run("sweep", mount("64M"), "--resume", RUN, expect=2).stderr
    assert re.search(r"different drive. It had: \w+ .* Now: tmpfs", message)


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGABRT, "SIGABRT"), (signal.SIGSTOP, "hung")])
def test_a_worker_that_aborts_or_hangs_costs_one_setting(drive, number, cause):
    process = sweep_under_way(drive, env={"NVMEBENCH_HANG_SECONDS": "3"})
    (worker,) = workers_of(process)
    worker.send_signal(number)
    assert cause in cli.finish(process).stderr
    assert cli.is_gone(worker)
    assert [cause in sample["error"] for sample in samples_in(RUN) if sample["error"]] == [True]
    assert json.loads((RUN / "best.json").read_text())["verdict"] != "unconfirmed"


def test_repeated_aborts_end_the_run_with_the_cause(drive):
    process = sweep_under_way(drive)
    while process.poll() is None:
        count = len(samples_in(RUN))
        wait_until(lambda: process.poll() is not None or any(not s["error"] for s in samples_in(RUN)[count:]))  # noqa: B023
        with suppress(Exception):
            workers_of(process)[0].send_signal(signal.SIGABRT)
    assert re.search(
        r"Error: (Stopped after \d failed samples|The comparison could not).*SIGABRT", cli.finish(process, 1).stderr
    )
    assert list(drive.iterdir()) == []


@pytest.mark.any_deepspeed
@pytest.mark.parametrize("sector_bytes", [None, 512])
def test_a_disk_that_fills_gives_an_error_and_no_speed(mount, sector_bytes):
    point = mount("48M", sector_bytes)
    process = cli.start("sweep", point, "--out", RUN, *TINY)
    wait_until(lambda: workers_of(process))
    fill(point)
    os.truncate(point / "filler", (point / "filler").stat().st_size - (1 << 20))
    assert "is full" in cli.finish(process, 1).stderr
    assert samples_in(RUN) == []
    assert not list(point.glob(".nvmebench*"))


def test_the_result_is_printed_even_if_the_run_folder_fills_up(drive, mount):
    out = mount("1M") / "run"
    process = cli.start("sweep", drive, "--out", out, *LONGER)
    wait_for_samples(out, 5)
    fill(out.parent)
    done = cli.finish(process, 1)
    assert re.search(r"(Use |Keep the baseline).*\"queue_depth\": \d", done.stdout, re.DOTALL)
    assert "No space left" in done.stderr


@pytest.mark.any_deepspeed
def test_on_a_4kn_device_misaligned_blocks_are_left_out(mount):
    done = cli.run("sweep", mount("64M", 4096), *TINY, "--block-size", "1536,256K", "--out", RUN)
    assert "4096-byte sectors" in done.stderr
    assert not any(sample["error"] for sample in samples_in(RUN))


@pytest.mark.any_deepspeed
def test_a_small_memlock_limit_shrinks_transfers_or_says_what_to_raise(drive):
    limited = ["prlimit", "--memlock=65536:4194304", *cli.UNPRIVILEGED]
    best = cli.run_json("sweep", drive, "--preset", "quick", "--write-budget", "200M", *GENTLE, prefix=limited)
    assert best["workload"]["size_bytes"] < 4 << 20
    assert any("ulimit -l" in finding["fix"] for finding in best["findings"])
    refusal = cli.run("sweep", drive, "--io-size", "64M", *GENTLE, prefix=limited, expect=2).stderr
    assert int(re.search(r"ulimit -l (\d+)", refusal)[1]) >= 64 * 1024


@pytest.mark.alone
def test_with_few_free_aio_slots_deep_settings_are_left_out_and_handles_are_recycled(drive):
    code = (
        "import ctypes,sys; print(ctypes.CDLL('libaio.so').io_setup(int(sys.argv[1]), (ctypes.c_void_p*1)())); input()"
    )
    if free_aio_slots() > 65536:
        pytest.skip("too many aio slots to use up")
    env = cli.child_environment()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": env}
    with subprocess.Popen([sys.executable, "-u", "-c", code, str(free_aio_slots() - 100)], **pipes) as hog:
        assert hog.stdout.readline() == "0\n"
        done = cli.run("sweep", drive, *TINY, "--block-size", "64K,128K,256K", "--queue-depth", "8,128", "--out", RUN)
        hog.stdin.write("\n")
    assert "more aio slots than fs.aio-max-nr leaves free" in done.stderr
    assert not any(sample["error"] for sample in samples_in(RUN))


def test_a_second_sweep_on_the_drive_is_refused_and_names_the_first(drive, tmp_path):
    first = sweep_under_way(drive, 1)
    first.send_signal(signal.SIGSTOP)
    refusal = cli.run("sweep", tmp_path, *TINY, expect=1).stderr
    first.send_signal(signal.SIGCONT)
    assert f"process {first.pid}" in refusal
    assert "--out run" not in refusal  # Another user's command line may hold a secret.
    cli.interrupt(first)


def test_heavy_load_is_refused_without_allow_busy_and_a_trickle_passes(mount):
    point = mount("128M", 512)
    flags = [flag for flag in TINY if flag != "--allow-busy"]
    code = """
import mmap, os, sys, time
file, data = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT | os.O_DIRECT), mmap.mmap(-1, int(sys.argv[2]))
for _ in range(200_000):
    os.pwrite(file, data, 0)
    time.sleep(float(sys.argv[3]))"""
    for size, pause, status in ((8 << 20, 0, 1), (4096, 0.02, 0)):
        load = subprocess.Popen([sys.executable, "-c", code, point / "load", str(size), str(pause)])
        try:
            done = cli.run("sweep", point, *flags, expect=status)
            if status:
                assert re.search(r"loop\d+ is moving .*/s.*--allow-busy", done.stderr)
                assert "is busy" in cli.run("sweep", point, *TINY).stderr
        finally:
            load.kill()
            load.wait()


@pytest.mark.any_deepspeed
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_write_that_is_lost_in_the_confirmation_disqualifies_the_challenger_loudly(drive, tmp_path, ranks):
    config = write_json("c.json", zero3(drive, aio={"block_size": 4096, "queue_depth": 1}))
    env = {"PYTHONPATH": added_to("PYTHONPATH", FAULTY), "LOSE_WRITE_AFTER": str(tmp_path / RUN / "samples.jsonl")}
    flags = (
        "--config",
        config,
        "--workload",
        "stream",
        "--ranks",
        ranks,
        "--out",
        RUN,
        *TINY,
        "--write-budget",
        "600M",
    )
    done = cli.run("sweep", drive, *flags, env=env, expect=1)
    assert "nvmebench apply" not in done.stdout
    assert "came back wrong" in cli.run("apply", RUN, config, "--fresh", expect=1).stderr
    (wrong,) = [sample["request"] for sample in samples_in(RUN) if sample["wrong_data"]]
    assert (wrong["stage"], wrong["side"]) == ("confirm", "challenger")
    assert f"Error: {wrong['key']} is disqualified" in done.stderr
    assert f"{wrong['key']} is disqualified" in done.stdout
    assert 'class="finding error"' in (RUN / "report.html").read_text()
    best = json.loads((RUN / "best.json").read_text())
    assert best["verdict"] != "unconfirmed" and best["disqualified"] == [wrong["key"]] and best["key"] != wrong["key"]
    assert {best["challenger"]["key"], wrong["key"]} == {"256K-d4-p2-block-overlap", "1M-d4-p2-block-overlap"}


@pytest.mark.any_deepspeed
def test_descriptors_from_1024_up_work_in_the_parent(drive):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 4096:
        pytest.skip("the limit on open files is too low")
    code = """
import os, resource, nvmebench
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
held = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
options = nvmebench.SweepOptions(block_size="256K", queue_depth=4, parallelism=2, single_submit=False,
                                 overlap_events=True, io_size="4M", write_budget="100M", directories="drive",
                                 allow_busy=True)
run = nvmebench.run_sweep(options).conclusion.run
print([sample.error for sample in run.samples if sample.error], run.conclude().best.pairs >= 5)"""
    done = cli.python("-c", code)
    assert done.stdout == "[] True\n", done.stderr


def test_resuming_takes_the_same_file_system_under_a_new_device_name(mount, tmp_path):
    point = mount("300M", 512)
    cli.interrupt(sweep_under_way(point, 3))
    before = json.loads((RUN / "machine.json").read_text())["places"][0]["drive"]["source"]
    subprocess.run(["umount", point], check=True)
    attach = ["losetup", "--find", "--show", point.with_suffix(".img")]
    device = subprocess.run(attach, check=True, capture_output=True, text=True).stdout.strip()
    try:
        subprocess.run(["mount", device, point], check=True)
        assert cli.run_json("sweep", "--resume", RUN, "--allow-busy")["pairs"] >= 5
    finally:
        subprocess.run(["losetup", "--detach", device], check=True)  # Takes effect once it is unmounted.
    assert json.loads((RUN / "machine.json").read_text())["places"][0]["drive"]["source"] == device != before
