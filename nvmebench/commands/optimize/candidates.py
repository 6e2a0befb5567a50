"""The user's job with one change that `optimize` may try, and the estimates for it."""

import json
from dataclasses import asdict, dataclass, replace

from packaging.version import Version

from nvmebench.change import Change
from nvmebench.commands.optimize.plan import OptimizePlan, ProfiledJob
from nvmebench.commands.reasons import place_of, reasons_for_change
from nvmebench.host.limits import (
    HUGE_PAGES_VALUE,
    HUGE_PAGES_VARIABLE,
    MALLOC_KEEPS_ALL,
    MALLOC_KEEPS_SMALL,
    MALLOC_RETURNS_ALL,
    THREADS_VARIABLE,
)
from nvmebench.runtime.environment import BIND_RANKS, RAM
from nvmebench.runtime.swapper import USABLE_SHARE
from nvmebench.units import counted, format_size
from nvmebench.zero.estimate import Estimate, Machine
from nvmebench.zero.gate import Gate
from nvmebench.zero.job import Job
from nvmebench.zero.keys import MAX_IN_CPU, OPTIMIZER, PARAM, STAGE

_TUNABLE_NAMES = {
    HUGE_PAGES_VALUE: "huge pages",
    MALLOC_RETURNS_ALL: "glibc returns freed memory at once",
    MALLOC_KEEPS_SMALL: "glibc keeps small freed tensors",
    MALLOC_KEEPS_ALL: "glibc never returns freed memory",
}


def scaled_to(share: float, job: Job, change: Change) -> Change:
    """For a model that is cut down to this share, so that as much of it is swapped as of the whole."""
    job = job.changed(change.changes)
    if share == 1 or not job.swaps(PARAM):
        return change
    scaled = {MAX_IN_CPU: int(job.count(MAX_IN_CPU, 10**9) * share)}
    if kept := job.stage3("model_persistence_threshold", 0):
        scaled[job.stage3_key("model_persistence_threshold")] = int(kept * share)
    return replace(change, changes={**change.changes, **scaled})


def as_launched(change: Change, gate: Gate) -> Change:
    """With the mark that `apply` would add, so that the launch gets the repairs that the real job would have."""
    marks = gate.mark_changes(gate.before.changed(change.changes))
    return replace(change, changes={**change.changes, **{key: value for key, value in marks.items() if value}})


@dataclass(frozen=True, eq=False)
class Candidate:
    # As it would be applied.
    change: Change
    whole: Estimate
    # As it is launched. The estimate is another only for a model that is cut down.
    launch: Change
    launched: Estimate

    @property
    def job(self) -> Job:
        return self.whole.job

    @property
    def uses_nvme(self) -> bool:
        return self.job.swaps(PARAM) or (self.job.trains and self.job.swaps(OPTIMIZER))


def summary(candidate: Candidate) -> str:
    """The main traits, to tell candidates apart."""
    job, layout, env = candidate.job, candidate.job.layout, candidate.change.env
    traits = [
        (job.stage < 3 or STAGE in candidate.change.changes) and f"stage {job.stage}",
        layout.trains and f"optimizer {place_of(OPTIMIZER, candidate.whole)}",
        job.stage == 3 and f"parameters {place_of(PARAM, candidate.whole)}",
        job.uses_our_swapper and "nvmebench's swapper",
        job.uses_reflow and "Reflow",
        layout.trains and job.stage == 3 and f"sub-groups of {job.sub_group_elements / 1e6:g}M",
        layout.trains and f"buckets of {layout.bucket_elements / 1e6:.3g}M",
        job.swapping and f"{format_size(job.aio.block_size)} blocks",
        *(name for value, name in _TUNABLE_NAMES.items() if value in env.get(HUGE_PAGES_VARIABLE, "")),
        THREADS_VARIABLE in env and counted(int(env[THREADS_VARIABLE]), "thread"),
        BIND_RANKS in env and "ranks bound to cores",
        candidate.change.cpus and "on the drive's NUMA node",
    ]
    return ", ".join(str(trait) for trait in traits if trait)


class Candidates:
    """Works each change out once. `own` is the user's job, with the whole model."""

    def __init__(self, plan: OptimizePlan) -> None:
        assert plan.profiled
        self.plan = plan
        self.profiled: ProfiledJob = plan.profiled
        profiled, observed = self.profiled, self.profiled.observed
        self.machine = Machine(
            ram_bytes=max(plan.ram_bytes, plan.machine.ram_bytes),
            on_gpu=observed.on_gpu,
            gpu_bytes=plan.gpu_bytes,
            nvme_path=plan.machine.nvme_path,
        )
        model = profiled.model.as_model(observed)
        whole = replace(profiled.whole.as_model(observed), observed=None) if profiled.whole else model
        self.own = Job(profiled.config, Version(profiled.deepspeed), model=whole, ranks=plan.ranks)
        self.own = replace(self.own, under_run=profiled.is_repaired or None, ram_limit_bytes=profiled.ram_limit_bytes)
        self._launched_job, self._share = replace(self.own, model=model), model.parameters / whole.parameters
        # A model that stands in for the user's script does not show what that script freezes.
        watched = replace(model, observed=None) if plan.stand_in else model
        self.gate = Gate.of(replace(self.own, model=watched), stock=plan.options.stock)
        self._known: dict[str, Candidate] = {}
        self.baseline = self.of(profiled.repairs)

    def _estimate(self, job: Job, change: Change) -> Estimate:
        limit_bytes = int(change.env[RAM]) if RAM in change.env else job.ram_limit_bytes
        return Estimate(replace(job.changed(change.changes), ram_limit_bytes=limit_bytes), self.machine)

    def _cut_down(self, change: Change, whole: Estimate) -> Change:
        """With a limit of RAM that leaves it the same share of its states as the whole model has."""
        launch = scaled_to(self._share, self.own, change)
        if RAM not in launch.env:
            return launch
        cut = self._estimate(self._launched_job, launch)
        states_bytes = cut.swapped_states_bytes * whole.states_in_ram_bytes / max(1, whole.swapped_states_bytes)
        return replace(launch, env={**launch.env, RAM: str(int((cut.least_ram_bytes + states_bytes) / USABLE_SHARE))})

    def of(self, change: Change) -> Candidate:
        name = json.dumps(asdict(change), sort_keys=True)
        if name not in self._known:
            whole = self._estimate(self.own, change)
            launch = self._cut_down(change, whole) if self.profiled.whole else change
            launched = self._estimate(self._launched_job, launch) if self.profiled.whole else whole
            self._known[name] = Candidate(change, whole, as_launched(launch, self.gate), launched)
        return self._known[name]

    @property
    def cores_a_rank(self) -> int:
        return max(1, self.plan.machine.cores // self.plan.ranks)

    @property
    def may_use_our_swapper(self) -> bool:
        return self.own.trains and self.own.suits_our_swapper and not self.plan.options.stock

    def keeps_layout(self, job: Job) -> bool:
        """Whether the checkpoints of the user's job still load."""
        return not self.gate.obstacles(job)

    def spoils_checkpoints(self, candidate: Candidate) -> bool:
        """Whether it would train on NVMe under DeepSpeed alone."""
        is_repaired = self.gate.requires_run(candidate.job) or (
            self.profiled.is_repaired and not self.plan.options.stock
        )
        return candidate.job.trains and bool(candidate.job.swapping) and not is_repaired

    def reasons_for(self, candidate: Candidate) -> dict[str, str]:
        repairs, threads = self.profiled.repairs.changes, self.profiled.threads
        return reasons_for_change(
            candidate.change, self.baseline.job, candidate.whole, repairs=repairs, threads=threads
        )
