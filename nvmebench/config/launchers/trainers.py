"""What transformers' Trainer, and the tools that are built on it, make of their arguments.

Read from Axolotl 0.21, LLaMA-Factory 0.9.5 and ms-swift 4.6, and from the sources of Oumi and of LLaMA-Factory's v1.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from nvmebench.config.document import Document, KeyPath, lookup
from nvmebench.config.launchers import accelerate
from nvmebench.config.launchers.found import (
    LAUNCHER,
    ZERO,
    FoundConfig,
    Launch,
    LauncherOptions,
    Pointer,
    Written,
    count_of,
    is_deepspeed_config,
    is_unknown,
    line_of,
    mapping_at,
    named_config,
    typed,
)
from nvmebench.config.launchers.lookalikes import OUMI_PATH, OUMI_SWITCH
from nvmebench.config.spans import Block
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
KEY = "deepspeed"
SWIFT_PRESET = re.compile(r"zero[0-3]|zero[23]_offload")
# YAML 1.1 takes a number with an exponent for text, unless it has a dot and a sign.
_TEXT_IN_OLD_YAML = re.compile(r"[0-9]+[eE][-+]?[0-9]+|[0-9]*\.[0-9]*[eE][0-9]+")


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


def _quantizes(arguments: Mapping[str, Any]) -> bool | None:
    switched = any(arguments.get(key) is True for key in ("load_in_4bit", "load_in_8bit", "use_4bit", "gptq"))
    bits = (count_of(arguments.get(key)) or 16 for key in ("quantization_bit", "quant_bits", "bits"))
    return switched or arguments.get("adapter") == "qlora" or min(bits) < 16 or None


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
        quantizes=_quantizes(arguments),
        micro_batch=count_of(arguments.get(MICRO_BATCH)),
        model_parallel=None if is_split else 1,
    )
    if not tool:
        return launch
    # Axolotl and ms-swift work some of these out anew before the Trainer sees them.
    compared = arguments if tool in (TRANSFORMERS, LLAMA_FACTORY) else {}
    return replace(launch, name=tool, frameworks=("Trainer",), rules=partial(_mismatches, compared))


def _swift_preset(name: str) -> dict[str, Any]:
    """Without the keys that it leaves at DeepSpeed's defaults."""
    stage = int(name[len("zero")])
    zero: dict[str, Any] = {"stage": stage, "overlap_comm": False}
    if name.endswith("_offload"):
        parts = ("optimizer", "param") if stage == 3 else ("optimizer",)
        zero |= {f"offload_{part}": {"device": "cpu", "pin_memory": True} for part in parts}
    if stage == 3:
        sizes = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
        zero |= dict.fromkeys(sizes, "auto") | {"stage3_gather_16bit_weights_on_model_save": True}
    else:
        zero |= dict.fromkeys(("allgather_bucket_size", "reduce_bucket_size"), 2 * 10**8)
    automatic = (
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    )
    precisions = {precision: {"enabled": "auto"} for precision in ("fp16", "bf16")}
    return dict.fromkeys(automatic, "auto") | precisions | {ZERO: zero}


def from_argument(value: str, where: str, line: int, launch: Launch) -> FoundConfig:
    """A path, the JSON itself, or the name of one of ms-swift's own configs."""
    if not SWIFT_PRESET.fullmatch(value) or launch.name in (AXOLOTL, LLAMA_FACTORY):
        content = named_config(value, where, KEY)
        return FoundConfig(content, value if isinstance(content, Pointer) else KEY, line, launch)
    why = f"names {value}, a preset of {SWIFT}'s that cannot be edited. NVMe offload needs a JSON file of your own"
    config = _swift_preset(value)
    options = LauncherOptions(config, config, why, lambda name: [f"{where}: replace {value} with {name}"])
    seen = f"{value} is a preset of {SWIFT}'s, which offloads nothing to NVMe. That needs a JSON file of your own."
    fix = "`nvmebench apply BEST CONFIG --offload optimizer,param --output ds_config.json` writes one."
    findings = (Finding("warning", LAUNCHER, seen, fix if "3" in value else "", code="swift-preset"),)
    return FoundConfig(options, value, line, replace(launch, name=SWIFT, findings=findings, frameworks=("Trainer",)))


def _misread(document: Document, block: Block, path: KeyPath, tool: str) -> Iterator[Finding]:
    """Axolotl and ms-swift read with PyYAML alone, and LLaMA-Factory with OmegaConf."""
    for member in block.members:
        spelled, key = document.text[member.value_start : member.end], ".".join((*path, member.key))
        if member.block:
            yield from _misread(document, member.block, (*path, member.key), tool)
        elif _TEXT_IN_OLD_YAML.fullmatch(spelled) and path[:1] in ((ZERO,), ("aio",)) and float(spelled) >= 1:
            seen = f"{tool} reads {spelled} as text, which DeepSpeed rejects."
            yield Finding("error", key, seen, f"Write {float(spelled):.0f}.", code="yaml-number-as-text")
        elif "${" in spelled and not document.origin.shell_expands:
            seen = f"Neither {tool} nor DeepSpeed expands {spelled}."
            fix = "Write the value out, unless this file is filled in first."
            yield Finding("warning", key, seen, fix, code="variable-not-expanded")


def _tool(data: Mapping[str, Any]) -> str:
    """By the keys that each takes. With `defaults`, it is a file of Hydra's, for some program of the user's."""
    if "defaults" in data:
        return ""
    if "base_model" in data:
        return AXOLOTL
    if "model_name_or_path" in data:
        return LLAMA_FACTORY if "finetuning_type" in data else TRANSFORMERS
    return SWIFT if "model" in data and any(key in data for key in ("tuner_type", "train_type", "ENV")) else ""


def _pointer_at(document: Document, path: KeyPath, launch: Launch) -> FoundConfig | None:
    target = lookup(document.data, path)
    return FoundConfig(Pointer(target), target, line_of(document, path), launch) if isinstance(target, str) else None


def _of_llama_factory_v1(document: Document) -> FoundConfig | None:
    """It has no Trainer. It hands the config to accelerate, and asks for bf16 unless the config turns that off."""
    data, adapter = document.data, mapping_at(document.data, "peft_config")
    launch = replace(
        accelerate.launch_of({"mixed_precision": "bf16"}),
        name=LLAMA_FACTORY,
        frameworks=("accelerate",),
        micro_batch=count_of(data.get("micro_batch_size", 1)),
        lora_rank=count_of(adapter.get("r", DEFAULT_LORA_RANK)) if adapter.get("name") == "lora" else None,
        quantizes=bool(mapping_at(data, "quant_config")) or None,
    )
    return _pointer_at(document, ("dist_config", "config_file"), launch)


def _of_oumi(document: Document) -> FoundConfig:
    """Oumi uses either a config file or its own options, which are refused as a look-alike."""
    training, rank = mapping_at(document.data, "training"), lookup(document.data, ("peft", "lora_r"))
    arguments = {key: training.get(key) for key in (MICRO_BATCH, "gradient_accumulation_steps")}
    arguments["gradient_checkpointing"] = training.get("enable_gradient_checkpointing")
    launch = launch_of(arguments | {"use_lora": training.get("use_peft"), "lora_r": rank}, "Oumi")
    named = _pointer_at(document, (KEY, OUMI_PATH), launch) if document.data[KEY][OUMI_SWITCH] is not False else None
    return named or FoundConfig(Written(document, (KEY,)), KEY, line_of(document, (KEY,)))


def read_file(document: Document) -> FoundConfig | None:
    data = document.data
    value = data.get(KEY)
    if lookup(data, ("dist_config", "name")) == KEY:
        return _of_llama_factory_v1(document)
    if isinstance(value, dict) and OUMI_SWITCH in value and ZERO not in value:
        return _of_oumi(document)
    tool = _tool(data)
    if not tool and isinstance(value, str) and SWIFT_PRESET.fullmatch(value):
        tool = SWIFT
    environment = mapping_at(data, "ENV")
    ranks, nodes = count_of(environment.get("NPROC_PER_NODE")), count_of(environment.get("NNODES", 1))
    launch = replace(launch_of(data, tool), ranks=ranks if nodes else None, nodes=nodes if ranks else None)
    if isinstance(value, str) and value.lower() not in ("", "none"):
        line = line_of(document, (KEY,))
        return from_argument(value, f"{document.origin.path}, line {line}", line, launch)
    if not is_deepspeed_config(value):
        return None
    member = document.root.find(KEY)
    if tool in (AXOLOTL, SWIFT) and document.syntax == "yaml" and member and member.block:
        launch = replace(launch, findings=tuple(_misread(document, member.block, (), tool)))
    return FoundConfig(Written(document, (KEY,)), KEY, line_of(document, (KEY,)), launch)
