"""Every use of CUDA that the engines make."""

from typing import Any

import torch


def select_device(index: int) -> torch.device:
    if not torch.cuda.is_available():
        raise RuntimeError(f"torch {torch.__version__} cannot use CUDA here. Install a CUDA build of torch.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def device_bytes(size_bytes: int, device: torch.device) -> torch.Tensor:
    return torch.empty(size_bytes, dtype=torch.uint8, device=device)


def pinned_bytes(size_bytes: int) -> torch.Tensor:
    return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True)


def synchronize() -> None:
    torch.cuda.synchronize()


def load_gds() -> Any:
    from deepspeed.ops.op_builder import GDSBuilder

    return GDSBuilder().load(verbose=False)
