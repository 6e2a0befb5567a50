"""What the rigs share: saying that one cannot run here, calling system programs, and the cache."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

PROJECT = Path(__file__).resolve().parents[2]
CACHE = PROJECT / ".rigs"
# No setup step takes this long on a working machine; one that does must not hold up the tests.
SETUP_SECONDS = 120
# Administrators' programs are not on an ordinary PATH.
SYSTEM_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
# Command words for a program that must not outlive the tests, even if they are killed.
ENDS_WITH_PARENT = ["setpriv", "--pdeathsig", "KILL"]


class RigUnavailable(Exception):
    """This machine cannot set up a rig, for the reason given. Tests skip on it."""


def require_root(purpose):
    if os.geteuid():
        raise RigUnavailable(f"{purpose} needs root")


def require_programs(packages):
    """`packages` maps each program to the Debian package that has it."""
    missing = {program: package for program, package in packages.items() if not shutil.which(program, path=SYSTEM_PATH)}
    if missing:
        raise RigUnavailable(f"{', '.join(missing)} not found: install {' '.join(dict.fromkeys(missing.values()))}")


def call(*command, timeout=SETUP_SECONDS, env=None, **options):
    """The output of one setup step."""
    words = list(map(str, command))
    env = {**os.environ, "PATH": SYSTEM_PATH, **(env or {})}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    try:
        with subprocess.Popen(words, text=True, env=env, start_new_session=True, **pipes, **options) as process:
            try:
                stdout, stderr = process.communicate(timeout=timeout)
            except BaseException:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # With its children, such as a compiler.
                raise
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RigUnavailable(f"{words[0]} failed: {error}") from error
    if process.returncode:
        raise RigUnavailable(f"`{' '.join(words)}` failed: {(stderr or stdout).strip()[-2000:]}")
    return stdout.strip()


def undo_with(*command):
    """One cleanup step. Its failure is an error, never a skip, because something is left behind."""
    env = {**os.environ, "PATH": SYSTEM_PATH}
    subprocess.run(list(map(str, command)), check=True, timeout=SETUP_SECONDS, env=env)


def cached(name, build):
    """The cache's folder `name`, which `build(folder)` fills the first time. A build that fails leaves nothing."""
    folder = CACHE / name
    if not folder.exists():
        CACHE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE, prefix="partial-") as scratch:
            partial = Path(scratch, name)
            partial.mkdir()
            build(partial)
            if not folder.exists():  # Another run may have built it meanwhile.
                partial.rename(folder)
    return folder


def or_skip(set_up, *arguments):
    try:
        return set_up(*arguments)
    except RigUnavailable as reason:
        pytest.skip(str(reason))
