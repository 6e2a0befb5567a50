"""The steps of `sweep`: plan for the drives at hand, search, and publish."""

from dataclasses import dataclass, replace
from typing import Any

from nvmebench.aio_setting import DEFAULTS, Setting
from nvmebench.commands.options import SweepOptions
from nvmebench.commands.sweep.forecast import crash_warnings, describe_plan
from nvmebench.commands.sweep.spec_files import expand_grid, over, spanning, with_definition
from nvmebench.drive.best import Best
from nvmebench.drive.conclusion import conclude_aio
from nvmebench.drive.gds import gds_grid
from nvmebench.drive.lasting import cloud_volume
from nvmebench.drive.plan import AioPlan, TransferCosts
from nvmebench.drive.planning import make_plan
from nvmebench.drive.preparation import search_spec
from nvmebench.drive.sampler import aio_sampler, claim_drives
from nvmebench.drive.stages import search_settings
from nvmebench.drive.workers.context import Needs, RunContext
from nvmebench.errors import InputError
from nvmebench.host.gpu import job_gpus
from nvmebench.host.ranks import ranks_on_host
from nvmebench.knobs import AXES
from nvmebench.observer import SILENT, Observer
from nvmebench.runs.active import ActiveRun, RunResult, start_run
from nvmebench.runs.resuming import refuse_change
from nvmebench.runs.run import Kind, Run
from nvmebench.search.budget import Budget
from nvmebench.workload import Workload, generic_workload
from nvmebench.zero.aio import target_version
from nvmebench.zero.job import NO_HUGE_PAGES_FROM_CUDA, Job
from nvmebench.zero.models.model import Model
from nvmebench.zero.models.reading import read_model
from nvmebench.zero.reading import read_known_job
from nvmebench.zero.traffic import derive_workload

_RACE_SECONDS = 180.0


@dataclass(frozen=True, kw_only=True)
class SweepPlan(AioPlan):
    options: SweepOptions

    @property
    def settled(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("strategy", "sustain", "engine", "device")}
        workload = self.options.workload or self.workload.name
        return {**super().settled, **own, "io_size": self.limits.io_bytes, "workload": workload}

    def default_budget(self) -> Budget:
        """A plain race fits itself to a short time. What the user has fixed takes as long as it takes."""
        job = self.limits.job
        is_fixed = self.strategy == "grid" or self.engine == "gds" or self.limits.io_bytes or (job and job.is_known)
        return super().default_budget() if is_fixed else replace(super().default_budget(), seconds=_RACE_SECONDS)


SWEEP = Kind[SweepPlan, Best](
    name="sweep",
    plan_type=SweepPlan,
    could_have_taken=SweepPlan.could_have_taken,
    conclude=conclude_aio,
    report="nvmebench.drive.report:report",
    default_budget=SweepPlan.default_budget,
    copies_best=True,
)


def _workload(options: SweepOptions, job: Job | None, model: Model | None, ranks: int, observer: Observer) -> Workload:
    if not job:
        return generic_workload(options.workload or "stream")
    workload, notes = derive_workload(replace(job, model=model, flags=options.job_flags, ranks=ranks), options.workload)
    if model and not model.exact:
        notes.append(f"The model's shapes are a guess: {model.guessed_because}.")
    for note in (*notes, *(model.notes if model else ())):
        observer.say(note)
    return workload


def _on_engine(setting: Setting, engine: str) -> Setting:
    return setting if engine == "gds" else setting.on_libaio


def _check_same(run: Run[SweepPlan], options: SweepOptions, job: Job | None) -> None:
    """The grid and the job are judged by what they come to, however they are given."""
    folder, plan = run.folder, run.plan
    before = spanning(map(Setting.from_key, plan.grid_keys))
    wanted = expand_grid(over(options, before))
    now = spanning(gds_grid(wanted) if plan.engine == "gds" else wanted)
    for axis in AXES:
        flag = options.flags()[axis]
        refuse_change(folder, flag.name, getattr(before, axis), getattr(now, axis), flag.spell)
    if job:
        refuse_change(folder, "baseline", plan.baseline, _on_engine(job.aio, plan.engine).key)
        stored = plan.options.with_values(**options.model_dump(include={"workload", "model"}, exclude_none=True))
        model = read_model(stored.model, stored.job_flags) if stored.model else None
        workload = replace(_workload(stored, job, model, plan.ranks, SILENT), align_bytes=plan.workload.align_bytes)
        refuse_change(folder, "workload", plan.workload, workload, Workload.describe)


def _huge_pages_obstacle(context: RunContext) -> str | None:
    if job_gpus() and not Job({}, target_version()).mlocks:
        return NO_HUGE_PAGES_FROM_CUDA
    return next((place.huge_pages_obstacle for place in context.places if place.huge_pages_obstacle), None)


def _plan(
    run: ActiveRun[SweepPlan, Best],
    given: SweepOptions,
    options: SweepOptions,
    context: RunContext,
    baseline: Setting,
    workload: Workload,
    *,
    knows_model: bool,
) -> SweepPlan:
    """`given` is what the user typed, and `options` the same with the definition's values and the defaults."""
    grid, obstacle, on_gds = expand_grid(options), _huge_pages_obstacle(context), options.engine == "gds"
    if on_gds and not any(traffic.gpu_ops for traffic in workload.traffic):
        raise InputError(
            "Only parameters swap through GDS, and this workload has none. Leave out --engine gds, or give "
            "--workload stream to time gds_handle alone."
        )
    common = run.plan_fields(given.with_values(directories=tuple(path.absolute() for path in given.directories)))
    plan = make_plan(
        SweepPlan,
        {**common, "time_budget_seconds": options.time_budget, "write_budget_bytes": options.write_budget},
        gds_grid(grid) if on_gds else grid,
        baseline,
        workload,
        context.places,
        io_bytes=options.io_size,
        write_budget_bytes=options.write_budget,
        strategy=options.strategy or "race",
        job="known" if knows_model else "assumed",
        sustain=bool(options.sustain),
        engine=options.engine,
        device=options.device,
        huge_pages=options.huge_pages and not obstacle and "read" in workload.weights,
    )
    if on_gds and not search_spec(plan, list(map(Setting.from_key, plan.settings))).gds_settings:
        raise InputError(f"No setting in the grid can run under GDS: {'; '.join(plan.left_out)}.")
    if options.huge_pages and obstacle:
        run.observer.say(f"Huge pages are not tried: {obstacle}.")
    return plan


def _with_crash_warnings(plan: SweepPlan, job: Job | None, model: Model | None, context: RunContext) -> SweepPlan:
    if not (job and plan.options.config):
        return plan
    on_node = max(ranks_on_host(context.places, place) for place in context.places)
    warnings = crash_warnings(
        plan.options.config, replace(job, model=model, ranks=on_node, other_ranks=plan.ranks - on_node)
    )
    return replace(plan, findings=(*plan.findings, *warnings))


def sweep(
    given: SweepOptions, observer: Observer, baseline: Setting = DEFAULTS, traffic: Workload | None = None
) -> RunResult[SweepPlan, Best] | None:
    """`baseline` is the setting to beat, and `traffic` what the job moves, unless the options name a config."""
    options = with_definition(given)
    expand_grid(options)  # A grid that is too large is refused before anything is claimed.
    job = read_known_job(options.config, uses_paths=False) if options.config else None
    model = read_model(options.model, options.job_flags) if options.model and not options.resume else None
    with start_run(SWEEP, options, observer) as run:
        if run.resumed:
            plan = run.resumed.plan
            _check_same(run.resumed, options, job)
            options = options.with_values(engine=plan.engine, device=plan.device, huge_pages=plan.huge_pages)
        engine = options.engine or "aio"
        options = options.with_values(engine=engine, device=options.device or ("cuda" if engine == "gds" else "cpu"))
        needs = Needs(gpu=options.device == "cuda", gds=engine == "gds", srun=True, huge_pages=options.huge_pages)
        context = claim_drives(
            run, options.directories, options.ranks, needs, allow_busy=options.allow_busy, dry_run=options.dry_run
        )
        if context is None:
            return None
        if not run.resumed:
            workload = traffic or _workload(options, job, model, len(context.places), observer)
            baseline = _on_engine(job.aio if job else baseline, engine)
            plan = _plan(run, given, options, context, baseline, workload, knows_model=bool(model or traffic))
            plan = _with_crash_warnings(plan, job, model, context)
        observer.say(describe_plan(plan, context))
        if options.dry_run:  # A real run shows its warnings when it begins.
            for finding in plan.findings:
                observer.warn(finding)
            return RunResult(plan)
        run.begin(plan)
        session = aio_sampler(context, plan).session_in(run)
        settings = [Setting.from_key(key) for key in plan.settings]
        spec = replace(search_spec(plan, settings), has_long_credit=bool(cloud_volume(context.places)))
        search_settings(session, TransferCosts(plan.workload, plan.ranks), spec)
        return run.publish()


def run_sweep(options: SweepOptions, observer: Observer = SILENT) -> RunResult[SweepPlan, Best] | None:
    """Measure and pick. Under torchrun or srun, ranks other than 0 take part and return None."""
    return sweep(options, observer)
