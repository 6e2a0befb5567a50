"""A job's step under `profile` over its step alone, by the job's own clock. Takes about five minutes.

Its tensors are just large enough to swap, so that it makes many transfers, each of which is watched.
"""

import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.common import NVMEBENCH, work_folder
from nvmebench.host.limits import HUGE_PAGES_VALUE, HUGE_PAGES_VARIABLE
from nvmebench.host.toolchain import child_environment
from nvmebench.search.stats import paired_gain
from tests.support.jobs import write_json, zero3

JOB = Path(__file__).parents[1] / "tests/profile/jobs/plain.py"
PAIRS, STEPS = 12, 24


def step_seconds(folder: Path, *, watched: bool) -> float:
    prefix = (*NVMEBENCH, "profile", "--steps", STEPS - 1, "--") if watched else ()
    command = (*prefix, sys.executable, JOB, "c.json", "--layers", 8, "--steps", STEPS + watched)
    # On ordinary pages, speeds differ much more from one process to the next.
    env = child_environment({HUGE_PAGES_VARIABLE: HUGE_PAGES_VALUE})
    done = subprocess.run(list(map(str, command)), cwd=folder, env=env, capture_output=True, text=True, check=True)
    ends = list(map(float, re.findall(r"(?m)^rank0: (\S+)", done.stderr)))
    return median(end - start for start, end in pairwise(ends[1:]))


def main() -> None:
    with work_folder(__doc__) as folder:
        write_json(folder / "c.json", zero3(folder))
        pairs = [
            {watched: step_seconds(folder, watched=watched) for watched in (bool(number % 2), not number % 2)}
            for number in range(PAIRS)
        ]
    alone, watched = ([pair[side] for pair in pairs] for side in (False, True))
    gain = paired_gain(list(zip(watched, alone, strict=True)))
    print(f"A step takes {median(alone):.4f} s alone and {median(watched):.4f} s watched: {gain}")


if __name__ == "__main__":
    main()
