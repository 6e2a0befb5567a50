"""recheck's verdicts on stored samples with a known truth, and the command on real drives."""

import json
import math
import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import nvmebench
from nvmebench.aio_setting import DEFAULTS
from nvmebench.commands.recheck.command import take_rounds
from nvmebench.commands.recheck.speeds import DriveSpeeds, judge, speed_ratios
from nvmebench.drive.plan import Limits, TransferCosts
from nvmebench.findings import Finding
from nvmebench.host.activity import claim_drive
from nvmebench.host.drives import Disk, describe_drive
from nvmebench.host.limits import huge_pages_obstacle
from nvmebench.search.session import Session
from nvmebench.units import GIB, MIB
from tests.support import cli, drives
from tests.support.released import conclude_stored, copy_run, edit_json
from tests.support.runs import HEALTH, cloud_place, place, store_recheck, store_run


def sweep_at(bytes_per_second, path="/mnt/nvme", folder="sweep", places=None, gain=1, **spec):
    drive = type("Flat", (drives.Drive,), {"top": bytes_per_second, "huge_pages_gain": gain})(0, noise=0.02)
    outcome = drives.search(
        drive, settings=[DEFAULTS], seconds=1e5, **{"io_bytes": 4 * MIB, "disk_bytes": 64 * MIB, **spec}
    )
    samples = [replace(s, request=replace(s.request, repeats=1)) for s in outcome.session.samples]
    return store_run(Path(folder), outcome, [DEFAULTS], places or [place(path=str(path))], samples)


def rechecked(run, *shares, folder="now", **options):
    conclusion = conclude_stored(store_recheck(Path(folder), run, shares, **options))
    return conclusion.best, conclusion.report()


@pytest.mark.parametrize(
    ("share", "spread", "verdict", "said"),
    [
        (1, 0.02, "same", "Not slower: node:/mnt/nvme works at"),
        (0.93, 0.01, "same", "Not slower"),
        (0.7, 0.02, "slower", "Slower: node:/mnt/nvme works at 0."),
        ({"read": 1, "write": 0.7}, 0.02, "slower", "Slower: node:/mnt/nvme writes at 0."),
        (1.4, 0.02, "faster", "Faster"),
        (0.85, 0.02, "inconclusive", "too wide for a tolerance of 15%"),
        (0.8, 0.3, "inconclusive", "Check again, or raise --tolerance"),
    ],
)
def test_the_verdict_follows_the_interval(share, spread, verdict, said):
    best, report = rechecked(sweep_at(2 * GIB), share, spread=spread)
    assert (best.verdict, said in report.headline, bool(best.reason)) == (verdict, True, verdict == "inconclusive")
    if spread < 0.1 and not isinstance(share, dict):
        assert best.gain.ratio == pytest.approx(share, rel=0.02)
        assert best.read_bytes_per_second == pytest.approx(2 * GIB * share, rel=0.04)


@pytest.mark.parametrize("processes_before", [1, 12])
@pytest.mark.parametrize("modes", [(1,), (1.5, 2.4)], ids=["normal", "two modes"])
def test_the_interval_holds_the_truth_however_processes_differ(processes_before, modes):
    luck, held, alarms = random.Random(1), 0, 0

    def drive(count):
        return DriveSpeeds(
            place(), 1, {"read": [luck.choice(modes) * luck.lognormvariate(0, 0.15) for _ in range(count)]}
        )

    for _ in range(400):
        ratios = speed_ratios(drive(12), drive(processes_before), {"read": 1}, 0)
        held += ratios["read"].low < 1 < ratios["read"].high
        alarms += judge(ratios, 0.15) == "slower"
    assert (held >= 0.94 * 400, alarms <= 4) == (True, True), (held, alarms)


def test_a_recheck_as_the_reference_narrows_the_interval_of_a_run_without_a_stream():
    first, _ = rechecked(sweep_at(2 * GIB, job=None), 1, spread=0.1, folder="first")
    second, _ = rechecked(Path("first"), 1, spread=0.1, seed=1)
    assert math.log(second.gain.high / second.gain.low) < 0.6 * math.log(first.gain.high / first.gain.low)
    assert ["reference-one-process" in {f.code for f in best.findings} for best in (first, second)] == [True, False]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"places": [place(findings=(Finding("warning", "busy", "It is busy.", code="busy"),))]}, "It is busy."),
        ({"seen": {"busy_cpu_share": [0.9]}}, "kept the CPUs of node 90% busy"),
        ({"places": [place(huge_pages_obstacle="transparent huge pages are off in this kernel")]}, "are off"),
        ({"seen": {"huge_bytes": [0]}}, "too few of them free"),
        ({"processes": 3}, "Only 3 of the 5"),
    ],
)
def test_a_loss_with_another_cause_is_inconclusive(options, reason):
    best, _ = rechecked(sweep_at(2 * GIB, gain=2, huge_pages=True, io_bytes=32 * MIB), 0.5, **options)
    assert (best.verdict, reason in best.reason) == ("inconclusive", True)


@pytest.mark.parametrize(
    "options",
    [
        {"seen": {"busy_cpu_share": [1.0]}},
        {"seen": {"huge_bytes": [0]}},
        {"places": [place(findings=(Finding("warning", "busy", "It is busy.", code="busy"),))]},
    ],
)
def test_a_loss_too_large_for_its_excuse_is_slower(options):
    best, _ = rechecked(sweep_at(2 * GIB, gain=2, huge_pages=True, io_bytes=32 * MIB), 1 / 8, **options)
    assert (best.verdict, best.reason) == ("slower", None)


def test_a_cloud_volume_that_may_have_spent_its_credit_since_is_not_called_slower():
    places = [cloud_place()]
    run = sweep_at(GIB, places=places)
    spent, unchanged = (rechecked(run, share, folder=str(share), places=places)[0] for share in (1 / 8, 1))
    assert (spent.verdict, "burst credit" in spent.reason, unchanged.verdict) == ("inconclusive", True, "same")
    assert spent.may_be_a_burst and unchanged.may_be_a_burst


def test_better_memory_than_a_released_runs_is_not_taken_for_a_faster_drive():
    run = sweep_at(2 * GIB, job=None)
    edit_json(run / "plan.json", lambda plan: plan["limits"].pop("padding_bytes"))
    best, _ = rechecked(run, 1.5, limits=Limits(4 * MIB, padding_bytes=GIB))
    assert (best.verdict, "memory that may have held it back" in best.reason) == ("inconclusive", True)


def test_each_host_has_its_verdict_and_those_behind_the_rest_are_named():
    best, report = rechecked(sweep_at(2 * GIB), 1.3, 1.3, 0.6, 1, 1.3)
    assert [(host.host, host.verdict) for host in best.by_host[:2]] == [("node2", "slower"), ("node3", "same")]
    assert (best.verdict, best.lagging_hosts) == ("slower", ("node2", "node3"))
    assert best.by_host[0].read_bytes_per_second == pytest.approx(1.2 * GIB, rel=0.04)
    assert report.remarks[0].startswith("Lagging behind the rest: node2:/mnt/nvme at 0.4")
    again, _ = rechecked(Path("now"), *[{"read": 1, "write": 1}] * 5, folder="again")
    assert [host.host for host in again.by_host if host.verdict == "faster"] == [
        "node3",
        "node2",
    ]  # Each against its own.


def test_a_busy_host_does_not_lag_and_a_reference_without_huge_pages_excuses_no_loss():
    run = sweep_at(2 * GIB, gain=2, huge_pages=True, io_bytes=32 * MIB)
    best, _ = rechecked(run, 1, 0.5, 1, seen={"busy_cpu_share": [0, 0.9, 0]}, folder="busy")
    assert (best.verdict, best.lagging_hosts) == ("inconclusive", ())
    rechecked(run, 0.6, seen={"huge_bytes": [0]}, folder="first")
    assert rechecked(Path("first"), 0.5, seen={"huge_bytes": [0]})[0].verdict == "slower"


def test_a_sweep_of_several_limited_drives_cannot_clear_one():
    drive = type("Two", (drives.ByteLimited,), {"ranks": 2})(0, noise=0.01)
    places = [place(0, "node"), place(1, "node1")]
    run = store_run(Path("sweep"), drives.search(drive, settings=[DEFAULTS]), [DEFAULTS], places)
    best, _ = rechecked(run, 1.2, 0.5)
    assert [host.verdict for host in best.by_host] == ["slower", "inconclusive"]
    assert "only the slowest one's speed" in best.by_host[1].reason


def measured(drive, workload, size_bytes):
    store_recheck(Path("now"), sweep_at(2 * GIB, workload=workload, io_bytes=size_bytes), [1], processes=0)
    run = conclude_stored(Path("now")).run
    costs = TransferCosts(run.plan.workload, run.plan.ranks)
    session = Session(drive, costs, run.kind.default_budget(run.plan), 0)
    take_rounds(session, costs, run.plan, lambda: False)
    return session


@pytest.mark.parametrize("workload", ["read", "stream"])
def test_large_transfers_get_their_first_rounds_whatever_that_writes(workload):
    samples = measured(drives.Drive(0, noise=0.01), workload, GIB).taken("recheck")
    assert len({sample.request.round for sample in samples}) == 12


def test_the_first_reads_of_new_files_do_not_count():
    class SlowAtFirst(drives.Drive):
        reads = 0

        def pass_seconds(self, request, speed):
            self.reads += request.op == "read" and request.file_sets > 1
            return super().pass_seconds(request, speed) * (2 if 0 < self.reads <= 2 * request.file_sets else 1)

    samples = measured(SlowAtFirst(0, noise=0.01), "stream", 4 * MIB).taken("recheck")
    assert min(sample.bytes_per_second for sample in samples) > 0.9 * SlowAtFirst.top


def test_a_drive_that_begins_to_fail_gets_no_verdict_from_the_survivors():
    class Failing(drives.Drive):
        def sample(self, request, *arguments):
            sample = super().sample(request, *arguments)
            return replace(sample, error="Input/output error.") if request.round in (6, 9) else sample

    with pytest.raises(nvmebench.NvmebenchError, match="no longer works here: Input/output error"):
        measured(Failing(0, noise=0.01), "stream", 32 * MIB)


def test_what_else_changed_is_said():
    def machine(kernel, firmware, link, serials, state, free, throttled):
        disks = tuple(
            Disk(f"nvme{n}n1", serial=one, pcie_link=link, firmware=firmware) for n, one in enumerate(serials)
        )
        drive = replace(place().drive, disks=disks, layers=("raid1",), raid_state=state, free_bytes=free * GIB)
        health = (replace(HEALTH, throttle_count=throttled),)
        return [place(drive=drive, versions={"kernel": kernel, "deepspeed": "0.20.3"}, health=health)]

    run = sweep_at(2 * GIB, places=machine("6.1", "A1", "16 GT/s ×4", "ab", "whole", 900, 0))
    best, report = rechecked(run, 1, places=machine("6.12", "B2", "16 GT/s ×2", "a", "degraded by 1", 90, 7))
    assert [(change.before, change.now) for change in best.by_host[0].changes] == [
        ("6.1", "6.12"), ("2 (a, b)", "a"), ("whole", "degraded by 1"), ("A1", "B2"), ("16 GT/s ×4", "16 GT/s ×2"),
        ("900 GiB", "90 GiB"), ("0", "7"),
    ]  # fmt: skip
    assert "the firmware was A1, and is B2" in report.remarks[0]
    renamed = machine("6.1", "A1", "16 GT/s ×4", "ba", "whole", 890, 0)
    assert rechecked(run, 1, places=renamed, folder="renamed")[0].by_host[0].changes == ()


def test_a_released_run_says_what_it_leaves_uncertain():
    now = place(drive=replace(place().drive, disks=(Disk("nvme0n1", firmware="A1"),)), health=(HEALTH,))
    best, _ = rechecked(copy_run("sweep"), 1, places=[now])
    said = " ".join(map(str, best.findings))
    assert "has no stream" in said and "did not store the firmware or the health log" in said


@pytest.mark.parametrize(
    ("name", "arguments", "said"),
    [
        ("checkpoint", {}, "no confirmed speeds of a drive"),
        ("import", {}, "no confirmed speeds of a drive"),
        ("sweep-stopped-racing", {}, "unconfirmed.*--resume"),
        *(("sweep", {"tolerance": value}, "For 15%, write 15") for value in (0.15, 0, 100, "nan", "-5", "")),
    ],
)
def test_what_cannot_be_rechecked_is_refused_before_anything_is_written(name, arguments, said):
    with pytest.raises(nvmebench.InputError, match=said):
        nvmebench.recheck_run(copy_run(name), ["."], **arguments)
    assert os.listdir() == [name]


def test_a_damaged_reference_is_named_and_a_recheck_is_not_applied():
    rechecked(sweep_at(2 * GIB), 1)
    with pytest.raises(nvmebench.InputError, match="compares no settings"):
        nvmebench.tuned_config({"zero_optimization": {"stage": 3}}, "now")
    edit_json(Path("now/plan.json"), lambda plan: plan["reference"]["drives"][0]["speeds"].update(read=[0]))
    with pytest.raises(nvmebench.InputError, match=r"plan\.json is damaged"):
        nvmebench.write_report(["now"])


@pytest.mark.any_deepspeed
def test_a_real_drive_is_measured_as_the_reference_was_and_its_run_is_the_next_reference(drive):
    """No drive writes at ten terabytes a second, so the first verdict does not depend on the disk's speed."""
    run, flags = sweep_at(1e13, drive), ("--allow-busy", "--json")
    done = cli.start("recheck", run, "--out", "first", *flags)
    printed = done.communicate()[0]
    first = json.loads(printed)
    assert first["gain"]["high"] < 0.85
    assert (first["verdict"], done.returncode) == ("slower", 1)
    samples = [sample for sample in cli.samples_in(Path("first")) if sample["request"]["stage"] == "recheck"]
    assert len({sample["request"]["round"] for sample in samples}) == first["processes"] >= 12
    assert {tuple(s["request"][name] for name in ("key", "size_bytes", "file_sets")) for s in samples} == {
        (DEFAULTS.key, 4 * MIB, 16)
    }
    assert list(drive.iterdir()) == [] and not Path("best.json").exists()

    second = nvmebench.recheck_run("first", tolerance="99%", allow_busy=True).best
    assert second.gain is not None
    assert second.by_host[0].reference_read_bytes_per_second == pytest.approx(first["read_bytes_per_second"])


@pytest.mark.skipif(bool(huge_pages_obstacle()), reason="huge pages cannot be switched here")
@pytest.mark.parametrize("gain", [1, 2], ids=["ordinary", "huge"])
def test_the_pages_are_the_references_whatever_the_environment_says(mount, gain):
    run = sweep_at(2 * GIB, mount("256M"), gain=gain, huge_pages=True, io_bytes=32 * MIB, workload="read")
    env = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"} if gain == 1 else {}
    best = cli.run_json("recheck", run, "--tolerance", 99, "--out", "now", env=env)
    found = [
        int(s["notes"]["huge_bytes"]) for s in cli.samples_in(Path("now")) if s["notes"].get("huge_bytes") is not None
    ]
    assert (best["on_huge_pages"], max(found) >= 24 * MIB) == (gain == 2, gain == 2)


def test_a_drive_in_use_is_left_alone_and_a_failure_does_not_exit_with_1(mount):
    point = mount("256M", sector_bytes=512)
    run = sweep_at(2 * GIB, point)
    with claim_drive(point, describe_drive(point), "other"):
        best = cli.run_json("recheck", run, "--allow-busy")
    assert (best["verdict"], best["written_bytes"]) == ("inconclusive", 0)
    assert "Another nvmebench run" in best["reason"]
    assert "measured too little" in cli.run("recheck", best["run"], expect=2).stderr

    (point / "file").write_bytes(bytes(16 * MIB))
    load = "import os, mmap\nfile, buffer = os.open('file', os.O_DIRECT), mmap.mmap(-1, 16 << 20)\nwhile True: os.preadv(file, [buffer], 0)"  # noqa: E501
    cli.STARTED.append(subprocess.Popen([sys.executable, "-c", load], cwd=point))
    best = cli.run_json("recheck", run)
    assert (best["verdict"], "is busy" in best["reason"], best["written_bytes"]) == ("inconclusive", True, 0)

    limited = ["prlimit", "--fsize=4096"]  # The round trip of direct I/O fails.
    assert cli.run_json("recheck", run, prefix=limited, expect=3)["exit_code"] == 3
