"""Training one side through a checkpoint, then resuming from that in new processes. All of it is one sample."""

import math
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from nvmebench.commands.verify.launching import Launcher, known_causes, quoted
from nvmebench.commands.verify.messages import Export, ReadWeights, Resume, Save, Saved, Step, Stepped, Weights
from nvmebench.commands.verify.plan import NEW
from nvmebench.commands.verify.proof.plan import (
    CONTROL,
    EXPORT,
    GATHERED_EXPORT,
    RESTORE,
    RESUME,
    SWAP_EXPORT,
    ProofPlan,
)
from nvmebench.errors import NvmebenchError
from nvmebench.observer import Observer
from nvmebench.search.costs import CostModel
from nvmebench.search.samples import Request, Sample
from nvmebench.search.session import Sampler
from nvmebench.units import format_size
from nvmebench.workers.context import RunContext
from nvmebench.workers.messages import Nothing
from nvmebench.workers.pool import WorkerFailed, WorkerPool
from nvmebench.zero.keys import OPTIMIZER, PARAM

_SERVICE = "checkpoints:ProofService"
# fp32 weights and two moments, twice with pipelining, which also saves its buffers; and the gathered export.
_CHECKPOINT_BYTES_A_PARAMETER = 32
# Loading copies the swap files and writes them through once more, and so does restoring: as much as four steps.
_LOADING_STEPS = 4
Digests = dict[str, str]


class ProofCosts(CostModel):
    def __init__(self, plan: ProofPlan) -> None:
        self._plan = plan
        self.checkpoint_bytes = _CHECKPOINT_BYTES_A_PARAMETER * plan.synthetic.model.parameters

    def written_bytes(self, request: Request) -> int:
        plan = self._plan
        side = plan.sides.get(request.key, plan.sides[NEW])
        resumes = 2 * plan.launch_bytes(side, _LOADING_STEPS + plan.steps)
        return plan.launch_bytes(side, 2 * plan.steps) + self.checkpoint_bytes + resumes


@dataclass
class _Record:
    """What becomes the sample. Under a way's name, `series` has its wrong tensors and `notes` its error."""

    series: dict[str, tuple[float, ...]] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)

    def compare(self, way: str, found: Weights, true: Digests) -> None:
        self.series[way] = (sum(found.digests.get(name) != digest for name, digest in true.items()),)
        if found.error:
            self.notes[way] = found.error

    def is_wrong(self, way: str) -> bool:
        return any(self.series[way])


def _or_error(attempt: Callable[[], Weights]) -> Weights:
    """A crash is a result, unless the machine caused it or nothing tells what did."""
    try:
        return attempt()
    except WorkerFailed as failure:
        if known_causes(failure) or not (failure.trace or failure.ended_by):
            raise
        return Weights(digests={}, error=quoted(failure))


class ProofSampler(Sampler):
    def __init__(self, plan: ProofPlan, context: RunContext, observer: Observer, timeout_seconds: float | None) -> None:
        self._plan, self._costs, self._launcher = (
            plan,
            ProofCosts(plan),
            Launcher(plan, context, observer, timeout_seconds),
        )
        self._folder = str(self._launcher.home / "checkpoint")
        needed = self._costs.checkpoint_bytes + plan.launch_bytes(plan.sides[NEW], 0)
        place = context.places[0]
        if needed > place.drive.free_bytes:
            raise NvmebenchError(
                f"The small job and its checkpoint take up to {format_size(needed)}, and {place.path} has "
                f"{format_size(place.drive.free_bytes)} free. Free some space."
            )

    def has_compiled(self) -> bool:
        return self._launcher.has_compiled

    def _weights(self, pool: WorkerPool) -> Weights:
        return self._launcher.ask(pool, ReadWeights(), Weights)[0]

    def _train(self, pool: WorkerPool, first: int) -> tuple[float, ...]:
        return tuple(self._launcher.ask(pool, Step(batch=first + n), Stepped)[0].loss for n in range(self._plan.steps))

    def _require_telling(self, key: str, record: _Record, untrained: Digests, saved: Digests, final: Digests) -> None:
        """A job that does not learn, or does not swap, would pass whatever DeepSpeed does."""
        side, model = self._plan.sides[key], self._plan.synthetic.model
        matrices = [name for name in model.trainable if len(model.shapes[name]) > 1]
        is_still = any(saved[name] in (untrained[name], final[name]) for name in matrices)
        if is_still or not all(map(math.isfinite, record.series["losses"])):
            raise NvmebenchError(
                f"The small job does not learn with {side.name}, so a checkpoint of it would prove nothing. "
                "Check the optimizer, the gradient clipping and the loss scale."
            )
        if side.job.swaps(OPTIMIZER) and record.series["sub_groups"][1] < len(matrices):
            raise NvmebenchError(
                f"DeepSpeed swapped only {record.series['sub_groups'][1]} of the small job's {len(matrices)} large "
                "sub-groups, so it would not stand for a real job. Raise --size."
            )

    def _unbroken(self, key: str, record: _Record) -> tuple[Digests, Digests, Digests]:
        """The weights at the start, at the checkpoint and at the end."""
        with self._launcher.launch(key, _SERVICE) as pool:
            untrained = self._weights(pool).digests
            self._train(pool, 0)
            reply = self._launcher.ask(pool, Save(folder=self._folder), Saved)[0]
            saved = self._weights(pool).digests
            record.series["sub_groups"] = (reply.sub_groups, reply.swapped_sub_groups)
            record.series["losses"] = self._train(pool, self._plan.steps)
            final = self._weights(pool).digests
            self._require_telling(key, record, untrained, saved, final)

            def export(way: str, true: Digests) -> None:
                command = Export(folder=self._folder, way=way, trained_only=len(true) < len(saved))
                record.compare(way, _or_error(lambda: self._launcher.ask(pool, command, Weights)[0]), true)

            export(EXPORT, saved)
            job, model = self._plan.sides[key].job, self._plan.synthetic.model
            if key == NEW and job.swaps(OPTIMIZER) and pool.running:
                # Frozen tensors on NVMe are in no checkpoint.
                export(SWAP_EXPORT, {name: saved[name] for name in model.trainable} if job.swaps(PARAM) else saved)
            if key != CONTROL and pool.running:
                export(GATHERED_EXPORT, final)
        return untrained, saved, final

    def _resumed(self, key: str, way: str, record: _Record, untrained: Digests, saved: Digests) -> Weights:
        with self._launcher.launch(key, _SERVICE) as pool:

            def resume() -> Weights:
                self._launcher.ask(pool, Resume(folder=self._folder, restores=way == RESTORE), Nothing)
                loaded = self._weights(pool).digests
                record.series[f"{way} reverted"] = (sum(loaded[n] == untrained[n] != saved[n] for n in saved),)
                record.series[f"{way} losses"] = self._train(pool, self._plan.steps)
                return self._weights(pool)

            return _or_error(resume)

    def sample(self, request: Request, expected_seconds: float, left_seconds: float) -> Sample:
        key, record, began = request.key, _Record(), time.monotonic()
        self._launcher.begin_sample(began + left_seconds)
        untrained, saved, final = self._unbroken(key, record)
        record.compare(RESUME, self._resumed(key, RESUME, record, untrained, saved), final)
        if key == NEW and record.is_wrong(RESUME) and self._plan.sides[key].job.swaps(OPTIMIZER):
            record.compare(RESTORE, self._resumed(key, RESTORE, record, untrained, saved), final)
        shutil.rmtree(self._folder, ignore_errors=True)
        seconds = time.monotonic() - began - self._launcher.compile_seconds
        return Sample(
            request,
            seconds=seconds,
            steps=1,
            spent_seconds=seconds,
            written_bytes=self._costs.written_bytes(request),
            series=record.series,
            notes=record.notes,
        )
