"""What `optimize` launches and concludes, on launches replayed from real ones; and what `apply` makes of it."""

import json
import math
import os
import random
import re
import warnings
from dataclasses import replace
from pathlib import Path

import pytest

from nvmebench import (
    InputError,
    NvmebenchError,
    apply_settings,
    check_config,
    load_run,
    optimize_job,
    tuned_config,
    write_report,
)
from nvmebench.commands.optimize import command, first_launch
from nvmebench.host.drives import Disk, Drive
from nvmebench.host.limits import cpus_beside
from nvmebench.jobs import launcher
from nvmebench.observer import Observer
from nvmebench.units import GIB, MIB, format_size
from nvmebench.zero.job import Job
from nvmebench.zero.keys import OPTIMIZER, PARAM, ZERO
from tests.support import recorded_job
from tests.support.jobs import needs_memlock, write_json
from tests.support.recorded_job import RecordedJob, gpu_bytes

pytestmark = [pytest.mark.slow, needs_memlock]
# Below the least that the recorded job needs with its optimizer in RAM, which is about 2.4 GiB.
LIMIT = int(2.3 * GIB)


@pytest.fixture
def config(tmp_path):
    on_nvme = {"device": "nvme", "nvme_path": str(tmp_path)}
    zero = {"stage": 3, "offload_param": on_nvme, "offload_optimizer": dict(on_nvme), "reduce_bucket_size": 10**6}
    return {"train_batch_size": 1, "bf16": {"enabled": True}, "optimizer": {"type": "AdamW"}, ZERO: zero}


@pytest.fixture
def optimize(monkeypatch, pytestconfig):
    """On a machine that offers what the one of the recordings did."""
    monkeypatch.setattr(recorded_job, "may_record", pytestconfig.getoption("--record-launches"))
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    monkeypatch.setattr(first_launch, "usable_cores", lambda: recorded_job.CORES)
    monkeypatch.setattr(first_launch, "cpus_beside", lambda drive, allowed: [])
    monkeypatch.setattr(first_launch, "huge_pages_obstacle", lambda: None)
    monkeypatch.setattr(command, "spare_ram_bytes", lambda: 64 * GIB)
    monkeypatch.setattr(command, "reserved_ram_bytes", lambda: GIB)

    def run(job, **options):
        monkeypatch.setattr(launcher, "watch_job", job)
        write_json("c.json", job.config)
        aio = write_json("aio.json", {"aio": {"queue_depth": 8}})
        return optimize_job(
            command=["python", "train.py", "--deepspeed=c.json"], best=aio, steps=1, allow_busy=True, **options
        )

    return run


def layout_of(job):
    """What a checkpoint of stock DeepSpeed depends on, with the optimizer on NVMe and nothing frozen."""
    aio = job.get("aio") or {}
    sizes = job.get(f"{ZERO}.sub_group_size"), max(MIB, aio.get("block_size", 0)), aio.get("intra_op_parallelism", 1)
    return job.get(f"{OPTIMIZER}.device"), *sizes


def test_within_a_limit_it_takes_our_swapper_in_few_launches_and_checkpoints_still_load(optimize, config):
    job = RecordedJob(config)
    result = optimize(job, ram=LIMIT, out="run")
    best, after = result.best, job.recorded(result.best.changes, result.best.env)
    assert (best.verdict, best.requires_run, best.env["NVMEBENCH_RAM"]) == ("improved", True, str(LIMIT))
    assert best.gain.ratio == pytest.approx(job.recorded({}, {}).seconds / after.seconds, rel=0.08)
    assert best.launches <= 10 and 0.9 * LIMIT < best.peak_ram_bytes <= LIMIT
    assert 0 < after.written_bytes_per_step < 0.8 * 12 * recorded_job.PARAMETERS
    assert all(best.reasons[name] for name in (*best.changes, *best.env))
    page = re.sub("<[^>]*>", "", Path(result.report_path).read_text())
    assert "nvmebench run --best run/best.json -- COMMAND" in page and "--fresh" not in page
    assert "The solid line is predicted" in page
    roomy = re.search(r"states would stay in it. Steps are then predicted to be ([\d.]+)×", repr(result))
    assert float(roomy[1]) == pytest.approx(after.seconds / (after.seconds - after.wait_seconds), abs=0.01)

    with pytest.raises(InputError, match="holds only under `nvmebench run`"):
        apply_settings("run", "c.json", stock=True, fresh=True)
    assert apply_settings("run", "c.json").requires_run
    assert json.loads(Path("c.json").read_text()) == Job(config, None).changed(best.changes).config
    checked = check_config("c.json", model="100M", best="run/best.json")
    assert checked.estimates.launches[-1].ram_limit_bytes == LIMIT and "run --best run/best.json --" in repr(checked)
    assert "best-mismatch" not in {finding.code for finding in checked.findings}
    damaged = json.loads(Path("run/best.json").read_text()) | {"env": {"NVMEBENCH_RAM": "2G"}}
    with pytest.raises(InputError, match="no number of bytes"):
        tuned_config(config, damaged)


def test_what_the_job_itself_says_of_run_is_followed_or_refused(optimize, config):
    config[ZERO]["offload_optimizer"]["requires_nvmebench_run"] = True
    recorded = RecordedJob(config)

    def job(words, steps, guard, observer, trial):
        return recorded(words, steps, guard, observer, replace(trial, env={**trial.env, "NVMEBENCH_RAM": str(LIMIT)}))

    job.config = config
    with pytest.raises(InputError, match="--stock tunes for DeepSpeed alone"):
        optimize(job, stock=True)
    with pytest.raises(InputError, match=r"sets its own limit of 2\.3 GiB"):
        optimize(job, ram="5G")
    result = optimize(job)
    assert result.best.ram_limit_bytes == LIMIT and "ran without `nvmebench run --ram`" not in repr(result)
    assert "ran without `nvmebench run --ram`" in repr(optimize(recorded, ram=LIMIT))


def test_for_deepspeed_alone_it_is_faster_tries_reflow_and_apply_guards_the_layout(optimize, config):
    job = RecordedJob(config)
    result = optimize(job, ram=LIMIT, out="run", stock=True)
    assert any(launched.get(f"{ZERO}.reflow") for launched, _, _ in job.launched)
    assert not any(launched.requires_run or "NVMEBENCH_RAM" in env for launched, env, _ in job.launched)
    best, own = result.best, Job(config, None)
    before, after = job.recorded({}, {}), job.recorded(best.changes, best.env)
    assert (best.kind, best.verdict, best.losses_agree) == ("optimize", "improved", True)
    assert best.gain.ratio == pytest.approx(before.seconds / after.seconds, rel=0.08)
    assert best.peak_ram_bytes == after.peak_ram_bytes <= LIMIT < before.peak_ram_bytes == best.before.peak_ram_bytes
    assert best.after.written_bytes_per_day == pytest.approx(after.written_bytes_per_step / best.step_seconds * 86400)
    assert best.launches == len(job.launched) == len(load_run("run")) <= 16
    assert best.pairs == 3  # It is applied for its RAM in any case.
    assert all(peak <= LIMIT or launched.config == config for launched, _, peak in job.launched)
    assert not any(launched.pipelines for launched, _, _ in job.launched)
    assert set(best.reasons) == {*best.changes, *best.env} and all(best.reasons.values())
    assert all(key.startswith((ZERO, "aio", "timers.throughput")) for key in best.changes)
    page = re.sub("<[^>]*>", "", Path(result.report_path).read_text())
    assert "nvmebench apply run/best.json c.json --fresh" in page and "only predicted" in page
    assert not any(finding.code == "figure-failed" for finding in write_report("run", formats="md,csv").findings)

    assert best.keeping_layout is None
    with pytest.raises(NvmebenchError, match=r"sub_group_size.*--fresh"):
        apply_settings("run", "c.json")
    assert json.loads(Path("c.json").read_text()) == config
    applied = apply_settings("run", "c.json", fresh=True)
    assert json.loads(Path("c.json").read_text()) == own.changed(best.changes).config
    assert "hugetlb" in applied.exports[0]
    assert not apply_settings("run", "c.json").edit.written


def test_a_job_that_fits_without_nvme_leaves_it_and_a_resuming_one_is_given_nothing_unconfirmed(optimize, config):
    best, own = optimize(RecordedJob(config), out="run").best, Job(config, None)
    assert best.verdict == "improved" and not own.changed(best.changes).swapping
    assert best.after.written_bytes_per_step == 0
    text = json.dumps(config | {"gradient_clipping": "auto"}, indent=4).replace("1000000", '"auto"')
    Path("c.json").write_text(text)
    with pytest.raises(NvmebenchError, match="optimize --keep-layout"):
        apply_settings("run", "c.json")
    assert Path("c.json").read_text() == text
    assert optimize(RecordedJob(config), keep_layout=True, out="kept").best.verdict == "improved"
    Path("kept.json").write_text(text)
    apply_settings("kept", "kept.json")
    now = Job(json.loads(Path("kept.json").read_text()), None)
    assert layout_of(own) == layout_of(now) and not now.swaps(PARAM) and now.get("gradient_clipping") == "auto"
    Path("c.json").write_text(text)
    assert "--offload" not in repr(apply_settings("run", "c.json", fresh=True))
    Path("a.yaml").write_text("distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 3\n")
    with pytest.raises(InputError, match=r"nvmebench apply run a\.yaml --output"):
        apply_settings("run", "a.yaml")
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        direct = tuned_config(json.loads(text), "run", fresh=True)
    assert any("GLIBC_TUNABLES" in str(each.message) for each in said)
    assert json.loads(Path("c.json").read_text()) == direct

    Path("t.json").write_text(text.replace('"device": "nvme"', '"device": "${DEVICE}"'))
    with pytest.raises(NvmebenchError, match="filled in from elsewhere"):
        apply_settings("run", "t.json", fresh=True)
    damaged = json.loads(Path("run/best.json").read_text()) | {"changes": {"optimizer.params.lr": 1}}
    with pytest.raises(InputError, match="never changes"):
        tuned_config(config, damaged)


def test_an_optimized_config_is_left_as_it_is(optimize, config, monkeypatch):
    first = optimize(RecordedJob(config), ram=LIMIT).best
    for name, value in first.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(first_launch, "huge_pages_obstacle", lambda: "already set")
    again = optimize(RecordedJob(Job(config, None).changed(first.changes).config), ram=LIMIT).best
    assert (again.verdict, again.changes, again.env) == ("no-gain", {}, {})
    assert again.gain or again.launches == 1
    assert not apply_settings("best.json", "c.json").edit.written


def test_the_same_speed_in_less_ram_is_leaner(optimize, config):
    config[ZERO]["offload_param"]["device"] = config[ZERO]["offload_optimizer"]["device"] = "cpu"
    job = RecordedJob(
        config, seconds=lambda job, env: 1, more_ram=lambda job, env: 40 * min(10**8, job.sub_group_elements)
    )
    best = optimize(job).best
    assert best.verdict == "leaner" and best.peak_ram_bytes <= 0.8 * best.before.peak_ram_bytes


@pytest.mark.parametrize("stock", [False, True])
def test_a_peak_that_varies_near_the_limit_is_warned_of(optimize, config, stock):
    steady = optimize(RecordedJob(config), ram=LIMIT, stock=stock).best
    assert "ram-varies" not in {finding.code for finding in steady.findings}
    job = RecordedJob(config)
    if stock:
        job.more_ram = lambda *_: -LIMIT // 2 if len(job.launched) == steady.launches - 1 else 0
    else:
        job.fewer_states = lambda *_: LIMIT // 3 if len(job.launched) == steady.launches else 0
    assert "ram-varies" in {finding.code for finding in optimize(job, ram=LIMIT, stock=stock).best.findings}


def test_a_job_that_loads_a_checkpoint_keeps_its_layout_in_every_launch(optimize, config):
    job = RecordedJob(config, loads_checkpoint=True)
    assert optimize(job).best.verdict == "improved"
    assert {layout_of(launched) for launched, _, _ in job.launched} == {layout_of(Job(config, None))}


@pytest.mark.parametrize("stock", [False, True])
def test_a_job_that_it_moves_to_nvme_is_launched_and_applied_with_the_mark(optimize, config, tmp_path, stock):
    config[ZERO] |= {"offload_param": {"device": "cpu"}, "offload_optimizer": {"device": "cpu"}}
    job = RecordedJob(config)
    result = optimize(job, ram=LIMIT, nvme_path=tmp_path, stock=stock)
    on_nvme = [launched for launched, _, _ in job.launched if launched.swapping]
    assert on_nvme and {launched.get(f"{OPTIMIZER}.requires_nvmebench_run") for launched in on_nvme} == {
        not stock or None
    }
    assert result.best.requires_run != stock
    assert any("nvmebench run" in finding.fix for finding in result.best.findings) == stock
    assert apply_settings("best.json", "c.json", fresh=True).requires_run != stock
    assert ("requires_nvmebench_run" in Path("c.json").read_text()) != stock


@pytest.mark.parametrize("fault", ["crashes", "loss", "more_ram"])
def test_what_crashes_computes_otherwise_or_outgrows_its_prediction_is_not_chosen(optimize, config, fault):
    bad, good = {"crashes": (True, False), "loss": (2.5, None), "more_ram": (GIB, 0)}[fault]
    job = RecordedJob(config, **{fault: lambda job, env: bad if "hugetlb" in env.get("GLIBC_TUNABLES", "") else good})
    best = optimize(job, ram=LIMIT).best
    assert best.verdict in ("improved", "leaner") and best.losses_agree and best.peak_ram_bytes <= LIMIT
    assert "hugetlb" not in best.env.get("GLIBC_TUNABLES", "")
    assert ("losses-differ" if fault == "loss" else "setting-failed") in {finding.code for finding in best.findings}


def test_a_challenger_that_fails_in_its_pairs_leaves_the_next_only_the_launches_that_remain(optimize, config):
    config[ZERO]["offload_param"]["device"] = config[ZERO]["offload_optimizer"]["device"] = "cpu"
    steady = optimize(RecordedJob(config)).best
    job = RecordedJob(config)
    job.more_ram = lambda *_: 100 * GIB if len(job.launched) == steady.launches - 2 + steady.pairs % 2 else 0
    best = optimize(job).best
    assert best.after.key != steady.after.key and best.gain
    assert best.launches <= 16 or best.pairs == 2  # A verdict cannot do with fewer.


@pytest.mark.parametrize(
    ("losses", "cause", "most_launches"),
    [
        (map(random.Random(0).uniform, [1] * 99, [9] * 99), "other losses in each launch", 3),
        ([math.nan] * 99, "diverges: the loss of micro-batch 1 is nan", 1),
        ([0.0] * 99, "no loss or output other than 0", 1),
    ],
)
def test_losses_that_cannot_be_compared_end_the_run_with_no_recommendation(
    optimize, config, losses, cause, most_launches
):
    losses = iter(losses)
    result = optimize(RecordedJob(config, loss=lambda job, env: next(losses)))
    best = result.best
    assert (best.verdict, best.losses_agree, best.changes, best.env) == ("inconclusive", None, {}, {})
    assert best.launches <= most_launches and repr(result).startswith("No recommendation")
    with pytest.raises(NvmebenchError, match=cause):
        apply_settings("best.json", "c.json", fresh=True)


def test_a_candidate_whose_losses_are_nan_is_not_chosen(optimize, config):
    best = optimize(RecordedJob(config, loss=lambda job, env: None if job.swaps(OPTIMIZER) else math.nan)).best
    assert Job(config, None).changed(best.changes).swaps(OPTIMIZER)


def test_a_job_that_runs_fits_the_limits_that_the_user_did_not_set(optimize, config, monkeypatch):
    def job():
        return RecordedJob(
            config, seconds=lambda job, env: 1 if job.config == config and "GLIBC_TUNABLES" not in env else 9
        )

    peak = job().recorded({}, {}).peak_ram_bytes
    monkeypatch.setattr(command, "spare_ram_bytes", lambda: command.reserved_ram_bytes() + peak)
    assert optimize(job()).best.verdict == "no-gain"
    assert repr(optimize(job(), ram=int(0.9 * peak))).startswith("Apply the changes to fit your limits")


def test_a_config_that_outgrows_the_ram_is_repaired_onto_the_drive_that_was_given(
    optimize, config, monkeypatch, tmp_path
):
    config[ZERO] |= {"offload_param": {"device": "cpu"}, "offload_optimizer": {"device": "cpu"}}
    monkeypatch.setattr(command, "spare_ram_bytes", lambda: command.reserved_ram_bytes() + LIMIT)
    best = optimize(
        RecordedJob(config, crashes=lambda job, env: job.sub_group_elements > 10**8), nvme_path=tmp_path
    ).best
    assert Job(config, None).changed(best.changes).swaps(OPTIMIZER)
    assert best.peak_ram_bytes <= LIMIT


def test_a_gpu_peak_that_varies_does_not_make_the_users_own_config_unfit(optimize, config):
    recorded = RecordedJob(
        config, on_gpu=True, seconds=lambda job, env: 1 if job.config == config and "GLIBC_TUNABLES" not in env else 9
    )

    def job(*arguments):
        watched = recorded(*arguments)
        if len(recorded.launched) > 1 and not arguments[-1].changes:
            (process,) = watched.profile.processes
            watched.profile = replace(watched.profile, processes=(replace(process, peak_gpu_bytes=99 * GIB),))
        return watched

    job.config = config
    best = optimize(job).best
    assert best.verdict == "no-gain" and best.before.peak_gpu_bytes == 99 * GIB


def test_at_equal_speed_no_wear_and_a_safe_resume_win_although_they_take_more_ram(optimize, config):
    config[ZERO] |= {"sub_group_size": 10**6, "offload_param": {"device": "cpu"}}
    result = optimize(RecordedJob(config, seconds=lambda job, env: 1, noise=lambda: 1))
    before, after = result.best.before, result.best.after
    assert result.best.verdict == "leaner" and after.written_bytes_per_day == 0 < before.written_bytes_per_day
    assert after.peak_ram_bytes > before.peak_ram_bytes
    assert repr(result).startswith("Apply the changes to spare the drive and to resume safely")


def test_the_table_shows_the_steps_whose_quotient_is_the_headlines_gain(optimize, config):
    job = RecordedJob(config)
    draws = iter([1, 1.3, 0.8, 1.1, 0.7] * 9)
    job.noise = lambda: next(draws)
    result = optimize(job)
    row = result.conclusion.report().table.rows[0]
    before, after = (float(cell.removesuffix(" s")) for cell in row[1:])
    assert before / after == pytest.approx(result.best.gain.ratio, rel=0.003)


def test_a_run_that_spent_its_budget_says_so_early_and_resumes_with_a_larger_one_and_the_same_job(optimize, config):
    job, observer, said = RecordedJob(config), Observer(), []
    observer.say = said.append
    with pytest.raises(NvmebenchError, match="optimize --resume run --write-budget 50G -- COMMAND"):
        optimize(job, ram=LIMIT, write_budget="25G", out="run", observer=observer)
    each_bytes = job.recorded({}, {}).written_bytes
    parts = ("15 more launches: about", format_size(15 * each_bytes), f"allow {25 * GIB // each_bytes - 1} of them")
    assert any(all(part in line for part in parts) for line in said)
    with pytest.raises(InputError, match="at least as much"):
        optimize(job, resume="run", write_budget="20G")
    job.frozen = ["layers.0.weight0"]
    with pytest.raises(InputError, match="now has another model"):
        optimize(job, resume="run", write_budget="100G")
    job.frozen = []
    assert optimize(job, resume="run").best.gain


def inference_job(config):
    del config["optimizer"], config[ZERO]["offload_optimizer"]
    config[ZERO]["offload_param"] |= {"buffer_count": 30, "buffer_size": 2 * 10**7}
    job = RecordedJob(config, inference=True)
    # The recorded model is so small that all of it would fit.
    job.more_ram = lambda launched, _: 0 if launched.swaps(PARAM) else 300 * MIB
    return job


def test_inference_keeps_what_fits_in_ram_and_needs_no_fresh(optimize, config):
    job = inference_job(config)
    best = optimize(job, ram=580 * MIB).best
    faster = job.recorded({}, {}).seconds / job.recorded(best.changes, best.env).seconds
    assert best.gain.ratio == pytest.approx(faster, rel=0.08)
    assert best.peak_ram_bytes <= 580 * MIB < best.before.peak_ram_bytes
    assert 0 < best.after.read_bytes_per_step < best.before.read_bytes_per_step
    assert not any("persistence" in key for key in best.changes) and best.losses_agree
    assert apply_settings("best.json", "c.json").edit.written


def test_on_a_gpu_no_launch_takes_more_of_it_than_the_job_did_unless_allowed(optimize, config):
    job = RecordedJob(config, on_gpu=True)
    optimize(job)
    assert all(gpu_bytes(each) <= 1.02 * gpu_bytes(Job(config, None)) for each, _, _ in job.launched)
    job = RecordedJob(config, on_gpu=True, seconds=lambda job, env: None if job.offloads(OPTIMIZER) else 0.2)
    roomy = optimize(job, gpu_memory="40G").best
    assert not Job(config, None).changed(roomy.changes).offloads(OPTIMIZER)


def test_if_nothing_fits_it_says_so_after_one_launch(optimize, config):
    job = RecordedJob(config)
    with pytest.raises(
        NvmebenchError, match=r"within 500 MiB of RAM\. The leanest is predicted to need .* raise --ram"
    ):
        optimize(job, ram="500M")
    assert len(job.launched) == 1


def test_the_leanest_is_launched_if_the_limit_is_within_the_error_of_its_prediction(optimize, config):
    job = inference_job(config)
    best = optimize(job, ram=520 * MIB).best
    assert best.peak_ram_bytes <= 520 * MIB < best.before.peak_ram_bytes


def test_a_write_budget_holds_and_a_dry_run_launches_nothing(optimize, config):
    job = RecordedJob(config)
    assert optimize(job, dry_run=True).best is None and not job.launched
    assert sorted(os.listdir()) == ["aio.json", "c.json"]
    best = optimize(job, ram=LIMIT, write_budget="42G").best
    assert best.pairs >= 2 and best.written_bytes <= 42 * GIB and best.launches < 10


def test_only_a_drive_on_one_of_several_numa_nodes_has_cpus_to_bind_to(tmp_path):
    for cpu in (2, 3, 10):
        (tmp_path / f"sys/devices/system/node/node1/cpu{cpu}").mkdir(parents=True)
    (tmp_path / "sys/devices/system/node/node1/cpulist").touch()

    def beside(nodes, allowed):
        disks = tuple(Disk(name=f"nvme{n}n1", numa_node=node) for n, node in enumerate(nodes))
        return cpus_beside(Drive("/", "", "ext4", "", 0, disks=disks), allowed, tmp_path)

    assert beside([1, 1], {0, 1, 2, 10}) == [2, 10]
    assert beside([1], {2, 3}) == beside([0, 1], {0, 2}) == beside([None], {0, 2}) == beside([1], {0}) == []
