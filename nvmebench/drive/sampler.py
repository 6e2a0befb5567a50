"""Timing one setting on every rank."""

from collections.abc import Sequence

from nvmebench.drive import huge_pages
from nvmebench.drive.gds_mode import DIRECT
from nvmebench.drive.messages import AioOptions, Measure
from nvmebench.drive.plan import AioPlan
from nvmebench.drive.planning import slots_per_rank
from nvmebench.drive.transfers.plan import TransferCosts
from nvmebench.drive.transfers.sampler import TransferSampler
from nvmebench.search.samples import Request
from nvmebench.settings import Setting
from nvmebench.workers.context import RunContext


class AioSampler(TransferSampler):
    service = "nvmebench.drive.child.service:AioService"

    def __init__(
        self, context: RunContext, costs: TransferCosts, plan: AioPlan, *, ordinary_pages: bool = False
    ) -> None:
        options = AioOptions(
            workload=costs.workload,
            # Half of the free slots: a training job on this machine draws on the same ones.
            pool_slots=slots_per_rank(context.places) // 2,
            gds=plan.engine == "gds",
            job_paths=plan.job_paths,
            ordinary_pages=ordinary_pages,
        )
        super().__init__(context, costs, self.service, options)

    def command(self, request: Request) -> Measure:
        return Measure(
            setting=Setting.from_key(request.key),
            op=request.op,
            size_bytes=request.size_bytes,
            repeats=request.repeats,
            process=request.process,
            huge_pages=request.huge_pages,
            new_buffer=request.stage == huge_pages.STAGE,
            stream=request.stream,
        )

    def notes(self, of_ranks: Sequence[dict[str, str]]) -> dict[str, str]:
        """One rank in a fallback mode makes the whole sample a fallback."""
        return min(of_ranks, key=lambda notes: (notes.get("gds_mode") == DIRECT, int(notes.get("huge_bytes", 0))))
