"""What the arguments of transformers' Trainer, and of the tools that are built on it, show of the job."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from nvmebench.config.document import KeyPath, lookup
from nvmebench.config.launchers.found import Launch, count_of, is_unknown, typed
from nvmebench.findings import Finding

TRANSFORMERS, AXOLOTL, LLAMA_FACTORY, SWIFT = "transformers", "Axolotl", "LLaMA-Factory", "ms-swift"
MICRO_BATCH = "per_device_train_batch_size"
# Those of TrainingArguments itself. Its subclasses change some.
DEFAULTS: dict[str, Any] = {
    MICRO_BATCH: 8,
    "gradient_accumulation_steps": 1,
    "gradient_checkpointing": False,
    "max_grad_norm": 1.0,
    "learning_rate": 5e-5,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "weight_decay": 0.0,
    "fp16": False,
    "bf16": False,
}
# The argument that each key must equal, unless the key is "auto".
_MUST_MATCH: dict[KeyPath, str] = {
    ("train_micro_batch_size_per_gpu",): MICRO_BATCH,
    ("gradient_accumulation_steps",): "gradient_accumulation_steps",
    ("gradient_clipping",): "max_grad_norm",
    ("optimizer", "params", "lr"): "learning_rate",
    ("optimizer", "params", "eps"): "adam_epsilon",
    ("optimizer", "params", "weight_decay"): "weight_decay",
    ("scheduler", "params", "warmup_max_lr"): "learning_rate",
    ("fp16", "enabled"): "fp16",
    ("bf16", "enabled"): "bf16",
}
_SEQUENCE_PARALLEL = ("sequence_parallel_size", "sequence_parallel_degree", "context_parallel_size")
# Those of peft, LLaMA-Factory and ms-swift, and that of TRL's scripts.
DEFAULT_LORA_RANK, _TRL_LORA_RANK = 8, 16


def _switch(value: Any) -> bool | None:
    return value if isinstance(value, bool) else None


def _element_bytes(arguments: Mapping[str, Any]) -> int | None:
    """A flag that is absent may still be given on the command line, or be the tool's default."""
    if any(arguments.get(key) is True for key in ("bf16", "fp16", "pure_bf16", "bf16_full_eval", "fp16_full_eval")):
        return 2
    named = {"bfloat16": 2, "float16": 2, "float32": 4}.get(str(arguments.get("torch_dtype")))
    return named or (4 if arguments.get("bf16") is False and arguments.get("fp16") is False else None)


def _lora_rank(arguments: Mapping[str, Any], tool: str) -> int | None:
    """Files often keep a rank beside a method that does not use it."""
    if tool == AXOLOTL:
        return count_of(arguments.get("lora_r")) if arguments.get("adapter") in ("lora", "qlora") else None
    if tool in (LLAMA_FACTORY, SWIFT):
        methods = (arguments[key] for key in ("finetuning_type", "tuner_type", "train_type") if key in arguments)
        return count_of(arguments.get("lora_rank", DEFAULT_LORA_RANK)) if next(methods, "lora") == "lora" else None
    if arguments.get("use_peft") is True:
        return count_of(arguments.get("lora_r", _TRL_LORA_RANK))
    if any(arguments.get(key) is True for key in ("use_lora", "lora_enable")):
        return count_of(arguments.get("lora_r", arguments.get("lora_rank")))
    return None


def _gradient_checkpointing(arguments: Mapping[str, Any], tool: str) -> bool | None:
    given = arguments.get("gradient_checkpointing")
    if tool == LLAMA_FACTORY and given is not True:
        disabled = _switch(arguments.get("disable_gradient_checkpointing", False))
        return None if disabled is None else not disabled
    if tool == AXOLOTL and given in ("offload", "offload_disk", "unsloth"):
        return True
    return True if tool == SWIFT and given is None else _switch(given)


def _inference(arguments: Mapping[str, Any]) -> bool | None:
    """Many scripts train without looking at do_train, so its absence shows nothing beside do_eval."""
    if arguments.get("do_train") is True:
        return False
    predicts = arguments.get("do_predict") is True and not arguments.get("do_train")
    return True if predicts or (arguments.get("do_eval") is True and arguments.get("do_train") is False) else None


def _is_number(value: Any) -> bool:
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


def _mismatches(arguments: Mapping[str, Any], config: Mapping[str, Any]) -> Iterator[Finding]:
    expected = {path: (name, arguments.get(name)) for path, name in _MUST_MATCH.items()}
    expected = {path: given for path, given in expected.items() if _is_number(given[1])}
    betas = [arguments.get("adam_beta1"), arguments.get("adam_beta2")]
    if all(map(_is_number, betas)):
        expected["optimizer", "params", "betas"] = ("adam_beta1 and adam_beta2", betas)
    for path, (name, value) in expected.items():
        own = lookup(config, path)
        is_known = _is_number(own) or (isinstance(own, list) and all(map(_is_number, own)))
        # The precision for evaluation counts too, and the search for a batch size lifts that comparison.
        is_lifted = arguments.get(f"{name}_full_eval") or (
            name == MICRO_BATCH and arguments.get("auto_find_batch_size")
        )
        if is_known and own != value and not is_lifted:
            seen = f"The Trainer refuses {json.dumps(own)}, because it has {json.dumps(value)} for {name}."
            fix = f'Write "auto" here, and give the Trainer the {name} that you want.'
            yield Finding("error", ".".join(path), seen, fix, code="trainer-mismatch")


def launch_of(given: Mapping[str, Any], tool: str) -> Launch:
    """Without a tool, the arguments are those of some program of the user's, which only uses the same names."""
    arguments = {key: typed(value) for key, value in given.items()}
    is_split = any(is_unknown(size) or count_of(size) not in (None, 1) for size in map(given.get, _SEQUENCE_PARALLEL))
    launch = Launch(
        element_bytes=_element_bytes(arguments),
        accumulation=count_of(arguments.get("gradient_accumulation_steps")),
        gradient_checkpointing=_gradient_checkpointing(arguments, tool),
        lora_rank=_lora_rank(arguments, tool),
        inference=_inference(arguments),
        micro_batch=count_of(arguments.get(MICRO_BATCH)),
        model_parallel=None if is_split else 1,
    )
    if not tool:
        return launch
    # Axolotl and ms-swift work some of these out anew before the Trainer sees them.
    compared = arguments if tool in (TRANSFORMERS, LLAMA_FACTORY) else {}
    return replace(launch, name=tool, frameworks=("Trainer",), rules=partial(_mismatches, compared))
