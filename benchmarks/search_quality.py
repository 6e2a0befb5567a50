"""How often the search is right, on synthetic drives with 10% noise and the default budgets.

python -m benchmarks.search_quality [--seeds 100] [--first-seed 200000]
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean

from nvmebench.aio_setting import Setting
from nvmebench.units import GIB
from tests.support import drives


def one_run(kind: type, seed: int) -> tuple[float, ...]:
    drive = kind(seed)
    outcome = drives.search(drive, seed, time_may_grow=True)
    comparison, spent = outcome.comparison, outcome.session.spent
    gain, size = comparison.gain, comparison.samples[0].request.size_bytes
    truth = drive.true_speed(Setting.from_key(comparison.keys["challenger"]), "read", size)
    return (
        outcome.shortfall <= 0.05,
        gain.improved,
        gain.low <= outcome.true_gain <= gain.high,
        abs(comparison.speeds("challenger")["read"] / truth - 1) <= 0.1,
        any(sample.request.drops for sample in outcome.journal),
        spent.seconds,
        spent.written_bytes / GIB,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=200_000)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    shares = ("Pick within 5%", "`improved`", "Interval holds the truth", "Read speed within 10%", "Saw a drop")
    print(f"| Drive | {' | '.join(shares)} | Seconds | GiB written |\n{'|---' * (len(shares) + 3)}|")
    with ProcessPoolExecutor() as pool:
        for kind in (
            *drives.SHAPED,
            drives.StallingHost,
            drives.NeedsDepth,
            drives.CloudDisk,
            *drives.LIMITED,
            drives.SpentCredit,
            drives.TwentyPercent,
            drives.Drive,
        ):
            runs = pool.map(one_run, [kind] * len(seeds), seeds)
            *found, seconds, written = (fmean(column) for column in zip(*runs, strict=True))
            print(f"| {kind.__name__} | {' | '.join(f'{x:.1%}' for x in found)} | {seconds:.0f} | {written:.1f} |")


if __name__ == "__main__":
    main()
