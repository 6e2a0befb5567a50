"""What a run of `optimize` shows: before and after, what was tried, and each change with its reason."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from nvmebench.commands.optimize.candidates import Candidates, summary
from nvmebench.commands.optimize.plan import BASELINE, JobFigures, OptimizePlan, OptimizeResult
from nvmebench.commands.optimize.proposal import Proposal
from nvmebench.commands.optimize.ram_curve import ram_curve
from nvmebench.commands.optimize.ranking import LaunchRanking
from nvmebench.jobs.samples import PHASES
from nvmebench.measurements import Phase
from nvmebench.report.content import Cell, Fact, Listing, Table, number_cell
from nvmebench.report.figures import GREY, Section, from_zero, legend, new_panel
from nvmebench.runs.folder import BEST
from nvmebench.runs.report import (
    STEP_TIME,
    Report,
    chosen_key,
    confirmation_section,
    run_aspects,
    run_facts,
    samples_by_role,
    step_samples,
    subject,
)
from nvmebench.runs.run import Conclusion
from nvmebench.runtime.environment import RAM
from nvmebench.runtime.swapper import USABLE_SHARE
from nvmebench.search.samples import Sample
from nvmebench.shell import command_line, launch_lines, run_line
from nvmebench.units import GIB, format_duration, format_size

_COLOURS = {"before": "#D55E00", "after": "#0072B2"}
_TERABYTE = 1e12


def _spelled(value: object) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)


def _at_mean_step_time(side: JobFigures) -> JobFigures:
    """With the mean step time, from which the gain follows, split into phases as in the median launch."""
    scale = side.mean_step_seconds / side.step_seconds
    phases = {
        name: replace(phase, seconds=scale * phase.seconds, wait_seconds=scale * phase.wait_seconds)
        for name, phase in side.phases.items()
    }
    written = side.written_bytes_per_day / scale
    return replace(side, step_seconds=side.mean_step_seconds, phases=phases, written_bytes_per_day=written)


def _sides(best: OptimizeResult) -> dict[str, JobFigures]:
    sides = {"before": best.before, "after": best.after}
    return {name: _at_mean_step_time(side) for name, side in sides.items() if side}


def _side_labels(plan: OptimizePlan, best: OptimizeResult) -> tuple[str, str]:
    is_repaired = plan.profiled and plan.profiled.repairs.changes
    return "yours, repaired" if is_repaired else BASELINE, "optimized" if best.key != BASELINE else "challenger"


def _headline(best: OptimizeResult, ranking: LaunchRanking | None) -> str:
    before, after, is_changed = best.before, best.after, best.key != BASELINE
    if best.verdict == "inconclusive":
        return "No recommendation: the job's results could not be compared between configs."
    if best.verdict == "leaner" and not is_changed:
        return "Apply the repairs: with them your config runs here. Nothing else was faster or smaller."
    if not before or not after:
        if best.verdict == "no-gain":
            return "Keep your config: no other that runs within the limits is predicted to beat it."
        return "Unconfirmed: no other config that fits has run yet."
    if best.losses_agree is False and best.verdict == "no-gain":
        return "Keep your config: the best challenger did not compute the same results."
    ram = f"{format_size(after.peak_ram_bytes)} of RAM instead of {format_size(before.peak_ram_bytes)}"
    if not best.gain:
        leads = f"{best.key} leads, in {ram}, but that may be luck" if is_changed else "nothing leads yet"
        return f"Unconfirmed: {leads}."
    assert ranking
    purpose = " and to ".join(ranking.advantages(after.key))
    return {
        "improved": f"Apply the changes: steps are {best.gain} as fast, in {ram}.",
        "leaner": f"Apply the changes to {purpose}: the job takes {ram}, and steps at {best.gain} the speed.",
        "no-gain": f"Keep your config: the best challenger stepped at {best.gain} the speed, in {ram}.",
    }[best.verdict]


def _changes(best: OptimizeResult) -> list[str]:
    lines = []
    for key, value in best.changes.items():
        lines += [f"{key}: {_spelled(best.own_values.get(key))} -> {_spelled(value)}", f"  {best.reasons[key]}"]
    for name, value in {**best.env, **({"cpus": best.cpus} if best.cpus else {})}.items():
        lines += [f"{name}={value}", f"  {best.reasons[name]}"]
    return lines


def _by_ram_limit(best: OptimizeResult, ranking: LaunchRanking | None) -> list[tuple[float, float]]:
    return ram_curve(ranking, best.key, best.step_seconds) if ranking and best.key and best.step_seconds else []


def _remarks(plan: OptimizePlan, best: OptimizeResult, ranking: LaunchRanking | None) -> list[str]:
    kept, remarks = best.keeping_layout, []
    if (curve := _by_ram_limit(best, ranking)) and (roomy_bytes := curve[-1][0] / USABLE_SHARE) > plan.ram_bytes:
        remarks.append(
            f"From about {format_size(roomy_bytes)} of RAM on, all of the optimizer's states would stay in it. Steps "
            f"are then predicted to be {(best.step_seconds or 0) / curve[-1][1]:.2f}× as fast as with this result."
        )
    own = ranking.candidates.baseline.job if ranking else None
    if RAM in best.env and own and own.uses_our_swapper and not own.ram_limit_bytes:
        remarks.append("Your config ran without `nvmebench run --ram`, so the comparison includes what that gains.")
    if best.losses_agree and best.key != BASELINE:
        remarks.append("The losses agree.")
    if kept:
        remarks.append(
            f"The best config that can resume existing checkpoints took {format_duration(kept.step_seconds)} a step in "
            f"{format_size(kept.peak_ram_bytes)}: an estimated {kept.estimated_ratio:.2f}×. That is not confirmed."
        )
    if plan.profiled and not plan.profiled.observed.on_gpu:
        remarks.append("The job ran on the CPU. On a GPU, its forward and backward passes would gain less.")
    return remarks


def _table(plan: OptimizePlan, best: OptimizeResult) -> Table:
    sides = list(_sides(best).values())

    def row(name: str, value: Callable[[JobFigures], str]) -> tuple[str, ...]:
        return (name, *map(value, sides))

    def phase_row(phase: Phase) -> tuple[str, ...]:
        return row(f"  {phase}", lambda side: format_duration(side.phases[phase].seconds))

    swaps = any(side.read_bytes_per_step or side.written_bytes_per_step for side in sides)
    waiting = row("Waiting for I/O", lambda side: format_duration(sum(p.wait_seconds for p in side.phases.values())))
    traffic = [
        row("Read in a step", lambda side: format_size(side.read_bytes_per_step)),
        row("Written in a step", lambda side: format_size(side.written_bytes_per_step)),
        row("Written in a day", lambda side: f"{side.written_bytes_per_day / _TERABYTE:.3g} TB"),
    ]
    rows = [
        row("Step", lambda side: f"{side.step_seconds:.3f} s"),
        *(phase_row(phase) for phase in PHASES if any(side.phases[phase].seconds for side in sides)),
        *([waiting] if swaps else []),
        row("Peak RAM", lambda side: format_size(side.peak_ram_bytes)),
        *([row("Peak on a GPU", lambda side: format_size(side.peak_gpu_bytes or 0))] if plan.gpu_bytes else []),
        *(traffic if swaps else []),
    ]
    pairs = best.pairs
    step = f"The geometric mean of {pairs} fresh, alternating pairs" if pairs else "The median launch so far"
    labels = (label.capitalize() for label in _side_labels(plan, best)[: len(sides)])
    return Table(("", *labels), rows, f"{step}, and the highest peak of any launch.")


def _commands(plan: OptimizePlan, best: OptimizeResult, ranking: LaunchRanking | None, best_path: Path) -> list[str]:
    words = ("nvmebench", "apply", best_path, Path(plan.config_file or "CONFIG"))
    lines = [command_line(*words)] if best.changes else []
    if ranking and best.key and not ranking.candidates.keeps_layout(ranking.by_key[best.key].job):
        lines = [f"{command_line(*words, '--fresh')}  # no existing checkpoint has to be resumed"]
        lines += ["# If one has to, run `nvmebench optimize` again with --keep-layout instead."]
    if best.stock:
        return lines or launch_lines(best.env, best.cpus)
    is_needed = best.env or best.cpus or best.requires_run
    return [*lines, *([run_line(best_path)] if is_needed else [])]


def _next_step(plan: OptimizePlan, best: OptimizeResult, ranking: LaunchRanking | None, best_path: Path | None) -> str:
    changes = _changes(best)
    commands = [f"  {line}" for line in _commands(plan, best, ranking, best_path)] if best_path else []
    return "\n".join([*changes, *(["\nNext:", *commands] if commands else [])])


def _facts(plan: OptimizePlan, best: OptimizeResult) -> list[Fact]:
    profiled = plan.profiled
    limits = f"{format_size(plan.ram_bytes)} of RAM"
    limits += f", {format_size(plan.gpu_bytes)} on each GPU" if plan.gpu_bytes else ""
    job = [Fact("Job", f"{profiled.model.name}, with DeepSpeed {profiled.deepspeed}")] if profiled else []
    return [*job, Fact("Limits", limits), Fact("Cost", f"{best.launches} launches")]


def _listing(ranking: LaunchRanking | None, samples: Sequence[Sample]) -> Listing | None:
    if not ranking:
        return None
    rows = []
    for key, candidate in ranking.by_key.items():
        times = [sample.seconds for sample in ranking.launches[key]]
        errors = [sample.error for sample in samples if sample.request.key == key and sample.error]
        outcome = errors[-1] if key in ranking.failed else "" if ranking.fits(key) else "above the limit"
        outcome = "the losses differ" if ranking.losses_agree(key) is False else outcome
        changes = json.dumps({**candidate.change.changes, **candidate.change.env}, ensure_ascii=False)
        figures = (median(times), ranking.peak(key)) if times else (math.nan, math.nan)
        cells: list[Cell] = [(text, text) for text in (key, summary(candidate))]
        cells += [number_cell(figures[0], format_duration), number_cell(figures[1], format_size)]
        rows.append([*cells, (str(len(times)), len(times)), (outcome, outcome), (changes, changes)])
    header = ("Candidate", "In short", "Step", "Peak RAM", "Launches", "Problem", "Changes")
    return Listing(header, rows, "All configs that were launched", "A single launch can be off by 10% either way.")


def _phases_section(plan: OptimizePlan, best: OptimizeResult) -> Section:
    sides = _sides(best)
    phases = [phase for phase in PHASES if any(side.phases[phase].seconds for side in sides.values())]
    panel, axes = new_panel("phases", "A step, before and after", "time (s)", "", left=0.85)
    for index, ((name, side), label) in enumerate(zip(sides.items(), _side_labels(plan, best), strict=False)):
        places, shares = [row + 0.38 * index - 0.19 for row in range(len(phases))], [side.phases[p] for p in phases]
        axes.barh(places, [share.seconds for share in shares], 0.34, color=_COLOURS[name], label=label)
        waits = [share.wait_seconds for share in shares]
        axes.barh(places, waits, 0.34, fill=False, hatch="////", edgecolor="white", linewidth=0)
    axes.set(yticks=range(len(phases)), yticklabels=phases, ylim=(len(phases) - 0.5, -0.5))
    legend(axes)
    return Section("By phase", "The hatched part of a bar is spent waiting for I/O.", [panel] if sides else [])


def _trade_off_section(plan: OptimizePlan, best: OptimizeResult, ranking: LaunchRanking | None) -> Section:
    if not ranking:
        return Section("Time and RAM", "", [])
    prediction, tried = ranking.prediction, set(ranking.by_key.values())
    looked_at = [each for each in Proposal(ranking, 0).scores if each not in tried]
    panel, axes = new_panel("trade-off", "Step time against RAM", "peak RAM (GiB)", "time for one step (s)")
    predicted = [(prediction.peak_ram_bytes(each) / GIB, math.exp(prediction.log_seconds(each))) for each in looked_at]
    if predicted:
        axes.plot(*zip(*predicted, strict=True), "o", color=GREY, mfc="none", ms=3, alpha=0.4, label="predicted")
    measured = {
        key: (ranking.peak(key) / GIB, median(sample.seconds for sample in launches))
        for key, launches in ranking.launches.items()
        if launches
    }
    axes.plot(*zip(*measured.values(), strict=True), "o", color="black", ms=4, label="launched")
    for (name, side), marker, label in zip(_sides(best).items(), "s*", _side_labels(plan, best), strict=False):
        axes.plot(*measured[side.key], marker, color=_COLOURS[name], ms=11, mfc="none", mew=1.5, label=label)
    caption = "Hollow grey points were only predicted, and never launched."
    if curve := [(peak_bytes / GIB, seconds) for peak_bytes, seconds in _by_ram_limit(best, ranking)]:
        axes.plot(*zip(*curve, strict=True), color=_COLOURS["after"], linewidth=1, label="with another --ram")
        caption += " The solid line is predicted too, from none of the optimizer's states in RAM to all of them."
    from_zero(axes, x=True)
    if not plan.profiled or (not plan.profiled.whole and plan.ram_bytes / GIB < axes.get_xlim()[1]):
        axes.axvline(plan.ram_bytes / GIB, color=GREY, linestyle="--", linewidth=1)
        caption += " The dashed line is the limit."
    legend(axes)
    return Section("Time and RAM", caption, [panel])


def report(conclusion: Conclusion[OptimizePlan, OptimizeResult]) -> Report:
    run, plan, best = conclusion.run, conclusion.run.plan, conclusion.best
    ranking = LaunchRanking(Candidates(plan), run.samples) if best.before else None
    model = ranking.candidates.baseline.launched.job.model if ranking else None
    job = f"{model.name}, {model.parameters:,} parameters" if model else "unknown"
    samples, seconds, peak = step_samples(run), best.step_seconds, best.peak_ram_bytes
    changes, commands = "\n".join(_changes(best)), "\n".join(_commands(plan, best, ranking, run.folder / BEST))
    return Report(
        run=run,
        best=best,
        headline=_headline(best, ranking),
        tone=best.verdict,
        remarks=_remarks(plan, best, ranking),
        table=_table(plan, best),
        next_step=partial(_next_step, plan, best, ranking),
        subject=subject(run, job),
        blocks=[("What to run", commands), ("Changes", changes)] if changes else [],
        sections=[
            partial(_phases_section, plan, best),
            partial(confirmation_section, best, samples, STEP_TIME, _side_labels(plan, best)),
            partial(_trade_off_section, plan, best, ranking),
        ],
        listing=partial(_listing, ranking, run.samples),
        facts=run_facts(run, *_facts(plan, best)),
        aspects={"workload": job, "RAM limit": format_size(plan.ram_bytes), **run_aspects(conclusion, str)},
        chosen_name=chosen_key(conclusion),
        chosen_figures={"Step": format_duration(seconds), "Peak RAM": format_size(peak)} if seconds and peak else {},
        samples_by_role=samples_by_role(conclusion, samples),
    )
