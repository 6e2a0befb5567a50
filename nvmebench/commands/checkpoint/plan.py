"""The plan of a checkpoint run: the model that has the wanted size, and the methods that can run here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from packaging.version import Version

from nvmebench.commands.checkpoint.methods import BASELINE, CEILING, FAST_WRITER, METHODS, Method, writer_saves
from nvmebench.drive.transfers.plan import Limits, TransferPlan
from nvmebench.errors import InputError
from nvmebench.findings import Finding, errors_in
from nvmebench.host.limits import memlock_fix
from nvmebench.host.ranks import RankInfo, ranks_on_host
from nvmebench.host.toolchain import installed_version
from nvmebench.runs.plan import CommonFields, require
from nvmebench.search.confirm import MIN_TRIALS
from nvmebench.settings import Setting
from nvmebench.units import MIB, format_size, short_size
from nvmebench.workload import Traffic, Workload

MIN_BYTES = MIB
# An fp32 weight and AdamW's two moments.
_BYTES_PER_PARAMETER = 12
_MIN_LAYERS, _MAX_WIDTH = 4, 4096
# Each rank holds a whole DDP model, its gradients, a copy to compare with, and what it has just loaded.
_RAM_COPIES = 5
_DISK_MARGIN = 1.1
# A job saves far more often than it loads.
_WORKLOAD = Workload("checkpoint", (Traffic("checkpoint", read_bytes=1, write_bytes=10),), align_bytes=1)


@dataclass(frozen=True, kw_only=True)
class CheckpointPlan(TransferPlan):
    checkpoint_bytes: int
    checkpoint_aio: Setting
    # Release 0.1.0 gave these to every plan, so programs may read them.
    engine: Literal["aio"] = "aio"
    huge_pages: bool = False
    sustain: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.checkpoint_bytes >= MIN_BYTES, "it has an impossible size")
        require(self.baseline in self.settings and set(self.settings) <= set(METHODS), "it has unknown methods")


def model_shape(size_bytes: int) -> tuple[int, int]:
    """(layers, width)"""
    layers = max(_MIN_LAYERS, math.ceil(size_bytes / _BYTES_PER_PARAMETER / _MAX_WIDTH**2))
    return layers, round(math.sqrt(size_bytes / _BYTES_PER_PARAMETER / layers))


def _obstacles(places: Sequence[RankInfo], rank_bytes: int) -> dict[Method, str]:
    """Why DeepNVMe's two methods cannot run here."""
    problems = errors_in(finding for place in places for finding in place.findings)
    limit = min((place.memlock_bytes for place in places if place.memlock_bytes is not None), default=math.inf)
    obstacle = str(problems[0]) if problems else None
    if not obstacle and limit < rank_bytes + MIB:
        obstacle = f"The memlock limit is {format_size(limit)}. {memlock_fix(rank_bytes + MIB)}"
    fast, version = obstacle, installed_version("deepspeed")
    if not writer_saves(version) and not all(place.gpu for place in places):
        fast = "Before DeepSpeed 0.20.4 it needs UtilsBuilder, which the CPU accelerator lacks."
    elif (version or Version("0")) < Version("0.17.1"):
        fast = "It came with DeepSpeed 0.17.1."
    return {method: why for method, why in ((CEILING, obstacle), (FAST_WRITER, fast)) if why}


def _require_room(places: Sequence[RankInfo], size_bytes: int) -> None:
    for place in places:
        needed = _RAM_COPIES * size_bytes * ranks_on_host(places, place)
        if needed > place.available_ram_bytes or size_bytes * _DISK_MARGIN > place.drive.free_bytes:
            raise InputError(
                f"A checkpoint of {format_size(size_bytes)} needs that much disk and {format_size(needed)} of RAM; "
                f"{place.host} has {format_size(place.drive.free_bytes)} and {format_size(place.available_ram_bytes)}. "
                "Lower --size."
            )


def make_plan(
    common: CommonFields, places: Sequence[RankInfo], size_bytes: int, aio: Setting, further_words: Sequence[str]
) -> CheckpointPlan:
    _require_room(places, size_bytes)
    ranks, (layers, width) = len(places), model_shape(size_bytes)
    rank_bytes = layers * width**2 * _BYTES_PER_PARAMETER // ranks
    limits = Limits(rank_bytes, io_bytes=rank_bytes, write_budget_bytes=common["write_budget_bytes"])
    if limits.write_budget(ranks) < MIN_TRIALS * size_bytes:
        least = format_size(MIN_TRIALS * size_bytes)
        raise InputError(f"The write budget is too small for a verdict. Give --write-budget {least}, or lower --size.")
    skipped = _obstacles(places, rank_bytes)
    return CheckpointPlan(
        **common,
        command=("checkpoint", places[0].path, "--ranks", str(ranks), "--size", short_size(size_bytes), *further_words),
        workload=_WORKLOAD,
        baseline=BASELINE.key,
        settings=tuple(key for key, method in METHODS.items() if method not in skipped),
        limits=limits,
        strategy="grid",
        device="cuda" if places[0].gpu else "cpu",
        findings=tuple(
            Finding("note", "skipped", f"Skipped {method.name}.", why, code="writer-skipped")
            for method, why in skipped.items()
        ),
        checkpoint_bytes=size_bytes,
        checkpoint_aio=aio,
    )
