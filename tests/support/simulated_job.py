"""A synthetic job for the search of `optimize`: its true time and RAM are known for every config."""

import random
from dataclasses import dataclass, field, replace

from packaging.version import Version

from nvmebench.errors import NvmebenchError
from nvmebench.jobs.limits import OutOfRam
from nvmebench.jobs.messages import Process, Profile, Step, Transfer
from nvmebench.jobs.watching import Watched
from nvmebench.units import GIB, MIB
from nvmebench.zero.job import Job
from nvmebench.zero.memory import gpu_bytes, peak_ram_bytes
from nvmebench.zero.models.model import JobFlags, Model
from nvmebench.zero.models.profiled import ProfiledModel
from nvmebench.zero.traffic import step_traffic

SHAPES = {"embed.weight": (16000, 1024)} | {
    f"layers.{layer}.{name}.weight": (rows, 1024) for layer in range(12) for name, rows in (("a", 1024), ("b", 6144))
}
VERSION = "0.20.3"


@dataclass
class Used:
    peak_ram_bytes: int
    written_bytes: int
    compile_seconds: float = 0.0


@dataclass
class SimulatedJob:
    """Takes the place of `watch_job`. The functions get the job as it is launched, and its environment."""

    config: dict
    inference: bool = False
    on_gpu: bool = False
    loads_checkpoint: bool = False
    slowdown: object = lambda job, env: 0.8 if "hugetlb" in env.get("GLIBC_TUNABLES", "") else 1
    more_ram: object = lambda job, env: 0
    crashes: object = lambda job, env: False
    loss: object = lambda job, env: 2.0
    launched: list = field(default_factory=list)
    noise: random.Random = field(default_factory=lambda: random.Random(0))

    def layout(self, changes):
        job = Job(self.config, Version(VERSION)).changed(changes)
        return replace(job, model=Model("simulated", SHAPES, flags=JobFlags(inference=self.inference))).layout

    def truth(self, changes, env):
        """Seconds, of which waiting; bytes read and written; the peak."""
        layout = self.layout(changes)
        traffic = step_traffic(layout)
        read, written = sum(part.read_bytes for part in traffic), sum(part.write_bytes for part in traffic)
        factor, waiting = self.slowdown(layout.job, env), read / (3 * GIB) + written / (2 * GIB)
        peak = peak_ram_bytes(layout.job, on_gpu=self.on_gpu) + 200 * MIB + self.more_ram(layout.job, env)
        return factor * (0.5 + waiting), factor * waiting, read, written, peak

    def __call__(self, words, steps, guard, observer, trial):
        layout, env = self.layout(trial.changes), trial.env
        seconds, waiting, read, written, peak = self.truth(trial.changes, env)
        self.launched.append((layout.job, env, peak))
        used = Used(int(min(peak, trial.ram_bytes)), 5 * written)
        watched = Watched(config=self.config, usage=used, loads_checkpoint=self.loads_checkpoint)
        if self.crashes(layout.job, env):
            watched.failure, watched.config_may_be_the_cause = NvmebenchError("The job crashed."), True
        elif peak > trial.ram_bytes:
            watched.failure = OutOfRam("It was stopped.")
        else:
            seconds *= self.noise.lognormvariate(0, 0.03)
            moved = (("read", read, waiting), ("write", written, 0.0))
            transfers = tuple(Transfer("optimizer", op, "optimizer state", *rest) for op, *rest in moved)
            step = Step(seconds, {"forward": 0.2, "optimizer": seconds - 0.2}, transfers)
            process = Process(
                rank=0,
                host="here",
                peak_ram_bytes=peak,
                gpu="simulated" if self.on_gpu else None,
                peak_gpu_bytes=gpu_bytes(layout) + GIB if self.on_gpu else None,
                threads=10**3,
                versions={"deepspeed": VERSION},
                param_buffers_in_use=0,
                optimizer_buffers_in_use=0,
            )
            results = (self.loss(layout.job, env),) * 5
            watched.profile = Profile(
                config=dict(layout.job.config),
                model=ProfiledModel(name="simulated", shapes=SHAPES, inference=self.inference),
                overflow_steps=0,
                evaluation_passes=0,
                engines=1,
                losses=() if self.inference else results,
                outputs=results if self.inference else (),
                timeline={},
                processes=(process,),
                steps=((step,) * steps,),
            )
        return watched
