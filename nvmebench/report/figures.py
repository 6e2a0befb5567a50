"""The figures of one run, in the order of the page."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from nvmebench.checkpoint import methods
from nvmebench.report.canvas import (
    GREY,
    OP_STYLES,
    Panel,
    Section,
    from_zero,
    legend,
    new_panel,
    shorten,
    strip,
    styled,
)
from nvmebench.report.frames import ranks_frame
from nvmebench.report.heatmaps import heat_maps
from nvmebench.runs.conclusion import Conclusion
from nvmebench.search.protocol import SEARCH_STAGES
from nvmebench.settings import on_libaio
from nvmebench.units import GIB, short_size

_SPEED = "speed (GiB/s)"
_AXES = {
    "block_size": "block size (bytes)",
    "queue_depth": "queue depth",
    "intra_op_parallelism": "parallelism (threads)",
    "single_submit": "single_submit",
    "overlap_events": "overlap_events",
}
_MOST_GROUPS = 9
_MOST_DOTS = 400
_MOST_ROWS = 32
_LATENCY_SAMPLES = 10


def _thinned(values: Any) -> Any:
    """Evenly spaced ranks of a crowd too large to draw, which keeps its extremes and its median."""
    values = np.asarray(values)
    return (
        values
        if len(values) <= _MOST_DOTS
        else np.random.default_rng(0).permutation(np.quantile(values, np.linspace(0, 1, _MOST_DOTS)))
    )


def _strips(name: str, title: str, x: str, groups: Mapping[str, pd.DataFrame]) -> Panel:
    panel, axes = new_panel(name, title, x, _SPEED)
    ops = [op for op in OP_STYLES if any((group.op == op).any() for group in groups.values())]
    for index, op in enumerate(ops):
        found = [(i, group.bytes_per_second[group.op == op] / GIB) for i, group in enumerate(groups.values())]
        for order, (position, speeds) in enumerate((i, speeds) for i, speeds in found if len(speeds)):
            strip(axes, position + 0.36 * (index - (len(ops) - 1) / 2), _thinned(speeds), op, label=order == 0)
    axes.set_xticks(range(len(groups)), list(groups), size=9 if len(groups) < 8 else 7)
    axes.set_xlim(-0.6, len(groups) - 0.4)
    from_zero(axes)
    legend(axes)
    return panel


def rows_panel(name: str, title: str, groups: Mapping[str, pd.DataFrame], x: str = _SPEED) -> Panel:
    """One row for each long label. Frames have `op`, and the quantity to draw in `value`."""
    panel, axes = new_panel(name, title, x, "", height=1.4 + 0.36 * len(groups), left=1.85)
    labelled: set[str] = set()
    for position, group in enumerate(groups.values()):
        for index, op in enumerate(OP_STYLES):
            values = _thinned(group.value[group.op == op])
            strip(axes, position + 0.4 * index - 0.2, values, op, label=op not in labelled, across=True)
            labelled |= {op} if len(values) else set()
    axes.set_yticks(range(len(groups)), list(groups), size=7.5)
    axes.set_ylim(len(groups) - 0.5, -0.5)
    axes.locator_params(axis="x", nbins=5)
    from_zero(axes, x=True, y=False)
    legend(axes)
    return panel


def _duel(samples: pd.DataFrame, stage: str, title: str, names: tuple[str, str]) -> list[Panel]:
    taken = samples[samples.stage == stage]
    groups = {name: taken[taken.side == side] for name, side in zip(names, ("baseline", "challenger"), strict=True)}
    return [_strips(stage, title, "", groups)] if len(taken) else []


def _factors(searched: pd.DataFrame) -> list[Panel]:
    medians = searched.groupby(["setting", "op", *_AXES], as_index=False).bytes_per_second.median()
    panels = []
    for column, label in _AXES.items():
        values = sorted(set(medians[column]))
        values = values[:: -(-len(values) // _MOST_GROUPS) or 1]
        names = [short_size(value) if column == "block_size" else str(value).lower() for value in values]
        groups = {name: medians[medians[column] == value] for name, value in zip(names, values, strict=True)}
        if len(groups) > 1:
            panels.append(_strips(column.replace("_", "-"), f"Speed by {label.partition(' (')[0]}", label, groups))
    return panels


def _scatter(
    name: str, title: str, x: tuple[str, pd.Series], y: tuple[str, pd.Series], conclusion: Conclusion
) -> list[Panel]:
    points = pd.DataFrame({"x": x[1], "y": y[1]}).dropna()
    if points.empty:
        return []
    panel, axes = new_panel(name, title, x[0], y[0])
    axes.plot(points.x, points.y, "o", color=GREY, markersize=3.5, alpha=0.6, mew=0, label="one setting")
    marks = (
        ("baseline", conclusion.run.plan.baseline, "s", "#D55E00"),
        ("chosen", conclusion.best.key, "*", "#0072B2"),
    )
    for label, key, marker, colour in marks:
        if key in points.index:
            axes.plot(
                *points.loc[key], marker, color=colour, markersize=10, markerfacecolor="none", mew=1.5, label=label
            )
    from_zero(axes, x=True)
    legend(axes)
    return [panel]


def _trade_offs(table: pd.DataFrame, conclusion: Conclusion) -> list[Panel]:
    read, write = (table[f"{op}_bytes_per_second"] / GIB for op in ("read", "write"))
    seconds = sum(
        weight / (read if op == "read" else write) for op, weight in conclusion.run.plan.workload.weights.items()
    )
    cpu = ("CPU cost (seconds per GiB)", table.cpu_seconds_per_byte * GIB)
    return [
        *_scatter("read-write", "Read against write", (f"read {_SPEED}", read), (f"write {_SPEED}", write), conclusion),
        *_scatter("cpu", "Speed against CPU cost", cpu, (f"workload {_SPEED}", 1 / seconds), conclusion),
    ]


def _timeline(name: str, title: str, samples: pd.DataFrame) -> list[Panel]:
    if samples.empty:
        return []
    panel, axes = new_panel(name, title, "time into the run (s)", _SPEED)
    for op, found in samples.groupby("op"):
        speeds, step = found.bytes_per_second / GIB, -(-len(found) // (4 * _MOST_DOTS))
        axes.plot(
            found.at_seconds[::step],
            speeds[::step],
            linestyle="",
            markersize=3,
            alpha=0.4,
            mew=0,
            label=op,
            **OP_STYLES[op],
        )
        trend = speeds.rolling(max(9, len(found) // 15), center=True).median()
        axes.plot(found.at_seconds[::step], trend[::step], color=OP_STYLES[op]["color"], linewidth=1.5)
    from_zero(axes)
    legend(axes)
    return [panel]


def _latencies(samples: pd.DataFrame) -> list[Panel]:
    groups = [
        item for item in samples[samples.stage == "confirm"].groupby(["side", "op"]) if len(item[1]) >= _LATENCY_SAMPLES
    ]
    if not groups:
        return []
    panel, axes = new_panel("latency", "Time for one pass", "percentile", "time (ms)")
    for (side, op), found in groups:
        # The highest percentile shown still has a sample beyond it.
        points = [point for point in (10, 25, 50, 75, 90, 95, 99) if len(found) * (100 - point) >= 100]
        times = np.percentile(found.seconds / found.repeats * 1000, points)
        line = "--" if side == "baseline" else "-"
        axes.plot(points, times, linestyle=line, markersize=3.5, label=op if line == "-" else None, **OP_STYLES[op])
    from_zero(axes)
    legend(axes)
    return [panel]


def _ranks(conclusion: Conclusion) -> list[Panel]:
    frame = ranks_frame(conclusion.run)
    if conclusion.run.plan.ranks < 2 or frame.empty:
        return []
    frame = frame.assign(value=frame.bytes_per_second / GIB)
    chosen = frame[frame.setting == conclusion.best.key]
    frame = chosen if len(chosen) else frame
    panels = []
    for name, keys in (("ranks", ["rank", "host", "path"]), ("hosts", ["host"])):
        groups = {
            f"rank {key[0]}, {shorten(key[1], 14)}\n{shorten(key[2], 24)}"
            if name == "ranks"
            else f"{i}: {shorten(key[0], 20)}": found
            for i, (key, found) in enumerate(frame.groupby(keys))
        }
        slowest = sorted(groups, key=lambda label: groups[label].value.median())[:_MOST_ROWS]
        title = f"A rank's speed, by {name[:-1]}" + f" (slowest {_MOST_ROWS})" * (len(groups) > _MOST_ROWS)
        if len(groups) > 1:
            panels.append(rows_panel(name, title, {label: groups[label] for label in groups if label in slowest}))
    return panels


def _checkpoint_panels(samples: pd.DataFrame, conclusion: Conclusion) -> list[Panel]:
    samples = samples[samples.stage != "calibrate"]
    saves = samples[samples.op == "write"]
    if saves.empty:
        return []
    labels = {key: methods.describe(key).replace("save, ", "save,\n") for key in conclusion.run.plan.settings}
    labels |= {methods.CEILING: "aio_handle\n(the drive's ceiling)", methods.FAST_WRITER: "DDP, FastFileWriter"}
    frames = {
        ("checkpoint", "Saving until durable (write), and loading (read)"): samples.assign(value=samples.seconds),
        ("blocked", "Time that a save blocks training"): saves.assign(value=saves.blocked_seconds),
    }
    return [
        rows_panel(*names, {labels[key]: found for key, found in frame.groupby("setting")}, "time (s)")
        for names, frame in frames.items()
    ]


def run_sections(conclusion: Conclusion, samples: pd.DataFrame, table: pd.DataFrame) -> list[Section]:
    """Only those that the run has data for."""
    best, samples = conclusion.best, samples[samples.error.isna()]
    searched = samples[samples.stage.isin(SEARCH_STAGES)]
    winner = "winner" if best.verdict == "improved" else "challenger"
    dots = "Each dot is one sample, and each bar a median."
    with styled():
        duel = _duel(samples, "confirm", f"Baseline against {winner}", ("baseline", winner))
        sections = [Section(f"Baseline against {winner}", f"Fresh samples, taken in alternating pairs. {dots}", duel)]
        if best.kind == "checkpoint":
            sections.append(Section("All methods", dots, _checkpoint_panels(samples, conclusion)))
        elif len(searched):
            caption = "Each dot is one setting's median. A race writes mostly with settings that look good."
            sections.append(heat_maps(table, best))
            sections.append(
                Section("Which setting matters", caption, _factors(searched) + _trade_offs(table, conclusion))
            )
        # Confirming against a slow baseline would look like a drive that keeps stalling.
        ordinary = samples[samples.stage.isin(["screen", "race", "grid", "confirm"]) & (samples.side != "baseline")]
        over_time = _timeline("timeline", "Speed over the run", ordinary)
        over_time += _timeline("sustained", "The sustained run", samples[samples.stage == "sustain"]) + _latencies(
            samples
        )
        caption = "Lines follow the median. A fall means drift, heat or a full write cache. Dashed is the baseline."
        pages = samples[samples.setting == on_libaio(best.key or "")]
        mode = f"gds_handle\n({best.gds.mode if best.gds else ''})"
        trials = _duel(samples, "paths", "gds_handle against the bounce path", ("bounce path", mode))
        trials += _duel(pages, "pages", "Huge pages, with the chosen setting", ("ordinary pages", "huge pages"))
        sections += [
            Section("Over the run", caption, over_time),
            Section("Ranks and hosts", f"The slowest rank sets the score. {dots}", _ranks(conclusion)),
            Section("In separate processes", "Each dot is one process, and each bar a median.", trials),
        ]
    return [section for section in sections if section.panels]
