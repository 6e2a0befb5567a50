"""Features that pass DeepSpeed's validation of a config, and fail together once the engine starts or steps.

benchmarks/feature_pairs.py holds these rules to the real DeepSpeed. A rule that only some releases have asks the
installed source.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nvmebench.change import Changes
from nvmebench.config.keys import is_present, key_in, name_of
from nvmebench.config.placeholders import AssignedLater, Placeholder
from nvmebench.findings import Finding
from nvmebench.zero.checks.combinations import dtype_at, is_on, precision_of
from nvmebench.zero.checks.findings import error, warning
from nvmebench.zero.job import Job, is_unresolved
from nvmebench.zero.keys import (
    HALVED_MASTERS,
    HALVED_MOMENTS,
    MAX_IN_CPU,
    OPTIMIZER,
    OVERLAP,
    PARAM,
    RATIO,
    STAGE,
    ZENFLOW,
    ZERO,
)
from nvmebench.zero.schema import accepted_keys, in_runtime, optimizer_arguments, optimizer_types

CODE = "conflicting-features"
_TYPE, _PARAMS = "optimizer.type", "optimizer.params"
_SCATTER, _NORM, _QUANTIZED = (f"{ZERO}.{key}" for key in ("reduce_scatter", "compute_grad_norm", "zero_quantized_"))
_SUPER = f"{OPTIMIZER}.super_offload"
_ACCUMULATION, _AUTOCAST = "data_types.grad_accum_dtype", "torch_autocast.enabled"
_CPU_ADAM = "DeepSpeedCPUAdam"
_ADAM_ON_CPU = "Adam or AdamW without torch_adam, and the optimizer on cpu"
# By optimizer.type: the class with the optimizer on the GPU, and offloaded.
_CLASSES = {
    "adam": ("FusedAdam", _CPU_ADAM),
    "adamw": ("FusedAdam", _CPU_ADAM),
    "adagrad": ("Adagrad", "DeepSpeedCPUAdagrad"),
    "lion": ("FusedLion", "DeepSpeedCPULion"),
    "lamb": ("FusedLamb", "FusedLamb"),
}
# The types for which ZeRO does not ask for zero_allow_untested_optimizer.
_TESTED = ("adam", "adamw", "adagrad", "lion", "muon", "muadam", "muadamw")


@dataclass(frozen=True)
class _Conflict:
    key: str
    seen: str
    fix: str
    repair: Changes | None = None
    # False where it depends on the script or on a model that is not known.
    is_certain: bool = True


def _kind(job: Job) -> str | None:
    """optimizer.type, in small letters if it is DeepSpeed's own. None if there is none, or it is wrong by itself."""
    given, (own, of_torch) = job.get(_TYPE), optimizer_types()
    return str(given).lower() if str(given).lower() in own else str(given) if given in of_torch else None


def _offloads(job: Job) -> bool:
    """The engine chooses the optimizer's class by the device even at stage 0."""
    return job.device(OPTIMIZER) in ("cpu", "nvme") or job.offloads(OPTIMIZER)


def _class(job: Job) -> str | None:
    """That of the optimizer which the engine builds."""
    kind = _kind(job)
    if kind in ("adam", "adamw") and job.get(f"{_PARAMS}.torch_adam"):
        return None if is_unresolved(job.get(f"{_PARAMS}.torch_adam")) else "AdamW"
    return _CLASSES[kind][_offloads(job)] if kind in _CLASSES else kind


def _may_be_cpu_adam(job: Job) -> bool:
    return _offloads(job) and _class(job) in (_CPU_ADAM, None)


def _is_set(job: Job, key: str) -> bool:
    """For a switch that is on unless the config says otherwise."""
    return job.switch(key, default=True) and not job.is_unknown(key)


def _is_off(job: Job, key: str) -> bool:
    return not job.switch(key, default=True)


def _uses_zenflow(job: Job) -> bool:
    return isinstance(job.get(ZENFLOW), dict) and bool(accepted_keys(ZENFLOW))


def _autocasts(job: Job) -> bool:
    return job.switch(_AUTOCAST) and in_runtime("torch_autocast.py", "def init_autocast_params")


def _scales_autocast(job: Job) -> bool:
    """For fp16, the engine then steps the optimizer through torch's GradScaler."""
    return _autocasts(job) and dtype_at(job, "torch_autocast.dtype") == "fp16"


def _unknown_arguments(job: Job, name: str, taken_out: tuple[str, ...] = ()) -> Iterator[str]:
    given: Any = job.get(_PARAMS)
    accepted = optimizer_arguments(name)
    for key, value in given.items() if accepted and isinstance(given, dict) else ():
        if key not in (*accepted, *taken_out) and not isinstance(key, Placeholder):
            yield from () if isinstance(value, AssignedLater) else (key,)


def _optimizer(job: Job) -> Iterator[_Conflict]:
    kind, name = _kind(job), _class(job)
    if not kind or not name:
        return
    allow = "zero_allow_untested_optimizer"
    if job.stage and kind not in _TESTED and not job.get(allow) and not job.is_unknown(allow):
        yield _Conflict(allow, f"ZeRO refuses {job.get(_TYPE)} without this.", "Set it to true.")
    if kind == "lamb" and job.fraction("fp16.loss_scale", 0) and job.switch("fp16.enabled"):
        yield _Conflict("fp16.loss_scale", "Lamb needs a dynamic loss scale.", "Write 0.")
    if kind == "lamb" and job.offloads(OPTIMIZER):
        yield _Conflict(
            _TYPE, "Lamb's kernel takes only tensors on a GPU.", "Use Adam, or do not offload the optimizer."
        )
    taken_out: tuple[str, ...] = ()
    if kind in ("adam", "adamw"):
        own = ("torch_adam", "adam_w_mode", "fp32_optimizer_states")
        taken_out = own if in_runtime("engine.py", r"pop\(.fp32_optimizer_states") else own[:2]
    for key in _unknown_arguments(job, name, taken_out):
        yield _Conflict(key_in(_PARAMS, key), f"DeepSpeed hands this to {name}, which does not take it.", "Remove it.")


def _muon(job: Job) -> Iterator[_Conflict]:
    if _kind(job) != "muon":
        return
    if job.stage == 3 and in_runtime("engine.py", r"assert zero_stage <=.*Muon"):
        yield _Conflict(
            STAGE, f"DeepSpeed {job.version} has Muon only up to stage 2.", "Write 2, or upgrade DeepSpeed."
        )
    refuses = r"raise .*Muon.*reduce scatter"
    at_stage_3 = job.stage == 3 and in_runtime("zero/stage3.py", refuses)
    below = job.stage < 3 and job.offloads(OPTIMIZER) and in_runtime("zero/stage_1_and_2.py", refuses)
    if (at_stage_3 or below) and _is_set(job, _SCATTER):
        seen = f"DeepSpeed refuses Muon at stage {job.stage} while this is on, as it is by default."
        yield _Conflict(_SCATTER, seen, "Set it to false.", {_SCATTER: False})
    if job.stage == 3 and job.switch(f"{_QUANTIZED}gradients"):
        yield _Conflict(f"{_QUANTIZED}gradients", "DeepSpeed refuses this with Muon.", "Write false.")


def _masters(job: Job) -> Iterator[_Conflict]:
    # Releases that do not validate the fp16 block read its key only if fp16 is on.
    keys = [key for key in HALVED_MASTERS if is_on(job, key)]
    if not accepted_keys("fp16") and job.switch("fp16.enabled") and job.switch(HALVED_MASTERS[0]):
        keys = [HALVED_MASTERS[0]]
    if not keys:
        return
    key, stays_on_gpu = keys[0], keys == [HALVED_MASTERS[1]] and is_on(job, HALVED_MOMENTS) and not _offloads(job)
    off = f"Write false, here and for {name_of(HALVED_MOMENTS)}" if is_on(job, HALVED_MOMENTS) else "Write false"
    if len(keys) > 1:
        yield _Conflict(key, f"DeepSpeed refuses this beside {keys[1]}.", "Keep only the one for the job's precision.")
    elif job.stage != 2 and name_of(HALVED_MASTERS[1]) not in accepted_keys("bf16"):
        yield _Conflict(key, f"DeepSpeed {job.version} has 16-bit master weights only at stage 2.", f"{off}.")
    elif job.swaps(OPTIMIZER):
        seen = "DeepSpeed's swap buffers for the optimizer hold only fp32, so 16-bit master weights crash on NVMe."
        yield _Conflict(key, seen, f"{off}, or offload the optimizer to cpu.")
    elif job.stage and not stays_on_gpu and (not _may_be_cpu_adam(job) or _uses_zenflow(job)):
        yield _Conflict(key, f"16-bit master weights need {_ADAM_ON_CPU}, and no ZenFlow.", f"{off}, or change that.")
    elif key == HALVED_MASTERS[0] and _scales_autocast(job):
        yield _Conflict(key, "The loss scaler of an fp16 torch_autocast refuses fp16 gradients.", f"{off}.")


def _dtypes(job: Job) -> Iterator[_Conflict]:
    precision, accumulated = precision_of(job), dtype_at(job, _ACCUMULATION)
    named = dtype_at(job, "data_types.param_dtype")
    if precision and named not in (None, precision) and in_runtime("engine.py", r"param_dtype.*conflicts"):
        yield _Conflict("data_types.param_dtype", f"The job's precision is {precision}.", "Remove it.")
    if job.stage == 0 and precision and accumulated:
        is_taken = accumulated == precision
        if precision == "bf16" and accumulated == "fp32":
            is_taken = in_runtime(
                "engine.py", r"elif model_dtype == torch.bfloat16 and grad_accum_dtype == torch.float32"
            )
        elif precision == accumulated == "bf16":
            is_taken = in_runtime("engine.py", "DDP_BFLOAT16") or "pipeline" in job.config
        if not is_taken and accepted_keys(ZERO):
            seen = f"Without ZeRO, DeepSpeed {job.version} does not accumulate {precision} gradients in {accumulated}."
            yield _Conflict(_ACCUMULATION, seen, "Remove it, or use stage 1.")
    if not _autocasts(job):
        return
    if precision in ("fp16", "bf16") and in_runtime("torch_autocast.py", r"assert not engine\.b?f(p|loat)16_enabled"):
        yield _Conflict(_AUTOCAST, f"DeepSpeed {job.version} refuses this beside {precision}.", "Write false.")
    elif precision in ("fp16", "bf16") and job.stage == 0 and _scales_autocast(job):
        seen = f"Without ZeRO, its loss scaler finds no gradients in DeepSpeed's optimizer for {precision}."
        yield _Conflict(_AUTOCAST, seen, f"Write false, or turn {precision} off.")
    if job.switch(f"{_QUANTIZED}weights"):
        yield _Conflict(_AUTOCAST, f"DeepSpeed refuses this beside {name_of(_QUANTIZED)}weights.", "Write false.")


def _reduction(job: Job) -> Iterator[_Conflict]:
    if job.stage and job.switch(f"{ZERO}.legacy_stage1"):
        yield _Conflict(f"{ZERO}.legacy_stage1", "DeepSpeed no longer has this feature.", "Remove it.")
    bucket = f"{ZERO}.allgather_bucket_size"
    if job.stage in (1, 2) and job.count(bucket, 0) % 2:
        yield _Conflict(bucket, f"Stage {job.stage} needs an even number here.", f"Write {job.count(bucket, 0) + 1}.")
    if job.stage == 3 and job.switch(f"{_QUANTIZED}gradients") and _is_off(job, _SCATTER):
        yield _Conflict(f"{_QUANTIZED}gradients", "This needs reduce_scatter.", "Write false, or turn that on.")
    if job.stage in (1, 2) and _is_off(job, _NORM) and name_of(_NORM) in accepted_keys(ZERO):
        clipping = job.fraction("gradient_clipping", 0) if is_present(job.config, "gradient_clipping") else 1
        has_bf16_optimizer = job.stage == 1 and (precision_of(job), dtype_at(job, _ACCUMULATION)) == ("bf16", "fp32")
        users = {
            "gradient_clipping, which is on unless it is 0": clipping > 0,
            "an offloaded optimizer": _offloads(job),
            "ZenFlow": _uses_zenflow(job),
            "accumulating bf16 gradients in fp32 at stage 1": has_bf16_optimizer,
        }
        if used := [user for user, is_used in users.items() if is_used]:
            yield _Conflict(_NORM, f"The gradients' norm is needed for {' and for '.join(used)}.", "Write true.")


def _ratio(job: Job) -> Iterator[_Conflict]:
    if job.stage != 3 or not job.offloads(OPTIMIZER) or job.fraction(RATIO, 1) >= 1:
        return
    if not _may_be_cpu_adam(job) or _uses_zenflow(job):
        seen = "Offloading a part of the optimizer needs Adam or AdamW, without torch_adam and ZenFlow."
        yield _Conflict(RATIO, seen, "Write 1.0.")
    elif _is_off(job, f"{_PARAMS}.bias_correction") and in_runtime("zero/stage3.py", "NO_BIAS_CORRECTION"):
        yield _Conflict(RATIO, "Offloading a part of the optimizer needs Adam's bias_correction.", "Write 1.0.")


def _under_run(job: Job) -> Iterator[_Conflict]:
    """What `require_supported` in runtime/swap_files.py refuses, and DeepSpeed alone runs."""
    if job.is_repaired and job.swaps(OPTIMIZER) and job.is_before((0, 20, 4)):
        for key, is_used in ((_TYPE, _kind(job) == "muon"), (RATIO, job.fraction(RATIO, 1) < 1)):
            if is_used:
                seen = (
                    "Before DeepSpeed 0.20.4, `nvmebench run` cannot save this optimizer's state from NVMe, and stops."
                )
                yield _Conflict(key, seen, "Upgrade DeepSpeed, or offload the optimizer to cpu.")


def _from_ram_only(job: Job, key: str, name: str) -> Iterator[_Conflict]:
    """SuperOffload and ZenFlow step on their own, and never swap a sub-group in."""
    if job.swaps(OPTIMIZER):
        seen = f"{name} never swaps the optimizer's states, and crashes if they are on NVMe."
        yield _Conflict(key, seen, "Remove it, or offload the optimizer to cpu.")
    elif job.swaps(PARAM) and (not job.model or job.layout.beyond_ram):
        seen = f"{name} crashes if a rank has more trained parameters than max_in_cpu keeps in RAM."
        is_certain = job.model is not None or job.count(MAX_IN_CPU, 1) == 0
        yield _Conflict(key, seen, "Remove it, or offload the parameters to cpu.", is_certain=is_certain)


def _super_offload(job: Job) -> Iterator[_Conflict]:
    if job.stage != 3 or not is_on(job, _SUPER):
        return
    if not _offloads(job) or _kind(job) not in (None, "adam", "adamw"):
        yield _Conflict(
            _SUPER, "SuperOffload needs Adam or AdamW, and the optimizer on cpu.", "Remove it, or change that."
        )
    yield from _from_ram_only(job, _SUPER, "SuperOffload")


def _zenflow(job: Job) -> Iterator[_Conflict]:
    if not _uses_zenflow(job):
        return
    overlaps = job.switch(OVERLAP, default=job.stage == 3) or job.is_unknown(OVERLAP)
    needs = {
        "stage 1, 2 or 3": job.stage,
        _ADAM_ON_CPU: _may_be_cpu_adam(job) or (_offloads(job) and _kind(job) == "muon"),
        "overlap_comm for its own offload": overlaps or not job.switch(f"{ZENFLOW}.offload"),
        "reduce_scatter": job.stage == 3 or not _is_off(job, _SCATTER),
        "contiguous_gradients": job.stage != 3 or not _is_off(job, f"{ZERO}.contiguous_gradients"),
        "no torch_autocast in fp16": not _scales_autocast(job) or job.switch(f"{ZENFLOW}.overlap_step"),
    }
    if unmet := [need for need, is_met in needs.items() if not is_met]:
        yield _Conflict(ZENFLOW, f"ZenFlow needs {'; '.join(unmet)}.", "Remove it, or change that.")
    for key in _unknown_arguments(job, "AdamW") if job.stage < 3 else ():
        yield _Conflict(
            key_in(_PARAMS, key), "ZenFlow hands this to torch's AdamW, which does not take it.", "Remove it."
        )
    yield from _from_ram_only(job, ZENFLOW, "ZenFlow")
    if job.stage == 3:
        seen = "At stage 3, ZenFlow crashes on a model that was built under zero.Init, as from_pretrained builds it."
        yield _Conflict(ZENFLOW, seen, "Use stage 2, or build the model without zero.Init.", is_certain=False)


def feature_findings(job: Job) -> Iterator[Finding]:
    """Errors, unless the outcome depends on the script, or on a stage or a device that is filled in later."""
    if (job.flags.inference and job.get("optimizer") is None) or job.get(ZERO) is True:
        return
    keys = (STAGE, f"{OPTIMIZER}.device")
    unknown = [key for key in keys if job.is_unknown(key) or job.get(key) == "auto"]
    rules = (_optimizer, _muon, _masters, _dtypes, _reduction, _ratio, _under_run, _super_offload, _zenflow)
    for each in (conflict for rule in rules for conflict in rule(job)):
        if unknown:
            yield warning(
                each.key, f"{each.seen} That may depend on {', '.join(unknown)}, not known here.", each.fix, code=CODE
            )
        else:
            yield (error if each.is_certain else warning)(each.key, each.seen, each.fix, each.repair, code=CODE)
