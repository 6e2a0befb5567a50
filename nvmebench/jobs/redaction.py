"""Keeping secrets from the command line and the environment out of what a profile stores."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from itertools import pairwise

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
