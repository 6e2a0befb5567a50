"""Trains a tiny model for two steps under each config on standard input. Shares no code with nvmebench.

It imports DeepSpeed once and forks for each config. Each outcome is appended to the file given, as a line of JSON.
"""

import gc
import json
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", TORCH_COMPILE_DISABLE="1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")

import cpuinfo

# DeepSpeed asks for each CPU optimizer, and each answer takes a second.
cpuinfo.get_cpu_info = lambda answer=cpuinfo.get_cpu_info(): answer  # noqa: B008

import deepspeed  # noqa: E402
import torch  # noqa: E402
from deepspeed.accelerator import get_accelerator  # noqa: E402
from deepspeed.ops import op_builder  # noqa: E402

TIMEOUT_SECONDS = 60
# Each of the two weights has 1 MiB in 16 bits, which is the least that DeepSpeed swaps. Narrow ones keep Muon quick.
NARROW, WIDE = 8, 65536
COMPILED = ("AsyncIOBuilder", "CPUAdamBuilder", "ShareMemCommBuilder")


class Idle:
    """Stands for a kernel, an event or a stream. All of DeepSpeed's Python around those still runs."""

    def __getattr__(self, name):
        return lambda *arguments, **keywords: 0

    def load(self, verbose=False):
        return self

    def query(self):
        return True


def stand_in_for_a_gpu():
    """So that a feature is not stopped by the lack of a GPU, or of an operator that takes minutes to compile."""
    for name in ("CPULionBuilder", "CPUAdagradBuilder", "ReflowCPUAdamBuilder", "ReflowCPULionBuilder"):
        builder = getattr(op_builder, name, None)
        if builder and builder.__name__ == name:
            builder.load = lambda self, verbose=False: Idle()
    import_module("deepspeed.ops.lamb.fused_lamb").FusedLambBuilder = Idle
    import_module("deepspeed.ops.lion.fused_lion").FusedLionBuilder = Idle
    # torch computes in fp16 on any CPU, if slowly.
    get_accelerator().is_fp16_supported = lambda: True
    type(get_accelerator()).Event = Idle
    with suppress(ImportError):
        import_module("deepspeed.runtime.superoffload.superoffload_stage3")._validate_superoffload_accelerator = Idle
        # Its worker is spawned for the sake of CUDA, and would import everything again.
        torch.multiprocessing.get_context = lambda method: multiprocessing.get_context("fork")


def prepare():
    for name in COMPILED:
        getattr(op_builder, name)().load(verbose=False)
    stand_in_for_a_gpu()
    # What the first engine would import, in every fork again.
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)]).step()
    for module in ("zero.stage3", "zero.muon.muon_optimizer"):
        with suppress(ImportError):
            import_module(f"deepspeed.runtime.{module}")
    gc.freeze()


def train(config, zero_init):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    if config["zero_optimization"].get("offload_optimizer", {}).get("super_offload"):
        get_accelerator().current_stream = Idle  # All other features know that a CPU has no stream.
    torch.manual_seed(0)
    with deepspeed.zero.Init(config_dict_or_path=config, enabled=zero_init):
        model = torch.nn.Sequential(
            torch.nn.Linear(NARROW, WIDE, bias=False),
            torch.nn.Linear(WIDE, NARROW, bias=False),
            torch.nn.Linear(NARROW, NARROW),
        )
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    inputs = torch.randn(1, NARROW).to(next(model.parameters()).dtype)
    for _ in range(2 * engine.gradient_accumulation_steps()):
        engine.backward(engine(inputs).float().square().mean() / 1000)  # So small that fp16 does not overflow.
        engine.step()
    assert not engine.skipped_steps, "fp16 overflowed, so the optimizer was not tried"


def described(error):
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/deepspeed/" in frame.filename]
    place = f"{frames[-1].filename.rpartition('/deepspeed/')[2]}:{frames[-1].lineno}" if frames else "the script"
    return f"{place}: {type(error).__name__}: {' '.join(str(error).split())[:200]}"


def failure_of(config, zero_init):
    """None if it trained."""
    folder = Path(tempfile.mkdtemp(dir="."))
    if not (child := os.fork()):
        try:
            os.setpgid(0, 0)
            signal.alarm(TIMEOUT_SECONDS)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.chdir(folder)
            train(config, zero_init)
            os._exit(0)
        except BaseException as error:
            Path("failure").write_text(described(error))
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)  # ZenFlow and SuperOffload start workers.
    written = folder / "failure"
    failure = written.read_text() if written.exists() else f"ended with status {status}" if status else None
    shutil.rmtree(folder)
    return failure


if __name__ == "__main__":
    configs = json.load(sys.stdin)
    prepare()
    for config in configs:
        # transformers builds a model under zero.Init at stage 3. A script may not, so a failure is tried both ways.
        zero_init = config["zero_optimization"]["stage"] == 3
        failure = failure_of(config, zero_init)
        without = failure_of(config, False) if failure and zero_init else failure
        outcome = {"config": config, "failure": without or failure, "only_zero_init": bool(failure and not without)}
        with open(sys.argv[1], "a") as file:
            print(json.dumps(outcome), file=file)
