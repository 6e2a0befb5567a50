"""A front for the C++ compiler that keeps object files, so that a new checkout need not compile the operators again.

Usage: caching_compiler.py CACHE SCRATCH COMPILER ARGUMENT...

An object file is reused only for the same compiler, processor, flags and preprocessed source. Only the place of the
Python environment may differ. ccache would do the same, but torch puts it into every build's commands once it is
installed, and that makes all other environments on the machine compile again.
"""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

# Only this operator has enough sources that include torch to repay precompiling torch's headers.
_PRECOMPILES = "-DTORCH_EXTENSION_NAME=async_io"


def output_of(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def cache_key(compiler, flags, preprocessed):
    processor = set(re.findall(rb"(?m)^(?:model name|flags|Features|CPU part)\b.*", Path("/proc/cpuinfo").read_bytes()))
    parts = [output_of(compiler, "--version"), *sorted(processor), *map(os.fsencode, flags), preprocessed]
    environment = os.fsencode(sysconfig.get_path("purelib"))
    return hashlib.sha256(b"\0".join(parts).replace(environment, b"")).hexdigest()


def precompiled_torch(scratch, compiler, flags):
    """The flags that use torch's precompiled headers. The first caller makes them, and the others wait."""
    header = scratch / "torch.h"
    with (scratch / "torch.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not header.exists():
            header.write_text("#include <torch/extension.h>\n")
            output_of(compiler, *flags, "-c", "-x", "c++-header", header, "-o", f"{header}.gch")
    return ["-include", header]


def main(cache, scratch, compiler, *arguments):
    match arguments:
        case ["-MMD", "-MF", dependencies, *flags, "-c", source, "-o", target]:  # As torch's build files compile.
            preprocessed = output_of(compiler, "-MMD", "-MF", dependencies, "-MT", target, *flags, "-E", source)
        case _:
            os.execv(compiler, [compiler, *arguments])
    kept = Path(cache, f"{cache_key(compiler, flags, preprocessed)}.o")
    if kept.exists():
        kept.touch()
        shutil.copyfile(kept, target)
        return
    if _PRECOMPILES in flags and b"/torch/extension.h" in preprocessed:
        flags += precompiled_torch(Path(scratch), compiler, flags)
    output_of(compiler, *flags, "-c", source, "-o", target)
    os.replace(shutil.copyfile(target, kept.with_suffix(f".{os.getpid()}")), kept)


if __name__ == "__main__":
    main(*sys.argv[1:])
