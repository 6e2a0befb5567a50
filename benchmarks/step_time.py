"""Real steps of a GPU-like job with a sweep's pick, against ds_nvme_tune's at the same swap threshold.

Put what ds_nvme_tune printed into DIRECTORY/ds_nvme_tune.txt first. The job runs under DeepSpeed alone, and times
itself. Takes about ten minutes.
"""

from statistics import median

from benchmarks.common import gpu_like_config, nvmebench, work_folder
from nvmebench.commands.recommendation import read_recommendation
from nvmebench.search.stats import paired_gain
from nvmebench.units import MIB
from tests.support import gpu_like
from tests.support.jobs import write_json

LAYERS, STEPS, PAIRS = 36, 8, 14
# Both sides keep freed memory. Otherwise page faults are most of a step on the CPU, and of its noise.
MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def main() -> None:
    with work_folder(__doc__) as folder:
        theirs = read_recommendation(folder.parent / "ds_nvme_tune.txt").setting
        blocks = theirs.block_size if theirs.block_size > MIB else "128K,512K,1M"
        aio = {"block_size": theirs.swap_threshold_bytes}
        baseline = write_json(folder / "baseline.json", {**gpu_like_config(folder), "aio": aio})
        best = nvmebench(folder, "sweep", ".", "--block-size", blocks, "--config", baseline, "--workload", "stream")[1]
        print(f"ds_nvme_tune's pick: {theirs.key}\nOurs ({best['verdict']}): {best['key']}, {best['env']}", flush=True)
        sides = {"theirs": (theirs.as_dict(), {}), "ours": (best["aio"], best["env"])}
        seconds: dict[str, list[float]] = {name: [] for name in sides}
        for number in range(PAIRS):
            for name in sorted(sides, reverse=bool(number % 2)):
                config, env = {**gpu_like_config(folder), "aio": sides[name][0]}, {**MALLOC, **sides[name][1]}
                seconds[name].append(gpu_like.launch(folder, config, LAYERS, "--steps", STEPS, env=env)["seconds"])
            print(*(f"{name} {times[-1]:.3f} s" for name, times in seconds.items()), flush=True)
    gain = paired_gain(list(zip(seconds["theirs"], seconds["ours"], strict=True)))
    print(f"Ours steps {gain} as fast: {median(seconds['ours']):.2f} s against {median(seconds['theirs']):.2f} s.")


if __name__ == "__main__":
    main()
