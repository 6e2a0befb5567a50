"""What a Python file's calls show of the launcher and the job."""

import ast
from dataclasses import replace
from typing import Any

from nvmebench.config.launchers import accelerate, lightning, trainer_arguments, trainers
from nvmebench.config.launchers.found import Launch, count_of
from nvmebench.config.placeholders import Placeholder
from nvmebench.config.python_dicts import value_of
from nvmebench.config.python_syntax import Module, callee

PLUGIN = "DeepSpeedPlugin"
_TRAINS = ("backward", "train_batch", "fit", "train", "step")
_INFERS = ("generate", "predict", "evaluate", "validate", "test", "no_grad", "inference_mode")
_BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.Match)


def arguments_of(module: Module, call: ast.Call) -> dict[str, Any]:
    return {word.arg: value_of(module, word.value) for word in call.keywords if word.arg}


def has_hidden_arguments(call: ast.Call) -> bool:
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
    default = None if has_hidden_arguments(call) else trainer_arguments.DEFAULT_LORA_RANK
    return count_of(_settings(module, call).get("r", default))


def _inference(module: Module) -> bool | None:
    """The loop may be in another file, so a file that makes an optimizer is not taken for inference."""
    if any(name in module.calls for name in _TRAINS):
        return False if "backward" in module.calls or "fit" in module.calls else None
    words = (word.arg for call in module.calls.get("initialize", ()) for word in call.keywords)
    has_optimizer = not {"optimizer", "model_parameters"}.isdisjoint(words) or any("Adam" in n for n in module.calls)
    return True if not has_optimizer and any(name in module.calls for name in _INFERS) else None


def with_job(module: Module, launch: Launch) -> Launch:
    """Adds what the file does to its model. Of a file that only holds a config, there is nothing to add."""
    return replace(
        launch,
        gradient_checkpointing=bool(_only_call(module, "gradient_checkpointing_enable"))
        or (None if "gradient_checkpointing_enable" in module.calls else launch.gradient_checkpointing),
        lora_rank=launch.lora_rank or _lora_rank(module),
        inference=_inference(module),
    )


def lightning_trainer(module: Module) -> dict[str, Any] | None:
    calls = [call for call in module.calls.get("Trainer", ()) if any(word.arg == "strategy" for word in call.keywords)]
    if len(calls) != 1:
        return None
    hidden = ("precision", "num_nodes", "accumulate_grad_batches") if has_hidden_arguments(calls[0]) else ()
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
    if has_all and callee(call) in ("TrainingArguments", "Seq2SeqTrainingArguments"):
        arguments = trainer_arguments.DEFAULTS | arguments
    # What the file assigns later, as in `args.bf16 = True`, replaces the argument.
    assigned = {node.attr for node in module.nodes if isinstance(node, ast.Attribute) and type(node.ctx) is ast.Store}
    arguments |= dict.fromkeys(assigned & set(trainer_arguments.DEFAULTS), Placeholder("assigned later"))
    launch = trainer_arguments.launch_of(arguments, trainer_arguments.TRANSFORMERS)
    return replace(launch, model_parallel=None) if "parallelism_config" in arguments else launch


def launch_of(module: Module, call: ast.Call) -> Launch:
    """For the call that takes the config."""
    names = {word.arg for word in call.keywords}
    launch = Launch()
    if callee(call) == lightning.STRATEGY:
        launch = lightning.launch_of(arguments_of(module, call), lightning_trainer(module))
    elif callee(call) == PLUGIN:
        launch = _accelerate(module, call)
    elif trainers.KEY in names:
        launch = _trainer(module, call)
    elif callee(call) == "initialize":
        launch = Launch(frameworks=("DeepSpeed",), model_parallel=None if names & {"mpu", "mesh_param", None} else 1)
    return with_job(module, launch)
