"""The public functions take text for paths and sizes, and refuse what the commands refuse, in the same words."""

import json
import os
import pickle
from pathlib import Path

import pytest
from click.testing import CliRunner

import nvmebench
from nvmebench import SweepOptions, TuneOptions
from nvmebench.cli.commands import cli
from tests.support.jobs import write_json, zero3
from tests.support.released import copy_run


def sweep(**options):
    return lambda: nvmebench.run_sweep(SweepOptions(**{"directories": ["."], **options}))


def tune(**options):
    return lambda: nvmebench.run_tune(TuneOptions(["."], **options))


@pytest.mark.parametrize(
    ("words", "call", "cause"),
    [
        ("sweep . --write-budget 0", sweep(write_budget=0), "--write-budget"),
        ("sweep . --time-budget -1", sweep(time_budget=-1), "--time-budget"),
        ("sweep . --time-budget nan", sweep(time_budget=float("nan")), "--time-budget"),
        ("sweep . --strategy foo", sweep(strategy="foo"), "not one of race, grid"),
        ("sweep . --workload foo", sweep(workload="foo"), "not one of stream"),
        ("sweep . --engine foo", sweep(engine="foo"), "not one of aio, gds"),
        ("sweep . --device tpu", sweep(device="tpu"), "not one of cpu, cuda"),
        ("sweep . --ranks 0", sweep(ranks=0), "--ranks"),
        ("sweep . --io-size 0", sweep(io_size=0), "--io-size"),
        ("sweep . --queue-depth 8,1.5", sweep(queue_depth=[8, 1.5]), "--queue-depth"),
        ("sweep . --block-size=", sweep(block_size=[]), "the list is empty"),
        ("sweep . --single-submit maybe", sweep(single_submit=["maybe"]), "neither true nor false"),
        ("sweep . --out=", sweep(out=""), "it is empty"),
        ("sweep . --config=", sweep(config=""), "it is empty"),
        ("tune . --loops 0", tune(loops=0), "--loops"),
        ("tune . --io_size 0", tune(io_size=0), "--io_size"),
        ("tune . --timeout 0", tune(timeout_seconds=0), "--timeout"),
        ("checkpoint . --size 0", lambda: nvmebench.time_checkpoints(".", size_bytes=0), "--size"),
        ("checkpoint . --write-budget 0", lambda: nvmebench.time_checkpoints(".", write_budget=0), "not a size"),
        ("verify c.json --pairs 1", lambda: nvmebench.verify_config("c.json", pairs=1), "at least 2 pairs"),
        ("verify c.json --size 0", lambda: nvmebench.verify_config("c.json", parameters=0), "--size"),
        ("verify", nvmebench.verify_config, "No CONFIG"),
        ("verify c.json --lora 8 -- x", lambda: nvmebench.verify_config("c.json", command="x", lora=8), "synthetic"),
        ("optimize", nvmebench.optimize_job, "no job to tune"),
        ("optimize c.json", lambda: nvmebench.optimize_job("c.json"), "no job to tune"),
        ("optimize --ram 0 -- x", lambda: nvmebench.optimize_job(command="x", ram=0), "--ram"),
        ("optimize --lora 8 -- x", lambda: nvmebench.optimize_job(command="x", lora=8), "Leave it out"),
        ("report . --format pdf", lambda: nvmebench.write_report(".", formats="pdf"), "formats from html"),
        ("import . --out=", lambda: nvmebench.import_logs(".", out=""), "it is empty"),
    ],
)
def test_a_bad_value_is_refused_alike_by_the_command_and_the_function_before_any_io(words, call, cause):
    with pytest.raises(nvmebench.InputError, match=cause) as refusal:
        call()
    done = CliRunner().invoke(cli, words.split())
    assert done.exit_code == 2
    assert str(refusal.value).replace("'", "") in done.stderr.replace("'", "")
    assert os.listdir() == []


@pytest.mark.parametrize(
    "call",
    [
        sweep(directories=""),
        lambda: nvmebench.run_tune(TuneOptions([""])),
        lambda: nvmebench.time_checkpoints(""),
        lambda: nvmebench.diagnose(""),
        lambda: nvmebench.load_run(""),
        lambda: nvmebench.import_logs(""),
        lambda: nvmebench.write_report([""]),
        lambda: nvmebench.verify_config(""),
    ],
)
def test_an_empty_path_never_means_the_working_directory(call):
    with pytest.raises(nvmebench.InputError, match="it is empty"):
        call()


def test_functions_that_need_no_drive_take_text_for_paths():
    copy_run("sweep")
    write_json("c.json", zero3("/mnt/nvme", optimizer=None))
    Path("logs").mkdir()
    Path("logs/read_block_overlap_ftd1_d32_bs1M_p2.txt").write_text("E2E Read Speed = 2.0 GB/sec")
    shown = repr(nvmebench.import_logs("logs", out="imported")).splitlines()
    assert shown == [
        "Unconfirmed: 1 MiB × depth 32 × 2 threads leads, but that may be luck.",
        "Report: imported/report.html",
    ]
    assert nvmebench.write_report(["imported"], out="out", formats=["md"]).files == [Path("out/report.md")]
    assert len(nvmebench.load_run("imported/best.json")) == 1
    nvmebench.apply_settings("imported", "c.json", output="new.json", force=True)
    assert '"intra_op_parallelism": 2' in Path("new.json").read_text()
    assert any("/mnt/nvme" in one.seen for one in nvmebench.check_config("new.json", best="imported").findings)


def test_a_placeholder_is_not_measured_as_if_it_were_a_default_or_a_path():
    Path("c.json").write_text(json.dumps(zero3("/mnt", aio={"queue_depth": "DEPTH"})).replace('"DEPTH"', "${DEPTH}"))
    with pytest.raises(nvmebench.InputError, match=r"aio\.queue_depth is a placeholder"):
        nvmebench.run_sweep(SweepOptions(directories=".", config="c.json"))
    Path("job.sh").write_text(f"cat > c.json <<END\n{json.dumps(zero3('$SWAP'))}\nEND\n")
    with pytest.raises(nvmebench.InputError, match="nvme_path is a placeholder"):
        nvmebench.verify_config("job.sh")


def test_a_sweep_takes_text_for_paths_and_values(drive):
    write_json("spec.json", {"queue_depth": [4]})
    write_json("c.json", zero3(drive, aio={"block_size": 65536}))
    options = SweepOptions(
        block_size="256K, 1m",
        parallelism=range(1, 3),
        single_submit="false",
        overlap_events=True,
        directories="drive",
        spec="spec.json",
        config="c.json",
        dry_run=True,
    )
    plan = nvmebench.run_sweep(options).plan
    assert plan.settings == tuple(f"{block}-d4-p{count}-block-overlap" for block in ("256K", "1M") for count in (1, 2))
    assert (plan.baseline, plan.directories) == ("64K-d8-p1-block-overlap", (str(drive),))
    assert "direct I/O" in {finding.key for finding in nvmebench.diagnose("drive")}


@pytest.mark.parametrize("name", dir(nvmebench))
def test_a_public_name_is_its_own_and_can_be_sent_to_another_process(name):
    public = getattr(nvmebench, name)
    assert public.__name__ == name and pickle.loads(pickle.dumps(public)) is public
