"""The speeds that a sweep reports, against those that `profile` sees in a real job. Needs root; takes 15 minutes.

The job is GPU-like, with 200M parameters and its optimizer on the drive, under DeepSpeed alone. Its speed is the
bytes of optimizer states over the time for which it waits for them. Each drive gets a plain sweep, and one for the job.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from benchmarks.common import gpu_like_config, nvmebench, work_folder
from nvmebench.units import GIB, MIB, format_size
from nvmebench.workload import OPS
from tests.support.gpu_like import SCRIPT
from tests.support.jobs import write_json
from tests.support.throttled import throttled_drive

# The job has written 16 GiB by its second timed step, so the median step comes after that.
LAYERS, STEPS = 48, 7


def profiled(folder: Path, config: dict[str, Any], env: dict[str, str], prefix: Sequence[str] = ()) -> dict[str, Any]:
    job = (sys.executable, SCRIPT, write_json(folder / "profiled.json", config), LAYERS, "--steps", 20)
    return nvmebench(folder, "profile", "--steps", STEPS, "--", *job, env=env, prefix=prefix)[1]


def speeds_of(profile: dict[str, Any]) -> dict[str, float]:
    states = (transfer for transfer in profile["transfers"] if transfer["kind"] == "optimizer state")
    return {transfer["op"]: transfer["moved_bytes"] / transfer["wait_seconds"] for transfer in states}


def one_drive(
    name: str,
    folder: Path,
    path: Path,
    model: str,
    prefix: Sequence[str] = (),
    afresh: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> None:
    config = gpu_like_config(path)
    for_the_job = ("--config", write_json(folder / "job.json", config), "--model", model)
    # The job is profiled again only if the two sweeps disagree.
    truths: dict[str, dict[str, float]] = {}
    for kind, flags in (("plain", ()), ("for the job", for_the_job)):
        with afresh():
            seconds, best = nvmebench(folder, "sweep", path, *flags, prefix=prefix)
        choice = f"{best['key']} {best['env']}"
        if choice not in truths:
            with afresh():
                truths[choice] = speeds_of(profiled(folder, {**config, "aio": best["aio"]}, best["env"], prefix))
        pairs = ((best[f"{op}_bytes_per_second"], truths[choice][op]) for op in reversed(OPS))
        speeds = (f"{said / MIB:,.0f} / {true / MIB:,.0f} = {said / true:.2f}" for said, true in pairs)
        costs = (format_size(best["sustained_over_bytes"]), f"{seconds:.0f} s", format_size(best["written_bytes"]))
        print(f"| {' | '.join((name, kind, *speeds, *costs))} | {choice}", flush=True)


def main() -> None:
    with work_folder(__doc__) as folder:
        model = profiled(folder, gpu_like_config(folder), {})["run"]
        print(
            "| Drive | Sweep | Read, MiB/s | Write, MiB/s | Held over | Took | Wrote |\n|---|---|---|---|---|---|---|"
        )
        one_drive("plain", folder, folder, model)
        with throttled_drive(folder, size="8G", bytes_per_second=1000 * MIB) as drive:
            one_drive("1,000 MiB/s", folder, drive.path, model, drive.prefix)
            name = "200 MiB/s after 16 GiB"
            one_drive(name, folder, drive.path, model, drive.prefix, lambda: drive.slowing_after(16 * GIB, 200 * MIB))


if __name__ == "__main__":
    main()
