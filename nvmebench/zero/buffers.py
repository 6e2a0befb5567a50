"""Whether a job has the swap buffers that it needs and fits into RAM, and what to change if not."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from nvmebench.config.document import KeyPath
from nvmebench.findings import Finding, Severity
from nvmebench.host import limits
from nvmebench.host.gpu import job_gpus
from nvmebench.units import GIB, counted, format_size
from nvmebench.zero import unknowns
from nvmebench.zero.fetching import Fetching
from nvmebench.zero.gate import Gate
from nvmebench.zero.job import OPTIMIZER, PARAM, Job
from nvmebench.zero.layout import Layout, param_pool_bytes
from nvmebench.zero.memory import Memory, peak_ram_bytes
from nvmebench.zero.remedies import (
    OPTIMIZER_COUNT,
    PARAM_COUNT,
    PARAM_SIZE,
    Changes,
    Remedy,
    buffer_changes,
    fitting_changes,
    in_words,
)

# How far the real peak may be above the estimate.
RAM_TOLERANCE = 1.15
_WASTE_WORTH_A_WARNING = GIB
_GIVE_MODEL = "Give --model the model's config.json, folder or name for the exact value."


@dataclass(frozen=True, kw_only=True)
class Node:
    ranks: int
    ram_bytes: int = field(default_factory=limits.ram_bytes)
    on_gpu: bool = field(default_factory=lambda: bool(job_gpus()))


@dataclass(frozen=True)
class Advice:
    finding: Finding
    # Empty unless they leave no room for doubt.
    changes: Changes = field(default_factory=dict)


def _advice(severity: Severity, path: KeyPath, seen: str, changes: Changes, code: str) -> Advice:
    return Advice(Finding(severity, ".".join(path), seen, f"Set {in_words(changes)}.", code=code), changes)


def _unless_unknown(advice: Advice, job: Job, inputs: Iterable[KeyPath]) -> Advice:
    inputs = list(inputs)
    if any(job.is_unknown(*path) for path in (*inputs, *advice.changes)):
        return Advice(unknowns.unless_unknown(advice.finding, job, inputs))
    return advice


def _optimizer_count(job: Job, layout: Layout | None) -> Iterator[Advice]:
    each = job.states + 1
    least = layout.least_optimizer_buffers if layout and layout.model.exact else each * (1 + job.pipelines)
    if layout and not layout.trains:
        return
    if job.swaps(OPTIMIZER) and job.optimizer_buffers < least and not job.is_unknown(*OPTIMIZER_COUNT):
        seen = f"{job.optimizer_buffers:,} is too small: each sub-group takes {each} buffers"
        seen += f", and pipelining holds {least // each} at once." if least > each else "."
        advice = _advice("error", OPTIMIZER_COUNT, seen, {OPTIMIZER_COUNT: least}, "optimizer-buffer-count")
        yield _unless_unknown(advice, job, unknowns.OPTIMIZER_BUFFER_KEYS)


def _param_size(layout: Layout) -> Iterator[Advice]:
    job, least = layout.job, layout.least_param_buffer_elements
    present = job.param_buffer_elements
    wasted = job.param_buffers * (present - least) * layout.element_bytes
    if present < least:
        holds = "the largest sub-group, with fast_init" if least > max(layout.partitions.values()) + 1 else ""
        seen = f"{present:,} is too small: a buffer must hold {holds or 'the largest partition'}, {least:,} elements."
        advice = _advice("error", PARAM_SIZE, seen, {PARAM_SIZE: least}, "param-buffer-size")
        yield _unless_unknown(advice, job, unknowns.PARAM_SIZE_KEYS)
    elif layout.model.exact and least and wasted > _WASTE_WORTH_A_WARNING and present > 2 * least:
        seen = f"{present:,} elements are more than any partition has: {format_size(wasted)} a rank are never used."
        advice = _advice("warning", PARAM_SIZE, seen, {PARAM_SIZE: least}, "param-buffer-oversized")
        yield _unless_unknown(advice, job, unknowns.PARAM_COUNT_KEYS)


def _param_count(layout: Layout) -> Iterator[Advice]:
    job, fetching = layout.job, Fetching(layout)
    outcome = fetching.outcome(fetching.limits)
    if outcome == "runs":
        return
    changes = {path: value for path, value in buffer_changes(layout).items() if path != OPTIMIZER_COUNT}
    least = fetching.least_buffers(fetching.limits)
    if outcome == "fails":
        seen = f"{job.param_buffers:,} is too small: each partition holds a buffer until it is released, "
        seen += f"and stage3_max_reuse_distance delays that. As it is, the config needs {least:,}."
        advice = _advice("error", PARAM_COUNT, seen, changes, "param-buffer-count")
    else:
        why = "prefetching can take the last buffer while frozen layers are recomputed"
        if job.param_buffers < fetching.start_up_buffers:
            why = f"a model that is built with from_config takes {fetching.start_up_buffers} at start-up"
        elif not fetching.prefetch_is_erratic:
            why = "that depends on where the script's backward pass ends"
        seen = f"Whether {job.param_buffers:,} is enough cannot be known without running the job: {why}."
        advice = _advice("warning", PARAM_COUNT, seen, changes, "param-buffer-count-unsure")
    yield _unless_unknown(advice, job, unknowns.PARAM_COUNT_KEYS)


def _as_guess(advice: Advice, fix: str = _GIVE_MODEL) -> Advice:
    return Advice(replace(advice.finding, seen=f"By guessed shapes: {advice.finding.seen}", fix=fix))


def buffer_advice(job: Job, layout: Layout | None) -> list[Advice]:
    """On the buffers' counts and sizes, without regard to how much RAM there is."""
    found = list(_optimizer_count(job, layout))
    if not job.swaps(PARAM):
        return found
    if layout is None:
        for path, present in ((PARAM_SIZE, job.param_buffer_elements), (PARAM_COUNT, job.param_buffers)):
            if present < 1:
                fix = "Give --model for the least value."
                found.append(
                    Advice(Finding("error", ".".join(path), "Parameters need buffers.", fix, code="zero-value"))
                )
        return found
    by_shapes = [
        *([] if job.is_unknown(*PARAM_SIZE) else _param_size(layout)),
        *([] if job.is_unknown(*PARAM_COUNT) else _param_count(layout)),
    ]
    return found + (by_shapes if layout.model.exact else list(map(_as_guess, by_shapes)))


def persistence_findings(layout: Layout, *, on_gpu: bool) -> list[Finding]:
    """On one rank without a GPU, a gathered parameter is its swap buffer, which a persistent one gives up at once."""
    exposed = layout.persistent & layout.swapped_params.keys() if layout.ranks == 1 and not on_gpu else ()
    if not exposed or not Fetching(layout).steady_state.overwritten:
        return []
    key = layout.job.stage3_key("param_persistence_threshold")
    seen = f"This keeps {counted(len(exposed), 'swapped parameter')} gathered. On one rank without a GPU, DeepSpeed "
    seen += "overwrites such parameters with others, and silently computes wrong results."
    smallest = min(layout.model.elements[name] for name in exposed)
    fix = f"Set it below {smallest:,}. If the job is for a GPU, check it on that machine."
    return [Finding("error", ".".join(key), seen, fix, code="persistent-overwritten")]


class Fit:
    """A job on a node. `gate` says which repairs an existing checkpoint allows."""

    def __init__(self, layout: Layout, node: Node, gate: Gate) -> None:
        self._layout, self._node, self._gate = layout, node, gate

    def _is_allowed(self, remedy: Remedy) -> bool:
        return not self._gate.obstacles(self._layout.job.with_values(remedy.changes))

    def _peak(self, layout: Layout) -> int:
        return peak_ram_bytes(layout, self._node.ranks, on_gpu=self._node.on_gpu)

    @cached_property
    def _remedy(self) -> Remedy:
        """With room for the estimate's error, unless that alone would change the checkpoints."""
        ram = self._node.ram_bytes
        safe = fitting_changes(self._layout, self._peak, int(ram / RAM_TOLERANCE))
        if safe.cost_bytes <= ram and self._is_allowed(safe):
            return safe
        tight = fitting_changes(self._layout, self._peak, ram)
        return tight if tight.changes and tight.cost_bytes <= ram and self._is_allowed(tight) else safe

    def _with_remedy(self, finding: Finding) -> Advice:
        remedy = self._remedy
        if remedy.cost_bytes > self._node.ram_bytes:
            fix = f"Nothing fits: the leanest offload settings still take about {format_size(remedy.cost_bytes)}."
            return Advice(replace(finding, fix=f"{fix} Use more nodes or more RAM, or train fewer parameters."))
        if not remedy.changes:
            return Advice(replace(finding, fix="No offload setting saves more. `nvmebench profile` measures the peak."))
        fix = f"Set {in_words(remedy.changes)}, for a peak of about {format_size(remedy.cost_bytes)}."
        if risk := self._gate.if_resumed().risk(self._layout.job.with_values(remedy.changes)):
            fix += f" That {risk} So --fix does it only with --fresh."
        return Advice(replace(finding, fix=fix), remedy.changes if self._is_allowed(remedy) else {})

    def _ram(self) -> Iterator[Advice]:
        layout, node, job = self._layout, self._node, self._layout.job
        peak = self._peak(layout)
        if peak * RAM_TOLERANCE <= node.ram_bytes:
            return
        parts = Memory(layout, node.on_gpu).parts
        largest = max(parts, key=parts.__getitem__)
        seen = (
            f"The peak of {counted(node.ranks, 'rank')} is an estimated {format_size(peak)}, with "
            f"{format_size(node.ranks * parts[largest])} of {largest}; there are {format_size(node.ram_bytes)}."
        )
        finding = Finding("error", "RAM", seen, code="ram")
        on_gpus = peak if node.on_gpu else peak_ram_bytes(layout, node.ranks, on_gpu=True)
        if peak <= node.ram_bytes:
            finding = Finding("warning", "RAM", f"{seen} That is within the estimate's error.", code="ram-unsure")
        elif on_gpus <= node.ram_bytes:
            seen += f" That is without a GPU, as none is visible here. With GPUs it is about {format_size(on_gpus)}."
            finding = replace(finding, seen=seen)
            if not job.offloads(PARAM) or (layout.trains and not job.offloads(OPTIMIZER)):
                # The config leaves something on the GPU, so it is meant for another machine.
                yield Advice(Finding("warning", "RAM", seen, "Run check where the job will run.", code="ram-unsure"))
                return
        advice = _unless_unknown(self._with_remedy(finding), job, unknowns.MEMORY_KEYS)
        if not layout.model.exact:
            yield _as_guess(advice, advice.finding.fix)
        else:
            yield advice if finding.severity == "error" else Advice(advice.finding)

    def advice(self) -> list[Advice]:
        """On buffers and RAM. No repair of the buffers takes the job beyond its RAM if another would fit."""
        found, job = buffer_advice(self._layout.job, self._layout), self._layout.job
        needed = {path: value for advice in found for path, value in advice.changes.items()}
        is_tight = needed and self._peak(self._layout.with_values(needed)) > self._node.ram_bytes
        if is_tight and self._layout.model.exact and self._remedy.cost_bytes <= self._node.ram_bytes:
            found = [
                _unless_unknown(self._with_remedy(each.finding), job, unknowns.MEMORY_KEYS) if each.changes else each
                for each in found
            ]
        return [*found, *self._ram(), *map(Advice, persistence_findings(self._layout, on_gpu=self._node.on_gpu))]


def job_advice(job: Job, layout: Layout | None, node: Node, gate: Gate | None = None) -> list[Advice]:
    if layout:
        return Fit(layout, node, gate or Gate.of(layout)).advice()
    found, pools = buffer_advice(job, None), node.ranks * param_pool_bytes(job) * (not job.aio.use_gds)
    if pools > node.ram_bytes:
        seen = f"The parameter buffers of {counted(node.ranks, 'rank')} take {format_size(pools)}; there are "
        fix = "Lower offload_param.buffer_size: give --model for the least value."
        finding = Finding("error", "RAM", f"{seen}{format_size(node.ram_bytes)}.", fix, code="ram")
        found.append(Advice(unknowns.unless_unknown(finding, job, unknowns.MEMORY_KEYS)))
    return found
