"""From a grid of settings to the candidates that can differ at one transfer size."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from nvmebench.search.protocol import Candidate
from nvmebench.settings import Setting
from nvmebench.units import MIB

KEEPS_THRESHOLD = "threshold"
KEEPS_LAYOUT = "layout"


@dataclass(frozen=True)
class Field:
    candidates: list[Candidate]
    # Every setting's key, mapped to the candidate that is measured in its place.
    measured_as: dict[str, str]

    def hidden_depths(self) -> dict[str, list[int]]:
        """For each candidate that stands for several queue depths, those depths."""
        depths: dict[str, set[int]] = defaultdict(set)
        for key, stand_in in self.measured_as.items():
            if key != stand_in:
                depths[stand_in] |= {Setting.from_key(key).queue_depth, Setting.from_key(stand_in).queue_depth}
        return {key: sorted(found) for key, found in depths.items() if len(found) > 1}


def _candidate(setting: Setting, baseline: Setting, tensor_bytes: int) -> Candidate:
    threads = setting.intra_op_parallelism
    depth = setting.usable_depth(tensor_bytes)
    groups = set()
    if setting.swap_threshold_bytes == baseline.swap_threshold_bytes:
        groups.add(KEEPS_THRESHOLD)
        if threads == baseline.intra_op_parallelism:
            groups.add(KEEPS_LAYOUT)
    in_flight_bytes = min(tensor_bytes, setting.block_size * depth * threads)
    factors = (setting.block_size, depth, threads, setting.single_submit, setting.overlap_events, in_flight_bytes)
    return Candidate(setting.key, factors, threads, setting.block_size > MIB, frozenset(groups))


def make_field(
    settings: Iterable[Setting],
    baseline: Setting,
    tensor_bytes: int,
    *,
    sampled: Collection[str] = (),
    merge: bool = True,
) -> Field:
    """Each class of equal settings is measured as the baseline if it is among them, else as the most modest.

    A job's tensors may be larger than ours, so depth falls below the baseline's only on evidence. For a stored run,
    `sampled` says which member was in fact measured.
    """

    def preference(s: Setting) -> tuple[int, ...]:
        shallower = s.queue_depth < baseline.queue_depth
        return (
            s != baseline,
            s.key not in sampled,
            s.block_size,
            shallower,
            s.queue_depth,
            s.single_submit,
            not s.overlap_events,
        )

    classes = defaultdict(list)
    for setting in sorted({*settings, baseline}):
        classes[setting.behaviour(tensor_bytes) if merge else (setting,)].append(setting)
    candidates, measured_as = [], {}
    for members in classes.values():
        chosen = min(members, key=preference)
        candidates.append(_candidate(chosen, baseline, tensor_bytes))
        measured_as.update({member.key: chosen.key for member in members})
    return Field(candidates, measured_as)


def reference_setting(settings: Iterable[Setting]) -> Setting:
    """The setting nearest to one that is fast on most drives. It calibrates, and is repeated to follow drift."""

    def distance(s: Setting) -> tuple[float, Setting]:
        ratios = (s.block_size / MIB, s.queue_depth / 32, s.intra_op_parallelism / 4)
        return sum(abs(math.log2(ratio)) for ratio in ratios) + s.single_submit + (not s.overlap_events), s

    return min(settings, key=distance)
