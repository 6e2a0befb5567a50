"""What users stored with a release opens whole, and what it left unfinished can be finished."""

import json
from pathlib import Path

import pytest

import nvmebench
from nvmebench.host.toolchain import child_environment
from nvmebench.stored import to_document
from tests.support import cli
from tests.support.interface import RELEASED, best_shape, differences, documented_part, missing_fields, released
from tests.support.jobs import needs_memlock, write_json, zero3
from tests.support.released import NAMES, conclude_stored, copy_job, copy_run, move_to, read_json

KINDS = {name: read_json(RELEASED / name / "plan.json")["kind"] for name in NAMES}


def names_of(*kinds):
    return [name for name in NAMES if KINDS[name] in kinds]


def lacks_findings(stored, found):
    """The stored findings that are gone. Those about checkpoints depend on what is known of DeepSpeed today."""
    lasting = [finding for finding in stored if not finding.get("code", "").startswith("checkpoint-")]
    return [finding for finding in lasting if not any(finding.items() <= each.items() for each in found)]


def test_the_release_left_a_run_of_every_kind():
    assert {kind for name, kind in KINDS.items() if name.startswith("6b7a4b0/")} == set(released("kinds"))


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_run_gives_the_conclusion_that_the_release_drew(name):
    run, shape = copy_run(name), best_shape(KINDS[name])
    stored = documented_part(read_json(run / "best.json"), shape)
    best = json.loads(json.dumps(to_document(conclude_stored(run).best)))
    assert missing_fields(best, shape) == []
    assert lacks_findings(stored.pop("findings"), best["findings"]) == []
    assert differences(stored, best) == []


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_run_loads_with_a_row_for_each_sample(name):
    run = copy_run(name)
    frame, samples = nvmebench.load_run(run), cli.samples_in(run)
    assert list(frame.seconds.dropna()) == [sample["seconds"] for sample in samples if not sample["error"]]
    assert list(frame.stage) == [sample["request"]["stage"] for sample in samples]
    assert {"side", "op", "bytes_per_second"} <= set(frame.columns)


@pytest.mark.parametrize(
    "name", ["sweep-gds", "tune-stopped", "import", "checkpoint", *(name for name in NAMES if "/" in name)]
)
def test_a_stored_run_is_drawn_with_all_its_figures(name):
    run = copy_run(name)
    result = nvmebench.write_report([run], formats=["html", "md", "csv"])
    # The release drew no figure for these, and its page named the host.
    has_no_figure = KINDS[name] == "verify --checkpoint" or name == "6b7a4b0/recheck-stopped"
    assert ("node0" if has_no_figure else "<img") in (run / "report.html").read_text()
    assert [finding for finding in result.findings if finding.key == "figure"] == []


@pytest.mark.parametrize("name", names_of("sweep", "tune", "import"))
def test_stored_aio_values_are_applied(name):
    run, config = copy_run(name), write_json("c.json", zero3("/mnt/nvme", optimizer=None))
    nvmebench.apply_settings(run, config, force=True)
    assert read_json(config)["aio"] == read_json(run / "best.json")["aio"]


def dotted(mapping, prefix=""):
    flat = {}
    for key, value in mapping.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


@pytest.mark.parametrize(
    ("name", "config"), [("optimize", "large.json"), ("optimize-model", "old.json"), ("optimize-stopped", "old.json")]
)
def test_the_stored_changes_of_optimize_are_applied_and_no_others(name, config):
    """`optimize-model` found no gain, so it has no changes."""
    run, config = copy_run(f"6b7a4b0/{name}"), Path(config)
    copy_job("/mnt/nvme")
    before, changes = dotted(read_json(config)), read_json(run / "best.json")["changes"]
    nvmebench.apply_settings(run, config, fresh=True)
    wanted = {key: value for key, value in (before | changes).items() if value is not None}
    assert dotted(read_json(config)) == wanted


@pytest.mark.parametrize("name", ["checkpoint", "recheck", "profile", "verify", "verify-command", "verify-checkpoint"])
def test_a_stored_result_without_settings_to_apply_is_refused(name):
    run, config = copy_run(f"6b7a4b0/{name}"), write_json("c.json", zero3("/mnt/nvme"))
    with pytest.raises(nvmebench.InputError):
        nvmebench.apply_settings(run, config, force=True)
    assert read_json(config) == zero3("/mnt/nvme")


@pytest.mark.slow
def test_a_stored_profile_serves_as_the_model_and_a_stored_recheck_as_the_speeds():
    copy_job("/mnt/nvme")
    profile, recheck = copy_run("6b7a4b0/profile"), copy_run("6b7a4b0/recheck")
    # The exit code depends on whether this machine could run the job.
    printed = cli.start("check", "old.json", "--model", profile, "--best", recheck, "--json").communicate()[0]
    assert json.loads(printed)["estimates"]["peak_ram_bytes"] == read_json(profile / "best.json")["peak_ram_bytes"]


def resumed(name, drive, resume):
    """Finish a copy of a stopped run with `resume`, check what holds for every kind, and return its best.json."""
    run = move_to(copy_run(name), drive)
    plan, journal = read_json(run / "plan.json"), (run / "samples.jsonl").read_text()
    samples_before = len(cli.samples_in(run))
    resume(run)

    best, samples, shapes = read_json(run / "best.json"), cli.samples_in(run), released("files")
    assert best["verdict"] != "unconfirmed" and (run / "report.html").exists()
    assert (run / "samples.jsonl").read_text().startswith(journal) and len(samples) > samples_before
    assert missing_fields(best, best_shape(KINDS[name])) == []
    assert missing_fields(samples[samples_before:], [shapes["samples.jsonl"]]) == []
    assert missing_fields(read_json(run / "machine.json"), shapes["machine.json"]) == []
    assert differences(plan, read_json(run / "plan.json")) == []
    if KINDS[name] in ("sweep", "tune", "checkpoint"):
        assert best["pairs"] >= 5 and best["written_bytes"] <= plan["limits"]["write_budget_bytes"]
    return best


def resumed_by_command(name, drive, *launch_line, expect=0):
    def resume(run):
        command, env = KINDS[name].split()[0], child_environment()
        printed = cli.run_json(command, "--resume", run, "--allow-busy", *launch_line, env=env, expect=expect)
        added = released("json")["a run"] | (released("json")["a checkpoint run"] if command == "checkpoint" else {})
        assert missing_fields(printed, added) == []
        assert differences(read_json(run / "best.json"), printed) == []

    return resumed(name, drive, resume)


@pytest.mark.parametrize("kind", ["sweep", "tune", "checkpoint"])
def test_a_stopped_run_on_a_drive_resumes_to_a_verdict(drive, kind):
    best = resumed_by_command(f"6b7a4b0/{kind}-stopped", drive)
    assert best["verdict"] in ("improved", "no-gain")
    assert (best["aio"] is None) == (kind == "checkpoint")


# These go through the public functions, which then need no real runs of their own.
RESUME_IN_PYTHON = {
    "sweep": lambda run: nvmebench.run_sweep(nvmebench.SweepOptions(resume=run, allow_busy=True)),
    "tune": lambda run: nvmebench.run_tune(nvmebench.TuneOptions([], resume=run, allow_busy=True)),
    "checkpoint": lambda run: nvmebench.time_checkpoints(resume=run, allow_busy=True),
}


@pytest.mark.parametrize("name", [name for name in NAMES if "stopped" in name and "/" not in name])
def test_a_stopped_run_of_the_first_release_resumes_to_a_verdict(drive, name):
    assert resumed(name, drive, RESUME_IN_PYTHON[KINDS[name]])["verdict"] in ("improved", "no-gain")


@needs_memlock
def test_a_stopped_verify_resumes_to_its_two_pairs(drive):
    best = resumed("6b7a4b0/verify-stopped", drive, lambda run: nvmebench.verify_config(resume=run, allow_busy=True))
    assert (best["config"]["name"], len(best["against"]["step_seconds"]), best["losses_agree"]) == ("new.json", 2, True)


@needs_memlock
def test_a_stopped_verify_of_a_launch_line_resumes_to_its_two_pairs(drive):
    copy_job(drive)
    best = resumed_by_command("6b7a4b0/verify-command-stopped", drive, "--", "python", "train.py", "new.json", 2)
    assert (best["pairs"], best["against"]["name"], best["parameters"]) == (2, "old.json", 2 * 1024 * 1025)


@needs_memlock
def test_a_stopped_test_of_checkpoints_resumes_with_its_control(drive):
    """The stored side lost Adam's state. That counts as a failure once the control has resumed exactly."""
    best = resumed_by_command("6b7a4b0/verify-checkpoint-stopped", drive, expect=1)
    assert (best["verdict"], best["checkpoint"]["resume_exact"]) == ("failed", False)


@needs_memlock
def test_a_stopped_optimize_resumes_with_the_challenger_that_it_had(drive):
    copy_job(drive)
    last = cli.samples_in(RELEASED / "6b7a4b0/optimize-stopped")[-2:]
    challenger = next(sample["request"] for sample in last if sample["request"]["side"] == "challenger")
    best = resumed_by_command("6b7a4b0/optimize-stopped", drive, "--", "python", "train.py", "old.json", 2)
    assert (best["after"]["key"], best["pairs"]) == (challenger["key"], challenger["pairs"])
