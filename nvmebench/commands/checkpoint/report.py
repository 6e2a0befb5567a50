"""What the report of a checkpoint run shows."""

from contextlib import suppress
from functools import cache, partial
from statistics import median

import pandas as pd
from packaging.version import InvalidVersion, Version

from nvmebench.commands.checkpoint.command import CheckpointPlan
from nvmebench.commands.checkpoint.methods import CEILING, method_of, snippet
from nvmebench.drive.best import Best
from nvmebench.drive.figures import SPEED, ranks_section, time_section
from nvmebench.drive.report import (
    chosen_speeds,
    roles_of,
    settings_frame,
    settings_listing,
    speed_samples,
    transfer_aspects,
    workload_fact,
)
from nvmebench.report.content import Table
from nvmebench.report.figures import DOTS, Section, rows_panel
from nvmebench.runs.frames import ranks_frame
from nvmebench.runs.report import (
    Report,
    chosen_key,
    confirmation_section,
    run_facts,
    samples_by_role,
    subject,
    verdict_headline,
)
from nvmebench.runs.run import Conclusion, Run
from nvmebench.search.samples import Sample, in_stages
from nvmebench.units import counted, format_size, format_speed


def _name_of(key: str) -> str:
    return method_of(key).name


def _samples_of(conclusion: Conclusion[CheckpointPlan, Best], key: str, op: str) -> list[Sample]:
    """The confirmation's samples where there are any, since the search's own make its winner look too fast."""
    if key in conclusion.ranking.failed:
        return []
    confirmation = conclusion.confirmation
    pools = (confirmation.samples if confirmation else [], in_stages(conclusion.run.samples, "grid"))
    found = ([s for s in pool if (s.request.key, s.request.op) == (key, op) and not s.error] for pool in pools)
    return next(filter(None, found), [])


def _remarks(conclusion: Conclusion[CheckpointPlan, Best]) -> list[str]:
    saves, chosen_speed = _samples_of(conclusion, CEILING.key, "write"), conclusion.best.write_bytes_per_second
    if not saves or not chosen_speed:
        return []
    ratio = median(sample.bytes_per_second for sample in saves) / chosen_speed
    if ratio <= 1:
        return ["DeepNVMe could add nothing: aio_handle writes the same tensors no faster."]
    return [f"DeepNVMe could add at most {ratio:.1f}×: aio_handle writes the same tensors that much faster."]


def _table(conclusion: Conclusion[CheckpointPlan, Best]) -> Table:
    plan, rows = conclusion.run.plan, []
    for key in plan.settings:
        saves, loads = _samples_of(conclusion, key, "write"), _samples_of(conclusion, key, "read")
        if saves and loads:
            blocked = [sample.blocked_seconds or sample.seconds for sample in saves]
            times = (blocked, [sample.seconds for sample in saves], [sample.seconds for sample in loads])
            speed = format_speed(median(sample.bytes_per_second for sample in saves))
            role = next(iter(roles_of(plan, conclusion.best, key)), "")
            rows.append((role, _name_of(key), *(f"{median(values):.3f} s" for values in times), speed))
    caption = "Medians. Blocked is how long training waits; durable is when the data is synced. Loads start uncached."
    return Table(("", "Method", "Blocked", "Durable", "Load", "Save speed"), rows, caption)


def _measured_deepspeed(run: Run[CheckpointPlan]) -> Version | None:
    with suppress(LookupError, InvalidVersion):
        return Version(run.places[0].versions["deepspeed"])
    return None


def _snippets(conclusion: Conclusion[CheckpointPlan, Best]) -> list[tuple[str, str]]:
    """Python for the chosen way of saving, and for the leader among those for the other kind of job."""
    run, best = conclusion.run, conclusion.best
    chosen = method_of(best.chosen.key)
    ranked = (method_of(candidate.key) for candidate in conclusion.ranking.measured())
    titles = {} if chosen.key in best.disqualified else {chosen: "Python to use"}
    if other := next((method for method in ranked if method.job != chosen.job), None):
        titles[other] = f"If your job uses {other.job}"
    code = partial(snippet, aio=run.plan.checkpoint_aio, deepspeed=_measured_deepspeed(run))
    return [(title, f"# {method.name}\n{code(method).rstrip()}") for method, title in titles.items()]


def _methods_section(samples: pd.DataFrame) -> Section:
    samples = samples[samples.stage != "calibrate"]
    saves = samples[samples.op == "write"]
    frames = {
        ("checkpoint", "Saving until durable (write), and loading (read)"): samples.assign(value=samples.seconds),
        ("blocked", "Time that a save blocks training"): saves.assign(value=saves.blocked_seconds),
    }
    panels = [
        rows_panel(*names, {method_of(key).label: found for key, found in frame.groupby("setting")}, "time (s)")
        for names, frame in frames.items()
        if len(saves)
    ]
    return Section("All methods", DOTS, panels)


def report(conclusion: Conclusion[CheckpointPlan, Best]) -> Report:
    run, plan, best = conclusion.run, conclusion.run.plan, conclusion.best
    samples, snippets = speed_samples(run), _snippets(conclusion)
    methods = cache(partial(settings_frame, conclusion, samples))
    return Report(
        run=run,
        best=best,
        headline=verdict_headline(conclusion, _name_of),
        tone=best.verdict,
        remarks=_remarks(conclusion),
        table=_table(conclusion),
        next_step=lambda best_path: "\n\n".join(f"{title}:\n\n{text}" for title, text in snippets),
        json_fields={"snippets": [text for _, text in snippets]},
        subject=subject(run, f"checkpoints of {format_size(plan.checkpoint_bytes)}, on {counted(plan.ranks, 'rank')}"),
        blocks=snippets,
        sections=[
            partial(confirmation_section, best, samples, SPEED),
            partial(_methods_section, samples),
            partial(time_section, best, samples),
            partial(ranks_section, run, best),
        ],
        listing=lambda: settings_listing(plan, best, methods(), ["Method"], lambda key: [(_name_of(key),) * 2]),
        facts=run_facts(run, workload_fact(plan)),
        frames=lambda run: {"settings": methods().reset_index(), "ranks": ranks_frame(run)},
        aspects=transfer_aspects(conclusion, _name_of),
        chosen_name=_name_of(chosen_key(conclusion)),
        chosen_figures=chosen_speeds(best),
        samples_by_role=samples_by_role(conclusion, samples),
        quantity=SPEED,
    )
