"""What `check` predicts, against what real DeepSpeed then does."""

import json
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from nvmebench import check_config
from nvmebench.units import MIB
from nvmebench.zero.models.reading import read_model
from nvmebench.zero.reading import read_job
from nvmebench.zero.traffic import derive_workload
from tests.support import cli
from tests.support.jobs import WIDTHS, needs_memlock, train, try_training, write_json, write_model, zero3

PIPELINED = {"pipeline_read": True, "pipeline_write": True}
UNEVEN = (512, 3001, 700, 2050, 64, 1500, 1500)
SHORT_REUSE = {"stage3_max_reuse_distance": 3_000_000}
# (layer widths, ranks, changes to a working config). Those that are tight have exactly enough buffers.
WORKING = {
    "tight": (WIDTHS, 1, {"param": {"buffer_count": 6, "buffer_size": 1024 * 1024}}),
    "optimizer only, fp32": (UNEVEN, 1, {"param": None, "bf16": {"enabled": False}}),
    "pipelined": (WIDTHS, 1, {"optimizer": {**PIPELINED, "buffer_count": 12}}),
    "tight reuse": (WIDTHS, 1, {"param": {"buffer_count": 2}, "zero": SHORT_REUSE, "gradient_accumulation_steps": 2}),
    "partly resident": (UNEVEN, 1, {"param": {"max_in_cpu": 4_000_000, "buffer_size": 2_300_000, "buffer_count": 2}}),
    "large blocks": (
        UNEVEN,
        1,
        {"param": {"buffer_size": 2_300_000}, "aio": {"block_size": 4 * MIB, "intra_op_parallelism": 3}},
    ),
    "two ranks": ((1536,) * 5, 2, {"param": {"buffer_size": 1536 * 768, "buffer_count": 4}}),
    "parameters only": (WIDTHS, 1, {"optimizer": {"device": "cpu"}}),
}
# (layer widths, changes, the key at fault, what DeepSpeed says)
BROKEN = {
    "one parameter buffer short": (WIDTHS, {"param": {"buffer_count": 5}}, "offload_param.buffer_count", "Not enough"),
    "one short for reuse": (WIDTHS, {"param": {"buffer_count": 1}, "zero": SHORT_REUSE}, "buffer_count", "Not enough"),
    "small buffers": (UNEVEN, {}, "offload_param.buffer_size", "than buffer size"),
    "one pipeline flag": (
        WIDTHS,
        {"optimizer": {"pipeline_read": True, "buffer_count": 7}},
        "buffer_count",
        "Assertion",
    ),
    "both pipeline flags": (WIDTHS, {"optimizer": {**PIPELINED, "buffer_count": 11}}, "buffer_count", "Assertion"),
    "fast_init": (WIDTHS, {"optimizer": {"fast_init": True}}, "offload_param.buffer_size", "too small"),
    "rejected key": (WIDTHS, {"optimizer": {"buffer_size": 1e8}}, "offload_optimizer.buffer_size", "Extra inputs"),
    "quoted boolean": (WIDTHS, {"aio": {"single_submit": "false", "num_threads": 2}}, "aio.single_submit", "TypeError"),
    "nested aio": (WIDTHS, {"zero": {"aio": {"queue_depth": 16}}}, "zero_optimization.aio", "Extra inputs"),
    "no path": (WIDTHS, {"optimizer": {"nvme_path": None}}, "offload_optimizer.nvme_path", "TypeError"),
}


def problems(config, severity="error", **options):
    result = check_config(write_json("c.json", config), **options)
    return {finding.key: str(finding) for finding in result.findings if finding.severity == severity}


@needs_memlock
@pytest.mark.parametrize("name", WORKING)
def test_a_config_that_passes_trains_with_the_predicted_disk_memory_and_io(drive, name):
    widths, ranks, changes = WORKING[name]
    config, model = write_json("c.json", zero3(drive, **changes)), write_model("model.safetensors", widths)
    estimates = cli.run_json("check", config, "--model", model, "--ranks", ranks)["estimates"]
    result = train(config, widths, ranks=ranks)
    assert estimates["disk_bytes"] == pytest.approx(sum(file.stat().st_size for file in drive.rglob("*.swp")), rel=0.01)
    assert estimates["locked_bytes"] == pytest.approx(result["locked_bytes"] * ranks, rel=0.01)

    recorded, sizes = Counter(), set()
    for transfer, count in result["transfers"].items():
        kind, op, size = transfer.split()
        recorded[kind, op] += int(size) * count
        sizes.add((kind, int(size)))
    derived = Counter()
    for part in derive_workload(replace(read_job(config), model=read_model(model), ranks=ranks), None)[0].traffic:
        derived[part.name, "read"] = part.read_bytes + part.write_bytes * part.overlapped
        derived[part.name, "write"] = part.write_bytes
        assert (part.name, part.tensor_bytes) in sizes
    assert dict(derived) == pytest.approx(dict(recorded), rel=0.1)


@needs_memlock
@pytest.mark.parametrize("name", BROKEN)
def test_a_config_that_fails_the_check_crashes_and_trains_once_fixed(drive, name):
    widths, changes, key, symptom = BROKEN[name]
    config, model = write_json("c.json", zero3(drive, **changes)), write_model("model.safetensors", widths)
    assert re.search(rf"error +\S*{key}: ", cli.run("check", config, "--model", model, expect=1).stdout)
    result, output = try_training(config, widths)
    assert result is None
    assert symptom in output
    cli.run("check", config, "--model", model, "--fix")
    assert len(train(config, widths)["losses"]) == 3


@needs_memlock
def test_on_4kn_sectors_check_knows_which_models_fail(mount):
    point = mount("200M", 4096)
    config = write_json("c.json", zero3(point, optimizer=None))
    assert "some sizes fail" in cli.run("check", config).stdout
    for widths, works in (((1024, 1024), True), ((1024, 1023), False)):
        assert check_config(config, model=write_model("m.safetensors", widths)).will_run == works
        assert bool(try_training(config, widths)[0]) == works


def test_the_machines_limits_are_held_against_the_ranks(tmp_path):
    assert problems(zero3(tmp_path), ranks=2).keys() <= {"memlock"}
    found = problems(zero3(tmp_path, zero={"sub_group_size": 1e12}, aio={"queue_depth": 2**20}), model="9T", ranks=8)
    assert {"RAM", "aio.queue_depth"} <= found.keys()
    assert any("Free some space" in text for text in found.values())
    limited = ["prlimit", "--memlock=65536", *cli.UNPRIVILEGED]
    assert "ulimit -l" in cli.run("check", write_json("c.json", zero3(tmp_path)), prefix=limited, expect=1).stdout


def test_paths_and_gds_are_checked_against_this_machine(tmp_path):
    Path("file").touch()
    assert "not a directory" in problems(zero3(tmp_path / "file/swap"))["zero_optimization.offload_param.nvme_path"]
    assert (
        "does not exist"
        in cli.run_json("check", write_json("c.json", zero3(tmp_path / "new", param=None)))["findings"][1]["seen"]
    )
    assert "aio.use_gds" in problems(zero3(tmp_path, aio={"use_gds": True}))
    assert "Only stage 3" in problems(zero3(tmp_path, zero={"stage": 2}), "warning")["zero_optimization.stage"]


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"zero": {"overlap_comm": "True,"}}, "zero_optimization.overlap_comm"),
        ({"zero": {"stage": 4}}, "zero_optimization.stage"),
        ({"optimizer": {"ratio": 2}}, "zero_optimization.offload_optimizer.ratio"),
        ({"param": {"buffer_size": "100M"}}, "zero_optimization.offload_param.buffer_size"),
        ({"param": {"buffer_count": 0}}, "zero_optimization.offload_param.buffer_count"),
        ({"train_batch_size": 7}, "train_batch_size"),
    ],
)
def test_values_that_deepspeed_rejects_are_errors(tmp_path, changes, key):
    assert key in problems(zero3(tmp_path, **changes), ranks=4)


def test_fix_leaves_what_is_ambiguous(tmp_path):
    config = write_json("c.json", zero3(tmp_path, zero={"reduce_sactter": True, "turbo": 1}))
    result = check_config(config, fix=True)
    assert not result.will_run
    assert json.loads(config.read_text()) == zero3(tmp_path, zero={"reduce_scatter": True, "turbo": 1})


def test_with_best_it_gives_time_and_wear_and_warns_of_another_job(tmp_path):
    speeds = {"read_bytes_per_second": 2e9, "write_bytes_per_second": 1e9, "workload": {"name": "stream"}}
    best = write_json("best.json", {"schema": 1, "aio": {"queue_depth": 8}, "verdict": "no-gain", **speeds})
    config = write_json("c.json", zero3(tmp_path, param=None))
    result = check_config(config, model=write_model("m.safetensors", (4096,) * 3), ranks=2, best=best)
    moved = 16 * 2 * 4096**2
    assert result.estimates.io_seconds_per_step == pytest.approx(moved / 2e9 + moved / 1e9, rel=0.01)
    assert result.estimates.written_bytes_per_day == pytest.approx(86400 * 2e9 / 3, rel=0.01)
    said = " ".join(map(str, result.findings))
    assert "measured 1 rank, and this job has 2" in said
    assert "`stream` workload" in said
    assert "I/O time" not in " ".join(result.not_checked)


def test_it_asks_only_for_the_flags_that_are_missing(tmp_path):
    config = write_json("c.json", zero3(tmp_path, param=None))
    speeds = "--best with both speeds, or --drive-speed"
    assert f"I/O time and wear: give --model, and {speeds}" in check_config(config).not_checked
    assert f"I/O time and wear: give {speeds}" in check_config(config, model="7B").not_checked
    assert "I/O time and wear: give --model" in check_config(config, drive_speed="3G").not_checked


@pytest.mark.parametrize(("more", "severity"), [({}, "note"), ({"aio": {"queue_depth": 32}}, "warning")])
def test_a_job_that_stays_in_ram_is_warned_only_of_idle_aio_values(tmp_path, more, severity):
    findings = check_config(zero3(tmp_path, param={"device": "cpu"}, optimizer={"device": "cpu"}) | more).findings
    assert [finding.severity for finding in findings if finding.code == "no-nvme-offload"] == [severity]
