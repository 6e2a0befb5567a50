"""The least changes with which a user's config fits a machine, and the words for them."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from nvmebench.change import Changes
from nvmebench.config.keys import parent_of
from nvmebench.units import MIB
from nvmebench.zero.estimate import Estimate, Machine
from nvmebench.zero.fitting import (
    SMALL_BUCKET,
    SUB_GROUP_SIZES,
    as_new,
    buffer_changes,
    leanest_form,
    needed_optimizer_buffers,
    placements,
    without_pipelining,
)
from nvmebench.zero.job import Job
from nvmebench.zero.keys import (
    BLOCK_SIZE,
    BUCKET,
    LEGACY_KEYS,
    MAX_IN_CPU,
    OPTIMIZER,
    OPTIMIZER_COUNT,
    PARAM,
    PARAM_COUNT,
    PARAM_SIZE,
    STAGE,
    SUB_GROUP,
    ZERO,
)

# A change that saves less than this is not worth naming.
_LEAST_SAVING_BYTES = 16 * MIB
# Because of this, no command moves a job to stage 3 by itself.
SAVING_AT_STAGE_3 = (
    "At stage 3, `model.state_dict()` has only empty tensors. The script then has to save with `trainer.save_model` or "
    "`engine.save_16bit_model`, and the config needs stage3_gather_16bit_weights_on_model_save."
)


def in_words(changes: Changes) -> str:
    """Values are spelled as they are written in a config."""

    def spelled(value: object) -> str:
        if value is None:
            return "its default, by removing it"
        return str(value).lower() if isinstance(value, bool) else str(value)

    words = [f"{key.removeprefix(f'{ZERO}.')} to {spelled(value)}" for key, value in changes.items()]
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


@dataclass(frozen=True)
class Remedy:
    changes: Changes
    # With them. If it is above the limit, nothing fits, and no other changes that were tried take less.
    cost_bytes: int
    # Whether it comes from placing the job anew. That can change where things are offloaded to in any way.
    is_placed_anew: bool = False


def _to_nvme(job: Job, block: str) -> Changes:
    """Only where the other block names a drive."""
    path = job.nvme_path(block) or job.nvme_path(PARAM) or job.nvme_path(OPTIMIZER)
    if not path or not job.swapping or job.swaps(block) or not job.offloads(block):
        return {}
    changes: Changes = {f"{block}.device": "nvme", f"{block}.nvme_path": path}
    return {**changes, MAX_IN_CPU: 0} if block == PARAM else changes


def _savings(job: Job) -> Iterator[Changes]:
    """Ways to use less RAM, from those that cost no speed to those that change the checkpoints."""
    if job.swaps(PARAM):
        yield {PARAM_SIZE: max(1, job.layout.least_param_buffer_elements)}
    if job.swaps(OPTIMIZER):
        yield {OPTIMIZER_COUNT: needed_optimizer_buffers(job)}
    yield {BUCKET: SMALL_BUCKET}
    if job.swaps(OPTIMIZER) and job.pipelines:
        yield {**without_pipelining(job), OPTIMIZER_COUNT: job.states + 1}
    if job.swaps(PARAM):
        yield {PARAM_COUNT: 1}
        yield {MAX_IN_CPU: 0}
    # DeepSpeed refuses a block beside the deprecated key that asks for the same offload.
    blocks = (block for block in (PARAM, OPTIMIZER) if job.offloads(block) and job.device(block) != "none")
    yield from ({f"{block}.pin_memory": False} for block in blocks)
    sizes = [size for size in SUB_GROUP_SIZES if size < job.sub_group_elements]
    for on_nvme in ({}, _to_nvme(job, PARAM), _to_nvme(job, OPTIMIZER)):
        yield on_nvme
        yield from ({**on_nvme, SUB_GROUP: size} for size in sizes)


def _remedy(job: Job, savings: list[Changes], cost: Callable[[Job], int]) -> Remedy:
    changes = {key: value for saving in savings for key, value in saving.items()}
    changes |= buffer_changes(job.changed(changes))
    changes = {key: value for key, value in changes.items() if job.get(key) != value}
    return Remedy(changes, cost(job.changed(changes)))


def _without_needless(job: Job, savings: list[Changes], cost: Callable[[Job], int], limit_bytes: int) -> Remedy:
    """Leaves out each saving without which the job is still within the limit, the last ones first."""
    best = _remedy(job, savings, cost)
    for saving in reversed(savings if best.cost_bytes <= limit_bytes else []):
        others = [other for other in savings if other is not saving]
        if (tried := _remedy(job, others, cost)).cost_bytes <= limit_bytes:
            best, savings = tried, others
    return best


def least_changes(job: Job, cost: Callable[[Job], int], limit_bytes: int) -> Remedy:
    """The buffers that the job needs, and as few savings as bring `cost` down to the limit."""
    taken: list[Changes] = []
    best = _remedy(job, taken, cost)
    # A saving may pay only after a later one, as max_in_cpu does after sub_group_size.
    for saving in 2 * list(filter(None, _savings(job))):
        if best.cost_bytes <= limit_bytes:
            break
        tried = best if saving in taken else _remedy(job, [*taken, saving], cost)
        if tried.cost_bytes <= best.cost_bytes - _LEAST_SAVING_BYTES or tried.cost_bytes <= limit_bytes:
            best = tried
            taken.append(saving)
    return _without_needless(job, taken, cost, limit_bytes) if len(taken) > 1 else best


def _as_savings(job: Job, changes: Changes) -> list[Changes]:
    """One for each key, but a block moves with its directory. Those that change the checkpoints come last."""
    moves: dict[str, Changes] = {PARAM: {}, OPTIMIZER: {}}
    singles = []
    for key, value in changes.items():
        if key.endswith((".device", ".nvme_path")):
            moves[parent_of(key)][key] = value
        elif key in LEGACY_KEYS.values():
            moves[OPTIMIZER if key == LEGACY_KEYS[OPTIMIZER] else PARAM][key] = value
        else:
            singles.append({key: value})
    singles.sort(key=lambda saving: SUB_GROUP in saving or BLOCK_SIZE in saving)
    return sorted([*singles, *filter(None, moves.values())], key=lambda saving: STAGE in saving)


def placed_anew(job: Job, machine: Machine, *, must_fit_gpu: bool = False) -> Remedy:
    """The leanest config that `place` would come to, less each change that the job fits without.

    Unless it must fit the GPU, it only has to take no more of it than the job does now.
    """
    machine = replace(machine, nvme_path=job.nvme_path(PARAM) or job.nvme_path(OPTIMIZER) or machine.nvme_path)
    allowed_gpu_bytes = -1 if must_fit_gpu else Estimate(job, machine).gpu_bytes

    def peak(each: Job) -> int:
        estimate = Estimate(each, machine)
        is_possible = estimate.fits_drive and (estimate.fits_gpu or estimate.gpu_bytes <= allowed_gpu_bytes)
        return estimate.least_ram_bytes if is_possible else sys.maxsize

    new, safe_bytes = as_new(job), machine.with_margin().ram_bytes
    leanest = [leanest_form(new, placement, machine).job for placement in placements(new, machine)]
    # Of equals, min takes the first, which is the one with the least offload.
    chosen = min(leanest, key=lambda each: max(peak(each), safe_bytes))
    limit_bytes = safe_bytes if peak(chosen) <= safe_bytes else machine.ram_bytes
    remedy = _without_needless(job, _as_savings(job, job.changes_to(chosen)), peak, limit_bytes)
    return replace(remedy, is_placed_anew=True)


def fit(job: Job, machine: Machine, is_allowed: Callable[[Job], bool] = lambda job: True) -> Remedy:
    """The least changes with which the job runs within the machine's RAM.

    They leave room for the estimate's error, unless that alone would take a change that is not allowed.
    """

    def peak(each: Job) -> int:
        return Estimate(each, machine).least_ram_bytes

    def will_do(remedy: Remedy) -> bool:
        return remedy.cost_bytes <= machine.ram_bytes and is_allowed(job.changed(remedy.changes))

    safe = least_changes(job, peak, machine.with_margin().ram_bytes)
    if safe.cost_bytes > machine.ram_bytes:
        return min(safe, placed_anew(job, machine), key=lambda remedy: remedy.cost_bytes)
    if will_do(safe):
        return safe
    tight = least_changes(job, peak, machine.ram_bytes)
    return tight if tight.changes and will_do(tight) else safe
