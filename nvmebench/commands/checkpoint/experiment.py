"""`checkpoint`: which way of saving is fastest on this drive?"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from packaging.version import Version

from nvmebench.arguments import StrPath, optional, parse_path
from nvmebench.commands.checkpoint.messages import CheckpointOptions, TimeMethod
from nvmebench.commands.checkpoint.methods import METHODS
from nvmebench.commands.checkpoint.plan import MIN_BYTES, CheckpointPlan, make_plan, model_shape
from nvmebench.commands.recommendation import read_recommendation
from nvmebench.drive.transfers.experiment import TransferExperiment
from nvmebench.drive.transfers.plan import TransferCosts
from nvmebench.drive.transfers.sampler import TransferSampler
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.host.gpu import visible_gpus
from nvmebench.host.ranks import ranks_on_host
from nvmebench.host.toolchain import installed_version
from nvmebench.observer import SILENT, Observer
from nvmebench.runs.best import Best
from nvmebench.runs.conclusion import Conclusion
from nvmebench.runs.execute import execute
from nvmebench.runs.experiment import Planner
from nvmebench.runs.folder import Run
from nvmebench.runs.options import RunOptions, run_options
from nvmebench.runs.plan import CommonFields
from nvmebench.runs.publish import RunResult
from nvmebench.runs.resuming import exact_size, refuse_change
from nvmebench.search.candidates import Candidate
from nvmebench.search.confirm import Pairing
from nvmebench.search.grid import ROUNDS, search_all
from nvmebench.search.samples import Request, Sample, SampleSize
from nvmebench.search.session import Session
from nvmebench.settings import DEFAULTS
from nvmebench.units import KIB, MIB, counted, format_size, parse_size
from nvmebench.workers.context import Needs, RunContext

if TYPE_CHECKING:
    from nvmebench.runs.report import Report

DEFAULT_BYTES = 256 * MIB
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


class _CheckpointSampler(TransferSampler):
    def command(self, request: Request) -> TimeMethod:
        return TimeMethod(key=request.key, op=request.op)

    def setup_bytes(self, request: Request) -> int:
        """A load that does not follow its own save needs one first."""
        follows = self.last_request and self.last_request.key == request.key
        return 0 if request.op == "write" or follows else self._costs.setup_bytes(request.size_bytes)


class Checkpoint(TransferExperiment[CheckpointPlan]):
    kind = "checkpoint"
    plan_type = CheckpointPlan

    def candidates(self, samples: Sequence[Sample]) -> list[Candidate]:
        """Without factors, so that each method is judged on its own samples."""
        methods = (METHODS[key] for key in self.plan.settings)
        return [Candidate(method.key, resources=method.threads, eligible=bool(method.job)) for method in methods]

    def cost_model(self) -> TransferCosts:
        return _CheckpointCosts(self.plan.workload, self.plan.ranks)

    def describe(self, context: RunContext) -> str:
        plan = self.plan
        saves = 1 + ROUNDS * len(plan.settings) + 2 * _MAX_PAIRS
        written = min(plan.checkpoint_bytes * saves, plan.limits.write_budget(plan.ranks))
        return (
            f"Timing {len(plan.settings)} ways to save {format_size(plan.checkpoint_bytes)} from "
            f"{counted(plan.ranks, 'rank')} ({context.ranks_note}) on the {plan.device.upper()}, "
            f"writing about {format_size(written)}."
        )

    def sampler(self, context: RunContext, observer: Observer) -> TransferSampler:
        plan, (layers, width) = self.plan, model_shape(self.plan.checkpoint_bytes)
        options = CheckpointOptions(
            layers=layers,
            width=width,
            methods=plan.settings,
            aio=plan.checkpoint_aio,
            ranks_per_host=ranks_on_host(context.places, context.places[0]),
        )
        service = "nvmebench.commands.checkpoint.child:CheckpointService"
        return _CheckpointSampler(context, self.cost_model(), service, options)

    def search(self, session: Session) -> None:
        pairing = Pairing(SampleSize(self.plan.limits.largest_bytes), max_pairs=_MAX_PAIRS)
        search_all(session, self.candidates(session.samples), self.plan.baseline, pairing)

    def report(self, conclusion: Conclusion[CheckpointPlan, Best]) -> "Report":
        from nvmebench.commands.checkpoint.report import report

        return report(conclusion)


class _CheckpointPlanner(Planner[CheckpointPlan, Best]):
    experiment_type = Checkpoint

    def __init__(self, options: RunOptions, size_bytes: object, best: object) -> None:
        super().__init__(options)
        self._size_bytes, self._best = optional("--size", size_bytes, parse_size), optional("--best", best, parse_path)
        if (installed_version("torch") or Version("0")) < Version("2.6"):
            raise NvmebenchError("FSDP2's fully_shard needs torch 2.6 or newer. Upgrade torch.")
        if self._size_bytes and self._size_bytes < MIN_BYTES:
            raise InputError(f"--size must be at least {format_size(MIN_BYTES)}; got {self._size_bytes} bytes.")
        if len(options.directories) > 1:
            raise InputError("A checkpoint goes to one directory. Give only one.")
        self._aio = read_recommendation(self._best).setting.on_libaio if self._best else None

    def needs(self, resumed: CheckpointPlan | None) -> Needs:
        return Needs(gpu=resumed.device == "cuda" if resumed else bool(visible_gpus()), deepspeed=False)

    def make_plan(self, context: RunContext, common: CommonFields, observer: Observer) -> CheckpointPlan:
        words = ["--best", str(self._best)] if self._best else []
        return make_plan(common, context.places, self._size_bytes or DEFAULT_BYTES, self._aio or DEFAULTS, words)

    def check_same(self, run: Run[CheckpointPlan]) -> None:
        refuse_change(run.folder, "size", run.plan.checkpoint_bytes, self._size_bytes, exact_size)
        refuse_change(run.folder, "aio setting", run.plan.checkpoint_aio, self._aio)


def time_checkpoints(
    directory: StrPath | None = None,
    *,
    ranks: int | None = None,
    size_bytes: int | None = None,
    best: StrPath | None = None,
    out: StrPath | None = None,
    resume: StrPath | None = None,
    time_budget: float | None = None,
    write_budget_bytes: int | None = None,
    allow_busy: bool = False,
    observer: Observer = SILENT,
) -> RunResult[CheckpointPlan, Best] | None:
    """Under torchrun, ranks other than 0 take part and return None."""
    options = run_options(
        directories=directory,
        ranks=ranks,
        out=out,
        resume=resume,
        time_budget=time_budget,
        write_budget=write_budget_bytes,
        allow_busy=allow_busy,
    )
    return execute(_CheckpointPlanner(options, size_bytes, best), observer)
