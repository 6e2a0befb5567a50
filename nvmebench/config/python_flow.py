"""Where each dict of a Python file goes, and what changes it on the way.

The order of statements and the conditions around them are not followed, so a change that may happen counts.
"""

import ast
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from nvmebench.config.document import KeyPath
from nvmebench.config.python_script import Module, Variable, callee, entries, string_of

_COPIES = ("copy", "deepcopy", "dict", "tuned_config", "create")
_READS_KEY, _CHANGES_KEY = ("get", "setdefault"), ("setdefault", "pop")


@dataclass
class Flow:
    # The line that changes each path. The empty path stands for keys that cannot be told.
    changes: dict[KeyPath, int] = field(default_factory=dict)
    # The calls that get the whole dict, each with the argument's name.
    calls: list[tuple[ast.Call, str | None]] = field(default_factory=list)


def _path_of(key: str | None) -> KeyPath:
    return () if key is None else (key,)


def _merged_keys(node: ast.AST, skip: ast.AST | None = None) -> Iterator[KeyPath]:
    found = entries(node)
    for key, value in [(None, node)] if found is None else found:
        if value is not skip:
            yield _path_of(key)


def _changed_by(module: Module, node: ast.AST) -> Iterator[KeyPath]:
    """The keys of the dict `node` that the expression around it changes."""
    parent = module.parents[node]
    outer = module.parents.get(parent)
    if isinstance(parent, ast.Subscript) and parent.value is node and not isinstance(parent.ctx, ast.Load):
        yield _path_of(string_of(parent.slice))
    elif isinstance(parent, ast.AugAssign) and parent.target is node:
        yield from _merged_keys(parent.value)
    elif isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.BitOr):
        yield from _merged_keys(parent.right if parent.left is node else parent.left)
    elif node in module.merged:
        yield from _merged_keys(parent, skip=node)
    elif isinstance(parent, ast.Attribute) and isinstance(outer, ast.Call) and outer.func is parent:
        if parent.attr == "update":
            yield from (key for argument in outer.args for key in _merged_keys(argument))
            yield from (_path_of(word.arg) for word in outer.keywords)
        elif parent.attr in _CHANGES_KEY and outer.args:
            yield _path_of(string_of(outer.args[0]))


def _passes_on(module: Module, node: ast.AST) -> bool:
    """Whether the expression around the dict gives that dict, a copy of it, or one with more keys."""
    parent = module.parents[node]
    is_operand = isinstance(parent, ast.IfExp | ast.BoolOp | ast.BinOp)
    return is_operand or callee(parent) in _COPIES or node in module.merged


class _Tracer:
    def __init__(self, module: Module) -> None:
        self._module = module
        self.seen: set[ast.AST] = set()
        self._variables: set[Variable] = set()

    def _mentions(self, variable: Variable | None, path: KeyPath) -> Iterator[tuple[ast.AST, KeyPath]]:
        if variable and variable not in self._variables:
            self._variables.add(variable)
            yield from ((node, path) for node in self._module.mentions[variable])

    def _parameter(self, call: ast.Call, argument: ast.AST) -> Variable | None:
        """Where a function of this file receives the argument."""
        function = self._module.functions.get(callee(call))
        if function is None:
            return None
        if isinstance(argument, ast.keyword):
            return (function, argument.arg) if argument.arg else None
        names = [parameter.arg for parameter in function.args.args if parameter.arg not in ("self", "cls")]
        name = dict(zip(call.args, names, strict=False)).get(argument)  # type: ignore[call-overload]
        return (function, name) if name else None

    def _next(self, node: ast.AST, path: KeyPath, flow: Flow) -> Iterator[tuple[ast.AST, KeyPath]]:
        """The other expressions that stand for the dict at `path`, or for a part of it."""
        module = self._module
        parent = module.parents[node]
        outer = module.parents.get(parent)
        if isinstance(parent, ast.Assign | ast.AnnAssign) and parent.value is node:
            for target in parent.targets if isinstance(parent, ast.Assign) else [parent.target]:
                yield from self._mentions(module.variable(target), path)
                if isinstance(owner := module.parents.get(parent), ast.ClassDef) and isinstance(target, ast.Name):
                    for name in ("self", "cls", owner.name):
                        yield from self._mentions((None, f"{name}.{target.id}"), path)
        elif isinstance(parent, ast.Return):
            name = getattr(module.scopes[parent], "name", "")
            yield from ((call, path) for call in module.calls.get(name, ()))
        elif isinstance(parent, ast.Subscript) and (key := string_of(parent.slice)):
            yield parent, (*path, key)
        elif isinstance(parent, ast.Attribute) and isinstance(outer, ast.Call):
            if parent.attr in _READS_KEY and outer.args and (key := string_of(outer.args[0])):
                yield outer, (*path, key)
            elif parent.attr == "copy":
                yield outer, path
        elif _passes_on(module, node):
            yield parent, path
        elif isinstance(call := outer if isinstance(parent, ast.keyword) else parent, ast.Call):
            yield from self._mentions(self._parameter(call, parent if call is outer else node), path)
            if not path:
                flow.calls.append((call, getattr(parent, "arg", None)))

    def trace(self, literal: ast.AST) -> Flow:
        flow = Flow()
        self._variables = set()
        seen, stack = {literal}, [(literal, KeyPath())]
        while stack:
            node, path = stack.pop()
            for key in _changed_by(self._module, node):
                flow.changes.setdefault(path + key, self._module.line(node))
            for found in self._next(node, path, flow):
                if found[0] not in seen:
                    seen.add(found[0])
                    stack.append(found)
        self.seen |= seen
        return flow


def _changes_through_holders(
    node: ast.AST, holders: Mapping[ast.AST, tuple[ast.AST, str]], flows: Mapping[ast.AST, Flow]
) -> dict[KeyPath, int]:
    """As by `settings["deepspeed"]["aio"] = ...`. `holders` has the dict and the key of each value."""
    changes: dict[KeyPath, int] = {}
    prefix = KeyPath()
    while found := holders.get(node):
        node, prefix = found[0], (found[1], *prefix)
        outer = flows[node].changes if node in flows else {}
        changes |= {path[len(prefix) :]: line for path, line in outer.items() if path[: len(prefix)] == prefix}
    return changes


def trace(
    module: Module, literals: Collection[ast.AST], identifying_keys: Collection[str]
) -> tuple[dict[ast.AST, Flow], dict[KeyPath, int]]:
    """Each literal's flow, and the changes under `identifying_keys` in dicts that cannot be traced to a literal."""
    tracer = _Tracer(module)
    flows: dict[ast.AST, Flow] = {}
    by_variable: dict[object, Flow] = {}
    for literal in literals:
        parent = module.parents[literal]
        targets = parent.targets if isinstance(parent, ast.Assign) else []
        key = (module.variable(targets[0]) if len(targets) == 1 else None) or literal
        if key not in by_variable:
            by_variable[key] = tracer.trace(literal)
        flows[literal] = by_variable[key]
    holders: dict[ast.AST, tuple[ast.AST, str]] = {
        value: (node, name) for node in module.nodes for name, value in entries(node) or () if name
    }
    flows = {
        literal: Flow(_changes_through_holders(literal, holders, flows) | flow.changes, flow.calls)
        for literal, flow in flows.items()
    }
    untraced: dict[KeyPath, int] = {}
    for node in module.nodes:
        if not isinstance(node, ast.Subscript) or node.value in tracer.seen:
            continue
        if (name := string_of(node.slice)) and name in identifying_keys:
            changes = _Tracer(module).trace(node).changes if isinstance(node.ctx, ast.Load) else {(): module.line(node)}
            untraced |= {(name, *path): line for path, line in changes.items()}
    return flows, untraced
