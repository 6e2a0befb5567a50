"""`optimize --stock` on the real Trainer, against the config of Hugging Face's guide. Takes about two hours.

The parts `stage2` and `stage2-ranks` tune that guide's ZeRO-2 config under the `deepspeed` launcher, without `--stock`.
Each result is applied, and measured again by a script that shares no code with nvmebench.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchmarks.common import NVMEBENCH, nvmebench
from nvmebench import check_config
from nvmebench.findings import errors_in
from nvmebench.host.limits import HUGE_PAGES_VALUE, HUGE_PAGES_VARIABLE
from nvmebench.host.toolchain import child_environment
from nvmebench.search.stats import paired_gain
from nvmebench.units import GIB, MIB, counted
from nvmebench.zero.estimate import Estimate, Machine
from nvmebench.zero.fitting import buffer_changes
from nvmebench.zero.job import Job
from nvmebench.zero.models.reading import read_model
from tests.support.jobs import free_port, write_json
from tests.support.pretrained import save_llama
from tests.support.real_jobs import SCRIPT, Real, launcher_variables, run_job

_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "vocab_size",
    "num_attention_heads",
    "num_key_value_heads",
)
_TIED = {"tie_word_embeddings": True}
MODELS: dict[str, dict[str, Any]] = {
    # SmolLM2-135M. The priors of `optimize` were set with this one and the next.
    "llama": dict(zip(_KEYS, (576, 1536, 30, 49152, 9, 3), strict=True)) | _TIED,
    "qwen2": dict(zip(_KEYS, (768, 3072, 14, 32000, 12, 4), strict=True)) | _TIED,
    "gpt_neox": dict(zip(_KEYS, (1024, 4096, 9, 12000, 16, 16), strict=True)),
}
# For the many launches of the comparison with random configs.
SMALL, SMALL_LIMIT = {"model_type": "qwen2", **MODELS["qwen2"], "num_hidden_layers": 4, "vocab_size": 12000}, 1500 * MIB
PAIRS, RANDOM_CONFIGS, FINALISTS = 5, 40, 2
# The leaders lie close together, so they get more rounds and more steps.
FINAL_ROUNDS, FINAL_STEPS = 10, 14
INFERENCE_LAYERS = 32
# The width and the layers of a Llama of 61M parameters.
STAGE_2_SIZE = (768, 10)
STAGE_2_RANKS = {"stage2": 1, "stage2-ranks": 2}
# A process without any model, by `check`.
PROCESS_BYTES = 560 * MIB
Side = tuple[Path, dict[str, str]]


def guide_config(folder: Path) -> dict[str, Any]:
    offload = {"device": "nvme", "nvme_path": str(folder), "pin_memory": True}
    automatic = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
    zero = {"stage": 3, "offload_optimizer": offload, "offload_param": offload, **dict.fromkeys(automatic, "auto")}
    batch = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    return {
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
        "zero_optimization": zero,
        **dict.fromkeys(batch, "auto"),
    }


@dataclass(frozen=True)
class Case:
    folder: Path
    model: Path
    flags: tuple[str, ...]

    def run(self, side: Side) -> Real:
        real = run_job(self.folder, side[0], self.model, self.flags, variables=side[1])
        shutil.rmtree(self.folder / "zero_stage_3", ignore_errors=True)
        return real

    def launcher(self) -> list[object]:
        variables = (f"{name}={value}" for name, value in {**launcher_variables(1), "RANK": 0, "LOCAL_RANK": 0}.items())
        return ["env", *variables, sys.executable]

    def optimize(self, side: Side, *flags: object, stock: bool = True) -> tuple[Side, str]:
        job = ("--", *self.launcher(), SCRIPT, side[0], self.model, *self.flags)
        seconds, best = nvmebench(self.folder, "optimize", *["--stock"] * stock, *flags, *job, env=side[1])
        output = Path(best["run"]).with_suffix(".json").name
        nvmebench(self.folder, "apply", best["run"], side[0], "--fresh", "--output", output)
        zero = json.loads((self.folder / output).read_text())["zero_optimization"]
        said = "{ratio:.2f}× ({low:.2f}–{high:.2f})".format(**best["gain"]) if best["gain"] else "no challenger"
        device = (zero.get("offload_optimizer") or zero["offload_param"])["device"]
        print(f"  changes: {best['changes']} {best['env']}", file=sys.stderr)
        row = f"`{best['verdict']}`, {said} | {best['launches']} | {seconds:.0f} s | {device}"
        return (self.folder / output, best["env"]), row

    def compare(self, old: Side, *new: Side, count: int = PAIRS) -> list[str]:
        """In rounds of alternating order."""
        sides, rounds = [old, *new], []
        for number in range(count):
            order = range(len(sides))[:: -1 if number % 2 else 1]
            rounds.append(dict(zip(order, (self.run(sides[index]) for index in order), strict=True)))
        peaks = [max(each[index].peak for each in rounds) / GIB for index in range(len(sides))]
        gains = [paired_gain([(each[0].seconds, each[n].seconds) for each in rounds]) for n in range(1, len(sides))]
        step = median(each[0].seconds for each in rounds)
        return [
            f"{gain.ratio:.2f}× ({gain.low:.2f}–{gain.high:.2f}) of {step:.2f} s | {peak:.2f} of {peaks[0]:.2f} GiB"
            for gain, peak in zip(gains, peaks[1:], strict=True)
        ]


@dataclass(frozen=True)
class LauncherCase(Case):
    """Under the `deepspeed` launcher. A side with variables starts under `nvmebench run`, as advised."""

    ranks: int

    def launcher(self) -> list[object]:
        return ["deepspeed", f"--num_accelerators={self.ranks}", f"--master_port={free_port()}", "--no_local_rank"]

    def run(self, side: Side) -> Real:
        prefix = [*NVMEBENCH, "run", "--"] if side[1] else []
        words = list(map(str, (*prefix, *self.launcher(), SCRIPT, side[0], self.model, *self.flags)))
        # A rank that has written its result sometimes aborts as Python exits, so the exit code does not count.
        ended = subprocess.run(words, cwd=self.folder, env=child_environment(side[1]), capture_output=True, check=False)
        files = [self.folder / f"result{rank}.json" for rank in range(self.ranks)]
        if not all(map(Path.exists, files)):
            sys.exit(ended.stderr.decode(errors="replace"))
        results = [json.loads(file.read_text()) for file in files]
        for file in files:
            file.unlink()
        return Real(peak=sum(each["peak"] for each in results), seconds=fmean(each["seconds"] for each in results))


def random_side(case: Case, guide: Path, draws: random.Random, number: int) -> Side | None:
    """One that `check` would let run, and that it does not predict to be far above the limit."""
    blocks = {f"offload_{name}.device": draws.choice(["cpu", "nvme"]) for name in ("param", "optimizer")}
    zero = {
        "sub_group_size": int(10 ** draws.uniform(6.5, 8.5)),
        "reduce_bucket_size": int(10 ** draws.uniform(5, 8)),
        "stage3_prefetch_bucket_size": draws.choice([0, 10**6, 10**7, 5 * 10**7]),
        "stage3_max_reuse_distance": draws.choice([0, 10**9]),
        "offload_optimizer.buffer_count": draws.choice([4, 4, 6, 8]),
        "offload_param.max_in_cpu": draws.choice([0, 5 * 10**7, 10**9]),
        "offload_param.buffer_size": 1,
        **blocks,
    }
    aio = {"block_size": MIB << draws.randrange(6), "queue_depth": draws.choice([4, 8, 32, 128])}
    aio["intra_op_parallelism"] = draws.choice([1, 2, 4])
    changes = {
        f"{top}.{key}": value for top, of in (("zero_optimization", zero), ("aio", aio)) for key, value in of.items()
    }
    job = Job(json.loads(guide.read_text()), None, model=read_model(str(case.model))).changed(changes)
    job = job.changed(buffer_changes(job))
    path = write_json(case.folder / f"random{number}.json", job.config)
    if Estimate(job, Machine(ram_bytes=SMALL_LIMIT)).least_ram_bytes > 1.05 * SMALL_LIMIT or errors_in(
        check_config(path, model=case.model).findings
    ):
        return None
    return path, {HUGE_PAGES_VARIABLE: HUGE_PAGES_VALUE} if draws.random() < 0.5 else {}


def against_random(case: Case, guide: Path, optimized: Side) -> None:
    """The best of many single launches is flattered, so the leaders are measured again."""
    draws, found = random.Random(1), list[tuple[float, Side]]()
    while len(found) < RANDOM_CONFIGS:
        side = random_side(case, guide, draws, len(found))
        if side and not (real := case.run(side)).error and real.peak <= SMALL_LIMIT:
            found.append((real.seconds, side))
    found.sort(key=lambda each: each[0])
    print(f"Random configs: {found[0][0]:.2f} s to {found[-1][0]:.2f} s, median {found[len(found) // 2][0]:.2f} s")
    leaders, longer = [side for _, side in found[:FINALISTS]], (*case.flags, "--steps", str(FINAL_STEPS))
    rows = replace(case, flags=longer).compare(optimized, *leaders, count=FINAL_ROUNDS)
    for (path, env), row in zip(leaders, rows, strict=True):
        print(f"A leader among them, against optimize's: {row}", flush=True)
        print(f"  {json.dumps(json.loads(path.read_text()))} {env}", file=sys.stderr)


def training(folder: Path, name: str, flags: tuple[str, ...], limits: list[str]) -> None:
    case = Case(folder, write_json(folder / "config.json", {"model_type": name, **MODELS[name]}), flags)
    guide: Side = (write_json(folder / "guide.json", guide_config(folder)), {})
    results = {limit: case.optimize(guide, *(() if limit == "none" else ("--ram", limit))) for limit in limits}
    measured = case.compare(guide, *(side for side, _ in results.values()))
    for (limit, (_, said)), again in zip(results.items(), measured, strict=True):
        print(f"| {name} | {limit} | {said} | {again} |", flush=True)


def small(folder: Path, flags: tuple[str, ...]) -> None:
    case = Case(folder, write_json(folder / "config.json", SMALL), flags)
    guide: Side = (write_json(folder / "guide.json", guide_config(folder)), {})
    optimized, said = case.optimize(guide, "--ram", SMALL_LIMIT)
    print(f"| small qwen2 | 1500M | {said} | | |", flush=True)
    print(f"| the same, optimized | 1500M | {case.optimize(optimized, '--ram', SMALL_LIMIT)[1]} | | |", flush=True)
    against_random(case, guide[0], optimized)


def inference(folder: Path) -> None:
    shape = {"model_type": "gpt_neox", **MODELS["gpt_neox"], "num_hidden_layers": INFERENCE_LAYERS}
    case = Case(folder, write_json(folder / "config.json", shape), ("--inference", "--steps", "12"))
    zero = {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": str(folder)}}
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": zero}
    check_config(write_json(folder / "guide.json", config), model=case.model, inference=True, fix=True)
    guide: Side = (folder / "guide.json", {})
    limit = PROCESS_BYTES + read_model(str(case.model)).parameters
    side, said = case.optimize(guide, "--ram", limit)
    print(f"| gpt_neox, inference | {limit / GIB:.2f}G | {said} | {case.compare(guide, side)[0]} |", flush=True)


def stage_2(folder: Path, flags: tuple[str, ...], ranks: int) -> None:
    model = save_llama(folder / "llama", *STAGE_2_SIZE) / "config.json"
    case = LauncherCase(folder, model, (*flags, "--pretrained"), ranks)
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": True}, "overlap_comm": True}
    zero |= dict.fromkeys(("allgather_bucket_size", "reduce_bucket_size"), 2 * 10**8)
    guide: Side = (write_json(folder / "guide.json", guide_config(folder) | {"zero_optimization": zero}), {})
    side, said = case.optimize(guide, stock=False)
    print(f"| llama, stage 2, {counted(ranks, 'rank')} | none | {said} | {case.compare(guide, side)[0]} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a directory on the drive to measure")
    parser.add_argument("parts", nargs="*", default=[*MODELS, "inference", "small", *STAGE_2_RANKS])
    parser.add_argument("--tokens", default="32", help="in a training step; a CPU that emulates bf16 is slow at 32")
    parser.add_argument("--ram", nargs="+", default=["3G", "none"], help="the limits for the three architectures")
    given = parser.parse_args()
    flags = ("--tokens", given.tokens, "--steps", "6")
    print(
        "| Model | `--ram` | It said | Launches | Took | Optimizer on | Measured again | Peak RAM |\n"
        + "|---" * 8
        + "|"
    )
    for name in given.parts:
        with tempfile.TemporaryDirectory(dir=given.directory.absolute()) as folder:
            if name in MODELS:
                training(Path(folder), name, flags, given.ram)
            elif name in STAGE_2_RANKS:
                stage_2(Path(folder), flags, STAGE_2_RANKS[name])
            else:
                {"inference": inference, "small": partial(small, flags=flags)}[name](Path(folder))


if __name__ == "__main__":
    main()
