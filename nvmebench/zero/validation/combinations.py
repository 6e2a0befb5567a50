"""Values that DeepSpeed takes one by one, and refuses together."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from nvmebench.config.document import KeyPath
from nvmebench.config.editor import DictEditor
from nvmebench.zero.job import OPTIMIZER, PARAM, STAGE, ZERO, Job, is_unresolved, number
from nvmebench.zero.schema import accepted_keys
from nvmebench.zero.unknowns import unless_unknown
from nvmebench.zero.validation.blocks import is_given
from nvmebench.zero.validation.problem import Problem, error

# Deprecated switches that DeepSpeed refuses beside the block that replaced them.
LEGACY_KEYS = {OPTIMIZER: "cpu_offload", PARAM: "cpu_offload_param"}
HPZ: KeyPath = (ZERO, "zero_hpz_partition_size")
_OLD_GATHER, _GATHER = "stage3_gather_fp16_weights_on_model_save", "gather_16bit_weights_on_model_save"
_MASTERS = (("fp16", "fp16_master_weights_and_grads"), ("bf16", "bf16_master_weights_and_grads"))
_STATES = ("bf16", "bf16_optimizer_states")


def _is_on(job: Job, path: KeyPath) -> bool:
    """For the switches that only some releases know."""
    return job.switch(False, *path) and path[-1] in accepted_keys(path[:-1])


def _fraction(job: Job, path: KeyPath, default: float) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        return float(job.get(*path))
    return default


def _deprecated(editor: DictEditor, job: Job) -> Iterator[Problem]:
    replaced = [(old, block[-1], "deprecated-offload-key") for block, old in LEGACY_KEYS.items()]
    replaced += [(_OLD_GATHER, new, "key-twice") for new in (_GATHER, f"stage3_{_GATHER}")]
    for old, new, code in replaced:
        if is_given(job.get(ZERO), old) and is_given(job.get(ZERO), new):
            seen = f"DeepSpeed refuses this deprecated key beside {new}."
            repair = None if job.get(ZERO, new) is None else partial(editor.remove, (ZERO, old))
            yield error((ZERO, old), seen, "Remove it.", repair, code=code)


def _precision(job: Job) -> Iterator[tuple[KeyPath, str, str]]:
    if job.switch(False, "fp16", "enabled") and job.switch(False, "bf16", "enabled"):
        yield ("fp16", "enabled"), "DeepSpeed refuses fp16 and bf16 together.", "Write false, to keep bf16."
    if _is_on(job, _STATES) and not job.switch(False, *_MASTERS[1]) and not job.is_unknown(*_MASTERS[1]):
        yield _STATES, f"This needs {_MASTERS[1][1]}.", "Write false, or turn that on too."
    is_dynamic = _fraction(job, ("fp16", "loss_scale"), 0) == 0 and not job.is_unknown("fp16", "loss_scale")
    for key in ("loss_scale_window", "min_loss_scale") if is_dynamic and _is_on(job, ("fp16", "enabled")) else ():
        if _fraction(job, ("fp16", key), 1) <= 0:
            fix = f"DeepSpeed's default is {accepted_keys(('fp16',))[key].default}."
            yield ("fp16", key), "With a dynamic loss scale, this must be above 0.", fix


def _by_stage(job: Job) -> Iterator[tuple[KeyPath, str, str]]:
    if job.stage != 3 and 0 <= _fraction(job, (*OPTIMIZER, "ratio"), 1) < 1:
        yield (*OPTIMIZER, "ratio"), "Only stage 3 offloads a part of the optimizer.", "Write 1.0."
    norm = (ZERO, "compute_grad_norm")
    if job.stage in (0, 3) and not job.switch(True, *norm) and norm[-1] in accepted_keys((ZERO,)):
        yield norm, "Only stages 1 and 2 can do without the gradients' norm.", "Write true."
    for path in _MASTERS:
        if job.stage == 0 and _is_on(job, path):
            yield path, "16-bit master weights need stage 1, 2 or 3.", "Write false."
    if job.stage == 3 and job.switch(True, ZERO, "reduce_scatter") and not job.is_unknown(ZERO, "reduce_scatter"):
        seen = "Stage 3 refuses to scale gradients before they are reduced, while reduce_scatter is on."
        if job.get("prescale_gradients") and not is_unresolved(job.get("prescale_gradients")):
            yield ("prescale_gradients",), seen, "Write false."
        if _fraction(job, ("gradient_predivide_factor",), 1) != 1:
            yield ("gradient_predivide_factor",), seen, "Write 1.0."


def _reflow(job: Job) -> Iterator[tuple[KeyPath, str, str]]:
    if not isinstance(job.get(ZERO, "reflow"), dict) or not accepted_keys((ZERO, "reflow")):
        return
    is_halved = any(_is_on(job, path) for path in _MASTERS)
    needs = {
        "stage 3": job.stage == 3,
        "an offloaded optimizer": job.offloads(OPTIMIZER) or job.may_swap(OPTIMIZER),
        "a ratio of 1.0": _fraction(job, (*OPTIMIZER, "ratio"), 1) == 1,
        "no zenflow": not isinstance(job.get(ZERO, "zenflow"), dict),
        "no super_offload": not job.switch(False, *OPTIMIZER, "super_offload"),
        "fp16 or bf16": job.element_bytes == 2 or (job.get("fp16"), job.get("bf16")) == (None, None),
        "32-bit master weights": not is_halved,
    }
    if unmet := [need for need, is_met in needs.items() if not is_met]:
        yield (ZERO, "reflow"), f"Reflow needs {' and '.join(unmet)}.", "Remove it, or change that."


def combination_problems(editor: DictEditor, job: Job) -> Iterator[Problem]:
    yield from _deprecated(editor, job)
    for path, seen, fix in (*_precision(job), *_reflow(job)):
        yield error(path, seen, fix, code="conflicting-values")
    by_stage = [error(path, seen, fix, code="conflicting-values") for path, seen, fix in _by_stage(job)]
    if job.swaps(PARAM) and (number(job.get(*HPZ)) or 1) > 1:
        seen = "hpZ keeps a second copy of the parameters, which DeepSpeed cannot put on NVMe: it crashes at start-up."
        by_stage.append(error(HPZ, seen, "Write 1, or offload the parameters to cpu.", code="hpz-with-nvme"))
    yield from (Problem(unless_unknown(problem.finding, job, [STAGE])) for problem in by_stage)
