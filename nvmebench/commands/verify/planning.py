"""The arguments that both kinds of `verify` take."""

import os
import re
from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from nvmebench.arguments import argument, optional, parse_name, parse_path
from nvmebench.commands.recommendation import read_recommendation
from nvmebench.commands.verify.plan import MIN_PAIRS, NEW, OLD, JobPlan, SidePlan
from nvmebench.commands.verify.synthetic import Synthetic
from nvmebench.config.keys import name_of
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.findings import Finding
from nvmebench.host.gpu import visible_gpus
from nvmebench.jobs.guard import guard_options
from nvmebench.runs.best import R
from nvmebench.runs.experiment import Planner
from nvmebench.runs.folder import Run
from nvmebench.runs.options import run_options
from nvmebench.runs.plan import CommonFields
from nvmebench.runs.resuming import refuse_change, unless_default
from nvmebench.shell import flags_given
from nvmebench.units import parse_count, parse_size
from nvmebench.workers.context import MAX_RANKS, Needs
from nvmebench.zero.job import Job
from nvmebench.zero.keys import PARAM
from nvmebench.zero.models.model import flag_words, job_flags
from nvmebench.zero.models.reading import read_model
from nvmebench.zero.reading import read_known_job

DEFAULT_STEPS, DEFAULT_PAIRS = 3, 5
_BILLIONS = re.compile(r"(\d{1,4}(?:\.\d+)?)\s*b", re.IGNORECASE)
_MIN_PARAMETERS = 2**16
J = TypeVar("J", bound=JobPlan)


def parse_pairs(value: object) -> int:
    pairs = argument("--pairs", value, parse_count)
    if pairs < MIN_PAIRS:
        raise InputError(f"An interval needs at least {MIN_PAIRS} pairs; got {pairs}. Raise --pairs.")
    return pairs


def parse_parameters(value: object) -> int:
    """K, M and G are binary, as in sizes. B is a billion, as in a model's name."""
    billions = _BILLIONS.fullmatch(str(value).strip())
    count = parse_size(f"{billions[1]}e9" if billions else value)
    if count < _MIN_PARAMETERS:
        raise InputError(f"{value!r} is too few parameters for a model. Give a number such as 32M or 7B.")
    return count


def two_jobs(config: Path, against: Path | None) -> dict[str, tuple[str, Job]]:
    """Each side's name and job."""
    job = read_known_job(config)
    if against:
        return {NEW: (str(config), job), OLD: (str(against), read_known_job(against))}
    without_aio = {key: value for key, value in job.config.items() if key != "aio"}
    return {NEW: (str(config), job), OLD: ("DeepSpeed's aio defaults", replace(job, config=without_aio))}


def swap_directories(name: str, job: Job, *, inference: bool = False) -> dict[str, Path]:
    if not job.swapping:
        raise InputError(f"{name} swaps nothing to NVMe. Turn that on with `apply --offload optimizer,param`.")
    directories = {}
    for block in (block for block in job.swapping if block == PARAM or not inference):
        path = job.nvme_path(block)
        if not path:
            raise NvmebenchError(
                f"{name} would crash: {name_of(block)} has no nvme_path. Set it with `apply --nvme-path`."
            )
        directories[block] = Path(os.path.abspath(path))
    return directories


class JobPlanner(Planner[J, R]):
    stores_anywhere = True
    synthetic: Synthetic

    def __init__(
        self,
        config: object,
        *,
        best: object,
        model: object,
        inference: object,
        gradient_checkpointing: object,
        lora: object,
        dtype: object,
        steps: object,
        parameters: object,
        timeout: object = None,
        unguarded: object = False,
        **of_run: object,
    ) -> None:
        super().__init__(run_options(**of_run))
        of_guard = guard_options(timeout, unguarded)
        if of_guard.unguarded:
            raise InputError("--unguarded is for your own launch line, and none was given after `--`. Leave it out.")
        self.timeout_seconds = of_guard.timeout_seconds
        self._config, best_path = optional("CONFIG", config, parse_path), optional("--best", best, parse_path)
        name, self.parameters = optional("--model", model, parse_name), optional("--size", parameters, parse_parameters)
        self.steps = argument("--steps", steps, parse_count)
        flags = job_flags(inference=inference, gradient_checkpointing=gradient_checkpointing, lora=lora, dtype=dtype)
        given = {"--best": best_path, "--model": name, "--size": self.parameters}
        self._words = [*flags_given(given), *flag_words(flags)]
        if not self._config and (self._words or not self.options.resume):
            raise InputError("No CONFIG was given. Give the DeepSpeed config to verify, or only --resume RUN.")
        self.model = read_model(name, flags) if name else None
        self.flags = self.model.flags if self.model else flags
        self.ranks = self.options.ranks or (self.model.observed.ranks if self.model and self.model.observed else 1)
        if self.ranks > MAX_RANKS:
            raise InputError(f"--ranks must be from 1 to {MAX_RANKS}; got {self.ranks}.")
        measured = read_recommendation(best_path).best if best_path else None
        self.env = measured.env if measured else {}
        self.device = "gpu" if visible_gpus() else "cpu"
        self.sides: dict[str, SidePlan] = {}
        if self._config:
            self.read_sides(self._config)

    @abstractmethod
    def read_sides(self, config: Path) -> None:
        """Set `synthetic`, `sides` and the directories of `options`."""

    def needs(self, resumed: J | None) -> Needs:
        """The run's own context checks the directories and the first GPU. The ranks start anew for each launch."""
        ranks, gpus = resumed.ranks if resumed else self.ranks, visible_gpus()
        if gpus and ranks > len(gpus):
            raise InputError(f"Each rank needs a GPU of its own, and only {len(gpus)} are visible. Lower --ranks.")
        busy = next((gpu.occupation for gpu in gpus[1:ranks] if gpu.occupation), None)
        if busy and not self.options.allow_busy:
            raise NvmebenchError(f"{busy}. Wait for that work to end, or pass --allow-busy.")
        return Needs(gpu=self.device == "gpu", cluster=False, one_rank=True)

    def with_ranks(self, common: CommonFields) -> CommonFields:
        return {**common, "ranks": self.ranks}

    def command(self, *own: str) -> tuple[str, ...]:
        ranks = ("--ranks", str(self.ranks)) if self.options.ranks else ()
        return ("verify", str(self._config), *self._words, *ranks, "--steps", str(self.steps), *own)

    def precision_findings(self) -> tuple[Finding, ...]:
        if self.device == "gpu" or not any(side.job.switch("fp16.enabled") for side in self.sides.values()):
            return ()
        seen = "Without a GPU, bf16 stands in for fp16. It moves the same bytes, but has no loss scale."
        return (Finding("note", "fp16", seen, code="fp16-as-bf16"),)

    def check_same(self, run: Run[J]) -> None:
        folder, plan = run.folder, run.plan
        refuse_change(folder, "number of steps", plan.steps, unless_default(self.steps, DEFAULT_STEPS))
        refuse_change(folder, "device", plan.device, self.device)
        if self.sides:
            refuse_change(folder, "model", plan.synthetic, self.synthetic)
        for key, before in plan.sides.items() if self.sides else ():
            side = self.sides.get(key, SidePlan(before.name, {}))
            refuse_change(folder, f"config in {side.name}", (before.config, before.env), (side.config, side.env))
