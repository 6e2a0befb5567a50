"""The one rule for every config that nvmebench writes: does it need `nvmebench run`, and does a checkpoint resume?"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from nvmebench.change import Changes
from nvmebench.config.keys import name_of
from nvmebench.units import format_size
from nvmebench.zero.aio import THREADS
from nvmebench.zero.job import Job
from nvmebench.zero.keys import BLOCK_SIZE, MAX_IN_CPU, OPTIMIZER, PARAM, RUN_MARK, SUB_GROUP
from nvmebench.zero.models.model import Model


def _may_differ(before: Job, after: Job, key: str) -> bool:
    """A value that overwrites a placeholder may be another than the one that was filled in."""
    return before.is_unknown(key) and not after.is_unknown(key)


def may_have_frozen(model: Model | None) -> bool:
    """A script can freeze layers or add adapters, so only a job that was watched is known to have none."""
    return not model or not model.observed or bool(model.frozen)


@dataclass(frozen=True)
class Gate:
    """Judges changes to `before`, the job that may have saved checkpoints. What is not known is taken to be so."""

    before: Job
    # None if nothing shows whether it does. Its checkpoints are then guarded, but it is not made to depend on `run`.
    trains: bool | None = True
    has_frozen: bool = True
    # No existing checkpoint has to be resumed.
    fresh: bool = False
    # The config is for DeepSpeed alone.
    stock: bool = False

    @staticmethod
    def of(job: Job, *, fresh: bool = False, stock: bool = False) -> "Gate":
        return Gate(job, job.trains, may_have_frozen(job.model), fresh, stock)

    def requires_run(self, after: Job) -> bool:
        """A job that its owner put on NVMe is not marked, since that would stop a launch line which works today."""
        before = self.before
        if self.stock:
            return False
        if before.requires_run:
            return not self.fresh or any(map(after.may_swap, (PARAM, OPTIMIZER)))
        is_moved = after.swaps(OPTIMIZER) or (after.swaps(PARAM) and not before.swaps(PARAM))
        return after.requires_run or (bool(self.trains) and is_moved and not before.swaps(OPTIMIZER))

    def planned(self, job: Job) -> Job:
        """For estimates of its changed forms, which get the mark only once they are written."""
        marks_a_move = self.trains and not self.before.swaps(OPTIMIZER)
        return replace(job, under_run=not self.stock) if self.stock or marks_a_move else job

    def mark_changes(self, after: Job) -> Changes:
        """What makes `after` say whether it needs `nvmebench run`."""
        if self.requires_run(after) == after.requires_run:
            return {}
        if not after.requires_run:
            return {RUN_MARK: True}
        return {OPTIMIZER if len(after.get(OPTIMIZER)) == 1 else RUN_MARK: None}

    def _for_stock_deepspeed(self, after: Job) -> Iterator[str]:
        before, now, then = self.before, after.aio, self.before.aio
        if before.requires_run and after.swapping:
            yield f"drops {name_of(RUN_MARK)}"
        if before.device(OPTIMIZER) != after.device(OPTIMIZER):
            yield f"moves the optimizer from {before.device(OPTIMIZER)} to {after.device(OPTIMIZER)}"
        swaps_optimizer = before.may_swap(OPTIMIZER) and after.may_swap(OPTIMIZER)
        swaps_frozen = self.has_frozen and before.may_swap(PARAM) and after.may_swap(PARAM)
        if swaps_optimizer or swaps_frozen:
            if _may_differ(before, after, BLOCK_SIZE):
                yield "may move the swap threshold"
            elif now.swap_threshold_bytes != then.swap_threshold_bytes:
                sizes = (format_size(each.swap_threshold_bytes) for each in (then, now))
                yield "moves the swap threshold from {} to {}".format(*sizes)
        if swaps_optimizer and _may_differ(before, after, f"aio.{THREADS}"):
            yield "may change the parallelism"
        elif swaps_optimizer and now.intra_op_parallelism != then.intra_op_parallelism:
            yield f"changes the parallelism from {then.intra_op_parallelism} to {now.intra_op_parallelism}"
        # Frozen parameters on NVMe are in no checkpoint, and no checkpoint's are loaded there.
        if self.has_frozen and before.may_swap(PARAM) != after.may_swap(PARAM):
            yield f"moves any frozen parameters {'to' if after.may_swap(PARAM) else 'off'} NVMe"
        # With the optimizer elsewhere, loading crashes on trained parameters beyond max_in_cpu.
        elif after.swaps(PARAM) and not after.may_swap(OPTIMIZER):
            is_lowered = after.count(MAX_IN_CPU, 10**9) < before.count(MAX_IN_CPU, 10**9)
            if is_lowered or not before.may_swap(PARAM):
                yield "moves trained parameters to NVMe"

    def obstacles(self, after: Job) -> list[str]:
        """Each change that could spoil or stop the resume of an existing checkpoint, as a clause without a subject."""
        before = self.before
        if self.fresh or self.trains is False:
            return []
        if after.stage != before.stage:
            return [f"changes the ZeRO stage from {before.stage} to {after.stage}"]
        if before.stage != 3:  # The optimizer in RAM is another class, with states of its own kind.
            is_moved = before.stage and before.offloads(OPTIMIZER) != after.offloads(OPTIMIZER)
            return [f"moves the optimizer {'into' if after.offloads(OPTIMIZER) else 'out of'} RAM"] if is_moved else []
        found = [] if self.requires_run(after) else list(self._for_stock_deepspeed(after))
        if after.uses_reflow != before.uses_reflow:
            found.append(f"turns Reflow {'on' if after.uses_reflow else 'off'}")
        is_regrouped = after.sub_group_elements != before.sub_group_elements
        if is_regrouped or _may_differ(before, after, SUB_GROUP):
            found.insert(0, "changes sub_group_size")
        return found

    def risk(self, after: Job) -> str | None:
        """The same as the rest of a sentence that begins with whatever makes the change."""
        obstacles = " and ".join(self.obstacles(after))
        return f"{obstacles}, which can spoil or stop the resume of an existing checkpoint." if obstacles else None

    def if_resumed(self) -> "Gate":
        return replace(self, fresh=False)
