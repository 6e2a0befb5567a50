"""What a config means for NVMe offload, with DeepSpeed's defaults filled in."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from packaging.version import Version

from nvmebench.config.document import KeyPath, lookup
from nvmebench.config.editor import DictEditor
from nvmebench.config.launchers.found import ZERO as ZERO
from nvmebench.config.placeholders import Placeholder
from nvmebench.errors import InputError
from nvmebench.runtime.repairs import MARK, is_marked
from nvmebench.settings import Setting
from nvmebench.units import parse_switch
from nvmebench.zero.aio import effective_setting

PARAM: KeyPath = (ZERO, "offload_param")
OPTIMIZER: KeyPath = (ZERO, "offload_optimizer")
RUN_MARK: KeyPath = (*OPTIMIZER, MARK)
STAGE: KeyPath = (ZERO, "stage")
TOTAL, MICRO, STEPS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
DEFAULT_PARAM_BUFFERS = 5
# Before this, swap buffers were pinned through CUDA instead of locked with mlock.
_MLOCKS_SINCE = Version("0.19.4")
NO_HUGE_PAGES_FROM_CUDA = (
    f"before DeepSpeed {_MLOCKS_SINCE}, a GPU job's swap buffers come from CUDA and cannot get them"
)
_TRAINING_KEYS: tuple[KeyPath, ...] = (
    *(("optimizer",), ("scheduler",), ("gradient_clipping",), (STEPS,)),
    *(("activation_checkpointing",), ("zero_allow_untested_optimizer",), ("zero_force_ds_cpu_optimizer",)),
    *(OPTIMIZER, (ZERO, "cpu_offload"), (ZERO, "sub_group_size")),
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


@dataclass(frozen=True)
class Job:
    config: Mapping[str, Any]
    version: Version | None
    # The size of a parameter by the launcher's precision, which counts where the config leaves that open.
    launcher_element_bytes: int | None = None
    # The same for gradient_accumulation_steps.
    launcher_accumulation: int | None = None

    def with_values(self, values: Mapping[KeyPath, Any]) -> "Job":
        editor = DictEditor(self.config)
        editor.set_all(values)
        return replace(self, config=editor.data)

    def get(self, *path: str) -> Any:
        return lookup(self.config, path)

    def is_unknown(self, *path: str) -> bool:
        """Whether a placeholder stands for this value or for a mapping that holds it, or may be its key."""
        value: Any = self.config
        for key in path:
            if isinstance(value, dict) and key not in value:
                return any(isinstance(other, Placeholder) for other in value)
            value = value[key] if isinstance(value, dict) else value
        return isinstance(value, Placeholder)

    def placeholders(self, *path: str) -> list[KeyPath]:
        """Those at or within `path`."""
        value = self.get(*path)
        if isinstance(value, list) and any(isinstance(item, Placeholder) for item in value):
            return [path]
        if isinstance(value, dict):
            return [found for key in value for found in self.placeholders(*path, key)]
        return [path] if isinstance(value, Placeholder) else []

    def count(self, default: int, *path: str) -> int:
        value = number(self.get(*path))
        return default if value is None else value

    def switch(self, default: bool, *path: str) -> bool:
        try:
            return parse_switch(self.get(*path))
        except InputError:
            return default

    def is_before(self, release: tuple[int, ...]) -> bool:
        """An unknown version is taken to be the newest."""
        return self.version is not None and self.version.release < release

    def stage3_key(self, name: str) -> tuple[str, str]:
        """These keys are accepted with and without their prefix."""
        is_plain = self.get(ZERO, name) is not None and self.get(ZERO, f"stage3_{name}") is None
        return ZERO, name if is_plain else f"stage3_{name}"

    def stage3(self, name: str, default: int) -> int:
        return self.count(default, *self.stage3_key(name))

    @property
    def aio(self) -> Setting:
        return effective_setting(self.config, self.version)

    @property
    def stage(self) -> int:
        """A stage that is filled in later, or is no number, may be 3, and so is taken to be."""
        given = self.get(*STAGE)
        return 3 if self.is_unknown(*STAGE) else self.count(0 if given is None else 3, *STAGE)

    def asks_for_nvme(self, block: KeyPath) -> bool:
        return bool(self.get(*block, "device") == "nvme")

    def swaps(self, block: KeyPath) -> bool:
        """Only stage 3 swaps. Stages 1 and 2 silently offload to RAM instead."""
        return self.stage == 3 and self.asks_for_nvme(block)

    def may_swap(self, block: KeyPath) -> bool:
        """Also where the device is filled in later, or is a word that DeepSpeed does not know."""
        elsewhere = self.get(*block, "device") in (None, "none", "cpu") and not self.is_unknown(*block, "device")
        return self.stage == 3 and not elsewhere

    @property
    def requires_run(self) -> bool:
        """Whether the config has the key with which it starts only under `nvmebench run`."""
        return is_marked(dict(self.config))

    def offloads(self, block: KeyPath) -> bool:
        return self.get(*block, "device") in ("cpu", "nvme")

    @property
    def swapping(self) -> list[KeyPath]:
        return [block for block in (PARAM, OPTIMIZER) if self.swaps(block)]

    def nvme_path(self, block: KeyPath) -> str | None:
        path = self.get(*block, "nvme_path")
        path = os.fspath(path) if isinstance(path, os.PathLike) else path
        return path if isinstance(path, str) and path.strip().lower() not in ("", "none", "auto") else None

    @property
    def element_bytes(self) -> int:
        enabled = [(name, "enabled") for name in ("bf16", "fp16", "bfloat16")]
        if any(self.switch(False, *path) for path in enabled):
            return 2
        left_open = any(self.get(*path) == "auto" or self.is_unknown(*path) for path in enabled)
        if left_open or all(self.get(*path) is None for path in enabled):
            return self.launcher_element_bytes or (2 if left_open else 4)
        return 4

    @property
    def shows_training(self) -> bool:
        """A config for inference has none of the keys that only training reads."""
        zero = self.get(ZERO)
        has_keys = any(self.get(*path) is not None or self.is_unknown(*path) for path in _TRAINING_KEYS)
        # Trainer and accelerate fill in "auto", and may bring an optimizer of their own.
        return has_keys or not isinstance(zero, dict) or "auto" in (*self.config.values(), *zero.values())

    @property
    def states(self) -> int:
        """fp32 tensors for each parameter: the master copy, and Adam's two moments or another optimizer's one."""
        return 2 if str(self.get("optimizer", "type")).lower() in ("lion", "adagrad") else 3

    @property
    def pipelines(self) -> int:
        return self.switch(False, *OPTIMIZER, "pipeline_read") + self.switch(False, *OPTIMIZER, "pipeline_write")

    @property
    def param_buffers(self) -> int:
        return self.count(DEFAULT_PARAM_BUFFERS, *PARAM, "buffer_count")

    @property
    def param_buffer_elements(self) -> int:
        return self.count(10**8, *PARAM, "buffer_size")

    @property
    def optimizer_buffers(self) -> int:
        return self.count(4, *OPTIMIZER, "buffer_count")

    @property
    def sub_group_elements(self) -> int:
        return self.count(10**9, ZERO, "sub_group_size")

    @property
    def aio_slots(self) -> int:
        """For one rank. The optimizer always swaps through libaio."""
        optimizer = self.aio.on_libaio.aio_slots * (1 + bool(self.pipelines))
        return 2 * self.aio.aio_slots * self.swaps(PARAM) + optimizer * self.swaps(OPTIMIZER)

    @property
    def alignment_bytes(self) -> int:
        """DeepSpeed pads swapped tensors to a multiple of this."""
        return 1024 * self.aio.intra_op_parallelism

    @property
    def mlocks(self) -> bool:
        return self.version is None or self.version >= _MLOCKS_SINCE
