"""Drawing figures: their size and colours, the kinds that any report can use, and turning them into files.

A frame that is drawn has the column `op`, and the quantity to draw in `value`.
"""

import io
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nvmebench.files import printable
from nvmebench.findings import Finding

# From Okabe and Ito's palette for colour-blind readers. Markers repeat the distinction.
OP_STYLES: dict[str, dict[str, Any]] = {
    "read": {"color": "#0072B2", "marker": "o"},
    "write": {"color": "#D55E00", "marker": "^"},
}
GREY = "#767676"
DOTS = "Each dot is one sample, and each bar a median."
_MAX_DOTS, _MAX_TIMELINE_DOTS = 400, 1600
_MARKS = {"baseline": ("s", "#D55E00"), "chosen": ("*", "#0072B2")}
_WIDTH_INCHES = 4.4
_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.handletextpad": 0.2,
    "legend.columnspacing": 0.8,
    "svg.fonttype": "none",
    "svg.hashsalt": "nvmebench",
    # Paths and host names may hold dollar signs.
    "text.parse_math": False,
    "text.usetex": False,
}


@dataclass(frozen=True)
class Panel:
    """Narrow enough to read on a phone; on a desktop, panels stand side by side."""

    name: str
    description: str
    figure: Figure

    @cached_property
    def svg(self) -> bytes:
        return self.render("svg")

    def render(self, image_format: str) -> bytes:
        data = io.BytesIO()
        with styled():
            self.figure.savefig(data, format=image_format, dpi=160, metadata={"Date": None})
        return data.getvalue()


@dataclass(frozen=True)
class Section:
    title: str
    caption: str
    panels: list[Panel]
    # Detail that the page shows only on a click.
    folded: bool = False


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        yield


def draw_sections(
    drawers: Iterable[Callable[[], Section]], deadline: float = math.inf
) -> tuple[list[Section], list[Finding]]:
    """A section that cannot be drawn costs only itself. Those without data are left out."""
    sections, findings = [], []
    for draw in drawers:
        if time.monotonic() > deadline:
            break
        try:
            with styled():
                section = draw()
            drawn = takewhile(lambda panel: time.monotonic() < deadline and panel.svg, section.panels)
            sections.append(replace(section, panels=list(drawn)))
        except Exception as error:
            seen = f"A figure is missing, because drawing it failed ({type(error).__name__}: {error})."
            findings.append(
                Finding("warning", "figure", seen, "The result does not depend on it.", code="figure-failed")
            )
    if time.monotonic() > deadline:
        seen = "The report may lack figures, because the time budget ran out."
        findings.append(
            Finding("note", "time budget", seen, "`nvmebench report` draws them all.", code="figures-skipped")
        )
    return [section for section in sections if section.panels], findings


def new_panel(
    name: str, title: str, x: str, y: str, *, height: float = 3.0, left: float = 0.7, right: float = 0.15
) -> tuple[Panel, Axes]:
    """Margins are in inches and fixed, which draws several times faster than a layout engine."""
    figure = Figure(figsize=(_WIDTH_INCHES, height))
    axes = figure.add_axes(
        (left / _WIDTH_INCHES, 0.55 / height, 1 - (left + right) / _WIDTH_INCHES, 1 - 1.1 / height), xlabel=x, ylabel=y
    )
    figure.text(0.1 / _WIDTH_INCHES, 1 - 0.1 / height, title, va="top", size=10, weight="bold")
    return Panel(name, title, figure), axes


def style_of(op: str) -> dict[str, Any]:
    return OP_STYLES.get(op, {"color": "#009E73", "marker": "s"})


def legend(axes: Axes) -> None:
    """Above the plot, where it can hide no data."""
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, borderaxespad=0, borderpad=0.1, fontsize=8)


def from_zero(axes: Axes, *, x: bool = False, y: bool = True) -> None:
    if x:
        axes.set_xlim(0, max(axes.dataLim.x1, 1e-9) * 1.08)
    if y:
        axes.set_ylim(0, max(axes.dataLim.y1, 1e-9) * 1.08)


def _strip(axes: Axes, position: float, values: Any, op: str, *, label: bool, across: bool = False) -> None:
    """Every value as a dot, spread out a little, with a bar at the median."""
    if not len(values):
        return
    places = position + np.linspace(-0.09, 0.09, len(values) + 2)[1:-1]
    bar = ([position - 0.15, position + 0.15], [np.median(values)] * 2)
    dots = (values, places) if across else (places, values)
    axes.plot(*dots, linestyle="", markersize=3.5, alpha=0.6, mew=0, label=op if label else None, **style_of(op))
    axes.plot(*(bar[::-1] if across else bar), color="black", linewidth=1.4)


def shorten(text: str, length: int) -> str:
    """Keeps the end, where paths and host names differ."""
    text = printable(text).replace("\n", " ").replace("\t", " ")
    return text if len(text) <= length else f"…{text[1 - length :]}"


def _thinned(values: Any) -> Any:
    """Evenly spaced quantiles of values that are too many to draw, which keeps their extremes and their median."""
    values = np.asarray(values)
    if len(values) <= _MAX_DOTS:
        return values
    return np.random.default_rng(0).permutation(np.quantile(values, np.linspace(0, 1, _MAX_DOTS)))


def _ops_in(frames: Iterable[pd.DataFrame]) -> list[str]:
    found = {op for frame in frames for op in frame.op}
    return [op for op in dict.fromkeys([*OP_STYLES, *sorted(found)]) if op in found]


def _draw_strips(axes: Any, groups: Mapping[str, pd.DataFrame], gap: float, *, across: bool) -> None:
    ops = _ops_in(groups.values())
    for index, op in enumerate(ops):
        found = [(position, group.value[group.op == op]) for position, group in enumerate(groups.values())]
        for order, (position, values) in enumerate(item for item in found if len(item[1])):
            offset = gap * (index - (len(ops) - 1) / 2)
            _strip(axes, position + offset, _thinned(values), op, label=order == 0, across=across)


def strips_panel(name: str, title: str, groups: Mapping[str, pd.DataFrame], x: str, y: str) -> Panel:
    """One column for each short label."""
    panel, axes = new_panel(name, title, x, y)
    _draw_strips(axes, groups, 0.36, across=False)
    axes.set_xticks(range(len(groups)), list(groups), size=9 if len(groups) < 8 else 7)
    axes.set_xlim(-0.6, len(groups) - 0.4)
    from_zero(axes)
    legend(axes)
    return panel


def rows_panel(name: str, title: str, groups: Mapping[str, pd.DataFrame], x: str) -> Panel:
    """One row for each long label."""
    panel, axes = new_panel(name, title, x, "", height=1.4 + 0.36 * len(groups), left=1.85)
    _draw_strips(axes, groups, 0.4, across=True)
    axes.set_yticks(range(len(groups)), list(groups), size=7.5)
    axes.set_ylim(len(groups) - 0.5, -0.5)
    axes.locator_params(axis="x", nbins=5)
    from_zero(axes, x=True, y=False)
    legend(axes)
    return panel


def scatter_panel(name: str, title: str, x: pd.Series, y: pd.Series, marked: Mapping[str, str]) -> Panel | None:
    """The series' names label the axes. `marked` has the index of the baseline and of the chosen point."""
    points = pd.DataFrame({"x": x, "y": y}).dropna()
    if points.empty:
        return None
    panel, axes = new_panel(name, title, x.name, y.name)
    drawn = points.iloc[:: -(-len(points) // _MAX_TIMELINE_DOTS)]
    axes.plot(drawn.x, drawn.y, "o", color=GREY, markersize=3.5, alpha=0.6, mew=0, label="one setting")
    for label, (marker, colour) in _MARKS.items():
        if marked[label] in points.index:
            point = points.loc[marked[label]]
            axes.plot(*point, marker, color=colour, markersize=10, markerfacecolor="none", mew=1.5, label=label)
    from_zero(axes, x=True)
    legend(axes)
    return panel


def timeline_panel(name: str, title: str, samples: pd.DataFrame, y: str) -> Panel:
    """Over `at_seconds`, with a running median."""
    panel, axes = new_panel(name, title, "time into the run (s)", y)
    for op, found in samples.groupby("op"):
        step, style = -(-len(found) // _MAX_TIMELINE_DOTS), style_of(op)
        times, trend = found.at_seconds[::step], found.value.rolling(max(9, len(found) // 15), center=True).median()
        axes.plot(times, found.value[::step], linestyle="", markersize=3, alpha=0.4, mew=0, label=op, **style)
        axes.plot(times, trend[::step], color=style["color"], linewidth=1.5)
    from_zero(axes)
    legend(axes)
    return panel
