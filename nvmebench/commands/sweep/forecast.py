"""What a sweep says before it measures: what it is expected to take, and what would stop the job that it tunes."""

from dataclasses import dataclass
from pathlib import Path

from nvmebench.aio_setting import Setting
from nvmebench.config.editor import DictEditor, Editor
from nvmebench.config.launchers.found import LauncherOptions
from nvmebench.config.launchers.locate import open_config
from nvmebench.drive.candidates import candidates_of
from nvmebench.drive.gds import COMPARISONS, PROCESS_PAIRS
from nvmebench.drive.job_scale import JOB_TRIALS, common_written_bytes
from nvmebench.drive.plan import FAST_BYTES_PER_SECOND, MAX_WRITE_BUDGET, AioPlan, JobScale
from nvmebench.drive.sizing import SMALL_PASS_BYTES, round_transfer_size
from nvmebench.drive.workers.context import RunContext
from nvmebench.findings import Finding, errors_in
from nvmebench.search.budget import FRESH_PROCESS_SECONDS
from nvmebench.search.confirm import RESERVED_PAIRS
from nvmebench.search.grid import ROUNDS
from nvmebench.search.race import screening_samples, trials_for
from nvmebench.units import GIB, counted, format_duration, format_size
from nvmebench.workload import OPS
from nvmebench.zero.checks import job_findings
from nvmebench.zero.estimate import Machine
from nvmebench.zero.job import Job

# Nothing has been measured yet, so the drive is taken to be this fast, and calibration to choose this size.
_TYPICAL_BYTES_PER_SECOND, _TYPICAL_PASS_BYTES = 2 * GIB, SMALL_PASS_BYTES
_START_AND_REPORT_SECONDS, _HUGE_PAGES_SECONDS = 7, 2
# The files are written for calibration, and again for the search.
_CALIBRATION_TRIALS, _FILE_WRITES = 2, 2


@dataclass(frozen=True)
class Forecast:
    distinct_settings: int
    seconds: float
    written_bytes: int
    write_budget_bytes: int


def forecast(plan: AioPlan) -> Forecast:
    workload, limits = plan.workload, plan.limits
    size = limits.io_bytes or min(_TYPICAL_PASS_BYTES, round_transfer_size(limits.largest_bytes))
    budget = limits.write_budget(plan.ranks, size_bytes=size)
    on_libaio = [setting for setting in map(Setting.from_key, plan.settings) if not setting.use_gds]
    on_gds = len(plan.settings) - len(on_libaio)
    baseline = Setting.from_key(plan.baseline).on_libaio
    distinct = len(candidates_of(on_libaio, baseline, workload.largest_tensor_bytes(size)))
    trials, screened = (ROUNDS * distinct, 0)
    if plan.strategy == "race":
        trials, screened = trials_for(distinct), screening_samples(distinct)
    trials += 2 * RESERVED_PAIRS + _CALIBRATION_TRIALS
    # A pass that is too short to time is repeated.
    each_bytes = max(size, _TYPICAL_PASS_BYTES // plan.ranks)
    written = (
        trials * workload.pass_bytes("write", each_bytes) + _FILE_WRITES * workload.footprint_bytes(size)
    ) * plan.ranks
    read = (trials + screened) * workload.pass_bytes("read", each_bytes) * plan.ranks
    if job := limits.job:
        deciding = {op: JOB_TRIALS * workload.pass_bytes(op, limits.io_bytes or job.pass_bytes) for op in OPS}
        written += deciding["write"] * plan.ranks
        read += max(0, deciding["read"] - deciding["write"]) * plan.ranks
        written += job.working_set_bytes * plan.ranks
        if "write" in workload.weights:
            stream = max(job.stream_bytes * plan.ranks, common_written_bytes(workload) * limits.drives - written)
            written += stream
            read += int(stream * max(0, workload.weights.get("read", 0) / workload.weights["write"] - 1))
        else:
            read += job.stream_bytes * plan.ranks
    written = budget if plan.sustain and "write" in workload.weights else min(budget, written)
    read += written  # Every write is read back.
    seconds = _START_AND_REPORT_SECONDS + (read + written) / (_TYPICAL_BYTES_PER_SECOND * limits.drives)
    if plan.huge_pages:
        seconds += _HUGE_PAGES_SECONDS
    if on_gds:
        seconds += FRESH_PROCESS_SECONDS * (on_gds + COMPARISONS * 2 * PROCESS_PAIRS)
    return Forecast(distinct + on_gds, min(seconds, plan.time_budget_seconds or seconds), written, budget)


def _describe_job(plan: AioPlan, job: JobScale) -> str:
    files, stream = (format_size(size * plan.ranks) for size in (job.working_set_bytes, job.stream_bytes))
    verb = f"{plan.workload.streamed_op}s"
    if job.is_known:
        return f"swaps to {files} of files, and {verb} {stream} in two steps"
    if plan.workload.derived:
        return f"its model is not known, so the lasting speed is measured on {files} of files; --model gives its own"
    tensor = format_size(plan.workload.largest_tensor_bytes(plan.limits.io_bytes or job.pass_bytes))
    return f"assumed to swap {files} in tensors of {tensor}; --config and --model describe your own"


def describe_plan(plan: AioPlan, context: RunContext) -> str:
    expected = forecast(plan)
    drives = dict.fromkeys(f"{place.path}: {place.drive}" for place in context.places)
    writes = f"about {format_size(expected.written_bytes)}; limit {format_size(expected.write_budget_bytes)}"
    if not plan.limits.write_budget_bytes:
        fast, most = format_size(FAST_BYTES_PER_SECOND), format_size(MAX_WRITE_BUDGET)
        writes += f", more if the drive passes {fast}/s, has burst credit or slows down ({most} a drive at most)"
    count = len({plan.baseline, *plan.settings})
    lines = [
        *(("Drive", drive) for drive in drives),
        ("Ranks", f"{plan.ranks} ({context.ranks_note})"),
        ("Workload", f"{plan.workload.describe()}, through {plan.engine} on {plan.device} tensors"),
        *([("Job", _describe_job(plan, plan.limits.job))] if plan.limits.job else ()),
        ("Baseline", str(Setting.from_key(plan.baseline))),
        ("Settings", f"{count} with the baseline, about {expected.distinct_settings} of them distinct"),
        ("Strategy", plan.strategy),
        *(("Left out", f"{len(keys)}, such as {keys[0]}: {reason}") for reason, keys in plan.left_out.items()),
        ("Time", f"about {format_duration(expected.seconds)} on a {format_size(_TYPICAL_BYTES_PER_SECOND)}/s drive"),
        ("Writes", writes),
    ]
    return "\n".join(f"{name:<9} {text}" for name, text in lines)


def _editor(path: Path, job: Job) -> DictEditor:
    """Some rules go by how a value is spelled. A pipe cannot be read again for that."""
    content = open_config(path).content if path.is_file() else None
    if content is None or isinstance(content, LauncherOptions):
        return DictEditor(job.config)
    return Editor(content.document, content.prefix)


def crash_warnings(path: Path, job: Job) -> list[Finding]:
    """Only warnings: the drive can be measured all the same, and the job may have other ranks than the sweep."""
    found = [*job.launcher.findings, *job_findings(job, Machine.here(), text=_editor(path, job))]
    lead = f"With {path.name} as it is, a job of {counted(job.world_size, 'rank')} is expected to fail."
    more = "`nvmebench check` shows all that it finds."
    return [
        Finding("warning", error.key, f"{lead} {error.seen}", f"{error.fix} {more}".strip(), code=error.code)
        for error in errors_in(found)
    ]
