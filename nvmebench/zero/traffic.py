"""The workload that a job puts on the drive."""

from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate

from nvmebench.workload import Traffic, Workload, generic_workload
from nvmebench.zero.fetching import Fetching
from nvmebench.zero.job import Job
from nvmebench.zero.keys import OPTIMIZER, PARAM, STAGE
from nvmebench.zero.layout import FP32_BYTES, Layout
from nvmebench.zero.models.reading import read_model

_ASSUMED_MODEL = "7B"


def _typical(sizes: Collection[int]) -> int:
    """The size of the file that the median byte is in."""
    ordered, half = sorted(sizes), sum(sizes) / 2
    return next(size for size, total in zip(ordered, accumulate(ordered), strict=True) if total >= half)


def step_traffic(layout: Layout, states_in_ram_bytes: int = 0) -> tuple[Traffic, ...]:
    job, traffic = layout.job, []
    params = layout.swapped_params
    if params:
        reads = sum(params[name] * count for name, count in Fetching(layout).steady_state.reads.items())
        written = sum(layout.written_params.values())
        per_wait = max(1, min(job.param_buffers, len(params)))
        sizes = params.values()
        traffic.append(Traffic("parameters", reads, written, _typical(sizes), per_wait, files_bytes=sum(sizes)))
    if layout.pieces and (moved := layout.pieces.total_bytes - states_in_ram_bytes):
        traffic.append(Traffic("states", 0, moved, layout.pieces.elements * FP32_BYTES, job.states, overlapped=True))
    if layout.state_files:
        moved = job.states * sum(layout.state_files)
        overlapped = bool(job.pipelines) and len(layout.state_files) > 1
        typical = _typical(layout.state_files)
        traffic.append(Traffic("states", 0 if overlapped else moved, moved, typical, job.states, overlapped=overlapped))
    gradients = layout.gradient_files
    if gradients:
        per_wait = -(-len(gradients) // len(layout.state_files))
        traffic.append(Traffic("gradients", sum(gradients), sum(gradients), _typical(gradients), per_wait))
    return tuple(traffic)


def launch_bytes(job: Job, steps: int) -> int:
    """The most that all ranks write in a launch of so many steps. Starting writes no swap file more than once."""
    layout = job.layout
    return job.world_size * (layout.disk_bytes + steps * sum(part.write_bytes for part in step_traffic(layout)))


def _only(job: Job, name: str) -> Job:
    """The same job with just the named part on NVMe."""
    swapped, other = (PARAM, OPTIMIZER) if name == "params" else (OPTIMIZER, PARAM)
    return job.changed({STAGE: 3, f"{swapped}.device": "nvme", f"{other}.device": "none"})


def derive_workload(job: Job, name: str | None) -> tuple[Workload, list[str]]:
    """The workload, and what had to be assumed. `name` is the user's --workload."""
    if name in ("stream", "read", "write"):
        return generic_workload(name), []
    job = _only(job, name) if name else job
    if not job.swapping:
        return generic_workload("stream"), ["The config swaps nothing to NVMe yet, so the workload is `stream`."]
    notes = [] if job.model else [f"Sizes assume a {_ASSUMED_MODEL} model; give --model for your own."]
    traffic = step_traffic(replace(job, model=job.model or read_model(_ASSUMED_MODEL, job.flags)).layout)
    if not traffic:
        fallback = name or "stream"
        notes.append(f"This job keeps all of that in RAM, so the workload is `{fallback}`.")
        return generic_workload(fallback), notes
    if name == "params":  # Inference never writes them back.
        traffic = tuple(replace(part, write_bytes=0) for part in traffic)
    return Workload(name or "job", traffic, derived=True), notes
