"""How often the search is right, on synthetic drives with 10% noise and the default budgets.

python -m benchmarks.search_quality [--seeds 200] [--first-seed 200000]
"""

import argparse
import math
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean, median
from unittest.mock import patch

from nvmebench.aio_setting import Setting
from nvmebench.search.race import Race
from nvmebench.search.ranking import Ranking
from nvmebench.search.session import Session
from nvmebench.units import GIB
from tests.support import drives


class SuccessiveHalving(Race):
    """The textbook method, with no model, on the same budget of trials: each round halves the field by its medians.

    Reads cost no wear, so it too screens everything with one read, and starts with as many as the trials allow.
    """

    winner = ""

    def run(self, most_trials: int | None = None) -> None:
        session, field = self._session, [one for one in self._candidates if one != self._baseline]
        trials = int(min(most_trials, session.costs.of_trial(self._size).times_in(session.left - self._reserve)))
        self._round("screen", 0, field, self._screening_ops, self._reserve)
        count = min(len(field), max(2, trials // 3))
        field = sorted(field, key=lambda one: self._cost(session, one.key))[:count]
        rounds = max(1, math.ceil(math.log2(count)))
        number = 0
        for done in range(rounds):
            repeats = max(1, trials // (rounds - done) // len(field))
            for number in range(number + 1, number + 1 + repeats):  # noqa: B020
                self._round("race", number, field, self._ops, self._reserve)
            trials -= repeats * len(field)
            field = sorted(field, key=lambda one: self._cost(session, one.key))[: math.ceil(len(field) / 2)]
        SuccessiveHalving.winner = field[0].key

    def _cost(self, session: Session, key: str) -> float:
        own = [sample for sample in session.taken("screen", "race") if sample.request.key == key]
        ops = {sample.request.op for sample in own}
        return sum(median(s.cost for s in own if s.request.op == op) for op in ops) if own else math.inf


def halving_is_near(kind: type, seed: int) -> bool:
    with (
        patch("nvmebench.drive.stages.Race", SuccessiveHalving),
        patch.object(Ranking, "challenger", lambda *_: SuccessiveHalving.winner),
    ):
        return drives.search(kind(seed), seed).shortfall <= 0.05


def one_run(kind: type, seed: int) -> tuple[float, ...]:
    drive = kind(seed)
    outcome = drives.search(drive, seed)
    comparison, spent = outcome.comparison, outcome.session.spent
    gain, size = comparison.gain, comparison.samples[0].request.size_bytes
    truth = drive.true_speed(Setting.from_key(comparison.keys["challenger"]), "read", size)
    return (
        outcome.shortfall <= 0.05,
        halving_is_near(kind, seed),
        gain.improved,
        gain.low <= outcome.true_gain <= gain.high,
        abs(comparison.speeds("challenger")["read"] / truth - 1) <= 0.1,
        spent.seconds,
        spent.written_bytes / GIB,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=200_000)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    shares = ("Pick within 5%", "By halving", "`improved`", "Interval holds the truth", "Read speed within 10%")
    print(f"| Drive | {' | '.join(shares)} | Seconds | GiB written |\n{'|---' * (len(shares) + 3)}|")
    with ProcessPoolExecutor() as pool:
        for kind in (*drives.SHAPED, drives.CloudDisk, *drives.LIMITED, drives.TwentyPercent, drives.Drive):
            runs = pool.map(one_run, [kind] * len(seeds), seeds)
            *found, seconds, written = (fmean(column) for column in zip(*runs, strict=True))
            print(f"| {kind.__name__} | {' | '.join(f'{x:.1%}' for x in found)} | {seconds:.0f} | {written:.1f} |")


if __name__ == "__main__":
    main()
