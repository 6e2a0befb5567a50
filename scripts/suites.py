"""The test suites that CI runs only when the files that they cover have changed since they last passed.

`suites.py is-current SUITE` exits with 0 if they have not. `suites.py test SUITE [ARGUMENT...]` runs the suite's tests
with pytest, and writes the files' digest into .ci/passed/ if every test passed and none was skipped.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

PROJECT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Suite:
    """It covers the files that match `patterns`, and every test file that uses its marker."""

    marker: str
    patterns: tuple[str, ...]


SUITES = {
    # The code that these tests run inside DeepSpeed's processes, and what tells its releases apart.
    "oldest": Suite(
        "any_deepspeed",
        (
            "constraints.txt",
            "nvmebench/runtime/**/*.py",
            "nvmebench/drive/child/*.py",
            "nvmebench/jobs/child/*.py",
            "nvmebench/host/toolchain.py",
            "nvmebench/aio_setting.py",
            "nvmebench/drive/workers/child/cuda.py",
            "nvmebench/drive/workers/child/operator.py",
            "nvmebench/zero/aio.py",
        ),
    ),
    # The code that reads what Linux's drivers say about a drive.
    "qemu": Suite(
        "qemu",
        (
            "nvmebench/host/activity.py",
            "nvmebench/host/checks.py",
            "nvmebench/host/drives.py",
            "nvmebench/host/health.py",
            "nvmebench/host/sysfs.py",
            "tests/support/guest*.py",
            "tests/support/rig.py",
        ),
    ),
    # The code that joins Slurm's tasks into one run, and the page whose scripts the tests submit.
    "slurm": Suite(
        "slurm",
        (
            "docs/clusters.md",
            "nvmebench/commands/recheck/command.py",
            "nvmebench/runtime/environment.py",
            "nvmebench/drive/workers/child/group.py",
            "nvmebench/drive/workers/context.py",
            "nvmebench/host/launchers.py",
            "tests/support/rig.py",
            "tests/support/slurm.py",
        ),
    ),
}


def covered_files(suite: Suite) -> list[Path]:
    marked = (file for file in PROJECT.glob("tests/**/test_*.py") if f"pytest.mark.{suite.marker}" in file.read_text())
    return sorted({*marked, *(file for pattern in suite.patterns for file in PROJECT.glob(pattern))})


def digest(suite: Suite) -> str:
    total = hashlib.sha256()
    for file in covered_files(suite):
        total.update(f"{file.relative_to(PROJECT)}\0".encode() + hashlib.sha256(file.read_bytes()).digest())
    return total.hexdigest()


def record_of(name: str) -> Path:
    return PROJECT / ".ci/passed" / name


def is_current(name: str) -> bool:
    return record_of(name).exists() and record_of(name).read_text().strip() == digest(SUITES[name])


def test(name: str, *arguments: str) -> int:
    suite = SUITES[name]
    tested = digest(suite)  # Taken first, because the files may be edited while the tests run.
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "tests.xml")
        command = [sys.executable, "-m", "pytest", "-m", f"{suite.marker} and not slow_rig", f"--junit-xml={report}"]
        # Options from the environment could leave tests out.
        env = {**os.environ, "PYTEST_ADDOPTS": ""}
        if status := subprocess.run([*command, *arguments], cwd=PROJECT, env=env).returncode:
            return status
        skipped = ElementTree.parse(report).findall(".//skipped[@type='pytest.skip']")
    record = record_of(name)
    if skipped:
        print(f"Some tests were skipped, so {record.relative_to(PROJECT)} stays as it is.")
    elif not is_current(name):
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(f"{tested}\n")
        print(f"Commit {record.relative_to(PROJECT)}, so that CI need not run these tests again.")
    return 0


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["is-current", name] if name in SUITES:
            sys.exit(not is_current(name))
        case ["test", name, *arguments] if name in SUITES:
            sys.exit(test(name, *arguments))
        case _:
            sys.exit(f"{__doc__}\nThe suites are {', '.join(SUITES)}.")
