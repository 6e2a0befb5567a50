"""nvmebench's optimizer swapper against stock DeepSpeed, each job by its own clock.

The jobs share no code with nvmebench. The limited drive and `peaks`, which uses a cgroup, need root.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean, median
from typing import Any

from benchmarks.common import nvmebench
from benchmarks.optimizing import MODELS, guide_config
from nvmebench.commands.kinds import open_stored
from nvmebench.commands.optimize.candidates import Candidates
from nvmebench.commands.optimize.ram_curve import ram_curve
from nvmebench.commands.optimize.ranking import LaunchRanking
from nvmebench.host.limits import HUGE_PAGES_VALUE, HUGE_PAGES_VARIABLE, MALLOC_KEEPS_ALL, MALLOC_MERGES_GAPS
from nvmebench.runtime.swapper import USABLE_SHARE
from nvmebench.search.stats import paired_gain
from nvmebench.units import GIB, MIB
from nvmebench.zero.job import Job
from nvmebench.zero.keys import (
    BLOCK_SIZE,
    BUCKET,
    OPTIMIZER,
    OPTIMIZER_COUNT,
    PARAM,
    PIPELINES,
    REFLOW,
    SUB_GROUP,
    WITHOUT_TIMER,
)
from tests.support import gpu_like, real_jobs
from tests.support.jobs import write_json
from tests.support.throttled import throttled_drive

LIMITED_BYTES_PER_SECOND = 1000 * MIB
TRAINER_MODEL = {"model_type": "qwen2", **MODELS["qwen2"]}
# The GPU-like jobs' layers. The Trainer's model has none of those.
LAYERS = {"150M": 36, "1B": 238, "Trainer": 0}
PARAMETERS = {name: layers * gpu_like.LAYER_PARAMETERS for name, layers in LAYERS.items()} | {"Trainer": 145_736_960}
# With the guide's sub-groups of 1e9, the job of 1B parameters would need over 30 GiB.
GUIDES_SUB_GROUPS = {"1B": {SUB_GROUP: 3 * 10**8}}
# What all sides but the guide's have in common: the best that `optimize` finds for stock DeepSpeed's other values.
TUNED = {f"{PARAM}.device": "cpu", SUB_GROUP: 10**7, BUCKET: 10**6}
TUNED_ENV = {HUGE_PAGES_VARIABLE: f"{HUGE_PAGES_VALUE}:{MALLOC_KEEPS_ALL}:{MALLOC_MERGES_GAPS}"}
LARGE_BLOCKS, PIPELINED = {BLOCK_SIZE: 17 * MIB}, {**dict.fromkeys(PIPELINES, True), OPTIMIZER_COUNT: 12}
STOCK = {
    "stock": {},
    "stock, 17 MiB blocks": LARGE_BLOCKS,
    "stock, pipelined": PIPELINED,
    "stock, Reflow": {f"{REFLOW}.pin_main_thread": False, **WITHOUT_TIMER},
}
Figures = dict[str, Any]


@dataclass(frozen=True)
class Side:
    changes: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    # With a limit, it is launched under `nvmebench run`.
    ram_bytes: int | None = None


def tuned(changes: dict[str, Any], ram_bytes: int | None = None) -> Side:
    return Side(TUNED | changes, TUNED_ENV, ram_bytes)


@dataclass(frozen=True)
class Bench:
    job: str
    # It swaps there, and starts in the cgroup that these words lead to.
    folder: Path
    prefix: Sequence[str] = ()

    @property
    def guide(self) -> Side:
        return Side(GUIDES_SUB_GROUPS.get(self.job, {}))

    def config(self, side: Side) -> dict[str, Any]:
        config = guide_config(self.folder)
        if LAYERS[self.job]:  # Without Trainer, nothing fills in "auto".
            zero = {key: value for key, value in config["zero_optimization"].items() if value != "auto"}
            optimizer = {"type": "AdamW", "params": {"lr": 1e-4}}
            config = {
                "train_batch_size": 1,
                "bf16": {"enabled": True},
                "optimizer": optimizer,
                "zero_optimization": zero,
            }
        return dict(Job(json.loads(json.dumps(config)), None).changed(side.changes).config)

    def launch(self, side: Side, *flags: str) -> Figures:
        prefix = [*self.prefix, *(gpu_like.under_run(side.ram_bytes) if side.ram_bytes else ())]
        config, flags = self.config(side), ("--steps", "6", *flags)
        if layers := LAYERS[self.job]:
            figures = gpu_like.launch(self.folder, config, layers, *flags, "--digest", prefix=prefix, env=side.env)
        else:
            files = write_json(self.folder / "c.json", config), write_json(self.folder / "config.json", TRAINER_MODEL)
            figures = vars(real_jobs.run_job(self.folder, *files, flags, variables=side.env, prefix=prefix))
        if figures.get("error"):
            sys.exit(f"{side} failed: {figures['error']}")
        for name in ("zero_stage_3", "checkpoints", "out"):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        own = {key: value for key, value in side.changes.items() if TUNED.get(key) != value}
        limit = f"under run --ram {side.ram_bytes / GIB:.2f}G" if side.ram_bytes else "alone"
        print(f"  {figures['seconds']:.2f} s, {figures['peak'] / GIB:.2f} GiB, {limit}: {own}", file=sys.stderr)
        return figures

    def rounds(self, sides: dict[str, Side], count: int) -> dict[str, list[Figures]]:
        """In alternating order."""
        found: dict[str, list[Figures]] = {name: [] for name in sides}
        for number in range(count):
            for name in list(sides)[:: -1 if number % 2 else 1]:
                found[name].append(self.launch(sides[name]))
        return found


def _middle(launches: list[Figures], name: str) -> float:
    return float(median(launch[name] for launch in launches))


def _peak(launches: list[Figures]) -> int:
    return int(max(launch["peak"] for launch in launches))


def _gain(old: list[Figures], new: list[Figures]) -> str:
    gain = paired_gain([(a["seconds"], b["seconds"]) for a, b in zip(old, new, strict=True)])
    sizes = f"{_peak(new) / GIB:.2f} GiB against {_peak(old) / GIB:.2f}"
    return f"{gain.ratio:.2f}× ({gain.low:.2f}–{gain.high:.2f}) of {_middle(old, 'seconds'):.2f} s, in {sizes}"


def speed(bench: Bench, count: int) -> None:
    """The best stock config is chosen by single launches, and then measured again like all other sides."""
    half_bytes = bench.launch(bench.guide)["peak"] // 2
    tried = {name: bench.launch(tuned(changes)) for name, changes in STOCK.items()}
    fitting = [name for name in tried if tried[name]["peak"] <= half_bytes]
    best = min(fitting or tried, key=lambda name: tried[name]["seconds" if fitting else "peak"])
    found = bench.rounds({"guide": bench.guide, "run": tuned({}, half_bytes), best: tuned(STOCK[best])}, count)
    print(f"Against the guide's config: {_gain(found['guide'], found['run'])}")
    print(
        f"Against the best stock config within {half_bytes / GIB:.2f} GiB, {best}: {_gain(found[best], found['run'])}"
    )
    if LAYERS[bench.job]:
        digests = {launch["digest"] for launch in (*found["run"], *found[best])}
        print(f"Those two end with the same weights: {len(digests) == 1}")


def traffic(bench: Bench, _count: int) -> None:
    """Over all steps of a longer launch but its first three, so also those in which states move into or out of RAM."""
    least_bytes, parameters = bench.launch(tuned({}, 1))["peak"], PARAMETERS[bench.job]
    for room in (0.5, 0.9):
        steps = bench.launch(tuned({}, int(least_bytes + room * 12 * parameters)), "--steps", "43")["steps"][3:]
        share = mean(step["states_in_ram"] for step in steps) / (12 * parameters)
        moved = mean(step["read"] + step["written"] for step in steps) / parameters
        print(f"Bytes for each parameter: {moved:.2f}, where {share:.0%} in RAM would give {24 * (1 - share):.2f}")


def drive_use(bench: Bench, count: int) -> None:
    """With no states in RAM. A limited drive has its limit for reads and for writes apart, and a real one shares it."""
    uses, launches = [], []
    for _ in range(count):
        if bench.prefix:
            speeds = [LIMITED_BYTES_PER_SECOND] * 2
        else:
            best = nvmebench(bench.folder, "sweep", bench.folder, "--preset", "quick", "--allow-busy")[1]
            speeds = [best["read_bytes_per_second"], best["write_bytes_per_second"]]
        launches.append(figures := bench.launch(tuned({}, 1)))
        seconds = [figures[f"optimizer_{op}"] / each for op, each in zip(("read", "written"), speeds, strict=True)]
        uses.append((max if bench.prefix else sum)(seconds) / figures["optimizer_seconds"])
    moved = (_middle(launches, "read") + _middle(launches, "written")) / PARAMETERS[bench.job]
    print(f"The drive's use: {median(uses):.0%} ({min(uses):.0%}–{max(uses):.0%}), at {moved:.2f} bytes a parameter")


def all_in_ram(bench: Bench, count: int) -> None:
    found = bench.rounds({"cpu": tuned({f"{OPTIMIZER}.device": "cpu"}), "run": tuned({}, 2**40)}, count)
    print(f"With room for all states, against the optimizer on cpu: {_gain(found['cpu'], found['run'])}")


def peaks(bench: Bench, count: int) -> None:
    """Each launch has another limit, from just above what the job needs, and a cgroup with that limit.

    Half of them have malloc's own settings, with which the job needs more.
    """
    sides, shares = [replace(tuned({}, 1), env={}), tuned({}, 1)], []
    least_bytes = [bench.launch(side, "--save")["peak"] for side in sides]
    for number in range(count):
        limit_bytes = int(1.1 * least_bytes[number % 2] + 12 * PARAMETERS[bench.job] * number / count)
        side = replace(sides[number % 2], ram_bytes=limit_bytes)
        with gpu_like.memory_cgroup(limit_bytes + 256 * MIB) as prefix:
            shares.append(replace(bench, prefix=[*bench.prefix, *prefix]).launch(side, "--save")["peak"] / limit_bytes)
    print(f"The peak in {count} launches with a save: {min(shares):.1%} to {max(shares):.1%} of --ram")


def _check_curve(bench: Bench, result: Side, best: dict[str, Any]) -> None:
    """The ends and the middle of the report's line of step time against RAM, each by two launches."""
    run = open_stored(bench.folder / best["run"])
    curve = ram_curve(LaunchRanking(Candidates(run.plan), run.samples), best["key"], best["step_seconds"])
    for peak_bytes, seconds in curve[:: len(curve) // 2] if curve else ():
        launches = [bench.launch(replace(result, ram_bytes=int(peak_bytes / USABLE_SHARE))) for _ in range(2)]
        print(f"In {peak_bytes / GIB:.2f} GiB: {seconds:.2f} s predicted, {_middle(launches, 'seconds'):.2f} s taken")


def optimize(bench: Bench, count: int) -> None:
    """Within half of the guide's RAM. The result is applied, launched with its environment, and measured again."""
    half_bytes = bench.launch(bench.guide)["peak"] // 2
    config = write_json(bench.folder / "guide.json", bench.config(bench.guide))
    job = [sys.executable, gpu_like.SCRIPT, config, LAYERS[bench.job]]
    if not LAYERS[bench.job]:
        variables = {**real_jobs.launcher_variables(1), "RANK": 0, "LOCAL_RANK": 0}
        job = ["env", *(f"{name}={value}" for name, value in variables.items()), sys.executable, real_jobs.SCRIPT]
        job += [config, bench.folder / "config.json", "--steps", 8]
    seconds, best = nvmebench(bench.folder, "optimize", "--ram", half_bytes, "--", *job, prefix=bench.prefix)
    print(f"  {best['changes']} {best['env']}", file=sys.stderr)
    said = "{ratio:.2f}× ({low:.2f}–{high:.2f})".format(**best["gain"])
    print(f"optimize: `{best['verdict']}`, {said}, in {best['launches']} launches and {seconds:.0f} s")
    print("  Steps of {before[mean_step_seconds]:.2f} s and {after[mean_step_seconds]:.2f} s".format(**best))
    result = Side(bench.guide.changes | best["changes"], best["env"], half_bytes)
    found = bench.rounds({"guide": bench.guide, "result": result}, count)
    print(f"Measured again: {_gain(found['guide'], found['result'])}")
    _check_curve(bench, result, best)


PARTS = {part.__name__: part for part in (speed, traffic, drive_use, all_in_ram, peaks, optimize)}


@contextmanager
def _bench(job: str, directory: Path, *, is_limited: bool) -> Iterator[Bench]:
    with tempfile.TemporaryDirectory(dir=directory) as folder:
        if not is_limited:
            yield Bench(job, Path(folder))
            return
        size = 20 * PARAMETERS[job] + 4 * GIB
        with throttled_drive(folder, size=size, bytes_per_second=LIMITED_BYTES_PER_SECOND) as drive:
            yield Bench(job, drive.path, drive.prefix)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a directory on the drive to measure")
    parser.add_argument("job", choices=LAYERS)
    parser.add_argument("parts", nargs="+", choices=PARTS, help="traffic and drive_use need a GPU-like job")
    parser.add_argument("--limited", action="store_true", help="on a loop device that is limited to 1,000 MiB/s")
    parser.add_argument("--rounds", type=int, default=3, help="or, for the peaks, launches")
    given = parser.parse_args()
    with _bench(given.job, given.directory.absolute(), is_limited=given.limited) as bench:
        for part in given.parts:
            PARTS[part](bench, given.rounds)
            sys.stdout.flush()


if __name__ == "__main__":
    main()
