import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from nvmebench.errors import InputError
from nvmebench.zero.models.model import JobFlags
from nvmebench.zero.models.reading import read_model
from tests.support import cli
from tests.support.architectures import LLAMA_8B, stack
from tests.support.jobs import write_json, write_model, zero3


@pytest.mark.parametrize(("name", "parameters"), [("125M", 125e6), ("7B", 7e9), ("1.5b", 1.5e9), ("405B", 405e9)])
def test_a_rough_size_gives_a_decoder_of_about_that_size(name, parameters):
    assert read_model(name).parameters == pytest.approx(parameters, rel=0.06)


def test_a_folder_without_weights_is_sized_from_its_config():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    write_json("config.json", {**sizes, "num_attention_heads": 32, "num_key_value_heads": 8})
    assert read_model(".").parameters == pytest.approx(8_030_261_248, rel=0.001)  # Llama 3 8B


def test_safetensors_are_read_from_their_headers_and_put_in_layer_order():
    write_model("model.safetensors", (8,) * 13)
    model = read_model(".")
    assert model.parameters == 12 * (64 + 8)
    assert [name.split(".")[1] for name in model.shapes][::2] == [str(number) for number in range(12)]


def test_a_large_bf16_file_is_read_without_its_tensors_and_without_torch():
    header = json.dumps({"w": {"dtype": "BF16", "shape": [2**20, 2**17], "data_offsets": [0, 2**38]}}).encode()
    with Path("m.safetensors").open("wb") as sparse:
        sparse.write(len(header).to_bytes(8, "little") + header)
        sparse.truncate(sparse.tell() + 2**38)
    code = "import sys, pathlib, nvmebench.zero.models.weights as weights\n"
    code += "print(weights.shapes_in([pathlib.Path('m.safetensors')]), 'torch' in sys.modules)"
    assert cli.python("-c", code).stdout == "{'w': (1048576, 131072)} False\n"


def test_what_is_no_model_is_refused():
    path = Path(write_model("partial.safetensors"))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="partial download"):
        read_model("partial.safetensors")
    Path("model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match="Git LFS"):
        read_model("model.safetensors")
    for name in ("./missing", "~no-such-user/model"):
        with pytest.raises(InputError, match="does not exist"):
            read_model(name)


def test_a_hub_name_fetches_the_header_and_not_the_weights(tmp_path):
    data, sent = Path(write_model("weights")).read_bytes(), []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path.endswith("/model.safetensors") else 404)
            for name, value in (("ETag", '"1"'), ("X-Repo-Commit", "0" * 40), ("Content-Length", len(data))):
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            first, last = map(int, self.headers.get("Range", f"=0-{len(data)}").partition("=")[2].split("-"))
            sent.append(data[first : last + 1] if self.path.endswith("/model.safetensors") else b"")
            self.send_response(206)
            self.send_header("Content-Length", len(sent[-1]))
            self.end_headers()
            self.wfile.write(sent[-1])

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "NO_PROXY": "127.0.0.1",
        }
        process = cli.start("check", write_json("c.json", zero3(tmp_path)), "--model", "org/name", "--json", env=env)
        result = json.loads(process.communicate()[0])
        server.shutdown()
    assert result["estimates"]["parameters"] == 6 * 1024 * 1025
    assert sum(map(len, sent)) < len(data) / 10


def test_a_guess_says_why_it_is_one():
    write_json("config.json", stack(64, 128, 2, 4, 1000))
    guesses = [read_model(name) for name in ("7B", "config.json")]
    assert not any(model.exact for model in guesses)
    assert [model.guessed_because for model in guesses] == ["only its size was given", "its config has no model_type"]


def test_files_that_hold_experts_apart_are_not_taken_for_the_model_that_runs():
    save_file({f"layers.0.experts.{number}.w1.weight": np.zeros((4, 4)) for number in (0, 1)}, "m.safetensors")
    assert "joins a layer's experts" in read_model("m.safetensors").guessed_because
    assert read_model(write_model("dense.safetensors", (8, 8))).exact


def test_a_guess_has_layers_to_checkpoint_and_calls_a_tied_embedding_twice():
    write_json("config.json", stack(64, 128, 2, 4, 1000, tie_word_embeddings=True))
    calls = read_model("config.json").forward.children
    assert [(call.module, call.checkpointed) for call in calls] == [
        ("embed_tokens", False),
        ("layers.0", True),
        ("layers.1", True),
        ("lm_head", False),
    ]
    assert calls[0].params == calls[-1].params == ("embed_tokens.weight",)


def test_lora_on_a_guess_adapts_the_query_and_the_value_as_peft_would():
    write_json("config.json", LLAMA_8B)
    model = read_model("config.json", JobFlags(lora_rank=8))
    assert sum(model.elements[name] for name in model.trainable) == 3_407_872
    query = next(call for call in model.forward.walk() if call.module == "layers.0.q")
    assert [call.params for call in query.children] == [
        (f"layers.0.q.{name}",) for name in ("weight", "lora_A.weight", "lora_B.weight")
    ]
    assert "adapt q, v" in model.notes[0]


def test_lora_on_layers_of_other_names_adapts_them_all():
    model = read_model(write_model("m.safetensors", (8, 16, 4)), JobFlags(lora_rank=2))
    assert [model.shapes[name] for name in model.trainable] == [(2, 8), (16, 2), (2, 16), (4, 2)]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "no LoRA adapter"),
        ({"r": 4}, "rank 4, and --lora is 8"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/gone/model"}, "leads to no model.*/gone/model does not exist"),
        ({"base_model_name_or_path": "."}, "leads to no model"),
    ],
)
def test_an_adapter_that_cannot_be_used_is_refused(changes, cause):
    write_json("base.json", LLAMA_8B)
    write_json("adapter_config.json", {"peft_type": "LORA", "r": 8, "base_model_name_or_path": "base.json", **changes})
    with pytest.raises(InputError, match=cause):
        read_model(".", JobFlags(lora_rank=8))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"hidden_size": 64,}', "not valid JSON.*line 1"),
        ("[]", "no JSON object"),
        ('{"train_batch_size": 8}', "no model_type.*does not describe a decoder"),
        ('{"hidden_size": Infinity}', "does not describe a decoder"),
    ],
)
def test_a_file_that_is_no_models_config_is_refused(text, cause):
    Path("config.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_model("config.json")
