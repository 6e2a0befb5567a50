"""What the job's processes tell the parent. `runtime/watcher/parent.py` writes these as plain JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import TypeAdapter

from nvmebench.zero.models.profiled import ProfiledModel

Phase = Literal["forward", "backward", "optimizer", "other"]
Op = Literal["read", "write"]
Content = Literal["parameters", "gradients", "optimizer state"]
# Spans by name, in seconds since the step began: the phases, `wait`, and when a `read` or `write` was outstanding.
Timeline = dict[str, tuple[tuple[float, float], ...]]


@dataclass(frozen=True)
class Transfer:
    phase: Phase
    op: Op
    kind: Content
    moved_bytes: int
    wait_seconds: float


@dataclass(frozen=True)
class Step:
    seconds: float
    phase_seconds: dict[Phase, float]
    transfers: tuple[Transfer, ...]


@dataclass(frozen=True, kw_only=True)
class Process:
    rank: int
    host: str
    # The launcher's number for it, which tells two launchers on one host apart.
    node: str = ""
    peak_ram_bytes: int
    gpu: str | None = None
    peak_gpu_bytes: int | None = None
    threads: int
    versions: dict[str, str]
    param_buffers_in_use: int
    optimizer_buffers_in_use: int


def nodes_of(processes: Sequence[Process]) -> list[list[Process]]:
    """The one with the most ranks and RAM first."""
    nodes: dict[tuple[str, str], list[Process]] = {}
    for process in processes:
        nodes.setdefault((process.host, process.node), []).append(process)
    return sorted(nodes.values(), key=lambda node: (len(node), sum(one.peak_ram_bytes for one in node)), reverse=True)


@dataclass(frozen=True, kw_only=True)
class Profile:
    config: dict[str, Any]
    model: ProfiledModel
    overflow_steps: int
    evaluation_passes: int
    engines: int
    # Whether the job had the repairs of `nvmebench run`.
    is_repaired: bool = False
    # In a trial: of each backward pass. If nothing trains, the last values that each forward pass returns.
    losses: tuple[float, ...]
    outputs: tuple[float, ...]
    # Of rank 0's median step.
    timeline: Timeline
    processes: tuple[Process, ...]
    # For each rank.
    steps: tuple[tuple[Step, ...], ...]


@dataclass(frozen=True, kw_only=True)
class Message:
    kind: Literal[
        "imported", "configured", "scratch", "alive", "started", "passes", "overflow", "step",
        "skipped", "kept", "raised", "refused", "finished", "given", "loaded", "cache", "program",
    ]  # fmt: skip
    # As nvmebench sees it. The job's own ids may be those of a namespace.
    pid: int
    # A path, the name of a function that was skipped, an exception or a reason.
    text: str = ""
    # With `scratch`: the nvme_path as the config spells it, where `text` has no links. With `cache`: the nearest
    # folder that the job sees, and in `count` how many entries it sees in the cache.
    given: str = ""
    count: int = 0
    # Where an exception was raised: file, line and function, innermost first.
    frames: tuple[tuple[str, int | None, str], ...] = ()
    # In a trial: what the job gave DeepSpeed.
    config: dict[str, Any] | None = None
    # Only rank 0 finishes with one.
    profile: Profile | None = None


MESSAGE = TypeAdapter(Message)
