"""A job for the search of `optimize` whose launches are replayed from real ones, in tests/fixtures/launches."""

import json
import random
import tempfile
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from nvmebench.errors import NvmebenchError
from nvmebench.jobs import synthetic
from nvmebench.jobs.guard import Guard
from nvmebench.jobs.limits import OutOfRam, TrialSetup
from nvmebench.jobs.messages import Profile
from nvmebench.jobs.watching import Watched, watch_job
from nvmebench.observer import SILENT
from nvmebench.shell import with_variables
from nvmebench.units import GIB
from nvmebench.zero.job import Job
from nvmebench.zero.keys import OPTIMIZER, PARAM, ZERO
from nvmebench.zero.models.model import JobFlags

FOLDER = Path(__file__).parents[1] / "fixtures/launches"
SHAPES = {"embed.weight": (16000, 1024)} | {
    f"layers.{layer}.{name}.weight": (rows, 1024) for layer in range(12) for name, rows in (("a", 1024), ("b", 6144))
}
PARAMETERS = sum(rows * columns for rows, columns in SHAPES.values())
# The launches were recorded with this many threads, and so can stand only for a machine with as many cores.
CORES = 2
# The timed steps of a recorded launch, of which the median is kept.
STEPS = 3
# Set by pytest's --record-launches.
may_record = False


def _swapping_under(config, path):
    job = Job(config, None)
    return job.changed({f"{block}.nvme_path": path for block in (PARAM, OPTIMIZER) if job.nvme_path(block)}).config


def _record(launch):
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp"))
        config, flags = _swapping_under(launch["config"], folder), JobFlags(inference=launch["inference"])
        job = synthetic.SyntheticJob(config=config, flags=flags, ranks=1, shapes=SHAPES, tokens=1, width=1024)
        words = synthetic.launch_line(job, stack)
        variables = {"GLIBC_TUNABLES": launch["tunables"] or None, "OMP_NUM_THREADS": str(CORES)}
        variables["NVMEBENCH_RAM"] = launch["ram"] or None
        guard = Guard(words, timeout_seconds=None, unguarded=False, allow_busy=True)
        watched = watch_job(
            words, STEPS, guard, SILENT, TrialSetup(env=with_variables(synthetic.script_environment(), variables))
        )
    figures = {"written_bytes": watched.usage.written_bytes, "crash": watched.failure and (watched.crash or "crashed")}
    if watched.profile:
        profile = asdict(watched.profile)
        _model_file(launch["inference"]).write_text(json.dumps(profile.pop("model")) + "\n")
        profile["processes"][0]["host"] = "node0"
        profile["steps"] = [[sorted(profile["steps"][0], key=lambda step: step["seconds"])[STEPS // 2]]]
        figures["profile"] = {name: value for name, value in profile.items() if name not in ("config", "timeline")}
    with (FOLDER / "launches.jsonl").open("a") as stream:
        stream.write(json.dumps({"launch": launch, **figures}, separators=(",", ":")) + "\n")
    return figures


def _model_file(inference):
    return FOLDER / ("inference-model.json" if inference else "training-model.json")


@cache
def _recordings():
    lines = map(json.loads, (FOLDER / "launches.jsonl").read_text().splitlines())
    return {json.dumps(line.pop("launch"), sort_keys=True): line for line in lines}


def _recording_of(config, env, inference):
    launch = {
        "config": _swapping_under(config, "/swap"),
        "tunables": env.get("GLIBC_TUNABLES", ""),
        "ram": env.get("NVMEBENCH_RAM", ""),
        "inference": inference,
    }
    name = json.dumps(launch, sort_keys=True)
    if name not in _recordings():
        if not may_record:
            pytest.fail(f"This launch was never recorded; see {FOLDER / 'README.md'}: {name}")
        _recordings()[name] = _record(launch)
    return _recordings()[name]


def gpu_bytes(job):
    """No launch was recorded on a GPU, so this stands in: what is not offloaded, the bucket, and the activations.

    As in the jobs of tests/fixtures/gpu_jobs, offloaded parameters stay gathered within the reuse distance.
    """
    gathered = min(PARAMETERS, job.stage3("max_reuse_distance", 10**9)) if job.offloads(PARAM) else PARAMETERS
    held_bytes = 2 * gathered + (0 if job.offloads(OPTIMIZER) else 16) * PARAMETERS
    return held_bytes + 2 * min(PARAMETERS, job.get(f"{ZERO}.reduce_bucket_size")) + GIB


@dataclass
class Used:
    peak_ram_bytes: int
    written_bytes: int
    compile_seconds: float = 0.0


@dataclass(frozen=True)
class Figures:
    seconds: float
    wait_seconds: float
    written_bytes_per_step: int
    peak_ram_bytes: int
    written_bytes: int


@dataclass
class RecordedJob:
    """Takes the place of `watch_job`.

    The functions alter what was recorded, for the tests of faults. Each gets the job as it is launched, and its
    environment. `seconds` and `loss` return None to leave the recorded value.
    """

    config: dict
    inference: bool = False
    on_gpu: bool = False
    loads_checkpoint: bool = False
    frozen: list = field(default_factory=list)
    seconds: object = lambda job, env: None
    more_ram: object = lambda job, env: 0
    # What it needs more under our swapper, which keeps as many fewer states.
    fewer_states: object = lambda job, env: 0
    crashes: object = lambda job, env: False
    loss: object = lambda job, env: None
    launched: list = field(default_factory=list)
    # A config has one recording, and real launches of it differ by about this much.
    noise: object = field(default_factory=lambda: partial(random.Random(0).lognormvariate, 0, 0.03))

    def _profile(self, job, recording):
        model = json.loads(_model_file(self.inference).read_text()) | {"frozen": self.frozen}
        fields = {**recording["profile"], "config": job.config, "model": model, "timeline": {}}
        return TypeAdapter(Profile).validate_python(fields)

    def recorded(self, changes, env):
        job = Job(self.config, None).changed(changes)
        recording = _recording_of(job.config, env, self.inference)
        profile = self._profile(job, recording)
        step, process = profile.steps[0][0], profile.processes[0]
        written = sum(transfer.moved_bytes for transfer in step.transfers if transfer.op == "write")
        waited = sum(transfer.wait_seconds for transfer in step.transfers)
        return Figures(step.seconds, waited, written, process.peak_ram_bytes, recording["written_bytes"])

    def __call__(self, words, steps, guard, observer, trial):
        job, env = Job(self.config, None).changed(trial.changes), trial.env
        recording = _recording_of(job.config, env, self.inference)
        profile = None if recording["crash"] else self._profile(job, recording)
        peak = profile.processes[0].peak_ram_bytes + self.more_ram(job, env) if profile else 0
        self.launched.append((job, env, peak))
        used = Used(int(min(peak, trial.ram_bytes)), recording["written_bytes"])
        watched = Watched(config=self.config, usage=used, loads_checkpoint=self.loads_checkpoint)
        if not profile or self.crashes(job, env):
            watched.failure, watched.config_may_be_the_cause = NvmebenchError("The job crashed."), True
        elif peak > trial.ram_bytes:
            watched.failure = OutOfRam("It was stopped.")
        else:
            watched.profile = self._altered(profile, job, env, peak, steps)
        return watched

    def _altered(self, profile, job, env, peak, steps):
        step, process = profile.steps[0][0], profile.processes[0]
        least = process.least_ram_bytes and process.least_ram_bytes + peak - process.peak_ram_bytes
        process = replace(process, peak_ram_bytes=peak, least_ram_bytes=least and least + self.fewer_states(job, env))
        scale = self.noise() * (self.seconds(job, env) or step.seconds) / step.seconds
        step = replace(
            step,
            seconds=scale * step.seconds,
            phase_seconds={phase: scale * seconds for phase, seconds in step.phase_seconds.items()},
            transfers=tuple(replace(each, wait_seconds=scale * each.wait_seconds) for each in step.transfers),
        )
        if self.on_gpu:
            process = replace(process, gpu="stand-in", peak_gpu_bytes=gpu_bytes(job))
        loss = self.loss(job, env)
        losses = profile.losses if loss is None else (loss,) * len(profile.losses)
        return replace(profile, steps=((step,) * steps,), processes=(process,), losses=losses)
