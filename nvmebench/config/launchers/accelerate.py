"""What `accelerate launch` and `DeepSpeedPlugin` make of their options, as of accelerate 1.16."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from nvmebench.config.document import Document, KeyPath, lookup
from nvmebench.config.editor import plain_copy
from nvmebench.config.launchers.accelerate_launch import (
    BLOCK,
    CONFIG_FILE,
    FILE_KEYS,
    FLAT_KEYS,
    PARTS,
    PRECISION,
    REMEDY,
    launch_findings,
    settings_of,
)
from nvmebench.config.launchers.found import (
    IDENTIFYING_KEYS,
    LAUNCHER,
    ZERO,
    FoundConfig,
    Launch,
    LauncherOptions,
    count_of,
    is_unknown,
    line_of,
    mapping_at,
    named_config,
    typed,
    yaml_string,
)
from nvmebench.findings import Finding, Severity

_ELEMENT_BYTES = {"no": 4, "fp16": 2, "bf16": 2, "fp8": 2}
_DEFAULT_STAGE = 2
_WHY = "has accelerate's own DeepSpeed options, which cannot carry `aio`"


def is_accelerate_file(data: Any) -> bool:
    if not isinstance(data, dict):
        return False
    block = mapping_at(data, BLOCK)
    if "distributed_type" in data or "compute_environment" in data:
        return BLOCK in data or ZERO not in data or "num_processes" in data
    if not set(data) <= {*FILE_KEYS, *IDENTIFYING_KEYS}:  # Other programs use the name of that block too.
        return False
    if "zero3_init_flag" in block or (data.get(BLOCK) and "num_processes" in data):
        return True
    return ZERO not in block and any(key in block for key in (*FLAT_KEYS, CONFIG_FILE))


def _rules(precision: str, config: Mapping[str, Any]) -> Iterator[Finding]:
    other = {"fp16": "bf16", "bf16": "fp16", "fp8": "fp16"}.get(precision)
    if other and typed(lookup(config, (other, "enabled"))) is True:
        seen = f"accelerate refuses this beside its {PRECISION} of {precision}."
        yield Finding("error", f"{other}.enabled", seen, 'Write "auto".', code="accelerate-precision")


def flat_config(options: Mapping[str, Any], precision: object) -> dict[str, Any]:
    """The config that `DeepSpeedPlugin` builds."""
    given = {key: value for key, value in options.items() if value is not None}
    zero: dict[str, Any] = {"stage": typed(given.get("zero_stage", _DEFAULT_STAGE))}
    for part in PARTS:
        device, path = typed(given.get(f"offload_{part}_device", "none")), given.get(f"offload_{part}_nvme_path")
        if device != "none":
            zero[f"offload_{part}"] = {"device": device} | ({"nvme_path": path} if path and device != "cpu" else {})
    zero["stage3_gather_16bit_weights_on_model_save"] = typed(given.get("zero3_save_16bit_model", False))
    config: dict[str, Any] = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto")
    config |= {key: typed(given.get(key, "auto")) for key in ("gradient_accumulation_steps", "gradient_clipping")}
    name = str(precision).lower()
    if name == "fp16":
        config["fp16"] = {"enabled": True, "auto_cast": True}
    elif name in ("bf16", "fp8"):
        config["bf16"] = {"enabled": True}
    elif is_unknown(precision):
        config["bf16"] = {"enabled": precision}
    return config | {ZERO: zero}


def launched_options(
    options: Mapping[str, Any], precision: object, steps: Callable[[str], list[str]]
) -> tuple[LauncherOptions, list[Finding]]:
    """The launcher exports every flat option but the two paths. Without their variables, both are "none"."""
    findings, passed = [], dict(options)
    for part in PARTS:
        key = f"offload_{part}_nvme_path"
        variable = f"ACCELERATE_DEEPSPEED_{key.upper()}"
        passed[key] = os.environ.get(variable)
        if not passed[key] and typed(options.get(f"offload_{part}_device")) == "nvme":
            seen = f"`accelerate launch` passes no {key} on, even if one is set, so the job swaps into ./none."
            fix = f"Export {variable}, or use a config file. {REMEDY}"
            findings.append(Finding("error", LAUNCHER, seen, fix, code="accelerate-path-dropped"))
    meant = {**passed, **{key: value for key, value in options.items() if value is not None}}
    return LauncherOptions(flat_config(passed, precision), flat_config(meant, precision), _WHY, steps), findings


def launch_of(settings: Mapping[str, Any]) -> Launch:
    total, nodes = count_of(settings.get("num_processes")), count_of(settings.get("num_machines", 1))
    ranks = max(1, total // nodes) if total and nodes else None
    precision = str(settings.get(PRECISION)).lower()
    parallelism = mapping_at(settings, "parallelism_config")
    return Launch(
        "accelerate",
        ranks=ranks,
        nodes=nodes if ranks else None,
        element_bytes=_ELEMENT_BYTES.get(precision),
        accumulation=count_of(settings.get("gradient_accumulation_steps")),
        options=frozenset(key for key in FLAT_KEYS if settings.get(key) is not None),
        rules=partial(_rules, precision),
        # The script that `accelerate launch` starts may use the Trainer.
        frameworks=("Trainer", "accelerate"),
        model_parallel=count_of({**parallelism, **settings}.get("parallelism_config_sp_size") or 1),
    )


def _is_ignored(key: str) -> bool:
    return key not in (*FLAT_KEYS, "zero3_init_flag", PRECISION) and not key.startswith("deepspeed_")


def _ignored_keys(block: Mapping[str, Any]) -> Iterator[Finding]:
    ignored = list(filter(_is_ignored, block))
    if ignored:
        seen = f"accelerate ignores {', '.join(ignored)} under {BLOCK}"
        if ZERO in ignored and not block.get(CONFIG_FILE):
            zero = flat_config(block, None)[ZERO]
            offload = "the flat options' offload" if any(key.startswith("offload") for key in zero) else "no offload"
            seen += f", so the job runs at stage {zero['stage']} with {offload}"
        severity: Severity = "error" if set(ignored) & set(IDENTIFYING_KEYS) else "warning"
        yield Finding(severity, LAUNCHER, f"{seen}.", REMEDY, code="accelerate-ignored-key")


def _steps(document: Document, block: Mapping[str, Any], name: str) -> list[str]:
    data, path = document.data, document.origin.path
    removed: list[KeyPath] = [
        (BLOCK, key) for key in block if key in (*FLAT_KEYS, PRECISION, CONFIG_FILE) or _is_ignored(key)
    ]
    removed += [(key,) for key in (PRECISION, *IDENTIFYING_KEYS) if data.get(key) is not None]
    lines = sorted((line_of(document, keys), keys[-1]) for keys in removed)
    steps = [f"{path}, line {line}: remove {key}" for line, key in lines]
    steps.append(f"{path}, line {line_of(document, (BLOCK,))}: under {BLOCK}, add `{CONFIG_FILE}: {yaml_string(name)}`")
    if data.get(PRECISION) == "fp8":
        steps.append("launch with `--mixed_precision fp8`")
    return steps


def read_file(document: Document, flags: Mapping[str, str]) -> FoundConfig | None:
    """`flags` are those of the `accelerate launch` command, where that is known. They win over the file."""
    data = document.data
    block = mapping_at(data, BLOCK)
    if not block and data.get("distributed_type") != "DEEPSPEED" and ZERO not in data and "use_deepspeed" not in flags:
        return None
    settings = settings_of(data, flags)
    findings = [*launch_findings(document, flags), *_ignored_keys(block)]
    target, line = settings.get(CONFIG_FILE), line_of(document, (BLOCK, CONFIG_FILE))
    if isinstance(target, str) and target not in ("", "none"):
        launch = replace(launch_of(settings), findings=tuple(findings))
        return FoundConfig(
            named_config(target, f"{document.origin.path}, line {line}", CONFIG_FILE), BLOCK, line, launch
        )

    flat = {key: settings.get(key) for key in FLAT_KEYS}
    options, more = launched_options(flat, settings.get(PRECISION), lambda name: _steps(document, block, name))
    inline = {key: data[key] for key in IDENTIFYING_KEYS if key in data} | {
        k: block[k] for k in filter(_is_ignored, block)
    }
    if isinstance(target, dict):
        inline |= target
        seen = f"accelerate fails on a mapping as {CONFIG_FILE}."
        more.append(Finding("error", LAUNCHER, seen, REMEDY, code="accelerate-inline-config"))
    if set(inline) & set(IDENTIFYING_KEYS):
        why = f"has {ZERO if ZERO in inline else 'aio'} where accelerate does not read it, so no edit there would count"
        options = replace(options, meant=options.meant | plain_copy(inline), why=why)
    return FoundConfig(options, BLOCK, line, replace(launch_of(settings), findings=(*findings, *more)))
