"""The configs in a shell or Slurm script, and what its flags show of the launcher and the job.

A config may be in a heredoc or a quoted string, or be named by a launcher's flag.
"""

import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from nvmebench.config.document import AT_RUN_TIME, JSON_SUFFIXES, YAML_SUFFIXES, Origin, parse_fragment, syntax_of
from nvmebench.config.launchers import accelerate, trainers
from nvmebench.config.launchers.accelerate_launch import (
    BLOCK,
    CONFIG_FILE,
    FLAT_KEYS,
    OWN_FILE,
    PROGRAM,
    PROGRAMS_CONFIG,
    SWITCHES,
    launch_findings,
)
from nvmebench.config.launchers.found import (
    ASSUMED,
    CERTAIN_KEYS,
    ZERO,
    FoundConfig,
    Launch,
    Pointer,
    Unreadable,
    Written,
    count_of,
    generated,
)
from nvmebench.config.launchers.in_data import configs_in_data
from nvmebench.config.launchers.in_python import configs_in_python
from nvmebench.config.placeholders import Placeholder
from nvmebench.config.shell_script import Embedded, Flag, Script
from nvmebench.errors import InputError
from nvmebench.findings import Finding
from nvmebench.shell import command_line

_ACCELERATE_LAUNCH = "accelerate[ .](commands.)?launch"
# That command, with the Trainer's flag for a config further on in it.
_WITH_TRAINER = rf"{_ACCELERATE_LAUNCH}(?:\\\r?\n|[^\n;&|])*?--deepspeed[ =]+(?![ \\-]|[Tt]rue|[Ff]alse)"
_TORCHRUN = r"\btorchrun\b|\btorch\.distributed\.(?:run|launch)\b"
_DEEPSPEED = r"(?<![\w-])deepspeed(?=[ \t]+(?:--|\\))"
# Megatron's. It gives DeepSpeed the number of data-parallel ranks, not that of all.
_MODEL_PARALLEL = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size"),
    *("ds_sequence_parallel_size", "context_parallel_size"),
)
_MENTIONS_CONFIG = re.compile(rf"{ZERO}|train_(micro_)?batch_size|\baio\b|deepspeed|distributed_type", re.IGNORECASE)
# Beside --deepspeed_config, --deepspeed is only a switch. The Trainer's own config wins over accelerate's.
_CONFIG_FLAGS = (BLOCK, trainers.KEY, CONFIG_FILE, "ds_config")


def _values(flags: Mapping[str, list[Flag]]) -> dict[str, Any]:
    """A flag without a value is a switch that is on. One with several values, in several commands, is unknown."""
    return {
        name: (each[0].value or True) if len({flag.value for flag in each}) == 1 else Placeholder(f"--{name}")
        for name, each in flags.items()
    }


def _tool(script: Script, flags: Mapping[str, Any]) -> str:
    """Where --deepspeed is only a switch, the program is not built on the Trainer, whatever its other flags."""
    config = flags.get(trainers.KEY)
    if config is True or (config is None and not script.flags(_ACCELERATE_LAUNCH)):
        return ""
    if trainers.SWIFT_PRESET.fullmatch(str(config)) or script.flags(r"\bswift[ \t]+(?:sft|pt|rlhf)\b"):
        return trainers.SWIFT
    if "finetuning_type" in flags:
        return trainers.LLAMA_FACTORY
    is_trainer = config is not None and (trainers.MICRO_BATCH in flags or "do_train" in flags)
    return trainers.TRANSFORMERS if is_trainer else ""


def _ranks_and_nodes(script: Script, tool: str) -> tuple[Any, Any]:
    torchrun, deepspeed = _values(script.flags(f"(?:{_TORCHRUN})")), _values(script.flags(_DEEPSPEED))
    if "nproc_per_node" in torchrun:
        return torchrun["nproc_per_node"], torchrun.get("nnodes", 1)
    if "num_gpus" in deepspeed:
        return deepspeed["num_gpus"], deepspeed.get("num_nodes", None if "hostfile" in deepspeed else 1)
    if slots := re.fullmatch(r"[\w.-]+:(\d+(?:,\d+)*)", str(deepspeed.get("include"))):
        return len(slots[1].split(",")), 1
    if tool == trainers.SWIFT:
        return script.filled("$NPROC_PER_NODE"), script.filled("$NNODES") if "NNODES" in script.text else 1
    return None, None


def _launch_of(script: Script) -> Launch:
    flags = _values(script.flags())
    tool = _tool(script, flags)
    launch = trainers.launch_of(flags, tool)
    ranks, nodes = map(count_of, _ranks_and_nodes(script, tool))
    if ranks and nodes:
        launch = replace(launch, ranks=ranks, nodes=nodes)
    sizes = [count_of(flags[name]) for name in _MODEL_PARALLEL if name in flags]
    if sizes and not tool:
        launch = replace(launch, model_parallel=math.prod(filter(None, sizes)) if all(sizes) else None)
    return launch


def _in_program(text: str, embedded: Embedded) -> list[FoundConfig]:
    """A heredoc that is itself a Python program or a job script."""
    origin = embedded.origin
    if not (origin.shell_expands and re.search(r"[$`\\]", text)) and not origin.strips_tabs:
        if embedded.target.endswith(".py") or embedded.command_is_python:
            return configs_in_python(text, replace(origin, shell_expands=False))
        return configs_in_shell(text, replace(origin, shell_expands=False))
    if ZERO not in text:
        return []
    raise InputError(
        f"{origin.path}, line {embedded.line}: this heredoc is a program, which the shell changes before it runs, so "
        f"its config is known only at run time. {AT_RUN_TIME}"
    )


def _in_embedded(script: Script, embedded: Embedded, flags: Mapping[str, str]) -> Iterator[FoundConfig]:
    text, suffix = script.text[embedded.start : embedded.end], os.path.splitext(embedded.target)[1].lower()
    if not _MENTIONS_CONFIG.search(text):
        return
    is_program = embedded.command_is_python or suffix in (".py", ".sh", ".slurm", ".sbatch") or text.startswith("#!")
    is_piece = embedded.target in script.extended or text.lstrip().startswith('"')
    if ZERO in text and is_piece and not is_program:
        message = (
            f"{script.origin.path}, line {embedded.line}: this config is assembled at run time, from several pieces. "
            "It is unchanged. Run `nvmebench apply` or `check` on the finished file, just before the job starts."
        )
        yield FoundConfig(Unreadable(message), embedded.target, embedded.line)
        return
    try:
        if is_program:
            found = [(each, each.line) for each in _in_program(text, embedded)]
        else:
            document = parse_fragment(text, embedded.origin, syntax_of(text, suffix))
            found = [(each, embedded.line) for each in configs_in_data(document, flags)]
    except InputError as error:
        is_meant = is_program or suffix in (*JSON_SUFFIXES, *YAML_SUFFIXES) or text.lstrip().startswith("{")
        message = str(error)
        if embedded.unclosed:
            message = (
                f"{script.origin.path}, line {embedded.line}: the shell never finds the end of this heredoc. Put "
                f"{embedded.unclosed} on a line of its own, with no spaces before or after it."
            )
        found = [(FoundConfig(Unreadable(message)), embedded.line)] if is_meant and ZERO in text else []
    for candidate, line in found:
        content = candidate.content
        if isinstance(content, Written):
            content = replace(content, offset=content.offset + embedded.start)
        yield replace(candidate, content=content, name=embedded.target or candidate.name, line=line)


def _flat_flags(script: Script, flags: Mapping[str, list[Flag]], values: Mapping[str, str]) -> FoundConfig:
    path, given = script.origin.path, [key for key in FLAT_KEYS if key in flags]
    line = flags["use_deepspeed"][-1].line

    def steps(name: str) -> list[str]:
        removed = [f"{path}, line {flags[key][-1].line}: remove --{key}" for key in given]
        return [*removed, f"{path}, line {line}: add `{command_line(f'--{CONFIG_FILE}', Path(name))}`"]

    flat = {key: values[key] for key in given}
    options, findings = accelerate.launched_options(flat, values.get("mixed_precision"), steps)
    return FoundConfig(options, "accelerate", line, replace(accelerate.launch_of(values), findings=tuple(findings)))


def _named_by_flags(script: Script, own: Mapping[str, list[Flag]], values: Mapping[str, str]) -> list[FoundConfig]:
    """`own` and `values` are the flags of `accelerate launch`."""
    flags = script.flags()
    for name in _CONFIG_FLAGS:
        launch = accelerate.launch_of(values) if name == CONFIG_FILE else Launch()
        found = [
            trainers.from_argument(flag.value, f"{script.origin.path}, line {flag.line}", flag.line, launch)
            for flag in flags.get(name, ())
            if flag.value.lower() not in ("", "true", "false")
        ]
        if found:
            return found
    if OWN_FILE in own:
        return [FoundConfig(Pointer(flag.value, values), flag.value, flag.line) for flag in own[OWN_FILE]]
    return [_flat_flags(script, own, values)] if "use_deepspeed" in own and "zero_stage" in own else []


def _is_other(name: str, configs: list[FoundConfig]) -> bool:
    """Whether the file is certainly none of those that the script's own configs go to."""
    return "$" not in name and all(
        "$" not in (own := os.path.basename(each.name)) and own != os.path.basename(name) for each in configs
    )


def _accelerate_flags(script: Script) -> tuple[dict[str, list[Flag]], dict[str, str]]:
    """Those of `accelerate launch`, and their values. Of several commands, it is not known which starts the job."""
    complete = script.complete_flags(_ACCELERATE_LAUNCH, SWITCHES)
    own = script.flags(_ACCELERATE_LAUNCH) if complete is None else complete
    values = {name: each[-1].value for name, each in own.items()}
    if complete is not None:
        values[PROGRAM] = ""
    if (commands := script.count(_ACCELERATE_LAUNCH)) > 1:
        values = {name: value for name, value in values.items() if name not in SWITCHES or name == "use_deepspeed"}
        for name in values.keys() - {"use_deepspeed"}:
            # A command without any of DeepSpeed's own options is another job, but one without --num_processes is not.
            is_left_out = len(own[name]) < commands and name not in (*FLAT_KEYS, CONFIG_FILE, OWN_FILE)
            if is_left_out or len({flag.value for flag in own[name]}) > 1:
                values[name] = Placeholder(f"--{name}")
    if own and any(name in script.flags() for name in _CONFIG_FLAGS if name != CONFIG_FILE):
        values[PROGRAMS_CONFIG] = "--deepspeed" if complete is not None and script.count(_WITH_TRAINER) else ""
    return own, values


def _with_accelerate(
    script: Script, launch: Launch, own: Mapping[str, list[Flag]], values: Mapping[str, str]
) -> Launch:
    """accelerate has to accept its flags and its own file, wherever the DeepSpeed config is."""
    if OWN_FILE not in own:
        is_in_charge = PROGRAMS_CONFIG in values or any(name in own for name in ("use_deepspeed", CONFIG_FILE))
        return replace(launch, findings=tuple(launch_findings(None, values)) if is_in_charge else ())
    flag = own[OWN_FILE][-1]
    if script.count(_ACCELERATE_LAUNCH) > 1:
        return launch
    if os.path.normpath(flag.value) not in script.written_files():
        return replace(launch, accelerate_file=Pointer(flag.value, values, script.directory_at(flag.line)))
    for embedded in (each for each in script.embedded if each.target == flag.value):
        text = script.text[embedded.start : embedded.end]
        with suppress(InputError):
            document = parse_fragment(text, embedded.origin, syntax_of(text, os.path.splitext(flag.value)[1]))
            return replace(launch, findings=tuple(launch_findings(document, values)))
    return launch


def _candidates(script: Script, own: Mapping[str, list[Flag]], values: Mapping[str, str]) -> list[FoundConfig]:
    origin = script.origin
    found = [candidate for embedded in script.embedded for candidate in _in_embedded(script, embedded, values)]
    named = _named_by_flags(script, own, values)
    # A script often writes a launcher's file too, which names the config that it has just written.
    pointers = {
        os.path.normpath(target): replace(each, content=replace(each.content, target=target))
        for each in (*named, *found)
        if isinstance(each.content, Pointer) and (target := script.filled(each.content.target))
    }
    configs = []
    for each in found:
        content, pointer = each.content, pointers.pop(os.path.normpath(each.name), None)
        if isinstance(content, Written) and pointer:
            configs.append(each if each.launch.name else replace(each, launch=pointer.launch))
        elif isinstance(content, Written) and not content.prefix and not set(content.data) & set(CERTAIN_KEYS):
            continue
        elif not isinstance(content, Pointer):
            configs.append(each)
    written = script.written_files()
    if configs:
        # accelerate's own file may well name the config that the script writes.
        launchers = {os.path.normpath(flag.value) for flag in own.get(OWN_FILE, ())}
        others = (name for name in pointers if name not in written and name not in launchers)
        return [*configs, *(pointers[name] for name in others if _is_other(name, configs))]
    files = (generated(origin.path, written[name], name) if name in written else pointers[name] for name in pointers)
    return [*files, *(each for each in named if not isinstance(each.content, Pointer))]


def _in_directory(script: Script, candidate: FoundConfig) -> FoundConfig:
    if not isinstance(candidate.content, Pointer):
        return candidate
    flags = (flag for named in script.flags().values() for flag in named if flag.value == candidate.content.target)
    directories = {script.directory_at(line) for line in (candidate.line, *(flag.line for flag in flags))}
    directory = directories.pop() if len(directories) == 1 else None
    return replace(candidate, content=replace(candidate.content, directory=directory))


def _with_assumptions(script: Script, candidate: FoundConfig) -> FoundConfig:
    """Says what was taken for the variables that the script has from its caller, so that the user can object."""
    content = candidate.content
    text = content.document.text if isinstance(content, Written) and content.document.origin.shell_expands else ""
    from_caller = script.variables.expand(f"{text} {script.flag_values()}").from_caller if script.variables else {}
    if not from_caller:
        return candidate
    said = {True: "has its default", False: "is as in this environment"}
    seen = f"It is assumed that {' and that '.join(f'${name} {said[how]}' for name, how in from_caller.items())}."
    fix = f"To check {script.origin.path} with other values, export those variables as you do for the job."
    note = Finding("note", ASSUMED, seen, fix, code="job-from-launcher")
    return replace(candidate, launch=replace(candidate.launch, findings=(*candidate.launch.findings, note)))


def configs_in_shell(text: str, origin: Origin) -> list[FoundConfig]:
    """The configs that the script holds, and the other files that it names."""
    if "\n" not in text and "\r" in text.rstrip():
        raise InputError(f"{origin.path} ends its lines with a bare CR, so to a shell it is one line. Save it with LF.")
    script = Script(text, origin)
    own, values = _accelerate_flags(script)
    launch, found = _with_accelerate(script, _launch_of(script), own, values), _candidates(script, own, values)
    found = [replace(each, launch=each.launch.within(launch)) for each in found]
    return [_with_assumptions(script, _in_directory(script, each)) for each in found]
