"""Other programs' formats are read as those programs read them, or refused and left alone."""

import json
from pathlib import Path

import pytest

from nvmebench import apply_settings, check_config, tuned_config
from nvmebench.errors import InputError
from nvmebench.zero.reading import read_job
from tests.support.jobs import write_json

ZERO = {"stage": 3, "offload_optimizer": {"device": "cpu"}}
CONFIG = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": ZERO}
OUMI = "model: {model_name: m}\ndeepspeed:\n  enable_deepspeed: true\n"


@pytest.fixture(autouse=True)
def _files():
    write_json("best.json", {"aio": {"queue_depth": 64}})
    write_json("ds.json", CONFIG)


def write(name, text):
    Path(name).write_text(text)
    return Path(name)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("r.yaml", f"{OUMI}  zero_stage: ZERO_2\n  train_batch_size: auto", "Oumi's own.*deepspeed_config_path"),
        ("r.yaml", f"{OUMI}  zero_stage: ZERO_2", "Oumi's own"),
        ("r.yaml", OUMI.replace("true", "false") + "  deepspeed_config_path: ds.json", "set enable_deepspeed to true"),
        ("r.yaml", "deepspeed:\n  stage: 3\n  bf16: {enabled: true}", "with stage, which DeepSpeed does not read"),
        ("r.yaml", "train_micro_batch_size_per_gpu: 1\nzero_stage: 3\nseed: 1", "with zero_stage, which"),
        ("r.yaml", "optimizer: {name: adam, params: {lr: 0.1}}\nepochs: 3", "with epochs, which"),
        ("trainer_state.json", '{"global_step": 10, "train_batch_size": 8}', "with global_step, which"),
        ("r.yaml", "seed: 1\ndeepspeed_config: {zero_stage: 3, offload_param_device: cpu}", "not a DeepSpeed config"),
        ("r.yaml", f"backend:\n  strategy: {{type: deepspeed, zero_optimization: {ZERO}}}", "arguments of deepspeed"),
        ("r.yml", f"pipe-parallel-size: 1\nnum-layers: 12\nzero_optimization: {ZERO}", "GPT-NeoX"),
        ("r.yaml", "ds: {zero_optimization: true, stage: 3}", "a stage beside a switch"),
        ("r.yaml", "strategy: deepspeed\nzero_stage: 3", "not a DeepSpeed config"),
        ("r.yaml", "strategy: {_target_: mine.DeepSpeedStrategy, stage: 1}", "mine.DeepSpeedStrategy is not the class"),
        ("t.py", f"s = dict(type='DeepSpeedStrategy', zero_optimization={ZERO})", "arguments of DeepSpeedStrategy"),
        ("t.py", f"from mmengine import DeepSpeedStrategy\nDeepSpeedStrategy(zero_optimization={ZERO})", "not the cl"),
        ("t.py", "from . import plans\nplans.DeepSpeedStrategy(stage=3)", "line 2: this DeepSpeedStrategy is not"),
        ("t.py", "class DeepSpeedStrategy: ...\nDeepSpeedStrategy()", "not the class"),
        ("t.py", "from pytorch_lightning.plugins import DeepSpeedPlugin\nDeepSpeedPlugin(stage=3)", "not the class"),
        ("t.py", "from mine import Trainer\nTrainer(strategy='deepspeed')", "not a DeepSpeed config"),
    ],
)
def test_a_lookalike_is_refused_and_nothing_is_written(name, text, cause):
    write(name, text)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(InputError, match=cause):
        check_config(name)
    for output in (None, "new.json"):
        with pytest.raises(InputError, match=cause):
            apply_settings("best.json", name, output=output, force=True)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_lookalike_is_refused_as_a_dict_too():
    with pytest.raises(InputError, match="Oumi's own"):
        tuned_config({"enable_deepspeed": True, "steps_per_print": 5}, "best.json")


@pytest.mark.parametrize(
    ("name", "text", "stage"),
    [
        ("c.json", '{"train_batch_size": 8, "_comment": "plain", "bf16": {"enabled": true}}', 0),
        ("c.json", '{"train_micro_batch_size_per_gpu": 1, "seed": 3}', 0),
        ("c.json", json.dumps(CONFIG | {"seed": 3, "zero_note": ""}), 3),
        ("j.sh", "deepspeed t.py --deepspeed_config extra.json", 0),
        ("t.py", "import lightning as L\nL.pytorch.strategies.DeepSpeedStrategy(stage=1)", 1),
        ("t.py", "from lightning.fabric import Fabric\nFabric(strategy='deepspeed')", 2),
        ("t.py", "from accelerate.utils import DeepSpeedPlugin\nDeepSpeedPlugin(zero_stage=1)", 1),
        ("t.py", "from mine import DeepSpeedStrategy\nDeepSpeedStrategy(config='ds.json')", 3),
        ("l.yaml", "trainer: {strategy: deepspeed, devices: 2}", 2),
        ("l.yaml", "strategy: {class_path: lightning.pytorch.strategies.DeepSpeedStrategy, init_args: {stage: 1}}", 1),
    ],
)
def test_the_real_thing_is_still_read(name, text, stage):
    write_json("extra.json", {"train_batch_size": 8, "seed": 3})
    assert read_job(write(name, text)).stage == stage


def test_a_scripts_own_training_arguments_do_not_get_the_defaults_of_transformers():
    call = "TrainingArguments(deepspeed='ds.json')"
    assert not check_config(write("t.py", f"from transformers import TrainingArguments\n{call}")).will_run
    own = "class TrainingArguments(transformers.TrainingArguments):\n    per_device_train_batch_size: int = 2"
    assert check_config(write("t.py", f"{own}\n{call}")).will_run


@pytest.mark.parametrize(
    "text",
    [
        "micro_batch_size: 2\npeft_config: {name: lora, r: 32}\ndist_config: {name: deepspeed, config_file: ds.json}",
        f"{OUMI}  deepspeed_config_path: ds.json\n  steps_per_print: 5\n"
        "training: {per_device_train_batch_size: 2, use_peft: true}\npeft: {lora_r: 32}",
    ],
    ids=["LLaMA-Factory v1", "Oumi"],
)
def test_a_recipe_leads_to_the_file_that_it_names_and_describes_the_job(text):
    recipe = write("r.yaml", text)
    launcher = read_job(recipe).launcher
    assert (launcher.micro_batch, launcher.lora_rank) == (2, 32) and check_config(recipe).will_run
    apply_settings("best.json", recipe)
    assert (json.loads(Path("ds.json").read_text())["aio"]["queue_depth"], recipe.read_text()) == (64, text)


@pytest.mark.parametrize(("bf16", "element_bytes"), [({}, 2), ({"enabled": "auto"}, 2), ({"enabled": False}, 4)])
def test_llama_factory_v1_trains_in_bf16_unless_the_config_turns_it_off(bf16, element_bytes):
    write_json("ds.json", CONFIG | ({"bf16": bf16} if bf16 else {}))
    recipe = write("r.yaml", "dist_config: {name: deepspeed, config_file: ds.json}")
    assert read_job(recipe).element_bytes == element_bytes
