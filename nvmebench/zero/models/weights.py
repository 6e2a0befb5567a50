"""The shapes in the headers of safetensors files."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from nvmebench.errors import InputError
from nvmebench.zero.models.guessing import from_shapes
from nvmebench.zero.models.model import Model, Shapes

_BUFFERS = re.compile(r"(\.attn\.bias|masked_bias|position_ids|inv_freq|running_mean|running_var|num_batches_tracked)$")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|output|classifier|score|pooler|ln_f)\.|^(model\.)?norm\.")
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")


def _place(name: str) -> tuple[int, list[tuple[int, str]]]:
    """Files sort tensors by name. A model runs embeddings, numbered layers and its head, weight before bias."""
    parts = [(int(part), "") if part.isdecimal() else (-1, part) for part in name.replace(".bias", ".~").split(".")]
    numbered = any(number >= 0 for number, _ in parts)
    return (1 if numbered else 2 if _HEAD.search(name) else 0), parts


def _header_shapes(path: Path) -> Shapes:
    try:
        with safe_open(path, framework="numpy") as file:  # No tensor is read, so bf16 needs no torch.
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{path} is not a readable safetensors file; it may be a Git LFS pointer or a partial download. "
            "Give the model's config.json instead, or a size such as 7B."
        ) from error


def shapes_in(files: Iterable[Path]) -> Shapes:
    return {name: shape for file in files for name, shape in _header_shapes(file).items()}


def files_in(folder: Path) -> list[Path]:
    """Empty if shards are missing."""
    files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("*.safetensors"))
    indexed = re.search(r"-of-(\d+)\.", files[0].name) if files else None
    return [] if indexed and int(indexed[1]) > len(files) else files


def from_weights(name: str, stored: Shapes) -> Model:
    shapes = {key: stored[key] for key in sorted(stored, key=_place) if not _BUFFERS.search(key)}
    if not shapes:
        raise InputError(f"--model {name} holds no tensors. Check the path.")
    model = from_shapes(shapes)
    if any(map(_ONE_EXPERT.search, shapes)):
        because = "its files hold each expert apart, and transformers 5 joins a layer's experts into one tensor"
        return replace(model, exact=False, guessed_because=because)
    return model
