"""The figures of a run that timed reads and writes.

`samples` are those that did not fail, with their speed as `value`. `table` has one row for each setting.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from nvmebench.aio_setting import Setting
from nvmebench.drive import huge_pages, sustained
from nvmebench.drive.best import Best
from nvmebench.drive.drops import EARLY_STAGES, since_last_drop
from nvmebench.drive.plan import AioPlan
from nvmebench.knobs import AXES
from nvmebench.report.figures import (
    DOTS,
    GREY,
    OP_STYLES,
    Panel,
    Section,
    from_zero,
    legend,
    new_panel,
    rows_panel,
    scatter_panel,
    shorten,
    strips_panel,
    timeline_panel,
)
from nvmebench.runs.frames import ranks_frame
from nvmebench.runs.report import pair_panels
from nvmebench.runs.run import Run
from nvmebench.search.comparison import Comparison
from nvmebench.units import GIB, counted, short_size

SPEED = "speed (GiB/s)"
_MAX_ROWS, _MAX_GROUPS = 32, 9
_MIN_LATENCY_SAMPLES = 10
_PERCENTILES = (10, 25, 50, 75, 90, 95, 99)
_MAX_MAPS = 8
_MAX_LABELLED = 9
# A map with fewer of its cells measured than this share is shown only if it is the first.
_MIN_FILLED = 0.6
# White figures go on cells above this share of the scale.
_DARK = 0.6
_MAP_CAPTION = "From the search's short samples, so small differences may be luck. A blank cell was not measured."


def _cell_speeds(table: pd.DataFrame, op: str, marks: Mapping[Setting, str]) -> pd.Series:
    """By parallelism, depth and block size: the marked setting's, else the median over the two switches' values."""
    own = table[f"{op}_bytes_per_second"].where(table.status != "failed") / GIB
    # A setting that issues the same requests as another has that one's speed.
    speeds = own.where(table.status != "same", table.detail.map(own))
    cells = speeds.groupby([table.intra_op_parallelism, table.queue_depth, table.block_size]).median()
    for setting in marks:
        if pd.notna(speeds.get(setting.key)):
            cells[setting.intra_op_parallelism, setting.queue_depth, setting.block_size] = speeds[setting.key]
    return cells


def _ticks(labels: list[str]) -> tuple[list[int], list[str]]:
    step = -(-len(labels) // _MAX_LABELLED)
    return list(range(0, len(labels), step)), labels[::step]


def _draw_map(axes: Axes, grid: pd.DataFrame, top: float, words: Mapping[tuple[int, int], str]) -> None:
    """`grid` has a row for each depth and a column for each block size. `words` mark its cells by those two."""
    is_labelled, size = max(grid.shape) <= _MAX_LABELLED, 8 if max(grid.shape) <= 6 else 6
    values = grid.to_numpy(dtype=float)
    image = axes.imshow(values, cmap="Blues", vmin=0, vmax=top, origin="lower", aspect="auto", interpolation="none")
    for (y, x), speed in np.ndenumerate(values):
        word = words.get((grid.index[y], grid.columns[x]), "")
        figure = f"{speed:.{2 if speed < 10 else 1}f}" if is_labelled and pd.notna(speed) else ""
        if text := f"{figure}\n{word}".strip():
            ink = "white" if is_labelled and speed > _DARK * top else "black"
            axes.text(x, y, text, ha="center", va="center", color=ink, size=size - bool(word))
        if word:
            axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, fill=False, edgecolor="#E69F00", lw=2, clip_on=False))
    axes.set_xticks(*_ticks([short_size(int(block)) for block in grid.columns]), size=size + 1)
    axes.set_yticks(*_ticks([str(depth) for depth in grid.index]))
    if not is_labelled:
        figure_of: Any = axes.figure
        figure_of.colorbar(image, ax=axes, fraction=0.05, pad=0.02)


def _heat_maps(table: pd.DataFrame, chosen: Setting, baseline: Setting, *, every_map: bool = False) -> Section:
    """Block size × queue depth, for the parallelisms of those two settings, where most cells were measured.

    Nothing is interpolated.
    """
    marks = {baseline: "baseline", chosen: "chosen"}
    # A baseline on GDS has no row here, and may lie outside the grid.
    blocks, depths, threads = (
        sorted({*map(int, table[name]), getattr(chosen, name), getattr(baseline, name)})
        for name in ("block_size", "queue_depth", "intra_op_parallelism")
    )
    marked = sorted({chosen.intra_op_parallelism, baseline.intra_op_parallelism})
    shown = sorted(sorted(threads, key=lambda count: count not in marked)[:_MAX_MAPS]) if every_map else marked
    panels: list[Panel] = []
    for op in (op for op in ("read", "write") if table[f"{op}_samples"].any()):
        cells = _cell_speeds(table, op, marks)
        for count in shown:
            own = cells[cells.index.get_level_values(0) == count].droplevel(0)
            grid = own.unstack().reindex(index=depths, columns=blocks)
            is_sparse = own.count() < _MIN_FILLED * grid.size and panels
            if not every_map and (grid.size == 1 or own.count() < 2 or is_sparse):
                continue
            title = f"{op.capitalize()} speed in GiB/s, with {counted(count, 'thread')}"
            panel, axes = new_panel(f"map-{op}-p{count}", title, "block size (bytes)", "queue depth", right=0.4)
            words = {
                (s.queue_depth, s.block_size): word for s, word in marks.items() if s.intra_op_parallelism == count
            }
            _draw_map(axes, grid, cells.max(), words)
            panels.append(panel)
    return Section("Block size and queue depth", _MAP_CAPTION, panels)


def heat_maps_section(
    plan: AioPlan,
    best: Best,
    searched: pd.DataFrame,
    table: pd.DataFrame,
    *,
    every_map: bool = False,
) -> Section:
    """Of the settings that were ranked together."""
    ranks_gds = searched.use_gds.any()
    table = table if ranks_gds else table[~table.use_gds.astype(bool)]
    chosen, baseline = map(Setting.from_key, (best.chosen.key, plan.baseline))
    section = _heat_maps(table, chosen, baseline, every_map=every_map)
    if plan.engine == "gds" and not ranks_gds:
        return replace(section, caption=f"On the bounce path, without GDS. {section.caption}")
    if best.slowed_after_bytes is not None:
        return replace(section, caption=f"From before the drive slowed down. {section.caption}")
    return section


def _trade_off_panels(plan: AioPlan, best: Best, table: pd.DataFrame) -> list[Panel]:
    marked = {"baseline": plan.baseline, "chosen": best.chosen.key}
    speeds = {op: (table[f"{op}_bytes_per_second"] / GIB).rename(f"{op} {SPEED}") for op in ("read", "write")}
    overall = 1 / sum(weight / speeds[op] for op, weight in plan.workload.weights.items())
    cpu = (table.cpu_seconds_per_byte * GIB).rename("CPU cost (seconds per GiB)")
    panels = (
        scatter_panel("read-write", "Read against write", speeds["read"], speeds["write"], marked),
        scatter_panel("cpu", "Speed against CPU cost", cpu, pd.Series(overall, name=f"workload {SPEED}"), marked),
    )
    return [panel for panel in panels if panel]


def factors_section(plan: AioPlan, best: Best, searched: pd.DataFrame, table: pd.DataFrame) -> Section:
    names = [knob.name for knob in AXES.values()]
    medians = searched.groupby(["setting", "op", *names], as_index=False).value.median()
    panels = []
    for knob in AXES.values():
        values = sorted(set(medians[knob.name]))
        values = values[:: -(-len(values) // _MAX_GROUPS)]
        groups = {knob.spell(value): medians[medians[knob.name] == value] for value in values}
        if len(groups) > 1:
            title = f"Speed by {knob.axis_label.partition(' (')[0]}"
            panels.append(strips_panel(knob.name.replace("_", "-"), title, groups, knob.axis_label, SPEED))
    caption = "Each dot is one setting's median. The search measures writes mostly for promising settings."
    return Section("Which setting matters", caption, panels + _trade_off_panels(plan, best, table), folded=True)


def pages_section(best: Best, samples: pd.DataFrame, pages: Comparison | None) -> Section:
    """Huge pages against ordinary ones, and GDS against the bounce path."""
    mode = f"gds_handle\n({best.gds.mode if best.gds else ''})"
    panels = pair_panels(samples, "paths", "gds_handle against the bounce path", ("bounce path", mode), SPEED)
    if pages:
        trial = samples[samples.setting == pages.keys["baseline"]]
        panels += pair_panels(trial, huge_pages.STAGE, "Huge pages", ("ordinary pages", "huge pages"), SPEED)
        sides = ("just freed", "huge pages")
        panels += pair_panels(trial, huge_pages.JUST_FREED_STAGE, "Against pages that were just freed", sides, SPEED)
    caption = "Each dot is one new process or buffer, and each bar a median."
    return Section("Paths and pages" if best.gds else "Pages", caption, panels, folded=not (best.env or best.gds))


def _latency_panels(best: Best, samples: pd.DataFrame) -> list[Panel]:
    confirmed = samples[samples.stage == "confirm"]
    if best.drive_limit:  # A stream does not time its passes one by one.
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


def lasting_section(run: Run[AioPlan], best: Best, samples: pd.DataFrame) -> Section:
    """The settings that had a stream, from their first samples at that size."""
    keys = samples.setting[samples.stage == sustained.STAGE]
    shown = samples[samples.setting.isin([*keys, best.key]) & ~samples.stage.isin(EARLY_STAGES)]
    panels = []
    if best.sustained_over_bytes and len(shown):
        writes = "write" in run.plan.workload.weights
        totals = np.cumsum([sample.written_bytes if writes else sample.moved_bytes for sample in run.samples]) / GIB
        moved = f"{'written' if writes else 'read'} since the sweep began (GiB)"
        panel, axes = new_panel("sustained", "Speed as the bytes add up", moved, SPEED)
        for op, found in shown.groupby("op"):
            axes.plot(totals[found["sample"]], found.value, linewidth=0.8, markersize=3, label=op, **OP_STYLES[op])
        held = sustained.lasting_samples(since_last_drop(run.samples), best.chosen.key)
        ends = (totals[run.samples.index(sample)] for sample in (held[0], held[-1]))
        axes.axvspan(*ends, color=GREY, alpha=0.15, linewidth=0, label="reported")
        from_zero(axes)
        legend(axes)
        panels.append(panel)
    caption = "Each dot is one sample of the chosen setting. The reported speeds come from the shaded stretch."
    return Section("The speed that lasts", caption, panels)


def time_section(best: Best, samples: pd.DataFrame) -> Section:
    # Confirming against a slow baseline would look like a drive that keeps stalling.
    ordinary = samples[samples.stage.isin(["screen", "race", "grid", "confirm"]) & (samples.side != "baseline")]
    panels = [timeline_panel("timeline", "Speed over the run", ordinary, SPEED)] if len(ordinary) else []
    caption = (
        "Lines follow the median. A fall means drift, heat or a full write cache. Dashed lines are the baseline's."
    )
    return Section("Over the run", caption, panels + _latency_panels(best, samples), folded=True)


def ranks_section(run: Run[Any], best: Best) -> Section:
    frame = ranks_frame(run)
    chosen = frame[frame.setting == best.key]
    frame = chosen if len(chosen) else frame
    frame = frame.assign(value=frame.bytes_per_second / GIB)
    by_rank = frame.groupby(["rank", "host", "path"])
    groupings = {
        "rank": {f"rank {rank}, {shorten(host, 14)}\n{shorten(path, 24)}": of for (rank, host, path), of in by_rank},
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
