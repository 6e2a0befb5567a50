"""A run's samples as pandas frames: the figures, the CSV files and notebooks all start here."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd

from nvmebench.runs.run import Run
from nvmebench.search.samples import IMPORT_STAGE

# Gives a candidate's own columns, from its key.
ColumnsOf = Callable[[str], Mapping[str, object]]
_MEASURED = ("moved_bytes", "seconds", "cpu_seconds", "blocked_seconds", "bytes_per_second")
_RANK_COLUMNS = ("sample", "stage", "setting", "op", "rank", "host", "path", "seconds", "cpu_seconds")


def no_columns(key: str) -> Mapping[str, object]:
    return {}


def samples_frame(
    run: Run[Any],
    columns_of: ColumnsOf = no_columns,
    *,
    candidate_columns: Sequence[str] = (),
    note_columns: Sequence[str] = (),
) -> pd.DataFrame:
    """The named columns exist even where no sample has a value for them. A candidate's other columns come last."""
    rows, clock = [], 0.0
    own_columns: dict[str, object] = {}
    for number, sample in enumerate(run.samples):
        clock += sample.spent_seconds
        request = sample.request
        values = columns_of(request.key)
        own_columns |= values
        row = {
            **vars(sample.notes),
            **vars(request),
            **values,
            "sample": number,
            "at_seconds": clock,
            "setting": request.key,
        }
        if not sample.error:
            row |= vars(sample)
            row["bytes_per_second"] = sample.bytes_per_second or None
        if request.stage == IMPORT_STAGE:
            row["cpu_seconds"] = None  # Another program took the sample, and did not record that.
        rows.append({**row, "error": sample.error, "wrong_data": sample.wrong_data})
    columns = [
        *("sample", "at_seconds", "stage", "round", "side", "setting", *candidate_columns),
        *("op", "size_bytes", "repeats", "huge_pages", *_MEASURED, *note_columns),
        *("error", "wrong_data", "steps", *own_columns),
    ]
    frame = pd.DataFrame(rows, columns=list(dict.fromkeys(columns)))
    return frame.astype(dict.fromkeys(["at_seconds", "steps", *_MEASURED], float))


def ranks_frame(run: Run[Any]) -> pd.DataFrame:
    rows = []
    for number, sample in enumerate(run.samples):
        request = sample.request
        for rank, place in zip(sample.ranks, run.places, strict=False):
            where = (number, request.stage, request.key, request.op, place.rank, place.host, place.path)
            rows.append((*where, rank.seconds, rank.cpu_seconds, sample.moved_bytes / len(sample.ranks) / rank.seconds))
    return pd.DataFrame(rows, columns=[*_RANK_COLUMNS, "bytes_per_second"])
