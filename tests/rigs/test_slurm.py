"""Sweeps under real Slurm, on two nodes."""

import json
import re
import shlex
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import cli
from tests.support.jobs import write_json, wrong_tensors, zero3
from tests.support.rig import PROJECT, RigUnavailable
from tests.support.slurm import NODES, slurm_cluster

pytestmark = pytest.mark.slurm


def assert_one_run_on_both_nodes(drive):
    (machine,) = Path().rglob("machine.json")
    places = json.loads(machine.read_text())["places"]
    assert sorted(place["host"] for place in places) == list(NODES)
    assert json.loads(machine.with_name("best.json").read_text())["ranks"] == 2
    assert {len(sample["ranks"]) for sample in cli.samples_in(machine.parent)} == {2}
    assert list(drive.iterdir()) == []


@pytest.mark.parametrize("number", [0, 1], ids=["srun", "torchrun"])
def test_the_documented_sbatch_script_runs(drive, slurm, number):
    page = (PROJECT / "docs/clusters.md").read_text()
    script = re.findall(r"```sh\n(#!/bin/bash\n#SBATCH.*?)```", page, re.DOTALL)[number]
    script = re.sub(r"(--nodes[= ])\d+", r"\g<1>2", script)
    script = re.sub(r"(--(?:gpus|ntasks|nproc)-per-node[= ])\d+", r"\g<1>1", script)
    Path("job.sh").write_text(script.replace("/mnt/nvme", shlex.join([str(drive), *cli.TINY])))
    assert slurm.batch("job.sh").count("nvmebench apply") == 1  # Only one rank prints the result.
    assert_one_run_on_both_nodes(drive)


def test_a_batch_script_without_srun_runs_alone_and_waits_for_no_other_task(drive, slurm):
    """Slurm gives the script SLURM_PROCID=0 and SLURM_NTASKS=2, though it starts no second task."""
    sweep = shlex.join([*cli.NVMEBENCH, "sweep", str(drive), "--out", "run", *cli.TINY])
    slurm.batch("--nodes=2", "--ntasks=2", "--wrap", sweep)
    assert json.loads(Path("run/best.json").read_text())["ranks"] == 1


@pytest.mark.parametrize(("typed", "ranks"), [("", 1), ("srun --overlap -N2 -n2 ", 2)], ids=["alone", "another srun"])
def test_a_command_typed_into_srun_pty_waits_only_for_tasks_that_run_it(drive, slurm, typed, ranks):
    sweep = shlex.join([*cli.NVMEBENCH, "sweep", str(drive), "--out", "run", *cli.TINY])
    Path("typed.sh").write_text(f"if [ $SLURM_PROCID = 0 ]; then {typed}{sweep}; fi\nexit\n")
    in_a_terminal = "import pty, sys; pty.spawn(sys.argv[1:], stdin_read=lambda _: b'')"
    shell = ("srun", "-N2", "-n2", "--pty", "bash", "--norc", "-i", "typed.sh")
    done = slurm.run(sys.executable, "-c", in_a_terminal, *shell)
    assert Path("run/best.json").exists(), done.stdout + done.stderr
    assert json.loads(Path("run/best.json").read_text())["ranks"] == ranks


def test_a_job_that_fails_is_not_taken_for_done(slurm):
    with pytest.raises(AssertionError, match="the job is FAILED\nnode1"):
        slurm.batch("--nodelist=node1", "--wrap", "hostname; exit 3")


def test_a_failure_leaves_no_daemon_job_or_file_of_the_rig(tmp_path):
    try:
        with pytest.raises(ZeroDivisionError), slurm_cluster(tmp_path) as slurm:
            slurm.run("sbatch", "--output=/dev/null", "--wrap", "touch running; sleep 600")
            cli.wait_until(Path("running").exists)
            processes = psutil.Process(slurm.first_pid).children(recursive=True)
            names = {process.name() for process in processes}
            raise ZeroDivisionError
    except RigUnavailable as reason:
        pytest.skip(str(reason))
    assert {"slurmctld", "slurmd", "slurmstepd"} <= names
    assert all(map(cli.is_gone, processes))
    assert [path.name for path in tmp_path.iterdir()] == ["running"]


def test_srun_starts_one_run_across_its_tasks(drive, slurm):
    done = slurm.run("srun", "-N2", *cli.NVMEBENCH, "sweep", drive, "--json", *cli.TINY)
    assert done.returncode == 0, done.stderr
    assert_one_run_on_both_nodes(drive)
    assert json.loads(done.stdout)["ranks"] == 2  # Only one task prints.


def test_a_job_under_run_is_killed_and_resumed_on_two_nodes(drive, slurm):
    script = PROJECT / "tests/runtime/jobs/resumable.py"
    write_json("ram.json", zero3(drive, None, {"device": "cpu"}))
    write_json("nvme.json", zero3(drive, optimizer={"requires_nvmebench_run": True}))
    place = "RANK=$SLURM_PROCID LOCAL_RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 GLOO_SOCKET_IFNAME=lo"
    job = f"sh -c '{place} {sys.executable} {script} deepspeed $0 $1'"
    run = shlex.join([*cli.NVMEBENCH, "run", "--"])
    lines = [
        "#!/bin/sh -e",
        f"srun {job} ram.json unbroken",
        f"IS_KILLED=yes srun {run} {job} nvme.json out || rm out.rank*",
        f"{run} srun {job} nvme.json out",
    ]
    Path("job.sh").write_text("\n".join(lines))
    assert slurm.batch("--nodes=2", "--ntasks=2", "job.sh").count("with nvmebench's repairs") == 2
    assert sorted(path.suffix for path in Path().glob("out.rank1.*")) == [".step2", ".step3", ".step4", ".step5"]
    assert wrong_tensors("unbroken", "out") == []
