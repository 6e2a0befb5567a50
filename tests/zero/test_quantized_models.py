"""`check` on quantized models. The outcomes for bitsandbytes are those of real jobs: see docs/models.md."""

from dataclasses import replace
from pathlib import Path

import pytest

from nvmebench import check_config
from nvmebench.config.launchers.found import ANY_LAUNCH, Launch
from nvmebench.findings import errors_in
from nvmebench.units import GIB
from nvmebench.zero.aio import target_version
from nvmebench.zero.checks import job_findings
from nvmebench.zero.checks.quantization import quantization_findings
from nvmebench.zero.estimate import Machine
from nvmebench.zero.job import Job
from nvmebench.zero.models.model import JobFlags
from nvmebench.zero.models.reading import read_model
from tests.support import cli
from tests.support.jobs import write_json, zero3

TRAINER = Launch(frameworks=("Trainer",))
LORA = JobFlags(lora_rank=8)
EIGHT_BITS = {"quant_method": "bitsandbytes", "load_in_8bit": True}


def four_bits(storage):
    return {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_storage": storage}


def job(settings, device="cpu", precision="bf16", launch=ANY_LAUNCH, flags=LORA, size="7B"):
    config = zero3(".", param={"device": device}, bf16={"enabled": precision == "bf16"})
    config["fp16"] = {"enabled": precision == "fp16"}
    return Job(config, target_version(), launch, model=replace(read_model(size, flags), quantization=settings))


def fails(job):
    found = quantization_findings(job)
    assert found[-1].code == "quantized-model-unsure"
    return bool(errors_in(found))


@pytest.mark.parametrize(
    ("settings", "device", "precision", "failed"),
    [
        (four_bits("uint8"), "cpu", "bf16", False),
        (four_bits("uint8"), "nvme", "bf16", True),
        (four_bits("bfloat16"), "nvme", "bf16", False),
        (four_bits("float16"), "nvme", "fp16", False),
        (four_bits("float32"), "nvme", "fp32", False),
        (four_bits("bfloat16"), "nvme", "fp32", True),
        (four_bits("float32"), "cpu", "bf16", True),
        (four_bits("float16"), "none", "bf16", True),
        (four_bits("bfloat16"), "none", "fp32", False),
        (EIGHT_BITS, "nvme", "bf16", False),
    ],
)
def test_packed_weights_get_an_error_where_deepspeed_converts_them(settings, device, precision, failed):
    assert fails(job(settings, device, precision)) == failed


def test_packed_weights_that_are_too_small_to_swap_get_no_error():
    assert not fails(replace(job(four_bits("uint8"), "nvme"), other_ranks=127))


def test_errors_from_the_sizes_without_quantization_become_warnings_and_repair_nothing():
    machine = Machine.here(ram_bytes=GIB)
    quantized, plain = (job_findings(job(settings, "nvme"), machine) for settings in (EIGHT_BITS, None))
    codes = {finding.code for finding in errors_in(plain)}
    assert "param-buffer-size" in codes
    assert {(each.severity, each.repair) for each in quantized if each.code in codes} == {("warning", None)}
    assert "without zero.Init" in str(quantized) and "quantiz" not in str(plain)


def test_only_a_certain_refusal_of_the_trainer_is_an_error():
    assert fails(job({"quant_method": "quark"}, launch=TRAINER))
    assert not fails(job({"quant_method": "quark"}))
    may_add_adapters = job(EIGHT_BITS, launch=TRAINER, flags=JobFlags())
    assert not fails(may_add_adapters) and "unless it has adapters" in str(quantization_findings(may_add_adapters))
    assert not fails(job(EIGHT_BITS, launch=TRAINER, flags=JobFlags(inference=True)))
    assert not fails(job({"quant_method": "mxfp4"}, launch=TRAINER))
    assert not fails(job({"quant_method": "homemade"}, launch=TRAINER, flags=JobFlags()))


_ASK_TRANSFORMERS = """
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
for method, kind in AUTO_QUANTIZER_MAPPING.items():
    try:
        print(method, object.__new__(kind).is_trainable is False)
    except Exception:  # It depends on the settings, or on another package.
        print(method, False)
"""


@pytest.mark.slow
def test_the_trainer_is_said_to_refuse_adapters_for_the_methods_that_transformers_cannot_train():
    refused = dict(line.split() for line in cli.python("-c", _ASK_TRANSFORMERS).stdout.splitlines())
    assert set(refused.values()) == {"True", "False"}
    found = {method: quantization_findings(job({"quant_method": method}, launch=TRAINER)) for method in refused}
    assert {method: str("also with adapters" in str(each)) for method, each in found.items()} == refused


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("axolotl.yaml", "base_model: acme/tiny\nadapter: qlora\nlora_r: 8\ndeepspeed: ds.json\n"),
        ("factory.yaml", "model_name_or_path: acme/tiny\nstage: sft\nquantization_bit: 4\ndeepspeed: ds.json\n"),
        ("job.sh", "torchrun sft.py --load_in_4bit --use_peft --deepspeed ds.json\n"),
        ("train.py", "bits = BitsAndBytesConfig(load_in_4bit=True)\nTrainingArguments(deepspeed='ds.json')\n"),
    ],
)
def test_a_launcher_that_quantizes_at_load_time_gets_no_verdict_from_16_bit_sizes(tmp_path, name, text):
    write_json("ds.json", {"bf16": {"enabled": "auto"}, "train_batch_size": "auto", "zero_optimization": {"stage": 2}})
    Path(name).write_text(text)
    result = check_config(name, model="70B", gpu_memory="80G", ram="512G", lora=8)
    assert result.verdict == "unknown" and "the model is quantized" in result.doubts
    assert check_config("ds.json", model="70B", gpu_memory="80G", ram="512G", lora=8).verdict == "fails"
