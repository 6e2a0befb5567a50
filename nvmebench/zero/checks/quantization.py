"""Whether a model whose config asks for quantization can run, and what the estimates are worth for it.

transformers builds such a model without zero.Init, so each rank loads all of it, and ZeRO-3 divides it only when the
engine starts. Its packed weights are frozen. nvmebench knows only the shapes that the model has without quantization.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from nvmebench.findings import Finding
from nvmebench.zero.checks.combinations import precision_of
from nvmebench.zero.checks.findings import error, unless_unknown, warning
from nvmebench.zero.job import Job
from nvmebench.zero.keys import PARAM, STAGE
from nvmebench.zero.schema import quantizer

_FOUR_BITS, _STORAGE = "bitsandbytes_4bit", "bnb_4bit_quant_storage"
_TORCH_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
# bitsandbytes leaves the embeddings and the output layer as they are.
_NOT_PACKED = ("embed", "lm_head", "wte", "shared")


def _method(settings: Mapping[str, Any]) -> str:
    """As transformers names its quantizers."""
    bits = next((bits for bits in (4, 8) if settings.get(f"load_in_{bits}bit")), None)
    return f"bitsandbytes_{bits}bit" if bits else str(settings.get("quant_method", "an unnamed method"))


def _swaps_packed_weights(job: Job, storage: str) -> bool:
    """DeepSpeed goes by a partition's elements, and takes each to have the size of the config's precision."""
    assert job.model
    model, weights_each = job.model, {"float32": 8, "bfloat16": 4, "float16": 4}.get(storage, 2)
    packed = (name for name in model.shapes if not any(part in name for part in _NOT_PACKED))
    largest = max((model.elements[name] for name in packed if len(model.shapes[name]) == 2), default=0)
    partition_bytes = largest / weights_each / job.world_size * job.element_bytes
    return job.swaps(PARAM) and partition_bytes >= job.aio.swap_threshold_bytes


def _storage_errors(job: Job, storage: str) -> Iterator[Finding]:
    """Four-bit weights are packed into tensors of some other type, whose bits a conversion destroys."""
    precision = _TORCH_NAMES.get(precision_of(job) or "")
    is_float = storage in _TORCH_NAMES.values()
    anew = f"quantize the original model with a {_STORAGE} of {precision or 'the precision that the job has'}"
    if is_float and precision not in (None, "float32", storage):
        seen = (
            f"The 4-bit weights are packed into {storage}, and DeepSpeed converts those tensors to {precision}. "
            "The job then crashes, or goes on with wrong weights."
        )
        fix = f"Turn on the precision that fits {storage}, or {anew}."
        yield error("--model", seen, fix, code="quantized-model")
    elif (not is_float or precision not in (None, storage)) and _swaps_packed_weights(job, storage):
        seen = (
            f"The 4-bit weights are packed into {storage}, and come back from NVMe in the config's precision. "
            "The first forward pass crashes."
        )
        found = error(f"{PARAM}.device", seen, f'Write "cpu", or {anew}.', code="quantized-model")
        yield unless_unknown(found, job, [STAGE])


def _trainer_refusal(job: Job, method: str) -> Iterator[Finding]:
    """A script that calls DeepSpeed itself is not stopped, and trains only what is not packed."""
    known = quantizer(method)
    if not known or not job.trains or "Trainer" not in job.launcher.frameworks:
        return
    if known.never_trains:
        seen = f"transformers' Trainer refuses a model that is quantized with {method}, also with adapters."
        fix = "Train the original model."
    elif not job.flags.lora_rank and not known.may_train_in_full:
        seen = f"transformers' Trainer refuses a model that is quantized with {method}, unless it has adapters."
        fix = "If the job adds adapters, give --lora RANK. Otherwise train the original model."
    else:
        return
    if known.may_dequantize:
        seen += " It takes one that from_pretrained has dequantized."
        fix += " Or load it with dequantize=True."
    # No launcher's settings show for certain that the script adds no adapters.
    if job.launcher.frameworks == ("Trainer",) and known.never_trains and not known.may_dequantize:
        yield error("--model", seen, fix, code="quantized-model")
    else:
        yield warning("--model", seen, fix, code="quantized-model-unsure")


def quantization_findings(job: Job) -> list[Finding]:
    """Nothing for a model that is not quantized. Otherwise the last one says that the verdict is open."""
    settings = job.model.quantization if job.model else None
    if settings:
        method, storage = _method(settings), str(settings.get(_STORAGE) or "uint8").removeprefix("torch.")
        found = [*(_storage_errors(job, storage) if method == _FOUR_BITS else ()), *_trainer_refusal(job, method)]
        seen = f"The model is quantized with {method}."
    elif job.launcher.quantizes:
        found, seen = [], "By the launcher's settings, the model may be quantized as it is loaded."
    else:
        return []
    seen += " All sizes here are those without that, so they do not hold for it."
    if job.stage == 3:
        seen += (
            " transformers loads it without zero.Init: each rank must first hold the whole model, on its GPU for most "
            "methods, whatever offload_param says."
        )
    if not settings and job.swaps(PARAM):
        seen += f" Four-bit weights crash on NVMe unless {_STORAGE} is the config's precision."
    return [
        *found,
        warning("--model", seen, "`nvmebench profile` measures the real job.", code="quantized-model-unsure"),
    ]


def unless_quantized(finding: Finding, job: Job) -> Finding:
    """An error that was computed from a quantized model's sizes becomes a warning, and repairs nothing."""
    if finding.severity != "error" or not (job.launcher.quantizes or (job.model and job.model.quantization)):
        return finding
    seen = f"{finding.seen} That is for the model without its quantization."
    return Finding("warning", finding.key, seen, finding.fix, finding.code)
