"""What the user runs, and what its config means for NVMe offload with DeepSpeed's defaults filled in."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

from packaging.version import Version

from nvmebench.aio_setting import Setting
from nvmebench.change import Changes
from nvmebench.config.editor import DictEditor
from nvmebench.config.keys import key_in, key_path, make_changes, value_at
from nvmebench.config.launchers.found import ANY_LAUNCH, Launch
from nvmebench.config.placeholders import Placeholder
from nvmebench.errors import InputError
from nvmebench.runtime.repairs import is_marked
from nvmebench.runtime.swapper import BUFFER_COUNT
from nvmebench.units import parse_switch, round_up
from nvmebench.zero.aio import THREADS, effective_setting, threads_key
from nvmebench.zero.keys import (
    HALVED_MASTERS,
    LEGACY_KEYS,
    OPTIMIZER,
    OPTIMIZER_COUNT,
    PARAM,
    PARAM_COUNT,
    PARAM_SIZE,
    PIPELINES,
    RATIO,
    REFLOW,
    STAGE,
    STEPS,
    SUB_GROUP,
    TUNED_BLOCKS,
    ZENFLOW,
    ZERO,
)
from nvmebench.zero.layout import DTYPE_BYTES, Layout
from nvmebench.zero.models.model import JobFlags, Model

DEFAULT_PARAM_BUFFERS = 5
# Before this, swap buffers were pinned through CUDA instead of locked with mlock.
_MLOCKS_SINCE = Version("0.19.4")
NO_HUGE_PAGES_FROM_CUDA = (
    f"before DeepSpeed {_MLOCKS_SINCE}, a GPU job's swap buffers come from CUDA and cannot get them"
)
_FORCES_ADAM = "zero_force_ds_cpu_optimizer"
_TRAINING_KEYS = (
    *("optimizer", "scheduler", "gradient_clipping", STEPS),
    *("activation_checkpointing", "zero_allow_untested_optimizer", _FORCES_ADAM),
    *(OPTIMIZER, LEGACY_KEYS[OPTIMIZER], SUB_GROUP),
)


def number(value: Any) -> int | None:
    """None for "auto", a placeholder, or anything else that only the launcher can resolve."""
    try:
        parsed = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return int(parsed) if math.isfinite(parsed) and not isinstance(value, bool) else None


def is_unresolved(value: Any) -> bool:
    return value == "auto" or isinstance(value, Placeholder)


def _differences(before: Any, after: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(after, dict):
        before = before if isinstance(before, dict) else {}
        for name in {**before, **after}:
            yield from _differences(before.get(name), after.get(name), key_in(key, name))
    # DeepSpeed's aio operator refuses 1.0 for 1, while pydantic converts the values under zero_optimization.
    elif before != after or (type(before) is not type(after) and not key.startswith(ZERO)):
        yield key, after


@dataclass(frozen=True)
class Job:
    """Keys are dotted, as in `job.get("aio.block_size")`."""

    config: Mapping[str, Any]
    # DeepSpeed's. An unknown one is taken to be the newest.
    version: Version | None
    # What its launcher's settings add. They count where the config leaves a value open.
    launcher: Launch = ANY_LAUNCH
    _: KW_ONLY
    # With what a profile saw of the job, if it comes from one.
    model: Model | None = field(default=None, repr=False)
    # A model is read for certain flags, so with a model these are always its own.
    flags: JobFlags = field(default_factory=JobFlags)
    # On the node that has the most, and on all other nodes together.
    ranks: int = 1
    other_ranks: int = 0
    # False if nothing shows the ranks, so that one is only assumed.
    knows_ranks: bool = True
    # Whether it is launched under `nvmebench run`. With None, it is if its config requires that.
    under_run: bool | None = None
    # That command's --ram.
    ram_limit_bytes: int | None = None
    # The processes that each rank's data loader forks.
    loader_workers: int = 0
    # In one rank's micro-batch, if the user has said so.
    tokens: int | None = None

    def __post_init__(self) -> None:
        if self.model:
            object.__setattr__(self, "flags", self.model.flags)

    @property
    def world_size(self) -> int:
        return self.ranks + self.other_ranks

    @property
    def nodes(self) -> int:
        return math.ceil(self.world_size / self.ranks)

    @property
    def trains(self) -> bool:
        return self.layout.trains if self.model else not self.flags.inference

    @cached_property
    def layout(self) -> Layout:
        """Where ZeRO puts each tensor. It needs the model."""
        assert self.model
        return Layout(self, self.model)

    @cached_property
    def profiled(self) -> "Job | None":
        """The job with the config and the ranks that a profile saw."""
        seen = self.model.observed if self.model else None
        if seen is None:
            return None
        others, under_run = seen.ranks * (seen.nodes - 1), seen.least_ram_bytes is not None
        return replace(self, config=seen.config, ranks=seen.ranks, other_ranks=others, under_run=under_run, tokens=None)

    def with_data(self, *, tokens: int | None, loader_workers: int) -> "Job":
        if loader_workers and self.profiled:
            raise InputError("A profile has measured the job's data loaders already. Leave out --loader-workers.")
        return replace(self, tokens=tokens, loader_workers=loader_workers)

    @property
    def known_tokens(self) -> int:
        """In one rank's micro-batch, by the user or a profile. 0 if neither tells."""
        return self.tokens or (self.model.tokens if self.model else 0)

    def changed(self, changes: Mapping[str, Any]) -> "Job":
        editor = DictEditor(self.config)
        make_changes(editor, changes)
        return replace(self, config=editor.data)

    def with_aio(self, setting: Setting) -> "Job":
        """Writes only the values that are not in force already."""
        now, names = self.aio.as_dict(), {THREADS: threads_key(self.version)}
        new = {name: value for name, value in setting.as_dict().items() if value != now[name]}
        return self.changed({f"aio.{names.get(name, name)}": value for name, value in new.items()})

    def changes_to(self, other: "Job") -> Changes:
        """Those that make this job's tuned blocks the same as the other's."""
        return dict(found for key in TUNED_BLOCKS for found in _differences(self.get(key), other.get(key), key))

    def get(self, key: str) -> Any:
        return value_at(self.config, key)

    def is_unknown(self, key: str) -> bool:
        """Whether a placeholder stands for this value or for a mapping that holds it, or may be its key."""
        value: Any = self.config
        for name in key_path(key):
            if isinstance(value, dict) and name not in value:
                return any(isinstance(other, Placeholder) for other in value)
            value = value[name] if isinstance(value, dict) else value
        return isinstance(value, Placeholder)

    def placeholders(self, key: str = "") -> list[str]:
        """The keys of those at or within `key`."""
        value = self.get(key)
        if isinstance(value, list) and any(isinstance(item, Placeholder) for item in value):
            return [key]
        if isinstance(value, dict):
            return [found for name in value for found in self.placeholders(key_in(key, name))]
        return [key] if isinstance(value, Placeholder) else []

    def count(self, key: str, default: int) -> int:
        value = number(self.get(key))
        return default if value is None else value

    def fraction(self, key: str, default: float) -> float:
        with suppress(TypeError, ValueError, OverflowError):
            return float(self.get(key))
        return default

    def switch(self, key: str, *, default: bool = False) -> bool:
        try:
            return parse_switch(self.get(key))
        except InputError:
            return default

    def is_before(self, release: tuple[int, ...]) -> bool:
        return self.version is not None and self.version.release < release

    def stage3_key(self, name: str) -> str:
        """These keys are accepted with and without their prefix."""
        plain, prefixed = f"{ZERO}.{name}", f"{ZERO}.stage3_{name}"
        return plain if self.get(plain) is not None and self.get(prefixed) is None else prefixed

    def stage3(self, name: str, default: int) -> int:
        return self.count(self.stage3_key(name), default)

    @property
    def aio(self) -> Setting:
        return effective_setting(self.config, self.version)

    @property
    def stage(self) -> int:
        """A stage that is filled in later, or is no number, may be 3, and so is taken to be."""
        given = self.get(STAGE)
        return 3 if self.is_unknown(STAGE) else self.count(STAGE, 0 if given is None else 3)

    def device(self, block: str) -> Any:
        """As the config names it, which may be anything."""
        return self.get(f"{block}.device") or "none"

    def asks_for_nvme(self, block: str) -> bool:
        return bool(self.device(block) == "nvme")

    def swaps(self, block: str) -> bool:
        """Only stage 3 swaps. Stages 1 and 2 silently offload to RAM instead."""
        return self.stage == 3 and self.asks_for_nvme(block)

    def may_swap(self, block: str) -> bool:
        """Also where the device is filled in later, or is a word that DeepSpeed does not know."""
        elsewhere = self.get(f"{block}.device") in (None, "none", "cpu") and not self.is_unknown(f"{block}.device")
        return self.stage == 3 and not elsewhere

    @property
    def requires_run(self) -> bool:
        """Whether the config has the key with which it starts only under `nvmebench run`."""
        return is_marked(dict(self.config))

    @property
    def gathering_keys(self) -> tuple[str, str]:
        """With either, rank 0 gathers the whole model to save it. The second is the older name."""
        return self.stage3_key("gather_16bit_weights_on_model_save"), f"{ZERO}.stage3_gather_fp16_weights_on_model_save"

    @property
    def uses_reflow(self) -> bool:
        return isinstance(self.get(REFLOW), dict)

    @property
    def suits_our_swapper(self) -> bool:
        """Whether `nvmebench run` would replace DeepSpeed's optimizer swapper. In doubt, it is taken not to."""
        named, autocast = self.get("optimizer.type"), str(self.get("torch_autocast.dtype")).lower()
        # DeepSpeed takes no other optimizer from a script than its own CPU Adam, unless this key allows it.
        is_adam = str(named).lower() in ("adam", "adamw") if named else self.switch(_FORCES_ADAM, default=True)
        others = (
            *map(self.switch, ("optimizer.params.torch_adam", f"{OPTIMIZER}.super_offload", *HALVED_MASTERS)),
            self.uses_reflow or isinstance(self.get(ZENFLOW), dict),
            self.fraction(RATIO, 1) != 1 or self.count(f"{ZERO}.mics_shard_size", -1) > 0,
            self.switch("torch_autocast.enabled") and "bf" not in autocast,
        )
        return is_adam and not any(others)

    @property
    def is_repaired(self) -> bool:
        """Whether it is launched under `nvmebench run`."""
        return self.requires_run if self.under_run is None else self.under_run

    @cached_property
    def uses_our_swapper(self) -> bool:
        return self.is_repaired and self.swaps(OPTIMIZER) and self.suits_our_swapper

    @property
    def unestimated_keys(self) -> list[str]:
        """Those of features that divide or store a job's tensors in ways of their own."""
        sizes = ("tensor_parallel.autotp_size", "expert_parallel.autoep_size", f"{ZERO}.mics_shard_size")
        switches = (f"{OPTIMIZER}.super_offload", f"{ZERO}.zero_quantized_nontrainable_weights")
        blocks = (key for key in (ZENFLOW, "pipeline") if isinstance(self.get(key), dict))
        return [*(key for key in sizes if self.count(key, 1) > 1), *filter(self.switch, switches), *blocks]

    def offloads(self, block: str) -> bool:
        """Stage 0 ignores both blocks, and stages 1 and 2 that of the parameters."""
        is_asked = self.device(block) in ("cpu", "nvme") or self.switch(LEGACY_KEYS[block])
        return is_asked and self.stage >= (3 if block == PARAM else 1)

    @property
    def offloaded_share(self) -> float:
        """Of the optimizer's sub-groups. The others stay on the device."""
        ratio = self.fraction(RATIO, 1)
        return self.offloads(OPTIMIZER) * (ratio if 0 <= ratio < 1 else 1)

    @property
    def swapping(self) -> list[str]:
        return [block for block in (PARAM, OPTIMIZER) if self.swaps(block)]

    def nvme_path(self, block: str) -> str | None:
        path = self.get(f"{block}.nvme_path")
        path = os.fspath(path) if isinstance(path, os.PathLike) else path
        return path if isinstance(path, str) and path.strip().lower() not in ("", "none", "auto") else None

    @property
    def stated_precision(self) -> str | None:
        """One of "fp16", "bf16" and "fp32"; "auto" if it is filled in later; or None if the config says nothing."""
        keys = {"fp16.enabled": "fp16", "bf16.enabled": "bf16", "bfloat16.enabled": "bf16"}
        if enabled := next((name for key, name in keys.items() if self.switch(key)), None):
            return enabled
        if any(self.get(key) == "auto" or self.is_unknown(key) for key in keys):
            return "auto"
        return None if all(self.get(key) is None for key in keys) else "fp32"

    @property
    def element_bytes(self) -> int:
        """The size of a parameter. --dtype, or else the launcher, counts where the config leaves the precision open."""
        if (stated := self.stated_precision) in DTYPE_BYTES:
            return DTYPE_BYTES[stated]
        given = DTYPE_BYTES[self.flags.dtype] if self.flags.dtype else self.launcher.element_bytes
        return given or (2 if stated == "auto" else 4)

    @property
    def shows_training(self) -> bool:
        """A config for inference has none of the keys that only training reads."""
        zero = self.get(ZERO)
        has_keys = any(self.get(key) is not None or self.is_unknown(key) for key in _TRAINING_KEYS)
        # Trainer and accelerate fill in "auto", and may bring an optimizer of their own.
        return has_keys or not isinstance(zero, dict) or "auto" in (*self.config.values(), *zero.values())

    @property
    def states(self) -> int:
        """fp32 tensors for each parameter: the master copy, and Adam's two moments or another optimizer's one."""
        return 2 if str(self.get("optimizer.type")).lower() in ("lion", "adagrad") else 3

    @property
    def pipelines(self) -> int:
        return sum(map(self.switch, PIPELINES))

    @property
    def param_buffers(self) -> int:
        return self.count(PARAM_COUNT, DEFAULT_PARAM_BUFFERS)

    @property
    def param_buffer_elements(self) -> int:
        return self.count(PARAM_SIZE, 10**8)

    @property
    def param_pool_bytes(self) -> int:
        """For one rank, in RAM or, with GDS, on the GPU. It is the one pool that does not depend on the model."""
        each = round_up(self.param_buffer_elements * self.element_bytes, self.alignment_bytes)
        return self.param_buffers * each * self.swaps(PARAM)

    @property
    def optimizer_buffers(self) -> int:
        return self.count(OPTIMIZER_COUNT, 4)

    @property
    def sub_group_elements(self) -> int:
        return self.count(SUB_GROUP, 10**9)

    @property
    def aio_slots(self) -> int:
        """For one rank. The optimizer always swaps through libaio."""
        handles = BUFFER_COUNT if self.uses_our_swapper else 1 + bool(self.pipelines)
        optimizer = handles * self.aio.on_libaio.aio_slots
        return 2 * self.aio.aio_slots * self.swaps(PARAM) + optimizer * self.swaps(OPTIMIZER)

    @property
    def alignment_bytes(self) -> int:
        """DeepSpeed pads swapped tensors to a multiple of this."""
        return 1024 * self.aio.intra_op_parallelism

    @property
    def mlocks(self) -> bool:
        return self.version is None or self.version >= _MLOCKS_SINCE
