"""Real ZeRO-Infinity step times, through `nvmebench verify`, and what huge pages cost in memory.

Put what ds_nvme_tune printed into DIRECTORY/ds_nvme_tune.txt first. Takes about ten minutes.
"""

import json
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from benchmarks.common import NVMEBENCH, nvmebench, work_folder
from nvmebench.host.limits import HUGE_PAGES_VALUE, HUGE_PAGES_VARIABLE
from nvmebench.host.toolchain import child_environment
from nvmebench.search.stats import Gain
from nvmebench.units import MIB


def write_config(folder: Path, name: str, **more: object) -> None:
    nvme = {"device": "nvme", "nvme_path": str(folder)}
    params = {**nvme, "max_in_cpu": 0, "buffer_size": 2048 * 2048, "buffer_count": 8}
    zero = {"stage": 3, "sub_group_size": 8_000_000, "offload_optimizer": nvme, "offload_param": params}
    (folder / name).write_text(json.dumps({"bf16": {"enabled": True}, "zero_optimization": zero, **more}))


def compare(folder: Path, title: str, *arguments: str) -> None:
    result = nvmebench(folder, "verify", *arguments)[1]
    sides = [result[side] for side in ("config", "against")]
    steps = " against ".join(f"{median(s['step_seconds']):.3f} s ({s['io_share']:.0%} I/O)" for s in sides)
    print(f"{title}: {result['verdict']}, {Gain(**result['gain'])}; {steps}; losses agree: {result['losses_agree']}")


def peak_mib(folder: Path, env: dict[str, str]) -> float:
    """The largest resident size of any training process."""
    command = [*NVMEBENCH, "verify", "defaults.json", "--pairs", "2", "--steps", "2"]
    process = psutil.Popen(
        command, cwd=folder, env=child_environment(env), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    peak = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max([peak, *(child.memory_info().rss for child in process.children())])
        time.sleep(0.05)
    return peak / MIB


def main() -> None:
    with work_folder(__doc__) as folder:
        for name in ("defaults.json", "theirs.json", "ours.json"):
            write_config(folder, name)
        write_config(folder, "poor.json", aio={"block_size": 32768, "queue_depth": 1})
        theirs = nvmebench(folder, "apply", folder.parent / "ds_nvme_tune.txt", "theirs.json", "--force")[1]
        best = nvmebench(folder, "sweep", ".")[1]
        ours = nvmebench(folder, "apply", "best.json", "ours.json", "--fresh")[1]
        print(f"ds_nvme_tune's pick: {theirs['aio']}\nours ({best['verdict']}): {ours['aio']}, {best['env']}")
        compare(folder, "defaults against 32 KiB × depth 1", "defaults.json", "--against", "poor.json")
        compare(folder, "defaults against themselves", "defaults.json", "--against", "defaults.json")
        compare(folder, "ds_nvme_tune's pick against defaults", "theirs.json", "--against", "defaults.json")
        compare(folder, "ours against defaults", "ours.json", "--against", "defaults.json", "--best", "best.json")
        plain, huge = peak_mib(folder, {}), peak_mib(folder, {HUGE_PAGES_VARIABLE: HUGE_PAGES_VALUE})
        print(f"peak resident memory: {plain:.0f} MiB on ordinary pages, {huge:.0f} MiB on huge pages")


if __name__ == "__main__":
    main()
