"""`nvmebench --help` and `apply` against `python -c "import torch"`, alternating."""

import sys
from statistics import median

from benchmarks.common import NVMEBENCH, timed, work_folder

CONFIG = '{"train_batch_size": 8, "zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}'


def main() -> None:
    with work_folder(__doc__) as folder:
        timed(*NVMEBENCH, "sweep", ".", "--preset", "quick", "--no-huge-pages", cwd=folder)
        commands = {
            "import torch": (sys.executable, "-c", "import torch"),
            "--help": (*NVMEBENCH, "--help"),
            "apply": (*NVMEBENCH, "apply", "best.json", "config.json", "--fresh"),
        }
        times: dict[str, list[float]] = {name: [] for name in commands}
        for _ in range(11):
            (folder / "config.json").write_text(CONFIG)
            for name, command in commands.items():
                times[name].append(timed(*command, cwd=folder)[0])
    for name, seconds in times.items():
        print(f"{name}: {median(seconds):.3f} s, {median(seconds) / median(times['import torch']):.2f} of import torch")


if __name__ == "__main__":
    main()
