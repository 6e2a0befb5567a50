import random

import pytest

from nvmebench.search.budget import UNLIMITED_BYTES, UNLIMITED_SECONDS, Budget, CostModel
from nvmebench.search.comparison import read_comparison
from nvmebench.search.confirm import Pairing, compare
from nvmebench.search.samples import Sample, SampleSize
from nvmebench.search.session import Sampler, Session


class Steps(Sampler):
    def __init__(self, source, gain, noise):
        self.source, self.gain, self.noise = source, gain, noise

    def sample(self, request, *limits):
        seconds = (self.gain if request.key == "old" else 1) * self.source.lognormvariate(0, self.noise)
        return Sample(request, seconds, steps=1, spent_seconds=seconds)


def outcomes(gain, noise, count):
    source, found = random.Random(f"{gain}-{noise}"), []
    for _ in range(count):
        session = Session(Steps(source, gain, noise), CostModel(), Budget(UNLIMITED_SECONDS, UNLIMITED_BYTES), 0)
        compare(session, Pairing(SampleSize(), sequential=True), "old", "new")
        found.append(read_comparison(session.samples, "confirm", session.weights))
    return found


@pytest.mark.parametrize(("gain", "noise"), [(1, 0.07), (1.1, 0.05), (1, 0.25)])
def test_wherever_it_stops_the_interval_holds_the_truth_95_times_in_100(gain, noise):
    found = outcomes(gain, noise, 400)
    assert sum(one.gain.low <= gain <= one.gain.high for one in found) / len(found) > 0.93
    if gain == 1:
        assert sum(one.gain.improved for one in found) / len(found) <= 0.035


@pytest.mark.parametrize(
    ("gain", "noise", "pairs"), [(1, 0.01, 6), (2, 0.01, 6), (1.03, 0.002, 6), (1.05, 0.3, 24), (2, 0.4, 24)]
)
def test_it_stops_at_the_first_look_only_if_the_answer_is_plain_and_precise(gain, noise, pairs):
    assert {one.pairs for one in outcomes(gain, noise, 5)} == {pairs}
