import json
import os
import re
import subprocess
import threading
from pathlib import Path

import pytest

from nvmebench import apply_settings, init_config
from nvmebench.aio_setting import DEFAULTS, Setting
from nvmebench.config.saving import save_edit
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.files import read_text, replace_file
from nvmebench.units import KIB, MIB
from tests.support import cli
from tests.support.jobs import needs_memlock, train, try_training, write_json, zero3

WINNER = Setting(512 * KIB, 32, 4, True, False)
LARGE = Setting(8 * MIB, 32, 8)
SAME_LAYOUT = Setting(MIB, 64, 1)
PRINTED = """[2026-01-01 10:00:00,000] [INFO] {accelerator}
Best performance (GB/sec): read =  2.96, write =  4.01
{
   "aio": {
      "single_submit": "true",
      "overlap_events": "false",
      "num_threads": 4,
      "queue_depth": 32,
      "block_size": 524288
   }
}
"""


CONFIRMED = {"ratio": 1.2, "low": 1.1, "high": 1.3}


def best(aio=WINNER, verdict="improved", alternatives=(), **more):
    others = [{"aio": setting.as_dict(), "estimated_ratio": 1.3, "gain": CONFIRMED} for setting in alternatives]
    fields = {"schema": 1, "aio": aio.as_dict(), "verdict": verdict, "gain": {"ratio": 1.5, "low": 1.4, "high": 1.6}}
    fields |= {"nvme_path": "/mnt/nvme", "ranks": 1, "workload": {}, "baseline": {}, "env": {}, "alternatives": others}
    return write_json("best.json", fields | more)


def apply(config, result=None, **options):
    """(the config afterwards, all that was said)"""
    path = write_json("c.json", config)
    said = " ".join(map(str, apply_settings(result or best(), path, **options).findings))
    return json.loads(path.read_text()), said


def test_mode_link_and_backups_survive_and_a_second_apply_changes_nothing():
    real = write_json("real.json", zero3("/mnt/nvme"))
    real.chmod(0o640)
    original = real.read_bytes()
    Path("link.json").symlink_to(real)
    printed = cli.run("apply", best(env={"A": "b"}), "link.json", "--fresh", "--stock").stdout
    assert '+  "aio": {' in printed and "export A=" in printed
    first = real.read_bytes()
    assert "needs no change" in cli.run("apply", best(), "link.json").stdout
    apply_settings(best(SAME_LAYOUT), "link.json", fresh=True)
    assert Path("link.json").is_symlink()
    assert real.stat().st_mode & 0o777 == Path("real.json.bak").stat().st_mode & 0o777 == 0o640
    assert (Path("real.json.bak").read_bytes(), Path("real.json.bak.1").read_bytes()) == (original, first)
    assert len(os.listdir()) == 5


def test_dry_run_and_output_leave_the_config_alone():
    config = write_json("c.json", zero3("/mnt/nvme"))
    assert "queue_depth" in cli.run_json("apply", best(), config, "--dry-run", "--fresh")["diff"]
    cli.run("apply", best(), config, "--output", "new.json", "--fresh")
    assert json.loads(config.read_text()) == zero3("/mnt/nvme")
    assert json.loads(Path("new.json").read_text())["aio"] == WINNER.as_dict()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "latin-1"])
def test_the_encoding_survives(encoding):
    mark = "" if encoding == "latin-1" else "\ufeff"
    before = mark + '{\r\n  "note": "größer", // é\r\n  "train_batch_size": 8\r\n}'
    Path("c.json").write_bytes(before.encode(encoding))
    said = " ".join(map(str, apply_settings(best(), Path("c.json")).findings))
    assert Path("c.json").read_bytes().startswith(before[:-3].encode(encoding))
    assert '"queue_depth": 32,\r\n' in Path("c.json").read_bytes().decode(encoding)
    assert "Hugging Face" in said


@pytest.mark.parametrize(
    "data",
    [
        *('{"aio": {}}'.encode(encoding) for encoding in ("utf-32", "utf-16-le")),
        '\ufeff{"aio": {}}'.encode("utf-32-be"),
        *('\ufeff{"aio": {}}'.encode("utf-16-le") + end for end in (b"\n", b"\xe9", b"\x80\xd8", b"\x80\xdc")),
    ],
)
def test_a_file_that_could_not_be_written_back_as_it_is_is_refused(data):
    Path("c.json").write_bytes(data)
    with pytest.raises(InputError, match="Save it as UTF-8"):
        apply_settings(best(), "c.json")
    assert Path("c.json").read_bytes() == data


@pytest.mark.any_deepspeed
def test_deepspeeds_own_loader_reads_the_intended_values_back(drive):
    texts = [
        '{"train_batch_size": 1}',
        '{\n  // mine\n  "train_batch_size": 1,\n  "aio": {"num_threads": 2, "single_submit": "false",},\n}',
        "train_batch_size: 1\nzero_optimization: {\n  stage: 3\n  aio: {\n    thread_count: 2\n  }\n}\n",
        '{\n  "train_batch_size": 1,\n  "aio": {\n    "overlap_events": True,\n    "block_size": 1e6\n  }\n}',
    ]
    Path("printed.txt").write_text(PRINTED)
    for number, text in enumerate(texts):
        Path(f"{number}.json").write_text(text)
        apply_settings("printed.txt", f"{number}.json")
    code = """
import json
from deepspeed.runtime.config import DeepSpeedConfig
print(json.dumps([list(DeepSpeedConfig(f"{number}.json").aio_config.values()) for number in range(4)]))"""
    done = cli.python("-c", code)
    assert done.stdout.splitlines()[-1] == json.dumps([[524288, 32, 4, True, False, False]] * 4), done.stderr


@pytest.mark.parametrize(
    ("present", "version", "written"),
    [({}, "0.20.3", False), ({}, "0.16.3", True), ({"thread_count": 1}, "0.20.3", True)],
)
def test_thread_count_is_written_where_it_is_present_or_read(present, version, written):
    aio = apply({"aio": present}, deepspeed_version=version)[0]["aio"]
    assert (aio["intra_op_parallelism"], aio.get("thread_count")) == (4, 4 if written else None)


@pytest.mark.parametrize(
    "text",
    [
        "deepspeed_config:\n  deepspeed_config_file: conf/ds.json\ndistributed_type: DEEPSPEED\n",
        "base_model: x\nbf16: true\noptimizer: adamw\ngradient_accumulation_steps: 4\ndeepspeed: conf/ds.json\n",
        "trainer:\n  strategy:\n    class_path: DeepSpeedStrategy\n    init_args:\n      config: conf/ds.json\n",
    ],
)
def test_a_launchers_file_leads_to_the_config_that_it_names(text):
    Path("conf").mkdir()
    Path("conf/launch.yaml").write_text(text)
    target = write_json("conf/ds.json", {"train_batch_size": "auto"})
    assert "points at conf/ds.json" in apply_settings(best(), "conf/launch.yaml").findings[0].seen
    assert json.loads(target.read_text())["aio"] == WINNER.as_dict()
    assert Path("conf/launch.yaml").read_text() == text


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("c.json", '{\n"train_batch_size": 8,\n"aio": {"a" 1}\n}', "line 3"),
        ("c.json", '{"train_batch_size": 8,\n"zero_optimization": {"stage": 3', "line 2"),
        ("c.json", '{"train_batch_size": 8} /* never closed', "comment"),
        ("c.json", '{"aio": {},\n"x": {"aio": 1},\n"aio": {}}', "line 3: duplicate key 'aio'"),
        ("c.yaml", "aio: {}\naio: {}\n", "line 2: found duplicate key"),
        ("c.json", '{"name": "left-pad"}', "not a DeepSpeed config"),
        ("c.json", "/*", "comment"),
        ("c.json", "", "empty"),
        ("c.json", '{"aio": ' + "[" * 101 + "]" * 101 + "}", "100 levels"),
        ("c.yaml", "aio: " + "[" * 100_000, "100 levels"),
        ("c.json", '{"aio": {}}' + " " * (10 << 20), "10 MiB"),
        ("c.yaml", "deepspeed_config:\n  zero_stage: 3\n  offload_param_device: nvme\n", "deepspeed_config_file: ds_c"),
        ("c.yaml", "trainer:\n  strategy: deepspeed_stage_3_offload_nvme\n", "config: ds_config.json"),
        ("c.yaml", "deepspeed: gone.json\n", "points at gone.json"),
    ],
    ids=lambda value: value[:24],
)
def test_what_cannot_be_edited_is_refused_with_the_cause_and_is_untouched(name, text, cause):
    Path(name).write_text(text)
    with pytest.raises(InputError, match=re.escape(cause)):
        apply_settings(best(), name)
    assert Path(name).read_text() == text
    assert len(os.listdir()) == 2


@pytest.mark.parametrize("aio", [{}, {"aio": {"queue_depth": 4}}])
def test_swapped_arguments_are_noticed(aio):
    with pytest.raises(InputError, match="swapped"):
        apply_settings(write_json("c.json", zero3("/x", **aio)), best())


def test_without_nvme_offload_aio_is_written_with_a_warning_and_offload_needs_stage_3():
    config, said = apply({"zero_optimization": {"stage": 2}})
    assert config["aio"] == WINNER.as_dict()
    assert "no effect yet" in said
    with pytest.raises(InputError, match="stage 2"):
        apply({"zero_optimization": {"stage": 2}}, offload=["optimizer"])
    config, said = apply({"zero_optimization": {"stage": 3, "cpu_offload": True}}, offload=["optimizer", "param"])
    on_nvme = {"device": "nvme", "nvme_path": "/mnt/nvme"}
    marked = {**on_nvme, "requires_nvmebench_run": True}
    assert config["zero_optimization"] == {"stage": 3, "offload_optimizer": marked, "offload_param": on_nvme}
    assert said.endswith("Launch the job as `nvmebench run -- COMMAND`.") and said.startswith("This config starts only")


def test_an_existing_path_changes_only_when_asked_and_another_drive_is_warned_of(tmp_path):
    result = best(nvme_path=str(tmp_path))
    config, said = apply(zero3("/proc/swap"), result, fresh=True)
    assert config["zero_optimization"]["offload_param"]["nvme_path"] == "/proc/swap"
    assert "not on the drive that was measured" in said
    config, said = apply(zero3("/proc/swap"), result, nvme_path=Path("sub"), fresh=True)
    assert config["zero_optimization"]["offload_optimizer"]["nvme_path"] == str(tmp_path / "sub")
    assert "not on the drive" not in said


def test_no_gain_keeps_a_configs_own_values_unless_they_were_measured_as_slower():
    config = zero3("/mnt/nvme", aio=SAME_LAYOUT.as_dict())
    after, said = apply(config, best(DEFAULTS, "no-gain"))
    assert after == config
    assert "nvmebench sweep /mnt/nvme --config c.json" in said
    assert apply(config, best(DEFAULTS, "no-gain", slower=[SAME_LAYOUT.key]))[0]["aio"] == DEFAULTS.as_dict()
    assert apply(config, best(DEFAULTS, "no-gain"), force=True)[0]["aio"] == DEFAULTS.as_dict()


def test_use_gds_changes_only_if_both_paths_were_measured():
    config = {"aio": {"use_gds": True}}
    assert apply(config)[0]["aio"] == {**WINNER.as_dict(), "use_gds": True, "block_size": MIB}
    assert apply(config, best(gds={"mode": "unknown", "evidence": ""}))[0]["aio"]["use_gds"] is False


def test_an_alternative_that_gds_cannot_run_is_passed_over_for_the_next():
    result = best(LARGE, alternatives=[Setting(512 * KIB, 32, 1), SAME_LAYOUT])
    config, _ = apply(zero3("/mnt/nvme", aio={"use_gds": True}), result)
    assert config["aio"] == {**SAME_LAYOUT.as_dict(), "use_gds": True}


def test_with_the_optimizer_on_nvme_the_swap_threshold_and_the_parallelism_stay():
    result = best(LARGE, alternatives=[Setting(4 * MIB), WINNER, SAME_LAYOUT])
    config, said = apply(zero3("/mnt/nvme"), result)
    assert config["aio"] == SAME_LAYOUT.as_dict()
    assert "--fresh would add an estimated 25%" in said
    assert apply(config, result)[0] == config
    marked = zero3("/mnt/nvme", optimizer={"requires_nvmebench_run": True})
    assert apply(marked, result)[0]["aio"] == LARGE.as_dict()
    assert apply(marked, result, keep_layout=True)[0]["aio"] == SAME_LAYOUT.as_dict()
    assert apply(zero3("/mnt/nvme"), result, force=True)[0]["aio"] == LARGE.as_dict()
    assert apply(zero3("/mnt/nvme", None, None), result)[0]["aio"] == LARGE.as_dict()


@pytest.mark.parametrize(
    ("verdict", "gain", "is_written"),
    [
        ("improved", None, False),
        ("improved", {"ratio": 1.2, "low": 0.9, "high": 1.6}, False),
        ("unconfirmed", None, True),
    ],
)
def test_an_alternative_that_was_not_confirmed_is_written_only_from_a_run_that_confirmed_nothing(
    verdict, gain, is_written
):
    result, own = json.loads(best(LARGE, verdict, [SAME_LAYOUT]).read_text()), Setting(MIB, 4, 1)
    result["alternatives"][0]["gain"] = gain
    config, _ = apply(zero3("/mnt/nvme", aio=own.as_dict()), write_json("best.json", result))
    assert config["aio"] == (SAME_LAYOUT if is_written else own).as_dict()


def test_fresh_is_not_said_to_add_speed_where_the_alternative_is_as_fast():
    result = best(LARGE, alternatives=[SAME_LAYOUT], gain={"ratio": 1.204, "low": 1.1, "high": 1.3})
    assert "--fresh is estimated to add no speed" in apply(zero3("/mnt/nvme"), result)[1]


@pytest.mark.parametrize("aio", ["aio: ${io}", "aio:\n  block_size: ${io.block}"])
def test_values_that_hydra_fills_in_are_not_overwritten(aio):
    Path("c.yaml").write_text(f"{aio}\n")
    with pytest.raises(NvmebenchError, match="filled in from elsewhere") as refusal:
        apply_settings(best(), "c.yaml")
    assert refusal.value.exit_code == 1
    assert Path("c.yaml").read_text() == f"{aio}\n"
    apply_settings(best(), "c.yaml", force=True)
    assert "block_size: 524288" in Path("c.yaml").read_text()


def test_no_gain_keeps_the_thread_count_that_an_old_deepspeed_reads():
    config = {"aio": {"thread_count": 8, "intra_op_parallelism": 2}}
    assert apply(config, best(DEFAULTS, "no-gain"), deepspeed_version="0.16.3")[0]["aio"]["thread_count"] == 8


@pytest.mark.parametrize("wrong", [WINNER, SAME_LAYOUT])
def test_nothing_is_written_from_a_run_in_which_any_setting_returned_wrong_data(wrong):
    config, result = zero3("/mnt/nvme"), best(disqualified=[wrong.key])
    with pytest.raises(NvmebenchError, match="came back wrong"):
        apply(config, result, fresh=True)
    assert json.loads(Path("c.json").read_text()) == config
    with pytest.raises(NvmebenchError, match="came back wrong"):
        init_config(model="1B", best=result)
    assert "came back wrong" in apply(config, result, force=True)[1]


def test_a_misspelled_key_in_a_bare_best_is_refused():
    with pytest.raises(InputError, match="blocksize"):
        apply({"aio": {}}, write_json("bare.json", {"aio": {"blocksize": 4096, "queue_depth": 4}}))


def test_without_such_an_alternative_it_exits_1_and_explains():
    config = write_json("c.json", zero3("/mnt/nvme"))
    assert "from 1 MiB to 8 MiB" in cli.run("apply", best(LARGE), config, expect=1).stderr
    assert json.loads(config.read_text()) == zero3("/mnt/nvme")


@needs_memlock
def test_a_plain_apply_resumes_a_real_checkpoint_that_force_would_break(drive):
    widths = (1001, 1003, 1001, 1003)
    config = write_json("c.json", zero3(drive, param=None, zero={"sub_group_size": 500_000}))
    train(config, widths, "--save", "saved")
    unchanged = train(config, widths, "--load", "saved")["losses"]
    result = best(Setting(MIB, 32, 8), alternatives=[SAME_LAYOUT])
    cli.run("apply", result, config, "--force", "--output", "forced.json")
    cli.run("apply", result, config)
    resumed = train(config, widths, "--load", "saved")
    assert (resumed["losses"], resumed["handles"][0]["queue_depth"]) == (unchanged, 64)
    forced, output = try_training("forced.json", widths, "--load", "saved")
    assert forced is None
    assert "file bytes" in output


@pytest.mark.parametrize("present", ["", "glibc.malloc.arena_max=2"])
def test_the_export_line_adds_to_an_existing_value(present):
    result = best(env={"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"})
    (line,) = apply_settings(result, write_json("c.json", {"aio": {}})).exports
    value = subprocess.check_output(
        ["sh", "-c", f"GLIBC_TUNABLES={present}; {line}; printenv GLIBC_TUNABLES"], text=True
    )
    assert value.strip().split(":") == [*filter(None, [present]), "glibc.malloc.hugetlb=1"]


def test_on_a_full_disk_the_config_is_unchanged(mount):
    point = mount("8K")
    config = write_json(point / "c.json", zero3("/mnt/nvme"))
    assert "No space left" in cli.run("apply", best(), config, "--fresh", expect=1).stderr
    assert json.loads(config.read_text()) == zero3("/mnt/nvme")
    assert os.listdir(point) == ["c.json"]


@pytest.mark.parametrize("call", range(1, 8))
def test_killed_at_any_step_of_saving_it_leaves_the_old_file_or_the_new(call):
    config = write_json("c.json", zero3("/mnt/nvme"))
    code = f"""
import os, pathlib, sys, nvmebench
calls = 0
def hook(event, arguments):
    global calls
    calls += ".nvmebench-" in str(arguments) or event in ("os.chmod", "ctypes.dlsym")
    if calls == {call}:
        calls += 1
        os.kill(os.getpid(), 9)
apply = nvmebench.apply_settings
sys.addaudithook(hook)
apply(pathlib.Path("{best()}"), pathlib.Path("c.json"), fresh=True)"""
    assert cli.python("-c", code).returncode == -9
    assert json.loads(config.read_text()) in (zero3("/mnt/nvme"), zero3("/mnt/nvme", aio=WINNER.as_dict()))
    apply_settings("best.json", config, fresh=True)
    assert list(Path().glob(".nvmebench*")) == []


def test_temporary_files_are_removed_only_once_their_writer_is_known_to_be_gone():
    old, recent, users = map(Path, (f".nvmebench-{'a' * 12}.tmp", f".nvmebench-{'b' * 12}.tmp", ".nvmebench-mine.tmp"))
    for path in (old, recent, users):
        path.touch()
    for path in (old, users):
        os.utime(path, (0, 0))
    replace_file(Path("a"), b"outer", install=lambda new, path: (replace_file(Path("b"), b"inner"), new.rename(path)))
    assert sorted(Path().iterdir()) == [recent, users, Path("a"), Path("b")]


def test_an_edit_made_meanwhile_is_kept():
    config = write_json("c.json", {"aio": {}})
    file = read_text(config)
    config.write_text("theirs")
    with pytest.raises(NvmebenchError, match="changed by something else"):
        save_edit(file, "ours")
    assert (config.read_text(), os.listdir()) == ("theirs", ["c.json"])


def test_of_racing_edits_each_is_either_saved_or_refused():
    config, saved = Path("c.json"), []
    config.write_text("start")

    def append(name):
        for number in range(25):
            file = read_text(config)
            try:
                save_edit(file, f"{file.text} {name}{number}")
                saved.append(f"{name}{number}")
            except NvmebenchError:
                pass

    threads = [threading.Thread(target=append, args=(name,)) for name in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(config.read_text().split()[1:]) == sorted(saved) != []


@pytest.mark.parametrize(
    ("config", "offload", "named"),
    [
        (zero3(".", None, {"device": "cpu", "super_offload": True}), "optimizer", "SuperOffload never swaps"),
        (
            zero3(".", None, {"device": "cpu"}, bf16={"enabled": True, "bf16_master_weights_and_grads": True}),
            "optimizer",
            "16-bit master weights",
        ),
        (zero3(".", None, {"device": "cpu"}, {"zenflow": {}}), "optimizer", "ZenFlow never swaps"),
        (zero3(".", {"device": "cpu"}, None, {"zero_hpz_partition_size": 2}), "param", "hpZ"),
    ],
)
def test_an_edit_that_would_make_the_job_fail_is_refused_even_with_force(config, offload, named):
    for options in ({}, {"fresh": True, "force": True}):
        with pytest.raises(InputError, match=named):
            apply(config, offload=offload, nvme_path=".", **options)
        assert json.loads(Path("c.json").read_text()) == config


def test_an_edit_that_run_would_stop_is_refused_and_is_written_for_deepspeed_alone():
    config = zero3(".", None, {"device": "cpu", "ratio": 0.5})
    options = {"offload": "optimizer", "fresh": True, "deepspeed_version": "0.19.9"}
    with pytest.raises(InputError, match="`nvmebench run` cannot save"):
        apply(config, **options)
    assert apply(config, stock=True, **options)[0]["zero_optimization"]["offload_optimizer"]["device"] == "nvme"


def test_a_conflict_that_the_config_had_before_is_reported_and_does_not_stop_the_edit():
    after, said = apply(zero3(".", optimizer={"super_offload": True}), fresh=True)
    assert after["aio"]["queue_depth"] == 32 and "SuperOffload never swaps" in said
