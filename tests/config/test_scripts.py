"""Edits of Python, shell scripts and templates, judged by running the result in Python or bash, or filling it in."""

import contextlib
import copy
import json
import pprint
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvmebench.config.document import Origin, parse_fragment, parse_text
from nvmebench.config.editor import Editor
from nvmebench.config.placeholders import Placeholder
from nvmebench.config.python_script import Module, dict_document, is_literal
from nvmebench.config.saving import unified_diff
from nvmebench.config.shell_script import Script
from nvmebench.errors import InputError

KEYS = st.sampled_from(["aio", "n", "z", "k2", "é"])
NEW_VALUES = st.sampled_from([8, False, "/mnt/é😀 #x", "a'b\"c", "$HOME `id` \\ \\$ \\\\"])
# Stands for a value that is filled in later, which is then 7.
HOLE = 987654321
SCALARS = st.none() | st.booleans() | st.integers(-9, 10**6) | st.just(HOLE) | st.text("ab {[,:#é😀", max_size=5)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3))
CONFIGS = st.dictionaries(KEYS, VALUES, min_size=1, max_size=4)
ACTIONS = st.sampled_from(["set", "remove", "lift", "rename"])


def prepared(data, action):
    if action == "set":
        return data
    return {key: value for key, value in data.items() if key != "aio"} | {"z": {"k2": HOLE, "aio": {"n": 1}}}


def act(editor, before, action, value):
    """Edits, and gives what the result should be."""
    expected = copy.deepcopy(before)
    if action == "set":
        editor.set(("aio", "n"), value)
        editor.set(("aio", "new"), True)
        editor.set(("top",), {"x": value})
        kept = expected["aio"] if isinstance(expected.get("aio"), dict) else {}
        return expected | {"aio": kept | {"n": value, "new": True}, "top": {"x": value}}
    moved = expected["z"].pop("aio")
    if action == "rename":
        editor.rename(("z", "aio"), "io")
        return expected | {"z": expected["z"] | {"io": moved}}
    getattr(editor, action)(("z", "aio"))
    return expected | ({"aio": moved} if action == "lift" else {})


def same(a, b):
    return json.dumps(a, sort_keys=True) == json.dumps(b, sort_keys=True)


def only_added_to(before, after):
    remaining = iter(after)
    return all(character in remaining for character in before)


def as_python(value, indent, *, calls, trailing):
    if not isinstance(value, dict):
        return repr(value)
    inner = indent + "    "
    members = [
        f"{inner}{f'{key}=' if calls else f'{key!r}: '}{as_python(item, inner, calls=calls, trailing=trailing)}"
        for key, item in value.items()
    ]
    lines = ",  # note\n".join(members) + ("," if trailing and members else "")
    return f"dict(\n{lines}\n{indent})" if calls else f"{{\n{lines}\n{indent}}}"


PYTHON_STYLES = st.sampled_from(
    [
        repr,
        lambda data: pprint.pformat(data, width=20, sort_dicts=False),
        lambda data: as_python(data, "", calls=False, trailing=True),
        lambda data: as_python(data, "", calls=False, trailing=False).replace("    ", "\t"),
        lambda data: as_python(data, "", calls=True, trailing=True),
        lambda data: "dict(" + ", ".join(f"{key}={value!r}" for key, value in data.items()) + ")",
    ]
)
EXPRESSIONS = st.sampled_from(["seven", "(seven)", "(  # why\n3 + 4\n)", "max(1,\n 7)", "7 if seven else 0", "14 // 2"])


def python_document(text):
    module = Module(text, Origin(Path("c.py")))
    return dict_document(module, next(filter(is_literal, module.nodes)))


def run_python(text):
    names = {}
    exec(text, names)
    return names["config"]


@given(CONFIGS, PYTHON_STYLES, EXPRESSIONS, st.sampled_from(["\n", "\r\n"]), ACTIONS, NEW_VALUES)
def test_an_edited_dict_evaluates_to_the_intended_values(data, style, expression, newline, action, value):
    head, tail = f"seven = 7  # é😀{newline}'é'; config = ", f"  # end{newline}other = {{'aio': 1}}"
    text = head + style(prepared(data, action)).replace(str(HOLE), expression).replace("\n", newline) + tail
    editor = Editor(python_document(text))
    expected = act(editor, run_python(text), action, value)
    after = editor.finish()
    assert same(run_python(after), expected)
    assert after.startswith(head) and after.endswith(tail)
    assert set(re.findall(r"\r?\n", after)) == {newline}
    if action != "set" or "aio" not in data:
        assert (after.count("# note"), after.count("seven")) == (text.count("# note"), text.count("seven"))
    if action == "set":
        assert "aio" in data or only_added_to(text, after)
        again = Editor(python_document(after))
        act(again, expected, action, value)
        assert again.finish() == after


INDENTS = st.sampled_from([None, 2, "\t"])
# How a script starts and ends a text, and how it can spell a 7 in there.
SHELL_FORMS = st.sampled_from(
    [
        ("cat <<EOF\n", "\nEOF\n", "$N"),
        ("cat<<E>/dev/stdout\n", "\nE", '${M:-$(echo "7")}'),
        ("if true; then\n\tcat <<-EOT | cat\n\t", "\n\tEOT\nfi\n", "$((N * 1))"),
        ("X=$(cat << END # why\n", '\nEND\n)\nprintf %s "$X"', "`echo 7`"),
        ("cat <<'EOF'\n", "\nEOF\n", "7"),
        ("printf %s '", "' # done\n", "7"),
    ]
)


def shell_document(text):
    (embedded,) = Script(text, Origin(Path("c.sh"), placeholders=True)).embedded
    return embedded, parse_fragment(text[embedded.start : embedded.end], embedded.origin, "hjson")


@given(CONFIGS, SHELL_FORMS, INDENTS, ACTIONS, NEW_VALUES)
def test_an_edited_shell_script_prints_the_intended_json(data, form, indent, action, value):
    head, tail, seven = form
    body = json.dumps(prepared(data, action), indent=indent, ensure_ascii=False)
    text = f"# é😀 isn't <<NOT\nN=$((14 >> 1 << 0))\n{head}{body.replace(str(HOLE), seven)}{tail}"
    embedded, document = shell_document(text)
    editor = Editor(document)
    expected = act(editor, json.loads(body.replace(str(HOLE), "7")), action, value)
    after = text[: embedded.start] + editor.finish() + text[embedded.end :]
    assert same(json.loads(subprocess.check_output(["bash", "-c", after])), expected)
    if action == "set" and "aio" not in data:
        assert only_added_to(text, after)


SPELLINGS = [
    "STAGE",
    "$S",
    "${S}",
    "${S:-${T}}",
    "{{ s }}",
    '{{ s | default("3") }}',
    "{s}",
    "@S@",
    "<s>",
    "__S__",
    "%(s)d",
]


@given(CONFIGS, st.sampled_from(SPELLINGS), INDENTS, ACTIONS, NEW_VALUES)
def test_a_template_that_was_valid_json_once_filled_in_still_is(data, spelling, indent, action, value):
    body = json.dumps(prepared(data, action), indent=indent, ensure_ascii=False)
    text = body.replace(str(HOLE), spelling)
    editor = Editor(parse_text(text, Path("c.json"), placeholders=True))
    expected = act(editor, json.loads(text.replace(spelling, "7")), action, value)
    assert same(json.loads(editor.finish().replace(spelling, "7")), expected)


@pytest.mark.parametrize("spelling", [*SPELLINGS, '"${S}"', '"ZERO_STAGE"', "1${ZEROS}", "zero_stage", "N"])
def test_a_placeholder_is_an_unknown_value_and_hides_none_of_its_neighbours(spelling):
    data = parse_text(f'{{"a": {spelling}, "b": 1e3, "c": "x"}}', Path("c.json"), placeholders=True).data
    assert data == {"a": spelling.strip('"'), "b": 1000, "c": "x"}
    assert [isinstance(value, Placeholder) for value in data.values()] == [True, False, False]


@settings(max_examples=settings.default.max_examples * 3)
@given(st.text("{}[](),:=\"'aioN1 \n#$*\\<E", max_size=30), st.sampled_from(["py", "sh", "json", "yaml"]))
def test_any_script_or_template_is_edited_correctly_or_refused_clearly(noise, kind):
    def read(text):
        if kind == "py":
            module = Module(text, Origin(Path("c.py")))
            return next((dict_document(module, node) for node in module.nodes if is_literal(node)), None)
        origin = Origin(Path("c"), placeholders=True, shell_expands=kind == "sh")
        return parse_fragment(text, origin, "yaml" if kind == "yaml" else "hjson")

    with contextlib.suppress(InputError):
        document = read(f"a: {noise}" if kind == "yaml" else f'{{"a": {noise}}}')
        if document and isinstance(document.data, dict):
            editor = Editor(document)
            editor.set(("aio", "n"), 8)
            assert read(editor.finish()).data == document.data | {"aio": editor.data["aio"]}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("c = {'a': 1}", "c = {'a': 1, 'aio': {'on': True}}"),
        ("c = dict(a='x')", "c = dict(a='x', aio=dict(on=True))"),
        ("c = dict(aio=dict())", "c = dict(aio=dict(on=True))"),
        ('c = {\n  "a": 1  # why\n}', 'c = {\n  "a": 1,  # why\n  "aio": {\n    "on": True\n  }\n}'),
        ('c = {\n\t"a": {"b": 1},\n}', 'c = {\n\t"a": {"b": 1},\n\t"aio": {\n\t\t"on": True,\n\t},\n}'),
        ("c = {'aio': {'on': 0, 'on': (not\n 1)}}", "c = {'aio': {'on': 0, 'on': True}}"),
    ],
)
def test_new_python_follows_the_files_style(before, after):
    editor = Editor(python_document(before))
    editor.set(("aio", "on"), True)
    assert editor.finish() == after


def test_braces_in_a_string_are_no_placeholder_for_the_text_after_it():
    text = '{"a": {"b": "{{"}} // not strict JSON'
    assert parse_text(text, Path("c.json"), placeholders=True).data == {"a": {"b": "{{"}}


def test_arithmetic_is_worked_out_and_nothing_else_is_run():
    text = "{'a': 4 * 2**20, 'b': int(1e8), 'c': -1, 'd': 9**9**9, 'e': 1 / 0, 'f': open('ran', 'w'), 'g': 'x' * 9}"
    data = python_document(text).data
    assert [value for value in data.values() if not isinstance(value, Placeholder)] == [4194304, 100000000, -1]
    assert not Path("ran").exists()


LINES = st.lists(st.sampled_from("abc"), max_size=40).map(lambda lines: "".join(f"{line}\n" for line in lines))


@given(LINES, LINES)
def test_a_diff_turns_the_old_text_into_the_new(before, after):
    old, new, position = before.splitlines(), [], 0
    for line in unified_diff(before, after, "a", "b").splitlines()[2:]:
        if hunk := re.match(r"@@ -(\d+)(,0)?", line):
            start = int(hunk[1]) if hunk[2] else int(hunk[1]) - 1
            new, position = new + old[position:start], start
            continue
        if line[0] in " -":
            assert old[position] == line[1:]
            position += 1
        if line[0] in " +":
            new.append(line[1:])
    assert new + old[position:] == after.splitlines()
