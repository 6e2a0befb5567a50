"""What the report of a run over `aio` settings shows."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from statistics import median

import pandas as pd

from nvmebench.drive import huge_pages
from nvmebench.drive.drive_limit import describe_limit
from nvmebench.drive.heatmaps import heat_maps
from nvmebench.drive.plan import A
from nvmebench.drive.transfers.report import SPEED, TransferReport
from nvmebench.knobs import AXES
from nvmebench.report.canvas import Panel, Section
from nvmebench.report.content import Cell, Table
from nvmebench.report.figures import scatter_panel, strips_panel
from nvmebench.runs.folder import BEST
from nvmebench.runs.report import DriveSpeed
from nvmebench.search.comparison import Comparison
from nvmebench.search.samples import SEARCH_STAGES
from nvmebench.search.stats import NOTABLE_RATIO
from nvmebench.settings import Setting
from nvmebench.shell import command_line, run_line
from nvmebench.units import GIB, few_of, format_duration, format_size, format_speed

_RUNNERS_UP = 5
_MAX_GROUPS = 9
_MIN_TO_BE_LEVEL = 4


class AioReport(TransferReport[A]):
    name_headings = tuple(knob.heading for knob in AXES.values())

    def name_of(self, key: str) -> str:
        return str(Setting.from_key(key))

    def name_cells(self, key: str) -> list[Cell]:
        values = ((knob, getattr(Setting.from_key(key), knob.name)) for knob in AXES.values())
        return [(knob.show(value), float(value)) for knob, value in values]

    def tags_of(self, key: str) -> list[str]:
        return [*super().tags_of(key), *(["gds_handle"] if Setting.from_key(key).use_gds else [])]

    @cached_property
    def _pages(self) -> Comparison | None:
        """The trial that decided whether to advise huge pages."""
        samples = self.run.samples
        return huge_pages.deciding_trial(samples) or huge_pages.read_pages(samples, self.best.chosen.key)

    def headline(self) -> str:
        best, pages = self.best, self._pages
        if not (best.env and pages and best.gain):
            return super().headline()
        advice = f"Turn on huge pages: they make reads {pages.gain} as fast."
        if best.verdict != "improved":
            return advice
        if best.gain.ratio > pages.gain.ratio:
            return f"{super().headline()} Huge pages make reads a further {pages.gain.ratio:.2f}× as fast."
        return f"{advice} {self.name_of(best.chosen.key)} adds {best.gain.ratio:.2f}×."

    def tone(self) -> str:
        return "improved" if self.best.env and self.best.gain else super().tone()

    @cached_property
    def _level(self) -> tuple[int, int] | None:
        """If no setting gains much, and most are about as fast as each other: how many of how many."""
        ranking = self.conclusion.ranking
        scores = [ranking.score(one.key) for one in ranking.ranked() if ranking.speeds(one.key)]
        gain = self.best.gain
        if not gain or (gain.improved and gain.ratio >= NOTABLE_RATIO):
            return None
        if len(scores) < _MIN_TO_BE_LEVEL:
            return None
        middle = median(scores)
        near = sum(abs(score - middle) <= math.log(NOTABLE_RATIO) for score in scores)
        return (near, len(scores)) if 2 * near > len(scores) else None

    def remarks(self) -> list[str]:
        best, lines = self.best, []
        if best.env and best.gain and self._pages:
            is_led_by_setting = best.verdict == "improved" and best.gain.ratio > self._pages.gain.ratio
            lines.append(
                f"Turn on huge pages: they measured {self._pages.gain}." if is_led_by_setting else super().headline()
            )
        if self._level:
            lines.append(
                "The settings are level: {} of the {} that differ lie within 10% of their median.".format(*self._level)
            )
        if best.drive_limit:
            lines.append(describe_limit(best.drive_limit))
        if trial := self._pages:
            key = trial.keys["baseline"]
            setting = "" if key == Setting.from_key(best.chosen.key).on_libaio.key else f" with {self.name_of(key)}"
            if best.env and best.gain:
                compared = f"Huge pages were compared{setting}. " if setting else ""
                lines.append(
                    f"{compared}A job's larger buffers may gain less from huge pages; `verify --best` times its steps."
                )
            else:
                outcome = "a confirmed gain" if best.env else "no confirmed gain"
                lines.append(f"Huge pages: reads{setting} are {trial.gain} as fast; {outcome}.")
        if best.gds:
            paths = f" Against the bounce path it measured {best.gds.gain}." if best.gds.gain else ""
            lines.append(f"gds_handle's mode: {best.gds.mode} ({best.gds.evidence}).{paths}")
        if best.sustained_bytes_per_second:
            lines.append(f"Sustained: {format_speed(best.sustained_bytes_per_second)} at the end of the sustained run.")
        return lines

    def table(self) -> Table:
        best = self.best
        if best.challenger:
            entries = list(zip(self.side_labels(), (best.baseline, best.challenger), strict=True))
            caption = f"Medians of {best.pairs} fresh, interleaved pairs, with 95% intervals"
        else:
            others = (one for one in best.alternatives[:_RUNNERS_UP] if one.key != best.key)
            entries = [("leader", best.chosen), *(("runner-up", one) for one in others)]
            caption = "Estimates from the search"
        rows = [
            (
                role,
                self.name_of(one.key),
                format_speed(one.read_bytes_per_second, one.read_interval),
                format_speed(one.write_bytes_per_second, one.write_interval),
            )
            for role, one in entries
            if one and (one.read_bytes_per_second or one.write_bytes_per_second)
        ]
        caption += f", in passes of {format_size(best.workload['size_bytes'])}"
        if best.on_huge_pages:
            caption += " on huge pages"
        if best.ranks > 1:
            caption += f" on each of {best.ranks} ranks"
        if best.measuring_seconds:
            caption += f". Measured for {format_duration(best.measuring_seconds)}"
            caption += f" and wrote {format_size(best.written_bytes)}"
        return Table(("", "Setting", "Read", "Write"), rows, f"{caption}.")

    def _aio_block(self) -> str:
        return json.dumps({"aio": Setting.from_key(self.best.chosen.key).as_dict()}, indent=2)

    def blocks(self) -> list[tuple[str, str]]:
        if self.best.key in self.best.disqualified:
            return []
        return [("What to run", self.next_step(self.run.folder / BEST)), ("The aio block", self._aio_block())]

    def next_step(self, best_path: Path | None) -> str:
        if self.best.disqualified:
            return ""
        if best_path is None:
            return self._aio_block()
        config = Path(self.plan.flag("--config") or "ds_config.json")
        launch = [run_line(best_path)] if self.best.env else []
        return "\n".join([command_line("nvmebench", "apply", best_path, config), *launch])

    def drive_speeds(self) -> list[DriveSpeed]:
        best, places = self.best, self.run.machine.places
        where = (few_of(place.host for place in places), few_of(place.path for place in places))
        speeds = {op: getattr(best, f"{op}_bytes_per_second") for op in ("read", "write")}
        return [
            DriveSpeed(*where, best.ranks, op, speed, getattr(best, f"{op}_interval"))
            for op, speed in speeds.items()
            if speed and places
        ]

    def aspects(self) -> dict[str, object]:
        return {**super().aspects(), "kind of pages": "huge" if self.best.on_huge_pages else "ordinary"}

    def own_sections(self) -> list[Callable[[], Section]]:
        return [self.heat_maps_section, self.factors_section] if len(self._searched) else []

    def sections(self) -> list[Callable[[], Section]]:
        own = super().sections()
        return [self.processes_section, *own] if self.best.env or self.best.gds else [*own, self.processes_section]

    def further_sections(self) -> list[Callable[[], Section]]:
        return [partial(self.heat_maps_section, every_map=True)] if len(self._searched) else []

    @property
    def _searched(self) -> pd.DataFrame:
        return self.good_samples[self.good_samples.stage.isin(SEARCH_STAGES)]

    def heat_maps_section(self, *, every_map: bool = False) -> Section:
        """Of the settings that were ranked together."""
        table = self.settings
        ranks_gds = self._searched.use_gds.any()
        table = table if ranks_gds else table[~table.use_gds.astype(bool)]
        chosen, baseline = map(Setting.from_key, (self.best.chosen.key, self.plan.baseline))
        section = heat_maps(table, chosen, baseline, every_map=every_map)
        if self.plan.engine == "gds" and not ranks_gds:
            return replace(section, caption=f"On the bounce path, without GDS. {section.caption}", folded=True)
        return replace(section, folded=bool(self._level))

    def factors_section(self) -> Section:
        names = [knob.name for knob in AXES.values()]
        medians = self._searched.groupby(["setting", "op", *names], as_index=False).value.median()
        panels = []
        for knob in AXES.values():
            values = sorted(set(medians[knob.name]))
            values = values[:: -(-len(values) // _MAX_GROUPS)]
            groups = {knob.spell(value): medians[medians[knob.name] == value] for value in values}
            if len(groups) > 1:
                title = f"Speed by {knob.axis_label.partition(' (')[0]}"
                panels.append(strips_panel(knob.name.replace("_", "-"), title, groups, knob.axis_label, SPEED))
        caption = "Each dot is one setting's median. A race writes mostly with settings that look good."
        return Section("Which setting matters", caption, panels + self._trade_offs(), folded=True)

    def _trade_offs(self) -> list[Panel]:
        table, marked = self.settings, {"baseline": self.plan.baseline, "chosen": self.best.chosen.key}
        speeds = {op: (table[f"{op}_bytes_per_second"] / GIB).rename(f"{op} {SPEED}") for op in ("read", "write")}
        overall = 1 / sum(weight / speeds[op] for op, weight in self.plan.workload.weights.items())
        cpu = (table.cpu_seconds_per_byte * GIB).rename("CPU cost (seconds per GiB)")
        panels = (
            scatter_panel("read-write", "Read against write", speeds["read"], speeds["write"], marked),
            scatter_panel("cpu", "Speed against CPU cost", cpu, pd.Series(overall, name=f"workload {SPEED}"), marked),
        )
        return [panel for panel in panels if panel]

    def processes_section(self) -> Section:
        samples, best = self.good_samples, self.best
        mode = f"gds_handle\n({best.gds.mode if best.gds else ''})"
        panels = self.pair_panels(samples, "paths", "gds_handle against the bounce path", ("bounce path", mode))
        if self._pages:
            trial = samples[samples.setting == self._pages.keys["baseline"]]
            panels += self.pair_panels(trial, huge_pages.STAGE, "Huge pages", ("ordinary pages", "huge pages"))
        caption = "Each dot is one new process or buffer, and each bar a median."
        return Section("Paths and pages" if best.gds else "Pages", caption, panels, folded=not (best.env or best.gds))
