"""A run's samples as pandas frames: the figures, the CSV files and notebooks all start here."""

from dataclasses import fields
from pathlib import Path

import pandas as pd

from nvmebench.runs.conclusion import Conclusion
from nvmebench.runs.folder import Run, open_run
from nvmebench.search.protocol import SEARCH_STAGES
from nvmebench.settings import Setting

AIO_COLUMNS = [field.name for field in fields(Setting)]
_SAMPLE_COLUMNS = [
    *("sample", "at_seconds", "stage", "round", "side", "setting", *AIO_COLUMNS, "op", "size_bytes", "repeats"),
    *(
        "huge_pages",
        "moved_bytes",
        "seconds",
        "cpu_seconds",
        "blocked_seconds",
        "bytes_per_second",
        "gds_mode",
        "error",
    ),
]
_RANK_COLUMNS = [
    "sample",
    "stage",
    "setting",
    "op",
    "rank",
    "host",
    "path",
    "seconds",
    "cpu_seconds",
    "bytes_per_second",
]
WELL_MEASURED = 3


def _aio(run: Run, key: str) -> dict[str, object]:
    return {} if run.plan.kind == "checkpoint" else vars(Setting.from_key(key))


def samples_frame(run: Run) -> pd.DataFrame:
    rows, clock = [], 0.0
    for number, sample in enumerate(run.samples):
        clock += sample.spent_seconds
        timed = {} if sample.error else {**vars(sample), "bytes_per_second": sample.bytes_per_second}
        if sample.request.stage == "import":
            del timed["cpu_seconds"]  # The logs do not have it.
        identity = {"sample": number, "at_seconds": clock, "setting": sample.request.key, "error": sample.error}
        rows.append({**vars(sample.request), **_aio(run, sample.request.key), **timed, **sample.notes, **identity})
    numbers = ["at_seconds", "moved_bytes", "seconds", "cpu_seconds", "blocked_seconds", "bytes_per_second"]
    return pd.DataFrame(rows, columns=_SAMPLE_COLUMNS).astype(dict.fromkeys(numbers, float))


def ranks_frame(run: Run) -> pd.DataFrame:
    rows = [
        (number, s.request.stage, s.request.key, s.request.op, place.rank, place.host, place.path, rank.seconds,
         rank.cpu_seconds, s.moved_bytes / len(s.ranks) / rank.seconds)
        for number, s in enumerate(run.samples)
        for rank, place in zip(s.ranks, run.machine.places, strict=False)
    ]  # fmt: skip
    return pd.DataFrame(rows, columns=_RANK_COLUMNS)


def settings_frame(conclusion: Conclusion, samples: pd.DataFrame) -> pd.DataFrame:
    """One row for each setting of the plan, best first. Speeds are medians of its own search samples."""
    run, standings, plan = conclusion.run, conclusion.standings, conclusion.run.plan
    left_out = {key: reason for reason, keys in plan.left_out.items() for key in keys}
    keys = list(dict.fromkeys([plan.baseline, *plan.settings, *left_out]))
    table = pd.DataFrame([_aio(run, key) for key in keys], index=pd.Index(keys, name="setting"), columns=AIO_COLUMNS)
    searched = samples[samples.stage.isin([*SEARCH_STAGES, "gds"]) & samples.error.isna()]
    for op in ("read", "write"):
        speeds = searched[searched.op == op].groupby("setting").bytes_per_second
        table[f"{op}_bytes_per_second"] = speeds.median()
        table[f"{op}_samples"] = speeds.size().reindex(table.index, fill_value=0)
    table["cpu_seconds_per_byte"] = (searched.cpu_seconds / searched.moved_bytes).groupby(searched.setting).median()
    table["blocked_seconds"] = searched.groupby("setting").blocked_seconds.median()
    counts = table[[f"{op}_samples" for op in plan.workload.weights]]
    stand_ins = conclusion.field.measured_as

    def status(key: str, fewest: int, most: int) -> tuple[str, str]:
        if key in left_out:
            return "left out", left_out[key]
        if key in standings.failed:
            return "failed", ""
        if stand_ins.get(key, key) != key:
            return "same", stand_ins[key]
        return "measured" if fewest >= WELL_MEASURED else "screened" if most else "skipped", ""

    table[["status", "detail"]] = list(map(status, keys, counts.min(axis=1), counts.max(axis=1)))
    ranking = {candidate.key: place for place, candidate in enumerate(standings.measured(), 1)}
    table["place"] = pd.Series(ranking, dtype="Int64")
    return table.sort_values(["place", "read_bytes_per_second"], ascending=[True, False], kind="stable")


def load_run(path: str | Path, *, per_rank: bool = False) -> pd.DataFrame:
    """Every sample of a run, one to a row; with `per_rank`, one row for each rank of each sample.

    `path` is the run folder or its best.json. Speeds are in bytes per second.
    """
    run = open_run(Path(path))
    return ranks_frame(run) if per_rank else samples_frame(run)
