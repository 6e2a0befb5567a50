"""What follows from the source for the job with one tuning: its layout, traffic and memory."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property

from packaging.version import Version

from nvmebench.change import Change
from nvmebench.commands.optimize.plan import OptimizePlan, Seen
from nvmebench.zero.changes import changed, dotted_values
from nvmebench.zero.gate import Gate
from nvmebench.zero.job import OPTIMIZER, PARAM, Job
from nvmebench.zero.layout import Layout
from nvmebench.zero.memory import Memory, gpu_bytes
from nvmebench.zero.remedies import MAX_IN_CPU
from nvmebench.zero.traffic import step_traffic


def scaled_to(share: float, job: Job, tuning: Change) -> Change:
    """For a model that is cut down to this share, so that as much of it is swapped as of the whole."""
    job = changed(job, tuning.changes)
    if share == 1 or not job.swaps(PARAM):
        return tuning
    scaled = {MAX_IN_CPU: int(job.count(10**9, *MAX_IN_CPU) * share)}
    if kept := job.stage3("model_persistence_threshold", 0):
        scaled[job.stage3_key("model_persistence_threshold")] = int(kept * share)
    return replace(tuning, changes={**tuning.changes, **dotted_values(scaled)})


def as_launched(tuning: Change, gate: Gate) -> Change:
    """With the mark that `apply` would add, so that the launch gets the repairs that the real job would have."""
    marks = gate.mark_changes(changed(gate.before, tuning.changes))
    return replace(tuning, changes={**tuning.changes, **{key: value for key, value in marks.items() if value}})


@dataclass(frozen=True, eq=False)
class Tuned:
    """Bytes are for the node."""

    tuning: Change
    # As it would be applied, and as it is launched. These differ only for a model that is cut down.
    whole: Layout
    launched: Layout
    launch: Change
    on_gpu: bool

    @property
    def job(self) -> Job:
        return self.whole.job

    @cached_property
    def traffic(self) -> tuple[int, int]:
        """Read and written in a step."""
        parts, ranks = step_traffic(self.launched), self.launched.ranks
        read = sum(part.read_bytes + part.write_bytes * part.overlapped for part in parts)
        return ranks * read, ranks * sum(part.write_bytes for part in parts)

    @property
    def uses_nvme(self) -> bool:
        return self.job.swaps(PARAM) or (self.whole.trains and self.job.swaps(OPTIMIZER))

    def _ram_parts(self, layout: Layout) -> dict[str, int]:
        return {part: layout.ranks * size for part, size in Memory(layout, self.on_gpu).parts.items()}

    @cached_property
    def ram_parts(self) -> dict[str, int]:
        return self._ram_parts(self.launched)

    @cached_property
    def whole_ram_parts(self) -> dict[str, int]:
        return self.ram_parts if self.whole is self.launched else self._ram_parts(self.whole)

    @cached_property
    def gpu_bytes(self) -> int:
        """For one GPU, without activations."""
        return gpu_bytes(self.whole) if self.on_gpu else 0


class Tunings:
    """Works each tuning out once."""

    def __init__(self, plan: OptimizePlan) -> None:
        assert plan.seen
        self.plan = plan
        self.seen: Seen = plan.seen
        self.own = Job(self.seen.config, Version(self.seen.deepspeed))
        self._model = self.seen.model.as_model(self.seen.observed)
        self._whole = replace(self.seen.whole.as_model(self.seen.observed), observed=None) if self.seen.whole else None
        # A model that stands in for the user's script does not show what that script freezes.
        watched = replace(self._model, observed=None) if plan.stand_in else self._model
        self.gate = Gate.of(Layout(self.own, watched, plan.ranks), stock=plan.stock)
        self._known: dict[str, Tuned] = {}
        self.baseline = self.of(self.seen.repairs)

    def of(self, tuning: Change) -> Tuned:
        name = json.dumps(asdict(tuning), sort_keys=True)
        if name not in self._known:
            whole = Layout(changed(self.own, tuning.changes), self._whole or self._model, self.plan.ranks)
            launch = scaled_to(self._model.parameters / whole.model.parameters, self.own, tuning)
            launched = Layout(changed(self.own, launch.changes), self._model, whole.ranks) if self._whole else whole
            self._known[name] = Tuned(
                tuning, whole, launched, as_launched(launch, self.gate), self.seen.observed.on_gpu
            )
        return self._known[name]

    def keeps_layout(self, layout: Layout) -> bool:
        return not self.gate.obstacles(layout.job)

    def spoils_checkpoints(self, tuned: Tuned) -> bool:
        """Whether it would train on NVMe under DeepSpeed alone."""
        is_repaired = self.gate.requires_run(tuned.job) or (self.seen.is_repaired and not self.plan.stock)
        return tuned.whole.trains and bool(tuned.job.swapping) and not is_repaired
