"""Values that DeepSpeed takes one by one, and refuses together."""

from collections.abc import Iterator

from nvmebench.config.keys import name_of, parent_of
from nvmebench.findings import Finding
from nvmebench.zero.checks.findings import error, unless_unknown
from nvmebench.zero.checks.values import is_given
from nvmebench.zero.job import Job, is_unresolved, number
from nvmebench.zero.keys import (
    HALVED_MASTERS,
    HALVED_MOMENTS,
    HPZ,
    LEGACY_KEYS,
    OPTIMIZER,
    PARAM,
    RATIO,
    REFLOW,
    STAGE,
    ZENFLOW,
    ZERO,
)
from nvmebench.zero.schema import accepted_keys, in_runtime

_OLD_GATHER, _GATHER = "stage3_gather_fp16_weights_on_model_save", "gather_16bit_weights_on_model_save"
_REDUCTION = "gradient_allreduce_op"
# The spellings that DeepSpeed takes for a type, each also with "torch." before it.
_DTYPES = {"fp16": ("float16", "half"), "bf16": ("bfloat16",), "fp32": ("float32", "float")}


def is_on(job: Job, key: str) -> bool:
    """For the switches that only some releases know."""
    return job.switch(key) and name_of(key) in accepted_keys(parent_of(key))


def dtype_at(job: Job, key: str) -> str | None:
    """One of "fp16", "bf16" and "fp32", or None for anything else."""
    given = str(job.get(key)).removeprefix("torch.")
    return next((name for name, others in _DTYPES.items() if given in (name, *others)), None)


def precision_of(job: Job) -> str | None:
    """Of the parameters: "fp16", "bf16" or "fp32". None where a launcher decides it, and --dtype does not tell."""
    stated = job.stated_precision
    is_open = stated == "auto" or (stated is None and job.launcher.frameworks != ("DeepSpeed",))
    return job.flags.dtype if is_open else stated or "fp32"


def _deprecated(job: Job) -> Iterator[Finding]:
    replaced = [(name_of(old), name_of(block), "deprecated-offload-key") for block, old in LEGACY_KEYS.items()]
    replaced += [(_OLD_GATHER, new, "key-twice") for new in (_GATHER, f"stage3_{_GATHER}")]
    for old, new, code in replaced:
        if is_given(job.get(ZERO), old) and is_given(job.get(ZERO), new):
            seen = f"DeepSpeed refuses this deprecated key beside {new}."
            repair = None if job.get(f"{ZERO}.{new}") is None else {f"{ZERO}.{old}": None}
            yield error(f"{ZERO}.{old}", seen, "Remove it.", repair, code=code)


def _precision(job: Job) -> Iterator[tuple[str, str, str]]:
    if job.switch("fp16.enabled") and job.switch("bf16.enabled"):
        yield "fp16.enabled", "DeepSpeed refuses fp16 and bf16 together.", "Write false, to keep bf16."
    if is_on(job, HALVED_MOMENTS) and not job.switch(HALVED_MASTERS[1]) and not job.is_unknown(HALVED_MASTERS[1]):
        yield HALVED_MOMENTS, f"This needs {name_of(HALVED_MASTERS[1])}.", "Write false, or turn that on too."
    is_dynamic = job.fraction("fp16.loss_scale", 0) == 0 and not job.is_unknown("fp16.loss_scale")
    for key in ("loss_scale_window", "min_loss_scale") if is_dynamic and is_on(job, "fp16.enabled") else ():
        if job.fraction(f"fp16.{key}", 1) <= 0:
            fix = f"DeepSpeed's default is {accepted_keys('fp16')[key].default}."
            yield f"fp16.{key}", "With a dynamic loss scale, this must be above 0.", fix


def _by_stage(job: Job) -> Iterator[tuple[str, str, str]]:
    if job.stage != 3 and 0 <= job.fraction(RATIO, 1) < 1:
        yield RATIO, "Only stage 3 offloads a part of the optimizer.", "Write 1.0."
    norm = f"{ZERO}.compute_grad_norm"
    if job.stage in (0, 3) and not job.switch(norm, default=True) and name_of(norm) in accepted_keys(ZERO):
        yield norm, "Only stages 1 and 2 can do without the gradients' norm.", "Write true."
    for key in HALVED_MASTERS:
        if job.stage == 0 and is_on(job, key):
            yield key, "16-bit master weights need stage 1, 2 or 3.", "Write false."
    is_summed = job.get(_REDUCTION) == "sum" and in_runtime("config.py", _REDUCTION)
    if is_summed and (job.stage == 3 or isinstance(job.get(ZENFLOW), dict)):
        yield _REDUCTION, "Neither stage 3 nor ZenFlow can sum the gradients.", "Remove it."
    scatters = job.switch(f"{ZERO}.reduce_scatter", default=True) and not job.is_unknown(f"{ZERO}.reduce_scatter")
    if scatters and (job.stage == 3 or (job.stage == 2 and not is_summed)):
        seen = f"Stage {job.stage} refuses to scale gradients before they are reduced, while reduce_scatter is on."
        if job.get("prescale_gradients") and not is_unresolved(job.get("prescale_gradients")):
            yield "prescale_gradients", seen, "Write false."
        if job.fraction("gradient_predivide_factor", 1) != 1:
            yield "gradient_predivide_factor", seen, "Write 1.0."


def _reflow(job: Job) -> Iterator[tuple[str, str, str]]:
    if not job.uses_reflow or not accepted_keys(REFLOW):
        return
    is_halved = any(is_on(job, key) for key in HALVED_MASTERS)
    kind, accumulated = job.get("optimizer.type"), dtype_at(job, "data_types.grad_accum_dtype")
    needs = {
        "stage 3": job.stage == 3,
        "an offloaded optimizer": job.offloads(OPTIMIZER) or job.may_swap(OPTIMIZER),
        "a ratio of 1.0": job.fraction(RATIO, 1) == 1,
        "no zenflow": not isinstance(job.get(ZENFLOW), dict),
        "no super_offload": not job.switch(f"{OPTIMIZER}.super_offload"),
        "fp16 or bf16": job.element_bytes == 2 or (job.get("fp16"), job.get("bf16")) == (None, None),
        "32-bit master weights": not is_halved,
        "32-bit states": job.switch("optimizer.params.fp32_optimizer_states", default=True),
        "Adam, AdamW or Lion": is_unresolved(kind) or str(kind or "adam").lower() in ("adam", "adamw", "lion"),
        "no torch_autocast": not job.switch("torch_autocast.enabled"),
        "no other grad_accum_dtype than the job's precision": accumulated in (None, precision_of(job) or accumulated),
        "no deepcompile": not job.switch("compile.deepcompile"),
    }
    if unmet := [need for need, is_met in needs.items() if not is_met]:
        yield REFLOW, f"Reflow needs {' and '.join(unmet)}.", "Remove it, or change that."


def combination_findings(job: Job) -> Iterator[Finding]:
    yield from _deprecated(job)
    for key, seen, fix in (*_precision(job), *_reflow(job)):
        yield error(key, seen, fix, code="conflicting-values")
    by_stage = [error(key, seen, fix, code="conflicting-values") for key, seen, fix in _by_stage(job)]
    if job.swaps(PARAM) and (number(job.get(HPZ)) or 1) > 1:
        seen = "hpZ keeps a second copy of the parameters, which DeepSpeed cannot put on NVMe: it crashes at start-up."
        by_stage.append(error(HPZ, seen, "Write 1, or offload the parameters to cpu.", code="hpz-with-nvme"))
    yield from (unless_unknown(finding, job, [STAGE]) for finding in by_stage)
