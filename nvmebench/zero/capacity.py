"""Whether this machine has the drive, the limits and the room that a job needs."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nvmebench.findings import Finding
from nvmebench.host import limits
from nvmebench.host.checks import drive_findings
from nvmebench.host.drives import Drive, describe_drive
from nvmebench.host.gpu import gpu_findings
from nvmebench.units import counted, format_size
from nvmebench.zero.aio import THREADS
from nvmebench.zero.gate import Gate
from nvmebench.zero.job import OPTIMIZER, PARAM, Job, is_unresolved
from nvmebench.zero.layout import Layout, param_pool_bytes
from nvmebench.zero.paths import misread_path
from nvmebench.zero.remedies import fitting_changes, in_words
from nvmebench.zero.unknowns import MEMORY_KEYS, SLOT_KEYS, SPACE_KEYS, unless_unknown


def _path_findings(key: str, path: Path, drive: Drive) -> Iterator[Finding]:
    existing = next(part for part in (path.absolute(), *path.absolute().parents) if os.path.lexists(part))
    if not os.path.isdir(existing) or not os.access(existing, os.W_OK | os.X_OK):
        what = "is not writable" if os.path.isdir(existing) else "is not a directory"
        fix = "Give a writable directory on the NVMe drive."
        yield Finding("error", key, f"{existing} {what}.", fix, code="path-not-writable")
        return
    if not path.exists():
        seen = f"{path} does not exist. DeepSpeed would create it on the drive behind {existing}."
        fix = "Check that the NVMe drive is mounted, and create the directory."
        yield Finding("warning", key, seen, fix, code="path-absent")
    yield from (replace(found, severity="warning", key=key) for found in drive_findings(path, drive))


def _sector_findings(key: str, job: Job, layout: Layout | None, sector: int) -> Iterator[Finding]:
    if job.aio.block_size % sector and not job.aio.fault():
        seen = f"{job.aio.block_size} is not a multiple of the drive's {sector}-byte sectors."
        yield Finding("error", "aio.block_size", seen, f"Use a multiple of {sector}.", code="sector-size")
    elif sector > 1024 and not (layout and layout.model.exact):
        seen = f"The drive has {sector}-byte sectors, but DeepSpeed pads only to 1024 bytes a thread: some sizes fail."
        fix = "Give --model your model's files to find out whether yours do."
        yield Finding("warning", key, seen, fix, code="sector-size-unsure")
    elif layout and (sizes := layout.misaligned(sector)):
        which = "of" if len(sizes) == 1 else "such as one of"
        seen = f"{counted(len(sizes), 'transfer')}, {which} {sizes[0]} bytes, would fail on {sector}-byte sectors."
        fix = "Swap to a drive or namespace formatted with 512-byte sectors."
        if job.aio.intra_op_parallelism > 1:
            fix += " A lower parallelism may also help."
        yield Finding("error", key, seen, fix, code="sector-size")


def _drives(job: Job, layout: Layout | None, ranks: int, *, in_scratch: bool) -> Iterator[Finding]:
    needs: dict[str, int] = defaultdict(int)
    drives = {}
    for block in job.swapping:
        named, key = job.nvme_path(block), ".".join((*block, "nvme_path"))
        if not named or is_unresolved(named) or "\0" in named or misread_path(named):
            continue
        drive = describe_drive(Path(named))
        if named not in drives:
            yield from _path_findings(key, Path(named), drive)
            for finding in _sector_findings(key, job, layout, drive.sector_bytes):
                yield unless_unknown(finding, job, (*SPACE_KEYS, ("aio", THREADS)))
        drives[named] = (key, drive)
        if layout:
            needs[drive.fs_id] += ranks * (layout.param_disk_bytes if block == PARAM else layout.optimizer_disk_bytes)
    for named, (key, drive) in drives.items():
        needed = needs.pop(drive.fs_id, 0)
        # An earlier run's swap files are overwritten, so their space counts as free.
        old_files = Path(named).glob("zero_stage_3/*/*/*.swp") if needed and not in_scratch else ()
        old = sum(file.stat().st_size for file in old_files)
        if needed > drive.free_bytes + old:
            seen = (
                f"The job swaps an estimated {format_size(needed)}; {named} has {format_size(drive.free_bytes)} free, "
                f"which is {format_size(needed - drive.free_bytes - old)} too little."
            )
            finding = Finding("error", key, seen, "Free some space, or use a larger drive.", code="swap-space")
            yield unless_unknown(finding, job, SPACE_KEYS)


def _memlock(job: Job, layout: Layout | None) -> Iterator[Finding]:
    locked = layout.locked_bytes if layout else param_pool_bytes(job) * (job.mlocks and not job.aio.use_gds)
    limit = limits.memlock_bytes()
    if limit is None or locked <= limit:
        return
    about, fix = "an estimated" if layout else "at least", limits.memlock_fix(locked + locked // 10)
    seen = f"Each rank locks {about} {format_size(locked)}; the limit is {format_size(limit)}, so it would abort."
    remedy = fitting_changes(layout, lambda each: each.locked_bytes, limit) if layout and layout.model.exact else None
    if layout and remedy and remedy.cost_bytes <= limit:
        fix += f" Or set {in_words(remedy.changes)}."
        if risk := Gate.of(layout).risk(job.with_values(remedy.changes)):
            fix += f" That {risk}"
    yield Finding("error", "memlock", seen, fix, code="memlock")


def capacity_findings(job: Job, layout: Layout | None, ranks: int, *, in_scratch: bool = False) -> list[Finding]:
    """For `ranks` ranks on this machine. RAM is judged with the buffers.

    A launch `in_scratch` swaps beside the user's own swap files, and cannot use their space.
    """
    findings = [
        *_drives(job, layout, ranks, in_scratch=in_scratch),
        *(unless_unknown(f, job, MEMORY_KEYS) for f in _memlock(job, layout)),
    ]
    slots, free = job.aio_slots * ranks, limits.free_aio_slots()
    if slots > free:
        seen = f"With {counted(ranks, 'rank')}, the job needs {slots} aio slots, and the machine has {free} free."
        finding = Finding("error", "aio.queue_depth", seen, limits.aio_slots_fix(slots), code="aio-slots")
        findings.append(unless_unknown(finding, job, SLOT_KEYS))
    if job.aio.use_gds:  # DeepSpeed insists on CUDA as soon as it reads this key, even if nothing swaps.
        for found in gpu_findings(need_gpu=True, need_gds=job.swaps(PARAM)):
            if found.severity in ("error", "warning"):
                findings.append(replace(found, key="aio.use_gds", fix="Set use_gds to false."))
        if job.swaps(OPTIMIZER) and not job.swaps(PARAM):
            seen = "Only parameters swap through GDS, and none are on NVMe."
            findings.append(Finding("note", "aio.use_gds", seen, code="gds-unused"))
    return findings
