"""Launching the user's config as it is, and repairing it if it does not start."""

from nvmebench.change import Change
from nvmebench.commands.optimize.tuned import as_launched, scaled_to
from nvmebench.commands.profile.planning import observed_in
from nvmebench.config.editor import DictEditor
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.findings import errors_in
from nvmebench.host.gpu import visible_gpus
from nvmebench.jobs.launcher import Command, Launched
from nvmebench.jobs.limits import OutOfRam
from nvmebench.search.budget import NOTHING, Budget
from nvmebench.zero.aio import target_version
from nvmebench.zero.buffers import RAM_TOLERANCE, buffer_advice
from nvmebench.zero.changes import TUNED_BLOCKS, changed, difference, key_path
from nvmebench.zero.gate import Gate
from nvmebench.zero.job import OPTIMIZER, PARAM, ZERO, Job
from nvmebench.zero.layout import Layout
from nvmebench.zero.memory import peak_ram_bytes
from nvmebench.zero.models.model import Model
from nvmebench.zero.remedies import OPTIMIZER_COUNT, SUB_GROUP, Changes, buffer_changes, fitting_changes
from nvmebench.zero.rules import config_problems

_SMALL_ELEMENTS = 10**7
_MAX_REPAIRS = 50


def _by_rules(job: Job, nvme_path: str | None) -> Job:
    """The errors that `check --fix` mends without a model."""
    editor = DictEditor(job.config)
    for _ in range(_MAX_REPAIRS):
        problems = config_problems(editor, Job(editor.data, job.version), None, nvme_path)
        errors = (
            one for one in problems if one.finding.severity == "error" and one.finding.key.startswith(TUNED_BLOCKS)
        )
        repair = next((one.repair for one in errors if one.repair), None)
        if not repair:
            break
        repair()
    changes = difference(job, Job(editor.data, job.version))
    # A framework may have yet to fill these in.
    return changed(job, {k: v for k, v in changes.items() if job.get(*key_path(k)) != "auto" or k.startswith("aio")})


class FirstLaunch:
    """`ram_bytes` is what the machine can hold. `share` is that of the model which is launched."""

    def __init__(
        self, command: Command, budget: Budget, ram_bytes: int, nvme_path: str | None, share: float, *, stock: bool
    ) -> None:
        self._command, self._budget, self._ram_bytes, self._path = command, budget, ram_bytes, nvme_path
        self._share, self._stock = share, stock
        self.launches, self.spent = 0, NOTHING
        self.loads_checkpoint = False

    def _launch(self, label: str, own: Job | None, job: Job | None) -> Launched:
        self.launches += 1
        self._command.observer.progress(f"Launch {self.launches}, {label}", 0, None)
        tuning = Change(difference(own, job) if own and job else {})
        scaled = as_launched(scaled_to(self._share, own, tuning), Gate(own, stock=self._stock)) if own else tuning
        launched = self._command.launch(scaled, self._budget - self.spent)
        self.spent += launched.spent
        self.loads_checkpoint |= launched.watched.loads_checkpoint
        return Launched(tuning, launched.watched, launched.spent, launched.output)

    def _for_model(self, job: Job, model: Model, ranks: int, *, is_too_large: bool) -> Job:
        on_gpu = bool(visible_gpus())

        def peak(layout: Layout) -> int:
            return peak_ram_bytes(layout, ranks, on_gpu=on_gpu)

        layout = Layout(job, model, ranks)
        layout = layout.with_values(buffer_changes(layout))
        if self._share == 1 and (is_too_large or peak(layout) > self._ram_bytes):
            limit = int(min(self._ram_bytes, peak(layout)) / RAM_TOLERANCE)
            layout = layout.with_values(fitting_changes(layout, peak, limit).changes)
        return layout.job

    def _cautious(self, job: Job, *, may_change_layout: bool) -> Job:
        """One that needs no parameter buffers, and so can start without knowing the model."""
        changes: Changes = {(ZERO, "reduce_bucket_size"): _SMALL_ELEMENTS}
        if job.swaps(PARAM):
            changes[(*PARAM, "device")] = "cpu"
        if job.swaps(OPTIMIZER):
            changes |= {(*OPTIMIZER, "pipeline_read"): False, (*OPTIMIZER, "pipeline_write"): False}
            changes |= {(*OPTIMIZER, "fast_init"): False, OPTIMIZER_COUNT: job.states + 1}
        return job.with_values({**changes, SUB_GROUP: _SMALL_ELEMENTS} if may_change_layout else changes)

    def _repaired(self, failed: Launched, model: Model | None, ranks: int, keep_layout: bool) -> Launched:
        assert failed.watched.config
        own = Job(failed.watched.config, target_version())
        self._command.observer.say(f"  {failed.watched.failure}")
        job, is_too_large = _by_rules(own, self._path), isinstance(failed.watched.failure, OutOfRam)
        if model is None:
            if difference(own, job) and not (mended := self._launch("your config, repaired", own, job)).watched.failure:
                return mended
            cautious = self._cautious(job, may_change_layout=not (keep_layout or self.loads_checkpoint))
            watched = self._launch("with few buffers, to learn the model", own, cautious).watched
            if not watched.profile:
                raise NvmebenchError(
                    f"{failed.error()}\nWith few buffers and the parameters in RAM it failed too: {watched.failure} "
                    "With --model, the config can be repaired from the model's shapes."
                )
            own = Job(watched.config or own.config, own.version)
            model = watched.profile.model.as_model(observed_in(watched.profile))
            job, ranks = _by_rules(own, self._path), len(watched.profile.processes)
        job = self._for_model(job, model, ranks, is_too_large=is_too_large)
        if difference(own, job) == failed.tuning.changes:
            raise failed.error()
        return self._launch_repaired(Layout(own, model, ranks), job, keep_layout)

    def _launch_repaired(self, own: Layout, job: Job, keep_layout: bool) -> Launched:
        if (keep_layout or self.loads_checkpoint) and (risk := Gate.of(own, stock=self._stock).risk(job)):
            raise NvmebenchError(
                f"The config does not run here, and its repair {risk} Use a machine with more RAM, or start afresh."
            )
        return self._launch("your config, repaired", own.job, job)

    def run(self, known: Layout | None, ranks: int, *, keep_layout: bool) -> Launched:
        """`known` is the job by CONFIG and --model. The result's tuning holds the repairs."""
        model = known.model if known and known.model.exact else None
        job = known.job if known and model else None
        repaired = self._for_model(job, model, ranks, is_too_large=False) if job and model else None
        is_doomed = known and job and repaired and _is_doomed(known, repaired)
        if known and repaired and is_doomed:
            launched = self._launch_repaired(known, repaired, keep_layout)
        else:
            launched = self._launch("your config", known.job if known else None, None)
        watched = launched.watched
        if watched.failure and watched.config and watched.config_may_be_the_cause:
            launched = self._repaired(launched, model, len(watched.rank_pids) or ranks, keep_layout)
        if launched.watched.failure:
            raise launched.error()
        if not launched.watched.config:
            raise InputError("The job does not use ZeRO stage 3, the only one that is tuned. Set that stage first.")
        return launched


def _is_doomed(known: Layout, repaired: Job) -> bool:
    """A config that only may have too few buffers is given its chance."""
    is_broken = errors_in(advice.finding for advice in buffer_advice(known.job, known))
    return bool(is_broken) or repaired.config != known.with_values(buffer_changes(known)).job.config
