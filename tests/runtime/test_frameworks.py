"""A real job in each framework is killed, resumed and exported under `run`, with no edit to its script."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from nvmebench.host.toolchain import child_environment
from tests.support import cli
from tests.support.jobs import free_port, needs_memlock, torchrun, write_json, wrong_tensors, zero3

SCRIPT = Path(__file__).with_name("jobs") / "resumable.py"
LAST_CHECKPOINT = {"deepspeed": "", "accelerate": "", "lightning": "last.ckpt", "trainer": "checkpoint-6"}
# `make test` takes each framework once, and `make test-resumes` the rest.
IN_EVERY_RUN = {("deepspeed", 2), ("accelerate", 1), ("lightning", 1), ("trainer-frozen", 1), ("trainer-lora", 1)}
FRAMEWORKS = ("deepspeed", "accelerate", "lightning", "trainer", "trainer-frozen", "trainer-lora")
CASES = [
    pytest.param(framework, ranks, marks=() if (framework, ranks) in IN_EVERY_RUN else pytest.mark.resumes)
    for framework in FRAMEWORKS
    for ranks in (1, 2)
]
CASES += [pytest.param(framework, 1, marks=pytest.mark.gpu, id=f"{framework}-gpu") for framework in FRAMEWORKS]
# A stand-in for pdsh. Like the real one, it starts the command once for each node, with none of our variables.
PDSH = """#!/bin/sh
shift 5
for node in 0 1; do
    env -i PATH="$PATH" HOME="$HOME" {kept} sh -c "$(echo "$*" | sed "s/%n/$node/")" &
    nodes="$nodes $!"
done
for node in $nodes; do wait $node || status=1; done
exit $status
"""


def launcher(framework, ranks, config):
    if framework == "accelerate":
        text = f"distributed_type: DEEPSPEED\nnum_processes: {ranks}\n"
        Path("a.yaml").write_text(f"{text}deepspeed_config:\n  deepspeed_config_file: {config}\n")
        return ["accelerate", "launch", "--config_file=a.yaml", f"--main_process_port={free_port()}"]
    if framework == "deepspeed" and ranks == 2:
        Path("hosts").write_text("127.0.0.1 slots=1\n127.0.0.2 slots=1\n")
        flags = ["--hostfile=hosts", "--no_ssh_check", "--master_addr=127.0.0.1"]
        return ["deepspeed", *flags, f"--master_port={free_port()}"]
    if framework == "deepspeed":
        return ["deepspeed", "--num_accelerators=1", f"--master_port={free_port()}"]
    if ranks == 2:
        return [sys.executable, *torchrun(ranks)]
    place = f"RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()}"
    return ["sh", "-c", f'{place} {shlex.quote(sys.executable)} "$@"', "sh"]


def launch(framework, ranks, config, out, *, prefix=(), is_killed=""):
    env = child_environment({"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "IS_KILLED": is_killed})
    kept = ("GLOO_SOCKET_IFNAME", "OMP_NUM_THREADS", "IS_KILLED", "DS_ACCELERATOR", "CUDA_VISIBLE_DEVICES")
    kept += ("TORCH_EXTENSIONS_DIR", "XDG_CACHE_HOME", "CPATH", "LIBRARY_PATH", "LD_LIBRARY_PATH", "CXX")
    Path("bin").mkdir(exist_ok=True)
    Path("bin/pdsh").write_text(PDSH.format(kept=shlex.join(f"{name}={env[name]}" for name in kept if name in env)))
    Path("bin/pdsh").chmod(0o700)
    env["PATH"] += f":{Path('bin').absolute()}"
    command = [*prefix, *launcher(framework, ranks, config), SCRIPT, framework, config, out]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=1200)
    assert bool(done.returncode) == bool(is_killed), done.stdout[-2000:] + done.stderr[-5000:]
    steps = sorted(Path().glob(f"{out}.rank*"))
    for path in steps:
        path.unlink()
    assert len(steps) % ranks == 0
    return [int(path.suffix.removeprefix(".step")) for path in steps[: len(steps) // ranks]]


@needs_memlock
@pytest.mark.parametrize(("framework", "ranks"), CASES)
def test_a_killed_job_ends_with_the_weights_of_a_stock_job_in_ram_that_never_stopped(drive, framework, ranks):
    name = framework.partition("-")[0]
    common = {"zero": {"sub_group_size": 100_000}, "gradient_clipping": 1.0}
    # peft's adapters are fp32, and become bf16 only within max_in_cpu. So that job's truth needs the same placement.
    in_ram = zero3(drive, {} if framework == "trainer-lora" else {"device": "cpu"}, {"device": "cpu"}, **common)
    on_nvme = zero3(drive, optimizer={"requires_nvmebench_run": True}, **common)
    for config in (in_ram, on_nvme):
        config["optimizer"]["params"] |= {"weight_decay": 0.01}
    write_json("ram.json", in_ram)
    write_json("nvme.json", on_nvme)
    run = [*cli.NVMEBENCH, "run", "--"]

    assert launch(framework, ranks, "ram.json", "unbroken") == [0, 1, 2, 3, 4, 5]
    assert launch(framework, ranks, "nvme.json", "out", prefix=run, is_killed="yes")[:3] == [0, 1, 2]
    assert launch(framework, ranks, "nvme.json", "out", prefix=run) == [2, 3, 4, 5]

    assert wrong_tensors(*(Path(out, LAST_CHECKPOINT[name]) for out in ("unbroken", "out"))) == []
    assert not list(Path("out").rglob("*.nvmebench-saving")) and not list(Path("out").rglob("offloaded_tensors"))
