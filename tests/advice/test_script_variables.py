"""`check` judges a script with the values that it gives its variables, and nothing writes over them."""

import json
import subprocess
from pathlib import Path

import pytest

from nvmebench import apply_settings, check_config
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.zero.reading import read_job, read_known_job
from tests.support.jobs import write_json

STAGE = "zero_optimization.stage"


def script(before, zero='"stage": $Z', after="", top=""):
    config = f'{{"train_micro_batch_size_per_gpu": 1,{top} "zero_optimization": {{{zero}}}}}'
    Path("j.sh").write_text(f"{before}\ncat > ds.json <<EOF\n{config}\nEOF\n{after}\n")
    return Path("j.sh")


@pytest.mark.parametrize("exported", [None, "", "1"])
@pytest.mark.parametrize(
    ("before", "value"),
    [
        ("Z=2", "$Z"),
        ("export Z='2' # Z=1", "${Z}"),
        ("Z=3; Z=2", "$Z"),
        ("Z=2\nZ=3 true", "$Z"),
        ('A=2 B=3\nreadonly Z="$A"', "$Z"),
        ('Z="${Z:-2}"', "$Z"),
        ("", "${Z:-2}"),
        ("", "${Z-2}"),
        ("Z=3", "${Z:-2}"),
        ("Z=", "${Z:-2}"),
        ("A=3\nZ=${Z:-${B:-$A}}", "$Z"),
        (': "${Z:=2}"', "$Z"),
        ("Z=${1:-2}", "$Z"),
        ("Z=2\nsource venv/bin/activate", "$Z"),
        ("Z=2\n. /opt/none/etc/profile.d/conda.sh", "$Z"),
        ('Z=2\neval "$(/opt/none/conda shell.bash hook)"\nexport PATH="$PATH"', "$Z"),
        ("source other.sh\nZ=2", "$Z"),
    ],
)
def test_a_known_variable_has_the_value_that_bash_gives_it(monkeypatch, before, value, exported):
    monkeypatch.delenv("Z", raising=False)
    if exported is not None:
        monkeypatch.setenv("Z", exported)
    path = script(before, f'"stage": "{value}", "sub_group_size": 1{value}')
    subprocess.run(["bash", path], capture_output=True, check=True)
    assert read_job(path, fills_variables=True).config == json.loads(Path("ds.json").read_text())


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", ""),
        ("", "Z=2"),
        ("Z=2", "Z=3"),
        ("Z=2\nif big; then Z=3; fi", ""),
        ("Z=2\nbig && Z=3", ""),
        ("Z=2\nf() { Z=3; }\nf", ""),
        ("Z=2\nread -r Y Z", ""),
        ("Z=2\nfor Z in 1 3; do", "done"),
        ("Z=2\n((Z++))", ""),
        ("Z=2\nZ+=1", ""),
        ("Z=2\n. parse_options.sh", ""),
        ("Z=2\nsource configs/profile_large.sh", ""),
        ("Z=2\nsource conda_settings/job.sh", ""),
        ("Z=2\nexport $(grep -v '^#' .env | xargs)", ""),
        ('Z=2\nfor each in "$@"; do export "$each"; done', ""),
        ("source other.sh\nZ=${Z:-2}", ""),
        ("Z=$(cat stage)\nZ=${Z:-2}", ""),
        ("A=2\nZ='$A'", ""),
        ("Z=$1", ""),
        ("Z=${SLURM_NNODES:-1}", ""),
    ],
)
def test_a_variable_that_only_a_run_would_tell_stays_unknown(before, after):
    assert read_job(script(before, after=after), fills_variables=True).is_unknown(STAGE)


@pytest.mark.parametrize(
    ("before", "is_known"),
    [
        ("STAGE = 1 + 1", True),
        ("STAGE = 2\nif big:\n    STAGE = 3", False),
        ("from settings import *\nif big:\n    STAGE = 2", False),
        ("STAGE = 2\nSTAGE += 1", False),
        ("STAGE = 2\nexec(open('overrides.py').read())", False),
        ("STAGE = int(sys.argv[1])", False),
    ],
)
def test_a_python_name_that_is_always_assigned_once_has_its_value(before, is_known):
    Path("t.py").write_text(f"{before}\nconfig = dict(zero_optimization=dict(stage=STAGE))\n")
    assert read_job(Path("t.py"), fills_variables=True).get(STAGE) == (2 if is_known else "STAGE")


def test_flags_get_the_defaults_too(monkeypatch):
    write_json("mine.json", {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 1}})
    Path("j.sh").write_text("N=${N:-4}\ndeepspeed --num_gpus $N t.py --deepspeed ${C:-mine.json}\n")
    assert read_job(Path("j.sh"), fills_variables=True).launcher.ranks == 4
    monkeypatch.setenv("N", "6")
    job = read_job(Path("j.sh"), fills_variables=True)
    assert (job.stage, job.launcher.ranks) == (1, 6)
    assert "$N is as in this environment and that $C has its default" in str(job.launcher.findings[0])


@pytest.mark.parametrize("before", ['if [ -n "$DEBUG" ]; then N=4; fi', "N=4; source ./overrides.sh"])
def test_a_flag_gets_no_value_that_may_not_hold_but_its_file_is_still_found(before):
    write_json("mine.json", {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 1}})
    Path("j.sh").write_text(f"C=mine.json\n{before}\ntorchrun --nproc_per_node $N t.py --deepspeed $C\n")
    job = read_job(Path("j.sh"), fills_variables=True)
    assert (job.stage, job.launcher.ranks) == (1, None)


def accelerate_script(text):
    options = "distributed_type: DEEPSPEED\nnum_machines: 2\nnum_processes: 16\ndeepspeed_config:\n  zero_stage: 2\n"
    Path("a.yaml").write_text(options)
    Path("j.sh").write_text(text.replace("LAUNCH", "accelerate launch --config_file a.yaml") + "\n")
    return Path("j.sh")


@pytest.mark.parametrize(
    "flag",
    [
        r"--machine_rank \$SLURM_PROCID",
        r"--machine_rank=\${SLURM_NODEID}",
        r"--num_machines \"\$SLURM_NNODES\"",
        "--num_processes `nvidia-smi -L | wc -l`",
    ],
)
def test_a_flag_that_another_shell_fills_in_is_no_wrong_value(flag):
    assert check_config(accelerate_script(f'LINE="LAUNCH {flag} t.py"\nsrun bash -c "$LINE"')).will_run
    assert not check_config(accelerate_script("LAUNCH --machine_rank first t.py")).will_run


@pytest.mark.parametrize(
    ("text", "ranks"),
    [
        ("LAUNCH prepare.py\nLAUNCH t.py", 8),
        ("LAUNCH --num_processes 4 prepare.py\nLAUNCH --num_processes 4 t.py", 2),
        ("LAUNCH --num_processes 1 --num_machines 1 prepare.py\nLAUNCH t.py", None),
        ("if big; then\nLAUNCH --num_processes 8 t.py\nelse\nLAUNCH --num_processes 4 t.py\nfi", None),
    ],
)
def test_the_flags_of_several_accelerate_commands_count_only_where_they_agree(text, ranks):
    assert read_job(accelerate_script(text), fills_variables=True).launcher.ranks == ranks


def test_measuring_uses_a_scripts_assignments_and_refuses_its_defaults():
    assert read_known_job(script("Z=2")).stage == 2
    with pytest.raises(InputError, match="stage is a placeholder"):
        read_known_job(script("Z=${Z:-2}"))


def test_apply_overwrites_no_variable_although_its_value_is_known():
    path = script("Z=3\nDEPTH=8", top=' "aio": {"queue_depth": $DEPTH},')
    text = path.read_text()
    with pytest.raises(NvmebenchError, match=r"aio.queue_depth is \$DEPTH"):
        apply_settings(write_json("best.json", {"aio": {"queue_depth": 64}}), path)
    assert path.read_text() == text


def offloading(count):
    return f'"stage": $Z, "offload_optimizer": {{"device": "nvme", "nvme_path": "${{SWAP:-.}}", {count}}}'


def test_check_finds_the_error_in_the_job_as_it_runs_and_says_what_it_assumed():
    result = check_config(script("Z=3\nN=1", offloading('"buffer_count": $N')), model="125M")
    assert "optimizer-buffer-count" in [finding.code for finding in result.findings if finding.severity == "error"]
    notes = " ".join(str(finding) for finding in result.findings if finding.severity == "note")
    assert "stage is 3 from $Z" in notes and "assumed that $SWAP has its default" in notes


@pytest.mark.parametrize(("count", "is_repaired"), [("$N", False), ("1", True)])
def test_fix_repairs_around_the_variables_and_never_over_one(count, is_repaired):
    path = script("Z=3\nN=1", offloading(f'"buffer_count": {count}'))
    result = check_config(path, model="125M", fix=True, fresh=True)
    left = [finding.code for finding in result.findings if finding.severity == "error"]
    assert ("optimizer-buffer-count" not in left) == is_repaired
    assert (f'"buffer_count": {count}' not in path.read_text()) == is_repaired
    assert '"stage": $Z' in path.read_text() and "${SWAP:-.}" in path.read_text()
