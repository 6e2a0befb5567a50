"""Generated jobs, each trained by stock DeepSpeed without a stop, and under `run` with a save and a resume."""

import copy
import json
import random
import subprocess
import sys
from pathlib import Path

from nvmebench.host.toolchain import child_environment, installed_version
from nvmebench.units import MIB
from nvmebench.zero.job import Job
from tests.support import cli
from tests.support.jobs import torchrun, write_json, zero3

SCRIPT = Path(__file__).parents[1] / "runtime/jobs/generated.py"
STEPS = 8
# Earlier releases cannot swap at all without a GPU, so there the truth has its optimizer in RAM. They also give unused
# parameters stale gradients, and lack some `safe_*` functions.
IS_NEWEST = installed_version("deepspeed").release >= (0, 20, 4)
_WARM_UP = {"warmup_min_lr": 5e-4, "warmup_max_lr": 1e-3, "warmup_num_steps": 20}
_CYCLE = {"cycle_min_lr": 5e-4, "cycle_max_lr": 1e-3, "cycle_first_step_size": 5, "cycle_momentum": True}
_VALUES = {
    # At this loss scale the first steps overflow, and later ones do again.
    "precision": [
        {"bf16": {"enabled": True}},
        {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}},
        {"bf16": {"enabled": False}},
        {
            "bf16": {"enabled": False},
            "fp16": {"enabled": True, "initial_scale_power": 29, "loss_scale_window": 2, "hysteresis": 1},
        },
    ],
    "accumulation": [1, 2, 3],
    "clipping": [0, 0.01],
    "scheduler": [None, {"type": "WarmupLR", "params": _WARM_UP}, {"type": "OneCycle", "params": _CYCLE}],
    "adam": [{}, {"weight_decay": 0.1}, {"weight_decay": 0.1, "adam_w_mode": False}],
    "param": [None, {"device": "cpu"}, *([{}, {"max_in_cpu": 1_000_000}] if IS_NEWEST else [])],
    "optimizer": [{}, {"buffer_count": 7}, {"pipeline_read": True, "pipeline_write": True, "buffer_count": 12}],
    "sub_group_size": [100_000, 700_000, 10**9],
    "aio": [{}, {"intra_op_parallelism": 3, "thread_count": 3, "block_size": MIB // 4}, {"block_size": 2 * MIB}],
    "groups": [1, 2, 3],
    "frozen": [False, True],
    "tied": [False, True],
    "unused": [None, "always", "at times"] if IS_NEWEST else [None],
    "touches": [[], [1, 5]] if IS_NEWEST else [[]],
    "first_ram": [None, "none", "tight", "ample"],
    "second_ram": [None, "none", "tight", "ample"],
    "late": [False, True],
    "resumes_at": [None, 0, 1, 3, 4, 5, 7],
}


def case_of(**chosen):
    """Whatever is not given has its first value."""
    of = {name: values[0] for name, values in _VALUES.items()} | chosen
    top = {"gradient_accumulation_steps": of["accumulation"], "gradient_clipping": of["clipping"], "aio": of["aio"]}
    config = zero3("swap", of["param"], of["optimizer"], {"sub_group_size": of["sub_group_size"]}, **top)
    config |= of["precision"] | ({"scheduler": of["scheduler"]} if of["scheduler"] else {})
    config["optimizer"] = {"type": "Adam", "params": {"lr": 1e-3, **of["adam"]}}
    # A resume is exact only with constant betas. It also hands the model a weight that was set at once, which
    # otherwise takes until the next step that does not overflow.
    is_set_before = of["touches"] and ("fp16" in of["precision"] or (of["resumes_at"] or 0) - 1 in of["touches"])
    can_resume = "OneCycle" not in str(of["scheduler"]) and not is_set_before
    return {
        **{name: of[name] for name in ("groups", "frozen", "tied", "unused", "touches", "late")},
        "config": config,
        "steps": STEPS,
        "ram": [of["first_ram"], of["second_ram"]],
        "resumes_at": of["resumes_at"] if can_resume else None,
    }


def generated(count, seed):
    """Each value is dealt out equally often, in an order of its own."""
    draws, columns = random.Random(seed), {}
    for name, values in _VALUES.items():
        columns[name] = [value for _ in range(count) for value in draws.sample(values, len(values))]
    return {f"case {n}": case_of(**{name: column[n] for name, column in columns.items()}) for n in range(count)}


def _for_stock(case):
    case = copy.deepcopy({**case, "resumes_at": None, "late": False})
    block = case["config"]["zero_optimization"]["offload_optimizer"]
    if case["touches"]:  # DeepSpeed's pipelined swapper crashes there.
        block.update(pipeline_read=False, pipeline_write=False)
    if not IS_NEWEST:
        block["device"] = "cpu"
    return case


def trained(folder, cases, ranks, *, under_run, on_gpu=False):
    if not under_run:
        cases = {name: _for_stock(case) for name, case in cases.items()}
    elif on_gpu:  # There the gradients really do arrive late.
        cases = {name: {**case, "late": False} for name, case in cases.items()}
    words = [sys.executable, *(torchrun(ranks) if ranks > 1 else ()), SCRIPT, write_json(folder / "cases.json", cases)]
    env = child_environment({"GLOO_SOCKET_IFNAME": "lo", **({} if on_gpu else cli.ON_CPU)})
    command = [*([*cli.NVMEBENCH, "run", "--"] if under_run else ()), *words, "report.json"]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=3000)
    assert not done.returncode, done.stderr[-4000:]
    return json.loads((folder / "report.json").read_text()), done.stderr


def assert_equal_bits(folder, cases, ranks, *, on_gpu=False, is_covered=True):
    """Returns stock DeepSpeed's reports, and the output under `run`."""
    true, _ = trained(folder, cases, ranks, under_run=False, on_gpu=on_gpu)
    found, output = trained(folder, cases, ranks, under_run=True, on_gpu=on_gpu)
    errors = [report["error"] for report in (*true.values(), *found.values()) if "error" in report]
    assert not errors, errors[0]
    for name, case in cases.items():
        expected = {**true[name], "is_stock": not is_covered}
        assert found[name] == expected, ([part for part in expected if found[name][part] != expected[part]], case)
    assert all(report["is_stock"] and report["overflows"] < STEPS - 2 for report in true.values())
    # `check` and `init` must tell from the config which swapper a job gets. No config shows the hooks of a script.
    planned = {Job(case["config"], None).suits_our_swapper for case in cases.values() if not case.get("hooks")}
    assert planned == {is_covered}
    return true, output
