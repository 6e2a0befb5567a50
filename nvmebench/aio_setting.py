"""One choice of DeepSpeed's `aio` values, and what DeepSpeed can do with it."""

import re
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import Any

from nvmebench.errors import InputError
from nvmebench.knobs import KNOBS
from nvmebench.units import MIB, counted, format_size

C_INT_LIMIT = 2**31
_KEY = re.compile("".join(f"(?:-({knob.key_pattern})){'' if knob.always_in_key else '?'}" for knob in KNOBS))


@dataclass(frozen=True, order=True)
class Setting:
    """The `aio` block, under DeepSpeed's key names and with its config defaults. Each field has a row in `KNOBS`."""

    block_size: int = MIB
    queue_depth: int = 8
    intra_op_parallelism: int = 1
    single_submit: bool = False
    overlap_events: bool = True
    use_gds: bool = False

    @property
    def key(self) -> str:
        """The name under which samples are stored, such as `1M-d8-p1-block-overlap`."""
        values = ((knob, getattr(self, knob.name)) for knob in KNOBS)
        return "-".join(
            knob.to_key(value) for knob, value in values if knob.always_in_key or value != getattr(Setting, knob.name)
        )

    @staticmethod
    @lru_cache(maxsize=4096)
    def from_key(key: str) -> "Setting":
        match = _KEY.fullmatch(f"-{key}")
        if not match:
            raise InputError(f"{key!r} does not name a setting.")
        parts = zip(KNOBS, match.groups(), strict=True)
        return Setting(**{knob.name: knob.from_key(part) for knob, part in parts if part})

    @property
    def on_libaio(self) -> "Setting":
        """The same values without GDS."""
        return replace(self, use_gds=False) if self.use_gds else self

    @property
    def handle_arguments(self) -> tuple[int, int, bool, bool, int]:
        """Positional, because a keyword was renamed between versions and the order never changed."""
        return self.block_size, self.queue_depth, self.single_submit, self.overlap_events, self.intra_op_parallelism

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        threads = counted(self.intra_op_parallelism, "thread")
        switches = {"single submit": self.single_submit, "no overlap": not self.overlap_events, "GDS": self.use_gds}
        sizes = f"{format_size(self.block_size)} × depth {self.queue_depth} × {threads}"
        return ", ".join([sizes, *(name for name, is_on in switches.items() if is_on)])

    @property
    def swap_threshold_bytes(self) -> int:
        """DeepSpeed keeps smaller tensors in RAM."""
        return max(MIB, self.block_size)

    @property
    def aio_slots(self) -> int:
        """What one handle takes from the machine-wide `fs.aio-max-nr`."""
        return (2 if self.use_gds else self.intra_op_parallelism + 1) * self.queue_depth

    def usable_depth(self, tensor_bytes: int) -> int:
        """Each thread takes one slice of a tensor, so depth beyond the blocks in a slice is unused."""
        return max(1, min(self.queue_depth, -(-tensor_bytes // (self.intra_op_parallelism * self.block_size))))

    def behaviour(self, tensor_bytes: int) -> tuple[object, ...]:
        """Equal for settings that issue the same requests for a tensor of this size."""
        if self.use_gds:
            return ("gds", self.block_size, self.queue_depth, self.intra_op_parallelism)
        slice_bytes = tensor_bytes // self.intra_op_parallelism
        depth = self.usable_depth(tensor_bytes)
        refills = 1 < depth < slice_bytes / self.block_size
        return (
            min(self.block_size, slice_bytes),
            depth,
            self.intra_op_parallelism,
            self.single_submit and depth > 1,
            self.overlap_events and refills,
        )

    def fault(self, sector_bytes: int = 512) -> str | None:
        """Why DeepSpeed cannot run this setting on a drive with such sectors, if it cannot."""
        if max(self.block_size, self.queue_depth, self.intra_op_parallelism) >= C_INT_LIMIT:
            return "a value does not fit DeepSpeed's 32-bit integers"
        if not self.overlap_events and self.block_size * self.queue_depth >= C_INT_LIMIT:
            return "without overlap_events, block size × queue depth of 2 GiB or more overflows in DeepSpeed"
        if self.block_size % sector_bytes:
            return f"the block size is not a multiple of the drive's {sector_bytes}-byte sectors"
        if self.use_gds and (self.block_size % (MIB // 16) or not MIB <= self.block_size <= 16 * MIB):
            return "cuFile takes block sizes from 1 MiB to 16 MiB, in steps of 64 KiB"
        return None


DEFAULTS = Setting()
