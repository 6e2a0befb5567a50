"""What a tuning changes and why, in words."""

from nvmebench.commands.optimize.candidates import Candidate, Candidates
from nvmebench.commands.optimize.space import MALLOC, THREADS_VARIABLE
from nvmebench.config.keys import name_of
from nvmebench.host.limits import HUGE_PAGES_VALUE, HUGE_PAGES_VARIABLE
from nvmebench.units import format_size
from nvmebench.zero.keys import OPTIMIZER, PARAM
from nvmebench.zero.layout import Layout

_PLACES = {"cpu": "in RAM", "nvme": "on NVMe"}
_NO_FAULTS = "so the next step need not fault them in. That takes RAM."
# The name in a summary, and the reason.
_TUNABLES = {
    HUGE_PAGES_VALUE: ("huge pages", "Huge pages make transfers and new tensors cheaper."),
    MALLOC["lean"]: ("malloc frees early", "malloc gives freed tensors back at once, which lowers the peak."),
    MALLOC["keeping"]: ("malloc keeps", f"malloc keeps freed tensors of under 32 MiB, {_NO_FAULTS}"),
    MALLOC["keeping all"]: ("malloc keeps all", f"malloc keeps all freed tensors, {_NO_FAULTS}"),
}
_FROM_THE_SWEEP = "Measured as faster on this drive."
_PERSISTENT = "These parameters stay gathered, and are not read in every pass."
_PIPELINING = "Pipelining overlaps I/O with Adam, but takes more RAM, and spoils exported weights without `run`."
# By the key's last part, without `stage3_`.
_FIXED = {
    "nvme_path": "Where it swaps to.",
    "pin_memory": "Pinned memory speeds up copies to the GPU, and torch rounds its size up.",
    "buffer_size": "A buffer only has to hold the largest partition.",
    "reduce_bucket_size": "A larger bucket needs fewer reductions, and a smaller one less memory.",
    "overlap_comm": "Whether reductions run beside the backward pass.",
    "prefetch_bucket_size": "How many parameters are fetched before they are needed.",
    "max_live_parameters": "It would otherwise cap the prefetch.",
    "max_reuse_distance": "Parameters are released after each use, since each that is kept holds a buffer.",
    "param_persistence_threshold": _PERSISTENT,
    "model_persistence_threshold": _PERSISTENT,
    "pipeline_read": _PIPELINING,
    "pipeline_write": _PIPELINING,
}


def _place(candidate: Candidate, block: str) -> str:
    return _PLACES.get(
        candidate.job.get(f"{block}.device"), "on the GPU" if candidate.whole.machine.on_gpu else "in RAM"
    )


def summary(candidate: Candidate) -> str:
    """The main traits, to tell candidates apart."""
    job, layout, env = candidate.job, candidate.job.layout, candidate.change.env
    traits = [
        layout.trains and f"optimizer {_place(candidate, OPTIMIZER)}",
        f"parameters {_place(candidate, PARAM)}",
        layout.trains and f"sub-groups of {job.sub_group_elements / 1e6:g}M",
        layout.trains and f"buckets of {layout.bucket_elements / 1e6:.3g}M",
        job.swapping and f"{format_size(job.aio.block_size)} blocks",
        *(name for value, (name, _) in _TUNABLES.items() if value in env.get(HUGE_PAGES_VARIABLE, "")),
        THREADS_VARIABLE in env and f"{env[THREADS_VARIABLE]} threads",
        candidate.change.cpus and "beside the drive",
    ]
    return ", ".join(str(trait) for trait in traits if trait)


def _block_size(before: Layout, after: Layout) -> str:
    if before.job.aio.swap_threshold_bytes == after.job.aio.swap_threshold_bytes:
        return _FROM_THE_SWEEP
    kept = after.unswapped_gradient_bytes + after.elements(after.kept_by_block_size()) * after.element_bytes
    return f"Tensors smaller than a block are not swapped: {format_size(kept)} a rank."


def _reason(key: str, baseline: Candidate, candidate: Candidate) -> str:
    before, after = baseline.job.layout, candidate.job.layout
    block, name = key.split(".")[-2:]
    name = name.removeprefix("stage3_")
    if name == "device":
        what, path = ("parameters", PARAM) if block == name_of(PARAM) else ("optimizer's states", OPTIMIZER)
        if after.job.swaps(path):
            return f"The {what} do not fit into RAM."
        return f"The {what} fit {_place(candidate, path)}, which saves moving them in every step."
    if name == "sub_group_size":
        old, new = (each.elements(each.largest_sub_group) / 1e6 for each in (before, after))
        return f"The optimizer's buffers and copies grow with the largest sub-group: {new:.0f}M, from {old:.0f}M."
    if name == "buffer_count" and block == name_of(PARAM):
        return "Enough for all that is fetched at once. Each is locked in RAM."
    if name == "buffer_count":
        return f"A sub-group takes {after.job.states + 1}. More let gradients be written beside the backward pass."
    if name == "max_in_cpu":
        return f"{after.resident_elements / max(1, after.trainable_elements):.0%} of what trains stays in RAM."
    if name == "block_size":
        return _block_size(before, after)
    return _FROM_THE_SWEEP if block == "aio" else _FIXED.get(name, "")


def reasons_for(candidates: Candidates, candidate: Candidate) -> dict[str, str]:
    tuning, repairs, reasons = candidate.change, candidates.seen.repairs.changes, {}
    for key, value in tuning.changes.items():
        is_repair = key in repairs and repairs[key] == value
        reasons[key] = (
            "Your config does not run here without it." if is_repair else _reason(key, candidates.baseline, candidate)
        )
    if tunables := tuning.env.get(HUGE_PAGES_VARIABLE):
        reasons[HUGE_PAGES_VARIABLE] = " ".join(why for value, (_, why) in _TUNABLES.items() if value in tunables)
    if THREADS_VARIABLE in tuning.env:
        reasons[THREADS_VARIABLE] = (
            f"Each rank computed with {candidates.seen.threads} of the cores that it could have."
        )
    return {**reasons, "cpus": "They are on the drive's NUMA node."} if tuning.cpus else reasons
