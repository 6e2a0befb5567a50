"""`verify -- COMMAND`: two configs on the steps of the user's own job."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from nvmebench.arguments import argument, optional, parse_path
from nvmebench.commands.profile.planning import parse_command
from nvmebench.commands.recommendation import read_recommendation
from nvmebench.commands.verify.experiment import Comparing
from nvmebench.commands.verify.plan import NEW, OLD, CommandSide, CommandVerifyPlan, StepResult
from nvmebench.commands.verify.planning import DEFAULT_PAIRS, DEFAULT_STEPS, parse_pairs, two_jobs
from nvmebench.commands.verify.sampler import pair_progress
from nvmebench.errors import InputError
from nvmebench.jobs.command_plan import check_same_command, command_needs
from nvmebench.jobs.guard import Guard, guard_options
from nvmebench.jobs.launcher import IDENTITY, Command, CommandSampler, Launched, forecast
from nvmebench.jobs.named_files import fingerprint
from nvmebench.jobs.redaction import Redaction
from nvmebench.jobs.samples import PEAK_GPU, io_share
from nvmebench.jobs.steps import WARM_UP_STEPS
from nvmebench.observer import Observer
from nvmebench.runs.best import JobBest
from nvmebench.runs.conclusion import Decision
from nvmebench.runs.experiment import Planner
from nvmebench.runs.folder import Run
from nvmebench.runs.journal import Journal
from nvmebench.runs.options import run_options
from nvmebench.runs.plan import CommonFields
from nvmebench.runs.resuming import refuse_change, unless_default
from nvmebench.search.budget import UNLIMITED_BYTES, Budget, spent_on
from nvmebench.search.samples import Request, Sample
from nvmebench.shell import flags_given, with_variables, without_advised
from nvmebench.units import counted, parse_count
from nvmebench.workers.context import Needs, RunContext
from nvmebench.zero.job import Job, number
from nvmebench.zero.kept_keys import kept_config
from nvmebench.zero.keys import TUNED_BLOCKS
from nvmebench.zero.paths import nearest_folder

_PARAMETERS = "parameters"
_ONLY_SYNTHETIC = {"model": "--model", "parameters": "--size", "lora": "--lora", "dtype": "--dtype"}
_ONLY_SYNTHETIC |= {"inference": "--inference", "gradient_checkpointing": "--gradient-checkpointing"}


def _with_file(words: Sequence[str], files: Sequence[str], wanted: str) -> list[str]:
    """Where the launch line names either config, each side gets its own, and a framework fills in its "auto"."""

    def replaced(word: str) -> str:
        flag, equals, value = word.rpartition("=")
        is_config = os.path.isfile(value) and any(os.path.samefile(value, file) for file in files)
        return f"{flag}{equals}{wanted}" if is_config else word

    return [replaced(word) for word in words]


class _SideSampler(CommandSampler):
    """A crash ends the run: with one side missing, there is nothing to compare."""

    def __init__(self, plan: CommandVerifyPlan, command: Command, samples: Sequence[Sample]) -> None:
        self._written_bytes = (plan.write_budget_bytes or UNLIMITED_BYTES) - spent_on(samples).written_bytes
        super().__init__(command, plan.sides, self._written_bytes)
        self._plan, self._parameters, self._samples = plan, 0, list(samples)

    def known_identity(self, key: str) -> Mapping[str, str]:
        notes = (sample.notes.get(IDENTITY) for sample in self._samples if sample.request.key == key)
        return dict(json.loads(next(filter(None, notes), "{}")))

    def launch(self, key: str, left: Budget) -> Launched:
        side, files = self._plan.sides[key], [each.file for each in self._plan.sides.values()]
        words = _with_file(self.command.words, files, side.file) if self._plan.names_config else self.command.words
        launched = replace(self.command, words=words).launch(side, left)
        profile = launched.watched.profile
        if launched.watched.failure or not profile:
            error = launched.error()
            raise type(error)(f"With {side.name}: {error}")
        ran, meant = Job(profile.config, None), Job(side.config, None).changed(side.changes)
        for name, value in ran.changes_to(meant).items():
            # Frameworks fill in "auto", and add keys of their own.
            if value not in (None, "auto") and (number(value) is None or number(value) != number(ran.get(name))):
                raise InputError(
                    f"The job ran with {name} {ran.get(name)!r}, and {side.name} has {value!r}. Give the "
                    "launch line that uses one of the two configs."
                )
        if self._plan.flag("--ranks") not in (None, str(len(profile.processes))):
            raise InputError(f"The job has {counted(len(profile.processes), 'rank')}. Leave out --ranks.")
        self._parameters = sum(map(math.prod, profile.model.shapes.values()))
        return launched

    def sample(self, request: Request, expected_seconds: float, left_seconds: float) -> Sample:
        sample = super().sample(request, expected_seconds, left_seconds)
        self.command.observer.say(pair_progress(sample, self._plan.sides[request.key].name))
        if not self._samples:
            first = spent_on([sample])
            left = Budget(left_seconds, self._written_bytes) - first
            self.command.observer.say(forecast(first, 2 * self._plan.pairs - 1, left))
        self._samples.append(sample)
        more = {"io_shares": (io_share([sample]),), _PARAMETERS: (self._parameters,)}
        return replace(
            sample, series={**sample.series, **more}, notes={k: v for k, v in sample.notes.items() if k != "tuning"}
        )


class VerifyCommand(Comparing[CommandVerifyPlan]):
    kind = "verify -- COMMAND"
    plan_type = CommandVerifyPlan

    def __init__(self, plan: CommandVerifyPlan, words: Sequence[str] = (), guard: Guard | None = None) -> None:
        super().__init__(plan)
        self._words, self._guard = words, guard
        self._recorded: Sequence[Sample] = ()

    def describe(self, context: RunContext) -> str:
        plan = self.plan
        return (
            f"Running {' '.join(plan.job)} in {plan.pairs} pairs of launches, for {WARM_UP_STEPS} warm-up and "
            f"{counted(plan.steps, 'timed step')} each.\n{self._guard}"
        )

    def import_samples(self, context: RunContext, journal: Journal, observer: Observer) -> None:
        self._recorded = journal.samples

    def sampler(self, context: RunContext, observer: Observer) -> _SideSampler:
        """What the new side is advised to set must not reach the old one from the user's shell."""
        assert self._guard
        env = with_variables(os.environ, without_advised(self.plan.sides[NEW].env))
        return _SideSampler(
            self.plan, Command(self._words, self.plan.steps, self._guard, observer, env), self._recorded
        )

    def could_have_taken(self, sample: Sample) -> bool:
        return sample.request.key in self.plan.sides and all(
            sample.series.get(name) for name in (_PARAMETERS, PEAK_GPU)
        )

    def job(self, samples: Sequence[Sample]) -> tuple[int, str]:
        series = samples[0].series if samples else {_PARAMETERS: (0,), PEAK_GPU: (0,)}
        return int(series[_PARAMETERS][0]), "gpu" if series[PEAK_GPU][0] else "cpu"

    def result(self, run: Run[CommandVerifyPlan], decision: Decision) -> StepResult:
        ranks = len(run.samples[0].series.get("forward seconds", ())) if run.samples else 0
        return replace(super().result(run, decision), ranks=ranks or self.plan.ranks)


class CommandPlanner(Planner[CommandVerifyPlan, StepResult]):
    """The arguments are those of `verify_config`, as values or as the text of flags."""

    experiment_type = VerifyCommand
    stores_anywhere = True

    def __init__(
        self,
        config: object,
        command: object,
        *,
        against: object,
        best: object,
        pairs: object,
        steps: object,
        timeout: object,
        unguarded: object,
        **rest: object,
    ) -> None:
        if given := [flag for name, flag in _ONLY_SYNTHETIC.items() if rest.pop(name)]:
            raise InputError(f"{given[0]} shapes the synthetic job, and COMMAND brings its own. Leave it out.")
        super().__init__(run_options(**rest))
        self._command = optional("COMMAND", command, parse_command)
        self._config, self._against = optional("CONFIG", config, parse_path), optional("--against", against, parse_path)
        self._best = optional("--best", best, parse_path)
        self._pairs, self._steps = parse_pairs(pairs), argument("--steps", steps, parse_count)
        self._of_guard = guard_options(timeout, unguarded)
        self._sides: dict[str, CommandSide] = {}
        self._names_config = False
        if self._config and self._command:
            self._read_sides(self._config, self._command)
        elif not self.options.resume:
            raise InputError("No CONFIG was given. Give the config to verify before `--`.")

    def _read_sides(self, config: Path, command: Sequence[str]) -> None:
        jobs, files = two_jobs(config, self._against), {NEW: str(config), OLD: str(self._against or config)}
        is_plain = all(Path(file).suffix == ".json" and os.path.isfile(file) for file in files.values())
        self._names_config = is_plain and _with_file(command, list(files.values()), "") != list(command)
        best = read_recommendation(self._best).best if self._best else None
        if best and any(word == "run" and flag.startswith("--best") for word, flag in pairwise(command)):
            raise InputError(
                "`run --best` in the launch line would give both sides its environment. Leave that --best out."
            )
        cpus = best.cpus if isinstance(best, JobBest) else None
        # The user may have bound this shell as advised. The kernel keeps the old side within any limit of the job's.
        is_bound = cpus and set(cpus.split(",")) == set(map(str, os.sched_getaffinity(0)))
        all_cpus = ",".join(map(str, range(os.cpu_count() or 1))) if is_bound else None
        jobs = {
            key: (name, replace(job, config={**job.config, **kept_config({"aio": job.get("aio")})}))
            for key, (name, job) in jobs.items()
        }
        (_, new), (_, old) = jobs.values()
        keys = {**new.changes_to(old), **old.changes_to(new)}
        for key, (name, job) in jobs.items():
            changes = {each: job.get(each) for each in keys}
            if self._names_config and self._against:
                changes = {}
            if unfilled := [each for each, value in changes.items() if value == "auto"]:
                raise InputError(
                    f'{unfilled[0]} is "auto" only in {name}, and just the job\'s framework can fill that in. Name one '
                    "of the two JSON files in the launch line, or write the value out."
                )
            self._sides[key] = CommandSide(
                name=name,
                file=files[key],
                config={block: job.get(block) for block in TUNED_BLOCKS if job.get(block) is not None},
                changes=changes,
                env=best.env if best and key == NEW else {},
                cpus=cpus if key == NEW else all_cpus,
            )
        paths = (job.nvme_path(block) for _, job in jobs.values() for block in job.swapping)
        self.options = replace(self.options, directories=tuple(dict.fromkeys(map(nearest_folder, filter(None, paths)))))

    def needs(self, resumed: CommandVerifyPlan | None) -> Needs:
        return command_needs(resumed.directories if resumed else self.options.directories)

    def make_plan(self, context: RunContext, common: CommonFields, observer: Observer) -> CommandVerifyPlan:
        job = Redaction(self._command or (), os.environ).command()
        given = {"--against": self._against, "--best": self._best, "--ranks": self.options.ranks}
        given |= {"--steps": self._steps, "--pairs": self._pairs}
        common = {**common, "ranks": self.options.ranks or 1}
        return CommandVerifyPlan(
            **common,
            command=("verify", str(self._config), *flags_given(given), "--", *job),
            baseline=OLD,
            job=job,
            fingerprint=fingerprint(self._command or (), [self._config, self._against], common["seed"]),
            working_directory=os.getcwd(),
            steps=self._steps,
            sides=self._sides,
            pairs=self._pairs,
            names_config=self._names_config,
        )

    def check_same(self, run: Run[CommandVerifyPlan]) -> None:
        check_same_command(run, self._command, *(side.file for side in run.plan.sides.values()))
        refuse_change(run.folder, "number of pairs", run.plan.pairs, unless_default(self._pairs, DEFAULT_PAIRS))
        refuse_change(run.folder, "number of steps", run.plan.steps, unless_default(self._steps, DEFAULT_STEPS))
        for key, side in self._sides.items():
            refuse_change(run.folder, f"config in {side.name}", run.plan.sides[key], side)

    def experiment(self, plan: CommandVerifyPlan) -> VerifyCommand:
        assert self._command
        return VerifyCommand(
            plan, self._command, Guard(self._command, self._of_guard, allow_busy=self.options.allow_busy)
        )
