"""Real probes, as the milliseconds that each pass took."""

from itertools import accumulate

import pytest

from nvmebench.drive.drive_limit import read_limit
from nvmebench.drive.probe import read_probe
from nvmebench.measurements import Series
from nvmebench.search.samples import Request, Sample, Stream
from nvmebench.workload import generic_workload

# A cgroup's limits, with passes of 4 MiB, and of 32 MiB for the last.
BYTES_125 = "3 2 2 2 2 84 2 3 95 2 3 95 2 2 96 2 2 2 95 2 3 95 2 3 95 2 2 96"
REQUESTS_500 = "3 102 5 97 98 3 99 104 3 92 98 4 97"
BYTES_1000 = "21 20 21 20 20 19 20 19 30 20 19 58 21 20 56 19 20 58 20 21 57 21 20 20 58 20 20 57"
# The last limit again, on a host that stalled now and then.
UNSTALLED = "8 8 8 55 8 8 7 84 8 8 83 8 8 83 8 8 83 8 7 84 8 9 82 9 8 82"
STALLED = [
    "8 8 8 8 8 8 127 78 81 8 8 8 8 8 23 8 7 84 8 8 8 83 8 8 83 8 8 83",
    "7 7 7 7 7 48 7 7 109 42 41 42 41 7 7 6 7 7 80 7 7 85 7 7 86 7 6 86",
]
# No limit: two ranks on two cores, beside a compiler.
BUSY = [
    "8 5 5 5 12 6 18 13 5 14 13 5 5 9 12 36 5 11 5 5 11 9 12 32 6 16 10 5 5 5 13 16 20 5 11 13 5 5 5 8 5 14 36 7 13 5 "
    "14 16 12 28 16 6 5 6 8 5 5 13 36 7 5 5 5 8 5 5 14 5 35",
    "5 11 5 5 5 5 11 5 30 5 5 13 8 13 5 5 9 25 15 5 5 21 5 26 21 6 17 16 6 5 9 5 5 7 26 7 5 9 9 5 5 25 32 5 5 21 6 5 9 "
    "5 15 6 38 6 5 5 8 8 20 12 24 9 7 5 7 11 9 5 5 8 28",
]


def sample(text, pass_mib):
    ends = tuple(accumulate(int(word) / 1000 for word in text.split()))
    request = Request("calibrate", "1M-d32-p4-block-overlap", "read", stream=Stream(0.75, rest_seconds=0.1))
    return Sample(request, ends[-1], moved_bytes=len(ends) * pass_mib << 20, series=Series(pass_ends=ends))


def probe(text, pass_mib=4):
    return read_probe(sample(text, pass_mib))


@pytest.mark.parametrize(
    ("text", "pass_mib", "limit"), [(BYTES_125, 4, 125), (REQUESTS_500, 4, 62.5), (BYTES_1000, 32, 1000)]
)
def test_a_limit_shows_credit_and_then_its_own_pace(text, pass_mib, limit):
    found = probe(text, pass_mib)
    assert 0.05 < found.credit_seconds < 0.2
    assert found.bytes_per_second / 2**20 == pytest.approx(limit, rel=0.07)


@pytest.mark.parametrize("text", BUSY)
def test_a_busy_machine_shows_no_credit(text):
    assert (probe(text).credit_seconds, probe(text).is_unclear) == (0, False)


@pytest.mark.parametrize("text", STALLED)
def test_a_stalled_probe_between_two_others_neither_hides_their_limit_nor_changes_it(text):
    samples = [sample(one, 32) for one in (UNSTALLED, text, BYTES_1000)]
    limit = read_limit(samples, generic_workload("stream"), 1)
    assert limit.read_bytes_per_second / 2**20 == pytest.approx(1000, rel=0.03)


def test_the_uneven_passes_of_a_slow_drive_are_no_stalls():
    assert not probe("210 290 180 330", 32).is_unclear
