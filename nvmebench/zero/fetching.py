"""Whether a job's parameter buffers suffice, as far as that can be known without running it."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal

from nvmebench.zero.coordinator import Limits, Parameters, Replay, Trace, pass_events, replay, variants, with_leaves
from nvmebench.zero.keys import ZERO
from nvmebench.zero.layout import Layout, ModelKey
from nvmebench.zero.models.model import Call
from nvmebench.zero.shortening import shortened

Outcome = Literal["runs", "fails", "unknown"]
# The classes that are leaf modules unless the config lists its own, and the version that brought them.
_DEFAULT_LEAVES = ("MixtralSparseMoeBlock", "Qwen2MoeSparseMoeBlock", "Qwen3MoeSparseMoeBlock")
_LEAVES_SINCE = (0, 18)
# A model with more tensors, as one with a module for each expert has, is replayed without most of its repetitions.
MOST_REPLAYED_TENSORS = 4000


@dataclass(frozen=True)
class _TraceInputs:
    """All that a trace depends on. The configs that are tried for a remedy mostly have it in common."""

    key: ModelKey
    swapped: frozenset[str]
    persistent: frozenset[str]
    leaf_classes: tuple[str, ...]
    leaf_names: tuple[str, ...]
    leaf_suffixes: tuple[str, ...]
    # How far ahead the limits let DeepSpeed look, in elements. None keeps every module in the trace.
    reach_elements: int | None

    def is_leaf(self, call: Call) -> bool:
        is_named = call.module in self.leaf_names or call.module.endswith(self.leaf_suffixes)
        return is_named or call.kind in self.leaf_classes


@lru_cache(maxsize=8)
def _traces(inputs: _TraceInputs) -> list[Trace]:
    model = inputs.key.model
    root = model.forward or Call("", children=tuple(Call(name, params=(name,)) for name in model.shapes))
    leaves = {call.module for call in root.walk() if inputs.is_leaf(call)}
    root = with_leaves(root, inputs.is_leaf) if leaves else root
    parameters = Parameters(model.elements, inputs.swapped, inputs.persistent, model.frozen, leaves)
    if inputs.reach_elements is not None:
        root, stands_for = shortened(root, parameters, inputs.reach_elements)
        parameters = replace(parameters, stands_for=stands_for)
    return [Trace(pass_events(root, model, variant), parameters) for variant in variants(model)]


_replay = lru_cache(maxsize=256)(replay)


class Fetching:
    """The replays of one job. `limits` are the config's; the methods that take others serve to find a remedy."""

    def __init__(self, layout: Layout) -> None:
        self._layout, job = layout, layout.job
        self.limits = Limits(
            buffers=job.param_buffers,
            reuse_distance=job.stage3("max_reuse_distance", 10**9),
            prefetch=layout.prefetch_elements,
            live=job.stage3("max_live_parameters", 10**9),
        )

    def _listed(self, key: str, default: tuple[str, ...] = ()) -> tuple[str, ...]:
        job = self._layout.job
        if job.is_before(_LEAVES_SINCE):
            return ()
        given = job.get(f"{ZERO}.leaf_module.{key}")
        return tuple(map(str, default if given is None else given if isinstance(given, list) else [given]))

    @cached_property
    def _traces(self) -> list[Trace]:
        layout = self._layout
        classes = tuple(name.rpartition(".")[2] for name in self._listed("classes", _DEFAULT_LEAVES))
        tensors = frozenset(layout.swapped_params), frozenset(layout.persistent)
        leaves = classes, self._listed("names"), self._listed("name_suffixes")
        # Reads go ahead by twice what is being gathered. The limits that are tried for a remedy are only lower.
        reach = max(self.limits.reuse_distance, self.limits.live) + 3 * self.limits.live
        is_long = len(layout.model.shapes) > MOST_REPLAYED_TENSORS
        return _traces(_TraceInputs(ModelKey.of(layout.model), *tensors, *leaves, reach if is_long else None))

    def _replay(self, variant: int, limits: Limits) -> Replay:
        return _replay(self._traces[variant], limits, self._layout.accumulation)

    @cached_property
    def start_up_buffers(self) -> int:
        """The most that building the model may take. A profile can show that the script needs fewer."""
        layout, seen, observed = self._layout, self._layout.job.profiled, self._layout.model.observed
        needs_fewer = seen and observed and observed.param_buffers_in_use < seen.layout.initialized_together
        return max(0 if needs_fewer else layout.initialized_together, min(1, len(layout.param_files)))

    @property
    def ample_buffers(self) -> int:
        return max(len(self._layout.swapped_params), self.start_up_buffers)

    def needed_buffers(self, limits: Limits) -> list[int]:
        """Without prefetching, which can only add to it. One figure for each variant."""
        alone = replace(limits, buffers=self.ample_buffers, prefetch=0)
        floor = min(1, self.ample_buffers)
        return [max(floor, self._replay(variant, alone).most_buffers) for variant in range(len(self._traces))]

    @property
    def prefetch_is_erratic(self) -> bool:
        """Frozen parameters that were fetched for a recomputation are released although the trace has them used again.

        Prefetching then takes their buffers, and whether one is left depends on every detail of the order.
        """
        layout, flags = self._layout, self._layout.model.flags
        return flags.gradient_checkpointing and not layout.model.frozen.isdisjoint(layout.swapped_params)

    def _was_seen_to_run(self, limits: Limits) -> bool:
        """In a profile, with the same tensors on the drive."""
        layout, profiled = self._layout, self._layout.job.profiled
        seen = profiled.layout if profiled else None
        if seen is None or Fetching(seen).limits != limits:
            return False
        leaves = [each.job.get(f"{ZERO}.leaf_module") for each in (layout, seen)]
        same_tensors = seen.swapped_params.keys() == layout.swapped_params.keys()
        return same_tensors and seen.persistent == layout.persistent and leaves[0] == leaves[1]

    def outcome(self, limits: Limits) -> Outcome:
        if limits.buffers >= self.ample_buffers or self._was_seen_to_run(limits):
            return "runs"
        needed = self.needed_buffers(limits)
        if limits.buffers < min(needed):
            return "fails"
        if limits.buffers < max(*needed, self.start_up_buffers) or (limits.prefetch and self.prefetch_is_erratic):
            return "unknown"
        ran_out = {self._replay(variant, limits).ran_out for variant in range(len(self._traces))}
        return "unknown" if len(ran_out) > 1 else "fails" if ran_out.pop() else "runs"

    def least_buffers(self, limits: Limits) -> int:
        """A count with which it is known to run, and the least such unless prefetching gets in the way."""
        count = max(*self.needed_buffers(limits), self.start_up_buffers) if self.ample_buffers else 0
        while self.outcome(replace(limits, buffers=count)) != "runs":
            count = min(self.ample_buffers, count + 1 + count // 4)
        return count

    @cached_property
    def steady_state(self) -> Replay:
        """Of the likeliest variant, and with enough buffers if the config has too few."""
        found = self._replay(0, self.limits)
        return self._replay(0, replace(self.limits, buffers=self.ample_buffers)) if found.ran_out else found
