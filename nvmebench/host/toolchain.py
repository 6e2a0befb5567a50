"""What DeepSpeed needs to compile its operators, checked one piece at a time."""

import contextlib
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import psutil
from packaging.version import Version

from nvmebench.findings import Finding, Severity
from nvmebench.host.drives import describe_drive
from nvmebench.shell import command_line, with_variables

OLDEST_DEEPSPEED = Version("0.16.3")
RENAMED_THREAD_COUNT = Version("0.16.4")
# Those that nvmebench's own workers and jobs load.
_OPERATORS = ("async_io", "pin_memory", "cpu_adam", "fused_adam", "gds", "deepspeed_shm_comm")
_LONGEST_COMPILE_SECONDS = 900
_INSTALLERS = {
    "debian": ("apt-get install", {"compiler": "g++", "libaio": "libaio-dev", "python": "python3-dev"}),
    "fedora": ("dnf install", {"compiler": "gcc-c++", "libaio": "libaio-devel", "python": "python3-devel"}),
    "suse": ("zypper install", {"compiler": "gcc-c++", "libaio": "libaio-devel", "python": "python3-devel"}),
    "arch": ("pacman -S", {"compiler": "gcc", "libaio": "libaio", "python": "python"}),
}
_WITHOUT_ROOT = {
    "compiler": "`conda install -c conda-forge cxx-compiler`",
    "libaio": "`conda install -c conda-forge libaio`, or `make setup` in nvmebench's checkout",
    "python": "a Python from conda or pyenv",
}
_OLD_LIBAIO = (
    "The libaio that the compiler finds is too old. DeepSpeed needs io_pgetevents, which takes libaio 0.3.112 or "
    "newer, and some distributions, such as RHEL 9, have only an older one."
)
_NEWER_LIBAIO = (
    "Get a newer one with `conda install -c conda-forge libaio`, or build it from its source. With that in PREFIX, "
    "export CFLAGS=-IPREFIX/include, LDFLAGS=-LPREFIX/lib and LD_LIBRARY_PATH=PREFIX/lib, for your jobs too."
)
# (first release with the fault, first without, what happens)
_KNOWN_FAULTS = (
    ("0", "0.20", "reports failed and short writes as success"),
    ("0.17.1", "0.19.3", "leaks a file descriptor with every transfer"),
    ("0", "0.18.4", "can deadlock with a recent torch while it waits for a transfer"),
    ("0", "0.16.4", "reads the parallelism from thread_count"),
)


def _user_cache(env: Mapping[str, str]) -> Path:
    return Path(env.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


def _operator_folders(env: Mapping[str, str]) -> list[Path]:
    """Those in which torch may build for this Python. The default's name also has torch's CUDA version."""
    default = _user_cache(env) / "torch_extensions"
    named = env.get("TORCH_EXTENSIONS_DIR")
    return [Path(named)] if named else sorted(default.glob(f"py{sys.version_info.major}{sys.version_info.minor}_*"))


@cache
def _ninja_log_format(ninja: str | None) -> int | None:
    """A ninja builds everything again where the log has another format than its own."""
    with contextlib.suppress(OSError):
        printed = subprocess.run([ninja or "", "--version"], capture_output=True, check=False).stdout
        if release := re.match(rb"1\.(\d+)", printed):
            return min(7, max(5, int(release[1]) - 6))
    return None


def _has_other_builder(env: Mapping[str, str]) -> bool:
    """Whether the user's jobs have built in torch's cache with another ninja, or from another copy of DeepSpeed."""
    spec = find_spec("deepspeed")
    for operator in (folder / name for folder in _operator_folders(env) for name in _OPERATORS):
        with contextlib.suppress(OSError):
            if spec and spec.origin and os.path.isfile(operator / "build.ninja"):
                sources = os.fsencode(os.path.dirname(spec.origin)).replace(b" ", b"$ ")
                log = re.match(rb"# ninja log v(\d+)", (operator / ".ninja_log").read_bytes())
                is_other_format = log and min(7, int(log[1])) != _ninja_log_format(
                    shutil.which("ninja", path=env["PATH"])
                )
                if is_other_format or sources not in (operator / "build.ninja").read_bytes():
                    return True
    return False


def child_environment(extra: Mapping[str, str | None] | None = None) -> dict[str, str]:
    """Lets DeepSpeed find this environment's ninja, headers and libaio, even if it is not activated.

    Where we and the user's jobs would compile the operators again in turn, our children get a cache of their own.
    """
    env = dict(os.environ)

    def add(name: str, *paths: object) -> None:
        present = [os.path.abspath(path) for path in env.get(name, "").split(os.pathsep) if path]
        env[name] = os.pathsep.join(dict.fromkeys([*present, *map(str, paths)]))

    env["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), env.get("PATH", os.defpath)])
    add("PATH", sysconfig.get_path("scripts", "posix_user"))
    add("PYTHONPATH", Path(__file__).parents[2])  # Children start in a scratch folder.
    prefix = Path(sys.prefix)
    python_headers = prefix / "include" / f"python{sysconfig.get_python_version()}"
    if sys.prefix != sys.base_prefix and (python_headers / "Python.h").exists():
        add("CPATH", python_headers, prefix / "include")
    if prefix != Path("/usr") and (prefix / "include/libaio.h").exists():
        add("CPATH", prefix / "include")
        add("LIBRARY_PATH", prefix / "lib")
        add("LD_LIBRARY_PATH", prefix / "lib")
    if _has_other_builder(env):
        name = hashlib.sha256(os.fsencode(str(getattr(find_spec("deepspeed"), "origin", "")))).hexdigest()[:8]
        env["TORCH_EXTENSIONS_DIR"] = str(_user_cache(env) / "nvmebench" / f"operators-{name}")
    return with_variables(env, extra or {})


def installed_version(package: str) -> Version | None:
    try:
        return Version(metadata.version(package))
    except metadata.PackageNotFoundError:
        return None


def install_fix(what: str) -> str:
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        release = {}
    families = f"{release.get('ID', '')} {release.get('ID_LIKE', '')}".replace("rhel", "fedora")
    command, packages = next((v for family, v in _INSTALLERS.items() if family in families), _INSTALLERS["debian"])
    return f"Run `sudo {command} {packages[what]}`; without root, use {_WITHOUT_ROOT[what]}."


def _compiles(compiler: str, source: str, *flags: str) -> bool:
    env = child_environment()
    extra = shlex.split(f"{env.get('CFLAGS', '')} {env.get('LDFLAGS', '')}")
    command = [compiler, "-x", "c", "-", "-o", os.devnull, *extra, *flags]
    return subprocess.run(command, input=source.encode(), capture_output=True, env=env, check=False).returncode == 0


def _build_findings() -> list[Finding]:
    path = child_environment()["PATH"]
    compiler, ninja = shutil.which(os.environ.get("CXX", "c++"), path=path), shutil.which("ninja", path=path)

    def outcome(key: str, found: object, good: object, bad: str, fix: str) -> Finding:
        code = key.lower().replace(" ", "-").replace("_", "-")
        return Finding("ok", key, str(good), code=code) if found else Finding("error", key, bad, fix, code=code)

    findings = [
        outcome("compiler", compiler, compiler, "No C++ compiler was found.", install_fix("compiler")),
        outcome("ninja", ninja, ninja, "ninja was not found.", f"Run `{sys.executable} -m pip install ninja`."),
    ]
    if not compiler:
        return findings
    main = "int main(void) { return 0; }"
    include = f"-I{sysconfig.get_path('include')}"
    probes = (
        ("Python headers", "#include <patchlevel.h>", ("-E", include), "Python.h", "python"),
        ("libaio header", "#include <libaio.h>\nio_context_t context;", ("-fsyntax-only",), "libaio.h", "libaio"),
        ("libaio library", main, ("-laio",), "libaio.so", "libaio"),
    )
    for key, source, flags, name, package in probes:
        found = _compiles(compiler, source, *flags)
        findings.append(outcome(key, found, f"{name} was found.", f"{name} was not found.", install_fix(package)))
    if findings[-1].severity == "ok":
        found = _compiles(compiler, "int io_pgetevents(); int main(void) { return io_pgetevents(); }", "-laio")
        findings.append(outcome("io_pgetevents", found, "libaio has io_pgetevents.", _OLD_LIBAIO, _NEWER_LIBAIO))
    return findings


def _is_open(lock: Path) -> bool:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if any(file.path == str(lock) for file in process.open_files()):
                return True
    return False


def _is_stale(lock: Path) -> bool:
    with contextlib.suppress(OSError):
        made = lock.stat().st_mtime
        # On a shared home directory, another node may be the one compiling.
        elsewhere = describe_drive(lock).is_network and time.time() - made < _LONGEST_COMPILE_SECONDS
        return not elsewhere and not _is_open(lock) and lock.stat().st_mtime == made
    return False


def _lock_finding(needed: Sequence[str]) -> Finding:
    """torch waits for ever on the lock file that a killed build leaves behind.

    That is an error for the operators that are `needed`. Only a job tells which of the others it loads.
    """
    folders = {folder.resolve() for env in (os.environ, child_environment()) for folder in _operator_folders(env)}
    locks = sorted(filter(_is_stale, (lock for folder in folders for lock in folder.glob("*/lock"))))
    if not locks:
        return Finding("ok", "build lock", "No stale build lock.", code="build-lock")
    operators = sorted({lock.parent.name for lock in locks})
    severity: Severity = "error" if set(operators) & set(needed) else "warning"
    seen = (
        f"An interrupted build left {' and '.join(map(str, locks))} behind, and a job that builds "
        f"{' or '.join(operators)} would wait on it for ever."
    )
    return Finding(severity, "build lock", seen, f"Run `{command_line('rm', *locks)}`.", code="build-lock")


def _deepspeed_finding() -> Finding:
    version = installed_version("deepspeed")
    fix = f"Run `{sys.executable} -m pip install --upgrade deepspeed`."
    if version is None or version < OLDEST_DEEPSPEED:
        seen = f"DeepSpeed {OLDEST_DEEPSPEED} or newer is needed; this environment has {version or 'none'}."
        return Finding("error", "DeepSpeed", seen, fix, code="deepspeed-version")
    faults = [text for first, fixed, text in _KNOWN_FAULTS if Version(first) <= version < Version(fixed)]
    if faults:
        return Finding(
            "warning", "DeepSpeed", f"DeepSpeed {version} {' and '.join(faults)}.", fix, code="deepspeed-faults"
        )
    return Finding("ok", "DeepSpeed", f"DeepSpeed {version} has no known I/O faults.", code="deepspeed-faults")


def _is_prebuilt() -> bool:
    with contextlib.suppress(metadata.PackageNotFoundError):
        folder = Path(str(metadata.distribution("deepspeed").locate_file("deepspeed/ops/aio")))
        return any(folder.glob("async_io_op*.so"))
    return False


def toolchain_findings() -> list[Finding]:
    if _is_prebuilt():
        return [
            _deepspeed_finding(),
            Finding("ok", "compiler", "DeepSpeed's operator is prebuilt; none is needed.", code="compiler"),
            _lock_finding(needed=()),
        ]
    return [_deepspeed_finding(), *_build_findings(), _lock_finding(needed=_OPERATORS)]


_COMPILERS = {"cc1plus", "clang++", "nvcc"}
COMPILING = "DeepSpeed is compiling its operator: a few minutes, once for each environment, outside all budgets."


def is_compiling(processes: Sequence[psutil.Process]) -> bool:
    with contextlib.suppress(psutil.Error):
        return any(process.name() in _COMPILERS for process in processes)
    return False
