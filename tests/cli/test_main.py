import json
import os
import pty
import shlex
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import cli
from tests.support.cli import TINY
from tests.support.jobs import write_json, zero3

COMMANDS = ["sweep", "apply", "check", "verify", "report", "tune", "import", "doctor", "checkpoint", "profile", "init"]
COMMANDS += ["run"]
PROJECT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_answers_a_usage_error_with_one_json_document_and_exit_2(name):
    assert "--nonsense" in cli.run_json(name, "--nonsense", expect=2)["error"]


@pytest.mark.slow
def test_a_traceback_is_shown_only_with_debug():
    assert "Traceback" not in cli.run("report", "missing", expect=2).stderr
    assert "Traceback" in cli.run("report", "missing", "--debug", expect=2).stderr


SIGNALLED_IN_EXEC = """
from nvmebench.cli.commands import cli
from nvmebench.cli.parsing import command_of
from nvmebench.flags import Options
from nvmebench.cli.main import main

command_of(cli, "stop", Options)(lambda options, output: exec("import signal; signal.raise_signal(signal.{})"))
main()
"""


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_inside_generated_code_still_gives_exit_130(name):
    Path("signalled.py").write_text(SIGNALLED_IN_EXEC.format(name))
    done = cli.python("-m", "signalled", "stop")
    assert (done.returncode, done.stderr.strip()) == (130, "Interrupted.")


def test_help_and_apply_import_nothing_heavy():
    arguments = ["apply", write_json("best.json", {"aio": {"queue_depth": 4}}), write_json("c.json", zero3("/x"))]
    for words in (["--help"], arguments):
        done = cli.python("-X", "importtime", "-m", "nvmebench", *words)
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "click" in imported
        assert not imported & {"torch", "deepspeed", "numpy", "pandas", "matplotlib", "scipy"}


@pytest.mark.parametrize("name", ["-a b:c 'd' \"é\" [red]$x", os.fsdecode(b"caf\xe9")])
def test_awkward_paths_work_from_sweep_to_check(drive, name):
    Path(name).mkdir()
    write_json("ds_config.json", zero3(None, param=None, optimizer={"nvme_path": None}))
    done = cli.run("sweep", *TINY, f"--out={name} run", "--", name)
    cli.run("report", "--format", "html,md,csv", "--", f"{name} run")
    printed = shlex.split(done.stdout.splitlines()[-1])[1:]
    cli.run(*(printed if name.startswith("-") else ["apply", f"{name} run", "ds_config.json"]))
    config = json.loads(Path("ds_config.json").read_text())
    assert config["zero_optimization"]["offload_optimizer"]["nvme_path"] == os.path.abspath(name)
    assert os.listdir(name) == []


def test_it_works_in_the_c_locale(drive):
    (drive / "é").mkdir()
    done = cli.run("sweep", drive / "é", *TINY, env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"})
    assert "1 MiB ? depth 8" in done.stdout
    assert (done.stdout + done.stderr).isascii()


def test_a_closed_pipe_does_not_stop_a_run(drive):
    reader, writer = os.pipe()
    os.close(reader)
    assert cli.start("sweep", drive, *TINY, stdout=writer, stderr=writer).wait(120) == 0
    os.close(writer)
    assert json.loads(Path("best.json").read_text())["verdict"] != "unconfirmed"


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_a_progress_bar_and_colour_unless_it_is_refused(drive, no_color):
    ours, theirs = pty.openpty()
    env = {"NO_COLOR": no_color, "TERM": "xterm"}
    process = cli.start("sweep", drive, *TINY, "--queue-depth", "128", stdout=theirs, stderr=theirs, env=env)
    os.close(theirs)
    shown = b""
    with suppress(OSError):
        while True:
            shown += os.read(ours, 65536)
    os.close(ours)
    assert process.wait() == 0
    assert b"Confirming" in shown and b"%" in shown
    assert (b"\x1b[3" in shown) == (not no_color)


def test_the_wheel_holds_everything_and_works_outside_the_checkout(drive, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(PROJECT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "nvmebench-runs"))
    built = cli.python("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", source)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(Path("dist").iterdir())) as wheel:
        wheel.extractall("site")
    assert {name for name in os.listdir("site") if not name.endswith("dist-info")} == {"nvmebench"}
    wanted = {path.relative_to(PROJECT) for path in PROJECT.glob("nvmebench/**/*.py")}
    assert wanted <= {path.relative_to("site") for path in Path("site").rglob("*.py")}
    env = {"PATH": os.defpath, "PYTHONPATH": str(tmp_path / "site")}  # Comes before the editable install.
    Path("site/nvmebench/presets/quick.yaml").rename("site/nvmebench/presets/packaged.yaml")
    best = cli.run_json("sweep", drive, "--preset", "packaged", *TINY, env=env)
    assert Path(best["report"]).exists()
