"""The cheapest changes with which a job has the buffers that it needs, and fits into RAM."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from nvmebench.config.document import KeyPath
from nvmebench.units import MIB
from nvmebench.zero.fetching import Fetching
from nvmebench.zero.job import OPTIMIZER, PARAM, ZERO, Job
from nvmebench.zero.layout import Layout

Changes = dict[KeyPath, Any]
PARAM_COUNT, PARAM_SIZE, MAX_IN_CPU = (*PARAM, "buffer_count"), (*PARAM, "buffer_size"), (*PARAM, "max_in_cpu")
OPTIMIZER_COUNT, SUB_GROUP = (*OPTIMIZER, "buffer_count"), (ZERO, "sub_group_size")
_REUSE_DISTANCES = (10**9, 10**8, 10**7, 10**6, 0)
_SUB_GROUP_SIZES = (10**9, 3 * 10**8, 10**8, 3 * 10**7, 10**7)
_SMALL_BUCKET = 10**7
# A change that saves less than this is not worth naming.
_LEAST_SAVING_BYTES = 16 * MIB


def in_words(changes: Mapping[KeyPath, Any]) -> str:
    """Values are spelled as they are written in a config."""

    def spelled(value: Any) -> str:
        return str(value).lower() if isinstance(value, bool) else str(value)

    words = [f"{'.'.join(path[1:])} to {spelled(value)}" for path, value in changes.items()]
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def count_changes(layout: Layout, pool_elements: int) -> Changes:
    """Enough parameter buffers. More reads are cheaper than a larger pool, so that grows only if nothing else helps."""
    job, fetching = layout.job, Fetching(layout)
    now = limits = fetching.limits
    if fetching.outcome(now) == "runs":
        return {}
    size = max(1, layout.least_param_buffer_elements)
    most = max(now.buffers, pool_elements // size)
    if fetching.least_buffers(limits) > most:
        options = [
            replace(now, reuse_distance=distance, prefetch=0 if fetching.prefetch_is_erratic else now.prefetch)
            for distance in (now.reuse_distance, *(d for d in _REUSE_DISTANCES if d < now.reuse_distance))
        ]
        enough = (option for option in options if fetching.least_buffers(option) <= most)
        limits = next(enough, None) or min(options, key=fetching.least_buffers)
    changes: Changes = {}
    if fetching.outcome(limits) != "runs":
        changes[PARAM_COUNT] = count = fetching.least_buffers(limits)
        if size < job.param_buffer_elements and count * job.param_buffer_elements > pool_elements:
            changes[PARAM_SIZE] = size
    if limits.reuse_distance != now.reuse_distance:
        changes[job.stage3_key("max_reuse_distance")] = limits.reuse_distance
    if limits.prefetch != now.prefetch:
        changes[job.stage3_key("prefetch_bucket_size")] = limits.prefetch
    return changes


def buffer_changes(layout: Layout) -> Changes:
    """What the job needs in order to run at all."""
    job, changes = layout.job, Changes()
    if job.swaps(OPTIMIZER) and job.optimizer_buffers < layout.least_optimizer_buffers:
        changes[OPTIMIZER_COUNT] = layout.least_optimizer_buffers
    if job.swaps(PARAM):
        if job.param_buffer_elements < layout.least_param_buffer_elements:
            changes[PARAM_SIZE] = layout.least_param_buffer_elements
        changes |= count_changes(layout.with_values(changes), job.param_buffers * job.param_buffer_elements)
    return changes


def _savings(layout: Layout) -> Iterator[Changes]:
    """Ways to use less RAM, from those that cost no speed to those that change the checkpoints."""
    job = layout.job
    if job.swaps(PARAM):
        yield {PARAM_SIZE: max(1, layout.least_param_buffer_elements)}
    if job.swaps(OPTIMIZER):
        yield {OPTIMIZER_COUNT: max(job.states + 1, layout.least_optimizer_buffers)}
    yield {(ZERO, "reduce_bucket_size"): _SMALL_BUCKET}
    if job.swaps(OPTIMIZER) and job.pipelines:
        switches = [(*OPTIMIZER, key) for key in ("pipeline_read", "pipeline_write")]
        yield {**{path: False for path in switches if job.switch(False, *path)}, OPTIMIZER_COUNT: job.states + 1}
    if job.swaps(PARAM):
        yield {PARAM_COUNT: 1}
        yield {MAX_IN_CPU: 0}
    yield from ({(*block, "pin_memory"): False} for block in (PARAM, OPTIMIZER) if job.offloads(block))
    sizes = [size for size in _SUB_GROUP_SIZES if size < job.sub_group_elements]
    for on_nvme in ({}, _to_nvme(job, PARAM), _to_nvme(job, OPTIMIZER)):
        yield on_nvme
        yield from ({**on_nvme, SUB_GROUP: size} for size in sizes)


def _to_nvme(job: Job, block: KeyPath) -> Changes:
    """Only where the other block names a drive."""
    path = job.nvme_path(block) or job.nvme_path(PARAM) or job.nvme_path(OPTIMIZER)
    if not path or not job.swapping or job.swaps(block) or not job.offloads(block):
        return {}
    changes: Changes = {(*block, "device"): "nvme", (*block, "nvme_path"): path}
    return {**changes, MAX_IN_CPU: 0} if block == PARAM else changes


@dataclass(frozen=True)
class Remedy:
    changes: Changes
    # With them. If it is above the limit, nothing fits, and no other changes that were tried take less.
    cost_bytes: int


def fitting_changes(layout: Layout, cost: Callable[[Layout], int], limit_bytes: int) -> Remedy:
    """The buffers that the job needs, and as few savings as bring `cost` down to the limit."""

    def remedy(savings: list[Changes]) -> Remedy:
        changes = {path: value for saving in savings for path, value in saving.items()}
        changes |= buffer_changes(layout.with_values(changes))
        changes = {path: value for path, value in changes.items() if layout.job.get(*path) != value}
        return Remedy(changes, cost(layout.with_values(changes)))

    taken: list[Changes] = []
    best = remedy(taken)
    # A saving may pay only after a later one, as max_in_cpu does after sub_group_size.
    for saving in 2 * list(filter(None, _savings(layout))):
        if best.cost_bytes <= limit_bytes:
            break
        tried = best if saving in taken else remedy([*taken, saving])
        if tried.cost_bytes <= best.cost_bytes - _LEAST_SAVING_BYTES or tried.cost_bytes <= limit_bytes:
            best = tried
            taken.append(saving)
    for saving in reversed(taken[:-1] if best.cost_bytes <= limit_bytes else []):
        others = [other for other in taken if other is not saving]
        if (tried := remedy(others)).cost_bytes <= limit_bytes:
            best, taken = tried, others
    return best
