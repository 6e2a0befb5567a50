"""What a launch line shows before it runs, and the form of it that a run may store without leaking a secret."""

import hashlib
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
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


HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"token(?!s|iz)|secret|pass(word|wd|phrase|$)|credential|auth|api.?key|(^|[-_.])(key|pin)$", re.I
)
_FLAG = re.compile(r"--[A-Za-z][\w.-]*|-[A-Za-z]")
_HARMLESS = re.compile(r"-?\d{1,7}(\.\d{1,7})?(e-?\d\d?)?|true|false|no|auto|[bf][fp]16|launch|fit|train|run|--", re.I)
# Within any text: a URL's user and password, a URL's query, and the usual prefixes of access tokens.
_WITHIN_TEXT = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=\?)\w+=\S+|\b(hf_|sk-|gh[pous]_|glpat-|AKIA)[A-Za-z0-9-]{16,}\S*")
_ASSIGNMENT = re.compile(r"""([\w.-]+)[= ]+["']?(?=([^\s"']+))""")
# A shorter value, such as the 1 of USE_TOKEN=1, would be found everywhere.
_MIN_SECRET_CHARACTERS = 6


class Redaction:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._command = command
        flags = ((name, value) for name, value in pairwise(command) if name[:1] == "-" and value[:2] != "--")
        named = [*environment.items(), *flags, *(pair for word in command for pair in _ASSIGNMENT.findall(word))]
        secrets = {value for name, value in named if _SECRET_NAME.search(name) and not os.path.exists(value)}
        self._secrets = sorted((one for one in secrets if len(one) >= _MIN_SECRET_CHARACTERS), key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        return _WITHIN_TEXT.sub(HIDDEN, text)

    def _value(self, value: str, name: str) -> str:
        is_harmless = name == "-m" or _HARMLESS.fullmatch(value) or os.path.exists(value) or shutil.which(value)
        return self.text(value) if is_harmless and not _SECRET_NAME.search(name) else HIDDEN

    def command(self) -> tuple[str, ...]:
        """Any word may be a secret, so only flags, small numbers, programs and existing paths are kept."""
        words = []
        for before, word in pairwise(["", *self._command]):
            name, equals, value = word.partition("=")
            if _FLAG.fullmatch(word):
                words.append(self.text(word))
            elif equals and _FLAG.fullmatch(name):
                words.append(f"{name}={self._value(value, name)}")
            else:
                words.append(self._value(word, before if _FLAG.fullmatch(before) else ""))
        return tuple(words)
