"""What a shell or Slurm script says without running it: its heredocs, quoted strings and flags."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import tree_sitter
import tree_sitter_bash

from nvmebench.config.document import Origin
from nvmebench.config.placeholders import Placeholder
from nvmebench.config.shell_variables import Assignment, Variables
from nvmebench.config.spans import line_number

_OPERATOR = r"<<(?P<dash>-?)[ \t]*(?P<word>(?:[^\s;&|<>()'\"]|'[^'\r\n]*'|\"[^\"\r\n]*\")+)"
_WORD = r"(?:\"[^\"\r\n]*\"|'[^'\r\n]*'|[^\s;&|<>()'\"\\])+"
_TARGET = re.compile(rf"(?:(?<![0-9>])>>?|\btee(?: -a)? )[ \t]*(?!/dev/null)(?P<file>{_WORD})|(?P<variable>\w+)=")
# A redirection, tee, the last word of cp or mv, or Python's open() for writing.
_WRITTEN = re.compile(
    rf"(?:(?<![-=])>\|?|\btee(?: -a)? )[ \t]*({_WORD})"
    rf"|\b(?:cp|mv)(?:[ \t]+(?=({_WORD}))\2){{2,}}(?=[ \t]*(?:[\r\n;&|)]|\Z))"
    r"|\bopen\(\s*\\?[\"']([^\"'\\\r\n]+)\\?[\"'],\s*\\?[\"']w"
)
_GAP = r"(?:[ \t]|\\\r?\n)+"
# A variable or a command that is left for another shell, as for the one that `srun` starts on each node.
_ESCAPED = r"\\+(?:\"\\*)?[$`]"
_FLAG = re.compile(rf"(?<![\w-])--(?P<name>[\w-]+)(?:(?:=|{_GAP}(?!-))(?P<value>(?:{_WORD}|{_ESCAPED})+))?")
_PYTHON = re.compile(r"(?i)\bpython[0-9.]*\}?\"? +(-u +)?(- .*)?<<")
# Not the first of several quoted pieces.
_WHOLE_JSON_STRING = re.compile(r"'\s*\{[^']*'(?![^\s;&|)>])")
_VARIABLE = re.compile(r"\$(?:\{(\w+)\}|(\w+))")
# Without its quotes: `$(dirname $0)`, perhaps with realpath, or within `$(cd ... && pwd)`.
_DIRNAME = r"\$\(dirname (?:-- )?(?:\$\((?:realpath|readlink -f) )?\$\{?(?:0|BASH_SOURCE(?:\[0\])?)\}?\)?\)"
_OWN_FOLDER = rf"(?:\$\( ?cd (?:-- )?{_DIRNAME}[^()]*pwd[^()]*\)|{_DIRNAME})"
_SUBMITTED_FROM = re.compile(r"^\$\{(SLURM_SUBMIT_DIR|PBS_O_WORKDIR)\}")
# Commands that run other code in the script's own shell. Setting up Python is taken to change no job's values.
_SETS_UP_PYTHON = r"\bactivate(?![\w-])|(?:conda|mamba)(?:\.sh| +'?shell)|bashrc|/etc/profile|\.(?:bash_)?profile\b"
_INCLUDE = re.compile(rf"(?:source|\.|eval)\s(?!.*(?:{_SETS_UP_PYTHON}))|(?:export|declare)(?:\s+-\w+)*\s+\"?[$`]")
_SETS_DEFAULT = re.compile(r":[ \t]+\"?(\$\{(\w+):?=.*\})\"?")
_REST_OF_COMMAND = re.compile(r"(?:\\\r?\n|[^\n])*\n?")


@dataclass(frozen=True)
class Embedded:
    """A text inside a script."""

    start: int
    end: int
    origin: Origin
    line: int
    # The file or variable that it goes to, with the script's constants filled in.
    target: str
    command_is_python: bool = False
    # The delimiter of a heredoc that no line closes.
    unclosed: str = ""


@dataclass(frozen=True)
class Flag:
    value: str
    line: int


def _unquoted(word: str) -> str:
    return re.sub("[\"']", "", word)


def _blank(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)


def _kinds_around(node: tree_sitter.Node) -> set[str]:
    return {node.parent.type, *_kinds_around(node.parent)} if node.parent else set()


def _variables_of(code: str, nodes: Mapping[str, list[tree_sitter.Node]]) -> Variables:
    """An assignment before a command, as in `A=1 run`, holds only within that command."""
    assignments, includes = [], []
    for node in (*nodes["variable_assignment"], *nodes["command"], *nodes["declaration_command"]):
        spelled, within = code[node.start_byte : node.end_byte], _kinds_around(node)
        is_certain = within <= {"program", "declaration_command", "variable_assignments"}
        if node.type != "variable_assignment":
            includes += [node.start_byte] if _INCLUDE.match(spelled) else []
            if default := _SETS_DEFAULT.fullmatch(spelled):
                assignments.append(Assignment(default[2], default[1], node.start_byte, node.end_byte, is_certain))
        elif node.parent and node.parent.type != "command":
            name, _, value = spelled.partition("=")
            plain = re.split(r"\W", name)[0]  # `A+=` and `A[0]=` change a part of it.
            assignments.append(Assignment(plain, value, node.start_byte, node.end_byte, is_certain and plain == name))
    return Variables(code, sorted(assignments, key=lambda each: each.start), max(includes, default=None))


class Script:
    def __init__(self, text: str, origin: Origin) -> None:
        self.text, self.origin = text, origin
        self._counted = (0, origin.first_line)
        # One byte a character, so that the tree's positions are the text's. The grammar misreads `<<EOF>file`.
        readable = re.sub(rf"({_OPERATOR})([;&|>][^\n]*)", lambda found: found[1] + _blank(found[4]), text)
        parser = tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))
        nodes: dict[str, list[tree_sitter.Node]] = defaultdict(list)
        stack = [parser.parse(readable.encode("ascii", "replace")).root_node]
        while stack:
            node = stack.pop()
            nodes[node.type].append(node)
            if node.type != "heredoc_body":
                stack += node.children[::-1]
        parts, position = [], 0
        for node in nodes["comment"]:
            parts += [text[position : node.start_byte], _blank(text[node.start_byte : node.end_byte])]
            position = node.end_byte
        self._without_comments = "".join(parts) + text[position:]
        self.variables = _variables_of(self._without_comments, nodes) if origin.fills_variables else None
        assigned = defaultdict(list)
        for node in nodes["variable_assignment"]:
            name, _, value = text[node.start_byte : node.end_byte].partition("=")
            assigned[name].append(value)
        self._constants: dict[str, str] = {}
        for name, values in assigned.items():
            if len(values) == 1 and re.fullmatch(_WORD, values[0]):
                self._constants[name] = self.filled(values[0])
        # A `cd` within `$(...)` ends with that. One in a branch, a function or a subshell may or may not count.
        self._changes_of_directory = [
            (node.start_byte, node.end_byte, within <= {"program", "list", "redirected_statement"})
            for node in nodes["command"]
            if re.match(r"(cd|pushd|popd)(\s|$)", text[node.start_byte : node.end_byte])
            and "command_substitution" not in (within := _kinds_around(node))
        ]
        kinds = ("function_definition", "variable_assignment", "heredoc_body", "for_statement", "while_statement")
        self._used_later = [(node.start_byte, node.end_byte) for kind in kinds for node in nodes[kind]]
        heredocs = [self._heredoc(node.start_byte) for node in nodes["heredoc_start"]]
        strings = [node for node in nodes["raw_string"] if _WHOLE_JSON_STRING.match(text, node.start_byte)]
        self.embedded = [*filter(None, heredocs), *(self._string(node.start_byte, node.end_byte) for node in strings)]
        # The files that it adds to with `>>`.
        self.extended = {self.filled(word) for word in re.findall(rf">>[ \t]*({_WORD})", self._without_comments)}

    def _expanded(self, text: str) -> str:
        return self.variables.expand(text).text if self.variables else text

    def flag_values(self) -> str:
        """Those of all flags, as the script spells them."""
        return " ".join(_unquoted(found["value"] or "") for found in _FLAG.finditer(self._without_comments))

    def filled(self, word: str) -> str:
        """Variables that are assigned once are replaced, and the others spelled in one way."""

        def fill(found: re.Match[str]) -> str:
            name = found[1] or found[2]
            return self._constants.get(name, f"${{{name}}}")

        filled = _VARIABLE.sub(fill, self._expanded(_unquoted(word)))
        return os.path.expanduser(filled) if word.startswith("~") else filled

    def written_files(self) -> dict[str, int]:
        """The files that it writes, each with a line that does so, also within strings and heredocs."""
        return {
            os.path.normpath(self.filled(found[1] or found[2] or found[3])): self._line(found.start())
            for found in _WRITTEN.finditer(self._without_comments)
        }

    def directory_at(self, line: int) -> str | None:
        """Where `cd` has led when the flags of that line are used, from where the script was launched.

        It is None if only a run would tell.
        """
        start = sum(map(len, self.text.splitlines(keepends=True)[: line - self.origin.first_line]))
        position = start + max(0, self._without_comments[start:].partition("\n")[0].find("--"))
        is_used_later = any(begin <= position < end for begin, end in self._used_later)
        if re.search(r"--chdir|\benv +-C\b", self._without_comments):
            return None
        of_slurm = re.search(rf"(?m)^#SBATCH[ \t]+(?:--chdir[ =]|-D ?)({_WORD})", self.text)
        directory: str | None = _unquoted(of_slurm[1]) if of_slurm else ""
        for begin, end, is_certain in self._changes_of_directory:
            if begin > position:
                return None if is_used_later else directory
            command, _, word = self.text[begin:end].partition(" ")
            step, restarts = _SUBMITTED_FROM.subn(".", self._folder_named(word.strip() or "~"))
            base = "" if restarts or step[0] == "/" else directory
            is_known = is_certain and command != "popd" and not re.search(r"[$`*?]|^-", step)
            directory = os.path.join(base, step) if is_known and base is not None else None
        return directory

    def _folder_named(self, word: str) -> str:
        """Scripts commonly name their own folder."""
        own = [
            _OWN_FOLDER,
            *(rf"\$\{{?{name}\b\}}?" for name in re.findall(rf"(\w+)={_OWN_FOLDER}\s", _unquoted(self.text))),
        ]
        word = re.sub("|".join(own), lambda _: str(self.origin.path.absolute().parent), _unquoted(word))
        return self.filled(re.sub(r"^\$\{?PWD\b\}?", ".", word)) or "."

    def _line(self, position: int) -> int:
        """Counts on from the last position, as they mostly come in order."""
        start, line = self._counted if self._counted[0] <= position else (0, self.origin.first_line)
        self._counted = (position, line + line_number(self.text[start:position], position - start) - 1)
        return self._counted[1]

    def _target(self, command: str) -> str:
        found = list(_TARGET.finditer(command))
        files = [self.filled(each["file"]) for each in found if each["file"]]
        return files[0] if files else found[0]["variable"] if found else ""

    def _heredoc(self, delimiter_start: int) -> Embedded | None:
        """The grammar ends a heredoc at any line that starts with the delimiter, so the end is looked up here."""
        text = self.text
        operator = re.compile(_OPERATOR).match(text, text.rfind("<<", 0, delimiter_start))
        command = _REST_OF_COMMAND.match(text, delimiter_start)
        if not operator or not command:
            return None
        delimiter = _unquoted(operator["word"]).replace("\\", "")
        tabs = r"\t*" if operator["dash"] else ""
        closing = re.compile(rf"(?m)^{tabs}{re.escape(delimiter)}\r?$").search(text, command.end())
        line = self._line(delimiter_start)
        origin = replace(
            self.origin,
            first_line=self._line(command.end()),
            shell_expands=delimiter == operator["word"],
            strips_tabs=bool(operator["dash"]),
            expand=self._expanded if self.variables and delimiter == operator["word"] else None,
        )
        words = text[text.rfind("\n", 0, delimiter_start) + 1 : command.end()]
        end = closing.start() if closing else len(text)
        return Embedded(
            command.end(),
            end,
            origin,
            line,
            self._target(words),
            bool(_PYTHON.search(words)),
            "" if closing else delimiter,
        )

    def _string(self, start: int, end: int) -> Embedded:
        text, line = self.text, self._line(start)
        rest = _REST_OF_COMMAND.match(text, end)
        target = self._target(f"{text[text.rfind(chr(10), 0, start) + 1 : start]} {rest[0] if rest else ''}")
        return Embedded(
            start + 1, end - 1, replace(self.origin, first_line=line, single_quoted=True, expand=None), line, target
        )

    def flags(self, command: str = "") -> dict[str, list[Flag]]:
        """Every `--name value` outside comments, also within strings, where scripts often collect them.

        With `command`, only those between that and the Python file that it starts.
        """
        text = self._without_comments
        spans = [(0, len(text))]
        if command:
            spans = [found.span() for found in re.finditer(rf"{command}(?:\\\r?\n|(?!\.py\b)[^\n])*", text)]
        return self._flags_in(spans)

    def count(self, command: str) -> int:
        return len(re.findall(command, self._without_comments))

    def complete_flags(self, command: str, switches: Sequence[str]) -> dict[str, list[Flag]] | None:
        """All flags that the command gets before the name of its program. `switches` are those without a value.

        It is None if the script has the command more than once, or if a variable may hold more of its flags.
        """
        switch = rf"--?(?:{'|'.join(switches).replace('_', '[_-]')})(?![\w=-])"
        flag = rf"{switch}|(?!{switch})--[\w-]+(?:=|{_GAP}){_WORD}"
        found = re.search(
            rf"{command}(?:{_GAP}(?:{flag}))*(?={_GAP}(?:[\w./]|[^\s-]\S*\.py\b))", self._without_comments
        )
        return self._flags_in([found.span()]) if found and self.count(command) == 1 else None

    def _value_of(self, spelled: str) -> str:
        """A variable that is assigned once may name a file to look at, even if that assignment is not certain."""
        if re.search(_ESCAPED, spelled):
            return Placeholder(spelled.replace("\\", ""))
        value = self.filled(spelled)
        if self.variables and not re.search(r"/|\.[A-Za-z]", value):
            value = self._expanded(_unquoted(spelled))
        return Placeholder(value) if re.search("[$`]", value) else value

    def _flags_in(self, spans: list[tuple[int, int]]) -> dict[str, list[Flag]]:
        flags = defaultdict(list)
        for found in (found for span in spans for found in _FLAG.finditer(self._without_comments, *span)):
            flag = Flag(self._value_of(found["value"] or ""), self._line(found.start()))
            flags[found["name"].replace("-", "_")].append(flag)
        return flags
