"""What the report of any run that timed reads and writes shows."""

from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

import numpy as np
import pandas as pd

from nvmebench.drive.transfers.plan import T
from nvmebench.knobs import KNOBS
from nvmebench.report.canvas import OP_STYLES, Panel, Section, from_zero, legend, new_panel, shorten
from nvmebench.report.content import MAX_LISTED, Cell, Fact, Listing, number_cell
from nvmebench.report.figures import rows_panel, timeline_panel
from nvmebench.runs.best import Best
from nvmebench.runs.frames import ranks_frame
from nvmebench.runs.report import DOTS, RunReport
from nvmebench.search.candidates import CandidateSet
from nvmebench.search.samples import SEARCH_STAGES
from nvmebench.units import GIB, counted, format_size, format_speed

SPEED = "speed (GiB/s)"
# With fewer samples of an op, a setting counts as only screened.
WELL_MEASURED = 3
_MAX_ROWS = 32
_MIN_LATENCY_SAMPLES = 10
_PERCENTILES = (10, 25, 50, 75, 90, 95, 99)
B = TypeVar("B", bound=Best)


class SpeedReport(RunReport[T, B]):
    """Its figures are speeds of reads and writes."""

    quantity = SPEED

    def values(self, samples: pd.DataFrame) -> pd.Series:
        return samples.bytes_per_second / GIB

    def chosen_speeds(self) -> dict[str, str]:
        best = self.best
        return {"Read": format_speed(best.read_bytes_per_second), "Write": format_speed(best.write_bytes_per_second)}

    def own_facts(self) -> list[Fact]:
        return [Fact("Workload", f"{self.plan.workload.describe()}, on {self.plan.device} tensors")]

    def aspects(self) -> dict[str, object]:
        return {
            "workload": self.plan.workload.describe(),
            "transfer size": format_size(self.best.workload["size_bytes"]),
            "tensor device": self.plan.device,
            **super().aspects(),
        }


class TransferReport(SpeedReport[T, Best]):
    """Of a run that chose among settings."""

    # The headings of `name_cells`.
    name_headings: tuple[str, ...] = ("Setting",)

    def name_cells(self, key: str) -> list[Cell]:
        return [(self.name_of(key),) * 2]

    def tags_of(self, key: str) -> list[str]:
        return [role for role, one in (("chosen", self.best.key), ("baseline", self.plan.baseline)) if one == key]

    def job(self) -> str:
        config, model = self.plan.flag("--config"), self.plan.flag("--model")
        load = " with ".join(filter(None, [config, model])) or f"the {self.plan.workload.name} workload"
        return f"{load}, on {counted(self.plan.ranks, 'rank')}"

    @cached_property
    def settings(self) -> pd.DataFrame:
        """One row for each setting of the plan, best first. Speeds are medians of its own search samples."""
        plan, ranking, samples = self.plan, self.conclusion.ranking, self.good_samples
        left_out = {key: reason for reason, keys in plan.left_out.items() for key in keys}
        keys = list(dict.fromkeys([plan.baseline, *plan.settings, *left_out]))
        values = list(map(self.conclusion.experiment.values_of, keys))
        table = pd.DataFrame(values, index=pd.Index(keys, name="setting"), columns=[knob.name for knob in KNOBS])
        searched = samples[samples.stage.isin([*SEARCH_STAGES, "gds"])]
        for op in ("read", "write"):
            speeds = searched[searched.op == op].groupby("setting").bytes_per_second
            table[f"{op}_bytes_per_second"] = speeds.median()
            table[f"{op}_samples"] = speeds.size().reindex(table.index, fill_value=0)
        table["cpu_seconds_per_byte"] = (searched.cpu_seconds / searched.moved_bytes).groupby(searched.setting).median()
        table["blocked_seconds"] = searched.groupby("setting").blocked_seconds.median()
        counts = table[[f"{op}_samples" for op in plan.workload.weights]]
        measured_as = CandidateSet(ranking.candidates).measured_as

        def status(key: str, fewest: int, most: int) -> tuple[str, str]:
            if key in left_out:
                return "left out", left_out[key]
            if key in ranking.failed:
                return "failed", "data came back wrong" if key in self.best.disqualified else ""
            if measured_as.get(key, key) != key:
                return "same", measured_as[key]
            return "measured" if fewest >= WELL_MEASURED else "screened" if most else "skipped", ""

        table[["status", "detail"]] = list(map(status, keys, counts.min(axis=1), counts.max(axis=1)))
        table["place"] = pd.Series({one.key: place for place, one in enumerate(ranking.measured(), 1)}, dtype="Int64")
        return table.sort_values(["place", "read_bytes_per_second"], ascending=[True, False], kind="stable")

    def frames(self) -> dict[str, pd.DataFrame]:
        return {"samples": self.samples, "settings": self.settings.reset_index(), "ranks": ranks_frame(self.run)}

    def listing(self) -> Listing:
        rows, table = [], self.settings
        # The chosen setting and the baseline are listed, however they rank.
        is_marked = table.index.isin([self.best.key, self.plan.baseline])
        listed = table[is_marked | ((~is_marked).cumsum() <= MAX_LISTED - is_marked.sum())]
        for row in listed.itertuples():
            status = (
                f"same as {row.detail}" if row.status == "same" else ": ".join(filter(None, [row.status, row.detail]))
            )
            status = ", ".join([*self.tags_of(row.Index), status])
            speeds = [number_cell(speed / GIB) for speed in (row.read_bytes_per_second, row.write_bytes_per_second)]
            counts = [number_cell(count, str) for count in (row.read_samples, row.write_samples)]
            cpu = number_cell(row.cpu_seconds_per_byte * GIB)
            rows.append(
                [number_cell(row.place, str), *self.name_cells(row.Index), *speeds, *counts, cpu, (status, status)]
            )
        header = ("Place", *self.name_headings, "Read GiB/s", "Write GiB/s", "Reads", "Writes", "CPU s/GiB", "Status")
        return Listing(header, rows, left_out=len(table) - len(listed))

    def own_sections(self) -> list[Callable[[], Section]]:
        """Those that follow the confirmation."""
        return []

    def sections(self) -> list[Callable[[], Section]]:
        return [self.confirmation_section, *self.own_sections(), self.time_section, self.ranks_section]

    def time_section(self) -> Section:
        samples = self.good_samples
        # Confirming against a slow baseline would look like a drive that keeps stalling.
        ordinary = samples[samples.stage.isin(["screen", "race", "grid", "confirm"]) & (samples.side != "baseline")]
        timelines = {
            ("timeline", "Speed over the run"): ordinary,
            ("sustained", "The sustained run"): samples[samples.stage == "sustain"],
        }
        panels = [timeline_panel(*names, found, SPEED) for names, found in timelines.items() if len(found)]
        caption = "Lines follow the median. A fall means drift, heat or a full write cache. Dashed is the baseline."
        return Section("Over the run", caption, panels + self._latencies(), folded=True)

    def _latencies(self) -> list[Panel]:
        confirmed = self.good_samples[self.good_samples.stage == "confirm"]
        if self.best.drive_limit:  # A stream does not time its passes one by one.
            return []
        groups = [item for item in confirmed.groupby(["side", "op"]) if len(item[1]) >= _MIN_LATENCY_SAMPLES]
        if not groups:
            return []
        panel, axes = new_panel("latency", "Time for one pass", "percentile", "time (ms)")
        for (side, op), found in groups:
            # The highest percentile shown still has a sample beyond it.
            points = [point for point in _PERCENTILES if len(found) * (100 - point) >= 100]
            times = np.percentile(found.seconds / found.repeats * 1000, points)
            line = "--" if side == "baseline" else "-"
            axes.plot(points, times, linestyle=line, markersize=3.5, label=op if line == "-" else None, **OP_STYLES[op])
        from_zero(axes)
        legend(axes)
        return [panel]

    def ranks_section(self) -> Section:
        frame = ranks_frame(self.run)
        chosen = frame[frame.setting == self.best.key]
        frame = chosen if len(chosen) else frame
        frame = frame.assign(value=self.values(frame))
        by_rank = frame.groupby(["rank", "host", "path"])
        groupings = {
            "rank": {
                f"rank {rank}, {shorten(host, 14)}\n{shorten(path, 24)}": of for (rank, host, path), of in by_rank
            },
            "host": {f"{number}: {shorten(host, 20)}": of for number, (host, of) in enumerate(frame.groupby("host"))},
        }
        panels = []
        for name, groups in groupings.items():
            slowest = sorted(groups, key=lambda label: groups[label].value.median())[:_MAX_ROWS]
            title = f"A rank's speed, by {name}" + (f" (slowest {_MAX_ROWS})" if len(groups) > _MAX_ROWS else "")
            if len(groups) > 1:
                shown = {label: of for label, of in groups.items() if label in slowest}
                panels.append(rows_panel(f"{name}s", title, shown, SPEED))
        return Section("Ranks and hosts", f"The slowest rank sets the score. {DOTS}", panels)
