"""`import`: turn existing ds_nvme_tune logs into a run, without a drive and without torch."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from nvmebench.findings import Finding
from nvmebench.observer import SILENT, Observer
from nvmebench.runs.execution import RunResult, publish
from nvmebench.runs.folder import add_samples, create_run
from nvmebench.runs.plan import Machine, Plan, now
from nvmebench.search.sizing import Limits
from nvmebench.settings import DEFAULTS
from nvmebench.upstream.logs import read_logs
from nvmebench.workload import Op, Workload, generic_workload


def workload_of(ops: Collection[Op]) -> Workload:
    return generic_workload("stream" if len(ops) > 1 else next(iter(ops)))


def import_logs(log_dir: Path, *, out: Path | None = None, observer: Observer = SILENT) -> RunResult:
    logs, findings = read_logs(log_dir)
    conditions = logs[0].conditions
    measured = {op: {log.setting for log in logs if log.op == op} for op in {log.op for log in logs}}
    ops = set(measured)
    if not set.intersection(*measured.values()):
        ops = {max(sorted(ops), key=lambda op: len(measured[op]))}
        findings.append(Finding("warning", "mixed logs", f"No setting has both logs, so only {min(ops)}s are ranked."))
    if conditions.gds:
        seen = "These logs are from gds_handle but cannot show that it ran in direct mode, so use_gds stays false."
        findings.append(Finding("warning", "GDS", seen, "`sweep --engine gds` settles it."))
    plan = Plan(
        "import",
        now(),
        ("import", str(log_dir.absolute())),
        (),
        conditions.directories,
        workload_of(ops),
        DEFAULTS.key,
        tuple(sorted({log.setting.key for log in logs})),
        Limits(conditions.size_bytes, conditions.directories, conditions.size_bytes),
        strategy="grid",
        findings=tuple(findings),
    )
    run = create_run(out, replace(plan, device="cuda" if conditions.on_gpu else "cpu"), Machine())
    run, failure = add_samples(run, [log.sample() for log in logs])
    return publish(run, observer, failure)
