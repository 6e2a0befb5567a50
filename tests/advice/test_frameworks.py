"""Edited scripts, tuned dicts and launchers' files, against real DeepSpeed, transformers, accelerate and Lightning."""

import base64
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from nvmebench import apply_settings, check_config
from nvmebench.config.launchers import lightning
from nvmebench.host.toolchain import child_environment
from nvmebench.zero.job import Job
from nvmebench.zero.keys import OPTIMIZER, PARAM
from nvmebench.zero.reading import read_job
from tests.support import cli
from tests.support.jobs import TRAIN, free_port, needs_memlock, write_json, zero3

FRAMEWORKS = Path(__file__).with_name("frameworks")
AIO = {
    "block_size": 524288,
    "queue_depth": 32,
    "intra_op_parallelism": 2,
    "single_submit": True,
    "overlap_events": False,
}
pytestmark = needs_memlock


@pytest.fixture(autouse=True)
def _best_and_one_rank(drive, monkeypatch):
    write_json("best.json", {"aio": AIO})
    for name, value in {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 1}.items():
        monkeypatch.setenv(name, str(value))
    for name in ("RANK", "LOCAL_RANK"):
        monkeypatch.setenv(name, "0")


def result_of(done):
    found = re.search("RESULT (.*)", done.stdout)
    assert found, done.stdout[-1500:] + done.stderr[-4000:]
    return json.loads(found[1])


def test_an_edited_python_file_trains_with_the_new_values(drive):
    Path("job.py").write_text(f"""\
import json, runpy, sys

def make_config(swap, stage=3):
    return dict(
        train_micro_batch_size_per_gpu=2,  # per rank
        optimizer=dict(type='AdamW', params=dict(lr=1e-3)),
        zero_optimization=dict(stage=stage, sub_group_size=2 * 10**6, reduce_bucket_size=int(2e6),
                               offload_optimizer=dict(device='nvme', nvme_path=swap)),
        aio={{'queue_depth': 1 << 2, 'thread_count': 1}}
    )

with open('made.json', 'w') as stream:
    json.dump(make_config(sys.argv[1]), stream)
sys.argv = ['train', 'made.json', '1024', '1024']
runpy.run_path({str(TRAIN)!r})
""")
    cli.run("apply", "best.json", "job.py", "--fresh")
    assert result_of(cli.python("job.py", drive))["handles"] == [AIO]


def test_an_edited_slurm_script_trains_with_the_new_values(drive):
    Path("job.slurm").write_text(f"""\
#!/bin/bash
#SBATCH --nodes=1
STAGE=3; CONFIG=./ds.$$.json
if true; then
\tcat <<-EOT >"$CONFIG"
\t{{
\t  "train_micro_batch_size_per_gpu": ${{MICRO:-2}},
\t  "optimizer": {{"type": "AdamW", "params": {{"lr": $(echo "0.001")}}}},
\t  "zero_optimization": {{
\t    "stage": $STAGE,
\t    "sub_group_size": $((2 * 10 ** 6)), "reduce_bucket_size": 2e6,
\t    "offload_optimizer": {{"device": "nvme", "nvme_path": "$1"}}
\t  }}
\t}}
\tEOT
fi
{shlex.join([sys.executable, str(TRAIN)])} "$CONFIG" 1024 1024
""")
    swap = drive / "a $b \\ `c`"
    cli.run("apply", "best.json", "job.slurm", "--nvme-path", swap, "--fresh")
    environment = child_environment({"GLOO_SOCKET_IFNAME": "lo"})
    done = subprocess.run(["bash", "job.slurm"], env=environment, capture_output=True, text=True)
    assert result_of(done)["handles"] == [AIO]
    assert list(swap.rglob("*.swp"))


def test_trainer_trains_with_a_tuned_dict(drive):
    config = zero3(drive, param=None, train_micro_batch_size_per_gpu="auto", bf16={"enabled": "auto"})
    write_json("c.json", config | {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}})
    assert result_of(cli.python(FRAMEWORKS / "with_trainer.py")) == {"aio": AIO, "stage": 3, "steps": 2, "bf16": True}


def without_optimizer(config):
    return {key: value for key, value in config.items() if key != "optimizer"}


def test_accelerates_plugin_trains_with_a_tuned_dict(drive):
    write_json("c.json", without_optimizer(zero3(drive, param=None)))
    result = result_of(cli.python(FRAMEWORKS / "with_accelerate.py", "plugin"))
    assert result == {"aio": AIO, "stage": 3, "steps": 2, "bf16": True}


def test_lightning_trains_with_a_tuned_dict_and_builds_the_configs_that_are_checked(drive):
    write_json("c.json", without_optimizer(zero3(drive, param=None)))
    every = {key: not value if isinstance(value, bool) else f"<{key}>" for key, value in lightning.DEFAULTS.items()}
    given = [{}, every, every | {"zero_optimization": True}, {"stage": 3, "offload_params_device": "nvme"}]
    write_json("arguments.json", [*given, *lightning.PRESETS])
    result = result_of(cli.python(FRAMEWORKS / "with_lightning.py"))
    assert (result["aio"], result["steps"]) == (AIO, 2)
    assert result["built"] == [lightning.default_config(each) for each in (*given, *lightning.PRESETS.values())]

    Path("fit.yaml").write_text(
        "trainer:\n  strategy:\n    class_path: DeepSpeedStrategy\n    init_args: {config: c.json}"
    )
    write_json("c.json", zero3(drive, gradient_accumulation_steps=2))
    assert "Do not set `gradient_accumulation_steps`" in result["refusal"]
    assert [f.key for f in check_config("fit.yaml").findings if f.severity == "error"] == [
        "gradient_accumulation_steps"
    ]


def launch(path):
    port = ["--main_process_port", free_port()]
    return result_of(
        cli.python("-m", "accelerate.commands.launch", "--config_file", path, *port, FRAMEWORKS / "with_accelerate.py")
    )


def test_flat_options_swap_into_the_wrong_folder_until_the_lines_that_apply_names_are_changed(drive):
    lines = ["distributed_type: DEEPSPEED", "mixed_precision: bf16", "num_processes: 1", "deepspeed_config:"]
    lines += ["  zero_stage: 3", "  offload_optimizer_device: nvme", f"  offload_optimizer_nvme_path: {drive}"]
    lines += ["  zero3_init_flag: false"]
    Path("a.yaml").write_text("\n".join(lines))
    assert "swaps into ./none" in repr(check_config("a.yaml"))
    assert launch("a.yaml")["stage"] == 3
    assert list(Path("none").rglob("*.swp")) and not list(drive.iterdir())

    for step in apply_settings("best.json", "a.yaml", output="ds.json", fresh=True).steps:
        number, added = re.fullmatch(r"a.yaml, line (\d+): (?:remove \w+|under \w+, add `(.*)`)", step).groups()
        lines[int(number) - 1] = f"{lines[int(number) - 1]}\n  {added}" if added else ""
    Path("a.yaml").write_text("\n".join(lines))
    assert check_config("a.yaml").will_run
    assert launch("a.yaml") == {"aio": AIO, "stage": 3, "steps": 2, "bf16": True}
    assert list(drive.rglob("*.swp"))


def test_check_judges_each_file_as_its_launcher_does(drive):
    good = zero3(drive, zero={"sub_group_size": 10**6}, bf16={"enabled": "auto"})
    write_json("good.json", good)
    write_json("no_zero.json", {"train_micro_batch_size_per_gpu": 1})
    Path("comment.json").write_text(f"// mine\n{json.dumps(good)}")
    Path("mark.json").write_text(json.dumps(good), encoding="utf-8-sig")
    head = "distributed_type: DEEPSPEED\nnum_processes: 4\nnum_machines: 2\nmain_process_ip: 127.0.0.1\n"
    head += f"main_process_port: {free_port()}\ndeepspeed_config:\n  deepspeed_multinode_launcher: standard\n"
    encoded = base64.urlsafe_b64encode(json.dumps(good).encode()).decode()
    inline = "base_model: m\ndeepspeed:\n  train_micro_batch_size_per_gpu: 1\n"
    working = {
        "accelerate-file": f"{head}  deepspeed_config_file: good.json\n  zero3_init_flag: true",
        "accelerate-null-precision": f"{head}  deepspeed_config_file: good.json\nmixed_precision: null",
        "accelerate-base64": f"{head}  deepspeed_config_file: {encoded}",
        "accelerate-flat": f"{head}  zero_stage: 3\n  offload_param_device: CPU\nmixed_precision: fp16",
        "accelerate-fp32": f"{head}  zero_stage: 1\nmixed_precision: 'no'",
        "axolotl-file": "base_model: m\ndeepspeed: good.json",
        "axolotl-inline": f"{inline}  zero_optimization: {{stage: 3, sub_group_size: 1.0e+6}}",
    }
    refused = {
        "accelerate-precision": f"{head}  deepspeed_config_file: good.json\nmixed_precision: bf16",
        "accelerate-precision-no": f"{head}  deepspeed_config_file: good.json\nmixed_precision: 'no'",
        "accelerate-both": f"{head}  deepspeed_config_file: good.json\n  gradient_clipping: null",
        "accelerate-bare-no": f"{head}  zero_stage: 2\nmixed_precision: no",
        "accelerate-no-zero": f"{head}  deepspeed_config_file: no_zero.json",
        "accelerate-comment": f"{head}  deepspeed_config_file: comment.json",
        "accelerate-mapping": f"{head}  deepspeed_config_file: {{zero_optimization: {{stage: 3}}}}",
        "accelerate-top-level": f"{head}zero_optimization: {{stage: 3}}",
        "accelerate-no-type": f"{head.partition(chr(10))[2]}  zero_stage: 3",
        "accelerate-multi-gpu": f"{head.replace('DEEPSPEED', 'MULTI_GPU')}  zero_stage: 3",
        "llamafactory-mark": "model_name_or_path: m\ndeepspeed: mark.json",
        "axolotl-exponent": f"{inline}  zero_optimization: {{stage: 3, sub_group_size: 1e6}}",
    }
    ignored = {"accelerate-inline": f"{head}  zero_optimization: {{stage: 3, offload_param: {{device: cpu}}}}"}
    for name, text in (working | refused | ignored).items():
        Path(f"{name}.yaml").write_text(text)
    for encoding, outcome in (("utf-8-sig", working), ("utf-16", refused), ("latin-1", refused)):
        outcome[f"accelerate-{encoding}"] = f"# größe\n{working['accelerate-flat']}"
        Path(f"accelerate-{encoding}.yaml").write_text(outcome[f"accelerate-{encoding}"], encoding=encoding)
    real = result_of(cli.python(FRAMEWORKS / "read_as_launchers_do.py", *Path().glob("*.yaml")))

    assert {name.removesuffix(".yaml") for name in real if "error" in real[name]} == set(refused), real
    assert {name.removesuffix(".yaml") for name in real if check_config(name).will_run} == set(working)
    for name in (f"{name}.yaml" for name in working | ignored):
        ours, theirs = read_job(Path(name)), Job(real[name]["config"], None)
        assert ours.stage == theirs.stage, name
        assert all(ours.offloads(block) == theirs.offloads(block) for block in (PARAM, OPTIMIZER)), name
        assert check_config(name).ranks == real[name].get("ranks", 1), name
        if re.search("mixed_precision: (?!null)", Path(name).read_text()):
            assert ours.element_bytes == theirs.element_bytes, name
