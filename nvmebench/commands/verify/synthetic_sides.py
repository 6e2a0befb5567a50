"""What both uses of the synthetic job share: the job that the options describe, and launching it with each config."""

import json
import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nvmebench.change import Change
from nvmebench.commands.launching import claim_drives, guard_for
from nvmebench.commands.options import VerifyOptions
from nvmebench.commands.recommendation import read_recommendation
from nvmebench.commands.verify.plan import SidePlan, SyntheticPlan
from nvmebench.config.document import parse_text
from nvmebench.config.editor import Editor
from nvmebench.config.keys import name_of
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.findings import Finding, errors_in
from nvmebench.host.activity import busy_findings
from nvmebench.host.checks import machine_findings, refuse_errors
from nvmebench.host.drives import require_directory
from nvmebench.host.gpu import visible_gpus
from nvmebench.host.limits import usable_cpus
from nvmebench.host.ranks import MAX_RANKS
from nvmebench.jobs.launcher import Launched, Launcher
from nvmebench.jobs.synthetic import (
    CheckpointTask,
    Synthetic,
    SyntheticJob,
    for_this_device,
    launch_line,
    script_environment,
)
from nvmebench.runs.active import ActiveRun
from nvmebench.runs.resuming import refuse_change
from nvmebench.search.budget import Budget
from nvmebench.shell import with_variables, without_advised
from nvmebench.units import format_size
from nvmebench.zero.checks import job_findings
from nvmebench.zero.checks.resources import capacity_findings
from nvmebench.zero.estimate import Estimate, Machine
from nvmebench.zero.job import Job
from nvmebench.zero.keys import PARAM
from nvmebench.zero.models.reading import read_model
from nvmebench.zero.reading import read_known_job

# So few that a step is mostly I/O.
_TOKENS = 4


def current_device() -> str:
    return "gpu" if visible_gpus() else "cpu"


def read_users_job(options: VerifyOptions, config: Path) -> Job:
    """The job that the synthetic one is modelled on."""
    model = read_model(options.model, options.job_flags) if options.model else None
    ranks = options.ranks or (model.observed.ranks if model and model.observed else 1)
    if ranks > MAX_RANKS:
        raise InputError(f"--ranks must be from 1 to {MAX_RANKS}; got {ranks}.")
    return replace(read_known_job(config), model=model, flags=options.job_flags, ranks=ranks)


def advised_variables(options: VerifyOptions) -> dict[str, str]:
    measured = read_recommendation(options.best).best if options.best else None
    return measured.env if measured else {}


def swap_directories(name: str, job: Job, *, inference: bool = False) -> dict[str, Path]:
    if not job.swapping:
        fix = "Turn that on with `nvmebench apply BEST CONFIG --offload optimizer,param`."
        raise InputError(f"{name} swaps nothing to NVMe. {fix}")
    directories = {}
    for block in (block for block in job.swapping if block == PARAM or not inference):
        path = job.nvme_path(block)
        if not path:
            raise NvmebenchError(
                f"{name} would crash: {name_of(block)} has no nvme_path. Set it with `apply --nvme-path`."
            )
        directories[block] = Path(os.path.abspath(path))
    return directories


@dataclass(frozen=True)
class Sides:
    """The synthetic model, and the configs that it runs with."""

    synthetic: Synthetic
    configs: dict[str, SidePlan]
    ranks: int
    directories: tuple[Path, ...]
    findings: tuple[Finding, ...] = ()

    def plan_fields(self, run: ActiveRun[Any, Any], options: VerifyOptions) -> dict[str, Any]:
        findings = self.findings
        if any(for_this_device(side.config) != side.config for side in self.configs.values()):
            seen = "Without a GPU, bf16 stands in for fp16. It moves the same bytes, but has no loss scale."
            findings += (Finding("note", "fp16", seen, code="fp16-as-bf16"),)
        own = {"sides": self.configs, "synthetic": self.synthetic, "device": current_device(), "findings": findings}
        return {**run.plan_fields(options), **own, "ranks": self.ranks}


def _check_gpus(ranks: int, *, allow_busy: bool) -> list[Finding]:
    gpus = visible_gpus()
    if gpus and ranks > len(gpus):
        raise InputError(f"Each rank needs a GPU of its own, and only {len(gpus)} are visible. Lower --ranks.")
    busy = next((gpu.occupation for gpu in gpus[:ranks] if gpu.occupation), None)
    return busy_findings(busy, allowed=allow_busy)


def get_ready(run: ActiveRun[Any, Any], options: VerifyOptions, sides: Sides | None) -> Launcher:
    """Check the machine and claim the drives. `sides` is None if a run is resumed without its configs."""
    if run.resumed:
        folder, plan = run.resumed.folder, run.resumed.plan
        refuse_change(folder, "device", plan.device, current_device())
        if sides:
            refuse_change(folder, "model", plan.synthetic, sides.synthetic)
            for key, before in plan.sides.items():
                side = sides.configs.get(key, SidePlan(before.name, {}))
                refuse_change(folder, f"config in {side.name}", (before.config, before.env), (side.config, side.env))
        sides = Sides(plan.synthetic, plan.sides, plan.ranks, tuple(map(Path, plan.directories)))
    assert sides
    for directory in sides.directories:
        require_directory(directory)
    refuse_errors(machine_findings(need_gpu=bool(visible_gpus())))
    of_gpus = _check_gpus(sides.ranks, allow_busy=options.allow_busy)
    guard = guard_for("verify", options, [sys.executable])
    places = claim_drives(run, guard, sides.directories, of_gpus)
    refuse_errors([finding for place in places for finding in place.findings if finding.code == "direct-io"])
    # What one side is advised to set must not reach the other from the user's shell.
    advised = {name: value for side in sides.configs.values() for name, value in side.env.items()}
    env = with_variables(script_environment(), without_advised(advised))
    if sides.ranks > 1:  # torchrun would leave each rank one thread.
        env.setdefault("OMP_NUM_THREADS", str(max(1, usable_cpus() // sides.ranks)))
    return Launcher((), None, guard, run.observer, env)


def require_room(plan: SyntheticPlan) -> None:
    machine = Machine.here(on_gpu=plan.device == "gpu")
    for side in plan.sides.values():
        job = plan.job_of(side)
        if problems := errors_in(capacity_findings(job, machine, in_scratch=True)):
            raise NvmebenchError(f"{side.name} cannot run here. {' '.join(map(str, problems))}")
        if (needed := Estimate(job, machine).least_ram_bytes) > machine.ram_bytes:
            raise NvmebenchError(
                f"With {side.name}, the synthetic job would take about {format_size(needed)} of RAM, and there are "
                f"{format_size(machine.ram_bytes)}. Lower --size. With --model, a small job stands in for a large one."
            )


def launch_side(
    launcher: Launcher, plan: SyntheticPlan, key: str, left: Budget, task: CheckpointTask | None = None
) -> Launched:
    side, model = plan.sides[key], plan.synthetic.model
    job = SyntheticJob(
        config=for_this_device(side.config),
        flags=model.flags,
        ranks=plan.ranks,
        shapes=model.shapes,
        frozen=tuple(sorted(model.frozen)),
        tokens=_TOKENS,
        width=plan.synthetic.width,
        task=task,
    )
    with ExitStack() as stack:
        launcher = replace(launcher, words=launch_line(job, stack), steps=None if task else plan.options.steps)
        return launcher.launch(Change(env=side.env), left)


def crash_of(plan: SyntheticPlan, key: str, launched: Launched) -> NvmebenchError:
    """With the errors that `check` finds in the side's config."""
    side = plan.sides[key]
    document = parse_text(json.dumps(side.config), Path(side.name), "hjson")
    mistakes = [f"{found.key}: {found}" for found in errors_in(job_findings(plan.job_of(side), text=Editor(document)))]
    lead = f"{side.name} crashed with the synthetic model."
    return NvmebenchError("\n".join([lead, *mistakes, str(launched.error())]))
