"""The steps of `checkpoint`: plan a model of the wanted size, and time each way to save it that can run here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from nvmebench.aio_setting import DEFAULTS, Setting
from nvmebench.commands.checkpoint.methods import (
    BASELINE,
    CEILING,
    FAST_WRITER,
    METHODS,
    Method,
    ServiceOptions,
    TimeMethod,
    writer_saves,
)
from nvmebench.commands.options import MIN_CHECKPOINT_BYTES, CheckpointOptions
from nvmebench.commands.recommendation import read_recommendation
from nvmebench.drive.best import Best
from nvmebench.drive.conclusion import conclude_transfers
from nvmebench.drive.plan import Limits, TransferCosts, TransferPlan
from nvmebench.drive.sampler import TransferSampler, claim_drives
from nvmebench.drive.workers.context import Needs, RunContext
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.findings import Finding, errors_in
from nvmebench.flags import with_keywords
from nvmebench.host.gpu import visible_gpus
from nvmebench.host.limits import memlock_fix
from nvmebench.host.ranks import RankInfo, ranks_on_host
from nvmebench.host.toolchain import installed_version
from nvmebench.observer import Observer
from nvmebench.runs.active import RunResult, start_run
from nvmebench.runs.plan import CommonFields, require
from nvmebench.runs.resuming import refuse_change
from nvmebench.runs.run import Kind
from nvmebench.search.candidates import Candidate
from nvmebench.search.confirm import MIN_TRIALS, Pairing
from nvmebench.search.grid import ROUNDS, search_all
from nvmebench.search.samples import Request, SampleSize
from nvmebench.units import KIB, MIB, counted, format_size
from nvmebench.workload import Traffic, Workload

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
    options: CheckpointOptions
    checkpoint_bytes: int
    checkpoint_aio: Setting

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.checkpoint_bytes >= MIN_CHECKPOINT_BYTES, "it has an impossible size")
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


def make_plan(common: CommonFields, places: Sequence[RankInfo], size_bytes: int, aio: Setting) -> CheckpointPlan:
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


_MAX_PAIRS = 10
# What a format adds to the tensors, at most.
_METADATA_SHARE, _METADATA_BYTES_PER_RANK = 0.002, 128 * KIB


class _CheckpointCosts(TransferCosts):
    def save_bytes(self, size_bytes: int) -> int:
        return int(size_bytes * (1 + _METADATA_SHARE) + _METADATA_BYTES_PER_RANK) * self.ranks

    def written_bytes(self, request: Request) -> int:
        return self.save_bytes(request.size_bytes) if request.op == "write" else 0

    def setup_bytes(self, size_bytes: int) -> int:
        return self.save_bytes(size_bytes)

    def setup_bytes_after(self, last: Request | None, request: Request) -> int:
        """A load that does not follow its own save needs one first."""
        return (
            0 if request.op == "write" or (last and last.key == request.key) else self.setup_bytes(request.size_bytes)
        )


def _candidates(plan: CheckpointPlan) -> list[Candidate]:
    """Without factors, so that each method is judged on its own samples."""
    methods = (METHODS[key] for key in plan.settings)
    return [Candidate(method.key, resources=method.threads, eligible=bool(method.job)) for method in methods]


CHECKPOINT = Kind[CheckpointPlan, Best](
    name="checkpoint",
    plan_type=CheckpointPlan,
    could_have_taken=CheckpointPlan.could_have_taken,
    conclude=lambda run: conclude_transfers(run, _candidates(run.plan), run.samples),
    report="nvmebench.commands.checkpoint.report:report",
    default_budget=CheckpointPlan.default_budget,
)


def _describe(plan: CheckpointPlan, context: RunContext) -> str:
    saves = 1 + ROUNDS * len(plan.settings) + 2 * _MAX_PAIRS
    written = min(plan.checkpoint_bytes * saves, plan.limits.write_budget(plan.ranks))
    return (
        f"Timing {len(plan.settings)} ways to save {format_size(plan.checkpoint_bytes)} from "
        f"{counted(plan.ranks, 'rank')} ({context.ranks_note}) on the {plan.device.upper()}, "
        f"writing about {format_size(written)}."
    )


def _sampler(plan: CheckpointPlan, context: RunContext) -> TransferSampler:
    layers, width = model_shape(plan.checkpoint_bytes)
    options = ServiceOptions(
        layers=layers,
        width=width,
        methods=plan.settings,
        aio=plan.checkpoint_aio,
        ranks_per_host=ranks_on_host(context.places, context.places[0]),
    )
    return TransferSampler(
        context,
        _CheckpointCosts(plan.workload, plan.ranks),
        "nvmebench.commands.checkpoint.child:CheckpointService",
        options,
        lambda request: TimeMethod(key=request.key, op=request.op),
    )


def checkpoint(options: CheckpointOptions, observer: Observer) -> RunResult[CheckpointPlan, Best] | None:
    """Time the ways to save and load a checkpoint. Under torchrun, ranks other than 0 take part and return None."""
    if (installed_version("torch") or Version("0")) < Version("2.6"):
        raise NvmebenchError("FSDP2's fully_shard needs torch 2.6 or newer. Upgrade torch.")
    aio = read_recommendation(options.best).setting.on_libaio if options.best else None
    with start_run(CHECKPOINT, options, observer) as run:
        if run.resumed:
            refuse_change(run.resumed.folder, "aio setting", run.resumed.plan.checkpoint_aio, aio)
        needs = Needs(gpu=run.resumed.plan.device == "cuda" if run.resumed else bool(visible_gpus()), deepspeed=False)
        directories = [options.directory] if options.directory else []
        context = claim_drives(run, directories, options.ranks, needs, allow_busy=options.allow_busy)
        if context is None:
            return None
        places = context.places
        common = run.plan_fields(options.with_values(directory=Path(places[0].path), ranks=len(places)))
        plan = run.resumed.plan if run.resumed else make_plan(common, places, options.size_bytes, aio or DEFAULTS)
        observer.say(_describe(plan, context))
        run.begin(plan)
        pairing = Pairing(SampleSize(plan.limits.largest_bytes), max_pairs=_MAX_PAIRS)
        search_all(_sampler(plan, context).session_in(run), _candidates(plan), plan.baseline, pairing)
        return run.publish()


time_checkpoints = with_keywords("time_checkpoints", checkpoint, CheckpointOptions, "directory")
