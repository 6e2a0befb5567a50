"""What the installed DeepSpeed, torch and transformers accept, read from their source without importing them."""

import ast
import math
import re
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nvmebench.zero.keys import OPTIMIZER, PARAM, ZERO

# The blocks that DeepSpeed validates with pydantic. In a release that has no such class, a block is not judged.
MODELS: dict[str, tuple[str, str]] = {
    ZERO: ("runtime/zero/config.py", "DeepSpeedZeroConfig"),
    PARAM: ("runtime/zero/offload_config.py", "DeepSpeedZeroOffloadParamConfig"),
    OPTIMIZER: ("runtime/zero/offload_config.py", "DeepSpeedZeroOffloadOptimizerConfig"),
    f"{ZERO}.leaf_module": ("runtime/zero/leaf_module_config.py", "DeepSpeedZeroLeafModuleConfig"),
    f"{ZERO}.zenflow": ("runtime/zenflow/zenflow_config.py", "ZenFlowConfig"),
    f"{ZERO}.reflow": ("runtime/reflow/reflow_config.py", "ReflowConfig"),
    "fp16": ("runtime/precision_config.py", "DeepSpeedFP16Config"),
    "bf16": ("runtime/precision_config.py", "DeepSpeedBF16Config"),
    "tensorboard": ("monitor/config.py", "TensorBoardConfig"),
    "wandb": ("monitor/config.py", "WandbConfig"),
    "csv_monitor": ("monitor/config.py", "CSVConfig"),
    "comet": ("monitor/config.py", "CometConfig"),
    "comms_logger": ("comm/config.py", "CommsLoggerConfig"),
    "hybrid_engine": ("runtime/config.py", "HybridEngineConfig"),
    "compile": ("compile/config.py", "CompileConfig"),
}
_ENUMS = {"ZeroStageEnum": (0, 1, 2, 3), "OffloadDeviceEnum": ("nvme", "cpu", "none")}


@dataclass(frozen=True)
class Accepted:
    # The field's own name, which its alias shares.
    name: str
    # The annotation without Optional.
    kind: str
    takes_null: bool = False
    # None where it is null, or is not written out.
    default: Any = None
    # By pydantic's names: ge, gt, le and lt.
    bounds: tuple[tuple[str, float], ...] = ()
    choices: tuple[Any, ...] = ()


@cache
def _source(package: str, file: str) -> str:
    spec = find_spec(package)
    try:
        return (Path(spec.origin).parent / file).read_text("utf-8") if spec and spec.origin else ""
    except (OSError, UnicodeError):
        return ""


@cache
def _statements(package: str, file: str) -> list[ast.stmt]:
    try:
        return ast.parse(_source(package, file)).body
    except SyntaxError:
        return []


def in_runtime(file: str, pattern: str) -> bool:
    """Whether this file of DeepSpeed's runtime/ matches. Refusals come and go, so no range of releases says it."""
    return bool(re.search(pattern, _source("deepspeed", f"runtime/{file}")))


def _classes(package: str, file: str) -> dict[str, list[ast.stmt]]:
    return {node.name: node.body for node in _statements(package, file) if isinstance(node, ast.ClassDef)}


def _assigned(package: str, file: str) -> dict[str, ast.expr]:
    nodes = _statements(package, file)
    return {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}


def _constant(node: ast.AST | None) -> Any:
    """Also the first argument of `Field(...)` and `pp_int(...)`."""
    if isinstance(node, ast.Call):
        return _constant(
            next(iter([*node.args, *(word.value for word in node.keywords if word.arg == "default")]), None)
        )
    return node.value if isinstance(node, ast.Constant) else None


def _field(node: ast.AnnAssign) -> dict[str, Accepted]:
    words = node.value.keywords if isinstance(node.value, ast.Call) else []
    given = {str(word.arg): _constant(word.value) for word in words}
    name, annotation, default = ast.unparse(node.target), ast.unparse(node.annotation), _constant(node.value)
    kind = (
        annotation[len("Optional[") : -1] if annotation.startswith("Optional[") else annotation.removesuffix(" | None")
    )
    choices: tuple[Any, ...] = _ENUMS.get(kind, ())
    if kind.startswith("Literal["):
        choices = tuple(part.value for part in ast.walk(node.annotation) if isinstance(part, ast.Constant))
    if kind == "int" and isinstance(default, float) and math.isfinite(default):
        default = int(default)
    bounds = tuple((word, given[word]) for word in ("ge", "gt", "le", "lt") if given.get(word) is not None)
    accepted = Accepted(name, kind, kind != annotation or kind == "Any", default, bounds, choices)
    return dict.fromkeys([name, given.get("alias") or name], accepted)


@cache
def accepted_keys(block: str) -> dict[str, Accepted]:
    """By field name and alias. Empty where DeepSpeed's source is not at hand."""
    file, name = MODELS[block]
    fields = (node for node in _classes("deepspeed", file).get(name, ()) if isinstance(node, ast.AnnAssign))
    return {key: accepted for node in fields for key, accepted in _field(node).items()}


@cache
def removed_keys() -> tuple[str, ...]:
    """The top-level keys of features that this release no longer has. It refuses them, whatever their value."""
    node = _assigned("deepspeed", "runtime/config.py").get("_REMOVED_TOP_LEVEL_CONFIG_KEYS")
    return tuple(map(_constant, node.keys)) if isinstance(node, ast.Dict) else ()


def _names(assigned: dict[str, ast.expr], name: str) -> tuple[str, ...]:
    """The strings in a list of constants, or of their names."""
    items = getattr(assigned.get(name), "elts", ())
    return tuple(str(_constant(assigned.get(ast.unparse(item), item))) for item in items)


@cache
def optimizer_types() -> tuple[tuple[str, ...], tuple[str, ...]]:
    """DeepSpeed's own, which it takes in any case of letters, and torch's."""
    own = _names(_assigned("deepspeed", "runtime/config.py"), "DEEPSPEED_OPTIMIZERS")
    return own, _names(_assigned("torch", "optim/__init__.py"), "__all__")


@cache
def optimizer_arguments(name: str) -> tuple[str, ...]:
    """What an optimizer class of DeepSpeed's or torch's takes besides the parameters. Empty if that is not known."""
    own = re.fullmatch("(Fused|DeepSpeedCPU)(.+)", name)
    package, file = "torch", f"optim/{name.lower()}.py"
    if own:
        kind = own[2].lower()
        package, file = "deepspeed", f"ops/{kind}/{'fused' if own[1] == 'Fused' else 'cpu'}_{kind}.py"
    for node in _classes(package, file).get(name, ()):
        if isinstance(node, ast.FunctionDef) and node.name == "__init__" and not node.args.kwarg:
            return tuple(argument.arg for argument in (*node.args.args[2:], *node.args.kwonlyargs))
    return ()


@cache
def scheduler_parameters() -> dict[str, dict[str, bool]]:
    """For each of DeepSpeed's own schedulers, whether each of its parameters must be given."""
    found = {}
    for name, body in _classes("deepspeed", "runtime/lr_schedules.py").items():
        for node in body:
            if isinstance(node, ast.FunctionDef) and node.name == "__init__" and not node.args.kwarg:
                names = [argument.arg for argument in node.args.args[2:]]
                found[name] = {each: index < len(names) - len(node.args.defaults) for index, each in enumerate(names)}
    return found


@cache
def torch_schedulers() -> tuple[str, ...]:
    return tuple(_classes("torch", "optim/lr_scheduler.py"))


@dataclass(frozen=True)
class Quantizer:
    """What transformers allows for a quantization method, whatever its settings."""

    never_trains: bool
    # Without adapters.
    may_train_in_full: bool
    # Whether from_pretrained can turn the model into an ordinary one.
    may_dequantize: bool


@cache
def quantizer(method: str) -> Quantizer | None:
    """None for a method that transformers does not know."""
    table = _assigned("transformers", "quantizers/auto.py").get("AUTO_QUANTIZER_MAPPING")
    rows = zip(table.keys, table.values, strict=True) if isinstance(table, ast.Dict) else ()
    name = next((ast.unparse(value) for key, value in rows if _constant(key) == method), None)
    for node in _statements("transformers", "quantizers/auto.py"):
        if isinstance(node, ast.ImportFrom) and any(alias.name == name for alias in node.names):
            file = f"quantizers/{node.module}.py"
            body = _classes("transformers", file).get(str(name), ())
            methods = {each.name: each for each in body if isinstance(each, ast.FunctionDef)}
            trainable = ast.walk(methods["is_trainable"]) if "is_trainable" in methods else ()
            answers = {_constant(each.value) for each in trainable if isinstance(each, ast.Return)}
            may_dequantize = "quantization_config.dequantize" in _source("transformers", file)
            return Quantizer(answers == {False}, "is_qat_trainable" in methods, may_dequantize)
    return None
