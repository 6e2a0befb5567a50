"""Whether a job has the swap buffers that it needs, and the machine the drive and the limits for it."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from nvmebench.change import Change, Changes
from nvmebench.findings import Finding, Severity
from nvmebench.host import limits
from nvmebench.host.checks import drive_findings
from nvmebench.host.drives import Drive, describe_drive
from nvmebench.host.gpu import gpu_findings
from nvmebench.units import GIB, counted, format_size
from nvmebench.zero.aio import THREADS
from nvmebench.zero.checks.findings import error, unless_unknown
from nvmebench.zero.checks.quantization import unless_quantized
from nvmebench.zero.estimate import Estimate, Machine
from nvmebench.zero.fetching import Fetching
from nvmebench.zero.fitting import buffer_changes
from nvmebench.zero.gate import Gate
from nvmebench.zero.job import Job, is_unresolved
from nvmebench.zero.keys import (
    BLOCK_SIZE,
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
from nvmebench.zero.paths import misread_path
from nvmebench.zero.remedies import in_words, least_changes

_WASTE_WORTH_A_WARNING = GIB
_GIVE_MODEL = "Give --model the model's config.json, folder or name for the exact value."

# The keys that each estimate is computed from, so that no error rests on a value that is filled in later. An unknown
# switch is taken to be off and an unknown precision to be 16 bits, which need the least: no error follows from those.
_RETENTION_KEYS = [
    f"{ZERO}.{prefix}{name}"
    for name in ("max_reuse_distance", "param_persistence_threshold")
    for prefix in ("stage3_", "")
]
_OPTIMIZER_BUFFER_KEYS = (STAGE, SUB_GROUP, "optimizer.type")
_PARAM_COUNT_KEYS = (STAGE, BLOCK_SIZE, SUB_GROUP, MAX_IN_CPU, *_RETENTION_KEYS)
_SPACE_KEYS = (STAGE, BLOCK_SIZE)
_SLOT_KEYS = (STAGE, "aio.queue_depth", f"aio.{THREADS}")
MEMORY_KEYS = (
    *(STAGE, SUB_GROUP, MAX_IN_CPU, "aio.use_gds"),
    *(PARAM_COUNT, PARAM_SIZE, OPTIMIZER_COUNT, f"{OPTIMIZER}.pin_memory"),
)


def _repaired_by(severity: Severity, key: str, seen: str, changes: Changes, code: str) -> Finding:
    return Finding(severity, key, seen, f"Set {in_words(changes)}.", code, Change(changes))


def if_known(finding: Finding, job: Job, inputs: Iterable[str]) -> Finding:
    """No repair is made that rests on a placeholder, or would overwrite one."""
    inputs = list(inputs)
    if any(map(job.is_unknown, (*inputs, *(finding.repair.changes if finding.repair else ())))):
        return replace(unless_unknown(finding, job, inputs), repair=None)
    return finding


def as_guess(finding: Finding, fix: str = _GIVE_MODEL) -> Finding:
    return replace(finding, seen=f"By guessed shapes: {finding.seen}", fix=fix, repair=None)


def _has_exact_layout(job: Job) -> bool:
    return bool(job.model and job.model.exact)


# Swap buffers


def _optimizer_count(job: Job) -> Iterator[Finding]:
    each = job.states + 1
    least = job.layout.least_optimizer_buffers if _has_exact_layout(job) else each * (1 + job.pipelines)
    if job.uses_our_swapper or (job.model and not job.trains):
        return
    if job.swaps(OPTIMIZER) and job.optimizer_buffers < least and not job.is_unknown(OPTIMIZER_COUNT):
        seen = f"{job.optimizer_buffers:,} is too small: each sub-group takes {each} buffers"
        seen += f", and pipelining holds {least // each} at once." if least > each else "."
        finding = _repaired_by("error", OPTIMIZER_COUNT, seen, {OPTIMIZER_COUNT: least}, "optimizer-buffer-count")
        yield if_known(finding, job, _OPTIMIZER_BUFFER_KEYS)


def _param_size(job: Job) -> Iterator[Finding]:
    layout = job.layout
    least, present = layout.least_param_buffer_elements, job.param_buffer_elements
    wasted = job.param_buffers * (present - least) * layout.element_bytes
    if present < least:
        holds = "the largest sub-group, with fast_init" if least > max(layout.partitions.values()) + 1 else ""
        seen = f"{present:,} is too small: a buffer must hold {holds or 'the largest partition'}, {least:,} elements."
        finding = _repaired_by("error", PARAM_SIZE, seen, {PARAM_SIZE: least}, "param-buffer-size")
        yield if_known(finding, job, [STAGE])
    elif layout.model.exact and least and wasted > _WASTE_WORTH_A_WARNING and present > 2 * least:
        seen = f"{present:,} elements are more than any partition has: {format_size(wasted)} a rank are never used."
        finding = _repaired_by("warning", PARAM_SIZE, seen, {PARAM_SIZE: least}, "param-buffer-oversized")
        yield if_known(finding, job, _PARAM_COUNT_KEYS)


def _param_count(job: Job) -> Iterator[Finding]:
    fetching = Fetching(job.layout)
    outcome = fetching.outcome(fetching.limits)
    if outcome == "runs":
        return
    changes = {key: value for key, value in buffer_changes(job).items() if key != OPTIMIZER_COUNT}
    least = fetching.least_buffers(fetching.limits)
    if outcome == "fails":
        seen = f"{job.param_buffers:,} is too small: each partition holds a buffer until it is released, "
        seen += f"and stage3_max_reuse_distance delays that. As it is, the config needs {least:,}."
        finding = _repaired_by("error", PARAM_COUNT, seen, changes, "param-buffer-count")
    else:
        why = "prefetching can take the last buffer while frozen layers are recomputed"
        if job.param_buffers < fetching.start_up_buffers:
            why = f"a model that is built with from_config takes {fetching.start_up_buffers} at start-up"
        elif not fetching.prefetch_is_erratic:
            why = "that depends on where the script's backward pass ends"
        seen = f"Whether {job.param_buffers:,} is enough cannot be known without running the job: {why}."
        finding = _repaired_by("warning", PARAM_COUNT, seen, changes, "param-buffer-count-unsure")
    yield if_known(finding, job, _PARAM_COUNT_KEYS)


def buffer_findings(job: Job) -> list[Finding]:
    """On the buffers' counts and sizes, without regard to how much RAM there is."""
    found = list(_optimizer_count(job))
    if not job.swaps(PARAM):
        return found
    if not job.model:
        present = {PARAM_SIZE: job.param_buffer_elements, PARAM_COUNT: job.param_buffers}
        seen, fix = "Parameters need buffers.", "Give --model for the least value."
        return found + [error(key, seen, fix, code="zero-value") for key, value in present.items() if value < 1]
    by_shapes = [
        *([] if job.is_unknown(PARAM_SIZE) else _param_size(job)),
        *([] if job.is_unknown(PARAM_COUNT) else _param_count(job)),
    ]
    return found + (by_shapes if job.layout.model.exact else list(map(as_guess, by_shapes)))


def persistence_findings(job: Job, machine: Machine) -> list[Finding]:
    """On one rank without a GPU, a gathered parameter is its swap buffer, which a persistent one gives up at once."""
    layout = job.layout
    exposed = layout.persistent & layout.swapped_params.keys() if job.world_size == 1 and not machine.on_gpu else ()
    if not exposed or not Fetching(layout).steady_state.overwritten:
        return []
    seen = f"This keeps {counted(len(exposed), 'swapped parameter')} gathered. On one rank without a GPU, DeepSpeed "
    seen += "overwrites such parameters with others, and silently computes wrong results."
    smallest = min(layout.model.elements[name] for name in exposed)
    fix = f"Set it below {smallest:,}. If the job is for a GPU, check it on that machine."
    return [error(job.stage3_key("param_persistence_threshold"), seen, fix, code="persistent-overwritten")]


# The drive and the kernel's limits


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


def _sector_findings(key: str, job: Job, sector: int) -> Iterator[Finding]:
    if job.aio.block_size % sector and not job.aio.fault():
        seen = f"{job.aio.block_size} is not a multiple of the drive's {sector}-byte sectors."
        yield Finding("error", "aio.block_size", seen, f"Use a multiple of {sector}.", code="sector-size")
    elif sector > 1024 and not _has_exact_layout(job):
        seen = f"The drive has {sector}-byte sectors, but DeepSpeed pads only to 1024 bytes a thread: some sizes fail."
        fix = "Give --model your model's files to find out whether yours do."
        yield Finding("warning", key, seen, fix, code="sector-size-unsure")
    elif job.model and (sizes := job.layout.misaligned(sector)):
        which = "of" if len(sizes) == 1 else "such as one of"
        seen = f"{counted(len(sizes), 'transfer')}, {which} {sizes[0]} bytes, would fail on {sector}-byte sectors."
        fix = "Swap to a drive or namespace formatted with 512-byte sectors."
        if job.aio.intra_op_parallelism > 1:
            fix += " A lower parallelism may also help."
        yield Finding("error", key, seen, fix, code="sector-size")


def _drives(job: Job, *, in_scratch: bool) -> Iterator[Finding]:
    needs: dict[str, int] = defaultdict(int)
    drives = {}
    for block in job.swapping:
        named, key = job.nvme_path(block), f"{block}.nvme_path"
        if not named or is_unresolved(named) or "\0" in named or misread_path(named):
            continue
        drive = describe_drive(Path(named))
        if named not in drives:
            yield from _path_findings(key, Path(named), drive)
            for finding in _sector_findings(key, job, drive.sector_bytes):
                yield unless_unknown(finding, job, (*_SPACE_KEYS, f"aio.{THREADS}"))
        drives[named] = (key, drive)
        if job.model:
            each = job.layout.param_disk_bytes if block == PARAM else job.layout.optimizer_disk_bytes
            needs[drive.fs_id] += job.ranks * each
    for named, (key, drive) in drives.items():
        needed = needs.pop(drive.fs_id, 0)
        # An earlier run's swap files are overwritten, so their space counts as free. Our swapper has its own file.
        folders = "*params" if job.uses_our_swapper else "*"
        old_files = Path(named).glob(f"zero_stage_3/{folders}/*/*.swp") if needed and not in_scratch else ()
        old = sum(file.stat().st_size for file in old_files)
        if needed > drive.free_bytes + old:
            seen = (
                f"The job swaps an estimated {format_size(needed)}; {named} has {format_size(drive.free_bytes)} free, "
                f"which is {format_size(needed - drive.free_bytes - old)} too little."
            )
            finding = Finding("error", key, seen, "Free some space, or use a larger drive.", code="swap-space")
            yield unless_unknown(unless_quantized(finding, job), job, _SPACE_KEYS)


def _drive_size(job: Job, machine: Machine) -> Iterator[Finding]:
    if job.model and machine.drive_bytes and (needed := Estimate(job, machine).disk_bytes) > machine.drive_bytes:
        seen = f"A node swaps an estimated {format_size(needed)}; its drive has {format_size(machine.drive_bytes)}."
        finding = error("--drive-size", seen, "Use a larger drive, or more nodes.", code="swap-space")
        yield unless_unknown(unless_quantized(finding, job), job, _SPACE_KEYS)


def _memlock(job: Job, limit: int | None) -> Iterator[Finding]:
    locked = job.layout.locked_bytes if job.model else job.param_pool_bytes * (job.mlocks and not job.aio.use_gds)
    if limit is None or locked <= limit:
        return
    about, fix = "an estimated" if job.model else "at least", limits.memlock_fix(locked + locked // 10)
    seen = f"Each rank locks {about} {format_size(locked)}; the limit is {format_size(limit)}, so it would abort."
    remedy = least_changes(job, lambda each: each.layout.locked_bytes, limit) if _has_exact_layout(job) else None
    if remedy and remedy.cost_bytes <= limit:
        fix += f" Or set {in_words(remedy.changes)}."
        if risk := Gate.of(job).risk(job.changed(remedy.changes)):
            fix += f" That {risk}"
    yield unless_unknown(error("memlock", seen, fix, code="memlock"), job, MEMORY_KEYS)


def capacity_findings(job: Job, machine: Machine, *, in_scratch: bool = False) -> list[Finding]:
    """On the drive and the kernel's limits. Of another machine, only the drive's size is known.

    A launch `in_scratch` swaps beside the user's own swap files, and cannot use their space.
    """
    if machine.is_elsewhere:
        return list(_drive_size(job, machine))
    findings = [*_drives(job, in_scratch=in_scratch), *_memlock(job, machine.memlock_bytes)]
    slots, free = job.aio_slots * job.ranks, machine.free_aio_slots
    if free is not None and slots > free:
        seen = f"With {counted(job.ranks, 'rank')}, the job needs {slots} aio slots, and the machine has {free} free."
        finding = error("aio.queue_depth", seen, limits.aio_slots_fix(slots), code="aio-slots")
        findings.append(unless_unknown(finding, job, _SLOT_KEYS))
    if job.aio.use_gds:  # DeepSpeed insists on CUDA as soon as it reads this key, even if nothing swaps.
        for found in gpu_findings(need_gpu=True, need_gds=job.swaps(PARAM)):
            if found.severity in ("error", "warning"):
                findings.append(replace(found, key="aio.use_gds", fix="Set use_gds to false."))
        if job.swaps(OPTIMIZER) and not job.swaps(PARAM):
            seen = "Only parameters swap through GDS, and none are on NVMe."
            findings.append(Finding("note", "aio.use_gds", seen, code="gds-unused"))
    return findings
