"""Python imports this at start-up, from the front of PYTHONPATH. It then runs the `sitecustomize` that it hides.

A trial launch has a symbolic link to this file in a folder of its own.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

_PACKAGE = "_nvmebench_runtime"
_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _start() -> None:
    if _PACKAGE not in sys.modules:
        source = os.path.join(os.path.dirname(os.path.dirname(os.path.realpath(__file__))), "__init__.py")
        spec = importlib.util.spec_from_file_location(_PACKAGE, source)
        assert spec and spec.loader
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_PACKAGE])
    importlib.import_module(_PACKAGE + ".startup").start(_FOLDER)


def _run_the_next() -> None:
    """Only later entries are searched, since the next one may be this file again."""
    entries = list(dict.fromkeys(map(os.path.abspath, sys.path)))
    spec = importlib.machinery.PathFinder.find_spec(__name__, entries[entries.index(_FOLDER) + 1 :])
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    # A job's script may call a system tool whose Python is too old for DeepSpeed, and so has nothing to repair.
    if sys.version_info >= (3, 8):  # noqa: UP036
        try:
            _start()
        except Exception as error:  # Python would print this and go on, and the job would run without nvmebench.
            print(f"nvmebench cannot load into {sys.executable}: {error!r}", file=sys.stderr, flush=True)
            os._exit(1)
    _run_the_next()
