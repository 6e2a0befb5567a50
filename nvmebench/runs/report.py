"""What the report of one run shows, in the terminal and in files. An experiment overrides what it can say better."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, Generic

import pandas as pd

from nvmebench.findings import Finding
from nvmebench.report.canvas import Panel, Section, shorten, styled
from nvmebench.report.content import Content, Fact, Listing, Table
from nvmebench.report.figures import rows_panel, strips_panel
from nvmebench.report.prometheus import Metric
from nvmebench.runs.best import Interval, R
from nvmebench.runs.conclusion import Conclusion
from nvmebench.runs.frames import ranks_frame, samples_frame
from nvmebench.runs.plan import P
from nvmebench.search.samples import SEARCH_STAGES, SIDES
from nvmebench.shell import command_line
from nvmebench.units import few_of, format_duration

DOTS = "Each dot is one sample, and each bar a median."
CONFIRMED = "confirmed on fresh samples"
_MAX_ROWS, _LABEL_CHARACTERS = 32, 24
# Those of best.json's fields that stand for a run among others.
_SUMMARY = (
    *("kind", "verdict", "key", "gain", "host", "nvme_path", "ranks", "hosts", "findings"),
    *("read_bytes_per_second", "write_bytes_per_second", "read_interval", "write_interval"),
    *("step_seconds", "peak_ram_bytes", "by_host"),
)


@dataclass(frozen=True)
class DriveSpeed:
    host: str
    path: str
    ranks: int
    op: str
    bytes_per_second: float
    interval: Interval | None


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


class RunReport(Generic[P, R]):
    # The axis label for `values`.
    quantity = "time for one step (s)"

    def __init__(self, conclusion: Conclusion[P, R]) -> None:
        self.conclusion, self.run = conclusion, conclusion.run
        self.plan, self.best = conclusion.run.plan, conclusion.best

    def name_of(self, key: str) -> str:
        return key

    def values(self, samples: pd.DataFrame) -> pd.Series:
        """The quantity that the figures show."""
        return samples.seconds / samples.steps

    @cached_property
    def samples(self) -> pd.DataFrame:
        return samples_frame(self.run, self.conclusion.experiment.values_of)

    @cached_property
    def good_samples(self) -> pd.DataFrame:
        """Those that did not fail, with their `value`."""
        good = self.samples[self.samples.error.isna()]
        return good.assign(value=self.values(good))

    def samples_of(self, key: str) -> pd.DataFrame:
        """Those that its figures are taken from: the confirmation's, if it was confirmed."""
        own, confirmation = self.good_samples[self.good_samples.setting == key], self.conclusion.confirmation
        return own[own.stage == "confirm"] if confirmation and key in confirmation.keys.values() else own

    def headline(self) -> str:
        best, confirmation, ranking = self.best, self.conclusion.confirmation, self.conclusion.ranking
        key = best.key or self.plan.baseline
        chosen = self.name_of(key)
        if confirmation is None:
            is_measured = ranking.measured() or (key in ranking.rows and ranking.speeds(key))
            leads = is_measured and key not in best.disqualified
            return f"Unconfirmed: {chosen} leads, but that may be luck." if leads else "Unconfirmed: nothing leads yet."
        gain = confirmation.gain
        if best.verdict == "improved":
            return f"Use {chosen}: it is {gain} as fast as the baseline."
        if confirmation.keys["challenger"] == best.key:
            return f"Keep the baseline, {chosen}: nothing differed from it, and it measured {gain} against itself."
        doubt = ", so a gain of 10% is still possible" if gain.inconclusive else ""
        return f"Keep the baseline, {chosen}: the best challenger measured {gain}{doubt}."

    def tone(self) -> str:
        return str(self.best.verdict)

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.best.findings if finding.severity in ("warning", "error")]

    @property
    def is_disturbed(self) -> bool:
        """It has warnings about more than what kind of drive it ran on."""
        return any(warning.key != "drive" for warning in self.warnings)

    @cached_property
    def began(self) -> datetime | None:
        with suppress(ValueError):
            return datetime.fromisoformat(self.plan.created).astimezone(timezone.utc)
        return None

    @property
    def date(self) -> str:
        return f"{self.began:%Y-%m-%d %H:%M} UTC" if self.began else self.plan.created

    def job(self) -> str:
        """In a few words."""
        return self.plan.kind

    def subject(self) -> list[Fact]:
        places = self.run.machine.places
        drives = (f"{place.path} ({place.drive.brief})" for place in places)
        texts = {"Host": few_of(place.host for place in places), "Drive": few_of(drives), "Date": self.date}
        return [Fact(name, text) for name, text in {**texts, "Job": self.job()}.items() if text]

    def summary(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self.best).items() if name in _SUMMARY}
        return {"run": self.run.folder, "created": self.plan.created, "headline": self.headline(), **fields}

    def drive_speeds(self) -> list[DriveSpeed]:
        return []

    def labels(self, host: str | None = None, path: str | None = None, **others: str) -> dict[str, str]:
        """Those of a metric. By default it is about where rank 0 ran."""
        where = {"host": host or self.best.host or "", "path": path or self.best.nvme_path or ""}
        return {"kind": self.plan.kind, **where, **others}

    def own_metrics(self) -> Iterator[Metric]:
        yield Metric("verdict", self.labels(verdict=self.best.verdict), 1)

    def remarks(self) -> list[str]:
        """Further results, a sentence each."""
        return []

    def side_labels(self) -> tuple[str, str]:
        return "baseline", "winner" if self.best.verdict == "improved" else "challenger"

    def _speeds(self, key: str) -> dict[str, str]:
        medians = self.samples_of(key).groupby("op").value.median()
        ops = self.conclusion.experiment.cost_model().weights
        return {op.capitalize(): format_duration(medians[op]) if op in medians else "not measured" for op in ops}

    def chosen_speeds(self) -> dict[str, str]:
        """By column heading, for a table of several runs."""
        return self._speeds(self.best.key or self.plan.baseline)

    def table(self) -> Table:
        confirmation = self.conclusion.confirmation
        if confirmation:
            entries = [(role, confirmation.keys[side]) for role, side in zip(self.side_labels(), SIDES, strict=True)]
            caption = f"Medians of {confirmation.pairs} fresh, interleaved pairs."
        else:
            entries, caption = [("leader", self.best.key or self.plan.baseline)], "Medians of the samples so far."
        rows = [(role, self.name_of(key), *self._speeds(key).values()) for role, key in entries]
        return Table(("", "Candidate", *self.chosen_speeds()), rows, caption)

    def blocks(self) -> list[tuple[str, str]]:
        """Titled text to copy, at the top of the page."""
        return []

    def next_step(self, best_path: Path | None) -> str:
        """What the terminal shows last. `best_path` is None if best.json could not be written."""
        return ""

    def json_fields(self) -> dict[str, Any]:
        """What --json prints beside best.json's fields."""
        return {}

    def own_facts(self) -> list[Fact]:
        return []

    def facts(self) -> list[Fact]:
        plan, places = self.plan, self.run.machine.places
        facts = [Fact("Started", plan.created), *self.own_facts(), Fact("Ranks", str(plan.ranks))]
        for place in places:
            facts += [
                Fact("Machine", ", ".join(filter(None, [f"{place.host}: {place.cpus} CPUs", place.gpu]))),
                Fact("Drive", f"{place.host}:{place.path} is {place.drive}, {place.drive.sector_bytes}-byte sectors"),
                *(Fact("Health", f"{place.host}: {health}") for health in place.health),
                Fact("Versions", ", ".join(f"{name} {version}" for name, version in place.versions.items())),
            ]
        if nodes := [f"rank {place.rank}: {place.numa_node}" for place in places if place.numa_node is not None]:
            facts.append(Fact("NUMA nodes", ", ".join(nodes)))
        name = f"Command (under {plan.launched_by})" if plan.launched_by else "Command"
        return [*dict.fromkeys(facts), Fact(name, command_line("nvmebench", *plan.command), is_code=True)]

    def aspects(self) -> dict[str, object]:
        """What must be equal for two runs' figures to mean the same. None goes with anything."""
        versions = (place.versions.get("deepspeed") for place in self.run.machine.places)
        confirmed = self.conclusion.confirmation
        return {
            "number of ranks": self.best.ranks,
            "baseline": self.name_of(self.plan.baseline),
            "way of measuring": CONFIRMED if confirmed else "unconfirmed, so flattered",
            "host": self.best.host or "unknown",
            "DeepSpeed version": next(versions, "unknown"),
        }

    def frames(self) -> dict[str, pd.DataFrame]:
        """The CSV files, by name."""
        return {"samples": self.samples, "ranks": ranks_frame(self.run)}

    def listing(self) -> Listing | None:
        """Every candidate, at the end of the page."""
        return None

    def sections(self) -> list[Callable[[], Section]]:
        return [self.confirmation_section, self.candidates_section]

    def further_sections(self) -> list[Callable[[], Section]]:
        """Figures that are no part of the page, and only written as image files."""
        return []

    def pair_panels(self, samples: pd.DataFrame, stage: str, title: str, labels: tuple[str, str]) -> list[Panel]:
        """The two sides of a stage's latest comparison, if it has begun."""
        taken = samples[samples.stage == stage]
        sides = [taken[taken.side == side] for side in SIDES]
        latest = [side[side.setting == side.setting.iloc[-1]] if len(side) else side for side in sides]
        if labels[0] == labels[1]:
            labels = (f"{labels[0]} (1)", f"{labels[1]} (2)")
        return (
            [strips_panel(stage, title, dict(zip(labels, latest, strict=True)), "", self.quantity)]
            if len(taken)
            else []
        )

    def confirmation_section(self) -> Section:
        first, second = (shorten(label, _LABEL_CHARACTERS) for label in self.side_labels())
        title = "Baseline against " + ("winner" if self.best.verdict == "improved" else "challenger")
        panels = self.pair_panels(self.good_samples, "confirm", title, (first, second))
        return Section(title, f"Fresh samples, taken in alternating pairs. {DOTS}", panels)

    def candidates_section(self) -> Section:
        searched = self.good_samples[self.good_samples.stage.isin(SEARCH_STAGES)]
        leaders = enumerate(self.conclusion.ranking.measured()[:_MAX_ROWS], 1)
        groups = {
            f"{place}: {shorten(self.name_of(one.key), _LABEL_CHARACTERS)}": searched[searched.setting == one.key]
            for place, one in leaders
        }
        panels = [rows_panel("candidates", "The search's samples, best first", groups, self.quantity)] if groups else []
        return Section("Candidates", DOTS, panels, folded=True)

    def content(self, deadline: float = math.inf) -> Content:
        sections, missing = draw_sections(self.sections(), deadline)
        return Content(
            headline=self.headline(),
            tone=self.tone(),
            subject=self.subject(),
            remarks=self.remarks(),
            blocks=self.blocks(),
            findings=[*self.best.findings, *missing],
            table=self.table(),
            sections=sections,
            facts=self.facts(),
            listing=self.listing(),
        )
