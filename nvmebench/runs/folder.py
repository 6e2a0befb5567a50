"""The run folder: creating it, opening it, and copying best.json to the working directory."""

import contextlib
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nvmebench.errors import InputError
from nvmebench.findings import Finding
from nvmebench.runs import stored
from nvmebench.runs.best import Best
from nvmebench.runs.journal import Journal, read_journal
from nvmebench.runs.plan import Machine, Plan
from nvmebench.search.protocol import Sample

PLAN, MACHINE, SAMPLES, BEST, REPORT = "plan.json", "machine.json", "samples.jsonl", "best.json", "report.html"
DEFAULT_PARENT = Path("nvmebench-runs")


@dataclass(frozen=True)
class Run:
    """All that is not derived."""

    folder: Path
    plan: Plan
    machine: Machine
    samples: Sequence[Sample]


def refuse_used_folder(out: Path | None) -> None:
    with contextlib.suppress(PermissionError):  # Creating it reports this.
        if out is not None and out.exists() and (not out.is_dir() or any(out.iterdir())):
            resume = ". A sweep in it that was stopped continues with --resume" * (out / PLAN).exists()
            raise InputError(f"{out} already exists and is not an empty folder. Give --out a new name{resume}.")


def _new_default_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        folder = DEFAULT_PARENT / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        DEFAULT_PARENT.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def create_run(out: Path | None, plan: Plan, machine: Machine) -> Run:
    refuse_used_folder(out)
    try:
        folder = out or _new_default_folder()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / SAMPLES).touch()
        stored.save(machine, folder / MACHINE)
        stored.save(plan, folder / PLAN)
    except OSError as error:
        raise InputError(
            f"Cannot write the run folder {out or DEFAULT_PARENT}: {error.strerror}. Give --out a writable place."
        ) from error
    return Run(folder, plan, machine, [])


def discard_run(run: Run) -> None:
    """Undo `create_run` for a run that measured nothing, so that the same command can be given again."""
    with contextlib.suppress(OSError):
        for name in (PLAN, MACHINE, SAMPLES):
            (run.folder / name).unlink()
        if is_default_folder(run.folder):
            run.folder.rmdir()


def add_samples(run: Run, samples: Sequence[Sample]) -> tuple[Run, OSError | None]:
    """Also returns any failure to store them."""
    journal = Journal(run.folder / SAMPLES, run.samples)
    for sample in samples:
        journal.append(sample)
    return replace(run, samples=journal.samples), journal.failure


def _folder_of(path: Path) -> Path:
    if path.is_dir():
        return path
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a run folder or its best.json.")
    if (path.parent / PLAN).exists():
        return path.parent
    # The copy in the working directory: find the run that it came from.
    stored.load(Best, path)
    twins = sorted((path.parent / DEFAULT_PARENT).glob(f"*/{BEST}"), reverse=True)
    return next((twin.parent for twin in twins if twin.read_bytes() == path.read_bytes()), path.parent)


def _plausible(plan: Plan) -> bool:
    traffic = plan.workload.traffic
    counts = [plan.ranks, plan.workload.align_bytes, plan.limits.largest_bytes, plan.limits.drives, len(traffic)]
    for part in traffic:
        counts += [part.read_bytes + 1, part.write_bytes + 1, part.read_bytes + part.write_bytes, part.per_wait]
    return min(counts) > 0


def open_run(path: Path) -> Run:
    """From the folder, its best.json, or the copy of that in the working directory."""
    folder = _folder_of(path)
    if not (folder / PLAN).exists():
        raise InputError(f"{path} is not part of a run folder: {PLAN} is missing. Give the folder that the run wrote.")
    plan, machine = stored.load(Plan, folder / PLAN), stored.load(Machine, folder / MACHINE)
    if not _plausible(plan):
        raise InputError(f"{folder / PLAN} is damaged: it has an impossible size. Restore it, or measure again.")
    return Run(folder, plan, machine, read_journal(folder / SAMPLES))


def is_default_folder(folder: Path) -> bool:
    return folder.absolute().parent == DEFAULT_PARENT.absolute()


def copy_best(best: Best) -> Finding | None:
    """Put best.json into the working directory, unless one is there that nvmebench did not write."""
    path = Path(BEST)
    if path.is_symlink() or path.exists():
        try:
            document = stored.parse_json(path.read_text(), BEST)
        except (InputError, OSError, ValueError):
            document = None
        if path.is_symlink() or not isinstance(document, dict) or not {"schema", "aio", "verdict"} <= set(document):
            return Finding("warning", BEST, "./best.json is not nvmebench's, so it was left alone.")
    stored.save(best, path)
    return None
