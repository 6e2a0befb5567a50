"""How much launches of one job differ on ordinary pages, and on huge ones. Takes 10 minutes.

The job is that of benchmarks.lasting, with DeepSpeed's default `aio` values.
"""

from statistics import median

from benchmarks.common import gpu_like_config, work_folder
from benchmarks.lasting import LAYERS
from nvmebench.host.limits import HUGE_PAGES_VALUE, HUGE_PAGES_VARIABLE
from tests.support.gpu_like import launch

PAIRS, STEPS = 10, 5
SIDES = {"ordinary": {}, "huge": {HUGE_PAGES_VARIABLE: HUGE_PAGES_VALUE}}


def main() -> None:
    seconds: dict[str, list[float]] = {side: [] for side in SIDES}
    with work_folder(__doc__) as folder:
        for pair in range(PAIRS):
            for side in sorted(SIDES, reverse=bool(pair % 2)):
                result = launch(folder, gpu_like_config(folder), LAYERS, "--steps", STEPS, env=SIDES[side])
                seconds[side].append(result["optimizer_seconds"])
    for side, own in seconds.items():
        launches = ", ".join(f"{one:.2f}" for one in sorted(own))
        print(f"On {side} pages the optimizer's part of a step took {median(own):.2f} s: {launches}")


if __name__ == "__main__":
    main()
