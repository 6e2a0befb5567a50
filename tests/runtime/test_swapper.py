"""nvmebench's optimizer swapper in real jobs: its bits, its bytes, its RAM, and drives that fail."""

import json
import shlex
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from nvmebench.host.toolchain import child_environment
from nvmebench.units import GIB, MIB
from tests.support import cli, gpu_like
from tests.support.equal_bits import assert_equal_bits, case_of, generated, trained
from tests.support.gpu_like import LAYER_PARAMETERS, launch, under_run
from tests.support.jobs import needs_memlock, write_json, zero3
from tests.support.real_jobs import launcher_variables
from tests.support.rig import or_skip
from tests.support.throttled import throttled_drive

pytestmark = [needs_memlock, pytest.mark.slow]
LAYERS = 12
STATES_BYTES = 12 * LAYERS * LAYER_PARAMETERS
# With this, the peak of a job is the same in every launch.
STEADY = {"MALLOC_MMAP_THRESHOLD_": "131072"}


def loader(held_mebibytes):
    """Code that starts a data loader with one worker."""
    return (
        "loader = iter(torch.utils.data.DataLoader(range(9), num_workers=1, persistent_workers=True,"
        f"worker_init_fn=lambda _: globals().update(held=b'1' * {held_mebibytes} * 2**20))); next(loader)"
    )


def launcher(first):
    """The words of a launcher that runs this code, and then waits for the job."""
    return [sys.executable, "-c", f"import subprocess, sys; {first}; sys.exit(subprocess.call(sys.argv[1:]))"]


def config(drive, **zero):
    return zero3(drive, {"device": "cpu"}, zero={"sub_group_size": LAYER_PARAMETERS, **zero})


@pytest.mark.parametrize(("ranks", "count"), [pytest.param(1, 12, marks=pytest.mark.any_deepspeed), (2, 4), (3, 3)])
def test_generated_jobs_end_with_the_bits_of_stock_deepspeed(tmp_path, _operator, ranks, count):
    true, _ = assert_equal_bits(tmp_path, generated(count, seed=ranks), ranks)
    assert ranks > 1 or any(report["overflows"] for report in true.values())


@pytest.mark.gpu
def test_on_a_gpu_generated_jobs_end_with_the_bits_of_stock_deepspeed(tmp_path, _operator, pytestconfig):
    assert_equal_bits(tmp_path, generated(12, seed=0), 1, on_gpu=not pytestconfig.getoption("--without-gpu"))


def test_the_stand_in_for_non_blocking_copies_spoils_a_step_that_does_not_wait_for_them(tmp_path, _operator):
    cases = {"waits": case_of(late=True), "does not wait": case_of(late="for ever"), "on time": case_of()}
    reports, _ = trained(tmp_path, cases, 1, under_run=True)
    assert reports["on time"]["state"] == reports["waits"]["state"] != reports["does not wait"]["state"]


def test_what_it_does_not_cover_keeps_deepspeeds_swapper_and_says_so(tmp_path, _operator):
    of_torch = case_of(adam={"torch_adam": True})
    hooks = case_of(resumes_at=3, first_ram="ample") | {"hooks": True}
    _, output = assert_equal_bits(tmp_path, {"torch": of_torch, "hooks": hooks}, 1, is_covered=False)
    assert output.count("With the optimizer AdamW, it keeps DeepSpeed's own optimizer swapper.") == 1
    assert "With hooks on the optimizer's step, it keeps" in output and output.count("RAM is not limited") == 1


def test_muon_and_a_ratio_keep_deepspeeds_swapper_and_resume_with_equal_bits(tmp_path, _operator, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    common = {"sub_group_size": 100_000, "unused": "at times"}
    cases = {"ratio": case_of(**common, resumes_at=3, optimizer={"ratio": 0.5})}
    for in_memory, step in ((False, 0), (False, 3), (True, 2)):
        case = cases[f"Muon {in_memory} {step}"] = case_of(**common, resumes_at=step) | {"steps": step + 2}
        case["config"]["optimizer"]["type"] = "Muon"
        case["config"]["zero_optimization"].update(reduce_scatter=False, save_muon_momentum_buffer_in_memory=in_memory)
    # Muon multiplies its matrices, so they are narrow. `safe_get_*` knows only the moments of the first Adam.
    cases = {name: {**case, "narrow": 171, "moments": []} for name, case in cases.items()}
    _, output = assert_equal_bits(tmp_path, cases, 1, is_covered=False)
    assert "With Muon, it keeps DeepSpeed's own" in output and "ratio below 1, it keeps DeepSpeed's own" in output


@pytest.mark.parametrize("device", ["CPU", pytest.param("GPU", marks=pytest.mark.gpu)])
def test_its_bytes_follow_the_share_in_ram_and_its_peak_keeps_to_the_limit_through_a_save(tmp_path, drive, device):
    def run(prefix):
        return launch(tmp_path, config(drive), LAYERS, "--steps", 6, "--save", "--digest", prefix=prefix)

    stock, plain, starved, ample = run(()), run(under_run()), run(under_run("1M")), run(under_run("20G"))
    limit = starved["peak"] + STATES_BYTES // 2
    half = run(under_run(limit))
    assert plain["digest"] == starved["digest"] == half["digest"] == ample["digest"] == stock["digest"]
    assert (starved["read"], starved["written"]) == pytest.approx((STATES_BYTES, STATES_BYTES), rel=0.05)
    assert "above its limit of RAM" in starved["output"]
    assert ample["read"] + ample["written"] < MIB and "100% of this node's 0.56 GiB" in ample["output"]
    assert half["peak"] <= limit and 0.2 * STATES_BYTES < half["written"] < 0.8 * STATES_BYTES
    said_share = int(half["output"].partition("% of this node's")[0].split()[-1]) / 100
    assert half["written"] == pytest.approx((1 - said_share) * STATES_BYTES, abs=0.1 * STATES_BYTES)
    assert plain["peak"] <= stock["peak"] and "--ram SIZE" in plain["output"]
    assert list(drive.rglob("*.swp")) != [] and all("optimizer" in str(each) for each in drive.rglob("*.swp"))


@pytest.mark.gpu
def test_pinning_the_gradients_takes_no_further_ram_not_even_at_start_up(tmp_path, drive):
    """Their size is just above a power of two, so torch would nearly double it. A forked loader must do no harm."""
    layers, is_pinned = 65, "engine.optimizer.grad_partitions_flat_buffer.is_pinned()"

    def peak_bytes(pins):
        made = config(drive, offload_param=None)
        made["zero_optimization"]["offload_optimizer"]["pin_memory"] = pins
        flags = ["--steps", 2, "--before", f"assert {is_pinned} == ({pins} and torch.cuda.is_available()); {loader(1)}"]
        result = launch(tmp_path, made, layers, *flags, "--digest", prefix=under_run("1M"), env=STEADY)
        digests.add(result["digest"])
        return result["peak"]

    digests = set()
    assert peak_bytes(True) == pytest.approx(peak_bytes(False), abs=0.2 * 2 * layers * LAYER_PARAMETERS)
    assert len(digests) == 1


def _node_bytes(process):
    """As the kernel shares out the pages of all the job's processes, without their mapped files."""
    total = 0
    with suppress(psutil.Error):
        for each in (psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)):
            with suppress(OSError):
                lines = Path(f"/proc/{each.pid}/smaps_rollup").read_text().splitlines()
                total += sum(
                    1024 * int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem"))
                )
    return total


def test_the_limit_is_for_all_ranks_and_their_launcher_and_data_loaders_together(tmp_path, drive):
    def run(limit):
        process = gpu_like.start(
            tmp_path, config(drive), LAYERS, "--after", 0, loader(150), prefix=under_run(limit), ranks=2, env=STEADY
        )
        highest = 0
        while process.poll() is None:
            highest = max(highest, _node_bytes(process))
            time.sleep(0.2)
        return gpu_like.finish(tmp_path, process), highest

    _, least_bytes = run("1M")
    limit = least_bytes + STATES_BYTES
    result, peak_bytes = run(limit)
    assert peak_bytes <= limit and result["written"] < 0.9 * STATES_BYTES / 2


def test_a_rank_that_starts_the_others_is_neither_their_launcher_nor_are_they_its_data_loaders(tmp_path, drive):
    """Lightning starts its ranks like this."""
    code = (
        "import os, runpy, subprocess, sys; other = subprocess.Popen(sys.argv[1:], env={**os.environ, 'RANK': '1', "
        "'LOCAL_RANK': '1'}); os.environ.update(RANK='0', LOCAL_RANK='0'); del sys.argv[:2]; "
        "runpy.run_path(sys.argv[0]); sys.exit(other.wait())"
    )
    env = STEADY | {name: str(value) for name, value in launcher_variables(2).items()}

    def run(limit):
        prefix = [*under_run(limit), sys.executable, "-c", code]
        return launch(tmp_path, config(drive), LAYERS, "--steps", 5, prefix=prefix, env=env)

    limit = run("1M")["peak"] + STATES_BYTES + 200 * MIB
    result = run(limit)
    assert result["peak"] <= limit and result["states_in_ram"] == STATES_BYTES / 2


def test_a_profile_counts_the_launcher_and_the_data_loaders_as_the_limit_does(tmp_path, drive):
    def peak_bytes(launcher_mebibytes, loader_mebibytes):
        words = [*launcher(f"held = b'1' * {launcher_mebibytes} * 2**20"), sys.executable, gpu_like.SCRIPT]
        words += [write_json(tmp_path / "c.json", config(drive)), "2", "--before", loader(loader_mebibytes)]
        done = cli.run("profile", "--json", "--steps=3", "--", *words, env=child_environment(STEADY))
        return json.loads(done.stdout)["peak_ram_bytes"]

    assert peak_bytes(400, 200) - peak_bytes(0, 0) == pytest.approx(600 * MIB, abs=80 * MIB)


def test_a_profile_times_no_step_in_which_states_still_move_into_ram(tmp_path, drive):
    """A step that keeps more states than the one before reads more than it writes."""
    limit = launch(tmp_path, config(drive), LAYERS, prefix=under_run("1M"), env=STEADY)["peak"] + STATES_BYTES * 3 // 4
    words = [*under_run(limit), sys.executable, gpu_like.SCRIPT, write_json(tmp_path / "c.json", config(drive)), LAYERS]
    result = cli.run_json("profile", "--steps=1", "--", *words, env=child_environment(STEADY))
    assert 0 < result["written_bytes_per_step"] == result["read_bytes_per_step"] < STATES_BYTES / 2


def test_states_go_back_to_the_drive_while_the_node_is_short_of_ram_and_return_afterwards(tmp_path, drive):
    """Another process of the node takes so much that the kernel would kill one of the two, and later ends."""
    grow = "import time; held = [(b'1' * 2**24, time.sleep(0.04)) for _ in range(85)]; print(flush=True); input()"
    takes = f"import subprocess, sys; other = subprocess.Popen([sys.executable, '-c', {grow!r}], stdin=-1, stdout=-1)"
    flags = ["--steps", 12, "--digest", "--after", 3, f"{takes}; assert other.stdout.readline()"]
    flags += ["--after", 7, "other.communicate(b'\\n'); assert other.returncode == 0"]
    with ExitStack() as stack:
        prefix = or_skip(stack.enter_context, gpu_like.memory_cgroup(int(2.3 * GIB)))
        result = launch(tmp_path, config(drive), LAYERS, *flags, prefix=[*prefix, *under_run("20G")], env=STEADY)
    written = [step["written"] / STATES_BYTES for step in result["steps"]]
    assert written[3] < 0.01 and written[6] > 0.5 and written[11] < 0.01, written
    assert result["output"].count("This node is short of RAM") == 1
    assert result["digest"] == launch(tmp_path, config(drive), LAYERS, "--steps", 12, "--digest")["digest"]


def test_a_job_that_suddenly_grows_on_top_of_freed_memory_stays_within_the_limit(tmp_path, drive):
    """The gaps in malloc's heap are too small for the new tensors, and the drive is too slow to make room in time."""
    flags = ["--steps", 6, "--before", "kept = [b'1' * 2**24 for _ in range(80)][1::2]"]
    env = {"MALLOC_MMAP_THRESHOLD_": str(32 * MIB)}
    least_bytes = launch(tmp_path, config(drive), LAYERS, *flags, prefix=under_run("1M"), env=env)["peak"]
    limit = least_bytes + STATES_BYTES
    flags += ["--after", 4, "[(torch.ones(2**23), time.sleep(0.04)) for _ in range(14)]"]
    with ExitStack() as stack:
        slow = or_skip(stack.enter_context, throttled_drive(tmp_path, size=GIB, bytes_per_second=200 * MIB))
        result = launch(tmp_path, config(slow.path), LAYERS, *flags, prefix=[*slow.prefix, *under_run(limit)], env=env)
    assert result["steps"][4]["states_in_ram"] > STATES_BYTES / 2 and result["peak"] <= limit


@pytest.mark.parametrize("steps_before", [0, 2])
def test_freed_memory_also_makes_room_in_a_job_that_has_no_states_to_give_back(tmp_path, drive, steps_before):
    gaps = "kept = [b'1' * 2**24 for _ in range(80)][1::2]"
    growth = "[(torch.ones(2**23), time.sleep(0.1)) for _ in range(12)]"
    env = {"MALLOC_MMAP_THRESHOLD_": str(32 * MIB)}

    def run(limit, *flags):
        return launch(tmp_path, config(drive), LAYERS, "--steps", 3, *flags, prefix=under_run(limit), env=env)

    limit = int(1.04 * run("1M", "--before", gaps)["peak"])
    flags = (
        ["--before", gaps, "--after", steps_before - 1, growth] if steps_before else ["--before", f"{gaps}; {growth}"]
    )
    result = run(limit, *flags)
    assert result["steps"][1]["states_in_ram"] == 0 and result["peak"] <= limit


def test_a_job_that_outgrows_the_limit_late_is_told_once(tmp_path, drive):
    flags = ["--steps", 8, "--after", 4, "held = b'1' * 2**31", "--after", 4, "print('It has grown.', flush=True)"]
    before, _, after = launch(tmp_path, config(drive), 4, *flags, prefix=under_run("2G"))["output"].partition("grown.")
    assert "above its limit" not in before and after.count("above its limit of RAM") == 1


def test_a_mapped_file_takes_nothing_from_the_limit(tmp_path, drive):
    with (tmp_path / "weights").open("wb") as stream:
        stream.truncate(GIB)
    maps = "import mmap; f = open('weights'); m = mmap.mmap(f.fileno(), 0, prot=1); sum(m[::4096])"
    result = launch(tmp_path, config(drive), 4, "--steps", 4, "--before", maps, prefix=under_run("1G"), env=STEADY)
    assert result["steps"][-1]["states_in_ram"] == 12 * 4 * LAYER_PARAMETERS and result["peak"] <= GIB
    assert "above its limit" not in result["output"]


def test_a_script_sets_the_limit_with_enable(tmp_path, drive):
    code = "import nvmebench, runpy, sys; nvmebench.enable(ram='20G'); del sys.argv[:2]; runpy.run_path(sys.argv[0])"
    result = launch(tmp_path, config(drive), 4, "--steps", 5, prefix=[cli.NVMEBENCH[0], "-c", code])
    assert result["written"] < MIB and "100% of this node's" in result["output"]


def test_the_limit_of_enable_includes_the_launcher_too(tmp_path, drive):
    script = tmp_path / "train.py"
    script.write_text(f"import nvmebench; nvmebench.enable(ram='2G')\n{gpu_like.SCRIPT.read_text()}")
    words = [*launcher("import torch; held = b'1' * 2**31"), sys.executable, script]
    words += [write_json(tmp_path / "c.json", config(drive)), "2", "--steps=1"]
    done = subprocess.run(words, env=child_environment({}), capture_output=True, text=True, check=True)
    assert "above its limit of RAM, 2.00 GiB" in done.stderr


def _stopped(folder, *arguments):
    process = gpu_like.start(folder, *arguments, prefix=under_run("1M"))
    output, _ = process.communicate(timeout=600)
    assert process.returncode == 1 and not list(folder.glob("result*")), output[-3000:]
    return output


@pytest.mark.any_deepspeed
def test_a_drive_without_room_stops_the_job_before_its_first_step(tmp_path, mount):
    output = _stopped(tmp_path, config(mount("400M", 512)), LAYERS)
    assert "Cannot take 0.56 GiB for the optimizer's states" in output and "No space left on device" in output


@pytest.mark.any_deepspeed
@pytest.mark.parametrize("fails", ["reads and writes", "only writes"])
def test_a_drive_that_fails_stops_the_job_aloud(tmp_path, mount, fails):
    point = mount("1G", 512)
    device = subprocess.check_output(["findmnt", "--noheadings", "--output", "SOURCE", point], text=True).strip()
    image = shlex.quote(str(point.with_suffix(".img")))
    # The loop device is this test's own. It shrinks, or its image no longer takes writes.
    shrink = f"truncate --size 200M {image} && losetup --set-capacity {device}"
    # A step's last writes are still in flight, and can make the image long again before the device takes its size.
    fault = f"{shrink} && while [ $(blockdev --getsize64 {device}) != {200 * MIB} ]; do {shrink} || exit; done"
    with ExitStack() as undo:
        if fails == "only writes":
            fault = f"chattr +i {image}"
            undo.callback(subprocess.run, ["chattr", "-i", point.with_suffix(".img")], check=True)
        output = _stopped(tmp_path, config(point), 6, "--after", 2, f"assert os.system({fault!r}) == 0")
    assert "has failed or is full" in output and "resume from your last checkpoint" in output


def test_too_low_a_limit_of_locked_memory_is_named(tmp_path, drive):
    prefix = ["prlimit", f"--memlock={MIB}:{MIB}", *cli.UNPRIVILEGED, *under_run()]
    output, _ = gpu_like.start(tmp_path, config(drive), 4, prefix=prefix).communicate(timeout=600)
    assert "Cannot lock 24 MiB of RAM" in output and "ulimit -l unlimited" in output
