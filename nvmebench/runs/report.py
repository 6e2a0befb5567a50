"""What one run shows, in the terminal and in files, and the parts that all kinds of run have in common.

Each kind of run has a function `report(conclusion)` that builds its `Report` from these parts.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import pandas as pd

from nvmebench.findings import Finding
from nvmebench.report.content import Content, Fact, Listing, Metric, Table
from nvmebench.report.figures import DOTS, Panel, Section, draw_sections, shorten, strips_panel
from nvmebench.runs.best import Interval, Result
from nvmebench.runs.frames import ranks_frame, samples_frame
from nvmebench.runs.plan import Plan
from nvmebench.runs.run import Conclusion, Run
from nvmebench.search.samples import SIDES
from nvmebench.shell import command_line
from nvmebench.units import few_of, format_duration

STEP_TIME = "time for one step (s)"
CONFIRMED = "confirmed on fresh samples"
_MAX_ROWS, _LABEL_CHARACTERS = 32, 24
# Gives a candidate's name for people, from its key.
NameOf = Callable[[str], str]


@dataclass(frozen=True)
class DriveSpeed:
    host: str
    path: str
    ranks: int
    op: str
    bytes_per_second: float
    interval: Interval | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Report:
    """What takes long to make is a function, which printing the result never calls."""

    run: Run[Any]
    best: Result

    # In the terminal and on the page.
    headline: str
    # The headline's colour: the verdict, unless the headline is about something else.
    tone: str
    # Further results, a sentence each.
    remarks: Sequence[str] = ()
    table: Table

    # Only in the terminal. `next_step` comes last, and is given best.json's path, or None if that could not be written.
    next_step: Callable[[Path | None], str] = lambda best_path: ""
    # What --json prints beside best.json's fields.
    json_fields: Mapping[str, Any] = field(default_factory=dict)

    # Only on the page. `blocks` are titled texts to copy, and `listing` has every candidate.
    subject: list[Fact]
    blocks: Sequence[tuple[str, str]] = ()
    sections: Sequence[Callable[[], Section]] = ()
    listing: Callable[[], Listing | None] = lambda: None
    facts: list[Fact]

    # Only in other files: further figures, and the CSV files other than samples.csv, by name.
    further_sections: Sequence[Callable[[], Section]] = ()
    frames: Callable[[Run[Any]], dict[str, pd.DataFrame]] = lambda run: {"ranks": ranks_frame(run)}
    # If there are any, they replace the metric for the run's verdict.
    verdict_metrics: Sequence[Metric] = ()

    # Beside other runs. `aspects` must be equal for two runs' figures to mean the same, and None equals anything.
    aspects: Mapping[str, object]
    chosen_name: str
    # By column heading.
    chosen_figures: Mapping[str, str]
    # The samples of the baseline and of the chosen candidate, and the axis label for their `value`.
    samples_by_role: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    quantity: str = STEP_TIME
    drive_speeds: Sequence[DriveSpeed] = ()

    def content(self, deadline: float = math.inf) -> Content:
        """Draw the page. No figure is begun after `deadline`, a time on time.monotonic()."""
        sections, missing = draw_sections(self.sections, deadline)
        return Content(
            headline=self.headline,
            tone=self.tone,
            subject=self.subject,
            remarks=self.remarks,
            blocks=self.blocks,
            findings=[*self.best.findings, *missing],
            table=self.table,
            sections=sections,
            facts=self.facts,
            listing=self.listing(),
        )


def warnings_of(best: Result) -> list[Finding]:
    return [finding for finding in best.findings if finding.severity in ("warning", "error")]


def is_disturbed(best: Result) -> bool:
    """The run has warnings about more than what kind of drive it ran on."""
    return any(warning.key != "drive" for warning in warnings_of(best))


def start_time(plan: Plan) -> datetime | None:
    with suppress(ValueError):
        return datetime.fromisoformat(plan.created).astimezone(timezone.utc)
    return None


def start_date(plan: Plan) -> str:
    began = start_time(plan)
    return f"{began:%Y-%m-%d %H:%M} UTC" if began else plan.created


def metric_labels(plan: Plan, host: str, path: str, **others: str) -> dict[str, str]:
    return {"kind": plan.kind, "host": host, "path": path, **others}


def chosen_key(conclusion: Conclusion[Any, Any]) -> str:
    key: str = conclusion.best.key or conclusion.run.plan.baseline
    return key


def verdict_headline(conclusion: Conclusion[Any, Any], name_of: NameOf) -> str:
    """For a run that searched among candidates, and then compared its leader with the baseline."""
    best, confirmation, ranking = conclusion.best, conclusion.confirmation, conclusion.ranking
    key = chosen_key(conclusion)
    chosen = name_of(key)
    if confirmation is None:
        is_measured = ranking.measured() or (key in ranking.rows and ranking.speeds(key))
        leads = is_measured and key not in best.disqualified
        return f"Unconfirmed: {chosen} leads, but that may be luck." if leads else "Unconfirmed: nothing leads yet."
    gain = confirmation.gain
    if best.verdict == "improved":
        return f"Use {chosen}: it is {gain} as fast as the baseline."
    if confirmation.keys["challenger"] == best.key:
        return f"Keep the baseline, {chosen}: no other candidate differed from it. Against itself, it measured {gain}."
    doubt = ", so a gain of 10% is still possible" if gain.inconclusive else ""
    return f"Keep the baseline, {chosen}: the best challenger measured {gain}{doubt}."


def side_labels(best: Result) -> tuple[str, str]:
    return "baseline", "winner" if best.verdict == "improved" else "challenger"


def subject(run: Run[Any], job: str, hosts: str | None = None, drives: str | None = None) -> list[Fact]:
    """`job` is the job in a few words. Hosts and drives are by default those where the ranks ran."""
    places = run.places
    texts = {
        "Host": few_of(place.host for place in places) if hosts is None else hosts,
        "Drive": few_of(f"{place.path} ({place.drive.brief})" for place in places) if drives is None else drives,
        "Date": start_date(run.plan),
        "Job": job,
    }
    return [Fact(name, text) for name, text in texts.items() if text]


def run_facts(run: Run[Any], *own: Fact) -> list[Fact]:
    """The machine and the command, with the facts of this kind of run near the top."""
    plan, places = run.plan, run.places
    facts = [Fact("Started", plan.created), *own, Fact("Ranks", str(plan.ranks))]
    for place in places:
        facts += [
            Fact("Machine", ", ".join(filter(None, [f"{place.host}: {place.cpus} CPUs", place.gpu]))),
            Fact("Drive", f"{place.host}:{place.path} is {place.drive}, {place.drive.sector_bytes}-byte sectors"),
            *(Fact("Health", f"{place.host}: {health}") for health in place.health),
            Fact("Versions", ", ".join(f"{name} {version}" for name, version in place.versions.items())),
        ]
    if nodes := [f"rank {place.rank}: {place.numa_node}" for place in places if place.numa_node is not None]:
        facts.append(Fact("NUMA nodes", ", ".join(nodes)))
    name = f"Command (under {plan.launcher})" if plan.launcher else "Command"
    return [*dict.fromkeys(facts), Fact(name, command_line("nvmebench", *plan.command), is_code=True)]


def run_aspects(conclusion: Conclusion[Any, Any], name_of: NameOf) -> dict[str, object]:
    run, best = conclusion.run, conclusion.best
    versions = (place.versions.get("deepspeed") for place in run.places)
    return {
        "number of ranks": best.ranks,
        "baseline": name_of(run.plan.baseline),
        "way of measuring": CONFIRMED if conclusion.confirmation else "not confirmed, so probably too high",
        "host": best.host or "unknown",
        "DeepSpeed version": next(versions, "unknown"),
    }


def step_samples(run: Run[Any]) -> pd.DataFrame:
    """The samples that did not fail, with the time for one step as their `value`."""
    samples = samples_frame(run)
    good = samples[samples.error.isna()]
    return good.assign(value=good.seconds / good.steps)


def _samples_of(conclusion: Conclusion[Any, Any], samples: pd.DataFrame, key: str) -> pd.DataFrame:
    """Those that a candidate's figures are taken from: the confirmation's, if it was confirmed."""
    own, confirmation = samples[samples.setting == key], conclusion.confirmation
    return own[own.stage == "confirm"] if confirmation and key in confirmation.keys.values() else own


def samples_by_role(conclusion: Conclusion[Any, Any], samples: pd.DataFrame) -> dict[str, pd.DataFrame]:
    roles = {conclusion.run.plan.baseline: "baseline", chosen_key(conclusion): "chosen"}
    return {role: _samples_of(conclusion, samples, key) for key, role in roles.items()}


def median_step(conclusion: Conclusion[Any, Any], samples: pd.DataFrame, key: str) -> str:
    times = _samples_of(conclusion, samples, key).value.dropna()
    return format_duration(times.median()) if len(times) else "not measured"


def pair_panels(samples: pd.DataFrame, stage: str, title: str, labels: Sequence[str], quantity: str) -> list[Panel]:
    """The two sides of a stage's latest comparison, if it has begun."""
    taken = samples[samples.stage == stage]
    if taken.empty:
        return []
    sides = [taken[taken.side == side] for side in SIDES]
    latest = [side[side.setting == side.setting.iloc[-1]] if len(side) else side for side in sides]
    if labels[0] == labels[1]:
        labels = (f"{labels[0]} (1)", f"{labels[1]} (2)")
    return [strips_panel(stage, title, dict(zip(labels, latest, strict=True)), "", quantity)]


def confirmation_section(
    best: Result, samples: pd.DataFrame, quantity: str, labels: tuple[str, str] | None = None
) -> Section:
    title = f"Baseline against {side_labels(best)[1]}"
    short_labels = [shorten(label, _LABEL_CHARACTERS) for label in labels or side_labels(best)]
    panels = pair_panels(samples, "confirm", title, short_labels, quantity)
    return Section(title, f"Fresh samples, taken in alternating pairs. {DOTS}", panels)
