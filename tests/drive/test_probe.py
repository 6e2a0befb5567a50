"""Real probes, as the milliseconds that each pass took."""

from itertools import accumulate

import pytest

from nvmebench.drive.drive_limit import read_probe
from nvmebench.measurements import Series
from nvmebench.search.samples import Request, Sample

# A cgroup's limits, with passes of 4 MiB, and of 32 MiB for the last.
BYTES_125 = "3 2 2 2 2 84 2 3 95 2 3 95 2 2 96 2 2 2 95 2 3 95 2 3 95 2 2 96"
REQUESTS_500 = "3 102 5 97 98 3 99 104 3 92 98 4 97"
BYTES_1000 = "21 20 21 20 20 19 20 19 30 20 19 58 21 20 56 19 20 58 20 21 57 21 20 20 58 20 20 57"
# No limit: two ranks on two cores, beside a compiler.
BUSY = [
    "8 5 5 5 12 6 18 13 5 14 13 5 5 9 12 36 5 11 5 5 11 9 12 32 6 16 10 5 5 5 13 16 20 5 11 13 5 5 5 8 5 14 36 7 13 5 "
    "14 16 12 28 16 6 5 6 8 5 5 13 36 7 5 5 5 8 5 5 14 5 35",
    "5 11 5 5 5 5 11 5 30 5 5 13 8 13 5 5 9 25 15 5 5 21 5 26 21 6 17 16 6 5 9 5 5 7 26 7 5 9 9 5 5 25 32 5 5 21 6 5 9 "
    "5 15 6 38 6 5 5 8 8 20 12 24 9 7 5 7 11 9 5 5 8 28",
]


def probe(text, pass_mib=4):
    ends = tuple(accumulate(int(word) / 1000 for word in text.split()))
    request = Request("calibrate", "1M-d32-p4-block-overlap", "read")
    return read_probe(Sample(request, ends[-1], moved_bytes=len(ends) * pass_mib << 20, series=Series(pass_ends=ends)))


@pytest.mark.parametrize(
    ("text", "pass_mib", "limit"), [(BYTES_125, 4, 125), (REQUESTS_500, 4, 62.5), (BYTES_1000, 32, 1000)]
)
def test_a_limit_shows_credit_and_then_its_own_pace(text, pass_mib, limit):
    found = probe(text, pass_mib)
    assert 0.05 < found.credit_seconds < 0.2
    assert found.bytes_per_second / 2**20 == pytest.approx(limit, rel=0.07)


@pytest.mark.parametrize("text", BUSY)
def test_a_busy_machine_shows_no_credit(text):
    assert probe(text).credit_seconds == 0
