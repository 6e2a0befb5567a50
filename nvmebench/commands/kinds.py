"""Opening a stored run of any kind."""

from typing import TYPE_CHECKING, Any

import nvmebench.commands.checkpoint.experiment
import nvmebench.commands.optimize.experiment
import nvmebench.commands.profile.experiment
import nvmebench.commands.recheck.experiment
import nvmebench.commands.sweep.command
import nvmebench.commands.tune.command

# Importing an experiment is what makes its kind known.
import nvmebench.commands.tune.importing
import nvmebench.commands.verify.experiment
import nvmebench.commands.verify.proof.experiment
import nvmebench.commands.verify.with_command  # noqa: F401
from nvmebench.arguments import StrPath, argument, parse_flag, parse_path
from nvmebench.knobs import KNOBS
from nvmebench.runs.conclusion import Conclusion
from nvmebench.runs.experiment import open_stored
from nvmebench.runs.folder import Run

if TYPE_CHECKING:
    import pandas as pd

    from nvmebench.runs.frames import ColumnsOf


def conclude_stored(path: StrPath) -> Conclusion[Any, Any]:
    experiment, run = open_stored(argument("RUN", path, parse_path))
    return experiment.conclude(run)


def exported_samples(run: Run[Any], columns_of: "ColumnsOf") -> "pd.DataFrame":
    """Every kind of run has the columns of a sweep, so that the tables of different runs can be joined."""
    from nvmebench.runs.frames import samples_frame  # pandas is slow to import.

    return samples_frame(run, columns_of, candidate_columns=[knob.name for knob in KNOBS], note_columns=["gds_mode"])


def load_run(path: StrPath, *, per_rank: bool = False) -> "pd.DataFrame":
    """Every sample of a run, one to a row; with `per_rank`, one row for each rank of each sample.

    `path` is the run folder or its best.json. Speeds are in bytes per second.
    """
    from nvmebench.runs.frames import ranks_frame  # pandas is slow to import.

    experiment, run = open_stored(argument("RUN", path, parse_path))
    if argument("per_rank", per_rank, parse_flag):
        return ranks_frame(run)
    return exported_samples(run, experiment.values_of)
