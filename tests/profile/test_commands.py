"""Commands that give no profile, and what is kept of a command."""

import os
import sys
from pathlib import Path

import psutil
import pytest

from nvmebench import InputError, NvmebenchError, profile_job
from nvmebench.commands.profile.report import without
from nvmebench.jobs import watching
from nvmebench.jobs.launch_line import Redaction
from nvmebench.zero.kept_keys import kept_config
from tests.support.jobs import zero3


def script(text):
    Path("job.py").write_text(text)
    return [sys.executable, "job.py"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("print('done')", "ended without starting DeepSpeed: it never imported it"),
        (
            "def load():\n    open('data.txt')\nload()",
            r"crashed before it started .*job.py:2 \(load\): FileNotFoundError",
        ),
        ("raise AssertionError('train_batch_size is not equal to micro_batch_per_gpu')", "Remove train_batch_size"),
        ("raise SystemExit(3)", "exit code 3"),
        ("import os; os.kill(os.getpid(), 9)", "runs out of RAM"),
        ("import os; os.abort()", r"signal 6 \(Aborted\)"),
    ],
)
def test_a_command_that_ends_gets_its_cause(text, cause):
    with pytest.raises(NvmebenchError, match=cause):
        profile_job(script(text))
    assert not Path("nvmebench-runs").exists()


@pytest.mark.slow
def test_a_busy_job_is_stopped_at_its_timeout_and_the_line_is_named():
    with pytest.raises(NvmebenchError, match=r"seems to hang before it started DeepSpeed.*job.py:3"):
        profile_job(script("import os\nos.getpid()\nwhile True: pass"), timeout=1.5)
    assert not psutil.Process().children(recursive=True)


@pytest.mark.slow
def test_a_script_that_restarts_a_crashing_job_for_ever_is_stopped():
    with pytest.raises(NvmebenchError, match=r"crashed before it started .*ZeroDivisionError"):
        profile_job(["sh", "-c", 'while :; do "$@"; done', "sh", *script("1 / 0")])


def test_an_idle_job_needs_no_timeout(monkeypatch):
    monkeypatch.setattr(watching, "IDLE_SECONDS", 0.5)
    with pytest.raises(NvmebenchError, match=r"seems to hang.*running sleep"):
        profile_job("sleep 600")


def test_a_script_cannot_submit_the_job_elsewhere(monkeypatch):
    Path("sbatch").write_text("#!/bin/sh\ntouch submitted")
    Path("sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", os.getcwd(), prepend=os.pathsep)
    for command in ("sbatch job.sh", "sh -c 'sbatch job.sh'"):
        with pytest.raises(InputError, match="runs `sbatch`"):
            profile_job(command)
    assert not Path("submitted").exists()


@pytest.mark.parametrize(
    ("command", "options", "cause"),
    [
        ([], {}, "it is empty"),
        ("no-such-program x", {}, "Cannot start no-such-program"),
        ("HF_TOKEN=abcdefgh python x", {}, "Cannot start HF_TOKEN: .* Put variables before"),
        ("touch ran", {"steps": 0}, "--steps"),
        ("touch ran", {"out": "/dev/null/run"}, "Cannot write the run folder"),
        ("touch ran", {"out": "x" * 300}, "--out.*too long"),
        ("touch ran", {"out": "x/" * 3000}, "--out.*too long"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(command, options, cause):
    with pytest.raises(InputError, match=cause):
        profile_job(command, **options)
    assert not Path("ran").exists()


def test_only_harmless_words_of_a_command_are_kept():
    Path("train.py").touch()
    given = (
        "sh train.py --lr 1e-4 --max_tokens=512 --pin 1234 --token=123 -psecret db.password=x https://u:p@h/m -m a.b"
    )
    kept = "sh train.py --lr 1e-4 --max_tokens=512 --pin *** --token=*** *** *** *** -m a.b"
    assert Redaction(given.split(), {}).command() == tuple(kept.split())


def test_of_a_config_only_the_keys_that_are_needed_are_kept_and_those_as_they_are():
    needed = zero3("/mnt/sk-0123456789abcdefghij", aio={"queue_depth": 8}, zero={"stage3_max_reuse_distance": 0})
    others = {"wandb": {"enabled": True, "team": "a"}, "comet": {"api_key": "b"}, "dsn": "c", "webhooks": [{"to": "d"}]}
    others |= {"otp": 123456, "aio": {"queue_depth": 8, "sas": "e"}, "autotuning": {"arg_mappings": {"hf": "f"}}}
    others["optimizer"] = {"type": "AdamW", "params": {"lr": 0.001, "license": "g"}, "bearer": "h"}
    assert kept_config(needed | others) == needed


def test_the_timeline_shows_compute_without_the_waits():
    assert without(((0, 4), (6, 9)), ((0, 1), (2, 3), (4.5, 5), (8, 9))) == [(1, 2), (3, 4), (6, 8)]
