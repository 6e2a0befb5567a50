"""Deciding at a job's size and the speed that lasts, on synthetic drives whose truth is known."""

import re
from dataclasses import replace

import pytest

from nvmebench import apply_settings, check_config
from nvmebench.aio_setting import DEFAULTS, Setting
from nvmebench.drive.drops import Drop
from nvmebench.drive.plan import TransferCosts
from nvmebench.drive.preparation import search_spec
from nvmebench.drive.resizing import size_after
from nvmebench.search.samples import SampleSize
from nvmebench.units import GIB, KIB, MIB, parse_size
from nvmebench.workload import Traffic, Workload, generic_workload
from tests.support import cli, drives
from tests.support.drives import search
from tests.support.jobs import write_json, zero3
from tests.support.released import conclude_stored
from tests.support.runs import cloud_place, store_run


def job_of(step_bytes):
    return Workload("job", (Traffic("states", step_bytes, step_bytes, GIB),), derived=True)


def concluded(tmp_path, outcome, **changes):
    return conclude_stored(store_run(tmp_path / "run", outcome, **changes))


def codes_of(best):
    return {finding.code for finding in best.findings}


def stage(outcome, name):
    return [sample for sample in outcome.journal if sample.request.stage == name]


def test_a_plain_sweep_decides_on_large_transfers_over_many_files_within_half_of_ds_nvme_tunes_wear(tmp_path):
    drive = drives.Hill(0, noise=0.03)
    outcome = search(drive)
    conclusion = concluded(tmp_path, outcome)
    best, deciding = (
        conclusion.best,
        [sample.request for name in ("final", "confirm") for sample in stage(outcome, name)],
    )
    assert {(request.size_bytes, request.file_sets) for request in deciding} == {(256 * MIB, 16)}
    assert 20 * GIB < drive.written <= 25 * GIB
    assert best.sustained_over_bytes == sum(sample.written_bytes for sample in stage(outcome, "sustain")) > 5 * GIB
    assert best.sustained_bytes_per_second == pytest.approx(drive.true_speed(best.aio, "write", 256 * MIB), rel=0.03)
    assert (best.slowed_after_bytes, codes_of(best)) == (None, set())
    assert "of unbroken writes" in conclusion.report().remarks[0]


def test_the_intervals_of_the_lasting_speeds_hold_the_truth_most_of_the_time(tmp_path):
    outcomes = (search(drives.Drive(seed), seed, settings=[DEFAULTS]) for seed in range(30))
    bests = [concluded(tmp_path / str(number), outcome).best for number, outcome in enumerate(outcomes)]
    intervals = [interval for best in bests for interval in (best.read_interval, best.write_interval)]
    assert sum(low <= drives.Drive.top <= high for low, high in intervals) >= 0.88 * len(intervals)
    assert max(high / low for low, high in intervals) < 1.25


def test_a_depth_that_small_transfers_cannot_use_is_found():
    assert [search(drives.NeedsDepth(seed, noise=0.03), seed).pick.queue_depth for seed in range(3)] == [128] * 3


@pytest.mark.parametrize(
    ("options", "files", "stream"),
    [
        ({}, 20, 40),
        ({"disk_bytes": 5 * GIB}, 5, 40),
        # The stream has what deciding leaves.
        ({"write_bytes": 30 * GIB}, 5, 8),
    ],
)
def test_a_job_gets_its_own_files_and_two_steps_as_far_as_space_and_budget_allow(tmp_path, options, files, stream):
    drive = drives.Plateau(0, noise=0.02)
    outcome = search(drive, workload=job_of(20 * GIB), seconds=3600, **options)
    best, last = concluded(tmp_path, outcome).best, stage(outcome, "sustain")[-1].request
    assert last.size_bytes * last.file_sets == pytest.approx(files * GIB, rel=0.1)
    assert stream * GIB <= best.sustained_over_bytes < 1.8 * stream * GIB
    assert ("stream-short" in codes_of(best)) == (stream < 40)
    assert drive.written <= options.get("write_bytes", 256 * GIB)


@pytest.mark.parametrize("step_gib", [1, 3, 20, 200])
@pytest.mark.parametrize("top_gib", [1, 7])
def test_no_job_is_so_large_that_its_settings_go_unscreened(step_gib, top_gib):
    drive = type("Own", (drives.Hill,), {"top": top_gib * GIB})(0, noise=0.02)
    step_bytes = step_gib * GIB
    parts = (
        Traffic("states", 3 * step_bytes, 3 * step_bytes, 384 * MIB, 3),
        Traffic("gradients", step_bytes, step_bytes, 16 * MIB, 24),
    )
    outcome = search(drive, workload=Workload("job", parts, derived=True), seconds=3600)
    assert len({sample.request.key for sample in stage(outcome, "screen")}) > 50
    assert len(stage(outcome, "race")) >= 8 and len(stage(outcome, "final")) >= 20


def test_a_very_large_job_stays_within_the_cap():
    drive = drives.Plateau(0, noise=0.02)
    search(drive, workload=job_of(900 * GIB), seconds=3600)
    assert 230 * GIB < drive.written <= 256 * GIB


@pytest.mark.parametrize("seed", range(3))
def test_a_job_that_fills_the_write_cache_gets_the_speed_behind_it(tmp_path, seed):
    outcome = search(drives.WriteCache(seed), seed, workload=job_of(16 * GIB), seconds=3600)
    best = concluded(tmp_path, outcome).best
    # The cache also drains while the job reads, so a byte is read and written in the time that it takes to drain.
    assert 1 / (1 / best.read_bytes_per_second + 1 / best.write_bytes_per_second) == pytest.approx(200 * MIB, rel=0.15)
    assert best.slowed_after_bytes > 16 * GIB and "slowed" in codes_of(best)


@pytest.mark.parametrize("credit_gib", [2, 7, 12, 16, 22])
@pytest.mark.parametrize("limit_mib", [125, 1000])
def test_wherever_the_credit_ends_nothing_is_advised_from_before(tmp_path, credit_gib, limit_mib):
    """The drive still grants a tenth of a second of credit afterwards, which must not count either."""
    limits = {"credit_bytes": credit_gib * GIB, "bytes_per_second": limit_mib * MIB}
    outcome = search(type("Own", (drives.SpentCredit,), limits)(0, noise=0.02), huge_pages=True, time_may_grow=True)
    conclusion = concluded(tmp_path, outcome, huge_pages=True)
    best = conclusion.best
    assert (best.read_bytes_per_second, best.write_bytes_per_second) == pytest.approx([limit_mib * MIB] * 2, rel=0.06)
    assert (best.verdict, best.aio, best.env, best.on_huge_pages) == ("no-gain", DEFAULTS, {}, False)
    assert best.slowed_after_bytes >= credit_gib * GIB and "slowed" in codes_of(best)
    assert "huge pages" not in conclusion.report().headline


@pytest.mark.parametrize("cache_gib", [3, 9, 16, 22])
@pytest.mark.parametrize(("read_share", "is_advised"), [(1, True), (0.75, False)])
def test_huge_pages_stay_after_a_drop_only_if_it_spared_the_reads(tmp_path, cache_gib, read_share, is_advised):
    class Filling(drives.Drive):
        huge_pages_gain = 1.5

        def condition(self, op):
            return 1.0 if self.written < cache_gib * GIB else 0.1 if op == "write" else read_share

    outcome = search(Filling(0, noise=0.02), huge_pages=True, time_may_grow=True)
    conclusion = concluded(tmp_path, outcome, huge_pages=True)
    best = conclusion.best
    assert "slowed" in codes_of(best)
    assert [bool(best.env), best.on_huge_pages, "huge pages" in conclusion.report().headline] == [is_advised] * 3
    assert best.read_bytes_per_second == pytest.approx(Filling.top * (1.5 if is_advised else read_share), rel=0.03)


@pytest.mark.parametrize("workload", ["stream", job_of(20 * GIB)], ids=["a common job", "20 GiB of files"])
@pytest.mark.parametrize("cache_gib", [3, 4, 5, 6, 7, 9, 14, 19])
def test_the_bytes_after_which_the_drive_slowed_enclose_its_cache_also_if_writing_the_files_filled_it(
    tmp_path, workload, cache_gib
):
    class Filling(drives.Drive):
        def condition(self, op):
            return 0.1 if op == "write" and self.written >= cache_gib * GIB else 1.0

    best = concluded(tmp_path, search(Filling(0, noise=0.02), workload=workload, seconds=3600)).best
    (seen,) = (finding.seen for finding in best.findings if finding.code == "slowed")
    least, most = map(parse_size, re.match(r"After between (.+?) and (.+?) of writes", seen).groups())
    assert least <= cache_gib * GIB <= best.slowed_after_bytes == pytest.approx(most, rel=0.01)


@pytest.mark.parametrize(("limit", "io_bytes"), [(40 * MIB, 8 * MIB), (200 * MIB, None), (1000 * MIB, None)])
def test_a_limit_is_recognised_after_a_drop_also_if_the_pauses_between_samples_earn_little_credit(
    tmp_path, limit, io_bytes
):
    class WritesLimited(drives.SpentCredit):
        credit_bytes, bytes_per_second = 500 * MIB if io_bytes else 16 * GIB, limit

        def true_speed(self, setting, op, size):
            return self.top if op == "read" else self.bytes_per_second

        def pass_seconds(self, request, speed):
            return (drives.Drive if request.op == "read" else drives.SpentCredit).pass_seconds(self, request, speed)

    budgets = {"seconds": 65, "write_bytes": 3 * GIB} if io_bytes else {"time_may_grow": True}
    outcome = search(WritesLimited(0, noise=0.02), io_bytes=io_bytes, **budgets)
    # Single passes under a limit end on its batches, which favours some settings although none is faster.
    assert {bool(one.request.stream) for one in outcome.journal if one.request.drops} == {True}
    assert concluded(tmp_path, outcome).best.write_bytes_per_second == pytest.approx(limit, rel=0.01)


def test_samples_stay_unbroken_after_a_drop_if_the_probe_for_a_limit_fails():
    class ProbeFails(drives.SpentCredit):
        bytes_per_second = 1000 * MIB

        def sample(self, request, *limits):
            sample = super().sample(request, *limits)
            is_rested = request.stage == "credit" and request.stream and request.stream.rest_seconds
            return replace(sample, error="The worker ended.") if is_rested else sample

    journal = search(ProbeFails(0, noise=0.02), time_may_grow=True).journal
    assert any(one.error for one in journal)
    assert {bool(one.request.stream) for one in journal if one.request.drops} == {True}


def test_writes_after_a_drop_are_sized_by_their_own_speed_also_if_reads_showed_it_first():
    drive, size = drives.Drive(0, noise=0), SampleSize(256 * MIB)
    session = search(drive).session

    def sample(op, speed):
        return replace(
            session.samples[-1],
            request=size.request("sustain", DEFAULTS.key, op),
            seconds=256 * MIB / speed,
            moved_bytes=256 * MIB,
        )

    session.samples += [sample("write", 40 * MIB), sample("read", 500 * MIB)]
    drop = Drop(DEFAULTS.key, session.samples[-3], session.samples[-1], drive.top, 500 * MIB, is_sure=True)
    after = size_after(drop, session, TransferCosts(generic_workload("stream"), 1), size)
    # One pass of 6.4 s outlasts any credit, and one more is timed. At the speed of the reads it would be three.
    assert after.stream and after.repeats["write"] == 2


def test_a_run_that_was_stopped_right_after_a_drop_does_not_claim_to_have_chosen_again(tmp_path):
    outcome = search(drives.SpentCredit(0, noise=0.02), time_may_grow=True)
    del outcome.journal[1 + next(number for number, one in enumerate(outcome.journal) if one.request.drops) :]
    best = concluded(tmp_path, outcome).best
    assert (best.verdict, best.sustained_bytes_per_second) == ("unconfirmed", None)
    assert [finding.fix for finding in best.findings if finding.code == "slowed"] == [""]


@pytest.mark.parametrize("before", [{}, {"speed": drives.Drive.speed}], ids=["a gain", "no gain"])
def test_a_verdict_from_before_a_drop_is_not_confirmed_if_no_budget_is_left_to_decide_again(tmp_path, before):
    drive = type("Late", (drives.SpentCredit,), {"credit_bytes": 22 * GIB, **before})(0, noise=0.02)
    conclusion = concluded(tmp_path, search(drive, write_bytes=24 * GIB, huge_pages=True), huge_pages=True)
    best = conclusion.best
    assert (best.verdict, best.gain, best.env, best.sustained_bytes_per_second) == ("unconfirmed", None, {}, None)
    assert best.write_bytes_per_second == pytest.approx(125 * MIB, rel=0.06)
    assert "slowed-undecided" in codes_of(best) and best.may_be_a_burst and drive.written <= 24 * GIB
    assert "figure" not in {finding.key for finding in conclusion.report().content().findings}
    config = write_json("c.json", zero3(tmp_path, aio={"block_size": 256 * KIB, "queue_depth": 32}))
    assert apply_settings(tmp_path / "run", config).aio == Setting(256 * KIB, 32)


def test_the_speeds_of_bursts_give_no_time_for_a_step(tmp_path):
    outcome = search(drives.Drive(0))
    outcome.journal[:] = [one for one in outcome.journal if one.request.stage not in ("sustain", "read-back")]
    assert "not-sustained" in codes_of(concluded(tmp_path, outcome).best)
    checked = check_config(write_json("c.json", zero3(tmp_path)), model="125M", best=tmp_path / "run")
    assert checked.estimates.io_seconds_per_step is None
    assert any("may not last" in reason for reason in checked.not_checked)


@pytest.mark.parametrize("where", ["final", "confirm", "sustain"])
@pytest.mark.parametrize("drops", [0, 1])
@pytest.mark.parametrize(("limit", "taken"), [(125 * MIB, 3), (600 * MIB, 1)])
def test_a_run_resumes_on_either_side_of_a_drop(tmp_path, where, drops, limit, taken):
    options = {"huge_pages": True, "time_may_grow": True}
    kind = type("Own", (drives.SpentCredit,), {"bytes_per_second": limit})
    journal = search(kind(0, noise=0.02), **options).journal
    stop = taken + next(n for n, one in enumerate(journal) if (one.request.stage, one.request.drops) == (where, drops))
    drive, recorded = kind(1, noise=0.02), [replace(one, worker="first") for one in journal[:stop]]
    drive.written = sum(sample.written_bytes for sample in recorded)
    best = concluded(tmp_path, search(drive, recorded=recorded, **options), huge_pages=True).best
    assert best.verdict == "no-gain"
    assert (best.read_bytes_per_second, best.write_bytes_per_second) == pytest.approx((limit, limit), rel=0.06)


def test_a_limit_that_falls_is_followed_and_the_run_resumes_after_that(tmp_path):
    class Falling(drives.ByteLimited):
        def limit(self, setting, size):
            return (1000 if self.written < 16 * GIB else 250) * MIB

    journal = search(Falling(0, noise=0.02), time_may_grow=True).journal
    stop = 2 + next(number for number, sample in enumerate(journal) if sample.request.drops)
    drive = Falling(1, noise=0.02)
    drive.written = sum(sample.written_bytes for sample in journal[:stop])
    best = concluded(tmp_path, search(drive, recorded=journal[:stop], time_may_grow=True)).best
    assert (best.verdict, best.drive_limit) == ("no-gain", None)
    assert (best.read_bytes_per_second, best.write_bytes_per_second) == pytest.approx([250 * MIB] * 2, rel=0.03)


def test_a_budget_given_on_resuming_replaces_a_default_that_could_grow(tmp_path):
    plan = concluded(tmp_path, search(drives.Drive(0)), write_budget_bytes=30 * GIB).run.plan
    assert search_spec(plan, [DEFAULTS]).limits.write_budget(1, needed_bytes=99 * GIB) == 30 * GIB


def test_a_long_stream_overwrites_no_files_that_are_still_to_be_checked():
    outcome = search(drives.Drive(0, noise=0.2), seconds=5400, write_bytes=2048 * GIB, sustain=True)
    assert {2 * one.request.repeats <= one.request.file_sets for one in stage(outcome, "sustain")} == {True}
    assert outcome.journal[-1].request.stage == "read-back"


@pytest.mark.parametrize("kind", [drives.Hill, drives.SpentCredit, drives.ByteLimited])
def test_resuming_a_finished_run_writes_nothing(kind):
    journal, drive = search(kind(0), time_may_grow=True).journal, kind(0)
    search(drive, recorded=journal, time_may_grow=True)
    assert drive.written == 0


def test_a_lesser_fall_shortens_what_the_speed_held_for(tmp_path):
    class Warming(drives.Drive):
        def condition(self, op):
            return 1 if self.written < 20 * GIB else 0.78

    best = concluded(tmp_path, search(Warming(0, noise=0.02))).best
    assert best.write_bytes_per_second == pytest.approx(0.78 * Warming.top, rel=0.03)
    assert (best.sustained_over_bytes, best.slowed_after_bytes) == (pytest.approx(4 * GIB, rel=0.15), None)


def test_a_thorough_sweep_outlasts_a_larger_cache(tmp_path):
    class LargeCache(drives.Plateau):
        def condition(self, op):
            return 1.0 if self.written < 60 * GIB else 0.3

    drive = LargeCache(0, noise=0.02)
    best = concluded(tmp_path, search(drive, seconds=1200, write_bytes=256 * GIB, sustain=True), sustain=True).best
    assert best.sustained_bytes_per_second == pytest.approx(0.3 * drive.speed(best.aio, "write", 256 * MIB), rel=0.03)
    assert codes_of(best) == {"slowed"}


@pytest.mark.parametrize(("kind", "is_known"), [(drives.Drive, False), (drives.SpentCredit, True)])
def test_a_cloud_volume_has_a_lasting_speed_only_once_its_credit_was_seen_to_end(tmp_path, kind, is_known):
    outcome = search(kind(0, noise=0.02), time_may_grow=True, has_long_credit=True)
    conclusion = concluded(tmp_path, outcome, places=[cloud_place()])
    assert (conclusion.best.sustained_bytes_per_second is not None) == is_known
    assert ("perhaps on burst credit" in conclusion.report().remarks[0]) != is_known
    checked = check_config(write_json("c.json", zero3(tmp_path)), model="125M", best=tmp_path / "run")
    assert (checked.estimates.io_seconds_per_step is not None) == is_known
    assert any("may not last" in reason for reason in checked.not_checked) != is_known


def test_a_cache_that_only_answers_for_small_files_is_not_taken_for_spent_credit(tmp_path):
    class HostCache(drives.Drive):
        def speed(self, setting, op, size):
            return self.top * (2 if size <= 64 * MIB else 0.5)

    outcome = search(HostCache(0, noise=0.02), time_may_grow=True, has_long_credit=True)
    best = concluded(tmp_path, outcome, places=[cloud_place()]).best
    assert best.read_bytes_per_second == pytest.approx(HostCache.top / 2, rel=0.05)
    assert (best.sustained_bytes_per_second, best.may_be_a_burst) == (None, True)
    assert any("a cache answered" in finding.seen for finding in best.findings)


def test_a_run_that_is_about_to_start_is_not_warned_of_what_it_has_not_measured(tmp_path):
    assert codes_of(concluded(tmp_path, search(drives.Drive(0)), places=[cloud_place()], samples=[]).best) == set()


def test_a_run_without_a_stream_has_no_lasting_speed_for_a_cloud_volume_either(tmp_path):
    assert concluded(tmp_path, search(drives.Drive(0), job=None), places=[cloud_place()]).best.may_be_a_burst


def test_a_job_that_hardly_writes_does_not_read_terabytes_to_fill_a_write_cache(tmp_path):
    lora = Traffic("parameters", 4 * GIB, 20 * MIB, 16 * MIB, 5, files_bytes=2 * GIB)
    workload = Workload("job", (lora,), derived=True)

    class WritesLittle(drives.Plateau):
        def sample(self, request, *limits):
            sample = super().sample(request, *limits)
            unwritten = sample.moved_bytes - request.repeats * workload.pass_bytes("write", request.size_bytes)
            return replace(sample, written_bytes=sample.written_bytes - unwritten) if request.op == "write" else sample

    stream = stage(search(WritesLittle(0, noise=0.02), workload=workload, seconds=3600), "sustain")
    assert 2 * GIB < sum(sample.moved_bytes for sample in stream if sample.request.op == "read") < 10 * GIB


def test_parameters_that_are_read_twice_in_a_step_count_once_among_the_files(tmp_path):
    config = write_json("c.json", zero3(tmp_path, {"device": "nvme", "nvme_path": str(tmp_path), "max_in_cpu": 0}))
    said = cli.run(
        "sweep", tmp_path, "--config", config, "--model", "1B", "--lora", 8, "--ranks", 1, "--dry-run"
    ).stdout
    # A billion parameters of two bytes, and a little for the adapters' states.
    assert 1.7 < float(said.partition("swaps to ")[2].partition(" GiB of files")[0]) < 2.1


def test_a_slow_read_back_is_no_part_of_the_stream(tmp_path):
    outcome = search(drives.Drive(0, noise=0.02))
    over_bytes = concluded(tmp_path / "even", outcome).best.sustained_over_bytes
    for number in (-1, -2, -4):
        assert outcome.journal[number].request.op == "read"
        outcome.journal[number] = replace(outcome.journal[number], seconds=1.3 * outcome.journal[number].seconds)
    assert concluded(tmp_path, outcome).best.sustained_over_bytes == over_bytes


def test_a_released_thorough_run_whose_cache_filled_keeps_its_verdict(tmp_path):
    """Its plan has no job, and it never decided again."""

    class Filling(drives.TwentyPercent):
        def condition(self, op):
            return 1.0 if self.written < 30 * GIB else 0.3

    outcome = search(Filling(0, noise=0.02), job=None, sustain=True, seconds=1200, write_bytes=256 * GIB)
    outcome.journal[:] = [one for one in outcome.journal if not one.request.drops and one.request.stage != "credit"]
    best = concluded(tmp_path, outcome, sustain=True).best
    assert (best.verdict, best.may_be_a_burst, "sustained-slower" in codes_of(best)) == ("improved", True, True)
