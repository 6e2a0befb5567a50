"""Reported speeds and gains over the true ones, on throttled loop devices. Needs root; takes about 13 minutes.

The truth is the same setting's `aio_handle` calls, back to back for four seconds, on the same kind of pages.
Its tensor has the size of a job's: one of a few MiB would lie only partly on huge pages, and need more requests.
"""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.common import NVMEBENCH, timed, work_folder
from nvmebench.drive.job_scale import TENSOR_BYTES
from nvmebench.units import KIB, MIB
from tests.support.jobs import write_json, zero3
from tests.support.throttled import throttled_drive

STREAM = """
import os, sys, time, torch
from nvmebench.aio_setting import Setting
from nvmebench.drive.workers.child.operator import load_aio
handle = load_aio().aio_handle(*Setting.from_key(sys.argv[2]).handle_arguments)
tensor = handle.new_cpu_locked_tensor(int(sys.argv[3]), torch.empty(0, dtype=torch.uint8)).random_()
for call in (handle.sync_pwrite, handle.sync_pread):
    call(tensor, sys.argv[1], 0)
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < 4:
        count += call(tensor, sys.argv[1], 0)
    print(count * len(tensor) / (time.perf_counter() - start), flush=True)
os.unlink(sys.argv[1])
os._exit(0)
"""
CLOUD, REQUESTS = (3000, 125 * MIB), (500, None)
CASES = [
    (CLOUD, []),
    (CLOUD, ["--time-budget", "30s"]),
    (CLOUD, ["--write-budget", "1500M", "--io-size", "8M"]),
    ((16000, 1000 * MIB), []),
    (REQUESTS, []),
    (REQUESTS, ["--time-budget", "30s", "--io-size", "8M", "--no-huge-pages"]),
    (REQUESTS, ["--config", "128K.json", "--workload", "stream", "--no-huge-pages"]),
]


def true_speeds(drive: Any, best: dict[str, Any], key: str) -> dict[str, float]:
    words = (*drive.prefix, sys.executable, "-c", STREAM, drive.path / "truth", key, TENSOR_BYTES)
    printed = timed(*words, env=best["env"])[1].split()[-2:]
    return dict(zip(("write", "read"), map(float, printed), strict=True))


def one_case(folder: Path, limits: tuple[int, int | None], flags: list[str]) -> str:
    with throttled_drive(folder, size="2G", iops=limits[0], bytes_per_second=limits[1]) as drive:
        write_json(folder / "128K.json", zero3(drive.path, aio={"block_size": 128 * KIB}))
        seconds, printed = timed(*drive.prefix, *NVMEBENCH, "sweep", drive.path, *flags, "--json", cwd=folder)
        best = json.loads(printed)
        truth = {side: true_speeds(drive, best, best[side]["key"]) for side in ("baseline", "challenger")}
    chosen = truth["challenger" if best["verdict"] == "improved" else "baseline"]
    old, new = (sum(1 / speed for speed in speeds.values()) for speeds in truth.values())
    speeds = (f"{best[f'{op}_bytes_per_second'] / MIB:.0f} / {chosen[op] / MIB:.0f}" for op in ("read", "write"))
    name = f"{limits[0]:,} IOPS" + (f", {limits[1] // MIB} MiB/s" if limits[1] else "")
    cells = (name, " ".join(flags), *speeds, f"{best['gain']['ratio']:.2f} / {old / new:.2f}", f"{seconds:.0f} s")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    with work_folder(__doc__) as folder:
        print("| Limits | Flags | Read, MiB/s | Write, MiB/s | Gain | Took |\n|---|---|---|---|---|---|")
        for limits, flags in CASES:
            print(one_case(folder, limits, flags), flush=True)


if __name__ == "__main__":
    main()
