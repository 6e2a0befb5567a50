"""Do our speeds hold up? Against a second measurement, against ds_io, and against fio (which must be installed)."""

import itertools
import json
import re
from pathlib import Path
from statistics import median

from benchmarks.common import nvmebench, only, timed, work_folder
from nvmebench.aio_setting import DEFAULTS, Setting
from nvmebench.host.limits import HUGE_PAGES_VALUE, HUGE_PAGES_VARIABLE
from nvmebench.search.stats import Gain, paired_gain
from nvmebench.units import GIB

PAIRS = 6
SIZE = "64M"


def ours(folder: Path, setting: Setting, env: dict[str, str] | None = None) -> dict[str, float]:
    """One process's speeds for one setting."""
    flags = (*only(setting), "--io-size", SIZE, "--write-budget", "1500M", "--no-huge-pages")
    challenger = nvmebench(folder, "sweep", ".", *flags, env=env)[1]["challenger"]
    return {op: challenger[f"{op}_bytes_per_second"] for op in ("read", "write")}


def poor_baseline(folder: Path) -> Setting:
    (folder / "poor.json").write_text('{"train_batch_size": 1, "aio": {"block_size": 32768, "queue_depth": 1}}')
    flags = ("--config", "poor.json", "--no-huge-pages")
    first = nvmebench(folder, "sweep", ".", *flags)[1]
    pick = Setting(**first["aio"])
    print(f"Against 32 KiB × depth 1: {first['verdict']}, {Gain(**first['gain'])}, with {pick}")
    for _ in range(3):
        again = nvmebench(folder, "sweep", ".", *flags, *only(pick))[1]
        print(f"  measured again in a new process: {again['verdict']}, {Gain(**again['gain'])}")
    return pick


def against_ds_io(folder: Path) -> None:
    def theirs(op: str) -> float:
        flags = ["--folder", ".", "--io_size", SIZE, "--block_size", "1M", "--queue_depth", "8", "--loops", "12"]
        output = timed("ds_io", *flags, *["--read"] * (op == "read"), cwd=folder)[1]
        return float(re.search(r"E2E \w+ Speed = (\S+)", output)[1]) * GIB

    pairs = [(ours(folder, DEFAULTS), {op: theirs(op) for op in ("read", "write")}) for _ in range(PAIRS)]
    for op in ("read", "write"):
        speeds = [(a[op], b[op]) for a, b in pairs]
        medians = " against ".join(f"{median(column) / GIB:.2f}" for column in zip(*speeds, strict=True))
        print(f"Our {op} speed over ds_io's: {paired_gain(speeds)}; {medians} GiB/s")


def against_fio(folder: Path, pick: Setting, env: dict[str, str]) -> None:
    """fio's buffers come from malloc, so the same variable gives both the same kind of pages."""

    def fio(op: str, block: str, depth: int, jobs: int) -> float:
        # Jobs run for a set time: ones that only overlap in part would add up to more than the drive gave.
        share = f"{64 // jobs}M"
        flags = f"--name=n --filename=fio.bin --direct=1 --ioengine=libaio --rw={op} --bs={block} --iodepth={depth}"
        flags += f" --size={share} --offset_increment={share} --numjobs={jobs} --group_reporting"
        flags += " --time_based --runtime=400ms --overwrite=1"
        output = timed("fio", *flags.split(), "--output-format=json", cwd=folder, env=env)[1]
        return json.loads(output)["jobs"][0][op]["bw_bytes"]

    grid = list(itertools.product(("128K", "1M", "8M"), (2, 8, 32), (1, 2)))
    for op in ("write", "read"):
        best = max(grid, key=lambda shape, op=op: fio(op, *shape))
        # fio's best is measured afresh, so that its luck does not count either.
        speeds = [(ours(folder, pick, env)[op], fio(op, *best)) for _ in range(4)]
        fio_speed = median(speed for _, speed in speeds) / GIB
        pages = "huge" if env else "ordinary"
        print(
            f"Pick's {op} speed over fio's best {best}, {pages} pages: {paired_gain(speeds)}; fio {fio_speed:.2f} GiB/s"
        )


def main() -> None:
    with work_folder(__doc__) as folder:
        pick = poor_baseline(folder)
        against_ds_io(folder)
        for env in ({}, {HUGE_PAGES_VARIABLE: HUGE_PAGES_VALUE}):
            against_fio(folder, pick, env)


if __name__ == "__main__":
    main()
