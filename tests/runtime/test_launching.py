"""What `run` does to the job's processes, and how it fails closed."""

import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from nvmebench.host.toolchain import OLDEST_DEEPSPEED, child_environment
from nvmebench.runtime import repairs
from nvmebench.zero.aio import target_version
from tests.support import cli
from tests.support.jobs import needs_memlock, write_json, zero3

RUN = [*cli.NVMEBENCH, "run"]
MARKED = {"requires_nvmebench_run": True}
START = """
import json, os, sys, torch, deepspeed
os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
def start():
    model = torch.nn.Linear(1024, 1024)
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config="c.json")[0]
    print("STARTED", flush=True)
    return engine
"""


FORGETS_STEPS = """
import torch
real = torch.optim.Optimizer.load_state_dict
def load_state_dict(optimizer, saved):
    real(optimizer, saved)
    for state in optimizer.state.values():
        state["step"] = 0
torch.optim.Optimizer.load_state_dict = load_state_dict
"""


def run(*words, env=(), **options):
    env = child_environment({"GLOO_SOCKET_IFNAME": "lo", **dict(env)})
    return subprocess.run([*RUN, *map(str, words)], env=env, capture_output=True, text=True, timeout=1200, **options)


def job_best(**fields):
    return write_json("best.json", {"schema": 1, "aio": {"queue_depth": 8}, "verdict": "improved", **fields})


@pytest.mark.parametrize("separator", [["--"], []])
def test_input_output_flags_and_exit_code_are_the_jobs_own(separator):
    done = run(*separator, "sh", "-c", 'cat; echo "$@" >&2; exit 7', "sh", "--json", "--best", "--", input="in")
    assert (done.returncode, done.stdout, done.stderr) == (7, "in", "--json --best --\n")


def test_the_job_is_the_very_process_and_gets_its_signals():
    job = cli.start("run", "--", "sh", "-c", "trap 'exit 9' USR1; echo $$; while :; do sleep 0.01; done")
    assert int(job.stdout.readline()) == job.pid
    job.send_signal(signal.SIGUSR1)
    assert job.wait(30) == 9


@pytest.mark.parametrize("trap", ["", "trap '' INT HUP;"])
def test_the_job_ignores_the_same_signals_as_without_run(trap):
    def ignored(*prefix):
        return subprocess.check_output(
            ["sh", "-c", f'{trap} exec "$@"', "sh", *prefix, "grep", "SigIgn", "/proc/self/status"]
        )

    assert ignored(*RUN, "--") == ignored()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "Give your launch line"),
        (["--", "absent"], "Cannot start absent"),
        (["--best", "gone.json", "--", "true"], "gone"),
    ],
)
def test_what_cannot_be_started_is_named(words, cause):
    assert cause in cli.run("run", *words, expect=2).stderr


def test_best_adds_its_variables_and_binds_the_cpus():
    cpu = max(os.sched_getaffinity(0))
    best = job_best(
        changes={}, env={"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "OMP_NUM_THREADS": "3"}, cpus=f"{cpu},9999"
    )
    line = "echo $GLIBC_TUNABLES $OMP_NUM_THREADS; grep Cpus_allowed_list /proc/self/status"
    done = run(
        "--best",
        best,
        "--",
        "sh",
        "-c",
        line,
        env={"GLIBC_TUNABLES": "glibc.malloc.arena_max=2", "OMP_NUM_THREADS": "1"},
    )
    assert done.stdout == f"glibc.malloc.arena_max=2:glibc.malloc.hugetlb=1 3\nCpus_allowed_list:\t{cpu}\n"


def test_cpus_that_are_no_list_of_numbers_are_refused():
    assert "damaged" in cli.run("run", "--best", job_best(changes={}, cpus="all"), "--", "true", expect=2).stderr


@pytest.mark.parametrize("timeout", [{}, {"DEEPSPEED_TIMEOUT": "45"}])
def test_the_users_sitecustomize_and_timeout_survive_a_nested_run_and_a_child_with_its_own_path(timeout):
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("print('own')")
    show = "import os, sys; print(os.environ.get('DEEPSPEED_TIMEOUT'), '_nvmebench_runtime.repairs' in sys.modules)"
    child = f"subprocess.run([sys.executable, '-c', {show!r}], env={{**os.environ, 'PYTHONPATH': 'own'}})"
    code = f"import os, subprocess, sys; {child}"
    done = run("--", *RUN, "--", sys.executable, "-c", code, env=timeout)
    assert done.stdout == f"own\n{timeout.get('DEEPSPEED_TIMEOUT')} True\n", done.stderr


def test_a_deepspeed_whose_modules_have_moved_stops_the_job_even_if_the_script_catches_everything():
    Path("deepspeed").mkdir()
    Path("deepspeed/__init__.py").touch()
    done = run("--", sys.executable, "-c", "try:\n import deepspeed\nexcept BaseException: pass\nprint('trains')")
    assert (done.returncode, done.stdout) == (1, "")
    assert "This version of deepspeed lacks something that nvmebench relies on" in done.stderr


@pytest.mark.slow
def test_a_name_that_has_moved_stops_the_job():
    code = "import deepspeed, nvmebench; del deepspeed.DeepSpeedEngine._load_zero_checkpoint; nvmebench.enable()"
    done = cli.python("-c", code)
    assert done.returncode == 1 and "DeepSpeedEngine has no _load_zero_checkpoint" in done.stderr


@pytest.mark.slow
@pytest.mark.any_deepspeed
def test_a_process_that_has_lost_the_hook_cannot_import_deepspeed():
    done = run("--", "sh", "-c", f'PYTHONPATH="${{PYTHONPATH#*:}}" {sys.executable} -c "import deepspeed"')
    assert done.returncode == 1 and "Add to PYTHONPATH instead of replacing it" in done.stderr


@needs_memlock
def test_a_marked_config_starts_only_after_enable_which_must_come_before_any_engine(drive):
    write_json("c.json", zero3(drive, optimizer=MARKED))
    code = f"""{START}
import gc, nvmebench
try: start()
except Exception as error: print("STOCK", "requires_nvmebench_run" in str(error))
marked = open("c.json").read()
open("c.json", "w").write(marked.replace("requires_nvmebench_run", "pin_memory"))
engine = start()
try: nvmebench.enable()
except nvmebench.InputError as error: print("LATE", error)
engine.destroy(); del engine; gc.collect()
open("c.json", "w").write(marked)
nvmebench.enable(); nvmebench.enable()
start().save_checkpoint("saved")"""
    done = cli.python("-c", code)
    assert "STOCK True" in done.stdout and "LATE DeepSpeed has already started" in done.stdout, done.stderr[-3000:]
    assert done.stdout.count("STARTED") == 2 and done.stderr.count("with nvmebench's repairs") == 1, done.stderr[-3000:]
    assert sorted(path.suffix for path in Path("saved/global_step0").iterdir()) == [".pt", ".pt"]


@needs_memlock
def test_in_an_environment_without_nvmebench_it_reaches_the_job_and_refuses_what_it_does_not_cover(drive):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "other"], check=True)
    write_json("c.json", zero3(drive, optimizer=MARKED, zero={"zenflow": {}}))
    # On PYTHONPATH, the packages' folder gives torch and DeepSpeed, but not the editable install of nvmebench.
    line = f'PYTHONPATH="${{PYTHONPATH%%:*}}:{sysconfig.get_path("purelib")}" other/bin/python -c "$0"'
    code = f"import importlib.util; print(importlib.util.find_spec('nvmebench'), flush=True){START}start()"
    done = run("--", "sh", "-c", line, code)
    assert done.stdout.startswith("None\n") and "STARTED" not in done.stdout
    assert done.returncode == 1 and "With ZenFlow and the optimizer on NVMe" in done.stderr, done.stderr[-3000:]


@needs_memlock
@pytest.mark.any_deepspeed
def test_on_an_untested_release_it_proves_itself_once_and_stops_the_job_if_that_fails(drive, monkeypatch):
    # Without a GPU, the oldest DeepSpeed cannot train with parameters on NVMe.
    in_ram = {"device": "cpu"} if target_version() == OLDEST_DEEPSPEED else {}
    write_json("c.json", zero3(drive, in_ram, MARKED))
    code = f"{START}deepspeed.__version__ = '0.99.0'; start()"
    # The proof is remembered in a cache of this test's own, which shares only the compiled operators.
    Path("cache").mkdir()
    Path("cache/torch_extensions").symlink_to(
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torch_extensions")
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    Path("broken").mkdir()
    Path("broken/sitecustomize.py").write_text(FORGETS_STEPS)

    failed = run("--", sys.executable, "-c", code, env={"PYTHONPATH": f"broken:{child_environment()['PYTHONPATH']}"})
    assert failed.returncode == 1 and "STARTED" not in failed.stdout
    assert "cannot be trusted with DeepSpeed 0.99.0" in failed.stderr and "Resuming gave wrong weights" in failed.stderr
    first, second = (run("--", sys.executable, "-c", code) for _ in range(2))
    assert (first.returncode, second.returncode) == (0, 0), first.stderr[-3000:]
    assert "a tiny job first trains" in first.stderr and "tiny job" not in second.stderr
    assert not list(drive.glob(".nvmebench*"))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"checkpoint-2/trainer_state.json": "{}", "checkpoint-10/trainer_state.json": "{}"}, "./checkpoint-10"),
        ({"checkpoint-2/trainer_state.json": "{}", "checkpoint-10/trainer_state.json": ""}, "./checkpoint-2"),
        ({"checkpoint-2/training_args.bin": ""}, None),
        ({"checkpoint-2/own.pt": "", "checkpoint-10/own.pt": ""}, "./checkpoint-10"),
    ],
)
def test_trainer_passes_over_a_save_that_did_not_finish(files, expected):
    for name, text in files.items():
        Path(name).parent.mkdir()
        Path(name).write_text(text)
    highest = f"./{max((name.partition('/')[0] for name in files), key=len)}"
    assert repairs._last_whole_checkpoint(lambda _: highest, ".") == expected


@pytest.mark.slow
def test_a_release_of_transformers_whose_trainer_imports_deepspeed_is_watched_like_any_other(tmp_path):
    """transformers 4.51 does so, before it defines Trainer."""
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers/__init__.py").touch()
    (tmp_path / "transformers/trainer.py").write_text("import deepspeed\nclass Trainer:\n    def train(self): pass\n")
    done = run(sys.executable, "-c", "from transformers.trainer import Trainer; print(Trainer.train.__wrapped__)")
    assert done.returncode == 0 and "function Trainer.train" in done.stdout
