"""Resuming and exporting a ZeRO-3 checkpoint whose optimizer was on NVMe. These run in the user's own process.

Such a checkpoint is complete, but in two parts. A swapped sub-group's weights and moments are files under
`offloaded_tensors`, and what stands for them in `*_optim_states.pt` is empty, or with pipelining a recycled buffer.
The step counts, learning rates, loss scale and unswapped sub-groups are only in `*_optim_states.pt`.
DeepSpeed's resume reads the first part without taking up its moments, and zero_to_fp32 reads only the second.
"""

import shutil
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nvmebench.arguments import StrPath, argument, parse_path
from nvmebench.errors import InputError
from nvmebench.units import counted

if TYPE_CHECKING:
    import torch

_SAME_LAYOUT = "Resume with the model, ranks, sub_group_size, aio.block_size and parallelism that it was saved with."
_COPY_ALL = "Copy the whole checkpoint, with the offloaded_tensors of every node."


def _tagged_folder(name: str, directory: StrPath, tag: str | None) -> Path:
    parent = argument(name, directory, parse_path)
    if tag is None and not (parent / "latest").is_file():
        raise InputError(f"{parent} has no file `latest`. Give the folder that save_checkpoint was given, or a tag.")
    folder = parent / ((parent / "latest").read_text().strip() if tag is None else str(tag))
    if not any(folder.glob("*_optim_states.pt")):
        raise InputError(f"{folder} holds no ZeRO checkpoint: it has no *_optim_states.pt. Check the folder and tag.")
    return folder


def _load(path: StrPath) -> Any:
    import torch

    # The writers of `checkpoint.writer` use torch's older format, which cannot be mapped.
    return torch.load(path, map_location="cpu", mmap=zipfile.is_zipfile(path), weights_only=False)


class _Shard:
    """One rank's part of the optimizer, as it was saved."""

    def __init__(self, path: StrPath, rank: int) -> None:
        self.saved = _load(path)["optimizer_state_dict"]
        self.swap_folder = Path(path).parent / "offloaded_tensors" / f"rank{rank:02d}"

    def master(self, index: int) -> Any:
        return self.saved["fp32_flat_groups"][index]

    def state(self, index: int) -> dict[str, Any]:
        return dict(self.saved["optimizer_state_dict"]["state"].get(index, {}))

    def swapped_states(self, index: int) -> list[str]:
        """The swapper gives an id to each state that it takes over."""
        return [name for name, value in self.state(index).items() if hasattr(value, "ds_id")]

    def _path(self, tensor: Any) -> Path:
        return self.swap_folder / f"{tensor.ds_id}.tensor.swp"

    def is_swapped(self, index: int) -> bool:
        """A file alone does not tell: DeepSpeed also saves those that earlier jobs left in its swap folder."""
        master = self.master(index)
        if not master.numel():
            return True
        return bool(self.swapped_states(index)) if self.state(index) else self._path(master).exists()

    def swap_file(self, tensor: Any, elements: int) -> Path:
        path = self._path(tensor)
        if not path.is_file() or path.stat().st_size < elements * tensor.element_size():
            raise InputError(f"{path} is missing or too short. {_COPY_ALL}")
        return path

    def swap_files(self, index: int, elements: int) -> list[Path]:
        """Of the fp32 weights, and then of the swapped states."""
        states = (self.state(index)[name] for name in self.swapped_states(index))
        return [self.swap_file(tensor, elements) for tensor in (self.master(index), *states)]


def _in_order(sub_groups: Iterable[Mapping[str, Any]]) -> list[list[tuple[str, Any]]]:
    return [list(shapes.items()) for shapes in sub_groups]


def _require_same_layout(engine: Any, shard: _Shard, folder: Path) -> None:
    optimizer, ranks = engine.optimizer, shard.saved["partition_count"]
    if ranks != optimizer.partition_count:
        raise InputError(
            f"{folder} is of {counted(ranks, 'rank')}, and this job has {optimizer.partition_count}. {_SAME_LAYOUT}"
        )
    saved = _load(engine._get_ckpt_name(str(folder), ""))["param_shapes"]
    if _in_order(saved) != _in_order(engine._get_zero_param_shapes()):
        raise InputError(f"The sub-groups of {folder} hold other tensors than those of this job. {_SAME_LAYOUT}")
    for index, elements in enumerate(optimizer.fp16_partitioned_groups_flat_numel):
        if shard.is_swapped(index) != optimizer._swappable_optimizer_subgroup(index):
            raise InputError(f"Sub-group {index} is on NVMe in only one of {folder} and this job. {_SAME_LAYOUT}")
        if shard.is_swapped(index):
            sizes = [path.stat().st_size for path in shard.swap_files(index, elements)]
            if (
                min(sizes)
                < optimizer.optimizer_swapper._io_aligned_numel(elements) * shard.master(index).element_size()
            ):
                raise InputError(f"Sub-group {index} of {folder} is padded less than this job pads. {_SAME_LAYOUT}")


def _restore_sub_group(optimizer: Any, shard: _Shard, index: int) -> None:
    import torch

    live, swapped, state = (
        optimizer.fp32_partitioned_groups_flat[index],
        shard.swapped_states(index),
        shard.state(index),
    )
    for name, value in state.items():
        if name in swapped:  # Such a state is an empty tensor that the swapper knows.
            state[name] = torch.empty(0, dtype=value.dtype)
            state[name].ds_id = f"{name}-{live.ds_id}"
        elif torch.is_tensor(value):
            state[name] = value.clone()
    optimizer.optimizer.state[live] = state
    if not shard.is_swapped(index):
        live.data.copy_(shard.master(index).data)
        return
    info = optimizer.optimizer_swapper.swap_params_info[live.ds_id]
    info.tensors, info.has_state_tensors = info.tensors[:1], False
    if swapped:
        info.add_state_tensors([state[name] for name in swapped])
    # load_checkpoint has copied the files too, but under ids that change if the script builds another model first.
    for source, target in zip(shard.swap_files(index, info.numel()), info.get_swap_paths(), strict=True):
        shutil.copyfile(source, target)


def restore_nvme_optimizer(engine: Any, load_dir: StrPath, tag: str | None = None) -> None:
    """Restore what `engine.load_checkpoint(load_dir, tag)` left out. Call it right after that, on every rank.

    It does nothing unless the optimizer is on NVMe, and changes nothing in the checkpoint.
    """
    if not hasattr(engine, "load_checkpoint"):
        raise InputError(f"engine is a {type(engine).__name__}. Give the engine that deepspeed.initialize returned.")
    optimizer = engine.optimizer
    if not getattr(optimizer, "swap_optimizer", False):
        return
    if getattr(optimizer, "partial_offload", 1) != 1 or getattr(optimizer, "use_muon", False):
        raise InputError("Muon and an offload_optimizer.ratio below 1 keep state that this function cannot restore.")
    folder = _tagged_folder("load_dir", load_dir, tag)
    path = Path(engine._get_zero_ckpt_name(str(folder), ""))
    if not path.is_file():
        raise InputError(f"{path} is missing. Resume with the ranks and the precision that it was saved with.")
    shard = _Shard(path, engine.local_rank if engine.use_node_local_storage() else engine.global_rank)
    _require_same_layout(engine, shard, folder)

    for index in range(len(optimizer.fp32_partitioned_groups_flat)):
        _restore_sub_group(optimizer, shard, index)
    groups = zip(optimizer.optimizer.param_groups, shard.saved["optimizer_state_dict"]["param_groups"], strict=True)
    for group, saved in groups:
        group.update({key: value for key, value in saved.items() if key != "params"})
    for name in ("loss_scaler", "dynamic_loss_scale", "overflow"):
        setattr(optimizer, name, shard.saved[name])
    optimizer.checkpoint_event_prologue()
    optimizer.reset_swap_buffers()  # Derives the model's weights from the fp32 ones.
    optimizer.checkpoint_event_epilogue()


def _master_weights(shard: _Shard, index: int, elements: int) -> "torch.Tensor":
    import torch

    master: torch.Tensor = shard.master(index)
    if not shard.is_swapped(index):
        return master.detach()
    return torch.from_file(str(shard.swap_file(master, elements)), shared=False, size=elements, dtype=master.dtype)


def nvme_fp32_state_dict(
    checkpoint_dir: StrPath, tag: str | None = None, *, exclude_frozen_parameters: bool = False
) -> dict[str, "torch.Tensor"]:
    """What `get_fp32_state_dict_from_zero_checkpoint` should return. It needs no engine and no GPU, and only reads."""
    folder = _tagged_folder("checkpoint_dir", checkpoint_dir, tag)
    from deepspeed.utils import zero_to_fp32

    shards = [_Shard(path, rank) for rank, path in enumerate(zero_to_fp32.get_optim_files(str(folder)))]
    if shards[0].saved.get("zero_stage") != 3:
        raise InputError(f"{folder} is not of ZeRO stage 3, so nothing in it was swapped. Use zero_to_fp32.")
    files, ranks = sorted(folder.glob("*_model_states.pt")), shards[0].saved["partition_count"]
    if not ranks == len(shards) == len(files):
        counts = f"{counted(len(shards), 'optimizer file')} and {counted(len(files), 'model file')}"
        raise InputError(f"{folder} was saved by {counted(ranks, 'rank')}, and has {counts}. {_COPY_ALL}")
    models = zero_to_fp32.parse_model_states(zero_to_fp32.get_model_state_files(str(folder)))
    lost = [name for name, part in (models[0].frozen_param_fragments or {}).items() if not part.dim()]
    if lost and not exclude_frozen_parameters:
        raise InputError(
            f"{folder} lacks {counted(len(lost), 'frozen tensor')}, such as {lost[0]}: DeepSpeed does not save "
            "those that are on NVMe. Give exclude_frozen_parameters=True, and take them from the model that you "
            "started with."
        )
    sizes = [sum(-(-shape.numel() // ranks) for shape in group.values()) for group in models[0].param_shapes]
    masters = [[_master_weights(shard, index, size) for index, size in enumerate(sizes)] for shard in shards]
    merged = zero_to_fp32._get_fp32_state_dict_from_zero3_checkpoint(ranks, masters, models, exclude_frozen_parameters)
    return dict(zero_to_fp32.to_torch_tensor(merged))
