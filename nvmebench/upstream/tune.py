"""`tune`: run the real ds_nvme_tune, then put its leaders to the test."""

import json
import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from nvmebench.errors import InputError, Interrupted, NvmebenchError
from nvmebench.host.toolchain import child_environment
from nvmebench.measure.channel import Child, Closed
from nvmebench.measure.site import Needs, Site, open_site
from nvmebench.observer import SILENT, Observer
from nvmebench.runs.conclusion import conclude
from nvmebench.runs.execution import RunResult, measure, publish
from nvmebench.runs.folder import Run, add_samples, create_run, refuse_used_folder
from nvmebench.runs.plan import Machine, Plan
from nvmebench.search.course import run_course
from nvmebench.settings import DEFAULTS, Setting
from nvmebench.shell import command_line
from nvmebench.sweep.definition import UPSTREAM_DEFAULTS, expand_grid, read_definition
from nvmebench.sweep.options import Definition
from nvmebench.sweep.planning import make_plan
from nvmebench.sweep.run import course_of, gds_grid, sweep_sampler
from nvmebench.units import MIB, format_duration, format_size, short_size
from nvmebench.upstream.importing import workload_of
from nvmebench.upstream.logs import log_files, read_logs
from nvmebench.workload import OPS, Op

LOGS = "ds_nvme_tune_logs"
# ds_nvme_tune's own default grid, since DeepSpeed 0.17.1.
DEFAULT_GRID = Definition((MIB, 8 * MIB), (32, 128), (1, 2, 4, 8), (False, True), (False, True))
_LEADERS = 4
_OWN_WRITES = 48


@dataclass(frozen=True)
class TuneOptions:
    """ds_nvme_tune's flags, and ours."""

    directories: Sequence[Path]
    sweep_config: Path | None = None
    io_size: int = 400 * MIB
    loops: int = 1
    gpu: bool = False
    gds: bool = False
    no_read: bool = False
    no_write: bool = False
    # The longest that one of its measurements may take.
    timeout_seconds: float = 600
    allow_busy: bool = False
    out: Path | None = None

    @property
    def ops(self) -> list[Op]:
        return [op for op in OPS if not getattr(self, f"no_{op}")]

    @property
    def flags(self) -> list[str]:
        switches = (f"--{name}" for name in ("gpu", "gds", "no_read", "no_write") if getattr(self, name))
        return ["--io_size", short_size(self.io_size), "--loops", str(self.loops), *switches]


def _sweep_config(grid: Definition) -> dict[str, object]:
    """Always complete: a key that is left out gets the wrong label in the log's name."""
    return {
        "block_size": [short_size(size) for size in grid.block_size or ()],
        "queue_depth": grid.queue_depth,
        "sequential_requests": [not overlap for overlap in grid.overlap_events or ()],
        "single_submit": grid.single_submit,
        "io_parallel": grid.parallelism,
    }


def _watch(child: Child, logs: Path, expected: int, timeout_seconds: float, observer: Observer) -> None:
    started, deadline = -1, 0.0
    while True:
        with suppress(TimeoutError):
            child.receive(0.5)
            return
        count = len(log_files(logs))
        if count > started:
            started, deadline = count, time.monotonic() + timeout_seconds
        observer.progress("Running ds_nvme_tune", max(0, count - 1), expected)
        if time.monotonic() > deadline:
            raise NvmebenchError(
                f"ds_nvme_tune made no progress for {format_duration(timeout_seconds)} and was stopped. "
                "If the drive is that slow, raise --timeout or lower --io_size."
            )


def _run_program(options: TuneOptions, grid: Definition, site: Site, run: Run, observer: Observer) -> None:
    program = shutil.which("ds_nvme_tune", path=child_environment()["PATH"])
    if not program:
        raise NvmebenchError("ds_nvme_tune was not found. It comes with DeepSpeed: reinstall that in this environment.")
    # It splits paths at spaces and colons, so it only gets to see short links to our scratch folders.
    home, names = site.members[0].folder, [f"drive{member.rank}" for member in site.members]
    for name, member in zip(names, site.members, strict=True):
        (member.folder / "data").mkdir()
        (home / name).symlink_to(member.folder / "data")
    (home / "grid.json").write_text(json.dumps(_sweep_config(grid)))
    arguments = ["--nvme_dir", *names, "--sweep_config", "grid.json", "--log_dir", LOGS, *options.flags]
    expected = len(expand_grid(grid)) * len(options.ops)
    child = Child("nvmebench.upstream.runner", home)
    try:
        child.send({"command": [sys.executable, program, *arguments]})
        with suppress(Closed):
            _watch(child, home / LOGS, expected, options.timeout_seconds, observer)
        # Its exit status says little: 0 after many failures, and 1 after a good run with --no_read or --no_write.
        files = log_files(home / LOGS)
        silent = [text for file in files if "E2E" not in (text := file.read_text(errors="replace"))]
        if len(files) < expected or len(silent) == len(files):
            output = "\n".join(silent[-1].splitlines()[-10:]) if silent else child.last_output()
            raise NvmebenchError(
                f"ds_nvme_tune gave {len(files) - len(silent)} of {expected} speeds. It said:\n{output}"
            )
    finally:
        child.stop()
        with suppress(OSError):
            shutil.copytree(home / LOGS, run.folder / LOGS)
        for member in site.members:
            shutil.rmtree(member.folder / "data")


def _plan(options: TuneOptions, grid: Definition, site: Site) -> Plan:
    settings = expand_grid(grid)
    budget = _OWN_WRITES * options.io_size * len(site.places)
    definition = Definition(io_size=options.io_size, write_budget=budget)
    twins = (
        [*gds_grid(settings), *(replace(setting, use_gds=True) for setting in settings)] if options.gds else settings
    )
    plan = make_plan(definition, sorted(set(twins)), DEFAULTS, workload_of(options.ops), site.places)
    if plan.left_out:
        reason, keys = next(iter(plan.left_out.items()))
        raise InputError(f"{keys[0]} would fail in ds_nvme_tune: {reason}. Change --sweep_config or --io_size.")
    named = ["--sweep_config", str(options.sweep_config)] if options.sweep_config else []
    return replace(
        plan,
        kind="tune",
        command=("tune", *plan.directories, *named, *options.flags),
        engine="gds" if options.gds else "aio",
        device="cuda" if options.gpu else "cpu",
    )


def _with_leaders_only(run: Run) -> Plan:
    leaders = [Setting.from_key(candidate.key) for candidate in conclude(run).standings.measured()[:_LEADERS]]
    leaders = gds_grid(leaders) if run.plan.engine == "gds" else leaders
    return replace(run.plan, settings=tuple(setting.key for setting in leaders))


def run_tune(options: TuneOptions, observer: Observer = SILENT) -> RunResult:
    if options.gds and not options.gpu:
        raise InputError("--gds needs --gpu; without it ds_nvme_tune fails and still exits 0.")
    if not options.ops or options.loops < 1:
        raise InputError(
            "There is nothing to measure. Give at most one of --no_read and --no_write, and a loop or more."
        )
    refuse_used_folder(options.out)
    grid = read_definition(options.sweep_config).over(UPSTREAM_DEFAULTS) if options.sweep_config else DEFAULT_GRID
    count = len(expand_grid(grid))
    needs = Needs(options.gpu, options.gds, allow_busy=options.allow_busy)
    with open_site(options.directories, len(options.directories), needs, observer) as site:
        if site is None or site.team.in_cluster:
            raise InputError("ds_nvme_tune runs on one machine. Run `tune` without torchrun, or use `sweep`.")
        run = create_run(options.out, _plan(options, grid, site), Machine(tuple(site.places)))
        passes = (count * (options.loops + 1) + _OWN_WRITES) * (not options.no_write) + 1
        observer.say(
            f"ds_nvme_tune will start {count * len(options.ops)} processes for {count} settings. With the "
            f"confirmation, that writes about {format_size(passes * options.io_size * len(site.places))}."
        )
        sampler = sweep_sampler(site, run.plan)
        try:
            sampler.start()  # Compile now, where the time-out does not apply.
            site.team.stop()
            _run_program(options, grid, site, run, observer)
        except KeyboardInterrupt:
            again = command_line("nvmebench", "import", run.folder / LOGS)
            raise Interrupted(f"Its logs so far can be ranked with: {again}" * (run.folder / LOGS).exists()) from None
        logs, findings = read_logs(site.members[0].folder / LOGS)
        run = replace(run, plan=replace(run.plan, findings=(*run.plan.findings, *findings)))
        run, _ = add_samples(run, [log.sample() for log in logs])
        course = course_of(_with_leaders_only(run))
        run, failure = measure(
            run, site, sampler, lambda session: run_course(session, course), observer, time.monotonic()
        )
    return publish(run, observer, failure)
