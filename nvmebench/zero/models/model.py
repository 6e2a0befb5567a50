"""All that ZeRO-3 needs to know about a model, and the flags that say what a job does with it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, cast

from nvmebench.arguments import argument, optional, parse_flag
from nvmebench.errors import InputError
from nvmebench.units import parse_count

Shapes = dict[str, tuple[int, ...]]
Dtype = Literal["bf16", "fp16", "fp32"]


@dataclass(frozen=True, kw_only=True)
class JobFlags:
    """What a config does not say about its job."""

    inference: bool = False
    gradient_checkpointing: bool = False
    lora_rank: int | None = None
    dtype: Dtype | None = None


@dataclass(frozen=True)
class Call:
    """One call of a module in a forward pass."""

    module: str
    # The module's class, which `leaf_module` goes by.
    kind: str = ""
    # What ZeRO-3 fetches for it: its own parameters, then `external`. A tied one has its name in the shapes.
    params: tuple[str, ...] = ()
    children: tuple["Call", ...] = ()
    # Whether gradient checkpointing, if it is on, runs this call again in the backward pass.
    checkpointed: bool = False
    # Other modules' parameters that it reads. DeepSpeed learns of them in the engine's first forward pass.
    external: tuple[str, ...] = ()
    # False if checkpointing repeats only what is within this call, so that its own hooks do not run again.
    hooks_repeated: bool = True
    # Whether a dropout follows its children. That saves a tensor, so a recomputation runs up to there.
    ends_in_dropout: bool = False

    def walk(self) -> Iterator["Call"]:
        yield self
        for child in self.children:
            yield from child.walk()


@dataclass(frozen=True, kw_only=True)
class Observed:
    """What `profile` saw of the job."""

    # As DeepSpeed resolved it.
    config: dict[str, object]
    # On each node.
    ranks: int
    nodes: int = 1
    on_gpu: bool = False
    # For the node with the most, once DeepSpeed has read its config.
    peak_ram_bytes: int = 0
    # The same without the optimizer's states that nvmebench's swapper kept in RAM. None if the job did not use that.
    least_ram_bytes: int | None = None
    # The peak before that, which no config changes. A helper that tokenizes the data may need more than the ranks.
    preparing_ram_bytes: int = 0
    # What torch reserved at most, on the GPU with the most. 0 without a GPU.
    peak_gpu_bytes: int = 0
    # Whether its data loaders are forked anew in each epoch, and so keep copies of what the steps rewrite.
    forks_loaders: bool = False
    # The most that one rank held at once.
    param_buffers_in_use: int = 0
    optimizer_buffers_in_use: int = 0

    def __post_init__(self) -> None:
        if min(self.ranks, self.nodes) < 1:
            raise ValueError("it has no ranks")

    @property
    def whole_peak_bytes(self) -> int:
        return max(self.peak_ram_bytes, self.preparing_ram_bytes)


@dataclass(frozen=True)
class Model:
    name: str
    # In the order of `named_parameters`, which is also the optimizer's unless `groups` says otherwise.
    shapes: Shapes
    # False for a guess: the shapes of a typical decoder.
    exact: bool = True
    # The outermost call of a forward pass; None where only the shapes are known.
    forward: Call | None = None
    frozen: frozenset[str] = frozenset()
    # The optimizer's parameter groups; empty for one group of all that is trainable.
    groups: tuple[tuple[str, ...], ...] = ()
    flags: JobFlags = field(default_factory=JobFlags)
    # What Hugging Face's Trainer fills "auto" from; 0 to take it from the shapes.
    stated_hidden_size: int = 0
    observed: Observed | None = None
    # Those of one rank's largest micro-batch, if a profile saw it.
    tokens: int = 0
    # Why `exact` is false, as a clause: "only its size was given".
    guessed_because: str = ""
    # Whether it is one of transformers' models, which sets up the weights in its own way.
    from_transformers: bool = False
    # torch's `use_reentrant` for gradient checkpointing, if a profile saw it.
    reentrant: bool | None = None
    # The quantization_config of its config. The shapes are those of the model without it.
    quantization: dict[str, Any] | None = None
    # What else was assumed, as sentences for the user: the modules that LoRA adapts, for example.
    notes: tuple[str, ...] = ()

    @cached_property
    def elements(self) -> dict[str, int]:
        return {name: math.prod(shape) for name, shape in self.shapes.items()}

    @cached_property
    def parameters(self) -> int:
        return sum(self.elements.values())

    @property
    def trainable(self) -> list[str]:
        return [] if self.flags.inference else [name for name in self.shapes if name not in self.frozen]

    @cached_property
    def hidden_size(self) -> int:
        widths = [min(shape) for shape in self.shapes.values() if len(shape) == 2] or [1024]
        return self.stated_hidden_size or max(set(widths), key=widths.count)

    @cached_property
    def vocabulary_size(self) -> int:
        """Taken to be the longer side of the largest matrix that has the hidden size."""
        return max(
            (max(each) for each in self.shapes.values() if len(each) == 2 and self.hidden_size in each), default=0
        )

    @cached_property
    def layers(self) -> int:
        return max(1, sum(call.checkpointed for call in self.forward.walk()) if self.forward else 0)


# With the names that torch and a model's config.json use.
_DTYPES = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16", "fp32": "fp32", "float32": "fp32"}
_MAX_LORA_RANK = 65536


def parse_dtype(value: object) -> Dtype:
    name = str(value).strip().lower().removeprefix("torch.")
    if name not in _DTYPES:
        raise InputError(f"{value!r} is not one of bf16, fp16, fp32.")
    return cast(Dtype, _DTYPES[name])


def parse_lora_rank(value: object) -> int:
    rank = parse_count(value)
    if rank > _MAX_LORA_RANK:
        raise InputError(f"{rank:,} is too large. Give the adapter's rank (`r` in its LoraConfig), such as 8 or 64.")
    return rank


def job_flags(
    *, inference: object = False, gradient_checkpointing: object = False, lora: object = None, dtype: object = None
) -> JobFlags:
    """They describe the job, so they hold without --model too: for the config alone, and for any assumed model."""
    flags = JobFlags(
        inference=argument("--inference", inference, parse_flag),
        gradient_checkpointing=argument("--gradient-checkpointing", gradient_checkpointing, parse_flag),
        lora_rank=optional("--lora", lora, parse_lora_rank),
        dtype=optional("--dtype", dtype, parse_dtype),
    )
    if flags.inference and flags.gradient_checkpointing:
        raise InputError(
            "--inference and --gradient-checkpointing contradict each other: checkpointing repeats layers in the "
            "backward pass, and inference has none. Give only the one that describes your job."
        )
    return flags


def flag_words(flags: JobFlags) -> list[str]:
    """As they are typed on a command line."""
    words = ["--inference"] if flags.inference else []
    if flags.gradient_checkpointing:
        words.append("--gradient-checkpointing")
    if flags.lora_rank:
        words += ["--lora", str(flags.lora_rank)]
    return [*words, "--dtype", flags.dtype] if flags.dtype else words
