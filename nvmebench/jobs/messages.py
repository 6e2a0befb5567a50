"""What the job's processes tell the parent. `runtime/watcher/parent.py` writes these as plain JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import TypeAdapter

from nvmebench.measurements import Step
from nvmebench.zero.kept_keys import kept_config
from nvmebench.zero.models.model import Observed
from nvmebench.zero.models.profiled import ProfiledModel

# The first step traces the model and creates the optimizer's files, and the second is the first to prefetch. Under
# `run`, states still move into RAM in the third. Every launch skips all three, so that all time the same batches.
WARM_UP_STEPS = 3
# Spans by name, in seconds since the step began: the phases, `wait`, and when a `read` or `write` was outstanding.
Timeline = dict[str, tuple[tuple[float, float], ...]]


@dataclass(frozen=True, kw_only=True)
class Process:
    rank: int
    host: str
    # The launcher's number for it, which tells two launchers on one host apart.
    node: str = ""
    peak_ram_bytes: int
    # With nvmebench's swapper: the same without the states that it kept in RAM.
    least_ram_bytes: int | None = None
    # What the node's peak is beyond those of its ranks: launchers and data loaders, less pages that the ranks share.
    others_ram_bytes: int = 0
    # The part of that which is worked out for this rank's data loaders, since they will keep it from the next epoch on.
    second_epoch_ram_bytes: int = 0
    # The node's peak before DeepSpeed read its config.
    preparing_ram_bytes: int = 0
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
    # Forward calls without gradients in the timed steps, and those of evaluations, which were left out of them.
    evaluation_passes: int
    untimed_passes: int = 0
    engines: int
    # Whether the job had the repairs of `nvmebench run`.
    is_repaired: bool = False
    # That command's --ram.
    ram_limit_bytes: int | None = None
    # In a trial: of each backward pass. If nothing trains, the last values that each forward pass returns.
    losses: tuple[float, ...]
    outputs: tuple[float, ...]
    # Of rank 0's median step.
    timeline: Timeline
    processes: tuple[Process, ...]
    # For each rank.
    steps: tuple[tuple[Step, ...], ...]

    @property
    def peak_gpu_bytes(self) -> int:
        return max(process.peak_gpu_bytes or 0 for process in self.processes)

    @property
    def observed(self) -> Observed:
        processes, nodes = self.processes, nodes_of(self.processes)
        beside_bytes = max(process.others_ram_bytes for process in nodes[0])
        least_bytes = sum(process.least_ram_bytes or 0 for process in nodes[0])
        return Observed(
            config=kept_config(self.config),
            ranks=len(nodes[0]),
            nodes=len(nodes),
            on_gpu=processes[0].gpu is not None,
            peak_ram_bytes=sum(process.peak_ram_bytes for process in nodes[0]) + beside_bytes,
            least_ram_bytes=least_bytes + beside_bytes if least_bytes else None,
            preparing_ram_bytes=max(process.preparing_ram_bytes for process in nodes[0]),
            peak_gpu_bytes=self.peak_gpu_bytes,
            forks_loaders=any(process.second_epoch_ram_bytes for process in processes),
            param_buffers_in_use=max(process.param_buffers_in_use for process in processes),
            optimizer_buffers_in_use=max(process.optimizer_buffers_in_use for process in processes),
        )


@dataclass(frozen=True, kw_only=True)
class Message:
    kind: Literal[
        "imported", "configured", "scratch", "alive", "started", "passes", "overflow", "step",
        "skipped", "kept", "raised", "refused", "finished", "given", "loaded", "cache", "program", "ram",
        "evaluating", "inferred",
    ]  # fmt: skip
    # As nvmebench sees it. The job's own ids may be those of a namespace.
    pid: int
    # A path, the name of a function that was skipped, an exception or a reason.
    text: str = ""
    # With `scratch`: the nvme_path as the config spells it, where `text` has no links. With `cache`: the nearest
    # folder that the job sees, and in `count` how many entries it sees in the cache.
    given: str = ""
    count: int = 0
    # With `ram`: what the rank's data loaders will add from the next epoch on.
    later_bytes: int = 0
    # Where an exception was raised: file, line and function, innermost first.
    frames: tuple[tuple[str, int | None, str], ...] = ()
    # The line that raised it, which is all that a bare `assert` tells.
    source: str = ""
    # In a trial: what the job gave DeepSpeed.
    config: dict[str, Any] | None = None
    # With `started`: whether the engine has an optimizer.
    trains: bool = False
    # Only rank 0 finishes with one. With `inferred`, it counts only if the job ends without having trained.
    profile: Profile | None = None


MESSAGE = TypeAdapter(Message)
