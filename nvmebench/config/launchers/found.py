"""The forms in which a file can hold a DeepSpeed config, or lead to one."""

import base64
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from nvmebench.config.document import Document, KeyPath, lookup
from nvmebench.config.placeholders import Placeholder
from nvmebench.config.spans import line_number
from nvmebench.findings import Finding

ZERO = "zero_optimization"
# The key of findings about what a launcher does with a file.
LAUNCHER = "launcher"
# That of the note on the variables that a script takes from its caller.
ASSUMED = "assumed"
# No program but DeepSpeed has keys of these names.
IDENTIFYING_KEYS = (ZERO, "aio")
# In a script, a mapping with one of these is a config. Others, such as train_batch_size, may be the script's own.
CERTAIN_KEYS = (ZERO, "train_micro_batch_size_per_gpu")
_OWN_KEYS = (*CERTAIN_KEYS, "aio", "train_batch_size", "steps_per_print")
# What hands the config to DeepSpeed: the script itself, transformers' Trainer, accelerate or Lightning.
Framework = Literal["DeepSpeed", "Trainer", "accelerate", "Lightning"]
FRAMEWORKS: tuple[Framework, ...] = ("DeepSpeed", "Trainer", "accelerate", "Lightning")
_JOB_FIELDS = (
    "element_bytes",
    "accumulation",
    "gradient_checkpointing",
    "lora_rank",
    "inference",
    "micro_batch",
    "quantizes",
)


@dataclass(frozen=True)
class Launch:
    """What a launcher's settings add to the config."""

    # All that have a name here read a config file with Python's `json`.
    name: str = ""
    findings: tuple[Finding, ...] = ()
    # On each node.
    ranks: int | None = None
    nodes: int | None = None
    element_bytes: int | None = None
    # These too are None where the settings do not show them.
    accumulation: int | None = None
    gradient_checkpointing: bool | None = None
    lora_rank: int | None = None
    inference: bool | None = None
    micro_batch: int | None = None
    # Whether the model may be quantized as it is loaded, as for QLoRA.
    quantizes: bool | None = None
    # The names of accelerate's options that are set.
    options: frozenset[str] = frozenset()
    # What it refuses in a config that DeepSpeed would take.
    rules: Callable[[Mapping[str, Any]], Iterable[Finding]] = lambda config: ()
    # Those that the job may use, as far as the settings tell.
    frameworks: tuple[Framework, ...] = FRAMEWORKS
    # The ranks that share one micro-batch and count as one in train_batch_size. None if the script decides it.
    model_parallel: int | None = 1
    # The file that a script gives to `accelerate launch --config_file`.
    accelerate_file: "Pointer | None" = None

    @property
    def uses_accelerate(self) -> bool:
        """The Trainer does too."""
        return set(self.frameworks) <= {"Trainer", "accelerate"}

    def within(self, outer: "Launch") -> "Launch":
        """`outer` is that of the script or file that led here, and adds what these settings do not show."""
        own, other = (self, outer) if self.name else (outer, self)
        added = {name: getattr(other, name) for name in _JOB_FIELDS if getattr(own, name) is None}
        if own.ranks is None:
            added |= {"ranks": other.ranks, "nodes": other.nodes}
        return replace(
            own,
            findings=tuple(dict.fromkeys((*outer.findings, *self.findings))),
            rules=lambda config: dict.fromkeys((*outer.rules(config), *self.rules(config))),
            frameworks=tuple(name for name in own.frameworks if name in other.frameworks) or own.frameworks,
            model_parallel=other.model_parallel if own.model_parallel == 1 else own.model_parallel,
            options=own.options | other.options,
            accelerate_file=own.accelerate_file or other.accelerate_file,
            **added,
        )


ANY_LAUNCH = Launch()


@dataclass(frozen=True)
class Written:
    """A config that is written out, and can be edited."""

    document: Document
    prefix: KeyPath = ()
    # Where the document's text starts in its file.
    offset: int = 0

    @property
    def data(self) -> dict[str, Any]:
        data: dict[str, Any] = lookup(self.document.data, self.prefix)
        return data

    @property
    def variables(self) -> dict[KeyPath, str]:
        """Where `data` has the value of one of the script's variables, with the script's spelling."""

        def filled(unfilled: Any, value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, str]]:
            if isinstance(unfilled, dict) and isinstance(value, dict):
                for key in (key for key in unfilled if key in value):
                    yield from filled(unfilled[key], value[key], (*path, key))
            elif isinstance(unfilled, Placeholder | list) and unfilled != value and not is_unknown(value):
                yield path, str(unfilled)

        return dict(filled(lookup(self.document.unfilled, self.prefix), self.data, ()))


@dataclass(frozen=True)
class LauncherOptions:
    """A launcher's own settings, which cannot carry all of `aio`."""

    # The config that the launcher makes of them.
    data: dict[str, Any]
    # The config that their author meant, ready to be a file of its own.
    meant: dict[str, Any]
    # Completes "FILE ...".
    why: str
    # What to change so that the launcher reads a JSON file of this name.
    steps: Callable[[str], list[str]]


@dataclass(frozen=True)
class Pointer:
    """The name of another file."""

    target: str
    # Those of the command that is given the file.
    flags: Mapping[str, str] = field(default_factory=dict)
    # Where a script has gone by then, from where it was launched. None if that is known only at run time.
    directory: str | None = ""


@dataclass(frozen=True)
class Unreadable:
    """A config that is there, and why it cannot be read."""

    message: str


@dataclass(frozen=True)
class FoundConfig:
    content: Written | LauncherOptions | Pointer | Unreadable
    name: str = ""
    line: int = 1
    launch: Launch = Launch()


def generated(script: object, line: int, target: str) -> FoundConfig:
    """A file that a script names and also writes. What is there now is left from an earlier run."""
    message = (
        f"{script}, line {line} writes {target} at run time, in a way that cannot be read without running it, so an "
        f"edit of {target} would be lost. Nothing is changed. Give the template that it is made from, if there is one, "
        "or have the script run `nvmebench apply` or `check` on the finished file, just before the job starts."
    )
    return FoundConfig(Unreadable(message), target, line)


def is_result(data: Any) -> bool:
    return isinstance(data, Mapping) and "schema" in data and "verdict" in data


def is_deepspeed_config(data: Any) -> bool:
    if not isinstance(data, dict) or is_result(data):
        return False
    precision = any(lookup(data, (name, "enabled")) is not None for name in ("fp16", "bf16"))
    return precision or any(key in data for key in _OWN_KEYS) or lookup(data, ("optimizer", "params")) is not None


def mapping_at(data: Any, *path: str) -> dict[str, Any]:
    """Empty where there is none."""
    value = lookup(data, path)
    return value if isinstance(value, dict) else {}


def line_of(document: Document, path: KeyPath) -> int:
    """That of the key, or of the nearest parent that is written out."""
    block, start = document.root, document.root.start
    for key in path:
        member = block.find(key)
        start = member.start if member else start
        if not member or not member.block:
            break
        block = member.block
    return document.origin.first_line + line_number(document.text, start) - 1


def count_of(value: Any) -> int | None:
    text = str(value)
    return int(text) if text.isdecimal() and len(text) < 10 and int(text) else None


def typed(value: Any) -> Any:
    """What a command line's text stands for: a number, a switch, or the text in small letters."""
    if isinstance(value, str) and not is_unknown(value):
        try:
            return json.loads(value.lower())
        except (ValueError, RecursionError):
            return value.lower()
    return value


def is_unknown(value: Any) -> bool:
    return isinstance(value, Placeholder)


def yaml_string(text: str) -> str:
    return text if re.fullmatch(r"[\w./-]+\.json", text) else json.dumps(text, ensure_ascii=False)


def named_config(value: str, where: str, key: str) -> Pointer | LauncherOptions:
    """Hugging Face's loaders take a path, or the JSON itself, as it is or in base64."""
    for decode in (str, base64.urlsafe_b64decode):
        try:
            data = json.loads(decode(value))
        except (ValueError, RecursionError):
            continue
        if is_deepspeed_config(data):
            why = f"has its config encoded in the string `{key}`, which is not edited in place"
            return LauncherOptions(data, data, why, lambda name: [f"{where}: replace the value of {key} with {name}"])
    return Pointer(value)
