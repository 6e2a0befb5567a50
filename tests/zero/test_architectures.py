"""Models that transformers builds, against published counts and against real ZeRO-3."""

import json
from pathlib import Path

import pytest

from nvmebench.zero.models.model import JobFlags
from nvmebench.zero.models.reading import read_models
from tests.support import cli
from tests.support.architectures import KNOWN, TIED, config, stack, t5
from tests.support.jobs import write_json

pytestmark = pytest.mark.slow

_TINY = stack(32, 64, 2, 4, 100, 2)
_LLAMA = config("llama", "LlamaForCausalLM", **_TINY, **TIED)
_GPT2 = config("gpt2", "GPT2LMHeadModel", n_embd=32, n_layer=2, n_head=4, vocab_size=100)
# The config, the LoRA rank, and whether layers are checkpointed.
TRAINED = {
    "tied": (_LLAMA, None, True),
    "lora": (_LLAMA, 4, False),
    "lora-on-conv1d": (_GPT2, 2, True),
    "experts": (config("mixtral", "MixtralForCausalLM", **_TINY, num_local_experts=4), None, False),
    "encoder-decoder": (config("t5", "T5ForConditionalGeneration", **t5(32, 64, 2, 4, 8, 100)), None, True),
    "encoder": (config("bert", "BertForMaskedLM", **stack(32, 64, 2, 4, 100)), None, False),
    "shared-layers": (config("albert", "AlbertForMaskedLM", **stack(32, 64, 3, 4, 100)), None, False),
    "state-space": (
        config("mamba", "MambaForCausalLM", hidden_size=32, num_hidden_layers=2, vocab_size=100),
        None,
        True,
    ),
}


def write_folder(folder, data):
    folder.mkdir()
    return str(write_json(folder / "config.json", data).parent)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {name: write_folder(root / name, entry[0]) for name, entry in (KNOWN | TRAINED).items()}


@pytest.fixture(scope="module")
def models(folders):
    flags = {name: JobFlags(lora_rank=rank, gradient_checkpointing=on) for name, (_, rank, on) in TRAINED.items()}
    jobs = [(folder, flags.get(name, JobFlags())) for name, folder in folders.items()]
    return dict(zip(folders, read_models(jobs), strict=True))


@pytest.fixture(scope="module")
def recorded(folders, tmp_path_factory):
    jobs = {name: [folders[name], data["architectures"][0], *rest] for name, (data, *rest) in TRAINED.items()}
    path = write_json(tmp_path_factory.mktemp("hooks") / "jobs.json", jobs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("DS_ACCELERATOR", "cpu")
        done = cli.python(Path(cli.__file__).with_name("record_hooks.py"), path, cwd=path.parent)
    assert "RESULT " in done.stdout, done.stderr[-3000:]
    return json.loads(done.stdout.partition("RESULT ")[2].splitlines()[0])


@pytest.mark.parametrize("name", KNOWN)
def test_the_count_and_the_largest_tensor_are_exact(models, name):
    model = models[name]
    assert (model.exact, model.guessed_because) == (True, "")
    assert (model.parameters, max(model.elements.values())) == KNOWN[name][1:]


@pytest.mark.parametrize("name", KNOWN)
def test_the_forward_pass_is_a_real_one_and_fetches_every_parameter(models, name):
    model = models[name]
    assert {parameter for call in model.forward.walk() for parameter in call.params} == set(model.shapes)
    assert ("order of their definition" in str(model.notes)) == (name in ("llava-1.5-7b", "qwen2-vl-2b")), model.notes


def test_a_vision_tower_that_text_does_not_reach_is_put_before_the_language_model(models):
    model = models["llava-1.5-7b"]
    order = [call.module for call in model.forward.walk()]
    assert order.index("model.vision_tower") < order.index("model.language_model")
    assert any("did not reach model.vision_tower" in note for note in model.notes)


def test_the_hidden_size_is_the_one_that_trainer_takes(models):
    names = ("gpt2", "t5-11b", "llava-1.5-7b", "resnet-50", "bert-base")
    found = [models[name].stated_hidden_size for name in names]
    assert found == [768, 1024, 4096, 2048, 768]


@pytest.mark.parametrize("name", TRAINED)
def test_shapes_order_and_calls_are_those_that_zero_3_sees(models, recorded, name):
    model, seen = models[name], recorded[name]
    assert [[key, list(shape)] for key, shape in model.shapes.items()] == seen["shapes"]
    assert model.trainable == seen["trainable"]
    assert [[call.module, call.kind, sorted(call.params)] for call in model.forward.walk()] == seen["forward"]


@pytest.mark.parametrize("name", [name for name, (*_, checkpointing) in TRAINED.items() if checkpointing])
def test_the_checkpointed_calls_are_those_whose_hooks_run_again_in_the_backward_pass(models, recorded, name):
    layers = [call for call in models[name].forward.walk() if call.checkpointed]
    repeated = {call.module for layer in layers for call in layer.walk() if call.hooks_repeated}
    assert sorted(repeated) == recorded[name]["repeated"] != []
