"""The peak of RAM that a launch reports, against the counters and the limit of a memory cgroup."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from nvmebench import check_config
from nvmebench.change import Change
from nvmebench.host.toolchain import child_environment
from nvmebench.jobs.guard import Guard
from nvmebench.jobs.launcher import Launcher
from nvmebench.observer import SILENT
from nvmebench.search.budget import Budget
from nvmebench.units import GIB, MIB
from tests.support import cli, gpu_like
from tests.support.jobs import needs_memlock, write_json, zero3
from tests.support.pretrained import launch_line, save_llama, trainer_config
from tests.support.rig import or_skip

pytestmark = [needs_memlock, pytest.mark.slow, pytest.mark.usefixtures("_operator")]
IN_RAM = {"device": "cpu"}


def environment():
    """With this threshold, the peak of a job is the same in every launch."""
    return child_environment({"GLOO_SOCKET_IFNAME": "lo", "MALLOC_MMAP_THRESHOLD_": "131072"})


def true_peak_bytes(words, limit_bytes=4 * GIB):
    return or_skip(lambda: gpu_like.true_peak_bytes(words, limit_bytes, env=environment()))


def profile(words):
    return cli.run_json("profile", "--steps=1", "--", *words, env=environment())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Adam's moments for its 17M parameters are a tenth of the job's RAM."""
    return save_llama(tmp_path_factory.mktemp("llama"), 512, 6)


def test_a_job_that_runs_in_a_cgroup_is_not_stopped_at_that_limit_for_its_mapped_weights(tmp_path):
    """Its 65M parameters are saved in fp32, so its file is twice as large as the model in RAM."""
    model = save_llama(tmp_path / "llama", 1024, 6, "float32")
    write_json("c.json", trainer_config(3, offload_optimizer=IN_RAM))
    words = list(map(str, launch_line(model, "--only-norms", "--rows=5")))
    true_bytes = true_peak_bytes(words)
    guard = Guard(words, timeout_seconds=None, unguarded=False, allow_busy=True)
    launcher = Launcher(words, 1, guard, SILENT, environment())
    launched = launcher.launch(Change(), Budget(600, GIB), ram_bytes=1.1 * true_bytes)
    assert not launched.watched.failure
    assert 0.97 < launched.watched.profile.observed.peak_ram_bytes / true_bytes < 1.05


@pytest.mark.parametrize("flags", [["--epochs=2"], ["--epochs=2", "--persistent"], ["--epochs=1"]], ids=" ".join)
def test_data_loaders_count_with_what_they_keep_in_epochs_that_the_launch_does_not_reach(model, flags):
    write_json("c.json", trainer_config(2, offload_optimizer=IN_RAM))
    words = launch_line(model, "--workers=2", "--rows=7", *flags)
    true_bytes, result = true_peak_bytes(words), profile(words)
    assert 0.97 < result["peak_ram_bytes"] / true_bytes < 1.05
    assert ("second-epoch-counted" in json.dumps(result["findings"])) == (flags == ["--epochs=2"])
    seen = check_config("c.json", model=result["run"], gpu_memory="24G").estimates
    without_loaders = check_config("c.json", model=model, gpu_memory="24G").estimates
    assert seen.peak_ram_bytes > without_loaders.peak_ram_bytes + 100 * MIB


def test_a_short_peak_is_found_below_the_mark_that_a_mapped_file_has_left(drive):
    """The file is larger than the peak, which comes and goes in a few hundredths of a second."""
    with Path("weights").open("wb") as stream:
        stream.truncate(GIB)
    maps = "import mmap; f = open('weights'); m = mmap.mmap(f.fileno(), 0, prot=1); sum(m[::4096]); m.close()"
    peak = "mmap.mmap(-1, 200 * 2**20, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()"
    words = [sys.executable, gpu_like.SCRIPT, write_json("c.json", zero3(drive, None, IN_RAM)), 1]
    plain, peaking = (profile([*words, *flags]) for flags in ([], ["--before", maps, "--after", 2, peak]))
    # The step's own temporary copies, which are part of the plain peak, are gone by then.
    assert 140 * MIB < peaking["peak_ram_bytes"] - plain["peak_ram_bytes"] < 220 * MIB


def test_a_helper_that_ends_before_the_ranks_start_is_the_least_peak_and_is_not_added_to_theirs(drive):
    config = write_json("c.json", zero3(drive, None, IN_RAM))
    job = shlex.join(map(str, [sys.executable, gpu_like.SCRIPT, config, 1]))
    helper = shlex.join([sys.executable, "-c", "import time; held = b'x' * 2**30; time.sleep(2)"])
    alone, after = (profile(["sh", "-c", line]) for line in (job, f"{helper} && {job}"))
    assert alone["peak_ram_bytes"] < GIB < after["peak_ram_bytes"] < 1.05 * GIB
    assert check_config(config, model=after["run"]).estimates.peak_ram_bytes == after["peak_ram_bytes"]
    larger = zero3(drive, {"buffer_size": 2**27, "buffer_count": 8}, IN_RAM)
    peaks = [check_config(larger, model=each["run"]).estimates.peak_ram_bytes for each in (alone, after)]
    assert peaks[0] > 2 * GIB and peaks[1] == pytest.approx(peaks[0], rel=0.02)
