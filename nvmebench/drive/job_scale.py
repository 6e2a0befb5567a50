"""The size of the job for which a sweep decides: its transfers, its files, and what it writes in two steps."""

from nvmebench.drive.plan import JobScale
from nvmebench.units import GIB, MIB
from nvmebench.workload import Workload

# With tensors of this size, eight threads fill queues of 32 blocks of 1 MiB. Larger ones would cost more wear.
TENSOR_BYTES = 256 * MIB
# Trials at the job's size: the finals, the confirmation, and one alternative's. The screening takes this share beside.
JOB_TRIALS, SCREENING_SHARE = 34, 0.3
_STREAM_STEPS = 2
# What stands in for an unknown job on each drive. Together that is under half of what ds_nvme_tune writes.
_DECIDING_BYTES, _WORKING_SET_BYTES, _STREAM_BYTES = 14 * GIB, 4 * GIB, 6 * GIB
# A job that writes a smaller share of its bytes would have to read for very long to write as much as a common one.
_COMMON_WRITE_SHARE = 0.25
# For calibration, and for rounding.
_MARGIN = 1.1


def common_written_bytes(workload: Workload) -> int:
    """A stream goes on until the run has written this much on a drive. A small job fills a write cache too, later."""
    share = min(1, workload.weights.get("write", 0) / _COMMON_WRITE_SHARE)
    return int(share * (_DECIDING_BYTES + _WORKING_SET_BYTES + _STREAM_BYTES))


def job_scale(workload: Workload, ranks_on_drive: float, disk_bytes: int, *, is_known: bool) -> JobScale:
    """`disk_bytes` is the space that one rank may fill."""
    pass_bytes = max(TENSOR_BYTES, workload.size_with_real_tensors(TENSOR_BYTES))
    deciding, working_set, stream = (
        int(size / ranks_on_drive) for size in (_DECIDING_BYTES, _WORKING_SET_BYTES, _STREAM_BYTES)
    )
    is_known = is_known and workload.derived
    if is_known:
        working_set = sum(part.files_bytes or part.write_bytes or part.read_bytes for part in workload.traffic)
        stream = _STREAM_STEPS * sum(part.step_bytes(workload.streamed_op) for part in workload.traffic)
    working_set, writes = max(1, min(working_set, disk_bytes)), "write" in workload.weights
    if workload.derived:
        trials = JOB_TRIALS * workload.pass_bytes("write", pass_bytes) / (1 - SCREENING_SHARE)
        deciding = max(deciding, int(_MARGIN * trials))
    lasting = max(working_set + stream * writes, int(common_written_bytes(workload) / ranks_on_drive) - deciding)
    return JobScale(pass_bytes, working_set, stream, deciding, lasting, is_known)
