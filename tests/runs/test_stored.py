import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import nvmebench
from nvmebench.cli.commands import cli as command
from nvmebench.errors import InputError
from nvmebench.runs.journal import read_journal
from tests.support import cli
from tests.support.jobs import write_json, zero3
from tests.support.released import conclude_stored, copy_run, edit_json

FIXTURE = Path(__file__).parents[1] / "fixtures/schema1"
JOURNAL = (FIXTURE / "samples.jsonl").read_bytes()


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "run")


def test_a_run_of_schema_1_opens_whole(run):
    """Never regenerate this fixture: every later version must open it as it is."""
    stored = json.loads((run / "best.json").read_text())
    best = conclude_stored(run).best
    assert (best.verdict, best.aio.as_dict(), best.env) == (stored["verdict"], stored["aio"], stored["env"])
    assert vars(best.gain) == pytest.approx(stored["gain"])
    assert len(nvmebench.load_run(run)) == JOURNAL.count(b"\n")
    cli.run("report", run)
    config = write_json("config.json", zero3("/mnt/nvme", optimizer=None))
    cli.run("apply", run / "best.json", config)
    assert json.loads(config.read_text())["aio"] == stored["aio"]


def test_a_torn_last_line_is_dropped_and_earlier_damage_is_refused(run):
    journal = run / "samples.jsonl"
    journal.write_bytes(JOURNAL[:-20])
    assert len(read_journal(journal)) == JOURNAL.count(b"\n") - 1
    lines = JOURNAL.split(b"\n")
    journal.write_bytes(b"\n".join([*lines[:2], lines[2][:-9], *lines[3:]]))
    assert "line 3" in cli.run("report", run, expect=2).stderr


@pytest.mark.parametrize("name", ["plan.json", "machine.json", "samples.jsonl"])
def test_a_newer_schema_is_refused_by_name(run, name):
    text = (run / name).read_text()
    (run / name).write_text(text.replace('"schema": 1', '"schema": 2').replace('"schema":1', '"schema":2'))
    done = CliRunner().invoke(command, ["report", str(run)])
    message = done.stderr
    assert done.exit_code == 2
    assert name in message
    assert "schema 2" in message and "Upgrade" in message


@pytest.mark.parametrize(
    ("damage", "cause"),
    [({"schema": 7}, "schema 7"), ({"verdict": "great"}, "verdict"), ({"env": {"a; b": ""}}, "env")],
)
def test_a_damaged_best_is_refused_and_the_config_is_untouched(run, damage, cause):
    write_json(run / "best.json", json.loads((run / "best.json").read_text()) | damage)
    config = write_json("config.json", zero3("/mnt/nvme"))
    assert cause in cli.run("apply", run / "best.json", config, expect=2).stderr
    assert json.loads(config.read_text()) == zero3("/mnt/nvme")


_JUNK = st.sampled_from([b"0", b"-1", b"1e999", b"NaN", b"null", b'"x"', b"[]", b"{}", b"9" * 30, b"\n", b"\xff", b""])


@given(st.sampled_from(["samples.jsonl", "plan.json"]), st.floats(0, 1), _JUNK, st.booleans())
def test_any_damage_gives_a_result_or_a_clear_error(tmp_path, name, where, junk, whole_value):
    run = shutil.copytree(FIXTURE, tmp_path / "damaged", dirs_exist_ok=True)
    data = (run / name).read_bytes()
    start = end = int(where * (len(data) - 1))
    if whole_value:
        start = data.rfind(b":", 0, start) + 1
        end = max(start, min(data.find(mark, start) % len(data) for mark in (b",", b"}")))
    (run / name).write_bytes(data[:start] + junk + data[end:])
    try:
        conclusion = conclude_stored(run)
    except InputError as error:
        assert str(run) in str(error) or "does not name a setting" in str(error)
    else:
        assert conclusion.best.key in {conclusion.run.plan.baseline, *(s.request.key for s in conclusion.run.samples)}


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("sweep-stopped-racing", {"settings": []}),
        ("sweep-stopped-racing", {"settings": ["fast"]}),
        ("sweep-stopped-racing", {"baseline": ""}),
        ("sweep-stopped-racing", {"ranks": 0}),
        ("sweep-stopped-racing", {"strategy": "foo"}),
        ("sweep-stopped-racing", {"measuring_seconds": -1}),
        ("tune-stopped", {"settings": []}),
        ("tune-stopped", {"command": []}),
        ("checkpoint-stopped", {"settings": []}),
        ("checkpoint-stopped", {"settings": ["aio-ceiling"]}),
        ("checkpoint-stopped", {"checkpoint_bytes": None}),
    ],
)
def test_resuming_a_damaged_plan_is_refused_by_name(name, damage):
    edit_json(copy_run(name) / "plan.json", lambda plan: plan.update(damage))
    done = CliRunner().invoke(command, [name.partition("-")[0], "--resume", name])
    assert (done.exit_code, f"{name}/plan.json is damaged" in done.stderr) == (2, True), done.stderr


def test_a_run_of_an_unknown_kind_or_of_another_command_is_refused(run):
    with pytest.raises(InputError, match=r"different command. It had: sweep. Now: checkpoint"):
        nvmebench.time_checkpoints(resume=run)
    edit_json(run / "plan.json", lambda plan: plan.update(kind="future"))
    with pytest.raises(InputError, match=r"a run of `future`.*Upgrade"):
        nvmebench.load_run(run)


def test_a_stored_option_is_not_judged_by_the_machine_that_reads_it():
    """A path with a comma is only taken from a user if it exists."""
    run = copy_run("6b7a4b0/optimize-model")
    edit_json(run / "plan.json", lambda plan: plan["command"].extend(["--nvme-path", "/mnt/raid,fast"]))
    assert conclude_stored(run).run.plan.options.nvme_path == "/mnt/raid,fast"


def test_a_resumed_run_refuses_another_value_also_where_that_is_the_default():
    with pytest.raises(InputError, match=r"different --size\. It had: 2M\. Now: 256M"):
        nvmebench.time_checkpoints(resume=copy_run("6b7a4b0/checkpoint-stopped"), size_bytes="256M")
