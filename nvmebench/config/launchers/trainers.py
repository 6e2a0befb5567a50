"""The `deepspeed` argument of transformers' Trainer, and of the tools that are built on it.

Read from Axolotl 0.21, LLaMA-Factory 0.9.5 and ms-swift 4.6.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from nvmebench.config.document import Document, KeyPath
from nvmebench.config.launchers.found import (
    LAUNCHER,
    ZERO,
    Candidate,
    Launch,
    Options,
    Pointer,
    Written,
    count_of,
    is_deepspeed_config,
    line_of,
    mapping_at,
    named_config,
)
from nvmebench.config.launchers.trainer_arguments import AXOLOTL, LLAMA_FACTORY, SWIFT, TRANSFORMERS, launch_of
from nvmebench.config.spans import Block
from nvmebench.findings import Finding

KEY = "deepspeed"
SWIFT_PRESET = re.compile(r"zero[0-3]|zero[23]_offload")
# YAML 1.1 takes a number with an exponent for text, unless it has a dot and a sign.
_TEXT_IN_OLD_YAML = re.compile(r"[0-9]+[eE][-+]?[0-9]+|[0-9]*\.[0-9]*[eE][0-9]+")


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


def from_argument(value: str, where: str, line: int, launch: Launch) -> Candidate:
    """A path, the JSON itself, or the name of one of ms-swift's own configs."""
    if not SWIFT_PRESET.fullmatch(value) or launch.name in (AXOLOTL, LLAMA_FACTORY):
        content = named_config(value, where, KEY)
        return Candidate(content, value if isinstance(content, Pointer) else KEY, line, launch)
    why = f"names {value}, a preset of {SWIFT}'s that cannot be edited. NVMe offload needs a JSON file of your own"
    config = _swift_preset(value)
    options = Options(config, config, why, lambda name: [f"{where}: replace {value} with {name}"])
    seen = f"{value} is a preset of {SWIFT}'s, which offloads nothing to NVMe. That needs a JSON file of your own."
    fix = "`nvmebench apply BEST CONFIG --offload optimizer,param --output ds_config.json` writes one."
    findings = (Finding("warning", LAUNCHER, seen, fix if "3" in value else "", code="swift-preset"),)
    return Candidate(options, value, line, replace(launch, name=SWIFT, findings=findings, frameworks=("Trainer",)))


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


def read_file(document: Document) -> Candidate | None:
    data = document.data
    value = data.get(KEY)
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
    return Candidate(Written(document, (KEY,)), KEY, line_of(document, (KEY,)), launch)
