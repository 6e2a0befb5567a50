"""What a recheck shows: whether anything has become slower, where, and what else has changed."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd

from nvmebench.commands.recheck.plan import HostResult, RecheckPlan, RecheckResult
from nvmebench.commands.recheck.speeds import STAGE, drive_speeds
from nvmebench.drive.figures import SPEED
from nvmebench.drive.report import (
    chosen_speeds,
    pages_aspect,
    setting_name,
    speed_samples,
    transfer_aspects,
    workload_fact,
)
from nvmebench.report.content import Fact, Listing, Metric, Table, number_cell
from nvmebench.report.figures import Section, rows_panel, shorten, strips_panel
from nvmebench.runs.report import (
    CONFIRMED,
    DriveSpeed,
    Report,
    is_disturbed,
    metric_labels,
    run_facts,
    subject,
)
from nvmebench.runs.run import Conclusion, Run
from nvmebench.search.samples import in_stages
from nvmebench.search.stats import Gain
from nvmebench.shell import command_line
from nvmebench.units import GIB, few_of, format_duration, format_size, format_speed

_MIN_ROWS, _MAX_ROWS = 4, 16


def _short(gain: Gain | None) -> str:
    return f"{gain.ratio:.2f}× ({gain.low:.2f}–{gain.high:.2f})" if gain else ""


def _frame(speeds: dict[str, tuple[float, ...]]) -> pd.DataFrame:
    return pd.DataFrame([(op, one / GIB) for op, of in speeds.items() for one in of], columns=["op", "value"])


def _ops(plan: RecheckPlan) -> list[str]:
    return sorted(plan.workload.weights)


def _headline(plan: RecheckPlan, best: RecheckResult) -> str:
    hosts, since = best.by_host, f"on {plan.reference.created[:10]}"
    worst, alike = hosts[0], [host.name for host in hosts if host.verdict == hosts[0].verdict]
    if worst.verdict == "inconclusive":
        return f"Inconclusive{f' for {few_of(alike)}' if hosts[1:] else ''}: {worst.reason}"
    if worst.verdict == "slower":
        known = {"reads": worst.read_gain, "writes": worst.write_gain, "works": worst.gain}
        gains = {verb: gain for verb, gain in known.items() if gain}
        are_all_slower = all(gain.high < 1 - best.tolerance_percent / 100 for gain in gains.values())
        verb = "works" if are_all_slower else min(gains, key=lambda verb: gains[verb].high)
        others = f" Also slower: {few_of(alike[1:])}." if alike[1:] else ""
        return f"Slower: {worst.name} {verb} at {gains[verb]} the speed that was measured {since}.{others}"
    lead = "Faster" if worst.verdict == "faster" else "Not slower"
    who = f"the worst of {len(hosts)} drives" if hosts[1:] else worst.name
    return f"{lead}: {who} works at {worst.gain} the speed that was measured {since}."


def _remarks(best: RecheckResult) -> list[str]:
    hosts = best.by_host
    lagging = [f"{host.name} at {_short(host.against_the_rest)}" for host in hosts if host.lags]
    remarks = [f"Lagging behind the rest: {few_of(lagging)}."] if lagging else []
    names = defaultdict(list)
    for host in hosts:
        names["; ".join(map(str, host.changes))].append(host.name)
    changed = [(text, few_of(found)) for text, found in names.items() if text]
    remarks += [
        f"What else changed{f' on {where}' if hosts[1:] else ''}: {text}." for text, where in changed[:_MAX_ROWS]
    ]
    remarks += [f"{len(changed) - _MAX_ROWS} further sets of changes are in best.json."] if changed[_MAX_ROWS:] else []
    return remarks if changed else [*remarks, "No other change was found between the two runs."]


def _rows(plan: RecheckPlan, host: HostResult) -> Iterator[tuple[str, ...]]:
    for op in _ops(plan):
        now = format_speed(getattr(host, f"{op}_bytes_per_second"), getattr(host, f"{op}_interval"))
        before = format_speed(getattr(host, f"reference_{op}_bytes_per_second"))
        yield op.capitalize(), before, now, _short(getattr(host, f"{op}_gain"))


def _table(plan: RecheckPlan, best: RecheckResult) -> Table:
    hosts = best.by_host
    if not best.processes:
        return Table((), [])
    caption = (
        f"Over {best.processes} rounds, with 95% intervals. The tolerance is {best.tolerance_percent:g}%. "
        f"Measured for {format_duration(best.measuring_seconds)} and wrote {format_size(best.written_bytes)}."
    )
    header = ("", "Before", "Now", "Now / before")
    if not hosts[1:]:
        return Table(header, list(_rows(plan, hosts[0])), caption)
    notable = [host for number, host in enumerate(hosts) if number < _MIN_ROWS or host.verdict == "slower"]
    shown = notable[:_MAX_ROWS]
    rows = [(host.name, host.verdict, *row) for host in shown for row in _rows(plan, host)]
    cut = f" These are the {len(shown)} worst of {len(hosts)} drives." if len(shown) < len(hosts) else ""
    return Table(("Drive", "Verdict", *header), rows, caption + cut)


def _next_step(run: Run[RecheckPlan], best: RecheckResult) -> str:
    worst, reference = best.by_host[0], run.plan.reference
    if worst.verdict == "slower":
        return f"Next, on {worst.host}:\n  {command_line('nvmebench', 'doctor', Path(worst.path))}"
    # A run without a stream makes a wide interval, so the first undisturbed recheck is the better reference.
    is_better = (reference.rounds == 1 or not reference.is_padded) and worst.gain and not is_disturbed(best)
    folder = run.folder if is_better else Path(reference.run)
    return f"Next time:\n  {command_line('nvmebench', 'recheck', folder)}"


def _speeds_by_host(plan: RecheckPlan, best: RecheckResult) -> list[DriveSpeed]:
    return [
        DriveSpeed(host.host, host.path, host.ranks, op, speed, getattr(host, f"{op}_interval"))
        for host in best.by_host
        for op in _ops(plan)
        if (speed := getattr(host, f"{op}_bytes_per_second"))
    ]


def _verdict_metrics(plan: RecheckPlan, best: RecheckResult) -> Iterator[Metric]:
    for host in best.by_host:
        labels, gain = metric_labels(plan, host.host, host.path), host.gain
        yield Metric("verdict", {**labels, "verdict": host.verdict}, 1)
        yield Metric("slower", labels, None if host.verdict == "inconclusive" else host.verdict == "slower")
        yield Metric("lagging", labels, host.lags if host.against_the_rest else None)
        for name, value in (("", gain.ratio), ("_low", gain.low), ("_high", gain.high)) if gain else ():
            yield Metric(f"speed_ratio{name}", labels, value)


def _listing(best: RecheckResult) -> Listing | None:
    rows = []
    for host in best.by_host:
        speeds = (host.read_bytes_per_second, host.write_bytes_per_second)
        ratios = [gain.ratio if gain else None for gain in (host.gain, host.against_the_rest)]
        figures = [*(one and one / GIB for one in speeds), *ratios]
        texts = (host.name, host.verdict, "; ".join(map(str, host.changes)))
        name, verdict, changes = ((text, text) for text in texts)
        rows.append([name, verdict, *map(number_cell, figures), changes])
    header = (
        "Drive",
        "Verdict",
        "Read GiB/s",
        "Write GiB/s",
        "Now / before",
        "Against the others",
        "What else changed",
    )
    return Listing(header, rows, "All drives", "The worst come first.") if rows[1:] else None


def _speeds_section(run: Run[RecheckPlan], best: RecheckResult) -> Section:
    found = drive_speeds(in_stages(run.samples, STAGE), run.places, _ops(run.plan))
    drives, worst = {(one.place.host, one.place.path): one for one in found}, best.by_host[0]
    now, panels = drives[worst.host, worst.path], []
    if best.processes and (before := run.plan.reference.counterpart(now.place, now.ranks)):
        groups = {"before": _frame(before.speeds), "now": _frame(now.speeds)}
        panels.append(strips_panel("recheck", shorten(worst.name, 44), groups, "", SPEED))
    if best.processes and len(drives) > 1:
        rows = {
            f"{number}: {shorten(host.host, 18)}\n{shorten(host.path, 24)}": _frame(drives[host.host, host.path].speeds)
            for number, host in enumerate(best.by_host[:_MAX_ROWS], 1)
        }
        panels.append(rows_panel("hosts", "Each drive, the worst first", rows, SPEED))
    return Section("Before and now", "Each dot is one round, and each bar a median.", panels)


def report(conclusion: Conclusion[RecheckPlan, RecheckResult]) -> Report:
    run, plan, best = conclusion.run, conclusion.run.plan, conclusion.best
    setting, samples = setting_name(plan.baseline), speed_samples(run)
    reference = Fact("Reference", f"{plan.reference.run}, of {plan.reference.created}")
    return Report(
        run=run,
        best=best,
        headline=_headline(plan, best),
        tone=best.verdict,
        remarks=_remarks(best),
        table=_table(plan, best),
        next_step=lambda best_path: _next_step(run, best),
        subject=subject(run, f"the {plan.workload.name} workload with {setting}"),
        sections=[partial(_speeds_section, run, best)],
        listing=partial(_listing, best),
        facts=run_facts(run, reference, workload_fact(plan)),
        verdict_metrics=list(_verdict_metrics(plan, best)),
        aspects={
            **transfer_aspects(conclusion, setting_name),
            "baseline": None,
            "way of measuring": CONFIRMED,
            **pages_aspect(best),
        },
        chosen_name=setting,
        chosen_figures=chosen_speeds(best),
        samples_by_role={"chosen": samples[samples.stage == STAGE]},
        quantity=SPEED,
        drive_speeds=_speeds_by_host(plan, best),
    )
