"""From a config to the model that transformers and peft make of it, on the meta device."""

import importlib.util
import json
import re
import tempfile
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from nvmebench.files import printable
from nvmebench.zero.models.building import Answer, Request
from nvmebench.zero.models.child.tracing import forward_pass
from nvmebench.zero.models.model import Model

_TRANSFORMERS = f"transformers {transformers.__version__}"
_MAX_REASON_LENGTH = 200
# These name code to load or other files to read, or choose a precision. None of them changes a shape.
_UNUSED_KEY = re.compile(r"auto_map|configuration_files|quantization_config|(torch_)?dtype|.*_implementation(_\w+)?")
# For a config that names no class. BART is also a masked model, and BERT also a causal one, so the order matters.
_ENCODER_DECODER_TASKS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ")
_OTHER_TASKS = ("IMAGE_TEXT_TO_TEXT", "MASKED_LM", "CAUSAL_LM")
# peft's names for transformers' tasks.
_LANGUAGE_TASKS = {"CAUSAL_LM": "CAUSAL_LM", "SEQ_2_SEQ_LM": "SEQ_TO_SEQ_CAUSAL_LM"}
_TASKS_WITH_A_NEW_HEAD = {
    "SEQ_CLS": "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLS": "TOKEN_CLASSIFICATION",
    "QUESTION_ANS": "QUESTION_ANSWERING",
}


def _reason(error: BaseException) -> str:
    text = printable(" ".join(f"{type(error).__name__}: {error}".split())).rstrip(".: ")
    return text if len(text) <= _MAX_REASON_LENGTH else f"{text[:_MAX_REASON_LENGTH]}..."


def _without_unused(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_unused(item) for key, item in value.items() if not _UNUSED_KEY.fullmatch(key)}


def _load_config(given: dict[str, Any]) -> Any:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        Path(folder, "config.json").write_text(json.dumps(_without_unused(given)))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _class_for(task: str, config: Any) -> str | None:
    table = f"MODEL_FOR_{task}_MAPPING_NAMES" if task else "MODEL_MAPPING_NAMES"
    found = getattr(modeling_auto, table, {}).get(config.model_type)
    return found[0] if isinstance(found, tuple | list) else found


def _fits(name: str, config: Any) -> bool:
    found = getattr(transformers, name, None)
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return is_model and isinstance(config, getattr(found, "config_class", None) or ())


def _choose_class(config: Any, request: Request) -> tuple[str, str]:
    """The class to build, and the one that the config names, if any."""
    names = config.architectures or [""]
    named = str(names if isinstance(names, str) else names[0])
    head = _TASKS_WITH_A_NEW_HEAD.get(str((request.lora or {}).get("task_type")))
    if head and (found := _class_for(head, config)):
        return found, found
    if named and _fits(named, config):
        return named, named
    tasks = (*(_ENCODER_DECODER_TASKS if getattr(config, "is_encoder_decoder", False) else ()), *_OTHER_TASKS, "")
    found = next(filter(None, (_class_for(task, config) for task in tasks)), None)
    if not found:
        raise LookupError(f"it has no class for {config.model_type!r}")
    # Early releases spelled it LLaMAForCausalLM, and T5WithLMHeadModel.
    is_old_name = named.lower() == found.lower() or named.endswith("WithLMHeadModel")
    return found, found if is_old_name else named


def _hidden_size(config: Any) -> int:
    """In the order in which Trainer looks for it."""
    for holder in (config, getattr(config, "text_config", None)):
        if isinstance(size := getattr(holder, "hidden_size", None), int):
            return size
        if sizes := getattr(holder, "hidden_sizes", None):
            return int(max(sizes))
    return 0


def _tie(model: Any, given: dict[str, Any]) -> None:
    """transformers 5 ties the T5 family whatever the config says, and unties it on loading weights that differ."""
    model.tie_weights()
    if given.get("tie_word_embeddings") is False and getattr(model.config, "is_encoder_decoder", False):
        output = model.get_output_embeddings()
        if output is not None:
            output.weight = torch.nn.Parameter(torch.empty_like(output.weight))


def _with_adapters(model: Any, given: dict[str, Any]) -> tuple[Any, list[str]]:
    import peft
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULT_TARGETS

    tasks = (_LANGUAGE_TASKS | _TASKS_WITH_A_NEW_HEAD).items()
    task = next((name for name, own in tasks if _class_for(own, model.config) == type(model).__name__), None)
    known = {field.name for field in fields(peft.LoraConfig)}
    arguments = {"task_type": task, **{key: value for key, value in given.items() if key in known}}
    notes = []
    if not given.get("target_modules") and not given.get("target_parameters"):
        default = DEFAULT_TARGETS.get(model.config.model_type)
        arguments["target_modules"] = default or "all-linear"
        targets = "every linear layer, since peft has no default for this architecture"
        if default:
            targets = f"{default if isinstance(default, str) else ', '.join(default)}, which is peft's default"
        notes.append(f"LoRA is taken to adapt {targets}. For other modules, give --model an adapter's folder.")
    return peft.get_peft_model(model, peft.LoraConfig(**arguments)), notes


def build(request: Request) -> Any:
    """With random weights, on the default device."""
    config = _load_config(request.config)
    model = getattr(transformers, _choose_class(config, request)[0])._from_config(config)
    return _with_adapters(model, request.lora)[0] if request.lora else model


def _describe(request: Request) -> Answer:
    config = _load_config(request.config)
    chosen, named = _choose_class(config, request)
    notes = [] if named else [f"The config names no class under `architectures`, so {chosen} is assumed."]
    if request.config.get("auto_map") and chosen == named:
        notes.append(f"The shapes are those of transformers' {chosen}. With trust_remote_code they can differ.")
    has_adapters = bool(request.lora and importlib.util.find_spec("peft"))
    with torch.device("meta"):
        model = base = getattr(transformers, chosen)._from_config(config)
        _tie(base, request.config)
        if request.lora and has_adapters:
            model, assumed = _with_adapters(base, request.lora)
            notes += assumed
    parameters = dict(model.named_parameters())
    shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items()}
    frozen = frozenset(name for name, parameter in parameters.items() if not parameter.requires_grad)
    if not any(parameter.numel() for parameter in parameters.values()):
        raise ValueError("it has no parameters")
    trace = forward_pass(model, base, training=request.training)
    if trace.error:
        notes.append(
            f"A forward pass without weights failed ({_reason(trace.error)}), so its modules are taken to run in the "
            "order of their definition."
        )
    elif trace.not_called:
        more = f" and {len(trace.not_called) - 2} more" if len(trace.not_called) > 2 else ""
        notes.append(
            f"A short forward pass did not reach {', '.join(trace.not_called[:2])}{more}. "
            "They are taken to run too, in the order of their definition."
        )
    stands_in = bool(named) and chosen != named
    described = Model(
        "",
        shapes,
        exact=not stands_in,
        guessed_because=f"{_TRANSFORMERS} has no class {printable(named)}, so {chosen} stands in" if stands_in else "",
        forward=trace.root,
        frozen=frozen,
        stated_hidden_size=_hidden_size(config),
        from_transformers=True,
        notes=tuple(notes),
    )
    return Answer(described, has_adapters=has_adapters)


def answer(request: Request) -> Answer:
    kind = request.config["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        if request.config.get("auto_map"):
            return Answer(failure=f"the architecture {kind!r} needs the model's own code, which nvmebench never runs")
        return Answer(failure=f"{_TRANSFORMERS} does not know the architecture {kind!r}")
    # Experts' grouped products run in no other precision.
    torch.set_default_dtype(torch.bfloat16)
    try:
        return _describe(request)
    except Exception as error:  # Each architecture has its own ways to refuse a config.
        return Answer(failure=f"{_TRANSFORMERS} could not build it ({_reason(error)})")
