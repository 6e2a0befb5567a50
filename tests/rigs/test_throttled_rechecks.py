"""Rechecks on limited drives, where a change of the limit is the truth."""

import json
import re
from pathlib import Path

import pytest

from nvmebench.aio_setting import Setting
from nvmebench.units import MIB
from tests.support import cli, drives
from tests.support.released import copy_run
from tests.support.runs import place, store_run

pytestmark = pytest.mark.slow
SETTING = Setting(MIB, 4, 2)


def reference_at(bytes_per_second, path):
    """A sweep of a synthetic drive with that limit, which saves half a minute."""
    drive = type("Limited", (drives.ByteLimited,), {"bytes_per_second": bytes_per_second})(0, noise=0.01)
    outcome = drives.search(drive, settings=[SETTING], baseline=SETTING, disk_bytes=100 * MIB)
    return store_run(Path("sweep"), outcome, [SETTING], places=[place(path=str(path))], baseline=SETTING.key)


@pytest.mark.slurm
def test_under_srun_the_host_whose_limit_was_halved_is_slower_and_lags(throttled, request, _operator):
    """The other host is not held up by it, and so does not run on credit."""
    good, bad = (throttled(size="256M", bytes_per_second=limit * MIB) for limit in (125, 60))
    starts = [" ".join(f"'{word}'" for word in (*one.prefix, *cli.NVMEBENCH)) for one in (good, bad)]
    run = reference_at(125 * MIB, good.path)
    task = f"""
        if [ $SLURM_PROCID = 0 ]; then exec {starts[0]} recheck {run} {good.path} --allow-busy --json --tolerance 25
        else exec {starts[1]} recheck {run} {bad.path} --allow-busy; fi"""
    slurm = request.getfixturevalue("slurm")  # Its nodes see only what was mounted before.
    done = slurm.run("srun", "-N2", "sh", "-c", task)
    assert done.returncode == 1, done.stdout + done.stderr
    result = json.loads(done.stdout)
    slow, fast = result["by_host"]
    assert (slow["path"], slow["verdict"], fast["path"]) == (str(bad.path), "slower", str(good.path))
    assert fast["verdict"] in ("same", "inconclusive")
    assert fast["read_bytes_per_second"] < 1.15 * 125 * MIB
    assert result["lagging_hosts"] == [slow["host"]] != [fast["host"]]
    cli.run("report", result["run"], "--format", "prom")
    metrics = Path(result["run"], "nvmebench.prom").read_text()
    assert re.findall(r'(?m)^nvmebench_lagging\{host="(\w+)".* 1.0$', metrics) == [slow["host"]]


def test_a_released_run_that_never_looked_for_a_limit_is_no_proof_of_a_loss(throttled, _operator):
    drive = throttled(size="256M", bytes_per_second=125 * MIB)
    result = cli.run_json("recheck", copy_run("sweep"), drive.path, "--allow-busy", prefix=drive.prefix)
    assert (result["verdict"], result["gain"]["high"] < 0.85) == ("inconclusive", True)
    assert "reference-on-credit" in {finding["code"] for finding in result["findings"]}
    assert result["read_bytes_per_second"] < 1.15 * 125 * MIB
