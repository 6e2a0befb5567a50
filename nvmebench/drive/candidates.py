"""From a grid of settings to the candidates that can differ at one transfer size."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from nvmebench.aio_setting import Setting
from nvmebench.knobs import AXES
from nvmebench.search.candidates import Candidate
from nvmebench.units import MIB

KEEPS_THRESHOLD = "threshold"
KEEPS_LAYOUT = "layout"
_FAST_ON_MOST_DRIVES = Setting(MIB, 32, 4)


def groups_of(setting: Setting, baseline: Setting) -> tuple[str, ...]:
    """What a setting keeps of the things that the baseline's checkpoints depend on."""
    if setting.swap_threshold_bytes != baseline.swap_threshold_bytes:
        return ()
    has_same_threads = setting.intra_op_parallelism == baseline.intra_op_parallelism
    return (KEEPS_THRESHOLD, KEEPS_LAYOUT) if has_same_threads else (KEEPS_THRESHOLD,)


def _candidate(setting: Setting, members: Sequence[Setting], baseline: Setting, tensor_bytes: int) -> Candidate:
    threads, depth = setting.intra_op_parallelism, setting.usable_depth(tensor_bytes)
    effective = replace(setting, queue_depth=depth)
    in_flight_bytes = min(tensor_bytes, setting.block_size * depth * threads)
    return Candidate(
        setting.key,
        factors=tuple(getattr(effective, knob.name) for knob in AXES.values()),
        derived_factors=(in_flight_bytes,),
        resources=threads,
        # Blocks above 1 MiB change which tensors DeepSpeed keeps in RAM.
        risk=setting.block_size > MIB,
        groups=frozenset(groups_of(setting, baseline)),
        equivalents=tuple(member.key for member in members if member != setting),
    )


def candidates_of(
    settings: Iterable[Setting],
    baseline: Setting,
    tensor_bytes: int,
    *,
    sampled: Collection[str] = (),
    merge: bool = True,
) -> list[Candidate]:
    """Each class of equal settings is measured as the baseline if it is among them, else as the most modest.

    A job's tensors may be larger than ours, so depth falls below the baseline's only on evidence. For a stored run,
    `sampled` says which member was in fact measured.
    """

    def preference(s: Setting) -> tuple[int, ...]:
        shallower = s.queue_depth < baseline.queue_depth
        switches = (s.single_submit, not s.overlap_events)
        return s != baseline, s.key not in sampled, s.block_size, shallower, s.queue_depth, *switches

    classes = defaultdict(list)
    for setting in sorted({*settings, baseline}):
        classes[setting.behaviour(tensor_bytes) if merge else (setting,)].append(setting)
    return [_candidate(min(members, key=preference), members, baseline, tensor_bytes) for members in classes.values()]


def indistinct_depths(candidates: Iterable[Candidate]) -> dict[str, list[int]]:
    """For each candidate that stands for several queue depths, those depths."""
    depths = {c.key: {Setting.from_key(key).queue_depth for key in (c.key, *c.equivalents)} for c in candidates}
    return {key: sorted(found) for key, found in depths.items() if len(found) > 1}


def octaves_between(setting: Setting, other: Setting) -> float:
    sizes = ("block_size", "queue_depth", "intra_op_parallelism")
    octaves = sum(abs(math.log2(getattr(setting, name) / getattr(other, name))) for name in sizes)
    return octaves + (setting.single_submit != other.single_submit) + (setting.overlap_events != other.overlap_events)


def one_of_each_block_size(candidates: Sequence[Candidate], baseline: str) -> list[Candidate]:
    """For a drive with a limit, where the size of requests decides. Depth and threads only have to reach the limit.

    For each block size, the candidate nearest to the baseline; and the one that is fast on most drives.
    """
    by_setting = {Setting.from_key(candidate.key): candidate for candidate in candidates}
    chosen = by_promise(by_setting)[:1]
    for block_size in sorted({setting.block_size for setting in by_setting}):
        same = (setting for setting in by_setting if setting.block_size == block_size)
        chosen.append(min(same, key=lambda setting: (octaves_between(setting, Setting.from_key(baseline)), setting)))
    return [by_setting[setting] for setting in dict.fromkeys(chosen)]


def by_promise(settings: Iterable[Setting]) -> list[Setting]:
    """Nearest first to a setting that is fast on most drives. The first that works calibrates, and follows drift."""
    return sorted(set(settings), key=lambda setting: (octaves_between(setting, _FAST_ON_MOST_DRIVES), setting))
