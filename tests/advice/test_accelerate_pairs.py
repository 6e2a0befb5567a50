"""`check` against the real `accelerate launch`, on launch lines and files that are made from pairs of features."""

import json
import re
from itertools import combinations
from pathlib import Path

import pytest

from nvmebench import check_config
from nvmebench.errors import InputError
from nvmebench.zero.reading import read_job
from tests.support import cli
from tests.support.jobs import write_json

REAL = Path(__file__).with_name("frameworks") / "read_as_launchers_do.py"
# Each value is a feature, in YAML's spelling. None leaves the key out.
AT_THE_TOP = {
    "distributed_type": [None, "deepspeed", "MULTI_GPU", "'NO'", "NO"],
    "compute_environment": ["LOCAL_MACHINE", "local", "AMAZON_SAGEMAKER"],
    "num_processes": [None, "1", "0", "-1", "'4'", "many"],
    "num_machines": ["2", "'1'", "null"],
    "machine_rank": ["0", "first"],
    "mixed_precision": ["bf16", "FP16", "'no'", "no", "null", "bfloat16"],
    "fp16": ["true", "false"],
    "gpu_ids": ["all", "0", "0,1", "[0, 1]"],
    "use_cpu": ["true"],
    "fsdp_config": ["{}"],
    "learning_rate": ["0.1"],
    "zero_stage": ["3"],
    "deepspeed_config": [None, "plain.json"],
}
IN_THE_BLOCK = {
    "zero_stage": ["1", "auto", "4"],
    "offload_optimizer_device": ["cpu", "false", "null"],
    "gradient_accumulation_steps": ["4", "1.5"],
    "gradient_clipping": ["1.0", "auto", "none"],
    "zero3_init_flag": ["true", "auto"],
    "mixed_precision": ["bf16"],
    "deepspeed_multinode_launcher": ["standard"],
    "deepspeed_config_file": ["none", "bf16.json", "fp16.json", "auto.json"],
}
FLAGS = {
    "num_processes": ["4"],
    "num_machines": ["2"],
    "mixed_precision": ["fp16", "no", "half"],
    "zero_stage": ["2"],
    "deepspeed_config_file": ["bf16.json"],
    "use_deepspeed": [""],
    "multi_gpu": [""],
    "cpu": [""],
    "config_file": [None, "plain.json"],
}
# Where a feature goes, its key, and its value.
FEATURES = [
    (place, key, value)
    for place, table in (("top", AT_THE_TOP), ("block", IN_THE_BLOCK), ("flag", FLAGS))
    for key, values in table.items()
    for value in values
]
FEATURES += [("script", "deepspeed", "auto.json")]
# The two ways to describe a job to accelerate.
BLOCKS = {"flat": {"zero_stage": "3"}, "file": {"deepspeed_config_file": "plain.json"}}


def write_case(number, block, features):
    """Returns the launch script, and accelerate's file if the script adds nothing to that."""
    name, script = f"accelerate-{number}.yaml", Path(f"{number}.sh")
    top = {"distributed_type": "DEEPSPEED", "num_processes": "2", "main_process_ip": "127.0.0.1"}
    parts = {"top": top, "block": dict(block), "flag": {"config_file": name}, "script": {}}
    for place, key, value in features:
        parts[place][key] = value

    def spelled(place, form):
        return "".join(form.format(key, value) for key, value in parts[place].items() if value is not None)

    top.setdefault("deepspeed_config", spelled("block", "\n  {}: {}"))
    Path(name).write_text(spelled("top", "{}: {}\n"))
    script.write_text(f"accelerate launch {spelled('flag', '--{} {} ')}train.py {spelled('script', '--{} {}')}\n")
    return str(script), name if all(place in ("top", "block") for place, _, _ in features) else None


def disagreement(path, real):
    """A file may be refused as no config if no DeepSpeed job comes of it."""
    try:
        result = check_config(path)
    except InputError as error:
        return None if "error" in real or "neither holds nor names" in str(error) else f"refuses it: {error}"
    if "error" in real:
        # The file alone does not show the command's flags, and no script shows accelerate's default file.
        unseen = "--num_processes" if path.endswith(".yaml") else "its default file"
        is_warned = any(unseen in each.seen for each in result.findings if each.severity == "warning")
        return f"passes it: {real['error']}" if result.will_run and not is_warned else None
    if not result.will_run:
        return f"fails it: {[str(each) for each in result.findings if each.severity == 'error']}"
    stages = read_job(Path(path)).get("zero_optimization.stage"), real["config"]["zero_optimization"]["stage"]
    return None if stages[0] == stages[1] else f"has the stage {stages[0]} for {stages[1]}"


@pytest.mark.slow
@pytest.mark.parametrize("block", BLOCKS)
def test_check_finds_an_error_exactly_where_accelerate_starts_no_deepspeed_job(block, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", str(tmp_path))  # It has no default file of accelerate's.
    plain = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    write_json("plain.json", plain)
    write_json("auto.json", plain | {name: {"enabled": "auto"} for name in ("bf16", "fp16")})
    for name in ("bf16", "fp16"):
        write_json(f"{name}.json", plain | {name: {"enabled": True}})
    pairs = [(one, other) for one, other in combinations(FEATURES, 2) if one[:2] != other[:2]]
    chosen = [(), *((one,) for one in FEATURES), *pairs]
    cases = [write_case(number, BLOCKS[block], features) for number, features in enumerate(chosen)]
    done = cli.python(REAL, *(script for script, _ in cases))
    assert done.returncode == 0, done.stderr[-3000:]
    real = json.loads(re.search("RESULT (.*)", done.stdout)[1])

    refused = sum("error" in outcome for outcome in real.values())
    wrong = {}
    for features, (script, file) in zip(chosen, cases, strict=True):
        for path in filter(None, (file, script)):
            if how := disagreement(path, real[script]):
                wrong[features] = f"{features}, {path}: check {how}"[:400]
    print(f"{len(cases)} cases, {refused} refused by accelerate, {len(wrong)} disagreements")
    assert len(cases) / 10 < refused < len(cases) * 9 / 10
    assert not wrong, "\n".join(wrong.values())


MULTI_GPU = "distributed_type: MULTI_GPU\nnum_processes: 2\n"
FLAT = "distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 3}\n"
CONFIG = '{"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}'
LAUNCH = "accelerate launch --config_file a.yaml"


@pytest.mark.parametrize(
    ("own_file", "script", "error"),
    [
        (FLAT + "warmup: 1", f"{LAUNCH} --num_processes 2 t.py", "unknown key warmup in a.yaml"),
        ("", "accelerate launch \\\n  --config-file=ds.json -m pkg.train", "ds.json is a DeepSpeed config"),
        ("", f"cat >c.json <<E\n{CONFIG}\nE\naccelerate launch --config_file c.json t.py", "takes accelerate's own"),
        ("", f"cat >a.yaml <<E\n{MULTI_GPU}seed: 1\nE\n{LAUNCH} t.py --deepspeed ds.json", "unknown key seed"),
        # These flags are the program's, or more of accelerate's may be in a variable.
        ("", "accelerate launch -m pkg.train --config_file ds.json --deepspeed ds.json", None),
        (FLAT, f"{LAUNCH} --num_processes 2 --module pkg.train --cpu", None),
        (FLAT, f'{LAUNCH} --use_deepspeed "$@" t.py', None),
        (FLAT, f'RUN="{LAUNCH}"\n$RUN --num_processes 2 t.py', None),
        # The program starts DeepSpeed itself, or another command does.
        (MULTI_GPU, f'ARGS="--deepspeed ds.json"\n{LAUNCH} t.py $ARGS', None),
        (MULTI_GPU, f"cat >c.json <<E\n{CONFIG}\nE\n{LAUNCH} t.py", None),
        (FLAT, f"{LAUNCH} --num_processes 2 a.py\ndeepspeed b.py --deepspeed ds.json", None),
    ],
)
def test_only_what_accelerate_certainly_gets_from_a_script_is_an_error(own_file, script, error):
    for name, text in {"a.yaml": own_file, "ds.json": CONFIG, "j.sh": script}.items():
        Path(name).write_text(f"{text}\n")
    errors = [finding.seen for finding in check_config("j.sh").findings if finding.severity == "error"]
    assert [error in seen for seen in errors] == [True] if error else errors == []
