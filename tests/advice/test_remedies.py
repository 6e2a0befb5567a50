"""What `check` says of buffers and RAM for large models, and what `--fix` makes of it."""

import json
import os
import re
from dataclasses import asdict
from pathlib import Path

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from nvmebench import InputError, NvmebenchError, apply_settings, check_config, init_config
from nvmebench.units import GIB, MIB
from nvmebench.zero.fitting import sized_buffers
from nvmebench.zero.job import Job
from nvmebench.zero.models.model import JobFlags
from nvmebench.zero.models.reading import read_model
from tests.support import cli
from tests.support.jobs import write_json, zero3

DEFAULT_BUFFERS = {"max_in_cpu": None, "buffer_size": None, "buffer_count": None}
DEFAULT_SIZES = {"sub_group_size": None, "reduce_bucket_size": None}
PIPELINED = {"pipeline_read": True, "pipeline_write": True}
# Those that depend on the machine that runs the tests.
MACHINE = ("memlock", "swap-space", "drive-not-nvme", "drive-overlay", "drive-cloud-volume", "drive-not-found")


def decoder(hidden, layers, vocabulary):
    """A sparse safetensors file."""
    shapes = {"embed_tokens.weight": (vocabulary, hidden), "lm_head.weight": (vocabulary, hidden)}
    for layer in range(layers):
        shapes |= {f"layers.{layer}.{name}.weight": (2 * hidden, hidden) for name in "abcde"}
    tensors, end = {}, 0
    for name, (rows, columns) in shapes.items():
        tensors[name] = {"dtype": "U8", "shape": [rows, columns], "data_offsets": [end, end + rows * columns]}
        end += rows * columns
    header = json.dumps(tensors).encode()
    Path("m.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate("m.safetensors", 8 + len(header) + end)
    return "m.safetensors"


def job(param=(), optimizer=(), zero=()):
    param = None if param is None else {**DEFAULT_BUFFERS, **dict(param)}
    return zero3(Path.cwd(), param, optimizer, {**DEFAULT_SIZES, **dict(zero)})


def check(config, **options):
    return check_config(config, ignore=[*MACHINE, *options.pop("ignore", ())], **options)


def by_code(result):
    return {finding.code: finding for finding in result.findings}


def followed(config, finding):
    """The config after a user has done what the finding says."""
    config = json.loads(json.dumps(config))
    changes = re.findall(
        r"([\w.]+) to (\d+|true|false|nvme|cpu|DIR|/[^ ,]+)", finding.fix.partition(". It then needs")[0]
    )
    assert changes
    for key, value in changes:
        block, _, name = key.rpartition(".")
        top = config if block == "aio" else config["zero_optimization"]
        parent = top.setdefault(block, {}) if block else top
        value = str(Path.cwd()) if value == "DIR" else value
        parent[name] = json.loads(value) if value.isdecimal() or value in ("true", "false") else value
    return config


def pool_elements(config):
    block = config["zero_optimization"]["offload_param"]
    return block.get("buffer_count", 5) * block.get("buffer_size", 10**8)


@pytest.mark.parametrize(
    ("sizes", "fewer_reads"), [((576, 30, 49152), False), ((1024, 12, 2000), True), ((4096, 32, 20000), False)]
)
def test_too_few_parameter_buffers_are_repaired_without_a_larger_pool(sizes, fewer_reads):
    config, model = job({"max_in_cpu": 0}), decoder(*sizes)
    result = check(config, model=model, ram="1T", fix=True)
    assert [finding.code for finding in result.fixed] == ["param-buffer-count"]
    assert result.will_run
    assert pool_elements(result.fixed_config) <= pool_elements(config)
    assert ("stage3_max_reuse_distance" not in result.fixed_config["zero_optimization"]) == fewer_reads
    assert followed(config, result.fixed[0]) == result.fixed_config


def test_an_optimizer_in_ram_counts_whether_it_is_pinned_or_not():
    for pinned in (True, False):
        result = check(job(optimizer={"device": "cpu", "pin_memory": pinned}), model="13B", ram="100G")
        assert result.estimates.peak_ram_bytes > 16 * result.estimates.parameters
        assert by_code(result)["ram"].severity == "error"


@pytest.mark.parametrize("ranks", [1, 8])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"param": None, "zero": {"sub_group_size": 10**14}},
        {"optimizer": {**PIPELINED, "buffer_count": 12}},
        {"optimizer": {"device": "cpu"}},
        {"param": {"device": "cpu"}},
    ],
)
def test_a_remedy_for_ram_fits_or_says_that_nothing_does(changes, ranks):
    config, options = job(**changes), {"model": decoder(2048, 24, 32000), "ranks": ranks}
    config = check(config, ram="1T", fix=True, **options).fixed_config
    peak = check(config, **options).estimates.peak_ram_bytes
    tight = by_code(check(config, ram=int(peak * 0.8), **options))
    found = tight.get("ram") or tight["ram-unsure"]
    if found.severity == "error":
        assert check(followed(config, found), ram=int(peak * 0.8), **options).will_run
    assert "Nothing fits" in by_code(check(config, ram="2G", **options))["ram"].fix


OWN_CONFIGS = st.fixed_dictionaries(
    {
        "param": st.sampled_from([{}, {"device": "cpu"}, {"max_in_cpu": 0, "buffer_count": 30}]),
        "optimizer": st.sampled_from([{}, {"device": "cpu"}, {**PIPELINED, "buffer_count": 12}, {"fast_init": True}]),
        "zero": st.sampled_from([{}, {"sub_group_size": 10**14}, {"stage3_prefetch_bucket_size": 10**9}]),
    }
)


@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    sizes=st.tuples(st.sampled_from([768, 1024, 2048]), st.integers(2, 16), st.sampled_from([2000, 32000])),
    ranks=st.sampled_from([1, 2, 8]),
    flags=st.sampled_from([{}, {"gradient_checkpointing": True}, {"lora": 8}, {"inference": True}]),
    own=OWN_CONFIGS,
    block_size=st.sampled_from([MIB, 64 * MIB]),
    steps=st.integers(1, 6),
)
def test_check_names_a_remedy_wherever_init_finds_a_config(sizes, ranks, flags, own, block_size, steps):
    """The RAM is narrowed down towards the least with which `init` still writes a config."""
    options = {"model": decoder(*sizes), "ranks": ranks, **flags}
    too_little, ram = 0, None
    enough = init_config(nvme_path="not-mounted", ram="1T", plain=True, **options).estimates.peak_ram_bytes
    for _ in range(steps):
        middle = (too_little + enough) // 2
        try:
            enough = ram = init_config(
                nvme_path="not-mounted", ram=middle, plain=True, **options
            ).estimates.peak_ram_bytes
        except NvmebenchError:
            too_little = middle
    assume(ram)
    config = {**job(**own), "aio": {"block_size": block_size}}
    result = check(config, ram=ram, **options)
    assert not [finding for finding in result.findings if "Nothing fits" in finding.fix]
    if found := by_code(result).get("ram"):
        assert check(followed(config, found), ram=ram, **options).estimates.peak_ram_bytes <= ram


def test_a_job_in_ram_is_told_to_swap_and_fix_does_not_choose_the_drive():
    config = job({"device": "cpu", "nvme_path": None}, {"device": "cpu", "nvme_path": None})
    result = check(config, model=decoder(2048, 24, 32000), ram="10G", fix=True, fresh=True)
    assert "offload_optimizer.device to nvme" in by_code(result)["ram"].fix
    assert "DIR is a directory on an NVMe drive" in by_code(result)["ram"].fix
    assert result.fixed_config == config


def test_sized_buffers_keep_to_the_configs_own_spelling_of_the_prefetch_size():
    model = read_model(decoder(1024, 4, 2000), JobFlags(lora_rank=8, gradient_checkpointing=True))
    changes = sized_buffers(Job(job(zero={"prefetch_bucket_size": 10**7}), None, model=model), 1)
    assert {key: value for key, value in changes.items() if "prefetch" in key} == {
        "zero_optimization.prefetch_bucket_size": 0
    }


def test_a_key_with_a_dot_in_its_name_is_not_taken_for_a_block():
    config = job(zero={"stage3.max_live_parameters": 5, "offload_param.device": "cpu"})
    result = check(config, fix=True, ram="1T")
    assert result.fixed_config["zero_optimization"]["stage3_max_live_parameters"] == 5
    assert "stage3.max_live_parameters" not in result.fixed_config["zero_optimization"]
    assert result.fixed_config["zero_optimization"]["offload_param"]["device"] == "nvme"
    assert by_code(result)["zero-unknown-key"].key == "zero_optimization.offload_param.device"


def test_a_repair_is_neither_printed_nor_stored():
    config = write_json("c.json", job(optimizer={"buffer_count": 3}))
    finding = by_code(check(config))["optimizer-buffer-count"]
    assert finding.repair.changes == {"zero_optimization.offload_optimizer.buffer_count": 4}
    printed = cli.run_json("check", config, expect=1)["findings"]
    assert {tuple(each) for each in (asdict(finding), *printed)} == {("severity", "key", "seen", "fix", "code")}


def test_a_repair_that_changes_nothing_is_not_listed_as_fixed():
    result = check(zero3(Path.cwd(), aio={"thread_count": "many"}), fix=True, fresh=True)
    assert result.fixed_config["aio"] == {"thread_count": "many"}
    assert result.fixed == []


def test_only_fresh_lets_fix_change_the_sub_groups():
    config, options = job({"device": "cpu"}), {"model": decoder(2048, 24, 32000), "ram": "10G", "fix": True}
    guarded = check(config, **options)
    assert guarded.fixed_config == config
    assert "--fresh" in by_code(guarded)["ram"].fix
    fresh = check(config, fresh=True, **options)
    assert fresh.fixed_config["zero_optimization"]["sub_group_size"] < 10**9
    assert fresh.will_run
    assert fresh.estimates.peak_ram_bytes < 10 * GIB


def test_a_repair_that_would_exceed_ram_gives_way_to_one_that_fits():
    config = job(optimizer=PIPELINED, zero={"sub_group_size": 10**8, "reduce_bucket_size": 10**7})
    options = {"model": decoder(2048, 24, 32000), "fix": True}
    ample = check(config, ram="1T", **options)
    assert ample.fixed_config["zero_optimization"]["offload_optimizer"]["buffer_count"] == 12
    tight = check(config, ram="11G", **options)
    assert tight.fixed_config["zero_optimization"]["offload_optimizer"]["pipeline_read"] is False
    assert tight.will_run


def test_a_guess_is_never_repaired_and_never_said_to_run():
    config = job()
    small = check(config, model="30B", ram="1T", fix=True)
    assert small.fixed_config == config
    assert "guessed shapes" in by_code(small)["param-buffer-size"].seen
    ample = check(job({"buffer_size": 10**9, "buffer_count": 50}), model="7B", ram="1T")
    assert (ample.will_run, ample.verdict) == (True, "unknown")
    assert "shapes are a guess" in ample.conclusion()


def test_inference_writes_nothing_and_oversized_buffers_are_lowered():
    config, model = job({"buffer_size": 2**31}, None), decoder(4096, 32, 50272)
    result = check(config, model=model, inference=True, ram="1T", fix=True)
    assert result.fixed_config["zero_optimization"]["offload_param"]["buffer_size"] == 50272 * 4096
    assert result.estimates.written_bytes_per_step == 0
    assert result.estimates.read_bytes_per_step == 2 * result.estimates.parameters
    assert "param-buffer-count" in by_code(check(config, model=model, ram="1T"))


def test_a_config_without_training_keys_is_checked_as_inference_and_says_so():
    config, model = job(optimizer=None), decoder(1024, 4, 2000)
    del config["optimizer"]
    assumed = check(config, model=model)
    assert (assumed.estimates.trainable_parameters, assumed.verdict) == (0, "unknown")
    assert "--training" in by_code(assumed)["inference-assumed"].fix
    assert check(config, model=model, training=True).estimates.trainable_parameters == assumed.estimates.parameters
    with pytest.raises(InputError, match="contradict"):
        check(config, training=True, inference=True)


def test_accumulation_reads_the_parameters_for_each_micro_batch_and_dtype_fills_an_open_precision():
    config, model = job({"max_in_cpu": 0, "buffer_count": 40}, {"device": "cpu"}), decoder(1024, 4, 2000)
    config["zero_optimization"]["stage3_max_reuse_distance"] = 0
    once = check(config, model=model).estimates.read_bytes_per_step
    assert check(config | {"train_batch_size": 8}, model=model).estimates.read_bytes_per_step == 4 * once
    open_precision = config | {"bf16": {"enabled": "auto"}}
    assert check(open_precision, model=model, dtype="fp32").estimates.read_bytes_per_step == 2 * once


@pytest.mark.parametrize(
    "changes", [{"zero": {"aio": {"block_size": 8 * MIB}}}, {"aio": {"block_size": "8M"}, "zero": {"turbo": 1}}]
)
def test_fix_keeps_the_swap_threshold_unless_fresh(changes):
    config = zero3(Path.cwd(), optimizer={"buffer_count": 3}, **changes)
    path = write_json("c.json", config)
    before = check(path, fix=True)
    saved = json.loads(path.read_text())
    assert saved["zero_optimization"]["offload_optimizer"]["buffer_count"] == 4
    if "aio" not in changes:
        assert "aio" not in saved
        assert "--fresh" in by_code(before)["aio-misplaced"].fix
    check(path, fix=True, fresh=True)
    assert json.loads(path.read_text())["aio"]["block_size"] == 8 * MIB


def test_fix_changes_the_parallelism_only_if_no_checkpoint_has_to_be_resumed():
    config = zero3(Path.cwd(), aio={"num_threads": 4})
    kept = check(config, fix=True)
    assert kept.fixed_config == config
    assert "changes the parallelism from 1 to 4" in by_code(kept)["aio-threads-ignored"].fix
    assert check(config, fix=True, fresh=True).fixed_config["aio"] == {"intra_op_parallelism": 4}


def test_apply_fresh_moves_the_threshold_without_a_warning():
    best, config = write_json("b.json", {"aio": {"block_size": 8 * MIB}}), write_json("c.json", zero3(Path.cwd()))
    assert "--fresh" in cli.run("apply", best, config, expect=1).stderr
    result = apply_settings(best, config, fresh=True)
    assert result.aio.block_size == 8 * MIB
    assert not [finding for finding in result.findings if "existing checkpoint" in finding.seen]


def test_ignore_and_strict_decide_the_exit_code():
    config = write_json("c.json", zero3(Path.cwd(), optimizer={"buffer_count": 3}, aio={"deepth": 1}))
    found = cli.run_json("check", config, expect=1)["findings"]
    errors = ",".join(finding["code"] for finding in found if finding["severity"] == "error")
    warnings = [finding["code"] for finding in found if finding["severity"] == "warning"]
    passed = cli.run_json("check", config, "--ignore", errors, "--fix")
    assert (passed["verdict"], passed["fixed"]) == ("unknown", [])
    assert "optimizer-buffer-count" in [finding["code"] for finding in passed["ignored"]]
    assert "--strict fails it" in cli.run("check", config, "--ignore", errors, "--strict", expect=1).stdout
    cli.run("check", config, "--strict", *(f"--ignore={code}" for code in (errors, *warnings)))
    assert "Did you mean memlock?" in cli.run("check", config, "--ignore", "memloc", expect=2).stderr
