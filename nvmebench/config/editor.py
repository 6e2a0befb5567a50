"""Changing keys in a config: in a dict, or in its text.

A text is spliced in its author's style, and then parsed again to prove that nothing else changed.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, MutableSequence, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from nvmebench.config.document import AT_RUN_TIME, Document, KeyPath, Origin, Syntax, lookup
from nvmebench.config.placeholders import AssignedLater
from nvmebench.config.spans import Block, Kind, Member, comments_within, skip_trivia
from nvmebench.errors import InputError

# A file's style shows in its first mappings, and in their first and last keys.
_SAMPLE = 30
_REST_OF_LINE = re.compile(r"(?:[ \t]|/\*.*?\*/)*(?:(?:#|//)[^\r\n]*)?(?=[\r\n]|\Z)", re.DOTALL)
_BLANK_TO_LINE_END = re.compile(r"[ \t]*(?:\r\n|\r|\n|\Z)")
# Given the indent of the new member's line, or None on a one-line mapping, and the kind of that mapping.
_Writer = Callable[[str | None, Kind], str]
# The text from the first position to the second is replaced.
_Splice = tuple[int, int, str]


def plain_copy(value: Any) -> Any:
    """New dicts and lists, also for OmegaConf's. Other objects may not allow copies, and are shared."""
    if isinstance(value, Mapping):
        return {key: plain_copy(item) for key, item in value.items()}
    if isinstance(value, MutableSequence):
        return [plain_copy(item) for item in value]
    return value


class DictEditor:
    """Works on a copy."""

    is_yaml = False

    def __init__(self, data: Mapping[str, Any]) -> None:
        self.data: dict[str, Any] = plain_copy(data)

    def literal(self, path: KeyPath) -> str | None:
        """A value as it is spelled in a file."""
        return None

    def is_spelled_as_float(self, path: KeyPath) -> bool:
        """Such as 1e8, which is an integer to Hjson and a float to other loaders."""
        return bool(re.match(r"\d+[.eE]", self.literal(path) or ""))

    def set(self, path: KeyPath, value: Any) -> None:
        """Creates missing parents."""
        parent = self.data
        for key in path[:-1]:
            if not isinstance(parent.get(key), dict):
                parent[key] = {}
            parent = parent[key]
        parent[path[-1]] = plain_copy(value)

    def rename(self, path: KeyPath, name: str) -> None:
        parent = lookup(self.data, path[:-1])
        parent[name] = parent.pop(path[-1])

    def remove(self, path: KeyPath) -> None:
        del lookup(self.data, path[:-1])[path[-1]]

    def lift(self, path: KeyPath) -> None:
        """Move a mapping to the top level."""
        self.data[path[-1]] = lookup(self.data, path[:-1]).pop(path[-1])


def _line_start(text: str, position: int) -> int:
    start = text.rfind("\n", 0, position) + 1
    return text.rfind("\r", start, position) + 1 or start


def _indent_at(text: str, position: int) -> str:
    line = text[_line_start(text, position) : position]
    return line[: len(line) - len(line.lstrip(" \t"))]


def _starts_line(text: str, position: int) -> bool:
    """Looks back no further than the indent, as a line may be as long as the file."""
    while position and text[position - 1] in " \t":
        position -= 1
    return not position or text[position - 1] in "\r\n"


def _comma_after(text: str, member: Member) -> int | None:
    position = skip_trivia(text, member.end)
    return position if text.startswith(",", position) else None


def _quote(document: Document, members: list[Member]) -> str:
    text = document.text
    if document.syntax == "python":
        firsts = (text[position] for member in members for position in (member.start, member.value_start))
        return next((first for first in firsts if first in "\"'"), '"')
    first = text[members[0].start] if members else '"'
    return first if first in "\"'" else ""


@dataclass(frozen=True)
class Style:
    syntax: Syntax
    newline: str
    step: str
    quote: str
    colon: str
    commas: bool
    trailing_commas: bool
    capital_booleans: bool
    origin: Origin

    @staticmethod
    def of(document: Document) -> "Style":
        text, syntax = document.text, document.syntax
        openers: list[tuple[Block, int]] = [(document.root, document.root.start)]
        for block, _ in openers:
            openers += [(m.block, m.start) for m in block.members[:_SAMPLE] if m.block][: _SAMPLE - len(openers)]
        blocks = [block for block, _ in openers]
        members = [member for block in blocks for member in block.members[:_SAMPLE]]
        steps = (
            _indent_at(text, block.members[0].start).removeprefix(_indent_at(text, opener))
            for block, opener in openers
            if block.members and _starts_line(text, block.members[0].start)
        )
        colons = (text[member.key_end : member.value_start] for member in members)
        inner = [member for block in blocks for member in block.members[:-1][:_SAMPLE] if block.kind != "indented"]
        last = [block.members[-1] for block in blocks if block.members and block.kind in ("braces", "call")]
        if syntax == "python":  # Formatters add a trailing comma only where the bracket closes on a line of its own.
            last = [block.members[-1] for block in blocks if block.members and _starts_line(text, block.end - 1)]
        quote = _quote(document, members)
        colon = next((colon for colon in colons if re.fullmatch(" ?: ?", colon)), ": ")
        newline = re.search(r"\r\n|\n|\r", text)
        capitals = any(text[member.value_start : member.end] in ("True", "False") for member in members)
        return Style(
            syntax,
            newline[0] if newline else "\n",
            next(filter(None, steps), "    " if syntax == "python" else "  "),
            quote,
            ": " if syntax == "yaml" else colon,
            syntax != "hjson" or any(_comma_after(text, member) for member in inner) or (not inner and quote == '"'),
            bool(last) and all(_comma_after(text, member) for member in last),
            syntax == "python" or (syntax == "yaml" and capitals),
            document.origin,
        )

    @property
    def separator(self) -> str:
        """Between members on one line."""
        return ", " if self.colon.endswith(" ") else ","

    def key(self, name: str) -> str:
        return f"{self.quote}{name}{self.quote}" if re.fullmatch(r"\w+", name) else self._scalar(name)

    def head(self, name: str, kind: Kind) -> str:
        return f"{name}=" if kind == "call" else f"{self.key(name)}{self.colon}"

    def member(self, name: str, value: Any, indent: str | None, kind: Kind) -> str:
        """`indent` is that of the member's own line, or None if everything stays on one line."""
        if kind == "indented" and isinstance(value, dict) and value:
            assert indent is not None
            return f"{self.key(name)}:{self._lines(value, indent + self.step, '', kind)}"
        return self.head(name, kind) + self.value(value, indent, kind)

    def value(self, value: Any, indent: str | None, within: Kind) -> str:
        if not isinstance(value, dict) or not value:
            return self._scalar(value)
        kind: Kind = "call" if within == "call" else "braces"
        opening, closing = ("dict(", ")") if kind == "call" else "{}"
        if indent is None:
            return opening + self.separator.join(self.member(k, v, None, kind) for k, v in value.items()) + closing
        lines = self._lines(value, indent + self.step, "," if self.commas else "", kind)
        return f"{opening}{lines}{',' if self.trailing_commas else ''}{self.newline}{indent}{closing}"

    def _scalar(self, value: Any) -> str:
        if self.syntax == "python" and isinstance(value, str):
            escaped = value.encode("unicode_escape").decode().replace(self.quote, f"\\{self.quote}")
            return f"{self.quote}{escaped}{self.quote}"
        if self.syntax == "python" or (isinstance(value, bool) and self.capital_booleans):
            return ascii(value)
        # DeepSpeed reads JSON in the locale's encoding, so escapes are safest; YAML lacks surrogate pairs.
        spelled = json.dumps(value, ensure_ascii=self.syntax != "yaml", default=str)
        if self.origin.single_quoted:
            return spelled.replace("'", r"\u0027")
        return re.sub(r"[$`]|\\(?=[\\$`])", r"\\\g<0>", spelled) if self.origin.shell_expands else spelled

    def _lines(self, mapping: dict[str, Any], indent: str, comma: str, kind: Kind) -> str:
        return comma.join(
            f"{self.newline}{indent}{self.member(name, value, indent, kind)}" for name, value in mapping.items()
        )


def _canonical(data: Any) -> str:
    """Tells true from 1, and lets NaN equal itself."""
    return json.dumps(data, sort_keys=True, default=str)


def _replaced(data: Any, path: KeyPath, value: Any) -> Any:
    return {**data, path[0]: _replaced(data[path[0]], path[1:], value)} if path else value


class Editor(DictEditor):
    """Paths are relative to `prefix`, where the DeepSpeed config lies within its document.

    The text is parsed again after each change, so the values that are set are written together, as late as possible.
    """

    def __init__(self, document: Document, prefix: KeyPath = ()) -> None:
        super().__init__(lookup(document.data, prefix))
        self.is_yaml = document.syntax == "yaml"
        self._original = self._document = document
        self._prefix = prefix
        self._unwritten: list[KeyPath] = []

    @cached_property
    def _style(self) -> Style:
        return Style.of(self._original)

    @property
    def _text(self) -> str:
        return self._document.text

    def literal(self, path: KeyPath) -> str | None:
        member = None if path in self._unwritten else self._locate(path)[1]
        expand = self._original.origin.expand or str
        return expand(self._text[member.value_start : member.end]) if member else None

    def set(self, path: KeyPath, value: Any) -> None:
        """A value that is already right, and spelled so that all loaders agree, stays."""
        self._refuse_assigned(path)
        right = _canonical(lookup(self.data, path)) == _canonical(value)
        super().set(path, value)
        if not right or (type(value) is int and self.is_spelled_as_float(path)):
            self._unwritten.append(path)
            member = self._locate(path)[1]
            if member and member.open_ended:  # Once it is replaced, a new key after it needs a comma.
                self._write()

    def rename(self, path: KeyPath, name: str) -> None:
        member = self._existing(path)[1]
        super().rename(path, name)
        spelled = self._text[member.start : member.key_end]
        quote = spelled[0] if spelled[0] in "\"'" else ""
        self._splice((member.start, member.key_end, f"{quote}{name}{quote}"))

    def remove(self, path: KeyPath) -> None:
        """The comments inside it stay, on lines of their own."""
        member = self._existing(path)[1]
        comments = comments_within(self._text, member)
        if comments:
            break_ = self._style.newline + _indent_at(self._text, member.start)
            self._splice((member.start, member.start, "".join(comment + break_ for comment in comments)))
        self._cut(path)

    def lift(self, path: KeyPath) -> None:
        """The comments inside it move too."""
        source, member = self._existing(path)
        value, old_indent = lookup(self.data, path), _indent_at(self._text, member.start)
        key, spelled = self._text[member.start : member.key_end], self._text[member.key_end : member.end]
        comment = _REST_OF_LINE.match(self._text, member.end)
        if member.block and member.block.kind == "indented" and comment:  # It belongs to the last line moved.
            spelled += comment[0]
            self._splice((member.end, comment.end(), ""))
        self._cut(path)
        self.data[path[-1]] = value

        def write(indent: str | None, kind: Kind) -> str:
            moved = re.sub(rf"(\r\n|\r|\n){re.escape(old_indent)}", lambda match: match[1] + (indent or ""), spelled)
            if (source.kind == "call") != (kind == "call"):
                return self._style.head(path[-1], kind) + moved.lstrip()[1:].lstrip(" ")
            if self.is_yaml and (member.block is None or (member.block.kind == "indented" and kind != "indented")):
                return self._style.member(path[-1], value, indent, kind)
            return key + moved

        self._splice(*self._append((), [write]))

    def finish(self) -> str:
        self._write()
        intended = _replaced(self._original.data, self._prefix, self.data)
        if _canonical(self._document.data) != _canonical(intended):
            raise self._refusal()
        return self._text

    def _refusal(self) -> InputError:
        cause = ""
        if self.is_yaml:
            cause = ", because of a YAML anchor, a merge key, or multi-line text that ends the file without a newline"
        return InputError(
            f"{self._document.origin.path} cannot be edited without changing other keys too{cause}. It is unchanged. "
            "Edit it by hand, or write that part out plainly and run again."
        )

    def _refuse_assigned(self, path: KeyPath) -> None:
        for length in range(1, len(path) + 1):
            if isinstance(value := lookup(self.data, path[:length]), AssignedLater):
                raise InputError(
                    f"In {self._document.origin.path}, {'.'.join(path[:length])} is {value}, at run time, which would "
                    f"undo an edit. It is unchanged. {AT_RUN_TIME}"
                )

    def _locate(self, path: KeyPath) -> tuple[Block | None, Member | None]:
        """A member, and the mapping that holds it or would hold it."""
        inner: Block | None = self._document.root
        block = member = None
        for key in self._prefix + path:
            block, member = inner, inner.find(key) if inner else None
            inner = member.block if member else None
        return block, member

    def _block_at(self, path: KeyPath) -> Block | None:
        member = self._locate(path)[1]
        return member.block if member else None if self._prefix + path else self._document.root

    def _existing(self, path: KeyPath) -> tuple[Block, Member]:
        self._refuse_assigned(path)
        self._write()
        block, member = self._locate(path)
        if not block or not member:
            raise self._refusal()
        return block, member

    def _splice(self, *splices: _Splice) -> None:
        """Insertions at the same position keep their order."""
        parts, position, start = [], 0, self._document.start
        for begin, end, new in sorted(splices, key=lambda splice: splice[0]):
            parts += [self._text[position:begin], new]
            position = end
            if begin < self._document.start:
                start += len(new) - (end - begin)
        try:
            self._document = self._document.parse_again("".join(parts) + self._text[position:], start)
        except InputError as error:
            raise self._refusal() from error

    def _cut(self, path: KeyPath) -> None:
        block, member = self._existing(path)
        super().remove(path)
        if block.kind == "indented" and len(block.members) == 1:
            self._splice(*self._replace(path[:-1]))
            return
        text, comma = self._text, _comma_after(self._text, member) if block.kind != "indented" else None
        start, end, cuts = member.start, member.end, []
        if comma and not text[end:comma].strip():
            end = comma + 1
        elif comma:
            cuts.append((comma, comma + 1, ""))
        elif member is block.members[-1] and len(block.members) > 1 and block.kind != "indented":
            before = _comma_after(text, block.members[-2])
            cuts += [(before, before + 1, "")] if before else []
        blank = _BLANK_TO_LINE_END.match(text, end)
        if blank and _starts_line(text, start):
            start, end = _line_start(text, start), blank.end()
            if end == len(text) and not text.endswith(("\n", "\r")):  # Keep the missing final newline missing.
                start -= len(self._style.newline)
        elif comma or _starts_line(text, start):
            end = len(text) - len(text[end:].lstrip(" \t"))
        else:
            start = len(text[:start].rstrip(" \t"))
        self._splice(*cuts, (start, end, ""))

    def _write(self) -> None:
        """Put the values that were set into the text. Where a parent is not there, its whole value is written."""
        paths: dict[KeyPath, None] = {}
        for path in self._unwritten:
            while path and self._block_at(path[:-1]) is None:
                path = path[:-1]
            paths[path] = None
        self._unwritten = []
        splices: list[_Splice] = []
        new: dict[KeyPath, list[_Writer]] = defaultdict(list)
        for path in paths:
            if any(path[:length] in paths for length in range(len(path))):
                continue
            if path and self._locate(path)[1] is None:
                new[path[:-1]].append(partial(self._style.member, path[-1], lookup(self.data, path)))
            else:
                splices += self._replace(path)
        for parent in sorted(new, key=len, reverse=True):  # In YAML, a mapping may end where its parent does.
            splices += self._append(parent, new[parent])
        if splices:
            self._splice(*splices)

    def _replace(self, path: KeyPath) -> list[_Splice]:
        block, member = self._locate(path)
        if not block or not member:
            raise self._refusal()
        value, text, style = lookup(self.data, path), self._text, self._style
        indent = _indent_at(text, member.start) if _starts_line(text, member.start) else None
        if block.kind == "indented" and isinstance(value, dict):
            line = _REST_OF_LINE.match(text, member.end)
            head, newline, rest = style.member(member.key, value, indent, block.kind).partition(style.newline)
            end = line.end() if line else member.end
            return [(member.start, member.end, head), (end, end, newline + rest)]
        new = style.value(value, indent, block.kind)
        if member.value_start == member.end:
            new = f" {new}"
        elif self.is_yaml and text.startswith("- ", member.value_start):
            new = style.step + new  # A list may stand at its key's indent, and nothing else may.
        if member.open_ended and text[member.end - 1] == ",":
            new += ","
        return [(member.value_start, member.end, new)]

    def _append(self, path: KeyPath, writers: Sequence[_Writer]) -> list[_Splice]:
        text, style, block = self._text, self._style, self._block_at(path)
        if block is None:
            raise self._refusal()
        if not block.members:
            return self._fill(block, writers)
        last = block.members[-1]
        comma = _comma_after(text, last) if block.kind != "indented" else None
        after, trailing = (comma + 1, ",") if comma else (last.end, "")
        own_line = next((member for member in reversed(block.members) if _starts_line(text, member.start)), None)
        if block.kind in ("braces", "call") and not own_line and not last.open_ended:
            new = "".join(style.separator + write(None, block.kind) for write in writers)
            return [(after, after, new.removeprefix(trailing) + trailing)]
        indent = _indent_at(text, (own_line or last).start)
        between = "," if block.kind != "indented" and style.commas else ""
        new = between.join(style.newline + indent + write(indent, block.kind) for write in writers)
        line = _REST_OF_LINE.match(text, after)
        end = line.end() if line else after
        return [(last.end, last.end, "" if comma or last.open_ended else between), (end, end, new + trailing)]

    def _fill(self, block: Block, writers: Sequence[_Writer]) -> list[_Splice]:
        """The first members of `{}`, which may hold comments."""
        text, style, closing = self._text, self._style, block.end - 1
        if style.newline not in text[self._document.root.start : self._document.root.end].strip():
            return [(closing, closing, style.separator.join(write(None, block.kind) for write in writers))]
        outer = _indent_at(text, block.start)
        lines = (style.newline + outer + style.step + write(outer + style.step, block.kind) for write in writers)
        new = ("," if style.commas else "").join(lines) + ("," if style.trailing_commas else "")
        return [(block.start + len(text[block.start : closing].rstrip()), closing, new + style.newline + outer)]
