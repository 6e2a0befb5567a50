"""A forward pass without most of its repeated layers and experts, which a replay would only go through again and again.

What DeepSpeed does at a module depends only on the modules within some distance of it. So of a long row of modules
that are alike, those near its ends stay, and one in the middle stands for all the others.
"""

from collections import Counter
from dataclasses import replace
from itertools import groupby

from nvmebench.zero.coordinator import Parameters, params_within
from nvmebench.zero.models.model import Call


class _Shortener:
    def __init__(self, root: Call, parameters: Parameters, reach_elements: int) -> None:
        self._parameters, self._reach_elements = parameters, reach_elements
        self.stands_for: Counter[str] = Counter()
        # A swapped parameter that stays gathered takes a buffer for good, and a tied one is used far away.
        owners = Counter(name for call in root.walk() for name in call.params if name not in call.external)
        self._irregular = {name for name, uses in owners.items() if uses > 1}
        self._irregular |= {name for name in parameters.persistent if name in parameters.swapped}

    def _traits(self, name: str) -> object:
        known = self._parameters
        if name in self._irregular:
            return name
        return known.elements[name], name in known.swapped, name in known.persistent, name in known.frozen

    def _row(self, calls: list[Call]) -> list[Call]:
        elements = sum(self._parameters.elements[name] for name in params_within(calls[0]))
        kept = 1 + self._reach_elements // elements if elements else len(calls)
        if len(calls) <= 2 * kept + 1:
            return calls
        for name in params_within(calls[kept]):
            self.stands_for[name] = (1 + self.stands_for[name]) * (len(calls) - 2 * kept) - 1
        return [*calls[: kept + 1], *calls[-kept:]]

    def shorten(self, call: Call) -> tuple[Call, int]:
        """With a hash that is the same for calls that are alike."""
        is_leaf = call.module in self._parameters.leaves
        own = (call.kind, call.checkpointed, call.hooks_repeated, is_leaf, *map(self._traits, call.params))
        if not call.children:
            return call, hash(own)
        inner = list(map(self.shorten, call.children))
        rows = ([child for child, _ in row] for _, row in groupby(inner, key=lambda each: each[1]))
        children = tuple(child for row in rows for child in self._row(row))
        return replace(call, children=children), hash((own, *(likeness for _, likeness in inner)))


def shortened(root: Call, parameters: Parameters, reach_elements: int) -> tuple[Call, Counter[str]]:
    """The pass, and for how many others each of its tensors stands.

    `reach_elements` is how far DeepSpeed looks ahead, in elements of the parameters that it passes.
    """
    shortener = _Shortener(root, parameters, reach_elements)
    return shortener.shorten(root)[0], shortener.stands_for
