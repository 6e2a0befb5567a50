"""What Lightning's `DeepSpeedStrategy` makes of its arguments, as of Lightning 2.6."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from nvmebench.config.document import Document, KeyPath, lookup
from nvmebench.config.launchers.found import (
    LAUNCHER,
    ZERO,
    FoundConfig,
    Launch,
    LauncherOptions,
    Pointer,
    Unreadable,
    Written,
    count_of,
    is_unknown,
    line_of,
    mapping_at,
    yaml_string,
)
from nvmebench.config.launchers.lookalikes import other_class
from nvmebench.findings import Finding

STRATEGY = "DeepSpeedStrategy"
# How the names of its packages start: lightning, pytorch_lightning and lightning_fabric.
PACKAGES = ("lightning", "pytorch_lightning")
_OWN_CLASS = re.compile(rf"(?:(?:{'|'.join(PACKAGES)}|pl\.|L\.)[\w.]*)?{STRATEGY}")
_TRAINER_ARGUMENTS = ("devices", "accelerator", "num_nodes", "max_epochs", "accumulate_grad_batches")
_ZERO_DEFAULTS = {
    "stage": 2,
    "contiguous_gradients": True,
    "overlap_comm": True,
    "allgather_partitions": True,
    "reduce_scatter": True,
    "allgather_bucket_size": 2 * 10**8,
    "reduce_bucket_size": 2 * 10**8,
    "sub_group_size": 10**12,
}
_AIO_DEFAULTS = {
    "block_size": 2**20,
    "queue_depth": 8,
    "single_submit": False,
    "overlap_events": True,
    "thread_count": 1,
}
_ACTIVATION_KEYS = (
    "partition_activations",
    "cpu_checkpointing",
    "contiguous_memory_optimization",
    "synchronize_checkpoint_boundary",
)
# The arguments that `config` replaces.
DEFAULTS: dict[str, Any] = {
    **_ZERO_DEFAULTS,
    **_AIO_DEFAULTS,
    **dict.fromkeys((*_ACTIVATION_KEYS, "offload_optimizer", "offload_parameters", "pin_memory"), False),
    **dict.fromkeys((ZERO, "zero_allow_untested_optimizer"), True),
    **dict.fromkeys(("offload_optimizer_device", "offload_params_device"), "cpu"),
    "nvme_path": "/local_nvme",
    "optimizer_buffer_count": 4,
    "params_buffer_count": 5,
    "params_buffer_size": 10**8,
    "max_in_cpu": 10**9,
    "logging_batch_size_per_gpu": "auto",
}
_OFFLOAD = {"stage": 3, "offload_optimizer": True, "offload_parameters": True}
PRESETS: dict[str, dict[str, Any]] = {
    "deepspeed": {},
    **{f"deepspeed_stage_{stage}": {"stage": stage} for stage in (1, 2, 3)},
    "deepspeed_stage_2_offload": {"stage": 2, "offload_optimizer": True},
    "deepspeed_stage_3_offload": _OFFLOAD,
    "deepspeed_stage_3_offload_nvme": _OFFLOAD
    | dict.fromkeys(("remote_device", "offload_params_device", "offload_optimizer_device"), "nvme"),
}
_WHY = (
    "has Lightning's strategy arguments, which cannot carry all of `aio`: Lightning passes on thread_count, which "
    "DeepSpeed has ignored since 0.16.4"
)


def _offload_block(given: Mapping[str, Any], switch: str, device: str, **more: Any) -> dict[str, Any]:
    """Where the switch is unknown, so is the device."""
    block = {"device": given[switch] if is_unknown(given[switch]) else given[device], "nvme_path": given["nvme_path"]}
    return block | more | {"pin_memory": given["pin_memory"]}


def default_config(arguments: Mapping[str, Any]) -> dict[str, Any]:
    given = {**DEFAULTS, **arguments}
    config: dict[str, Any] = {}
    if given["logging_batch_size_per_gpu"] not in ("auto", None):
        config["train_micro_batch_size_per_gpu"] = given["logging_batch_size_per_gpu"]
    zero = {key: given[key] for key in _ZERO_DEFAULTS}
    if given["offload_optimizer"]:
        zero["offload_optimizer"] = _offload_block(
            given, "offload_optimizer", "offload_optimizer_device", buffer_count=given["optimizer_buffer_count"]
        )
    if given["offload_parameters"]:
        buffers = {"buffer_count": given["params_buffer_count"], "buffer_size": given["params_buffer_size"]}
        zero["offload_param"] = _offload_block(
            given, "offload_parameters", "offload_params_device", **buffers, max_in_cpu=given["max_in_cpu"]
        )
    if given[ZERO]:
        config["zero_allow_untested_optimizer"] = given["zero_allow_untested_optimizer"]
        config[ZERO] = given[ZERO] if is_unknown(given[ZERO]) else zero
    config["activation_checkpointing"] = {key: given[key] for key in _ACTIVATION_KEYS}
    return config | {"aio": {key: given[key] for key in _AIO_DEFAULTS}}


def options_of(arguments: Mapping[str, Any], steps: Callable[[str], list[str]]) -> LauncherOptions:
    config = default_config(arguments)
    if "thread_count" not in arguments:  # Lightning passes on its default, which is DeepSpeed's too.
        del config["aio"]["thread_count"]
    return LauncherOptions(config, config, _WHY, steps)


def _trainer_rules(config: Mapping[str, Any]) -> Iterator[Finding]:
    key = "gradient_accumulation_steps"
    if key in config:
        seen = "Lightning's Trainer refuses this key in a config."
        fix = "Remove it, and give the Trainer accumulate_grad_batches."
        yield Finding("error", key, seen, fix, code="lightning-accumulation")


def _argument_findings(arguments: Mapping[str, Any]) -> Iterator[Finding]:
    changed = [key for key, value in arguments.items() if key in DEFAULTS and value != DEFAULTS[key]]
    if arguments.get("config") is not None:
        if changed:
            seen = f"Beside config, Lightning ignores the strategy's {', '.join(changed)}."
            yield Finding(
                "warning", LAUNCHER, seen, "Set that in the config instead.", code="lightning-ignored-argument"
            )
        return
    for switch, device in (
        ("offload_optimizer", "offload_optimizer_device"),
        ("offload_parameters", "offload_params_device"),
    ):
        if arguments.get(device) == "nvme" and not arguments.get(switch):
            seen = f"Lightning ignores {device} unless {switch} is true, so that part is not offloaded."
            yield Finding("error", LAUNCHER, seen, f"Set {switch} too.", code="lightning-offload-off")


def launch_of(arguments: Mapping[str, Any], trainer: Mapping[str, Any] | None) -> Launch:
    """`trainer` has the Trainer's arguments. Fabric has no Trainer, and other rules."""
    launch = Launch("Lightning", tuple(_argument_findings(arguments)), frameworks=("Lightning",))
    if trainer is None:
        return launch
    devices, precision = trainer.get("devices"), trainer.get("precision") or "32"
    ranks = len(devices) if isinstance(devices, list) else count_of(devices)
    nodes = count_of(trainer.get("num_nodes", 1))
    known = not is_unknown(precision) and not trainer.get("plugins")
    element_bytes = None if not known else 2 if "16" in str(precision) else 4
    return replace(
        launch,
        ranks=ranks if nodes else None,
        nodes=nodes,
        element_bytes=element_bytes,
        accumulation=count_of(trainer.get("accumulate_grad_batches", 1)),
        rules=_trainer_rules,
    )


def _steps(document: Document, path: KeyPath, arguments: Mapping[str, Any], name: str) -> list[str]:
    file, setting = document.origin.path, f"config: {yaml_string(name)}"
    if isinstance(lookup(document.data, path), str):
        kept = "".join(f", {key}: {value}" for key, value in arguments.items() if key not in DEFAULTS)
        strategy = f"strategy: {{class_path: {STRATEGY}, init_args: {{{setting}{kept}}}}}"
        return [f"{file}, line {line_of(document, path)}: replace it with `{strategy}`"]
    steps = [f"{file}, line {line_of(document, (*path, key))}: remove {key}" for key in arguments if key in DEFAULTS]
    return [*steps, f"{file}, line {line_of(document, path)}: under {path[-1]}, set `{setting}`"]


def is_preset(name: str | None, beside: Collection[str | None]) -> bool:
    """Many programs have a strategy that is just called deepspeed, so Lightning's must stand beside its arguments."""
    return name in PRESETS and (name != "deepspeed" or any(key in beside for key in _TRAINER_ARGUMENTS))


def read_file(document: Document) -> FoundConfig | None:
    """A file of LightningCLI's, or of Hydra's with `_target_`."""
    data = document.data
    path: KeyPath = ("trainer", "strategy") if lookup(data, ("trainer", "strategy")) else ("strategy",)
    strategy = lookup(data, path)
    trainer = data["trainer"] if len(path) > 1 else None
    class_name = str(strategy.get("class_path") or strategy.get("_target_")) if isinstance(strategy, dict) else ""
    if isinstance(strategy, str) and is_preset(strategy, trainer or data):
        arguments = PRESETS[strategy]
    elif "deepspeed" in class_name.lower():
        path += ("init_args",) if "init_args" in strategy else ()
        arguments = mapping_at(data, *path)
    else:
        return None
    is_lightnings = not class_name or bool(_OWN_CLASS.fullmatch(class_name))
    config, launch = arguments.get("config"), launch_of(arguments, trainer) if is_lightnings else Launch()
    content: Written | Pointer | LauncherOptions | Unreadable
    if isinstance(config, dict):
        content = Written(document, (*path, "config"))
    elif isinstance(config, str):
        content = Pointer(config)
    elif not is_lightnings:
        content = other_class(f"{document.origin.path}, line {line_of(document, path)}", class_name)
    else:
        content = options_of(arguments, lambda name: _steps(document, path, arguments, name))
    return FoundConfig(content, "strategy", line_of(document, path), launch)
