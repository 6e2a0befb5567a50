import math
import random

import pytest
from scipy import stats

from nvmebench.search.stats import Gain, median_interval, paired_gain, typical_value, unpaired_gain


def test_few_pairs_get_students_interval():
    pairs = [(1.3, 1.0), (1.1, 1.0), (2.5, 2.0), (1.2, 1.1), (1.4, 1.0)]
    expected = stats.ttest_1samp([math.log(a / b) for a, b in pairs], 0).confidence_interval()
    gain = paired_gain(pairs)
    assert (gain.low, gain.high) == pytest.approx((math.exp(expected.low), math.exp(expected.high)))


@pytest.mark.parametrize("count", [5, 8, 16, 24])
def test_the_interval_holds_the_truth_about_95_times_in_100(count):
    source = random.Random(count)
    gains = [paired_gain([(1.2 * source.lognormvariate(0, 0.1), 1) for _ in range(count)]) for _ in range(1500)]
    assert 0.92 < sum(gain.low <= 1.2 <= gain.high for gain in gains) / len(gains) < 0.98


def test_independent_speeds_get_welchs_interval():
    now, before = [2.0, 2.3, 1.9, 2.6, 2.2, 2.1], [1.0, 1.5, 1.1, 0.8, 1.3]
    expected = stats.ttest_ind(*(list(map(math.log, side)) for side in (now, before)), equal_var=False)
    gain = unpaired_gain(now, before, 0.9, 0, min_before=5, error_before=0)
    assert (gain.low, gain.high) == pytest.approx(tuple(map(math.exp, expected.confidence_interval(0.9))))


def test_a_typical_value_ignores_one_stall_in_ten_and_one_value_has_no_interval():
    value, interval = typical_value([2.0] * 9 + [0.01], 0.95, resolution=0.25)
    assert (value, *interval) == pytest.approx((2, 1.6, 2.5))
    assert typical_value([1.0], 0.95, resolution=0) == (1, None)


def test_one_stall_does_not_make_a_gain():
    assert paired_gain([(1.0, 1.0)] * 15 + [(50.0, 1.0)]).ratio == 1


def test_improved_needs_five_percent_and_an_interval_above_one():
    assert Gain(1.05, 1.001, 1.1).improved
    assert not Gain(1.049, 1.04, 1.06).improved
    assert Gain(1.2, 0.99, 1.4).inconclusive
    assert not Gain(1.0, 0.95, 1.05).inconclusive


@pytest.mark.parametrize(("count", "ranks"), [(5, (1, 5)), (6, (1, 6)), (10, (2, 9)), (16, (4, 13)), (24, (7, 18))])
def test_the_interval_of_a_median_has_the_ranks_of_the_sign_tests_table(count, ranks):
    assert median_interval(random.Random(0).sample(range(1, count + 1), count)) == ranks
