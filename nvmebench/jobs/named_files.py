"""What a launch line shows before it runs: its config, the drives that this swaps to, and a fingerprint of the job."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nvmebench.config.launchers.locate import open_config
from nvmebench.errors import InputError
from nvmebench.zero.job import Job, is_unresolved
from nvmebench.zero.paths import misread_path, nearest_folder

LAUNCH_LINE = "launch line"
# In the order in which they are likely to hold the config.
_SUFFIXES = (".json", ".hjson", ".yaml", ".yml", ".sh", ".py")
# Larger files with these suffixes are data.
_MAX_HASHED_BYTES = 2**20
# A launch line may hold a weak password, so a guess at it is made slow.
_HASH_ROUNDS = 100_000


def _named_files(command: Sequence[str]) -> list[str]:
    words = [word.rpartition("=")[2] for word in command]
    return [word for suffix in _SUFFIXES for word in words if word.endswith(suffix) and os.path.isfile(word)]


def config_file(command: Sequence[str]) -> str | None:
    """The file in the launch line that holds a config or leads to one."""
    for word in _named_files(command):
        with suppress(InputError):
            if "zero_optimization" in open_config(Path(word)).data:
                return word
    return None


def swap_directories(config: str | None) -> list[Path]:
    """Those that exist, and under which that file's config would swap."""
    job = Job(open_config(Path(config)).data if config else {}, None)
    paths = filter(None, map(job.nvme_path, job.swapping))
    return [nearest_folder(path) for path in paths if not is_unresolved(path) and not misread_path(path)]


def fingerprint(command: Sequence[str], files: Sequence[object], salt: int) -> dict[str, str]:
    """A hash of the launch line, and one of each script or config that it or `files` names."""
    contents = {LAUNCH_LINE: b"\0".join(map(os.fsencode, command))} if command else {}
    for name in (*_named_files(command), *map(str, filter(None, files))):
        with suppress(OSError):
            if os.path.isfile(name) and os.path.getsize(name) <= _MAX_HASHED_BYTES:
                contents[os.path.relpath(name)] = Path(name).read_bytes()
    return {
        name: hashlib.pbkdf2_hmac("sha256", content, str(salt).encode(), _HASH_ROUNDS).hex()[:16]
        for name, content in contents.items()
    }
