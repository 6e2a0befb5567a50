"""The keys that the installed DeepSpeed accepts under zero_optimization, read from its source without importing it."""

import ast
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from nvmebench.dsconfig.document import KeyPath
from nvmebench.dsconfig.job import OPTIMIZER, PARAM, ZERO

_CLASSES: dict[KeyPath, tuple[str, str]] = {
    (ZERO,): ("config.py", "DeepSpeedZeroConfig"),
    PARAM: ("offload_config.py", "DeepSpeedZeroOffloadParamConfig"),
    OPTIMIZER: ("offload_config.py", "DeepSpeedZeroOffloadOptimizerConfig"),
}


@cache
def accepted_keys(block: KeyPath) -> dict[str, str]:
    """Each field name and alias, with its annotation. Empty where DeepSpeed's source is not at hand."""
    file, name = _CLASSES[block]
    spec = find_spec("deepspeed")
    path = Path(spec.origin).parent / "runtime/zero" / file if spec and spec.origin else None
    keys: dict[str, str] = {}
    for node in ast.parse(path.read_bytes()).body if path and path.exists() else ():
        for field in node.body if isinstance(node, ast.ClassDef) and node.name == name else ():
            if isinstance(field, ast.AnnAssign):
                aliases = (k.value for k in ast.walk(field) if isinstance(k, ast.keyword) and k.arg == "alias")
                names = [ast.unparse(field.target), *(str(a.value) for a in aliases if isinstance(a, ast.Constant))]
                keys |= dict.fromkeys(names, ast.unparse(field.annotation))
    return keys
