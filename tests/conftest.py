import compileall
import itertools
import os
import shutil
import subprocess
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from nvmebench.host.gpu import visible_gpus
from tests.support import cli
from tests.support.rig import PROJECT

pytest_plugins = ["tests.support.side_by_side"]

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("fuzz", settings.get_profile("quick"), derandomize=False, max_examples=5000)
settings.load_profile("quick")
_HAS_GPU = bool(visible_gpus())


def pytest_addoption(parser):
    parser.addoption("--without-gpu", action="store_true", help="run the tests marked gpu on the CPU and the stand-in")
    parser.addoption("--record-launches", action="store_true", help="launch what tests/fixtures/launches lacks")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        # Where PYTHONDONTWRITEBYTECODE is set, every command that a test starts would compile nvmebench again.
        compileall.compile_dir(PROJECT / "nvmebench", quiet=2)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "_operator" in item.fixturenames:
            item.add_marker("slow")
        if item.get_closest_marker("gpu") and not (_HAS_GPU or config.getoption("--without-gpu")):
            item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(autouse=True)
def _own_directory_and_device(request, tmp_path, monkeypatch):
    """Each test works in its own directory, and on the CPU unless it is marked `gpu`."""
    monkeypatch.chdir(tmp_path)
    if request.node.get_closest_marker("gpu") is None or request.config.getoption("--without-gpu"):
        for name, value in cli.ON_CPU.items():
            monkeypatch.setenv(name, value)
    yield
    while cli.STARTED:
        process = cli.STARTED.pop()
        process.kill()
        process.wait()


@pytest.fixture(scope="session", autouse=True)
def _quick_start(request, tmp_path_factory):
    """Makes the processes that tests start cheaper. A test that replaces PYTHONPATH gets them as users do.

    DeepSpeed asks py-cpuinfo when it loads an operator and for each CPU optimizer, and that sleeps for a second each
    time. So it is asked once, and a module of the same name repeats its answer.
    """
    folder = tmp_path_factory.mktemp("quick-start")
    shutil.copy(PROJECT / "tests/support/quick_start/sitecustomize.py", folder)
    if any(item.get_closest_marker("slow") for item in request.session.items):
        from cpuinfo import get_cpu_info

        (folder / "cpuinfo.py").write_text(f"def get_cpu_info():\n    return {get_cpu_info()!r}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def _operator():
    """Compile once, before any test that waits for a worker with a deadline."""
    cli.run("doctor", env={} if "GPU_RUNS" in os.environ else cli.ON_CPU)


@pytest.fixture
def drive(tmp_path, _operator):
    (tmp_path / "drive").mkdir()
    return tmp_path / "drive"


@pytest.fixture
def mount(tmp_path, _operator):
    """Makes a tmpfs, or with `sector_bytes` ext4 on a loop device, and undoes it."""
    numbers = itertools.count()

    def call(*command):
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if done.returncode:
            pytest.skip(f"cannot make a test file system: {done.stderr}")
        return done.stdout.strip()

    def make(size, sector_bytes=None):
        if os.geteuid():
            pytest.skip("mounting needs root")
        point = tmp_path / f"mount{next(numbers)}"
        point.mkdir()
        source = ["-t", "tmpfs", "-o", f"size={size}", "tmpfs"]
        if sector_bytes:
            image = point.with_suffix(".img")
            call("truncate", "--size", size, image)
            source = [call("losetup", "--find", "--show", "--sector-size", sector_bytes, image)]
            undo.callback(image.unlink)
            undo.callback(subprocess.run, ["losetup", "--detach", *source], check=True)
            call("mkfs.ext4", "-q", "-b", 4096, "-m", 0, "-E", "lazy_itable_init=0,lazy_journal_init=0", *source)
        call("mount", *source, point)
        undo.callback(subprocess.run, ["umount", "--lazy", point], check=True)
        return point

    with ExitStack() as undo:
        yield make
