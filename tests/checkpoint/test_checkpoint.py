import json
import os
import re
from pathlib import Path

import pytest

from nvmebench.aio_setting import DEFAULTS, Setting
from nvmebench.commands.checkpoint.methods import METHODS, snippet, writer_saves
from nvmebench.host.toolchain import installed_version
from tests.support import cli
from tests.support.jobs import torchrun, write_json

RUN = Path("run")
DEEPSPEED = installed_version("deepspeed")
SMALL = ["--size", "6M", "--out", "run", "--allow-busy"]
USE_SNIPPET = """
import sys, torch
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo")
for number, source in enumerate(sys.argv[1:]):
    exec(source)
    model = torch.nn.Linear(8, 8)
    model = fully_shard(model) if "FSDP2" in source else torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    def step():
        model(torch.ones(8)).sum().backward()
        optimizer.step()
        return model(torch.ones(8)).sum().item()
    saved = step()
    pending = save(model, optimizer, f"saved{number}")
    if pending:
        pending.result()
    torch.distributed.barrier()
    assert step() != saved
    load(model, optimizer, f"saved{number}")
    with torch.no_grad():
        assert model(torch.ones(8)).sum().item() == saved
    print("restored")
torch.distributed.barrier()
"""


def test_two_ranks_time_every_method_and_the_printed_python_works(drive):
    best = write_json("tuned.json", {"aio": {"queue_depth": 16, "intra_op_parallelism": 2}})
    done = cli.run("checkpoint", drive, "--ranks", 2, "--best", best, *SMALL)
    is_skipped = bool(re.search(r"Skipped DDP, DeepSpeed's FastFileWriter.*UtilsBuilder", done.stderr))
    assert is_skipped != writer_saves(DEEPSPEED)
    assert len(re.findall(r"\d s +[\d.]+ [MG]iB/s", done.stdout)) == 11 - is_skipped
    assert "the drive's ceiling" in done.stdout
    assert os.listdir(drive) == []

    samples = cli.samples_in(RUN)
    for sample in (sample for sample in samples if sample["request"]["op"] == "write"):
        assert sample["written_bytes"] >= sample["moved_bytes"]
        assert (sample["blocked_seconds"] < sample["seconds"]) == ("async" in sample["request"]["key"])
    counted = [s for s in samples if s["ranks"][0]["device_read_bytes"] is not None]
    for sample in counted:  # Saves reached the drive, and loads came from it.
        moved = max(
            rank["device_read_bytes" if sample["request"]["op"] == "read" else "device_written_bytes"]
            for rank in sample["ranks"]
        )
        assert moved >= 0.9 * sample["moved_bytes"]

    snippets = re.split(r"\n(?:Python to use|If your job uses \w+):\n\n", done.stdout)[1:]
    Path("use.py").write_text(USE_SNIPPET)
    used = cli.python(*torchrun(2), "use.py", *snippets)
    assert used.stdout.count("restored") == 4, used.stderr

    refusal = cli.run("apply", RUN / "best.json", write_json("c.json", {"aio": {}}), expect=2).stderr
    assert "holds no `aio` values" in refusal
    assert "checkpoint.png" in cli.run("report", RUN, "--format", "png").stdout


def test_it_runs_under_torchrun_within_a_write_budget(drive):
    done = cli.python(*torchrun(2), "-m", "nvmebench", "checkpoint", drive, *SMALL, "--write-budget", "150M", "--json")
    assert done.returncode == 0, done.stderr
    best = json.loads(done.stdout)
    assert (best["ranks"], best["kind"]) == (2, "checkpoint")
    assert best["verdict"] != "unconfirmed"
    assert best["written_bytes"] <= 150 << 20


def test_an_interrupted_run_resumes(drive):
    process = cli.start("checkpoint", drive, "--size", "24M", "--out", RUN, "--allow-busy")
    cli.wait_for_samples(RUN, 5)
    assert "nvmebench checkpoint --resume run" in cli.interrupt(process).stderr
    assert os.listdir(drive) == []
    assert cli.run_json("checkpoint", "--resume", RUN, "--allow-busy")["verdict"] != "unconfirmed"


def test_a_size_beyond_ram_is_refused(drive):
    assert "Lower --size" in cli.run("checkpoint", drive, "--size", "50T", "--allow-busy", expect=2).stderr


WITHOUT_A_CPU_BACKEND = """
import sys, torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("cuda:gloo", "file://" + sys.argv[2], world_size=1, rank=0)  # As with NCCL alone.
exec(sys.argv[1])
mesh = DeviceMesh.from_group(torch.distributed.new_group(backend="gloo"), "cpu")
model = fully_shard(torch.nn.Linear(8, 8), mesh=mesh)
save(model, torch.optim.AdamW(model.parameters()), "saved").result()
"""
FAST_WRITER = """
import sys, types, torch, deepspeed.io.fast_file_writer as writer
# Before 0.20.4 it needs this operator, which DeepSpeed has only on GPUs.
operator = types.SimpleNamespace(cast_to_byte_tensor=lambda tensors: [one.view(torch.uint8) for one in tensors])
writer.UtilsBuilder = lambda: types.SimpleNamespace(load=lambda: operator)
torch.distributed.get_rank, sizes, real = lambda: 0, [], writer.bytes_to_tensor
writer.bytes_to_tensor = lambda data: sizes.append(len(data)) or real(data)
exec(sys.argv[1])
for width in (3000, 1001, 1002, 1003):
    model = types.SimpleNamespace(module=torch.nn.Linear(width, width, dtype=torch.bfloat16))
    optimizer, before = torch.optim.AdamW(model.module.parameters()), model.module.weight.clone()
    save(model, optimizer, sys.argv[2])
    model.module.weight.data.zero_()
    load(model, optimizer, sys.argv[2])
    assert torch.equal(before, model.module.weight)
is_planned = hasattr(writer.FastFileWriter, "save") and not sizes  # From 0.20.4, not even the headers come this way.
assert is_planned or max(sizes) < 10_000, "a tensor took the slow path"
"""


@pytest.mark.slow
def test_async_save_runs_in_a_job_whose_own_group_has_no_cpu_backend(tmp_path):
    done = cli.python(
        "-c", WITHOUT_A_CPU_BACKEND, snippet(METHODS["fsdp2-async-t1-rank"], DEFAULTS, DEEPSPEED), tmp_path / "store"
    )
    assert done.returncode == 0, done.stderr
    assert Path("saved/.metadata").exists()


def test_fast_file_writer_takes_its_fast_path_and_writes_to_4096_byte_sectors(mount):
    source = snippet(METHODS["ddp-fast-writer"], Setting(intra_op_parallelism=2), DEEPSPEED)
    done = cli.python("-c", FAST_WRITER, source, mount("64M", sector_bytes=4096) / "saved")
    assert done.returncode == 0, done.stderr
