"""The job that stands in for a user's own: a model shaped like theirs, their config to match, and its launch line."""

import math
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nvmebench import stored
from nvmebench.config.keys import name_of, parent_of, value_at
from nvmebench.host.gpu import visible_gpus
from nvmebench.host.scratch import clear_leftovers, scratch_folder
from nvmebench.host.toolchain import child_environment
from nvmebench.units import round_up
from nvmebench.zero.job import Job, is_unresolved
from nvmebench.zero.kept_keys import kept_config
from nvmebench.zero.keys import OPTIMIZER, PARAM, ZERO
from nvmebench.zero.models.model import JobFlags, Model, Shapes

_DEFAULT_WIDTH = 2048
_MIN_LAYERS = 8
_OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_MAX_ACCUMULATION = 4
_ASSUMED_PARAMETERS = 7 * 10**9
# Everything else is left out: schedules do not affect a step's time, and monitors would write files.
_KEPT_KEYS = (ZERO, "aio", "optimizer", "fp16", "bf16", "gradient_clipping", "data_types")
_COUNTS_OF_ELEMENTS: dict[str, int] = {
    f"{ZERO}.sub_group_size": 10**9,
    f"{ZERO}.reduce_bucket_size": 5 * 10**8,
    f"{ZERO}.stage3_max_live_parameters": 10**9,
    f"{ZERO}.stage3_max_reuse_distance": 10**9,
    f"{ZERO}.stage3_prefetch_bucket_size": 5 * 10**7,
    f"{PARAM}.max_in_cpu": 10**9,
}


@dataclass(frozen=True)
class Synthetic:
    """A stack of matrices of one width."""

    width: int
    rows: tuple[int, ...]
    # Its parameters over the real model's, and the same for one tensor.
    scale: float = 1.0
    tensor_scale: float = 1.0
    # The positions of the layers that do not train.
    frozen: tuple[int, ...] = ()
    # With biases, the optimizer has them in a group of their own, as trainers do to spare them weight decay.
    biases: bool = False
    flags: JobFlags = field(default_factory=JobFlags)
    # It stands for no model in particular.
    is_arbitrary: bool = field(default=False, compare=False)

    @property
    def model(self) -> Model:
        shapes: Shapes = {}
        for index, rows in enumerate(self.rows):
            shapes[f"layers.{index}.weight"] = (rows, self.width)
            if self.biases:
                shapes[f"layers.{index}.bias"] = (rows,)
        frozen = frozenset(name for name in shapes if int(name.split(".")[1]) in self.frozen)
        model = Model("synthetic", shapes, frozen=frozen, flags=self.flags)
        groups = (tuple(name for name in model.trainable if name.endswith(kind)) for kind in ("weight", "bias"))
        return replace(model, groups=tuple(filter(None, groups)))


def _shaped_like(model: Model, parameters: int) -> Synthetic:
    """Drop layers first, and shrink tensors only as far as it takes to keep a few of them."""
    matrices = [(model.elements[name], name in model.frozen) for name, shape in model.shapes.items() if len(shape) > 1]
    matrices = matrices or [(model.parameters, False)]
    if sum(size for size, _ in matrices) > parameters:
        matrices = matrices[1:-1] or matrices  # The embeddings would be most of a cut-down model.
    # A frozen model's adapters are too thin to count as layers.
    layers = [size for size, is_frozen in matrices if is_frozen] or [size for size, _ in matrices]
    tensor_scale = min(1.0, parameters / sum(layers[:_MIN_LAYERS]))
    width = round_up(int(model.hidden_size * math.sqrt(tensor_scale)), 64)
    rows: list[int] = []
    for size, _ in matrices:
        if sum(rows) * width < parameters:
            rows.append(max(1, round(size * tensor_scale / width)))
    frozen = [index for index in range(len(rows)) if matrices[index][1]]
    if len(frozen) == len(rows):  # Whatever trains was dropped.
        frozen.pop()
    return Synthetic(width, tuple(rows), min(1.0, sum(rows) * width / model.parameters), tensor_scale, tuple(frozen))


def make_synthetic(
    model: Model | None, parameters: int, flags: JobFlags | None = None, max_width: int = _DEFAULT_WIDTH
) -> Synthetic:
    flags = flags or JobFlags()
    if model:
        synthetic = _shaped_like(model, parameters)
    else:
        width = min(max_width, round_up(int(math.sqrt(parameters / _MIN_LAYERS)), 64))
        synthetic = Synthetic(width, (width,) * max(2, round(parameters / width**2)))
    if flags.lora_rank and not (model and model.frozen):
        # After each layer, one that is as large as an adapter's two matrices.
        rows = tuple(count for layer in synthetic.rows for count in (layer, min(layer, 2 * flags.lora_rank)))
        synthetic = replace(synthetic, rows=rows, frozen=tuple(range(0, len(rows), 2)))
    return replace(synthetic, flags=flags)


def synthetic_for(jobs: Sequence[Job], parameters: int, flags: JobFlags, ranks: int) -> Synthetic:
    """Without a model: one whose tensors fit every config's buffers, and whose parameters are swapped."""
    buffers = [job.param_buffer_elements for job in jobs if job.swaps(PARAM)]
    widths = (max(1, math.isqrt(max(0, elements - 1) * ranks) // 64) * 64 for elements in buffers)
    return replace(make_synthetic(None, parameters, flags, min([_DEFAULT_WIDTH, *widths])), is_arbitrary=True)


def _for_any_model(job: Job, synthetic: Synthetic, zero: dict[str, Any]) -> None:
    """A model that needs offload_param on NVMe is far larger than max_in_cpu and the reuse distance."""
    scale = min(1.0, synthetic.model.parameters / _ASSUMED_PARAMETERS)
    zero[name_of(PARAM)]["max_in_cpu"] = int(job.count(f"{PARAM}.max_in_cpu", 10**9) * scale)
    zero.pop("max_reuse_distance", None)
    zero["stage3_max_reuse_distance"] = int(job.stage3("max_reuse_distance", 10**9) * scale)


def _without_unresolved(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_unresolved(item) for key, item in value.items() if not is_unresolved(item)}


def runnable_config(job: Job, synthetic: Synthetic, directories: Mapping[str, Path]) -> dict[str, Any]:
    """With "auto" resolved, sizes scaled, and swapping moved into these directories. Mistakes stay in."""
    config: dict[str, Any] = _without_unresolved({key: job.config[key] for key in _KEPT_KEYS if key in job.config})
    # DeepSpeed ignores other keys in these two, and the config is stored. Nothing resolves "auto" within `aio`.
    config |= kept_config(
        {key: block for key, block in {**config, "aio": job.get("aio")}.items() if key in ("aio", "data_types")}
    )
    config["train_micro_batch_size_per_gpu"] = 1
    config["gradient_accumulation_steps"] = min(_MAX_ACCUMULATION, max(1, job.count("gradient_accumulation_steps", 1)))
    config.setdefault("optimizer", {"type": "AdamW"}).setdefault("params", {}).setdefault("lr", 1e-4)
    if dtype := synthetic.flags.dtype:
        config |= {name: {**config.get(name, {}), "enabled": name == dtype} for name in ("bf16", "fp16")}
    elif job.element_bytes == 2 and not job.switch("fp16.enabled"):
        config["bf16"] = {**config.get("bf16", {}), "enabled": True}
    zero = config[ZERO]
    zero["stage"] = job.stage
    for block, folder in directories.items():
        zero[name_of(block)]["nvme_path"] = str(folder)
    if synthetic.flags.inference:
        del config["optimizer"]
        zero.pop(name_of(OPTIMIZER), None)
    if synthetic.is_arbitrary and job.swaps(PARAM):
        _for_any_model(job, synthetic, zero)
    if synthetic.scale < 1:
        for path, default in _COUNTS_OF_ELEMENTS.items():
            holder = value_at(config, parent_of(path))
            if isinstance(holder, dict):
                plain = holder.pop(name_of(path).removeprefix("stage3_"), None)
                holder[name_of(path)] = math.ceil(job.count(path, int(plain or default)) * synthetic.scale)
        if job.swaps(PARAM) and not job.switch(f"{OPTIMIZER}.fast_init"):
            scaled = job.param_buffer_elements * synthetic.tensor_scale
            zero[name_of(PARAM)]["buffer_size"] = int(scaled) + synthetic.width
    return config


@dataclass(frozen=True, kw_only=True)
class CheckpointTask:
    """What the script does in place of training until it is stopped. Both paths are in a folder that it may change."""

    checkpoint: str
    results: str
    # It trains for so many steps after the checkpoint. Unless it resumes, it first trains for as many, and saves.
    steps: int
    resumes: bool = False
    # Whether `restore_nvme_optimizer` follows DeepSpeed's own loading.
    restores: bool = False
    # The functions to export with at the end, each with whether it leaves out the frozen tensors.
    exports: dict[str, bool] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class SyntheticJob:
    """All that `child/script.py` needs. The model is transformers' for `architecture`, or else a stack of `shapes`."""

    config: dict[str, Any]
    flags: JobFlags
    ranks: int
    architecture: dict[str, Any] | None = None
    lora: dict[str, Any] | None = None
    shapes: Shapes = field(default_factory=dict)
    frozen: tuple[str, ...] = ()
    # Where the model is cut down: the layers that are run, and those that it has.
    layers: tuple[int, int] | None = None
    # A micro-batch has so many tokens. Between the layers of a stack, each token is `width` numbers.
    tokens: int = 32
    width: int = 256
    task: CheckpointTask | None = None


def for_this_device(config: dict[str, Any]) -> dict[str, Any]:
    """Few CPUs have fp16, so bf16 takes its place there. It moves the same bytes."""
    if visible_gpus() or not Job(config, None).switch("fp16.enabled"):
        return config
    return {**config, "fp16": {"enabled": False}, "bf16": {"enabled": True}}


def script_environment() -> dict[str, str]:
    """A shell in a cluster's pod may have the variables of a rank, which are not meant for this job."""
    env = child_environment({"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"})
    return {name: value for name, value in env.items() if name not in _OF_A_RANK}


def launch_line(job: SyntheticJob, stack: ExitStack) -> list[str]:
    """The command that runs the job in `script_environment`, for as long as `stack` is open."""
    clear_leftovers(Path(tempfile.gettempdir()))
    file = stack.enter_context(scratch_folder(Path(tempfile.gettempdir()))) / "job.json"
    stored.save(job, file)
    words = ["-m", "nvmebench.jobs.child.script", str(file)]
    if job.ranks > 1:
        loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        words = ["-m", "torch.distributed.run", f"--nproc-per-node={job.ranks}", *loopback, *words]
    return [sys.executable, *words]
