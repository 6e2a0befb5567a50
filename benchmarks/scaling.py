"""The parent's time and memory, and the report's time, for the default grid and for ten times as many settings.

The samples come from a synthetic drive, so that only the parent's own work is measured.
"""

import itertools
import time
import tracemalloc
from pathlib import Path
from statistics import median

from benchmarks.common import NVMEBENCH, timed, work_folder
from nvmebench.aio_setting import Setting
from nvmebench.units import GIB, KIB, MIB
from tests.support import drives
from tests.support.runs import store_run

BLOCKS = [step * 16 * KIB for step in (2, 3, 4, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64, 128, 256, 512)]
DEPTHS = (2, 3, 4, 6, 8, 12, 16, 32, 64, 128)
LARGE = [Setting(*values) for values in itertools.product(BLOCKS, DEPTHS, drives.THREADS, (False, True), (True, False))]


def measure(folder: Path, grid: list[Setting], scale: int) -> tuple[float, ...]:
    def search() -> drives.Outcome:
        return drives.search(drives.Plateau(1), 1, grid, seconds=180 * scale, write_bytes=24 * GIB * scale)

    search()
    start = time.process_time()
    outcome = search()
    seconds = time.process_time() - start
    tracemalloc.start()
    search()
    peak = tracemalloc.get_traced_memory()[1] / MIB
    tracemalloc.stop()
    run = store_run(folder / str(scale), outcome, grid)
    report = median(timed(*NVMEBENCH, "report", run)[0] for _ in range(3))
    return len(grid), len(outcome.session.samples), seconds, peak, report


def main() -> None:
    with work_folder(__doc__) as folder:
        small, large = measure(folder, drives.GRID, 1), measure(folder, LARGE, 10)
        timed(*NVMEBENCH, "sweep", ".", "--out", "real", cwd=folder)
        real = median(timed(*NVMEBENCH, "report", folder / "real")[0] for _ in range(3))
    names = ("settings", "samples", "search CPU seconds", "search peak MiB", "report seconds")
    for name, a, b in zip(names, small, large, strict=True):
        print(f"{name}: {a:.4g} and {b:.4g}, {b / a:.1f}×")
    print(f"report of a real default run: {real:.2f} s")


if __name__ == "__main__":
    main()
