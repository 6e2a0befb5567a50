"""What depends on how the job is launched: who fills in "auto", and whether the batch sizes fit the ranks.

accelerate 1.16 fills in some and refuses any other. transformers' Trainer fills in two more, and then goes through
accelerate. DeepSpeed itself, and so Lightning, takes its default in the blocks that pydantic validates, and fails on
the values that it computes with.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from nvmebench.change import Changes
from nvmebench.config.keys import is_present, key_in, key_path, name_of, parent_of
from nvmebench.config.launchers.found import Framework
from nvmebench.findings import Finding
from nvmebench.units import counted
from nvmebench.zero.checks.findings import error, shown, warning
from nvmebench.zero.checks.values import BLOCKS, REQUIREMENTS, remedy_for, removal_remedy
from nvmebench.zero.job import Job, is_unresolved
from nvmebench.zero.keys import HPZ, MICRO, OPTIMIZER, PARAM, STAGE, STEPS, TOTAL, ZERO
from nvmebench.zero.schema import MODELS, accepted_keys

_PRECISIONS = ("fp16.enabled", "bf16.enabled")
# Filled in from a flag of `accelerate launch`, and otherwise with this value.
_BY_FLAG: dict[str, tuple[str, Any]] = {
    STAGE: ("zero_stage", 2),
    f"{PARAM}.device": ("offload_param_device", "none"),
    f"{OPTIMIZER}.device": ("offload_optimizer_device", "none"),
}
_SIZES = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
_BY_ACCELERATE: set[str] = {
    *(TOTAL, MICRO, STEPS, "gradient_clipping", "steps_per_print"),
    *_PRECISIONS,
    *_BY_FLAG,
    *(f"{block}.nvme_path" for block in (PARAM, OPTIMIZER)),
    *(f"{ZERO}.{key}" for key in (*_SIZES, "stage3_gather_16bit_weights_on_model_save")),
    *(f"optimizer.params.{key}" for key in ("lr", "weight_decay")),
    *(f"scheduler.params.{key}" for key in ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps")),
}
_FILLED: dict[Framework, set[str]] = {
    "Trainer": _BY_ACCELERATE | {"optimizer.params.betas", "optimizer.params.eps"},
    "accelerate": _BY_ACCELERATE,
}
_NAMES = {"Trainer": "The Trainer", "accelerate": "accelerate"}


def _automatic(block: Mapping[str, Any], parent: str = "") -> Iterator[str]:
    for key, value in block.items():
        if isinstance(value, dict):
            yield from _automatic(value, key_in(parent, key))
        elif isinstance(value, str) and value == "auto":
            yield key_in(parent, key)


def _is_dropped(key: str) -> bool:
    return parent_of(key) in MODELS and bool(accepted_keys(parent_of(key)))


def _stops(framework: Framework, key: str) -> bool:
    if framework in _FILLED:
        return key not in _FILLED[framework]
    is_used = key in REQUIREMENTS or key in BLOCKS or key in ("optimizer.type", "scheduler.type")
    is_in_monitor = key_path(key)[0] in ("tensorboard", "wandb", "csv_monitor", "comet")
    return (is_used or key == "steps_per_print") and not _is_dropped(key) and not is_in_monitor


def _remedy(job: Job, key: str) -> tuple[str, Changes | None]:
    if _is_dropped(key):
        default = getattr(accepted_keys(parent_of(key)).get(name_of(key)), "default", None)
        return removal_remedy(default), {key: None}
    if key == TOTAL and job.get(MICRO) is None:
        return f"Remove it, and set {MICRO} to 1 or more.", None
    return remedy_for(key) if key in REQUIREMENTS else "Remove it, or write the value out.", None


def _unfilled(job: Job, keys: list[str]) -> Iterator[Finding]:
    """Where the framework is not known, it is an error only if every one of them stops."""
    order: tuple[Framework, ...] = ("Trainer", "accelerate", "DeepSpeed", "Lightning")
    stopping = {name: [key for key in keys if _stops(name, key)] for name in order if name in job.launcher.frameworks}
    likely = next(iter(stopping))
    for key in stopping[likely]:
        fix, repair = _remedy(job, key)
        if not all(stopping.values()):
            seen = 'DeepSpeed alone runs with "auto" here. The Trainer and accelerate do not fill it in, and refuse it.'
            yield warning(key, seen, fix, repair, code="auto-unfilled")
        elif likely not in _FILLED:
            who = "the script calls DeepSpeed itself" if likely == "DeepSpeed" else "the job uses Lightning"
            yield error(
                key, f'Nothing fills in "auto", as {who}. DeepSpeed fails on it.', fix, repair, code="auto-unfilled"
            )
        else:
            seen = f'{_NAMES[likely]} does not fill in "auto" here, and refuses it.'
            if not job.launcher.uses_accelerate:
                seen = 'Nothing fills in "auto" here: not the Trainer, not accelerate, and not DeepSpeed itself.'
            yield error(key, seen, fix, repair, code="auto-unfilled")


def _defaults(job: Job, keys: list[str]) -> Iterator[Finding]:
    """An "auto" that stops nothing, and turns off what its author is likely to want."""
    is_alone = not set(job.launcher.frameworks) & set(_FILLED)
    for key in keys:
        if key in _BY_FLAG and _BY_FLAG[key][0] not in job.launcher.options:
            flag, default = _BY_FLAG[key]
            becomes = shown(default)
            if key == STAGE and not job.launcher.uses_accelerate:
                becomes = "0" if is_alone else "0 or 2"
            seen = f'Only `accelerate launch --{flag}` fills in "auto" here. '
            seen += f"Without that it is {becomes}, and nothing swaps."
            fix = "Write 3." if key == STAGE else 'Write "nvme", "cpu" or "none".'
            yield warning(key, seen, fix, code="auto-default")
        elif key in _PRECISIONS and is_alone:
            seen = f'Nothing fills in "auto" here, so DeepSpeed leaves {key_path(key)[0]} off.'
            if not _is_dropped(key):
                seen = 'Nothing fills in "auto" here, and this DeepSpeed takes any text for true.'
            yield warning(key, seen, "Write true or false.", code="auto-default")


def _by_accelerate(job: Job) -> Iterator[Finding]:
    """What DeepSpeed takes, and accelerate's own reading of the config fails on."""
    zero = job.get(ZERO)
    if isinstance(zero, bool):
        meant = {"stage": int(zero)}
        fix, repair = f"Write {shown(meant)}.", {ZERO: meant}
        yield error(ZERO, "accelerate fails on a switch here.", fix, repair, code="not-a-mapping")
    elif ZERO not in job.config and not job.is_unknown(ZERO):
        seen = "accelerate, which the Trainer uses too, refuses a config without this block."
        yield error(ZERO, seen, 'Set it to {"stage": 3}, or to another stage.', code="accelerate-no-zero")
    nulls: list[str] = [STEPS] if job.get(MICRO) is not None else []
    for key in (*nulls, *(() if "optimizer" in job.config else (OPTIMIZER,))):
        if is_present(job.config, key) and job.get(key) is None:
            seen = "accelerate, which the Trainer uses too, fails on null here."
            yield error(key, seen, "Remove it.", {key: None}, code="null-value")


def framework_findings(job: Job) -> Iterator[Finding]:
    keys = list(_automatic(job.config))
    yield from _unfilled(job, keys)
    yield from _defaults(job, keys)
    if job.launcher.uses_accelerate:
        yield from _by_accelerate(job)


# The three batch sizes, and the sizes of the groups of ranks

_SEQUENCE, _DATA = "sequence_parallel_size", "data_parallel_size"
_OTHER_RANKS = "If the job has other ranks, give check its --ranks and --nodes."


def _size(value: Any) -> int | None:
    is_whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    return int(value) if is_whole and value > 0 else None


def _factors(job: Job) -> tuple[int | None, int | None]:
    """The micro-batch and the accumulation steps. None where any number may turn out to be right."""
    micro, steps = _size(job.get(MICRO)), _size(job.get(STEPS))
    if job.get(MICRO) == "auto":
        micro = job.launcher.micro_batch
    if job.get(STEPS) == "auto" or (STEPS not in job.config and job.launcher.frameworks == ("Lightning",)):
        steps = job.launcher.accumulation
    elif STEPS not in job.config and job.launcher.uses_accelerate and not job.is_unknown(STEPS):
        steps = 1
    return micro, steps


def _misfit(total: int, micro: int | None, steps: int | None, ranks: str, right: int | None) -> Finding:
    seen = f"{total} is not micro-batch {micro or 'n'} × {steps or 'n'} accumulation steps × {ranks}."
    fix = remedy_for(TOTAL) if right is None else f"Write {right}. {_OTHER_RANKS}"
    return error(TOTAL, seen, fix, code="batch-size")


def batch_findings(job: Job) -> Iterator[Finding]:
    """On the batch sizes, as far as they hold for any number of ranks."""
    total, (micro, steps) = _size(job.get(TOTAL)), _factors(job)
    if total and total % ((micro or 1) * (steps or 1)):
        yield _misfit(total, micro, steps, "any number of ranks", None)
    is_absent = all(job.get(key) is None and not job.is_unknown(key) for key in (TOTAL, MICRO))
    if is_absent and "Lightning" not in job.launcher.frameworks:
        seen = f"DeepSpeed needs this or {TOTAL}, and only Lightning adds one."
        fix = (
            'Set it to "auto".'
            if job.launcher.uses_accelerate
            else "Set it to the samples in one rank's batch, such as 1."
        )
        # accelerate's guide has scripts set it in the plugin's copy of the config.
        may_be_set = "accelerate" in job.launcher.frameworks
        found = warning if may_be_set else error
        yield found(MICRO, f"{seen} The script has to set it." if may_be_set else seen, fix, code="batch-size-missing")


def _group_findings(job: Job, ranks: int) -> Iterator[Finding]:
    sequence, data, hpz = _size(job.get(_SEQUENCE)), _size(job.get(_DATA)), job.count(HPZ, 1)
    if sequence and ranks % sequence:
        fix = f"Write a number that does, such as {ranks}. {_OTHER_RANKS}"
        yield error(_SEQUENCE, f"{sequence} does not divide {counted(ranks, 'rank')}.", fix, code="group-size")
    elif sequence and data and sequence * data != ranks:
        seen = f"{data} × a {_SEQUENCE} of {sequence} is not {counted(ranks, 'rank')}."
        yield error(_DATA, seen, f"Write {ranks // sequence}. {_OTHER_RANKS}", code="group-size")
    if job.stage == 3 and 1 < hpz < ranks and ranks % hpz and not job.is_unknown(STAGE):
        fix = f"Write a number that does, such as 1. {_OTHER_RANKS}"
        yield error(HPZ, f"{hpz} does not divide {ranks} ranks.", fix, code="group-size")


def _shared_by(job: Job) -> int | None:
    """How many ranks work on one micro-batch, and so count as one. None if that is decided elsewhere."""
    if job.launcher.model_parallel != 1:
        return job.launcher.model_parallel
    if _SEQUENCE in job.config:
        return _size(job.get(_SEQUENCE))
    is_split = "seq_parallel_communication_data_type" in job.config or job.is_unknown(_SEQUENCE)
    return None if is_split or is_unresolved(job.get("tensor_parallel")) else 1


def rank_findings(job: Job) -> Iterator[Finding]:
    """On the batch sizes and the groups, for the ranks of all nodes."""
    ranks = job.world_size
    groups = list(_group_findings(job, ranks))
    yield from groups
    total, (micro, steps), shared = _size(job.get(TOTAL)), _factors(job), _shared_by(job)
    per_replica = (micro or 1) * (steps or 1)
    if not total or total % per_replica or any(found.key in (_SEQUENCE, _DATA) for found in groups):
        return
    if shared is None or ranks % shared:
        if micro and steps and ranks % (total // per_replica):
            yield _misfit(total, micro, steps, f"a number that divides {counted(ranks, 'rank')}", None)
        return
    unit = per_replica * (ranks // shared)
    if total % unit or (micro and steps and total != unit):
        right = unit if micro and steps else max(1, round(total / unit)) * unit
        replicas = counted(ranks, "rank") if shared == 1 else f"{counted(ranks // shared, 'group')} of {shared} ranks"
        yield _misfit(total, micro, steps, replicas, right)
