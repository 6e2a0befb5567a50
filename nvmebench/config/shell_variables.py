"""The values that a shell script gives its own variables, where they are the same wherever it uses them."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

# An escaped character, `$NAME`, `${NAME}`, or `${NAME:-default}` and its kin.
_USE = re.compile(
    r"\\.|\$(?:(?P<bare>[A-Za-z_]\w*)|\{(?P<name>\w+)(?:(?P<colon>:?)[-=](?P<default>(?:[^{}]|\{[^{}]*\})*))?\})"
)
# The commands that set variables without an assignment, and what follows them.
_SETS = re.compile(
    r"\b(?:for|select)[ \t]+(\w+)|\b(?:read|getopts|unset|let|mapfile|readarray|printf[ \t]+-v)[ \t]([^\n;|&]*)"
    r"|(?<!\$)\(\(([^\n)]*)"
)
# Slurm, PBS, LSF, MPI and torchrun set these for the job, so their defaults are not what it runs with.
_SET_FOR_THE_JOB = re.compile(r"(SLURM|PBS|LSB|OMPI|PMI|MASTER|LOCAL)_\w+|WORLD_SIZE|RANK")
# A command, a list, an escape or a home directory, or what is literal in single quotes.
_NEEDS_A_SHELL = re.compile(r"[\\`(~]|'[^']*[$\"]")
# A value with one of these is not wholly known, or is more than one value of a config.
_NO_PLAIN_VALUE = re.compile(r"[$`\\{}\[\]'\"\n]")


@dataclass(frozen=True)
class Assignment:
    name: str
    # As the script spells it.
    value: str
    start: int
    end: int
    # False within a branch, a loop, a function or a subshell.
    is_certain: bool


@dataclass
class Expanded:
    text: str = ""
    # The variables in it that the script takes from its caller, each with whether its default was used.
    from_caller: dict[str, bool] = field(default_factory=dict)


class Variables:
    def __init__(self, code: str, assignments: Sequence[Assignment], last_include: int | None) -> None:
        """`code` is the script without its comments. At `last_include`, it runs other code, which may set anything."""
        self._values: dict[str, Expanded] = {}
        self._knows_caller = last_include is None
        self._unknown = {
            name for found in _SETS.finditer(code) for name in re.findall(r"(?<![\w$])\w+", found[found.lastindex or 0])
        }
        by_name = defaultdict(list)
        for each in assignments:
            by_name[each.name].append(each)
            if not each.is_certain:
                self._unknown.add(each.name)
        for use in re.finditer(r"\$\{?(\w+)", code):
            own = by_name.get(use[1])
            if own and use.start() < own[-1].start and not any(one.start <= use.start() < one.end for one in own):
                self._unknown.add(use[1])
        for each in assignments:
            value = self.expand(re.sub("[\"']", "", each.value), takes_arguments=True)
            is_known = not _NEEDS_A_SHELL.search(each.value) and not _NO_PLAIN_VALUE.search(value.text)
            is_last_word = last_include is None or each.start > last_include
            # A value that is not known is still noted, so that no default takes its place.
            self._values[each.name] = value if is_known and is_last_word else Expanded("$")

    def _value_of(self, use: re.Match[str], *, takes_arguments: bool) -> Expanded | None:
        name, default = use["bare"] or use["name"], use["default"]
        if not name or name in self._unknown:
            return None
        value = self._values.get(name)
        if value is None:
            is_callers = self._knows_caller and not _SET_FOR_THE_JOB.fullmatch(name)
            if default is None or not is_callers or (name.isdigit() and not takes_arguments):
                return None
            value = Expanded(os.environ.get(name, ""), from_caller={name: False})
        is_unset = name not in self._values and name not in os.environ
        if default is not None and (is_unset or (use["colon"] and not value.text)):
            inner = self.expand(default, takes_arguments=takes_arguments)
            value = Expanded(inner.text, from_caller=dict.fromkeys(value.from_caller, True) | inner.from_caller)
        return None if _NO_PLAIN_VALUE.search(value.text) else value

    def expand(self, text: str, *, takes_arguments: bool = False) -> Expanded:
        """What is not known stays as it is spelled. `takes_arguments` says that `$1` is the script's, here."""
        result = Expanded()

        def replaced(use: re.Match[str]) -> str:
            value = self._value_of(use, takes_arguments=takes_arguments)
            if value is None:
                return use[0]
            result.from_caller |= value.from_caller
            return value.text

        result.text = _USE.sub(replaced, text)
        return result
