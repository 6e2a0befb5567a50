"""Parsing JSON, Hjson and YAML with the parsers that their real readers use."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import hjson

from nvmebench.config.placeholders import Masked, mask_placeholders, unmask
from nvmebench.config.spans import Block, hjson_spans, is_strict_json, line_number, skip_trivia
from nvmebench.errors import InputError

MAX_LEVELS = 100
# More than fit into the largest file that is read, so that only YAML's aliases can get there.
MAX_VALUES = 6_000_000
# hjson reads a whole number below this as an integer, even if it is written as 1e8.
_HJSON_INTEGER_LIMIT = 1e10
JSON_SUFFIXES, YAML_SUFFIXES = (".json", ".hjson", ".jsonc", ".json5"), (".yaml", ".yml")
AT_RUN_TIME = (
    'To tune it, add `config = nvmebench.tuned_config(config, "best.json")` where the dict is complete; '
    "to check it, call `nvmebench.check_config(config)` there. `nvmebench profile -- COMMAND` shows it as DeepSpeed "
    "resolves it."
)
Syntax = Literal["hjson", "yaml", "python"]
KeyPath = tuple[str, ...]


class _Pairs(list[tuple[str, Any]]):
    """A mapping as the parser read it, duplicates included."""


@dataclass(frozen=True)
class Origin:
    """Where a text comes from, and what happens to it before it is read."""

    path: Path
    first_line: int = 1
    placeholders: bool = False
    # In a heredoc with an unquoted delimiter.
    shell_expands: bool = False
    # In a heredoc opened with `<<-`.
    strips_tabs: bool = False
    # In a shell's '...'.
    single_quoted: bool = False
    # Whether a script's variables count with the values that it gives them, and not as placeholders.
    fills_variables: bool = False
    # Fills in those variables, in a heredoc of such a script.
    expand: Callable[[str], str] | None = None

    def at(self, line: int | None) -> str:
        return f"{self.path}, line {self.first_line + line - 1}" if line else str(self.path)


@dataclass(frozen=True)
class Document:
    """One mapping, or whatever else the text holds. JSON, with or without comments, is a kind of Hjson."""

    text: str
    origin: Origin
    syntax: Syntax
    data: Any
    find_spans: Callable[[], Block | None]
    # Given an edited text, and where `start` has moved to.
    parse_again: Callable[[str, int], "Document"]
    # Where a Python file has the mapping.
    start: int = 0
    # Whether it is JSON by the standard, once any placeholders are filled in.
    strict_json: bool = False
    is_template: bool = False
    # Where `data` has the values of a script's variables, this has placeholders in their place.
    unfilled: Any = None

    @cached_property
    def root(self) -> Block:
        root = self.find_spans()
        assert root is not None
        return root


def lookup(data: Any, path: KeyPath) -> Any:
    for key in path:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _plain(root: Any, masked: Masked, origin: Origin, *, yaml: bool) -> Any:
    """Dicts and lists that share nothing, however YAML's aliases tied them together."""
    count = 0

    def convert(value: Any, level: int) -> Any:
        nonlocal count
        count += 1
        if not isinstance(value, dict | list):
            return masked.value(value, yaml=yaml) if origin.placeholders and type(value) is str else value
        if level > MAX_LEVELS:
            raise RecursionError
        if count > MAX_VALUES:
            raise InputError(f"{origin.path} expands to millions of values, so it is no config. Check the path.")
        if not isinstance(value, dict | _Pairs):
            return [convert(item, level + 1) for item in value]
        mapping = {}
        for key, item in value.items() if isinstance(value, dict) else value:
            name = key if unmask(key) == key else masked.value(key, yaml=yaml)
            if name in mapping:
                line = _duplicate_line(masked.text, key)
                raise InputError(f"{origin.at(line)}: duplicate key {name!r}. Keep one of the two.")
            mapping[name] = convert(item, level + 1)
        return mapping

    return convert(root, 1)


def _duplicate_line(text: str, key: str) -> int | None:
    try:
        blocks = [hjson_spans(text)]
    except (IndexError, RecursionError):
        return None
    for block in blocks:
        duplicates = [member for member in block.members if member.key == key]
        if len(duplicates) > 1:
            return line_number(text, duplicates[1].start)
        blocks += [member.block for member in block.members if member.block]
    return None


def _number_as_in_hjson(spelling: str) -> float:
    value = float(spelling)
    return int(value) if int(value) == value and abs(value) < _HJSON_INTEGER_LIMIT else value


def _load_json(text: str) -> Any:
    """None unless it is strict JSON. For that, it gives what hjson would, many times sooner."""
    try:
        return json.loads(text, object_pairs_hook=_Pairs, parse_float=_number_as_in_hjson, parse_constant=str)
    except (ValueError, OverflowError):
        return None


def _load_hjson(masked: Masked, origin: Origin) -> Any:
    text, path = masked.parseable, origin.path
    # hjson 3.1 never returns from a block comment that is not closed. This closes it, and is otherwise a comment.
    padded = text + "\n#*/"
    try:
        data = hjson.loads(padded, object_pairs_hook=_Pairs)
    except hjson.HjsonDecodeError as error:
        line = min(error.lineno, max(1, len(text.splitlines())))
        raise InputError(f"{origin.at(line)}: {unmask(error.msg).rstrip(' :.')}. Correct the syntax there.") from None
    except (IndexError, OverflowError, ValueError) as error:
        raise InputError(f"{path} ends early or holds an impossible number ({error}). Correct the syntax.") from None
    if isinstance(data, dict | _Pairs) and "/*" in text and "*/" not in text[text.rfind("/*") + 2 :]:
        root = hjson_spans(padded)
        last = root.end if root.kind == "braces" else root.members[-1].end if root.members else 0
        if "/*" in text[skip_trivia(text, last) :]:
            raise InputError(f"{path} ends inside a /* comment. Close it with */.")
    return data


def _refuse_unknown_keys(masked: Masked, origin: Origin) -> None:
    if masked.stray:
        start, end = masked.stray
        raise InputError(
            f"{origin.at(line_number(masked.text, start))}: `{unmask(masked.text[start:end])}` is not one key's value, "
            "so the config's keys are known only once it is filled in. It is unchanged. Give the file that comes of "
            "it, or pipe that in as `-`: a launch script can run `nvmebench apply` on it just before the job starts."
        )


def _read_yaml(text: str, origin: Origin) -> Document:
    from nvmebench.config.yaml_reader import YamlError, read_yaml  # Most configs are JSON and can skip this import.

    masked = Masked(text)
    if origin.placeholders:
        masked = mask_placeholders(text, yaml=True, shell_expands=origin.shell_expands)
    if origin.strips_tabs:
        masked = replace(masked, text=re.sub(r"(?m)^\t+", lambda tabs: " " * len(tabs[0]), masked.text))
    try:
        loaded, root = read_yaml(masked.text, MAX_LEVELS)
    except YamlError as error:
        _refuse_unknown_keys(masked, origin)
        raise InputError(f"{origin.at(error.line)}: {unmask(str(error))}. Correct the YAML.") from None
    data = _plain(loaded, masked, origin, yaml=True)
    return Document(text, origin, "yaml", data, lambda: root, lambda new, _: parse_fragment(new, origin, "yaml"))


def _read_hjson(text: str, origin: Origin) -> Document:
    masked = Masked(text)
    loaded = None if origin.shell_expands else _load_json(text)
    if loaded is None and origin.placeholders:
        masked = mask_placeholders(text, yaml=False, shell_expands=origin.shell_expands)
        _refuse_unknown_keys(masked, origin)
        loaded = _load_json(masked.parseable)
    data = _plain(_load_hjson(masked, origin) if loaded is None else loaded, masked, origin, yaml=False)
    return Document(
        text,
        origin,
        "hjson",
        data,
        lambda: hjson_spans(masked.text),
        lambda new, _: parse_fragment(new, origin, "hjson"),
        strict_json=loaded is not None,
        is_template=masked.is_template,
    )


def syntax_of(text: str, suffix: str) -> Syntax:
    if suffix in JSON_SUFFIXES or is_strict_json(text):
        return "hjson"
    braces = text.startswith("{", skip_trivia(text, 0))
    bare = re.sub(r"\"(?:[^\"\\]|\\.)*\"|'[^']*'|#.*", "x", text) if braces else ""
    slashes = re.search(r"(?m)(?:^|[,{]|[^:\s][ \t])[ \t]*/[/*]", bare)  # YAML has no such comments.
    return "hjson" if braces and (slashes or suffix not in YAML_SUFFIXES) else "yaml"


def parse_fragment(text: str, origin: Origin, syntax: Syntax) -> Document:
    """JSON, Hjson or YAML that is a whole file or a part of one."""
    if not text.strip():
        raise InputError(f"{origin.path} is empty. Check the path.")
    read = _read_yaml if syntax == "yaml" else _read_hjson
    try:
        document = read(text, origin)
        if not origin.shell_expands or not origin.expand:
            return document
        filled = read(origin.expand(text), origin)
        return replace(document, data=filled.data, strict_json=filled.strict_json, unfilled=document.data)
    except RecursionError:
        raise InputError(
            f"{origin.path} is nested over {MAX_LEVELS} levels deep, so it is no config. Check the path."
        ) from None


def parse_text(text: str, path: Path, syntax: Syntax | None = None, *, placeholders: bool = False) -> Document:
    return parse_fragment(text, Origin(path, placeholders=placeholders), syntax or syntax_of(text, path.suffix.lower()))
