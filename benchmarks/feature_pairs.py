"""Does `check` give an error for exactly those combinations of features on which the real DeepSpeed fails?

Each feature is tried in each placement. Then each two features that train by themselves are tried together, in the
placements of PAIRED, and so is each that fails with each of COMPANIONS.
Outcomes are kept in the file given, so that a second run only judges them again.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path
from typing import Any

from nvmebench.config.launchers.found import Launch
from nvmebench.findings import Finding, errors_in
from nvmebench.host.toolchain import child_environment
from nvmebench.zero.aio import target_version
from nvmebench.zero.checks import job_findings
from nvmebench.zero.job import Job

TRAIN_EACH = Path(__file__).parents[1] / "tests/zero/train_each.py"
ZERO = "zero_optimization"
OPTIMIZER, PARAM = f"{ZERO}.offload_optimizer", f"{ZERO}.offload_param"
Values = dict[str, Any]
# A placement, and then features.
Case = tuple[str, ...]

BASE: Values = {
    "train_micro_batch_size_per_gpu": 1,
    "bf16.enabled": True,
    "optimizer.type": "AdamW",
    "optimizer.params.lr": 0.001,
    f"{ZERO}.sub_group_size": 500_000,
    f"{ZERO}.reduce_bucket_size": 600_000,
    f"{ZERO}.allgather_bucket_size": 600_000,
    # Without a GPU, Reflow crashes in this timer.
    "timers.throughput.enabled": False,
    "timers.throughput.synchronized": False,
}


def placement(stage: int, optimizer: str = "", param: str = "") -> tuple[str, Values]:
    values: Values = {f"{ZERO}.stage": stage}
    for block, device in ((OPTIMIZER, optimizer), (PARAM, param)):
        values |= {f"{block}.device": device} if device else {}
        values |= {f"{block}.nvme_path": "."} if device == "nvme" else {}
    if param == "nvme":
        values |= {f"{PARAM}.max_in_cpu": 0, f"{PARAM}.buffer_size": 600_000}
    return f"{stage}/{optimizer or '-'}/{param or '-'}", values


# Named stage/optimizer/parameters.
PLACEMENTS = dict(
    [
        *(placement(stage, optimizer) for stage in (0, 1, 2) for optimizer in ("", "cpu")),
        placement(2, "nvme", "nvme"),
        *(placement(3, optimizer, param) for optimizer in ("", "cpu", "nvme") for param in ("", "cpu", "nvme")),
    ]
)
PAIRED = ("0/-/-", "1/-/-", "2/cpu/-", "3/-/-", "3/cpu/-", "3/nvme/nvme")

_FP16 = {"bf16.enabled": False, "fp16.enabled": True, "fp16.initial_scale_power": 2}
_MASTERS = {"bf16.bf16_master_weights_and_grads": True}
_UNTESTED = {"zero_allow_untested_optimizer": True}
_ZENFLOW = {
    f"{ZERO}.zenflow.{key}": value
    for key, value in {"select_strategy": "step", "select_interval": 2, "update_interval": 2}.items()
}
FEATURES: dict[str, Values] = {
    "fp32": {"bf16.enabled": False},
    "fp16": _FP16,
    "static fp16": {**_FP16, "fp16.loss_scale": 4},
    "fp16 masters": {**_FP16, "fp16.fp16_master_weights_and_grads": True},
    "bf16 masters": _MASTERS,
    "bf16 states": {**_MASTERS, "bf16.bf16_optimizer_states": True},
    "16-bit moments": {"optimizer.params.fp32_optimizer_states": False},
    **{f"{dtype} accumulation": {"data_types.grad_accum_dtype": dtype} for dtype in ("fp32", "bf16", "fp16")},
    **{f"{dtype} communication": {"communication_data_type": dtype} for dtype in ("fp32", "fp16")},
    "bf16 param_dtype": {"data_types.param_dtype": "bf16"},
    **{
        f"{dtype} autocast": {"torch_autocast.enabled": True, "torch_autocast.dtype": dtype}
        for dtype in ("bfloat16", "float16")
    },
    **{name: {"optimizer.type": name} for name in ("Adam", "Lion", "Adagrad", "Lamb", "Muon", "SGD")},
    "Muon unscattered": {"optimizer.type": "Muon", f"{ZERO}.reduce_scatter": False},
    "untested SGD": {"optimizer.type": "SGD", "optimizer.params.momentum": 0.9, **_UNTESTED},
    "untested Lamb": {"optimizer.type": "Lamb", **_UNTESTED},
    "untested RMSprop": {"optimizer.type": "RMSprop", **_UNTESTED},
    "torch_adam": {"optimizer.type": "AdamW", "optimizer.params.torch_adam": True},
    "no bias correction": {"optimizer.type": "AdamW", "optimizer.params.bias_correction": False},
    "pipeline_read": {f"{OPTIMIZER}.pipeline_read": True},
    "pipeline_write": {f"{OPTIMIZER}.pipeline_write": True},
    "fast_init": {f"{OPTIMIZER}.fast_init": True},
    "ratio": {f"{OPTIMIZER}.ratio": 0.5},
    "unpinned": {f"{OPTIMIZER}.pin_memory": False},
    "SuperOffload": {f"{OPTIMIZER}.super_offload": True},
    "Reflow": {f"{ZERO}.reflow.pin_main_thread": False},
    "ZenFlow": _ZENFLOW,
    "ZenFlow offloaded": {**_ZENFLOW, f"{ZERO}.zenflow.offload": True},
    "unscattered": {f"{ZERO}.reduce_scatter": False},
    "not contiguous": {f"{ZERO}.contiguous_gradients": False},
    "overlap_comm": {f"{ZERO}.overlap_comm": True},
    "no overlap_comm": {f"{ZERO}.overlap_comm": False},
    "round robin": {f"{ZERO}.round_robin_gradients": True},
    "no gradient norm": {f"{ZERO}.compute_grad_norm": False, "gradient_clipping": 0},
    "no norm with clipping": {f"{ZERO}.compute_grad_norm": False},
    "legacy_stage1": {f"{ZERO}.legacy_stage1": True},
    "odd allgather bucket": {f"{ZERO}.allgather_bucket_size": 600_001},
    "hpZ": {f"{ZERO}.zero_hpz_partition_size": 2},
    "quantized weights": {f"{ZERO}.zero_quantized_weights": True},
    "quantized gradients": {f"{ZERO}.zero_quantized_gradients": True},
    "MiCS": {f"{ZERO}.mics_shard_size": 1},
    "accumulation": {"gradient_accumulation_steps": 2},
    "clipping": {"gradient_clipping": 0.01},
    "prescaled": {"prescale_gradients": True},
    "predivided": {"gradient_predivide_factor": 2.0},
    "summed": {"gradient_allreduce_op": "sum"},
}
# These can make up for what a feature lacks by itself, so they are also paired with the features that fail.
COMPANIONS = ("fp32", "fp16", "unscattered", "overlap_comm", "torch_adam", "summed")
# Failures that say nothing about a real job on a GPU, by a part of their message.
UNDECIDED = ("had not been implemented on CPU backend", "fp16 overflowed")


@dataclass(frozen=True)
class Outcome:
    case: Case
    failure: str | None
    # Whether it trained after all when the model was built without zero.Init.
    only_zero_init: bool
    findings: list[Finding]

    @property
    def errors(self) -> list[Finding]:
        return errors_in(self.findings)

    @property
    def is_undecided(self) -> bool:
        # Lamb's real kernel refuses tensors in RAM, and its stand-in does not.
        offloads_lamb = "Lamb" in str(self.case) and "/-/" not in self.case[0] and not self.case[0].startswith("0")
        return any(part in self.failure for part in UNDECIDED) if self.failure else offloads_lamb

    @property
    def disagrees(self) -> bool:
        if self.only_zero_init:  # A config does not show how its model is built, so only a warning is right.
            return not self.is_undecided and (bool(self.errors) or "zero.Init" not in str(self.findings))
        return not self.is_undecided and bool(self.failure) != bool(self.errors)


def config_of(case: Case) -> Values:
    values = BASE | PLACEMENTS[case[0]]
    for name in case[1:]:
        values |= FEATURES[name]
    return dict(Job({}, None).changed(values).config)


def _can_be_paired(first: str, second: str) -> bool:
    one, other = FEATURES[first], FEATURES[second]
    is_within = one.items() <= other.items() or other.items() <= one.items()
    return not is_within and all(one[key] == other[key] for key in one.keys() & other.keys())


def outcomes_of(cases: Iterable[Case], record: Path) -> list[Outcome]:
    """Trains those that the record lacks, in a temporary folder beside it."""

    def recorded() -> dict[str, tuple[str | None, bool]]:
        lines = map(json.loads, record.read_text().splitlines() if record.exists() else ())
        return {json.dumps(line["config"], sort_keys=True): (line["failure"], line["only_zero_init"]) for line in lines}

    texts, failures = {case: json.dumps(config_of(case), sort_keys=True) for case in cases}, recorded()
    if new := [text for text in dict.fromkeys(texts.values()) if text not in failures]:
        with tempfile.TemporaryDirectory(dir=record.parent) as folder:
            command, given = [sys.executable, TRAIN_EACH, record.absolute()], f"[{','.join(new)}]"
            done = subprocess.run(
                command, input=given, text=True, cwd=folder, env=child_environment(), capture_output=True
            )
        if done.returncode:
            sys.exit(done.stderr[-3000:])
        failures = recorded()
    version, launch = target_version(), Launch(frameworks=("DeepSpeed",))
    return [
        Outcome(case, *failures[text], job_findings(Job(json.loads(text), version, launch)))
        for case, text in texts.items()
    ]


def _pairs(singles: list[Outcome]) -> Iterator[Case]:
    for place in PAIRED:
        trained = [each.case[1] for each in singles if each.case[0] == place and not each.failure]
        failed = [name for name in FEATURES if name not in trained]
        pairs = (*combinations(trained, 2), *product(failed, (name for name in COMPANIONS if name in trained)))
        yield from ((place, *pair) for pair in pairs if _can_be_paired(*pair))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", type=Path, help="a file for one DeepSpeed's outcomes, on a drive that it can swap to")
    parser.add_argument("--singles", action="store_true", help="only each feature in each placement")
    options = parser.parse_args()
    outcomes = outcomes_of(((place, name) for place in PLACEMENTS for name in FEATURES), options.record)
    if not options.singles:
        outcomes += outcomes_of(_pairs(outcomes), options.record)
    wrong = defaultdict(list)
    for each in (each for each in outcomes if each.disagrees):
        wrong[
            f"missed{each.only_zero_init * ' (zero.Init)'}: {each.failure}"
            if each.failure
            else f"false: {each.errors[0].as_line()}"
        ].append(each.case)
    for what, cases in sorted(wrong.items()):
        print(what, "\n   ", "; ".join(" + ".join(case) for case in cases))
    judged = [each for each in outcomes if not each.is_undecided]
    missed = sum(each.disagrees and not each.errors for each in judged)
    print(f"DeepSpeed {target_version()}: {len(outcomes)} configs, {len(outcomes) - len(judged)} undecided on a CPU.")
    print(f"Of the others {sum(bool(each.failure) for each in judged)} fail, and check misses {missed}.")
    print(f"It gives an error for {sum(each.disagrees for each in judged) - missed} that train.")


if __name__ == "__main__":
    main()
