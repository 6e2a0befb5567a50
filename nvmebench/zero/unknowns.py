"""Which keys each estimate is computed from, so that no error rests on a value that is filled in later."""

from collections.abc import Iterable
from dataclasses import replace

from nvmebench.config.document import KeyPath
from nvmebench.findings import Finding
from nvmebench.zero.aio import THREADS
from nvmebench.zero.job import MICRO, OPTIMIZER, STAGE, STEPS, TOTAL, ZERO, Job
from nvmebench.zero.remedies import MAX_IN_CPU, OPTIMIZER_COUNT, PARAM_COUNT, PARAM_SIZE, SUB_GROUP

# The top-level keys whose values are judged, or enter an estimate.
READ_KEYS = (ZERO, "aio", "fp16", "bf16", TOTAL, MICRO, STEPS)
_BLOCK_SIZE = ("aio", "block_size")
_RETENTION = [
    (ZERO, prefix + name)
    for name in ("max_reuse_distance", "param_persistence_threshold")
    for prefix in ("stage3_", "")
]
# An unknown switch is taken to be off and an unknown precision to be 16 bits, which need the least: no error follows.
OPTIMIZER_BUFFER_KEYS = (STAGE, SUB_GROUP, ("optimizer", "type"))
PARAM_SIZE_KEYS = (STAGE,)
PARAM_COUNT_KEYS = (STAGE, _BLOCK_SIZE, SUB_GROUP, MAX_IN_CPU, *_RETENTION)
SPACE_KEYS = (STAGE, _BLOCK_SIZE)
SLOT_KEYS = (STAGE, ("aio", "queue_depth"), ("aio", THREADS))
MEMORY_KEYS = (
    *(STAGE, SUB_GROUP, MAX_IN_CPU, ("aio", "use_gds")),
    *(PARAM_COUNT, PARAM_SIZE, OPTIMIZER_COUNT, (*OPTIMIZER, "pin_memory")),
)


def unless_unknown(finding: Finding, job: Job, inputs: Iterable[KeyPath]) -> Finding:
    """An error becomes a warning if it was computed with a default in the place of a placeholder."""
    unknown = [".".join(path) for path in inputs if job.is_unknown(*path)]
    if not unknown or finding.severity != "error":
        return finding
    return replace(
        finding, severity="warning", seen=f"{finding.seen} That depends on {', '.join(unknown)}, not known here."
    )
