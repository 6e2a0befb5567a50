"""A replay of ZeRO-3's parameter coordinator, which tells when the swap buffers run out and how much is read.

First comes the order in which the hooks fetch and release modules in a forward and backward pass. The replay follows
runtime/zero/partitioned_param_coordinator.py of DeepSpeed 0.20.3. A swapped partition holds its buffer from the read
until the gathered parameter is released.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Literal, NamedTuple

from nvmebench.zero.models.model import Call, Model

# Where the first activation that needs a gradient arises.
GradientsFrom = Literal["inputs", "first trainable", "second layer"]


@dataclass(frozen=True)
class Variant:
    """What neither the config nor the model says about a pass, and changes its order."""

    gradients_from: GradientsFrom = "first trainable"
    # torch's `use_reentrant`, for gradient checkpointing.
    reentrant: bool = False


class Event(NamedTuple):
    action: Literal["fetch", "release"]
    phase: Literal["forward", "recompute", "backward"]
    call: Call


def variants(model: Model) -> list[Variant]:
    """The likeliest first."""
    if model.flags.inference:
        return [Variant()]
    if model.flags.gradient_checkpointing:  # With frozen embeddings, that works only if the inputs need gradients.
        kinds = (False, True) if model.reentrant is None else (model.reentrant,)
        return [Variant("inputs", reentrant) for reentrant in kinds]
    return [Variant(), Variant("inputs"), Variant("second layer")] if model.frozen else [Variant()]


def params_within(call: Call) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for inner in call.walk() for name in inner.params))


def with_leaves(call: Call, is_leaf: Callable[[Call], bool]) -> Call:
    """A leaf module is fetched as a whole, and the modules within it have no hooks."""
    if is_leaf(call):
        return replace(call, params=params_within(call), children=())
    return replace(call, children=tuple(with_leaves(child, is_leaf) for child in call.children))


def _forward(call: Call, phase: Literal["forward", "recompute"] = "forward") -> Iterator[Event]:
    yield Event("fetch", phase, call)
    for child in call.children:
        yield from _forward(child, phase)
    yield Event("release", phase, call)


def _first_gradient(forward: list[Event], model: Model, variant: Variant) -> int:
    """The position of the event after which activations need gradients."""
    fetches = [(position, event.call) for position, event in enumerate(forward) if event.action == "fetch"]
    if variant.gradients_from == "inputs":
        return next((position for position, call in fetches if call.params), 0)
    first = next((position for position, call in fetches if not model.frozen.issuperset(call.params)), len(forward))
    if variant.gradients_from == "second layer":
        ends = (position for position, event in enumerate(forward) if position > first and event.call.checkpointed)
        return next(ends, first)
    return first


def _has_saved(event: Event) -> bool:
    return bool(event.call.params) if event.action == "fetch" else event.call.ends_in_dropout


def _recomputed(layer: Call, backward: list[Event], *, reentrant: bool) -> list[Event]:
    """A checkpointed layer's backward pass, with its second forward pass at the place where torch runs it."""
    events = list(_forward(layer, "recompute"))
    outside = int(not layer.hooks_repeated)  # How many hooks at each end are not repeated.
    if reentrant:
        return [*backward[:outside], *events[outside : len(events) - outside], *backward[outside:]]
    # It starts when the last module that saves tensors needs them, and stops once it has made those.
    stop = max((position for position, event in enumerate(events) if _has_saved(event)), default=0)
    last = events[stop]
    start = next((position for position, event in enumerate(backward) if event.call is last.call), 0)
    return [*backward[: start + 1], *events[outside : stop + (last.action == "fetch")], *backward[start + 1 :]]


def _is_frozen_lookup(call: Call, model: Model) -> bool:
    """Such as a position embedding. No gradient passes through it."""
    return call.kind.endswith("Embedding") and not call.children and model.frozen.issuperset(call.params)


def pass_events(root: Call, model: Model, variant: Variant) -> list[Event]:
    """Autograd mirrors the forward pass. A module whose inputs need no gradient is fetched, but not released."""
    events = list(_forward(root))
    if model.flags.inference:
        return events
    backward: list[Event] = []
    layer: Call | None = None
    layer_start = 0
    first = _first_gradient(events, model, variant)
    for event in reversed(events[first + 1 :]):
        if _is_frozen_lookup(event.call, model) and event.call is not events[first].call:
            continue
        if model.flags.gradient_checkpointing and layer is None and event.call.checkpointed:
            layer, layer_start = event.call, len(backward)
        backward.append(Event("fetch" if event.action == "release" else "release", "backward", event.call))
        if event.call is layer and event.action == "fetch":
            backward[layer_start:] = _recomputed(layer, backward[layer_start:], reentrant=variant.reentrant)
            layer = None
    return events + backward


# The first pass is traced and the second is the first to prefetch. From the third on, they repeat.
_STEPS = 3


@dataclass(frozen=True)
class Limits:
    """All but `buffers` count elements of whole parameters."""

    buffers: int
    reuse_distance: int
    prefetch: int
    live: int


@dataclass(frozen=True)
class Parameters:
    elements: Mapping[str, int]
    swapped: Set[str]
    persistent: Set[str]
    frozen: Set[str]
    # The modules that are fetched as a whole.
    leaves: Set[str]
    # For how many others each one stands, which are left out of the trace.
    stands_for: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Replay:
    """If the buffers ran out, the figures are those up to then."""

    ran_out: bool
    most_buffers: int
    most_gathered_elements: int
    # How often each swapped parameter is read in an optimizer step, or in a forward pass of inference.
    reads: Mapping[str, int]
    # Those that are used after another was read into their buffer. That matters only where gathering does not copy.
    overwritten: Set[str]


class _OutOfBuffers(Exception):
    pass


class _Uses:
    """At which fetches each parameter is used, and how many elements lie between two fetches."""

    def __init__(self, fetches: Sequence[Sequence[str]], elements: Mapping[str, int]) -> None:
        self._before = [0, *accumulate(sum(elements[name] for name in names) for names in fetches)]
        self._positions: dict[str, list[int]] = defaultdict(list)
        for position, names in enumerate(fetches):
            for name in names:
                self._positions[name].append(position)

    def distance(self, name: str, position: int) -> float:
        """To the parameter's next use."""
        uses = self._positions[name]
        index = bisect_left(uses, position)
        return self._before[uses[index]] - self._before[position] if index < len(uses) else math.inf


class Trace:
    """One pass, prepared once for any number of replays."""

    def __init__(self, events: Sequence[Event], parameters: Parameters) -> None:
        self.events, self.parameters = events, parameters
        calls = [event.call for event in events if event.action == "fetch"]
        self.queue = [(name, position) for position, call in enumerate(calls) for name in call.params]
        self.elements_before = [0, *accumulate(parameters.elements[name] for name, _ in self.queue)]
        self.swapped_indices = [index for index, (name, _) in enumerate(self.queue) if name in parameters.swapped]
        # DeepSpeed counts the modules ahead in the way that it fetches the one being released.
        own = [() if call.module in parameters.leaves else call.params for call in calls]
        self.uses = _Uses(own, parameters.elements)
        self.uses_for_leaf = _Uses([params_within(call) for call in calls if parameters.leaves], parameters.elements)
        traced = {name for name, _ in self.queue} if parameters.stands_for else parameters.persistent
        self.persistent = parameters.persistent & traced
        self.trains = any(event.phase == "backward" for event in events)


class _Coordinator:
    def __init__(self, trace: Trace, limits: Limits) -> None:
        self._trace, self._limits, self._parameters = trace, limits, trace.parameters
        self._elements = trace.parameters.elements
        self.is_traced = False
        self.reads: Counter[str] = Counter()
        self.most_buffers = self.most_gathered = 0
        # The parameters that have a buffer, and the free buffers that were used before, of which the last goes first.
        self._buffered: dict[str, int] = {}
        self._free: list[int] = []
        # The parameter that each buffer was last given to, and the gathered ones whose buffer has gone to another.
        self._contents: dict[int, str] = {}
        self._spoiled: set[str] = set()
        # The gathered parameters that have given up their buffer.
        self._lent: set[str] = set()
        self.overwritten: set[str] = set()
        self._gathered: set[str] = set()
        self._gathered_elements = 0
        # With the elements of each.
        self._in_flight: dict[str, int] = {}
        self._users: dict[str, set[str]] = defaultdict(set)
        # The modules whose backward pass has begun, with the frozen parameters that were fetched again meanwhile.
        self._in_backward: dict[str, set[str]] = {}
        self._decided: dict[tuple[str, int], set[str]] = {}
        self._fetched_for: dict[str, int] = {}
        self._position = self._queue_start = self._live = 0

    def _is_on_drive(self, name: str) -> bool:
        return name in self._parameters.swapped and name not in self._buffered

    def _swap_in(self, names: Iterable[str]) -> None:
        missing = list(filter(self._is_on_drive, names))
        for name in missing:
            buffer = self._free.pop() if self._free else len(self._contents)
            # Reading a gathered one again does not mend it: it may get another buffer, and nothing waits for that read.
            if (earlier := self._contents.get(buffer, name)) != name and earlier in self._lent:
                self._spoiled.add(earlier)
            self._buffered[name], self._contents[buffer] = buffer, name
        self.reads.update(missing)
        self.most_buffers = max(self.most_buffers, len(self._buffered))
        if len(self._buffered) > self._limits.buffers:
            raise _OutOfBuffers

    def _gather(self, names: Iterable[str], *, keeps_buffers: bool = False) -> None:
        missing = set(names) - self._gathered
        if not missing:
            return
        self._swap_in(sorted(missing))
        self._gathered |= missing
        sizes = {name: self._elements[name] for name in missing}
        self._in_flight |= sizes
        elements = sum(sizes.values())
        self._live += elements
        self._gathered_elements += elements
        self.most_gathered = max(self.most_gathered, self._gathered_elements)
        if not keeps_buffers:
            self._lent |= missing & self._parameters.persistent
            self._give_up_buffers(sorted(missing & self._parameters.persistent))

    def _give_up_buffers(self, names: Iterable[str]) -> None:
        self._free += [self._buffered.pop(name) for name in names if name in self._buffered]

    def _release(self, name: str) -> None:
        if name in self._gathered and name not in self._in_flight and not self._users[name]:
            self._gathered.remove(name)
            self._give_up_buffers([name])
            self._spoiled.discard(name)
            self._lent.discard(name)
            self._live -= self._elements[name]
            self._gathered_elements -= self._elements[name]

    def _prefetch(self) -> None:
        """Gather what comes next and is in RAM, and read what follows into the buffers that are free."""
        queue, room = self._trace.queue, min(self._limits.live - self._live, self._limits.prefetch)
        ahead: set[str] = set()
        while self._queue_start < len(queue) and room > 0 and not self._is_on_drive(queue[self._queue_start][0]):
            name, position = queue[self._queue_start]
            self._queue_start += 1
            self._fetched_for[name] = position
            if name not in self._gathered and name not in ahead:
                ahead.add(name)
                room -= self._elements[name]
        if ahead:
            self._gather(ahead)
        if len(self._buffered) >= self._limits.buffers:
            return
        before, swapped = self._trace.elements_before, self._trace.swapped_indices
        reach = before[self._queue_start] + 2 * sum(self._in_flight.values())
        for number in range(bisect_left(swapped, self._queue_start), len(swapped)):
            if before[swapped[number]] > reach or len(self._buffered) >= self._limits.buffers:
                break
            if (name := queue[swapped[number]][0]) not in self._buffered:
                self._swap_in([name])

    def _fetch(self, event: Event) -> None:
        module, names, queue = event.call.module, event.call.params, self._trace.queue
        if event.phase == "backward":
            self._in_backward.setdefault(module, set())
        if names:
            self._gather(names)
        for name in names:
            self._users[name].add(module)
            self._in_flight.pop(name, None)
            if event.phase == "recompute" and self._in_backward and name in self._parameters.frozen:
                owner = next(reversed(self._in_backward))
                self._in_backward[owner].add(name)
                self._users[name].add(owner)
        if self.is_traced:
            while self._queue_start < len(queue) and queue[self._queue_start][1] <= self._position:
                self._fetched_for[queue[self._queue_start][0]] = self._position
                self._queue_start += 1
            if self._limits.prefetch > 0:
                self._prefetch()
        self.overwritten.update(self._spoiled.intersection(names))
        self._position += 1

    def _to_release(self, event: Event) -> set[str]:
        if not self.is_traced:
            return set(event.call.params)
        key = (event.call.module, self._position)
        if key not in self._decided:
            uses = self._trace.uses_for_leaf if event.call.module in self._parameters.leaves else self._trace.uses
            self._decided[key] = {
                name
                for name in event.call.params
                if name not in self._parameters.persistent
                and self._fetched_for.get(name, -1) <= self._position
                and uses.distance(name, self._position) >= self._limits.reuse_distance
            }
        return self._decided[key]

    def _leave(self, module: str, names: Iterable[str], released: Set[str]) -> None:
        for name in names:
            self._users[name].discard(module)
            if name in released:
                self._release(name)

    def run_pass(self) -> None:
        self._fetched_for.clear()
        self._position = self._queue_start = self._live = 0
        persistent, params_of = self._parameters.persistent, {}
        for event in self._trace.events:
            module, names = event.call.module, event.call.params
            params_of[module] = names
            if event.action == "fetch":
                self._fetch(event)
            else:
                recomputed = self._in_backward.pop(module, set()) if event.phase == "backward" else set()
                self._leave(module, {*names, *recomputed}, self._to_release(event) | (recomputed - persistent))
        while self._in_backward:
            module, recomputed = self._in_backward.popitem()
            left = {*params_of[module], *recomputed}
            self._leave(module, left, left - persistent)
        unused, self._in_flight = self._in_flight, {}
        for name in unused:
            self._release(name)
        self.is_traced = True

    def step(self) -> None:
        self._users.clear()
        for name in list(self._gathered):
            self._release(name)
        self._gather(self._trace.persistent, keeps_buffers=True)
        self._in_flight.clear()


def replay(trace: Trace, limits: Limits, accumulation: int) -> Replay:
    coordinator, ran_out = _Coordinator(trace, limits), False
    reads = coordinator.reads
    try:
        for _ in range(_STEPS):
            reads.clear()
            coordinator.run_pass()
            if trace.trains and accumulation > 1:
                first = reads.copy()
                coordinator.run_pass()
                reads.update({name: (accumulation - 2) * count for name, count in (reads - first).items()})
            if trace.trains:
                coordinator.step()
    except _OutOfBuffers:
        ran_out = True
    known = trace.parameters
    left_out = sum(known.stands_for[name] * known.elements[name] for name in trace.persistent)
    all_reads = {name: count * (1 + known.stands_for[name]) for name, count in (+reads).items()}
    return Replay(
        ran_out, coordinator.most_buffers, coordinator.most_gathered + left_out, all_reads, coordinator.overwritten
    )
