"""Why `init` chose each value, in words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nvmebench.units import format_size
from nvmebench.zero.estimate import GPU_SHARE, RAM_TOLERANCE, Estimate, Machine
from nvmebench.zero.fitting import NEW_SUB_GROUP_SIZE, Placement
from nvmebench.zero.keys import OPTIMIZER, PARAM, RUN_MARK, ZERO
from nvmebench.zero.layout import Layout


@dataclass(frozen=True)
class Reason:
    key: str
    text: str


def shortfall(placement: Placement, estimate: Estimate) -> str:
    """Of a placement that does not fit, or not with a margin."""
    machine, ram = estimate.machine, estimate.ram_bytes
    where = f"With {placement.described(trains=estimate.job.trains)}"
    if not estimate.fits_gpu:
        needed = estimate.gpu_needed_bytes
        short = format_size(needed - (machine.gpu_bytes or 0))
        return f"{where}, each GPU would need about {format_size(needed)} with activations, {short} more than it has."
    needs = f"{where}, a node would need about {format_size(ram)} of RAM"
    if ram > machine.ram_bytes:
        return (
            f"{needs}, which is {format_size(ram - machine.ram_bytes)} more than its {format_size(machine.ram_bytes)}."
        )
    return f"{needs}, which leaves less than {RAM_TOLERANCE - 1:.0%} to spare."


def _placement(estimate: Estimate, tried: Sequence[tuple[Placement, Estimate]]) -> Reason:
    layout, machine = estimate.job.layout, estimate.machine
    peak = f"about {format_size(estimate.ram_bytes)} of a node's {format_size(machine.ram_bytes)} of RAM"
    sentences = [f"With {tried[-1][0].described(trains=layout.trains)}, the job takes {peak}."]
    if machine.gpu_bytes:
        sentences.append(
            f"It takes about {format_size(estimate.gpu_bytes)} of each GPU's {format_size(machine.gpu_bytes)}; "
            f"at least {1 - GPU_SHARE:.0%} is left for activations."
        )
    else:
        sentences.append("That is without a GPU, as none is visible, and without activations.")
        sentences.append("For a job on GPUs, give --gpu-memory.")
    sentences += [shortfall(*each) for each in tried[:-1]]
    return Reason("offload_optimizer, offload_param" if layout.trains else "offload_param", "\n  ".join(sentences))


def _optimizer(layout: Layout) -> Iterator[Reason]:
    job = layout.job
    size = (
        f"The optimizer steps through {job.sub_group_elements:,} parameters at a time, and its buffers grow with that."
    )
    is_reduced = job.sub_group_elements < NEW_SUB_GROUP_SIZE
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
        yield Reason(RUN_MARK.removeprefix(f"{ZERO}."), text)
    yield Reason("stage3_gather_16bit_weights_on_model_save", "So that saving the model writes its weights.")


def _parameters(layout: Layout) -> Iterator[Reason]:
    job = layout.job
    if job.swaps(PARAM):
        text = "A buffer holds the largest partition, and there are enough for all that is fetched at once."
        yield Reason("offload_param.buffer_size, buffer_count", text)
        text = f"{layout.resident_elements:,} trainable parameters a rank fit into RAM."
        yield Reason("offload_param.max_in_cpu", text if layout.resident_elements else _why_none_resident(layout))
    if job.get(job.stage3_key("max_reuse_distance")) == 0:
        yield Reason(
            "stage3_max_reuse_distance", "Parameters are released after each use, since keeping them takes memory."
        )
    if job.get(job.stage3_key("prefetch_bucket_size")) == 0:
        yield Reason(
            "stage3_prefetch_bucket_size",
            "Off: prefetching can take the last buffer while frozen layers are recomputed.",
        )


def _why_none_resident(layout: Layout) -> str:
    return "There is no room for more." if layout.trains else "It would keep only trainable parameters in RAM."


def _general(layout: Layout, machine: Machine, *, has_best: bool) -> Iterator[Reason]:
    job = layout.job
    offloaded = [block for block in (OPTIMIZER, PARAM) if job.offloads(block)]
    if offloaded:
        unpinned = "Pinned memory would not fit." if machine.on_gpu else "Pinning speeds up only copies to a GPU."
        is_pinned = job.get(f"{offloaded[0]}.pin_memory")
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
    if job.get("bf16.enabled") == "auto":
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


def reasons_for(estimate: Estimate, tried: Sequence[tuple[Placement, Estimate]], *, has_best: bool) -> list[Reason]:
    """`tried` ends with the placement that was chosen."""
    layout = estimate.job.layout
    return [
        _placement(estimate, tried),
        *(_optimizer(layout) if layout.trains else ()),
        *_parameters(layout),
        *_general(layout, estimate.machine, has_best=has_best),
    ]
