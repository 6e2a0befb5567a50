"""What a Python file says without running it: its constants, its imports and its dict literals."""

import ast
import operator
import re
import warnings
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any

from nvmebench.config.document import Document, KeyPath, Origin
from nvmebench.config.placeholders import AssignedLater, Placeholder
from nvmebench.config.spans import Block, Member, skip_trivia
from nvmebench.errors import InputError

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
# Keeps `9**9**9` from taking the machine's memory.
_MAX_OPERAND, _MAX_EXPONENT = 2**64, 64
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
# A variable: the function that it is local to, or None, and its name. An attribute is spelled as `self.config`.
Variable = tuple[ast.AST | None, str]


class NotConstant(Exception):
    pass


def constant(node: ast.AST) -> Any:
    """A literal, or arithmetic on numbers such as `4 * 2**20` and `int(1e8)`."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str | int | float | None):
        return node.value
    function: Callable[..., Any] | None = None
    operands: list[ast.expr] = []
    if isinstance(node, ast.BinOp):
        function, operands = _OPERATORS.get(type(node.op)), [node.left, node.right]
    elif isinstance(node, ast.UnaryOp):
        function, operands = _OPERATORS.get(type(node.op)), [node.operand]
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and len(node.args) == 1:
        function, operands = {"int": int, "float": float}.get(node.func.id), node.args
    numbers = [constant(operand) for operand in operands] if function else []
    if not function or not all(isinstance(number, int | float) and abs(number) < _MAX_OPERAND for number in numbers):
        raise NotConstant
    if function in (operator.pow, operator.lshift) and not (numbers[0] >= 0 and abs(numbers[1]) <= _MAX_EXPONENT):
        raise NotConstant
    try:
        return function(*numbers)
    except (ArithmeticError, TypeError, ValueError):
        raise NotConstant from None


def string_of(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def callee(node: ast.AST | None) -> str:
    """The last name of what a call calls, as `Trainer` in `pl.Trainer(...)`."""
    function = node.func if isinstance(node, ast.Call) else None
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")


def entries(node: ast.AST) -> list[tuple[str | None, ast.expr]] | None:
    """Those of `{...}` or `dict(...)`. The key is None for `**other`, and where it is not a string."""
    if isinstance(node, ast.Dict):
        return [(string_of(key), value) for key, value in zip(node.keys, node.values, strict=True)]
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "dict":
        return [*((None, value) for value in node.args), *((word.arg, word.value) for word in node.keywords)]
    return None


def is_literal(node: ast.AST) -> bool:
    """A dict all of whose keys are written out."""
    found = entries(node)
    return found is not None and all(key is not None for key, _ in found)


class Module:
    def __init__(self, text: str, origin: Origin) -> None:
        self.text, self.origin = text, origin
        # Lone surrogates stand for bytes that are not UTF-8. Python also takes a lone carriage return for a line end.
        self._lines = re.findall(r"[^\n]*\n?", re.sub("\r(?!\n)", "\n", re.sub("[\ud800-\udfff]", "?", text)))
        self._starts = [0, *accumulate(map(len, self._lines))]
        self._byte_ends: dict[int, list[int]] = {}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse("".join(self._lines))
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise InputError(
                f"{origin.at(getattr(error, 'lineno', None))}: {getattr(error, 'msg', 'too deeply nested')}. Correct "
                "the Python there or, if it needs a newer Python, run nvmebench with the job's own."
            ) from None
        self.parents: dict[ast.AST, ast.AST] = {}
        self.scopes: dict[ast.AST, ast.AST | None] = {}
        self.nodes = list(self._walk(tree))
        self._locals = {(self.scopes[node], name) for node in self.nodes if (name := self._binds(node))}
        self._locals -= {
            (self.scopes[node], name)
            for node in self.nodes
            if isinstance(node, ast.Global | ast.Nonlocal)
            for name in node.names
        }
        # The dicts whose keys are taken into another, as by `{**node}`.
        self.merged = {value for node in self.nodes for key, value in entries(node) or () if key is None}
        self.functions = {node.name: node for node in self.nodes if isinstance(node, ast.FunctionDef)}
        self.calls: dict[str, list[ast.Call]] = defaultdict(list)
        self.mentions: dict[Variable, list[ast.AST]] = defaultdict(list)
        for node in self.nodes:
            if variable := self.variable(node):
                self.mentions[variable].append(node)
            elif isinstance(node, ast.Call):
                self.calls[callee(node)].append(node)

    def _walk(self, tree: ast.AST) -> Iterator[ast.AST]:
        """Notes each node's parent and function. Constants, which are most of a large file, are left out."""
        stack: list[tuple[ast.AST, ast.AST | None]] = [(tree, None)]
        while stack:
            node, scope = stack.pop()
            self.scopes[node] = scope
            yield node
            for child in reversed(list(ast.iter_child_nodes(node))):
                if not isinstance(child, ast.Constant | ast.expr_context):
                    self.parents[child] = node
                    stack.append((child, node if isinstance(node, _FUNCTIONS) else scope))

    @staticmethod
    def _binds(node: ast.AST) -> str | None:
        if isinstance(node, ast.arg):
            return node.arg
        return node.id if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) else None

    def variable(self, node: ast.AST) -> Variable | None:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            return None, f"{node.value.id}.{node.attr}"
        if not isinstance(node, ast.Name | ast.arg):
            return None
        name, scope = node.id if isinstance(node, ast.Name) else node.arg, self.scopes[node]
        while scope is not None and (scope, name) not in self._locals:
            scope = self.scopes[scope]
        return scope, name

    def home_of(self, call: ast.Call) -> str | None:
        """The module that the called class comes from, or "" for this file. None if no import says."""
        first = self.source(call.func).partition(".")[0]
        return self._homes.get(first)

    @cached_property
    def _homes(self) -> dict[str, str]:
        homes = {}
        for node in self.nodes:
            if isinstance(node, ast.ClassDef):
                homes[node.name] = ""
            elif isinstance(node, ast.Import):
                homes |= {each.asname or each.name.partition(".")[0]: each.name for each in node.names}
            elif isinstance(node, ast.ImportFrom):
                homes |= {each.asname or each.name: "." * node.level + (node.module or "") for each in node.names}
        return homes

    def assigned(self, target: ast.AST) -> ast.expr | None:
        """The value, if this is the left side of an assignment."""
        statement = self.parents[target]
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value is not target:
            return statement.value
        return None

    def only_value(self, node: ast.AST) -> ast.AST:
        """What a variable holds, if it is assigned once. Any other node is returned as it is."""
        variable = self.variable(node)
        mentions = self.mentions[variable] if variable else []
        stores = [mention for mention in mentions if not isinstance(getattr(mention, "ctx", None), ast.Load)]
        return (self.assigned(stores[0]) if len(stores) == 1 else None) or node

    def _position(self, line: int, byte: int) -> int:
        """The tree counts columns in bytes of UTF-8."""
        if self._lines[line - 1].isascii():
            return self._starts[line - 1] + byte
        if line not in self._byte_ends:
            self._byte_ends[line] = list(accumulate(len(character.encode()) for character in self._lines[line - 1]))
        return self._starts[line - 1] + bisect_right(self._byte_ends[line], byte)

    def start(self, node: Any) -> int:
        return self._position(node.lineno, node.col_offset)

    def end(self, node: Any) -> int:
        return self._position(node.end_lineno, node.end_col_offset)

    def source(self, node: ast.AST) -> str:
        return " ".join(self.text[self.start(node) : self.end(node)].split())

    def line(self, node: Any) -> int:
        return int(self.origin.first_line + node.lineno - 1)


def nested_literal(module: Module, node: ast.AST) -> ast.AST | None:
    """The dict that is written here, or that a variable holds which has no other use."""
    variable = module.variable(node)
    if variable and len(module.mentions[variable]) == 2:
        value = module.only_value(node)
        node = value if module.end(value) < module.start(node) else node
    return node if is_literal(node) else None


def _always_assigned(module: Module, node: ast.AST) -> ast.AST:
    """The value of a name that is assigned once, and not in a branch. Any other node is returned as it is."""
    if not isinstance(node, ast.Name) or "exec" in module.calls or "globals" in module.calls:
        return node
    value = module.only_value(node)
    mentions = module.mentions[module.variable(node) or (None, "")]
    statements = (module.parents[each] for each in mentions if module.assigned(each) is value)
    return value if any(isinstance(module.parents[each], ast.Module | ast.FunctionDef) for each in statements) else node


def value_of(module: Module, node: ast.AST, *, fills_variables: bool = False) -> Any:
    """Whatever needs the program to run is a placeholder."""
    literal = nested_literal(module, node)
    if literal:
        return {key: value_of(module, value, fills_variables=fills_variables) for key, value in entries(literal) or ()}
    if isinstance(node, ast.List | ast.Tuple):
        return [value_of(module, item, fills_variables=fills_variables) for item in node.elts]
    try:
        return constant(_always_assigned(module, node) if fills_variables else node)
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

    fills = module.origin.fills_variables
    data = value_of(module, literal, fills_variables=fills)
    document = Document(module.text, module.origin, "python", data, lambda: _block(module, literal), parse_again)
    return replace(document, start=module.start(literal), unfilled=value_of(module, literal) if fills else None)
