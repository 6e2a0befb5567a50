from dataclasses import replace

from nvmebench.aio_setting import DEFAULTS, Setting
from nvmebench.measurements import RankSample
from nvmebench.units import MIB
from tests.support import drives
from tests.support.released import conclude_stored
from tests.support.runs import place, store_run


def best_of(tmp_path, drive, change=lambda samples: samples, **options):
    outcome = drives.search(drive)
    folder = store_run(tmp_path / "run", outcome, samples=change(outcome.journal), **options)
    return conclude_stored(folder).best


def warnings_of(best):
    return {finding.key: str(finding) for finding in best.findings if finding.severity == "warning"}


def test_without_a_gain_the_baseline_is_kept_and_nothing_is_warned_of(tmp_path):
    best = best_of(tmp_path, drives.Drive(0, noise=0.03))
    assert (best.verdict, best.aio) == ("no-gain", DEFAULTS)
    assert warnings_of(best) == {}


def test_depths_that_were_not_told_apart_are_named_only_if_no_finals_did_so(tmp_path):
    runs = (drives.search(drives.Drive(0), io_bytes=io_bytes) for io_bytes in (32 * MIB, None))
    bests = [conclude_stored(store_run(tmp_path / str(number), run)).best for number, run in enumerate(runs)]
    assert ["queue-depths-alike" in {finding.code for finding in best.findings} for best in bests] == [True, False]


def test_the_gain_comes_from_the_confirmation_and_the_speeds_from_the_stream(tmp_path):
    def flatter(samples):
        shares = {"confirm": 1.1, "sustain": 1}
        return [replace(s, seconds=s.seconds * shares.get(s.request.stage, 0.9)) for s in samples]

    best = best_of(tmp_path, drives.TwentyPercent(0, noise=0.01), flatter)
    assert best.verdict == "improved"
    assert abs(best.gain.ratio - 1.2) < 0.02
    assert abs(best.read_bytes_per_second / (1.2 * drives.Drive.top) - 1) < 0.02


def test_a_run_stopped_one_sample_short_is_unconfirmed_and_names_its_leader(tmp_path):
    def stopped(samples):
        return samples[: max(number for number, sample in enumerate(samples) if sample.request.stage == "confirm")]

    best = best_of(tmp_path, drives.TwentyPercent(0), stopped)
    assert (best.verdict, best.gain, best.aio.intra_op_parallelism) == ("unconfirmed", None, 4)


def test_alternatives_keep_the_threshold_and_the_parallelism(tmp_path):
    class LikesLarge(drives.Drive):
        def speed(self, setting, op, size):
            return (
                self.top * (1.4 if setting.block_size > MIB else 1) * (1.3 if setting.intra_op_parallelism == 4 else 1)
            )

    best = best_of(tmp_path, LikesLarge(0, noise=0.015))
    threshold, layout = best.alternatives[:2]
    assert best.aio.block_size > MIB
    assert (threshold.aio.swap_threshold_bytes, threshold.aio.intra_op_parallelism) == (MIB, 4)
    assert 1.2 < threshold.estimated_ratio < 1.4
    assert threshold.gain.low < 1.3 < threshold.gain.high < 1.4
    assert (layout.aio, layout.gain) == (DEFAULTS, None)
    assert Setting(MIB, 32, 2).key in best.slower


def test_high_noise_and_a_filling_cache_are_warned_of(tmp_path):
    assert "vary by" in warnings_of(best_of(tmp_path / "a", drives.Drive(0, noise=0.25)))["noise"]
    nearly_full = drives.FillingCache(0)
    nearly_full.written = 1400 * MIB
    assert "write cache" in warnings_of(best_of(tmp_path / "b", nearly_full))["slowdown"]


def counted(read_share, write_share):
    def change(samples):
        def rank(s):
            shares = (read_share, 0) if s.request.op == "read" else (0, write_share)
            return RankSample(s.seconds, s.cpu_seconds, *(int(s.moved_bytes * share) for share in shares))

        return [replace(sample, ranks=(rank(sample),)) for sample in samples]

    return change


def test_the_drives_counters_expose_a_cache_and_other_traffic(tmp_path):
    assert warnings_of(best_of(tmp_path / "a", drives.Drive(0), counted(1, 1))) == {}
    assert (
        "10% of the bytes of a read"
        in warnings_of(best_of(tmp_path / "b", drives.Drive(0), counted(0.1, 1)))["counters"]
    )
    assert "added 50%" in warnings_of(best_of(tmp_path / "c", drives.Drive(0), counted(1.5, 1.5)))["other traffic"]


def test_a_lagging_host_is_named(tmp_path):
    def lag(samples):
        return [replace(s, ranks=tuple(RankSample(s.seconds / f, 0) for f in (2, 2, 1))) for s in samples]

    places = [place(rank, host) for rank, host in enumerate(("a", "b", "slowpoke"))]
    assert (
        "slowpoke:/mnt/nvme (rank 2) takes 2.0×"
        in warnings_of(best_of(tmp_path, drives.Drive(0), lag, places=places))["lagging"]
    )
