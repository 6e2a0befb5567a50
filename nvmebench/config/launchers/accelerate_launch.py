"""What stops `accelerate launch`, or keeps it from starting DeepSpeed, in its file and its flags.

These are the rules of accelerate 1.16. tests/advice/test_accelerate_pairs.py holds them to the real launcher.
"""

import difflib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from nvmebench.config.document import Document
from nvmebench.config.launchers.found import (
    IDENTIFYING_KEYS,
    LAUNCHER,
    ZERO,
    count_of,
    is_unknown,
    mapping_at,
    typed,
)
from nvmebench.files import TextFile
from nvmebench.findings import Finding, Severity

BLOCK, CONFIG_FILE, PRECISION, OWN_FILE = "deepspeed_config", "deepspeed_config_file", "mixed_precision", "config_file"
PARTS = ("optimizer", "param")
FLAT_KEYS = (
    *("zero_stage", "gradient_accumulation_steps", "gradient_clipping", "zero3_save_16bit_model"),
    *(f"offload_{part}_{what}" for part in PARTS for what in ("device", "nvme_path")),
)
# This stands among a command's flags if all of those are known.
PROGRAM = "program"
# This does if the program may be given a DeepSpeed config itself. Its value is the flag, where that is certain.
PROGRAMS_CONFIG = "program's config"
REMEDY = "`nvmebench apply BEST CONFIG --output ds_config.json` writes a JSON file, and says which lines to change."
# The flags that choose how the job is distributed.
_MODES = ("use_deepspeed", "multi_gpu", "cpu", "tpu", "use_fsdp")
# The flags that take no value.
SWITCHES = (
    *_MODES, "use_megatron_lm", "use_parallelism_config", "m", "module", "no_python", "q", "quiet", "debug",
    "same_network", "enable_cpu_affinity", "downcast_bf16", "tpu_cluster", "no_tpu_cluster", "tpu_use_sudo",
    "dynamo_use_fullgraph", "dynamo_use_dynamic", "dynamo_use_regional_compilation", "fp8_use_autocast_during_eval",
)  # fmt: skip
FILE_KEYS = (
    "compute_environment", "distributed_type", PRECISION, "fp16", "use_cpu", "debug", "num_processes", "machine_rank",
    "num_machines", "gpu_ids", "main_process_ip", "main_process_port", "rdzv_backend", "same_network",
    "main_training_function", "enable_cpu_affinity", "fp8_config", BLOCK, "fsdp_config", "parallelism_config",
    "megatron_lm_config", "mpirun_config", "downcast_bf16", "tpu_name", "tpu_zone", "tpu_use_cluster", "tpu_use_sudo",
    "command_file", "commands", "tpu_vm", "tpu_env", "dynamo_config", "dynamo_backend",
)  # fmt: skip
_TYPES = "NO|DEEPSPEED|FSDP|XLA|MEGATRON_LM|MULTI_(CPU|GPU|NPU|MLU|SDAA|MUSA|XPU|HPU|NEURON)"


def _spelled(pattern: str) -> Callable[[Any], bool]:
    return lambda value: bool(re.fullmatch(pattern, str(value), re.IGNORECASE))


# What each option must be, and how to say so. Most reach the job as the text of a variable.
_Values = dict[str, tuple[Callable[[Any], bool], str]]
_NUMBER = (lambda value: isinstance(value, int | float), "a whole number, without quotes")
_OF_ANY_JOB: _Values = {
    "num_processes": (_spelled(r"-1|\d+|auto|gpu|cpu"), "a whole number"),
    "num_machines": _NUMBER,
    "gpu_ids": (lambda value: isinstance(value, str), "all, or the numbers in quotes, as in '0'"),
    PRECISION: (_spelled("no|fp16|bf16|fp8"), "'no', fp16, bf16 or fp8"),
}
_OF_DEEPSPEED: _Values = {
    "zero_stage": (_spelled(r"-?\d+"), "0, 1, 2 or 3"),
    "gradient_accumulation_steps": (_spelled(r"\d+|auto"), "a whole number"),
    "gradient_clipping": (_spelled(r"auto|inf|[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?"), "a number, or auto"),
    "zero3_init_flag": (_spelled("y|yes|t|true|on|1|n|no|f|false|off|0"), "true or false"),
}


def _error(seen: str, fix: str, code: str) -> Finding:
    return Finding("error", LAUNCHER, seen, fix, code=code)


def _is_open(value: Any) -> bool:
    """A template's value that is yet to be filled in. Many of accelerate's own words are in capitals."""
    return is_unknown(value) and not str(value).replace("_", "").isalnum()


def _key_findings(document: Document) -> Iterator[Finding]:
    path = document.origin.path
    for key in (key for key in document.data if key not in FILE_KEYS and not _is_open(key)):
        close = difflib.get_close_matches(key, FILE_KEYS, 1, 0.8)
        fix = f"Did you mean {close[0]}?" if close else "Remove it."
        fix = REMEDY if key in IDENTIFYING_KEYS else f"Move it under {BLOCK}." if key in FLAT_KEYS else fix
        yield _error(f"accelerate 1.16 refuses the unknown key {key} in {path}.", fix, "accelerate-unknown-key")


def _file_findings(document: Document, flags: Mapping[str, str]) -> Iterator[Finding]:
    """What accelerate's loader refuses, however the job is distributed."""
    data, path = document.data, document.origin.path
    kind, where = data.get("distributed_type"), data.get("compute_environment", "LOCAL_MACHINE")
    if kind is None:
        seen = f"accelerate refuses {path} without distributed_type."
        yield _error(seen, "Set it to DEEPSPEED.", "accelerate-distributed-type")
    elif not re.fullmatch(_TYPES, str(kind)) and not _is_open(kind):
        seen = f"accelerate knows no distributed_type {kind}."
        yield _error(seen, "Set it to DEEPSPEED, in capitals.", "accelerate-distributed-type")
    if where != "LOCAL_MACHINE" and not _is_open(where):
        seen = f"With compute_environment {where}, accelerate takes {path} for SageMaker's, and starts no DeepSpeed."
        yield _error(seen, "Set it to LOCAL_MACHINE.", "rejected-value")
    yield from _key_findings(document)
    if path.suffix == ".json" and not document.strict_json:
        seen = f"accelerate reads {path} as strict JSON, which it is not."
        yield _error(seen, "Save it as plain JSON, or as YAML with the suffix .yaml.", "file-not-strict-json")
    member = document.root.find(PRECISION)
    is_replaced = PRECISION in flags or PRECISION in mapping_at(data, BLOCK)
    if member and document.text[member.value_start : member.end].lower() == "no" and not is_replaced:
        seen = f"accelerate reads `{PRECISION}: no` as false, and crashes on it."
        yield _error(seen, "Write 'no' in quotes.", "accelerate-unquoted-no")


def encoding_findings(file: TextFile) -> Iterator[Finding]:
    """Its YAML parser skips a byte-order mark, and its JSON parser does not."""
    is_utf8 = file.encoding == "utf-8" and not re.search("[\udc80-\udcff]", file.text)
    if not is_utf8 or (file.mark and file.path.suffix == ".json"):
        fix = "Save it as UTF-8 without a byte-order mark."
        yield _error(f"accelerate cannot read {file.path} in its encoding.", fix, "file-encoding")


def _value_findings(settings: Mapping[str, Any], values: _Values) -> Iterator[Finding]:
    for key, (is_right, right) in values.items():
        value = settings.get(key)
        is_given = value is not None or (key == "num_machines" and key in settings)
        if is_given and not is_right(value) and not is_unknown(value):
            seen = f"accelerate fails on {'null' if value is None else repr(value)} as {key}."
            yield _error(seen, f"Write {right}.", "rejected-value")


def _process_findings(document: Document, settings: Mapping[str, Any], flags: Mapping[str, str]) -> Iterator[Finding]:
    default = 1 if settings.get("distributed_type") == "NO" else -1
    if settings.get("num_processes", default) == -1:
        severity: Severity = "error" if PROGRAM in flags else "warning"
        seen = f"{document.origin.path} gives no num_processes, so accelerate refuses it without --num_processes."
        yield Finding(severity, LAUNCHER, seen, "Set it to the ranks of all nodes.", code="key-missing")


def _node_findings(settings: Mapping[str, Any]) -> Iterator[Finding]:
    """For several nodes, only the `standard` launcher is torchrun. DeepSpeed's own takes 0 ranks for all GPUs."""
    total, nodes = settings.get("num_processes"), count_of(settings.get("num_machines")) or 1
    uses_torchrun = nodes == 1 or settings.get("deepspeed_multinode_launcher") == "standard"
    if nodes > 1:
        yield from _value_findings(settings, {"machine_rank": (_spelled(r"\d+"), "the node's number, from 0")})
    if nodes > 1 or settings.get("use_cpu") is True:
        yield from _value_findings(settings, {"num_processes": _NUMBER})
    if uses_torchrun and isinstance(total, int) and 0 <= total < nodes:
        seen = f"A num_processes of {total} leaves no rank for {'the' if nodes == 1 else 'each'} machine."
        yield _error(seen, "Write the ranks of all machines together.", "rejected-value")


def _why_not_deepspeed(document: Document | None, flags: Mapping[str, str]) -> Finding | None:
    modes, code = [name for name in (*_MODES, "use_megatron_lm") if name in flags], "accelerate-distributed-type"
    if "use_deepspeed" in modes:
        return None
    if modes:
        return _error(f"With --{modes[0]}, accelerate does not start DeepSpeed.", "Remove that flag.", code)
    if document is None:
        seen = "Without --use_deepspeed, accelerate starts DeepSpeed only if its default file says so."
        return Finding("warning", LAUNCHER, seen, "Add that flag.", code=code)
    kind = document.data.get("distributed_type")
    if kind == "DEEPSPEED" or kind is None or _is_open(kind):
        return None
    seen = f"With distributed_type {kind}, accelerate does not start DeepSpeed, and ignores {BLOCK}."
    return _error(seen, "Set it to DEEPSPEED, or launch with --use_deepspeed.", code)


def _conflicts(document: Document, settings: Mapping[str, Any], flags: Mapping[str, str]) -> Iterator[Finding]:
    """The plugin refuses these in accelerate's file, however it comes by a DeepSpeed config."""
    data = document.data
    if not isinstance(data.get(BLOCK), dict | None) and not is_unknown(data[BLOCK]):
        seen = f"accelerate fails on {BLOCK} unless it is a mapping."
        yield _error(seen, f"Name the DeepSpeed config under it, as {CONFIG_FILE}.", "not-a-mapping")
    target = settings.get(CONFIG_FILE)
    if not flags.get(PROGRAMS_CONFIG) and not (isinstance(target, str) and target not in ("", "none")):
        return
    refused = [key for key in (*FLAT_KEYS, PRECISION) if key in mapping_at(data, BLOCK)]
    if PRECISION not in flags and PRECISION not in refused:
        refused += [PRECISION] if data.get(PRECISION) is not None else []
        refused += ["fp16"] if data.get("fp16") is True and PRECISION not in data else []
    if refused:
        beside = flags.get(PROGRAMS_CONFIG) or CONFIG_FILE
        seen = f"accelerate refuses {', '.join(refused)} beside {beside}."
        fix = f"Remove that from {document.origin.path}, and set it in the DeepSpeed config."
        yield Finding("error", "file", seen, fix, code="accelerate-conflict")


def settings_of(data: Mapping[str, Any], flags: Mapping[str, str]) -> dict[str, Any]:
    """Flags win over the file. Its old key fp16 counts where it has no mixed_precision."""
    old = {PRECISION: "fp16"} if data.get("fp16") is True else {}
    counts = {key: typed(flags[key]) for key in ("num_processes", "num_machines") if key in flags}
    return {**old, **data, **mapping_at(data, BLOCK), **flags, **counts}


def launch_findings(document: Document | None, flags: Mapping[str, str]) -> Iterator[Finding]:
    """`document` is what --config_file names, and `flags` are those of the command, as far as they are known."""
    data = document.data if document else {}
    if document and not (isinstance(data, dict) and ("distributed_type" in data or BLOCK in data)):
        severity: Severity = "error" if PROGRAM in flags or not flags else "warning"
        kind = "a DeepSpeed config" if isinstance(data, dict) and ZERO in data else "not that"
        seen = f"`accelerate launch --config_file` takes accelerate's own file, and {document.origin.path} is {kind}."
        fix = f"Give a DeepSpeed config as `--use_deepspeed --{CONFIG_FILE} FILE`, or set distributed_type in the file."
        yield Finding(severity, LAUNCHER, seen, fix, code="accelerate-distributed-type")
        return
    settings, modes = settings_of(data, flags), [f"--{name}" for name in _MODES if name in flags]
    if len(modes) > 1:
        seen = f"accelerate refuses {' beside '.join(modes)}."
        yield _error(seen, "Keep only --use_deepspeed.", "accelerate-distributed-type")
    if document:
        yield from _file_findings(document, flags)
        yield from _process_findings(document, settings, flags)
    yield from _value_findings(settings, _OF_ANY_JOB)
    if obstacle := _why_not_deepspeed(document, flags):
        # The Trainer starts DeepSpeed itself, under any launcher but that for CPUs.
        is_meant = data.get("distributed_type") == "DEEPSPEED" or any(map(settings.get, (BLOCK, CONFIG_FILE, ZERO)))
        if "cpu" in flags or (is_meant and PROGRAMS_CONFIG not in flags):
            yield obstacle
        if PROGRAMS_CONFIG in flags or obstacle.severity == "error":
            return
    yield from _node_findings(settings)
    yield from _value_findings(settings, _OF_DEEPSPEED)
    yield from _conflicts(document, settings, flags) if document else ()
