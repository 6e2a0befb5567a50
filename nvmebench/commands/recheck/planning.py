"""From a stored run and the directories at hand to a recheck."""

import socket
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nvmebench.arguments import StrPath, argument, parse_path
from nvmebench.commands.recheck.experiment import Recheck
from nvmebench.commands.recheck.plan import RecheckPlan, RecheckResult
from nvmebench.commands.recheck.reference import read_reference
from nvmebench.commands.recheck.speeds import by_drive
from nvmebench.drive.planning import require_room
from nvmebench.drive.transfers.plan import Limits
from nvmebench.errors import InputError
from nvmebench.host.drives import describe_drive
from nvmebench.host.launchers import is_launched
from nvmebench.host.ranks import RankInfo
from nvmebench.observer import SILENT, Observer
from nvmebench.runs.execute import execute
from nvmebench.runs.experiment import Planner
from nvmebench.runs.options import RunOptions, run_options
from nvmebench.runs.plan import CommonFields
from nvmebench.runs.publish import RunResult
from nvmebench.settings import Setting
from nvmebench.units import counted, parse_percent
from nvmebench.workers.context import Needs, RunContext


class _RecheckPlanner(Planner[RecheckPlan, RecheckResult]):
    experiment_type = Recheck

    def __init__(self, run: Path, options: RunOptions, tolerance: float) -> None:
        self._reference, self._before, self._key = read_reference(run)
        self._tolerance = tolerance
        drives = self._reference.drives
        hosts = [drive.place.host for drive in drives]
        host = socket.gethostname() if socket.gethostname() in hosts else hosts[0]
        own = [drive for drive in drives if drive.place.host == host]
        directories = options.directories or tuple(Path(drive.place.path) for drive in own)
        count = len({describe_drive(directory).hardware for directory in directories})
        ranks = sum(drive.ranks for drive in own) if count == len(own) else count * own[0].ranks
        if ranks < len(directories):
            raise InputError(
                "Some of these directories are on one drive, and would slow each other. Give one for each."
            )
        super().__init__(replace(options, directories=directories, ranks=None if is_launched(srun=True) else ranks))

    def needs(self, resumed: RecheckPlan | None) -> Needs:
        return Needs(
            gpu=self._before.device == "cuda",
            gds=Setting.from_key(self._key).use_gds,
            srun=True,
            huge_pages=self._reference.on_huge_pages,
            refuses_busy=False,
        )

    def _require_same_load(self, places: Sequence[RankInfo], launcher: str) -> None:
        for sharing in by_drive(places):
            if not self._reference.counterpart(sharing[0], len(sharing)):
                wanted = counted(self._reference.drives[0].ranks, "rank")
                fix = f"Have {launcher} start {wanted} for each drive" if launcher else "Give as many drives as it had"
                raise InputError(
                    f"The reference had {wanted} on a drive, and {sharing[0].host}:{sharing[0].path} would have "
                    f"{len(sharing)}, so their speeds would not compare. {fix}."
                )

    def make_plan(self, context: RunContext, common: CommonFields, observer: Observer) -> RecheckPlan:
        places, before, size_bytes = context.places, self._before, self._reference.size_bytes
        self._require_same_load(places, context.launcher)
        stopping = ("second-run",) if self.options.allow_busy else ("second-run", "busy")
        busy = [f"{p.host}: {found.seen}" for p in places for found in p.findings if found.code in stopping]
        if not busy:
            require_room(before.workload, places, size_bytes)
        words = ("recheck", self._reference.run, *common["directories"], "--tolerance", f"{self._tolerance:g}")
        return RecheckPlan(
            **common,
            command=words,
            baseline=self._key,
            settings=(self._key,),
            workload=before.workload,
            limits=Limits(size_bytes, len(by_drive(places)), size_bytes),
            device=before.device,
            job_paths=before.job_paths,
            engine="gds" if Setting.from_key(self._key).use_gds else "aio",
            resumable=False,
            reference=self._reference,
            tolerance_percent=self._tolerance,
            skipped_because=f"Nothing was measured. {' '.join(dict.fromkeys(busy))}" if busy else "",
        )


def recheck_run(
    run: StrPath,
    directories: Sequence[StrPath] = (),
    *,
    tolerance: float | str = 15,
    out: StrPath | None = None,
    allow_busy: bool = False,
    observer: Observer = SILENT,
) -> RunResult[RecheckPlan, RecheckResult] | None:
    """Measure a stored run's chosen setting again. `tolerance` is in percent; `directories` default to the run's.

    Under torchrun or srun, ranks other than 0 take part and return None.
    """
    options = run_options(directories=directories, out=out, allow_busy=allow_busy)
    percent = argument("--tolerance", tolerance, parse_percent)
    return execute(_RecheckPlanner(argument("RUN", run, parse_path), options, percent), observer)
