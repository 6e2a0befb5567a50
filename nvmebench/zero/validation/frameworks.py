"""What depends on the framework that hands the config to DeepSpeed: above all, who fills in "auto".

accelerate 1.16 fills in some and refuses any other. transformers' Trainer fills in two more, and then goes through
accelerate. DeepSpeed itself, and so Lightning, takes its default in the blocks that pydantic validates, and fails on
the values that it computes with.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from nvmebench.config.document import KeyPath
from nvmebench.config.editor import DictEditor
from nvmebench.config.launchers.found import Framework, Launch
from nvmebench.zero.job import MICRO, OPTIMIZER, PARAM, STAGE, STEPS, TOTAL, ZERO, Job
from nvmebench.zero.schema import MODELS, accepted_keys
from nvmebench.zero.validation.blocks import BLOCKS, removal_remedy
from nvmebench.zero.validation.problem import Problem, error, shown, warning
from nvmebench.zero.validation.training import WANTED, remedy_for

_PRECISIONS: tuple[KeyPath, ...] = (("fp16", "enabled"), ("bf16", "enabled"))
# Filled in from a flag of `accelerate launch`, and otherwise with this value.
_BY_FLAG: dict[KeyPath, tuple[str, Any]] = {
    STAGE: ("zero_stage", 2),
    (*PARAM, "device"): ("offload_param_device", "none"),
    (*OPTIMIZER, "device"): ("offload_optimizer_device", "none"),
}
_SIZES = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
_BY_ACCELERATE: set[KeyPath] = {
    *((key,) for key in (TOTAL, MICRO, STEPS, "gradient_clipping", "steps_per_print")),
    *_PRECISIONS,
    *_BY_FLAG,
    *((*block, "nvme_path") for block in (PARAM, OPTIMIZER)),
    *((ZERO, key) for key in (*_SIZES, "stage3_gather_16bit_weights_on_model_save")),
    *(("optimizer", "params", key) for key in ("lr", "weight_decay")),
    *(
        ("scheduler", "params", key)
        for key in ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps")
    ),
}
_FILLED: dict[Framework, set[KeyPath]] = {
    "Trainer": _BY_ACCELERATE | {("optimizer", "params", "betas"), ("optimizer", "params", "eps")},
    "accelerate": _BY_ACCELERATE,
}
_NAMES = {"Trainer": "The Trainer", "accelerate": "accelerate"}


def _automatic(block: Mapping[str, Any], parent: KeyPath = ()) -> Iterator[KeyPath]:
    for key, value in block.items():
        if isinstance(value, dict):
            yield from _automatic(value, (*parent, key))
        elif isinstance(value, str) and value == "auto":
            yield (*parent, key)


def _is_dropped(path: KeyPath) -> bool:
    return path[:-1] in MODELS and bool(accepted_keys(path[:-1]))


def _stops(framework: Framework, path: KeyPath) -> bool:
    if framework in _FILLED:
        return path not in _FILLED[framework]
    is_used = path in WANTED or path in BLOCKS or path in (("optimizer", "type"), ("scheduler", "type"))
    is_in_monitor = path[0] in ("tensorboard", "wandb", "csv_monitor", "comet")
    return (is_used or path == ("steps_per_print",)) and not _is_dropped(path) and not is_in_monitor


def _remedy(editor: DictEditor, job: Job, path: KeyPath) -> tuple[str, Any]:
    if _is_dropped(path):
        default = getattr(accepted_keys(path[:-1]).get(path[-1]), "default", None)
        return removal_remedy(default), partial(editor.remove, path)
    if path == (TOTAL,) and job.get(MICRO) is None:
        return f"Remove it, and set {MICRO} to 1 or more.", None
    return remedy_for(path) if path in WANTED else "Remove it, or write the value out.", None


def _unfilled(editor: DictEditor, job: Job, launch: Launch, paths: list[KeyPath]) -> Iterator[Problem]:
    """Where the framework is not known, it is an error only if every one of them stops."""
    order: tuple[Framework, ...] = ("Trainer", "accelerate", "DeepSpeed", "Lightning")
    stopping = {name: [path for path in paths if _stops(name, path)] for name in order if name in launch.frameworks}
    likely = next(iter(stopping))
    for path in stopping[likely]:
        fix, repair = _remedy(editor, job, path)
        if not all(stopping.values()):
            seen = 'DeepSpeed alone runs with "auto" here. The Trainer and accelerate do not fill it in, and refuse it.'
            yield warning(path, seen, fix, repair, code="auto-unfilled")
        elif likely not in _FILLED:
            who = "the script calls DeepSpeed itself" if likely == "DeepSpeed" else "the job uses Lightning"
            yield error(
                path, f'Nothing fills in "auto", as {who}. DeepSpeed fails on it.', fix, repair, code="auto-unfilled"
            )
        else:
            seen = f'{_NAMES[likely]} does not fill in "auto" here, and refuses it.'
            if not launch.uses_accelerate:
                seen = 'Nothing fills in "auto" here: not the Trainer, not accelerate, and not DeepSpeed itself.'
            yield error(path, seen, fix, repair, code="auto-unfilled")


def _defaults(launch: Launch, paths: list[KeyPath]) -> Iterator[Problem]:
    """An "auto" that stops nothing, and turns off what its author is likely to want."""
    is_alone = not set(launch.frameworks) & set(_FILLED)
    for path in paths:
        if path in _BY_FLAG and _BY_FLAG[path][0] not in launch.options:
            flag, default = _BY_FLAG[path]
            becomes = shown(default)
            if path == STAGE and not launch.uses_accelerate:
                becomes = "0" if is_alone else "0 or 2"
            seen = f'Only `accelerate launch --{flag}` fills in "auto" here. '
            seen += f"Without that it is {becomes}, and nothing swaps."
            fix = "Write 3." if path == STAGE else 'Write "nvme", "cpu" or "none".'
            yield warning(path, seen, fix, code="auto-default")
        elif path in _PRECISIONS and is_alone:
            seen = f'Nothing fills in "auto" here, so DeepSpeed leaves {path[0]} off.'
            if not _is_dropped(path):
                seen = 'Nothing fills in "auto" here, and this DeepSpeed takes any text for true.'
            yield warning(path, seen, "Write true or false.", code="auto-default")


def _by_accelerate(editor: DictEditor, job: Job) -> Iterator[Problem]:
    """What DeepSpeed takes, and accelerate's own reading of the config fails on."""
    zero = job.get(ZERO)
    if isinstance(zero, bool):
        meant = {"stage": int(zero)}
        fix, repair = f"Write {shown(meant)}.", partial(editor.set, (ZERO,), meant)
        yield error((ZERO,), "accelerate fails on a switch here.", fix, repair, code="not-a-mapping")
    elif ZERO not in job.config and not job.is_unknown(ZERO):
        seen = "accelerate, which the Trainer uses too, refuses a config without this block."
        yield error((ZERO,), seen, 'Set it to {"stage": 3}, or to another stage.', code="accelerate-no-zero")
    nulls: list[KeyPath] = [(STEPS,)] if job.get(MICRO) is not None else []
    for path in (*nulls, *(() if "optimizer" in job.config else (OPTIMIZER,))):
        block = job.get(*path[:-1])
        if isinstance(block, dict) and block.get(path[-1], "") is None:
            seen = "accelerate, which the Trainer uses too, fails on null here."
            yield error(path, seen, "Remove it.", partial(editor.remove, path), code="null-value")


def framework_problems(editor: DictEditor, job: Job, launch: Launch) -> Iterator[Problem]:
    paths = list(_automatic(job.config))
    yield from _unfilled(editor, job, launch, paths)
    yield from _defaults(launch, paths)
    if launch.uses_accelerate:
        yield from _by_accelerate(editor, job)
