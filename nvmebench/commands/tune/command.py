"""The steps of `tune` and of `import`. Both rank the logs of ds_nvme_tune, and `tune` also tests their leaders."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from nvmebench.aio_setting import DEFAULTS, Setting
from nvmebench.commands.options import Definition, ImportOptions, TuneOptions
from nvmebench.commands.sweep.spec_files import UPSTREAM_DEFAULTS, expand_grid, over, read_definition
from nvmebench.commands.tune.ds_nvme_tune import DsNvmeTune
from nvmebench.commands.tune.logs import read_logs
from nvmebench.drive.best import Best
from nvmebench.drive.conclusion import aio_candidates, conclude_aio
from nvmebench.drive.gds import gds_grid
from nvmebench.drive.plan import AioPlan, Limits, TransferCosts
from nvmebench.drive.planning import make_plan
from nvmebench.drive.preparation import search_spec
from nvmebench.drive.sampler import aio_sampler, claim_drives
from nvmebench.drive.stages import search_settings
from nvmebench.drive.workers.context import Needs, RunContext
from nvmebench.errors import InputError
from nvmebench.findings import Finding
from nvmebench.flags import with_keywords
from nvmebench.observer import SILENT, Observer
from nvmebench.runs.active import ActiveRun, RunResult, start_run
from nvmebench.runs.resuming import refuse_change
from nvmebench.runs.run import Kind
from nvmebench.search.ranking import rank
from nvmebench.search.samples import IMPORT_STAGE
from nvmebench.units import MIB, format_size, short_size
from nvmebench.workload import Workload, generic_workload

# ds_nvme_tune's own default grid, since DeepSpeed 0.17.1.
DEFAULT_GRID = Definition(
    block_size=(MIB, 8 * MIB),
    queue_depth=(32, 128),
    parallelism=(1, 2, 4, 8),
    single_submit=(False, True),
    overlap_events=(False, True),
)
_LEADERS = 4
# The write budget for racing and confirming the leaders, in passes.
_OWN_WRITES = 48


@dataclass(frozen=True, kw_only=True)
class TunePlan(AioPlan):
    options: TuneOptions
    # What ds_nvme_tune measures. Under GDS, `settings` also has what our own comparison needs.
    grid: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class ImportPlan(AioPlan):
    options: ImportOptions


TUNE = Kind[TunePlan, Best](
    name="tune",
    plan_type=TunePlan,
    could_have_taken=TunePlan.could_have_taken,
    conclude=conclude_aio,
    report="nvmebench.drive.report:report",
    default_budget=TunePlan.default_budget,
    copies_best=True,
)
IMPORT = Kind[ImportPlan, Best](
    name="import",
    plan_type=ImportPlan,
    could_have_taken=ImportPlan.could_have_taken,
    conclude=conclude_aio,
    report="nvmebench.drive.report:report",
    copies_best=True,
)


def _workload_of(ops: Collection[str]) -> Workload:
    return generic_workload("stream" if len(ops) > 1 else next(iter(ops)))


def _plan(run: ActiveRun[TunePlan, Best], options: TuneOptions, grid: list[Setting], context: RunContext) -> TunePlan:
    grid = [replace(setting, use_gds=options.gds) for setting in grid]
    plan = make_plan(
        TunePlan,
        run.plan_fields(options.with_values(directories=tuple(Path(place.path) for place in context.places))),
        sorted({*grid, *(gds_grid(grid) if options.gds else ())}),
        DEFAULTS,
        _workload_of(options.ops),
        context.places,
        io_bytes=options.io_size,
        write_budget_bytes=_OWN_WRITES * options.io_size * len(context.places),
        engine="gds" if options.gds else "aio",
        device="cuda" if options.gpu else "cpu",
        grid=tuple(setting.key for setting in grid),
    )
    if plan.left_out:
        reason, keys = next(iter(plan.left_out.items()))
        raise InputError(f"{keys[0]} would fail in ds_nvme_tune: {reason}. Change --sweep_config or --io_size.")
    return plan


def _describe(plan: TunePlan) -> str:
    count, ops = len(plan.grid), plan.workload.weights
    # Each of its write processes warms up with one more loop. Reads need their file written once.
    passes = 1 + (count * (plan.options.loops + 1) + _OWN_WRITES if "write" in ops else 0)
    return (
        f"ds_nvme_tune starts {count * len(ops)} processes for {count} settings. With the confirmation, "
        f"that writes about {format_size(passes * plan.options.io_size * plan.ranks)}."
    )


def _run_ds_nvme_tune(run: ActiveRun[TunePlan, Best], context: RunContext, timeout_seconds: float) -> None:
    """For the settings that the journal lacks. No budget covers this."""
    plan = run.so_far.plan
    aio_sampler(context, plan).wait_until_ready()  # This compiles the operator, where the time-out does not apply.
    context.pool.stop()
    options = plan.options
    flags = ["--io_size", short_size(options.io_size), "--loops", str(options.loops)]
    flags += [f"--{name}" for name in ("gpu", "gds") if getattr(options, name)]
    program = DsNvmeTune(context.folders, flags, timeout_seconds, run.journal, run.observer)
    program.measure([Setting.from_key(key) for key in plan.grid], plan.workload.weights, options.io_size)


def run_tune(options: TuneOptions, observer: Observer = SILENT) -> RunResult[TunePlan, Best]:
    """Run the real ds_nvme_tune, and then race and confirm its leaders."""
    directories, file = (*options.nvme_dir, *options.directories), options.sweep_config
    grid = expand_grid(over(read_definition(file), UPSTREAM_DEFAULTS) if file else DEFAULT_GRID)
    with start_run(TUNE, options, observer) as run:
        stored = run.resumed.plan.options if run.resumed else options
        if run.resumed and file:
            before = sorted(Setting.from_key(key).on_libaio.key for key in run.resumed.plan.grid)
            refuse_change(run.resumed.folder, "grid", before, sorted(setting.key for setting in grid), ", ".join)
        needs = Needs(gpu=stored.gpu, gds=stored.gds, cluster=False)
        context = claim_drives(run, directories, len(directories) or None, needs, allow_busy=options.allow_busy)
        assert context
        plan = run.resumed.plan if run.resumed else _plan(run, options, grid, context)
        observer.say(_describe(plan))
        run.begin(plan)
        if all(sample.request.stage == IMPORT_STAGE for sample in run.journal.samples):
            _run_ds_nvme_tune(run, context, options.timeout_seconds)
        session = aio_sampler(context, plan).session_in(run)
        ranking = rank(aio_candidates(plan, session.imported), session.weights, session.imported)
        leaders = [Setting.from_key(candidate.key) for candidate in ranking.measured()[:_LEADERS]]
        spec = search_spec(plan, gds_grid(leaders) if plan.engine == "gds" else leaders)
        search_settings(session, TransferCosts(plan.workload, plan.ranks), replace(spec, budget_may_grow=True))
        return run.publish()


def import_(options: ImportOptions, observer: Observer) -> RunResult[ImportPlan, Best]:
    """Turn existing logs of ds_nvme_tune or ds_io into a run. That needs neither a drive nor torch."""
    logs, findings = read_logs(options.log_dir)
    conditions = logs[0].conditions
    measured = {op: {log.setting for log in logs if log.op == op} for op in {log.op for log in logs}}
    ops = set(measured)
    if not set.intersection(*measured.values()):
        ops = {max(sorted(ops), key=lambda op: len(measured[op]))}
        seen = f"No setting has both logs, so only {min(ops)}s are ranked."
        findings.append(Finding("warning", "mixed logs", seen, code="mixed-logs"))
    if conditions.gds:
        seen = "These logs are from gds_handle but cannot show that it ran in direct mode, so use_gds stays false."
        findings.append(Finding("warning", "GDS", seen, "`sweep --engine gds` settles it.", code="gds-logs"))
    with start_run(IMPORT, options, observer) as run:
        common = run.plan_fields(options.with_values(log_dir=options.log_dir.absolute()))
        common["ranks"] = conditions.ranks
        plan = ImportPlan(
            **common,
            workload=_workload_of(ops),
            baseline=DEFAULTS.key,
            settings=tuple(sorted({log.setting.key for log in logs})),
            limits=Limits(conditions.size_bytes, conditions.ranks, conditions.size_bytes),
            strategy="grid",
            device="cuda" if conditions.on_gpu else "cpu",
            findings=tuple(findings),
        )
        run.begin(plan)
        for log in logs:
            run.journal.append(log.sample())
        return run.publish()


import_logs = with_keywords("import_logs", import_, ImportOptions, "log_dir")
