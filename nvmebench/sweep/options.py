"""What a user can ask of a sweep."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Definition:
    """The part that a preset or a --spec file can also give. None means not given."""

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


@dataclass(frozen=True)
class SweepOptions(Definition):
    """The flags of `nvmebench sweep`. Sizes are in bytes and times in seconds."""

    directories: Sequence[Path] = field(default_factory=tuple)
    preset: str | None = None
    spec: Path | None = None
    config: Path | None = None
    model: str | None = None
    ranks: int | None = None
    engine: Literal["aio", "gds"] | None = None
    device: Literal["cpu", "cuda"] | None = None
    huge_pages: bool = True
    allow_busy: bool = False
    out: Path | None = None
    resume: Path | None = None
    dry_run: bool = False
