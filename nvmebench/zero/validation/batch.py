"""The three batch sizes, and the sizes of the groups of ranks, against each other and the ranks."""

from collections.abc import Iterator
from typing import Any

from nvmebench.config.launchers.found import ANY_LAUNCH, Launch
from nvmebench.units import counted
from nvmebench.zero.job import MICRO, STAGE, STEPS, TOTAL, Job, is_unresolved
from nvmebench.zero.validation.combinations import HPZ
from nvmebench.zero.validation.problem import Problem, error, warning
from nvmebench.zero.validation.training import remedy_for

_SEQUENCE, _DATA = "sequence_parallel_size", "data_parallel_size"
_OTHER_RANKS = "If the job has other ranks, give check its --ranks and --nodes."


def _size(value: Any) -> int | None:
    is_whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    return int(value) if is_whole and value > 0 else None


def _factors(job: Job, launch: Launch) -> tuple[int | None, int | None]:
    """The micro-batch and the accumulation steps. None where any number may turn out to be right."""
    micro, steps = _size(job.get(MICRO)), _size(job.get(STEPS))
    if job.get(MICRO) == "auto":
        micro = launch.micro_batch
    if job.get(STEPS) == "auto" or (STEPS not in job.config and launch.frameworks == ("Lightning",)):
        steps = launch.accumulation
    elif STEPS not in job.config and launch.uses_accelerate and not job.is_unknown(STEPS):
        steps = 1
    return micro, steps


def _misfit(total: int, micro: int | None, steps: int | None, ranks: str, right: int | None) -> Problem:
    seen = f"{total} is not micro-batch {micro or 'n'} × {steps or 'n'} accumulation steps × {ranks}."
    fix = remedy_for((TOTAL,)) if right is None else f"Write {right}. {_OTHER_RANKS}"
    return error((TOTAL,), seen, fix, code="batch-size")


def size_problems(job: Job, launch: Launch) -> Iterator[Problem]:
    """Those that hold for any number of ranks."""
    total, (micro, steps) = _size(job.get(TOTAL)), _factors(job, launch)
    if total and total % ((micro or 1) * (steps or 1)):
        yield _misfit(total, micro, steps, "any number of ranks", None)
    is_absent = all(job.get(key) is None and not job.is_unknown(key) for key in (TOTAL, MICRO))
    if is_absent and "Lightning" not in launch.frameworks:
        seen = f"DeepSpeed needs this or {TOTAL}, and only Lightning adds one."
        fix = 'Set it to "auto".' if launch.uses_accelerate else "Set it to the samples in one rank's batch, such as 1."
        # accelerate's guide has scripts set it in the plugin's copy of the config.
        may_be_set = "accelerate" in launch.frameworks
        found = warning if may_be_set else error
        yield found(
            (MICRO,), f"{seen} The script has to set it." if may_be_set else seen, fix, code="batch-size-missing"
        )


def _group_problems(job: Job, ranks: int) -> Iterator[Problem]:
    sequence, data, hpz = _size(job.get(_SEQUENCE)), _size(job.get(_DATA)), job.count(1, *HPZ)
    if sequence and ranks % sequence:
        fix = f"Write a number that does, such as {ranks}. {_OTHER_RANKS}"
        yield error((_SEQUENCE,), f"{sequence} does not divide {counted(ranks, 'rank')}.", fix, code="group-size")
    elif sequence and data and sequence * data != ranks:
        seen = f"{data} × a {_SEQUENCE} of {sequence} is not {counted(ranks, 'rank')}."
        yield error((_DATA,), seen, f"Write {ranks // sequence}. {_OTHER_RANKS}", code="group-size")
    if job.stage == 3 and 1 < hpz < ranks and ranks % hpz and not job.is_unknown(*STAGE):
        fix = f"Write a number that does, such as 1. {_OTHER_RANKS}"
        yield error(HPZ, f"{hpz} does not divide {ranks} ranks.", fix, code="group-size")


def _shared_by(job: Job, launch: Launch) -> int | None:
    """How many ranks work on one micro-batch, and so count as one. None if that is decided elsewhere."""
    if launch.model_parallel != 1:
        return launch.model_parallel
    if _SEQUENCE in job.config:
        return _size(job.get(_SEQUENCE))
    is_split = "seq_parallel_communication_data_type" in job.config or job.is_unknown(_SEQUENCE)
    return None if is_split or is_unresolved(job.get("tensor_parallel")) else 1


def batch_problems(job: Job, ranks: int, launch: Launch = ANY_LAUNCH) -> Iterator[Problem]:
    """Those that follow from the ranks of all nodes."""
    groups = list(_group_problems(job, ranks))
    yield from groups
    total, (micro, steps), shared = _size(job.get(TOTAL)), _factors(job, launch), _shared_by(job, launch)
    per_replica = (micro or 1) * (steps or 1)
    if not total or total % per_replica or any(p.finding.key in (_SEQUENCE, _DATA) for p in groups):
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
