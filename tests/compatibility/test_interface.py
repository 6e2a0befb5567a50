"""A program that follows the release's docs keeps working. What those docs do not show may change freely."""

import inspect
import json
from operator import attrgetter
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import nvmebench
from nvmebench import observer
from nvmebench.drive.best import DriveLimit
from nvmebench.stored import to_document
from tests.support import cli
from tests.support.interface import (
    best_shape,
    command_interface,
    differences,
    documented_part,
    missing_fields,
    released,
)
from tests.support.jobs import write_json, zero3
from tests.support.released import conclude_stored, copy_run, edit_json, move_to, read_json

HEALTH = {"percent_used": 20, "written_bytes": 10**14, "temperature_celsius": 41, "throttle_count": 3}
HEALTH |= {"hot_minutes": 5, "media_errors": 2, "critical_warning": 0}


@pytest.mark.parametrize("name", released("commands"))
def test_a_command_takes_every_flag_and_argument_that_it_took(name):
    before, now = released("commands")[name], command_interface()[name]
    assert before["flags"].items() <= now["flags"].items()
    for (count, required), (count_now, required_now) in zip(before["arguments"], now["arguments"], strict=False):
        assert count == count_now and required >= required_now
    assert len(now["arguments"]) >= len(before["arguments"])
    assert not any(required for _, required in now["arguments"][len(before["arguments"]) :])


@pytest.mark.parametrize("name", released("python"))
def test_a_function_or_class_takes_the_arguments_that_the_docs_show(name):
    before = released("python")[name]
    signature = inspect.signature(attrgetter(name)(observer if name.startswith("Observer.") else nvmebench))
    shortest = signature.bind(*before["positional"][: before["required"]])
    fullest = signature.bind(*before["positional"], **dict.fromkeys(before["keywords"]))
    # A positional argument is null where the docs do not name it.
    assert all(shown in (None, now) for shown, now in zip(before["positional"], fullest.arguments, strict=False))
    shortest.apply_defaults()
    plain = {keyword: default for keyword, default in before["keywords"].items() if default != "given"}
    assert {keyword: repr(shortest.arguments[keyword]) for keyword in plain} == plain


def test_errors_keep_their_family():
    assert issubclass(nvmebench.InputError, nvmebench.NvmebenchError)
    with pytest.raises(nvmebench.InputError):
        nvmebench.load_run("missing")


def test_the_comparison_notices_a_field_that_is_gone_or_has_changed():
    shape = {"a": {"*": "number"}, "c": [{"d": "text", "why": "prose"}], "e": "bool"}
    assert missing_fields({"a": {"b": 1.5}, "c": [], "e": None, "more": 1}, shape) == []
    assert missing_fields({"a": {"b": True}, "c": [{"why": ""}]}, shape) == [".a.b", ".c[].d", ".e"]
    assert missing_fields({"a": [], "c": {}, "e": 1}, shape) == [".a", ".c", ".e"]
    document = {"a": {"b": 1.5}, "c": [{"d": "x", "why": "words", "more": 1}], "more": 1}
    assert documented_part(document, shape) == {"a": {"b": 1.5}, "c": [{"d": "x"}]}
    assert differences({"a": {"b": 1.5}, "c": [1]}, {"a": {"b": 1.5, "more": 1}, "c": [1]}) == []
    found = differences({"a": {"b": 1.5}, "c": [1], "e": None}, {"a": {"b": 1.6}, "c": [1, 2]})
    assert [path for path, _, _ in found] == [".a.b", ".c", ".e"]


@pytest.fixture
def config(tmp_path):
    return write_json("c.json", zero3(tmp_path, aio={"block_size": 16384, "queue_depth": 1}))


@pytest.fixture
def sweep():
    """The stored runs were made on drives without a health log, so this copy is given one."""
    run, log = copy_run("6b7a4b0/sweep"), {"disk": "nvme0n1", "serial": "S1", **HEALTH}
    edit_json(run / "machine.json", lambda machine: machine["places"][0].update(health=[log]))
    edit_json(run / "best.json", lambda best: best.update(health=[log]))
    return run


def printed_by(*arguments, exit_codes=(0,)):
    process = cli.start(*arguments, "--json")
    stdout, stderr = process.communicate()
    assert process.returncode in exit_codes, stderr
    return json.loads(stdout)


@pytest.mark.slow
def test_apply_prints_the_fields_that_the_docs_show(sweep, config):
    printed = printed_by("apply", sweep, config, "--fresh", "--output", "-")
    assert missing_fields(printed, released("json")["apply"]) == []
    assert json.loads(printed["text"])["aio"] == read_json(sweep / "best.json")["aio"]


@pytest.mark.slow
def test_check_takes_every_released_code_and_prints_the_fields_that_the_docs_show(sweep):
    config = write_json("c.json", zero3("/absent/nvme", zero={"no_such_key": 1}))
    ignored = [word for code in released("codes") if code != "zero-unknown-key" for word in ("--ignore", code)]
    printed = printed_by("check", config, "--model", "1B", "--best", sweep, *ignored, exit_codes=[1])
    assert missing_fields(printed, released("json")["check"]) == []
    assert (printed["verdict"], printed["will_run"]) == ("fails", False)
    assert "zero-unknown-key" in [finding["code"] for finding in printed["findings"]]
    assert "model-guessed" in [finding["code"] for finding in printed["ignored"]]
    least, most = printed["estimates"]["drive_life_days"]
    assert 0 < least < most


@pytest.mark.slow
def test_init_prints_the_fields_that_the_docs_show(tmp_path):
    # It exits with 1 where this machine would stop the job, as with a low memlock limit.
    printed = printed_by("init", "--model", "125M", "--nvme-path", tmp_path, "--ram", "200G", exit_codes=[0, 1])
    assert missing_fields(printed, released("json")["init"]) == []
    assert printed["config"]["zero_optimization"]["stage"] == 3


@pytest.mark.slow
def test_report_prints_each_run_under_the_names_of_best_json(sweep):
    printed, shape = printed_by("report", sweep, "--format", "csv"), released("json")["report"]
    assert missing_fields(printed, shape) == []
    stored = documented_part(read_json(sweep / "best.json"), shape["runs"][0] | {"findings": "prose"})
    assert differences([stored], printed["runs"]) == []
    assert {"samples.csv", "settings.csv", "ranks.csv"} <= {file.name for file in sweep.iterdir()}


@pytest.mark.slow
def test_a_failure_prints_its_error_and_exit_code():
    printed = printed_by("report", "missing", exit_codes=[2])
    assert missing_fields(printed, released("json")["error"]) == []
    assert printed["exit_code"] == 2


@pytest.mark.slow
def test_import_prints_the_fields_that_the_docs_show():
    Path("logs").mkdir()
    for op, threads in ((op, threads) for op in ("read", "write") for threads in (1, 2)):
        text = f"E2E {op.title()} Speed = {threads} GB/sec\n"
        Path(f"logs/{op}_block_overlap_ftd1_d32_bs1M_p{threads}.txt").write_text(text)
    printed = printed_by("import", "logs")
    assert missing_fields(printed, best_shape("import") | released("json")["a run"]) == []
    assert (printed["key"], printed["verdict"]) == ("1M-d32-p2-block-overlap", "unconfirmed")


def test_doctor_prints_its_findings_and_a_dry_run_stores_nothing(drive):
    printed = cli.run_json("doctor", drive)
    assert printed["findings"] and missing_fields(printed, released("json")["doctor"]) == []
    assert cli.run_json("sweep", drive, "--dry-run")
    assert not Path("nvmebench-runs").exists()


def test_best_json_keeps_the_fields_that_no_stored_run_fills_in(sweep):
    assert differences([HEALTH], json.loads(json.dumps(to_document(conclude_stored(sweep).best)))["health"]) == []
    assert missing_fields(to_document(DriveLimit()), best_shape("sweep")["drive_limit"]) == []


def test_prometheus_keeps_its_metrics_and_labels(sweep):
    runs = [sweep, copy_run("6b7a4b0/recheck"), copy_run("6b7a4b0/profile")]
    nvmebench.write_report(runs, out="metrics", formats=["prom"])
    families = text_string_to_metric_families(Path("metrics/nvmebench.prom").read_text())
    labels = {family.name: set(family.samples[0].labels) for family in families if family.type == "gauge"}
    wanted = {"speed_bytes_per_second": {"op"}, "verdict": {"verdict"}}
    for name in ("used_ratio", "temperature_celsius", "throttle_events", "media_errors"):
        wanted[f"disk_{name}"] = {"disk"}
    # `lagging` is left out, since only a recheck of several drives has it.
    plain = ["slower", "speed_ratio", "speed_ratio_low", "speed_ratio_high", "run_timestamp_seconds"]
    for name in (*plain, "warnings", "step_seconds", "peak_ram_bytes"):
        wanted[name] = set()
    for name, own_labels in wanted.items():
        assert labels.get(f"nvmebench_{name}") == {"kind", "host", "path", *own_labels}, name


def test_the_docs_examples_for_configs_work(sweep, config, tmp_path):
    given, aio = read_json(config), read_json(sweep / "best.json")["aio"]
    with pytest.warns(UserWarning, match="/mnt/nvme"):  # The sweep measured that drive, and the config names another.
        assert nvmebench.tuned_config(given, str(sweep / "best.json"), fresh=True) == {**given, "aio": aio}
    faulty = zero3(tmp_path, optimizer=None, aio={"num_threads": 2})
    repaired = nvmebench.check_config(faulty, model="7B", fix=True).fixed_config
    assert repaired["aio"]["intra_op_parallelism"] == 2
    assert nvmebench.init_config("125M", str(tmp_path), ram="200G").config["zero_optimization"]["stage"] == 3


def test_the_docs_example_for_samples_works(sweep):
    samples = nvmebench.load_run(str(sweep))
    speeds = samples[samples.stage == "confirm"].groupby(["side", "op"]).bytes_per_second.median()
    best = read_json(sweep / "best.json")
    for side, op in ((side, op) for side in ("baseline", "challenger") for op in ("read", "write")):
        assert speeds[side, op] == pytest.approx(best[side][f"{op}_bytes_per_second"])
    rows = sum(len(sample["ranks"]) for sample in cli.samples_in(sweep))
    assert len(nvmebench.load_run(str(sweep), per_rank=True)) == rows


class Recorder(observer.Observer):
    def __init__(self):
        self.said, self.warned, self.stages = [], [], {}

    def say(self, text):
        self.said.append(text)

    def warn(self, finding):
        self.warned.append(finding)

    def progress(self, label, done, total):
        self.stages[label] = (done, total)


def test_a_sweep_tells_its_observer_and_its_result_is_applied(mount, config):
    recorder = Recorder()
    options = nvmebench.SweepOptions(
        directories=[str(mount("64M"))], preset="quick", block_size=["256K"], queue_depth=[4], parallelism=[2],
        io_size="4M", write_budget="100M", huge_pages=False, allow_busy=True,
    )  # fmt: skip
    result = nvmebench.run_sweep(options, recorder)
    best = read_json(Path(result.best_path))
    assert missing_fields(best, best_shape("sweep")) == []
    assert any("1 MiB × depth 8 × 1 thread" in text for text in recorder.said)
    assert "drive-in-memory" in [finding.code for finding in recorder.warned]
    assert (4 * best["pairs"],) * 2 in recorder.stages.values()
    nvmebench.apply_settings(result.best_path, str(config), force=True)
    assert read_json(config)["aio"] == best["aio"]


def test_a_recheck_of_a_stored_sweep_returns_the_fields_of_its_best_json(drive):
    run = move_to(copy_run("6b7a4b0/sweep"), drive)
    best = nvmebench.recheck_run(run, [drive], tolerance=15, allow_busy=True).best
    assert [name for name in best_shape("recheck") if name != "schema" and not hasattr(best, name)] == []
    assert (best.key, best.tolerance_percent) == (read_json(run / "best.json")["key"], 15)
    assert [each.path for each in best.by_host] == [str(drive)]
