"""Why a config key or a variable has the value that `init` or `optimize` gave it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from nvmebench.change import Change
from nvmebench.host.limits import (
    HUGE_PAGES_VALUE,
    HUGE_PAGES_VARIABLE,
    MALLOC_KEEPS_ALL,
    MALLOC_KEEPS_SMALL,
    MALLOC_MERGES_GAPS,
    MALLOC_RETURNS_ALL,
    THREADS_VARIABLE,
)
from nvmebench.runtime.environment import BIND_RANKS, RAM
from nvmebench.units import format_size
from nvmebench.zero.estimate import Estimate
from nvmebench.zero.job import Job
from nvmebench.zero.keys import (
    BLOCK_SIZE,
    BUCKET,
    LEGACY_KEYS,
    MAX_IN_CPU,
    OPTIMIZER,
    OPTIMIZER_COUNT,
    OVERLAP,
    PARAM,
    PARAM_COUNT,
    PARAM_SIZE,
    PIPELINES,
    RATIO,
    REFLOW,
    RUN_MARK,
    STAGE,
    SUB_GROUP,
    WITHOUT_TIMER,
    ZERO,
)

_NO_PAGE_FAULTS = "so the next step reuses that memory without page faults."


def place_of(block: str, estimate: Estimate) -> str:
    """Where an offload block keeps its tensors, such as "on NVMe"."""
    not_offloaded = "on the GPU" if estimate.machine.on_gpu else "in RAM"
    return {"cpu": "in RAM", "nvme": "on NVMe"}.get(estimate.job.device(block), not_offloaded)


def _device(block: str, estimate: Estimate) -> str:
    what = "parameters" if block == PARAM else "optimizer's states"
    if estimate.job.swaps(block):
        return f"The {what} do not fit into RAM."
    return f"The {what} fit {place_of(block, estimate)}, which saves moving them in every step."


def _pin_memory(block: str, estimate: Estimate) -> str:
    if estimate.job.switch(f"{block}.pin_memory"):
        return "Pinned memory speeds up copies to and from the GPU."
    if estimate.machine.on_gpu:
        return "Pinned memory would speed up copies to the GPU, but takes more RAM, since torch rounds its size up."
    return "Pinned memory would only speed up copies to a GPU."


def _sub_group_size(estimate: Estimate) -> str:
    elements = estimate.job.sub_group_elements
    if estimate.job.uses_our_swapper and estimate.job.swaps(PARAM):
        return f"The parameters are grouped by {elements:,}, and max_in_cpu keeps only whole groups in RAM."
    if estimate.job.uses_our_swapper:
        return "Under `nvmebench run` this only sets how much RAM the states get if you give no --ram."
    return f"The optimizer steps through {elements:,} parameters at a time, and its buffers grow with that."


def _optimizer_buffers(estimate: Estimate) -> str:
    needed = estimate.job.states + 1
    more = " The others let gradients be written during the backward pass." * (estimate.job.optimizer_buffers > needed)
    return f"One sub-group's states and gradient take {needed} buffers.{more}"


def _max_in_cpu(estimate: Estimate) -> str:
    layout = estimate.job.layout
    if not layout.trains:
        return "This key keeps only trainable parameters in RAM, and the job has none."
    if not layout.resident_elements:
        return "No trainable parameters stay in RAM, which leaves it to the rest of the job."
    share = layout.resident_elements / layout.trainable_elements
    return f"Each rank keeps {layout.resident_elements:,} trainable parameters in RAM, which is {share:.0%} of them."


def _prefetch(estimate: Estimate) -> str:
    layout = estimate.job.layout
    if not layout.prefetch_elements and layout.model.frozen and estimate.job.flags.gradient_checkpointing:
        return "Prefetching is off, since it can take the last buffer while frozen layers are recomputed."
    return "DeepSpeed fetches this many parameters before they are needed."


def _too_small_to_swap(job: Job) -> int:
    layout = job.layout
    return layout.unswapped_gradient_bytes + layout.elements(layout.kept_by_block_size()) * layout.element_bytes


def _block_size(estimate: Estimate) -> str:
    kept = format_size(_too_small_to_swap(estimate.job))
    return f"Tensors smaller than a block are not swapped, which keeps {kept} in RAM on each rank."


def _gathering(estimate: Estimate) -> str:
    if any(map(estimate.job.switch, estimate.job.gathering_keys)):
        return "With this, saving the model writes its weights."
    return (
        "Rank 0 has no RAM to gather the whole model, so saving writes a checkpoint in place of its weights. "
        "DeepSpeed's zero_to_fp32 exports them from that."
    )


def _run_mark(estimate: Estimate) -> str:
    faster = "steps with a faster swapper, " if estimate.job.uses_our_swapper else ""
    return (
        "DeepSpeed alone would silently spoil this job's checkpoints, so with this key it refuses to start. "
        f"`nvmebench run` {faster}repairs them, and takes the key out in memory."
    )


# By config key, without the optional `stage3_`.
_KEYS: dict[str, str | Callable[[Estimate], str]] = {
    **{f"{block}.device": partial(_device, block) for block in (PARAM, OPTIMIZER)},
    **{f"{block}.pin_memory": partial(_pin_memory, block) for block in (PARAM, OPTIMIZER)},
    **{f"{block}.nvme_path": "The job swaps to this directory." for block in (PARAM, OPTIMIZER)},
    **dict.fromkeys(LEGACY_KEYS.values(), "The offload block replaces this key, and DeepSpeed refuses both together."),
    STAGE: "Stage 2 keeps the whole model on each rank, which saves gathering the parameters in every pass.",
    **dict.fromkeys((PARAM, REFLOW, RATIO), "Only stage 3 has this."),
    SUB_GROUP: _sub_group_size,
    OPTIMIZER_COUNT: _optimizer_buffers,
    **dict.fromkeys(
        PIPELINES,
        "Pipelining overlaps I/O with Adam, but takes more RAM, and spoils exported weights without `nvmebench run`.",
    ),
    RUN_MARK: _run_mark,
    f"{REFLOW}.pin_main_thread": (
        "This block turns on DeepSpeed's Reflow, which runs Adam during the backward pass and writes no gradient "
        "files. The job's own threads stay free to use any core."
    ),
    **dict.fromkeys(WITHOUT_TIMER, "Without a GPU, Reflow crashes in DeepSpeed's throughput timer."),
    PARAM_SIZE: "A buffer only has to hold the largest partition.",
    PARAM_COUNT: "There are enough buffers for all that is fetched at once, and each is locked in RAM.",
    MAX_IN_CPU: _max_in_cpu,
    BUCKET: "A larger bucket needs fewer reductions, and a smaller one less memory.",
    OVERLAP: "This decides whether gradients are reduced while the backward pass goes on.",
    f"{ZERO}.prefetch_bucket_size": _prefetch,
    f"{ZERO}.max_live_parameters": "A lower value would limit prefetching.",
    f"{ZERO}.max_reuse_distance": "Parameters are released after each use, since keeping them takes memory.",
    **dict.fromkeys(
        (f"{ZERO}.param_persistence_threshold", f"{ZERO}.model_persistence_threshold"),
        "These parameters stay gathered, and are not read in every pass.",
    ),
    f"{ZERO}.gather_16bit_weights_on_model_save": _gathering,
    BLOCK_SIZE: _block_size,
    "aio": "A sweep measured this as faster on this drive.",
}
# By the part of GLIBC_TUNABLES.
_TUNABLES = {
    HUGE_PAGES_VALUE: "Huge pages make transfers and new tensors cheaper.",
    MALLOC_RETURNS_ALL: "glibc returns freed tensors to the kernel at once, which lowers the peak.",
    MALLOC_KEEPS_SMALL: f"glibc keeps freed tensors of under 32 MiB, {_NO_PAGE_FAULTS}",
    MALLOC_KEEPS_ALL: f"glibc never returns freed memory, {_NO_PAGE_FAULTS}",
    MALLOC_MERGES_GAPS: "Its caches of small blocks are off, because they would make the heap grow.",
}


def reason_for(key: str, estimate: Estimate) -> str:
    """Empty for a key that neither command sets."""
    reason = _KEYS.get(key.replace(".stage3_", "."), "")
    return reason if isinstance(reason, str) else reason(estimate)


def _swaps_other_tensors(job: Job, old_block_size: int) -> bool:
    return _too_small_to_swap(job) != _too_small_to_swap(job.changed({BLOCK_SIZE: old_block_size}))


def _reason_for_changing(key: str, before: Job, after: Estimate) -> str:
    job = after.job
    changes_what_is_swapped = key == BLOCK_SIZE and _swaps_other_tensors(job, before.aio.block_size)
    reason = reason_for("aio" if key.startswith("aio.") and not changes_what_is_swapped else key, after)
    if key == SUB_GROUP:
        old, new = (each.layout.elements(each.layout.largest_sub_group) / 1e6 for each in (before, job))
        reason += f" The largest sub-group goes from {old:.0f}M to {new:.0f}M parameters."
    return reason


def reasons_for_change(
    change: Change, before: Job, after: Estimate, *, repairs: Mapping[str, Any], threads: int
) -> dict[str, str]:
    """By key, by variable, and for "cpus". `repairs` made the job run at all, and it computed with `threads` a rank."""
    reasons = {}
    for key, value in change.changes.items():
        is_repair = key in repairs and repairs[key] == value
        reasons[key] = (
            "Your config does not run here without it." if is_repair else _reason_for_changing(key, before, after)
        )
    if tunables := change.env.get(HUGE_PAGES_VARIABLE):
        reasons[HUGE_PAGES_VARIABLE] = " ".join(why for value, why in _TUNABLES.items() if value in tunables)
    if THREADS_VARIABLE in change.env:
        reasons[THREADS_VARIABLE] = (
            f"Each rank computed with {threads} threads, which is more than its share of the cores."
            if threads > int(change.env[THREADS_VARIABLE])
            else f"Each rank computed with only {threads} of the cores that it could use."
        )
    if BIND_RANKS in change.env:
        reasons[BIND_RANKS] = "With this, `nvmebench run` gives each rank cores of its own."
    if RAM in change.env:
        limit = format_size(int(change.env[RAM]))
        reasons[RAM] = f"This is `run --ram`: whatever the job leaves of {limit} holds states of the optimizer."
    if change.cpus:
        reasons["cpus"] = "These CPUs are on the drive's NUMA node."
    return reasons
