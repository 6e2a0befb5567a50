"""Finding the DeepSpeed config in, or behind, the file that the user named."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nvmebench.change import Change
from nvmebench.config.document import (
    AT_RUN_TIME,
    JSON_SUFFIXES,
    YAML_SUFFIXES,
    Origin,
    lookup,
    parse_fragment,
    syntax_of,
)
from nvmebench.config.editor import Editor, plain_copy
from nvmebench.config.keys import key_path
from nvmebench.config.launchers.accelerate import is_accelerate_file
from nvmebench.config.launchers.accelerate_launch import BLOCK, encoding_findings, launch_findings
from nvmebench.config.launchers.found import (
    IDENTIFYING_KEYS,
    LAUNCHER,
    ZERO,
    FoundConfig,
    Launch,
    LauncherOptions,
    Pointer,
    Unreadable,
    Written,
    is_deepspeed_config,
    is_result,
)
from nvmebench.config.launchers.in_data import configs_in_data
from nvmebench.config.launchers.in_python import configs_in_python
from nvmebench.config.launchers.lookalikes import lookalike
from nvmebench.config.placeholders import Placeholder
from nvmebench.config.spans import line_number
from nvmebench.errors import InputError
from nvmebench.files import STDIN, TextFile, read_text
from nvmebench.findings import Finding, Severity
from nvmebench.shell import command_line

_SHELL_SUFFIXES = (".sh", ".bash", ".zsh", ".slurm", ".sbatch", ".pbs", ".lsf")
_MAX_LISTED = 20
_SWAPPED = (
    "is a result of nvmebench, not a DeepSpeed config. Are the arguments swapped? `apply` takes BEST before CONFIG, "
    "`tuned_config` takes the config first, and the other commands take a result as --best."
)


@dataclass(frozen=True)
class Config:
    file: TextFile
    content: Written | LauncherOptions
    launch: Launch
    # The files that led here, the user's first.
    named_by: tuple[Path, ...] = ()

    @property
    def data(self) -> dict[str, Any]:
        return self.content.data

    @property
    def is_script(self) -> bool:
        content = self.content
        return isinstance(content, Written) and (content.offset > 0 or content.document.syntax == "python")

    def with_edit(self, editor: Editor) -> str:
        """The file's new text. A config within a script must still be found there, with the intended values."""
        assert isinstance(self.content, Written)
        start, old, new = self.content.offset, self.content.document.text, editor.finish()
        text = self.file.text[:start] + new + self.file.text[start + len(old) :]
        if start and new != old:
            found = (each.content for each in _candidates(replace(self.file, text=text), {}))
            if not any(
                isinstance(each, Written) and (each.offset, each.document.text) == (start, new) for each in found
            ):
                raise InputError(
                    f"The new values would need escapes within the quotes in {self.file.path}. It is unchanged. "
                    "Use a path without quotes, backslashes or letters beyond ASCII, or edit it by hand."
                )
        return text

    def overwrites_variable(self, repair: Change | None) -> bool:
        """Whether the repair would write a value where the script has one of its variables."""
        variables = self.content.variables if isinstance(self.content, Written) else {}
        written = [key_path(key) for key in repair.changes] if repair else []
        return any(variable[: len(path)] == path for variable in variables for path in written)

    def notes(self, data: Mapping[str, Any]) -> list[Finding]:
        """About the file and its launcher. `data` is the config, which may have been edited."""
        notes = []
        if self.named_by:
            seen = f"{self.named_by[0]} points at {self.file.path}, so that is the config."
            notes.append(Finding("note", "file", seen, code="config-followed"))
        notes += self._variable_notes(data)
        return [*notes, *self.launch.findings, *self.launch.rules(data), *self._loader_findings()]

    def _variable_notes(self, data: Mapping[str, Any]) -> Iterator[Finding]:
        """Text under other keys may be a secret, as a monitor's API key is."""
        variables = self.content.variables if isinstance(self.content, Written) else {}
        shown = [
            f"{path[-1]} is {lookup(data, path)!r} from {spelled}"
            for path, spelled in variables.items()
            if path[0] in IDENTIFYING_KEYS or not isinstance(lookup(data, path), str)
        ]
        if shown:
            seen = f"By the script's own variables, {', '.join(shown)}."
            yield Finding("note", "variables", seen, "Change those where they are set.", code="job-from-launcher")

    def _loader_findings(self) -> Iterator[Finding]:
        if not isinstance(self.content, Written):
            return
        path, document, launcher = self.file.path, self.content.document, self.launch.name
        whole = document.text == self.file.text
        if document.syntax == "yaml" and launcher and not self.content.prefix:
            seen = f"{path} is YAML, and {launcher} reads it as JSON."
            yield Finding("error", "file", seen, "Save it as JSON.", code="file-is-yaml")
        if document.syntax != "hjson" or self.content.prefix:
            return
        if document.is_template and not document.origin.shell_expands:
            seen = f"{path} has placeholders, so DeepSpeed can read it only once they are filled in."
            yield Finding("note", "file", seen, code="file-has-placeholders")
        marked = whole and self.file.mark
        if whole and self.file.encoding != "utf-8":
            seen = f"{path} is {self.file.encoding.upper()}, which neither DeepSpeed's loader nor Hugging Face's reads."
            yield Finding("error", "file", seen, "Save it as UTF-8 without a byte-order mark.", code="file-encoding")
        elif marked or not document.strict_json:
            subject = str(path) if whole else f"The config in {path}"
            flaw = f"{subject} starts with a byte-order mark" if marked else f"{subject} is not strict JSON"
            severity: Severity = "error" if launcher else "note"
            seen = f"{flaw}. DeepSpeed reads it, but Hugging Face's loader and Lightning's refuse it."
            who = f"This job is launched by {launcher}, so" if launcher else "If you use those,"
            yield Finding(severity, "file", seen, f"{who} save it as plain JSON in UTF-8.", code="file-not-strict-json")


def _refuse_result(data: Any, name: object) -> None:
    if is_result(data):
        raise InputError(f"{name} {_SWAPPED}")


def _refuse_lookalike(data: Mapping[str, Any], name: object, *, is_named: bool) -> None:
    if found := lookalike(data, is_named=is_named):
        what, fix = found
        raise InputError(f"{name} holds {what}. That is not a DeepSpeed config, and it is unchanged. {fix}")


def config_in_dict(config: Any) -> dict[str, Any]:
    """A copy of a caller's mapping, which has to be the DeepSpeed config itself."""
    try:
        data: dict[str, Any] = plain_copy(config)
    except RecursionError:
        raise InputError("The dict holds itself, so it is no DeepSpeed config. Check what was passed.") from None
    _refuse_result(data, "The dict")
    inner = [key for key, value in data.items() if key not in (ZERO, "aio") and is_deepspeed_config(value)]
    if ZERO not in data and (inner or is_accelerate_file(data)):
        part = f"its {inner[0]!r}" if inner else "the dict that DeepSpeed gets"
        raise InputError(f"The dict holds a launcher's settings, and is no DeepSpeed config itself. Pass {part}.")
    _refuse_lookalike(data, "The dict", is_named=True)
    return data


def _in_shell(text: str, origin: Origin) -> list[FoundConfig]:
    from nvmebench.config.launchers.in_shell import configs_in_shell  # Only scripts need the shell parser.

    return configs_in_shell(text, origin)


def _in_data(text: str, origin: Origin, suffix: str, flags: Mapping[str, str]) -> list[FoundConfig]:
    if re.match(r"\s*\{\{\s*[\"'\r\n]", text):
        raise InputError(
            f"{origin.path} doubles its braces, as a template for Python's str.format does, so it is JSON only once "
            f"it is filled in. It is unchanged. {AT_RUN_TIME}"
        )
    document = parse_fragment(text, origin, syntax_of(text, suffix))
    _refuse_result(document.data, origin.path)
    found = configs_in_data(document, flags)
    if not found and is_accelerate_file(document.data):
        raise InputError(
            f"{origin.path} is an accelerate file that does not set up DeepSpeed. It is unchanged. Give the file "
            "that your script gets as --deepspeed."
        )
    return found


def _candidates(file: TextFile, flags: Mapping[str, str], *, fills_variables: bool = False) -> list[FoundConfig]:
    """The last suffix that is known tells the language, as in `train.py.bak` and `ds.json.j2`."""
    text, origin = file.text, Origin(file.path, placeholders=True, fills_variables=fills_variables)
    known = (".py", ".ipynb", ".toml", *_SHELL_SUFFIXES, *JSON_SUFFIXES, *YAML_SUFFIXES)
    suffix = next((suffix.lower() for suffix in reversed(file.path.suffixes) if suffix.lower() in known), "")
    if not text.strip():
        raise InputError(f"{file.path} is empty. Check the path.")
    if suffix in (".ipynb", ".toml"):
        kind = "a notebook" if suffix == ".ipynb" else "TOML"
        raise InputError(f"{file.path} is {kind}, which nvmebench does not read. It is unchanged. {AT_RUN_TIME}")
    if suffix == ".py" or (not suffix and re.match(r"#!.*python", text)):
        return configs_in_python(text, origin)
    if suffix in _SHELL_SUFFIXES or (not suffix and re.match(r"#!|#SBATCH", text)):
        return _in_shell(text, origin)
    failure = None
    try:
        if (found := _in_data(text, origin, suffix, flags)) or suffix:
            return found
    except InputError as error:
        failure = error
    if not suffix and not text.lstrip().startswith("{"):
        for read in (configs_in_python, _in_shell):
            with suppress(InputError):
                if found := read(text, origin):
                    return found
    if failure:
        raise failure
    return []


def _nothing_found(file: TextFile) -> InputError:
    mention = re.search(rf"(?m)^(?![ \t]*(#|//)).*?{ZERO}", file.text)
    if mention:
        return InputError(
            f"{file.path}, line {line_number(file.text, mention.end())} has {ZERO}, but in no form that can be "
            "read without running it (a JSON or YAML mapping, a dict literal, a heredoc). It is "
            f"unchanged. Give the file that the job reads in the end, or pipe it in as `-`. {AT_RUN_TIME}"
        )
    if flag := re.search(r"(?m)^(?![ \t]*(#|//)).*?(--deepspeed(?:[_-]config(?:_file)?)?)[ =]+[^\s-]", file.text):
        return InputError(
            f"{file.path}, line {line_number(file.text, flag.end())} has {flag[2]}, but in no form that can be "
            "followed. It is unchanged. Give the DeepSpeed config itself."
        )
    return InputError(
        f"{file.path} is not a DeepSpeed config, and neither holds nor names one. It is unchanged. Give the file "
        "that your launcher passes to DeepSpeed, or call `nvmebench.tuned_config` on the dict that your code builds."
    )


def _choose(path: Path, candidates: list[FoundConfig], choice: str | None) -> FoundConfig:
    targets = {
        each.content.target if isinstance(each.content, Pointer) else id(each): each for each in candidates[::-1]
    }
    candidates = sorted(targets.values(), key=lambda each: each.line)
    names, lines = Counter(each.name for each in candidates), Counter(each.line for each in candidates)
    keys = []
    for number, each in enumerate(candidates, 1):
        if names[each.name] == 1 and re.fullmatch(r"[A-Za-z_][\w.-]*", each.name):
            keys.append(each.name)
        else:
            keys.append(str(each.line) if lines[each.line] == 1 else f"{each.line}.{number}")
    chosen = [
        each for each, key in zip(candidates, keys, strict=True) if choice in (None, key, each.name, str(each.line))
    ]
    if len(chosen) == 1:
        return chosen[0]
    name = "-" if path is STDIN else path
    listed = [
        f"  {command_line(f'{name}:{key}')}  (line {each.line}{f', {each.name}' if each.name not in ('', key) else ''})"
        for each, key in zip(candidates[:_MAX_LISTED], keys, strict=False)
    ]
    seen = f"{path} has no config {choice!r}" if not chosen else f"{path} has {len(chosen)} DeepSpeed configs"
    how = "Give one of these in its place, after `--`:" if path is STDIN else "Give one of these in its place:"
    raise InputError("\n".join([f"{seen}. It is unchanged. {how}", *listed]))


def _launch_directories(first: Path) -> list[Path]:
    """Where the job may be launched from: here, or at or above the file that the user named."""
    here, folders = Path.cwd(), Path(os.path.abspath(first)).parents
    return [Path(), *(folder for folder in folders if folder != here)]


def _follow(pointer: Pointer, source: Path, line: int, directories: list[Path]) -> tuple[Path, list[Path]]:
    """The file, and the directories from which the job finds it. Launchers resolve it against the working directory."""
    target = pointer.target
    found: dict[str, list[tuple[Path, Path]]] = defaultdict(list)
    if pointer.directory is None and not os.path.isabs(os.path.expanduser(target)):
        raise InputError(
            f"{source}, line {line} names {target} in a directory that is known only at run time, so it "
            "is not certain which file that is. Nothing is changed. Give that file directly."
        )
    is_below_here = Path(os.path.abspath(source)).is_relative_to(Path.cwd())
    for launched_in in directories:
        if found and is_below_here and launched_in in Path.cwd().parents:  # Those are only a last resort.
            break
        with suppress(OSError, RuntimeError, ValueError):
            directory = launched_in / (pointer.directory or "")
            if (candidate := directory / Path(target).expanduser()).is_file():
                found[os.path.realpath(candidate)].append((candidate, directory))
    if len(found) == 1:
        (ways,) = found.values()
        bases = (Path(os.path.abspath(directory)) for _, directory in ways)
        is_related = any(Path(os.path.abspath(source)).is_relative_to(base) for base in bases)
        if is_related or pointer.directory or directories[0] != Path() or os.path.isabs(os.path.expanduser(target)):
            return ways[0][0], [directory for _, directory in ways]
        raise InputError(
            f"{source}, line {line} names {target}, and there is none beside or above it. The one in the working "
            "directory may be another job's, so nothing is changed. If it is the right one, give it directly."
        )
    if found:
        raise InputError(
            f"{source}, line {line} names {target}, which is {' or '.join(found)}, depending on where the job is "
            "launched. Nothing is changed. Give the right one directly."
        )
    if isinstance(target, Placeholder) or "$" in target:
        raise InputError(
            f"{source}, line {line} takes its DeepSpeed config from {target}, which is known only at run time. "
            "Give that file directly."
        )
    raise InputError(
        f"{source} points at {target}, which is not in the working directory, or beside or above {source.name}. "
        "Run this from where the job is launched, or give that file directly."
    )


def _with_accelerate_file(launch: Launch, script: Path) -> Launch:
    """It counts also where the way to the DeepSpeed config does not lead through it. It may be on another machine."""
    if pointer := launch.accelerate_file:
        with suppress(InputError):
            file = read_text(_follow(pointer, script, 1, _launch_directories(script))[0])
            syntax = syntax_of(file.text, file.path.suffix.lower())
            document = parse_fragment(file.text, Origin(file.path, placeholders=True), syntax)
            findings = (*launch.findings, *launch_findings(document, pointer.flags), *encoding_findings(file))
            return replace(launch, findings=tuple(dict.fromkeys(findings)))
    return launch


def _split_choice(path: Path) -> tuple[Path, str | None]:
    """`train.py:NAME` and `train.py:LINE` choose one of a file's configs."""
    text = str(path)
    if not os.path.lexists(path):
        for colon in re.finditer(":", text):
            name, choice = text[: colon.start()], text[colon.end() :]
            if choice and (name == "-" or os.path.isfile(name)):
                return STDIN if name == "-" else Path(name), choice
    return path, None


def open_config(path: Path, *, fills_variables: bool = False) -> Config:
    """With `fills_variables`, a script's variables have the values that it gives them. That is for judging a job.

    For editing they stay placeholders, since the script may be run with other values too.
    """
    path, choice = _split_choice(path)
    named_by: tuple[Path, ...] = ()
    launch, directories = Launch(), _launch_directories(path)
    flags: Mapping[str, str] = {}
    while True:
        file = read_text(path)
        candidates = _candidates(file, flags, fills_variables=fills_variables)
        if not candidates:
            raise _nothing_found(file)
        candidate = _choose(path, candidates, choice)
        launch = candidate.launch.within(launch) if named_by else candidate.launch
        content = candidate.content
        if candidate.launch.name == "accelerate" and candidate.name == BLOCK:
            launch = replace(launch, findings=(*launch.findings, *encoding_findings(file)))
        if isinstance(content, Unreadable):
            raise InputError(content.message)
        if not isinstance(content, Pointer):
            config = Config(file, content, _with_accelerate_file(launch, (*named_by, path)[0]), named_by)
            if isinstance(content, Written):
                is_named = not content.prefix and (bool(named_by) or config.is_script)
                _refuse_lookalike(content.data, path, is_named=is_named)
            return config
        if content.target.startswith("~") and launch.name:
            seen = f"{launch.name} does not expand the ~ in {content.target}."
            finding = Finding("error", LAUNCHER, seen, "Write the path out.", code="config-path-not-expanded")
            launch = replace(launch, findings=(*launch.findings, finding))
        named_by, choice, flags = (*named_by, path), None, content.flags
        path, directories = _follow(content, path, candidate.line, directories)
        if any(os.path.realpath(path) == os.path.realpath(earlier) for earlier in named_by):
            raise InputError(f"{named_by[-1]} points back at {path}, so there is no config. Correct that line.")
