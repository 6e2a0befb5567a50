"""`tune`: run the real ds_nvme_tune, then put its leaders to the test."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nvmebench.arguments import StrPath, argument, optional, parse_flag, parse_path, parse_paths
from nvmebench.commands.tune.ds_nvme_tune import DsNvmeTune
from nvmebench.commands.tune.importing import workload_of
from nvmebench.drive.definition import UPSTREAM_DEFAULTS, expand_grid, read_definition
from nvmebench.drive.experiment import AioExperiment, search_spec
from nvmebench.drive.gds import gds_grid
from nvmebench.drive.options import Definition
from nvmebench.drive.plan import AioPlan
from nvmebench.drive.planning import make_plan
from nvmebench.drive.sampler import AioSampler
from nvmebench.drive.search import search_settings
from nvmebench.errors import InputError
from nvmebench.observer import SILENT, Observer
from nvmebench.runs.best import Best
from nvmebench.runs.execute import execute_alone
from nvmebench.runs.experiment import Planner
from nvmebench.runs.folder import Run
from nvmebench.runs.journal import Journal
from nvmebench.runs.options import run_options
from nvmebench.runs.plan import CommonFields, require
from nvmebench.runs.publish import RunResult
from nvmebench.runs.resuming import exact_size, refuse_change, unless_default
from nvmebench.search.ranking import rank
from nvmebench.search.samples import IMPORT_STAGE
from nvmebench.search.session import Session
from nvmebench.settings import DEFAULTS, Setting
from nvmebench.units import MIB, format_size, parse_count, parse_duration, parse_size, short_size
from nvmebench.workers.context import Needs, RunContext
from nvmebench.workload import OPS

# ds_nvme_tune's own default grid, since DeepSpeed 0.17.1.
DEFAULT_GRID = Definition((MIB, 8 * MIB), (32, 128), (1, 2, 4, 8), (False, True), (False, True))
_LEADERS = 4
# The write budget for racing and confirming the leaders, in passes.
_OWN_WRITES = 48
_SWITCHES = ("gpu", "gds", "no_read", "no_write")


@dataclass(frozen=True)
class TuneOptions:
    """ds_nvme_tune's flags, and ours."""

    directories: Sequence[StrPath]
    sweep_config: StrPath | None = None
    io_size: int = 400 * MIB
    loops: int = 1
    gpu: bool = False
    gds: bool = False
    no_read: bool = False
    no_write: bool = False
    # The longest that one of its measurements may take.
    timeout_seconds: float = 600
    allow_busy: bool = False
    out: StrPath | None = None
    resume: StrPath | None = None

    @property
    def ops(self) -> list[str]:
        return [op for op in OPS if not getattr(self, f"no_{op}")]

    @property
    def flags(self) -> list[str]:
        switches = (f"--{name}" for name in _SWITCHES if getattr(self, name))
        return ["--io_size", short_size(self.io_size), "--loops", str(self.loops), *switches]


def _validated(options: TuneOptions) -> TuneOptions:
    parsers: dict[str, Callable[[object], Any]] = {"io_size": parse_size, "loops": parse_count}
    parsers |= dict.fromkeys(_SWITCHES, parse_flag)
    options = replace(
        options,
        **{name: argument(f"--{name}", getattr(options, name), parse) for name, parse in parsers.items()},
        directories=argument("DIR", options.directories, parse_paths),
        sweep_config=optional("--sweep_config", options.sweep_config, parse_path),
        timeout_seconds=argument("--timeout", options.timeout_seconds, parse_duration),
    )
    if options.gds and not options.gpu:
        raise InputError("--gds needs --gpu; without it ds_nvme_tune fails and still exits 0.")
    if not options.ops:
        raise InputError("There is nothing to measure. Give at most one of --no_read and --no_write.")
    return options


@dataclass(frozen=True, kw_only=True)
class TunePlan(AioPlan):
    # What ds_nvme_tune measures. Under GDS, `settings` also has what our own comparison needs.
    grid: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.limits.io_bytes and (self.flag("--loops") or "").isdecimal(), "it lacks its size or its loops")

    @property
    def upstream_grid(self) -> list[Setting]:
        settings = map(Setting.from_key, self.grid or self.settings)  # Release 0.1.0 did not store the grid.
        return [setting for setting in settings if setting.use_gds == (self.engine == "gds")]

    @property
    def loops(self) -> int:
        return int(self.flag("--loops") or 1)


class Tune(AioExperiment[TunePlan]):
    kind = "tune"
    plan_type = TunePlan
    ranks_logs = True

    def __init__(self, plan: TunePlan, timeout_seconds: float = TuneOptions.timeout_seconds) -> None:
        super().__init__(plan)
        self._timeout_seconds = timeout_seconds
        self._size_bytes = self.pass_bytes([])

    def describe(self, context: RunContext) -> str:
        plan = self.plan
        count, ops = len(plan.upstream_grid), plan.workload.weights
        # Each of its write processes warms up with one more loop. Reads need their file written once.
        passes = 1 + (count * (plan.loops + 1) + _OWN_WRITES if "write" in ops else 0)
        return (
            f"ds_nvme_tune starts {count * len(ops)} processes for {count} settings. With the confirmation, "
            f"that writes about {format_size(passes * self._size_bytes * plan.ranks)}."
        )

    def import_samples(self, context: RunContext, journal: Journal, observer: Observer) -> None:
        plan = self.plan
        if any(sample.request.stage != IMPORT_STAGE for sample in journal.samples):
            return
        # Compile now, where the time-out does not apply.
        AioSampler(context, self.cost_model(), plan).wait_until_ready()
        context.pool.stop()
        options = TuneOptions((), None, self._size_bytes, plan.loops, plan.device == "cuda", plan.engine == "gds")
        program = DsNvmeTune(context.folders, options.flags, self._timeout_seconds, journal, observer)
        program.measure(plan.upstream_grid, plan.workload.weights, self._size_bytes)

    def search(self, session: Session) -> None:
        ranking = rank(self.candidates(session.imported), session.weights, session.imported)
        leaders = [Setting.from_key(candidate.key) for candidate in ranking.measured()[:_LEADERS]]
        settings = gds_grid(leaders) if self.plan.engine == "gds" else leaders
        search_settings(session, self.cost_model(), replace(search_spec(self.plan, settings), budget_may_grow=True))


class _TunePlanner(Planner[TunePlan, Best]):
    experiment_type = Tune

    def __init__(self, given: TuneOptions) -> None:
        self._given = given = _validated(given)
        options = run_options(
            directories=given.directories,
            ranks=len(given.directories) or None,
            out=given.out,
            resume=given.resume,
            allow_busy=given.allow_busy,
        )
        super().__init__(options)
        grid = read_definition(Path(given.sweep_config)).over(UPSTREAM_DEFAULTS) if given.sweep_config else DEFAULT_GRID
        self._grid = expand_grid(grid)

    def needs(self, resumed: TunePlan | None) -> Needs:
        if resumed:
            return Needs(gpu=resumed.device == "cuda", gds=resumed.engine == "gds", cluster=False)
        return Needs(gpu=self._given.gpu, gds=self._given.gds, cluster=False)

    def make_plan(self, context: RunContext, common: CommonFields, observer: Observer) -> TunePlan:
        given, places = self._given, context.places
        definition = Definition(io_size=given.io_size, write_budget=_OWN_WRITES * given.io_size * len(places))
        grid = [replace(setting, use_gds=given.gds) for setting in self._grid]
        settings = sorted({*grid, *(gds_grid(grid) if given.gds else ())})
        plan = make_plan(common, definition, settings, DEFAULTS, workload_of(given.ops), places)
        if plan.left_out:
            reason, keys = next(iter(plan.left_out.items()))
            raise InputError(f"{keys[0]} would fail in ds_nvme_tune: {reason}. Change --sweep_config or --io_size.")
        named = ["--sweep_config", str(given.sweep_config)] if given.sweep_config else []
        plan = replace(
            plan,
            command=("tune", *plan.directories, *named, *given.flags),
            engine="gds" if given.gds else "aio",
            device="cuda" if given.gpu else "cpu",
        )
        return TunePlan(**vars(plan), grid=tuple(setting.key for setting in grid))

    def check_same(self, run: Run[TunePlan]) -> None:
        folder, plan, given = run.folder, run.plan, self._given
        size_bytes = unless_default(given.io_size, TuneOptions.io_size)
        refuse_change(folder, "io size", plan.limits.io_bytes, size_bytes, exact_size)
        refuse_change(folder, "number of loops", plan.loops, unless_default(given.loops, TuneOptions.loops))
        for name in _SWITCHES:
            refuse_change(folder, f"--{name}", f"--{name}" in plan.command, getattr(given, name) or None)
        if given.sweep_config:
            before, now = (sorted(s.on_libaio.key for s in grid) for grid in (plan.upstream_grid, self._grid))
            refuse_change(folder, "grid", before, now, ", ".join)

    def experiment(self, plan: TunePlan) -> Tune:
        return Tune(plan, self._given.timeout_seconds)


def run_tune(options: TuneOptions, observer: Observer = SILENT) -> RunResult[TunePlan, Best]:
    return execute_alone(_TunePlanner(options), observer)
