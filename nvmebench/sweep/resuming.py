"""Making sure that a resumed run is still the same run."""

from collections.abc import Sequence
from dataclasses import fields

from nvmebench.errors import InputError
from nvmebench.host.place import Place
from nvmebench.runs.folder import Run
from nvmebench.runs.plan import Plan
from nvmebench.settings import Setting
from nvmebench.sweep.definition import AXES, expand_grid, read_definition, read_preset
from nvmebench.sweep.options import Definition, SweepOptions
from nvmebench.units import format_duration, format_size, short_size


def refuse_change(run: Run, what: str, before: object, now: object) -> None:
    if before != now:
        raise InputError(
            f"{run.folder} cannot be resumed with a different {what}. It had: {before}. Now: {now}. "
            "Resume it as it was, or start a new run."
        )


def _definition_of(plan: Plan) -> Definition:
    keys = [*plan.settings, *(key for keys in plan.left_out.values() for key in keys)]
    columns = list(zip(*(Setting.from_key(key).as_dict().values() for key in keys), strict=True))
    return Definition(
        **{name: sorted(set(column)) for name, column in zip(AXES, columns, strict=False)},
        io_size=plan.limits.io_bytes,
        strategy=plan.strategy,
        workload=plan.workload.name,
        time_budget=plan.time_budget_seconds,
        write_budget=plan.limits.write_budget_bytes,
        sustain=plan.sustain,
    )


def _shown(definition: Definition, name: str) -> str:
    value = getattr(definition, name)
    if value is None:
        return "the default"
    if name in AXES:
        return ",".join(short_size(item) if name == "block_size" else str(item).lower() for item in sorted(set(value)))
    if name in ("io_size", "write_budget"):
        return f"{format_size(value)} ({value} bytes)"
    return format_duration(value) if name == "time_budget" else str(value)


def check_same_plan(run: Run, options: SweepOptions) -> None:
    """Flags may be repeated or left out, but not changed."""
    before = _definition_of(run.plan)
    now = read_preset(options.preset).over(before) if options.preset else before
    now = options.over(read_definition(options.spec).over(now) if options.spec else now)
    expand_grid(now)
    for field in fields(Definition):
        refuse_change(run, field.name.replace("_", " "), _shown(before, field.name), _shown(now, field.name))
    for name in ("ranks", "engine", "device"):
        refuse_change(run, name, getattr(run.plan, name), getattr(options, name) or getattr(run.plan, name))


def check_same_drives(run: Run, places: Sequence[Place]) -> None:
    def identity(place: Place) -> str:
        """Without serial numbers, the host tells apart machines that were cloned from one image."""
        serials = ", ".join(disk.serial for disk in place.drive.disks if disk.serial)
        return f"{place.drive.fs_type} {place.drive.fs_id} on {serials or f'{place.drive.source} of {place.host}'}"

    refuse_change(run, "number of ranks", len(run.machine.places), len(places))
    for before, now in zip(run.machine.places, places, strict=True):
        refuse_change(run, "drive", identity(before), identity(now))
        refuse_change(run, "DeepSpeed version", before.versions.get("deepspeed"), now.versions.get("deepspeed"))
