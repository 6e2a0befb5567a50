"""Reasons why a drive may seem to have changed when it has not, and what the reference leaves uncertain."""

from collections.abc import Iterator, Sequence
from statistics import fmean, median

from nvmebench.commands.recheck.judging import MIN_PROCESSES
from nvmebench.commands.recheck.plan import RecheckPlan
from nvmebench.drive.transfers.quality_checks import drive_counter_findings
from nvmebench.findings import Finding
from nvmebench.host.limits import gives_huge_pages
from nvmebench.host.ranks import RankInfo
from nvmebench.search.samples import Sample
from nvmebench.units import MIB

# The one doubt that is about the reference, and not about today.
ON_CREDIT = "reference-on-credit"
BUSY_CODES = ("busy", "other-traffic")
_BUSY_CPU_SHARE = 0.4
# A smaller buffer has too few huge pages to tell by.
_MIN_HUGE_BYTES = 8 * MIB
_AGAIN = "Check again when it is idle."
_NEXT = "This run can be the next reference."


def _of_rank(samples: Sequence[Sample], note: str, rank: int) -> list[float]:
    return [float(sample.notes[note].split()[rank]) for sample in samples if note in sample.notes]


def missing_huge_pages(plan: RecheckPlan, samples: Sequence[Sample], place: RankInfo) -> str | None:
    """Why this rank's buffers got none, though they were wanted."""
    if place.huge_pages_obstacle and not gives_huge_pages(place.huge_pages_obstacle):
        return place.huge_pages_obstacle
    found, wanted = (
        _of_rank(samples, "huge_bytes", place.rank),
        plan.workload.footprint_bytes(plan.reference.size_bytes),
    )
    is_short = plan.device == "cpu" and found and wanted >= _MIN_HUGE_BYTES and median(found) < wanted / 2
    return "the kernel had too few of them free" if is_short else None


def doubts_of_loss(
    plan: RecheckPlan, samples: Sequence[Sample], places: Sequence[RankInfo], place: RankInfo
) -> Iterator[Finding]:
    """What slows the samples of one drive, though the drive is as good as ever."""
    yield from (finding for finding in place.findings if finding.code in BUSY_CODES)
    counted = drive_counter_findings(samples, places, plan.workload, place)
    yield from (finding for finding in counted if finding.code in BUSY_CODES)
    if (busy := fmean(_of_rank(samples, "busy_cpus", place.rank) or [0])) >= _BUSY_CPU_SHARE:
        seen = f"Other work kept the CPUs of {place.host} {busy:.0%} busy."
        yield Finding("warning", "busy", seen, _AGAIN, code="busy-cpus")
    if plan.reference.got_huge_pages and (why := missing_huge_pages(plan, samples, place)):
        seen = f"The reference was measured on huge pages, and {place.host} gave none: {why}."
        yield Finding("warning", "huge pages", seen, "Turn them on again, or sweep anew.", code="other-pages")
    if any(sample.request.stream for sample in samples) and not plan.reference.looked_for_limit:
        seen = "The drive has a limit, and the reference did not look for one, so its speeds may be burst credit."
        yield Finding("warning", "burst credit", seen, _NEXT, code=ON_CREDIT)


def reference_findings(plan: RecheckPlan, places: Sequence[RankInfo], *, has_limit: bool) -> Iterator[Finding]:
    reference = plan.reference
    for warning in reference.warnings:
        yield Finding("warning", "reference", f"The reference had a warning: {warning.seen}", code="reference-warned")
    if reference.processes < MIN_PROCESSES:
        seen = "The reference was measured in one process, so the interval also allows for that one's luck."
        yield Finding("note", "reference", seen, _NEXT, code="reference-one-process")
    if reference.on_huge_pages and not reference.got_huge_pages:
        seen = "The reference may or may not have got huge pages, and they can change a speed."
        yield Finding("note", "reference", seen, code="reference-pages-unknown")
    if has_limit and reference.looked_for_limit and not reference.stream:
        seen = "The drive has a limit now, and the reference found none."
        yield Finding("warning", "limit", seen, "Check the volume's and the cgroup's limits.", code="new-limit")
    old = [drive.place for drive in reference.drives]
    stored = {
        "the firmware": lambda place: any(disk.firmware for disk in place.drive.disks),
        "the RAID's state": lambda place: bool(place.drive.raid_state),
        "the health log": lambda place: bool(place.health),
    }
    if lacking := [what for what, has in stored.items() if any(map(has, places)) and not any(map(has, old))]:
        seen = f"The reference did not store {' or '.join(lacking)}, so a change there cannot be seen."
        yield Finding("note", "reference", seen, code="reference-incomplete")
    known = {(place.host, place.drive.fs_id) for place in old}
    if others := sorted({f"{p.host}:{p.path}" for p in places if (p.host, p.drive.fs_id) not in known}):
        names = others[0] + (f" and {len(others) - 1} more" if others[1:] else "")
        seen = f"The reference did not measure the file system of {names}, so another stands in for it."
        yield Finding("note", "reference", seen, code="reference-elsewhere")
