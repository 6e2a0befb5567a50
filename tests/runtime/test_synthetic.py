"""The model that nvmebench trains in place of a user's must behave under ZeRO-3 as a real one does."""

import json
from contextlib import ExitStack

from nvmebench import load_run
from nvmebench.jobs.synthetic import SyntheticJob, launch_line, script_environment
from nvmebench.zero.models.model import JobFlags
from tests.support import cli
from tests.support.jobs import needs_memlock, write_json, zero3

# Each kind of tensor that a model's files hold: matrices, the stacked matrices of experts, long vectors and scalars.
TRAIN = """
import json, sys, deepspeed, torch
from nvmebench.runtime import synthetic
synthetic.start_as_only_rank()
kinds = {"matrix": (768, 768), "experts": (4, 192, 768), "vector": (589824,), "scale": ()}
shapes = {f"layers.{number}.{kind}.weight": shape for number in range(3) for kind, shape in kinds.items()}
losses = []
for config in sys.argv[1:]:
    torch.manual_seed(0)
    model = synthetic.Stack(shapes, (), recomputes=False)
    engine = deepspeed.initialize(model=model, model_parameters=list(model.parameters()), config=config)[0]
    batch = synthetic.fixed_batch(4, 768)
    losses.append([synthetic.train_step(engine, batch).item() for _ in range(5)])
print("LOSSES", json.dumps(losses))
"""
# DeepSpeed allows fp16 only on CPUs that have instructions for it, but torch computes it on any.
WITH_FP16 = """
import deepspeed, {module}
deepspeed.get_accelerator().is_fp16_supported = lambda: True
{module}.main()
"""


@needs_memlock
def test_its_losses_are_the_same_with_the_parameters_on_nvme_as_in_ram(drive):
    in_ram, released_at_once = {"device": "cpu"}, {"stage3_max_reuse_distance": 0}
    on_nvme = write_json("nvme.json", zero3(drive, optimizer=in_ram, zero=released_at_once))
    on_cpu = write_json("cpu.json", zero3(drive, in_ram, in_ram, zero=released_at_once))
    done = cli.python("-c", TRAIN, on_nvme, on_cpu)
    assert done.returncode == 0, done.stderr[-3000:]
    swapped, resident = json.loads(done.stdout.rpartition("LOSSES")[2].splitlines()[0])
    assert swapped == resident and resident[-1] < resident[0]


@needs_memlock
def test_the_steps_that_fp16_skips_are_not_timed(drive):
    """A step that is skipped does not swap Adam's states, which have 12 bytes for each parameter."""
    config = zero3(drive, param=None, bf16={}, fp16={"enabled": True, "initial_scale_power": 32, "hysteresis": 1})
    shapes = {f"layers.{number}.weight": (1024, 1024) for number in range(2)}
    job = SyntheticJob(config=config, flags=JobFlags(), ranks=1, shapes=shapes, tokens=2, width=1024)
    with ExitStack() as stack:
        python, _, module, path = launch_line(job, stack)
        command = [python, "-c", WITH_FP16.format(module=module), path]
        result = cli.run_json("profile", "--steps=3", "--out=run", "--", *command, env=script_environment())
    assert "overflows-skipped" in [finding["code"] for finding in result["findings"]]
    moved = load_run("run").moved_bytes
    assert len(moved) == 3 and (moved >= 2 * 12 * 2 * 1024**2).all()
