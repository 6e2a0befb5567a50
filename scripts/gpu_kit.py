"""`pack` gathers what a GPU node may lack. `test DIR` runs the GPU tests there, with its own torch and no network."""

import os
import shutil
import subprocess
import sys
import sysconfig
import time
from importlib import metadata
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
KIT, RUNS = PROJECT / "gpu-kit", PROJECT / "gpu-runs"
FOR_TESTS = ("pytest", "pytest-xdist", "hypothesis")
OPERATORS = ("AsyncIOBuilder", "PinMemoryBuilder", "CPUAdamBuilder", "FusedAdamBuilder", "GDSBuilder", "UtilsBuilder")


def pip(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "pip", *map(str, words), "--quiet", "--no-deps"], check=True)


def needed() -> dict[str, str]:
    """The requirements by name, at the versions that are installed here, without torch and what only it needs."""
    from packaging.requirements import Requirement

    found, waiting = {}, ["nvmebench", *FOR_TESTS]
    while waiting:
        package = metadata.distribution(waiting.pop())
        if package.name not in (*found, "torch"):
            found[package.name] = package.version
            required = map(Requirement, package.requires or ())
            waiting += [one.name for one in required if not one.marker or one.marker.evaluate({"extra": ""})]
    return {name: f"{name}=={version}" for name, version in found.items() if name != "nvmebench"}


def pack(python_version: str = sysconfig.get_python_version()) -> None:
    """DeepSpeed is published only as source, from which comes one wheel for every version of Python."""
    shutil.rmtree(KIT, ignore_errors=True)
    os.environ["DS_ACCELERATOR"] = "cpu"
    packages, wheels = needed(), KIT / "wheels"
    pip("wheel", "--no-build-isolation", "--wheel-dir", wheels, packages.pop("deepspeed"))
    pip("download", "--only-binary=:all:", "--python-version", python_version, "--dest", wheels, *packages.values())
    (KIT / "libaio").mkdir()
    for prefix in (Path("/usr"), Path(sys.prefix)):
        for pattern in ("include/libaio.h", "lib/libaio.so*", "lib/*/libaio.so*", "lib64/libaio.so*"):
            for file in prefix.glob(pattern):
                shutil.copy(file, KIT / "libaio")
    print(f"Copy this checkout, with {KIT.name}/, to a node with Python {python_version}.")


def environment() -> dict[str, str]:
    """The kit's packages fit each other, so they go before the node's. Nothing is installed outside the kit."""
    site, wheels = KIT / "site", list(KIT.glob("wheels/*.whl"))
    if wheels and not site.exists():
        pip("install", "--no-index", "--no-compile", "--target", site, *wheels)
    added = {"PYTHONPATH": [PROJECT, site], "PATH": [Path(sys.executable).parent, site / "bin"]}
    added |= {name: [KIT / "libaio"] for name in ("CPATH", "LIBRARY_PATH", "LD_LIBRARY_PATH")}
    joined = {name: [*map(str, paths), *filter(None, [os.environ.get(name)])] for name, paths in added.items()}
    return {**os.environ, **{name: os.pathsep.join(paths) for name, paths in joined.items()}}


def test(directory: str, *arguments: str) -> int:
    began, runs, env = time.monotonic(), RUNS / time.strftime("%Y%m%d-%H%M%S"), environment()
    look = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    has_gpu = subprocess.run(look, env=env).returncode == 0
    if not has_gpu and "--without-gpu" not in arguments:
        sys.exit(f"{sys.executable} has no torch that sees a GPU. Give PYTHON=..., or ARGS=--without-gpu.")
    runs.mkdir(parents=True)
    Path(directory).mkdir(exist_ok=True)
    # Side by side. One that cannot be built here fails or skips only the test that needs it.
    with (runs / "operators.log").open("w") as log:
        lines = (f"from deepspeed.ops.op_builder import {name}; {name}().load()" for name in OPERATORS)
        for build in [subprocess.Popen([sys.executable, "-c", one], env=env, stdout=log, stderr=log) for one in lines]:
            build.wait()
    scratch = Path(directory, f"nvmebench-tests-{runs.name}").absolute()
    words = ["-m", "pytest", "tests/gpu", "tests/runtime", "-m", "gpu", "--durations=0"]
    words += [f"--basetemp={scratch}", f"--junit-xml={runs}/tests.xml"]
    try:
        done = subprocess.run([sys.executable, *words, *arguments], cwd=PROJECT, env={**env, "GPU_RUNS": str(runs)})
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    print(f"The runs are in {runs}. All this took {time.monotonic() - began:.0f} s.")
    return done.returncode


if __name__ == "__main__":
    sys.exit({"pack": pack, "test": test}[sys.argv[1]](*sys.argv[2:]))
