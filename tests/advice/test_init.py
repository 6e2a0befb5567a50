"""`init`: its configs pass `check`, offload no further than they must, and train. benchmarks.first_configs has more."""

import json
import os
from pathlib import Path

import pytest

from nvmebench import check_config, init_config
from nvmebench.errors import NvmebenchError
from nvmebench.runtime import node_ram
from nvmebench.units import GIB, MIB
from tests.support import cli
from tests.support.jobs import needs_memlock, write_json
from tests.support.real_jobs import run_job

LLAMA = {"model_type": "llama", "vocab_size": 4000, "hidden_size": 768, "intermediate_size": 2048}
LLAMA |= {"num_hidden_layers": 8, "num_attention_heads": 8}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """403M parameters, whose states take 6 GiB, in a sparse file."""
    size, path = 2048**2, tmp_path_factory.mktemp("model") / "model.safetensors"
    tensors = {
        f"layers.{n}.weight": {"dtype": "U8", "shape": [2048, 2048], "data_offsets": [n * size, (n + 1) * size]}
        for n in range(96)
    }
    header = json.dumps(tensors).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, path.stat().st_size + len(tensors) * size)
    return path


def places(config):
    blocks = ("offload_optimizer", "offload_param")
    return tuple(config["zero_optimization"].get(block, {}).get("device") for block in blocks)


@pytest.mark.parametrize(
    ("ram", "gpu_memory", "expected"),
    [
        ("64G", "80G", (None, None)),
        ("64G", "6G", ("cpu", None)),
        ("4G", "6G", ("nvme", None)),
        ("64G", None, ("cpu", "cpu")),
        ("6G", None, ("nvme", "cpu")),
        ("3600M", None, ("nvme", "nvme")),
    ],
)
def test_it_offloads_no_further_than_it_must(tmp_path, model, ram, gpu_memory, expected):
    result = init_config(model, tmp_path, ram=ram, gpu_memory=gpu_memory, gradient_checkpointing=bool(gpu_memory))
    assert places(result.config) == expected
    assert (str(tmp_path) in result.text) == ("nvme" in expected)


def test_spare_ram_is_planned_to_hold_states_and_is_shown_beside_deepspeed_alone(tmp_path, model):
    result, parameters = init_config(model, tmp_path, ram="7G"), 96 * 2048**2
    stock, unlimited, limited = result.estimates.launches
    assert result.launch == ["nvmebench run --ram 7G -- COMMAND"]
    assert stock.written_bytes_per_step == stock.read_bytes_per_step == 16 * parameters
    assert 0 < unlimited.share_in_ram < limited.share_in_ram < 1 and unlimited.peak_ram_bytes <= stock.peak_ram_bytes
    assert limited.written_bytes_per_step == pytest.approx(12 * parameters * (1 - limited.share_in_ram), rel=0.01)
    assert 0.94 * 7 * GIB < limited.peak_ram_bytes == result.estimates.peak_ram_bytes <= 7 * GIB
    assert "DeepSpeed alone  run " in result.explanation()
    alone = init_config(model, tmp_path, ram="7G", stock=True)
    assert (alone.launch, alone.estimates.written_bytes_per_step) == ([], 16 * parameters)


def test_the_model_is_gathered_for_saving_only_if_rank_0_has_room_for_it():
    key, options = "stage3_gather_16bit_weights_on_model_save", {"ram": "11G", "gpu_memory": "24G"}
    assert init_config("3B", "/absent", ram="20G", gpu_memory="24G").config["zero_optimization"][key]
    assert not init_config("3B", "/absent", **options).config["zero_optimization"][key]
    alone = init_config("3B", "/absent", stock=True, **options)
    assert any("rank 0 gathers all of it" in finding.seen for finding in alone.findings)


@pytest.mark.parametrize(
    "uncovered",
    [
        {"optimizer": {"type": "Lion"}},
        {"optimizer": {"type": "AdamW", "params": {"torch_adam": True}}},
        {"optimizer": {}, "zero_force_ds_cpu_optimizer": False},
        {"torch_autocast": {"enabled": True, "dtype": "float16"}},
    ],
)
def test_no_gain_is_promised_to_a_job_that_keeps_deepspeeds_swapper(tmp_path, model, uncovered):
    config = init_config(model, tmp_path, ram="7G", plain=True).config | uncovered
    estimates = check_config(config, model=model, ram="7G").estimates
    states = 2 if uncovered.get("optimizer") == {"type": "Lion"} else 3
    assert (estimates.launches, estimates.written_bytes_per_step) == ((), 4 * (states + 1) * 96 * 2048**2)


@pytest.mark.parametrize("flags", [{}, {"gradient_checkpointing": True}, {"inference": True}, {"dtype": "fp32"}])
@pytest.mark.parametrize(("ram", "ranks"), [(7 * GIB, 1), (10 * GIB, 2), (40 * GIB, 4)])
def test_check_agrees_that_it_runs_and_fits(tmp_path, model, ram, ranks, flags):
    result = init_config(model, tmp_path, ram=ram, ranks=ranks, plain=True, **flags)
    checked = check_config(result.config, model=model, ranks=ranks, ram=ram, **flags)
    assert checked.verdict != "fails"
    assert checked.estimates.peak_ram_bytes == result.estimates.peak_ram_bytes <= ram
    assert "auto" not in result.text


def test_when_nothing_fits_it_says_what_is_short_and_writes_nothing(tmp_path, model):
    with pytest.raises(NvmebenchError, match=r"Nothing fits.*RAM, which is [\d.]+ GiB more than its 1 GiB"):
        init_config(model, tmp_path, ram="1G", output="ds.json")
    with pytest.raises(NvmebenchError, match=r"each GPU would need about .* more than it has"):
        init_config(model, tmp_path, ram="64G", gpu_memory="10M", output="ds.json")
    assert not Path("ds.json").exists()


def test_a_drive_is_asked_for_only_if_the_job_needs_one(model):
    assert places(cli.run_json("init", "--model", model, "--ram", "64G")["config"]) == ("cpu", "cpu")
    assert "--nvme-path" in cli.run_json("init", "--model", model, "--ram", "6G", expect=2)["error"]


def test_standard_output_is_the_config_alone_and_a_replaced_file_is_kept(model):
    done = cli.run("init", "--model", model, "--ram", "64G")
    assert json.loads(done.stdout)["train_micro_batch_size_per_gpu"] == "auto"
    assert "With the optimizer in RAM" in done.stderr
    old = write_json("ds.json", {"mine": 1}).read_text()
    edit = init_config(model, ram="64G", output="ds.json").edit
    assert Path("ds.json").read_text() == done.stdout
    assert edit.backup.read_text() == old


@needs_memlock
@pytest.mark.parametrize(
    ("plain", "ranks", "ram"), [(False, 1, 1700 * MIB), (True, 1, 1700 * MIB), (False, 2, 3000 * MIB)]
)
def test_it_trains_as_it_is_within_the_limit(drive, plain, ranks, ram):
    model = write_json("config.json", LLAMA)
    result = init_config(model, drive, ram=ram, ranks=ranks, plain=plain, output="ds.json")
    assert places(result.config)[0] == "nvme"
    words = ["run", "--"] if plain else result.launch[0].split()[1:-1]  # It fits without the line's --ram too.
    real = run_job(Path.cwd(), "ds.json", model, ["--plain"] if plain else [], ranks, prefix=[*cli.NVMEBENCH, *words])
    assert not real.error
    assert real.written > 0
    assert real.peak <= ram


@pytest.mark.slow
def test_a_drive_that_is_too_small_stops_it_but_one_that_is_not_mounted_here_does_not(monkeypatch, tmp_path):
    monkeypatch.setattr(node_ram, "ram_bytes", lambda: 1024 * 1024 * GIB)
    large = {"model": "9000B", "ram": "100T", "ranks": 2, "output": "ds.json"}
    with pytest.raises(NvmebenchError, match=r"Nothing fits.* too little"):
        init_config(nvme_path=tmp_path, **large)
    result = init_config(nvme_path=tmp_path / "elsewhere", **large)
    assert "swap-space" in {finding.code for finding in result.findings}
    assert json.loads(Path("ds.json").read_text()) == result.config


def test_what_the_cgroup_already_uses_is_not_planned_with(monkeypatch, tmp_path):
    """A 100M model's states alone take 1.5 GiB in RAM, and 2.1 GiB are then left."""
    monkeypatch.setattr(node_ram, "_cgroup_limits", lambda: {tmp_path: 6 << 30})
    for used, device in ((0, "cpu"), (4000 << 20, "nvme")):
        Path("memory.stat").write_text(f"anon {used}\nshmem 0\nfile {1 << 30}\n")
        config = init_config(model="100M", nvme_path=tmp_path).config
        assert config["zero_optimization"]["offload_optimizer"]["device"] == device
