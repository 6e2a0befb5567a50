"""Reading a paired comparison back from its samples."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import median

from nvmebench.search.samples import SIDES, Request, Sample, Side, disqualified_keys, in_stages
from nvmebench.search.stats import CONFIDENCE, Gain, median_interval, paired_gain, paired_times


@dataclass(frozen=True)
class Comparison:
    gain: Gain
    pairs: int
    keys: dict[Side, str]
    samples: list[Sample]

    def of_side(self, side: Side) -> list[Sample]:
        return [sample for sample in self.samples if sample.request.side == side]

    def step_seconds(self) -> dict[str, float]:
        """By candidate, where a pair is two timed steps. The gain is their quotient."""
        times = ([sample.cost for sample in self.of_side(side)] for side in SIDES)
        return dict(zip(map(self.keys.__getitem__, SIDES), paired_times(list(zip(*times, strict=True))), strict=True))

    def each_speed(self, side: Side) -> dict[str, list[float]]:
        """For each op, the work per second of every sample."""
        found: dict[str, list[float]] = defaultdict(list)
        for sample in self.of_side(side):
            found[sample.request.op].append(sample.work / sample.seconds)
        return found

    def intervals(self, side: Side) -> dict[str, tuple[float, float]]:
        """For each op, the 95% interval of its median speed."""
        intervals = {}
        for op, speeds in self.each_speed(side).items():
            margin = 1 + median(sample.resolution for sample in self.of_side(side) if sample.request.op == op)
            low, high = median_interval(speeds)
            intervals[op] = (low / margin, high * margin)
        return intervals

    def speeds(self, side: Side) -> dict[str, float]:
        return {op: median(speeds) for op, speeds in self.each_speed(side).items()}


def compared_keys(samples: Iterable[Sample]) -> dict[Side, str]:
    """The two sides of the latest comparison among one stage's samples."""
    return {sample.request.side: sample.request.key for sample in samples if sample.request.side}


def whole_pairs(samples: Iterable[Sample], wanted: Sequence[Request]) -> dict[int, list[Sample]]:
    """By number, the pairs that have each wanted side, key and op, without a failure and from one worker."""
    parts = list(dict.fromkeys((request.side, request.key, request.op) for request in wanted))
    pairs = {}
    for number, group in groupby(samples, lambda sample: sample.request.round):
        latest = {(s.request.side, s.request.key, s.request.op): s for s in group}
        pair = [latest[part] for part in parts if part in latest and not latest[part].error]
        if len(pair) == len(parts) and len({sample.worker for sample in pair}) == 1:
            pairs[number] = pair
    return pairs


def read_comparison(samples: Sequence[Sample], stage: str, weights: Mapping[str, float]) -> Comparison | None:
    """The outcome of a stage's pairs; None if one is missing, or if a side ever returned wrong data."""
    taken = in_stages(samples, stage)
    keys = compared_keys(taken)
    if len(keys) < len(SIDES) or disqualified_keys(samples) & set(keys.values()):
        return None
    wanted = [Request(stage, keys[side], op, side=side) for side in SIDES for op in weights]
    pairs = list(whole_pairs(taken, wanted).values())
    if len(pairs) < max(taken[-1].request.pairs or 0, 2):
        return None

    def cost(pair: list[Sample], side: Side) -> float:
        return sum(weights[sample.request.op] * sample.cost for sample in pair if sample.request.side == side)

    costs = [(cost(pair, "baseline"), cost(pair, "challenger")) for pair in pairs]
    gain = paired_gain(costs, taken[-1].request.confidence or CONFIDENCE)
    compared = [sample for pair in pairs for sample in pair]
    sides = (median(sample.resolution for sample in compared if sample.request.side == side) for side in SIDES)
    margin = 1 + math.hypot(*sides)
    return Comparison(Gain(gain.ratio, gain.low / margin, gain.high * margin), len(pairs), keys, compared)
