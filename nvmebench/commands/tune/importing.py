"""`import`: turn existing ds_nvme_tune logs into a run, without a drive and without torch."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from nvmebench.arguments import StrPath, argument, parse_path
from nvmebench.commands.tune.logs import Log, read_logs
from nvmebench.drive.experiment import AioExperiment
from nvmebench.drive.plan import AioPlan
from nvmebench.drive.transfers.plan import Limits
from nvmebench.findings import Finding
from nvmebench.observer import SILENT, Observer
from nvmebench.runs.best import Best
from nvmebench.runs.execute import execute_alone
from nvmebench.runs.experiment import Planner
from nvmebench.runs.journal import Journal
from nvmebench.runs.options import run_options
from nvmebench.runs.plan import CommonFields
from nvmebench.runs.publish import RunResult
from nvmebench.settings import DEFAULTS
from nvmebench.workers.context import Needs, RunContext
from nvmebench.workload import Workload, generic_workload


def workload_of(ops: Collection[str]) -> Workload:
    return generic_workload("stream" if len(ops) > 1 else next(iter(ops)))


class Import(AioExperiment[AioPlan]):
    kind = "import"
    ranks_logs = True

    def __init__(self, plan: AioPlan, logs: Sequence[Log] = ()) -> None:
        super().__init__(plan)
        self._logs = logs

    def import_samples(self, context: RunContext, journal: Journal, observer: Observer) -> None:
        for log in self._logs:
            journal.append(log.sample())

    def sampler(self, context: RunContext, observer: Observer) -> None:
        return None


class _ImportPlanner(Planner[AioPlan, Best]):
    experiment_type = Import

    def __init__(self, log_dir: StrPath, out: StrPath | None) -> None:
        super().__init__(run_options(out=out))
        self._folder = argument("LOG_DIR", log_dir, parse_path)
        self._logs, self._findings = read_logs(self._folder)

    def needs(self, resumed: AioPlan | None) -> Needs:
        return Needs(directories=False)

    def make_plan(self, context: RunContext, common: CommonFields, observer: Observer) -> AioPlan:
        logs, findings = self._logs, list(self._findings)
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
        plan = AioPlan(
            **common,
            command=("import", str(self._folder.absolute())),
            workload=workload_of(ops),
            baseline=DEFAULTS.key,
            settings=tuple(sorted({log.setting.key for log in logs})),
            limits=Limits(conditions.size_bytes, conditions.directories, conditions.size_bytes),
            strategy="grid",
            device="cuda" if conditions.on_gpu else "cpu",
            findings=tuple(findings),
            resumable=False,
        )
        return replace(plan, ranks=conditions.directories)

    def experiment(self, plan: AioPlan) -> Import:
        return Import(plan, self._logs)


def import_logs(
    log_dir: StrPath, *, out: StrPath | None = None, observer: Observer = SILENT
) -> RunResult[AioPlan, Best]:
    return execute_alone(_ImportPlanner(log_dir, out), observer)
