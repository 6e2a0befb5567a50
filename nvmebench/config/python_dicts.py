"""A dict literal in a Python file as a document that can be read and edited."""

import ast
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nvmebench.config.document import Document, KeyPath
from nvmebench.config.placeholders import AssignedLater, Placeholder
from nvmebench.config.python_syntax import Module, NotConstant, constant, entries, is_literal
from nvmebench.config.spans import Block, Member, skip_trivia
from nvmebench.errors import InputError


def nested_literal(module: Module, node: ast.AST) -> ast.AST | None:
    """The dict that is written here, or that a variable holds which has no other use."""
    variable = module.variable(node)
    if variable and len(module.mentions[variable]) == 2:
        value = module.only_value(node)
        node = value if module.end(value) < module.start(node) else node
    return node if is_literal(node) else None


def value_of(module: Module, node: ast.AST) -> Any:
    """Whatever needs the program to run is a placeholder."""
    literal = nested_literal(module, node)
    if literal:
        return {key: value_of(module, value) for key, value in entries(literal) or ()}
    if isinstance(node, ast.List | ast.Tuple):
        return [value_of(module, item) for item in node.elts]
    try:
        return constant(node)
    except (NotConstant, RecursionError):
        return Placeholder(module.source(node))


def _member(module: Module, name: str, start: int, key_end: int, value: ast.AST) -> Member:
    """The tree leaves out brackets around a value."""
    text = module.text
    value_start = position = skip_trivia(text, skip_trivia(text, key_end) + 1)
    end = module.end(value)
    while position < module.start(value) and text[position] == "(":
        position, end = skip_trivia(text, position + 1), skip_trivia(text, end) + 1
    literal = nested_literal(module, value)
    return Member(name, start, key_end, value_start, end, _block(module, literal) if literal else None)


def _block(module: Module, node: Any) -> Block:
    if isinstance(node, ast.Dict):
        block = Block("braces", module.start(node), module.end(node))
        for key, value in zip(node.keys, node.values, strict=True):
            assert isinstance(key, ast.Constant)
            block.members.append(_member(module, str(key.value), module.start(key), module.end(key), value))
        return block
    block = Block("call", skip_trivia(module.text, module.end(node.func)), module.end(node))
    for word in node.keywords:
        start = module.start(word)
        block.members.append(_member(module, word.arg, start, start + len(word.arg), word.value))
    return block


def with_changes(document: Document, changes: Mapping[KeyPath, int]) -> Document:
    """`changes` has the line on which the program changes each path, whose value is then unknown."""
    for path, line in sorted(changes.items()):
        holder, keys = document.data, list(path)
        while len(keys) > 1 and isinstance(holder.get(keys[0]), dict):
            holder = holder[keys.pop(0)]
        if keys and not isinstance(holder.get(keys[0]), AssignedLater):
            holder[keys[0]] = AssignedLater(f"set on line {line}")
    return replace(document, parse_again=lambda text, start: with_changes(document.parse_again(text, start), changes))


def dict_document(module: Module, literal: ast.AST) -> Document:
    def parse_again(text: str, start: int) -> Document:
        edited = Module(text, module.origin)
        for node in edited.nodes:
            if is_literal(node) and edited.start(node) == start:
                return dict_document(edited, node)
        raise InputError("the dict is gone")

    data = value_of(module, literal)
    return Document(
        module.text, module.origin, "python", data, lambda: _block(module, literal), parse_again, module.start(literal)
    )
