"""What a profile shows: where a step goes, and what limits it."""

import json
import math
from functools import partial
from pathlib import Path

import pandas as pd

from nvmebench.commands.profile.command import NVME_NEEDLESS, ProfilePlan, ProfileResult
from nvmebench.jobs.samples import PhaseShare
from nvmebench.measurements import Phase
from nvmebench.report.content import Cell, Fact, Listing, Table
from nvmebench.report.figures import GREY, OP_STYLES, Section, new_panel
from nvmebench.runs.report import (
    Report,
    chosen_key,
    median_step,
    run_aspects,
    run_facts,
    samples_by_role,
    step_samples,
    subject,
)
from nvmebench.runs.run import Conclusion, Run
from nvmebench.shell import command_line
from nvmebench.units import counted, few_of, format_duration, format_size
from nvmebench.zero.job import Job

_PHASE_WORDS: dict[Phase, str] = {
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer's step",
    "other": "outside DeepSpeed",
}
_ROW_COLOURS = {
    "forward": "#009E73",
    "backward": "#009E73",
    "optimizer": "#009E73",
    "other": GREY,
    "wait": "#000000",
    **{op: style["color"] for op, style in OP_STYLES.items()},
}
# Finer than a printed line, so that a step with a million transfers still makes a small page.
_TIMELINE_BINS = 2000


def without(
    spans: tuple[tuple[float, float], ...], waits: tuple[tuple[float, float], ...]
) -> list[tuple[float, float]]:
    """What is left of `spans` outside `waits`. Each wait lies within one span."""
    left, inner = [], iter(sorted(waits))
    wait = next(inner, None)
    for start, end in sorted(spans):
        while wait and wait[0] < end:
            if wait[0] >= start:
                left.append((start, wait[0]))
                start = wait[1]
            wait = next(inner, None)
        left.append((start, end))
    return [(start, end) for start, end in left if end > start]


def _bars(spans: list[tuple[float, float]], resolution: float) -> list[tuple[float, float]]:
    """Starts and widths. Spans within one bin become one bar of their total width."""
    bins: dict[int, tuple[float, float]] = {}
    for start, end in sorted(spans):
        first, width = bins.get(int(start / resolution), (start, 0.0))
        bins[int(start / resolution)] = (first, width + end - start)
    return list(bins.values())


def _bottleneck(plan: ProfilePlan, best: ProfileResult, seconds: float) -> str:
    phases = best.phases
    work = {phase: share.seconds - share.wait_seconds for phase, share in phases.items()}
    outside, waiting = work.pop("other"), sum(share.wait_seconds for share in phases.values())
    computing = sum(work.values())
    if waiting >= max(computing, outside):
        most = max(best.transfers, key=lambda transfer: transfer.wait_seconds)
        doing = f"{'reading' if most.op == 'read' else 'writing'} {most.kind} {_PHASE_WORDS[most.phase]}"
        return f"waiting for I/O limits it: {waiting / seconds:.0%} of the time, above all for {doing}"
    rest = f"waiting for I/O takes {waiting / seconds:.0%}" if best.transfers else "nothing is swapped to NVMe"
    if outside > computing:
        return f"work outside DeepSpeed, such as loading data, limits it: {outside / seconds:.0%} of the time; {rest}"
    what = "compute and communication limit" if plan.ranks > 1 else "compute limits"
    longest = max(work, key=work.__getitem__)
    return f"{what} it: {computing / seconds:.0%} of the time, above all {_PHASE_WORDS[longest]}; {rest}"


def _headline(plan: ProfilePlan, best: ProfileResult) -> str:
    seconds = best.step_seconds
    if seconds is None:
        return "No step was stored."
    step = "A forward pass" if plan.model.inference else "A step"
    return f"{step} takes {format_duration(seconds)}, and {_bottleneck(plan, best, seconds)}."


def _remarks(plan: ProfilePlan, best: ProfileResult) -> list[str]:
    trained = "for inference" if plan.model.inference else f"of which {best.trainable_parameters:,} train"
    gpu = f", and {format_size(best.peak_gpu_bytes)} on a GPU" if best.peak_gpu_bytes else ""
    buffers = [
        f"{count} for {owner}"
        for count, owner in (
            (best.param_buffers_in_use, "parameters"),
            (best.optimizer_buffers_in_use, "the optimizer"),
        )
        if count
    ]
    ranks = counted(plan.observed.ranks, "rank")
    return [
        f"{plan.model.name} has {best.parameters:,} parameters, {trained}.",
        f"Peak RAM is {format_size(best.peak_ram_bytes)} on a node of {ranks}{gpu}.",
        *([f"Swap buffers in use at once: {' and '.join(buffers)}."] if buffers else []),
    ]


def _table(best: ProfileResult) -> Table:
    shares = {phase.capitalize(): share for phase, share in best.phases.items() if share.seconds}
    if shares:
        columns = zip(*(vars(share).values() for share in shares.values()), strict=True)
        shares["Step"] = PhaseShare(*map(sum, columns))
    rows = [
        (
            name,
            *map(format_duration, (s.seconds, s.wait_seconds)),
            *map(format_size, (s.read_bytes, s.written_bytes)),
        )
        for name, s in shares.items()
    ]
    caption = (
        f"The median of {counted(best.steps, 'step')}. Times are means over the ranks, and bytes are for a "
        "node. Other is the time outside DeepSpeed."
    )
    return Table(("", "Time", "Waiting for I/O", "Read", "Written"), rows, caption)


def _next_step(run: Run[ProfilePlan], best: ProfileResult) -> str:
    model = ("--model", run.folder)
    lines = [command_line("nvmebench", "check", "CONFIG", *model)]
    if best.transfers and not any(finding.code == NVME_NEEDLESS for finding in best.findings):
        lines.append(command_line("nvmebench", "sweep", *map(Path, run.plan.drives), "--config", "CONFIG", *model))
    elif Job(best.config, None).stage and run.plan.observed.nodes == 1:
        lines.append(command_line("nvmebench", "optimize", "--", "COMMAND"))
    return "Next, with your config:\n" + "\n".join(f"  {line}" for line in lines)


def _facts(plan: ProfilePlan) -> list[Fact]:
    model, facts = plan.model, []
    kinds = [model.dtype, "gradient checkpointing" if model.gradient_checkpointing else None]
    kinds.append(f"up to {model.tokens:,} tokens or rows in a micro-batch" if model.tokens else None)
    for one in plan.processes:
        gpu = f", {format_size(one.peak_gpu_bytes)} on {one.gpu}" if one.peak_gpu_bytes else ""
        used = f"{one.host}: {counted(one.threads, 'thread')}, {format_size(one.peak_ram_bytes)} of RAM{gpu}"
        facts.append(Fact(f"Rank {one.rank}", used))
    return [
        Fact("Job", ", ".join(filter(None, [model.name, *kinds]))),
        *facts,
        *(Fact("Drive", f"{path} is {drive}") for path, drive in plan.drives.items()),
        Fact("Versions", ", ".join(f"{name} {one}" for name, one in plan.processes[0].versions.items())),
    ]


def _tensors(plan: ProfilePlan) -> list[tuple[str, str, int, bool]]:
    model = plan.model
    frozen = set(model.shapes if model.inference else model.frozen)
    return [
        (name, " × ".join(map(str, shape)), math.prod(shape), name not in frozen)
        for name, shape in model.shapes.items()
    ]


def _listing(plan: ProfilePlan) -> Listing:
    rows: list[list[Cell]] = [
        [(name, name), (shape, elements), (f"{elements:,}", elements), ("yes" if trains else "no", int(trains))]
        for name, shape, elements, trains in _tensors(plan)
    ]
    return Listing(
        ("Tensor", "Shape", "Elements", "Trains"), rows, "Tensors", "Shapes are whole, not a rank's partition."
    )


def _timeline_section(plan: ProfilePlan) -> Section:
    timeline = plan.timeline
    waits = timeline.get("wait", ())
    rows = {
        name: without(timeline[name], waits) if name in _PHASE_WORDS else list(timeline[name])
        for name in _ROW_COLOURS
        if timeline.get(name)
    }
    end = max((end for spans in timeline.values() for _, end in spans), default=0.0)
    panel, axes = new_panel("timeline", "One step of rank 0", "time since the step began (s)", "", left=0.8)
    for place, (name, spans) in enumerate(rows.items()):
        bars = _bars(spans, end / _TIMELINE_BINS)
        axes.broken_barh(bars, (place - 0.35, 0.7), facecolor=_ROW_COLOURS[name], linewidth=0)
    axes.set(yticks=range(len(rows)), yticklabels=list(rows), xlim=(0, end or 1), ylim=(len(rows) - 0.5, -0.5))
    caption = (
        "The phases' rows show when the job computed, and the wait row when it waited for I/O. A read or write lasts "
        "from its request until the job collected it, so the drive may have finished sooner."
    )
    return Section("Compute and I/O", caption, [panel])


def report(conclusion: Conclusion[ProfilePlan, ProfileResult]) -> Report:
    run, plan, best = conclusion.run, conclusion.run.plan, conclusion.best
    samples, job = step_samples(run), f"{plan.model.name}, on {counted(plan.ranks, 'rank')}"
    config = json.dumps(best.config, indent=2, ensure_ascii=False)
    return Report(
        run=run,
        best=best,
        headline=_headline(plan, best),
        tone=best.verdict,
        remarks=_remarks(plan, best),
        table=_table(best),
        next_step=lambda best_path: _next_step(run, best),
        subject=subject(run, job, few_of(one.host for one in plan.processes), few_of(plan.drives)),
        blocks=[("The config's keys that nvmebench needs, as DeepSpeed resolved them", config)],
        sections=[partial(_timeline_section, plan)],
        listing=partial(_listing, plan),
        facts=run_facts(run, *_facts(plan)),
        frames=lambda run: {"tensors": pd.DataFrame(_tensors(plan), columns=["tensor", "shape", "elements", "trains"])},
        aspects={
            **run_aspects(conclusion, lambda key: plan.model.name),
            "workload": f"{best.parameters:,} parameters, {best.trainable_parameters:,} trained",
            "way of measuring": "a profile",
            "DeepSpeed version": plan.processes[0].versions.get("deepspeed", "unknown"),
        },
        chosen_name=plan.model.name,
        chosen_figures={"Step": median_step(conclusion, samples, chosen_key(conclusion))},
        samples_by_role=samples_by_role(conclusion, samples),
    )
