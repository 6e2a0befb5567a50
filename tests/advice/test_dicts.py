"""`tuned_config` and `check_config` on dicts."""

import copy
import json
import re
import threading
import warnings
from pathlib import Path

import pytest

from nvmebench import apply_settings, check_config, tuned_config
from nvmebench.aio_setting import Setting
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.units import MIB
from tests.support import cli
from tests.support.jobs import write_json, zero3
from tests.support.released import NAMES, copy_run

CONFIGS = [
    zero3("/mnt/nvme"),
    zero3("/mnt/nvme", optimizer=None, aio={"num_threads": 2, "single_submit": "true", "use_gds": True}),
    zero3("/mnt/nvme", optimizer={"nvme_path": None}, zero={"aio": {"queue_depth": 4}}),
    zero3("/mnt/nvme", aio={"block_size": 16 * MIB}),
    {"zero_optimization": {"stage": 3, "cpu_offload": True}},
]


@pytest.mark.parametrize("options", [{}, {"force": True}, {"keep_layout": True}, {"offload": ["optimizer"]}])
@pytest.mark.parametrize("name", [name for name in NAMES if name in ("sweep", "sweep-gds", "import", "checkpoint")])
def test_a_tuned_dict_is_what_apply_writes_with_the_same_warnings_and_refusals(name, options, monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    run = copy_run(name)
    for config in CONFIGS:
        given, path = copy.deepcopy(config), write_json("CONFIG", config)
        try:
            findings = apply_settings(run, path, **options).findings
        except NvmebenchError as refusal:
            with pytest.raises(type(refusal)) as again:
                tuned_config(given, run, **options)
            assert str(again.value) == str(refusal)
            continue
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert tuned_config(given, run, **options) == json.loads(path.read_text())
        assert [str(w.message) for w in caught] == [
            f"nvmebench: {f.key}: {f}" for f in findings if f.severity == "warning"
        ]
        assert given == config


def test_objects_in_the_dict_are_kept_and_no_dict_is_shared():
    config = zero3("", optimizer=None, lock=threading.Lock())
    config["zero_optimization"]["offload_param"]["nvme_path"] = Path("/mnt/nvme")
    tuned = tuned_config(config, {"aio": {"queue_depth": 32}})
    assert tuned == config | {"aio": {"queue_depth": 32, "intra_op_parallelism": 1}}
    assert tuned["optimizer"]["params"] is not config["optimizer"]["params"]


def test_a_gain_that_needs_a_variable_is_warned_of(monkeypatch):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    with pytest.warns(UserWarning, match="needs GLIBC_TUNABLES.* nvmebench run --best sweep -- COMMAND"):
        tuned_config(zero3("/mnt/nvme", None, {"device": "cpu"}), copy_run("sweep"))


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        ("sweep/best.json", {}, "swapped"),
        ({"schema": 1, "verdict": "improved"}, {}, "swapped"),
        ({"base_model": "m", "deepspeed": zero3("/x")}, {}, "Pass its 'deepspeed'"),
        (None, {}, "neither text nor a path"),
        ("", {}, "it is empty"),
        (zero3("/x"), {"nvme_path": ""}, "it is empty"),
        (zero3("/x"), {"best": ""}, "it is empty"),
    ],
)
def test_wrong_arguments_are_named(config, options, cause):
    with pytest.raises(InputError, match=cause):
        tuned_config(config, **{"best": copy_run("sweep")} | options)


def test_neither_function_imports_torch_or_deepspeed():
    code = f"""import sys, nvmebench
nvmebench.check_config(nvmebench.tuned_config({zero3("/mnt/nvme")}, "{copy_run("sweep")}"), model="125M")
print(sorted({{"torch", "deepspeed", "transformers"}} & set(sys.modules)))"""
    assert cli.python("-c", code).stdout == "[]\n"


def test_a_dict_is_checked_like_its_file_and_fix_repairs_a_copy(tmp_path):
    config = zero3(tmp_path, zero={"reduce_sactter": True}, aio={"block_size": 1048576.0})
    given = copy.deepcopy(config)
    assert {f.key for f in check_config(given).findings} >= {"aio.block_size", "zero_optimization.reduce_sactter"}
    result, from_file = (check_config(each, model="125M", fix=True) for each in (given, write_json("c.json", config)))
    assert (result.findings, result.estimates) == (from_file.findings, from_file.estimates)
    assert json.dumps(result.fixed_config, sort_keys=True) == json.dumps(
        json.loads(Path("c.json").read_text()), sort_keys=True
    )
    assert given == config


def test_results_read_like_the_commands_output(tmp_path):
    config = write_json("c.json", zero3(tmp_path, aio={"block_size": 16 * MIB}))
    result = check_config(config, model="70B", ranks=8)
    printed = cli.run("check", config, "--model", "70B", "--ranks", 8, expect=1).stdout.strip()
    free_space = re.compile(r"has \S+ \S+ free")  # Other work on the drive changes it between the two.
    assert free_space.sub("", repr(result)) == free_space.sub("", printed)
    assert len(result.estimates.tensors_kept_in_ram) > 50 and len(repr(result.estimates)) < 600
    applied = apply_settings(write_json("best.json", {"aio": {"queue_depth": 32}}), config, force=True)
    assert f"Wrote c.json. aio: {Setting(16 * MIB, 32)}\nThe job has" in repr(applied)
