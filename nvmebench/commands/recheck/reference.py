"""Reading what a stored run measured with its chosen setting."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

# Importing an experiment is what makes its kind known.
import nvmebench.commands.sweep.command
import nvmebench.commands.tune.command  # noqa: F401
from nvmebench.commands.recheck.doubts import BUSY_CODES, missing_huge_pages
from nvmebench.commands.recheck.experiment import Recheck
from nvmebench.commands.recheck.judging import MIN_PROCESSES
from nvmebench.commands.recheck.plan import Reference
from nvmebench.commands.recheck.speeds import STAGE, by_drive, drive_speeds, whole_processes
from nvmebench.drive.drive_limit import unprobed_findings
from nvmebench.drive.plan import AioPlan
from nvmebench.errors import InputError
from nvmebench.host.limits import gives_huge_pages
from nvmebench.runs.conclusion import Conclusion
from nvmebench.runs.experiment import open_stored
from nvmebench.runs.folder import find_run, kind_of, resume_advice
from nvmebench.search.samples import Sample, in_stages

_KINDS = ("sweep", "tune", Recheck.kind)
# Runs of release 0.1.0 stored no codes, so its busy drive is known by the key.
_WARNING_CODES = (*BUSY_CODES, "busy-cpus", "counters-disagree", "two-modes", "above-drive-limit", "other-pages")


def _samples_of_chosen(conclusion: Conclusion[Any, Any]) -> Sequence[Sample]:
    """Those that its reported speeds come from."""
    run, confirmation = conclusion.run, conclusion.confirmation
    if run.plan.kind == Recheck.kind:
        processes = whole_processes(in_stages(run.samples, STAGE), list(run.plan.workload.weights))
        if len(processes) < MIN_PROCESSES:
            earlier = run.plan.reference.run
            raise InputError(f"{run.folder} measured too little to be a reference. Give an earlier run: {earlier}.")
        return [sample for own in processes for sample in own]
    if confirmation is None:
        fix = resume_advice(run.folder, run.plan) or "Sweep again."
        raise InputError(f"{run.folder} is unconfirmed, and a search's own samples flatter its leader. {fix}")
    return confirmation.of_side("challenger" if conclusion.best.verdict == "improved" else "baseline")


def read_reference(path: Path) -> tuple[Reference, AioPlan, str]:
    """With the run's plan, and the key of its chosen setting."""
    folder = find_run(path)
    if (kind := kind_of(folder)) not in _KINDS:
        raise InputError(
            f"{folder} is a run of `{kind}`, which has no confirmed speeds of a drive. "
            "Give a run of `sweep`, `tune` or `recheck`."
        )
    experiment, run = open_stored(folder)
    if not run.machine.places:
        raise InputError(f"{folder} is damaged: it does not say where it ran. Restore it, or sweep again.")
    conclusion, plan, ops = experiment.conclude(run), run.plan, list(run.plan.workload.weights)
    samples = _samples_of_chosen(conclusion)
    first, obstacle = samples[0].request, run.machine.places[0].huge_pages_obstacle
    repeats = {sample.request.op: sample.request.repeats for sample in samples}
    is_recheck = kind == Recheck.kind
    places = run.machine.places
    lacked_pages = is_recheck and any(missing_huge_pages(plan, samples, place) for place in places)
    if is_recheck and plan.reference.stream:  # Its own have room added, which must not add up over a series.
        repeats = plan.reference.repeats
    is_unprobed = any(finding.severity == "warning" for finding in unprobed_findings(run.samples, ops))
    warned = (f for f in conclusion.best.findings if f.code in _WARNING_CODES or f.key == "busy")
    reference = Reference(
        run=str(folder.absolute()),
        created=plan.created,
        drives=tuple(drive_speeds(samples, run.machine.places, ops)),
        size_bytes=first.size_bytes,
        repeats=repeats,
        stream=first.stream,
        on_huge_pages=first.huge_pages or (not is_recheck and gives_huge_pages(obstacle)),
        got_huge_pages=first.huge_pages and not lacked_pages,
        is_of_slowest=bool(first.stream) and not is_recheck and len(by_drive(places)) > 1,
        resolution=median(sample.resolution for sample in samples),
        looked_for_limit=bool(first.stream) or not is_unprobed,
        warnings=tuple(warned),
    )
    return reference, plan, first.key
