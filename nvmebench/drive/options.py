"""What a user can ask of a sweep."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from nvmebench.arguments import StrPath
from nvmebench.knobs import AXES
from nvmebench.settings import Setting


@dataclass(frozen=True)
class Definition:
    """The part that a preset or a --spec file can also give. None means not given.

    Callers may rely on the order of these fields, so a further one must be `field(default=None, kw_only=True)`.
    """

    block_size: Sequence[int] | None = None
    queue_depth: Sequence[int] | None = None
    parallelism: Sequence[int] | None = None
    single_submit: Sequence[bool] | None = None
    overlap_events: Sequence[bool] | None = None
    io_size: int | None = None
    strategy: Literal["race", "grid"] | None = None
    workload: str | None = None
    time_budget: float | None = None
    write_budget: int | None = None
    sustain: bool | None = None

    def over(self, other: "Definition") -> "Definition":
        """This one's values, and the other's where this one has none."""
        given = {f.name: getattr(self, f.name) for f in fields(Definition) if getattr(self, f.name) is not None}
        return replace(other, **given)

    @staticmethod
    def spanning(settings: Iterable[Setting]) -> "Definition":
        """The smallest grid that holds these settings."""
        values: dict[str, set[Any]] = {axis: set() for axis in AXES}
        for setting in settings:
            for axis, knob in AXES.items():
                values[axis].add(getattr(setting, knob.name))
        axes: dict[str, Any] = {axis: tuple(sorted(found)) for axis, found in values.items()}
        return Definition(**axes)


@dataclass(frozen=True)
class SweepOptions(Definition):
    """The flags of `nvmebench sweep`. Sizes are in bytes and times in seconds, or text as the flags take it."""

    directories: Sequence[StrPath] = field(default_factory=tuple)
    preset: str | None = None
    spec: StrPath | None = None
    config: StrPath | None = None
    model: StrPath | None = None
    ranks: int | None = None
    engine: Literal["aio", "gds"] | None = None
    device: Literal["cpu", "cuda"] | None = None
    huge_pages: bool = True
    allow_busy: bool = False
    out: StrPath | None = None
    resume: StrPath | None = None
    dry_run: bool = False
    inference: bool = field(default=False, kw_only=True)
    gradient_checkpointing: bool = field(default=False, kw_only=True)
    lora: int | None = field(default=None, kw_only=True)
    dtype: Literal["bf16", "fp16", "fp32"] | None = field(default=None, kw_only=True)
