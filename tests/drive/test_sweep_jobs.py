"""A sweep for a particular job: its flags, and a config that would stop it."""

import json
from pathlib import Path

import pytest

from nvmebench import InputError, SweepOptions, run_sweep
from nvmebench.observer import Observer
from nvmebench.units import MIB
from tests.support import cli
from tests.support.cli import TINY
from tests.support.jobs import write_json, write_model, zero3

pytestmark = pytest.mark.slow  # They claim the drive.


class Listener(Observer):
    def __init__(self):
        self.said, self.warnings = [], []

    def say(self, text):
        self.said.append(text)

    def warn(self, finding):
        self.warnings.append(finding)


def planned(config, **options):
    """Bytes read and written in a step for each kind of tensor, and what was said. The model has six 2 MiB weights."""
    options = {"model": write_model("m.safetensors"), "allow_busy": True, "dry_run": True, **options}
    listener = Listener()
    plan = run_sweep(SweepOptions(directories=["."], config=write_json("c.json", config), **options), listener).plan
    return {part.name: (part.read_bytes, part.write_bytes) for part in plan.workload.traffic}, listener


def test_inference_reads_the_parameters_and_writes_nothing(tmp_path):
    config = zero3(tmp_path, zero={"stage3_max_reuse_distance": 0})
    # The last weight stays in its buffer for the backward pass.
    assert planned(config)[0]["parameters"] == (22 * MIB, 12 * MIB)
    assert planned(config, inference=True)[0] == {"parameters": (12 * MIB, 0)}


def test_lora_writes_no_frozen_parameter_back(tmp_path):
    traffic, listener = planned(zero3(tmp_path), lora=4)
    assert traffic.keys() == {"parameters"} and traffic["parameters"][1] == 0
    assert any("LoRA is taken to adapt" in text for text in listener.said)


def test_the_dtype_sizes_the_parameters_where_the_config_leaves_it_open(tmp_path):
    config = zero3(tmp_path, bf16={"enabled": "auto"})
    assert [planned(config, dtype=dtype)[0]["parameters"][1] for dtype in ("bf16", "fp32")] == [12 * MIB, 24 * MIB]


def test_gradient_checkpointing_reads_the_layers_again(tmp_path):
    config = zero3(tmp_path, zero={"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0})
    plain, repeated = (planned(config, model="1B", gradient_checkpointing=on)[0]["parameters"] for on in (False, True))
    assert repeated[0] > 1.3 * plain[0] and repeated[1] == plain[1]


def test_the_flags_hold_for_the_assumed_model_and_a_size_is_called_a_guess(tmp_path):
    assert planned(zero3(tmp_path), model=None, inference=True)[0].keys() == {"parameters"}
    assert "The model's shapes are a guess: only its size was given." in planned(zero3(tmp_path), model="1B")[1].said


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"param": {"buffer_size": 1_000_000}}, "offload_param.buffer_size"),
        ({"param": {"buffer_count": 2}}, "offload_param.buffer_count"),
        ({"optimizer": {"pipeline_read": True}}, "offload_optimizer.buffer_count"),
        ({"optimizer": {"buffers": 4}}, "offload_optimizer.buffers"),
    ],
)
def test_a_dry_run_warns_of_a_config_that_would_stop_the_job(tmp_path, changes, key):
    assert planned(zero3(tmp_path))[1].warnings == []
    warnings = planned(zero3(tmp_path, **changes))[1].warnings
    assert [(finding.severity, finding.key) for finding in warnings] == [("warning", f"zero_optimization.{key}")]


def test_a_dry_run_warns_of_an_error_that_only_the_launchers_settings_show(tmp_path):
    config = write_json("c.json", zero3(tmp_path, gradient_clipping="auto"))
    Path("train.py").write_text(
        "from lightning.pytorch.strategies import DeepSpeedStrategy\n\nDeepSpeedStrategy(config='c.json')\n"
    )
    for given, codes in ((config, []), ("train.py", ["auto-unfilled"])):
        listener = Listener()
        run_sweep(SweepOptions(directories=["."], config=given, allow_busy=True, dry_run=True), listener)
        assert [finding.code for finding in listener.warnings if "expected to fail" in finding.seen] == codes


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lora": 8}, "--lora needs --config"),
        ({"config": "c.json", "dtype": "int8"}, "--dtype.*bf16, fp16, fp32"),
        ({"config": "c.json", "inference": True, "gradient_checkpointing": True}, "contradict"),
        ({"config": "c.json", "model": "./missing"}, "does not exist"),
    ],
)
def test_a_bad_job_is_refused_and_leaves_nothing(tmp_path, options, cause):
    write_json("c.json", zero3(tmp_path))
    with pytest.raises(InputError, match=cause):
        run_sweep(SweepOptions(directories=["."], allow_busy=True, **options))
    assert list(Path().iterdir()) == [Path("c.json")]


def test_the_warning_comes_before_the_first_sample_and_the_run_keeps_it_and_the_flags(drive):
    job = ["--config", write_json("c.json", zero3(drive, param={"buffer_size": 1000})), "--model", write_model("m")]
    process = cli.start("sweep", drive, *job, "--inference", "--out", "run", *TINY)
    warning = next(line for line in process.stderr if "expected to fail" in line)
    assert "buffer_size" in warning and cli.samples_in(Path("run")) == []
    cli.finish(process)
    assert "expected to fail" in Path("run/best.json").read_text()
    plan = json.loads(Path("run/plan.json").read_text())
    assert plan["options"]["inference"] and "--inference" in plan["command"]
    assert "different --lora" in cli.run("sweep", "--resume", "run", "--lora", 8, expect=2).stderr
    cli.run("sweep", "--resume", "run", *job, "--allow-busy")
