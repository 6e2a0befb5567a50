"""The drive's speeds and `aio` values that the search starts from."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nvmebench.aio_setting import Setting
from nvmebench.commands.optimize.plan import DriveSpeeds
from nvmebench.commands.options import SweepOptions
from nvmebench.commands.recommendation import Recommendation
from nvmebench.commands.sweep.command import sweep
from nvmebench.errors import NvmebenchError
from nvmebench.findings import Finding
from nvmebench.observer import SILENT, Observer
from nvmebench.search.budget import Budget
from nvmebench.units import GIB
from nvmebench.workload import Traffic, Workload
from nvmebench.zero.job import Job

_SWEEP, _LEAST_SWEEP = Budget(30, 3 * GIB), Budget(15, GIB)
# Of the user's budgets.
_SWEEP_SHARE = 0.15


def speeds_in(recommended: Recommendation, own: Setting) -> DriveSpeeds:
    best, setting = recommended.best, replace(recommended.setting, use_gds=own.use_gds)
    is_better = setting != own and not (best and best.verdict == "no-gain")
    return DriveSpeeds(
        aio=setting if is_better else None,
        gain=best.gain.ratio if is_better and best and best.gain and best.baseline else 1.0,
        read_bytes_per_second=best.read_bytes_per_second if best else None,
        write_bytes_per_second=best.write_bytes_per_second if best else None,
        workload=best.workload if best else {},
        may_be_a_burst=bool(best and best.may_be_a_burst),
    )


def short_sweep(
    directory: Path, job: Job, traffic: Sequence[Traffic], left: Budget, observer: Observer, *, allow_busy: bool
) -> tuple[DriveSpeeds, int, list[Finding]]:
    """The speeds, the bytes that it wrote at most, and why there are no speeds if there are none.

    `traffic` is what a step of the job moves. If that is nothing yet, the sweep assumes a common job.
    """
    own, workload = job.aio, Workload("job", tuple(traffic), derived=True) if traffic else None
    budget, fix = _SWEEP.at_most(left.scaled(_SWEEP_SHARE)), "Give the result of `nvmebench sweep` as --best."
    if _LEAST_SWEEP.times_in(budget) < 1:
        return (
            DriveSpeeds(),
            0,
            [Finding("note", "aio", "The budgets leave no room for a sweep.", fix, code="no-sweep")],
        )
    observer.progress("Sweeping the drive", 0, None)
    with tempfile.TemporaryDirectory(prefix="nvmebench-") as folder:
        options = SweepOptions(
            directories=[directory],
            ranks=job.ranks,
            time_budget=budget.seconds,
            write_budget=int(budget.written_bytes),
            allow_busy=allow_busy,
            out=Path(folder, "run"),
        )
        try:
            result = sweep(options, SILENT, baseline=own, traffic=workload)
        except NvmebenchError as error:
            seen = f"The short sweep gave no result: {str(error).splitlines()[0]}"
            return DriveSpeeds(), int(budget.written_bytes), [Finding("note", "aio", seen, fix, code="no-sweep")]
    assert result and result.best and result.best.aio
    best = result.best
    recommended = Recommendation(result.best.aio.as_dict(), best)
    if recommended.objection:
        raise NvmebenchError(f"A short sweep of {directory} failed, so the job is not tuned. {recommended.objection}")
    return speeds_in(recommended, own), best.written_bytes, []
