"""The functions that users call in their own training and export scripts. The work is done in `runtime`."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from nvmebench import runtime
from nvmebench.arguments import StrPath, argument, optional, parse_path
from nvmebench.errors import InputError
from nvmebench.runtime import environment, repairs
from nvmebench.units import counted, parse_size

if TYPE_CHECKING:
    import torch


@contextmanager
def _refusals_as_input_errors() -> Iterator[None]:
    try:
        yield
    except runtime.Refusal as error:
        raise InputError(str(error)) from None


def _loaded_repairs() -> ModuleType:
    """Under `run` or `profile`, the process has the runtime under another name, and must not be patched twice."""
    return sys.modules.get(f"{runtime.NAME_IN_JOBS}.repairs", repairs)


def is_enabled() -> bool:
    return bool(_loaded_repairs().is_enabled)


def enable(ram: int | str | None = None) -> None:
    """Give this process the swapper and the repairs of `nvmebench run`. Call it before `deepspeed.initialize`.

    `ram` is that command's --ram: the node's peak, up to which optimizer states stay in RAM.
    """
    ram_bytes = optional("ram", ram, parse_size)
    # An engine that exists has had none of the checks, and may have loaded a checkpoint already.
    engine = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)
    if engine and not is_enabled() and any(issubclass(type(each), engine) for each in gc.get_objects()):
        raise InputError("DeepSpeed has already started. Call nvmebench.enable() before deepspeed.initialize.")
    if ram_bytes:
        os.environ[environment.RAM] = str(ram_bytes)
    _loaded_repairs().enable()


def _tagged_folder(name: str, directory: StrPath, tag: str | None) -> Path:
    parent = argument(name, directory, parse_path)
    if tag is None and not (parent / "latest").is_file():
        raise InputError(f"{parent} has no file `latest`. Give the folder that save_checkpoint was given, or a tag.")
    folder = parent / ((parent / "latest").read_text().strip() if tag is None else str(tag))
    if not any(folder.glob("*_optim_states.pt")):
        raise InputError(f"{folder} holds no ZeRO checkpoint: it has no *_optim_states.pt. Check the folder and tag.")
    return folder


def restore_nvme_optimizer(engine: Any, load_dir: StrPath, tag: str | None = None) -> None:
    """Restore what stock `engine.load_checkpoint(load_dir, tag)` left out. Call it right after that, on every rank.

    It does nothing unless the optimizer is on NVMe or was when it was saved, and changes nothing in the checkpoint.
    """
    if not hasattr(engine, "load_checkpoint"):
        raise InputError(f"engine is a {type(engine).__name__}. Give the engine that deepspeed.initialize returned.")
    from nvmebench.runtime import loading, stored_shards, swap_files

    was_swapped = any(argument("load_dir", load_dir, parse_path).glob(f"**/{stored_shards.OFFLOADED}"))
    if not repairs.is_repairable(engine) or not (engine.optimizer.swap_optimizer or was_swapped):
        return
    folder = _tagged_folder("load_dir", load_dir, tag)
    if not Path(engine._get_ckpt_name(str(folder), "")).is_file():
        raise InputError(f"{folder} lacks this rank's files. Resume with the ranks that it was saved with.")
    steps = loading.read_model_states(engine, str(folder))["global_steps"]
    # With load_module_only, the engine's count stays at 0, and only a tag can tell which checkpoint was loaded.
    if steps != engine.global_steps and (tag is None or engine.global_steps):
        raise InputError(
            f"{folder} was saved at step {steps}, and the engine is at step {engine.global_steps}. Give the same "
            "folder and tag as to load_checkpoint."
        )
    with _refusals_as_input_errors():
        swap_files.require_supported(engine)
        loading.restore_optimizer(engine, str(folder))


def nvme_fp32_state_dict(
    checkpoint_dir: StrPath, tag: str | None = None, *, exclude_frozen_parameters: bool = False
) -> dict[str, "torch.Tensor"]:
    """What `get_fp32_state_dict_from_zero_checkpoint` should return. It needs no engine and no GPU, and only reads."""
    folder = _tagged_folder("checkpoint_dir", checkpoint_dir, tag)
    from deepspeed.utils import zero_to_fp32

    from nvmebench.runtime import stored_shards
    from nvmebench.runtime.mapped_files import MappedFiles

    mapped = MappedFiles()
    shards = [mapped.load(path)[stored_shards.OPTIMIZER] for path in zero_to_fp32.get_optim_files(str(folder))]
    if shards[0].get("zero_stage") != 3:
        raise InputError(f"{folder} is not of ZeRO stage 3, so nothing in it was swapped. Use zero_to_fp32.")
    files, ranks = sorted(folder.glob("*_model_states.pt")), shards[0]["partition_count"]
    if not ranks == len(shards) == len(files):
        counts = f"{counted(len(shards), 'optimizer file')} and {counted(len(files), 'model file')}"
        raise InputError(f"{folder} was saved by {counted(ranks, 'rank')}, and has {counts}. {stored_shards.COPY_ALL}")
    models = zero_to_fp32.parse_model_states(zero_to_fp32.get_model_state_files(str(folder)))
    lost = [name for name, part in (models[0].frozen_param_fragments or {}).items() if stored_shards.is_lost(part)]
    if lost and not exclude_frozen_parameters:
        raise InputError(
            f"{folder} lacks {counted(len(lost), 'frozen tensor')}, such as {lost[0]}: stock DeepSpeed does not save "
            "those that are on NVMe. Give exclude_frozen_parameters=True, and take them from the model that you "
            "started with."
        )
    sizes = [sum(-(-shape.numel() // ranks) for shape in group.values()) for group in models[0].param_shapes]
    positions, masters = {index: index for index in range(len(sizes))}, []
    for rank, shard in enumerate(shards):
        offloaded = stored_shards.offloaded_folder(str(folder), rank)
        with _refusals_as_input_errors():
            ordinary = stored_shards.as_ordinary(shard, offloaded, sizes, positions, mapped)
        masters.append([master.detach() for master in ordinary[stored_shards.MASTERS]])
    merged = zero_to_fp32._get_fp32_state_dict_from_zero3_checkpoint(ranks, masters, models, exclude_frozen_parameters)
    return dict(zero_to_fp32.to_torch_tensor(merged))
