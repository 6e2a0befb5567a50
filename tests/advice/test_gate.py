"""Every command that writes a config marks it, or refuses a change, by the same rule."""

import functools
import json
import subprocess
import warnings
from pathlib import Path

import pytest

from nvmebench import InputError, NvmebenchError, apply_settings, check_config, init_config, tuned_config
from nvmebench.units import MIB
from tests.support import cli
from tests.support.jobs import write_json, write_model, zero3

MARK = "requires_nvmebench_run"
CPU, MARKED = {"device": "cpu"}, {MARK: True}
CONFIGS = {
    "in RAM": zero3(".", CPU, CPU),
    "optimizer": zero3(".", CPU),
    "parameters": zero3(".", optimizer=CPU),
    "both": zero3("."),
    "marked": zero3(".", optimizer=MARKED),
}
CHANGES = {
    "optimizer to NVMe": {"zero_optimization.offload_optimizer.device": "nvme"},
    "optimizer to RAM": {"zero_optimization.offload_optimizer.device": "cpu"},
    "parameters to NVMe": {"zero_optimization.offload_param.device": "nvme"},
    "parameters to RAM": {"zero_optimization.offload_param.device": "cpu"},
    "parallelism": {"aio.intra_op_parallelism": 4},
    "large blocks": {"aio.block_size": 8 * MIB},
    "small blocks": {"aio.block_size": MIB // 2},
    "sub-groups": {"zero_optimization.sub_group_size": 10**7},
    "the same sub-groups": {"zero_optimization.sub_group_size": 2_000_000},
}


def optimized(changes, **fields):
    return {"schema": 1, "verdict": "improved", "aio": {"queue_depth": 8}, "changes": changes, **fields}


def is_marked(config):
    return MARK in config["zero_optimization"].get("offload_optimizer", {})


def outcome(config, best, **options):
    """Of `apply`, which `tuned_config` must agree with."""
    path = write_json("c.json", config)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            result = apply_settings(write_json("best.json", best), path, **options)
        except NvmebenchError as error:
            assert "--fresh" in str(error) and json.loads(path.read_text()) == config
            with pytest.raises(NvmebenchError):
                tuned_config(config, best, **options)
            return "refused"
        written = json.loads(path.read_text())
        assert tuned_config(config, best, **options) == written
    assert result.requires_run == is_marked(written)
    assert not any("existing checkpoint" in str(finding) for finding in result.findings)
    return "marked" if result.requires_run else "written"


@pytest.mark.parametrize(
    ("config", "change", "plain", "stock", "fresh"),
    [
        ("in RAM", "optimizer to NVMe", "marked", "refused", "marked"),
        ("in RAM", "parameters to NVMe", "marked", "refused", "marked"),
        ("in RAM", "large blocks", "written", "written", "written"),
        ("in RAM", "sub-groups", "refused", "refused", "written"),
        ("parameters", "optimizer to NVMe", "marked", "refused", "marked"),
        ("parameters", "parameters to RAM", "refused", "refused", "written"),
        ("parameters", "large blocks", "refused", "refused", "written"),
        ("parameters", "parallelism", "written", "written", "written"),
        ("optimizer", "parameters to NVMe", "refused", "refused", "written"),
        ("optimizer", "optimizer to RAM", "refused", "refused", "written"),
        ("optimizer", "parallelism", "refused", "refused", "written"),
        ("optimizer", "large blocks", "refused", "refused", "written"),
        ("both", "parameters to RAM", "refused", "refused", "written"),
        ("both", "small blocks", "written", "written", "written"),
        ("both", "the same sub-groups", "written", "written", "written"),
        ("both", "optimizer to NVMe", "written", "written", "written"),
        ("marked", "parallelism", "marked", "refused", "marked"),
        ("marked", "large blocks", "marked", "refused", "marked"),
        ("marked", "parameters to RAM", "marked", "refused", "marked"),
        ("marked", "optimizer to RAM", "marked", "refused", "marked"),
        ("marked", "sub-groups", "refused", "refused", "marked"),
    ],
)
def test_a_change_is_written_marked_or_refused(config, change, plain, stock, fresh):
    config, best = CONFIGS[config], optimized(CHANGES[change])
    assert [outcome(config, best, **options) for options in ({}, {"stock": True}, {"fresh": True})] == [
        plain,
        stock,
        fresh,
    ]
    assert outcome(config, best, stock=True, fresh=True) == "written"


@pytest.mark.parametrize("change", ["parallelism", "large blocks"])
def test_keep_layout_holds_for_the_changes_of_optimize_too(change):
    with pytest.raises(NvmebenchError, match=r"another swap threshold or parallelism.*Without --keep-layout"):
        tuned_config(CONFIGS["marked"], optimized(CHANGES[change]), keep_layout=True)
    assert outcome(CONFIGS["marked"], optimized(CHANGES["small blocks"]), keep_layout=True) == "marked"


@pytest.mark.filterwarnings("ignore")
def test_thread_count_follows_the_parallelism_that_optimize_found():
    config = zero3(".", aio={"thread_count": 1})
    tuned = tuned_config(config, optimized(CHANGES["parallelism"]), fresh=True, deepspeed_version="0.20.4")
    assert tuned["aio"] == {"thread_count": 4, "intra_op_parallelism": 4}


def test_no_change_of_optimize_is_written_that_deepspeed_cannot_run_with_the_configs_other_values():
    changes = CHANGES["small blocks"] | CHANGES["parallelism"]
    with pytest.raises(InputError, match="DeepSpeed could not run"):
        tuned_config(zero3(".", aio={"use_gds": True}), optimized(changes), fresh=True)


def test_a_placeholder_for_aio_is_guarded_from_the_changes_of_optimize_as_from_a_sweep():
    path, best = Path("c.yaml"), optimized(CHANGES["parallelism"], aio={"queue_depth": 64, "intra_op_parallelism": 4})
    path.write_text("zero_optimization: {stage: 3}\naio: ${io}\n")
    with pytest.raises(NvmebenchError, match=r"Set .*intra_op_parallelism.* where that is defined") as refusal:
        apply_settings(write_json("best.json", best), path)
    assert refusal.value.exit_code == 1
    written = apply_settings("best.json", path, force=True).aio
    assert (written.queue_depth, written.intra_op_parallelism) == (64, 4) and "${io}" not in path.read_text()


def test_parameters_may_move_if_none_is_frozen_and_anything_if_nothing_trains():
    assert outcome(CONFIGS["both"], optimized(CHANGES["parameters to RAM"], has_frozen=False)) == "written"
    assert outcome(CONFIGS["in RAM"], optimized(CHANGES["parameters to NVMe"], trains=False)) == "written"
    fewer = optimized({"zero_optimization.offload_param.max_in_cpu": 5}, has_frozen=False)
    assert outcome(zero3(".", {"max_in_cpu": 10**9}, CPU), fewer) == "refused"


def test_the_mark_goes_only_once_nothing_is_on_nvme_and_no_checkpoint_has_to_be_resumed():
    best = optimized(CHANGES["optimizer to RAM"] | CHANGES["parameters to RAM"])
    assert [outcome(CONFIGS["marked"], best, fresh=fresh) for fresh in (False, True)] == ["marked", "written"]


@pytest.mark.parametrize("part", ["optimizer", "param"])
def test_offload_marks_a_job_that_trains_and_stock_says_what_it_costs(part):
    config, sweep = zero3(".", None, None), {"aio": {"queue_depth": 32}}
    options = {"offload": [part], "nvme_path": "."}
    assert (outcome(config, sweep, **options), outcome(config, sweep, stock=True, **options)) == ("marked", "refused")
    printed = cli.run("apply", "best.json", "c.json", "--offload", part, "--nvme-path", ".", "--stock", "--fresh")
    assert "silently" in printed.stderr.splitlines()[0] and MARK not in Path("c.json").read_text()


def test_a_config_that_shows_no_training_is_guarded_but_not_marked():
    config, sweep = (
        {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}},
        {"aio": {"queue_depth": 32}},
    )
    assert outcome(config, sweep, offload=["param"], nvme_path=".") == "refused"
    assert outcome(config, sweep, offload=["param"], nvme_path=".", fresh=True) == "written"
    assert outcome(json.loads(Path("c.json").read_text()), {"aio": {"block_size": 8 * MIB}}) == "refused"


def test_a_models_files_do_not_show_that_the_script_freezes_nothing():
    config = zero3(Path.cwd(), optimizer=CPU, zero={"aio": {"block_size": 16 * MIB}})
    assert "aio" not in check_config(config, model=write_model("model.safetensors"), fix=True).fixed_config


def test_init_replaces_a_config_only_by_one_that_resumes_its_checkpoints():
    path = write_json("c.json", CONFIGS["both"])
    with pytest.raises(NvmebenchError, match=r"c\.json holds a config already.* from nvme to cpu.*--fresh"):
        init_config("125M", ram="1T", output=path)
    assert json.loads(path.read_text()) == CONFIGS["both"]
    assert init_config("125M", ram="1T", output=path, fresh=True).edit.written
    assert not init_config("125M", ram="1T", output=path).edit.written


@pytest.mark.parametrize("config", ["optimizer", "parameters"])
def test_the_owner_of_a_config_on_nvme_is_told_the_run_line_once_and_first(config):
    best = {"schema": 1, "verdict": "improved", "aio": {"queue_depth": 32}, "env": {"GLIBC_TUNABLES": "a=1"}}
    path = write_json("c.json", CONFIGS[config])
    applied = cli.finish(cli.start("apply", write_json("best.json", best), path, stderr=subprocess.STDOUT)).stdout
    checked = cli.run("check", path).stdout
    for printed, line in (
        (applied, "nvmebench run --best best.json -- COMMAND"),
        (checked, "nvmebench run -- COMMAND"),
    ):
        assert line in printed.splitlines()[0] and printed.count("nvmebench run --") == 1
    assert "export GLIBC" not in applied and MARK not in path.read_text()


def test_check_accepts_the_mark_and_fix_takes_it_out_only_for_a_fresh_stock_job():
    config = zero3(Path.cwd(), optimizer=MARKED)
    result = check_config(config, fix=True)
    assert (result.requires_run, result.fixed_config, result.findings[0].code) == (True, config, "requires-run")
    assert not any(finding.code.startswith(("checkpoint", "zero-")) for finding in result.findings)
    with pytest.raises(NvmebenchError, match=f"drops {MARK}.*--fresh"):
        check_config(config, fix=True, stock=True)
    with pytest.raises(InputError, match="Add --fix"):
        check_config(config, stock=True)
    path = write_json("c.json", config)
    assert cli.run_json("check", path, "--fix", "--stock", "--fresh")["requires_run"] is False
    assert json.loads(path.read_text()) == zero3(Path.cwd())


@pytest.mark.slow
def test_fix_marks_a_job_whose_optimizer_it_moves_to_nvme():
    config = zero3(Path.cwd(), {"buffer_size": None}, CPU, {"sub_group_size": 10**7})
    result = check_config(config, model=small_llama(), ram="3.2G", fix=True)
    assert result.fixed_config["zero_optimization"]["offload_optimizer"]["device"] == "nvme"
    assert result.requires_run and is_marked(result.fixed_config)


def small_llama():
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12, "num_attention_heads": 8}
    return write_json("config.json", {"model_type": "llama", "vocab_size": 8000, **sizes})


@pytest.mark.parametrize(
    ("options", "marked", "is_warned"),
    [({"ram": "40G"}, True, False), ({"ram": "40G", "stock": True}, False, True), ({"ram": "1T"}, False, False),
     ({"ram": "6G", "inference": True}, False, False)],
)  # fmt: skip
def test_init_marks_a_job_that_trains_on_nvme(options, marked, is_warned):
    result = init_config("7B", "/absent/nvme", **options)
    assert ("nvme" in result.text.replace(MARK, "")) == (options["ram"] != "1T")
    assert result.requires_run == is_marked(result.config) == marked
    assert result.launch == ["nvmebench run --ram 40G -- COMMAND"] * marked
    assert any("silently" in finding.seen for finding in result.findings) == is_warned


@pytest.mark.parametrize(
    ("stage", "changes", "needs_fresh"),
    [
        (2, {"zero_optimization.reduce_bucket_size": 10**7}, False),
        (1, {"zero_optimization.offload_optimizer.pin_memory": True}, False),
        (2, {"zero_optimization.offload_optimizer.device": "none"}, True),
        (2, {"zero_optimization.stage": 3}, True),
        (3, {"zero_optimization.stage": 2}, True),
    ],
)
def test_a_result_for_any_stage_is_written_and_another_stage_needs_a_fresh_start(stage, changes, needs_fresh):
    config, best = zero3(".", None, CPU, {"stage": stage}), optimized(changes, stage=stage)
    assert (outcome(config, best) == "refused") == needs_fresh
    outcome(config, best, fresh=True)
    ((key, value),), written = changes.items(), json.loads(Path("c.json").read_text())
    assert functools.reduce(dict.get, key.split("."), written) == value
    assert not apply_settings("best.json", "c.json").edit.written


def test_a_result_for_one_stage_is_not_written_into_a_config_of_another():
    best = optimized({"zero_optimization.reduce_bucket_size": 10**7}, stage=2)
    with pytest.raises(InputError, match="stage 2, and this config has stage 3"):
        tuned_config(CONFIGS["in RAM"], best, fresh=True)
