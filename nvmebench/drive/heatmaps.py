"""Block size × queue depth, for one parallelism and direction. Nothing is interpolated."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from nvmebench.report.canvas import Panel, Section, new_panel
from nvmebench.settings import Setting
from nvmebench.units import GIB, counted, short_size

_MAX_MAPS = 8
_MAX_LABELLED = 9
# A map with fewer of its cells measured than this share shows nothing but gaps.
_MIN_FILLED = 0.6
# White figures go on cells above this share of the scale.
_DARK = 0.6
_CAPTION = "From the search's short samples, so small differences may be luck. A blank cell was not measured."


def _speeds(table: pd.DataFrame, op: str, marks: Mapping[Setting, str]) -> pd.Series:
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


def _draw(axes: Axes, grid: pd.DataFrame, top: float, words: Mapping[tuple[int, int], str]) -> None:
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


def heat_maps(table: pd.DataFrame, chosen: Setting, baseline: Setting, *, every_map: bool = False) -> Section:
    """For the parallelisms of those two settings, where most cells were measured."""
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
        cells = _speeds(table, op, marks)
        for count in shown:
            own = cells[cells.index.get_level_values(0) == count].droplevel(0)
            grid = own.unstack().reindex(index=depths, columns=blocks)
            if not every_map and (grid.size == 1 or own.count() < _MIN_FILLED * grid.size):
                continue
            title = f"{op.capitalize()} speed in GiB/s, with {counted(count, 'thread')}"
            panel, axes = new_panel(f"map-{op}-p{count}", title, "block size (bytes)", "queue depth", right=0.4)
            words = {
                (s.queue_depth, s.block_size): word for s, word in marks.items() if s.intra_op_parallelism == count
            }
            _draw(axes, grid, cells.max(), words)
            panels.append(panel)
    return Section("Block size and queue depth", _CAPTION, panels)
