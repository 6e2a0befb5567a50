"""What `recheck` says straight after a sweep, and how often it catches a loss of 30%. Needs root; takes 18 minutes."""

import json
import subprocess
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.common import NVMEBENCH, work_folder
from nvmebench.host.toolchain import child_environment
from nvmebench.units import GIB, MIB
from tests.support.throttled import throttled_drive

IOPS, BYTES_PER_SECOND, LEFT = 3000, 125 * MIB, 0.7
SWEEPS, TRIES_EACH = 20, 4


def run(folder: Path, prefix: Sequence[str], *words: object) -> dict[str, Any]:
    start, command = time.perf_counter(), [*prefix, *NVMEBENCH, *map(str, words), "--json"]
    done = subprocess.run(command, cwd=folder, env=child_environment(), capture_output=True, text=True)
    result = json.loads(done.stdout)
    assert done.returncode == (result.get("verdict") == "slower"), done.stderr
    return {**result, "seconds": time.perf_counter() - start}


def main() -> None:
    tries = defaultdict(list)
    with work_folder(__doc__) as folder:
        for _ in range(SWEEPS):
            tries["Plain, unchanged"].append(run(folder, (), "recheck", run(folder, (), "sweep", folder)["run"]))
            print(tries["Plain, unchanged"][-1]["verdict"], tries["Plain, unchanged"][-1]["gain"], flush=True)
        with throttled_drive(folder, size="1G", iops=IOPS, bytes_per_second=BYTES_PER_SECOND) as drive:
            reference = run(folder, drive.prefix, "sweep", drive.path, "--time-budget", "60s")["run"]
            for _ in range(TRIES_EACH):
                for name, share in (("Limited, unchanged", 1), ("Limited, 30% lower", LEFT)):
                    drive.limit(share * IOPS, share * BYTES_PER_SECOND)
                    tries[name].append(run(folder, drive.prefix, "recheck", reference))
    print("| Drive | Verdicts | Ratios | Seconds | GiB written, at most |\n|---|---|---|---|---|")
    for name, found in tries.items():
        verdicts = ", ".join(f"{n} `{verdict}`" for verdict, n in Counter(one["verdict"] for one in found).items())
        ratios, seconds = [one["gain"]["ratio"] for one in found if one["gain"]], [one["seconds"] for one in found]
        written = max(one["written_bytes"] for one in found) / GIB
        print(
            f"| {name} | {verdicts} | {min(ratios):.2f}–{max(ratios):.2f} "
            f"| {median(seconds):.0f}, at most {max(seconds):.0f} | {written:.2f} |"
        )


if __name__ == "__main__":
    main()
