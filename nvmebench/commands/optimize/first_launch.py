"""Launching the user's config as it is, and repairing it if it does not start."""

from dataclasses import replace

from nvmebench.change import Change
from nvmebench.commands.optimize.candidates import as_launched, scaled_to
from nvmebench.commands.profile.planning import observed_in
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.findings import errors_in
from nvmebench.jobs.launcher import Command, Launched
from nvmebench.jobs.limits import OutOfRam
from nvmebench.search.budget import NOTHING, Budget
from nvmebench.zero.aio import target_version
from nvmebench.zero.checks import repair
from nvmebench.zero.checks.resources import buffer_findings
from nvmebench.zero.estimate import Estimate, Machine
from nvmebench.zero.fitting import buffer_changes, cautious, fit
from nvmebench.zero.gate import Gate
from nvmebench.zero.job import Job
from nvmebench.zero.keys import TUNED_BLOCKS
from nvmebench.zero.models.model import Model


def _repaired_without_model(job: Job, machine: Machine) -> Job:
    """The errors in the tuned blocks that `check --fix` mends without a model."""
    repaired = repair(job, machine, lambda found: found.severity == "error" and found.key.startswith(TUNED_BLOCKS))
    changes = job.changes_to(repaired.job)
    # A framework may have yet to fill these in.
    return job.changed({key: new for key, new in changes.items() if job.get(key) != "auto" or key.startswith("aio")})


def _cannot_run(job: Job, fitted: Job) -> bool:
    """A config that only may have too few buffers is given its chance."""
    return bool(errors_in(buffer_findings(job))) or fitted.config != job.changed(buffer_changes(job)).config


class FirstLaunch:
    """`share` is the part of the model that is launched."""

    def __init__(self, command: Command, budget: Budget, machine: Machine, share: float, *, stock: bool) -> None:
        self._command, self._budget, self._machine = command, budget, machine
        self._share, self._stock = share, stock
        self.launches, self.spent = 0, NOTHING
        self.loads_checkpoint = False

    def _launch(self, label: str, own: Job | None, job: Job | None) -> Launched:
        self.launches += 1
        self._command.observer.progress(f"Launch {self.launches}, {label}", 0, None)
        change = Change(own.changes_to(job) if own and job else {})
        scaled = as_launched(scaled_to(self._share, own, change), Gate(own, stock=self._stock)) if own else change
        launched = self._command.launch(scaled, self._budget - self.spent)
        self.spent += launched.spent
        self.loads_checkpoint |= launched.watched.loads_checkpoint
        return Launched(change, launched.watched, launched.spent, launched.output)

    def _fitted(self, job: Job, *, ran_out_of_ram: bool) -> Job:
        """With the buffers that its model needs, and within the machine's RAM."""
        job, machine = job.changed(buffer_changes(job)), self._machine
        peak = Estimate(job, machine).ram_bytes
        if self._share == 1 and (ran_out_of_ram or peak > machine.ram_bytes):
            # If it ran out although its estimate fits, it has to take less than that estimate.
            job = job.changed(fit(job, replace(machine, ram_bytes=min(machine.ram_bytes, peak))).changes)
        return job

    def _repaired(self, failed: Launched, model: Model | None, ranks: int, keep_layout: bool) -> Launched:
        assert failed.watched.config
        own = Job(failed.watched.config, target_version())
        self._command.observer.say(f"  {failed.watched.failure}")
        job = _repaired_without_model(own, self._machine)
        if model is None:
            if own.changes_to(job) and not (mended := self._launch("your config, repaired", own, job)).watched.failure:
                return mended
            job = cautious(job, may_change_sub_groups=not (keep_layout or self.loads_checkpoint))
            watched = self._launch("with few buffers, to learn the model", own, job).watched
            if not watched.profile:
                raise NvmebenchError(
                    f"{failed.error()}\nWith few buffers and the parameters in RAM it failed too: {watched.failure} "
                    "With --model, the config can be repaired from the model's shapes."
                )
            own = Job(watched.config or own.config, own.version)
            model = watched.profile.model.as_model(observed_in(watched.profile))
            job, ranks = _repaired_without_model(own, self._machine), len(watched.profile.processes)
        own = replace(own, model=model, ranks=ranks)
        job = self._fitted(replace(own, config=job.config), ran_out_of_ram=isinstance(failed.watched.failure, OutOfRam))
        if own.changes_to(job) == failed.tuning.changes:
            raise failed.error()
        return self._launch_repaired(own, job, keep_layout)

    def _launch_repaired(self, own: Job, job: Job, keep_layout: bool) -> Launched:
        if (keep_layout or self.loads_checkpoint) and (risk := Gate.of(own, stock=self._stock).risk(job)):
            raise NvmebenchError(
                f"The config does not run here, and its repair {risk} Use a machine with more RAM, or start afresh."
            )
        return self._launch("your config, repaired", own, job)

    def run(self, known: Job | None, ranks: int, *, keep_layout: bool) -> Launched:
        """`known` is the job by CONFIG and --model. The result's change holds the repairs."""
        model = known.model if known and known.layout.model.exact else None
        fitted = self._fitted(known, ran_out_of_ram=False) if known and model else None
        if known and fitted and _cannot_run(known, fitted):
            launched = self._launch_repaired(known, fitted, keep_layout)
        else:
            launched = self._launch("your config", known, None)
        watched = launched.watched
        if watched.failure and watched.config and watched.config_may_be_the_cause:
            launched = self._repaired(launched, model, len(watched.rank_pids) or ranks, keep_layout)
        if launched.watched.failure:
            raise launched.error()
        if not launched.watched.config:
            raise InputError("The job does not use ZeRO stage 3, the only one that is tuned. Set that stage first.")
        return launched
