"""Why `init` chose each value, in words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nvmebench.units import format_size
from nvmebench.zero.buffers import RAM_TOLERANCE
from nvmebench.zero.job import OPTIMIZER, PARAM, RUN_MARK
from nvmebench.zero.layout import Layout
from nvmebench.zero.memory import gpu_bytes
from nvmebench.zero.placement import GPU_SHARE, PREFETCH, REUSE_DISTANCE, SUB_GROUP_SIZES, Placement, Room


@dataclass(frozen=True)
class Reason:
    key: str
    text: str


def shortfall(placement: Placement, layout: Layout, room: Room) -> str:
    """Of a placement that does not fit, or not with a margin."""
    where, ram = f"With {placement.described(trains=layout.trains)}", room.ram_needed(layout)
    if not room.fits_gpu(layout):
        needed = room.gpu_needed(layout)
        short = format_size(needed - (room.gpu_bytes or 0))
        return f"{where}, each GPU would need about {format_size(needed)} with activations, {short} more than it has."
    needs = f"{where}, a node would need about {format_size(ram)} of RAM"
    if ram > room.ram_bytes:
        return f"{needs}, which is {format_size(ram - room.ram_bytes)} more than its {format_size(room.ram_bytes)}."
    return f"{needs}, which leaves less than {RAM_TOLERANCE - 1:.0%} to spare."


def _placement(layout: Layout, room: Room, tried: Sequence[tuple[Placement, Layout]]) -> Reason:
    peak = f"about {format_size(room.ram_needed(layout))} of a node's {format_size(room.ram_bytes)} of RAM"
    sentences = [f"With {tried[-1][0].described(trains=layout.trains)}, the job takes {peak}."]
    if room.gpu_bytes:
        sentences.append(
            f"It takes about {format_size(gpu_bytes(layout))} of each GPU's {format_size(room.gpu_bytes)}; at least "
            f"{1 - GPU_SHARE:.0%} is left for activations."
        )
    else:
        sentences.append("That is without a GPU, as none is visible, and without activations.")
        sentences.append("For a job on GPUs, give --gpu-memory.")
    sentences += [shortfall(*each, room) for each in tried[:-1]]
    return Reason("offload_optimizer, offload_param" if layout.trains else "offload_param", "\n  ".join(sentences))


def _optimizer(layout: Layout) -> Iterator[Reason]:
    job = layout.job
    size = (
        f"The optimizer steps through {job.sub_group_elements:,} parameters at a time, and its buffers grow with that."
    )
    is_reduced = job.sub_group_elements < SUB_GROUP_SIZES[0]
    yield Reason(
        "sub_group_size", f"{size} {'More would not fit.' if is_reduced else 'DeepSpeed takes 1e9 otherwise.'}"
    )
    if job.swaps(OPTIMIZER):
        text = "One sub-group's states and gradient. Pipelining is off, since it takes more RAM."
        yield Reason("offload_optimizer.buffer_count", text)
    if job.requires_run:
        text = (
            "DeepSpeed alone would silently spoil this job's checkpoints, so with this key it refuses to start. "
            "`nvmebench run` repairs them, and takes the key out in memory."
        )
        yield Reason(".".join(RUN_MARK[1:]), text)
    yield Reason("stage3_gather_16bit_weights_on_model_save", "So that saving the model writes its weights.")


def _parameters(layout: Layout) -> Iterator[Reason]:
    job = layout.job
    if job.swaps(PARAM):
        text = "A buffer holds the largest partition, and there are enough for all that is fetched at once."
        yield Reason("offload_param.buffer_size, buffer_count", text)
        text = f"{layout.resident_elements:,} trainable parameters a rank fit into RAM."
        yield Reason("offload_param.max_in_cpu", text if layout.resident_elements else _why_none_resident(layout))
    if job.get(*REUSE_DISTANCE) == 0:
        yield Reason(REUSE_DISTANCE[1], "Parameters are released after each use, since keeping them takes memory.")
    if job.get(*PREFETCH) == 0:
        yield Reason(PREFETCH[1], "Off: prefetching can take the last buffer while frozen layers are recomputed.")


def _why_none_resident(layout: Layout) -> str:
    return "There is no room for more." if layout.trains else "It would keep only trainable parameters in RAM."


def _general(layout: Layout, room: Room, *, has_best: bool) -> Iterator[Reason]:
    job = layout.job
    offloaded = [block for block in (OPTIMIZER, PARAM) if job.offloads(block)]
    if offloaded:
        unpinned = "Pinned memory would not fit." if room.on_gpu else "Pinning speeds up only copies to a GPU."
        is_pinned = job.get(*offloaded[0], "pin_memory")
        yield Reason("pin_memory", "Copies to and from the GPU are faster." if is_pinned else unpinned)
    text = f"Sized by the model's width of {layout.model.hidden_size:,}, as Trainer does."
    yield Reason("bucket sizes, stage3_param_persistence_threshold", text)
    if job.swapping:
        text = (
            "From --best."
            if has_best
            else "DeepSpeed's defaults. `nvmebench sweep` measures whether others are faster."
        )
        yield Reason("aio", text)
    if job.get("bf16", "enabled") == "auto":
        text = "Trainer fills these in. The estimates assume bf16=True or fp16=True; for fp32, give --dtype fp32."
        yield Reason('"auto"', text)
    elif job.get("train_micro_batch_size_per_gpu") == "auto":
        yield Reason('"auto"', "Trainer fills these in. Give it the same precision as this config has.")
    else:
        first = (
            "The batch size and the optimizer's values are a start" if layout.trains else "The batch size is a start"
        )
        build = "Build the model under `deepspeed.zero.Init` or `HfDeepSpeedConfig`, or all of it is in RAM first."
        yield Reason("your script", f"{first}: set your own. {build}")


def reasons_for(
    layout: Layout, room: Room, tried: Sequence[tuple[Placement, Layout]], *, has_best: bool
) -> list[Reason]:
    """`tried` ends with the placement that was chosen."""
    return [
        _placement(layout, room, tried),
        *(_optimizer(layout) if layout.trains else ()),
        *_parameters(layout),
        *_general(layout, room, has_best=has_best),
    ]
