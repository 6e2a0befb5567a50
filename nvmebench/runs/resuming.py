"""Making sure that a resumed run is still the same run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nvmebench.errors import InputError
from nvmebench.flags import BudgetedOptions, ResumableOptions
from nvmebench.host.ranks import RankInfo
from nvmebench.runs.folder import find_run, kind_of, open_run
from nvmebench.runs.plan import P
from nvmebench.runs.run import Kind, Run
from nvmebench.search.budget import Budget
from nvmebench.units import format_size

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


def _exact_size(size_bytes: int) -> str:
    return f"{format_size(size_bytes)} ({size_bytes} bytes)"


def _with_budgets(run: Run[P], options: BudgetedOptions) -> Run[P]:
    """A resumed run may get larger budgets, which are again for the whole run."""
    plan, seconds, written = run.plan, options.time_budget, options.write_budget
    default = run.kind.default_budget(plan)
    before = Budget(plan.time_budget_seconds or default.seconds, plan.write_budget_bytes or default.written_bytes)
    if seconds and seconds < before.seconds:
        refuse_change(run.folder, "time budget", plan.time_budget_seconds, seconds, "{:g} s".format, _ONLY_LARGER)
    if written and written < before.written_bytes:
        refuse_change(run.folder, "write budget", plan.write_budget_bytes, written, _exact_size, _ONLY_LARGER)
    if seconds:
        measuring_seconds = plan.measuring_seconds and plan.measuring_seconds + seconds - before.seconds
        plan = replace(plan, time_budget_seconds=seconds, measuring_seconds=measuring_seconds)
    return replace(run, plan=replace(plan, write_budget_bytes=written or plan.write_budget_bytes))


def open_to_resume(kind: Kind[P, Any], path: Path, options: ResumableOptions) -> Run[P]:
    folder = find_run(path)
    refuse_change(folder, "command", kind_of(folder), kind.name)
    run = open_run(kind, folder)
    refuse_change(folder, "run folder", folder.resolve(), options.out.resolve() if options.out else None)
    before, flags = {**dict(run.plan.options), **run.plan.settled}, options.flags()
    for name, flag in flags.items():
        # A switch that is off counts as left out.
        if flag.role == "fixed" and name in options.model_fields_set and (value := getattr(options, name)):
            refuse_change(folder, flag.name, before[name], value, flag.spell)
    return _with_budgets(run, options) if isinstance(options, BudgetedOptions) else run


def doubled_budgets(run: Run[Any]) -> list[str]:
    """The flags for resuming a run that has spent one."""
    seconds, written = run.plan.time_budget_seconds, run.plan.write_budget_bytes
    if not seconds and not written:
        written = int(run.kind.default_budget(run.plan).written_bytes)
    doubled = BudgetedOptions(time_budget=seconds and 2 * seconds, write_budget=written and 2 * written)
    return doubled.words() if isinstance(run.plan.options, BudgetedOptions) else []


def _drive_identity(place: RankInfo) -> str:
    """Without device names, which change from boot to boot.

    Where there are no serial numbers, the host tells apart machines that were cloned from one image.
    """
    drive = place.drive
    file_system = f"at {drive.mount_point}" if drive.fs_type in _ID_IS_DEVICE_NUMBER else drive.fs_id
    serials = ", ".join(sorted(disk.serial for disk in drive.disks if disk.serial))
    return f"{drive.fs_type} {file_system} on {serials or place.host}"


def check_same_machine(run: Run[Any], places: Sequence[RankInfo]) -> None:
    refuse_change(run.folder, "number of ranks or directories", len(run.places), len(places))
    for before, now in zip(run.places, places, strict=True):
        # A stored run may know only one member of a btrfs on several disks.
        known = {disk.serial for disk in before.drive.disks}
        if now.drive.fs_type == "btrfs" and known & {disk.serial for disk in now.drive.disks}:
            now = replace(now, drive=replace(now.drive, disks=before.drive.disks))
        refuse_change(run.folder, "drive", _drive_identity(before), _drive_identity(now))
        refuse_change(run.folder, "DeepSpeed version", before.versions.get("deepspeed"), now.versions.get("deepspeed"))
