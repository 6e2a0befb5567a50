"""Settings that crash or return wrong data, on synthetic drives."""

from dataclasses import replace

import pytest

import nvmebench
from nvmebench.aio_setting import DEFAULTS, Setting
from nvmebench.errors import NvmebenchError
from nvmebench.search.samples import Sample
from nvmebench.units import GIB, MIB
from tests.support import drives
from tests.support.drives import GRID, search
from tests.support.jobs import write_json, zero3
from tests.support.released import conclude_stored, copy_run, edit_json
from tests.support.runs import store_run

REFERENCE = Setting(MIB, 32, 4)
WRONG = "3 of 512 pages do not hold what was last written"


class Faulty(drives.TwentyPercent):
    """Requests for which `strikes` is true fail, up to `times` of them."""

    def __init__(self, strikes, *, wrong_data=False, times=1):
        super().__init__(0, noise=0.03)
        self.strikes, self.wrong_data, self.times, self.struck = strikes, wrong_data, times, []

    def sample(self, request, *limits):
        if len(self.struck) < self.times and self.strikes(request):
            self.struck.append(request.key)
            return Sample(request, error=WRONG if self.wrong_data else "it aborted", wrong_data=self.wrong_data)
        return super().sample(request, *limits)


def in_third_pair(side):
    return lambda request: (request.stage, request.side, request.round) == ("confirm", side, 2)


@pytest.mark.parametrize(
    "strikes",
    [
        lambda request: request.stage == "calibrate",
        lambda request: request.stage == "race" and "-p4-" in request.key,
        in_third_pair("challenger"),
    ],
    ids=["calibrate", "race", "confirm"],
)
def test_wrong_data_once_disqualifies_a_setting_and_the_next_best_is_confirmed(tmp_path, strikes):
    drive = Faulty(strikes, wrong_data=True)
    outcome = search(drive)
    (wrong,) = drive.struck
    keys = [sample.request.key for sample in outcome.session.samples]
    assert outcome.session.samples[len(keys) - 1 - keys[::-1].index(wrong)].wrong_data  # It was never tried again.
    best = conclude_stored(store_run(tmp_path / "run", outcome)).best
    assert (best.verdict, best.aio.intra_op_parallelism) == ("improved", 4)
    assert wrong in best.disqualified
    assert not {best.key, *(one.key for one in best.alternatives)} & set(best.disqualified)
    (error,) = [finding for finding in best.findings if finding.severity == "error"]
    assert f"{wrong} is disqualified" in error.seen


@pytest.mark.parametrize("stage", ["sustain", "read-back"])
def test_wrong_data_after_the_verdict_takes_it_back_and_a_crash_does_not(tmp_path, stage):
    options = {"seconds": 600, "write_bytes": 30 * GIB, "huge_pages": True, "sustain": True}

    def best_after(*, wrong_data):
        drive = Faulty(lambda request: request.stage == stage and "-p4-" in request.key, wrong_data=wrong_data)
        outcome = search(drive, **options)
        return drive.struck[0], conclude_stored(store_run(tmp_path / str(wrong_data), outcome))

    struck, conclusion = best_after(wrong_data=False)
    assert (conclusion.best.verdict, conclusion.best.key) == ("improved", struck)
    struck, conclusion = best_after(wrong_data=True)
    assert conclusion.best.verdict == "unconfirmed"
    assert struck in conclusion.best.disqualified and struck != conclusion.best.key
    resumed = search(
        Faulty(lambda request: False), recorded=conclusion.run.samples, **options | {"write_bytes": 60 * GIB}
    )
    assert resumed.pick.intra_op_parallelism == 4 and resumed.pick.key != struck


def test_wrong_data_with_the_baseline_ends_the_search():
    with pytest.raises(NvmebenchError, match=f"Data came back wrong with {DEFAULTS.key}"):
        search(Faulty(in_third_pair("baseline"), wrong_data=True))


def test_a_setting_that_the_release_retried_after_wrong_data_is_no_longer_its_result():
    run = copy_run("sweep")
    winner = conclude_stored(run).best.key
    lines = (run / "samples.jsonl").read_text().splitlines(keepends=True)
    number = next(n for n, line in enumerate(lines) if '"confirm"' in line and winner in line)
    lines.insert(number, lines[number].replace('"error":null', f'"error":"{WRONG}"'))
    (run / "samples.jsonl").write_text("".join(lines))
    finding = {"severity": "warning", "key": "failed", "seen": f"{winner} failed: {WRONG}", "fix": ""}
    edit_json(run / "best.json", lambda best: best["findings"].append(finding))

    best = conclude_stored(run).best
    assert best.verdict == "unconfirmed"
    assert winner in best.disqualified and winner != best.key
    with pytest.raises(NvmebenchError, match="came back wrong"):
        nvmebench.apply_settings(run, write_json("c.json", zero3("/mnt/nvme", optimizer=None)))


@pytest.mark.parametrize("side", ["baseline", "challenger"])
def test_one_crash_in_the_confirmation_costs_only_that_pair(side):
    drive = Faulty(in_third_pair(side))
    assert search(drive).comparison.keys[side] == drive.struck[0]


def test_a_challenger_that_keeps_crashing_makes_way_for_the_next_best():
    drive = Faulty(in_third_pair("challenger"), times=2)
    outcome = search(drive)
    assert outcome.pick.intra_op_parallelism == 4
    assert outcome.pick.key not in drive.struck


@pytest.mark.parametrize("op", ["read", "write"])
@pytest.mark.parametrize("times", [1, 100])
def test_another_setting_calibrates_when_the_first_fails(op, times):
    drive = Faulty(lambda request: (request.key, request.op) == (REFERENCE.key, op), times=times)
    outcome = search(drive)
    assert drive.struck == [REFERENCE.key]
    assert outcome.pick.intra_op_parallelism == 4 and outcome.pick != REFERENCE


def test_the_baseline_calibrates_when_no_other_can_and_gets_a_second_try():
    drive = Faulty(lambda request: request.stage == "calibrate" and "-d8-p1-" not in request.key, times=9)
    assert search(drive).pick.intra_op_parallelism == 4
    assert len(set(drive.struck)) == len(drive.struck) >= 2
    assert search(Faulty(lambda request: request.key == DEFAULTS.key)).pick.intra_op_parallelism == 4
    with pytest.raises(NvmebenchError, match=r"The baseline cannot be measured. it aborted"):
        search(Faulty(lambda request: request.key == DEFAULTS.key, times=2))


def test_a_failed_setting_is_never_tried_again_or_picked():
    winner = search(Faulty(lambda request: False)).pick
    drive = Faulty(lambda request: request.key == winner.key, times=100)
    assert search(drive).pick not in (winner, DEFAULTS)
    assert drive.struck == [winner.key]


def test_repeated_failures_end_the_search_with_their_cause():
    with pytest.raises(NvmebenchError, match=r"Stopped after \d failed samples.*it aborted"):
        search(Faulty(lambda request: not request.key.startswith("1M"), times=100))


def test_a_failing_trial_or_failing_gds_leaves_the_verdict_standing():
    on_gds = [replace(setting, use_gds=True) for setting in GRID[-40::4]]
    drive = Faulty(lambda request: request.process, times=100)
    outcome = search(drive, seconds=3600, huge_pages=True, gds_settings=on_gds)
    assert (outcome.pick.intra_op_parallelism, outcome.pick.use_gds) == (4, False)


def test_a_block_size_that_always_fails_costs_only_its_own_settings():
    drive = Faulty(lambda request: request.key.startswith("4K"), times=100)
    assert search(drive, settings=[*GRID, Setting(4096)]).pick.intra_op_parallelism == 4


def test_wrong_data_with_the_only_challenger_of_a_gds_baseline_ends_the_search():
    drive = Faulty(in_third_pair("challenger"), wrong_data=True)
    with pytest.raises(NvmebenchError, match="Data came back wrong"):
        search(drive, settings=[DEFAULTS], baseline=replace(DEFAULTS, use_gds=True), seconds=3600)
