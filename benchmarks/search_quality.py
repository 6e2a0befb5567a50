"""How often the search is right, on synthetic drives with 10% noise and the default budgets.

python -m benchmarks.search_quality [--seeds 200] [--first-seed 100000]
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean

from nvmebench.units import GIB
from tests.support import drives


def one_run(kind: type, seed: int) -> tuple[bool, bool, bool, float, float]:
    outcome = drives.search(kind(seed), seed)
    gain, spent = outcome.comparison.gain, outcome.session.spent
    covered = gain.low <= outcome.true_gain <= gain.high
    return outcome.shortfall <= 0.05, gain.improved, covered, spent.seconds, spent.written_bytes / GIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=100_000)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    print("| Drive | Pick within 5% | `improved` | Interval holds the truth | Seconds | GiB written |")
    print("|---|---|---|---|---|---|")
    with ProcessPoolExecutor() as pool:
        for kind in (*drives.SHAPED, drives.CloudDisk, drives.TwentyPercent, drives.Drive):
            runs = list(pool.map(one_run, [kind] * len(seeds), seeds))
            near, improved, covered, seconds, written = (fmean(column) for column in zip(*runs, strict=True))
            print(f"| {kind.__name__} | {near:.1%} | {improved:.1%} | {covered:.1%} | {seconds:.0f} | {written:.1f} |")


if __name__ == "__main__":
    main()
