"""Making sure that a resumed run is still the same run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from nvmebench.errors import InputError
from nvmebench.host.ranks import RankInfo
from nvmebench.runs.folder import Run
from nvmebench.runs.options import RunOptions
from nvmebench.runs.plan import P, Plan
from nvmebench.search.budget import Budget
from nvmebench.shell import flags_given
from nvmebench.units import format_size, short_size

T = TypeVar("T")
_ONLY_LARGER = "Give at least as much"
# These report the device number as their id, and that changes with the device's name.
_ID_IS_DEVICE_NUMBER = ("xfs", "f2fs")


def refuse_change(
    folder: Path, what: str, before: Any, now: Any, show: Callable[[Any], str] = str, fix: str = "Resume it as it was"
) -> None:
    """A flag may be repeated or left out (`now` is None), but not changed."""
    if now is not None and before != now:
        raise InputError(
            f"{folder} cannot be resumed with a different {what}. "
            f"It had: {'the default' if before is None else show(before)}. Now: {show(now)}. "
            f"{fix}, or start a new run."
        )


def unless_default(value: T, default: T) -> T | None:
    """For an argument that cannot be left out: on resuming, its default counts as not given."""
    return None if value == default else value


def exact_size(size_bytes: int) -> str:
    return f"{format_size(size_bytes)} ({size_bytes} bytes)"


def check_same_options(run: Run[Any], options: RunOptions) -> None:
    folder, plan = run.folder, run.plan
    refuse_change(folder, "run folder", folder.resolve(), options.out.resolve() if options.out else None)
    refuse_change(folder, "number of ranks", plan.ranks, options.ranks)


def with_budgets(run: Run[P], options: RunOptions, default: Budget) -> Run[P]:
    """A resumed run may get larger budgets, which are again for the whole run."""
    plan, seconds, written = run.plan, options.time_budget_seconds, options.write_budget_bytes
    before = Budget(plan.time_budget_seconds or default.seconds, plan.write_budget_bytes or default.written_bytes)
    if seconds and seconds < before.seconds:
        refuse_change(run.folder, "time budget", plan.time_budget_seconds, seconds, "{:g} s".format, _ONLY_LARGER)
    if written and written < before.written_bytes:
        refuse_change(run.folder, "write budget", plan.write_budget_bytes, written, exact_size, _ONLY_LARGER)
    if seconds:
        measuring_seconds = plan.measuring_seconds and plan.measuring_seconds + seconds - before.seconds
        plan = replace(plan, time_budget_seconds=seconds, measuring_seconds=measuring_seconds)
    return replace(run, plan=replace(plan, write_budget_bytes=written or plan.write_budget_bytes))


def doubled_budgets(plan: Plan, default: Budget) -> list[str]:
    """The flags for resuming a run that has spent one."""
    seconds, written = plan.time_budget_seconds, plan.write_budget_bytes
    if not seconds and not written:
        written = int(default.written_bytes)
    values = {"--time-budget": seconds and f"{2 * seconds:g}s", "--write-budget": written and short_size(2 * written)}
    return flags_given(values)


def drive_identity(place: RankInfo) -> str:
    """Without device names, which change from boot to boot.

    Where there are no serial numbers, the host tells apart machines that were cloned from one image.
    """
    drive = place.drive
    file_system = f"at {drive.mount_point}" if drive.fs_type in _ID_IS_DEVICE_NUMBER else drive.fs_id
    serials = ", ".join(sorted(disk.serial for disk in drive.disks if disk.serial))
    return f"{drive.fs_type} {file_system} on {serials or place.host}"


def check_same_machine(run: Run[Any], places: Sequence[RankInfo]) -> None:
    refuse_change(run.folder, "number of ranks or directories", len(run.machine.places), len(places))
    for before, now in zip(run.machine.places, places, strict=True):
        # Release 0.1.0 knew only one member of a btrfs on several.
        known = {disk.serial for disk in before.drive.disks}
        if now.drive.fs_type == "btrfs" and known & {disk.serial for disk in now.drive.disks}:
            now = replace(now, drive=replace(now.drive, disks=before.drive.disks))
        refuse_change(run.folder, "drive", drive_identity(before), drive_identity(now))
        refuse_change(run.folder, "DeepSpeed version", before.versions.get("deepspeed"), now.versions.get("deepspeed"))
