"""What comes before the search, on synthetic drives: burst credit, the choice of pages, and the forecast."""

import re
from dataclasses import replace

import pytest

from nvmebench.aio_setting import DEFAULTS, Setting
from nvmebench.drive.drive_limit import read_limit
from nvmebench.observer import Observer
from nvmebench.search.samples import SEARCH_STAGES, in_stages
from nvmebench.units import GIB, KIB, MIB, parse_duration, parse_size
from tests.support import cli, drives
from tests.support.drives import search
from tests.support.jobs import write_json, zero3
from tests.support.released import conclude_stored
from tests.support.runs import store_run


def best_of(tmp_path, outcome, **changes):
    return conclude_stored(store_run(tmp_path / "run", outcome, **changes)).best


@pytest.mark.parametrize("kind", drives.LIMITED)
@pytest.mark.parametrize("options", [{}, {"seconds": 24}, {"write_bytes": 4 * GIB}, {"io_bytes": 8 * MIB}])
def test_a_limited_drives_speeds_are_those_of_an_unbroken_stream(tmp_path, kind, options):
    drive = kind(0)
    if kind is drives.FastVolume and "write_bytes" in options:  # Five pairs of streams write more than that.
        options = {"write_bytes": 10 * GIB}
    best = best_of(tmp_path, search(drive, **options))
    truth = drive.true_speed(best.aio, "read", best.workload["size_bytes"])
    assert (best.read_bytes_per_second, best.write_bytes_per_second) == pytest.approx((truth, truth), rel=0.03)
    assert best.verdict == "no-gain"
    assert drive.seconds <= options.get("seconds", 180)
    assert drive.written <= options.get("write_bytes", 40 * GIB)


def test_the_gain_over_small_blocks_is_the_ratio_of_the_request_sizes():
    outcome = search(drives.RequestLimited(0), baseline=Setting(128 * KIB))
    assert outcome.comparison.gain.ratio == pytest.approx(512 / 128, rel=0.03)


@pytest.mark.parametrize(
    ("kind", "baseline", "expected"),
    [
        (drives.ByteLimited, DEFAULTS, (None, 125 * MIB, 125 * MIB)),
        (drives.RequestLimited, DEFAULTS, (500, None, None)),
        (drives.ByteLimited, Setting(16 * KIB), (3000, 125 * MIB, 125 * MIB)),
    ],
)
def test_it_says_what_limits_the_drive_and_at_what(tmp_path, kind, baseline, expected):
    limit = best_of(tmp_path, search(kind(0), baseline=baseline), baseline=baseline.key).drive_limit
    found = (limit.requests_per_second, limit.read_bytes_per_second, limit.write_bytes_per_second)
    assert list(found) == [value and pytest.approx(value, rel=0.03) for value in expected]


def test_a_limit_on_writes_alone_is_found(tmp_path):
    class SlowWrites(drives.ByteLimited):
        def pass_seconds(self, request, speed):
            if request.op == "write":
                return super().pass_seconds(request, speed)
            self.idle(request.size_bytes / speed)
            return request.size_bytes / speed

    best = best_of(tmp_path, search(SlowWrites(0, noise=0.01)))
    assert (best.drive_limit.read_bytes_per_second, best.read_bytes_per_second > GIB) == (None, True)
    assert best.write_bytes_per_second == pytest.approx(125 * MIB, rel=0.03)


def test_stalls_in_the_middle_of_a_stream_are_not_taken_for_a_limit():
    class Hiccuping(drives.Plateau):
        def pass_seconds(self, request, speed):
            stall = self.random.uniform(0.02, 0.3) if request.stream and self.random.random() < 0.01 else 0
            return super().pass_seconds(request, speed) + stall

    sessions = [search(Hiccuping(seed), seed, settings=[DEFAULTS]).session for seed in range(60)]
    assert [session for session in sessions if read_limit(session.samples, session.model.workload, 1)] == []


@pytest.mark.parametrize("count", [1, 3, 8, 20])
def test_a_resumed_run_still_knows_of_the_limit(count):
    recorded = search(drives.ByteLimited(0)).session.samples[:count]
    speeds = search(drives.ByteLimited(0), recorded=recorded).comparison.speeds("baseline")
    assert speeds == pytest.approx({"read": 125 * MIB, "write": 125 * MIB}, rel=0.03)


@pytest.mark.parametrize(("gain", "is_huge"), [(1.5, True), (1, False)])
def test_the_memory_is_chosen_first_and_the_search_runs_on_it(tmp_path, gain, is_huge):
    drive = drives.TwentyPercent(0, noise=0.02)
    drive.huge_pages_gain = gain
    outcome = search(drive, huge_pages=True)
    best = best_of(tmp_path, outcome, huge_pages=True)
    assert {s.request.huge_pages for s in in_stages(outcome.session.samples, *SEARCH_STAGES, "confirm")} == {is_huge}
    assert (bool(best.env), best.on_huge_pages) == (is_huge, is_huge)
    assert best.read_bytes_per_second == pytest.approx(1.2 * gain * drive.top, rel=0.05)
    assert (best.env_gain.ratio, best.env_gain_baseline.ratio) == pytest.approx((gain, gain), rel=0.05)


@pytest.mark.parametrize(
    ("gain", "freed_share", "is_advised"), [(1, 0.25, True), (1, 0.9, False), (1, 1, False), (0.8, 0.25, False)]
)
def test_huge_pages_are_advised_if_only_just_freed_pages_are_slow(tmp_path, gain, freed_share, is_advised):
    class SlowOnFreedPages(drives.Drive):
        huge_pages_gain = gain

        def sample(self, request, *limits):
            self.is_freed = request.stage == "pages-just-freed" and not request.huge_pages
            return super().sample(request, *limits)

        def condition(self, op):
            return freed_share if self.is_freed else 1

    outcome = search(SlowOnFreedPages(0, noise=0.02), huge_pages=True)
    conclusion = conclude_stored(store_run(tmp_path / "run", outcome, huge_pages=True))
    best, report = conclusion.best, conclusion.report()
    assert (bool(best.env), best.on_huge_pages) == (is_advised, is_advised)
    assert best.env_gain.ratio == pytest.approx(gain, rel=0.05)
    # Most launches gain nothing, so no figure may lead the report or be promised by `apply`.
    assert "huge pages" not in report.headline and report.tone == "no-gain"
    applied = cli.run("apply", tmp_path / "run", write_json("c.json", zero3(tmp_path)))
    assert "as fast on huge pages" not in applied.stdout + applied.stderr
    assert ("in some launches" in applied.stdout + applied.stderr) == is_advised
    assert any("In some launches" in remark for remark in report.remarks) == is_advised
    if is_advised:
        assert best.env_gain_just_freed.ratio == pytest.approx(4, rel=0.05)


def test_a_poor_baseline_does_not_choose_the_memory():
    class HelpsFastSettings(drives.Plateau):
        def sample(self, request, *limits):
            self.huge_pages_gain = 1 if request.key.startswith("32K") else 1.5
            return super().sample(request, *limits)

    outcome = search(HelpsFastSettings(0, noise=0.02), huge_pages=True, baseline=Setting(32 * KIB, 1))
    assert outcome.comparison.samples[0].request.huge_pages


class Listener(Observer):
    said = ""

    def say(self, text):
        self.said += text


@pytest.mark.parametrize("kind", [drives.Hill, drives.CloudDisk, drives.Array, drives.RequestLimited])
@pytest.mark.parametrize("options", [{}, {"io_bytes": MIB}, {"baseline": Setting(32 * KIB, 1)}])
def test_a_run_stays_within_one_and_a_half_times_what_it_said_after_calibration(kind, options):
    drive, observer = kind(0), Listener()
    search(drive, observer=observer, **options)
    seconds, size = re.search(r"will take about (.+?) and (.+?) of writes", observer.said).groups()
    assert 0.3 < drive.seconds / parse_duration(seconds) <= 1.5
    assert 0.3 < drive.written / parse_size(size) <= 1.5


def test_without_a_stream_a_quiet_drive_gets_its_answer_for_less_wear_than_a_noisy_one():
    quiet, noisy = drives.Plateau(0, noise=0.01), drives.Plateau(0, noise=0.15)
    pairs = [search(drive, job=None).comparison.pairs for drive in (quiet, noisy)]
    assert (pairs[0], pairs[1] > 10) == (6, True)
    assert quiet.written < 0.8 * noisy.written


@pytest.mark.parametrize(
    ("factor", "key"),
    [
        (lambda number: 1, None),
        (lambda number: 1 + number % 2, "two modes"),
        (lambda number: 1.2 ** (number % 6), "spread"),
        (lambda number: 0.3, "contradiction"),
    ],
)
def test_a_confirmation_that_cannot_be_taken_as_it_stands_is_flagged(tmp_path, factor, key):
    outcome = search(drives.Drive(0, noise=0.02), job=None)
    samples = [
        replace(s, seconds=s.seconds * factor(s.request.round)) if s.request.stage == "confirm" else s
        for s in outcome.session.samples
    ]
    best = best_of(tmp_path, outcome, samples=samples)
    assert [finding.key for finding in best.findings if finding.severity == "warning"] == ([key] if key else [])


def test_the_intervals_of_the_speeds_hold_the_truth_most_of_the_time():
    comparisons = [search(drives.Drive(seed), seed, settings=[DEFAULTS], job=None).comparison for seed in range(30)]
    intervals = [interval for one in comparisons for interval in one.intervals("baseline").values()]
    assert 0.88 <= sum(low <= drives.Drive.top <= high for low, high in intervals) / len(intervals) < 1
    assert max(high / low for low, high in intervals) < 1.5


@pytest.mark.parametrize("write_bytes", [None, 16 * GIB])
def test_a_high_limit_is_found_with_writes_alone(write_bytes):
    for seed in range(5):
        outcome = search(drives.FastVolume(seed), seed, workload="write", write_bytes=write_bytes)
        assert outcome.comparison.speeds("baseline")["write"] == pytest.approx(1000 * MIB, rel=0.05)


def test_a_budget_too_small_to_probe_writes_gets_a_warning(tmp_path):
    best = best_of(tmp_path, search(drives.Drive(0, noise=0.02), workload="write", write_bytes=40 * MIB))
    assert [(one.severity, one.fix) for one in best.findings if one.key == "burst credit"] == [
        ("warning", "Sweep again with a larger --write-budget to check.")
    ]


def test_a_limit_on_reads_alone_does_not_multiply_the_writes():
    class SlowReads(drives.ByteLimited):
        def limit(self, setting, size):
            return super().limit(setting, size) if self.op == "read" else 1e15

        def pass_seconds(self, request, speed):
            self.op = request.op
            return super().pass_seconds(request, speed)

    drive = SlowReads(0)
    outcome = search(drive)
    assert outcome.comparison.speeds("baseline")["read"] == pytest.approx(125 * MIB, rel=0.03)
    assert sum(one.written_bytes for one in outcome.journal if one.request.stage != "sustain") < 8 * GIB


def test_a_budget_of_our_own_choice_grows_to_what_streams_need():
    outcome = search(drives.ByteLimited(0), io_bytes=8 * MIB, write_bytes=48 * 8 * MIB, budget_may_grow=True)
    assert outcome.comparison.speeds("baseline")["write"] == pytest.approx(125 * MIB, rel=0.03)
