"""The kinds of run, and opening a stored run of any of them."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from nvmebench.aio_setting import Setting
from nvmebench.arguments import StrPath, argument, parse_flag, parse_path
from nvmebench.commands.checkpoint.command import CHECKPOINT
from nvmebench.commands.optimize.command import OPTIMIZE
from nvmebench.commands.profile.command import PROFILE
from nvmebench.commands.recheck.command import RECHECK
from nvmebench.commands.sweep.command import SWEEP
from nvmebench.commands.tune.command import IMPORT, TUNE
from nvmebench.commands.verify.comparison import VERIFY, VERIFY_COMMAND
from nvmebench.commands.verify.proof import PROOF
from nvmebench.drive.plan import AioPlan
from nvmebench.errors import InputError
from nvmebench.knobs import KNOBS
from nvmebench.runs.folder import find_run, kind_of, open_run
from nvmebench.runs.run import Kind, Run

if TYPE_CHECKING:
    import pandas as pd

KINDS: dict[str, Kind[Any, Any]] = {
    kind.name: kind
    for kind in (SWEEP, TUNE, IMPORT, RECHECK, CHECKPOINT, PROFILE, OPTIMIZE, VERIFY, VERIFY_COMMAND, PROOF)
}


def open_stored(path: Path) -> Run[Any]:
    folder = find_run(path)
    if (name := kind_of(folder)) not in KINDS:
        raise InputError(f"{folder} is a run of `{name}`, which this nvmebench does not know. Upgrade nvmebench.")
    return open_run(KINDS[name], folder)


def exported_samples(run: Run[Any]) -> "pd.DataFrame":
    """Every kind of run has the columns of a sweep, so that the tables of different runs can be joined."""
    from nvmebench.runs.frames import samples_frame  # pandas is slow to import.

    def columns_of(key: str) -> dict[str, object]:
        return Setting.from_key(key).as_dict() if isinstance(run.plan, AioPlan) else {}

    return samples_frame(run, columns_of, candidate_columns=[knob.name for knob in KNOBS], note_columns=["gds_mode"])


def load_run(path: StrPath, *, per_rank: bool = False) -> "pd.DataFrame":
    """Every sample of a run, one to a row; with `per_rank`, one row for each rank of each sample.

    `path` is the run folder or its best.json. Speeds are in bytes per second.
    """
    from nvmebench.runs.frames import ranks_frame  # pandas is slow to import.

    run = open_stored(argument("RUN", path, parse_path))
    return ranks_frame(run) if argument("per_rank", per_rank, parse_flag) else exported_samples(run)
