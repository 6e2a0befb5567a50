"""`sweep`: measure a grid of settings on a drive, and confirm the best."""

from dataclasses import fields, replace
from functools import partial
from pathlib import Path

from nvmebench.commands.sweep.forecast import describe_plan
from nvmebench.commands.sweep.job_warnings import crash_warnings
from nvmebench.drive.definition import expand_grid, layered_definition, resolve_definition, validated
from nvmebench.drive.experiment import AioExperiment, search_spec
from nvmebench.drive.gds import gds_grid
from nvmebench.drive.options import Definition, SweepOptions
from nvmebench.drive.plan import AioPlan
from nvmebench.drive.planning import make_plan
from nvmebench.drive.search import search_settings
from nvmebench.errors import InputError
from nvmebench.host.gpu import job_gpus
from nvmebench.host.ranks import ranks_on_host
from nvmebench.knobs import AXES, flag_of
from nvmebench.observer import SILENT, Observer
from nvmebench.runs.best import Best
from nvmebench.runs.execute import execute
from nvmebench.runs.experiment import Planner
from nvmebench.runs.folder import Run
from nvmebench.runs.options import run_options
from nvmebench.runs.plan import CommonFields
from nvmebench.runs.publish import RunResult
from nvmebench.runs.resuming import exact_size, refuse_change, unless_default
from nvmebench.search.budget import Budget
from nvmebench.search.session import Session
from nvmebench.settings import DEFAULTS, Setting
from nvmebench.units import short_size
from nvmebench.workers.context import Needs, RunContext
from nvmebench.workload import Workload, generic_workload
from nvmebench.zero.aio import target_version
from nvmebench.zero.job import NO_HUGE_PAGES_FROM_CUDA, Job
from nvmebench.zero.models.model import JobFlags, Model, flag_words, job_flags
from nvmebench.zero.models.reading import read_model
from nvmebench.zero.reading import read_known_job
from nvmebench.zero.traffic import derive_workload

_RACE_SECONDS = 180.0
# Options that the stored command leaves out, or spells in a way of their own.
_NOT_REPEATED = ("directories", "out", "resume", "dry_run", "allow_busy", "huge_pages", "sustain")
_JOB_FLAGS = {
    "inference": "inference",
    "gradient_checkpointing": "gradient_checkpointing",
    "lora": "lora_rank",
    "dtype": "dtype",
}


class Sweep(AioExperiment[AioPlan]):
    kind = "sweep"

    def default_budget(self) -> Budget:
        """A plain race fits itself to a short time. What the user has fixed takes as long as it takes."""
        plan, budget = self.plan, super().default_budget()
        is_fixed = plan.strategy == "grid" or plan.engine == "gds" or plan.limits.io_bytes
        return budget if is_fixed else replace(budget, seconds=_RACE_SECONDS)

    def describe(self, context: RunContext) -> str:
        return describe_plan(self.plan, context)

    def search(self, session: Session) -> None:
        settings = [Setting.from_key(key) for key in self.plan.settings]
        search_settings(session, self.cost_model(), search_spec(self.plan, settings))


def _spelled(name: str, value: object) -> str:
    if name in AXES and isinstance(value, tuple):
        return ",".join(map(AXES[name].spell, value))
    return short_size(value) if name in ("io_size", "write_budget") and isinstance(value, int) else str(value)


def _command(options: SweepOptions, directories: tuple[str, ...], flags: JobFlags) -> tuple[str, ...]:
    words = ["sweep", *directories]
    for field in fields(options):
        value = getattr(options, field.name)
        if value is not None and field.name not in (*_NOT_REPEATED, *_JOB_FLAGS):
            words += [flag_of(field.name), _spelled(field.name, value)]
    words += flag_words(flags)
    return tuple(words if options.huge_pages else [*words, "--no-huge-pages"])


class _SweepPlanner(Planner[AioPlan, Best]):
    experiment_type = Sweep

    def __init__(self, given: SweepOptions) -> None:
        self._given = given = validated(given)
        if given.model and not given.config:
            raise InputError("--model needs --config: the job's sizes depend on both.")
        self._flags = job_flags(**{name: getattr(given, name) for name in _JOB_FLAGS})
        if (words := flag_words(self._flags)) and not (given.config or given.resume):
            raise InputError(f"{words[0]} needs --config: without one, the sweep measures no particular job.")
        if given.engine == "gds" and given.device == "cpu":
            raise InputError("--engine gds moves GPU tensors. Leave out --device cpu.")
        # A resumed run has its own definition, so only what is given now counts.
        self._definition = layered_definition(given, given.preset) if given.resume else resolve_definition(given)
        self._grid = [] if given.resume else expand_grid(self._definition)
        self._job = read_known_job(Path(given.config), uses_paths=False) if given.config else None
        self._model = None if given.resume else self._read_model()
        self._engine = given.engine or "aio"
        self._device = given.device or ("cuda" if self._engine == "gds" else "cpu")
        options = run_options(
            directories=given.directories,
            ranks=given.ranks,
            out=given.out,
            resume=given.resume,
            time_budget=self._definition.time_budget,
            write_budget=self._definition.write_budget,
            allow_busy=given.allow_busy,
            dry_run=given.dry_run,
        )
        super().__init__(options)

    def _read_model(self) -> Model | None:
        return read_model(str(self._given.model), self._flags) if self._given.model else None

    def needs(self, resumed: AioPlan | None) -> Needs:
        engine, device = (resumed.engine, resumed.device) if resumed else (self._engine, self._device)
        huge_pages = resumed.huge_pages if resumed else self._given.huge_pages
        return Needs(gpu=device == "cuda", gds=engine == "gds", srun=True, huge_pages=huge_pages)

    def _baseline(self, engine: str) -> Setting:
        baseline = self._job.aio if self._job else DEFAULTS
        return baseline if engine == "gds" else baseline.on_libaio

    def _workload(self, ranks: int, observer: Observer = SILENT) -> Workload:
        if not self._job:
            return generic_workload(self._definition.workload or "stream")
        job = replace(self._job, model=self._model, flags=self._flags, ranks=ranks)
        workload, notes = derive_workload(job, self._definition.workload)
        if self._model and not self._model.exact:
            notes.append(f"The model's shapes are a guess: {self._model.guessed_because}.")
        for note in (*notes, *(self._model.notes if self._model else ())):
            observer.say(note)
        return workload

    def make_plan(self, context: RunContext, common: CommonFields, observer: Observer) -> AioPlan:
        places, wants_huge_pages = context.places, self._given.huge_pages
        workload = self._workload(len(places), observer)
        grid = gds_grid(self._grid) if self._engine == "gds" else self._grid
        if self._engine == "gds" and not any(traffic.gpu_ops for traffic in workload.traffic):
            raise InputError(
                "Only parameters swap through GDS, and this workload has none. Leave out --engine gds, or give "
                "--workload stream to time gds_handle alone."
            )
        obstacles = [place.huge_pages_obstacle for place in places if place.huge_pages_obstacle]
        if job_gpus() and not Job({}, target_version()).mlocks:
            obstacles.insert(0, NO_HUGE_PAGES_FROM_CUDA)
        plan = replace(
            make_plan(common, self._definition, grid, self._baseline(self._engine), workload, places),
            command=_command(self._given, common["directories"], self._flags),
            job_flags=self._flags,
            engine=self._engine,
            device=self._device,
            huge_pages=wants_huge_pages and not obstacles and "read" in workload.weights,
        )
        if self._engine == "gds" and not search_spec(plan, list(map(Setting.from_key, plan.settings))).gds_settings:
            raise InputError(f"No setting in the grid can run under GDS: {'; '.join(plan.left_out)}.")
        if wants_huge_pages and obstacles:
            observer.say(f"Huge pages are not tried: {obstacles[0]}.")
        if not (self._job and self._given.config):
            return plan
        on_node = max(ranks_on_host(places, place) for place in places)
        job = replace(self._job, model=self._model, ranks=on_node, other_ranks=plan.ranks - on_node)
        warnings = crash_warnings(Path(self._given.config), job)
        if self._given.dry_run:  # A real run shows its plan's findings before it writes.
            for warning in warnings:
                observer.warn(warning)
        return replace(plan, findings=(*plan.findings, *warnings))

    def check_same(self, run: Run[AioPlan]) -> None:
        folder, plan, now = run.folder, run.plan, self._definition
        before = Definition.spanning(map(Setting.from_key, plan.grid_keys))
        wanted = expand_grid(now.over(before))
        now_axes = Definition.spanning(gds_grid(wanted) if plan.engine == "gds" else wanted)
        for axis in AXES:
            values = getattr(before, axis), getattr(now_axes, axis)
            refuse_change(folder, axis.replace("_", " "), *values, partial(_spelled, axis))
        refuse_change(folder, "io size", plan.limits.io_bytes, now.io_size, exact_size)
        refuse_change(folder, "strategy", plan.strategy, now.strategy)
        refuse_change(folder, "sustain", plan.sustain, now.sustain)
        refuse_change(folder, "engine", plan.engine, self._given.engine)
        refuse_change(folder, "device", plan.device, self._given.device)
        before_flags = plan.job_flags or JobFlags()
        for flag, name in _JOB_FLAGS.items():
            given = unless_default(getattr(self._flags, name), False)
            refuse_change(folder, flag_of(flag), getattr(before_flags, name), given)
        if self._job:
            refuse_change(folder, "baseline", plan.baseline, self._baseline(plan.engine).key)
        if self._job and plan.job_flags:
            self._flags = plan.job_flags
            self._model = self._read_model()
            workload = replace(self._workload(plan.ranks), align_bytes=plan.workload.align_bytes)
            refuse_change(folder, "workload", plan.workload, workload, Workload.describe)
        else:
            refuse_change(folder, "model", plan.flag("--model"), self._given.model)
            refuse_change(folder, "workload", plan.workload.name, now.workload)


def run_sweep(options: SweepOptions, observer: Observer = SILENT) -> RunResult[AioPlan, Best] | None:
    """Measure and pick. Under torchrun or srun, ranks other than 0 take part and return None."""
    return execute(_SweepPlanner(options), observer)
