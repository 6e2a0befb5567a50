"""Wrapping functions of modules that the job has yet to import, and stopping the job where that fails."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from importlib.machinery import FileFinder, SourceFileLoader
from typing import Any, NoReturn

_SOURCES = (SourceFileLoader, [".py"])


def say(text: str, *, before: str = "") -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"{before}nvmebench: {text}", file=sys.stderr, flush=True)


def _exit(reason: str) -> NoReturn:
    say(reason)
    os._exit(1)


# Ends the job in a way that its script cannot catch. The watcher puts its own function here.
stop: Callable[[str], NoReturn] = _exit


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the real function first, and then its arguments."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(real, *args, **kwargs)

    setattr(owner, name, wrapped)


class _AfterImport:
    """A finder that leaves the finding to the others, and only adds to what their loader does."""

    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[Any], None]]] = {}
        # The modules with actions whose own code is still running. They are in sys.modules already.
        self.unfinished: set[str] = set()
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.actions or name in self._finding:
            return None
        self._finding.add(name)  # Another such finder may ask this one in turn.
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._finding.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, real: Callable[[Any], None], module: Any) -> None:
        name = module.__name__
        self.unfinished.add(name)
        try:
            real(module)
        finally:
            self.unfinished.discard(name)
        self.run(name, module)

    def run(self, name: str, module: Any) -> None:
        for action in self.actions.pop(name, ()):
            try:
                action(module)
            except Exception as error:
                stop(
                    f"This version of {name} lacks something that nvmebench relies on ({type(error).__name__}: "
                    f"{error}), so the job was stopped. Upgrade nvmebench, or install an earlier {name}."
                )


_FINDER = _AfterImport()


def _require_module(name: str, package: Any) -> None:
    """It is looked for without importing it, since the job may not need it."""
    if name in sys.modules or not getattr(package, "__file__", None):  # A folder of the user's has the package's name.
        return
    places = getattr(package, "__path__", [])
    for part in name.split(".")[1:]:
        spec = next(filter(None, (FileFinder(place, _SOURCES).find_spec(part) for place in places)), None)
        if places and spec is None:
            raise ModuleNotFoundError(f"it has no module {name}")
        places = (spec and spec.submodule_search_locations) or []


def after_import(name: str, action: Callable[[Any], None], *, is_optional: bool = False) -> None:
    """It runs before the importing code gets the module, and so before any `from module import name`.

    Unless it is optional, a module that has moved within its package stops the job once the package is imported.
    """
    _FINDER.actions.setdefault(name, []).append(action)
    if name in _FINDER.unfinished:
        return
    if name in sys.modules:
        _FINDER.run(name, sys.modules[name])
        return
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    if "." in name and not is_optional:
        after_import(name.partition(".")[0], functools.partial(_require_module, name))


def expect_actions(name: str) -> None:
    """Lets `after_import` wait for the module even if it is called in the middle of that module's import."""
    after_import(name, lambda module: None, is_optional=True)
