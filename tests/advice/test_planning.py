"""GPU memory, stage 2, and planning for a machine that flags describe. Expected sizes are counted by hand."""

import json
import re
from pathlib import Path

import pytest

from nvmebench import check_config, init_config
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.host import limits
from nvmebench.runtime import node_ram
from nvmebench.units import GIB
from tests.support import cli

TRAINING = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "optimizer": {"type": "AdamW"}}
IN_RAM = {"device": "cpu", "pin_memory": False}
NODE = {"model": "70B", "ranks": 8, "gradient_checkpointing": True, "ram": "512G", "gpu_memory": "80G"}


def config(stage=3, **zero):
    return {**TRAINING, "zero_optimization": {"stage": stage, **zero}}


def found(result, code):
    return next((finding for finding in result.findings if finding.code == code), None)


def with_advice(given, finding):
    """Follows `Set KEY to VALUE, ... and KEY to VALUE` as a reader would."""
    given = json.loads(json.dumps(given))
    for clause in finding.fix.removeprefix("Set ").partition(". It then needs")[0].replace(" and ", ", ").split(", "):
        key, value = clause.split(" to ")
        *blocks, name = key.split(".")
        block = given["zero_optimization"]
        for each in blocks:
            block = block.setdefault(each, {})
        block[name] = value if value in ("cpu", "nvme", "DIR") else json.loads(value)
    return given


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_states_that_no_gpu_holds_are_an_error_whose_advice_works(stage):
    options = {"model": "7B", "gpu_memory": "24G", "ram": "256G", "gradient_checkpointing": True}
    result = check_config(config(stage), **options)
    assert result.verdict == "fails"
    assert result.estimates.peak_gpu_bytes > 16 * result.estimates.parameters
    assert ("has only empty tensors" in found(result, "gpu-memory").fix) == (stage < 3)
    mended = check_config(with_advice(config(stage), found(result, "gpu-memory")), **options)
    assert mended.will_run and not found(mended, "gpu-memory-unsure")
    assert mended.estimates.peak_gpu_bytes + mended.estimates.gpu_left_bytes < 24 * GIB


def test_more_ranks_divide_what_each_stage_partitions():
    def bytes_a_parameter(stage):
        estimates = check_config(config(stage), model="30B", ranks=8, nodes=4).estimates
        return (estimates.peak_gpu_bytes - estimates.gpu_parts["temporary copies"]) / estimates.parameters

    assert list(map(bytes_a_parameter, (0, 2, 3))) == pytest.approx([14, 2 + 12 / 32, 16 / 32], abs=0.05)


def test_little_room_for_activations_leaves_the_verdict_open_and_checkpointing_makes_room():
    given, options = config(offload_optimizer=IN_RAM), {"model": "7B", "gpu_memory": "24G", "ram": "256G"}
    result = check_config(given, **options)
    assert result.will_run and "it may not fit the GPUs" in result.doubts
    assert not found(check_config(given, gradient_checkpointing=True, **options), "gpu-memory-unsure")
    assert not found(check_config(given, tokens=256, **options), "gpu-memory-unsure")
    larger_batch = {**given, "train_micro_batch_size_per_gpu": 8}
    assert found(check_config(larger_batch, gradient_checkpointing=True, **options), "gpu-memory-unsure")


def test_no_error_rests_on_a_feature_whose_memory_is_not_worked_out():
    result = check_config({**config(2), "tensor_parallel": {"autotp_size": 8}}, model="7B", ranks=8, gpu_memory="24G")
    assert not found(result, "gpu-memory")
    assert "tensor_parallel.autotp_size" in found(result, "gpu-memory-unsure").seen


def test_init_does_not_refuse_over_a_batch_that_it_only_assumes():
    result = init_config("7B", ram="512G", gpu_memory="8G")
    assert result.config["zero_optimization"]["offload_param"]["device"] == "cpu"
    assert result.will_run and "Use gradient checkpointing" in found(result, "gpu-memory-unsure").fix


@pytest.mark.parametrize("offload", [{"offload_optimizer": IN_RAM}, {"cpu_offload": True}])
def test_stage_2_is_held_against_the_ram(offload):
    """A master copy, its gradient and two moments are 16 bytes, and a 16-bit buffer 2 more."""
    result = check_config(config(2, **offload), model="1B", gpu_memory="80G", ram="16G")
    assert result.estimates.peak_ram_bytes > 18 * result.estimates.parameters
    assert found(result, "ram").severity == "error" and "Nothing fits" not in found(result, "ram").fix
    assert check_config(config(2, **offload), model="1B", gpu_memory="80G", ram="40G").will_run


def test_stage_2_ignores_the_offload_of_parameters():
    plain, asked = (check_config(config(2, **more), model="1B").estimates for more in ({}, {"offload_param": IN_RAM}))
    assert asked.peak_gpu_bytes == plain.peak_gpu_bytes


def test_below_stage_3_every_rank_may_load_the_whole_model_into_ram():
    options = {"model": "13B", "lora": 8, "ranks": 8, "gpu_memory": "80G", "gradient_checkpointing": True}
    assert "each rank has the whole model" in found(check_config(config(2), ram="128G", **options), "ram-unsure").seen
    assert not found(check_config(config(3), ram="128G", **options), "ram-unsure")


def test_forked_loaders_keep_a_copy_of_all_that_is_rewritten_and_not_pinned():
    def added_bytes_a_parameter(pins):
        given = config(2, offload_optimizer={"device": "cpu", "pin_memory": pins})
        without, with_them = (check_config(given, model="7B", gpu_memory="80G", loader_workers=n) for n in (0, 2))
        return (with_them.estimates.peak_ram_bytes - without.estimates.peak_ram_bytes) / without.estimates.parameters

    assert added_bytes_a_parameter(True) == pytest.approx(8, abs=0.1)
    assert added_bytes_a_parameter(False) == pytest.approx(18, abs=0.1)


def test_it_says_when_a_job_needs_no_nvme(tmp_path):
    on_nvme = {"device": "nvme", "nvme_path": str(tmp_path)}
    given = config(offload_param=on_nvme, offload_optimizer=on_nvme)
    assert "needs no NVMe" in found(check_config(given, model="1B", lora=8, ram="8G"), "nvme-needless").seen
    assert not found(check_config(given, model="7B", lora=8, ram="8G"), "nvme-needless")


def test_nothing_of_this_machine_is_judged_for_another(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "memlock_bytes", lambda: 1)
    monkeypatch.setattr(limits, "free_aio_slots", lambda: 0)
    result = init_config(nvme_path=tmp_path, drive_size="7T", **NODE)
    checked = check_config(result.config, drive_size="7T", **NODE)
    for findings in (result.findings, checked.findings):
        assert {finding.code for finding in findings} <= {"model-guessed", "requires-run"}
    assert "ulimit -l" in result.explanation()
    assert found(check_config(result.config, drive_size="500G", **NODE), "swap-space").severity == "error"
    with pytest.raises(NvmebenchError, match=r"Nothing fits.* would swap about \d+ GiB, and its drive has 500 GiB"):
        init_config(nvme_path=tmp_path, drive_size="500G", **NODE)


def test_the_ram_that_this_machine_was_sold_with_does_not_make_it_another(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "memlock_bytes", lambda: 1)
    monkeypatch.setattr(node_ram, "ram_bytes", lambda: 503 * GIB)
    given = config(offload_optimizer={"device": "nvme", "nvme_path": str(tmp_path)})
    assert found(check_config(given, model="1B", ram="512G", drive_speed="3G"), "memlock")


def test_the_placements_are_side_by_side_with_the_drives_speed():
    result = init_config(nvme_path="/mnt/nvme", drive_speed="8G/s,4G/s", drive_size="1T", **NODE)
    parameters, compared = result.estimates.parameters, result.placements
    rows = {(row.stage, row.optimizer, row.parameters, row.under_run): row for row in compared.on_this_hardware}
    stock, ours = (rows[3, "on NVMe", "on the GPU", under_run] for under_run in (False, True))
    assert stock.io_seconds_per_step == pytest.approx(16 * parameters / GIB * (1 / 8 + 1 / 4), rel=0.01)
    assert stock.written_bytes_per_day == pytest.approx(86400 * GIB / (1 / 8 + 1 / 4), rel=0.01)
    assert stock.checkpoint_bytes == ours.checkpoint_bytes == 12 * parameters
    assert (stock.lacks, ours.lacks) == (("drive",), ())
    assert ours.io_seconds_per_step == result.estimates.io_seconds_per_step < 0.6 * stock.io_seconds_per_step
    assert rows[3, "on the GPU", "on the GPU", False].lacks == ("GPU",)
    assert rows[3, "in RAM", "on the GPU", False].lacks == ("RAM",)
    with_ram, with_a_node = compared.with_more.values()
    assert with_ram.io_seconds_per_step < ours.io_seconds_per_step / 2 and not with_a_node.disk_bytes
    roomy = init_config(**{**NODE, "ram": re.search(r"With (\d+ GiB) of RAM on a node", compared.table())[1]})
    assert "nvme" not in roomy.text


def test_init_and_its_table_agree_although_the_assumed_batch_fits_nowhere():
    result = init_config("7B", nvme_path="/mnt/nvme", ram="64G", gpu_memory="12G")
    rows = {(row.optimizer, row.parameters, row.under_run): row for row in result.placements.on_this_hardware}
    own = rows["on NVMe", "in RAM", True]
    assert own.lacks == ("room for activations",) and all(result.placements.with_more.values())
    assert own.written_bytes_per_step == result.estimates.written_bytes_per_step > 0


@pytest.mark.parametrize("tokens", range(2000, 2700, 100))
def test_init_writes_a_config_that_fits_the_gpu_wherever_its_table_has_one(tokens):
    result = init_config("7B", nvme_path="/mnt/nvme", ram="256G", gpu_memory="20G", tokens=tokens)
    has_one = not all(row.lacks for row in result.placements.on_this_hardware)
    assert bool(found(result, "gpu-memory-unsure")) != has_one


def test_init_gives_the_ram_as_the_reason_for_nvme_and_warns_of_no_key_that_it_has_set():
    with pytest.raises(InputError, match=r"needs NVMe\. With the optimizer in RAM.* more than its 64 GiB"):
        init_config("7B", ram="64G", gpu_memory="24G", gradient_checkpointing=True)
    result = init_config("70B", lora=16, ranks=2, ram="256G", gpu_memory="48G", gradient_checkpointing=True)
    assert "nvme" not in result.text and not found(result, "ram-unsure")


def test_one_change_mends_both_gpu_and_ram_and_the_ram_that_it_promises_is_shown_after_it():
    given = config(2, offload_optimizer=IN_RAM)
    options = {"model": "7B", "gpu_memory": "16G", "ram": "64G", "gradient_checkpointing": True}
    result = check_config(given, **options)
    assert "Set " not in found(result, "ram").fix
    advice = found(result, "gpu-memory")
    mended = check_config(with_advice(given, advice), drive_size="1T", **options)
    promised = re.search(r"needs about ([\d.]+ GiB)", advice.fix)[1]
    assert mended.will_run and re.search(rf"Needed of that +{promised}", repr(mended))


def test_the_screen_and_the_json_have_the_new_figures():
    Path("ds.json").write_text(json.dumps(config(2, offload_optimizer=IN_RAM)))
    words = ["check", "ds.json", "--model", "1B", "--gpu-memory", "24G", "--ram", "64G", "--drive-speed", "3G"]
    screen, answer = cli.run(*words).stdout, cli.run_json(*words)
    assert all(text in screen for text in ("Left for activations", "A checkpoint", "With twice the RAM", "On 2 nodes"))
    estimates = answer["estimates"]
    assert estimates["checkpoint_bytes"] == 14 * estimates["parameters"]
    assert estimates["peak_gpu_bytes"] == pytest.approx(4 * estimates["parameters"], rel=0.5)


@pytest.mark.parametrize(
    "flags", [{"drive_speed": 3500}, {"drive_speed": "7,000MB/s"}, {"drive_speed": "1G,1G,1G"}, {"gpu_memory": 24}]
)
def test_a_figure_without_its_unit_is_refused(flags):
    with pytest.raises(InputError, match=r"unit|not a size"):
        check_config(config(), model="1B", **flags)


def test_no_repair_turns_off_an_offload_that_the_deprecated_key_asks_for():
    """Unpinned, this job would fit."""
    given, options = config(2, cpu_offload=True), {"model": "1.2B", "gpu_memory": "80G", "ram": "30G"}
    assert (
        found(check_config(given, **options), "ram")
        and check_config(config(2, offload_optimizer=IN_RAM), **options).will_run
    )
    assert "pin_memory to false. It then" not in found(check_config(given, **options), "ram").fix
