"""Telling the programs that the Python guard reaches, and those that only read or compile, from all others."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Sequence

_INTERPRETER = re.compile(r"python[\d.]*t?")
# Under pyenv and the like, these are shell scripts that start the Python program of the same name.
_LAUNCHERS = ("deepspeed", "torchrun", "accelerate", "nvmebench")
# With these, Python does not load the guard.
_ISOLATING_FLAG = re.compile(r"-[bBdOqsuvP]*[EIS]\w*")
_WRAPPERS = ("env", "taskset", "numactl", "nice", "nohup", "setsid", "stdbuf", "time", "timeout")
_SHELLS = ("sh", "bash", "dash")
# torch, DeepSpeed and their dependencies run these to look at the machine, and to compile into their caches.
_HARMLESS = re.compile(
    r"([\w-]+-)?(cc|c\+\+|gcc|g\+\+|clang(\+\+)?|nvcc|hipcc|ld|objdump)(-\d+)?|ninja|ptxas|cuobjdump|nvdisasm|"
    r"pkg-config|dpkg|rpm|pacman|ldconfig|which|uname|hostname|lscpu|nproc|getconf|sysctl|file|df|cat|grep|head|"
    r"dmesg|sestatus|cpufreq-info|lsprop|tail|wc|echo|true|sleep|nvidia-smi|rocminfo|rocm-smi|torch_shm_manager"
)
_READING_GIT = ("rev-parse", "describe", "log", "show", "diff", "status", "version", "--version")
_HARMLESS_REDIRECTION = re.compile(r"[\d&]?>>? *(/dev/null|&\d)")


def _is_python_script(path: str) -> bool:
    """pip starts a script with a line for the shell if the interpreter's path is long."""
    try:
        with open(path, "rb") as stream:
            return bool(re.match(rb"#!(/bin/sh\n'''exec')?[^\n]*python", stream.read(1024)))
    except OSError:
        return False


def _in_shell(script: str) -> str | None:
    script = _HARMLESS_REDIRECTION.sub("", script)
    if re.search(r"[>`$(){}]|PYTHONPATH|\b(if|for|while|until|case|eval|exec|source)\b", script):
        return "sh"
    try:
        commands = [shlex.split(command) for command in re.split(r"[;&|\n]", script)]
    except ValueError:
        return "sh"
    return next(filter(None, (unguarded_program(["env", *words]) for words in commands)), None)


def unguarded_program(words: Sequence[str]) -> str | None:
    """The name of a program that this command runs, and whose writes the Python guard could not divert."""
    path, name, rest = shutil.which(words[0]), os.path.basename(words[0]), words[1:]
    if _INTERPRETER.fullmatch(name):
        flags = rest[: next((index for index, word in enumerate(rest) if word in ("-c", "-m") or word[:1] != "-"), 0)]
        return next((f"{name} {flag}" for flag in flags if _ISOLATING_FLAG.fullmatch(flag)), None)
    if path is None or name in _LAUNCHERS or _HARMLESS.fullmatch(name) or _is_python_script(path):
        return None
    if name in _WRAPPERS:
        start = next((index for index, word in enumerate(rest) if shutil.which(word)), len(rest))
        if name == "env" and any(word == "-i" or "PYTHONPATH" in word for word in rest[:start]):
            return name
        return unguarded_program(rest[start:]) if rest[start:] else None
    if name in _SHELLS and len(rest) == 2 and rest[0] == "-c":
        return _in_shell(rest[1])
    return None if name == "git" and any(word in _READING_GIT for word in rest[:3]) else name
