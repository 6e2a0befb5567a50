import contextlib
import json
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvmebench import import_logs
from nvmebench.aio_setting import Setting
from nvmebench.commands.tune.logs import parse_log
from nvmebench.errors import InputError
from nvmebench.host.toolchain import child_environment
from nvmebench.units import GIB, KIB, MIB
from tests.support import cli

LOGS = Path("_aio_bench_logs")


def log(op, threads, speed, size=400 * MIB, extra=""):
    path = LOGS / f"_aio_bench_{op}_logs/{op}_block_overlap_ftd1_d32_bs1M_p{threads}.txt"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{extra}tid 0: Allocate tensor of size {size} bytes\nE2E {op.title()} Speed = {speed} GB/sec\n")
    return path


def test_the_ranking_is_by_time_not_by_the_sum_of_speeds():
    for threads, read, write in ((1, 9.0, 1.0), (2, 4.0, 4.0), (4, 2.0, 2.0)):
        log("read", threads, read)
        log("write", threads, write)
    best = cli.run_json("import", LOGS)
    assert (best["verdict"], best["gain"], best["aio"]["intra_op_parallelism"]) == ("unconfirmed", None, 2)
    assert (best["read_bytes_per_second"], best["write_bytes_per_second"]) == pytest.approx((4 * GIB, 4 * GIB))
    assert json.loads(Path("best.json").read_text())["aio"] == best["aio"]


@pytest.mark.parametrize("op", ["read", "write"])
def test_logs_of_one_direction_work_without_torch(op):
    log(op, 8, 3.0)
    code = "import sys, pathlib, nvmebench as n; print(n.import_logs(pathlib.Path()).best.key, 'torch' in sys.modules)"
    assert cli.python("-c", code).stdout == "1M-d32-p8-block-overlap False\n"


def test_empty_cut_off_and_differently_sized_logs_are_listed_and_not_ranked():
    log("read", 1, 2.0)
    log("read", 2, 3.0)
    log("read", 4, 50.0, size=MIB)
    log("read", 8, 9.0).write_text("")
    cut = log("read", 16, 9.5)
    cut.write_text(cut.read_text()[:-9])
    best = import_logs(LOGS).best
    said = " ".join(map(str, best.findings))
    assert best.aio == Setting(MIB, 32, 2)
    assert "p8.txt: it is empty" in said
    assert "p16.txt: it ends without a speed" in said
    assert "are ranked without 1 log of 1 MiB on 1 rank." in said


def test_the_printed_depth_wins_over_a_wrong_name_and_gds_is_not_taken_on_trust():
    text = "args = Namespace(queue_depth=32, use_gds=True)\nE2E Read Speed = 2.5 GB/sec"
    assert parse_log("read_single_sequential_ftd2_d1_bs1G_p4.txt", text).setting == Setting(
        GIB, 32, 4, True, False, True
    )
    log("read", 4, 9.0, extra="use_gds=True\n")
    assert import_logs(LOGS).best.aio == Setting(MIB, 32, 4)


def test_the_logs_of_the_real_ds_io_are_read_by_what_ran_whatever_their_names_say(drive):
    speeds = {}
    for op, name, flags in (("write", "", []), ("read", "read_cpu_", ["--read"])):
        command = ["ds_io", "--io_size=4M", "--block_size=256K", "--queue_depth=16", "--single_submit", *flags]
        command += ["--io_parallel=4", "--folder_to_device_mapping", f"{drive}:0", f"{drive}:1"]
        text = subprocess.run(command, env=child_environment(), capture_output=True, text=True, check=True).stdout
        Path(f"sweep/{op}s").mkdir(parents=True)
        Path(f"sweep/{op}s/{name}single_overlap_t2_p8_d16_bs256K.txt").write_text(text)
        speeds[op] = float(re.search(r"E2E \w+ Speed = (\S+)", text)[1]) * GIB
    best = import_logs("sweep").best
    assert (best.aio, best.ranks) == (Setting(256 * KIB, 16, 4, True, True), 2)
    assert {"read": best.read_bytes_per_second, "write": best.write_bytes_per_second} == pytest.approx(speeds)


@pytest.mark.parametrize(
    ("name", "printed", "expected"),
    [
        ("block_sequential_t8_p4", "", (8, 4)),
        ("write_400MB_block_overlap_t8_p2", "Namespace(handle=True, io_parallel=2, threads=8)", (2, 8)),
        ("write_block_overlap_t8_p1", "Namespace(io_parallel=None)\nConfiguring 1 process to folder mapping", (1, 1)),
        ("write_block_overlap_t8_p1", "", "does not tell the threads from the processes"),
        ("block_overlap_t1_p1", "Namespace(engine='torch_io')", "did not measure aio_handle"),
        ("write_block_overlap_t1_p1", "Namespace(gpu=False, handle=False)", "did not measure aio_handle"),
    ],
)
def test_a_ds_io_log_gives_its_threads_and_ranks_or_the_reason_why_not(name, printed, expected):
    with pytest.raises(InputError, match=expected) if isinstance(expected, str) else contextlib.nullcontext():
        found = parse_log(f"{name}_d128_bs2M.txt", f"{printed}\nE2E Write Speed = 2.5 GB/sec\n")
        assert (found.op, found.setting.intra_op_parallelism, found.conditions.ranks) == ("write", *expected)


def test_a_folder_without_logs_exits_2():
    assert "no ds_nvme_tune log" in cli.run("import", ".", expect=2).stderr


_PIECES = st.sampled_from(
    ["E2E Read Speed = ", " GB/sec", "of size ", " bytes", "queue_depth=", "0", "7.5", "e99", "9" * 400, "\n"]
)


@given(
    st.from_regex(r"read_block_overlap_ftd\d{1,2}_d\d{1,12}_bs\d{1,3}[KMGx]?_p\d\.txt", fullmatch=True),
    st.lists(_PIECES),
)
def test_any_log_gives_a_usable_sample_or_a_clear_error(name, pieces):
    with contextlib.suppress(InputError):
        sample = parse_log(name, "".join(pieces) + "E2E Read Speed = 1.5 GB/sec" * (len(pieces) % 2)).sample()
        assert 0 < sample.bytes_per_second < float("inf")
        assert Setting.from_key(sample.request.key).key == sample.request.key
