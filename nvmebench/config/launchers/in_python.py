"""The configs in a Python file, and what its calls show of the launcher and the job.

A config may be a dict literal, JSON in a string, or the arguments of a launcher's class.
"""

import ast
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from nvmebench.config.document import AT_RUN_TIME, KeyPath, Origin, parse_fragment
from nvmebench.config.launchers import accelerate, lightning, trainers
from nvmebench.config.launchers.accelerate_launch import FLAT_KEYS
from nvmebench.config.launchers.found import (
    CERTAIN_KEYS,
    FRAMEWORKS,
    IDENTIFYING_KEYS,
    ZERO,
    FoundConfig,
    Launch,
    LauncherOptions,
    Pointer,
    Unreadable,
    Written,
    count_of,
    generated,
)
from nvmebench.config.launchers.lookalikes import other_class
from nvmebench.config.placeholders import Placeholder
from nvmebench.config.python_flow import Flow, trace
from nvmebench.config.python_script import (
    Module,
    callee,
    dict_document,
    entries,
    is_literal,
    nested_literal,
    string_of,
    value_of,
    with_changes,
)
from nvmebench.config.spans import is_strict_json
from nvmebench.findings import Finding

_PLUGIN = "DeepSpeedPlugin"
_TRAINS = ("backward", "train_batch", "fit", "train", "step")
_INFERS = ("generate", "predict", "evaluate", "validate", "test", "no_grad", "inference_mode")
_BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.Match)
# The argument in which each function or class takes a config. Those of transformers' kind take it as `deepspeed`.
_TAKERS = {
    "initialize": ("config", "config_params"),
    "Init": ("config_dict_or_path", "config"),
    "HfDeepSpeedConfig": ("config_file_or_dict", None),
    _PLUGIN: ("hf_ds_config", None),
    lightning.STRATEGY: ("config",),
}
# The packages whose classes of these names are the ones that nvmebench knows.
_HOMES = {
    **dict.fromkeys((lightning.STRATEGY, "Trainer", "Fabric"), lightning.PACKAGES),
    **dict.fromkeys(("TrainingArguments", "Seq2SeqTrainingArguments"), ("transformers",)),
    _PLUGIN: ("accelerate",),
}


def _is_known_class(module: Module, call: ast.Call) -> bool:
    """A class of another package, or of the file itself, may have other arguments and defaults under the same name."""
    home = module.home_of(call)
    return callee(call) in _HOMES and (home is None or home.startswith(_HOMES[callee(call)]))


def _arguments_of(module: Module, call: ast.Call) -> dict[str, Any]:
    return {word.arg: value_of(module, word.value) for word in call.keywords if word.arg}


def _has_hidden_arguments(call: ast.Call) -> bool:
    return bool(call.args) or any(word.arg is None for word in call.keywords)


def _settings(module: Module, call: ast.Call) -> dict[str, Any]:
    """The arguments, also where a variable that is assigned once holds one."""
    return {word.arg: value_of(module, module.only_value(word.value)) for word in call.keywords if word.arg}


def _is_conditional(module: Module, node: ast.AST) -> bool:
    while parent := module.parents.get(node):
        is_main = isinstance(parent, ast.If) and "__name__" in module.source(parent.test)
        if isinstance(parent, _BRANCHES) and not is_main:
            return True
        node = parent
    return False


def _only_call(module: Module, name: str) -> ast.Call | None:
    """One that stands in a branch may not be made."""
    calls = module.calls.get(name, ())
    return calls[0] if len(calls) == 1 and not _is_conditional(module, calls[0]) else None


def _lora_rank(module: Module) -> int | None:
    call = _only_call(module, "LoraConfig")
    if not call or any(_is_conditional(module, use) for use in module.calls.get("get_peft_model", ())):
        return None
    default = None if _has_hidden_arguments(call) else trainers.DEFAULT_LORA_RANK
    return count_of(_settings(module, call).get("r", default))


def _inference(module: Module) -> bool | None:
    """The loop may be in another file, so a file that makes an optimizer is not taken for inference."""
    if any(name in module.calls for name in _TRAINS):
        return False if "backward" in module.calls or "fit" in module.calls else None
    words = (word.arg for call in module.calls.get("initialize", ()) for word in call.keywords)
    has_optimizer = not {"optimizer", "model_parameters"}.isdisjoint(words) or any("Adam" in n for n in module.calls)
    return True if not has_optimizer and any(name in module.calls for name in _INFERS) else None


def _with_job(module: Module, launch: Launch) -> Launch:
    """Adds what the file does to its model. Of a file that only holds a config, there is nothing to add."""
    return replace(
        launch,
        gradient_checkpointing=bool(_only_call(module, "gradient_checkpointing_enable"))
        or (None if "gradient_checkpointing_enable" in module.calls else launch.gradient_checkpointing),
        lora_rank=launch.lora_rank or _lora_rank(module),
        inference=_inference(module),
        quantizes="BitsAndBytesConfig" in module.calls or launch.quantizes,
    )


def _lightning_trainer(module: Module) -> dict[str, Any] | None:
    calls = [call for call in module.calls.get("Trainer", ()) if any(word.arg == "strategy" for word in call.keywords)]
    if len(calls) != 1:
        return None
    hidden = ("precision", "num_nodes", "accumulate_grad_batches") if _has_hidden_arguments(calls[0]) else ()
    return dict.fromkeys(hidden, Placeholder("**")) | _settings(module, calls[0])


def _accelerate(module: Module, plugin: ast.Call) -> Launch:
    accelerator = _only_call(module, "Accelerator")
    settings = (_settings(module, accelerator) if accelerator else {}) | _settings(module, plugin)
    launch = accelerate.launch_of(settings)
    if "parallelism_config" in settings:
        launch = replace(launch, model_parallel=None)
    return replace(launch, frameworks=("accelerate",)) if accelerator else launch


def _trainer(module: Module, call: ast.Call) -> Launch:
    arguments = _settings(module, call)
    has_all = len(call.args) <= 1 and all(word.arg for word in call.keywords)
    if has_all and callee(call).endswith("TrainingArguments") and _is_known_class(module, call):
        arguments = trainers.DEFAULTS | arguments
    # What the file assigns later, as in `args.bf16 = True`, replaces the argument.
    assigned = {node.attr for node in module.nodes if isinstance(node, ast.Attribute) and type(node.ctx) is ast.Store}
    arguments |= dict.fromkeys(assigned & set(trainers.DEFAULTS), Placeholder("assigned later"))
    launch = trainers.launch_of(arguments, trainers.TRANSFORMERS)
    return replace(launch, model_parallel=None) if "parallelism_config" in arguments else launch


def _launch_of(module: Module, call: ast.Call) -> Launch:
    """For the call that takes the config."""
    names = {word.arg for word in call.keywords}
    launch = Launch()
    if callee(call) == lightning.STRATEGY and _is_known_class(module, call):
        launch = lightning.launch_of(_arguments_of(module, call), _lightning_trainer(module))
    elif callee(call) == _PLUGIN and _is_known_class(module, call):
        launch = _accelerate(module, call)
    elif trainers.KEY in names:
        launch = _trainer(module, call)
    elif callee(call) == "initialize":
        launch = Launch(frameworks=("DeepSpeed",), model_parallel=None if names & {"mpu", "mesh_param", None} else 1)
    return _with_job(module, launch)


def _takes_config(module: Module, call: ast.Call, argument: str | None) -> bool:
    if callee(call) in ("initialize", "Init") and not any(
        word in module.source(call.func) for word in ("deep", "ds", "zero")
    ):
        return False
    return argument == trainers.KEY or argument in _TAKERS.get(callee(call), ())


def _name(module: Module, node: ast.AST) -> str:
    """What the value is assigned to or passed as, or the function that returns it."""
    parent = module.parents.get(node)
    if isinstance(parent, ast.Assign | ast.AnnAssign):
        return module.source(parent.targets[0] if isinstance(parent, ast.Assign) else parent.target)
    if isinstance(parent, ast.Return):
        return str(getattr(module.scopes[parent], "name", ""))
    keys = (key for key, value in entries(parent) or () if value is node) if parent else ()
    return getattr(parent, "arg", None) or next(iter(keys), None) or ""


def _assembled(module: Module, node: ast.AST, cause: str) -> FoundConfig:
    line = module.line(node)
    message = f"{module.origin.path}, line {line}: this config is assembled at run time, as {cause}. {AT_RUN_TIME}"
    return FoundConfig(Unreadable(message), _name(module, node), line)


def _is_part(module: Module, node: ast.AST) -> bool:
    """Whether the dict is only merged into another."""
    parent = module.parents[node]
    return callee(parent) == "update" or isinstance(parent, ast.AugAssign) or node in module.merged


def _may_change(module: Module, call: ast.Call, argument: str | None) -> bool:
    """Whether the config goes to a function of another file, which may fill it in."""
    is_known = callee(call) in module.functions or callee(call) in ("print", "pprint", "dump", "dumps", "info")
    return not is_known and not _takes_config(module, call, argument)


def _launch_with_changes(module: Module, flow: Flow, changes: Mapping[KeyPath, int]) -> Launch:
    calls = [call for call, argument in flow.calls if _takes_config(module, call, argument)]
    # These only build the model, and tell nothing of what runs it.
    calls.sort(key=lambda call: callee(call) in ("Init", "HfDeepSpeedConfig"))
    launch = _launch_of(module, calls[0]) if calls else Launch()
    if launch.frameworks == ("DeepSpeed",) and any(_may_change(module, call, name) for call, name in flow.calls):
        launch = replace(launch, frameworks=FRAMEWORKS)
    changed = sorted((line, ".".join(path)) for path, line in changes.items() if path[0] in IDENTIFYING_KEYS)
    if not changed:
        return launch
    seen = f"This config is completed at run time: {', '.join(f'line {line} sets {key}' for line, key in changed)}."
    return replace(
        launch, findings=(*launch.findings, Finding("warning", "file", seen, AT_RUN_TIME, code="completed-at-run-time"))
    )


def _literal(module: Module, node: ast.AST, flow: Flow, untraced: Mapping[KeyPath, int]) -> FoundConfig | None:
    """`untraced` are changes to some config, which may be this one."""
    keys = {key for key, _ in entries(node) or ()}
    is_taken = any(_takes_config(module, call, argument) for call, argument in flow.calls)
    if not is_taken and not keys & set(CERTAIN_KEYS) and (ZERO,) not in flow.changes:
        return None
    if not is_literal(node):
        return _assembled(module, node, "some of its keys come from elsewhere")
    if _is_part(module, node):
        return _assembled(module, node, "this dict is merged into another")
    if () in flow.changes:
        return _assembled(module, node, f"line {flow.changes[()]} merges other keys into it")
    changes = {**untraced, **flow.changes}
    launch = _launch_with_changes(module, flow, changes)
    document = with_changes(dict_document(module, node), changes)
    return FoundConfig(Written(document), _name(module, node), module.line(node), launch)


def _literals(module: Module) -> Iterator[FoundConfig]:
    dicts = [node for node in module.nodes if entries(node) is not None]
    inner = {nested_literal(module, value) for node in dicts for _, value in entries(node) or ()}
    # A dict within another is a config only if it says so itself.
    literals = [node for node in dicts if node not in inner or ZERO in dict(entries(node) or ())]
    flows, untraced = trace(module, literals, IDENTIFYING_KEYS)
    for node, flow in flows.items():
        if candidate := _literal(module, node, flow, untraced):
            yield candidate


def _json_strings(module: Module) -> Iterator[FoundConfig]:
    """Only a string whose text is its value can be edited: one in triple quotes, without escapes."""
    assigned = [node.value for node in module.nodes if isinstance(node, ast.Assign)]
    loads = {module.only_value(argument): call for call in module.calls.get("loads", ()) for argument in call.args[:1]}
    traced = None
    for node in dict.fromkeys((*assigned, *loads)):
        content = string_of(node)
        if not content or ZERO not in content or not is_strict_json(content):
            continue
        spelled, line = module.text[module.start(node) : module.end(node)], module.line(node)
        if spelled[:3] in ('"""', "'''") and spelled[3:-3].replace("\r\n", "\n") == content:
            document = parse_fragment(spelled[3:-3], replace(module.origin, first_line=line), "hjson")
            flows, untraced = traced = traced or trace(module, loads.values(), IDENTIFYING_KEYS)
            flow = flows[loads[node]] if node in loads else Flow()
            if () in flow.changes:
                yield _assembled(module, node, f"line {flow.changes[()]} merges other keys into it")
            elif isinstance(document.data, dict):
                changes = {**untraced, **flow.changes}
                written = Written(with_changes(document, changes), (), module.start(node) + 3)
                yield FoundConfig(written, line=line, launch=_launch_with_changes(module, flow, changes))


def _replace_arguments(module: Module, call: ast.Call, keys: Collection[str], argument: str, name: str) -> list[str]:
    path = module.origin.path
    steps = [f"{path}, line {module.line(word)}: remove {word.arg}" for word in call.keywords if word.arg in keys]
    return [*steps, f"{path}, line {module.line(call)}: give {callee(call)} the argument `{argument}={name!r}`"]


def _options(module: Module, call: ast.Call) -> FoundConfig | None:
    """A strategy or a plugin that builds the config from its own arguments."""
    arguments, argument = _arguments_of(module, call), str(_TAKERS[callee(call)][0])
    is_plugin = callee(call) == _PLUGIN
    if not _is_known_class(module, call) and (arguments.get(argument) is None or ZERO in arguments):
        where = f"{module.origin.path}, line {module.line(call)}"
        return FoundConfig(other_class(where, f"this {callee(call)}"), callee(call), module.line(call))
    if arguments.get(argument) is not None or (is_plugin and not set(arguments) & set(FLAT_KEYS)):
        return None
    if _has_hidden_arguments(call):
        return _assembled(module, call, f"some arguments of {callee(call)} come from elsewhere")

    def steps(name: str) -> list[str]:
        keys = FLAT_KEYS if is_plugin else lightning.DEFAULTS
        return _replace_arguments(module, call, keys, argument, name)

    if is_plugin:
        config = accelerate.flat_config(arguments, None)
        options = LauncherOptions(
            config, config, f"has the arguments of accelerate's {_PLUGIN}, which cannot carry `aio`", steps
        )
    else:
        options = lightning.options_of(arguments, steps)
    return FoundConfig(options, callee(call), module.line(call), _launch_of(module, call))


def _is_preset(module: Module, word: ast.keyword) -> bool:
    call, name = module.parents[word], string_of(word.value)
    if not isinstance(call, ast.Call) or name not in lightning.PRESETS:
        return False
    return _is_known_class(module, call) or lightning.is_preset(name, [each.arg for each in call.keywords])


def _preset(module: Module, word: ast.keyword) -> FoundConfig:
    arguments = lightning.PRESETS[str(string_of(word.value))]
    kept = "".join(f", {key}={value!r}" for key, value in arguments.items() if key not in lightning.DEFAULTS)

    def steps(name: str) -> list[str]:
        strategy = f"strategy={lightning.STRATEGY}(config={name!r}{kept})"
        return [f"{module.origin.path}, line {module.line(word)}: write `{strategy}`, and import {lightning.STRATEGY}"]

    launch = _with_job(module, lightning.launch_of(arguments, _lightning_trainer(module)))
    return FoundConfig(lightning.options_of(arguments, steps), "strategy", module.line(word), launch)


def _given(module: Module) -> Iterator[tuple[ast.Call, ast.expr]]:
    """What the file's calls are given as a config."""
    for call in (call for calls in module.calls.values() for call in calls):
        given = [*((None, value) for value in call.args[:1]), *((word.arg, word.value) for word in call.keywords)]
        for name, value in given:
            if _takes_config(module, call, name) and getattr(value, "value", ...) not in (None, True, False):
                yield call, value


def _opens_for_writing(call: ast.Call) -> bool:
    modes = (*call.args[1:2], *(word.value for word in call.keywords if word.arg == "mode"))
    return any("w" in (string_of(mode) or "") for mode in modes)


def _written_files(module: Module) -> dict[str, int]:
    """The files that it opens for writing, each with a line that does so."""
    opened = list(filter(_opens_for_writing, module.calls.get("open", ())))
    opened += [
        call
        for call in module.calls.get("Path", ())
        if getattr(module.parents[call], "attr", "") in ("write_text", "write_bytes")
    ]
    names = ((string_of(module.only_value(first)), call) for call in opened for first in call.args[:1])
    return {os.path.normpath(name): module.line(call) for name, call in names if name}


def configs_in_python(text: str, origin: Origin) -> list[FoundConfig]:
    module = Module(text, origin)
    found = [*_literals(module), *_json_strings(module)]
    calls = [call for name in (lightning.STRATEGY, _PLUGIN) for call in module.calls.get(name, ())]
    found += filter(None, (_options(module, call) for call in calls))
    words = (node for node in module.nodes if isinstance(node, ast.keyword) and node.arg == "strategy")
    found += [_preset(module, word) for word in words if _is_preset(module, word)]
    named, unknown, rewritten, written = [], [], {}, _written_files(module)
    for call, value in _given(module):
        path = string_of(module.only_value(value))
        if path and (line := written.get(os.path.normpath(path))):
            rewritten[line] = generated(origin.path, line, path)
        elif path:
            named.append(
                FoundConfig(
                    Pointer(path, directory=None if "chdir(" in text else ""),
                    path,
                    module.line(value),
                    _launch_of(module, call),
                )
            )
        else:
            message = (
                f"{origin.path}, line {module.line(value)}: {callee(call)} gets its config from "
                f"`{module.source(value)}`, which is known only at run time. If that is a file, give that file. "
                f"{AT_RUN_TIME}"
            )
            unknown.append(FoundConfig(Unreadable(message), line=module.line(value)))
    return [*(found or rewritten.values()), *named] or unknown[:1]
