"""The picks of default sweeps against the leaders of a full grid at a job's size. Takes 7 minutes and writes 400 GiB.

All are measured again in shuffled rounds, by a script that moves three tensors of 400 MB at a time, like Adam's.
"""

import csv
import json
import sys
from pathlib import Path
from statistics import geometric_mean

from benchmarks.common import nvmebench, timed, work_folder
from nvmebench.search.stats import paired_gain

SWEEPS, LEADERS, ROUNDS = 3, 5, 14
AGAIN = """
import json, os, random, sys, time, torch
from nvmebench.aio_setting import Setting
from nvmebench.drive.workers.child.operator import load_aio
rounds, *keys = sys.argv[1:]
handles = {key: load_aio().aio_handle(*Setting.from_key(key).handle_arguments) for key in keys}
like = torch.empty(0, dtype=torch.int64)
tensors = [handles[keys[0]].new_cpu_locked_tensor(384 << 17, like).random_() for _ in range(3)]
def swap(handle, call, group):
    start = time.perf_counter()
    for number, tensor in enumerate(tensors):
        call(tensor, f"states-{group % 4}-{number}", 0)
    handle.wait()
    return time.perf_counter() - start
for group in range(4):
    swap(handles[keys[0]], handles[keys[0]].async_pwrite, group)
seconds = {key: [] for key in keys}
for group, key in enumerate(key for _ in range(int(rounds)) for key in random.sample(keys, len(keys))):
    handle = handles[key]
    seconds[key].append(swap(handle, handle.async_pread, group) + swap(handle, handle.async_pwrite, group))
print(json.dumps(seconds), flush=True)
os._exit(0)
"""


def leaders_of_the_grid(folder: Path) -> list[str]:
    grid = nvmebench(folder, "sweep", ".", "--strategy", "grid", "--io-size", "256M")[1]
    nvmebench(folder, "report", grid["run"], "--format", "csv")
    with Path(folder, grid["run"], "settings.csv").open(encoding="utf-8-sig") as file:
        return [row["setting"] for row in csv.DictReader(file)][:LEADERS]


def main() -> None:
    with work_folder(__doc__) as folder:
        bests = [nvmebench(folder, "sweep", ".")[1] for _ in range(SWEEPS)]
        leaders = leaders_of_the_grid(folder)
        keys = dict.fromkeys([*leaders, *(best[side]["key"] for best in bests for side in ("baseline", "challenger"))])
        printed = timed(sys.executable, "-c", AGAIN, ROUNDS, *keys, cwd=folder, env=bests[0]["env"])[1]
    seconds = json.loads(printed.splitlines()[-1])
    fastest = min(leaders, key=lambda key: geometric_mean(seconds[key]))

    def against_the_best(key: str) -> str:
        return f"{key}, {paired_gain(list(zip(seconds[fastest], seconds[key], strict=True)))}"

    print("The grid's leaders:", *map(against_the_best, leaders), sep="\n  ")
    for best in bests:
        print(f"{best['verdict']}: {against_the_best(best['key'])}")
        print(f"  Its challenger: {against_the_best(best['challenger']['key'])}")


if __name__ == "__main__":
    main()
