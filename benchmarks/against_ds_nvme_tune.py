"""The default sweep against default ds_nvme_tune: time, and bytes written as the drive counted them.

Takes about a quarter of an hour and writes about 130 GiB. ds_nvme_tune's pick is printed for benchmarks.step_time.
"""

import os
from pathlib import Path
from statistics import median

from benchmarks.common import NVMEBENCH, nvmebench, timed, work_folder
from nvmebench.host.activity import read_counters
from nvmebench.host.drives import describe_drive
from nvmebench.units import GIB


def measure(folder: Path, *command: object) -> tuple[float, float, str]:
    device = describe_drive(folder).counted_device
    os.sync()
    before = read_counters(device)
    seconds, output = timed(*command, cwd=folder)
    os.sync()
    return seconds, (read_counters(device).written_bytes - before.written_bytes) / GIB, output


def main() -> None:
    with work_folder(__doc__) as folder:
        nvmebench(folder, "doctor")  # Compiles the operator.
        quick, default = [], []
        for turn in range(3):
            quick.append(measure(folder, *NVMEBENCH, "sweep", ".", "--preset", "quick"))
            default.append(measure(folder, *NVMEBENCH, "sweep", "."))
            if turn == 1:
                theirs = measure(folder, "ds_nvme_tune", "--nvme_dir", ".")
    print(theirs[2][theirs[2].index("Best performance") :])
    print(f"ds_nvme_tune: {theirs[0]:.0f} s, {theirs[1]:.1f} GiB")
    for name, runs in (("sweep --preset quick", quick), ("sweep", default)):
        seconds, written = (median(run[column] for run in runs) for column in (0, 1))
        each = ", ".join(f"{run[0]:.1f}" for run in runs)
        print(f"{name}: {seconds:.1f} s ({each}), {written:.2f} GiB")
        print(f"  1/{theirs[0] / seconds:.1f} of the time, 1/{theirs[1] / written:.2f} of the bytes")
        print("\n".join(f"  {line}" for run in runs for line in run[2].splitlines() if "interval" in line))


if __name__ == "__main__":
    main()
