"""Folders, adapters and configs that transformers cannot or must not build."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from nvmebench.errors import InputError
from nvmebench.zero.models.model import JobFlags
from nvmebench.zero.models.reading import read_model, read_models
from tests.support.architectures import LLAMA_8B, config, stack
from tests.support.jobs import write_json, write_model

pytestmark = pytest.mark.slow

_SMALL = stack(64, 128, 2, 4, 1000)
_OWN_CODE = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
_ADAPTER = {"peft_type": "LORA", "r": 16, "base_model_name_or_path": "llama", "inference_mode": True}
_PLAIN, _LORA = JobFlags(), JobFlags(lora_rank=8)
# The folder's config.json or adapter_config.json, and the flags.
FOLDERS = {
    "llama": (config("llama", "LlamaForCausalLM", **LLAMA_8B), _LORA),
    "serving": (config("llama", **_SMALL), JobFlags(inference=True, lora_rank=8)),
    "no-default-targets": (config("olmo", **_SMALL), _LORA),
    "adapter": ({**_ADAPTER, "target_modules": ["o_proj"], "modules_to_save": ["lm_head"]}, _PLAIN),
    "classifier": ({**_ADAPTER, "target_modules": ["o_proj"], "task_type": "SEQ_CLS"}, _PLAIN),
    "own-code": (config("homemade", "HomemadeModel", **_SMALL, **_OWN_CODE), _LORA),
    "own-code-too": (config("llama", "LlamaForCausalLM", **_SMALL, **_OWN_CODE), _PLAIN),
    "own-class": (config("llama", "LlamaWithEyes", **_SMALL, **_OWN_CODE), _PLAIN),
    "hub-kernel": (config("llama", **_SMALL, attn_implementation="someone/kernel"), _PLAIN),
    "unknown-with-weights": (config("homemade"), _PLAIN),
    "experts-with-weights": (config("mixtral", **_SMALL, num_local_experts=4), _PLAIN),
    "invalid": (config("llama", **_SMALL, hidden_act="nothing"), _PLAIN),
    "quantized": (config("llama", **_SMALL, quantization_config={"quant_method": "awq"}), _PLAIN),
    "no-checkpointing": (config("albert", **_SMALL), JobFlags(gradient_checkpointing=True)),
    "other-inputs": (config("patchtst", "PatchTSTModel"), _PLAIN),
}


@contextmanager
def _working_in(folder):
    before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("folders")
    for name, (data, _) in FOLDERS.items():
        (root / name).mkdir()
        write_json(root / name / ("adapter_config.json" if "peft_type" in data else "config.json"), data)
        if name.endswith("with-weights"):
            write_model(root / name / "model.safetensors", (8, 8))
        for module in ("own", "transformers", "peft") if name.startswith("own") else ():
            (root / name / f"{module}.py").write_text(f"open({str(root / 'ran')!r}, 'w')\n")
    return root


@pytest.fixture(scope="module")
def models(root):
    with _working_in(root / "own-code"):
        found = read_models([(str(root / name), flags) for name, (_, flags) in FOLDERS.items()])
    return dict(zip(FOLDERS, found, strict=True))


def trained(model):
    return sum(model.elements[name] for name in model.trainable)


def test_lora_adapts_what_peft_does_by_default(models):
    model = models["llama"]
    assert trained(model) == 3_407_872  # 32 layers × 8 × (4096 + 4096 + 4096 + 1024)
    assert model.parameters == 8_030_261_248 + 3_407_872
    assert "q_proj, v_proj, which is peft's default" in model.notes[0]


def test_where_peft_has_no_default_every_linear_layer_is_adapted_and_a_note_says_so(models):
    model = models["no-default-targets"]
    assert trained(model) == 2 * 8 * (4 * (64 + 64) + 3 * (64 + 128))
    assert any("every linear layer" in note for note in model.notes)


def test_inference_trains_nothing_and_still_holds_the_adapters(models):
    assert models["serving"].trainable == []
    assert sum("lora_" in name for name in models["serving"].shapes) == 8


def test_an_adapters_folder_gives_its_base_model_rank_targets_and_head(models):
    adapters = 32 * 16 * 2 * 4096
    assert trained(models["adapter"]) == adapters + 128256 * 4096
    assert trained(models["classifier"]) == adapters + 2 * 4096
    assert (models["adapter"].flags.lora_rank, models["adapter"].notes) == (16, ())


def test_a_models_own_code_never_runs(models, root):
    assert not (root / "ran").exists()
    assert not models["own-code"].exact and "own code" in models["own-code"].guessed_because
    assert trained(models["own-code"]) == 2 * 2 * 8 * (64 + 64)
    assert not models["own-class"].exact and "no class LlamaWithEyes" in models["own-class"].guessed_because
    assert models["own-code-too"].exact and "trust_remote_code" in models["own-code-too"].notes[0]
    assert models["hub-kernel"].exact and "forward pass" not in str(models["hub-kernel"].notes)


def test_the_config_wins_over_the_files_unless_transformers_does_not_know_it(models):
    assert models["experts-with-weights"].shapes["model.layers.0.mlp.experts.gate_up_proj"] == (4, 256, 64)
    unknown = models["unknown-with-weights"]
    assert (unknown.parameters, unknown.exact) == (72, False)
    assert "does not know the architecture 'homemade'" in unknown.guessed_because


def test_a_config_that_transformers_refuses_is_a_guess_with_the_reason(models):
    assert not models["invalid"].exact
    assert "could not build it" in models["invalid"].guessed_because and "nothing" in models["invalid"].guessed_because


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("no-checkpointing", "no layer that gradient checkpointing would repeat"),
        ("other-inputs", "order of their definition"),
        ("hub-kernel", "LlamaForCausalLM is assumed"),
    ],
)
def test_what_is_assumed_is_noted(models, name, said):
    assert models[name].exact and any(said in note for note in models[name].notes)


def test_a_quantized_model_keeps_its_settings_and_has_the_shapes_without_them(models):
    assert models["quantized"].quantization == {"quant_method": "awq"}
    assert models["quantized"].shapes == models["hub-kernel"].shapes
    assert models["hub-kernel"].quantization is None


def test_without_a_forward_pass_the_calls_still_cover_every_parameter(models):
    model = models["other-inputs"]
    assert "order of their definition" in str(model.notes)
    assert {name for call in model.forward.walk() for name in call.params} == set(model.shapes)


def test_a_model_is_built_once_and_a_broken_transformers_gives_a_guess(models, root, monkeypatch, tmp_path):
    (tmp_path / "transformers.py").write_text("raise ImportError('half installed')\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert read_model(str(root / "llama"), _LORA) == models["llama"]
    model = read_model(str(write_json("config.json", config("llama", **stack(64, 128, 3, 4, 1000)))))
    assert not model.exact and "half installed" in model.guessed_because
    with pytest.raises(InputError, match=r"half installed.*does not describe a decoder"):
        read_model(str(write_json("config.json", config("vit"))))
