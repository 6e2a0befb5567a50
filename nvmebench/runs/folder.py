"""The run folder: creating it, opening it, and copying best.json to the working directory."""

import contextlib
import itertools
import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_type_hints

from nvmebench import stored
from nvmebench.errors import InputError
from nvmebench.files import nearest_existing
from nvmebench.findings import Finding
from nvmebench.host.ranks import RankInfo
from nvmebench.runs.best import Result
from nvmebench.runs.journal import PENDING, read_journal
from nvmebench.runs.migrations import upgrade_plan
from nvmebench.runs.plan import P, Plan
from nvmebench.runs.run import Kind, Run

PLAN, MACHINE, SAMPLES, BEST, REPORT = "plan.json", "machine.json", "samples.jsonl", "best.json", "report.html"
DEFAULT_PARENT = Path("nvmebench-runs")


@dataclass(frozen=True)
class _MachineFile:
    places: tuple[RankInfo, ...] = ()


def save_places(folder: Path, places: Sequence[RankInfo]) -> None:
    stored.save(_MachineFile(tuple(places)), folder / MACHINE)


def read_plan(folder: Path, plan_type: type[P]) -> P:
    return stored.load(plan_type, folder / PLAN, partial(upgrade_plan, model=get_type_hints(plan_type)["options"]))


def kind_of(folder: Path) -> str:
    return read_plan(folder, Plan).kind


def open_run(kind: Kind[P, Any], folder: Path) -> Run[P]:
    plan, machine = read_plan(folder, kind.plan_type), stored.load(_MachineFile, folder / MACHINE)
    samples = read_journal(folder / SAMPLES)
    for number, sample in enumerate(samples, 1):
        if not kind.could_have_taken(plan, sample):
            where = f"{folder / SAMPLES}, line {number},"
            raise InputError(f"{where} is damaged: it is no sample of this run. Restore it, or measure again.")
    return Run(kind, folder, plan, machine.places, samples)


def refuse_used_folder(out: Path | None) -> None:
    with contextlib.suppress(PermissionError):  # Creating it reports this.
        if out is None or not out.exists() or (out.is_dir() and not any(out.iterdir())):
            return
        message = f"{out} already exists and is not an empty folder. Give --out a new name."
        with contextlib.suppress(InputError):
            if not (out / REPORT).exists():
                advice = read_plan(out, Plan).resume_advice(out)
                message = f"{message}\nThe run in it is unfinished. {advice}".strip()
        raise InputError(message)


def _new_default_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        folder = DEFAULT_PARENT / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        DEFAULT_PARENT.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def create_run(
    kind: Kind[P, Any], out: Path | None, plan: P, places: Sequence[RankInfo], *, anywhere: bool = False
) -> Run[P]:
    """With `anywhere`, a temporary folder will do if the default one cannot be made."""
    refuse_used_folder(out)
    try:
        folder = out or _new_default_folder()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / SAMPLES).touch()
        save_places(folder, places)
        stored.save(plan, folder / PLAN)
    except OSError as error:
        if anywhere and out is None:
            return create_run(kind, Path(tempfile.mkdtemp(prefix="nvmebench-run-")), plan, places)
        raise InputError(
            f"Cannot write the run folder {out or DEFAULT_PARENT}: {error.strerror}. Give --out a writable place."
        ) from error
    return Run(kind, folder, plan, places, [])


def discard_run(folder: Path) -> None:
    """Undo `create_run` for a run that measured nothing, so that the same command can be given again."""
    with contextlib.suppress(OSError):
        for name in (PLAN, MACHINE, SAMPLES, PENDING):
            (folder / name).unlink(missing_ok=True)
        if is_default_folder(folder):
            folder.rmdir()


def find_run(path: Path) -> Path:
    """The run folder, from itself, its best.json, or the copy of that in the working directory."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a run folder or its best.json.")
    folder = path if path.is_dir() else path.parent
    if not path.is_dir() and not (folder / PLAN).exists():
        stored.load(Result, path)
        originals = sorted((folder / DEFAULT_PARENT).glob(f"*/{BEST}"), reverse=True)
        folder = next((one.parent for one in originals if one.read_bytes() == path.read_bytes()), folder)
    if not (folder / PLAN).exists():
        raise InputError(f"{path} is not part of a run folder: {PLAN} is missing. Give the folder that the run wrote.")
    return folder


def is_default_folder(folder: Path) -> bool:
    return folder.absolute().parent == DEFAULT_PARENT.absolute()


def copy_best(best: Result) -> Finding | None:
    """Put best.json into the working directory, unless one is there that nvmebench did not write."""
    path = Path(BEST)
    if path.is_symlink() or path.exists():
        try:
            document = stored.parse_json(path.read_text(), BEST)
        except (InputError, OSError, ValueError):
            document = None
        if path.is_symlink() or not isinstance(document, dict) or not {"schema", "aio", "verdict"} <= set(document):
            return Finding(
                "warning", BEST, "./best.json is not nvmebench's, so it was left alone.", code="foreign-best-json"
            )
    stored.save(best, path)
    return None


def refuse_unwritable(out: Path | None) -> None:
    """For a command that makes its folder only after it has launched the job."""
    nearest = nearest_existing(out) if out else None
    if nearest and not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise InputError(
            f"Cannot write the run folder {out}, since {nearest} is no writable folder. Give another --out."
        )
