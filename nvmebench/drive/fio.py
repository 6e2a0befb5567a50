"""The chosen setting as a job file for fio, with which someone can repeat the measurement without DeepSpeed."""

from nvmebench.aio_setting import Setting
from nvmebench.drive.best import Best
from nvmebench.drive.drops import EARLY_STAGES
from nvmebench.drive.plan import AioPlan
from nvmebench.host.ranks import ranks_on_drive
from nvmebench.runs.run import Run
from nvmebench.units import format_size


def fio_job(run: Run[AioPlan], best: Best) -> str:
    """One fio thread stands for each of DeepSpeed's on one drive, and has its share of the files.

    The job names no directory, since fio gives colons, dollar signs and semicolons in a path other meanings.
    """
    workload, setting, size_bytes = run.plan.workload, Setting.from_key(best.chosen.key), best.workload["size_bytes"]
    ranks = ranks_on_drive(run.places, run.places[0]) if run.places else 1
    file_sets = max((s.request.file_sets for s in run.samples if s.request.stage not in EARLY_STAGES), default=1)
    tensor_bytes, threads = workload.largest_tensor_bytes(size_bytes), setting.intra_op_parallelism
    block_bytes, depth = min(setting.block_size, tensor_bytes // threads), setting.usable_depth(tensor_bytes)
    file_bytes = max(1, file_sets * workload.footprint_bytes(size_bytes) // (threads * block_bytes)) * block_bytes
    total_bytes = file_bytes * threads * ranks
    # A drive that slowed down has to be brought that far again.
    loops = -(
        -((best.slowed_after_bytes or 0) + (best.sustained_over_bytes or 1)) // (total_bytes * run.plan.limits.drives)
    )
    options = {
        "ioengine": "libaio",
        "direct": 1,
        "bs": block_bytes,
        "iodepth": depth,
        "iodepth_batch_submit": 1 if setting.single_submit else depth,
        "iodepth_batch_complete_min": 1 if setting.overlap_events else depth,
        "iodepth_batch_complete_max": depth,
        "numjobs": threads * ranks,
        "size": file_bytes,
        "loops": loops,
        "filename_format": "nvmebench-fio.$jobnum",
        "overwrite": 1,
        "thread": 1,
        "group_reporting": 1,
    }
    lines = [
        f"; {setting.on_libaio}, through libaio and host memory.",
        "; Save this as nvmebench.fio. In an empty folder on the drive, run `fio nvmebench.fio`.",
        f"; It leaves {format_size(total_bytes)} of files there for you to delete.",
        "[global]",
        *(f"{name}={value}" for name, value in options.items()),
    ]
    for op in workload.weights:
        lines += ["", f"[{op}]", "stonewall", f"rw={op}"]
    return "\n".join(lines)
