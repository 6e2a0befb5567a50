import json
import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from nvmebench.host.toolchain import child_environment, toolchain_findings
from tests.support import cli


def doctor(*arguments, **options):
    return {finding["key"]: finding for finding in cli.run_json("doctor", *arguments, **options)["findings"]}


@pytest.mark.any_deepspeed
def test_a_working_machine_passes_even_when_the_environment_is_not_activated(drive):
    checks = doctor(drive, env={"PATH": os.defpath})
    passed = {key for key, finding in checks.items() if finding["severity"] == "ok"}
    assert {"compiler", "ninja", "libaio header", "libaio library", "io_pgetevents", "operator", "direct I/O"} <= passed
    assert list(drive.iterdir()) == []


def test_it_works_without_the_system_calls_that_the_python_of_conda_lacks(drive, tmp_path):
    lacking = "os.copy_file_range, os.memfd_create, os.pidfd_open, signal.pidfd_send_signal"
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(f"import os, signal\ndel {lacking}\n")
    assert doctor(drive, env={"PYTHONPATH": str(tmp_path / "site")})["direct I/O"]["severity"] == "ok"


def test_a_hidden_header_is_told_from_the_library_and_stops_a_sweep(drive, tmp_path):
    header = Path("/usr/include/libaio.h")
    if not header.exists() or subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs the system's libaio.h and a mount namespace")
    (tmp_path / "empty").touch()
    hidden = ["unshare", "--mount", "sh", "-c", f'mount --bind empty {header} && exec "$@"', "sh"]
    checks = doctor(prefix=hidden, expect=1)
    assert (checks["libaio header"]["severity"], checks["libaio library"]["severity"]) == ("error", "ok")
    assert "libaio-dev" in checks["libaio header"]["fix"]
    assert "without root" in checks["libaio header"]["fix"]
    assert "libaio.h was not found" in cli.run("sweep", drive, prefix=hidden, expect=1).stderr


@pytest.mark.slow
def test_a_failing_build_shows_the_compilers_own_words(tmp_path):
    compiler = tmp_path / "g++"
    compiler.write_text(
        '#!/bin/sh\ncase "$*" in *.cpp*) echo "fatal error: out of cheese"; exit 1;; esac\nexec c++ "$@"\n'
    )
    compiler.chmod(0o755)
    checks = doctor(env={"CXX": str(compiler), "TORCH_EXTENSIONS_DIR": str(tmp_path / "cache")}, expect=1)
    assert "out of cheese" in checks["operator"]["seen"]


@pytest.mark.parametrize("operator", ["async_io", "fused_adam"])
def test_a_stale_build_lock_is_reported_instead_of_waited_for(tmp_path, operator):
    lock = tmp_path / operator / "lock"
    lock.parent.mkdir()
    lock.touch()
    assert f"rm {lock}" in doctor(env={"TORCH_EXTENSIONS_DIR": str(tmp_path)}, expect=1)["build lock"]["fix"]


def test_the_stale_locks_of_other_operators_are_all_named_and_stop_no_sweep(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    lion, own, building = locks = [tmp_path / name / "lock" for name in ("cpu_lion", "my_kernel", "cpu_adam")]
    for lock in locks:
        lock.parent.mkdir()
        lock.touch()
    with building.open():
        (finding,) = (finding for finding in toolchain_findings() if finding.key == "build lock")
    assert (finding.severity, finding.fix) == ("warning", f"Run `rm {lion} {own}`.")


def test_a_libaio_without_io_pgetevents_is_called_too_old_and_not_missing(tmp_path):
    source = b"int io_getevents(void) { return 0; }"
    subprocess.run(["cc", "-x", "c", "-", "-shared", "-fPIC", "-o", "libaio.so"], input=source, check=True)
    checks = doctor(env={"LDFLAGS": f"-L{tmp_path}"}, expect=1)
    assert (checks["libaio library"]["severity"], checks["io_pgetevents"]["severity"]) == ("ok", "error")
    assert "too old" in checks["io_pgetevents"]["seen"] and "0.3.112" in checks["io_pgetevents"]["seen"]
    assert "libaio-dev" not in checks["io_pgetevents"]["fix"]


def test_a_file_system_without_direct_io_fails_the_round_trip(drive):
    if os.geteuid():
        pytest.skip("mounting needs root")
    on_ramfs = ["unshare", "--mount", "sh", "-c", f'mount -t ramfs none {drive} && exec "$@"', "sh"]
    assert doctor(drive, prefix=on_ramfs, expect=1)["direct I/O"]["severity"] == "error"


def test_doctor_and_check_give_the_same_warning_about_a_drive(drive):
    """Whatever this machine's disk is. The rigs have one that always draws a warning."""
    offload = {"stage": 3, "offload_optimizer": {"device": "nvme", "nvme_path": str(drive)}}
    Path("ds.json").write_text(json.dumps({"zero_optimization": offload}))

    def warnings(key, *command):
        findings = cli.run_json(*command)["findings"]
        return [(f["seen"], f["fix"]) for f in findings if f["severity"] == "warning" and f["key"].endswith(key)]

    assert warnings("drive", "doctor", drive) == warnings("nvme_path", "check", "ds.json")


@pytest.mark.parametrize("other", [None, "ninja in the log", "DeepSpeed"])
def test_operators_are_built_apart_from_those_of_jobs_that_would_build_them_again(tmp_path, monkeypatch, other):
    ours = child_environment()["PATH"]
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "shared"))
    (build := Path("shared/async_io")).mkdir(parents=True)
    package = "/elsewhere/deepspeed" if other == "DeepSpeed" else Path(find_spec("deepspeed").origin).parent
    (build / "build.ninja").write_text(f"rule r\n  command = : {package}/a.cpp\nbuild a: r\n")
    subprocess.run([shutil.which("ninja", path=ours)], cwd=build, check=True)
    if other == "ninja in the log":
        (build / ".ninja_log").write_text("# ninja log v5\n")
    assert (child_environment()["TORCH_EXTENSIONS_DIR"] == str(tmp_path / "shared")) == (other is None)
